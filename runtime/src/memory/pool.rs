//! Recycles blocks by size, so that a message costs neither an allocation nor a registration.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::mapping::{HUGE_PAGE, Mapping};
use super::{Block, Buffer};
use crate::{Error, ErrorKind, Result};

const SMALLEST: usize = 64;
const MAP_FROM: usize = 32 << 10;
/// From this size on, blocks lie on huge pages.
const HUGE_FROM: usize = 64 << 10;
/// The most bytes that idle blocks take, and so the largest block that is recycled.
const IDLE_LIMIT: usize = 128 << 20;

#[derive(Default)]
pub(crate) struct Pool(Mutex<Idle>);

#[derive(Default)]
struct Idle {
    classes: Vec<Vec<Arc<Block>>>,
    bytes: usize,
    /// The class that gives up a block next, when the pool is full.
    hand: usize,
    /// The rest of the huge page that the last block was cut from.
    spare: Option<Mapping>,
}

/// The class for `len` and its block size. There are four classes to a doubling, so a block
/// wastes a fifth at most.
fn class(len: usize) -> (usize, usize) {
    let last: usize = len.max(SMALLEST) - 1;
    let shift: u32 = last.ilog2() - 2;
    let steps: usize = last >> shift;
    (shift as usize * 4 + steps - 4, (steps + 1) << shift)
}

impl Pool {
    fn idle(&self) -> MutexGuard<'_, Idle> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A buffer that may hold an earlier user's bytes. The caller overwrites all of it.
    pub(crate) fn take(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        self.recycled(len).map_or_else(|| self.fresh(len), Ok)
    }

    pub(crate) fn zeroed(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        let Some(mut buffer) = self.recycled(len) else { return self.fresh(len) };
        buffer.fill(0);
        Ok(buffer)
    }

    fn recycled(&self, len: usize) -> Option<Buffer> {
        if len > IDLE_LIMIT {
            return None;
        }
        let mut idle = self.idle();
        let block: Arc<Block> = idle.classes.get_mut(class(len).0)?.pop()?;
        idle.bytes -= block.len();
        Some(Buffer::new(block, len))
    }

    fn fresh(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        let (size, pool): (usize, Weak<Self>) = match len > IDLE_LIMIT {
            true => (len, Weak::new()),
            false => (class(len).1, Arc::downgrade(self)),
        };
        let block: Option<Block> = match size {
            ..MAP_FROM => Block::on_heap(size, pool),
            _ => self.map(size).map(|mapping| Block::mapped(mapping, size, pool)),
        };
        let exhausted = || Error::new(ErrorKind::Exhausted, format!("cannot allocate {len} bytes"));
        Ok(Buffer::new(Arc::new(block.ok_or_else(exhausted)?), len))
    }

    fn map(&self, size: usize) -> Option<Mapping> {
        match size {
            ..HUGE_FROM => Mapping::new(size),
            HUGE_PAGE.. => Mapping::huge(size),
            _ => {
                let size: usize = size.next_multiple_of(rustix::param::page_size());
                let spare: &mut Option<Mapping> = &mut self.idle().spare;
                let cut: Option<Mapping> = spare.as_mut().and_then(|spare| spare.split_to(size));
                cut.or_else(|| spare.insert(Mapping::huge(HUGE_PAGE)?).split_to(size))
            }
        }
    }

    /// Keeps a block that has no other owner, at the cost of older ones if the pool is full.
    pub(super) fn give(&self, block: Arc<Block>) {
        let mut evicted: Vec<Arc<Block>> = Vec::new();
        let mut idle = self.idle();
        while idle.bytes + block.len() > IDLE_LIMIT {
            let hand: usize = idle.hand;
            match idle.classes[hand].pop() {
                Some(old) => {
                    idle.bytes -= old.len();
                    evicted.push(old);
                }
                None => idle.hand = (hand + 1) % idle.classes.len(),
            }
        }
        let index: usize = class(block.len()).0;
        if idle.classes.len() <= index {
            idle.classes.resize_with(index + 1, Vec::new);
        }
        idle.bytes += block.len();
        idle.classes[index].push(block);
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
    fn a_recycled_buffer_is_zeroed_for_the_user() {
        let pool = Arc::new(Pool::default());
        let mut first = pool.take(1000).unwrap();
        first.fill(7);
        let address = first.as_ptr();
        drop(first);
        let second = pool.zeroed(990).unwrap();
        assert_eq!(second.as_ptr(), address);
        assert!(second.iter().all(|&byte| byte == 0));
    }

    #[test]
    fn a_full_pool_makes_room_for_the_size_in_use() {
        let pool = Arc::new(Pool::default());
        drop([pool.take(IDLE_LIMIT / 2).unwrap(), pool.take(IDLE_LIMIT / 2).unwrap()]);
        drop(pool.take(4096).unwrap());
        assert_eq!(pool.idle().bytes, IDLE_LIMIT / 2 + 4096);
    }
}
