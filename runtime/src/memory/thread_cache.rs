//! The short blocks that a thread has let go of lately. Taking one again costs no atomic operation.

use super::free_list::class;

pub(super) const LONGEST: usize = 8 << 10;
/// The most that one thread keeps, and what a block takes of that beyond its bytes.
const LIMIT: usize = 256 << 10;
const OVERHEAD: usize = 256;
const CLASSES: usize = class(LONGEST).0 + 1;

pub(super) struct ThreadCache<B> {
    classes: [Vec<B>; CLASSES],
    bytes: usize,
}

impl<B> ThreadCache<B> {
    pub(super) const fn new() -> Self {
        Self { classes: [const { Vec::new() }; CLASSES], bytes: 0 }
    }

    /// A block of the class for `len`.
    #[inline]
    pub(super) fn pop(&mut self, len: usize) -> Option<B> {
        let (index, size) = (len <= LONGEST).then(|| class(len))?;
        self.classes[index].pop().inspect(|_| self.bytes -= size + OVERHEAD)
    }

    /// Takes a block of `size` bytes, which is up to [`LONGEST`], if there is room.
    #[inline]
    pub(super) fn push(&mut self, size: usize, block: &mut Option<B>) {
        let (index, full_size) = class(size);
        // Whoever takes it again counts on the full size of its class.
        if size == full_size && self.bytes + size + OVERHEAD <= LIMIT {
            self.bytes += size + OVERHEAD;
            self.classes[index].extend(block.take());
        }
    }
}
