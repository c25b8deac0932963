//! Raw memory, and the rules for who may look at it. All of the runtime's `unsafe` is here.
//!
//! A [`Block`] is an allocation. While a [`Buffer`] is its only owner it is plain memory behind
//! slices. Once a link or a peer may touch it, it is reached only through [`Span`]s, which copy
//! and never lend a slice.

mod biased_mutex;
mod block;
mod buffer;
mod free_list;
mod gather;
mod headroom;
mod inbox;
mod mapping;
mod outbox;
mod peeked;
mod pool;
mod quota;
mod shared;
mod span;
mod stand_in;
mod thread_cache;

pub(crate) use biased_mutex::{BiasedGuard, BiasedMutex};
pub(crate) use block::{Backing, Block, CACHE_LINE};
pub use block::{Extent, Pinned};
pub(crate) use buffer::Landing;
pub use buffer::{Buffer, BufferError};
pub use gather::Gather;
pub use inbox::Inbox;
pub use outbox::Outbox;
pub use peeked::Peeked;
pub(crate) use pool::Pool;
pub(crate) use quota::{Quota, Share};
pub(crate) use shared::{Effect, Location, MappedPages, SharedPages, Terms};
pub use span::Span;
pub(crate) use stand_in::StandIn;

/// Copies bytes that a device or another thread may be changing.
///
/// The compiler cannot see through the pointer to `memmove`, so it assumes nothing about the bytes,
/// and a race gives a mix of old and new ones, as it does for a NIC.
///
/// # Safety
/// `from` must be readable and `to` writable for `len` bytes.
#[inline]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    type Move =
        unsafe extern "C" fn(*mut libc::c_void, *const libc::c_void, usize) -> *mut libc::c_void;
    static MOVE: Move = libc::memmove;
    // SAFETY: a static is valid to read, and the caller vouches for both ranges.
    unsafe { std::ptr::read_volatile(&MOVE)(to.cast(), from.cast(), len) };
}
