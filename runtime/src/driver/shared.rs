//! A worker's lock, and the handles through which the application holds its endpoints.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::Waker;

use tokio::runtime::{self, RuntimeFlavor};
use tokio::sync::watch;

use super::backoff::Pulse;
use super::core::{Core, Deferred};
use super::slot::EndpointInfo;
use super::thread::{OwnThread, run_on};
use crate::Result;
use crate::context::{Claimant, Member, Resources, WorkerId};
use crate::memory::{BiasedGuard, BiasedMutex, Pool, Span};
use crate::proto::locks::Answer;
use crate::proto::{ConnectionId, Holder};
use crate::wire::frame::RegionId;

/// What the lists of deferred work keep of a burst's allocation.
const KEPT_CAPACITY: usize = 4096;

/// A worker's state, while its lock is held.
pub(crate) type Locked = Core<Handles>;

/// What a worker's handles, endpoints and driver task share.
pub(crate) struct Shared {
    core: BiasedMutex<Locked>,
    pub(crate) context: Arc<Resources>,
    pub(crate) pool: Arc<Pool>,
    pub(super) pulse: Box<Pulse>,
    /// It turns true when the worker shuts down. Each listener has a receiver until its port is free.
    pub(crate) shutdown: watch::Sender<bool>,
    /// Started by the first listen or connect, if the settings ask for it.
    thread: Mutex<Option<OwnThread>>,
    id: WorkerId,
}

impl Shared {
    pub(crate) fn new(context: Arc<Resources>) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let id = context.join(this.clone());
            let pool = Arc::new(Pool::with_parent(context.pool.clone()));
            Self {
                core: BiasedMutex::new(
                    Core::new(context.clone(), id, pool.clone()),
                    context.config.biased_lock(),
                ),
                context,
                pool,
                pulse: Box::default(),
                shutdown: watch::Sender::new(false),
                thread: Mutex::default(),
                id,
            }
        })
    }

    /// Runs `work` on the tokio runtime that is to drive what it makes: the worker's own, or else the
    /// caller's.
    pub(crate) async fn on_runtime<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        if !self.context.config.own_thread() {
            return work.await;
        }
        let runtime = match &mut *self.thread.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(thread) => thread.runtime.clone(),
            none => none.insert(OwnThread::start()?).runtime.clone(),
        };
        run_on(&runtime, work).await
    }

    /// Runs `work` under the lock. It must not wake a waker or drop a value of the application's, but
    /// may return one or leave it to the events.
    #[inline(always)]
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Locked) -> T) -> T {
        let mut core = self.core.lock();
        let outcome = work(&mut core);
        if !core.engine.events().is_empty() {
            self.unlock(core);
        }
        outcome
    }

    /// As [`with`](Self::with), for work that may have settled its events already.
    #[inline(always)]
    pub(super) fn with_settling<T>(&self, work: impl FnOnce(&mut Locked) -> T) -> T {
        let mut core = self.core.lock();
        let outcome = work(&mut core);
        self.unlock(core);
        outcome
    }

    /// Settles the events, releases the lock, and then does what had to wait for that.
    #[inline(never)]
    fn unlock(&self, mut core: BiasedGuard<'_, Locked>) {
        core.settle();
        let Core { engine, deferred, .. } = &mut *core;
        let garbage = &mut engine.events().garbage;
        if garbage.is_empty() && deferred.answers.is_empty() && deferred.wakers.len() <= 1 {
            let waker = deferred.wakers.pop();
            drop(core);
            return waker.into_iter().for_each(Waker::wake);
        }
        std::mem::swap(garbage, &mut deferred.garbage);
        let Deferred { mut garbage, mut wakers, mut answers } = std::mem::take(deferred);
        drop(core);
        // A destructor that panics must not cost other operations their wakeups.
        let dropped = catch_unwind(AssertUnwindSafe(|| garbage.clear()));
        wakers.drain(..).for_each(Waker::wake);
        answers.drain(..).for_each(|answer| self.context.deliver(answer));
        dropped.unwrap_or_else(|panic| resume_unwind(panic));

        // The lists go back, so that steady traffic allocates nothing.
        garbage.shrink_to(KEPT_CAPACITY);
        wakers.shrink_to(KEPT_CAPACITY);
        let mut core = self.core.lock();
        if core.deferred.wakers.is_empty() && core.deferred.answers.is_empty() {
            core.deferred = Deferred { garbage, wakers, answers: Vec::new() };
        }
    }

    /// Whether the caller is the future in `block_on`, with a driver on another thread.
    #[inline]
    fn is_apart_from_driver(&self) -> bool {
        self.pulse.is_watched() && tokio::task::try_id().is_none()
    }

    /// Shows the driver that such a future is at work.
    #[inline]
    pub(crate) fn beat(&self, operations: u32) {
        if self.is_apart_from_driver() {
            self.pulse.beat(operations);
        }
    }

    /// Shows the driver that such a future waits for a message.
    #[inline]
    pub(crate) fn note_run_dry(&self) {
        if self.is_apart_from_driver() {
            self.pulse.note_run_dry();
        }
    }

    /// Lets the driver's work go ahead of a future that must yield, without a second thread contending for the lock.
    /// Returns whether the driver will wake the future.
    #[cold]
    pub(crate) fn make_way(&self, connection: Option<ConnectionId>, future: &Waker) -> bool {
        let runtime = runtime::Handle::try_current().ok();
        let Some(runtime) = runtime.filter(|it| it.runtime_flavor() == RuntimeFlavor::MultiThread)
        else {
            return false;
        };
        if tokio::task::try_id().is_none() {
            // The future in `block_on` has a thread of its own, where no task can run.
            if connection.is_some_and(|id| self.with_settling(|core| core.stand_in(id))) {
                self.pulse.count_stand_in();
            }
            return false;
        }
        self.with(|core| core.ready_list(runtime.id())).is_some_and(|list| list.follow(future))
    }

    /// A handle of a connection's endpoint. It is a new one if all earlier ones are gone.
    #[inline]
    pub(crate) fn handle(self: &Arc<Self>, core: &mut Locked, id: ConnectionId) -> Arc<Handle> {
        let handles = core.handles(id);
        if let Some(handle) = handles.latest.upgrade() {
            return handle;
        }
        let handle = Arc::new(Handle { shared: self.clone(), id, info: handles.info.clone() });
        handles.latest = Arc::downgrade(&handle);
        handles.count += 1;
        core.engine.set_holder(id, Holder::Application);
        handle
    }
}

impl Member for Shared {
    fn revoke(&self, region: RegionId, span: &Span) {
        self.with(|core| core.revoke(region, span));
    }

    fn answer(&self, answer: Answer<Claimant>) {
        self.with(|core| core.answer(answer));
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.context.leave(self.id);
    }
}

/// What all clones of an endpoint share. Its connection is not forgotten while it lives.
pub(crate) struct Handle {
    pub(crate) shared: Arc<Shared>,
    pub(crate) id: ConnectionId,
    pub(crate) info: Arc<EndpointInfo>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.shared.with(|core| {
            let handles = core.handles(self.id);
            handles.count -= 1;
            if handles.count == 0 {
                core.engine.set_holder(self.id, Holder::Nobody);
            }
        });
    }
}

/// The handles of one connection.
pub(crate) struct Handles {
    info: Arc<EndpointInfo>,
    latest: Weak<Handle>,
    /// It exceeds one only while a handle's drop waits for the lock, and a new handle is made.
    count: u32,
}

impl Handles {
    pub(super) fn new(info: Arc<EndpointInfo>) -> Self {
        Self { info, latest: Weak::new(), count: 0 }
    }
}
