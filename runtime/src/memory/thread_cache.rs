//! The short blocks that a thread has let go of lately. Taking one again costs no atomic operation.

use std::cell::RefCell;
use std::sync::Arc;

use super::Block;
use super::free_list::class;

const LONGEST: usize = 8 << 10;
/// The most that one thread keeps, and what a block takes of that beyond its bytes.
const LIMIT: usize = 256 << 10;
const OVERHEAD: usize = 256;

struct Cache {
    classes: [Vec<Arc<Block>>; class(LONGEST).0 + 1],
    bytes: usize,
}

thread_local! {
    static CACHE: RefCell<Cache> =
        const { RefCell::new(Cache { classes: [const { Vec::new() }; class(LONGEST).0 + 1], bytes: 0 }) };
}

/// A block of the class for `len`, from any worker's pool.
#[inline]
pub(super) fn pop(len: usize) -> Option<Arc<Block>> {
    let pop = |cache: &RefCell<Cache>| {
        let (cache, (index, size)) = (&mut *cache.borrow_mut(), class(len));
        cache.classes[index].pop().inspect(|_| cache.bytes -= size + OVERHEAD)
    };
    if len <= LONGEST { CACHE.try_with(pop).ok()? } else { None }
}

/// Whether a block is short and the runtime's own. One that is pinned would keep its device open.
#[inline]
pub(super) fn may_keep(block: &Block) -> bool {
    block.len() <= LONGEST && block.whole.is_none() && block.backing.lacks_pin()
}

/// Keeps a block that has no other owner, or else hands it back.
#[inline]
pub(super) fn push(block: Arc<Block>) -> Option<Arc<Block>> {
    let size = block.len();
    // Whoever takes it counts on the full size of its class.
    let is_fit = may_keep(&block) && class(size).1 == size;
    let mut block = Some(block);
    if is_fit {
        // A thread that is exiting has no cache.
        let _ = CACHE.try_with(|cache| {
            let cache = &mut *cache.borrow_mut();
            if cache.bytes + size + OVERHEAD <= LIMIT {
                cache.bytes += size + OVERHEAD;
                cache.classes[class(size).0].extend(block.take());
            }
        });
    }
    block
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Pool;

    #[test]
    fn a_thread_keeps_a_bounded_number_of_blocks_and_none_that_is_pinned_or_adopted() {
        let pool = Pool::default();
        drop(Vec::from_iter((0..1000).map(|_| pool.take(1000).unwrap())));
        assert_eq!(std::iter::from_fn(|| pop(1000)).count(), LIMIT / (1024 + OVERHEAD));

        let pinned = pool.take(2000).unwrap();
        pinned.block().backing.pin(1, |_| Ok(vec![Box::new(())])).unwrap();
        drop((pinned, crate::Buffer::from(vec![0; 2048])));
        assert!(pop(2000).is_none());

        crate::Buffer::from(vec![0; 9]).into_vec();
        assert!(pop(40).is_none());
    }
}
