//! The descriptor on which one completion queue's events arrive.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tagwire_runtime::Result;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;

use super::{Domain, destroyed, made, status};
use crate::sys;

/// A completion channel that tokio watches.
///
/// Each queue has its own, so the reactor wakes the queue's task with no other in between, and that
/// task can leave the reading of the event until it has dealt with the completions.
pub(super) struct Channel {
    /// First, so that it leaves the reactor before it is closed.
    descriptor: AsyncFd<RawFd>,
    owner: Owner,
}

struct Owner {
    raw: NonNull<sys::ibv_comp_channel>,
    domain: Arc<Domain>,
}

impl Channel {
    pub(super) fn new(domain: &Arc<Domain>, runtime: &Handle) -> Result<Self> {
        let context = &domain.context;
        // SAFETY: the context is open.
        let raw = made(unsafe { (context.api.ibv_create_comp_channel)(context.raw.as_ptr()) })
            .map_err(|cause| domain.shortage("create a completion channel", cause))?;
        let owner: Owner = Owner { raw, domain: Arc::clone(domain) };
        let _inside = runtime.enter();
        let watch = || -> io::Result<AsyncFd<RawFd>> {
            // SAFETY: the channel owns the descriptor, and outlives its watcher.
            unsafe {
                let descriptor: RawFd = (*raw.as_ptr()).fd;
                rustix::io::ioctl_fionbio(BorrowedFd::borrow_raw(descriptor), true)?;
                Ok(AsyncFd::register_with_interest(descriptor, Interest::READABLE)?)
            }
        };
        let descriptor = watch().map_err(|cause| context.error("wait for completions", cause))?;
        Ok(Self { descriptor, owner })
    }

    pub(super) fn as_ptr(&self) -> *mut sys::ibv_comp_channel {
        self.owner.raw.as_ptr()
    }

    /// Takes and acknowledges the event that the queue was armed for.
    #[inline]
    pub(super) fn poll_event(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            // An error means that the runtime is shutting down, which is no fault of the device's.
            let Ok(mut guard) = ready!(self.descriptor.poll_read_ready(cx)) else {
                return Poll::Pending;
            };
            // One arming gives one event, so no second read has to find the channel empty.
            guard.clear_ready();
            match self.take_event() {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return Poll::Ready(outcome),
            }
        }
    }

    fn take_event(&self) -> io::Result<()> {
        let api = self.owner.domain.context.api;
        let (mut queue, mut key) = (std::ptr::null_mut(), std::ptr::null_mut());
        // SAFETY: the channel is alive, and so is the one queue that reports to it and calls this.
        unsafe {
            status((api.ibv_get_cq_event)(self.as_ptr(), &mut queue, &mut key))?;
            (api.ibv_ack_cq_events)(queue, 1);
        }
        Ok(())
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: this is the only owner, and the channel's queue is gone.
        let code = unsafe { (self.domain.context.api.ibv_destroy_comp_channel)(self.raw.as_ptr()) };
        destroyed("a completion channel", code);
    }
}
