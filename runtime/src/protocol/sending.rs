//! A message's way out: it waits for admission, then for credit, and then leaves eagerly or is
//! offered.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::credit::{FLOOR_BYTES, FLOOR_HEADERS, WAITS_UP_TO};
use super::frame::{Frame, Header, Lane, TINY, space};
use super::ops::{OpId, Ops};
use super::peer::{Peer, WorkId};
use crate::transport::{Gather, Outbox, Span, Work};
use crate::{Config, Error, Result};

/// What a queued message takes of the send budget beyond its payload.
const OVERHEAD: usize = 256;
/// Messages stay in the backlog while the outbox holds this much.
const OUTBOX_FULL: usize = 1 << 20;
/// Messages send this much before waiting pieces have a turn.
const MESSAGES_TURN: usize = 256 << 10;
/// The most sends that may stand in line with nobody waiting for them, such as answers to requests.
const MOST_DETACHED: usize = 1 << 16;
/// A payload streams this much before the next has a turn.
pub(super) const TURN: usize = 4 << 20;

struct Outgoing {
    header: Header,
    payload: Gather,
}

/// What stands in line for the send budget.
pub(super) enum Waiter {
    Message(Header, Gather),
    /// It needs no budget, but covers the messages ahead of it.
    Flush,
}

struct Offered {
    seq: u64,
    payload: Gather,
    charge: usize,
}

/// Messages are numbered from zero in the order of their admission.
pub(super) struct Sending {
    waiting: VecDeque<(OpId, Waiter)>,
    backlog: VecDeque<Outgoing>,
    /// Sorted by number.
    offered: VecDeque<Offered>,
    streaming: VecDeque<Offered>,
    /// What the first of `streaming` has sent in its turn.
    streamed: usize,
    /// What messages have taken of the link since pieces last had a turn.
    pub(super) since_bulk: usize,
    confirms: HashMap<u64, OpId>,
    pub(super) admitted: u64,
    budget: usize,
    used: usize,
    header_credit: u64,
    byte_credit: u64,
    receiver_is_full: bool,
    stalled: bool,
    coalesce: bool,
}

impl Sending {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            waiting: VecDeque::new(),
            backlog: VecDeque::new(),
            offered: VecDeque::new(),
            streaming: VecDeque::new(),
            streamed: 0,
            since_bulk: 0,
            confirms: HashMap::default(),
            admitted: 0,
            budget: config.send_budget(),
            used: 0,
            header_credit: FLOOR_HEADERS,
            byte_credit: FLOOR_BYTES,
            receiver_is_full: false,
            stalled: false,
            coalesce: config.coalesce(),
        }
    }

    /// A huge message leaves an eighth of the budget, so that small ones can pass it.
    fn charge(&self, len: usize) -> usize {
        (len + OVERHEAD).min(self.budget - self.budget / 8)
    }

    /// Replies have a second budget on top, and stand first in line. Otherwise two sides whose calls
    /// fill their budgets could each wait to reply, and so never take the other's next request.
    fn admits(&self, header: &Header) -> bool {
        let budgets: usize = if header.space == space::REPLY { 2 } else { 1 };
        self.used + self.charge(header.len) <= budgets * self.budget
    }

    #[cfg(test)]
    pub(super) fn is_waiting(&self, op: OpId) -> bool {
        self.waiting.iter().any(|(each, _)| *each == op)
    }

    /// Whether every message so far has left or been offered.
    #[inline]
    pub(super) fn is_announced(&self) -> bool {
        self.waiting.is_empty() && self.backlog.is_empty()
    }

    #[inline]
    pub(super) fn is_streaming(&self) -> bool {
        !self.streaming.is_empty()
    }

    /// Whether something may join what is in `outbox`.
    #[inline]
    pub(super) fn may_share(&self, outbox: &Outbox) -> bool {
        outbox.len() < if self.coalesce { OUTBOX_FULL } else { 1 } && !outbox.is_packed_full()
    }
}

/// How a message can leave now.
#[derive(PartialEq)]
enum Way {
    Eager,
    Offer,
}

impl Peer {
    #[inline]
    fn way(&self, len: usize) -> Option<Way> {
        let sending: &Sending = &self.sending;
        if sending.header_credit == 0 {
            None
        } else if len <= TINY || len <= self.terms.eager_limit && len as u64 <= sending.byte_credit
        {
            Some(Way::Eager)
        } else {
            let waits: bool = len <= self.terms.eager_limit && len as u64 <= WAITS_UP_TO;
            (!waits || sending.receiver_is_full).then_some(Way::Offer)
        }
    }

