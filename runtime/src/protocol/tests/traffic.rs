//! Random traffic between two peers, checked against the promises.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use bytes::Bytes;
use proptest::prelude::*;

use super::pair::{EAGER, Pair};
use crate::memory::Landing;
use crate::protocol::frame::{Frame, Header, Place, TINY, space};
use crate::protocol::matcher::Pattern;
use crate::protocol::{Delivery, Engine, OpId, Payload, ReceiveId, Request, Transfer};
use crate::transport::Gather;
use crate::{Access, Config, Error, ErrorKind};

const TAGS: usize = 3;
const REGION: usize = 30_000;

#[derive(Clone, Debug)]
enum Step {
    Send { tag: usize, len: usize, count: usize, confirm: bool },
    DropSend,
    Post { tag: usize, capacity: Option<usize>, any_source: bool },
    Poll { tag: usize },
    TakeReady { tag: usize },
    Cancel { tag: usize },
    Flush,
    Put { len: usize },
    Drive { room: usize },
    Deliver { most: usize },
    Place,
    Settle,
}

fn len() -> impl Strategy<Value = usize> {
    prop_oneof![
        0..TINY + 3,
        1000..1050usize,
        32_000..33_000usize,
        EAGER - 1..EAGER + 2,
        60_000..200_000usize
    ]
}

fn step() -> impl Strategy<Value = Step> {
    let amount = || prop_oneof![1..20usize, 1..100_000usize];
    prop_oneof![
        4 => (0..TAGS, len(), any::<bool>()).prop_map(|(tag, len, confirm)| Step::Send { tag, len, count: 1, confirm }),
        1 => (0..TAGS, 0..2000usize, 1..100usize).prop_map(|(tag, len, count)| Step::Send { tag, len, count, confirm: false }),
        1 => Just(Step::DropSend),
        4 => (0..TAGS, prop::option::of(len()), any::<bool>())
            .prop_map(|(tag, capacity, any_source)| Step::Post { tag, capacity, any_source }),
        3 => (0..TAGS).prop_map(|tag| Step::Poll { tag }),
        3 => (0..TAGS).prop_map(|tag| Step::TakeReady { tag }),
        2 => (0..TAGS).prop_map(|tag| Step::Cancel { tag }),
        1 => Just(Step::Flush),
        1 => (0..REGION).prop_map(|len| Step::Put { len }),
        6 => amount().prop_map(|room| Step::Drive { room }),
        6 => amount().prop_map(|most| Step::Deliver { most }),
        2 => Just(Step::Place),
        1 => Just(Step::Settle),
    ]
}

fn contents(number: usize, len: usize) -> Bytes {
    (0..len).map(|index| (number * 31 + index + index / 251) as u8).collect()
}

/// One side's application.
#[derive(Default)]
struct App {
    /// By tag, what the other side has sent and this one has not taken, with its number.
    due: [VecDeque<(usize, Bytes)>; TAGS],
    receives: [Option<ReceiveId>; TAGS],
    /// Sends that have not resolved, with their tag and number.
    sends: Vec<(OpId, usize, usize)>,
    /// With the number of messages before each.
    flushes: Vec<(OpId, u64)>,
    puts: Vec<OpId>,
    sent: usize,
}

struct World {
    pair: Pair,
    apps: [App; 2],
    cut: bool,
}

fn poll(engine: &mut Engine, op: OpId) -> Poll<crate::Result<u64>> {
    engine.ops.poll(op, Waker::noop())
}

