//! A message's way out: it waits for admission, then for credit, leaves eagerly or by rendezvous, and
//! is acknowledged.
//!
//! Admitted messages leave in the order of their sends, and are numbered from zero as they leave. One
//! passes earlier ones only if those are of another lane, which the receiver has said is blocked.

use std::collections::VecDeque;

use super::admission::{OVERHEAD, Outgoing, SendBudget, Ticket};
use super::backlog::{Admitted, TinyRun};
use super::flushes::Flushes;
use crate::proto::event::{Events, Garbage};
use crate::proto::flow::{Allowance, STREAM_HEADERS, SendProtocol};
use crate::proto::hashing::{RunMap, RunSet};
use crate::proto::ids::OpId;
use crate::proto::output::{Charge, Output, Purpose, Serial};
use crate::transport::{Gather, Outbox, Work};
use crate::wire::frame::{FetchMode, Frame, Header, Lane, Seq};
use crate::{Error, ErrorKind, Result};

/// A large payload sends this much in pieces before the next has a turn.
const TURN: usize = 4 << 20;

/// A payload of up to this length is copied behind its header, which costs less than queueing it.
const AT_ONCE_UP_TO: usize = 4 << 10;

/// The most that is copied so that senders get their payloads back from a peer that has stopped reading.
const COPIED_UP_TO: usize = 16 << 20;

struct Offered {
    seq: Seq,
    payload: Gather,
    charge: Charge,
}

pub(super) struct SendQueue {
    pub(super) admission: SendBudget,
    has_lanes: bool,
    allowances: [Allowance; 4],
    /// By lane, the admitted messages that have not left.
    backlog: [VecDeque<Admitted>; 4],
    /// Those, and the ones that wait for admission.
    unannounced: usize,
    tickets: u64,
    /// Whether the next message waits for credit.
    stalled: bool,
    offered: RunMap<Seq, Offered>,
    /// Payloads that the receiver has asked for in the stream. They take turns.
    streaming: VecDeque<Offered>,
    /// What the first of `streaming` has sent in its turn.
    streamed: usize,
    /// The sends that finish when a receive has taken their message.
    confirms: RunMap<Seq, (OpId, Lane)>,
    /// The writes of byte streams that have not been read.
    unread_writes: usize,
    /// The writers that wait for the byte streams to have room.
    narrowed: RunSet<OpId>,
    /// The numbers given out, to messages and to the frames that close the connection.
    numbered: u64,
    /// The number after the last message's.
    messages_end: u64,
    acked: u64,
    ack_asked: u64,
    flushes: Flushes,
}

impl SendQueue {
    pub(super) fn new(budget: usize, eager_limit: usize, has_lanes: bool) -> Self {
        let allowance = |lane| match lane {
            Lane::Replies => Allowance::unlimited(eager_limit),
            _ => Allowance::new(eager_limit),
        };
        Self {
            admission: SendBudget::new(budget),
            has_lanes,
            allowances: Lane::ALL.map(allowance),
            backlog: Default::default(),
            unannounced: 0,
            tickets: 0,
            stalled: false,
            offered: RunMap::default(),
            streaming: VecDeque::new(),
            streamed: 0,
            confirms: RunMap::default(),
            unread_writes: 0,
            narrowed: RunSet::default(),
            numbered: 0,
            messages_end: 0,
            acked: 0,
            ack_asked: 0,
            flushes: Flushes::default(),
        }
    }

    #[inline(always)]
    pub(super) fn allowance(&mut self, lane: Lane) -> &mut Allowance {
        &mut self.allowances[if self.has_lanes { lane } else { Lane::Messages } as usize]
    }

    /// Whether every message so far has left or been offered.
    #[inline(always)]
    pub(super) fn is_announced(&self) -> bool {
        self.unannounced == 0
    }

    /// Whether the peer has every message so far.
    pub(super) fn is_delivered(&self) -> bool {
        self.is_announced() && self.acked >= self.messages_end
    }

    /// Whether it has also acknowledged the closing frames so far.
    pub(super) fn is_acked(&self) -> bool {
        self.is_announced() && self.acked == self.numbered
    }

    /// Whether any payload has yet to be handed over.
    pub(super) fn holds_payloads(&self) -> bool {
        self.admission.used() > 0
    }

