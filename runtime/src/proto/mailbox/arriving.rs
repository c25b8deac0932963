//! Takes what arrives into the mailbox. An error ends the connection.

use super::incoming::{Body, Incoming};
use super::payload::{Payload, buffer_len};
use super::{Mailbox, Peers, count_whole, label};
use crate::memory::Span;
use crate::proto::connection::Connection;
use crate::proto::event::Event;
use crate::proto::ids::{ConnectionId, MessageId};
use crate::proto::matching::Placement;
use crate::wire::frame::{Header, Seq, Space};
use crate::{Error, Result};

impl Mailbox {
    /// Takes the tiny messages at the start of `bytes` that wait in order, and accounts for them together.
    /// Returns what follows them, if there are any.
    #[inline(always)]
    pub(in crate::proto) fn on_tiny_run<'a>(
        &mut self,
        source: ConnectionId,
        mut bytes: &'a [u8],
        peers: &mut Peers,
    ) -> Result<Option<&'a [u8]>> {
        let connection = &mut peers.connections[source];
        let mut most = if self.tentative.is_empty() { connection.messages_allowed() } else { 0 };
        let (matcher, mut total) = (&mut self.matcher, 0);
        let mut unawaited_tag = None;
        let count = self.in_order.push_tiny(
            source,
            #[inline(always)]
            || {
                most = most.checked_sub(1)?;
                // Copying a fixed length is faster, so the last few of a read go the long way.
                let (header, tiny, len) = Header::decode_tiny(bytes)?;
                let waits = unawaited_tag == Some(header.tag)
                    || matcher.first_receive(label(source, &header)).is_none();
                waits.then(|| {
                    unawaited_tag = Some(header.tag);
                    (total, bytes) = (total + header.len, &bytes[len..]);
                    (matcher.next_order(), header, tiny)
                })
            },
        );
        if count == 0 {
            return Ok(None);
        }
        connection.arrivals.add_tiny(count)?;
        connection.reader.last_payload_len = 0;
        connection.output.counters.messages_received += count;
        connection.output.counters.bytes_received += total as u64;
        Ok(Some(bytes))
    }

    /// Takes a message that has come in one piece.
    #[inline(always)]
    pub(in crate::proto) fn on_whole(
        &mut self,
        source: ConnectionId,
        header: Header,
        payload: Payload,
        peers: &mut Peers,
    ) -> Result<()> {
        let connection = &mut peers.connections[source];
        let seq = connection.on_header(header.space, buffer_len(header.len))?;
        count_whole(connection, header.len);
        if header.is_plain()
            && self.tentative.is_empty()
            && self.matcher.first_receive(label(source, &header)).is_none()
        {
            connection.arrivals.tally.present += 1;
            connection.arrivals.credit.in_order().add_message(buffer_len(header.len));
            self.in_order.push(source, self.matcher.next_order(), header, payload);
        } else {
            self.arrive(
                source,
                Incoming { header, seq, body: Body::Whole(payload), hold: None },
                peers,
            );
        }
        Ok(())
    }

    /// Takes the header of a message whose payload follows in pieces or is offered.
    pub(in crate::proto) fn on_header(
        &mut self,
        source: ConnectionId,
        header: Header,
        eager: bool,
        peers: &mut Peers,
    ) -> Result<Seq> {
        let connection = &mut peers.connections[source];
        let seq = connection.on_header(header.space, if eager { header.len } else { 0 })?;
        if !eager && header.len <= connection.parameters.eager_limit {
            connection.arrivals.credit.widen_for(header.space, header.len);
        }
        let body = if eager { Body::Expected } else { Body::Offered };
        self.arrive(source, Incoming { header, seq, body, hold: None }, peers);
        Ok(seq)
    }

    fn arrive(&mut self, source: ConnectionId, mut message: Incoming, peers: &mut Peers) {
        if message.header.space == Space::USER {
            self.index_in_order(Some(source), peers);
        }
        let connection = &mut peers.connections[source];
        let wanted = connection.is_wanted(&mut message.header);
        let arrivals = &mut connection.arrivals;
        arrivals.tally.present += 1;
        arrivals.tally.endpoint_only += usize::from(message.is_endpoint_only());
        arrivals.tally.requests += usize::from(message.header.space == Space::REQUEST);
        let order = self.matcher.next_order();
        let id = self.matcher.add_message(label(source, &message.header), order, message);
        let message = &self.matcher.messages[id].data;
        match message.body {
            Body::Offered => arrivals.add_offer(message.seq, id, message.header.len),
            Body::Expected => arrivals.add_eager(message.seq, id),
            _ => {}
        }
        if wanted { self.place_message(id, peers) } else { self.discard(id, peers) }
    }

    /// Returns the message that the next `len` bytes in the stream belong to, and where they go.
    pub(in crate::proto) fn on_data(
        &mut self,
        source: &Connection,
        seq: Seq,
        len: usize,
    ) -> Result<(MessageId, Span)> {
        let id = source.arrivals.incomplete(seq);
        let id = id.ok_or_else(|| Error::protocol("data that was not asked for"))?;
        let (message, own) = self.matcher.with_receive(id);
        let own = own.map(|receive| &mut receive.room);
        Ok((id, message.data.on_data(len, own, &self.pool)?))
    }

    /// A piece in the stream is in, or the link has placed the whole payload.
    pub(in crate::proto) fn on_landed(&mut self, id: MessageId, peers: &mut Peers) -> Result<()> {
        let message = &mut self.matcher.messages[id];
        if message.data.finish(&self.pool, &mut peers.events)? {
            let connection = &mut peers.connections[message.key.source];
            connection.arrivals.complete(message.data.seq);
            count_whole(connection, message.data.header.len);
            match message.placement {
                Placement::Paired(receive) => {
                    self.commit(receive);
                    peers.events.push(Event::Received(receive));
                }
                Placement::Unplaced => self.remove(id, peers).release(&mut peers.events),
                Placement::Waiting => {
                    let source = message.key.source;
                    self.offer_to_tentative(source, peers);
                }
            }
        }
        Ok(())
    }

    /// Fetches offers and grants credit, as far as the budgets allow.
    pub(in crate::proto) fn spend_budget(&mut self, source: ConnectionId, peers: &mut Peers) {
        let (connection, mut starved) = (&mut peers.connections[source], false);
        while let Some(id) = connection.arrivals.next_prefetch() {
            let message = &mut self.matcher.messages[id].data;
            if !connection.arrivals.credit.can_hold(message.header.len, &mut starved) {
                break;
            }
            connection.arrivals.credit.on_prefetch(message.header.space);
            // With no memory for it now, it is tried again when a receive matches it.
            if message.fetch(None, &self.pool, connection, &mut peers.events).is_err() {
                connection.arrivals.skip_prefetch(message.seq);
            }
        }
        connection.arrivals.credit.top_up(&mut starved, |credit| connection.output.emit(credit));
        if starved && self.starved.replace(source).is_none() {
            tracing::trace!(
                peer = connection.parameters.name,
                "a sender waits for the worker_budget"
            );
        }
    }
}
