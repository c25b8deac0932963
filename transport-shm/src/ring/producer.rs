//! The writing end of a ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use tagwire_runtime::Result;

use super::{
    ADDRESS, BYTES, GAP, HEADER, KIND_BITS, LENGTH, LINE, LOAN, Ring, SIGNAL, Signal, corruption,
    footprint, header,
};
use crate::memory::fence;

/// A shorter payload gains nothing from starting on a line.
const ALIGNED_FROM: usize = 512;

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