    /// Whether a byte stream may fill its window, rather than keep to a few short writes.
    pub(super) fn streams_have_room(&self) -> bool {
        self.unread_writes < STREAM_HEADERS / 2 && self.admission.streams_halves() < 2
    }

    /// Finishes `op` when the byte streams have room again. That is at half of what took it away, so that many
    /// writers are not woken for each write.
    pub(super) fn await_room_for_streams(&mut self, op: OpId) {
        self.narrowed.insert(op);
    }

    #[inline]
    fn widen_streams(&mut self, events: &mut Events) {
        if !self.narrowed.is_empty()
            && self.unread_writes < STREAM_HEADERS / 4
            && self.admission.streams_halves() == 0
        {
            self.narrowed.drain().for_each(|op| events.finish(op, Ok(0)));
        }
    }

    #[inline(always)]
    pub(super) fn is_streaming(&self) -> bool {
        !self.streaming.is_empty()
    }

    #[inline(always)]
    pub(super) fn has_flushes(&self) -> bool {
        !self.flushes.is_empty()
    }

    fn next_ticket(&mut self) -> Ticket {
        self.tickets += 1;
        Ticket(self.tickets)
    }
}

/// The application's calls.
impl SendQueue {
    /// Whether a message is short, has credit, and has none ahead of it.
    #[inline(always)]
    pub(super) fn may_send_at_once(&mut self, header: Header) -> bool {
        header.len <= AT_ONCE_UP_TO
            && !header.confirm
            && self.is_announced()
            && self.allowance(Lane::of(header.space)).protocol(header.len)
                == Some(SendProtocol::Eager)
    }

    /// Counts such a message.
    #[inline(always)]
    pub(super) fn on_sent_at_once(&mut self, header: Header, output: &mut Output) {
        count_sent(header.len, output);
        self.number_messages(1);
        self.spend_on_eager(Lane::of(header.space), header.len, output);
        output.counters.bytes_copied += header.len as u64;
    }

    /// Admits a copy of a message if it is tiny and the send budget has room. Returns whether it did.
    #[inline(always)]
    pub(super) fn admit_tiny(
        &mut self,
        header: Header,
        payload: &[u8],
        output: &mut Output,
    ) -> bool {
        let lane = Lane::Messages;
        if !TinyRun::takes(header) || !self.admits(lane, header.len) {
            return false;
        }
        match self.backlog[lane as usize].back_mut() {
            Some(Admitted::Run(run)) if run.ticket == Ticket(self.tickets) && run.has_room() => {
                run.push(header, payload);
            }
            _ => {
                let mut run = TinyRun::new(self.next_ticket());
                run.push(header, payload);
                self.backlog[lane as usize].push_back(Admitted::Run(run));
            }
        }
        self.unannounced += 1;
        self.admission.take(lane, header.len);
        count_sent(header.len, output);
        output.counters.bytes_copied += header.len as u64;
        true
    }

    /// Puts a message in line. If the caller has anything to wait for, this makes an operation with
    /// `new_op`. That finishes on admission, or on a match if the header asks to confirm one.
    pub(super) fn send(
        &mut self,
        header: Header,
        payload: Gather,
        new_op: impl FnOnce() -> OpId,
        output: &mut Output,
        events: &mut Events,
    ) -> Option<OpId> {
        let lane = Lane::of(header.space);
        let message = Outgoing { ticket: self.next_ticket(), header, payload };
        self.unannounced += 1;
        self.unread_writes += usize::from(lane == Lane::Streams && header.confirm);
        if self.admits(lane, header.len) {
            let op = header.confirm.then(new_op);
            self.admit(lane, message, op, output);
            return op;
        }
        tracing::trace!(len = header.len, "a send waits for the send budget");
        let op = new_op();
        self.admission.push(lane, op, message);
        self.admit_waiting(lane, output, events);
        Some(op)
    }

    pub(super) fn flush(&mut self, op: OpId, accesses: Serial, output: &mut Output) {
        let ticket = self.next_ticket();
        self.flushes.push(op, ticket, accesses);
        self.advance_flushes(output);
    }

