//! A worker's messages and receives, from the arrival of a header until the application takes it.
//!
//! A receive is paired with a message as soon as the header is here, but takes it only when it is
//! polled and the payload is whole. Until then either can go back to its place in line, which is what
//! makes dropping a receive safe. A message holds credit exactly while it waits unmatched. Outside a
//! call, the only unplaced messages are unwanted ones whose payload is still on its way.

mod arriving;
mod direct;
mod ending;
mod in_order;
mod incoming;
mod payload;
mod room;
mod tentative;

use std::sync::Arc;

use hashlink::LinkedHashSet;

pub(crate) use self::in_order::Delivery;
use self::in_order::{InOrder, ShortMessage};
use self::incoming::{Body, Incoming};
use self::payload::buffer_len;
pub(crate) use self::payload::{Payload, Tiny};
pub(crate) use self::room::Room;
use super::connection::{Connection, Connections};
use super::event::{Event, Events};
use super::flow::Budget;
use super::ids::{ConnectionId, MessageId, ReceiveId};
use super::matching::{Label, Matcher, Pattern, Placement};
use crate::memory::Pool;
use crate::wire::frame::{FetchMode, Frame, Header, Seq, Space};
use crate::{Error, Result};

struct Receive {
    /// The caller's memory, unless the paired message is arriving in it.
    room: Option<Room>,
    capacity: Option<usize>,
    failure: Option<Error>,
}

/// A receive's end, with the caller's memory unless the payload is in it.
pub(crate) type Received = (Result<Delivery>, Option<Room>);

/// What a receive can take without being posted: a message that fits `pattern` and has up to `longest` bytes.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    pub(crate) pattern: &'a Pattern,
    pub(crate) longest: usize,
}

/// What the mailbox acts on beside its own state.
#[derive(Default)]
pub(crate) struct Peers {
    pub(crate) connections: Connections,
    pub(crate) events: Events,
}

pub(super) struct Mailbox {
    matcher: Matcher<Incoming, Receive>,
    in_order: InOrder,
    pub(super) pool: Arc<Pool>,
    pub(super) budget: Arc<Budget>,
    /// The connections that wait for others to free some of the budget.
    starved: LinkedHashSet<ConnectionId>,
    /// Why no more messages will come from any connection.
    closed: Option<Error>,
    /// The receives that may still give their messages up. While there are any, `in_order` is empty.
    tentative: Vec<ReceiveId>,
}

#[inline(always)]
fn label(source: ConnectionId, header: &Header) -> Label {
    Label { tag: header.tag, space: header.space, source }
}

#[inline(always)]
fn count_whole(connection: &mut Connection, len: usize) {
    connection.output.counters.messages_received += 1;
    connection.output.counters.bytes_received += len as u64;
}

impl Mailbox {
    pub(super) fn new(pool: Arc<Pool>, budget: Arc<Budget>) -> Self {
        let (matcher, in_order, starved) = Default::default();
        Self { matcher, in_order, pool, budget, starved, closed: None, tentative: Vec::new() }
    }

    /// Takes the first of an in-order queue, if that is the earliest message that fits.
    #[inline(always)]
    pub(super) fn take_in_order(
        &mut self,
        Wanted { pattern, longest }: Wanted<'_>,
        to: &mut Delivery,
        peers: &mut Peers,
    ) -> Option<()> {
        let matcher = &mut self.matcher;
        let is_next = |first: &ShortMessage| {
            pattern.accepts(first.label())
                && first.len as usize <= longest
                && matcher
                    .first_message(pattern)
                    .is_none_or(|id| matcher.messages[id].order > first.order)
        };
        self.in_order.pop_if(pattern.source, is_next, to)?;
        // With a source that is known already, the connection is loaded beside the message and not after it.
        let connection = &mut peers.connections[pattern.source.unwrap_or(to.source)];
        let arrivals = &mut connection.arrivals;
        arrivals.credit.in_order().remove_message(buffer_len(to.header.len));
        arrivals.tally.present -= 1;
        arrivals.tally.taken += 1;
        if self.is_credit_awaited(connection) {
            self.credit_returned(to.source, peers);
        }
        Some(())
    }

    /// Takes the earliest message that fits if it is whole: a receive that need not wait.
    #[inline(always)]
    pub(super) fn take_ready(&mut self, pattern: &Pattern, peers: &mut Peers) -> Option<Delivery> {
        let (wanted, mut delivery) = (Wanted { pattern, longest: usize::MAX }, Delivery::default());
        if self.take_in_order(wanted, &mut delivery, peers).is_some() {
            return Some(delivery);
        }
        let id = self.first_waiting(pattern, peers)?;
        self.matcher.messages[id].data.is_whole().then(|| {
            self.commit_overlapping(pattern, id);
            self.deliver(id, peers)
        })
    }

