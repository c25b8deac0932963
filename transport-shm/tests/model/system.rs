//! Stand-ins, made of loom's types, for the modules that reach the system.

pub mod sizes {
    pub const RING: usize = 128;
    pub const WIDE_RING: usize = 256;
    pub const CROWDED_LAPS: u32 = u32::MAX;
    pub const CALM_AFTER: std::time::Duration = std::time::Duration::MAX;
    pub const CLAIMS_UP_TO: usize = 56;
    pub const FETCHES_UP_TO: usize = 504;
    pub const SPARE_RING: usize = 64;
    pub const LARGE_RECORD: usize = 1024;
    pub const AWAITS_ROOM: usize = 0;
    pub const BATCH: usize = 1024;
    pub const LEND_FROM: usize = 1024;
    pub const MAX_LENT: usize = 4096;
    pub const PIECE: usize = 2048;
    pub const FRAME: usize = PIECE;
    pub const ENOUGH: usize = 4096;
    pub const LEND_PIECES_FROM: usize = 1024;
    pub const LOANS_AT_ONCE: usize = 2;
    pub const EAGER_LIMIT: usize = 1024;
}

pub mod datagram {
    use tagwire_runtime::Result;
    use tagwire_runtime::transport::DatagramPort;

    pub fn open(_: &super::doorbell::Doorbell) -> Result<Box<dyn DatagramPort>> {
        unreachable!("no scenario opens datagrams")
    }
}

pub mod wide {
    use super::doorbell::Doorbell;

    pub struct WideMemory {
        pub memory: super::memory::SharedMemory,
    }

    impl WideMemory {
        pub fn offer(_: &mut Doorbell) -> Option<Self> {
            unreachable!("no scenario has so many laps")
        }

        pub fn accept(doorbell: &mut Doorbell) -> Option<Self> {
            Self::offer(doorbell)
        }

        pub fn commit(self) -> Option<Self> {
            Some(self)
        }
    }
}

/// Copies are relaxed accesses, so one that is not ordered reads stale bytes.
pub mod memory {
    use std::sync::Arc;
    use std::sync::atomic::Ordering::Relaxed;

    use loom::sync::atomic::AtomicU64;
    pub use loom::sync::atomic::fence;
    use tagwire_runtime::transport::Peeked;

    pub type SharedWord = Arc<AtomicU64>;

    pub unsafe fn zero(to: *mut u8, len: usize) {
        // SAFETY: the caller vouches for `to`.
        unsafe { to.write_bytes(0, len) };
    }

    #[derive(Clone)]
    pub struct SharedMemory(Arc<[SharedWord]>);

    impl SharedMemory {
        pub fn new(len: usize) -> Self {
            Self((0..len / 8).map(|_| SharedWord::default()).collect())
        }

        pub fn at(&self, offset: usize) -> &AtomicU64 {
            &self.0[offset / 8]
        }

        pub fn word(&self, offset: usize) -> SharedWord {
            self.0[offset / 8].clone()
        }

        pub fn prefetch(&self, _: usize, _: bool) {}

        /// The bytes as they are now, in memory that is never freed.
        pub fn view(&self, offset: usize, len: usize) -> Peeked<'_> {
            let bytes = vec![0; len].leak();
            // SAFETY: the copy fits.
            unsafe { self.read(offset, bytes.as_mut_ptr(), len) };
            Peeked::from(&*bytes)
        }

        pub unsafe fn read(&self, offset: usize, to: *mut u8, len: usize) {
            let words = &self.0[offset / 8..(offset + len).div_ceil(8)];
            let bytes: Vec<u8> =
                words.iter().flat_map(|word| word.load(Relaxed).to_le_bytes()).collect();
            // SAFETY: the caller vouches for `to`.
            unsafe { to.copy_from(bytes[offset % 8..].as_ptr(), len) };
        }

        pub unsafe fn write(&self, offset: usize, from: *const u8, len: usize) {
            // SAFETY: the caller vouches for `from`.
            let bytes = unsafe { std::slice::from_raw_parts(from, len) };
            for (word, part) in self.0[offset / 8..].iter().zip(bytes.chunks(8)) {
                let mut whole = [0; 8];
                whole[..part.len()].copy_from_slice(part);
                word.store(u64::from_le_bytes(whole), Relaxed);
            }
        }
    }
}

pub mod doorbell {
    use std::sync::Arc;
    use std::task::{Context, Waker};