    /// Takes a send, a flush or a writer out of line, and returns whether it still stood there.
    pub(super) fn withdraw(&mut self, op: OpId, output: &mut Output, events: &mut Events) -> bool {
        let Some(Outgoing { header, payload, .. }) = self.admission.remove(op) else {
            return self.narrowed.remove(&op) || self.flushes.withdraw(op);
        };
        events.garbage.push(Garbage::Gather(payload));
        self.unannounced -= 1;
        self.admit_waiting(Lane::of(header.space), output, events);
        self.advance_flushes(output);
        output.request_transmit(events);
        true
    }

    /// Takes note that nobody awaits `op` any more. An error ends the connection.
    pub(super) fn abandon(&mut self, op: OpId) -> Result<()> {
        match self.admission.abandon(op) {
            true => Err(Error::protocol("the peer sends requests but takes no answers")),
            false => Ok(()),
        }
    }

    /// Whether a new message need not wait for admission.
    #[inline]
    fn admits(&self, lane: Lane, len: usize) -> bool {
        self.admission.first(lane).is_none() && self.has_room(lane, len)
    }

    #[inline]
    fn has_room(&self, lane: Lane, len: usize) -> bool {
        self.admission.has_room(lane, len, self.backlog[lane as usize].is_empty())
    }

    #[inline]
    fn admit_waiting(&mut self, lane: Lane, output: &mut Output, events: &mut Events) {
        while let Some((op, first)) = self.admission.first(lane)
            && self.has_room(lane, first.header.len)
        {
            let message = self.admission.remove(op).expect("it was just seen");
            let confirm = message.header.confirm.then_some(op);
            if confirm.is_none() {
                events.finish(op, Ok(0));
            }
            self.admit(lane, message, confirm, output);
        }
    }

    #[inline]
    fn admit(&mut self, lane: Lane, message: Outgoing, confirm: Option<OpId>, output: &mut Output) {
        count_sent(message.header.len, output);
        self.admission.take(lane, message.header.len);
        self.backlog[lane as usize].push_back(Admitted::One(message, confirm));
    }

    /// Asks for the acknowledgement that flushes need, once the messages before them have left.
    #[inline]
    fn advance_flushes(&mut self, output: &mut Output) {
        if !self.flushes.wait_for_messages() {
            return;
        }
        let admitted = self.backlog.iter().filter_map(|lane| Some(lane.front()?.first().0));
        let waiting = Lane::ALL.iter().filter_map(|&it| Some(self.admission.first(it)?.1.ticket));
        let (unsent, count) = (admitted.chain(waiting).min(), self.messages_end);
        if self.flushes.advance(unsent, count) && self.acked.max(self.ack_asked) < count {
            self.ack_asked = count;
            output.emit(Frame::Flush { count });
        }
    }
}

#[inline(always)]
fn count_sent(len: usize, output: &mut Output) {
    output.counters.messages_sent += 1;
    output.counters.bytes_sent += len as u64;
}

/// Leaving.
impl SendQueue {
    /// Returns the first number.
    #[inline(always)]
    fn number_messages(&mut self, count: u64) -> Seq {
        self.numbered += count;
        self.messages_end = self.numbered;
        Seq(self.numbered - count)
    }

    /// Emits `Closing` or `Close`, which take a number like a message.
    pub(super) fn emit_closing(&mut self, frame: Frame, output: &mut Output) {
        debug_assert!(self.is_announced());
        self.numbered += 1;
        output.emit(frame);
    }

    /// Gives back a message's part of the send budget.
    #[inline]
    pub(super) fn refund(&mut self, charge: Charge, output: &mut Output, events: &mut Events) {
        self.admission.refund(charge);
        self.admit_waiting(charge.lane, output, events);
        self.widen_streams(events);
    }

    #[inline(always)]
    fn spend_on_eager(&mut self, lane: Lane, len: usize, output: &mut Output) {
        self.allowance(lane).spend(SendProtocol::Eager, len);
        output.counters.eager_sent += 1;
    }

    /// The lane of the next message and how it can leave, or `None` if there is none that has credit.
    #[inline(always)]
    pub(super) fn next_message(&mut self, output: &mut Output) -> Option<(Lane, SendProtocol)> {
        if self.is_announced() { None } else { self.choose_message(output) }
    }