    /// Asks for the payload of the earliest message that fits, whatever the budgets say. Returns
    /// whether there is such a message.
    pub(super) fn fetch_first(&mut self, pattern: &Pattern, peers: &mut Peers) -> Result<bool> {
        let Some(id) = self.first_waiting(pattern, peers) else { return Ok(false) };
        match self.matcher.messages[id].data.body {
            Body::Offered => self.fetch(id, pattern.source.is_some(), peers)?,
            Body::Lost => return Err(self.remove_lost(id, peers)),
            _ => {}
        }
        Ok(true)
    }

    pub(super) fn probe(
        &mut self,
        pattern: &Pattern,
        peers: &mut Peers,
    ) -> Option<(ConnectionId, Header)> {
        let id = self.first_waiting(pattern, peers)?;
        let message = &self.matcher.messages[id];
        Some((message.key.source, message.data.header))
    }

    /// Throws away the earliest message that fits, as if a receive had taken it.
    pub(super) fn discard_first(
        &mut self,
        pattern: &Pattern,
        peers: &mut Peers,
    ) -> Option<(ConnectionId, Header)> {
        let id = self.first_waiting(pattern, peers)?;
        let message = &self.matcher.messages[id];
        let (source, header) = (message.key.source, message.data.header);
        self.discard(id, peers);
        peers.connections[source].arrivals.tally.count_taken(header.space);
        self.offer_to_tentative(source, peers);
        Some((source, header))
    }

    pub(super) fn post(
        &mut self,
        pattern: Pattern,
        room: Option<Room>,
        peers: &mut Peers,
    ) -> ReceiveId {
        let capacity = room.as_ref().map(Room::len);
        let id = self.matcher.add_receive(pattern, Receive { room, capacity, failure: None });
        self.place_receive(id, peers);
        id
    }

    /// The receive's end, if it has come. The id is then spent.
    #[inline(always)]
    pub(super) fn poll(&mut self, id: ReceiveId, peers: &mut Peers) -> Option<Received> {
        let receive = &mut self.matcher.receives[id];
        let outcome = match receive.placement {
            Placement::Paired(message) => match self.matcher.messages[message].data.body {
                Body::Whole(_) => Ok(self.deliver(message, peers)),
                Body::Lost => Err(self.remove_lost(message, peers)),
                _ => return None,
            },
            _ => Err(receive.data.failure.take()?),
        };
        Some((outcome, self.matcher.remove_receive(id).room))
    }

    /// The id is spent, and the receive's message is matched again.
    pub(super) fn cancel(&mut self, id: ReceiveId, peers: &mut Peers) {
        let placement = self.matcher.receives[id].placement;
        self.commit(id);
        self.matcher
            .remove_receive(id)
            .room
            .into_iter()
            .for_each(|it| it.release(&mut peers.events));
        let Placement::Paired(id) = placement else { return };
        let message = &mut self.matcher.messages[id];
        if let Err(cause) = message.data.vacate(&self.pool, &mut peers.events) {
            peers.connections[message.key.source].fail(cause, &mut peers.events);
            return self.remove(id, peers).release(&mut peers.events);
        }
        let message = &self.matcher.messages[id];
        // Once a connection has ended, only receives on the worker wait, and those skip gaps.
        if message.data.is_lost() && self.matcher.first_receive(message.key).is_some() {
            self.remove(id, peers);
        } else {
            self.place_message(id, peers);
        }
    }
}

/// Matching.
impl Mailbox {
    #[inline(always)]
    fn first_waiting(&mut self, pattern: &Pattern, peers: &mut Peers) -> Option<MessageId> {
        let indexed = self.first_indexed(pattern, peers);
        // The in-order queues have only the user's messages.
        if pattern.space != Space::USER || self.in_order.is_empty() {
            return indexed;
        }
        let before = indexed.map_or(u64::MAX, |id| self.matcher.messages[id].order);
        while let Some(&first) = self.in_order.first(pattern.source).filter(|it| it.order < before)
        {
            let id = self.index_first(first.source, peers);
            if pattern.accepts(first.label()) {
                return Some(id);
            }
        }
        indexed
    }

    #[inline(always)]
    fn first_indexed(&mut self, pattern: &Pattern, peers: &mut Peers) -> Option<MessageId> {
        loop {
            let id = self.matcher.first_message(pattern)?;
            if pattern.source.is_some() || !self.matcher.messages[id].data.is_lost() {
                return Some(id);
            }
            self.remove(id, peers);
        }
    }

