//! Budgets, fairness and faults, each in one fixed sequence.

use super::world::{Step, World, bytes, contents};
use crate::proto::{Holder, Pattern};
use crate::wire::frame::{Frame, Header, Space};
use crate::wire::hello::Features;
use crate::{Config, ErrorKind};

pub fn send(tag: usize, len: usize, count: usize) -> Step {
    Step::Send { tag, len, count, confirm: false }
}

#[test]
fn a_receiver_that_posts_nothing_holds_its_budgets_and_no_more() {
    let config = Config::builder().receive_budget(1 << 20).header_budget(5000).send_budget(1 << 20);
    let mut world = World::pair(config);
    world.step(0, &send(0, 1000, 8000));
    world.network.settle();
    let receiver = world.network.connection(1);
    let counters = receiver.output.counters;
    assert!((700..=1300).contains(&counters.messages_received), "{counters:?}");
    // The sender's own budget runs out before the receiver's headers do.
    assert!((1500..=5000).contains(&receiver.arrivals.credit.held_headers()));
    world.read_all();
    assert!(world.apps[1].due[0].is_empty());
}

#[test]
fn tiny_messages_without_credit_keep_their_places_and_their_budget() {
    let mut world = World::pair(Config::builder().header_budget(64).send_budget(64 << 10));
    world.step(0, &send(0, 8, 100));
    world.step(0, &Step::Flush);
    // The flush and the longer message each end a run, and the last of these wait for admission.
    for step in [send(0, 32, 100), send(0, 33, 1), send(0, 0, 200)] {
        world.step(0, &step);
    }
    world.network.settle();
    let admitted = world.network.connection(0).output.counters.messages_sent;
    assert_eq!(admitted, 64 + 36 + 100 + 1 + ((64 << 10) - 36 * 264 - 100 * 288 - 289) / 256);
    let flush = world.apps[0].flushes[0].0;
    assert!(world.network.outcome(0, flush).is_none());
    (0..64).for_each(|_| world.step(1, &Step::TakeReady { tag: 0 }));
    world.network.settle();
    assert_eq!(world.network.connection(1).output.counters.messages_received, 128);
    assert!(world.network.outcome(0, flush).is_some(), "it waits for no later message");
    world.read_all();
    assert!(world.apps[1].due[0].is_empty());
    assert_eq!(world.network.connection(0).output.counters.eager_sent, 401);
}

#[test]
fn without_coalescing_tiny_messages_that_have_waited_leave_one_by_one() {
    let mut world = World::pair(Config::builder().coalesce(false));
    world.step(0, &send(0, 8, 20));
    for count in 1..=20 {
        world.network.drive(0, usize::MAX);
        assert_eq!(world.network.connection(0).output.counters.eager_sent, count);
    }
    world.read_all();
    assert!(world.apps[1].due[0].is_empty());
}

#[test]
fn a_large_payload_keeps_to_its_window_unless_the_peer_lacks_marks() {
    let without_marks = Features(Features::SUPPORTED.0 & !Features::MARKS.0);
    for (features, mebibytes) in [(Features::SUPPORTED, 2), (without_marks, 6)] {
        let mut world = World::new(Config::builder(), 1, false, features);
        world.step(0, &send(0, 6 << 20, 1));
        for end in [0, 1] {
            world.network.drive(end, usize::MAX);
            world.network.deliver(end ^ 1, usize::MAX);
        }
        while world.network.drive(0, usize::MAX) {}
        assert_eq!(world.network.ends[0].wire.len() >> 20, mebibytes);
        world.read_all();
        assert!(world.apps[1].due[0].is_empty());
    }
}

