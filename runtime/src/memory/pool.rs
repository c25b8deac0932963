//! Recycles blocks by size, so that a message costs neither an allocation nor a registration.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::free_list::{FreeList, IDLE_LIMIT, class};
use super::headroom::Reservation;
use super::mapping::{HUGE_PAGE, Mapping};
use super::{Block, Buffer};
use crate::{Error, ErrorKind, Result};

const MAP_FROM: usize = 32 << 10;
/// From this size on, blocks lie on huge pages.
const HUGE_FROM: usize = 64 << 10;
/// From this size on, reading the cgroup's limit costs little beside faulting the pages in.
const CHECKED_FROM: usize = 2 << 20;

#[derive(Default)]
pub(crate) struct Pool {
    idle: Arc<FreeList<Arc<Block>>>,
    /// The rest of the huge page that the last block was cut from.
    spare: Mutex<Option<Mapping>>,
    /// The context's pool, which serves the blocks that are large enough to be worth pinning. Each
    /// worker keeps the small ones to itself, so that its messages take no shared lock.
    parent: Option<Arc<Pool>>,
}

impl Pool {
    pub(crate) fn with_parent(parent: Arc<Self>) -> Self {
        Self { parent: Some(parent), ..Self::default() }
    }

    #[inline]
    fn serving(&self, len: usize) -> &Self {
        self.parent.as_deref().filter(|_| len >= MAP_FROM).unwrap_or(self)
    }

    /// As [`take`](Self::take), for bytes that the CPU is going to copy. A short one may be from another context's
    /// pool, so it is not to be pinned for a device.
    #[inline]
    pub(crate) fn take_for_copy(&self, len: usize) -> Result<Buffer> {
        Block::cached(len).map_or_else(|| self.take(len), |it| Ok(Buffer::new(it, len)))
    }

    /// A buffer that may hold an earlier user's bytes. The caller overwrites all of it.
    #[inline(never)]
    pub(crate) fn take(&self, len: usize) -> Result<Buffer> {
        let pool = self.serving(len);
        pool.recycled(len).map_or_else(|| pool.fresh_within_limit(len), Ok)
    }

    /// The kernel grants a mapping that exceeds the cgroup's limit, and kills the process that fills
    /// it. So the limit is checked here, for buffers that the runtime is going to fill.
    fn fresh_within_limit(&self, len: usize) -> Result<Buffer> {
        if len < CHECKED_FROM {
            return self.fresh(len);
        }
        let reservation = Reservation::new(len).or_else(|_| {
            self.idle.clear();
            Reservation::new(len)
        })?;
        self.fresh(len).inspect(|buffer| buffer.block().backing.reservation.absorb(reservation))
    }

    pub(crate) fn zeroed(&self, len: usize) -> Result<Buffer> {
        let pool = self.serving(len);
        let Some(mut buffer) = pool.recycled(len) else { return pool.fresh(len) };
        buffer.fill(0);
        Ok(buffer)
    }

    fn recycled(&self, len: usize) -> Option<Buffer> {
        self.idle.pop(len).map(|block| Buffer::new(block, len))
    }

    fn fresh(&self, len: usize) -> Result<Buffer> {
        let (size, home) = match len > IDLE_LIMIT {
            true => (len, Weak::new()),
            false => (class(len).1, Arc::downgrade(&self.idle)),
        };
        let block = match size {
            ..MAP_FROM => Block::on_heap(size, home),
            _ => self.map(size).map(|mapping| Block::mapped(mapping, size, home)),
        };
        let exhausted = || Error::new(ErrorKind::Exhausted, format!("cannot allocate {len} bytes"));
        Ok(Buffer::new(Arc::new(block.ok_or_else(exhausted)?), len))
    }

    fn map(&self, size: usize) -> Option<Mapping> {
        match size {
            ..HUGE_FROM => Mapping::new(size),
            HUGE_PAGE.. => Mapping::huge(size),
            _ => {
                let size = size.next_multiple_of(rustix::param::page_size());
                let spare = &mut *self.spare.lock().unwrap_or_else(PoisonError::into_inner);
                let cut = spare.as_mut().and_then(|spare| spare.split_to(size));
                cut.or_else(|| spare.insert(Mapping::huge(HUGE_PAGE)?).split_to(size))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recycled_buffer_is_zeroed_for_the_user() {
        let pool = Arc::new(Pool::default());
        let mut first = pool.take(10_000).unwrap();
        first.fill(7);
        let address = first.as_ptr();
        drop(first);
        let second = pool.zeroed(9990).unwrap();
        assert_eq!(second.as_ptr(), address);
        assert!(second.iter().all(|&byte| byte == 0));
    }

    #[test]
    fn workers_share_large_blocks_and_keep_small_ones() {
        let context = Arc::new(Pool::default());
        let [first, second] = [(); 2].map(|()| Arc::new(Pool::with_parent(context.clone())));
        for (len, shared) in [(10_000, false), (1 << 20, true)] {
            let address = first.take(len).unwrap().as_ptr();
            assert_eq!(second.take(len).unwrap().as_ptr() == address, shared);
        }
    }

    #[test]
    fn a_thread_keeps_a_bounded_number_of_blocks_and_none_that_is_pinned_or_adopted() {
        let pool = Pool::default();
        drop(Vec::from_iter((0..1000).map(|_| pool.take(1000).unwrap())));
        assert_eq!(std::iter::from_fn(|| Block::cached(1000)).count(), 204);

        let pinned = pool.take(2000).unwrap();
        pinned.block().backing.pin(1, |_| Ok(vec![Box::new(())])).unwrap();
        drop((pinned, Buffer::from(vec![0; 2048])));
        assert!(Block::cached(2000).is_none());

        Buffer::from(vec![0; 9]).into_vec();
        assert!(Block::cached(40).is_none());
    }
}
