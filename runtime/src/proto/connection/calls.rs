//! The application's calls on a connection. After one that starts something, the caller has it transmit.

use super::admission::OVERHEAD;
use super::{Connection, StreamId};
use crate::proto::event::{Events, Garbage};
use crate::proto::ids::OpId;
use crate::proto::output::Serial;
use crate::proto::rma::Blocks;
use crate::transport::{Gather, RemoteAddress};
use crate::wire::frame::{ClaimId, Frame, Header, RegionId, Space};
use crate::{Error, Result};

impl Connection {
    /// Whether the caller may add a message to the stream itself, since it is short and nothing stands in its way.
    #[inline(always)]
    pub(crate) fn may_send_at_once(&mut self, header: Header) -> bool {
        self.may_take(header) && self.is_messages_turn() && self.sends.may_send_at_once(header)
    }

    /// Counts such a message.
    #[inline(always)]
    pub(crate) fn on_sent_at_once(&mut self, header: Header) {
        self.sends.on_sent_at_once(header, &mut self.output);
        self.since_bulk += header.len + OVERHEAD;
        self.count_reply(header);
    }

    /// Puts a copy of a message in line, if it is tiny and there is nothing to wait for. Returns whether it did.
    #[inline(always)]
    pub(crate) fn send_tiny(&mut self, header: Header, payload: &[u8]) -> bool {
        // A run leaves in one write, so there is none without coalescing.
        self.outbox_limit > 1
            && self.may_take(header)
            && self.sends.admit_tiny(header, payload, &mut self.output)
    }

    #[inline(always)]
    fn may_take(&self, header: Header) -> bool {
        self.lifecycle.is_open() && header.len <= self.parameters.max_message_len
    }

    /// Puts a message in line, and returns an operation if there is something to wait for.
    pub(crate) fn send(
        &mut self,
        header: Header,
        payload: Gather,
        new_op: impl FnOnce() -> OpId,
        events: &mut Events,
    ) -> Result<Option<OpId>> {
        if let Err(error) = self.check_sendable(header) {
            events.garbage.push(Garbage::Gather(payload));
            return Err(error);
        }
        self.count_reply(header);
        Ok(self.sends.send(header, payload, new_op, &mut self.output, events))
    }

    pub(crate) fn check_sendable(&self, header: Header) -> Result<()> {
        if !(header.space == Space::REPLY && self.lifecycle.allows_late_reply()) {
            self.check_open()?;
        }
        let limit = self.parameters.max_message_len;
        if header.len > limit {
            let limit = format!("its max_message_len of {limit}");
            return Err(self.blame(&Error::too_large(header.len, limit)));
        }
        Ok(())
    }

    #[inline(always)]
    fn count_reply(&mut self, header: Header) {
        if header.space == Space::REPLY {
            let in_hand = &mut self.arrivals.tally.requests_in_hand;
            *in_hand = in_hand.saturating_sub(1);
        }
    }

    /// Takes note that a call whose request of `len` bytes was put in line has begun, or has ended.
    pub(crate) fn count_call(&mut self, len: usize, begins: bool) {
        self.sends.admission.count_call(len, begins);
    }

    /// Whether a byte stream may fill its window, rather than keep to a few short writes.
    pub(crate) fn streams_have_room(&self) -> bool {
        self.sends.streams_have_room()
    }

    /// Finishes `op` when the byte streams have room.
    pub(crate) fn await_room_for_streams(&mut self, op: OpId, events: &mut Events) {
        match self.check_open() {
            Ok(()) if !self.streams_have_room() => self.sends.await_room_for_streams(op),
            outcome => events.finish(op, outcome.map(|()| 0)),
        }
    }

    /// An error if the peer has not got all that was sent, and never will.
    pub(crate) fn check_delivery(&self) -> Result<()> {
        self.lifecycle.delivery().unwrap_or_else(|| self.lifecycle.stop_error().map_or(Ok(()), Err))
    }

