//! Takes part in tokio's cooperative scheduling.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tokio::task::coop::{self, RestoreOnPending};

use super::operation::Scope;

/// Two refusals in every so many wake their futures at once.
const PERIOD: u32 = 256;

/// tokio's budget is meant for system calls. Operations that only copy share a unit of it until they have moved
/// this many bytes, and each counts for some bytes more.
const BYTES_PER_UNIT: usize = 8192;
const BYTES_PER_OPERATION: usize = 256;
/// If the application works between them, they take a unit for each such time, up to one each.
const TIME_PER_UNIT: Duration = Duration::from_micros(4);
/// So few take one each, which is cheaper than a look at the clock.
const FEW: u32 = 4;

/// The operations on this thread for which no task has been charged yet.
struct Uncharged {
    operations: Cell<u32>,
    bytes: Cell<usize>,
    since: Cell<Option<Instant>>,
}

thread_local! {
    static UNCHARGED: Uncharged =
        const { Uncharged { operations: Cell::new(0), bytes: Cell::new(0), since: Cell::new(None) } };
    static REFUSALS: Cell<u32> = const { Cell::new(0) };
}

/// Is pending if the task has used up its budget.
#[inline]
pub(super) fn poll_proceed(cx: &mut Context<'_>, scope: &impl Scope) -> Poll<RestoreOnPending> {
    let follows =
        !coop::has_budget_remaining() && scope.shared().make_way(scope.connection(), cx.waker());
    let turn = if follows { Poll::Pending } else { coop::poll_proceed(cx) };
    if turn.is_pending() {
        on_refusal(cx);
    }
    turn
}

/// Takes note of an operation that has copied `len` bytes and made no system call.
#[inline(always)]
pub(super) fn count_short(len: usize) {
    UNCHARGED.with(|it| {
        it.operations.set(it.operations.get().wrapping_add(1));
        it.bytes.set(it.bytes.get().saturating_add(BYTES_PER_OPERATION + len));
    });
}

/// Takes note of one that may have made a system call.
#[inline(always)]
pub(super) fn count_unit() {
    count_short(BYTES_PER_UNIT);
}

/// Charges the operations that have been counted, and is pending if the task has no budget for them.
#[inline(always)]
pub(super) fn poll_charge(cx: &mut Context<'_>, scope: &impl Scope) -> Poll<()> {
    if is_paid_up() { Poll::Ready(()) } else { charge(cx, scope) }
}

/// Whether too little has been counted to be charged.
#[inline(always)]
pub(super) fn is_paid_up() -> bool {
    UNCHARGED.with(|it| it.bytes.get()) < BYTES_PER_UNIT
}

#[inline(always)]
pub(super) fn charged(scope: &impl Scope) -> impl Future<Output = ()> {
    poll_fn(|cx| poll_charge(cx, scope))
}

#[inline(never)]
fn charge(cx: &mut Context<'_>, scope: &impl Scope) -> Poll<()> {
    if tokio::task::try_id().is_none() {
        scope.shared().pulse.beat();
    }
    UNCHARGED.with(|it| {
        let units = match it.operations.take() {
            operations @ ..=FEW => operations,
            operations => {
                let now = Instant::now();
                let took = it.since.replace(Some(now)).map_or(Duration::MAX, |since| now - since);
                (took.div_duration_f32(TIME_PER_UNIT) as u32).min(operations)
            }
        };
        for _ in 0..units.max(1) {
            ready!(poll_proceed(cx, scope)).made_progress();
        }
        it.bytes.set(0);
        Poll::Ready(())
    })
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
    use crate::driver::Shared;

    fn shared() -> Arc<Shared> {
        Shared::new(Arc::new(Resources::new(Config::default(), Vec::new()).unwrap()))
    }

    #[tokio::test]
    async fn a_task_that_works_between_short_operations_yields_as_if_they_were_system_calls() {
        let shared = shared();
        let refused_at = poll_fn(|cx| {
            Poll::Ready((1..10_000).find(|_| {
                std::thread::sleep(TIME_PER_UNIT);
                count_short(8);
                poll_charge(cx, &shared).is_pending()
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
