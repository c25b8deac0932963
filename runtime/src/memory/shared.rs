//! Pages that the peers on this host map, and a peer's mapping of them.
//!
//! They are a memfd of a fixed size, which a peer opens through `/proc`, so the owner takes no part even in
//! that. A record behind the last page says what they are for, and whether they are still open. A mapping
//! cannot be taken from a stopped peer, so these pages never become a [`Buffer`](super::Buffer): the bytes
//! are copied in and out, and a late write lands where nobody looks.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, compiler_fence, fence};

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};

use super::Span;

const FIXED_SIZE: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW);

/// What the owner and the peer must agree on. The words mean nothing here.
pub(crate) type Terms = [u64; 4];

#[repr(C)]
struct Record {
    /// Zero once the pages are closed.
    open: AtomicU64,
    terms: [AtomicU64; 4],
}

/// Where a peer finds the pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Location {
    pub(crate) pid: u32,
    pub(crate) descriptor: u32,
    /// It tells the pages from a later file with the same descriptor.
    pub(crate) inode: u64,
}

/// Where the record starts, and the length of the file, for `len` bytes of data.
fn layout(len: usize) -> io::Result<(u64, u64)> {
    let start = (len as u64).checked_next_multiple_of(rustix::param::page_size() as u64);
    let end = start.and_then(|start| start.checked_add(size_of::<Record>() as u64));
    start.zip(end).ok_or(io::ErrorKind::FileTooLarge.into())
}

fn map(file: &File, offset: u64, len: usize, writable: bool) -> io::Result<MmapRaw> {
    let mut options = MmapOptions::new();
    options.offset(offset).len(len);
    if writable { options.map_raw(file) } else { options.map_raw_read_only(file) }
}

/// A peer may have mapped it read-only, so it makes only relaxed loads.
#[inline]
fn record(map: &MmapRaw) -> &Record {
    // SAFETY: the mapping is aligned and as long as a record, which is all atomics, and the file cannot shrink.
    unsafe { &*map.as_ptr().cast() }
}

/// # Safety
/// `data` must stay mapped for as long as `keeper` lives, and be writable if so declared.
unsafe fn span_of(data: &MmapRaw, writable: bool, keeper: impl Send + Sync + 'static) -> Span {
    let start = NonNull::new(data.as_mut_ptr()).expect("it is mapped");
    // SAFETY: the span holds `keeper`, and nothing here makes a reference to the data.
    unsafe { Span::foreign(start, data.len(), writable) }.witnessed(keeper)
}

/// The owner's side.
pub(crate) struct SharedPages {
    file: File,
    data: MmapRaw,
    record: MmapRaw,
    location: Location,
}

impl SharedPages {
    /// Makes `len` zeroed bytes, which is above zero. [`commit`](Self::commit) them before they are touched.
    pub(crate) fn new(len: usize, terms: Terms) -> io::Result<Arc<Self>> {
        let (start, end) = layout(len)?;
        // Passing this limit would raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < end) {
            return Err(io::Error::other("raise the file size limit (ulimit -f)"));
        }
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(fs::memfd_create("tagwire-region", flags)?);
        file.set_len(end)?;
        fs::fcntl_add_seals(&file, FIXED_SIZE | SealFlags::SEAL)?;
        fs::fallocate(&file, FallocateFlags::empty(), start, end - start)?;
        let (pid, descriptor) = (std::process::id(), file.as_raw_fd() as u32);
        let pages = Self {
            data: map(&file, 0, len, true)?,
            record: map(&file, start, size_of::<Record>(), true)?,
            location: Location { pid, descriptor, inode: file.metadata()?.ino() },
            file,
        };
        // Most kernels are set to ignore this for shared memory, and ordinary pages serve as well.
        let _ = pages.data.advise(Advice::HugePage);
        let record = record(&pages.record);
        record.terms.iter().zip(terms).for_each(|(word, term)| word.store(term, Relaxed));
        record.open.store(1, SeqCst);
        Ok(Arc::new(pages))
    }

    pub(crate) fn location(&self) -> Location {
        self.location
    }

    pub(crate) fn span(self: &Arc<Self>) -> Span {
        // SAFETY: the mapping is writable, and a field of the keeper.
        unsafe { span_of(&self.data, true, self.clone()) }
    }

    /// Gives `range` its memory, so that a lack of it is an error and no SIGBUS.
    pub(crate) fn commit(&self, range: Range<usize>) -> io::Result<()> {
        let (start, len) = (range.start as u64, range.len() as u64);
        let allocate = || fs::fallocate(&self.file, FallocateFlags::empty(), start, len);
        rustix::io::retry_on_intr(allocate)?;
        // This saves a fault for each page, from Linux 5.14 on.
        let _ = self.data.advise_range(Advice::PopulateWrite, range.start, range.len());
        Ok(())
    }

    /// Frees the memory of `range`, also where peers have mapped it.
    pub(crate) fn discard(&self, range: Range<usize>) {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if self.is_own() {
            // Otherwise the memory is freed with the last mapping.
            let _ = fs::fallocate(&self.file, punch, range.start as u64, range.len() as u64);
        }
    }

    /// From now on, each access either fails or is seen by what this thread does next.
    pub(crate) fn close(&self) {
        if self.is_own() {
            record(&self.record).open.store(0, Relaxed);
            fence(SeqCst);
        }
    }

    /// A forked child shares the pages, and must leave them to its parent.
    fn is_own(&self) -> bool {
        self.location.pid == std::process::id()
    }
}