    /// Moves the in-order queue of `source` to the matcher, or with `None` all of them.
    #[inline]
    fn index_in_order(&mut self, source: Option<ConnectionId>, peers: &mut Peers) {
        while let Some(&ShortMessage { source, .. }) = self.in_order.first(source) {
            self.index_first(source, peers);
        }
    }

    fn index_first(&mut self, source: ConnectionId, peers: &mut Peers) -> MessageId {
        let mut delivery = Delivery::default();
        let first = self.in_order.pop_if(Some(source), |_| true, &mut delivery);
        let order = first.expect("it has a message");
        let Delivery { header, payload, .. } = delivery;
        let credit = &mut peers.connections[source].arrivals.credit;
        let hold = Some(credit.in_order().split_message(buffer_len(header.len)));
        // Nothing asks for the number of a message that is whole and unconfirmed.
        let message = Incoming { header, seq: Seq(0), body: Body::Whole(payload), hold };
        let id = self.matcher.add_message(label(source, &header), order, message);
        self.matcher.queue(id);
        id
    }

    /// Finds a message for an unplaced receive, or else posts it.
    #[inline(always)]
    fn place_receive(&mut self, id: ReceiveId, peers: &mut Peers) {
        let pattern = self.matcher.receives[id].key;
        if let Some(message) = self.first_waiting(&pattern, peers) {
            self.unplace(message, peers);
            if !self.pair(id, message, peers) {
                self.place_message(message, peers);
            } else if self.tentative.last() == Some(&id) {
                self.look_past(id, peers);
            }
            return;
        }
        match self.end_of(&pattern, peers) {
            Some(reason) => self.fail_receive(id, reason, &mut peers.events),
            None => self.matcher.post(id),
        }
    }

    /// Finds a receive for an unplaced message, or else queues it.
    #[inline]
    fn place_message(&mut self, id: MessageId, peers: &mut Peers) {
        let label = self.matcher.messages[id].key;
        while let Some(receive) = self.matcher.first_receive(label) {
            self.matcher.unplace_receive(receive);
            if self.pair(receive, id, peers) {
                return;
            }
        }
        // A call posts its receive before it sends, so a reply without one is for a dropped call.
        if label.space == Space::REPLY {
            return self.discard(id, peers);
        }
        self.matcher.queue(id);
        let message = &mut self.matcher.messages[id].data;
        let credit = &mut peers.connections[label.source].arrivals.credit;
        message.hold = Some(credit.hold(label.space, message.buffer_len()));
        self.offer_to_tentative(label.source, peers);
    }

    /// Pairs an unplaced receive and message, or fails the receive and returns false.
    #[inline(always)]
    fn pair(&mut self, receive_id: ReceiveId, id: MessageId, peers: &mut Peers) -> bool {
        if !self.tentative.is_empty() {
            self.commit_overlapping(&{ self.matcher.receives[receive_id].key }, id);
        }
        self.matcher.pair(receive_id, id);
        let (receive, message) = (&self.matcher.receives[receive_id], &self.matcher.messages[id]);
        let (source, len) = (message.key.source, message.data.header.len);
        let outcome = match (&message.data.body, receive.data.capacity) {
            (Body::Lost, _) => return true,
            (_, Some(capacity)) if capacity < len => {
                let limit = format!("the buffer of {capacity} bytes; it stays queued");
                Err(peers.connections[source].blame(&Error::too_large(len, limit)))
            }
            (Body::Offered, _) => self.fetch(id, receive.key.source.is_some(), peers),
            (Body::Whole(_), _) => {
                peers.events.push(Event::Received(receive_id));
                return true;
            }
            _ => Ok(()),
        };
        match outcome {
            Ok(()) => self.pair_tentatively(receive_id, peers),
            Err(error) => {
                self.fail_receive(receive_id, error, &mut peers.events);
                return false;
            }
        }
        true
    }

    /// Fetches an offered payload for a receive. One on the worker never fails because of one peer, so
    /// if there is no memory for the payload, that peer's connection ends instead.
    fn fetch(&mut self, id: MessageId, on_endpoint: bool, peers: &mut Peers) -> Result<()> {
        let (message, own) = self.matcher.with_receive(id);
        let own = own.map(|receive| &mut receive.room);
        let source = &mut peers.connections[message.key.source];
        match message.data.fetch(own, &self.pool, source, &mut peers.events) {
            Err(error) if on_endpoint => Err(source.blame(&error)),
            Err(error) => {
                source.arrivals.skip_prefetch(message.data.seq);
                source.fail(error, &mut peers.events);
                Ok(())
            }
            Ok(()) => Ok(()),
        }
    }

    fn fail_receive(&mut self, id: ReceiveId, error: Error, events: &mut Events) {
        self.matcher.unplace_receive(id);
        self.matcher.receives[id].data.failure = Some(error);
        events.push(Event::Received(id));
    }

