//! The task that drives one endpoint, and how it paces itself.

use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use tokio::net::TcpStream;
use tokio::task::JoinHandle;

use super::lookout::Lookout;
use super::pass::{CALLS_PER_STEP, Step};
use super::{Core, Shared, Slot, slot, watchdog};
use crate::api::Facts;
use crate::protocol::{Peer, PeerId, Terms};
use crate::transport::{Link, LinkCounters};
use crate::{Endpoint, Error, ErrorKind, Result};

/// With this many messages waiting for an application that is taking them, reading more would only
/// push them out of the cache and use up the sender's credit.
const AHEAD: usize = 128;
/// Reading is put off for no longer than this, since control frames wait too.
const LONGEST_PAUSE: Duration = Duration::from_millis(1);
/// An application that did this much since the last pass has probably been made to yield.
const BUSY_FROM: u64 = 32;
/// The most steps that collect what a dead peer left behind.
const LAST_STEPS: usize = 1024;

/// Makes an endpoint of a link. `socket` is the hello's, unless that is the link.
pub(crate) fn start(
    shared: &Arc<Shared>,
    link: Box<dyn Link>,
    terms: Terms,
    facts: Facts,
    socket: Option<TcpStream>,
) -> Endpoint {
    let facts: Arc<Facts> = Arc::new(facts);
    let endpoint: Endpoint = shared.with(|core| {
        let id: PeerId = core.engine.add_peer(terms);
        if core.slots.len() <= id as usize {
            core.slots.resize_with(id as usize + 1, || None);
        }
        core.slots[id as usize] = Some(Slot {
            link: Some(link),
            facts: facts.clone(),
            handle: Weak::new(),
            failure: None,
            bursting: false,
            queued: 0,
            stirred: false,
            lookout: Lookout::default(),
            counted: LinkCounters::default(),
        });
        core.endpoint(shared, id)
    });
    let id: PeerId = endpoint.0.id;
    let watchdog: JoinHandle<()> =
        tokio::spawn(watchdog::watch(shared.clone(), id, facts.clone(), socket));
    let pace: Pace = Pace { spin: shared.config.spin(), ..Pace::default() };
    tokio::spawn(Driver { shared: shared.clone(), id, facts, watchdog, pace, cause: None }.run());
    endpoint
}

/// What follows a pass.
#[derive(PartialEq)]
enum Next {
    Sleep,
    /// Another pass, after the tasks that are ready.
    Spin,
    /// Another pass, after everything else has had a turn: tasks that yielded, and the I/O driver.
    Yield,
}

#[derive(Default)]
struct Pace {
    spin: Duration,
    spinning: bool,
    idle_since: Option<Instant>,
    idle_passes: u32,
    asleep: bool,
    taken: u64,
    /// How many messages were taken before the last pass, since the one before.
    uptake: u64,
    paused_since: Option<Instant>,
}

struct Driver {
    shared: Arc<Shared>,
    id: PeerId,
    facts: Arc<Facts>,
    watchdog: JoinHandle<()>,
    pace: Pace,
    cause: Option<Error>,
}

