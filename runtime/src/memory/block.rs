//! One allocation, and the pins that transports hold on it.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use rustix::mm::{self, MapFlags, ProtFlags};

use super::Pool;
use crate::transport::{Pinned, Transport};
use crate::{Error, ErrorKind, Result};

/// From this size on a block is mapped: page-aligned, and zeroed only when it is touched.
const MAP_FROM: usize = 32 << 10;
const HUGE_FROM: usize = 4 << 20;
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

enum Origin {
    Heap(Layout),
    Mapped,
    Adopted(#[allow(dead_code, reason = "held for its drop")] Keeper),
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
}

impl Block {
    fn new(extent: Extent, origin: Origin, pool: Weak<Pool>) -> Self {
        let backing: Backing = Backing {
            extent,
            origin,
            pins: Mutex::default(),
            pin_was_asked: AtomicBool::new(false),
        };
        Self { backing: Arc::new(backing), pool }
    }

    /// Allocates `len` zeroed bytes, where `len` is above zero.
    pub(super) fn zeroed(len: usize, pool: Weak<Pool>) -> Result<Self> {
        let exhausted = || Error::new(ErrorKind::Exhausted, format!("cannot allocate {len} bytes"));
        let (start, origin): (*mut u8, Origin) = if len < MAP_FROM {
            let layout =
                Layout::from_size_align(len.max(1), CACHE_LINE).map_err(|_| exhausted())?;
            // SAFETY: the layout is not empty.
            (unsafe { alloc::alloc_zeroed(layout) }, Origin::Heap(layout))
        } else {
            let rights: ProtFlags = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: the kernel picks an address that is not in use.
            let mapped =
                unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len, rights, MapFlags::PRIVATE) };
            let start = mapped.map_err(|_| exhausted())?;
            if len >= HUGE_FROM {
                // SAFETY: the advice changes no contents. A kernel without huge pages refuses it.
                let _ = unsafe { mm::madvise(start, len, mm::Advice::LinuxHugepage) };
            }
            (start.cast(), Origin::Mapped)
        };
        let start: NonNull<u8> = NonNull::new(start).ok_or_else(exhausted)?;
        Ok(Self::new(Extent { start, len }, origin, pool))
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
        self.backing.extent.start
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.backing.extent.len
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
        let start: *mut u8 = self.extent.start.as_ptr();
        match self.origin {
            // SAFETY: allocated in `zeroed` with this layout.
            Origin::Heap(layout) => unsafe { alloc::dealloc(start, layout) },
            // SAFETY: mapped in `zeroed` with this length.
            Origin::Mapped => drop(unsafe { mm::munmap(start.cast(), self.extent.len) }),
            Origin::Adopted(_) => {}
        }
    }
}
