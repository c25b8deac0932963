//! One peer's state machine.
//!
//! A [`Connection`] owns the parts that concern one peer and its life cycle. It decides what may start,
//! shares the link between messages and bulk transfers, and closes. Once it has ended it sends
//! nothing and has no operation in flight.

mod admission;
mod arrivals;
mod flushes;
mod keepalive;
mod lifecycle;
mod reader;
mod send_queue;
mod streams;
mod transmit;

use std::collections::VecDeque;

use self::admission::OVERHEAD;
pub(crate) use self::admission::STREAM_WINDOW;
use self::arrivals::Arrivals;
use self::keepalive::Keepalive;
pub(crate) use self::keepalive::TICKS;
use self::lifecycle::{Lifecycle, Stage, Traffic};
use self::reader::Reader;
pub(super) use self::reader::{Destination, PartialPayload};
use self::send_queue::SendQueue;
pub(crate) use self::streams::StreamId;
use self::streams::Streams;
use super::event::{Event, Events, Garbage};
use super::flow::Credit;
use super::ids::{ConnectionId, OpId, Table};
use super::locks::Claims;
use super::output::{Charge, Output, Piece, Serial};
use super::rma::{Blocks, Initiator, Responder};
use crate::transport::{Gather, RemoteAddress, Span, Work};
use crate::wire::frame::{
    ClaimId, FetchMode, Frame, Header, LONGEST_PIECE, Lane, RegionId, Seq, Space,
};
use crate::wire::hello::Features;
use crate::{Config, Error, ErrorKind, Result};

/// Messages stay in the backlog while the outbox holds this much.
const OUTBOX_FULL: usize = 1 << 20;

pub(crate) type Connections = Table<ConnectionId, Connection>;

/// What the hello and the link have settled.
#[derive(Clone, Debug)]
pub(crate) struct Parameters {
    /// How errors name the peer.
    pub(crate) name: String,
    pub(crate) eager_limit: usize,
    pub(crate) piece_len: usize,
    pub(crate) batch_len: usize,
    pub(crate) placement: bool,
    /// The peer's limit.
    pub(crate) max_message_len: usize,
    pub(crate) features: Features,
}

/// Who has the endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Holder {
    Application,
    /// It waits to be accepted.
    Listener,
    Nobody,
}

pub(crate) struct Connection {
    pub(crate) parameters: Parameters,
    pub(super) holder: Holder,
    /// Whether the application did not have the endpoint when the worker's shutdown took hold of it.
    pub(super) left_to_shutdown: bool,
    lifecycle: Lifecycle,
    pub(crate) output: Output,
    pub(crate) reader: Reader,
    pub(crate) arrivals: Arrivals,
    pub(super) responder: Responder,
    pub(super) keepalive: Keepalive,
    sends: SendQueue,
    initiator: Initiator,
    claims: Claims,
    /// The locks that this side holds or awaits.
    locks: usize,
    streams: Streams,
    /// Locks to give up once the accesses before the one named have ended, in order.
    unlocks: VecDeque<(Serial, ClaimId)>,
    /// How full the outbox may be for more to join it. Without coalescing it must be empty.
    outbox_limit: usize,
    /// What messages have taken of the link since bulk transfers last had a turn.
    since_bulk: usize,
}

/// What the rest of the worker asks.
impl Connection {
    pub(super) fn new(
        id: ConnectionId,
        mut parameters: Parameters,
        config: &Config,
        credit: Credit,
    ) -> Self {
        parameters.piece_len = parameters.piece_len.clamp(1, LONGEST_PIECE);
        parameters.eager_limit = parameters.eager_limit.min(LONGEST_PIECE);
        Self {
            holder: Holder::Application,
            left_to_shutdown: false,
            lifecycle: Lifecycle::new(
                parameters.name.clone(),
                parameters.features.has(Features::LATE_REPLIES),
            ),
            output: Output::new(id),
            reader: Reader::default(),
            arrivals: Arrivals::new(credit),
            responder: Responder::default(),
            keepalive: Keepalive::new(),
            sends: SendQueue::new(
                config.send_budget(),
                parameters.eager_limit,
                parameters.features.has(Features::LANES),
            ),
            initiator: Initiator::default(),
            claims: Claims::default(),
            locks: 0,
            streams: Streams::new(parameters.features.has(Features::RELATIVE_STREAMS)),
            unlocks: VecDeque::new(),
            outbox_limit: if config.coalesce() { OUTBOX_FULL } else { 1 },
            since_bulk: 0,
            parameters,
        }
    }

