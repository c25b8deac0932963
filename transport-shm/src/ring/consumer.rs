//! The reading end of a ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use tagwire_runtime::Result;
use tagwire_runtime::transport::Peeked;

use super::{
    ADDRESS, BYTES, GAP, HEADER, KIND_BITS, LENGTH, LINE, LOAN, Ring, SIGNAL, Signal, corruption,
    footprint, header,
};
use crate::memory::fence;

/// While a long record is used up in short parts, its bytes are fetched this far ahead.
const FETCHED_AHEAD: usize = 1024;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    #[default]
    Bytes,
    Loan,
    /// It counts as one byte.
    Signal(Signal),
}

/// What is left of the first record.
#[derive(Clone, Copy, Default)]
pub(crate) struct RingRecord {
    pub(crate) kind: Kind,
    /// The bytes that were taken already.
    pub(crate) taken: usize,
    /// The bytes that remain.
    pub(crate) left: usize,
}

pub(crate) struct Consumer {
    ring: Ring,
    position: u64,
    published: u64,
    announced: u64,
    /// The first record, while any of it is left. It is copied here once it has been checked, because the peer can
    /// rewrite the original.
    first: RingRecord,
    /// The offset of its bytes, and the position of the record after it.
    bytes: usize,
    after: u64,
}

impl Consumer {
    pub(crate) fn new(ring: Ring) -> Self {
        ring.extended.store(1, Relaxed);
        Self {
            ring,
            position: 0,
            published: 0,
            announced: 0,
            first: RingRecord::default(),
            bytes: 0,
            after: 0,
        }
    }

    #[inline(always)]
    fn next_word(&self) -> u64 {
        self.ring.memory.at(self.ring.offset(self.position)).load(Acquire)
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.first.left == 0 && self.ring.is_vacant(self.position, self.next_word())
    }

    /// Starts to load the lines after the first of a record with `len` bytes.
    #[inline(always)]
    pub(crate) fn fetch_next(&self, len: usize) {
        for ahead in (LINE as u64..footprint(len)).step_by(LINE) {
            self.ring.memory.prefetch(self.ring.offset(self.position + ahead), false);
        }
    }

    /// The first record that is not used up.
    pub(crate) fn peek(&mut self) -> Result<Option<RingRecord>> {
        while self.first.left == 0 {
            let word = self.next_word();
            if self.ring.is_vacant(self.position, word) {
                return Ok(None);
            }
            let rest = self.ring.until_end(self.position);
            // With gaps of whole laps, a peer could keep this loop going.
            if word == header(self.position, SIGNAL, GAP) && rest < self.ring.capacity {
                self.position += rest as u64;
            } else if !self.open_bytes(word) {
                self.open_other(word)?;
            }
        }
        Ok(Some(self.first))
    }

    /// Makes the record that starts with `word` the first, if it is a valid one of bytes. Returns whether it is.
    #[inline(always)]
    fn open_bytes(&mut self, word: u64) -> bool {
        let (len, padding) =
            (word as usize & 0xff_ffff, usize::from((word >> 24) as u8 >> KIND_BITS));
        let is_valid = word == header(self.position, BYTES | (padding as u8) << KIND_BITS, len)
            && len > 0
            && HEADER + padding + len <= self.ring.until_end(self.position);
        if is_valid {
            self.first = RingRecord { kind: Kind::Bytes, taken: 0, left: len };
            self.bytes = self.ring.offset(self.position) + HEADER + padding;
            self.after = self.position + footprint(padding + len);
        }
        is_valid
    }

    /// The same for a loan or a signal.
    fn open_other(&mut self, word: u64) -> Result<()> {
        let is_word = |&it: &Signal| word == header(self.position, SIGNAL, it as usize);
        let (kind, len) = if word == header(self.position, LOAN, 0) {
            (
                Kind::Loan,
                self.ring.memory.at(self.ring.offset(self.position) + LENGTH).load(Relaxed),
            )
        } else {
            let signal = [Signal::Offer, Signal::Move].into_iter().find(is_word);
            (Kind::Signal(signal.ok_or_else(|| corruption("a malformed record"))?), 1)
        };
        if !(1..=isize::MAX as u64).contains(&len) {
            return Err(corruption("a loan of an impossible length"));
        }
        self.first = RingRecord { kind, taken: 0, left: len as usize };
        self.after = self.position + footprint(0);
        Ok(())
    }

