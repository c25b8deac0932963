//! A sealed memfd and its mapping.
//!
//! The peer can write this memory at any time, so it is reached only through atomics and opaque
//! copies, never through a slice. The seals keep the peer from shrinking it, so no access can
//! fault.

use std::ffi::{c_int, c_void};
use std::io;
use std::ops::Deref;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
pub(crate) use std::sync::atomic::fence;

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Resource, getrlimit};
use tagwire_runtime::transport::Peeked;
use tagwire_runtime::{Error, ErrorKind, Result};

const FIXED_SIZE: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW);

fn exhausted(len: usize, cause: impl Into<io::Error>) -> Error {
    let cause = cause.into();
    let text = format!("cannot get {len} bytes of shared memory: {cause}");
    Error::new(ErrorKind::Exhausted, text).caused_by(cause)
}

/// Makes a file of `len` zeroes whose size cannot change.
pub(crate) fn create(len: usize) -> Result<OwnedFd> {
    // Passing this limit would raise SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
        return Err(exhausted(len, io::Error::other("raise the file size limit (ulimit -f)")));
    }
    let failed = |cause: Errno| Error::io("cannot create shared memory", cause);
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = fs::memfd_create("tagwire", flags).map_err(failed)?;
    fs::ftruncate(&file, len as u64).map_err(failed)?;
    fs::fcntl_add_seals(&file, FIXED_SIZE).map_err(failed)?;
    Ok(file)
}

/// Gives every page of the file its memory for good, so that touching one cannot raise SIGBUS.
/// Nobody can map the file for writing afterwards.
pub(crate) fn commit(file: BorrowedFd<'_>, len: usize) -> Result<()> {
    // This seal forbids punching holes. Linux has it from 5.1 on.
    match fs::fcntl_add_seals(file, SealFlags::FUTURE_WRITE) {
        Ok(()) | Err(Errno::INVAL) => {}
        Err(cause) => return Err(Error::io("cannot seal shared memory", cause)),
    }
    retry_on_intr(|| fs::fallocate(file, FallocateFlags::empty(), 0, len as u64))
        .map_err(|cause| exhausted(len, cause))
}

/// Memory that the peer can write at any time. Every access is checked against its bounds.
#[derive(Clone)]
pub(crate) struct SharedMemory {
    start: NonNull<u8>,
    len: usize,
    _mapping: Arc<MmapRaw>,
}

// SAFETY: it is the address of a mapping, together with what keeps that alive.
unsafe impl Send for SharedMemory {}
// SAFETY: the bytes are reached only through atomics and opaque copies.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Maps `file`, which may come from the peer. [`commit`] it before the first access.
    pub(crate) fn map(file: BorrowedFd<'_>, len: usize) -> Result<Self> {
        // A memfd of huge pages takes seals too, but raises SIGBUS when its pool is empty.
        let sound = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(FIXED_SIZE))
            && fs::fstatfs(file)
                .is_ok_and(|system| system.f_type as u64 == libc::TMPFS_MAGIC as u64)
            && fs::fstat(file).is_ok_and(|status| status.st_size as u64 == len as u64);
        if !sound {
            let text = format!("the peer's memory is not a sealed memfd of {len} bytes");
            return Err(Error::new(ErrorKind::Protocol, text));
        }
        let mapping = MmapOptions::new().len(len).map_raw(&file);
        let mapping = mapping.map_err(|cause| exhausted(len, cause))?;
        let start = NonNull::new(mapping.as_mut_ptr()).expect("it is mapped");
        Ok(Self { start, len, _mapping: Arc::new(mapping) })
    }

    #[inline]
    fn range(&self, offset: usize, len: usize) -> NonNull<u8> {
        assert!(offset <= self.len && len <= self.len - offset, "outside shared memory");
        // SAFETY: the offset is within the mapping, or just past it.
        unsafe { self.start.add(offset) }
    }

    /// The `len` bytes at `offset`.
    #[inline]
    pub(crate) fn view(&self, offset: usize, len: usize) -> Peeked<'_> {
        // SAFETY: they are inside a mapping that `self` keeps.
        unsafe { Peeked::new(self.range(offset, len), len) }
    }

    /// Starts to fetch the cache line at `offset`, to read it or to `write` it.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    pub(crate) fn prefetch(&self, offset: usize, write: bool) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: they are hints, which are valid for any address.
        unsafe {
            let line = self.start.as_ptr().wrapping_add(offset);
            match write {
                true => {
                    std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
                }
                false => {
                    std::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
                }
            }
        }
    }

    /// The word at `offset`.
    #[inline]
    pub(crate) fn at(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: the word is aligned, and inside a mapping that `self` keeps.
        unsafe { AtomicU64::from_ptr(self.range(offset, 8).cast().as_ptr()) }
    }

    /// A handle to the word at `offset`, which keeps the mapping alive.
    pub(crate) fn word(&self, offset: usize) -> SharedWord {
        SharedWord { word: NonNull::from(self.at(offset)), _memory: self.clone() }
    }

    /// # Safety
    /// `to` must be writable for `len` bytes.
    #[inline]
    pub(crate) unsafe fn read(&self, offset: usize, to: *mut u8, len: usize) {
        // SAFETY: `range` checks this side, and the caller vouches for the other.
        unsafe { copy(self.range(offset, len).as_ptr(), to, len) };
    }

    /// # Safety
    /// `from` must be readable for `len` bytes.
    #[inline(always)]
    pub(crate) unsafe fn write(&self, offset: usize, from: *const u8, len: usize) {
        let to = self.range(offset, len).as_ptr();
        // SAFETY: `range` checks this side, and the caller vouches for the other.
        unsafe { if len < 16 { copy_short(from, to, len) } else { copy(from, to, len) } };
    }
}