    /// The same error, naming this peer.
    #[cold]
    pub(crate) fn blame(&self, error: &Error) -> Error {
        error.context(&self.parameters.name)
    }

    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.lifecycle.has_ended()
    }

    /// Whether an access may go straight to a mapping. One under a lock may not: the lock passes on when the
    /// owner ends this connection, and that stops only what goes over the link.
    #[inline]
    pub(crate) fn may_use_mappings(&self) -> bool {
        self.lifecycle.is_open() && self.locks == 0
    }

    /// An error unless a new operation may start.
    #[inline]
    pub(crate) fn check_open(&self) -> Result<()> {
        self.lifecycle.check_open()
    }

    /// Why no more messages will come in `space`, once the application may know.
    #[inline]
    pub(crate) fn end_of(&self, space: Space) -> Option<Error> {
        self.lifecycle.end_of(space)
    }

    /// Whether exiting now would lose a message whose send has resolved.
    pub(crate) fn has_unsent(&self) -> bool {
        self.sends.holds_payloads() || !self.output.outbox.is_empty()
    }

    /// Emits a frame from outside [`transmit`](Self::transmit), unless the link is gone.
    pub(crate) fn post(&mut self, frame: Frame, events: &mut Events) {
        if !self.has_ended() {
            self.output.emit(frame);
            self.output.request_transmit(events);
        }
    }

    pub(super) fn fail(&self, cause: Error, events: &mut Events) {
        events.push(Event::Failed(self.output.id(), cause));
    }

    /// Counts one tick of the liveness deadline, and returns whether the deadline has passed.
    pub(crate) fn tick(&mut self, events: &mut Events) -> bool {
        if let Some(frame) = self.keepalive.tick() {
            self.post(frame, events);
        }
        self.keepalive.has_expired()
    }

    /// Lets go of a region that is being revoked, so that a slow peer cannot hold it.
    pub(super) fn detach(&mut self, region: &Span, events: &mut Events) {
        self.output.outbox.detach(region);
        self.reader.stop_put(region, events);
        self.output.reclaim(events);
    }
}

