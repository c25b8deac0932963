//! Puts, gets and atomics, on the side that starts them.
//!
//! An access keeps its blocks until it is their turn, and they then leave in pieces. It finishes when no
//! piece is in flight and no block is left. An error or a withdrawal drops the blocks that are left, so an
//! access that has finished in any way touches no memory.

use std::collections::VecDeque;

use super::request::{Action, Blocks, RmaRequest};
use super::schedule::{SHORT, Schedule};
use crate::proto::event::Events;
use crate::proto::ids::OpId;
use crate::proto::output::{Output, Piece, Purpose, Serial};
use crate::transport::{Gather, RemoteAddress, Work};
use crate::wire::frame::{Frame, MOST_BLOCKS, MOST_UNANSWERED, RegionId, Status};
use crate::{Error, Result};

/// The most bytes and blocks in one piece of the link's work.
const WORK_PIECE: (usize, usize) = (2 << 20, 64);

struct Unfinished {
    op: OpId,
    /// Those that have not started.
    blocks: Blocks,
    region: RegionId,
    /// The start of the region, if the link does the work.
    remote: Option<RemoteAddress>,
    long: bool,
    pieces_in_flight: usize,
    /// The first error, or an atomic's old word.
    outcome: Result<u64>,
}

impl Unfinished {
    #[inline]
    fn is_finished(&self) -> bool {
        self.blocks.is_empty() && self.pieces_in_flight == 0
    }
}

#[derive(Default)]
pub(crate) struct Initiator {
    /// From the oldest unfinished access on, whose serial number is `oldest`.
    accesses: VecDeque<Unfinished>,
    oldest: Serial,
    /// The accesses that travel as frames. Only the bytes of gets count, since the outbox bounds puts.
    framed: Schedule<{ MOST_UNANSWERED / 2 }, { 4 << 20 }>,
    /// Those that the link does.
    direct: Schedule<512, { 8 << 20 }>,
    /// The pieces that await an answer, with the place for a get's bytes.
    asked: VecDeque<(Piece, Option<Gather>)>,
    /// The piece that is being cut.
    blocks: Vec<RmaRequest>,
}

