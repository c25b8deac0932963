//! Decides how many operations a connection starts, and when it stops.
//!
//! The window is the number of operations that may be in flight, and it never exceeds the depth.
//! Unless it is fixed, it is resized to what the link has recently delivered in a fraction of the
//! run, so that a timed run ends on time however slow the link is. The clock is read once for each
//! batch of operations.

use std::time::{Duration, Instant};

use super::meter::Meter;
use super::sync::RoundSync;
use crate::plan::Limit;

/// The bounds on how long a full window takes to drain.
const MIN_DRAIN: Duration = Duration::from_millis(40);
const MAX_DRAIN: Duration = Duration::from_millis(250);
/// How long a connection that waits for its rate limit may overlook an interrupt.
const MAX_PAUSE: Duration = Duration::from_millis(50);

/// The limits that the warm-up and the measured run have in common.
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub(super) depth: u64,
    pub(super) round_trip: Duration,
    /// Operations start in multiples of this, which is at most `depth`.
    pub(super) group: u64,
    /// The most operations to start in a second.
    pub(super) rate: Option<f64>,
}

pub(super) struct Pacer<'a> {
    /// The operations started, and those of them that are known to be delivered or lost.
    started: u64,
    completed: u64,
    /// The value of `started` at which the run ends.
    last: u64,
    began: Instant,
    deadline: Option<Instant>,
    bounds: Bounds,
    window: u64,
    /// Whether this is a warm-up whose window has at least doubled each time that it was sized.
    growing: bool,
    /// How long a full window should take to drain, unless the window is fixed.
    drain: Option<Duration>,
    /// When the window was last sized, and `completed` then.
    sized: (Instant, u64),
    sync: &'a RoundSync,
    meter: &'a Meter,
}

impl<'a> Pacer<'a> {
    /// A warm-up lasts `time`, and longer while its window is still growing.
    pub(super) fn warm_up(
        bounds: Bounds,
        time: Duration,
        sync: &'a RoundSync,
        meter: &'a Meter,
    ) -> Self {
        let window = bounds.depth.min(2);
        let pacer = Self::new(bounds, window, Limit::Time(time), sync, meter);
        Self { growing: window < bounds.depth && bounds.rate.is_none(), ..pacer }
    }

    /// The pacer of the run after this one. It starts with the window that this one found.
    pub(super) fn next_run(self, limit: Limit, fixed: bool, meter: &'a Meter) -> Self {
        let next = Self::new(self.bounds, self.window, limit, self.sync, meter);
        if fixed { Self { window: self.bounds.depth, drain: None, ..next } } else { next }
    }

    fn new(
        bounds: Bounds,
        window: u64,
        limit: Limit,
        sync: &'a RoundSync,
        meter: &'a Meter,
    ) -> Self {
        let now = meter.begin();
        let (last, deadline, drain) = match limit {
            Limit::Count(count) => (count, None, MAX_DRAIN),
            Limit::Time(time) => (u64::MAX, Some(now + time), time / 10),
            Limit::Never { interval } => (u64::MAX, None, interval / 10),
        };
        // A window that drains in less than a round trip would leave a long link idle.
        let drain = drain.clamp(MIN_DRAIN, MAX_DRAIN).max(4 * bounds.round_trip);
        Self {
            started: 0,
            completed: 0,
            last,
            began: now,
            deadline,
            bounds,
            window,
            growing: false,
            drain: Some(drain),
            sized: (now, 0),
            sync,
            meter,
        }
    }

    pub(super) fn started(&self) -> u64 {
        self.started
    }

    pub(super) fn in_flight(&self) -> u64 {
        self.started - self.completed
    }

    /// How many operations to complete between two readings of the clock.
    pub(super) fn batch_len(&self) -> u64 {
        self.window.div_ceil(4).next_multiple_of(self.bounds.group)
    }

    /// Starts as many operations as the window has room for, up to `most`.
    #[inline]
    pub(super) fn take(&mut self, most: u64) -> u64 {
        let (group, left) = (self.bounds.group, self.last - self.started);
        let room = self.window.max(group).saturating_sub(self.in_flight());
        let mut count = most.min(room).min(left);
        if let Some(rate) = self.bounds.rate {
            let earned = (self.began.elapsed().as_secs_f64() * rate) as u64;
            count = count.min(earned.saturating_sub(self.started));
        }
        if group > 1 && count < left {
            count -= count % group;
        }
        self.started += count;
        count
    }

    /// Waits a while for the rate limit to allow more. Returns false if the run is over.
    pub(super) async fn pause(&mut self) -> bool {
        let Some(rate) = self.bounds.rate else { return false };
        let next = self.last.min(self.started + self.bounds.group);
        let wait = next as f64 / rate - self.began.elapsed().as_secs_f64();
        if next > self.started && wait > 0.0 {
            tokio::time::sleep(Duration::from_secs_f64(wait.min(MAX_PAUSE.as_secs_f64()))).await;
        }
        self.stop_if_due(Instant::now());
        self.started < self.last
    }