#[test]
fn a_put_passes_a_backlog_of_messages() {
    for coalesce in [true, false] {
        let mut world = World::pair(Config::builder().coalesce(coalesce).receive_budget(64 << 20));
        world.step(0, &send(0, 8000, 1000));
        world.network.settle();
        world.step(0, &send(0, 8000, 2000));
        world.step(0, &Step::Put { len: 100 });
        while world.network.outcome(0, world.apps[0].puts[0]).is_none() {
            for end in [0, 1] {
                world.network.drive(end, 20_000);
                world.network.deliver(end ^ 1, usize::MAX);
            }
        }
        assert!(world.network.connection(1).output.counters.messages_received < 1300);
    }
}

#[test]
fn a_message_that_no_memory_holds_ends_its_endpoint_and_spares_the_worker() {
    let mut world = World::pair(Config::builder().max_message_len(1 << 46));
    // Together they exceed the address space, whatever the kernel's overcommit policy is.
    let any = Pattern { tag: 0, mask: 0, space: Space::USER, source: None };
    let receives = [(); 4].map(|()| world.post(0, any, None));
    let mut offers = Vec::new();
    for _ in 0..4 {
        Frame::Offer { header: Header { len: 1 << 46, ..Header::default() } }.encode(&mut offers);
    }
    world.network.engine(0).feed(Default::default(), 0, &offers).unwrap();
    world.network.drive(0, 0);
    let ended = world.network.ends[0].ended.clone().unwrap();
    assert_eq!(ended.unwrap_err().kind(), ErrorKind::Exhausted);
    assert!(receives.iter().all(|&receive| world.poll(0, receive).is_none()));
}

#[test]
fn nothing_after_a_malformed_frame_is_parsed() {
    let mut world = World::pair(Config::builder());
    let mut message = Vec::new();
    Frame::Message { header: Header::default() }.encode(&mut message);
    let engine = world.network.engine(0);
    for bytes in [&[&message[..], &[0xff]].concat(), &message] {
        assert_eq!(
            engine.feed(Default::default(), 0, bytes).unwrap_err().kind(),
            ErrorKind::Protocol
        );
    }
    assert_eq!(world.network.connection(0).output.counters.messages_received, 1);
}

#[test]
fn replies_pass_sends_that_wait_for_the_budget_and_keep_their_own_order() {
    let mut world = World::pair(Config::builder().send_budget(64 << 10).receive_budget(64 << 10));
    world.step(0, &send(0, 100_000, 2));
    world.network.settle();
    let any_reply = Pattern { mask: 0, ..world.pattern(1, Space::REPLY, 0) };
    let receives = [(); 5].map(|()| world.post(1, any_reply, None));
    for call in 0..5 {
        let header = Header { tag: call, space: Space::REPLY, ..Header::default() };
        world.send(0, header, contents(call as usize, 100_000)).unwrap();
    }
    world.network.settle();
    for (call, receive) in receives.into_iter().enumerate() {
        assert!(bytes(&world.poll(1, receive).unwrap().0.unwrap()) == contents(call, 100_000));
    }
    assert!(world.network.outcome(0, world.apps[0].sends[0].0).is_none());
}

/// A hub whose peers have each left 12 MiB unread and gone, which is over its limit.
fn abandoned_hub(drop_unread: bool, holder: Holder) -> World {
    let config = Config::builder().worker_budget(64 << 20).drop_unread(drop_unread);
    let mut world = World::new(config, 8, false, Features::SUPPORTED);
    let any = Pattern { tag: 1, mask: u64::MAX, space: Space::USER, source: None };
    world.network.engine(0).probe(&any);
    for end in (0..16).step_by(2) {
        // A dropped receive puts its message back, whatever the budgets say.
        world.step(end, &Step::Post { tag: 0, capacity: None, any_source: false });
        world.send(end + 1, Header::default(), vec![0; 12 << 20].into()).unwrap();
        world.network.settle();
        world.step(end, &Step::Cancel { tag: 0 });
        world.network.kill(end);
        let id = world.network.ends[end].id;
        world.network.engine(0).set_holder(id, holder);
    }
    world
}

