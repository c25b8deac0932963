//! Where the bytes of a whole message are.

use crate::Buffer;
use crate::memory::{Pool, Span};
use crate::wire::frame::TINY;

/// A payload that needs no buffer. It is aligned so that it moves as whole words.
#[derive(Clone, Copy, Debug)]
#[repr(align(8))]
pub(crate) struct Tiny(pub(crate) [u8; TINY]);

impl Tiny {
    /// The first `len` of `bytes`. A copy of fixed length is faster, and what follows them is never shown.
    #[inline(always)]
    pub(crate) fn new(bytes: &[u8], len: usize) -> Self {
        Self(bytes.first_chunk().copied().unwrap_or_else(|| {
            let mut padded = [0; TINY];
            padded[..len].copy_from_slice(&bytes[..len]);
            padded
        }))
    }
}

/// The bytes of a message. Its header has their number.
#[derive(Debug)]
pub(crate) enum Payload {
    Tiny(Tiny),
    Buffer(Buffer),
    /// They are at the start of the range that the receive named.
    InRegion(Box<Span>),
}

impl Default for Payload {
    #[inline(always)]
    fn default() -> Self {
        Self::Tiny(Tiny([0; TINY]))
    }
}

impl Payload {
    /// Lets go of the memory, unless it is worth keeping for the next message.
    #[inline(always)]
    pub(crate) fn keep_only_if_short(&mut self) {
        match self {
            Self::Tiny(_) => {}
            Self::Buffer(buffer) if buffer.is_short_and_plain() => {}
            _ => self.clear(),
        }
    }

    #[inline(never)]
    fn clear(&mut self) {
        *self = Self::default();
    }

    /// Makes it a tiny payload, to be written in place.
    #[inline(always)]
    pub(super) fn tiny_mut(&mut self) -> &mut Tiny {
        if !matches!(self, Self::Tiny(_)) {
            self.clear();
        }
        let Self::Tiny(tiny) = self else { unreachable!("it was just cleared") };
        tiny
    }

    /// Makes it a buffer of `len` bytes, to be overwritten. It keeps the one that it has, if that fits.
    #[inline(always)]
    pub(super) fn buffer_mut(&mut self, len: usize, pool: &Pool) -> Option<&mut Buffer> {
        let fits = if let Self::Buffer(buffer) = self { buffer.reuse(len) } else { false };
        if !fits {
            *self = Self::Buffer(pool.take_for_copy(len).ok()?);
        }
        if let Self::Buffer(buffer) = self { Some(buffer) } else { None }
    }
}

/// The length of the buffer that a whole payload of `len` bytes needs.
#[inline(always)]
pub(crate) fn buffer_len(len: usize) -> usize {
    if len <= TINY { 0 } else { len }
}
