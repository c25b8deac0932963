//! Turns a device's events into wakeups.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, ready};

use futures::task::AtomicWaker;
use slab::Slab;
use tagwire_runtime::{Error, ErrorKind, Result};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::AbortHandle;

use super::{Domain, status, string};
use crate::{lock, sys};

/// What the owner of a completion queue hears from the [`Pump`].
#[derive(Default)]
pub(super) struct Signal {
    pub(super) waker: AtomicWaker,
    armed: AtomicBool,
    pub(super) fault: OnceLock<Error>,
}

impl Signal {
    #[inline]
    pub(super) fn is_armed(&self) -> bool {
        self.armed.load(SeqCst)
    }

    fn fail(&self, fault: &Error) {
        self.fault.get_or_init(|| fault.clone());
        self.waker.wake();
    }
}

/// The signals of a domain's completion queues. Events are read under this lock, so that a key
/// cannot change hands between its event and its look-up.
#[derive(Default)]
pub(super) struct Watchers {
    signals: Mutex<Slab<Arc<Signal>>>,
    /// Each arming gives one event at most, so with none armed there is none to read. That saves
    /// the system call which would say so.
    armed: AtomicUsize,
    dead: AtomicBool,
}

impl Watchers {
    pub(super) fn add(&self) -> (usize, Arc<Signal>) {
        let signal: Arc<Signal> = Arc::default();
        (lock(&self.signals).insert(Arc::clone(&signal)), signal)
    }

    pub(super) fn remove(&self, key: usize) {
        let signal: Arc<Signal> = lock(&self.signals).remove(key);
        self.disarm(&signal);
    }

    /// Notes that `signal`'s queue is about to be armed. False if it already is.
    pub(super) fn expect(&self, signal: &Signal) -> bool {
        let fresh: bool = !signal.armed.swap(true, SeqCst);
        self.armed.fetch_add(fresh.into(), SeqCst);
        fresh
    }

    fn disarm(&self, signal: &Signal) {
        self.armed.fetch_sub(signal.armed.swap(false, SeqCst).into(), SeqCst);
    }

    fn fail_all(&self, fault: &Error) {
        self.dead.store(true, SeqCst);
        let all: Vec<Arc<Signal>> = lock(&self.signals).iter().map(|(_, s)| s.clone()).collect();
        all.iter().for_each(|signal| signal.fail(fault));
    }
}

impl Domain {
    /// Whether the device has failed for good.
    pub(crate) fn is_dead(&self) -> bool {
        self.watchers.dead.load(SeqCst)
    }

    /// Wakes the owner of one event, and says whether there may be another.
    fn take_completion_event(&self) -> io::Result<bool> {
        let api = self.context.api;
        let (mut queue, mut key) = (std::ptr::null_mut(), std::ptr::null_mut());
        let signals = lock(&self.watchers.signals);
        // SAFETY: the channel is alive, and a queue cannot be destroyed before its event's
        // acknowledgement.
        unsafe {
            status((api.ibv_get_cq_event)(self.channel.as_ptr(), &mut queue, &mut key))?;
            (api.ibv_ack_cq_events)(queue, 1);
        }
        let signal: Arc<Signal> = Arc::clone(&signals[key.addr()]);
        drop(signals);
        self.watchers.disarm(&signal);
        let more: bool = self.watchers.armed.load(SeqCst) > 0;
        signal.waker.wake();
        Ok(more)
    }

