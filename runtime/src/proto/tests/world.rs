//! Applications on a [`Network`], which check every message that they take.

use std::collections::VecDeque;

use bytes::Bytes;

use super::network::{Network, node_of};
use crate::memory::Landing;
use crate::proto::*;
use crate::transport::Gather;
use crate::wire::frame::{Header, Place, RegionId, Space};
use crate::wire::hello::Features;
use crate::{Access, ConfigBuilder, ErrorKind, Result};

pub const TAGS: usize = 4;
pub const REGION: usize = 30_000;

#[derive(Clone, Debug)]
pub enum Step {
    Send { tag: usize, len: usize, count: usize, confirm: bool },
    DropSend { pick: usize },
    Post { tag: usize, capacity: Option<usize>, any_source: bool },
    Poll { tag: usize },
    TakeReady { tag: usize },
    TakeDirect { tag: usize, most: usize },
    FeedInPlace { most: usize },
    Discard { tag: usize },
    Cancel { tag: usize },
    Flush,
    DropFlush,
    Put { len: usize },
    Drive { room: usize },
    Deliver { most: usize },
    Place,
    Settle,
    Freeze(bool),
    Kill,
}

pub fn contents(number: usize, len: usize) -> Bytes {
    (0..len).map(|index| (number * 31 + index + index / 251) as u8).collect()
}

/// The application at one end.
#[derive(Default)]
pub struct App {
    /// By tag, what the other end has sent and this one has not taken, with its number.
    pub due: [VecDeque<(usize, Bytes)>; TAGS],
    /// Sends that had to wait, with their tag and number.
    pub sends: Vec<(OpId, usize, usize)>,
    /// With the number of messages before each.
    pub flushes: Vec<(OpId, u64)>,
    pub puts: Vec<OpId>,
    pub longest_put: usize,
    /// Whether its link was cut.
    pub cut: bool,
    sent: usize,
}

pub struct World {
    pub network: Network,
    pub apps: Vec<App>,
    /// Each node has a region, and one receive at a time for each tag.
    pub regions: Vec<Landing>,
    receives: Vec<[Option<ReceiveId>; TAGS]>,
}

impl World {
    pub fn pair(config: ConfigBuilder) -> Self {
        Self::new(config, 1, false, Features::SUPPORTED)
    }

    pub fn new(config: ConfigBuilder, peers: usize, placement: bool, features: Features) -> Self {
        let network = Network::new(&config.build().unwrap(), peers, placement, features);
        let regions = network.nodes.iter().map(|node| {
            let memory = Landing::new(vec![0; REGION].into());
            node.regions
                .insert(RegionId(1), Exposed::whole(memory.span().witnessed(()), Access::WRITE));
            memory
        });
        let (regions, apps) = (regions.collect(), (0..2 * peers).map(|_| App::default()).collect());
        Self { network, apps, regions, receives: vec![[None; TAGS]; peers + 1] }
    }

    pub fn pattern(&self, end: usize, space: Space, tag: usize) -> Pattern {
        Pattern { tag: tag as u64, mask: u64::MAX, space, source: Some(self.network.ends[end].id) }
    }

    /// Sends outside the applications' books.
    pub fn send(&mut self, end: usize, header: Header, payload: Bytes) -> Result<Option<OpId>> {
        let header = Header { len: payload.len(), ..header };
        self.network.call(end, |connection, op, events| {
            if connection.may_send_at_once(header) {
                connection.on_sent_at_once(header);
                connection.output.emit_copy(header, &payload);
                return Ok(None);
            }
            if connection.send_tiny(header, &payload) {
                return Ok(None);
            }
            let parts = [payload.slice(..header.len / 3), payload.slice(header.len / 3..)];
            connection.send(header, Gather::from_parts(parts.into_iter()), || op, events)
        })
    }

    pub fn post(&mut self, end: usize, pattern: Pattern, capacity: Option<usize>) -> ReceiveId {
        self.network.settle_events(end);
        let node = &mut self.network.nodes[node_of(end)];
        let id = node
            .engine
            .post_receive(pattern, capacity.map(|len| Room::Buffer(vec![0; len].into())));
        node.received.remove(&id);
        // The first poll needs no wakeup.
        if node.engine.connection(self.network.ends[end].id).has_ended() {
            node.received.insert(id);
        }
        id
    }

