//! Random traffic between a hub and several peers that freeze and die, checked against the promises.

use std::collections::VecDeque;

use proptest::prelude::*;

use super::network::{EAGER, node_of};
use super::world::{REGION, Step, TAGS, World, bytes, contents};
use crate::Config;
use crate::proto::Connection;
use crate::wire::frame::{Header, RegionId, Space, TINY};
use crate::wire::hello::Features;
use crate::wire::tests::seeded;

fn len() -> impl Strategy<Value = usize> {
    prop_oneof![
        0..TINY + 3,
        1000..1050usize,
        8190..8200usize,
        32_000..33_000usize,
        EAGER - 1..EAGER + 2,
        60_000..200_000usize
    ]
}

fn step() -> impl Strategy<Value = Step> {
    let amount = || prop_oneof![1..20usize, 1..100_000usize];
    prop_oneof![
        16 => (0..TAGS, len(), any::<bool>()).prop_map(|(tag, len, confirm)| Step::Send { tag, len, count: 1, confirm }),
        4 => (0..TAGS, 0..2000usize, 1..100usize).prop_map(|(tag, len, count)| Step::Send { tag, len, count, confirm: false }),
        4 => (0..TAGS, 0..=TINY, 1..400usize).prop_map(|(tag, len, count)| Step::Send { tag, len, count, confirm: false }),
        4 => (0..100usize).prop_map(|pick| Step::DropSend { pick }),
        16 => (0..TAGS, prop::option::of(len()), any::<bool>())
            .prop_map(|(tag, capacity, any_source)| Step::Post { tag, capacity, any_source }),
        12 => (0..TAGS).prop_map(|tag| Step::Poll { tag }),
        12 => (0..TAGS).prop_map(|tag| Step::TakeReady { tag }),
        24 => (0..TAGS, amount()).prop_map(|(tag, most)| Step::TakeDirect { tag, most }),
        8 => amount().prop_map(|most| Step::FeedInPlace { most }),
        3 => (0..TAGS).prop_map(|tag| Step::Discard { tag }),
        8 => (0..TAGS).prop_map(|tag| Step::Cancel { tag }),
        4 => Just(Step::Flush),
        1 => Just(Step::DropFlush),
        4 => (0..REGION).prop_map(|len| Step::Put { len }),
        24 => amount().prop_map(|room| Step::Drive { room }),
        24 => amount().prop_map(|most| Step::Deliver { most }),
        8 => Just(Step::Place),
        6 => Just(Step::Settle),
        3 => any::<bool>().prop_map(Step::Freeze),
        1 => Just(Step::Kill),
    ]
}

/// Sends a message each way on the last link, which takes no other part, and runs that link alone.
fn check_healthy_peer(world: &mut World, turn: usize) {
    let hub = world.apps.len() - 2;
    let len = [8, 1000, 20_000, 50_000][turn % 4];
    for (from, to) in [(hub + 1, hub), (hub, hub + 1)] {
        world
            .send(from, Header { tag: TAGS as u64, ..Header::default() }, contents(turn, len))
            .unwrap();
        if turn.is_multiple_of(3) {
            world.network.settle_ends(hub..hub + 2);
        }
        let receive = world.post(to, world.pattern(to, Space::USER, TAGS), None);
        world.network.settle_ends(hub..hub + 2);
        let (delivery, _) = world.poll(to, receive).expect("a healthy peer is held up");
        assert!(bytes(&delivery.unwrap()) == contents(turn, len));
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn every_message_arrives_once_in_order_and_nothing_is_left(
        peers in 1..4usize,
        steps in prop::collection::vec((0..6usize, step()), 0..250),
        placement in any::<bool>(),
        coalesce in prop::bool::weighted(0.8),
        features in prop_oneof![Just(Features::SUPPORTED), Just(Features(0))],
        budget in prop_oneof![Just(64 << 10), Just(300_000), Just(16 << 20)],
        worker_budget in prop_oneof![Just(64 << 10), Just(400_000), Just(256 << 20)],
        closers in 1..4usize,
        killed_while_closing in prop::bool::weighted(0.2),
    ) {
        let config = Config::builder().coalesce(coalesce).worker_budget(worker_budget);
        let config = config.send_budget(budget).receive_budget(budget).header_budget(64.max(budget / 3000));
        let mut world = World::new(config, peers + 1, placement, features);
        let ends = 0..world.apps.len();
        // Each peer may have its floors whatever the budget is, and one payload's overheads on top.
        let limit = (worker_budget + (peers + 1) * (64 * 192 + 2 * (64 << 10) + 64 * 256)) as u64;
        for (turn, (end, step)) in steps.iter().enumerate() {
            world.step(end % (2 * peers), step);
            for node in &world.network.nodes {
                let in_use = node.engine.audit();
                // A dropped receive puts back a payload that was fetched beyond the budget.
                let returned = steps[..=turn].iter().filter(|it| matches!(it.1, Step::Cancel { .. })).count();
                prop_assert!(in_use <= limit + returned as u64 * 201_000, "{in_use} of {limit}");
            }
            check_healthy_peer(&mut world, turn);
        }

        // A side that is closed under it still delivers what it has started.
        let closes: Vec<_> = ends.clone().map(|end| {
            world.step(end, &Step::Freeze(false));
            (closers >> (end % 2) & 1 == 1).then(|| world.network.start(end, Connection::close))
        }).collect();
        if killed_while_closing {
            world.step(0, &Step::Kill);
        }
        world.read_all();

        let mut longest_put = vec![0; peers + 2];
        for end in ends.clone() {
            let (network, app) = (&mut world.network, &world.apps[end]);
            let ended = &network.ends[end].ended;
            prop_assert!(ended.as_ref().is_some_and(|ended| app.cut || ended.is_ok()), "{ended:?}");
            prop_assert!(app.cut || app.due.iter().all(VecDeque::is_empty));
            for op in app.flushes.iter().map(|flush| flush.0).chain(app.puts.iter().copied()).chain(closes[end]) {
                prop_assert!(network.outcome(end, op).is_some_and(|outcome| app.cut || outcome.is_ok()));
            }
            prop_assert!(app.sends.iter().all(|send| network.outcome(end, send.0).is_some()));
            let longest = &mut longest_put[node_of(end ^ 1)];
            *longest = (*longest).max(if app.cut { 0 } else { app.longest_put });
        }
        ends.for_each(|end| world.network.release(end));
        for ((mut node, memory), len) in world.network.nodes.into_iter().zip(world.regions).zip(longest_put) {
            node.engine.revoke(RegionId(1), &node.regions.remove(RegionId(1)).unwrap());
            std::mem::take(node.engine.events());
            prop_assert!(node.engine.is_empty());
            prop_assert!(memory.finish().is_some_and(|memory| memory[..len] == contents(0, len)));
        }
    }
}
