//! When a link is read, when it spins and when it sleeps.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::proto::{ConnectionId, Id};

/// The most passes before other tasks have a turn.
pub(super) const PASSES_PER_TURN: usize = 32;
/// With this many messages waiting for an application that is taking them, reading more would only
/// push them out of the cache and use up the sender's credit.
pub(super) const AHEAD: usize = 128;
/// An application that did this much since the last pass has probably been made to yield.
pub(super) const BUSY_FROM: u64 = 32;
/// With this many, it is in a burst, and its link is left unarmed.
pub(super) const BURST_FROM: u64 = 8;
/// Reading is put off for no longer than this, since control frames wait too.
const LONGEST_PAUSE: Duration = Duration::from_millis(1);
/// The longest that futures poll a link themselves between two of its passes.
const LONGEST_BUSY_POLL: Duration = Duration::from_micros(100);

/// The time since a fixed moment. Unlike tokio's clock, it is the same on every thread.
pub(super) fn uptime() -> Duration {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed()
}

#[derive(Default)]
pub(super) struct Pace {
    spin: Duration,
    spinning: bool,
    idle_since: Option<Instant>,
    idle_passes: u32,
    /// How many messages the application had taken at the last pass, and since the pass before.
    taken: u64,
    taken_lately: u64,
    paused_since: Option<Instant>,
    /// Whether futures may still poll the link themselves. Each pass renews this while spinning.
    may_busy_poll: bool,
    busy_polls: u32,
    busy_since: Option<Instant>,
}

impl Pace {
    pub(super) fn new(spin: Duration) -> Self {
        Self { spin, ..Self::default() }
    }

    #[inline]
    pub(super) fn is_spinning(&self) -> bool {
        self.spinning
    }

    /// How many messages the application has taken since the last pass.
    #[inline]
    pub(super) fn taken_lately(&self) -> u64 {
        self.taken_lately
    }

    /// Begins a pass, and returns whether it skips reading to let the application catch up. A busy one is also left
    /// the messages that it can take where they lie, if the link `shows_bytes`.
    #[inline]
    pub(super) fn pauses(
        &mut self,
        taken: u64,
        waiting: usize,
        shows_bytes: impl FnOnce() -> bool,
    ) -> bool {
        let lately = taken - std::mem::replace(&mut self.taken, taken);
        // Tasks that yield wake in any order, so two passes may run between two of their turns.
        let taking = lately + std::mem::replace(&mut self.taken_lately, lately);
        let pauses = (taking > 0 && waiting >= AHEAD || taking >= BUSY_FROM && shows_bytes())
            && self.paused_since.get_or_insert_with(Instant::now).elapsed() < LONGEST_PAUSE;
        if !pauses {
            self.paused_since = None;
        }
        pauses
    }

    /// Ends a pass. The link spins from any activity until it has been idle for the `spin` setting.
    #[inline]
    pub(super) fn end_pass(&mut self, active: bool) {
        if active && !self.spin.is_zero() {
            (self.spinning, self.idle_since, self.idle_passes) = (true, None, 0);
        } else if self.spinning {
            // Reading the clock costs as much as a pass.
            self.idle_passes = self.idle_passes.wrapping_add(1);
            if self.idle_passes.is_multiple_of(8) {
                self.spinning =
                    self.idle_since.get_or_insert_with(Instant::now).elapsed() < self.spin;
            }
        }
        (self.may_busy_poll, self.busy_since) = (self.spinning, None);
    }

    /// Whether a future may poll the link once more.
    #[inline]
    pub(super) fn allows_busy_poll(&mut self) -> bool {
        self.busy_polls = self.busy_polls.wrapping_add(1);
        // Reading the clock costs more than a poll.
        if self.may_busy_poll && self.busy_polls.is_multiple_of(8) {
            self.may_busy_poll =
                self.busy_since.get_or_insert_with(Instant::now).elapsed() <= LONGEST_BUSY_POLL;
        }
        self.may_busy_poll
    }
}

/// Knows which of a worker's links spins, if only one does.
#[derive(Default)]
pub(super) struct Spinning {
    count: usize,
    /// The exclusive or of their ids.
    ids: usize,
}

impl Spinning {
    #[inline]
    pub(super) fn update(&mut self, id: ConnectionId, before: bool, now: bool) {
        if before != now {
            self.count = if now { self.count + 1 } else { self.count - 1 };
            self.ids ^= id.index();
        }
    }

    /// The link at which a future may look: its endpoint's, or for one on the worker the only link that spins.
    #[inline(always)]
    pub(super) fn link_for(&self, source: Option<ConnectionId>) -> Option<ConnectionId> {
        source.or_else(|| (self.count == 1).then(|| ConnectionId::from_index(self.ids)))
    }
}

/// How much more polling of links one poll of a future may do. A driver on another thread keeps renewing the
/// link's own allowance, so without this a future could hold its thread for as long as bytes came.
pub(crate) struct Patience(u32);

impl Patience {
    #[inline(always)]
    pub(crate) fn new() -> Self {
        Self(1024)
    }

    #[inline(always)]
    pub(super) fn is_spent(&self) -> bool {
        self.0 == 0
    }

    /// A read may have moved a megabyte, so it counts for many polls in vain.
    #[inline(always)]
    pub(super) fn spend(&mut self, has_read: bool) {
        self.0 = self.0.saturating_sub(if has_read { 128 } else { 1 });
    }
}