impl Drop for SharedPages {
    fn drop(&mut self) {
        self.close();
        self.discard(0..self.data.len().next_multiple_of(rustix::param::page_size()));
    }
}

/// What an access does to the pages.
#[derive(Clone, Copy)]
pub(crate) enum Effect {
    Copy,
    /// One sequentially consistent read-modify-write.
    Atomic,
}

/// A peer's side.
pub(crate) struct MappedPages {
    data: Span,
    mapping: Arc<MmapRaw>,
    record: MmapRaw,
}

impl MappedPages {
    /// The arguments are untrusted. It fails with `NotFound` unless they name open pages with these terms.
    pub(crate) fn open(at: Location, len: usize, terms: Terms, writable: bool) -> io::Result<Self> {
        let (start, end) = layout(len)?;
        // Opening a device or a pipe has effects, so the file is looked at first.
        let path = format!("/proc/{}/fd/{}", at.pid, at.descriptor);
        let found = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
        let status = found.metadata()?;
        // A memfd of huge pages takes seals too, but raises SIGBUS when its pool is empty.
        let is_plain = fs::fstatfs(&found)?.f_type as u64 == libc::TMPFS_MAGIC as u64;
        if !(status.is_file() && is_plain && status.ino() == at.inode) {
            return Err(io::ErrorKind::NotFound.into());
        }
        let path = format!("/proc/self/fd/{}", found.as_raw_fd());
        let file = File::options().read(true).write(writable).open(path)?;
        let is_sealed = fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(FIXED_SIZE));
        if !is_sealed || file.metadata()?.len() != end {
            return Err(io::ErrorKind::NotFound.into());
        }
        let behind = map(&file, start, size_of::<Record>(), false)?;
        let Record { open, terms: stated } = record(&behind);
        if open.load(Relaxed) == 0 || stated.each_ref().map(|it| it.load(Relaxed)) != terms {
            return Err(io::ErrorKind::NotFound.into());
        }
        let data = Arc::new(map(&file, 0, len, writable)?);
        // SAFETY: the keeper is the mapping, which is writable if so declared.
        let span = unsafe { span_of(&data, writable, data.clone()) };
        Ok(Self { data: span, mapping: data, record: behind })
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        record(&self.record).open.load(Relaxed) != 0
    }

    /// Takes the pages out of this process's resident memory, until the next access faults them in.
    pub(crate) fn evict(&self) {
        // SAFETY: the pages of a shared mapping stay in its file, so no byte changes.
        let _ = unsafe { self.mapping.unchecked_advise(UncheckedAdvice::DontNeed) };
    }

    /// Returns `None` if the pages were closed before `access` was over. It may have had any effect then.
    #[inline(always)]
    pub(crate) fn access<T>(&self, effect: Effect, access: impl FnOnce(&Span) -> T) -> Option<T> {
        let outcome = access(&self.data);
        // With the fence in `close`, either the owner sees the access or this side sees the end.
        match effect {
            // There, the operation has been a full fence.
            Effect::Atomic if cfg!(target_arch = "x86_64") => compiler_fence(SeqCst),
            _ => fence(SeqCst),
        }
        self.is_open().then_some(outcome)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TERMS: Terms = [1, 2, 3, 4];

    #[test]
    fn only_open_pages_with_the_same_terms_are_mapped() {
        let pages = SharedPages::new(100, TERMS).unwrap();
        let (at, null) = (pages.location(), File::open("/dev/null").unwrap());
        let (descriptor, inode) = (null.as_raw_fd() as u32, null.metadata().unwrap().ino());
        let refusal =
            |at, len, terms| MappedPages::open(at, len, terms, true).err().map(|it| it.kind());
        assert_eq!(refusal(at, 100, TERMS), None);
        for (at, len, terms) in [
            (at, 100, [1, 2, 3, 5]),
            (at, 1 << 20, TERMS),
            (Location { inode: at.inode + 1, ..at }, 100, TERMS),
            (Location { descriptor, inode, ..at }, 100, TERMS),
        ] {
            assert_eq!(refusal(at, len, terms), Some(io::ErrorKind::NotFound));
        }
        pages.close();
        assert_eq!(refusal(at, 100, TERMS), Some(io::ErrorKind::NotFound));
    }

    #[test]
    fn an_access_that_overlaps_the_end_fails_and_a_mapping_holds_no_memory_after_it() {
        let pages = SharedPages::new(1 << 20, TERMS).unwrap();
        pages.commit(0..1 << 20).unwrap();
        let mapped = MappedPages::open(pages.location(), 1 << 20, TERMS, true).unwrap();
        assert_eq!(mapped.access(Effect::Copy, |data| data.write(7, b"x")), Some(()));
        let mut byte = [0];
        pages.span().read(7, &mut byte);
        assert_eq!(&byte, b"x");

        let file = pages.file.try_clone().unwrap();
        let late = |data: &Span| {
            drop(pages);
            data.write(7, b"y");
        };
        assert_eq!(mapped.access(Effect::Copy, late), None);
        assert!(file.metadata().unwrap().blocks() * 512 <= 2 * rustix::param::page_size() as u64);
    }
}