    fn choose_message(&mut self, output: &mut Output) -> Option<(Lane, SendProtocol)> {
        let (mut earliest, mut waits) = (None::<(Ticket, Lane, Option<SendProtocol>)>, false);
        for lane in Lane::ALL {
            let Some((ticket, len)) = self.backlog[lane as usize].front().map(Admitted::first)
            else {
                continue;
            };
            let allowance = self.allowance(lane);
            let protocol = allowance.protocol(len);
            waits |= protocol.is_none();
            if !allowance.is_blocked && earliest.is_none_or(|(first, ..)| ticket < first) {
                earliest = Some((ticket, lane, protocol));
            }
        }
        if !std::mem::replace(&mut self.stalled, waits) && waits {
            output.counters.credit_waits += 1;
            tracing::trace!("a message waits for credit");
        }
        earliest.and_then(|(_, lane, protocol)| Some((lane, protocol?)))
    }

    /// Emits the next message or run of them, and returns about how much of the link that takes.
    pub(super) fn emit_message(
        &mut self,
        (lane, protocol): (Lane, SendProtocol),
        output: &mut Output,
        events: &mut Events,
    ) -> usize {
        let (Outgoing { header, payload, .. }, confirm) =
            match self.backlog[lane as usize].pop_front().expect("it has a protocol") {
                Admitted::One(message, confirm) => (message, confirm),
                Admitted::Run(run) => return self.emit_run(run, output, events),
            };
        let (seq, charge) = (self.number_messages(1), self.admission.charge(lane, header.len));
        self.unannounced -= 1;
        self.confirms.extend(confirm.map(|op| (seq, (op, lane))));
        tracing::trace!(seq = seq.0, len = header.len, ?protocol, "a message leaves");
        let on_link = if protocol == SendProtocol::Rendezvous {
            self.allowance(lane).spend(protocol, header.len);
            output.counters.rendezvous_sent += 1;
            output.emit(Frame::Offer { header });
            self.offered.insert(seq, Offered { seq, payload, charge });
            self.admit_waiting(lane, output, events);
            0
        } else {
            self.spend_on_eager(lane, header.len, output);
            output.pad_for(header.len);
            header.encode_message(output.outbox.tail());
            if header.len < Outbox::COPY_BELOW {
                output.counters.bytes_copied += header.len as u64;
            }
            // An empty payload may have an owner too, so it also passes through the outbox.
            payload.into_spans().for_each(|span| output.outbox.push(span));
            self.refund(charge, output, events);
            header.len
        };
        self.advance_flushes(output);
        on_link + OVERHEAD
    }

    /// Emits as much of a run as has credit, and puts the rest back.
    fn emit_run(&mut self, mut run: TinyRun, output: &mut Output, events: &mut Events) -> usize {
        let lane = Lane::Messages;
        let part = run.first(self.allowance(lane).headers());
        let (count, bytes) = (part.count as u64, part.charge());
        output.outbox.extend(part.frames);
        self.unannounced -= part.count;
        run.advance(part.frames.len());
        if !run.is_empty() {
            self.backlog[lane as usize].push_front(Admitted::Run(run));
        }
        let seq = self.number_messages(count);
        tracing::trace!(seq = seq.0, count, "tiny messages leave");
        self.allowance(lane).spend_on_tiny(count);
        output.counters.eager_sent += count;
        self.refund(Charge { lane, bytes }, output, events);
        self.advance_flushes(output);
        bytes
    }

    /// Emits the next piece of a payload that is streaming, if there is one.
    pub(super) fn emit_data(
        &mut self,
        piece_len: usize,
        output: &mut Output,
        events: &mut Events,
    ) -> usize {
        let Some(Offered { seq, payload, charge }) = self.streaming.front_mut() else { return 0 };
        let (piece, charge) = (payload.split_to(piece_len), *charge);
        let len = piece.len();
        self.streamed += len;
        output.pad_for(len);
        output.emit(Frame::Data { seq: *seq, len });
        output.outbox.push(piece);
        if payload.is_empty() {
            self.streamed = 0;
            self.streaming.pop_front();
            self.refund(charge, output, events);
        } else if self.streamed >= TURN {
            self.streamed = 0;
            self.streaming.rotate_left(1);
        }
        len
    }
}

