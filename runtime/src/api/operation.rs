//! The future of an operation that the engine has started.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use crate::driver::Shared;
use crate::protocol::{Engine, OpId, Ops, Peer, PeerId};
use crate::{Endpoint, Result, Worker};

/// What operations run on: a worker, or one of its endpoints.
pub(super) trait Scope: Unpin {
    fn shared(&self) -> &Arc<Shared>;

    fn endpoint(&self) -> Option<&Endpoint> {
        None
    }

    #[inline]
    fn peer(&self) -> Option<PeerId> {
        self.endpoint().map(|endpoint| endpoint.0.id)
    }
}

impl Scope for Worker {
    #[inline]
    fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }
}

impl Scope for Endpoint {
    #[inline]
    fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }

    #[inline]
    fn endpoint(&self) -> Option<&Endpoint> {
        Some(self)
    }
}

/// Either kind of scope, for types that serve both.
#[derive(Clone)]
pub(super) enum AnyScope {
    Worker(Worker),
    Endpoint(Endpoint),
    /// A region's, which does not keep its worker's handle.
    Shared(Arc<Shared>),
}

impl Scope for AnyScope {
    #[inline]
    fn shared(&self) -> &Arc<Shared> {
        match self {
            Self::Worker(worker) => worker.shared(),
            Self::Endpoint(endpoint) => endpoint.shared(),
            Self::Shared(shared) => shared,
        }
    }

    #[inline]
    fn endpoint(&self) -> Option<&Endpoint> {
        if let Self::Endpoint(endpoint) = self { Some(endpoint) } else { None }
    }
}

impl<S: Scope> Scope for &S {
    #[inline]
    fn shared(&self) -> &Arc<Shared> {
        S::shared(self)
    }

    #[inline]
    fn endpoint(&self) -> Option<&Endpoint> {
        S::endpoint(self)
    }
}

impl Endpoint {
    /// Starts something on this endpoint's peer, and gets it on its way.
    pub(super) fn start<T>(
        &self,
        start: impl FnOnce(&mut Peer, &mut Ops) -> Result<T>,
    ) -> Result<T> {
        self.shared().with(|core| {
            let Engine { peers, ops, .. } = &mut core.engine;
            let started: T = start(&mut peers[self.0.id as usize], ops)?;
            core.dispatch(self.0.id);
            Ok(started)
        })
    }
}

pub(super) struct Operation<S: Scope> {
    scope: S,
    id: Option<OpId>,
    withdraws: bool,
}

impl<S: Scope> Operation<S> {
    /// Dropping it takes the operation out of line, if it still stands there.
    pub(super) fn withdrawable(scope: S, id: OpId) -> Self {
        Self { scope, id: Some(id), withdraws: true }
    }

    /// Dropping it lets the operation run on.
    pub(super) fn committed(scope: S, id: OpId) -> Self {
        Self { scope, id: Some(id), withdraws: false }
    }
}

impl<S: Scope> Future for Operation<S> {
    type Output = Result<u64>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let id: OpId = self.id.expect("polled after it was ready");
        let outcome: Result<u64> =
            ready!(self.scope.shared().with(|core| core.engine.ops.poll(id, cx.waker())));
        self.id = None;
        Poll::Ready(outcome)
    }
}

impl<S: Scope> Drop for Operation<S> {
    fn drop(&mut self) {
        let Some(id) = self.id else { return };
        let peer: Option<PeerId> = self.scope.peer().filter(|_| self.withdraws);
        self.scope.shared().on_drop(move |core| {
            let Engine { peers, ops, .. } = &mut core.engine;
            if let Some(peer) = peer {
                peers[peer as usize].withdraw(id, ops);
            }
            ops.detach(id);
        });
    }
}
