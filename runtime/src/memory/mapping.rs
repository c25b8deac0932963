//! Anonymous mappings: page-aligned, and zeroed only when they are touched.

use std::ptr::NonNull;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

pub(super) const HUGE_PAGE: usize = 2 << 20;

pub(super) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping owns its pages, and never touches them.
unsafe impl Send for Mapping {}

impl Mapping {
    pub(super) fn new(len: usize) -> Option<Self> {
        let rights: ProtFlags = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an address that is not in use.
        let start =
            unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len, rights, MapFlags::PRIVATE) };
        Some(Self { start: NonNull::new(start.ok()?.cast())?, len })
    }

    /// At least `len` bytes on huge pages, which kernels and devices pin and translate faster.
    pub(super) fn huge(len: usize) -> Option<Self> {
        let len: usize = len.checked_next_multiple_of(HUGE_PAGE)?;
        let mut roomy: Self = Self::new(len.checked_add(HUGE_PAGE)?)?;
        drop(roomy.split_to(roomy.start.align_offset(HUGE_PAGE)));
        let aligned: Self = roomy.split_to(len)?;
        // SAFETY: the advice changes no contents. A kernel without huge pages refuses it.
        let _ = unsafe { mm::madvise(aligned.start.as_ptr().cast(), len, Advice::LinuxHugepage) };
        Some(aligned)
    }

    /// Cuts off the first `len` bytes, if there are that many and they are whole pages.
    pub(super) fn split_to(&mut self, len: usize) -> Option<Self> {
        self.len =
            self.len.checked_sub(len).filter(|_| len.is_multiple_of(rustix::param::page_size()))?;
        // SAFETY: the offset is within the mapping, or just past it.
        let rest: NonNull<u8> = unsafe { self.start.add(len) };
        Some(Self { start: std::mem::replace(&mut self.start, rest), len })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the pages are this mapping's alone, and the block that used them is gone.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}