    #[inline]
    fn is_messages_turn(&self) -> bool {
        self.sending.may_share(&self.outbox)
            && (self.sending.since_bulk < MESSAGES_TURN || !self.has_bulk())
    }

    /// Sends a short payload by copy if nothing stands in the way, and says whether it did.
    #[inline]
    pub(crate) fn send_at_once(&mut self, header: Header, payload: &[u8]) -> bool {
        let clear: bool = header.len < Outbox::COPY_BELOW
            && !header.confirm
            && self.is_open()
            && self.sending.is_announced()
            && self.is_messages_turn()
            && self.way(header.len) == Some(Way::Eager);
        if clear {
            self.count_admitted(header.len);
            self.emit_eager(header);
            self.outbox.extend(payload);
        }
        clear
    }

    /// Puts a message in line. An operation, if there is one, ends when the message is admitted,
    /// or when it is matched if its header asks to confirm that.
    pub(crate) fn send(
        &mut self,
        header: Header,
        payload: Gather,
        ops: &mut Ops,
    ) -> Result<Option<OpId>> {
        self.check_open()?;
        let limit: usize = self.terms.max_message_len;
        if header.len > limit {
            let limit: String = format!("its max_message_len of {limit}");
            return Err(self.blame(&Error::too_large(header.len, limit)));
        }
        if !header.confirm && self.sending.waiting.is_empty() && self.sending.admits(&header) {
            self.admit(header, payload);
            return Ok(None);
        }
        let op: OpId = ops.start(1);
        self.wait_in_line(op, Waiter::Message(header, payload), ops);
        Ok(Some(op))
    }

    pub(super) fn wait_in_line(&mut self, op: OpId, waiter: Waiter, ops: &mut Ops) {
        let waiting: &mut VecDeque<(OpId, Waiter)> = &mut self.sending.waiting;
        match waiter {
            Waiter::Message(Header { space: space::REPLY, .. }, _) => {
                waiting.push_front((op, waiter))
            }
            _ => waiting.push_back((op, waiter)),
        }
        if waiting.len().is_multiple_of(2 * MOST_DETACHED)
            && waiting.iter().filter(|(op, _)| ops.is_detached(*op)).count() > MOST_DETACHED
        {
            self.condemn(Error::protocol("the peer sends requests but takes no answers"));
        }
        self.admit_waiting(ops);
    }

    /// Takes an operation out of line, if it still stands there.
    pub(super) fn leave_line(&mut self, op: OpId, ops: &mut Ops) {
        if let Some(index) = self.sending.waiting.iter().position(|(each, _)| *each == op) {
            self.sending.waiting.remove(index);
            ops.finish(op, Ok(0));
            self.admit_waiting(ops);
            self.kick();
        }
    }

    fn admit_waiting(&mut self, ops: &mut Ops) {
        while let Some((_, waiter)) = self.sending.waiting.front() {
            if matches!(waiter, Waiter::Message(header, _) if !self.sending.admits(header)) {
                return;
            }
            match self.sending.waiting.pop_front().expect("it was just seen") {
                (op, Waiter::Flush) => self.await_ack(op, ops),
                (op, Waiter::Message(header, payload)) => {
                    match header.confirm {
                        true => drop(self.sending.confirms.insert(self.sending.admitted, op)),
                        false => ops.finish(op, Ok(0)),
                    }
                    self.admit(header, payload);
                }
            }
        }
    }

    fn admit(&mut self, header: Header, payload: Gather) {
        self.count_admitted(header.len);
        self.sending.used += self.sending.charge(header.len);
        self.sending.backlog.push_back(Outgoing { header, payload });
    }

    #[inline]
    fn count_admitted(&mut self, len: usize) {
        self.sending.admitted += 1;
        self.counters.messages_sent += 1;
        self.counters.bytes_sent += len as u64;
    }

    pub(super) fn refund(&mut self, charge: usize, ops: &mut Ops) {
        self.sending.used = self.sending.used.saturating_sub(charge);
        self.admit_waiting(ops);
    }

    #[inline]
    fn emit_eager(&mut self, header: Header) {
        self.sending.header_credit -= 1;
        if header.len > TINY {
            self.sending.byte_credit -= header.len as u64;
        }
        if header.len < Outbox::COPY_BELOW {
            self.counters.bytes_copied += header.len as u64;
        }
        self.counters.eager_sent += 1;
        self.sending.since_bulk += header.len + OVERHEAD;
        self.emit(Frame::Message { header });
    }

