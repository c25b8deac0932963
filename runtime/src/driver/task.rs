//! The task that drives a worker's links and has its timer. It lives for as long as it has a link.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::runtime::{self, RuntimeFlavor};
use tokio::task::{unconstrained, yield_now};
use tokio::time::{Instant, Sleep, sleep_until};

use super::backoff::{Backoff, Due};
use super::pace::PASSES_PER_TURN;
use super::ready::{LinkSignal, ReadyList};
use super::shared::{Handle, Handles, Locked, Shared};
use super::slot::{EndpointInfo, Next};
use crate::proto::{ConnectionId, Parameters, TICKS};
use crate::transport::Link;
use crate::{Error, ErrorKind};

/// All workers tick in step, so that an idle process wakes once for all of them.
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Makes an endpoint of a link, which the current runtime will drive. `socket` is the hello's, unless
/// that is the link.
pub(crate) fn start(
    shared: &Arc<Shared>,
    link: Box<dyn Link>,
    parameters: Parameters,
    info: EndpointInfo,
    socket: Option<TcpStream>,
) -> Arc<Handle> {
    let (runtime, info) = (runtime::Handle::current().id(), Arc::new(info));
    let (handle, new_list) = shared.with(|core| {
        let handles = Handles::new(info.clone());
        let (id, new_list) = core.add(runtime, link, socket, parameters, &info, handles);
        (shared.handle(core, id), new_list)
    });
    if let Some(list) = new_list {
        let period = shared.context.config.liveness().map(|deadline| deadline / TICKS);
        let timer = period.map(|period| (Box::pin(sleep_until(next_tick(period))), period));
        let flavor = runtime::Handle::current().runtime_flavor();
        let backoff = (flavor == RuntimeFlavor::MultiThread).then(|| Backoff::new(&shared.pulse));
        let driver = Driver {
            shared: shared.clone(),
            runtime,
            list,
            due: VecDeque::new(),
            timer,
            backoff,
            ahead: None,
        };
        // The driver bounds its own work. Under tokio's budget, the links that came last in a turn
        // would find their descriptors unready.
        tokio::spawn(unconstrained(driver.run()));
    }
    handle
}

struct Driver {
    shared: Arc<Shared>,
    runtime: runtime::Id,
    list: Arc<ReadyList>,
    /// The links that are due a pass, in turn.
    due: VecDeque<Arc<LinkSignal>>,
    /// The next tick of the liveness deadline, and the period of the ticks.
    timer: Option<(Pin<Box<Sleep>>, Duration)>,
    /// `None` unless the runtime has several threads.
    backoff: Option<Backoff>,
    /// The link of the last pass, if it has read far ahead of the application.
    ahead: Option<ConnectionId>,
}

impl Driver {
    async fn run(mut self) {
        self.list.set_task(poll_fn(|cx| Poll::Ready(cx.waker().clone())).await);
        while poll_fn(|cx| self.turn_among_threads(cx)).await {
            yield_now().await;
        }
    }

    /// Two tasks that yield together wake an idle thread, which takes one of them, and they then contend for the worker's
    /// lock. So while the driver yields, it wakes the application's tasks itself.
    fn turn_among_threads(&mut self, cx: &Context<'_>) -> Poll<bool> {
        let Some(backoff) = &mut self.backoff else { return self.turn(cx) };
        self.list.take_links(&mut self.due);
        let due = || match self.due.front() {
            Some(_) if self.due.len() > 1 || self.list.has_other_work() => Due::More,
            Some(link) if self.ahead == Some(link.id) => Due::OneLinkAhead,
            Some(_) => Due::OneLink,
            None => Due::More,
        };
        if backoff.puts_turn_off(&self.shared.pulse, due, std::time::Instant::now) {
            // The busy future may be waiting for this core.
            std::thread::yield_now();
            return Poll::Ready(true);
        }
        let turn = self.turn(cx);
        self.list.wake_followers(turn == Poll::Ready(true));
        turn
    }

