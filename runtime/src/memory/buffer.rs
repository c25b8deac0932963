//! Memory with one owner.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, io};

use bytes::Bytes;

use super::block::{Lease, Whole};
use super::free_list::class;
use super::{Block, Span};
use crate::{Error, ErrorKind};

/// Owned memory of a fixed length, which devices can use without a copy.
///
/// `Worker::alloc` and `Worker::register` make pinned ones; `Buffer::from(vec)` makes one that is
/// not pinned. A buffer turns into [`Bytes`] without a copy, and stays pinned as that.
pub struct Buffer {
    /// No [`Span`] shares this block, except while the buffer is inside a [`Landing`].
    block: Lease,
    len: usize,
}

impl Buffer {
    #[inline]
    pub(super) fn new(block: Arc<Block>, len: usize) -> Self {
        Self { block: Lease::new(block), len }
    }

    /// Takes over the memory of `owner`, such as a boxed slice or a mapping, without a copy.
    pub fn from_owner(owner: impl AsMut<[u8]> + Send + 'static) -> Self {
        let block = Block::adopt(owner);
        let len = block.len();
        Self::new(Arc::new(block), len)
    }

    /// Gives back what [`from_owner`](Self::from_owner) or `from` was given, no longer pinned.
    ///
    /// # Errors
    /// The buffer itself, if its owner is no `T` or it is only a part of that owner's bytes.
    pub fn into_owner<T: 'static>(mut self) -> Result<T, Self> {
        let len = self.len;
        let block =
            Arc::get_mut(&mut self.block).filter(|it| it.whole.is_none() && it.len() == len);
        block.and_then(Block::take_owner).ok_or(self)
    }

    /// The vector that it was made from, or else a copy of its bytes.
    pub fn into_vec(self) -> Vec<u8> {
        self.into_owner().unwrap_or_else(|buffer| buffer.to_vec())
    }

    /// Keeps the bytes before `at`, and returns the others as a buffer of their own. Nothing is copied,
    /// and both stay pinned. The memory is freed when the last part is dropped.
    ///
    /// ```
    /// # use tagwire_runtime::Buffer;
    /// let mut front = Buffer::from(vec![1, 2, 3]);
    /// let mut back = front.split_off(1);
    /// back[0] = 7;
    /// front.unsplit(back).unwrap();
    /// assert_eq!(front.into_vec(), [1, 7, 3]);
    /// ```
    ///
    /// # Panics
    /// If `at` exceeds the length.
    #[must_use = "the bytes from `at` on are in the result"]
    pub fn split_off(&mut self, at: usize) -> Self {
        let (start, len) = (self.block.start(), self.len);
        assert!(at <= len, "cannot split a buffer of {len} bytes at {at}");
        let whole = match &self.block.whole {
            Some(whole) => whole.clone(),
            // The block has a second owner only until `self` is replaced below.
            None => Arc::new(Whole { block: Lease::new(Arc::clone(&self.block)), len }),
        };
        // SAFETY: the two parts divide the bytes that `self` had, and it has them no longer.
        unsafe {
            *self = Self::part(whole.clone(), start, at);
            Self::part(whole, start.add(at), len - at)
        }
    }

    /// Joins the part that follows this one, without a copy. Once all parts are joined, it is the buffer
    /// that was split.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), with `next` handed back, unless it was
    /// [split](Self::split_off) from the same buffer and starts where this one ends.
    pub fn unsplit(&mut self, next: Self) -> Result<(), BufferError> {
        let whole = match (&self.block.whole, &next.block.whole) {
            (Some(ours), Some(theirs))
                if Arc::ptr_eq(ours, theirs) && self.as_ptr_range().end == next.as_ptr() =>
            {
                ours.clone()
            }
            _ => {
                let text = "the buffer is not the part that follows this one";
                return Err(BufferError::new(Error::new(ErrorKind::InvalidInput, text), next));
            }
        };
        let (start, len) = (self.block.start(), self.len + next.len);
        drop(next);
        // An empty part that is still out has a count of `whole` too, and can yet be joined.
        *self = if len == whole.len && Arc::strong_count(&whole) == 2 {
            Self::new(Arc::clone(&whole.block), len)
        } else {
            // SAFETY: it has the bytes of `self` and of `next`, which both give them up.
            unsafe { Self::part(whole, start, len) }
        };
        Ok(())
    }

    /// # Safety
    /// As for [`Block::part`].
    unsafe fn part(whole: Arc<Whole>, start: NonNull<u8>, len: usize) -> Self {
        // SAFETY: the caller vouches for the range.
        Self::new(Arc::new(unsafe { Block::part(whole, start, len) }), len)
    }

    pub(crate) fn block(&self) -> &Block {
        &self.block
    }

    /// Whether a thread may keep it for another message.
    #[inline]
    pub(crate) fn is_short_and_plain(&self) -> bool {
        self.block.is_short_and_plain()
    }

    /// Gives it a length of `len`, if the pool would choose a block like its own for that. Returns whether it did.
    #[inline]
    pub(crate) fn reuse(&mut self, len: usize) -> bool {
        let fits = len == self.len || len <= self.block.len() && class(len).1 == self.block.len();
        if fits {
            self.len = len;
        }
        fits
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the block is initialised and at least `len` long, and no span shares it.
        unsafe { std::slice::from_raw_parts(self.block.start().as_ptr(), self.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the buffer is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.block.start().as_ptr(), self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(vec: Vec<u8>) -> Self {
        Self::from_owner(vec)
    }
}

impl From<Buffer> for Bytes {
    fn from(buffer: Buffer) -> Self {
        Self::from_owner(buffer)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).finish_non_exhaustive()
    }
}

/// An [`Error`] that hands back the buffer which the operation owned.
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct BufferError<B = Buffer> {
    error: Error,
    buffer: B,
}

impl<B> BufferError<B> {
    pub(crate) fn new(error: Error, buffer: B) -> Self {
        Self { error, buffer }
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// Takes the buffer back.
    pub fn into_buffer(self) -> B {
        self.buffer
    }
}

impl<B> fmt::Debug for BufferError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> From<BufferError<B>> for Error {
    fn from(failure: BufferError<B>) -> Self {
        failure.error
    }
}

impl<B> From<BufferError<B>> for io::Error {
    fn from(failure: BufferError<B>) -> Self {
        failure.error.into()
    }
}

/// A buffer that others may be writing, and that therefore lends no slice.
#[derive(Debug)]
pub(crate) struct Landing(Buffer);

impl Landing {
    pub(crate) fn new(buffer: Buffer) -> Self {
        Self(buffer)
    }

    pub(crate) fn span(&self) -> Span {
        Span::of_block(Arc::clone(&self.0.block), self.0.len)
    }

    /// Whether no span of it is alive.
    pub(crate) fn is_quiet(&self) -> bool {
        self.0.block.is_alone()
    }

    /// The buffer, unless a span of it is still alive.
    pub(crate) fn finish(self) -> Option<Buffer> {
        self.0.block.backing.reservation.release(usize::MAX);
        self.0.block.is_alone().then_some(self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Pool;

    #[test]
    fn parts_join_only_with_their_neighbours_and_the_owner_comes_back_whole() {
        let vec = vec![0, 1, 2, 3, 4];
        let (address, mut first) = (vec.as_ptr(), Buffer::from(vec));
        let third = first.split_off(3);
        let (mut second, empty) = (first.split_off(1), Buffer::from(vec![]).split_off(0));
        assert_eq!((&first[..], &second[..], &third[..]), (&[0][..], &[1, 2][..], &[3, 4][..]));
        let third = first.unsplit(third).unwrap_err().into_buffer();
        first.unsplit(empty).unwrap_err();
        second.unsplit(third).unwrap();
        let second = second.into_owner::<Vec<u8>>().unwrap_err();
        first.unsplit(second).unwrap();
        let vec = first.into_owner::<Box<[u8]>>().unwrap_err().into_vec();
        assert_eq!((vec.as_ptr(), &vec[..]), (address, &[0, 1, 2, 3, 4][..]));
    }

    #[test]
    fn a_pooled_block_goes_back_only_with_its_last_part() {
        let pool = Pool::default();
        let mut front = pool.take(10_000).unwrap();
        let (address, back) = (front.as_ptr(), front.split_off(10));
        drop(front);
        let other = pool.take(10_000).unwrap();
        assert_ne!(other.as_ptr(), address);
        drop(back);
        assert_eq!(pool.take(10_000).unwrap().as_ptr(), address);
    }
}
