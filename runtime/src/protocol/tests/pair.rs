//! Two engines over a link that splits, delays and cuts.
//!
//! As in the real driver, a side pumps only when it was woken or bytes came, so a lost wakeup
//! shows as a stall.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::protocol::{Engine, Terms};
use crate::transport::{Completion, Gather, Span, Work};
use crate::{Config, Error, ErrorKind};

pub const EAGER: usize = 40_000;

pub struct Side {
    pub engine: Engine,
    pub ended: Option<Error>,
    /// Written by this side, and not yet read by the other.
    wire: VecDeque<u8>,
    sends: VecDeque<(u64, Gather)>,
    receives: VecDeque<(u64, Span)>,
}

pub struct Pair(pub [Side; 2]);

impl Pair {
    pub fn new(config: &Config, placement: bool) -> Self {
        Self([(); 2].map(|()| {
            let mut engine = Engine::new(config.clone(), Arc::default());
            let terms = Terms {
                name: "peer".into(),
                eager_limit: EAGER,
                piece_len: 9000,
                placement,
                max_message_len: 1 << 30,
            };
            let id = engine.add_peer(terms);
            engine.peer(id).handles = 1;
            Side {
                engine,
                ended: None,
                wire: VecDeque::new(),
                sends: VecDeque::new(),
                receives: VecDeque::new(),
            }
        }))
    }

    fn split(&mut self, side: usize) -> (&mut Side, &mut Side) {
        let [first, second] = &mut self.0;
        if side == 0 { (first, second) } else { (second, first) }
    }

    /// Runs a side's driver if it is due, with a link that takes `room` bytes. Returns whether it ran.
    pub fn drive(&mut self, side: usize, room: usize) -> bool {
        let this = &mut self.0[side];
        if this.ended.is_some() || !this.engine.peer(0).scheduled {
            return false;
        }
        let more = this.engine.pump(0);
        let peer = this.engine.peer(0);
        for (id, work) in peer.work.drain(..) {
            match work {
                Work::Send(payload) => this.sends.push_back((id, payload)),
                Work::Receive(span) => this.receives.push_back((id, span)),
                other => panic!("{other:?} on a link without remote access"),
            }
        }
        let mut bytes = vec![0; room.min(peer.outbox.len())];
        peer.outbox.copy_to(&mut bytes);
        this.wire.extend(bytes);
        if let Err(cause) = this.engine.check(0) {
            self.end(side, &cause);
            return true;
        }
        let peer = this.engine.peer(0);
        peer.scheduled = more || !peer.outbox.is_empty();
        if peer.wants_flush()
            && let Some(end) = this.engine.flushed(0)
        {
            self.end(side, &end);
        }
        true
    }

    /// Gives a side up to `most` of the bytes that were written for it. Returns whether anything came.
    pub fn deliver(&mut self, side: usize, most: usize) -> bool {
        let (this, other) = self.split(side);
        if this.ended.is_some() || other.wire.is_empty() && other.ended.is_none() {
            return false;
        }
        if other.wire.is_empty() {
            self.end(side, &Error::new(ErrorKind::PeerLost, "hung up"));
            return true;
        }
        let bytes: Vec<u8> = other.wire.drain(..most.min(other.wire.len())).collect();
        let direct =
            this.engine.peer(0).target().filter(|_| most.is_multiple_of(2)).map_or(0, |target| {
                let direct = target.len().min(bytes.len());
                target.write(0, &bytes[..direct]);
                direct
            });
        this.engine.feed(0, direct, &bytes[direct..]).unwrap();
        this.engine.peer(0).scheduled = true;
        true
    }

    /// Moves one placed payload to a side. Returns whether there was one.
    pub fn place(&mut self, side: usize) -> bool {
        let (this, other) = self.split(side);
        let Some((send, mut payload)) = other.sends.pop_front().filter(|_| this.ended.is_none())
        else {
            return false;
        };
        let (receive, span) =
            this.receives.pop_front().expect("a receive is posted before its send");
        let mut bytes = vec![0; payload.len()];
        payload.copy_to(&mut bytes);
        assert_eq!(bytes.len(), span.len());
        span.write(0, &bytes);
        drop(span);
        for (each, id) in [(this, receive), (other, send)] {
            each.engine.complete(0, Completion::new(id, Ok(()))).unwrap();
            each.engine.peer(0).scheduled = true;
        }
        true
    }

    pub fn end(&mut self, side: usize, cause: &Error) {
        let this = &mut self.0[side];
        if this.ended.is_none() {
            (this.sends, this.receives) = Default::default();
            this.ended = Some(this.engine.end(0, cause));
        }
    }

    /// Runs both sides until nothing moves.
    pub fn settle(&mut self) {
        while [0, 1]
            .map(|side| self.drive(side, 50_000) | self.deliver(side, 30_001) | self.place(side))
            != [false; 2]
        {}
    }
}
