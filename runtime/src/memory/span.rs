//! A range of memory that keeps its owner alive.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytes::Bytes;

use super::{Block, copy};

/// A range of memory that stays allocated, at the same address, while the span lives.
///
/// A peer may be writing it, so a span copies and never lends a slice. Hold it for as long as a
/// device may touch the memory, and no longer: the owner gets it back when the last span is gone.
#[derive(Clone)]
pub struct Span {
    start: NonNull<u8>,
    len: usize,
    writable: bool,
    owner: Owner,
}

#[derive(Clone)]
#[allow(dead_code, reason = "held for their drops")]
enum Owner {
    Bytes(Bytes),
    Block(Arc<Block>),
    Region(Arc<dyn Any + Send + Sync>),
    /// One of the others, counted so that the runtime can tell when a link has let go of it.
    Lent(Arc<Owner>),
}

impl Owner {
    fn region(&self) -> Option<&Arc<dyn Any + Send + Sync>> {
        match self {
            Self::Region(region) => Some(region),
            Self::Lent(owner) => owner.region(),
            Self::Bytes(_) | Self::Block(_) => None,
        }
    }
}

// SAFETY: every owner is `Send`, and the bytes are reached only by opaque copies and atomics.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

impl Span {
    pub(super) fn of_block(block: Arc<Block>, len: usize) -> Self {
        Self { start: block.start(), len, writable: true, owner: Owner::Block(block) }
    }

    /// # Safety
    /// The range must stay readable, and writable if so declared, until the last span of it is
    /// dropped. No Rust reference may point into it meanwhile, unless it is read-only.
    pub(crate) unsafe fn foreign(start: NonNull<u8>, len: usize, writable: bool) -> Self {
        Self { start, len, writable, owner: Owner::Bytes(Bytes::new()) }
    }

    /// The same memory, with `witness` dropped after the last clone has let go of it.
    pub(crate) fn witnessed(self, witness: impl Send + Sync + 'static) -> Self {
        Self { owner: Owner::Region(Arc::new((self.owner, witness))), ..self }
    }

    /// The same memory, with a count of its own for [`is_returned`](Self::is_returned).
    pub(super) fn lent(self) -> Self {
        Self { owner: Owner::Lent(Arc::new(self.owner)), ..self }
    }

    /// Whether this is the only clone left of a [`lent`](Self::lent) span.
    pub(super) fn is_returned(&self) -> bool {
        matches!(&self.owner, Owner::Lent(owner) if Arc::strong_count(owner) == 1)
    }

    /// The pooled or adopted block that this is a part of.
    pub(crate) fn block(&self) -> Option<&Arc<Block>> {
        match &self.owner {
            Owner::Block(block) => Some(block),
            _ => None,
        }
    }

    /// Whether somebody waits for the memory, having had it [witnessed](Self::witnessed).
    pub(super) fn is_witnessed(&self) -> bool {
        self.owner.region().is_some()
    }

