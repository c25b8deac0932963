//! Operations in flight, other than receives.

use std::task::{Poll, Waker};

use slab::Slab;

use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OpId(usize);

struct Op {
    waker: Option<Waker>,
    /// How many calls of `finish` it still waits for.
    parts: u8,
    outcome: Result<u64>,
    detached: bool,
}

/// An entry stays until it has finished and its future has let go, so an id never goes stale.
#[derive(Default)]
pub(crate) struct Ops(Slab<Op>);

#[inline]
pub(super) fn remember(slot: &mut Option<Waker>, waker: &Waker) {
    match slot {
        Some(known) => known.clone_from(waker),
        None => *slot = Some(waker.clone()),
    }
}

impl Ops {
    pub(super) fn start(&mut self, parts: u8) -> OpId {
        OpId(self.0.insert(Op { waker: None, parts, outcome: Ok(0), detached: false }))
    }

    /// Finishes one part. The first error stands.
    pub(super) fn finish(&mut self, id: OpId, outcome: Result<u64>) {
        let op: &mut Op = &mut self.0[id.0];
        op.parts -= 1;
        if op.outcome.is_ok() {
            op.outcome = outcome;
        }
        if op.parts == 0 && op.detached {
            self.0.remove(id.0);
        } else if op.parts == 0
            && let Some(waker) = op.waker.take()
        {
            waker.wake();
        }
    }

    /// Once this is ready, the id is spent.
    pub(crate) fn poll(&mut self, id: OpId, waker: &Waker) -> Poll<Result<u64>> {
        let op: &mut Op = &mut self.0[id.0];
        if op.parts == 0 {
            return Poll::Ready(self.0.remove(id.0).outcome);
        }
        remember(&mut op.waker, waker);
        Poll::Pending
    }

    pub(super) fn is_detached(&self, id: OpId) -> bool {
        self.0[id.0].detached
    }

    /// Lets the operation run on unobserved. The id is spent.
    pub(crate) fn detach(&mut self, id: OpId) {
        let op: &mut Op = &mut self.0[id.0];
        (op.detached, op.waker) = (true, None);
        if op.parts == 0 {
            self.0.remove(id.0);
        }
    }

    #[cfg(any(test, fuzzing))]
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }
}