    /// Takes a message out of the unexpected queue or away from its receive.
    #[inline(always)]
    fn unplace(&mut self, id: MessageId, peers: &mut Peers) {
        self.matcher.unplace_message(id);
        let message = &mut self.matcher.messages[id];
        if message.data.hold.take().is_some() {
            let source = message.key.source;
            self.credit_returned(source, peers);
        }
    }

    /// Whether [`credit_returned`](Self::credit_returned) has anything to do.
    #[inline(always)]
    fn is_credit_awaited(&self, connection: &Connection) -> bool {
        connection.arrivals.wants_budget() && !connection.output.is_transmit_due()
            || !self.starved.is_empty()
    }

    /// Lets the senders go on that may have been waiting for credit which has just come back.
    #[inline(never)]
    fn credit_returned(&mut self, source: ConnectionId, peers: &mut Peers) {
        let connection = &mut peers.connections[source];
        if connection.arrivals.wants_budget() {
            connection.output.request_transmit(&mut peers.events);
        }
        self.serve_starved(peers);
    }

    fn serve_starved(&mut self, peers: &mut Peers) {
        if !self.starved.is_empty() && self.budget.has_eased() {
            while let Some(id) = self.starved.pop_front() {
                peers.connections[id].output.request_transmit(&mut peers.events);
            }
        }
    }

    #[inline(always)]
    fn remove(&mut self, id: MessageId, peers: &mut Peers) -> Incoming {
        self.unplace(id, peers);
        let tally = &mut peers.connections[self.matcher.messages[id].key.source].arrivals.tally;
        let message = self.matcher.remove_message(id);
        tally.present -= 1;
        tally.endpoint_only -= usize::from(message.is_endpoint_only());
        tally.requests -= usize::from(message.header.space == Space::REQUEST);
        message
    }

    #[inline(always)]
    fn deliver(&mut self, id: MessageId, peers: &mut Peers) -> Delivery {
        let source = self.matcher.messages[id].key.source;
        let Incoming { header, seq, body, .. } = self.remove(id, peers);
        let Body::Whole(payload) = body else { unreachable!("only whole messages are taken") };
        let connection = &mut peers.connections[source];
        connection.arrivals.tally.count_taken(header.space);
        if header.confirm {
            connection.post(Frame::Matched { seq }, &mut peers.events);
        }
        Delivery { header, source, payload }
    }

    /// Removes a lost message, and returns why it was lost.
    #[cold]
    fn remove_lost(&mut self, id: MessageId, peers: &mut Peers) -> Error {
        let label = self.matcher.messages[id].key;
        self.remove(id, peers);
        peers.connections[label.source].end_of(label.space).expect("the connection has ended")
    }

    /// Throws away a message that has no receive.
    fn discard(&mut self, id: MessageId, peers: &mut Peers) {
        self.unplace(id, peers);
        let message = &self.matcher.messages[id];
        let (connection, seq) = (&mut peers.connections[message.key.source], message.data.seq);
        if message.data.header.confirm {
            connection.post(Frame::Matched { seq }, &mut peers.events);
        }
        match message.data.body {
            // It stays unplaced, and is removed when its payload is in.
            Body::Expected | Body::Arriving { .. } => return,
            Body::Offered => {
                connection.arrivals.answer_offer(seq);
                connection.arrivals.complete(seq);
                connection.post(Frame::Go { seq, mode: FetchMode::Discard }, &mut peers.events);
            }
            Body::Whole(_) | Body::Lost => {}
        }
        self.remove(id, peers).release(&mut peers.events);
    }
}

#[cfg(any(test, fuzzing))]
impl Mailbox {
    pub(super) fn is_empty(&self) -> bool {
        let entries =
            self.matcher.messages.values().count() + self.matcher.receives.values().count();
        entries == 0 && self.in_order.is_empty() && self.budget.in_use() == 0
    }

    /// Checks that each connection's tally is that of its messages, and that those which wait hold credit.
    #[cfg(test)]
    pub(super) fn audit(&self, connection: &Connection) {
        let ids = self.matcher.messages_from(connection.output.id());
        let messages = || ids.iter().map(|&id| &self.matcher.messages[id]);
        assert!(
            messages().all(|it| it.data.hold.is_some() == (it.placement == Placement::Waiting))
        );
        let tally = &connection.arrivals.tally;
        assert_eq!(tally.endpoint_only, messages().filter(|it| it.data.is_endpoint_only()).count());
        assert_eq!(tally.requests, messages().filter(|it| it.key.space == Space::REQUEST).count());
        let without_credit = messages().filter(|it| it.data.hold.is_none()).count();
        assert_eq!(
            tally.present,
            connection.arrivals.credit.held_headers() as usize + without_credit
        );
    }
}
