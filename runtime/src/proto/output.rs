//! What one connection has for its link: bytes for the stream, and work beside it.

use slab::Slab;

use super::event::{Event, Events, Garbage};
use super::ids::ConnectionId;
use crate::transport::{Completion, Gather, Outbox, Span, Work};
use crate::wire::frame::{Frame, Header, Lane, Seq};
use crate::{Counters, Error, Result};

/// A payload of this length is kept this far from the start of a write to a socket.
const PADDED_FROM: usize = 32 << 10;
const PADDING: usize = 48;

/// Numbers a connection's puts, gets and atomics in the order in which they began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Serial(pub(super) u64);

/// A part of an access that is in flight as a whole, and what it takes of its line's window.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub(super) serial: Serial,
    pub(super) blocks: usize,
    pub(super) bytes: usize,
    /// Whether the link does it.
    pub(super) is_direct: bool,
}

/// What a piece of work was submitted for.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Send { charge: Charge },
    Receive(Seq),
    Access(Piece),
}

/// What a queued message takes of its lane's send budget.
#[derive(Clone, Copy)]
pub(super) struct Charge {
    pub(super) lane: Lane,
    pub(super) bytes: usize,
}

/// Work that was submitted under one id.
struct InFlight {
    purpose: Purpose,
    /// The completions that are missing, and the first error of the others.
    missing: usize,
    outcome: Result<()>,
    /// A second handle on the application's memory, so that the link, which runs under the worker's
    /// lock, never drops the last.
    kept: Option<Garbage>,
}

pub(crate) struct Output {
    id: ConnectionId,
    pub(crate) outbox: Outbox,
    /// Work for the link, with its ids. It is submitted before the outbox is next written.
    pub(crate) work: Vec<(u64, Work)>,
    pub(crate) counters: Counters,
    in_flight: Slab<InFlight>,
    transmit_due: bool,
    is_socket: bool,
}

impl Output {
    pub(super) fn new(id: ConnectionId, is_socket: bool) -> Self {
        Self {
            id,
            outbox: Outbox::keeping_spans(),
            work: Vec::new(),
            counters: Counters::default(),
            in_flight: Slab::new(),
            transmit_due: false,
            is_socket,
        }
    }

    pub(super) fn id(&self) -> ConnectionId {
        self.id
    }

    #[inline(always)]
    pub(super) fn emit(&mut self, frame: Frame) {
        frame.encode(self.outbox.tail());
    }

    /// Comes before the frame of a payload of `len` bytes. A long one starts at a page or 16 bytes into it, and the kernel
    /// often starts a write at one. Behind a mere header, its copy would thus go 1 to 31 bytes further into a page than
    /// it comes from, which on Zen 3 doubles the message's latency. A Pong is one byte that any peer ignores.
    #[inline(always)]
    pub(super) fn pad_for(&mut self, len: usize) {
        if len >= PADDED_FROM && self.is_socket {
            (self.outbox.len()..PADDING).for_each(|_| self.emit(Frame::Pong {}));
        }
    }

    /// Emits a message with a copy of its payload.
    #[inline(always)]
    pub(crate) fn emit_copy(&mut self, header: Header, payload: &[u8]) {
        header.encode_message(self.outbox.tail());
        self.outbox.extend(payload);
    }

    #[inline]
    pub(super) fn request_transmit(&mut self, events: &mut Events) {
        if !std::mem::replace(&mut self.transmit_due, true) {
            events.push(Event::Transmit(self.id));
        }
    }

    #[inline]
    pub(super) fn transmitted(&mut self) {
        self.transmit_due = false;
    }

    #[inline]
    pub(crate) fn is_transmit_due(&self) -> bool {
        self.transmit_due
    }

    /// Whether the link has been given all that there is to send.
    #[inline]
    pub(crate) fn is_flushed(&self) -> bool {
        !self.transmit_due && self.outbox.is_empty()
    }

    #[inline]
    pub(crate) fn has_work_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Submits work that completes as one. The link may take the repeated id as a hint to signal only once.
    pub(super) fn submit(&mut self, purpose: Purpose, work: impl IntoIterator<Item = Work>) {
        let (id, first) = (self.in_flight.vacant_key() as u64, self.work.len());
        self.work.extend(work.into_iter().map(|work| (id, work)));
        let span = |work: &Work| match work {
            Work::Receive(span) | Work::Write(span, _) | Work::Read(span, _) => {
                span.block().is_none().then(|| Span::clone(span))
            }
            Work::Send(_) => None,
        };
        let kept = match &self.work[first..] {
            [(_, Work::Send(payload))] => Some(Garbage::Gather(payload.share())),
            [(_, work)] => span(work).map(Garbage::Span),
            many => {
                Some(Garbage::Gather(Gather::from_parts(many.iter().filter_map(|it| span(&it.1)))))
            }
        };
        let missing = self.work.len() - first;
        self.in_flight.insert(InFlight { purpose, missing, outcome: Ok(()), kept });
    }

    /// Returns the purpose and outcome of the work with this id, if this was its last completion.
    pub(super) fn complete(
        &mut self,
        Completion { id, result, .. }: Completion,
        events: &mut Events,
    ) -> Result<Option<(Purpose, Result<()>)>> {
        let work = self.in_flight.get_mut(id as usize).ok_or_else(Error::link_fault)?;
        work.missing -= 1;
        if work.outcome.is_ok() {
            work.outcome = result;
        }
        if work.missing > 0 {
            return Ok(None);
        }
        let InFlight { purpose, outcome, kept, .. } = self.in_flight.remove(id as usize);
        events.garbage.extend(kept);
        Ok(Some((purpose, outcome)))
    }

    /// Whether the link has memory of the application's, in work or on loan.
    pub(crate) fn is_with_link(&self) -> bool {
        self.has_work_in_flight() || self.outbox.has_loans()
    }

    /// Lets go of the payloads that the link has sent.
    #[inline]
    pub(crate) fn reclaim(&mut self, events: &mut Events) {
        self.outbox.reclaim(|span| events.release(span));
    }

    /// What the payloads that the link is sending take of the send budget.
    #[cfg(test)]
    pub(super) fn charge_in_flight(&self) -> usize {
        let charge =
            |purpose| if let Purpose::Send { charge } = purpose { charge.bytes } else { 0 };
        self.in_flight.iter().map(|(_, it)| charge(it.purpose)).sum()
    }

    /// Lets go of everything, once the link is gone.
    pub(super) fn clear(&mut self, events: &mut Events) {
        self.work = Vec::new();
        events.drop_later((std::mem::take(&mut self.outbox), std::mem::take(&mut self.in_flight)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_payload_at_the_start_of_a_write_to_a_socket_is_padded() {
        let padding = |is_socket: bool, ahead: usize, len: usize| {
            let mut output = Output::new(ConnectionId::default(), is_socket);
            output.outbox.extend(&vec![0; ahead]);
            output.pad_for(len);
            output.outbox.len() - ahead
        };
        assert_eq!([0, 40, 100].map(|ahead| padding(true, ahead, 1 << 20)), [48, 8, 0]);
        assert_eq!([padding(true, 0, 4096), padding(false, 0, 1 << 20)], [0, 0]);
    }
}