/// The application's calls. After one that starts something, the caller has the connection transmit.
impl Connection {
    /// Emits the header of a short message if nothing stands in the way, and returns whether it did. The
    /// caller must then add the payload to the stream.
    #[inline(always)]
    pub(crate) fn send_at_once(&mut self, header: Header) -> bool {
        let sent = self.lifecycle.is_open()
            && header.len <= self.parameters.max_message_len
            && self.is_messages_turn()
            && self.sends.send_at_once(header, &mut self.output);
        if sent {
            self.since_bulk += header.len + OVERHEAD;
            self.count_reply(header);
        }
        sent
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

    pub(super) fn close_stream(&mut self, stream: StreamId) {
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

/// What comes from the peer and the link. An error ends the connection.
impl Connection {
    /// Checks the header of a message with `eager` bytes of credit, and returns its number.
    #[inline(always)]
    pub(super) fn on_header(&mut self, space: Space, eager: usize) -> Result<Seq> {
        if !self.lifecycle.expects(space) {
            return Err(Error::protocol("a message after the close"));
        }
        self.arrivals.credit.spend(space, eager)?;
        Ok(self.arrivals.next_seq())
    }

    /// Whether the stream's next frame may be a message of the user's with `eager` bytes of credit, which is
    /// taken without being read.
    #[inline(always)]
    pub(super) fn admits_directly(&self, eager: usize) -> bool {
        self.lifecycle.is_open()
            && !self.reader.is_in_mid_frame()
            && self.reader.fault.is_none()
            && self.arrivals.credit.covers_message(eager)
    }

    /// Counts such a message.
    #[inline(always)]
    pub(super) fn on_taken_directly(&mut self, eager: usize) {
        self.arrivals.credit.spend_on_message(eager);
        self.arrivals.next_seq();
        self.arrivals.tally.taken += 1;
        self.reader.last_payload_len = 0;
        self.keepalive.heard = true;
        self.keepalive.heard_payload |= eager > 0;
    }

    /// How many more of the user's messages the peer may send.
    #[inline(always)]
    pub(super) fn messages_allowed(&self) -> u64 {
        if self.lifecycle.expects(Space::USER) {
            self.arrivals.credit.messages_promised()
        } else {
            0
        }
    }

    /// Renumbers a byte stream's message, and returns whether anything can still read the message.
    pub(super) fn is_wanted(&mut self, header: &mut Header) -> bool {
        header.space < Space::FIRST_STREAM || self.streams.on_message(header)
    }

    /// Acts on a frame that concerns neither the mailbox nor the regions.
    pub(super) fn on_control(&mut self, frame: Frame, events: &mut Events) -> Result<()> {
        match frame {
            Frame::Go { mode: FetchMode::Placed, .. } if !self.parameters.placement => {
                return Err(Error::protocol("placement on a link without it"));
            }
            Frame::Go { seq, mode } => self.sends.on_go(seq, mode, &mut self.output, events)?,
            Frame::Credit { headers, bytes, full } => {
                self.sends.allowance(Lane::Messages).on_credit(headers, bytes, full);
            }
            Frame::LaneCredit { lane, headers, bytes, full, blocked } => {
                let allowance = self.sends.allowance(lane);
                allowance.on_credit(headers, bytes, full);
                allowance.is_blocked = blocked;
            }
            Frame::Flush { count } => self.arrivals.on_flush(count),
            Frame::Ack { count } => self.sends.on_ack(count)?,
            Frame::Matched { seq } => {
                // The worker of a dropped endpoint may begin to receive after its `StopSending`.
                if !self.sends.on_matched(seq, events) && self.lifecycle.stop_error().is_none() {
                    return Err(Error::protocol("a match that was not asked about"));
                }
            }
            Frame::Closing {} => self.on_close(Stage::RepliesOnly)?,
            Frame::Close {} => self.on_close(Stage::Closed)?,
            Frame::StopReplies {} => self.lifecycle.on_stop_replies()?,
            Frame::StopSending {} => {
                self.lifecycle.on_stop_sending();
                let error = self.lifecycle.stop_error().expect("it was just stopped");
                self.sends.fail_waiting(&error, &mut self.output, events)?;
            }
            Frame::Ping {} => self.output.emit(Frame::Pong {}),
            Frame::Pong {} => {}
            Frame::Done { status, value } => {
                let piece = self.initiator.on_done(status, events)?;
                self.finish_piece(piece, status.outcome(value), events);
            }
            Frame::Locked { claim, status, holder_died } => {
                let outcome =
                    status.outcome(holder_died.into()).map_err(|error| self.blame(&error));
                self.claims.answer(claim, outcome, events);
            }
            other => unreachable!("{other:?} is for the mailbox or the regions"),
        }
        Ok(())
    }

    fn on_close(&mut self, stage: Stage) -> Result<()> {
        self.lifecycle.on_close(stage)?;
        self.arrivals.next_seq();
        Ok(())
    }

    /// Returns the piece that a `Got` frame answers, and where its bytes go.
    pub(super) fn on_got(&mut self, len: usize) -> Result<(Piece, Gather)> {
        self.initiator.on_got(len)
    }

    /// Takes back the part of a piece that the link could not do. The piece is finished afterwards.
    #[cold]
    pub(super) fn redo_as_frames(&mut self, piece: Piece, undone: Vec<Work>, events: &mut Events) {
        self.initiator.redo_as_frames(piece, undone, events);
    }

    pub(super) fn finish_piece(&mut self, piece: Piece, outcome: Result<u64>, events: &mut Events) {
        let outcome = outcome.map_err(|error| self.blame(&error));
        self.initiator.finish_piece(piece, outcome, events);
    }

    /// The link has sent a placed payload.
    pub(super) fn on_sent(&mut self, charge: Charge, events: &mut Events) {
        self.sends.refund(charge, &mut self.output, events);
    }
}

/// Closing and ending.
impl Connection {
    fn traffic(&self) -> Traffic {
        Traffic {
            quiet: self.sends.is_announced() && self.initiator.is_idle(),
            delivered: self.sends.is_delivered(),
            acked: self.sends.is_acked(),
            complete: self.arrivals.is_complete(),
            arriving: self.arrivals.is_arriving(),
        }
    }

    /// Whether no call or receive can be made on the endpoint.
    #[inline]
    pub(super) fn is_dropped(&self) -> bool {
        self.holder == Holder::Nobody || self.left_to_shutdown
    }

    #[cold]
    fn transmit_close(&mut self, events: &mut Events) {
        if self.is_dropped() && self.lifecycle.decline_replies() {
            self.output.emit(Frame::StopReplies {});
        }
        let requests = (self.arrivals.tally.requests_in_hand, self.arrivals.tally.requests);
        if let Some(frame) = self.lifecycle.next_frame(self.traffic(), requests, events) {
            self.sends.emit_closing(frame, &mut self.output);
        }
    }

    /// Stops a peer that waits for reading which cannot happen, because the endpoint was dropped with
    /// its receive budget full. An error means that the link has no more use.
    #[inline]
    pub(super) fn check_readable(&mut self, worker_reads: bool, events: &mut Events) -> Result<()> {
        if !self.is_dropped()
            || !self.arrivals.is_blocking_peer()
            || worker_reads && self.arrivals.tally.is_reachable()
        {
            return Ok(());
        }
        let (untold, hang_up) = self.lifecycle.stop_peer(self.traffic());
        if untold {
            self.post(Frame::StopSending {}, events);
        }
        let text = "the endpoint was dropped with its receive budget full";
        if hang_up { Err(Error::new(ErrorKind::Closed, text)) } else { Ok(()) }
    }

    /// Whether the driver should flush the link and then call `Engine::flushed`.
    #[inline]
    pub(crate) fn wants_flush(&self) -> bool {
        !self.lifecycle.is_open()
            && self.output.outbox.is_empty()
            && self.lifecycle.awaits_flush(self.traffic())
    }

    /// Returns whether the application has just been told of an end of the peer's messages.
    pub(super) fn on_flushed(&mut self, events: &mut Events) -> bool {
        self.lifecycle.on_flushed(self.traffic(), events)
    }

    pub(super) fn lose_unread(&mut self) {
        self.lifecycle.lose_unread();
    }

    pub(super) fn is_finished(&self) -> bool {
        self.lifecycle.is_finished(self.traffic())
    }

    /// Ends every operation, once the link is gone. `cause` is `None` if the connection is finished.
    /// Returns the error, unless everything had arrived in both directions.
    pub(super) fn end(&mut self, cause: Option<&Error>, events: &mut Events) -> Result<()> {
        self.finish_flushes(events);
        let outcome = self.lifecycle.end(cause, self.traffic(), events);
        let incoming = self.check_open().expect_err("it has ended");
        let outgoing = self.lifecycle.delivery().and_then(Result::err).unwrap_or(incoming.clone());

        // These hold spans of the buffers that go back to their receives afterwards.
        self.output.clear(events);
        self.reader.take_payload(events);
        (self.reader, self.responder, self.unlocks) = Default::default();
        self.sends.fail(&outgoing, events);
        self.initiator.fail(&outgoing, events);
        self.claims.fail(&incoming, events);
        outcome
    }
}

#[cfg(test)]
impl Connection {
    pub(super) fn is_waiting(&self, op: OpId) -> bool {
        self.sends.admission.contains(op)
    }

    pub(super) fn audit(&self) {
        self.sends.audit(self.output.charge_in_flight());
    }
}