    #[inline]
    pub(super) fn has_sendable_message(&self) -> bool {
        self.sending.backlog.front().is_some_and(|next| self.way(next.header.len).is_some())
    }

    #[inline]
    pub(super) fn pump_messages(&mut self, ops: &mut Ops) {
        while let Some(next) = self.sending.backlog.front() {
            let way: Option<Way> = self.way(next.header.len);
            let was_stalled: bool = std::mem::replace(&mut self.sending.stalled, way.is_none());
            self.counters.credit_waits += u64::from(way.is_none() && !was_stalled);
            let Some(way) = way.filter(|_| self.is_messages_turn()) else { return };
            let seq: u64 = self.sending.admitted - self.sending.backlog.len() as u64;
            let Outgoing { header, mut payload } =
                self.sending.backlog.pop_front().expect("it was just seen");
            let charge: usize = self.sending.charge(header.len);
            if way == Way::Eager {
                self.emit_eager(header);
                while !payload.is_empty() {
                    self.outbox.push(payload.split_to(usize::MAX));
                }
                self.refund(charge, ops);
            } else {
                self.sending.header_credit -= 1;
                self.counters.rendezvous_sent += 1;
                self.sending.since_bulk += OVERHEAD;
                self.emit(Frame::Offer { header });
                self.sending.offered.push_back(Offered { seq, payload, charge });
            }
        }
    }

    pub(super) fn emit_data(&mut self, ops: &mut Ops) {
        let Some(transfer) = self.sending.streaming.front_mut() else { return };
        let piece: Span = transfer.payload.split_to(self.terms.piece_len);
        let (seq, charge, done) = (transfer.seq, transfer.charge, transfer.payload.is_empty());
        self.sending.streamed += piece.len();
        self.emit(Frame::Data { seq, len: piece.len() });
        self.outbox.push(piece);
        if done {
            self.sending.streamed = 0;
            self.sending.streaming.pop_front();
            self.refund(charge, ops);
        } else if self.sending.streamed >= TURN {
            self.sending.streamed = 0;
            self.sending.streaming.rotate_left(1);
        }
    }

    pub(super) fn on_go(&mut self, seq: u64, lane: Lane, ops: &mut Ops) -> Result<()> {
        let index = self.sending.offered.binary_search_by_key(&seq, |offered| offered.seq);
        let offered: Option<Offered> =
            index.ok().and_then(|index| self.sending.offered.remove(index));
        let offered: Offered =
            offered.ok_or_else(|| Error::protocol("a go for nothing offered"))?;
        match lane {
            Lane::Stream => self.sending.streaming.push_back(offered),
            Lane::Placed if self.terms.placement => {
                self.submit(WorkId::Send { charge: offered.charge }, Work::Send(offered.payload));
            }
            Lane::Placed => return Err(Error::protocol("placement on a link without it")),
            Lane::Unwanted => self.refund(offered.charge, ops),
        }
        Ok(())
    }

    pub(super) fn on_credit(&mut self, headers: u64, bytes: u64, full: bool) {
        self.sending.header_credit = self.sending.header_credit.saturating_add(headers);
        self.sending.byte_credit = self.sending.byte_credit.saturating_add(bytes);
        self.sending.receiver_is_full = full;
    }

    pub(super) fn on_matched(&mut self, seq: u64, ops: &mut Ops) -> Result<()> {
        match self.sending.confirms.remove(&seq) {
            Some(op) => ops.finish(op, Ok(0)),
            // A dropped endpoint's worker may begin to receive after all.
            None if self.is_deaf() => {}
            None => return Err(Error::protocol("a match that was not asked about")),
        }
        Ok(())
    }

    /// Fails what waits for admission or for a match. The messages keep their places, so that a peer
    /// which reads on after all finds no gap.
    pub(super) fn fail_waiting(&mut self, error: &Error, ops: &mut Ops) {
        for (op, waiter) in std::mem::take(&mut self.sending.waiting) {
            ops.finish(op, Err(error.clone()));
            if let Waiter::Message(header, payload) = waiter
                && !self.has_ended()
            {
                self.admit(header, payload);
            }
        }
        self.sending.confirms.drain().for_each(|(_, op)| ops.finish(op, Err(error.clone())));
    }

    pub(super) fn fail_sending(&mut self, error: &Error, ops: &mut Ops) {
        self.fail_waiting(error, ops);
        let sending: &mut Sending = &mut self.sending;
        (sending.backlog, sending.offered, sending.streaming) = Default::default();
    }
}