impl Driver {
    async fn run(mut self) {
        loop {
            let turn =
                poll_fn(|cx| match self.shared.with(|core| self.pace.pass(core, self.id, cx)) {
                    Ok(Next::Sleep) => Poll::Pending,
                    Ok(Next::Spin) => {
                        cx.waker().wake_by_ref();
                        Poll::Pending
                    }
                    Ok(Next::Yield) => Poll::Ready(None),
                    Err(cause) => Poll::Ready(Some(cause)),
                });
            self.cause = turn.await;
            if self.cause.is_some() {
                return;
            }
            tokio::task::yield_now().await;
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let id: PeerId = self.id;
        let link: Option<Box<dyn Link>> = self.shared.with(|core| {
            if self.cause.is_none() && !std::thread::panicking() {
                // The runtime is shutting down. Telling the peer what arrived lets its close succeed.
                core.engine.peer(id).begin_close();
                let _ = core.write(id);
            }
            core.count_link(id);
            slot(&mut core.slots, id).link.take()
        });
        // Only when the device has let go may buffers go back, and locks pass on.
        drop(link);
        self.watchdog.abort();
        // Not `Closed`, which a reader on another thread would take for the end of the data.
        let shutdown = || Error::new(ErrorKind::Io, "the endpoint's tokio runtime has shut down");
        let expected: bool = self.cause.is_none();
        let cause: Error = self.cause.take().unwrap_or_else(shutdown);
        let error: Error = self.shared.with(|core| {
            let error: Error = core.engine.end(id, &cause);
            core.free_slots();
            error
        });
        match expected || error.kind() == ErrorKind::Closed {
            true => tracing::debug!(peer = %self.facts.peer, "endpoint closed"),
            false => tracing::warn!(peer = %self.facts.peer, %error, "endpoint failed"),
        }
    }
}

impl Pace {
    /// An error is the endpoint's end, even an orderly one.
    fn pass(&mut self, core: &mut Core, id: PeerId, cx: &mut Context<'_>) -> Result<Next> {
        let peer: &mut Peer = core.engine.peer(id);
        peer.driver.clone_from(cx.waker());
        peer.scheduled = true;
        peer.counters.wakeups += u64::from(std::mem::take(&mut self.asleep));
        let (taken, waiting) = peer.uptake();
        let uptake: u64 = taken - std::mem::replace(&mut self.taken, taken);

        let state: &mut Slot = slot(&mut core.slots, id);
        let queued: u32 = std::mem::take(&mut state.queued);
        let stirred: bool = std::mem::take(&mut state.stirred);
        state.bursting = queued > 0;
        if let Some(cause) = state.failure.clone() {
            return Err(last_words(core, id, cx, cause));
        }

        let read: Step = match self.pauses(uptake, waiting) {
            true => Step::CutShort,
            false => {
                core.read(id, cx, CALLS_PER_STEP).inspect_err(|_| drop(core.collect(id, cx)))?
            }
        };
        let received: Step = read.max(core.collect(id, cx)?);
        let step: Step =
            received.max(core.write(id).map_err(|cause| last_words(core, id, cx, cause))?);

        // What the check has to say to the peer goes out with the next pass.
        let unsent: usize = core.engine.peer(id).outbox.len();
        core.engine.check(id)?;
        let step: Step =
            if core.engine.peer(id).outbox.len() > unsent { Step::CutShort } else { step };
        if core.engine.peer(id).wants_flush()
            && let Some(link) = core.link(id)
            && link.poll_flush(cx)?.is_ready()
            && let Some(end) = core.engine.flushed(id)
        {
            return Err(end);
        }

        let spins: bool =
            !self.spin.is_zero() && self.spins(core, id, cx.waker(), step > Step::Idle || stirred);
        Ok(if step == Step::CutShort {
            Next::Yield
        } else if spins {
            let others_wait: bool =
                received > Step::Idle || uptake + u64::from(queued) >= BUSY_FROM;
            if others_wait { Next::Yield } else { Next::Spin }
        } else {
            core.engine.peer(id).scheduled = false;
            self.asleep = true;
            Next::Sleep
        })
    }

    fn pauses(&mut self, uptake: u64, waiting: usize) -> bool {
        // Tasks that yield wake in any order, so this one may run twice between two of their turns.
        let is_taking: bool = uptake + std::mem::replace(&mut self.uptake, uptake) > 0;
        let ahead: bool = is_taking && waiting >= AHEAD;
        let pauses: bool =
            ahead && self.paused_since.get_or_insert_with(Instant::now).elapsed() < LONGEST_PAUSE;
        if !pauses {
            self.paused_since = None;
        }
        pauses
    }

    /// Whether another pass follows without a wakeup.
    fn spins(&mut self, core: &mut Core, id: PeerId, waker: &Waker, active: bool) -> bool {
        let was_spinning: bool = self.spinning;
        if active {
            (self.spinning, self.idle_since, self.idle_passes) = (true, None, 0);
        } else if self.spinning {
            // Reading the clock costs as much as a pass.
            self.idle_passes = self.idle_passes.wrapping_add(1);
            if self.idle_passes.is_multiple_of(8) {
                self.spinning =
                    self.idle_since.get_or_insert_with(Instant::now).elapsed() < self.spin;
            }
        }
        if self.spinning != was_spinning
            && let Some(link) = core.link(id)
        {
            link.set_spinning(self.spinning);
        }
        slot(&mut core.slots, id).lookout.renew(self.spinning, waker);
        // The pass after spinning stops is the one that arms the link.
        self.spinning || was_spinning
    }
}

/// Takes in what the peer sent before it went, and passes `cause` through.
#[cold]
fn last_words(core: &mut Core, id: PeerId, cx: &mut Context<'_>, cause: Error) -> Error {
    core.link(id).into_iter().for_each(|link| link.set_spinning(true));
    for _ in 0..LAST_STEPS {
        let steps: [Result<Step>; 2] = [core.read(id, cx, CALLS_PER_STEP), core.collect(id, cx)];
        match steps {
            [Ok(read), Ok(collected)] if read.max(collected) > Step::Idle => {}
            _ => break,
        }
    }
    cause
}
