//! One worker's protocol state: its connections, its mailbox and its view of the regions.
//!
//! What concerns one connection alone is called on that [`Connection`]. An ended connection stays
//! until it has no handle and no message that the application can reach.

use std::sync::Arc;

use foldhash::HashSet;

use super::connection::{Connection, Holder, Parameters, StreamId};
use super::event::{Event, Events};
use super::flow::{Budget, Credit};
use super::ids::{ConnectionId, ReceiveId};
use super::input::Input;
use super::mailbox::{Delivery, Mailbox, Peers, Received, Room, Wanted};
use super::matching::Pattern;
use super::output::Purpose;
use super::rma::{RegionTable, Regions};
use super::unread::Unread;
use crate::memory::{Peeked, Pool, Span};
use crate::transport::Completion;
use crate::wire::frame::{Header, RegionId, Space};
use crate::wire::hello::Features;
use crate::{Access, Config, Counters, Error, ErrorKind, Result};

/// What an ended connection costs beyond its messages.
const ENDED_COST: u64 = 4096;
/// Ended connections may keep this much even if the worker's budget is smaller.
const LEAST_FOR_ENDED: u64 = 64 << 20;

fn shut_down() -> Error {
    Error::new(ErrorKind::Closed, "the worker was shut down")
}

pub(crate) struct Engine {
    config: Config,
    peers: Peers,
    mailbox: Mailbox,
    regions: Regions,
    /// Whether the application receives on the worker, and so can read what no endpoint can.
    reads_any_source: bool,
    /// Ended connections with unread messages: those without a handle, and those not accepted.
    dropped: Unread,
    unaccepted: Unread,
    /// The counters of the connections that have been forgotten.
    retired: Counters,
    /// From the worker's shutdown on, the connections from which messages may still come.
    draining: Option<HashSet<ConnectionId>>,
}

impl Engine {
    pub(crate) fn new(config: Config, pool: Arc<Pool>, regions: Arc<RegionTable>) -> Self {
        Self {
            peers: Peers::default(),
            mailbox: Mailbox::new(pool, Budget::new(config.worker_budget())),
            regions: Regions::new(regions),
            reads_any_source: false,
            dropped: Unread::default(),
            unaccepted: Unread::default(),
            retired: Counters::default(),
            draining: None,
            config,
        }
    }

    pub(crate) fn add(&mut self, parameters: Parameters) -> ConnectionId {
        let has_lanes = parameters.features.has(Features::LANES);
        let credit = Credit::new(&self.config, has_lanes, self.mailbox.budget.clone());
        let id = self.peers.connections.next_id();
        self.peers.connections.insert(Connection::new(id, parameters, &self.config, credit));
        if let Some(draining) = &mut self.draining {
            // Once the set is empty, the worker's receives have failed.
            if !draining.is_empty() {
                draining.insert(id);
            }
            self.peers.connections[id].begin_close(&mut self.peers.events);
        }
        id
    }

    /// An error once the worker has begun to shut down.
    pub(crate) fn check_running(&self) -> Result<()> {
        self.draining.as_ref().map_or(Ok(()), |_| Err(shut_down()))
    }

    /// Returns the connections that have not ended, for the caller to close. Receives on the worker fail
    /// once all of those have brought their last message.
    pub(crate) fn shut_down(&mut self) -> Vec<ConnectionId> {
        for connection in self.peers.connections.values_mut() {
            connection.left_to_shutdown |= connection.holder != Holder::Application;
        }
        let live = || self.peers.connections.values().filter(|it| !it.has_ended());
        let sending = live().filter(|it| it.end_of(Space::USER).is_none());
        self.draining = Some(sending.map(|it| it.output.id()).collect());
        let ids = live().map(|it| it.output.id()).collect();
        self.drained(None);
        ids
    }

    /// Takes note that no more messages will come from `source`.
    fn drained(&mut self, source: Option<ConnectionId>) {
        let Some(draining) = &mut self.draining else { return };
        let was_awaited = source.is_none_or(|id| draining.remove(&id));
        if was_awaited && draining.is_empty() {
            self.mailbox.close(shut_down(), &mut self.peers.events);
        }
    }

    /// Why no more messages will come for `pattern`, once the application may know.
    pub(crate) fn end_of(&self, pattern: &Pattern) -> Option<Error> {
        self.mailbox.end_of(pattern, &self.peers)
    }

