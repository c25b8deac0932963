//! The memory of a wide ring, which a writer offers and its reader accepts.
//!
//! Either side may lack the means, so a failure here only leaves the link as it was.

use std::os::fd::{AsFd, OwnedFd};

use tagwire_runtime::{Error, ErrorKind, Result};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::doorbell::Doorbell;
use crate::memory::{self, SharedMemory};
use crate::sizes::{WIDE_RING, WIDE_RINGS};

static QUOTA: Semaphore = Semaphore::const_new(WIDE_RINGS);

pub(crate) struct WideMemory {
    pub(crate) memory: SharedMemory,
    /// It is kept until the pages are committed, which must wait until both sides have mapped them.
    file: Option<OwnedFd>,
    _permit: SemaphorePermit<'static>,
}

fn logged<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| tracing::debug!(%error, "a ring stays narrow")).ok()
}

fn permit() -> Option<SemaphorePermit<'static>> {
    logged(QUOTA.try_acquire().map_err(|_| exhausted("the process has all its wide rings in use")))
}

fn exhausted(text: &'static str) -> Error {
    Error::new(ErrorKind::Exhausted, text)
}

impl WideMemory {
    /// Makes it, and sends it to the peer.
    pub(crate) fn offer(doorbell: &mut Doorbell) -> Option<Self> {
        let _permit = permit()?;
        let file = logged(memory::create(WIDE_RING))?;
        let memory = logged(SharedMemory::map(file.as_fd(), WIDE_RING))?;
        logged(doorbell.send_file(file.as_fd()))?;
        Some(Self { memory, file: Some(file), _permit })
    }

    /// Maps what the peer has sent.
    pub(crate) fn accept(doorbell: &mut Doorbell) -> Option<Self> {
        let file =
            logged(doorbell.take_file().ok_or_else(|| exhausted("its descriptor was lost")))?;
        let _permit = permit()?;
        let memory = logged(SharedMemory::map(file.as_fd(), WIDE_RING))?;
        Self { memory, file: Some(file), _permit }.commit()
    }

    /// Makes it safe to touch.
    pub(crate) fn commit(mut self) -> Option<Self> {
        logged(memory::commit(self.file.take()?.as_fd(), WIDE_RING)).map(|()| self)
    }
}