impl World {
    fn step(&mut self, side: usize, step: &Step) {
        let engine = &mut self.pair.0[side].engine;
        let (peer, ops) = (&mut engine.peers[0], &mut engine.ops);
        match *step {
            Step::Send { tag, len, count, confirm } => {
                for _ in 0..count {
                    self.apps[side].sent += 1;
                    let number = self.apps[side].sent;
                    let payload = contents(number, len);
                    self.apps[1 - side].due[tag].push_back((number, payload.clone()));
                    let header = Header { tag: tag as u64, len, confirm, ..Header::default() };
                    if !peer.send_at_once(header, &payload) {
                        let parts = [payload.slice(..len / 3), payload.slice(len / 3..)];
                        let op =
                            peer.send(header, Gather::from_parts(parts.into_iter()), ops).unwrap();
                        self.apps[side].sends.extend(op.map(|op| (op, tag, number)));
                    }
                }
                peer.kick();
            }
            Step::DropSend => {
                let Some((op, tag, number)) = self.apps[side].sends.pop() else { return };
                let was_waiting = peer.sending.is_waiting(op);
                peer.withdraw(op, ops);
                ops.detach(op);
                self.apps[1 - side].due[tag].retain(|(each, _)| !was_waiting || *each != number);
            }
            Step::Post { tag, capacity, any_source } => {
                let pattern = Pattern {
                    tag: tag as u64,
                    mask: if any_source { 3 } else { u64::MAX },
                    space: 0,
                    source: (!any_source).then_some(0),
                };
                let post = || engine.post_receive(pattern, capacity.map(|len| vec![0; len].into()));
                self.apps[side].receives[tag].get_or_insert_with(post);
            }
            Step::Poll { tag } => _ = self.take(side, tag),
            Step::TakeReady { tag } => {
                let pattern =
                    Pattern { tag: tag as u64, mask: u64::MAX, space: 0, source: Some(0) };
                if self.apps[side].receives[tag].is_none()
                    && let Some(delivery) = engine.take_ready(&pattern)
                {
                    self.check(side, tag, &delivery);
                }
            }
            Step::Cancel { tag } => self.apps[side].receives[tag]
                .take()
                .into_iter()
                .for_each(|id| engine.cancel_receive(id)),
            Step::Flush => {
                self.apps[side].flushes.push((peer.flush(ops).unwrap(), peer.sending.admitted));
                peer.kick();
            }
            Step::Put { len } => {
                let request = Request {
                    place: Place { region: 1, offset: 0 },
                    transfer: Transfer::Put(contents(0, len).into()),
                };
                self.apps[side].puts.push(peer.access([request], None, ops).unwrap());
                peer.kick();
            }
            Step::Drive { room } => _ = self.pair.drive(side, room),
            Step::Deliver { most } => _ = self.pair.deliver(side, most),
            Step::Place => _ = self.pair.place(side),
            Step::Settle => self.pair.settle(),
        }
        let whole = self.pair.0[1 - side].engine.peer(0).receiving.whole();
        let engine = &mut self.pair.0[side].engine;
        self.apps[side].flushes.retain(|&(op, before)| match poll(engine, op) {
            Poll::Ready(Ok(_)) if whole < before => {
                panic!("a flush resolved with {whole} of {before} messages there")
            }
            outcome => outcome.is_pending(),
        });
    }

    /// Polls a tag's receive, and says whether another may yield more.
    fn take(&mut self, side: usize, tag: usize) -> bool {
        let app = &mut self.apps[side];
        let Some(id) = app.receives[tag] else { return false };
        let Poll::Ready((outcome, buffer)) =
            self.pair.0[side].engine.poll_receive(id, Waker::noop())
        else {
            return false;
        };
        app.receives[tag] = None;
        let delivery = match outcome {
            Ok(delivery) => delivery,
            Err(error) if error.kind() == ErrorKind::TooLarge => {
                assert!(buffer.unwrap().len() < error.message_len().unwrap());
                return false;
            }
            Err(error) => {
                assert!(self.cut || error.kind() == ErrorKind::Closed, "{error}");
                // What arrived behind a message that was cut off is still to be read.
                let rest = Pattern { tag: tag as u64, mask: u64::MAX, space: 0, source: Some(0) };
                return self.pair.0[side].engine.probe(&rest).is_some();
            }
        };
        self.check(side, tag, &delivery);
        true
    }

    fn check(&mut self, side: usize, tag: usize, delivery: &Delivery) {
        let app = &mut self.apps[side];
        let bytes = match &delivery.payload {
            Payload::Tiny(bytes) => &bytes.0[..delivery.header.len],
            Payload::Buffer(buffer) => &buffer[..delivery.header.len],
        };
        // A cut loses the messages that were not whole, but none arrives damaged or out of order.
        while self.cut && app.due[tag].front().is_some_and(|(_, due)| due != bytes) {
            app.due[tag].pop_front();
        }
        assert!(
            app.due[tag].pop_front().is_some_and(|(_, due)| due == bytes),
            "a wrong message on tag {tag}"
        );
    }

    fn read_all(&mut self) {
        let places = || (0..2).flat_map(|side| (0..TAGS).map(move |tag| (side, tag)));
        loop {
            for (side, tag) in places() {
                self.step(side, &Step::Cancel { tag });
                self.step(side, &Step::Post { tag, capacity: None, any_source: false });
            }
            self.pair.settle();
            if places().filter(|&(side, tag)| self.take(side, tag)).count() == 0 {
                return;
            }
        }
    }
}

