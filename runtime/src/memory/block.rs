//! One allocation, and the pins that transports hold on it.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::Pool;
use super::mapping::Mapping;
use crate::Result;
use crate::transport::{Pinned, Transport};

const CACHE_LINE: usize = 64;

/// Memory that a transport is asked to [pin](Transport::pin).
///
/// It stays allocated and writable until the value that `pin` returns is dropped.
#[derive(Debug)]
pub struct Extent {
    start: NonNull<u8>,
    len: usize,
}

#[allow(clippy::len_without_is_empty, reason = "an extent is never empty")]
impl Extent {
    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The length, which is above zero.
    pub fn len(&self) -> usize {
        self.len
    }
}

/// Whatever keeps adopted memory alive. It sits behind a raw pointer so that moving it asserts
/// nothing about the bytes, which may be inside it.
struct Keeper(NonNull<dyn Send>);

impl Drop for Keeper {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `Box::leak`, and its block is gone.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

#[allow(dead_code, reason = "held for their drops")]
enum Origin {
    Heap(Layout),
    Mapped(Mapping),
    Adopted(Keeper),
}

/// Initialised, writable memory at a fixed address.
pub(crate) struct Backing {
    extent: Extent,
    origin: Origin,
    pins: Mutex<Option<Vec<Pinned>>>,
    pin_was_asked: AtomicBool,
}

// SAFETY: a backing owns its bytes and a `Send` keeper, which it touches only when dropped.
unsafe impl Send for Backing {}
// SAFETY: a shared backing gives out an address and nothing else.
unsafe impl Sync for Backing {}

/// The right to use a backing's bytes. Whoever only pins them holds the backing instead, so the
/// count of a block's owners is the count of those who may read or write.
pub(crate) struct Block {
    pub(crate) backing: Arc<Backing>,
    pub(super) pool: Weak<Pool>,
    /// The backing's, here to spare each message a cache miss.
    extent: Extent,
}

// SAFETY: as for `Backing`, whose bytes the extent names.
unsafe impl Send for Block {}
// SAFETY: as for `Backing`.
unsafe impl Sync for Block {}

impl Block {
    fn new(extent: Extent, origin: Origin, pool: Weak<Pool>) -> Self {
        let backing: Backing = Backing {
            extent: Extent { ..extent },
            origin,
            pins: Mutex::default(),
            pin_was_asked: AtomicBool::new(false),
        };
        Self { backing: Arc::new(backing), pool, extent }
    }

    /// Allocates `len` zeroed bytes on the heap.
    pub(super) fn on_heap(len: usize, pool: Weak<Pool>) -> Option<Self> {
        let layout: Layout = Layout::from_size_align(len.max(1), CACHE_LINE).ok()?;
        // SAFETY: the layout is not empty.
        let start: NonNull<u8> = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
        Some(Self::new(Extent { start, len }, Origin::Heap(layout), pool))
    }

    /// Uses the first `len` bytes of `mapping`.
    pub(super) fn mapped(mapping: Mapping, len: usize, pool: Weak<Pool>) -> Self {
        assert!(len <= mapping.len());
        Self::new(Extent { start: mapping.start(), len }, Origin::Mapped(mapping), pool)
    }

    pub(super) fn adopt<T: AsMut<[u8]> + Send + 'static>(owner: T) -> Self {
        let mut owner: NonNull<T> = NonNull::from(Box::leak(Box::new(owner)));
        let keeper: Keeper = Keeper(owner);
        // SAFETY: this is the only borrow of the owner until the keeper drops it.
        let bytes: &mut [u8] = unsafe { owner.as_mut() }.as_mut();
        let extent: Extent = Extent { len: bytes.len(), start: NonNull::from(bytes).cast() };
        Self::new(extent, Origin::Adopted(keeper), Weak::new())
    }

    #[inline]
    pub(super) fn start(&self) -> NonNull<u8> {
        self.extent.start
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.extent.len
    }
}

impl Backing {
    /// True once, for the runtime's own memory. The caller's is pinned only on request, since it may
    /// never be used again.
    pub(crate) fn is_due_for_pinning(&self) -> bool {
        !matches!(self.origin, Origin::Adopted(_))
            && !self.pin_was_asked.load(Ordering::Relaxed)
            && !self.pin_was_asked.swap(true, Ordering::Relaxed)
    }

    /// Pins the memory with every transport, unless that is done. It may block for long.
    pub(crate) fn pin(&self, transports: &[Arc<dyn Transport>]) -> Result<()> {
        self.pin_was_asked.store(true, Ordering::Relaxed);
        let mut pins = self.pins.lock().unwrap_or_else(PoisonError::into_inner);
        if pins.is_none() && self.extent.len > 0 {
            let each = transports.iter().filter_map(|each| each.pin(&self.extent).transpose());
            *pins = Some(each.collect::<Result<_>>()?);
        }
        Ok(())
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        // Devices let go of the memory before it is freed.
        self.pins = Mutex::default();
        if let Origin::Heap(layout) = self.origin {
            // SAFETY: allocated in `on_heap` with this layout.
            unsafe { alloc::dealloc(self.extent.start.as_ptr(), layout) };
        }
    }
}
