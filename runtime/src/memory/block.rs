//! One allocation, and the pins that transports hold on it.

use std::alloc::{self, Layout};
use std::any::{Any, TypeId};
use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::free_list::FreeList;
use super::headroom::Reservation;
use super::mapping::Mapping;
use super::thread_cache::{self, ThreadCache};
use crate::Result;

pub(crate) const CACHE_LINE: usize = 64;

thread_local! {
    static CACHE: RefCell<ThreadCache<Arc<Block>>> = const { RefCell::new(ThreadCache::new()) };
}

/// Keeps memory pinned until it is dropped.
pub type Pinned = Box<dyn Any + Send + Sync>;

/// Memory that a transport is asked to [pin](crate::transport::Transport::pin).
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

/// The value that keeps adopted memory alive. It sits behind a raw pointer, because moving a `Box`
/// would claim unique access to the bytes, which may be inside it.
struct AdoptedOwner(NonNull<dyn Send>, TypeId);

impl Drop for AdoptedOwner {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `Box::leak`, and its block is gone.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

#[allow(dead_code, reason = "held for their drops")]
enum Origin {
    Heap(Layout),
    Mapped(Mapping),
    Adopted(AdoptedOwner),
    /// The owner has been given back.
    Released,
}

/// Initialised, writable memory at a fixed address.
pub(crate) struct Backing {
    extent: Extent,
    origin: Origin,
    /// The pins of each context that has pinned it, with that context's id.
    pins: Mutex<Vec<(u64, Vec<Pinned>)>>,
    /// The pages that the runtime is about to fill, and that the kernel has not charged for yet.
    pub(crate) reservation: Reservation,
    pin_was_asked: AtomicBool,
}

// SAFETY: a backing owns its bytes and a `Send` owner, which it touches only when dropped.
unsafe impl Send for Backing {}
// SAFETY: a shared backing gives out an address and nothing else.
unsafe impl Sync for Backing {}

/// The list that a block goes back to when its last owner lets go.
pub(super) type Home = Weak<FreeList<Arc<Block>>>;

/// The right to use a backing's bytes. Whoever only pins them holds the backing instead, so the
/// count of a block's owners is the count of those who may read or write. The parts of a buffer that was
/// split each have a block of their own, and those never overlap.
pub(crate) struct Block {
    pub(crate) backing: Arc<Backing>,
    pub(super) home: Home,
    /// All of the backing's bytes, unless this is a part.
    extent: Extent,
    /// For a part, what it was cut from.
    pub(super) whole: Option<Arc<Whole>>,
}

/// The block and length of a buffer that has been split.
pub(super) struct Whole {
    pub(super) block: Lease,
    pub(super) len: usize,
}

/// An owner of a block. If it is the last, dropping it sends the block home.
pub(super) struct Lease(ManuallyDrop<Arc<Block>>);

impl Lease {
    #[inline]
    pub(super) fn new(block: Arc<Block>) -> Self {
        Self(ManuallyDrop::new(block))
    }

    #[inline]
    pub(super) fn is_alone(&self) -> bool {
        // There are no weak references, so a count of one cannot rise again.
        let alone = Arc::strong_count(&self.0) == 1;
        fence(Ordering::Acquire);
        alone
    }
}

impl Deref for Lease {
    type Target = Arc<Block>;

    #[inline]
    fn deref(&self) -> &Arc<Block> {
        &self.0
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut Arc<Block> {
        &mut self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let is_alone = self.is_alone();
        // SAFETY: the field is not used again.
        let block = unsafe { ManuallyDrop::take(&mut self.0) };
        if is_alone
            && let Some(block) = block.offer_to_thread()
            && let Some(home) = block.home.upgrade()
        {
            home.push(block.len(), block);
        }
    }
}

// SAFETY: as for `Backing`, whose bytes the extent names.
unsafe impl Send for Block {}
// SAFETY: as for `Backing`.
unsafe impl Sync for Block {}

impl Block {
    fn new(extent: Extent, origin: Origin, home: Home) -> Self {
        let backing = Backing {
            extent: Extent { ..extent },
            origin,
            pins: Mutex::default(),
            reservation: Reservation::default(),
            pin_was_asked: AtomicBool::new(false),
        };
        Self { backing: Arc::new(backing), home, extent, whole: None }
    }

    /// A block of the class for `len` that this thread has kept, from any worker's pool.
    #[inline]
    pub(super) fn cached(len: usize) -> Option<Arc<Self>> {
        CACHE.try_with(|cache| cache.borrow_mut().pop(len)).ok()?
    }

    /// Whether a thread may keep it. One that is pinned would keep its device open.
    #[inline]
    pub(super) fn is_short_and_plain(&self) -> bool {
        self.len() <= thread_cache::LONGEST && self.whole.is_none() && self.backing.lacks_pin()
    }

    /// Has this thread keep a block that has no other owner, or else hands it back.
    #[inline]
    fn offer_to_thread(self: Arc<Self>) -> Option<Arc<Self>> {
        let (size, is_fit, mut block) = (self.len(), self.is_short_and_plain(), Some(self));
        if is_fit {
            // A thread that is exiting has no cache.
            let _ = CACHE.try_with(|cache| cache.borrow_mut().push(size, &mut block));
        }
        block
    }