proptest! {
    #![proptest_config(super::seeded(300))]

    #[test]
    fn every_message_arrives_once_in_order_and_nothing_is_left(
        steps in prop::collection::vec((0..2usize, step()), 0..150),
        placement in any::<bool>(),
        coalesce in prop::bool::weighted(0.8),
        budget in prop_oneof![Just(64 << 10), Just(300_000), Just(16 << 20)],
        worker_budget in prop_oneof![Just(64 << 10), Just(400_000), Just(256 << 20)],
        cut in prop::bool::weighted(0.3),
        closers in 1..4usize,
    ) {
        let config = Config::builder().coalesce(coalesce).send_budget(budget).receive_budget(budget).header_budget(64.max(budget / 3000));
        let pair = Pair::new(&config.worker_budget(worker_budget).build().unwrap(), placement);
        let mut world = World { pair, apps: Default::default(), cut };
        let regions = [0, 1].map(|side| {
            let memory = Landing::new(vec![0; REGION].into());
            world.pair.0[side].engine.expose(1, memory.span().witnessed(()), Access::WRITE);
            memory
        });
        let mut longest_put = [0; 2];
        for (side, step) in &steps {
            world.step(*side, step);
            if let Step::Put { len } = step {
                longest_put[1 - side] = longest_put[1 - side].max(*len);
            }
        }

        // A side that is closed under it still delivers what it has started.
        let closes = [0, 1].map(|side| {
            let engine = &mut world.pair.0[side].engine;
            (closers >> side & 1 == 1).then(|| engine.peers[0].close(&mut engine.ops).unwrap())
        });
        if cut {
            world.pair.end(0, &Error::new(ErrorKind::PeerLost, "cut"));
        }
        world.read_all();

        for (side, memory) in regions.into_iter().enumerate() {
            let (this, app) = (&mut world.pair.0[side], &world.apps[side]);
            let ended = this.ended.as_ref().map(Error::kind);
            prop_assert!(ended == Some(ErrorKind::Closed) || cut && ended.is_some(), "{ended:?}");
            prop_assert!(cut || app.due.iter().all(VecDeque::is_empty));
            for op in app.flushes.iter().map(|flush| flush.0).chain(app.puts.iter().copied()).chain(closes[side]) {
                prop_assert!(matches!(poll(&mut this.engine, op), Poll::Ready(outcome) if cut || outcome.is_ok()));
            }
            prop_assert!(app.sends.iter().all(|send| poll(&mut this.engine, send.0).is_ready()));
            this.engine.release(0);
            this.engine.revoke(1);
            prop_assert!(this.engine.is_empty());
            let len = longest_put[side];
            prop_assert!(memory.finish().is_some_and(|memory| cut || memory[..len] == contents(0, len)));
        }
    }
}

#[test]
fn a_receiver_that_posts_nothing_holds_its_budgets_and_no_more() {
    let config = Config::builder().receive_budget(1 << 20).header_budget(5000).send_budget(1 << 20);
    let mut world = world(config);
    world.step(0, &Step::Send { tag: 0, len: 1000, count: 8000, confirm: false });
    world.pair.settle();
    let receiver = world.pair.0[1].engine.peer(0);
    assert!((700..=1300).contains(&receiver.counters.messages_received), "{:?}", receiver.counters);
    // The sender's own budget runs out before the receiver's headers do.
    assert!((1500..=5000).contains(&receiver.credit.waiting()), "{}", receiver.credit.waiting());
    world.read_all();
    assert!(world.apps[1].due[0].is_empty());
}

fn world(config: crate::ConfigBuilder) -> World {
    World { pair: Pair::new(&config.build().unwrap(), false), apps: Default::default(), cut: false }
}

#[test]
fn a_put_passes_a_backlog_of_messages() {
    for coalesce in [true, false] {
        let mut world = world(Config::builder().coalesce(coalesce).receive_budget(64 << 20));
        let memory = Landing::new(vec![0; REGION].into());
        world.pair.0[1].engine.expose(1, memory.span().witnessed(()), Access::WRITE);
        world.step(0, &Step::Send { tag: 0, len: 8000, count: 1000, confirm: false });
        world.pair.settle();
        world.step(0, &Step::Send { tag: 0, len: 8000, count: 2000, confirm: false });
        world.step(0, &Step::Put { len: 100 });
        while poll(&mut world.pair.0[0].engine, world.apps[0].puts[0]).is_pending() {
            for side in [0, 1] {
                world.pair.drive(side, 20_000);
                world.pair.deliver(1 - side, usize::MAX);
            }
        }
        assert!(world.pair.0[1].engine.peer(0).counters.messages_received < 1300);
    }
}