    /// Is ready with true to yield, and with false once no link is left.
    fn turn(&mut self, cx: &Context<'_>) -> Poll<bool> {
        if self.list.take_timer() {
            self.poll_timer();
        }
        self.list.take_links(&mut self.due);
        let mut yields = self.due.len() > PASSES_PER_TURN;
        for _ in 0..self.due.len().min(PASSES_PER_TURN) {
            let signal = self.due.pop_front().expect("it was counted");
            let mut next = self.pass(signal.id);
            // Among threads, a task that wakes itself also wakes an idle thread, and one that yields is stuck if the
            // next task blocks. So a link that has put off arming does it now, and only a busy one has the task yield.
            let has_threads = self.backoff.is_some();
            if has_threads && matches!(next, Next::Sleep) && signal.is_notified() {
                next = self.pass(signal.id);
            }
            match next {
                Next::Sleep if signal.sleep() => continue,
                Next::Sleep | Next::Spin => yields |= has_threads,
                Next::Yield => yields = true,
                Next::End(cause) => {
                    self.end(signal.id, cause.as_ref(), true);
                    if self.shared.with(|core| core.leave_task(self.runtime)) {
                        return Poll::Ready(false);
                    }
                    continue;
                }
            }
            self.due.push_back(signal);
        }
        if yields {
            return Poll::Ready(true);
        }
        if !self.due.is_empty() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    #[inline]
    fn pass(&mut self, id: ConnectionId) -> Next {
        let panicked =
            || Next::End(Some(Error::new(ErrorKind::Io, "the endpoint's driver panicked")));
        let pass = |core: &mut Locked| {
            let next = core.pass(id);
            self.ahead = (self.backoff.is_some() && core.is_ahead(id)).then_some(id);
            next
        };
        contain(|| self.shared.with_settling(pass)).unwrap_or_else(panicked)
    }

    fn poll_timer(&mut self) {
        let Some((sleep, period)) = &mut self.timer else { return };
        let waker = Waker::from(self.list.clone());
        while sleep.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
            sleep.as_mut().reset(next_tick(*period));
            self.shared
                .with(|core| core.driven_from(&self.list).into_iter().for_each(|id| core.tick(id)));
        }
    }

    fn end(&self, id: ConnectionId, cause: Option<&Error>, warn: bool) {
        // Only when the device has let go may buffers go back, and locks pass on.
        let mut aborted = false;
        contain(|| {
            let (link, farewell) = self.shared.with(|core| {
                aborted = core.is_aborted(id);
                core.take_link(id)
            });
            drop(link);
            if let Some(farewell) = farewell {
                farewell.send(self.shared.context.config.connect_timeout(), self.shared.clone());
            }
        });
        let peer = self.shared.with(|core| core.engine.connection(id).parameters.name.clone());
        let Some(outcome) = contain(|| self.shared.with(|core| core.end(id, cause))) else {
            return;
        };
        match outcome {
            Err(error) if warn && !aborted && error.kind() != ErrorKind::Closed => {
                tracing::warn!(peer, %error, "endpoint failed");
            }
            _ => tracing::debug!(peer, "endpoint closed"),
        }
    }
}

/// Ends the connections that are left when the runtime shuts down.
impl Drop for Driver {
    fn drop(&mut self) {
        let left = self.shared.with(|core| {
            let had_links = core.remove_task(self.runtime, &self.list);
            if had_links { core.driven_from(&self.list) } else { Vec::new() }
        });
        for id in left {
            let unsent =
                !std::thread::panicking() && self.shared.with(|core| core.close_at_once(id));
            // Not `Closed`, which a reader on another thread would take for the end of the data.
            let mut text = "the endpoint's tokio runtime has shut down".to_owned();
            if unsent {
                text += " with messages unsent; await flush or close before exiting";
            }
            self.end(id, Some(&Error::new(ErrorKind::Io, text)), unsent);
        }
        self.list.clear();
    }
}

/// Keeps a panic in one connection's transport or payloads from ending the others.
#[inline]
fn contain<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()
}

/// The next tick that is far enough off for a ping to be answered.
fn next_tick(period: Duration) -> Instant {
    let soonest = Instant::now() + period / 2;
    let into_period = soonest.saturating_duration_since(*EPOCH).as_nanos() % period.as_nanos();
    soonest + period - Duration::from_nanos(into_period as u64)
}
