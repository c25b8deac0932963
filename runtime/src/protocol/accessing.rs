//! Puts, gets and atomics, on the side that starts them.

use std::collections::VecDeque;

use super::frame::{Atomic, Frame, Place, Status};
use super::ops::{OpId, Ops};
use super::peer::{Peer, WorkId};
use super::receiving::link_fault;
use super::sending::TURN;
use super::serving::{MOST_UNANSWERED, refusal};
use crate::transport::{RemoteAddress, Span, Work};
use crate::{Error, Result};

/// Answers come in order, so this bounds what a small access waits behind.
const MOST_BYTES_ASKED: usize = 8 << 20;

pub(crate) enum Transfer {
    Put(Span),
    Get(Span),
    Atomic(Atomic),
}

pub(crate) struct Request {
    pub(crate) place: Place,
    pub(crate) transfer: Transfer,
}

/// What waits for the accesses that began before it.
pub(super) enum Barrier {
    Flush(OpId),
    Unlock { claim: u64 },
}

struct Open {
    op: OpId,
    pieces: usize,
    outcome: Result<u64>,
}

/// Operations have serial numbers, and consist of pieces.
#[derive(Default)]
pub(super) struct Accessing {
    /// From the oldest unfinished operation on.
    open: VecDeque<Open>,
    first_serial: u64,
    queue: VecDeque<(u64, Request)>,
    /// What the first of `queue` has had in its turn.
    turn: usize,
    /// The pieces that await an answer, with the place for a get's.
    asked: VecDeque<(u64, Option<Span>)>,
    bytes_asked: usize,
    barriers: VecDeque<(u64, Barrier)>,
}

impl Accessing {
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.open.is_empty()
    }

    #[inline]
    pub(super) fn has_piece(&self) -> bool {
        !self.queue.is_empty()
            && self.asked.len() < MOST_UNANSWERED
            && self.bytes_asked < MOST_BYTES_ASKED
    }

    fn next_serial(&self) -> u64 {
        self.first_serial + self.open.len() as u64
    }

    fn find(&mut self, serial: u64) -> Option<&mut Open> {
        let index: u64 = serial.checked_sub(self.first_serial)?;
        self.open.get_mut(index as usize).filter(|open| open.pieces > 0)
    }

    fn answered(&mut self) -> Result<(u64, Option<Span>)> {
        let (serial, target) =
            self.asked.pop_front().ok_or_else(|| Error::protocol("an answer to nothing"))?;
        self.bytes_asked -= target.as_ref().map_or(0, Span::len);
        Ok((serial, target))
    }
}

impl Peer {
    /// Starts one operation. With `remote`, the start of the region, the link does puts and gets.
    pub(crate) fn access(
        &mut self,
        requests: impl IntoIterator<Item = Request>,
        remote: Option<RemoteAddress>,
        ops: &mut Ops,
    ) -> Result<OpId> {
        self.check_open()?;
        let serial: u64 = self.accessing.next_serial();
        let mut pieces: usize = 0;
        for Request { place, transfer } in requests {
            pieces += 1;
            self.count_access(&transfer);
            let at = |start: RemoteAddress| RemoteAddress {
                address: start.address.wrapping_add(place.offset as u64),
                ..start
            };
            match (transfer, remote.map(at)) {
                (Transfer::Put(span), Some(at)) if !span.is_empty() => {
                    self.submit(WorkId::Access { serial }, Work::Write(span, at))
                }
                (Transfer::Get(span), Some(at)) if !span.is_empty() => {
                    self.submit(WorkId::Access { serial }, Work::Read(span, at))
                }
                (transfer, _) => {
                    self.accessing.queue.push_back((serial, Request { place, transfer }))
                }
            }
        }
        let op: OpId = ops.start(u8::from(pieces > 0));
        if pieces > 0 {
            self.accessing.open.push_back(Open { op, pieces, outcome: Ok(0) });
        }
        Ok(op)
    }

    fn count_access(&mut self, transfer: &Transfer) {
        match transfer {
            Transfer::Put(span) => {
                self.counters.puts += 1;
                self.counters.bytes_put += span.len() as u64;
            }
            Transfer::Get(span) => {
                self.counters.gets += 1;
                self.counters.bytes_got += span.len() as u64;
            }
            Transfer::Atomic(_) => self.counters.atomics += 1,
        }
    }