    /// Counts operations as complete without reading the clock. [`report`](Self::report) them later.
    #[inline]
    pub(super) fn complete(&mut self, count: u64) {
        self.completed += count;
    }

    /// Publishes the progress so far, of which `lost` operations did not arrive.
    pub(super) fn report(&mut self, lost: u64) {
        let now = Instant::now();
        self.meter.progress(self.completed - lost, lost, now);
        let (then, before) = self.sized;
        let (count, took) = (self.completed - before, now - then);
        if let Some(drain) = self.drain
            && (count >= self.window || took >= drain)
        {
            let fitting = (count as f64 * drain.div_duration_f64(took)) as u64;
            self.growing &= fitting >= 2 * self.window && self.window < self.bounds.depth;
            self.window = fitting.min(4 * self.window).max(2).min(self.bounds.depth);
            self.sized = (now, self.completed);
        }
        self.stop_if_due(now);
    }

    /// Completes the one operation in flight, and records the time since `start` divided by `legs`.
    /// A round trip that is reported as a one-way latency has two legs.
    #[inline]
    pub(super) fn complete_timed(&mut self, start: Instant, legs: u32) {
        let now = Instant::now();
        self.completed += 1;
        self.record(now - start, legs, now);
    }

    /// Records the time of an operation that has been counted as complete.
    #[inline]
    pub(super) fn record(&mut self, time: Duration, legs: u32, now: Instant) {
        self.meter.sample(time / legs, now);
        self.stop_if_due(now);
    }

    /// Counts the one operation in flight as lost.
    pub(super) fn complete_lost(&mut self) {
        self.completed += 1;
        self.meter.record_loss();
        self.stop_if_due(Instant::now());
    }

    pub(super) fn meter(&self) -> &'a Meter {
        self.meter
    }

    /// Starts nothing more.
    pub(super) fn stop(&mut self) {
        self.last = self.started;
    }

    #[inline]
    fn stop_if_due(&mut self, now: Instant) {
        let due = !self.growing && self.deadline.is_some_and(|deadline| now >= deadline);
        if due || self.sync.is_stopped() {
            self.stop();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn no_delay(depth: u64) -> Bounds {
        Bounds { depth, round_trip: Duration::ZERO, group: 1, rate: None }
    }

    #[test]
    fn a_warm_up_opens_the_window_of_a_long_link() {
        let (sync, meter) = (RoundSync::default(), Meter::default());
        let bounds = Bounds { round_trip: Duration::from_secs(1), ..no_delay(5000) };
        let mut pacer = Pacer::warm_up(bounds, Duration::ZERO, &sync, &meter);
        while pacer.take(u64::MAX) > 0 {
            pacer.sized.0 -= bounds.round_trip;
            pacer.complete(pacer.in_flight());
            pacer.report(0);
        }
        assert_eq!(pacer.window, 5000);
    }

    #[test]
    fn a_counted_run_starts_its_count_within_its_depth() {
        let (sync, meter) = (RoundSync::default(), Meter::default());
        for (depth, fixed) in [(1, false), (7, true), (64, false)] {
            let warm_up = Pacer::warm_up(no_delay(depth), Duration::ZERO, &sync, &meter);
            let mut pacer = warm_up.next_run(Limit::Count(1000), fixed, &meter);
            while pacer.take(u64::MAX) > 0 {
                assert!(pacer.in_flight() <= depth);
                assert!(!fixed || pacer.in_flight() == depth || pacer.started() == 1000);
                pacer.complete(pacer.in_flight());
                pacer.report(0);
            }
            assert_eq!(pacer.started(), 1000);
        }
    }

    #[test]
    fn operations_start_in_whole_groups_until_the_last() {
        let (sync, meter) = (RoundSync::default(), Meter::default());
        let bounds = Bounds { group: 16, ..no_delay(40) };
        let mut pacer = Pacer::new(bounds, 40, Limit::Count(50), &sync, &meter);
        assert_eq!(pacer.take(u64::MAX), 32);
        pacer.complete(7);
        assert_eq!(pacer.take(u64::MAX), 0);
        pacer.complete(1);
        assert_eq!(pacer.take(u64::MAX), 16);
        pacer.complete(2);
        assert_eq!(pacer.take(u64::MAX), 2);
    }

    #[test]
    fn the_window_shrinks_to_what_a_slow_link_delivers() {
        let (sync, meter) = (RoundSync::default(), Meter::default());
        let mut pacer = Pacer::new(no_delay(1000), 1000, Limit::Count(5000), &sync, &meter);
        assert_eq!(pacer.take(u64::MAX), 1000);
        pacer.sized.0 -= Duration::from_secs(1);
        pacer.complete(100);
        pacer.report(0);
        assert!(pacer.window <= 25, "{}", pacer.window);
        assert_eq!(pacer.take(1), 0);
    }
}
