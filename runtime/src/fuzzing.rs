//! What the fuzzers and the tests feed a peer's bytes to. Each function panics on a fault.

use std::sync::Arc;
use std::task::{Poll, Waker};

use bytes::Bytes;

use crate::connect::hello::Hello;
use crate::memory::Landing;
use crate::protocol::frame::{Header, Place};
use crate::protocol::matcher::Pattern;
use crate::protocol::{Engine, OpId, PeerId, ReceiveId, Request, Terms, Transfer};
use crate::transport::Span;
use crate::{Access, Buffer, Config, Error, ErrorKind, Key};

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
    let config: Config =
        Config::builder().max_message_len(1 << 20).receive_budget(64 << 10).build().expect("valid");
    let mut engine: Engine = Engine::new(config, Arc::default());
    let terms: Terms = Terms {
        name: "peer".into(),
        eager_limit: 40,
        piece_len: 64,
        placement: start & 1 == 1,
        max_message_len: 1 << 20,
    };
    let id: PeerId = engine.add_peer(terms);
    engine.peer(id).handles = 1;

    let memory: Landing = Landing::new(vec![0; 256].into());
    let part = |index: usize| -> Span {
        memory.span().slice(index * 64, 64).expect("inside").witnessed(())
    };
    engine.expose(1, part(1), Access::READ | Access::WRITE);
    engine.expose(2, part(2), Access::READ);

    let (peer, ops) = (&mut engine.peers[id as usize], &mut engine.ops);
    let place: Place = Place { region: 0, offset: 0 };
    let payload: Bytes = Bytes::from_static(&[1; 100]);
    let header: Header = Header { len: payload.len(), confirm: true, ..Header::default() };
    let transfers: [Transfer; 2] = [
        Transfer::Put(payload.clone().into()),
        Transfer::Get(Landing::new(vec![0; 5].into()).span()),
    ];
    let mut started: Vec<OpId> = vec![
        peer.send(header, payload.into(), ops).expect("open").expect("it confirms"),
        peer.access(transfers.map(|transfer| Request { place, transfer }), None, ops)
            .expect("open"),
        peer.flush(ops).expect("open"),
    ];
    started.push(engine.lock(Some(id), 0, 0, true).expect("open").1);
    let pattern = |tag: u64| Pattern { tag, mask: 3, space: 0, source: Some(id) };
    let buffers: [Option<Buffer>; 3] = [None, Some(vec![0; 50].into()), None];
    let mut receives: Vec<ReceiveId> =
        (0..).zip(buffers).map(|(tag, buffer)| engine.post_receive(pattern(tag), buffer)).collect();

    for (index, piece) in input.chunks(usize::from(start >> 1) + 1).enumerate() {
        engine.pump(id);
        if engine.feed(id, 0, piece).is_err() {
            break;
        }
        if index == 2 {
            engine.cancel_receive(receives.pop().expect("there are three"));
        }
        if engine.peer(id).wants_flush() {
            engine.flushed(id);
        }
        let written: usize = engine.peer(id).outbox.len();
        engine.peer(id).outbox.advance(written);
    }

    engine.end(id, &Error::new(ErrorKind::PeerLost, "cut"));
    assert!(started.into_iter().all(|op| engine.ops.poll(op, Waker::noop()).is_ready()));
    for (index, receive) in receives.into_iter().enumerate() {
        let Poll::Ready((outcome, buffer)) = engine.poll_receive(receive, Waker::noop()) else {
            panic!("a receive hangs")
        };
        assert!(index != 1 || outcome.is_ok() || buffer.is_some(), "a buffer is lost");
    }
    for space in [0, 1] {
        while engine.take_ready(&Pattern { tag: 0, mask: 0, space, source: None }).is_some() {}
    }
    engine.release(id);
    engine.revoke(1);
    engine.revoke(2);
    assert!(engine.is_empty());
    let memory: Buffer = memory.finish().expect("no span is left");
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
