//! Puts, gets and atomics that arrive as frames, on the side that owns the region.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;

use foldhash::HashMap;

use super::Engine;
use super::frame::{Atomic, AtomicOp, Frame, Place, Status};
use super::peer::{LONGEST_PIECE, Peer};
use crate::transport::Span;
use crate::{Access, Error, ErrorKind, Result};

/// The most pieces that an initiator leaves unanswered.
pub(super) const MOST_UNANSWERED: usize = 4096;

#[cold]
pub(super) fn refusal(status: Status) -> Error {
    let (kind, text): (ErrorKind, &str) = match status {
        Status::Ok | Status::Revoked => (ErrorKind::Refused, "the key was revoked"),
        Status::Forbidden => (ErrorKind::Refused, "the key does not grant this kind of access"),
        Status::OutOfBounds => (ErrorKind::Refused, "the access passes the end of the region"),
        Status::Misaligned => (ErrorKind::InvalidInput, "the word of an atomic is misaligned"),
        Status::TooManyLocks => (ErrorKind::Exhausted, "too many locks are held or awaited"),
    };
    Error::new(kind, text)
}

#[derive(Default)]
pub(super) struct Regions(HashMap<u64, (Span, Access)>);

impl Regions {
    pub(super) fn open(&self, region: u64, needed: Access) -> Result<&Span, Status> {
        let (span, access) = self.0.get(&region).ok_or(Status::Revoked)?;
        if access.contains(needed) { Ok(span) } else { Err(Status::Forbidden) }
    }

    fn slice(&self, place: Place, len: usize, needed: Access) -> Result<Span, Status> {
        self.open(place.region, needed)?.slice(place.offset, len).ok_or(Status::OutOfBounds)
    }

    pub(super) fn writable(&self, place: Place, len: usize) -> Result<Span, Status> {
        self.slice(place, len, Access::WRITE)
    }

    pub(super) fn apply(&self, place: Place, atomic: Atomic) -> Result<u64, Status> {
        macro_rules! apply {
            ($word:expr, $type:ty) => {{
                let (word, value) = ($word.ok_or(Status::Misaligned)?, atomic.value as $type);
                match atomic.op {
                    AtomicOp::Add => word.fetch_add(value, SeqCst),
                    AtomicOp::And => word.fetch_and(value, SeqCst),
                    AtomicOp::Or => word.fetch_or(value, SeqCst),
                    AtomicOp::Xor => word.fetch_xor(value, SeqCst),
                    AtomicOp::Swap => word.swap(value, SeqCst),
                    AtomicOp::CompareSwap => {
                        let swapped =
                            word.compare_exchange(atomic.expected as $type, value, SeqCst, SeqCst);
                        swapped.unwrap_or_else(|found| found)
                    }
                }
            }};
        }
        let word: Span =
            self.slice(place, if atomic.wide { 8 } else { 4 }, Access::READ | Access::WRITE)?;
        Ok(match atomic.wide {
            true => apply!(word.atomic_u64(0), u64),
            false => apply!(word.atomic_u32(0), u32).into(),
        })
    }
}

enum Reply {
    Done(Result<u64, Status>),
    /// The region is looked up when there is room to send it, so a waiting reply holds no memory.
    Get {
        place: Place,
        len: usize,
    },
}

#[derive(Default)]
pub(super) struct Serving(VecDeque<Reply>);

impl Serving {
    #[inline]
    pub(super) fn has_reply(&self) -> bool {
        !self.0.is_empty()
    }

    fn push(&mut self, reply: Reply) -> Result<()> {
        if self.0.len() >= MOST_UNANSWERED {
            return Err(Error::protocol("too many accesses in flight"));
        }
        self.0.push_back(reply);
        Ok(())
    }
}

impl Peer {
    pub(super) fn reply(&mut self, outcome: Result<u64, Status>) -> Result<()> {
        self.serving.push(Reply::Done(outcome))
    }

    pub(super) fn on_get(&mut self, place: Place, len: usize) -> Result<()> {
        if len > LONGEST_PIECE {
            return Err(Error::protocol("a get of more than one piece"));
        }
        self.serving.push(Reply::Get { place, len })
    }

    pub(super) fn emit_reply(&mut self, regions: &Regions) {
        let outcome: Result<u64, Status> = match self.serving.0.pop_front() {
            None => return,
            Some(Reply::Done(outcome)) => outcome,
            Some(Reply::Get { place, len }) => match regions.slice(place, len, Access::READ) {
                Ok(span) => {
                    self.emit(Frame::Got { len });
                    return self.outbox.push(span);
                }
                Err(status) => Err(status),
            },
        };
        self.emit(Frame::Done {
            status: outcome.err().unwrap_or(Status::Ok),
            value: outcome.unwrap_or(0),
        });
    }
}

impl Engine {
    /// `span` is [witnessed](Span::witnessed), and writable if `access` allows writing.
    pub(crate) fn expose(&mut self, region: u64, span: Span, access: Access) {
        self.regions.0.insert(region, (span, access));
    }

    /// No frame touches the region after this.
    pub(crate) fn revoke(&mut self, region: u64) -> Option<Span> {
        let (span, _) = self.regions.0.remove(&region)?;
        for (_, peer) in &mut self.peers {
            peer.outbox.detach(&span);
            peer.reader.stop_put(&span);
        }
        self.revoke_locks(region);
        Some(span)
    }
}
