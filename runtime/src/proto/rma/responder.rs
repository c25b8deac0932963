//! The answers that one peer is owed for its puts, gets and atomics.

use std::collections::VecDeque;

use super::regions::Regions;
use crate::memory::Gather;
use crate::proto::ids::ConnectionId;
use crate::proto::output::Output;
use crate::wire::frame::{Frame, LONGEST_PIECE, MOST_BLOCKS, MOST_UNANSWERED, Place, Status};
use crate::{Access, Error, Result};

enum Response {
    Done(Result<u64, Status>),
    /// The region is looked up when there is room to send it, so a waiting answer holds no memory.
    Get {
        earlier: Vec<(usize, usize)>,
        place: Place,
        len: usize,
    },
}

#[derive(Default)]
pub(crate) struct Responder {
    responses: VecDeque<Response>,
    /// The earlier blocks of all gets among them.
    earlier_blocks: usize,
    /// The offsets and lengths that have come for the next put or get.
    blocks: Vec<(usize, usize)>,
}

impl Responder {
    #[inline]
    pub(crate) fn has_response(&self) -> bool {
        !self.responses.is_empty()
    }

    pub(crate) fn on_block(&mut self, offset: usize, len: usize) -> Result<()> {
        self.blocks.push((offset, len));
        match self.blocks.len() < MOST_BLOCKS && len <= LONGEST_PIECE {
            true => Ok(()),
            false => Err(Error::protocol("more blocks than one piece has")),
        }
    }

    /// The length of a put or get whose own range has `len` bytes.
    #[inline]
    fn total(&self, len: usize) -> usize {
        self.blocks.iter().fold(len, |total, block| total.saturating_add(block.1))
    }

    /// Returns how many bytes follow a `Put` frame, and where they go.
    #[inline]
    pub(crate) fn on_put(
        &mut self,
        (place, len): (Place, usize),
        regions: &mut Regions,
        user: ConnectionId,
    ) -> (usize, Result<Gather, Status>) {
        let put =
            (self.total(len), regions.locate(&self.blocks, (place, len), Access::WRITE, user));
        self.blocks.clear();
        put
    }

    /// Queues the answer to a put or an atomic that has been carried out or refused.
    #[inline(always)]
    pub(crate) fn done(&mut self, outcome: Result<u64, Status>) -> Result<()> {
        self.push(Response::Done(outcome))
    }

    pub(crate) fn on_get(&mut self, place: Place, len: usize) -> Result<()> {
        if self.total(len) > LONGEST_PIECE {
            return Err(Error::protocol("a get of more than one piece"));
        }
        let earlier = std::mem::take(&mut self.blocks);
        self.earlier_blocks += earlier.len();
        self.push(Response::Get { earlier, place, len })
    }

    #[inline(always)]
    fn push(&mut self, response: Response) -> Result<()> {
        if self.responses.len() + self.earlier_blocks >= MOST_UNANSWERED {
            return Err(Error::protocol("too many accesses in flight"));
        }
        self.responses.push_back(response);
        Ok(())
    }

    /// Emits the oldest answer, if there is one.
    #[inline(always)]
    pub(crate) fn emit(&mut self, regions: &mut Regions, output: &mut Output) {
        let outcome = match self.responses.pop_front() {
            None => return,
            Some(Response::Done(outcome)) => outcome,
            Some(Response::Get { earlier, place, len }) => {
                self.earlier_blocks -= earlier.len();
                match regions.locate(&earlier, (place, len), Access::READ, output.id()) {
                    Ok(spans) => {
                        output.pad_for(spans.len());
                        output.emit(Frame::Got { len: spans.len() });
                        return spans.into_spans().for_each(|span| output.outbox.push(span));
                    }
                    Err(status) => Err(status),
                }
            }
        };
        let status = outcome.err().unwrap_or(Status::Ok);
        output.emit(Frame::Done { status, value: outcome.unwrap_or(0) });
    }
}