    use loom::sync::Mutex;
    use tagwire_runtime::Result;

    #[derive(Default)]
    struct DoorbellEnd {
        hung_up: bool,
        waker: Option<Waker>,
    }

    pub struct Doorbell {
        ours: Arc<Mutex<DoorbellEnd>>,
        theirs: Arc<Mutex<DoorbellEnd>>,
        hung_up: bool,
    }

    pub fn pair() -> (Doorbell, Doorbell) {
        let (a, b) = (Arc::<Mutex<DoorbellEnd>>::default(), Arc::<Mutex<DoorbellEnd>>::default());
        let first = Doorbell { ours: a.clone(), theirs: b.clone(), hung_up: false };
        (first, Doorbell { ours: b, theirs: a, hung_up: false })
    }

    impl Doorbell {
        fn signal(&self, hung_up: bool) {
            let mut end = self.theirs.lock().unwrap();
            end.hung_up = hung_up;
            let waker = end.waker.take();
            drop(end);
            if let Some(waker) = waker {
                waker.wake();
            }
        }

        pub fn ring(&mut self) {
            self.signal(false);
        }

        pub fn listen(&mut self, cx: &mut Context<'_>) -> Result<()> {
            let mut end = self.ours.lock().unwrap();
            end.waker = Some(cx.waker().clone());
            self.hung_up = end.hung_up;
            Ok(())
        }

        pub fn take_overheard(&mut self) -> bool {
            false
        }

        pub fn is_hung_up(&self) -> bool {
            self.hung_up
        }

        pub fn rings(&self) -> u64 {
            unreachable!("no scenario reads counters")
        }
    }

    impl Drop for Doorbell {
        fn drop(&mut self) {
            self.signal(true);
        }
    }
}

/// A process with one payload, which reads as rubbish once its owner has been dropped.
pub mod process {
    use std::io;
    use std::sync::Arc;
    use std::sync::atomic::Ordering::Relaxed;

    use bytes::Bytes;
    use loom::sync::atomic::AtomicBool;
    use tagwire_runtime::transport::Outbox;

    pub struct PeerProcess {
        payload: Arc<[u8]>,
        /// Copies that start this far into the payload are forbidden.
        allowed: usize,
        pub freed: Arc<AtomicBool>,
    }

    struct TrackedPayload(Arc<[u8]>, Arc<AtomicBool>);

    impl AsRef<[u8]> for TrackedPayload {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    impl Drop for TrackedPayload {
        fn drop(&mut self) {
            self.1.store(true, Relaxed);
        }
    }

    /// The process, and an outbox that holds its payload: in pieces, if it is several loans long.
    pub fn lend(payload: Vec<u8>, allowed: usize) -> (PeerProcess, Outbox) {
        let (payload, freed): (Arc<[u8]>, Arc<AtomicBool>) = (payload.into(), Arc::default());
        let mut outbox = Outbox::default();
        let whole = Bytes::from_owner(TrackedPayload(payload.clone(), freed.clone()));
        let piece_len =
            if whole.len().is_multiple_of(crate::LOAN) { crate::LOAN } else { whole.len() };
        whole.chunks(piece_len).for_each(|piece| outbox.push(whole.slice_ref(piece).into()));
        (PeerProcess { payload, allowed, freed }, outbox)
    }

    impl PeerProcess {
        pub unsafe fn read(&self, from: u64, to: *mut u8, len: usize) -> io::Result<()> {
            let offset = from as usize - self.payload.as_ptr() as usize;
            if offset >= self.allowed {
                return Err(io::Error::from_raw_os_error(libc::EPERM));
            }
            let mut bytes = self.payload[offset..][..len].to_vec();
            if self.freed.load(Relaxed) {
                bytes.fill(0xdd);
            }
            // SAFETY: the caller vouches for `to`.
            unsafe { to.copy_from(bytes.as_ptr(), len) };
            Ok(())
        }

        /// A scenario's inbox has one chunk.
        pub unsafe fn read_scattered(
            &self,
            from: &[(u64, usize)],
            to: &[*mut [u8]],
        ) -> io::Result<()> {
            let mut to: *mut u8 = to[0].cast();
            for &(address, len) in from {
                // SAFETY: the reader has checked that all of them fit the chunk.
                unsafe { self.read(address, to, len) }?;
                to = to.wrapping_add(len);
            }
            Ok(())
        }
    }
}
