//! A ring of records with one producer and one consumer, neither of which trusts the other.
//!
//! A record starts on a cache line, never wraps, and opens with a word that holds its position,
//! kind and length. The consumer watches that word instead of an index, so a small message costs
//! one line. Where the next record will start, it may find only zero or the word of the lap before;
//! the producer clears anything else before it publishes the record in front.
//!
//! A consumer may say that it reads *extended* records. A payload then starts on a line of its own, which makes both
//! copies faster, and a message that would be cut at the ring's end starts the next lap instead.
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

/// A shorter payload gains nothing from starting on a line.
const ALIGNED_FROM: usize = 512;

/// The kinds of record, in the two lowest bits of a byte. Its others count the padding before the bytes.
const BYTES: u8 = 1;
const LOAN: u8 = 2;
/// In place of a length it has a [`Signal`], or `GAP` if the rest of the lap is empty.
const SIGNAL: u8 = 3;
const KIND_BITS: u32 = 2;
const GAP: usize = 0;

/// Short records let the consumer start while the producer goes on.
const LONGEST: usize = 32 << 10;

/// What a producer says about [another ring](crate::width).
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Signal {
    Offer = 1,
    Move,
}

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
    /// The room that a record may take.
    longest: usize,
    consumed: SharedWord,
    extended: SharedWord,
}

impl Ring {
    pub(crate) fn new(
        memory: &SharedMemory,
        start: usize,
        capacity: usize,
        consumed: SharedWord,
        extended: SharedWord,
    ) -> Self {
        assert!(capacity.is_power_of_two() && (LINE..=1 << 24).contains(&capacity));
        let longest = (capacity / 4).clamp(LINE, LONGEST);
        Self { memory: memory.clone(), start, capacity, longest, consumed, extended }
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
    is_extended: bool,
    /// In how many laps the ring was found half full, and where the latest of them ends.
    pub(crate) crowded_laps: u32,
    counted_until: u64,
}

impl Producer {
    pub(crate) fn new(ring: Ring) -> Self {
        Self {
            ring,
            position: 0,
            consumed: 0,
            is_extended: false,
            crowded_laps: 0,
            counted_until: 0,
        }
    }

    pub(crate) fn position(&self) -> u64 {
        self.position
    }

    /// Whether the consumer read extended records at the last refresh.
    pub(crate) fn is_extended(&self) -> bool {
        self.is_extended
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
        self.is_extended = self.is_extended || self.ring.extended.load(Relaxed) != 0;
        if self.is_half_full() && self.position >= self.counted_until {
            self.crowded_laps = self.crowded_laps.saturating_add(1);
            self.counted_until = self.position + self.ring.capacity as u64;
        }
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

    /// Appends `head` and `payload` as one record, if that is known to fit. Returns whether it did.
    ///
    /// # Safety
    /// Both must be readable.
    #[inline(always)]
    pub(crate) unsafe fn push_whole(&mut self, head: *const [u8], payload: *const [u8]) -> bool {
        let aligns = payload.len() >= ALIGNED_FROM && self.is_extended;
        let padding = if aligns { (HEADER + head.len()).wrapping_neg() % LINE } else { 0 };
        let size = HEADER + padding + head.len() + payload.len();
        let fits = size <= self.longest().min(self.free()) || self.start_lap(size);
        if fits {
            // SAFETY: the caller vouches for both.
            unsafe { self.push_padded(padding, head, payload) };
        }
        fits
    }

    /// Leaves the rest of this lap empty, if that makes room for a record of `size` bytes. Returns whether it did.
    #[cold]
    fn start_lap(&mut self, size: usize) -> bool {
        let rest = self.ring.until_end(self.position);
        let helps = self.is_extended
            && (rest + 1..=self.ring.longest).contains(&size)
            && rest + size <= self.free();
        if helps {
            self.publish(SIGNAL, GAP, rest as u64);
        }
        helps
    }

    /// Whether the consumer's progress could let [`push_whole`](Self::push_whole) succeed.
    pub(crate) fn is_half_full(&self) -> bool {
        self.free() <= self.ring.capacity / 2
    }

    #[inline(always)]
    fn longest(&self) -> usize {
        self.ring.longest.min(self.ring.until_end(self.position))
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
        self.publish(BYTES, len, footprint(len));
    }

    /// Appends `head` and then `rest` as one record, for which there is room.
    ///
    /// # Safety
    /// Both must be readable.
    #[inline(always)]
    pub(crate) unsafe fn push_joined(&mut self, head: *const [u8], rest: *const [u8]) {
        // SAFETY: the caller vouches for both.
        unsafe { self.push_padded(0, head, rest) };
    }

    /// # Safety
    /// As for [`push_joined`](Self::push_joined).
    #[inline(always)]
    unsafe fn push_padded(&mut self, padding: usize, head: *const [u8], rest: *const [u8]) {
        let offset = self.ring.offset(self.position) + HEADER + padding;
        // SAFETY: the caller vouches for both.
        unsafe {
            // The consumer watches the first line, so that is written last.
            self.ring.memory.write(offset + head.len(), rest.cast(), rest.len());
            self.ring.memory.write(offset, head.cast(), head.len());
        }
        let len = head.len() + rest.len();
        self.publish(BYTES | (padding as u8) << KIND_BITS, len, footprint(padding + len));
    }

    /// Appends the address of `len` bytes of this process, and returns the record's position.
    pub(crate) fn lend(&mut self, address: u64, len: usize) -> u64 {
        let position = self.position;
        let offset = self.ring.offset(position);
        self.ring.memory.at(offset + ADDRESS).store(address, Relaxed);
        self.ring.memory.at(offset + LENGTH).store(len as u64, Relaxed);
        self.publish(LOAN, 0, footprint(0));
        position
    }

    /// Appends an extended record, for which there is room, and returns its position.
    pub(crate) fn signal(&mut self, signal: Signal) -> u64 {
        let position = self.position;
        self.publish(SIGNAL, signal as usize, footprint(0));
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
    fn publish(&mut self, kind: u8, len: usize, footprint: u64) {
        let (ring, this) = (&self.ring, self.position);
        debug_assert!(footprint as usize <= self.free().min(ring.until_end(this)));
        self.position += footprint;
        let next = ring.memory.at(ring.offset(self.position));
        if !ring.is_vacant(self.position, next.load(Relaxed)) {
            next.store(0, Relaxed);
        }
        ring.memory.at(ring.offset(this)).store(header(this, kind, len), Release);
    }
}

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

    /// The first record that is not used up.
    pub(crate) fn peek(&mut self) -> Result<Option<RingRecord>> {
        while self.first.left == 0 {
            let word = self.next_word();
            if self.ring.is_vacant(self.position, word) {
                return Ok(None);
            } else if word == header(self.position, SIGNAL, GAP) {
                self.position += self.ring.until_end(self.position) as u64;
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
            let is_empty = self.ring.is_vacant(self.position, word)
                || !self.open_bytes(word) && !self.open_unusual()?;
            if is_empty {
                return Some(Peeked::from(&[][..]));
            }
        }
        let RingRecord { kind, taken, left } = self.first;
        (kind == Kind::Bytes).then(|| self.ring.memory.view(self.bytes + taken, left))
    }

    #[cold]
    fn open_unusual(&mut self) -> Option<bool> {
        self.peek().ok().map(|first| first.is_some())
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