/// What comes from the peer, and the end.
impl SendQueue {
    pub(super) fn on_go(
        &mut self,
        seq: Seq,
        mode: FetchMode,
        output: &mut Output,
        events: &mut Events,
    ) -> Result<()> {
        let offered = self.offered.remove(&seq);
        let offered = offered.ok_or_else(|| Error::protocol("a go for nothing offered"))?;
        let charge = offered.charge;
        match mode {
            FetchMode::Stream => self.streaming.push_back(offered),
            FetchMode::Placed => {
                output.submit(Purpose::Send { charge }, [Work::Send(offered.payload)])
            }
            FetchMode::Discard => {
                events.garbage.push(Garbage::Gather(offered.payload));
                self.refund(charge, output, events);
            }
        }
        Ok(())
    }

    /// Returns whether a send was waiting for this.
    pub(super) fn on_matched(&mut self, seq: Seq, events: &mut Events) -> bool {
        let Some((op, lane)) = self.confirms.remove(&seq) else { return false };
        self.unread_writes -= usize::from(lane == Lane::Streams);
        events.finish(op, Ok(0));
        self.widen_streams(events);
        true
    }

    pub(super) fn on_ack(&mut self, count: u64) -> Result<()> {
        if count < self.acked || count > self.numbered {
            return Err(Error::protocol("an acknowledgement of what was not sent"));
        }
        self.acked = count;
        Ok(())
    }

    /// `oldest` is the first access that has not ended. With a `failure`, no acknowledgement will come.
    pub(super) fn finish_flushes(
        &mut self,
        oldest: Serial,
        failure: Option<&Error>,
        events: &mut Events,
    ) {
        self.flushes.finish((self.acked, oldest), failure, events);
    }

    /// Fails the sends that wait for admission, for a match or for their payloads. The messages keep their
    /// places, so that a peer which reads on after all finds no gap. An error ends the connection.
    pub(super) fn fail_waiting(
        &mut self,
        error: &Error,
        output: &mut Output,
        events: &mut Events,
    ) -> Result<()> {
        for (op, message) in self.admission.drain() {
            events.finish(op, Err(error.clone()));
            self.admit(Lane::of(message.header.space), message, None, output);
        }
        self.fail_confirms(error, events);
        let queued =
            self.backlog.iter_mut().flatten().filter_map(|it| Some(&mut it.alone()?.0.payload));
        let payloads = queued.chain(self.offered.values_mut().map(|offered| &mut offered.payload));
        let awaited: Vec<_> = payloads.filter(|it| it.is_witnessed()).collect();
        if awaited.iter().map(|it| it.len()).sum::<usize>() > COPIED_UP_TO {
            let text = "the peer dropped its endpoint, and left large messages unread";
            return Err(Error::new(ErrorKind::PeerLost, text));
        }
        events
            .garbage
            .extend(awaited.into_iter().map(|it| Garbage::Gather(it.replace_with_copy())));
        Ok(())
    }

    fn fail_confirms(&mut self, error: &Error, events: &mut Events) {
        let admitted = self.backlog.iter_mut().flatten().filter_map(|it| it.alone()?.1.take());
        let ops = admitted
            .chain(self.confirms.drain().map(|(_, (op, _))| op))
            .chain(self.narrowed.drain());
        ops.for_each(|op| events.finish(op, Err(error.clone())));
    }

    /// Fails every operation, once the link is gone.
    pub(super) fn fail(&mut self, error: &Error, events: &mut Events) {
        let mut ended = std::mem::replace(self, Self::new(0, 0, false));
        for (op, message) in ended.admission.drain() {
            events.finish(op, Err(error.clone()));
            events.garbage.push(Garbage::Gather(message.payload));
        }
        ended.fail_confirms(error, events);
        ended.flushes.ops().for_each(|op| events.finish(op, Err(error.clone())));
        events.drop_later(ended);
    }

    /// Checks that the send budget holds what is queued and no more, given what the link has.
    #[cfg(test)]
    pub(super) fn audit(&self, with_link: usize) {
        let queued = self.backlog.iter().flatten().map(|admitted| match admitted {
            Admitted::One(Outgoing { header, .. }, _) => {
                self.admission.charge(Lane::of(header.space), header.len).bytes
            }
            Admitted::Run(run) => run.first(u64::MAX).charge(),
        });
        let offered = self.offered.values().chain(&self.streaming).map(|it| it.charge.bytes);
        let charged: usize = queued.chain(offered).sum();
        assert_eq!(charged + with_link, self.admission.used());
    }
}
