//! Received bytes that still lie in a link's own memory.

use std::marker::PhantomData;
use std::ptr::NonNull;

use super::copy;

/// What [`Link::peek`](crate::transport::Link::peek) shows. A peer may be writing the bytes, so each is read
/// once, by copy.
#[derive(Clone, Copy, Debug)]
pub struct Peeked<'a> {
    start: NonNull<u8>,
    len: usize,
    memory: PhantomData<&'a [u8]>,
}

impl Peeked<'_> {
    /// The `len` bytes from `start`.
    ///
    /// # Safety
    /// They must be initialised, and stay readable for the lifetime of the result.
    #[inline]
    pub unsafe fn new(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Fills `to` with the bytes from `offset`.
    ///
    /// # Panics
    /// If they pass the end.
    #[inline]
    pub fn read(&self, offset: usize, to: &mut [u8]) {
        assert!(offset <= self.len && to.len() <= self.len - offset, "read past what was peeked");
        // SAFETY: the range was just checked.
        unsafe { copy(self.start.as_ptr().add(offset), to.as_mut_ptr(), to.len()) };
    }

    /// The bytes from `offset` on, if that is not past the end.
    #[inline(always)]
    pub(crate) fn after(self, offset: usize) -> Option<Self> {
        let len = self.len.checked_sub(offset)?;
        // SAFETY: the offset is within the bytes, or just past them.
        Some(Self { start: unsafe { self.start.add(offset) }, len, ..self })
    }

    /// The eight bytes from `offset` as a little-endian number, with zeroes for those past the end. It is `None`
    /// if none of them is there, or fewer than eight are there in all.
    #[inline(always)]
    pub(crate) fn word(&self, offset: usize) -> Option<u64> {
        let last = self.len.checked_sub(8)?;
        if offset <= last {
            // SAFETY: eight bytes follow `offset`.
            return Some(unsafe { load(self.start.as_ptr().add(offset)) });
        }
        // SAFETY: eight bytes follow `last`.
        (offset < self.len)
            .then(|| unsafe { load(self.start.as_ptr().add(last)) } >> (8 * (offset - last)))
    }
}

impl<'a> From<&'a [u8]> for Peeked<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: NonNull::from(bytes).cast(), len: bytes.len(), memory: PhantomData }
    }
}

/// Reads a little-endian word as opaquely as [`copy`] would, and on x86-64 without its call.
///
/// # Safety
/// `from` must be readable for eight bytes.
#[inline(always)]
unsafe fn load(from: *const u8) -> u64 {
    let mut word = 0u64;
    // SAFETY: the caller vouches for `from`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, [{}]", inlateout(reg) word, in(reg) from, options(nostack, readonly, preserves_flags));
        #[cfg(not(target_arch = "x86_64"))]
        copy(from, (&raw mut word).cast(), 8);
    }
    u64::from_le(word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_never_has_bytes_from_beyond_the_end() {
        let bytes = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 0xff];
        let words = [0, 2, 3, 9, 10].map(|offset| Peeked::from(&bytes[..10]).word(offset));
        let expected = [0x0807_0605_0403_0201, 0x0a09_0807_0605_0403, 0x000a_0908_0706_0504, 0x0a];
        assert_eq!(words[..4], expected.map(Some));
        assert_eq!((words[4], Peeked::from(&bytes[..7]).word(0)), (None, None));
    }
}