    /// Allocates `len` zeroed bytes on the heap.
    pub(super) fn on_heap(len: usize, home: Home) -> Option<Self> {
        let layout = Layout::from_size_align(len.max(1), CACHE_LINE).ok()?;
        // SAFETY: the layout is not empty.
        let start: NonNull<u8> = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
        Some(Self::new(Extent { start, len }, Origin::Heap(layout), home))
    }

    /// Uses the first `len` bytes of `mapping`.
    pub(super) fn mapped(mapping: Mapping, len: usize, home: Home) -> Self {
        assert!(len <= mapping.len());
        Self::new(Extent { start: mapping.start(), len }, Origin::Mapped(mapping), home)
    }

    pub(super) fn adopt<T: AsMut<[u8]> + Send + 'static>(owner: T) -> Self {
        let mut owner = NonNull::from(Box::leak(Box::new(owner)));
        let adopted = AdoptedOwner(owner, TypeId::of::<T>());
        // SAFETY: this is the only borrow of the owner until the backing drops it.
        let bytes = unsafe { owner.as_mut() }.as_mut();
        let extent: Extent = Extent { len: bytes.len(), start: NonNull::from(bytes).cast() };
        Self::new(extent, Origin::Adopted(adopted), Weak::new())
    }

    /// # Safety
    /// The `len` bytes from `start` must lie in `whole`, and no other part of it may have any of them.
    pub(super) unsafe fn part(whole: Arc<Whole>, start: NonNull<u8>, len: usize) -> Self {
        let (backing, extent) = (whole.block.backing.clone(), Extent { start, len });
        Self { backing, home: Weak::new(), extent, whole: Some(whole) }
    }

    /// Unpins the memory and takes its owner out, if that is a `T`. The block is then empty.
    pub(super) fn take_owner<T: Any>(&mut self) -> Option<T> {
        let backing = Arc::get_mut(&mut self.backing)?;
        let owner = match backing.origin {
            Origin::Adopted(AdoptedOwner(owner, kind)) if kind == TypeId::of::<T>() => owner,
            _ => return None,
        };
        backing.pins = Mutex::default();
        std::mem::forget(std::mem::replace(&mut backing.origin, Origin::Released));
        self.extent = Extent { start: NonNull::dangling(), len: 0 };
        // SAFETY: the pointer came from `Box::leak` of a `T`, and what would have freed it is forgotten.
        Some(*unsafe { Box::from_raw(owner.cast::<T>().as_ptr()) })
    }

    /// Frees the memory of whole pages, which then read as zeroes, and unpins the block. It does nothing
    /// for a part, or for memory that is not the runtime's own.
    ///
    /// # Safety
    /// Nothing may refer to the block's bytes, and no device may be using them.
    pub(super) unsafe fn discard(&self, pages: Range<usize>) {
        if let (Origin::Mapped(mapping), None) = (&self.backing.origin, &self.whole) {
            // A pin would go on naming the old pages, so none may be made meanwhile.
            let mut pins = self.backing.pins.lock().unwrap_or_else(PoisonError::into_inner);
            pins.clear();
            self.backing.pin_was_asked.store(false, Ordering::Relaxed);
            // SAFETY: the caller vouches for the bytes.
            unsafe { mapping.discard(pages) };
        }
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
    /// Whether the runtime allocated it.
    #[inline]
    pub(crate) fn is_own(&self) -> bool {
        matches!(self.origin, Origin::Heap(_) | Origin::Mapped(_))
    }

    /// Whether it is the runtime's own, and nobody has tried to pin it. The application's memory may never be
    /// used again, so that is pinned only on request.
    #[inline]
    pub(crate) fn lacks_pin(&self) -> bool {
        self.is_own() && !self.pin_was_asked.load(Ordering::Relaxed)
    }

    /// The same, but true for one caller only, who should pin it.
    pub(crate) fn is_due_for_pinning(&self) -> bool {
        self.lacks_pin() && !self.pin_was_asked.swap(true, Ordering::Relaxed)
    }

    /// Whether `context` is known to have pinned it. This never blocks.
    pub(crate) fn is_pinned_by(&self, context: u64) -> bool {
        self.pins.try_lock().is_ok_and(|pins| pins.iter().any(|(owner, _)| *owner == context))
    }

    /// Keeps the pins that `pin` makes, unless `context` has pinned this memory already. It may
    /// block for long.
    pub(crate) fn pin(
        &self,
        context: u64,
        pin: impl FnOnce(&Extent) -> Result<Vec<Pinned>>,
    ) -> Result<()> {
        self.pin_was_asked.store(true, Ordering::Relaxed);
        let mut pins = self.pins.lock().unwrap_or_else(PoisonError::into_inner);
        if self.extent.len > 0 && pins.iter().all(|(owner, _)| *owner != context) {
            let made = pin(&self.extent)?;
            if !made.is_empty() {
                // Pinning faults every page in.
                self.reservation.release(usize::MAX);
                pins.push((context, made));
            }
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