/// As [`copy`], for less than 16 bytes. No two of its loads overlap, so those of bytes just written do not stall.
#[inline(always)]
unsafe fn copy_short(from: *const u8, to: *mut u8, len: usize) {
    #[repr(C, packed)]
    struct Unaligned<T>(T);

    #[inline(always)]
    unsafe fn step<T>(from: *const u8, to: *mut u8, len: usize) {
        if len & size_of::<T>() != 0 {
            let done = len & !(2 * size_of::<T>() - 1);
            // SAFETY: the longer steps cover `done` bytes, and this one's follow within `len`.
            unsafe {
                let word = from.add(done).cast::<Unaligned<T>>().read_volatile();
                to.add(done).cast::<Unaligned<T>>().write_volatile(word);
            }
        }
    }

    // SAFETY: the caller vouches for both ranges.
    unsafe {
        step::<u64>(from, to, len);
        step::<u32>(from, to, len);
        step::<u16>(from, to, len);
        step::<u8>(from, to, len);
    }
}

/// Copies through a function that the compiler cannot identify, so that it assumes nothing about
/// bytes which the peer may be changing.
///
/// # Safety
/// `from` must be readable and `to` writable for `len` bytes.
#[inline]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    static OPAQUE: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void =
        libc::memmove;
    // SAFETY: a static is valid to read, and the caller vouches for both ranges.
    unsafe { (&raw const OPAQUE).read_volatile()(to.cast(), from.cast(), len) };
}

/// Zeroes bytes that a peer may be writing, as opaquely as [`copy`] copies them.
///
/// # Safety
/// `to` must be writable for `len` bytes.
pub(crate) unsafe fn zero(to: *mut u8, len: usize) {
    static MEMSET: unsafe extern "C" fn(*mut c_void, c_int, usize) -> *mut c_void = libc::memset;
    // SAFETY: a static is valid to read, and the caller vouches for the range.
    unsafe { (&raw const MEMSET).read_volatile()(to.cast(), 0, len) };
}

/// One word of shared memory.
#[derive(Clone)]
pub(crate) struct SharedWord {
    word: NonNull<AtomicU64>,
    _memory: SharedMemory,
}

// SAFETY: it is a reference to an atomic, together with what keeps that alive.
unsafe impl Send for SharedWord {}

impl Deref for SharedWord {
    type Target = AtomicU64;

    #[inline]
    fn deref(&self) -> &AtomicU64 {
        // SAFETY: the word lies in the mapping that `_memory` keeps.
        unsafe { self.word.as_ref() }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    const LEN: usize = 16 << 10;

    #[test]
    fn only_a_sealed_memfd_of_the_agreed_size_is_mapped() {
        let unsealed = fs::memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
        fs::ftruncate(&unsealed, LEN as u64).unwrap();
        let device = std::fs::File::open("/dev/zero").unwrap().into();
        for file in [unsealed, create(LEN / 2).unwrap(), device] {
            let error = SharedMemory::map(file.as_fd(), LEN).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::Protocol, "{error}");
        }
    }

    #[test]
    fn a_short_write_changes_its_own_bytes_and_no_others() {
        let file = create(LEN).unwrap();
        let memory = SharedMemory::map(file.as_fd(), LEN).unwrap();
        let bytes: [u8; 20] = std::array::from_fn(|it| it as u8 + 1);
        for len in 0..=bytes.len() {
            let (mut found, mut expected) = ([0; 32], [0; 32]);
            // SAFETY: `bytes` has `len` bytes.
            unsafe { memory.write(32 * len + 3, bytes.as_ptr(), len) };
            memory.view(32 * len, 32).read(0, &mut found);
            expected[3..][..len].copy_from_slice(&bytes[..len]);
            assert_eq!(found, expected);
        }
    }

    #[test]
    fn a_failure_to_commit_keeps_its_errno() {
        let error = commit(create(LEN).unwrap().as_fd(), 2 * LEN).unwrap_err();
        assert_eq!((error.kind(), error.raw_os_error()), (ErrorKind::Exhausted, Some(libc::EPERM)));
    }

    #[test]
    fn committed_pages_exist_and_cannot_be_taken_away() {
        let file = create(LEN).unwrap();
        let memory = SharedMemory::map(file.as_fd(), LEN).unwrap();
        commit(file.as_fd(), LEN).unwrap();
        assert!(fs::fstat(&file).unwrap().st_blocks as usize * 512 >= LEN);
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        assert_eq!(fs::fallocate(&file, punch, 0, LEN as u64), Err(Errno::PERM));
        assert_eq!(fs::ftruncate(&file, 0), Err(Errno::PERM));
        assert_eq!(memory.at(LEN - 8).swap(1, std::sync::atomic::Ordering::Relaxed), 0);
    }
}