#[test]
fn endpoints_that_are_dropped_with_full_budgets_end() {
    let mut world = world(Config::builder().receive_budget(64 << 10));
    for side in [0, 1] {
        world.step(side, &Step::Send { tag: 0, len: 100_000, count: 1, confirm: false });
    }
    let engine = &mut world.pair.0[1].engine;
    let close = engine.peers[0].close(&mut engine.ops).unwrap();
    world.pair.0[0].engine.release(0);
    world.pair.settle();
    assert!(matches!(poll(&mut world.pair.0[1].engine, close), Poll::Ready(Err(_))));
    assert!(world.pair.0[0].ended.is_none(), "its own message can still be read");
    world.pair.0[1].engine.release(0);
    world.pair.settle();
    assert!(world.pair.0.iter().all(|side| side.engine.is_empty()));
}

#[test]
fn sends_that_wait_fail_when_the_peer_can_never_read() {
    let mut world = world(Config::builder().send_budget(64 << 10).receive_budget(64 << 10));
    world.step(1, &Step::Send { tag: 0, len: 100_000, count: 1, confirm: false });
    world.step(0, &Step::Send { tag: 0, len: 100_000, count: 2, confirm: true });
    world.pair.0[1].engine.release(0);
    world.pair.settle();
    assert_eq!(world.apps[0].sends.len(), 2);
    for &(op, ..) in &world.apps[0].sends {
        assert!(matches!(poll(&mut world.pair.0[0].engine, op), Poll::Ready(Err(_))));
    }
    world.step(0, &Step::Post { tag: 0, capacity: None, any_source: false });
    world.pair.settle();
    assert!(world.take(0, 0) && world.apps[0].due[0].is_empty());
    assert_eq!(world.pair.0[0].engine.peer(0).counters.messages_sent, 2, "a message left the line");
}

#[test]
fn a_peer_that_closes_and_dies_without_our_message_is_lost() {
    let mut world = world(Config::builder().receive_budget(64 << 10));
    world.step(0, &Step::Send { tag: 0, len: 100_000, count: 1, confirm: false });
    world.pair.0[1].engine.peer(0).begin_close();
    world.pair.settle();
    world.pair.end(1, &Error::new(ErrorKind::PeerLost, "killed"));
    world.pair.settle();
    let engine = &mut world.pair.0[0].engine;
    assert_eq!(engine.peers[0].close(&mut engine.ops).unwrap_err().kind(), ErrorKind::PeerLost);
    assert_eq!(engine.peers[0].end_of_messages().unwrap().kind(), ErrorKind::Closed);
}

#[test]
fn a_message_that_no_memory_holds_ends_its_endpoint_and_spares_the_worker() {
    let mut world = world(Config::builder().max_message_len(1 << 46));
    world.step(0, &Step::Post { tag: 0, capacity: None, any_source: true });
    // Together they exceed the address space, whatever the kernel's overcommit policy is.
    let engine = &mut world.pair.0[0].engine;
    let any = Pattern { tag: 0, mask: 0, space: 0, source: None };
    let receives = [(); 3].map(|()| engine.post_receive(any, None));
    let mut offers = Vec::new();
    for _ in 0..4 {
        Frame::Offer { header: Header { len: 1 << 46, ..Header::default() } }.encode(&mut offers);
    }
    engine.feed(0, 0, &offers).unwrap();
    world.pair.drive(0, 0);
    assert_eq!(world.pair.0[0].ended.as_ref().map(Error::kind), Some(ErrorKind::Exhausted));
    let engine = &mut world.pair.0[0].engine;
    assert!(
        receives.iter().all(|&receive| engine.poll_receive(receive, Waker::noop()).is_pending())
    );
}

#[test]
fn a_dropped_endpoint_stays_while_the_worker_can_read_its_messages() {
    let mut world = world(Config::builder().header_budget(64));
    world.step(1, &Step::Post { tag: 1, capacity: None, any_source: true });
    world.step(0, &Step::Send { tag: 0, len: 8, count: 100, confirm: false });
    world.pair.0[1].engine.release(0);
    world.pair.settle();
    assert!(world.pair.0[1].ended.is_none());
}

#[test]
fn a_reply_passes_sends_that_wait_for_the_budget() {
    let mut world = world(Config::builder().send_budget(64 << 10).receive_budget(64 << 10));
    world.step(0, &Step::Send { tag: 0, len: 100_000, count: 2, confirm: false });
    world.pair.settle();
    let engine = &mut world.pair.0[0].engine;
    let header = Header { len: 100_000, space: space::REPLY, ..Header::default() };
    let reply = engine.peers[0].send(header, contents(0, header.len).into(), &mut engine.ops);
    assert!(reply.unwrap().is_none_or(|op| poll(engine, op).is_ready()));
    assert!(poll(engine, world.apps[0].sends[0].0).is_pending());
}
