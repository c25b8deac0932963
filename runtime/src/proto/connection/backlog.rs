//! Messages that have been admitted and have not left.
//!
//! Tiny ones wait together, already encoded. A sender that outruns its receiver has most of its messages wait, and an
//! entry for each would cost it several times what a message that leaves at once does.

use super::admission::{OVERHEAD, Outgoing, Ticket};
use crate::proto::ids::OpId;
use crate::wire::frame::{Header, SHORTEST_MESSAGE, TINY};

/// A run leaves in one step if there is credit, so it is no longer than a short message.
const LONGEST: usize = 4 << 10;

pub(super) enum Admitted {
    /// With the send that waits for its match.
    One(Outgoing, Option<OpId>),
    Run(TinyRun),
}

impl Admitted {
    /// Its ticket, and how many bytes its first message needs credit for.
    #[inline]
    pub(super) fn first(&self) -> (Ticket, usize) {
        match self {
            Self::One(message, _) => (message.ticket, message.header.len),
            Self::Run(run) => (run.ticket, 0),
        }
    }

    pub(super) fn alone(&mut self) -> Option<(&mut Outgoing, &mut Option<OpId>)> {
        if let Self::One(message, confirm) = self { Some((message, confirm)) } else { None }
    }
}

/// Tiny messages that were sent one after another, with no other send or flush between them.
pub(super) struct TinyRun {
    pub(super) ticket: Ticket,
    frames: Vec<u8>,
    /// How much of `frames` has left.
    head: usize,
}

/// Some messages of a run.
pub(super) struct Part<'a> {
    pub(super) frames: &'a [u8],
    pub(super) count: usize,
}

impl Part<'_> {
    /// What they take of the send budget.
    pub(super) fn charge(&self) -> usize {
        self.frames.len() + self.count * (OVERHEAD - SHORTEST_MESSAGE)
    }
}

impl TinyRun {
    pub(super) fn new(ticket: Ticket) -> Self {
        Self { ticket, frames: Vec::new(), head: 0 }
    }

    /// Whether a message is plain, and needs no credit for its bytes.
    #[inline(always)]
    pub(super) fn takes(header: Header) -> bool {
        header.len <= TINY && header.is_plain()
    }

    #[inline(always)]
    pub(super) fn has_room(&self) -> bool {
        self.frames.len() + SHORTEST_MESSAGE + TINY <= LONGEST
    }

    pub(super) fn is_empty(&self) -> bool {
        self.head == self.frames.len()
    }

    #[inline(always)]
    pub(super) fn push(&mut self, header: Header, payload: &[u8]) {
        header.encode_message(&mut self.frames);
        self.frames.extend_from_slice(payload);
    }

    /// The first messages, up to `most`.
    pub(super) fn first(&self, most: u64) -> Part<'_> {
        let (rest, mut len, mut count) = (&self.frames[self.head..], 0, 0);
        // The last byte of such a header is its payload's length.
        while let Some(&payload) = rest.get(len + SHORTEST_MESSAGE - 1)
            && (count as u64) < most
        {
            (len, count) = (len + SHORTEST_MESSAGE + usize::from(payload), count + 1);
        }
        Part { frames: &rest[..len], count }
    }

    /// Takes off the `len` bytes of the [`first`](Self::first) frames.
    pub(super) fn advance(&mut self, len: usize) {
        self.head += len;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_leaves_in_parts_of_whole_messages() {
        let mut run = TinyRun::new(Ticket(1));
        for len in 0..=TINY {
            run.push(Header { tag: !len as u64, len, ..Header::default() }, &vec![7; len]);
        }
        let mut lens = 0..=TINY;
        for (most, expected) in [(0, 0), (1, 1), (5, 5), (100, TINY - 5)] {
            assert!(!run.is_empty());
            let part = run.first(most);
            let (mut rest, mut charge) = (part.frames, 0);
            for len in lens.by_ref().take(expected) {
                let (header, payload) = Header::decode_message(rest).unwrap();
                assert_eq!((header.tag, &payload[..header.len]), (!len as u64, &vec![7; len][..]));
                (rest, charge) = (&payload[len..], charge + len + OVERHEAD);
            }
            assert_eq!((part.count, part.charge(), rest.len()), (expected, charge, 0));
            run.advance(part.frames.len());
        }
        assert!(run.is_empty());
    }
}