impl Initiator {
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.accesses.is_empty()
    }

    /// Whether [`emit`](Self::emit) has something to do.
    #[inline(always)]
    pub(crate) fn has_piece(&self) -> bool {
        !self.is_idle() && self.framed.next().is_some()
    }

    /// The serial number that the next access will get.
    pub(crate) fn next_serial(&self) -> Serial {
        Serial(self.oldest.0 + self.accesses.len() as u64)
    }

    /// All accesses before this one have finished.
    pub(crate) fn oldest(&self) -> Serial {
        self.oldest
    }

    /// Puts an access in line, and returns its number unless it has finished already. With `remote`, the
    /// start of the region, the link does puts and gets.
    #[inline]
    pub(crate) fn start(
        &mut self,
        op: OpId,
        mut blocks: Blocks,
        remote: Option<RemoteAddress>,
        output: &mut Output,
        events: &mut Events,
    ) -> Option<Serial> {
        blocks.count(&mut output.counters);
        let Some(region) = blocks.region() else {
            blocks.release(events);
            events.finish(op, Ok(0));
            return None;
        };
        let (serial, long) = (self.next_serial(), blocks.total > SHORT);
        let remote = remote.filter(|_| blocks.total > 0);
        match remote {
            Some(_) => self.direct.push(serial, long),
            None => self.framed.push(serial, long),
        }
        let (pieces_in_flight, outcome) = (0, Ok(0));
        self.accesses.push_back(Unfinished {
            op,
            blocks,
            region,
            remote,
            long,
            pieces_in_flight,
            outcome,
        });
        Some(serial)
    }

    #[inline]
    fn find(&mut self, serial: Serial) -> Option<&mut Unfinished> {
        self.accesses.get_mut(serial.0.checked_sub(self.oldest.0)? as usize)
    }

    /// Moves an access's next piece to `self.blocks`, and returns its length and whether it is the last.
    /// Returns `None` if the access has lost its blocks while it stood in line.
    #[inline]
    fn cut(&mut self, serial: Serial, most: (usize, usize)) -> Option<(usize, bool)> {
        let access = self.accesses.get_mut(serial.0.checked_sub(self.oldest.0)? as usize)?;
        let mut len = 0;
        while self.blocks.len() < most.1
            && let Some(block) = access.blocks.take(most.0 - len, self.blocks.is_empty())
        {
            len += block.len();
            self.blocks.push(block);
        }
        (!self.blocks.is_empty()).then(|| {
            access.pieces_in_flight += 1;
            (len, access.blocks.is_empty())
        })
    }

    /// Gives the link as much work as the windows allow.
    #[inline]
    pub(crate) fn submit(&mut self, output: &mut Output) {
        while let Some((serial, long, room)) = self.direct.next() {
            let (start, most) = (
                self.find(serial).and_then(|it| it.remote),
                (WORK_PIECE.0, WORK_PIECE.1.min(room)),
            );
            let Some((start, (bytes, is_last))) =
                start.and_then(|it| Some((it, self.cut(serial, most)?)))
            else {
                self.direct.pop(long);
                continue;
            };
            let piece = Piece { serial, blocks: self.blocks.len(), bytes, is_direct: true };
            self.direct.sent(piece, long, bytes, is_last);
            output.submit(
                Purpose::Access(piece),
                self.blocks.drain(..).map(|it| it.into_work(start)),
            );
        }
    }

    /// Emits the next piece as frames. It has several blocks only if the peer `takes_blocks`.
    pub(crate) fn emit(&mut self, piece_len: usize, takes_blocks: bool, output: &mut Output) {
        let Some((serial, long, room)) = self.framed.next() else { return };
        let most_blocks = if takes_blocks { MOST_BLOCKS.min(room) } else { 1 };
        let Some((total, is_last)) = self.cut(serial, (piece_len, most_blocks)) else {
            return self.framed.pop(long);
        };
        let mut piece = Piece { serial, blocks: self.blocks.len(), bytes: 0, is_direct: false };
        let last = self.blocks.pop().expect("a piece has a block");
        if let Action::Put(span) = &last.action {
            output.pad_for(span.len());
        }
        for block in &self.blocks {
            output.emit(Frame::Block { offset: block.place.offset, len: block.len() });
        }
        let (place, len, alone) = (last.place, last.len(), self.blocks.is_empty());
        let earlier = self.blocks.drain(..).map(|block| match block.action {
            Action::Put(span) | Action::Get(span) => span,
            Action::Atomic(_) => unreachable!("an atomic is an access of its own"),
        });
        let mut target = None;
        match last.action {
            Action::Put(span) => {
                output.emit(Frame::Put { place, len });
                earlier.chain([span]).for_each(|span| output.outbox.push(span));
            }
            Action::Get(span) => {
                output.emit(Frame::Get { place, len });
                piece.bytes = total;
                target = Some(match alone {
                    true => Gather::of_span(span),
                    false => Gather::from_parts(earlier.chain([span])),
                });
            }
            Action::Atomic(atomic) => output.emit(Frame::Atomic { place, atomic }),
        }
        self.framed.sent(piece, long, total, is_last);
        self.asked.push_back((piece, target));
    }

    /// Takes the oldest unanswered piece, unless `fault` finds the answer wrong for a get of that
    /// length, or for another kind of piece.
    fn answered(
        &mut self,
        fault: impl FnOnce(Option<usize>) -> Option<&'static str>,
    ) -> Result<(Piece, Option<Gather>)> {
        let (_, target) =
            self.asked.front().ok_or_else(|| Error::protocol("an answer to nothing"))?;
        fault(target.as_ref().map(Gather::len)).map_or(Ok(()), |it| Err(Error::protocol(it)))?;
        Ok(self.asked.pop_front().expect("it was just seen"))
    }

    /// Returns the piece that a `Done` frame answers.
    pub(crate) fn on_done(&mut self, status: Status, events: &mut Events) -> Result<Piece> {
        // Success without bytes would hand over a buffer that still has its earlier contents.
        let (piece, target) = self.answered(|get| {
            (get.is_some() && status == Status::Ok).then_some("a get answered without data")
        })?;
        target.into_iter().for_each(|spans| events.release_all(spans));
        Ok(piece)
    }

    /// Returns the piece that a `Got` frame answers, and where its bytes go.
    pub(crate) fn on_got(&mut self, len: usize) -> Result<(Piece, Gather)> {
        let (piece, target) =
            self.answered(|get| (get != Some(len)).then_some("data that no get asked for"))?;
        Ok((piece, target.expect("it is a get")))
    }

    /// Has `undone`, and all of its access that has not started, travel as frames.
    pub(crate) fn redo_as_frames(&mut self, piece: Piece, undone: Vec<Work>, events: &mut Events) {
        let access = self.find(piece.serial).expect("it has a piece in flight");
        if access.outcome.is_err() {
            return events.drop_later(undone);
        }
        undone
            .into_iter()
            .for_each(|work| access.blocks.push(RmaRequest::from_work(access.region, work)));
        access.remote = None;
        let long = access.long;
        self.framed.push(piece.serial, long);
    }

    pub(crate) fn finish_piece(&mut self, piece: Piece, outcome: Result<u64>, events: &mut Events) {
        let access = self.find(piece.serial).expect("it has a piece in flight");
        access.pieces_in_flight -= 1;
        if outcome.is_err() {
            access.blocks.release(events);
        }
        if access.outcome.is_ok() {
            access.outcome = outcome;
        }
        match (piece.is_direct, access.long) {
            (true, long) => self.direct.finished(piece, long),
            (false, long) => self.framed.finished(piece, long),
        }
        self.finish_if_quiet(piece.serial, events);
    }

    /// Drops the blocks of an access that have not started. It finishes when the others have ended.
    pub(crate) fn withdraw(&mut self, serial: Serial, events: &mut Events) {
        if let Some(access) = self.find(serial).filter(|access| !access.is_finished()) {
            access.blocks.release(events);
            self.finish_if_quiet(serial, events);
        }
    }

    #[inline]
    fn finish_if_quiet(&mut self, serial: Serial, events: &mut Events) {
        let Some(access) = self.find(serial).filter(|access| access.is_finished()) else { return };
        access.blocks.release(events);
        events.finish(access.op, std::mem::replace(&mut access.outcome, Ok(0)));
        while self.accesses.front().is_some_and(Unfinished::is_finished) {
            self.accesses.pop_front();
            self.oldest.0 += 1;
        }
    }

    /// Fails every access, once the link is gone.
    pub(crate) fn fail(&mut self, error: &Error, events: &mut Events) {
        let ended = std::mem::take(self);
        for access in ended.accesses.iter().filter(|access| !access.is_finished()) {
            events.finish(access.op, Err(error.clone()));
        }
        events.drop_later(ended);
    }
}
