//! A protection domain, and the memory registered in it.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::mm::{self, MapFlags, ProtFlags};
use tagwire_runtime::{Error, ErrorKind, Result};

use super::events::Watchers;
use super::{Context, destroyed, made};
use crate::memory::memlock::{self, Charge, Need};
use crate::sys;

/// An open device with its protection domain.
pub(crate) struct Domain {
    pub(super) raw: NonNull<sys::ibv_pd>,
    pub(super) watchers: Watchers,
    /// The bytes that the worker has registered, on all of its devices.
    pinned: Arc<AtomicU64>,
    pub(crate) context: Context,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Domain {}
// SAFETY: as for `Send`.
unsafe impl Sync for Domain {}

impl Domain {
    pub(crate) fn new(context: Context, pinned: Arc<AtomicU64>) -> Result<Self> {
        let (api, device) = (context.api, context.raw.as_ptr());
        // SAFETY: the context is open.
        let raw = made(unsafe { (api.ibv_alloc_pd)(device) })
            .map_err(|cause| context.error("allocate a protection domain", cause))?;
        let domain: Self = Self { raw, watchers: Watchers::default(), pinned, context };
        rustix::io::ioctl_fionbio(domain.descriptor(), true)
            .map_err(|cause| domain.context.error("set up events", cause.into()))?;
        Ok(domain)
    }

    /// Where asynchronous events arrive.
    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the context owns it, and lives as long as `self`.
        unsafe { BorrowedFd::borrow_raw((*self.context.raw.as_ptr()).async_fd) }
    }

    /// Registers `len` bytes, above zero, which the device then knows by the address `iova`.
    ///
    /// # Safety
    /// The memory must stay allocated for as long as the device may touch it: while a work request
    /// names it and, with rights for peers, until the registration is dropped.
    pub(crate) unsafe fn register(
        self: &Arc<Self>,
        start: *mut u8,
        len: usize,
        iova: u64,
        access: u32,
        need: Need,
    ) -> Result<Registration> {
        let page: usize = rustix::param::page_size();
        let charge: Charge = Charge::new((start.addr() % page + len).next_multiple_of(page), need)?;
        // SAFETY: the domain is alive, and the caller vouches for the memory.
        let raw = made(unsafe {
            (self.context.api.ibv_reg_mr_iova2)(self.raw.as_ptr(), start.cast(), len, iova, access)
        });
        let raw = raw.map_err(|cause| self.shortage(&format!("pin {len} bytes"), cause))?;
        self.pinned.fetch_add(charge.bytes(), Ordering::Relaxed);
        // SAFETY: the registration is alive.
        let (lkey, rkey) = unsafe { ((*raw.as_ptr()).lkey, (*raw.as_ptr()).rkey) };
        Ok(Registration { raw, lkey, rkey, len, access, charge, domain: Arc::clone(self) })
    }

    /// The error of a call that pins memory, as making a queue does on most devices.
    #[cold]
    pub(super) fn shortage(&self, doing: &str, cause: io::Error) -> Error {
        let short: bool = matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
        let capped: bool = matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::ENOSPC));
        let error: Error = self.context.error(doing, cause);
        match memlock::limit() {
            Some(limit) if short => memlock::exhausted(error, limit),
            _ if capped => {
                let remedy: &str = "the device or its cgroup allows no more; see `rdma resource`";
                Error::new(ErrorKind::Exhausted, format!("{error}; {remedy}"))
            }
            _ => error,
        }
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: every queue and registration keeps the domain alive, so none is left.
        let code = unsafe { (self.context.api.ibv_dealloc_pd)(self.raw.as_ptr()) };
        destroyed("a protection domain", code);
    }
}

/// A memory region.
pub(crate) struct Registration {
    raw: NonNull<sys::ibv_mr>,
    pub(crate) lkey: u32,
    pub(crate) rkey: u32,
    pub(crate) len: usize,
    pub(crate) access: u32,
    charge: Charge,
    domain: Arc<Domain>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Registration {}
// SAFETY: as for `Send`.
unsafe impl Sync for Registration {}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        let code = unsafe { (self.domain.context.api.ibv_dereg_mr)(self.raw.as_ptr()) };
        destroyed("a memory region", code);
        self.domain.pinned.fetch_sub(self.charge.bytes(), Ordering::Relaxed);
    }
}

/// Registered memory of the transport's own. Keep it until the device is done with it.
pub(crate) struct Pages {
    registration: Registration,
    mapping: Mapping,
}

struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: a mapping owns its memory, and gives out only its address.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: mapped in `Pages::new` with this length.
        let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
    }
}

impl Pages {
    pub(crate) fn new(domain: &Arc<Domain>, len: usize, access: u32, need: Need) -> Result<Self> {
        let rights: ProtFlags = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an address that is not in use.
        let start =
            unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len, rights, MapFlags::PRIVATE) }
                .map_err(|cause| Error::io(format_args!("cannot allocate {len} bytes"), cause))?;
        let mapping: Mapping = Mapping { start: start.cast(), len };
        // SAFETY: the advice changes no contents. It spares a fork the copying of pinned pages.
        let _ = unsafe { mm::madvise(start, len, mm::Advice::LinuxDontFork) };
        // SAFETY: the mapping is dropped after the registration.
        let registration: Registration =
            unsafe { domain.register(mapping.start, len, start.addr() as u64, access, need) }?;
        Ok(Self { registration, mapping })
    }

    pub(crate) fn rkey(&self) -> u32 {
        self.registration.rkey
    }

    /// The `len` bytes from `offset`, for a work request.
    pub(crate) fn entry(&self, offset: usize, len: usize) -> sys::ibv_sge {
        assert!(offset + len <= self.mapping.len);
        let addr: u64 = (self.mapping.start.expose_provenance() + offset) as u64;
        sys::ibv_sge { addr, length: len as u32, lkey: self.registration.lkey }
    }
}

impl sys::ibv_sge {
    /// The memory that the entry names.
    pub(crate) fn bytes(&self) -> *mut [u8] {
        let start: *mut u8 = std::ptr::with_exposed_provenance_mut(self.addr as usize);
        std::ptr::slice_from_raw_parts_mut(start, self.length as usize)
    }
}