    pub fn poll(&mut self, end: usize, id: ReceiveId) -> Option<Received> {
        self.network.settle_events(end);
        let node = &mut self.network.nodes[node_of(end)];
        let (woken, received) = (node.received.remove(&id), node.engine.poll_receive(id));
        assert!(woken || received.is_none(), "a receive was ready and not woken");
        received
    }

    pub fn step(&mut self, end: usize, step: &Step) {
        let (node, network) = (node_of(end), &mut self.network);
        match *step {
            Step::Send { tag, len, count, confirm } => {
                for _ in 0..count {
                    self.apps[end].sent += 1;
                    let (number, header) = (
                        self.apps[end].sent,
                        Header { tag: tag as u64, confirm, ..Header::default() },
                    );
                    let payload = contents(number, len);
                    match self.send(end, header, payload.clone()) {
                        Ok(op) => self.apps[end].sends.extend(op.map(|op| (op, tag, number))),
                        Err(error) => return assert!(self.apps[end].cut, "{error}"),
                    }
                    self.apps[end ^ 1].due[tag].push_back((number, payload));
                }
            }
            Step::DropSend { pick } if !self.apps[end].sends.is_empty() => {
                let sends = &mut self.apps[end].sends;
                let (op, tag, number) = sends.remove(pick % sends.len());
                let was_waiting = network.connection(end).is_waiting(op);
                let (connection, events) = network.nodes[node].engine.split(network.ends[end].id);
                connection.withdraw(op, events);
                self.apps[end ^ 1].due[tag].retain(|(each, _)| !was_waiting || *each != number);
            }
            Step::DropSend { .. } => {}
            Step::Post { tag, capacity, any_source } if self.receives[node][tag].is_none() => {
                let mut pattern = self.pattern(end, Space::USER, tag);
                if any_source {
                    (pattern.mask, pattern.source) = (7, None);
                }
                self.receives[node][tag] = Some(self.post(end, pattern, capacity));
            }
            Step::Post { .. } => {}
            Step::Poll { tag } => _ = self.take(end, tag),
            Step::TakeReady { tag } | Step::TakeDirect { tag, .. } | Step::Discard { tag }
                if self.receives[node][tag].is_some() => {}
            Step::TakeReady { tag } => {
                let pattern = self.pattern(end, Space::USER, tag);
                if let Some(delivery) = self.network.engine(end).take_ready(&pattern) {
                    self.check(end, tag, &delivery);
                }
            }
            Step::TakeDirect { tag, most } => {
                let (pattern, mut delivery) = (self.pattern(end, Space::USER, tag), None);
                self.network.peek(end, most, |engine, id, bytes| {
                    let (wanted, mut to) =
                        (Wanted { pattern: &pattern, longest: most }, Delivery::default());
                    let is_next = engine.has_none_for(&pattern);
                    let used =
                        is_next.then(|| engine.take_direct((id, bytes), wanted, &mut to)).flatten();
                    delivery = used.map(|_| to);
                    used.unwrap_or(0)
                });
                delivery.inspect(|delivery| self.check(end, tag, delivery));
            }
            Step::FeedInPlace { most } => {
                network
                    .peek(end, most, |engine, id, bytes| engine.feed_in_place(id, bytes).unwrap());
                network.call(end, |_, _, _| ());
            }
            Step::Discard { tag } => {
                let pattern = self.pattern(end, Space::USER, tag);
                if let Some((_, header)) = self.network.engine(end).discard_first(&pattern)
                    && !self.apps[end].cut
                {
                    assert_eq!(self.apps[end].due[tag].pop_front().unwrap().1.len(), header.len);
                }
            }
            Step::Cancel { tag } => {
                self.receives[node][tag]
                    .take()
                    .into_iter()
                    .for_each(|id| network.engine(end).cancel_receive(id));
            }
            Step::Flush => {
                let before = network.connection(end).output.counters.messages_sent;
                self.apps[end].flushes.push((network.start(end, Connection::flush), before));
            }
            Step::DropFlush => {
                if let Some((op, _)) = self.apps[end].flushes.pop() {
                    let (connection, events) =
                        network.nodes[node].engine.split(network.ends[end].id);
                    connection.withdraw(op, events);
                }
            }
            Step::Put { len } => {
                let place = Place { region: RegionId(1), offset: 0 };
                let put = RmaRequest { place, action: Action::Put(contents(0, len).into()) };
                let app = &mut self.apps[end];
                app.longest_put = app.longest_put.max(len);
                network.call(end, |connection, op, events| {
                    connection.access(op, Blocks::from_iter([put]), None, events);
                    app.puts.push(op);
                });
            }
            Step::Drive { room } => _ = network.drive(end, room),
            Step::Deliver { most } => _ = network.deliver(end, most),
            Step::Place => _ = network.place(end),
            Step::Settle => network.settle(),
            Step::Freeze(frozen) => network.ends[end | 1].frozen = frozen,
            Step::Kill => {
                network.kill(end | 1);
                (self.apps[end].cut, self.apps[end ^ 1].cut) = (true, true);
            }
        }
        let (network, whole) = (&mut self.network, |it: &mut Connection| it.arrivals.whole());
        let whole = whole(network.connection(end ^ 1));
        self.apps[end].flushes.retain(|&(op, before)| match network.outcome(end, op) {
            Some(Ok(_)) if whole < before => {
                panic!("a flush resolved with {whole} of {before} there")
            }
            outcome => outcome.is_none(),
        });
    }