    #[inline(always)]
    pub(crate) fn connection(&mut self, id: ConnectionId) -> &mut Connection {
        &mut self.peers.connections[id]
    }

    /// A connection, with the events that its methods add to.
    #[inline(always)]
    pub(crate) fn split(&mut self, id: ConnectionId) -> (&mut Connection, &mut Events) {
        (&mut self.peers.connections[id], &mut self.peers.events)
    }

    #[inline(always)]
    pub(crate) fn events(&mut self) -> &mut Events {
        &mut self.peers.events
    }

    pub(crate) fn counters(&self) -> Counters {
        let mut total = self.retired;
        self.peers.connections.values().for_each(|it| total.add(&it.output.counters));
        total
    }

    /// Takes `direct` bytes that the link put at the reader's target, and then `bytes`. An error ends
    /// the connection.
    pub(crate) fn feed(&mut self, id: ConnectionId, direct: usize, bytes: &[u8]) -> Result<()> {
        self.input(id).feed(direct, bytes)
    }

    /// Takes short messages from the start of a link's `next` bytes, and returns how many bytes that has used up.
    pub(crate) fn feed_in_place(&mut self, id: ConnectionId, next: Peeked<'_>) -> Result<usize> {
        self.input(id).feed_in_place(next)
    }

    #[inline(always)]
    fn input(&mut self, id: ConnectionId) -> Input<'_> {
        let Self { config, peers, mailbox, regions, .. } = self;
        Input { id, max_message_len: config.max_message_len(), peers, mailbox, regions }
    }

    /// Takes the end of a piece of work from the link. An error ends the connection.
    pub(crate) fn complete(&mut self, id: ConnectionId, mut completion: Completion) -> Result<()> {
        let undone = std::mem::take(&mut completion.undone.0);
        let (connection, events) = self.split(id);
        let Some((purpose, outcome)) = connection.output.complete(completion, events)? else {
            return Ok(());
        };
        match purpose {
            Purpose::Send { charge } => outcome.map(|()| connection.on_sent(charge, events)),
            Purpose::Receive(seq) => {
                outcome?;
                let message = connection.arrivals.incomplete(seq).ok_or_else(Error::link_fault)?;
                self.mailbox.on_landed(message, &mut self.peers)
            }
            Purpose::Access(piece) => {
                if !undone.is_empty() {
                    connection.redo_as_frames(piece, undone, events);
                }
                connection.finish_piece(piece, outcome.map(|()| 0), events);
                Ok(())
            }
        }
    }

    /// Moves what is due into the connection's output. Returns whether more waits for room there.
    #[inline]
    pub(crate) fn transmit(&mut self, id: ConnectionId) -> bool {
        if self.peers.connections[id].arrivals.wants_budget() {
            self.mailbox.spend_budget(id, &mut self.peers);
        }
        self.peers.connections[id].transmit(&mut self.regions, &mut self.peers.events)
    }

    /// An error if the connection must end although its link works.
    #[inline]
    pub(crate) fn check(&mut self, id: ConnectionId) -> Result<()> {
        self.peers.connections[id].check_readable(self.reads_any_source, &mut self.peers.events)
    }

    /// All that was written has left this process. Returns whether the link has no more use.
    pub(crate) fn flushed(&mut self, id: ConnectionId) -> bool {
        if self.peers.connections[id].on_flushed(&mut self.peers.events) {
            self.mailbox.fail_posted(id, &mut self.peers);
            self.drained(Some(id));
        }
        self.connection(id).is_finished()
    }

    /// Ends a connection whose link has been dropped. `cause` is `None` if it was finished. Returns
    /// the error, unless everything had arrived in both directions.
    pub(crate) fn end(&mut self, id: ConnectionId, cause: Option<&Error>) -> Result<()> {
        let outcome = self.peers.connections[id].end(cause, &mut self.peers.events);
        self.mailbox.end(id, &mut self.peers);
        self.drained(Some(id));
        self.review(id);
        outcome
    }

    /// The commonest case of [`take_ready`](Self::take_ready). It writes the message where it is to stay.
    #[inline(always)]
    pub(crate) fn take_in_order(&mut self, wanted: Wanted<'_>, to: &mut Delivery) -> Option<()> {
        self.reads_any_source |= wanted.pattern.source.is_none();
        self.mailbox.take_in_order(wanted, to, &mut self.peers)?;
        self.message_taken(to.source);
        Some(())
    }

    /// How many short messages from `source` wait, beyond which no receive has looked.
    pub(crate) fn waiting_in_order(&self, source: ConnectionId) -> usize {
        self.mailbox.waiting_in_order(source)
    }

    /// Whether no message that has been read can be the next for `pattern`.
    #[inline(always)]
    pub(crate) fn has_none_for(&mut self, pattern: &Pattern) -> bool {
        self.reads_any_source |= pattern.source.is_none();
        self.mailbox.has_none_for(pattern)
    }

    /// After that, takes a short message from the start of a link's next bytes, which have not been
    /// [fed](Self::feed). Returns the number of bytes that it has used up.
    #[inline(always)]
    pub(crate) fn take_direct(
        &mut self,
        next: (ConnectionId, Peeked<'_>),
        wanted: Wanted<'_>,
        to: &mut Delivery,
    ) -> Option<usize> {
        let wanted =
            Wanted { longest: wanted.longest.min(self.config.max_message_len()), ..wanted };
        self.mailbox.take_direct(next, wanted, to, &mut self.peers)
    }

    #[inline(always)]
    pub(crate) fn take_ready(&mut self, pattern: &Pattern) -> Option<Delivery> {
        self.reads_any_source |= pattern.source.is_none();
        let delivery = self.mailbox.take_ready(pattern, &mut self.peers)?;
        self.message_taken(delivery.source);
        Some(delivery)
    }

    /// Asks for the payload of the earliest message that fits. Returns whether there is one.
    pub(crate) fn fetch_first(&mut self, pattern: &Pattern) -> Result<bool> {
        self.mailbox.fetch_first(pattern, &mut self.peers)
    }

    pub(crate) fn probe(&mut self, pattern: &Pattern) -> Option<(ConnectionId, Header)> {
        self.reads_any_source |= pattern.source.is_none();
        self.mailbox.probe(pattern, &mut self.peers)
    }

    pub(crate) fn discard_first(&mut self, pattern: &Pattern) -> Option<(ConnectionId, Header)> {
        self.reads_any_source |= pattern.source.is_none();
        let discarded = self.mailbox.discard_first(pattern, &mut self.peers);
        discarded.inspect(|&(source, _)| self.message_taken(source))
    }

    pub(crate) fn post_receive(&mut self, pattern: Pattern, room: Option<Room>) -> ReceiveId {
        self.reads_any_source |= pattern.source.is_none();
        self.mailbox.post(pattern, room, &mut self.peers)
    }

    /// The receive's end, if it has come. The id is then spent.
    #[inline(always)]
    pub(crate) fn poll_receive(&mut self, id: ReceiveId) -> Option<Received> {
        let received = self.mailbox.poll(id, &mut self.peers)?;
        if let Ok(delivery) = &received.0 {
            self.message_taken(delivery.source);
        }
        Some(received)
    }

    /// The id is spent.
    pub(crate) fn cancel_receive(&mut self, id: ReceiveId) {
        self.mailbox.cancel(id, &mut self.peers);
    }

    /// Forgets a byte stream whose notice has been sent, and throws away what has come for it.
    pub(crate) fn close_stream(&mut self, id: ConnectionId, stream: StreamId) {
        self.connection(id).close_stream(stream);
        for space in [stream.data_space(), stream.notice_space()] {
            let pattern = Pattern { tag: stream.tag, mask: u64::MAX, space, source: Some(id) };
            while self.discard_first(&pattern).is_some() {}
        }
    }

    /// Takes note that a connection is about to send from one of this context's regions.
    pub(crate) fn lend_region(&mut self, id: ConnectionId, region: RegionId) {
        // A region of another context is unknown here, and its revocation waits for the transfer.
        let _ = self.regions.open(region, Access::empty(), id);
    }

    /// No frame touches the region after this. Returns the connections whose links may still hold it.
    pub(crate) fn revoke(&mut self, region: RegionId, span: &Span) -> Vec<ConnectionId> {
        let Peers { connections, events } = &mut self.peers;
        let users = self.regions.forget(region, events).into_iter();
        users
            .filter(|&id| connections.get_mut(id).map(|it| it.detach(span, events)).is_some())
            .collect()
    }

    /// Takes note of who has the endpoint now. One that nobody has closes.
    pub(crate) fn set_holder(&mut self, id: ConnectionId, holder: Holder) {
        let (connection, events) = self.split(id);
        connection.holder = holder;
        if holder == Holder::Nobody {
            connection.begin_close(events);
        }
        self.review(id);
    }

    /// Takes note that the application's last handle of the worker is gone.
    pub(crate) fn stop_reading_any_source(&mut self) {
        self.reads_any_source = false;
        let Peers { connections, events } = &mut self.peers;
        let dropped = connections.values_mut().filter(|it| it.is_dropped());
        dropped.for_each(|connection| connection.output.request_transmit(events));
    }

    /// An error if the unread messages of ended connections leave no room for another peer.
    pub(crate) fn make_room(&mut self) -> Result<()> {
        let limit = self.mailbox.budget.limit().max(LEAST_FOR_ENDED);
        while self.dropped.total() + self.unaccepted.total() > limit {
            if !self.config.drop_unread() {
                let text = "unread messages of ended endpoints fill the worker_budget; \
                            receive them, or set drop_unread to drop the oldest";
                return Err(Error::new(ErrorKind::Exhausted, text));
            }
            let oldest = self.dropped.oldest().or(self.unaccepted.oldest());
            self.drop_unread(oldest.expect("the totals have entries"));
        }
        Ok(())
    }

    /// The caller makes a handle for a message that it takes, which reviews a dropped connection. An
    /// unaccepted one has a handle already.
    #[inline(always)]
    fn message_taken(&mut self, id: ConnectionId) {
        if self.unaccepted.total() > 0 && self.connection(id).holder == Holder::Listener {
            self.review(id);
        }
    }

    /// Counts what an ended connection keeps, or forgets it if the application can reach nothing of it.
    fn review(&mut self, id: ConnectionId) {
        let connection = &self.peers.connections[id];
        if !connection.has_ended() {
            return;
        }
        let (holder, tally) = (connection.holder, &connection.arrivals.tally);
        let cost = (tally.present > 0).then(|| connection.arrivals.credit.share() + ENDED_COST);
        // Only what a receive on the worker can clear away counts against a server that never accepts.
        self.unaccepted
            .set(id, cost.filter(|_| holder == Holder::Listener && tally.is_reachable()));
        self.dropped.set(id, cost.filter(|_| holder == Holder::Nobody));
        if holder != Holder::Nobody {
            return;
        }
        // While one message can give a handle back, the others stay readable through that handle.
        if !tally.is_reachable() {
            self.discard_unread(id);
        }
        // An application that has never received on the worker probably never will, so it keeps only
        // the latest messages.
        while !self.reads_any_source && self.dropped.total() > self.mailbox.budget.limit() / 4 {
            self.drop_unread(self.dropped.oldest().expect("the total has entries"));
        }
    }

    fn drop_unread(&mut self, id: ConnectionId) {
        let connection = self.connection(id);
        let (peer, count) = (&connection.parameters.name, connection.arrivals.tally.present);
        tracing::warn!(peer, count, "discarding unread messages of an ended endpoint");
        connection.lose_unread();
        self.discard_unread(id);
    }

    fn discard_unread(&mut self, id: ConnectionId) {
        self.mailbox.discard_from(id, &mut self.peers);
        self.dropped.set(id, None);
        self.unaccepted.set(id, None);
        let connection = self.connection(id);
        if connection.holder == Holder::Nobody && connection.arrivals.tally.present == 0 {
            self.retired.add(&self.peers.connections.remove(id).output.counters);
            self.peers.events.push(Event::Forgotten(id));
        }
    }

    /// Whether nothing is left of any connection, message or receive.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn is_empty(&self) -> bool {
        self.peers.connections.values().next().is_none()
            && self.mailbox.is_empty()
            && self.dropped.total() + self.unaccepted.total() == 0
    }

    /// Checks that the budgets add up, and returns how much of the worker's is in use.
    #[cfg(test)]
    pub(super) fn audit(&self) -> u64 {
        let connections = || self.peers.connections.values();
        let shares = connections().map(|connection| connection.arrivals.credit.share());
        assert_eq!(shares.sum::<u64>(), self.mailbox.budget.in_use());
        for connection in connections() {
            connection.audit();
            self.mailbox.audit(connection);
        }
        self.mailbox.budget.in_use()
    }
}