    fn take_async_event(&self, on_change: &impl Fn()) -> io::Result<bool> {
        let (api, device) = (self.context.api, self.context.name.as_str());
        let mut event: sys::ibv_async_event = Default::default();
        let signals = lock(&self.watchers.signals);
        // SAFETY: the context is open. The event's type says which member of its union is set, and
        // that object cannot be destroyed before the acknowledgement.
        let (broken, what) = unsafe {
            status((api.ibv_get_async_event)(self.context.raw.as_ptr(), &mut event))?;
            let broken: Option<*mut sys::ibv_cq> = match event.event_type {
                sys::IBV_EVENT_CQ_ERR => Some(event.element.cq),
                sys::IBV_EVENT_QP_FATAL
                | sys::IBV_EVENT_QP_REQ_ERR
                | sys::IBV_EVENT_QP_ACCESS_ERR => {
                    let pair: *mut sys::ibv_qp = event.element.qp;
                    let vital: bool = !(*pair).qp_context.is_null();
                    vital.then_some((*pair).recv_cq)
                }
                _ => None,
            };
            let broken = broken.map(|queue| Arc::clone(&signals[(*queue).cq_context.addr()]));
            (api.ibv_ack_async_event)(&mut event);
            (broken, string((api.ibv_event_type_str)(event.event_type)))
        };
        drop(signals);
        let fault = || Error::new(ErrorKind::PeerLost, format!("{device} reported: {what}"));
        match (event.event_type, broken) {
            (_, Some(signal)) => signal.fail(&fault()),
            (sys::IBV_EVENT_DEVICE_FATAL, _) => {
                self.watchers.fail_all(&fault());
                on_change();
            }
            // Queue pairs outlast a short outage, so it is for their retries to judge this one.
            (sys::IBV_EVENT_PORT_ERR, _) => {
                tracing::warn!(device, "an RDMA port went down");
                on_change();
            }
            (sys::IBV_EVENT_GID_CHANGE, _) => on_change(),
            _ => tracing::debug!(device, event = what, "RDMA device event"),
        }
        Ok(true)
    }
}

/// The task that reads a domain's events, on one tokio runtime. It ends when this is dropped.
pub(crate) struct Pump(AbortHandle);

impl Pump {
    /// `on_change` is called when a port or the device may have gone down.
    pub(crate) fn start(
        domain: &Arc<Domain>,
        on_change: impl Fn() + Send + 'static,
    ) -> Result<Self> {
        // Copies, since the task of an earlier pump may not have left the reactor yet.
        let watch = |descriptor: BorrowedFd<'_>| -> io::Result<AsyncFd<OwnedFd>> {
            let copy: OwnedFd = descriptor.try_clone_to_owned()?;
            // SAFETY: the copy is owned, so it stays open and the same.
            Ok(unsafe { AsyncFd::register_with_interest(copy, Interest::READABLE) }?)
        };
        let [completions, others] = domain.descriptors().map(|each| {
            watch(each).map_err(|cause| domain.context.error("wait for events", cause))
        });
        let (completions, others, domain) = (completions?, others?, Arc::clone(domain));
        let task = tokio::spawn(std::future::poll_fn(move |cx| {
            let cause: io::Error = match read(cx, &completions, || domain.take_completion_event()) {
                Poll::Ready(cause) => cause,
                Poll::Pending => ready!(read(cx, &others, || domain.take_async_event(&on_change))),
            };
            let text: String = format!("{} has been removed: {cause}", domain.context.name);
            domain.watchers.fail_all(&Error::new(ErrorKind::PeerLost, text));
            on_change();
            Poll::Ready(())
        }));
        Ok(Self(task.abort_handle()))
    }

    pub(crate) fn is_running(&self) -> bool {
        !self.0.is_finished()
    }
}

impl Drop for Pump {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Takes events until there are no more. Ready only if the descriptor has failed.
fn read(
    cx: &mut Context<'_>,
    descriptor: &AsyncFd<OwnedFd>,
    take: impl Fn() -> io::Result<bool>,
) -> Poll<io::Error> {
    loop {
        // An error means that the runtime is shutting down, which is no fault of the device's.
        let Ok(mut guard) = ready!(descriptor.poll_read_ready(cx)) else { return Poll::Pending };
        match take() {
            Ok(true) => {}
            Ok(false) => guard.clear_ready(),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => guard.clear_ready(),
            Err(cause) => return Poll::Ready(cause),
        }
    }
}
