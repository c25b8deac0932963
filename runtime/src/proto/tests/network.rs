//! A hub and its peers, each an engine, over links that split, delay, freeze and cut.
//!
//! Link n has the ends 2n, at the hub, and 2n + 1, at a peer of its own. As in the real driver, an end
//! transmits only after an event or input, and a receive is ready only after its event, so a lost
//! wakeup shows as a stall.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use crate::proto::*;
use crate::transport::{Completion, Gather, Peeked, Span, Work};
use crate::wire::hello::Features;
use crate::{Config, Error, ErrorKind, Result};

pub const EAGER: usize = 40_000;

pub struct Node {
    pub engine: Engine,
    pub regions: Arc<RegionTable>,
    pub received: HashSet<ReceiveId>,
    outcomes: HashMap<OpId, Result<u64>>,
    ops: usize,
}

#[derive(Default)]
pub struct End {
    pub id: ConnectionId,
    pub ended: Option<Result<()>>,
    pub frozen: bool,
    scheduled: bool,
    failure: Option<Error>,
    /// Written by this end, and not yet read by the other.
    pub wire: VecDeque<u8>,
    sends: VecDeque<(u64, Gather)>,
    receives: VecDeque<(u64, Span)>,
}

pub struct Network {
    pub nodes: Vec<Node>,
    pub ends: Vec<End>,
}

pub fn node_of(end: usize) -> usize {
    if end.is_multiple_of(2) { 0 } else { end / 2 + 1 }
}

impl Network {
    pub fn new(config: &Config, peers: usize, placement: bool, features: Features) -> Self {
        let node = |_| {
            let regions = Arc::<RegionTable>::default();
            let engine = Engine::new(config.clone(), Arc::default(), regions.clone());
            Node { engine, regions, received: HashSet::new(), outcomes: HashMap::new(), ops: 0 }
        };
        let mut nodes: Vec<_> = (0..=peers).map(node).collect();
        let end = |end| {
            let (name, max_message_len) = ("peer".into(), 1 << 30);
            let parameters = Parameters {
                name,
                eager_limit: EAGER,
                piece_len: 9000,
                has_deep_queues: true,
                placement,
                max_message_len,
                features,
            };
            End {
                id: nodes[node_of(end)].engine.add(parameters),
                scheduled: true,
                ..End::default()
            }
        };
        Self { ends: (0..2 * peers).map(end).collect(), nodes }
    }

    pub fn engine(&mut self, end: usize) -> &mut Engine {
        &mut self.nodes[node_of(end)].engine
    }

    pub fn connection(&mut self, end: usize) -> &mut Connection {
        self.nodes[node_of(end)].engine.connection(self.ends[end].id)
    }

    /// Makes a call of the application's, and schedules its end as the driver would.
    pub fn call<T>(
        &mut self,
        end: usize,
        call: impl FnOnce(&mut Connection, OpId, &mut Events) -> T,
    ) -> T {
        let node = &mut self.nodes[node_of(end)];
        node.ops += 1;
        let (connection, events) = node.engine.split(self.ends[end].id);
        self.ends[end].scheduled = true;
        call(connection, OpId::from_index(node.ops), events)
    }

    pub fn start(&mut self, end: usize, start: fn(&mut Connection, OpId, &mut Events)) -> OpId {
        self.call(end, |connection, op, events| {
            start(connection, op, events);
            op
        })
    }

    pub fn outcome(&mut self, end: usize, op: OpId) -> Option<Result<u64>> {
        self.settle_events(end);
        self.nodes[node_of(end)].outcomes.get(&op).cloned()
    }

    pub fn release(&mut self, end: usize) {
        let id = self.ends[end].id;
        self.engine(end).set_holder(id, Holder::Nobody);
        self.settle_events(end);
    }

    pub fn settle_events(&mut self, end: usize) {
        let node = &mut self.nodes[node_of(end)];
        let end_of = |id: ConnectionId| if node_of(end) == 0 { 2 * id.index() } else { end };
        for event in std::mem::take(node.engine.events()).queue {
            match event {
                Event::Transmit(id) => self.ends[end_of(id)].scheduled = true,
                Event::Finished(op, outcome) => {
                    assert!(node.outcomes.insert(op, outcome).is_none())
                }
                Event::Received(id) => _ = node.received.insert(id),
                Event::Failed(id, cause) => {
                    let end = &mut self.ends[end_of(id)];
                    (end.failure, end.scheduled) = (Some(cause), true);
                }
                Event::Lock(..) | Event::Forgotten(_) => {}
            }
        }
    }

