//! Idle blocks by size class, up to a limit in bytes.

use std::sync::{Mutex, MutexGuard, PoisonError};

const SMALLEST: usize = 64;
/// The most bytes that idle blocks take, and so the largest block that is recycled.
pub(super) const IDLE_LIMIT: usize = 128 << 20;

/// The class for `len` and its block size. There are four classes to a doubling, so a block
/// wastes a fifth at most.
#[inline]
pub(super) const fn class(len: usize) -> (usize, usize) {
    let last = if len < SMALLEST { SMALLEST } else { len } - 1;
    let shift = last.ilog2() - 2;
    let steps = last >> shift;
    (shift as usize * 4 + steps - 4, (steps + 1) << shift)
}

pub(crate) struct FreeList<B>(Mutex<Idle<B>>);

struct Idle<B> {
    /// The blocks of each class, with its size.
    classes: Vec<(usize, Vec<B>)>,
    bytes: usize,
    /// The class that gives up a block next, when the list is full.
    hand: usize,
}

impl<B> Default for FreeList<B> {
    fn default() -> Self {
        Self(Mutex::new(Idle { classes: Vec::new(), bytes: 0, hand: 0 }))
    }
}

impl<B> FreeList<B> {
    fn lock(&self) -> MutexGuard<'_, Idle<B>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A block of the class for `len`.
    pub(super) fn pop(&self, len: usize) -> Option<B> {
        if len > IDLE_LIMIT {
            return None;
        }
        let ((index, size), mut idle) = (class(len), self.lock());
        let block = idle.classes.get_mut(index)?.1.pop()?;
        idle.bytes -= size;
        Some(block)
    }

    /// Keeps a block of `size` bytes, at the cost of older ones if the list is full.
    pub(super) fn push(&self, size: usize, block: B) {
        // It is declared first, so that blocks are freed after the lock is released.
        let mut evicted = Vec::new();
        let idle = &mut *self.lock();
        while idle.bytes + size > IDLE_LIMIT {
            let (size, blocks) = &mut idle.classes[idle.hand];
            match blocks.pop() {
                Some(old) => {
                    idle.bytes -= *size;
                    evicted.push(old);
                }
                None => idle.hand = (idle.hand + 1) % idle.classes.len(),
            }
        }
        let index = class(size).0;
        if idle.classes.len() <= index {
            idle.classes.resize_with(index + 1, Default::default);
        }
        idle.bytes += size;
        idle.classes[index].0 = size;
        idle.classes[index].1.push(block);
    }

    pub(super) fn clear(&self) {
        let mut idle = self.lock();
        let blocks = std::mem::take(&mut idle.classes);
        (idle.bytes, idle.hand) = (0, 0);
        drop(idle);
        drop(blocks);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_fit_and_waste_little() {
        for len in (0..5000).chain([1 << 20, (1 << 20) + 1, IDLE_LIMIT]) {
            let (index, size) = class(len);
            assert!(size >= len && size <= (len + len / 4).max(SMALLEST), "{len}");
            assert_eq!(class(size), (index, size));
        }
    }

    #[test]
    fn a_full_list_makes_room_for_the_size_in_use() {
        let list = FreeList::default();
        [IDLE_LIMIT / 2, IDLE_LIMIT / 2, 4096].into_iter().for_each(|size| list.push(size, ()));
        assert_eq!(list.lock().bytes, IDLE_LIMIT / 2 + 4096);
    }
}
