//! A ring of records with one producer and one consumer, neither of which trusts the other.
//!
//! A record starts on a cache line, never wraps, and opens with a word that holds its position,
//! kind and length. The consumer watches that word instead of an index, so a small message costs
//! one line. Where the next record will start, it may find only zero or the word of the lap before;
//! the producer clears anything else before it publishes the record in front.
//!
//! Both keep their own position privately. The consumer's is published now and then, and the
//! producer reads it only when it seems to be out of room or waits for a loan.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use tagwire_runtime::transport::Peeked;
use tagwire_runtime::{Error, ErrorKind, Result};

use crate::memory::{SharedMemory, SharedWord, fence};

const LINE: usize = 64;
const HEADER: usize = 8;
/// While a long record is used up in short parts, its bytes are fetched this far ahead.
const FETCHED_AHEAD: usize = 1024;
/// Where a loan keeps its address and its length.
const ADDRESS: usize = 8;
const LENGTH: usize = 16;

const BYTES: u8 = 1;
const LOAN: u8 = 2;

#[cold]
pub(crate) fn corruption(what: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer wrote nonsense to shared memory: {what}"))
}

fn stamp(position: u64) -> u32 {
    (position / LINE as u64) as u32
}

fn header(position: u64, kind: u8, len: usize) -> u64 {
    u64::from(stamp(position)) << 32 | u64::from(kind) << 24 | len as u64
}

/// The room that a record with `len` bytes after its header takes.
fn footprint(len: usize) -> u64 {
    (HEADER + len).next_multiple_of(LINE) as u64
}

/// Where a ring lies in shared memory.
pub(crate) struct Ring {
    memory: SharedMemory,
    start: usize,
    /// A power of two, from one line to 16 MiB.
    capacity: usize,
    consumed: SharedWord,
}

impl Ring {
    pub(crate) fn new(
        memory: &SharedMemory,
        start: usize,
        capacity: usize,
        consumed: SharedWord,
    ) -> Self {
        assert!(capacity.is_power_of_two() && (LINE..=1 << 24).contains(&capacity));
        Self { memory: memory.clone(), start, capacity, consumed }
    }

    #[inline]
    fn offset(&self, position: u64) -> usize {
        self.start + (position as usize & (self.capacity - 1))
    }

    #[inline]
    fn until_end(&self, position: u64) -> usize {
        self.start + self.capacity - self.offset(position)
    }

    /// Whether `word`, found where the record at `position` will start, means "nothing yet".
    #[inline]
    fn is_vacant(&self, position: u64, word: u64) -> bool {
        word == 0 || (word >> 32) as u32 == stamp(position.wrapping_sub(self.capacity as u64))
    }
}

pub(crate) struct Producer {
    ring: Ring,
    position: u64,
    /// The consumer's position, as last seen.
    consumed: u64,
}

impl Producer {
    pub(crate) fn new(ring: Ring) -> Self {
        Self { ring, position: 0, consumed: 0 }
    }

    /// Starts to take the next record's first line from the consumer, so that this overlaps the work before the write.
    #[inline(always)]
    pub(crate) fn claim(&self) {
        self.ring.memory.prefetch(self.ring.offset(self.position), true);
    }

    /// Whether the consumer was past the record at `position` at the last refresh.
    pub(crate) fn has_passed(&self, position: u64) -> bool {
        self.consumed > position
    }

    /// Looks at how far the consumer has come.
    pub(crate) fn refresh(&mut self) -> Result<()> {
        let consumed = self.ring.consumed.load(Acquire);
        if !(self.consumed..=self.position).contains(&consumed)
            || !consumed.is_multiple_of(LINE as u64)
        {
            return Err(corruption("an impossible read position"));
        }
        self.consumed = consumed;
        Ok(())
    }

    /// How many of `wanted` bytes the next record can hold. If any fit, so does a loan. It is zero rather than what
    /// is left of a ring that is nearly full, so that short messages stay in one piece.
    #[inline(always)]
    pub(crate) fn room(&mut self, wanted: usize) -> Result<usize> {
        let size = (HEADER + wanted).min(self.longest());
        if self.free() < size {
            self.refresh()?;
        }
        Ok(if size <= self.free() { size - HEADER } else { 0 })
    }

    /// Whether the next record is known to have room for `len` bytes.
    #[inline(always)]
    pub(crate) fn holds(&self, len: usize) -> bool {
        HEADER + len <= self.longest().min(self.free())
    }

    /// Short records let the consumer start while the producer goes on.
    #[inline(always)]
    fn longest(&self) -> usize {
        (self.ring.capacity / 4).max(LINE).min(self.ring.until_end(self.position))
    }

    #[inline]
    fn free(&self) -> usize {
        self.ring.capacity - (self.position - self.consumed) as usize
    }

    /// Appends `len` bytes, which [`room`](Self::room) has allowed.
    ///
    /// # Safety
    /// `from` must be readable for `len` bytes.
    #[inline]
    pub(crate) unsafe fn push(&mut self, from: *const u8, len: usize) {
        // SAFETY: the caller vouches for `from`.
        unsafe { self.ring.memory.write(self.ring.offset(self.position) + HEADER, from, len) };
        self.publish(BYTES, len);
    }

    /// Appends `head` and then `rest` as one record, for which there is room.
    ///
    /// # Safety
    /// Both must be readable.
    #[inline(always)]
    pub(crate) unsafe fn push_joined(&mut self, head: *const [u8], rest: *const [u8]) {
        let offset = self.ring.offset(self.position) + HEADER;
        // SAFETY: the caller vouches for both.
        unsafe {
            // The consumer watches the first line, so that is written last.
            self.ring.memory.write(offset + head.len(), rest.cast(), rest.len());
            self.ring.memory.write(offset, head.cast(), head.len());
        }
        self.publish(BYTES, head.len() + rest.len());
    }

