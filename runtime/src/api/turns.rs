//! Takes part in tokio's cooperative scheduling.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tokio::task::coop::{self, RestoreOnPending};

use super::operation::Scope;
use crate::driver::Shared;
use crate::proto::ConnectionId;

/// Two refusals in every so many wake their futures at once.
const PERIOD: u32 = 256;

/// tokio's budget is meant for system calls. Operations that only copy are charged together, a unit for so many bytes.
const BYTES_PER_UNIT: usize = 8 << 10;
/// That is when they have this weight. Each weighs its bytes and some more.
const CHARGED_FROM: usize = 64 << 10;
const LEAST_WEIGHT: usize = CHARGED_FROM / 32;
/// If the application works between them, they take a unit for each such time, up to one each.
const TIME_PER_UNIT: Duration = Duration::from_micros(4);
/// So few take one each, which is cheaper than a look at the clock.
const FEW: usize = 4;

thread_local! {
    /// The operations on this thread for which no task has been charged yet, and their weight.
    static OPERATIONS: Cell<u32> = const { Cell::new(0) };
    static WEIGHT: Cell<usize> = const { Cell::new(0) };
    static LAST_CHARGE: Cell<Option<Instant>> = const { Cell::new(None) };
    static REFUSALS: Cell<u32> = const { Cell::new(0) };
}

/// Whether enough has been counted for the task to be charged. Code that the application's crate inlines gets this as a
/// value, since it could reach the thread's counts only through a call.
#[derive(Clone, Copy)]
pub(super) struct Debt(bool);

impl Debt {
    #[inline(always)]
    pub(super) fn now() -> Self {
        Self(WEIGHT.get() >= CHARGED_FROM)
    }

    #[inline(always)]
    pub(super) fn is_due(self) -> bool {
        self.0
    }

    /// Charges the task if that is due, and is pending if it has no budget.
    #[inline(always)]
    pub(super) fn poll_pay(self, cx: &mut Context<'_>, scope: &impl Scope) -> Poll<()> {
        if self.0 { charge(cx, scope.shared(), scope.connection()) } else { Poll::Ready(()) }
    }

    #[inline(always)]
    pub(super) fn pay(self, scope: &impl Scope) -> impl Future<Output = ()> {
        poll_fn(move |cx| self.poll_pay(cx, scope))
    }
}

/// Is pending if the task has used up its budget.
#[inline]
pub(super) fn poll_proceed(cx: &mut Context<'_>, scope: &impl Scope) -> Poll<RestoreOnPending> {
    take_unit(cx, scope.shared(), scope.connection())
}

#[inline]
fn take_unit(
    cx: &mut Context<'_>,
    shared: &Shared,
    connection: Option<ConnectionId>,
) -> Poll<RestoreOnPending> {
    let follows = !coop::has_budget_remaining() && shared.make_way(connection, cx.waker());
    let turn = if follows { Poll::Pending } else { coop::poll_proceed(cx) };
    if turn.is_pending() {
        on_refusal(cx);
    }
    turn
}

/// Takes note of an operation that has copied `len` bytes and made no system call.
#[inline(always)]
pub(super) fn count_short(len: usize) -> Debt {
    // `LocalKey::set` would not be inlined.
    OPERATIONS.with(|it| it.set(it.get().wrapping_add(1)));
    WEIGHT.with(|it| it.set(it.get().wrapping_add(LEAST_WEIGHT + len)));
    Debt::now()
}

/// Takes note of a send that waits for one pass among many. The task yields after some 170, or its peer would run dry.
/// With few links that would only cost: on the multi-thread scheduler, a yield tends to wake an idle thread.
#[inline(always)]
pub(super) fn count_in_line() -> Debt {
    count_short(BYTES_PER_UNIT - LEAST_WEIGHT)
}

/// Takes note of one that may have made a system call.
#[inline(always)]
pub(super) fn count_unit() -> Debt {
    count_short(CHARGED_FROM)
}

#[inline(never)]
fn charge(cx: &mut Context<'_>, shared: &Shared, connection: Option<ConnectionId>) -> Poll<()> {
    let operations = OPERATIONS.take() as usize;
    let (units, is_brisk) = match operations {
        ..=FEW => (operations, true),
        _ => {
            let now = Instant::now();
            let took = LAST_CHARGE.replace(Some(now)).map_or(Duration::MAX, |last| now - last);
            let bytes = WEIGHT.get().saturating_sub(LEAST_WEIGHT * operations);
            let for_time = took.div_duration_f32(TIME_PER_UNIT) as usize;
            (for_time.max(bytes / BYTES_PER_UNIT).min(operations), for_time < operations / 2)
        }
    };
    if is_brisk {
        shared.beat(operations as u32);
    }
    for _ in 0..units.max(1) {
        ready!(take_unit(cx, shared, connection)).made_progress();
    }
    WEIGHT.set(0);
    Poll::Ready(())
}

/// tokio puts the wakeup off, so a `FuturesUnordered` would go on to poll all of its futures in vain, once for
/// each budget. That is quadratic. It yields when two futures have woken themselves.
#[cold]
fn on_refusal(cx: &Context<'_>) {
    REFUSALS.set(REFUSALS.get().wrapping_add(1));
    if REFUSALS.get() % PERIOD >= PERIOD - 2 {
        cx.waker().wake_by_ref();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures::StreamExt;
    use futures::stream::FuturesUnordered;

    use super::*;
    use crate::Config;
    use crate::context::Resources;

    fn shared() -> Arc<Shared> {
        Shared::new(Arc::new(Resources::new(Config::default(), Vec::new()).unwrap()))
    }

    #[tokio::test]
    async fn a_task_that_works_between_short_operations_yields_as_if_they_were_system_calls() {
        let shared = shared();
        let refused_at = poll_fn(|cx| {
            Poll::Ready((1..10_000).find(|_| {
                std::thread::sleep(TIME_PER_UNIT);
                count_short(8).poll_pay(cx, &shared).is_pending()
            }))
        });
        assert!(matches!(refused_at.await, Some(128..=160)));
    }

    #[tokio::test]
    async fn many_futures_in_one_task_are_each_polled_a_few_times() {
        const COUNT: usize = 20_000;
        let (polls, shared) = (Cell::new(0), shared());
        let counted = |_| {
            poll_fn(|cx| {
                polls.set(polls.get() + 1);
                poll_proceed(cx, &shared).map(|turn| turn.made_progress())
            })
        };
        assert_eq!((0..COUNT).map(counted).collect::<FuturesUnordered<_>>().count().await, COUNT);
        assert!(polls.get() < 5 * COUNT, "{} polls", polls.get());
    }
}