    fn is_running(&self, end: usize) -> bool {
        self.ends[end].ended.is_none() && !self.ends[end].frozen
    }

    /// Runs an end's pass if it is due, with a link that takes `room` bytes. Returns whether it ran.
    pub fn drive(&mut self, end: usize, room: usize) -> bool {
        self.settle_events(end);
        if !self.is_running(end) || !self.ends[end].scheduled {
            return false;
        }
        let (this, engine) = (&mut self.ends[end], &mut self.nodes[node_of(end)].engine);
        let more = engine.transmit(this.id);
        let (connection, events) = engine.split(this.id);
        for (id, work) in connection.output.work.drain(..) {
            match work {
                Work::Send(payload) => this.sends.push_back((id, payload)),
                Work::Receive(span) => this.receives.push_back((id, span)),
                other => panic!("{other:?} on a link without remote access"),
            }
        }
        let mut bytes = vec![0; room.min(connection.output.outbox.len())];
        connection.output.outbox.copy_to(&mut bytes);
        connection.output.reclaim(events);
        this.wire.extend(bytes);
        this.scheduled = more || !connection.output.outbox.is_empty();
        if let Some(cause) = this.failure.take().or(engine.check(this.id).err()) {
            self.end(end, Some(&cause));
        } else if engine.connection(this.id).wants_flush() && engine.flushed(this.id) {
            self.end(end, None);
        }
        true
    }

    /// Gives an end up to `most` of the bytes that were written for it. Returns whether anything came.
    pub fn deliver(&mut self, end: usize, most: usize) -> bool {
        let other = &self.ends[end ^ 1];
        if !self.is_running(end) || other.wire.is_empty() && other.ended.is_none() {
            return false;
        }
        if other.wire.is_empty() {
            self.kill(end);
            return true;
        }
        let wire = &mut self.ends[end ^ 1].wire;
        let bytes: Vec<u8> = wire.drain(..most.min(wire.len())).collect();
        let target = self.connection(end).reader.target().filter(|_| most.is_multiple_of(2));
        let direct = target.map_or(0, |target| {
            let direct = target.len().min(bytes.len());
            target.write(&bytes[..direct]);
            direct
        });
        let id = self.ends[end].id;
        self.engine(end).feed(id, direct, &bytes[direct..]).unwrap();
        self.ends[end].scheduled = true;
        true
    }

    /// Shows an end up to `most` of those bytes where they lie. `take` returns how many it has used up.
    pub fn peek(
        &mut self,
        end: usize,
        most: usize,
        take: impl FnOnce(&mut Engine, ConnectionId, Peeked<'_>) -> usize,
    ) {
        if self.is_running(end) {
            let bytes: Vec<u8> = self.ends[end ^ 1].wire.iter().take(most).copied().collect();
            let id = self.ends[end].id;
            let used = take(self.engine(end), id, bytes[..].into());
            self.ends[end ^ 1].wire.drain(..used);
        }
    }

    /// Moves one placed payload to an end. Returns whether there was one.
    pub fn place(&mut self, end: usize) -> bool {
        if !self.is_running(end) {
            return false;
        }
        let Some((send, mut payload)) = self.ends[end ^ 1].sends.pop_front() else { return false };
        let (receive, span) =
            self.ends[end].receives.pop_front().expect("a receive is posted before its send");
        let mut bytes = vec![0; payload.len()];
        payload.copy_to(&mut bytes);
        assert_eq!(bytes.len(), span.len());
        span.write(0, &bytes);
        drop(span);
        for (end, work) in [(end, receive), (end ^ 1, send)] {
            let id = self.ends[end].id;
            self.engine(end).complete(id, Completion::new(work, Ok(()))).unwrap();
            self.ends[end].scheduled = true;
        }
        true
    }

    pub fn kill(&mut self, end: usize) {
        self.end(end, Some(&Error::new(ErrorKind::PeerLost, "hung up")));
    }

    fn end(&mut self, end: usize, cause: Option<&Error>) {
        let this = &mut self.ends[end];
        if this.ended.is_none() {
            (this.sends, this.receives) = Default::default();
            this.ended = Some(self.nodes[node_of(end)].engine.end(this.id, cause));
        }
    }

    /// Runs these ends until nothing moves.
    pub fn settle_ends(&mut self, ends: std::ops::Range<usize>) {
        let mut step = |end| self.drive(end, 50_000) | self.deliver(end, 30_001) | self.place(end);
        while ends.clone().filter(|&end| step(end)).count() > 0 {}
    }

    pub fn settle(&mut self) {
        self.settle_ends(0..self.ends.len());
    }
}
