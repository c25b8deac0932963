//! Allocating, pinning and exposing memory.

use std::ptr::NonNull;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::oneshot;

use super::operation::Scope;
use super::region::Listing;
use crate::driver::{Shared, Transports};
use crate::key::Fields;
use crate::memory::{Backing, Landing};
use crate::transport::{Exposure, Span};
use crate::{Access, Buffer, BufferError, Fallback, Key, Region, Result, Worker};

/// Zeroing or pinning more than this would stall other tasks.
const INLINE_UP_TO: usize = 2 << 20;

/// Runs work whose cost grows with `len`, on the blocking pool if that is large.
pub(super) async fn off_executor<T: Send + 'static>(
    len: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if len <= INLINE_UP_TO {
        return work();
    }
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(done) => done,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task too.
        Err(Err(_)) => std::future::pending().await,
    }
}

impl Shared {
    /// The transports that are shown the application's memory: none, if all data is encrypted.
    fn memory_transports(&self) -> Transports {
        if self.config.encrypts() { Transports::default() } else { self.transports.clone() }
    }
}

impl Worker {
    /// A zeroed buffer that devices can use without a copy. Buffers of up to 128 MiB come from a
    /// pool and go back to it, still pinned.
    ///
    /// If it cannot be pinned, a warning is logged and its data is copied when it is sent. Pass it to
    /// [`register`](Self::register) to get the error.
    ///
    /// # Cancel safety
    /// Dropping the future leaves nothing behind.
    pub async fn alloc(&self, len: usize) -> Result<Buffer> {
        let shared: Arc<Shared> = self.shared().clone();
        off_executor(len, move || {
            let transports: Transports = shared.memory_transports();
            let special = transports.iter().find_map(|transport| transport.alloc(len).transpose());
            let buffer: Buffer = special.unwrap_or_else(|| shared.pool.zeroed(len))?;
            if let Err(error) = buffer.block().backing.pin(&transports) {
                tracing::warn!(%error, len, "a buffer is not pinned, so its data is copied");
            }
            Ok(buffer)
        })
        .await
    }

    /// Pins the caller's own memory, such as a `Vec<u8>`, for this worker until the buffer is dropped.
    ///
    /// # Cancel safety
    /// Dropping the future drops the buffer.
    pub async fn register(&self, buffer: impl Into<Buffer>) -> Result<Buffer, BufferError> {
        let buffer: Buffer = buffer.into();
        let (backing, transports): (Arc<Backing>, Transports) =
            (buffer.block().backing.clone(), self.shared().memory_transports());
        match off_executor(buffer.len(), move || backing.pin(&transports)).await {
            Ok(()) => Ok(buffer),
            Err(error) => Err(BufferError::new(error, buffer)),
        }
    }

    /// Opens a buffer to the peers that are given its key.
    ///
    /// # Cancel safety
    /// Dropping the future drops the buffer.
    pub async fn expose(
        &self,
        buffer: impl Into<Buffer>,
        access: Access,
    ) -> Result<Region, BufferError> {
        let buffer: Buffer = buffer.into();
        let id: u64 = match Shared::random() {
            Ok(id) => id,
            Err(error) => return Err(BufferError::new(error, buffer)),
        };
        let landing: Landing = Landing::new(buffer);
        let span: Span = landing.span();
        Ok(self.open(id, span, access, || landing.finish().expect("all spans are gone")).await)
    }

    /// Opens any bytes, such as a mapped file, for reading alone.
    ///
    /// # Cancel safety
    /// Dropping the future leaves nothing behind.
    pub async fn expose_bytes(&self, bytes: impl Into<Bytes>) -> Result<Region<Bytes>> {
        let bytes: Bytes = bytes.into();
        Ok(self.open(Shared::random()?, bytes.clone().into(), Access::READ, || bytes).await)
    }

    /// Opens memory that something else owns. Without [`Access::WRITE`] it is never written.
    ///
    /// # Safety
    /// The `len` bytes from `start` must stay initialised and readable, and with `Access::WRITE`
    /// also writable and free of Rust references, until the region's [`revoke`](Region::revoke) has
    /// resolved. If the region or either future is dropped before that, they must stay so for good.
    ///
    /// # Cancel safety
    /// See above.
    #[allow(unsafe_code)]
    pub unsafe fn expose_raw(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> impl Future<Output = Result<Region<()>>> + Send {
        // SAFETY: the caller keeps the memory until `revoke` resolves, which is after its last span.
        let span: Span = unsafe { Span::foreign(start, len, access.contains(Access::WRITE)) };
        async move { Ok(self.open(Shared::random()?, span, access, || ()).await) }
    }

    async fn open<M>(
        &self,
        id: u64,
        span: Span,
        access: Access,
        reclaim: impl FnOnce() -> M + Send + Sync + 'static,
    ) -> Region<M> {
        let shared: &Arc<Shared> = self.shared();
        let (witness, released) = oneshot::channel::<()>();
        let span: Span = span.witnessed(witness);
        let (memory, transports): (Span, Transports) = (span.clone(), shared.memory_transports());
        let attempts: Vec<Result<Option<Box<dyn Exposure>>>> =
            off_executor(span.len(), move || {
                let wanted = transports.iter().filter(|_| !memory.is_empty());
                wanted.map(|transport| transport.expose(&memory, access)).collect()
            })
            .await;

        let (mut exposures, mut parts, mut fallbacks) = (Vec::new(), Vec::new(), Vec::new());
        for (transport, attempt) in shared.transports.iter().map(|each| each.name()).zip(attempts) {
            match attempt {
                Ok(None) => {}
                Ok(Some(exposure)) => {
                    parts.push((transport.into(), exposure.key()));
                    exposures.push(exposure);
                }
                Err(error) => {
                    tracing::warn!(transport, %error, "a region is not open to the device, so this process serves it");
                    fallbacks.push(Fallback { transport, reason: error.to_string() });
                }
            }
        }
        let key: Key =
            Key(Arc::new(Fields { worker: shared.id, region: id, len: span.len(), access, parts }));
        shared.with(|core| core.engine.expose(id, span.clone(), access));
        let listing: Listing = Listing { shared: shared.clone(), key };
        Region { listing, exposures, fallbacks, span, released, reclaim: Box::new(reclaim) }
    }
}