    /// Emits the next piece as a frame.
    pub(super) fn emit_access(&mut self, ops: &mut Ops) {
        if !self.accessing.has_piece() {
            return;
        }
        let (serial, Request { place, mut transfer }) =
            self.accessing.queue.pop_front().expect("it has a piece");
        let open: &mut Open = self.accessing.find(serial).expect("a queued request is a piece");
        if open.outcome.is_err() {
            drop(transfer);
            return self.finish_piece(serial, Ok(0), ops).expect("it was just found");
        }
        let piece_len: usize = self.terms.piece_len;
        let cut = |span: &mut Span| {
            let front: Span = span.split_to(piece_len);
            std::mem::replace(span, front)
        };
        let rest: Option<Transfer> = match &mut transfer {
            Transfer::Put(span) if span.len() > piece_len => Some(Transfer::Put(cut(span))),
            Transfer::Get(span) if span.len() > piece_len => Some(Transfer::Get(cut(span))),
            _ => None,
        };
        if let Some(transfer) = rest {
            open.pieces += 1;
            let place: Place = Place { offset: place.offset + piece_len, ..place };
            self.accessing.queue.push_front((serial, Request { place, transfer }));
            self.accessing.turn += piece_len;
            if self.accessing.turn >= TURN {
                self.accessing.turn = 0;
                self.accessing.queue.rotate_left(1);
            }
        } else {
            self.accessing.turn = 0;
        }
        let mut target: Option<Span> = None;
        match transfer {
            Transfer::Put(span) => {
                self.emit(Frame::Put { place, len: span.len() });
                self.outbox.push(span);
            }
            Transfer::Get(span) => {
                self.emit(Frame::Get { place, len: span.len() });
                self.accessing.bytes_asked += span.len();
                target = Some(span);
            }
            Transfer::Atomic(atomic) => self.emit(Frame::Atomic { place, atomic }),
        }
        self.accessing.asked.push_back((serial, target));
    }

    pub(super) fn outcome(&self, status: Status, value: u64) -> Result<u64> {
        if status == Status::Ok { Ok(value) } else { Err(self.blame(&refusal(status))) }
    }

    pub(super) fn on_done(&mut self, status: Status, value: u64, ops: &mut Ops) -> Result<()> {
        let (serial, target) = self.accessing.answered()?;
        // Success without bytes would hand over a buffer that still has its earlier contents.
        if target.is_some() && status == Status::Ok {
            return Err(Error::protocol("a get answered without data"));
        }
        drop(target);
        self.finish_piece(
            serial,
            if status == Status::Ok { Ok(value) } else { Err(refusal(status)) },
            ops,
        )
    }

    pub(super) fn on_got(&mut self, len: usize) -> Result<(u64, Span)> {
        match self.accessing.answered()? {
            (serial, Some(target)) if target.len() == len => Ok((serial, target)),
            _ => Err(Error::protocol("data that no get asked for")),
        }
    }

    pub(super) fn finish_piece(
        &mut self,
        serial: u64,
        outcome: Result<u64>,
        ops: &mut Ops,
    ) -> Result<()> {
        let outcome: Result<u64> = outcome.map_err(|error| self.blame(&error));
        let open: &mut Open = self.accessing.find(serial).ok_or_else(link_fault)?;
        open.pieces -= 1;
        if open.outcome.is_ok() {
            open.outcome = outcome;
        }
        if open.pieces == 0 {
            ops.finish(open.op, open.outcome.clone());
            while self.accessing.open.front().is_some_and(|open| open.pieces == 0) {
                self.accessing.open.pop_front();
                self.accessing.first_serial += 1;
            }
            self.lift_barriers(ops);
        }
        Ok(())
    }

    pub(super) fn after_accesses(&mut self, barrier: Barrier, ops: &mut Ops) {
        let serial: u64 = self.accessing.next_serial();
        self.accessing.barriers.push_back((serial, barrier));
        self.lift_barriers(ops);
    }

    fn lift_barriers(&mut self, ops: &mut Ops) {
        while self
            .accessing
            .barriers
            .front()
            .is_some_and(|(serial, _)| *serial <= self.accessing.first_serial)
        {
            match self.accessing.barriers.pop_front().expect("it was just seen").1 {
                Barrier::Flush(op) => ops.finish(op, Ok(0)),
                Barrier::Unlock { claim } => self.post(Frame::Unlock { claim, used: true }),
            }
        }
    }

    pub(super) fn fail_accessing(&mut self, error: &Error, ops: &mut Ops) {
        let Accessing { open, barriers, .. } = std::mem::take(&mut self.accessing);
        for open in open.into_iter().filter(|open| open.pieces > 0) {
            ops.finish(open.op, Err(error.clone()));
        }
        for (_, barrier) in barriers {
            if let Barrier::Flush(op) = barrier {
                ops.finish(op, Err(error.clone()));
            }
        }
    }
}