#[test]
fn unread_messages_of_ended_endpoints_refuse_peers_until_they_are_read_or_dropped() {
    let any = Pattern { tag: 0, mask: 0, space: Space::USER, source: None };
    for holder in [Holder::Nobody, Holder::Listener] {
        let mut world = abandoned_hub(false, holder);
        let engine = world.network.engine(0);
        for _ in 0..3 {
            assert_eq!(engine.make_room().unwrap_err().kind(), ErrorKind::Exhausted);
            let source = engine.take_ready(&any).unwrap().source;
            if holder == Holder::Nobody {
                [Holder::Application, holder]
                    .into_iter()
                    .for_each(|it| engine.set_holder(source, it));
            }
        }
        engine.make_room().unwrap();

        let mut world = abandoned_hub(true, holder);
        let oldest_kept = world.network.ends[6].id;
        world.network.engine(0).make_room().unwrap();
        assert_eq!(world.network.engine(0).take_ready(&any).unwrap().source, oldest_kept);
        if holder == Holder::Listener {
            let end = world.network.connection(0).end_of(Space::USER).unwrap();
            assert_eq!(end.kind(), ErrorKind::Exhausted, "a reader must not see a clean end");
        }
    }
}

#[test]
fn a_call_passes_earlier_messages_only_once_the_receiver_has_blocked_them() {
    for (count, first_to_arrive) in [(900, 900), (1100, 1000)] {
        let mut world = World::pair(Config::builder().header_budget(1000));
        world.step(0, &send(0, 8, count));
        world
            .send(0, Header { space: Space::REQUEST, ..Header::default() }, "call".into())
            .unwrap();
        let request = world.pattern(1, Space::REQUEST, 0);
        while world.network.engine(1).probe(&request).is_none() {
            for end in [0, 1] {
                world.network.drive(end, 20_000);
                world.network.deliver(end ^ 1, 100);
            }
        }
        let received = world.network.connection(1).output.counters.messages_received;
        assert_eq!(received, first_to_arrive + 1);
    }
}

#[test]
fn requests_exceed_the_send_budget_only_by_what_their_callers_await() {
    let mut world = World::pair(Config::builder().send_budget(1 << 20).receive_budget(64 << 10));
    let (header, payload) =
        (Header { space: Space::REQUEST, ..Header::default() }, contents(0, 100_000));
    for _ in 0..100 {
        world.network.connection(0).count_call(payload.len(), true);
        let op = world.send(0, header, payload.clone()).unwrap();
        world.network.settle();
        world.network.call(0, |connection, _, events| {
            op.into_iter().for_each(|op| connection.withdraw(op, events));
            connection.count_call(payload.len(), false);
        });
    }
    assert_eq!(world.network.connection(0).output.counters.messages_sent, 11);
}

#[test]
fn receives_on_the_worker_see_each_sender_in_order_when_one_freezes() {
    let mut world = World::new(Config::builder(), 2, false, Features::SUPPORTED);
    let any = Pattern { tag: 0, mask: 0, space: Space::USER, source: None };
    world.send(1, Header::default(), contents(1, 100_000)).unwrap();
    world.send(1, Header::default(), contents(2, 8)).unwrap();
    world.network.drive(1, usize::MAX);
    world.network.deliver(0, usize::MAX);
    world.step(1, &Step::Freeze(true));
    // The second takes the frozen sender's later message, so the first must keep the earlier one.
    let receives = [(); 3].map(|()| world.post(0, any, None));
    for seed in [3, 4] {
        world.send(3, Header::default(), contents(seed, 8)).unwrap();
    }
    world.network.settle();
    assert!(world.poll(0, receives[0]).is_none());
    world.step(1, &Step::Freeze(false));
    world.network.settle();
    for (receive, (seed, len)) in receives.into_iter().zip([(1, 100_000), (2, 8), (3, 8)]) {
        assert!(bytes(&world.poll(0, receive).unwrap().0.unwrap()) == contents(seed, len));
    }
}