    /// Starts a put, get or atomic, and returns its number unless it has finished already. With `remote`,
    /// the start of the region, the link does the first two.
    pub(crate) fn access(
        &mut self,
        op: OpId,
        mut blocks: Blocks,
        remote: Option<RemoteAddress>,
        events: &mut Events,
    ) -> Option<Serial> {
        match self.check_open() {
            Ok(()) => self.initiator.start(op, blocks, remote, &mut self.output, events),
            Err(error) => {
                blocks.release(events);
                events.finish(op, Err(error));
                None
            }
        }
    }

    /// Drops the blocks of a put or get that have not started.
    pub(crate) fn withdraw_access(&mut self, serial: Serial, events: &mut Events) {
        self.initiator.withdraw(serial, events);
        // A flush, a close or an unlock may have been waiting for it.
        if !self.has_ended() {
            self.output.request_transmit(events);
        }
    }

    pub(crate) fn lock(
        &mut self,
        op: OpId,
        region: RegionId,
        slot: u64,
        exclusive: bool,
        events: &mut Events,
    ) -> ClaimId {
        let claim = self.claims.start(op);
        self.locks += 1;
        match self.check_open() {
            Ok(()) => self.output.emit(Frame::Lock { claim, region, slot, exclusive }),
            Err(error) => self.claims.answer(claim, Err(error), events),
        }
        claim
    }

    /// Ends a claim. If it was `used`, the lock passes on after the accesses begun so far.
    pub(crate) fn unlock(&mut self, claim: ClaimId, used: bool, events: &mut Events) {
        self.claims.answer(claim, Ok(0), events);
        self.locks -= 1;
        if used && !self.initiator.is_idle() {
            self.unlocks.push_back((self.initiator.next_serial(), claim));
        } else {
            self.post(Frame::Unlock { claim, used }, events);
        }
    }

    pub(crate) fn open_stream(&mut self, tag: u64) -> StreamId {
        self.streams.open(tag)
    }

    /// An open stream as a message that is sent now must name it.
    pub(crate) fn stream_on_wire(&self, stream: StreamId) -> StreamId {
        self.streams.on_wire(stream)
    }

    pub(in crate::proto) fn close_stream(&mut self, stream: StreamId) {
        self.streams.close(stream);
    }

    /// Finishes `op` when the peer has all messages so far, and all accesses so far have ended.
    pub(crate) fn flush(&mut self, op: OpId, events: &mut Events) {
        match self.lifecycle.delivery() {
            Some(delivery) => events.finish(op, delivery.map(|()| 0)),
            None => self.sends.flush(op, self.initiator.next_serial(), &mut self.output),
        }
    }

    pub(crate) fn begin_close(&mut self, events: &mut Events) {
        if !self.has_ended() {
            self.lifecycle.close(None);
            self.output.request_transmit(events);
        }
    }

    /// Finishes `op` when the peer has all messages so far, and knows that this side is closing.
    pub(crate) fn close(&mut self, op: OpId, events: &mut Events) {
        if self.has_ended() {
            return self.flush(op, events);
        }
        self.lifecycle.close(Some(op));
        self.output.request_transmit(events);
    }

    /// Refuses all new operations, and asks to be ended. `op` finishes when it has been.
    pub(crate) fn abort(&mut self, op: OpId, cause: Error, events: &mut Events) {
        if self.has_ended() {
            return events.finish(op, Ok(0));
        }
        self.lifecycle.abort(op, &cause);
        self.fail(cause, events);
    }

    /// Fails `op` with the reason why no more messages will come, once there is one.
    pub(crate) fn watch(&mut self, op: OpId, events: &mut Events) {
        self.lifecycle.watch(op, events);
    }

    /// Undoes what can be undone of a send, flush, close or watch whose future was dropped.
    pub(crate) fn withdraw(&mut self, op: OpId, events: &mut Events) {
        if self.lifecycle.withdraw(op) || self.sends.withdraw(op, &mut self.output, events) {
            events.finish(op, Ok(0));
        }
    }

    /// Takes note that an operation runs on with nobody awaiting it.
    pub(crate) fn abandon(&mut self, op: OpId, events: &mut Events) {
        if let Err(cause) = self.sends.abandon(op) {
            self.fail(cause, events);
        }
    }
}
