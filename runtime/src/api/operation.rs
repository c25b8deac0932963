//! What operations run on, and the future of one that has started.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use crate::Result;
use crate::driver::{Handle, Patience, Shared};
use crate::proto::{ConnectionId, OpId, Serial};

/// What operations run on: a worker, or one of its endpoints.
pub(super) trait Scope: Unpin {
    fn shared(&self) -> &Arc<Shared>;

    fn handle(&self) -> Option<&Arc<Handle>> {
        None
    }

    #[inline]
    fn connection(&self) -> Option<ConnectionId> {
        self.handle().map(|handle| handle.id)
    }
}

/// A scope that does not count as one of the application's handles of the worker, as a region's.
impl Scope for Arc<Shared> {
    #[inline]
    fn shared(&self) -> &Arc<Shared> {
        self
    }
}

/// Any kind of scope, for types that serve several.
pub(super) type AnyScope = Box<dyn Scope + Send + Sync>;

macro_rules! forward_scope {
    ($([$($generics:tt)*] $type:ty;)*) => {$(
        impl<$($generics)*> Scope for $type {
            #[inline]
            fn shared(&self) -> &Arc<Shared> {
                (**self).shared()
            }

            #[inline]
            fn handle(&self) -> Option<&Arc<Handle>> {
                (**self).handle()
            }
        }
    )*};
}

forward_scope! {
    [S: Scope] &S;
    [] AnyScope;
}

/// What dropping an operation's future does.
#[derive(Clone, Copy)]
enum OnDrop {
    Withdraw,
    RunOn,
    WithdrawBlocks(Serial),
}

pub(super) struct Operation<S: Scope> {
    scope: S,
    id: Option<OpId>,
    on_drop: OnDrop,
}

impl<S: Scope> Operation<S> {
    /// Dropping it takes the operation out of line, if it still stands there.
    pub(super) fn withdrawable(scope: S, id: OpId) -> Self {
        Self { scope, id: Some(id), on_drop: OnDrop::Withdraw }
    }

    /// Dropping it lets the operation run on.
    pub(super) fn committed(scope: S, id: OpId) -> Self {
        Self { scope, id: Some(id), on_drop: OnDrop::RunOn }
    }

    /// A put or get. Dropping it withdraws the blocks that have not started.
    pub(super) fn access(scope: S, id: OpId, serial: Option<Serial>) -> Self {
        Self { scope, id: Some(id), on_drop: serial.map_or(OnDrop::RunOn, OnDrop::WithdrawBlocks) }
    }

    /// Withdraws the blocks of a put or get that have not started, so that it ends with the others.
    pub(super) fn cut_short(&self) {
        if let (OnDrop::WithdrawBlocks(serial), Some(id)) = (self.on_drop, self.scope.connection())
        {
            self.scope.shared().with(|core| {
                let (connection, events) = core.engine.split(id);
                connection.withdraw_access(serial, events);
            });
        }
    }
}

impl<S: Scope> Future for Operation<S> {
    type Output = Result<u64>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let id = self.id.expect("polled after it was ready");
        let (shared, on) = (self.scope.shared(), self.scope.connection());
        let patience = &mut Patience::new();
        let outcome = loop {
            if let Some(outcome) =
                shared.with(|core| core.poll_operation(id, on, cx.waker(), patience))
            {
                break ready!(outcome);
            }
        };
        self.id = None;
        Poll::Ready(outcome)
    }
}

impl<S: Scope> Drop for Operation<S> {
    fn drop(&mut self) {
        let Some(op) = self.id else { return };
        self.scope.shared().with(|core| {
            if let Some(id) = self.scope.connection() {
                let (connection, events) = core.engine.split(id);
                match self.on_drop {
                    OnDrop::Withdraw => connection.withdraw(op, events),
                    OnDrop::RunOn => connection.abandon(op, events),
                    OnDrop::WithdrawBlocks(serial) => connection.withdraw_access(serial, events),
                }
            }
            core.waiters.detach(op, core.engine.events());
        });
    }
}

/// Like `poll_fn`. Unlike that or an async block, it is inlined wherever it is awaited. What it holds can then stay in registers.
pub(super) struct Inlined<F>(F);

#[inline(always)]
pub(super) fn inlined<T, F: FnMut(&mut Context<'_>) -> Poll<T>>(poll: F) -> Inlined<F> {
    Inlined(poll)
}

/// Nothing in it is ever pinned.
impl<F> Unpin for Inlined<F> {}

impl<T, F: FnMut(&mut Context<'_>) -> Poll<T>> Future for Inlined<F> {
    type Output = T;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        self.get_mut().0(cx)
    }
}