    /// Appends the address of `len` bytes of this process, and returns the record's position.
    pub(crate) fn lend(&mut self, address: u64, len: usize) -> u64 {
        let position = self.position;
        let offset = self.ring.offset(position);
        self.ring.memory.at(offset + ADDRESS).store(address, Relaxed);
        self.ring.memory.at(offset + LENGTH).store(len as u64, Relaxed);
        self.publish(LOAN, 0);
        position
    }

    /// Points the loan at `position` to another copy of its bytes, or with zero withdraws it. The
    /// old bytes may be freed afterwards: a consumer that sees them change also sees this.
    pub(crate) fn redirect(&self, position: u64, address: u64) {
        // Once the consumer has passed a loan, its cache line may belong to a newer record.
        if !self.has_passed(position) {
            self.ring.memory.at(self.ring.offset(position) + ADDRESS).store(address, Release);
            fence(SeqCst);
        }
    }

    #[inline(always)]
    fn publish(&mut self, kind: u8, len: usize) {
        let (ring, this) = (&self.ring, self.position);
        debug_assert!(footprint(len) as usize <= self.free().min(ring.until_end(this)));
        self.position += footprint(len);
        let next = ring.memory.at(ring.offset(self.position));
        if !ring.is_vacant(self.position, next.load(Relaxed)) {
            next.store(0, Relaxed);
        }
        ring.memory.at(ring.offset(this)).store(header(this, kind, len), Release);
    }
}

/// What is left of the first record.
#[derive(Clone, Copy)]
pub(crate) struct RingRecord {
    pub(crate) is_loan: bool,
    /// The bytes that were taken already.
    pub(crate) taken: usize,
    /// The bytes that remain, which is never zero.
    pub(crate) left: usize,
}

pub(crate) struct Consumer {
    ring: Ring,
    position: u64,
    published: u64,
    /// The first record. It is copied here once it has been checked, because the peer can rewrite
    /// the original.
    first: Option<RingRecord>,
}

impl Consumer {
    pub(crate) fn new(ring: Ring) -> Self {
        Self { ring, position: 0, published: 0, first: None }
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        let word = || self.ring.memory.at(self.ring.offset(self.position)).load(Acquire);
        self.first.is_none() && self.ring.is_vacant(self.position, word())
    }

    /// The first record that is not used up.
    #[inline(always)]
    pub(crate) fn peek(&mut self) -> Result<Option<RingRecord>> {
        if let Some(RingRecord { is_loan, taken, left }) = self.first {
            return Ok(Some(RingRecord { is_loan, taken, left }));
        }
        let offset = self.ring.offset(self.position);
        let word = self.ring.memory.at(offset).load(Acquire);
        if self.ring.is_vacant(self.position, word) {
            return Ok(None);
        }
        let len = word as usize & 0xff_ffff;
        let (is_loan, left, most) = if word == header(self.position, BYTES, len) {
            (false, len as u64, self.ring.until_end(self.position) - HEADER)
        } else if word == header(self.position, LOAN, 0) {
            (true, self.ring.memory.at(offset + LENGTH).load(Relaxed), isize::MAX as usize)
        } else {
            return Err(corruption("a malformed record"));
        };
        if !(1..=most as u64).contains(&left) {
            return Err(corruption("a record of an impossible length"));
        }
        let record = RingRecord { is_loan, taken: 0, left: left as usize };
        self.first = Some(record);
        Ok(Some(record))
    }

    /// The bytes that are left in `record`, which is the first and not a loan.
    #[inline(always)]
    pub(crate) fn view(&self, record: RingRecord) -> Peeked<'_> {
        self.ring.memory.view(self.ring.offset(self.position) + HEADER + record.taken, record.left)
    }

    /// Uses up `len` of those bytes.
    #[inline(always)]
    pub(crate) fn skip(&mut self, len: usize) {
        let record = self.first.filter(|it| !it.is_loan && len <= it.left);
        let record = record.expect("they were shown");
        if len < FETCHED_AHEAD && record.left > FETCHED_AHEAD + len {
            let offset = self.ring.offset(self.position) + HEADER + record.taken + FETCHED_AHEAD;
            (0..len.div_ceil(LINE))
                .for_each(|it| self.ring.memory.prefetch(offset + it * LINE, false));
        }
        self.advance(record, len);
    }

    /// Moves `len` of the bytes that are left in `record`, which is the first and not a loan.
    ///
    /// # Safety
    /// `to` must be writable for `len` bytes.
    #[inline]
    pub(crate) unsafe fn pop(&mut self, record: RingRecord, to: *mut u8, len: usize) {
        let offset = self.ring.offset(self.position) + HEADER + record.taken;
        // SAFETY: the caller vouches for `to`.
        unsafe { self.ring.memory.read(offset, to, len) };
        self.advance(record, len);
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
        self.first = None;
        self.position += count as u64 * footprint(0);
    }

    /// Uses up `len` bytes of `record`, which is the first.
    #[inline]
    pub(crate) fn advance(&mut self, record: RingRecord, len: usize) {
        let (taken, left) = (record.taken + len, record.left - len);
        self.first = (left > 0).then_some(RingRecord { taken, left, ..record });
        if left == 0 {
            self.position += footprint(if record.is_loan { 0 } else { taken });
        }
    }

    /// Whether enough room has been freed to be worth publishing. The threshold is below the
    /// capacity, so a producer never waits for room on an empty ring.
    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        self.position - self.published >= self.ring.capacity as u64 / 4
    }

    /// Gives the room and the loans of the records passed back to the producer.
    pub(crate) fn publish(&mut self) {
        self.published = self.position;
        self.ring.consumed.store(self.position, Release);
    }
}
