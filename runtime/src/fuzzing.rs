//! What the fuzzers and the tests feed a peer's bytes to. Each function panics on a fault.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;

use crate::memory::Landing;
use crate::proto::{
    Action, Blocks, Delivery, Engine, Event, Exposed, Holder, Id, OpId, Parameters, Pattern,
    RegionTable, RmaRequest, Room, Wanted,
};
use crate::wire::frame::{Header, Place, RegionId, Space};
use crate::wire::hello::{Features, Hello};
use crate::{Access, Config, Error, ErrorKind, Key};

/// A key that unpacks survives packing.
pub fn key(input: &[u8]) {
    if let Ok(key) = Key::from_bytes(input) {
        assert_eq!(Key::from_bytes(&key.to_bytes()).ok(), Some(key));
    }
}

/// A hello that decodes has printable names.
pub fn hello(input: &[u8]) {
    if let Ok(hello) = Hello::decode(input) {
        assert!(hello.transports.iter().all(|name| !name.chars().any(char::is_control)));
    }
}

/// Feeds frames to an engine with one of each operation in flight. Afterwards every operation has
/// ended, nothing is left behind, and memory without the right to write is as it was.
pub fn frames(input: &[u8]) {
    let Some((&start, input)) = input.split_first() else { return };
    let config = Config::builder().max_message_len(1 << 20).receive_budget(64 << 10);
    let regions = Arc::<RegionTable>::default();
    let mut engine = Engine::new(config.build().expect("valid"), Arc::default(), regions.clone());
    let id = engine.add(Parameters {
        name: "peer".into(),
        eager_limit: 40,
        piece_len: 64,
        has_deep_queues: true,
        placement: start & 1 == 1,
        max_message_len: 1 << 20,
        features: if start & 2 == 0 { Features::SUPPORTED } else { Features::default() },
    });

    let memory = Landing::new(vec![0; 256].into());
    for (index, access) in [(1, Access::READ | Access::WRITE), (2, Access::READ)] {
        let part = memory.span().slice(index * 64, 64).expect("inside").witnessed(());
        let exposed = match start & 4 {
            0 => Exposed::whole(part, access),
            _ => Exposed::ranges(part, access, vec![40..64, 0..3, 8..40]),
        };
        regions.insert(RegionId(index as u64), exposed);
    }

    let (connection, events) = engine.split(id);
    let ops = [0, 1, 2, 3].map(OpId::from_index);
    let (place, payload) =
        (Place { region: RegionId(0), offset: 0 }, Bytes::from_static(&[1; 100]));
    let header = Header { len: payload.len(), confirm: true, ..Header::default() };
    let actions =
        [Action::Put(payload.clone().into()), Action::Get(Landing::new(vec![0; 5].into()).span())];
    connection.send(header, payload.into(), || ops[0], events).expect("open");
    connection.access(
        ops[1],
        Blocks::from_iter(actions.map(|action| RmaRequest { place, action })),
        None,
        events,
    );
    connection.flush(ops[2], events);
    connection.lock(ops[3], place.region, 0, true, events);
    let pattern = |tag| Pattern { tag, mask: 3, space: Space::USER, source: Some(id) };
    let buffers = [None, Some(Room::Buffer(vec![0; 50].into())), None];
    let mut receives: Vec<_> =
        (0..).zip(buffers).map(|(tag, buffer)| engine.post_receive(pattern(tag), buffer)).collect();

    for (index, piece) in input.chunks(usize::from(start >> 1) + 1).enumerate() {
        engine.transmit(id);
        // Some pieces are first shown as a link in memory shows them.
        let (any, mut used) = (Pattern { mask: 0, ..pattern(0) }, 0);
        if index % 3 == 0 && engine.has_none_for(&any) {
            let (wanted, to) = (Wanted { pattern: &any, longest: 100 }, &mut Delivery::default());
            used = engine.take_direct((id, piece.into()), wanted, to).unwrap_or(0);
            used += engine.feed_in_place(id, piece[used..].into()).expect("faults are left alone");
        }
        if engine.feed(id, 0, &piece[used..]).is_err() {
            break;
        }
        if index == 2 {
            engine.cancel_receive(receives.pop().expect("there are three"));
        }
        if engine.connection(id).wants_flush() {
            engine.flushed(id);
        }
        let outbox = &mut engine.connection(id).output.outbox;
        outbox.advance(outbox.len());
    }

    let _ = engine.end(id, Some(&Error::new(ErrorKind::PeerLost, "cut")));
    let mut unfinished = HashSet::from(ops);
    for event in &engine.events().queue {
        assert!(
            !matches!(event, Event::Finished(op, _) if !unfinished.remove(op)),
            "finished twice"
        );
    }
    assert!(unfinished.is_empty(), "an operation hangs");
    for (index, receive) in receives.into_iter().enumerate() {
        let (outcome, buffer) = engine.poll_receive(receive).expect("a receive hangs");
        assert!(index != 1 || outcome.is_ok() || buffer.is_some(), "a buffer is lost");
    }
    for space in [Space::USER, Space::REQUEST] {
        while engine.take_ready(&Pattern { tag: 0, mask: 0, space, source: None }).is_some() {}
    }
    engine.set_holder(id, Holder::Nobody);
    for region in [RegionId(1), RegionId(2)] {
        engine.revoke(region, &regions.remove(region).expect("it was inserted"));
    }
    engine.events().garbage.clear();
    assert!(engine.is_empty());
    let memory = memory.finish().expect("no span is left");
    assert!(memory[..64].iter().chain(&memory[128..]).all(|&byte| byte == 0));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(3000) })]

        #[test]
        fn no_parser_minds_noise(noise in prop::collection::vec(prop_oneof![0..4u8, any::<u8>()], 0..60)) {
            super::key(&[b"twk\x01", &noise[..]].concat());
            super::hello(&noise);
            super::frames(&noise);
        }
    }
}