    /// Whether both spans are parts of one exposed region.
    pub fn shares_owner(&self, other: &Self) -> bool {
        self.owner.region().zip(other.owner.region()).is_some_and(|(a, b)| Arc::ptr_eq(a, b))
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first byte. Write through it only if the span [is writable](Self::is_writable).
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// Whether the memory may be written.
    #[inline]
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// The `len` bytes from `offset`, or `None` if they pass the end.
    pub fn slice(&self, offset: usize, len: usize) -> Option<Self> {
        Some(Self { start: self.at(offset, len)?, len, ..self.clone() })
    }

    #[inline]
    pub(crate) fn truncated(self, len: usize) -> Self {
        Self { len: len.min(self.len), ..self }
    }

    /// Drops the first `count` bytes from the span.
    ///
    /// # Panics
    /// If `count` exceeds the length.
    #[inline]
    pub fn advance(&mut self, count: usize) {
        self.start = self.at(count, 0).expect("advanced past the end of a span");
        self.len -= count;
    }

    /// Cuts off and returns the first `count` bytes, or all if there are fewer.
    pub fn split_to(&mut self, count: usize) -> Self {
        let front = Self { len: count.min(self.len), ..self.clone() };
        self.advance(front.len);
        front
    }

    /// Fills `to` with the bytes from `offset`.
    ///
    /// # Panics
    /// If they pass the end.
    #[inline]
    pub fn read(&self, offset: usize, to: &mut [u8]) {
        let from = self.at(offset, to.len()).expect("read past the end of a span");
        // SAFETY: `at` checked the range, which the owner keeps alive.
        unsafe { copy(from.as_ptr(), to.as_mut_ptr(), to.len()) };
    }

    /// Copies `from` to `offset`.
    ///
    /// # Panics
    /// If the span is not writable, or the bytes pass its end.
    #[inline]
    pub fn write(&self, offset: usize, from: &[u8]) {
        assert!(self.writable, "wrote to a read-only span");
        let to = self.at(offset, from.len()).expect("wrote past the end of a span");
        // SAFETY: `at` checked the range, and nobody holds a slice of writable spans' memory.
        unsafe { copy(from.as_ptr(), to.as_ptr(), from.len()) };
    }

    /// Copies `range` of `from` to `offset`, with the panics of [`read`](Self::read) and [`write`](Self::write).
    #[inline]
    pub(crate) fn copy_from(&self, offset: usize, from: &Self, range: Range<usize>) {
        assert!(self.writable, "wrote to a read-only span");
        let to = self.at(offset, range.len()).expect("wrote past the end of a span");
        let from = from.at(range.start, range.len()).expect("read past the end of a span");
        // SAFETY: `at` checked both ranges, and nobody holds a slice of writable spans' memory.
        unsafe { copy(from.as_ptr(), to.as_ptr(), range.len()) };
    }

    /// Starts to fetch the bytes at `offset`, which the CPU cannot foresee among scattered pages.
    #[inline]
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    pub(crate) fn prefetch(&self, offset: usize) {
        #[cfg(target_arch = "x86_64")]
        for line in 0..8 {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            // SAFETY: it is a hint, which is valid for any address.
            unsafe {
                _mm_prefetch::<_MM_HINT_T0>(self.as_ptr().wrapping_add(offset + 64 * line).cast())
            };
        }
    }

    #[inline]
    pub(crate) fn append_to(&self, to: &mut Vec<u8>) {
        to.reserve(self.len);
        // SAFETY: the room is reserved, and the copy initialises it.
        unsafe {
            copy(self.as_ptr(), to.as_mut_ptr().add(to.len()), self.len);
            to.set_len(to.len() + self.len);
        }
    }

    /// A span of a copy of the bytes.
    pub(crate) fn copied(&self) -> Self {
        let mut copy = Vec::new();
        self.append_to(&mut copy);
        Bytes::from(copy).into()
    }

    pub(crate) fn atomic_u32(&self, offset: usize) -> Option<&AtomicU32> {
        // SAFETY: `word` checked bounds, alignment and that the memory is writable.
        self.word(offset).map(|word| unsafe { AtomicU32::from_ptr(word.as_ptr()) })
    }

    pub(crate) fn atomic_u64(&self, offset: usize) -> Option<&AtomicU64> {
        // SAFETY: `word` checked bounds, alignment and that the memory is writable.
        self.word(offset).map(|word| unsafe { AtomicU64::from_ptr(word.as_ptr()) })
    }

    fn word<T>(&self, offset: usize) -> Option<NonNull<T>> {
        let word = self.at(offset, size_of::<T>())?;
        (self.writable && word.addr().get().is_multiple_of(size_of::<T>())).then_some(word.cast())
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> Option<NonNull<u8>> {
        // SAFETY: the offset is within the span, or just past it.
        (offset <= self.len && len <= self.len - offset).then(|| unsafe { self.start.add(offset) })
    }
}

impl From<Bytes> for Span {
    #[inline]
    fn from(bytes: Bytes) -> Self {
        let start: NonNull<u8> = NonNull::from(&bytes[..]).cast();
        Self { start, len: bytes.len(), writable: false, owner: Owner::Bytes(bytes) }
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Span").field("len", &self.len).finish_non_exhaustive()
    }
}
