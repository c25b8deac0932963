//! The list of links that have something to do, and the wakers that put them on it.
//!
//! These wakers take no worker's lock, so a link may wake one from anywhere. A link is on the list, or
//! in the hands of the driver task, exactly while its `SCHEDULED` bit is set.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::task::{Wake, Waker};

use crate::proto::ConnectionId;

/// One driver task's list. As a waker, it tells that task that its timer has fired.
pub(super) struct ReadyList {
    links: Mutex<Vec<Arc<LinkSignal>>>,
    /// Spares a spinning task the mutex.
    has_links: AtomicBool,
    timer_fired: AtomicBool,
    task: OnceLock<Waker>,
    /// The tasks that its next turn wakes. It is `None` unless it has yielded, so that a turn is sure to come.
    followers: Mutex<Option<Vec<Waker>>>,
}

impl ReadyList {
    /// Both flags start set, since nothing can wake the task before its first poll.
    pub(super) fn new() -> Arc<Self> {
        let (links, task, followers) = Default::default();
        Arc::new(Self { links, has_links: true.into(), timer_fired: true.into(), task, followers })
    }

    /// The task calls this before it first takes from the list. A task's waker never changes.
    pub(super) fn set_task(&self, waker: Waker) {
        self.task.get_or_init(|| waker);
    }

    #[inline]
    pub(super) fn take_links(&self, into: &mut VecDeque<Arc<LinkSignal>>) {
        if self.has_links.load(Acquire) {
            let mut links = self.links.lock().unwrap_or_else(PoisonError::into_inner);
            self.has_links.store(false, Release);
            links.drain(..).for_each(|link| into.push_back(link));
        }
    }

    #[inline]
    pub(super) fn take_timer(&self) -> bool {
        self.timer_fired.load(Acquire) && self.timer_fired.swap(false, AcqRel)
    }

    /// Whether the next turn has the timer to serve, or a task to wake.
    pub(super) fn has_other_work(&self) -> bool {
        let followers = self.followers.lock().unwrap_or_else(PoisonError::into_inner);
        self.timer_fired.load(Acquire) || followers.as_ref().is_some_and(|it| !it.is_empty())
    }

    fn push(&self, link: Arc<LinkSignal>) {
        let mut links = self.links.lock().unwrap_or_else(PoisonError::into_inner);
        links.push(link);
        self.has_links.store(true, Release);
        drop(links);
        self.wake_task();
    }

    fn wake_task(&self) {
        self.task.get().into_iter().for_each(Waker::wake_by_ref);
    }

    /// Has the task's next turn wake `task`, if it has yielded. Returns whether it has.
    pub(super) fn follow(&self, task: &Waker) -> bool {
        let task = task.clone();
        let mut followers = self.followers.lock().unwrap_or_else(PoisonError::into_inner);
        followers.as_mut().map(|followers| followers.push(task)).is_some()
    }

    /// Ends a turn by waking those tasks. If the task `yields`, more can follow.
    pub(super) fn wake_followers(&self, yields: bool) {
        let mut followers = self.followers.lock().unwrap_or_else(PoisonError::into_inner);
        let due = std::mem::replace(&mut *followers, yields.then(Vec::new));
        drop(followers);
        due.into_iter().flatten().for_each(Waker::wake);
    }

    /// Breaks the cycle between the list and the signals on it, when the task ends.
    pub(super) fn clear(&self) {
        self.take_links(&mut VecDeque::new());
        self.wake_followers(false);
    }
}

impl Wake for ReadyList {
    fn wake(self: Arc<Self>) {
        self.timer_fired.store(true, Release);
        self.wake_task();
    }
}

const SCHEDULED: u8 = 1;
/// It has been woken since its last pass began.
const NOTIFIED: u8 = 2;
/// The hello's socket is worth a look.
const SOCKET: u8 = 4;

/// One link's place on the list. As a waker, it schedules that link's next pass.
pub(super) struct LinkSignal {
    pub(super) id: ConnectionId,
    pub(super) list: Arc<ReadyList>,
    state: AtomicU8,
    /// The task that has taken the link over from the driver, if any.
    successor: OnceLock<Waker>,
}

impl LinkSignal {
    pub(super) fn new(id: ConnectionId, list: Arc<ReadyList>) -> Arc<Self> {
        Arc::new(Self { id, list, state: SOCKET.into(), successor: OnceLock::new() })
    }

    /// Returns whether the socket's waker has been woken.
    #[inline]
    pub(super) fn begin_pass(&self) -> bool {
        self.is_notified() && self.state.swap(SCHEDULED, AcqRel) & SOCKET != 0
    }

    /// Whether it has been woken since its last pass began.
    #[inline]
    pub(super) fn is_notified(&self) -> bool {
        self.state.load(Acquire) != SCHEDULED
    }

    /// Takes the link out of the task's hands. Returns false if it was woken during its pass.
    #[inline]
    pub(super) fn sleep(&self) -> bool {
        self.state.compare_exchange(SCHEDULED, 0, AcqRel, Acquire).is_ok()
    }

    /// Keeps the link off the list for good.
    pub(super) fn retire(&self) {
        self.state.store(SCHEDULED, Release);
    }

    /// Passes a [retired](Self::retire) link's wakeups on to another task.
    pub(super) fn set_successor(&self, task: Waker) {
        self.successor.get_or_init(|| task);
        // A wakeup whose `raise` follows this sees the successor. The task's first pass covers the others.
        self.raise(0);
    }

    #[inline]
    fn raise(&self, bits: u8) -> bool {
        self.state.fetch_or(SCHEDULED | NOTIFIED | bits, AcqRel) & SCHEDULED == 0
    }

    pub(super) fn socket_waker(self: &Arc<Self>) -> Waker {
        Arc::new(SocketSignal(self.clone())).into()
    }
}

impl Wake for LinkSignal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.raise(0) {
            self.list.push(self.clone());
        } else if let Some(successor) = self.successor.get() {
            successor.wake_by_ref();
        }
    }
}

struct SocketSignal(Arc<LinkSignal>);

impl Wake for SocketSignal {
    fn wake(self: Arc<Self>) {
        if self.0.raise(SOCKET) {
            self.0.list.push(self.0.clone());
        }
    }
}
