//! Large payloads, sent straight into their final buffers.
//!
//! Both sides cut a payload into the same pieces. The receiver posts one receive for each and says
//! so in the stream, so no memory is ever opened to the peer.

use std::collections::VecDeque;
use std::task::Waker;

use tagwire_runtime::Result;
use tagwire_runtime::transport::{Gather, Span};

use super::Lane;
use super::pieces::{self, Hold, InFlight, Output, Piece};
use crate::connect::Path;
use crate::connect::wire::violation;
use crate::ibv::{QueuePair, Request};
use crate::memory::{Claim, Stage};

pub(super) struct Placement {
    /// First, so that it is destroyed before the memory that it may touch is let go.
    pair: QueuePair,
    pub(super) sends: VecDeque<(u64, Gather)>,
    sending: InFlight,
    outgoing: Stage,
    pub(super) receives: VecDeque<(u64, Span)>,
    receiving: VecDeque<Piece>,
    incoming: Stage,
}

impl Placement {
    pub(super) fn new(path: &Path, pair: QueuePair) -> Self {
        Self {
            sends: VecDeque::new(),
            sending: InFlight::new(pair.shape.sends),
            outgoing: Stage::new(&path.device.outgoing),
            receives: VecDeque::new(),
            receiving: VecDeque::new(),
            incoming: Stage::new(&path.device.incoming),
            pair,
        }
    }

    /// Posts what receives there is room for, and returns their number.
    #[inline]
    pub(super) fn post_receives(&mut self, path: &Path, waker: &Waker) -> Result<u32> {
        let mut count: u32 = 0;
        while self.receiving.len() < self.pair.shape.receives as usize
            && let Some((id, span)) = self.receives.front_mut()
        {
            let len: usize = span.len().min(path.terms.piece as usize);
            let place =
                pieces::destination(&path.device, (span, len), true, &mut self.incoming, waker);
            let Some((entry, hold)) = place else { break };
            let (claim, last) = (Claim { len: entry.length, ..Claim::default() }, span.is_empty());
            self.receiving.push_back(Piece { id: *id, last, claim, hold });
            if last {
                self.receives.pop_front();
            }
            // SAFETY: the piece holds the memory and its registration until it completes.
            unsafe { self.pair.receive(Lane::PlacementReceive.id(0), entry) }?;
            count += 1;
        }
        Ok(count)
    }

    /// The oldest receive has completed with `len` bytes.
    #[inline]
    pub(super) fn received(&mut self, len: u32, output: &mut Output) -> Result<()> {
        let piece: Piece = self.receiving.pop_front().expect("a completion has a receive");
        // The rest would be whatever the buffer held before.
        if len != piece.claim.len {
            return Err(violation(format_args!("a piece of {len} bytes, not {}", piece.claim.len)));
        }
        piece.finish(&mut self.incoming, output);
        Ok(())
    }

    /// Sends a piece for each of the peer's `receives`, while there is room.
    #[inline]
    pub(super) fn post_sends(
        &mut self,
        path: &Path,
        receives: &mut u32,
        output: &mut Output,
        waker: &Waker,
    ) -> Result<()> {
        while *receives > 0
            && self.sending.room() > 0
            && let Some((id, payload)) = self.sends.front_mut()
        {
            let len: usize = payload.len().min(path.terms.piece as usize);
            let whole: Option<&Span> = Some(payload.front()).filter(|front| front.len() >= len);
            let (entry, hold) = match whole
                .and_then(|it| pieces::pinned(&path.device, it, len, false))
            {
                Some((entry, registration)) => {
                    self.outgoing.leave_line();
                    (entry, Hold::Pinned(registration, payload.split_to(len)))
                }
                None => {
                    let Some(entry) = self.outgoing.take(len, waker) else { break };
                    // SAFETY: the stage has just lent this room, to which peers have no rights.
                    output.bytes_copied += payload.copy_to(unsafe { &mut *entry.bytes() }) as u64;
                    (entry, Hold::Staged)
                }
            };
            let request = Request::send(Lane::PlacementSend.id(self.sending.next.into()), entry);
            let (claim, last) =
                (Claim { len: entry.length, ..Claim::default() }, payload.is_empty());
            // siw lends an unsignalled send's pages to TCP, and never says when it has them back.
            let signalled: bool =
                self.sending.push(Piece { id: *id, last, claim, hold }) || path.device.is_iwarp();
            output.batch.push(Request { signalled, ..request });
            if signalled {
                self.sending.signal();
            }
            if last {
                self.sends.pop_front();
            }
            *receives -= 1;
        }
        if self.sending.signal() {
            output.batch.signal_last();
        }
        // SAFETY: each piece holds its memory and registration until it completes.
        unsafe { self.pair.post(&mut output.batch) }
    }

    /// The send with this `number` has completed, and so have all before it.
    #[inline]
    pub(super) fn sent(&mut self, number: u32, output: &mut Output) {
        for piece in self.sending.before(number.wrapping_add(1)) {
            piece.finish(&mut self.outgoing, output);
        }
    }
}
