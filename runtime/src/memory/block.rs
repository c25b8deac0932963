//! One allocation, and the pins that transports hold on it.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock, Weak};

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
pub(crate) struct Block {
    extent: Extent,
    origin: Origin,
    pins: OnceLock<Result<Vec<Pinned>>>,
    pub(super) pool: Weak<Pool>,
}

// SAFETY: a block owns its bytes and a `Send` keeper, which it touches only when dropped.
unsafe impl Send for Block {}
// SAFETY: a shared block gives out an address and nothing else.
unsafe impl Sync for Block {}

impl Block {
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
        Ok(Self { extent: Extent { start, len }, origin, pins: OnceLock::new(), pool })
    }

    pub(super) fn adopt<T: AsMut<[u8]> + Send + 'static>(owner: T) -> Self {
        let mut owner: NonNull<T> = NonNull::from(Box::leak(Box::new(owner)));
        let keeper: Keeper = Keeper(owner);
        // SAFETY: this is the only borrow of the owner until the keeper drops it.
        let bytes: &mut [u8] = unsafe { owner.as_mut() }.as_mut();
        let extent: Extent = Extent { len: bytes.len(), start: NonNull::from(bytes).cast() };
        Self { extent, origin: Origin::Adopted(keeper), pins: OnceLock::new(), pool: Weak::new() }
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        self.extent.start
    }

    pub(crate) fn len(&self) -> usize {
        self.extent.len
    }

    pub(crate) fn pin_was_tried(&self) -> bool {
        self.pins.get().is_some()
    }

    /// Pins the block with every transport. Only the first call tries; it may block for long.
    pub(crate) fn pin(&self, transports: &[Arc<dyn Transport>]) -> Result<()> {
        if self.len() == 0 {
            return Ok(());
        }
        let pin_all =
            || transports.iter().filter_map(|each| each.pin(&self.extent).transpose()).collect();
        self.pins.get_or_init(pin_all).as_ref().map(|_| ()).map_err(Error::clone)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // Devices let go of the memory before it is freed.
        self.pins.take();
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
