//! One peer's state machine.
//!
//! A [`Connection`] owns the parts that concern one peer and its life cycle. It decides what may start,
//! shares the link between messages and bulk transfers, and closes. Once it has ended it sends
//! nothing and has no operation in flight.

mod admission;
mod arrivals;
mod backlog;
mod calls;
mod flushes;
mod keepalive;
mod lifecycle;
mod reactions;
mod reader;
mod send_queue;
mod streams;
mod transmit;
mod window;

use std::collections::VecDeque;
use std::time::Duration;

pub(crate) use self::admission::STREAM_WINDOW;
use self::arrivals::Arrivals;
use self::keepalive::Keepalive;
pub(crate) use self::keepalive::TICKS;
use self::lifecycle::{Lifecycle, Traffic};
use self::reader::Reader;
pub(super) use self::reader::{Destination, PartialPayload};
use self::send_queue::SendQueue;
pub(crate) use self::streams::StreamId;
use self::streams::Streams;
use self::window::BulkWindow;
use super::event::{Event, Events};
use super::flow::Credit;
use super::ids::{ConnectionId, Table};
use super::locks::Claims;
use super::output::{Output, Serial};
use super::rma::{Initiator, Responder};
use crate::transport::Span;
use crate::wire::frame::{ClaimId, Frame, LONGEST_PIECE, Space};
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
    /// Whether the link is like a socket. Large payloads then keep to a [`BulkWindow`].
    pub(crate) has_deep_queues: bool,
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
    window: BulkWindow,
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
            output: Output::new(id, parameters.has_deep_queues),
            reader: Reader::default(),
            arrivals: Arrivals::new(credit),
            responder: Responder::default(),
            keepalive: Keepalive::new(),
            sends: SendQueue::new(
                config.send_budget(),
                parameters.eager_limit,
                parameters.features.has(Features::LANES),
            ),
            window: BulkWindow::new(
                parameters.has_deep_queues && parameters.features.has(Features::MARKS),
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

    /// Asks the driver for the time since a fixed moment, if its [`BulkWindow`] needs that. A transmit follows.
    #[inline]
    pub(crate) fn note_time(&mut self, now: impl FnOnce() -> Duration) {
        if self.window.is_enabled() && self.sends.is_streaming() {
            self.window.note_time(now());
        }
    }

    /// Lets go of a region that is being revoked, so that a slow peer cannot hold it.
    pub(super) fn detach(&mut self, region: &Span, events: &mut Events) {
        self.output.outbox.detach(region);
        self.reader.stop_put(region, events);
        self.output.reclaim(events);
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
    pub(super) fn is_waiting(&self, op: super::ids::OpId) -> bool {
        self.sends.admission.contains(op)
    }

    pub(super) fn audit(&self) {
        self.sends.audit(self.output.charge_in_flight());
    }
}
