//! The box of the message that a thread dropped last, with its buffer if that is short. The next message takes it over.
//!
//! Cloning and dropping a message's endpoint are two atomic operations, so in a long run of messages the box keeps that
//! too. It lets go when the task has yielded, or when this thread drops the last other handle. An endpoint that is
//! dropped therefore still closes.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use crate::Endpoint;
use crate::proto::Delivery;

thread_local! {
    static SPARE: Cell<Option<Box<Contents>>> = const { Cell::new(None) };
    /// The messages that this thread has taken without a wait, up to [`LONG_RUN`].
    static RUN: Cell<u32> = const { Cell::new(0) };
}

/// From this many messages in a row on, the spare keeps its endpoint.
const LONG_RUN: u32 = 32;

#[derive(Default)]
pub(super) struct Contents {
    pub(super) delivery: Delivery,
    pub(super) source: Option<Endpoint>,
}

/// The spare box, or a new one. It may have an earlier message's contents.
#[inline(always)]
pub(super) fn take() -> Box<Contents> {
    match SPARE.try_with(Cell::take) {
        Ok(Some(spare)) => spare,
        _ => Box::default(),
    }
}

/// Makes `contents` the spare.
#[inline(never)]
pub(super) fn keep(mut contents: Box<Contents>) {
    contents.delivery.payload.keep_only_if_short();
    let is_shared = |source: &Endpoint| Arc::strong_count(&source.0) > 1;
    if RUN.get() < LONG_RUN || !contents.source.as_ref().is_some_and(is_shared) {
        contents.source = None;
    }
    // A thread that is exiting keeps none.
    let mut other = ManuallyDrop::new(Some(contents));
    let _ = SPARE.try_with(|spare| other = ManuallyDrop::new(spare.replace(other.take())));
    if let Some(other) = other.take() {
        discard(other);
    }
}

#[cold]
fn discard(_: Box<Contents>) {}

/// A run lasts for as long as this lives.
struct Run;

impl Wake for Run {
    fn wake(self: Arc<Self>) {}
}

impl Drop for Run {
    fn drop(&mut self) {
        RUN.set(0);
        release_spare_source(|_| true);
    }
}

/// Counts a message that was taken without a wait.
#[inline(always)]
pub(super) fn extend_run() {
    if RUN.get() < LONG_RUN {
        count_towards_run();
    }
}

#[inline(never)]
fn count_towards_run() {
    RUN.set(RUN.get() + 1);
    if RUN.get() == LONG_RUN {
        // tokio holds this waker until the thread's tasks have yielded. Outside its scheduler, it holds none.
        let waker = Waker::from(Arc::new(Run));
        let _ = pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(&waker));
    }
}

/// Takes note of a wait. A long run goes on until the task has yielded.
#[inline(always)]
pub(super) fn break_run() {
    RUN.with(|run| run.set(run.get() / LONG_RUN * LONG_RUN));
}

fn release_spare_source(is_due: impl FnOnce(&mut Endpoint) -> bool) {
    // A thread that is exiting has no spare.
    let _ = SPARE.try_with(|spare| {
        let mut contents = spare.take();
        let source = contents.as_mut().and_then(|it| it.source.take_if(is_due));
        spare.set(contents);
        source
    });
}

impl Drop for Endpoint {
    #[inline]
    fn drop(&mut self) {
        if Arc::strong_count(&self.0) == 2 && RUN.get() == LONG_RUN {
            release_spare_source(|source| Arc::ptr_eq(&source.0, &self.0));
        }
    }
}