    /// The bytes that are left in the first record, which are none if there is none. It is `None` for another kind, or a fault.
    #[inline(always)]
    pub(crate) fn view(&mut self) -> Option<Peeked<'_>> {
        if self.first.left == 0 {
            let word = self.next_word();
            if self.ring.is_vacant(self.position, word) {
                return Some(Peeked::from(&[][..]));
            } else if !self.open_bytes(word) {
                return self.view_unusual();
            }
        }
        self.view_first()
    }

    #[inline(always)]
    fn view_first(&self) -> Option<Peeked<'_>> {
        let RingRecord { kind, taken, left } = self.first;
        (kind == Kind::Bytes).then(|| self.ring.memory.view(self.bytes + taken, left))
    }

    #[cold]
    fn view_unusual(&mut self) -> Option<Peeked<'_>> {
        match self.peek().ok()? {
            Some(_) => self.view_first(),
            None => Some(Peeked::from(&[][..])),
        }
    }

    /// Uses up `len` of those bytes.
    #[inline(always)]
    pub(crate) fn skip(&mut self, len: usize) {
        let RingRecord { kind, taken, left } = self.first;
        assert!(kind == Kind::Bytes && (1..=left).contains(&len), "they were not shown");
        if left > FETCHED_AHEAD + len && len < FETCHED_AHEAD {
            let offset = self.bytes + taken + FETCHED_AHEAD;
            (0..len.div_ceil(LINE))
                .for_each(|it| self.ring.memory.prefetch(offset + it * LINE, false));
        }
        self.advance(len);
    }

    /// Moves `len` of the bytes that are left in the first record, which is one of bytes.
    ///
    /// # Safety
    /// `to` must be writable for `len` bytes.
    #[inline]
    pub(crate) unsafe fn pop(&mut self, to: *mut u8, len: usize) {
        // SAFETY: the caller vouches for `to`.
        unsafe { self.ring.memory.read(self.bytes + self.first.taken, to, len) };
        self.advance(len);
    }

    /// Where the first record's bytes are now, if it is a loan; zero once it is withdrawn. A copy
    /// counts only if this says the same before and after it.
    pub(crate) fn loan_address(&self) -> u64 {
        fence(Acquire);
        self.ring.memory.at(self.ring.offset(self.position) + ADDRESS).load(Acquire)
    }

    /// The address and length of each loan in the unbroken run that starts with the first record, which is
    /// an untouched loan. The rule of [`loan_address`](Self::loan_address) holds for each.
    pub(crate) fn loans(&self) -> impl Iterator<Item = (u64, usize)> {
        fence(Acquire);
        let positions = (self.position..).step_by(LINE).take(self.ring.capacity / LINE);
        positions.map_while(|position| {
            let word = |at| self.ring.memory.at(self.ring.offset(position) + at).load(Acquire);
            (word(0) == header(position, LOAN, 0)).then(|| (word(ADDRESS), word(LENGTH) as usize))
        })
    }

    /// Uses up the first `count` of those loans.
    pub(crate) fn pass_loans(&mut self, count: usize) {
        self.first.left = 0;
        self.position += count as u64 * footprint(0);
    }

    /// Uses up `len` bytes of the first record.
    #[inline(always)]
    pub(crate) fn advance(&mut self, len: usize) {
        self.first.taken += len;
        self.first.left -= len;
        if self.first.left == 0 {
            self.position = self.after;
        }
    }

    /// Whether enough room has been freed to be worth publishing.
    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        self.position - self.published >= self.ring.longest as u64
    }

    /// Whether so much has been freed since the last `true` that a producer is worth waking. The threshold is below
    /// the capacity, so none waits for room on an empty ring.
    pub(crate) fn take_news(&mut self) -> bool {
        let has_news = self.position - self.announced >= self.ring.capacity as u64 / 4;
        if has_news {
            self.announced = self.position;
        }
        has_news
    }

    /// Gives the room and the loans of the records passed back to the producer.
    pub(crate) fn publish(&mut self) {
        self.published = self.position;
        self.ring.consumed.store(self.position, Release);
    }
}
