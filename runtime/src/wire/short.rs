//! Recognises a short message where it lies in a link.

use super::frame::{Header, TINY};
use crate::memory::Peeked;

/// The tag and length of the message at the start of `bytes`, and where its payload starts, if it is a short one of
/// the user's.
#[inline(always)]
pub(crate) fn short_header(bytes: Peeked<'_>) -> Option<(u64, usize, usize)> {
    let (tag, len, start) = Header::decode_short([bytes.word(0)?, bytes.word(8)?])?;
    (start <= bytes.len()).then_some((tag, len, start))
}

/// Whether a message of `len` bytes at the start of `bytes` is tiny, and many may follow it. Those cost less if they
/// are read together.
#[inline(always)]
pub(crate) fn starts_run(len: usize, bytes: Peeked<'_>) -> bool {
    len <= TINY && bytes.len() >= 8 * TINY
}