    /// Polls the node's receive for a tag, and returns whether another may yield more.
    pub fn take(&mut self, end: usize, tag: usize) -> bool {
        let node = node_of(end);
        let Some((outcome, buffer)) = self.receives[node][tag].and_then(|id| self.poll(end, id))
        else {
            return false;
        };
        self.receives[node][tag] = None;
        match outcome {
            Ok(delivery) => {
                self.check(
                    if node == 0 { 2 * delivery.source.index() } else { end },
                    tag,
                    &delivery,
                );
                true
            }
            Err(error) if error.kind() == ErrorKind::TooLarge => {
                assert!(
                    matches!(buffer, Some(Room::Buffer(it)) if it.len() < error.message_len().unwrap())
                );
                false
            }
            Err(error) => {
                let cut = |(end, app): (usize, &App)| node_of(end) == node && app.cut;
                assert!(
                    error.kind() == ErrorKind::Closed || self.apps.iter().enumerate().any(cut),
                    "{error}"
                );
                // What arrived behind a message that was cut off is still to be read.
                let rest = self.pattern(end, Space::USER, tag);
                self.network.engine(end).probe(&rest).is_some()
            }
        }
    }

    fn check(&mut self, end: usize, tag: usize, delivery: &Delivery) {
        let (app, bytes) = (&mut self.apps[end], bytes(delivery));
        // A cut loses the messages that were not whole, but none arrives damaged or out of order.
        while app.cut && app.due[tag].front().is_some_and(|(_, due)| due != bytes) {
            app.due[tag].pop_front();
        }
        assert!(
            app.due[tag].pop_front().is_some_and(|(_, due)| due == bytes),
            "wrong on tag {tag}"
        );
    }

    pub fn read_all(&mut self) {
        let mut read_one_of_each = |end| {
            for tag in 0..TAGS {
                self.step(end, &Step::Cancel { tag });
                self.step(end, &Step::Post { tag, capacity: None, any_source: false });
            }
            self.network.settle();
            let taken = (0..TAGS).filter(|&tag| self.take(end, tag)).count();
            (0..TAGS).for_each(|tag| self.step(end, &Step::Cancel { tag }));
            (taken, self.apps.len())
        };
        let ends = read_one_of_each(0).1;
        while (0..ends).map(|end| read_one_of_each(end).0).sum::<usize>() > 0 {}
        self.network.settle();
    }
}

pub fn bytes(delivery: &Delivery) -> &[u8] {
    match &delivery.payload {
        Payload::Tiny(bytes) => &bytes.0[..delivery.header.len],
        Payload::Buffer(buffer) => &buffer[..delivery.header.len],
        Payload::InRegion(_) => panic!("no receive here has a region"),
    }
}
