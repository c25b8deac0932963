//! Decides how many operations a connection starts, and when it stops.
//!
//! The clock is read once for each batch. Unless it is fixed, the window holds no more than the
//! link has lately delivered in a moment, so a timed run ends on time however slow the link is.

use std::time::{Duration, Instant};

use super::Cues;
use super::meter::Meter;
use crate::session::plan::Limit;

/// The bounds on how long a full window takes to drain.
const SHORTEST_DRAIN: Duration = Duration::from_millis(40);
const LONGEST_DRAIN: Duration = Duration::from_millis(250);

/// What holds for every run on a connection.
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub(super) depth: u64,
    pub(super) round_trip: Duration,
}

pub(super) struct Pace<'a> {
    /// The operations started, and those of them that are known to be delivered or lost.
    started: u64,
    settled: u64,
    /// The value of `started` at which the run ends.
    last: u64,
    deadline: Option<Instant>,
    bounds: Bounds,
    window: u64,
    /// Whether this is a warm-up whose window has at least doubled each time that it was sized.
    opening: bool,
    /// How long a full window should take to drain, unless the window is fixed.
    drain: Option<Duration>,
    /// When the window was last sized, and `settled` then.
    sized: (Instant, u64),
    cues: &'a Cues,
    meter: &'a Meter,
}

impl<'a> Pace<'a> {
    /// A warm-up lasts `time`, and longer while its window is still opening.
    pub(super) fn warm_up(
        bounds: Bounds,
        time: Duration,
        cues: &'a Cues,
        meter: &'a Meter,
    ) -> Self {
        let window: u64 = bounds.depth.min(2);
        let pace: Self = Self::new(bounds, window, Limit::Time(time), cues, meter);
        Self { opening: window < bounds.depth, ..pace }
    }

    /// The pace of the measured run. It starts with the window that the warm-up found.
    pub(super) fn then(self, limit: Limit, fixed: bool, meter: &'a Meter) -> Self {
        let next: Self = Self::new(self.bounds, self.window, limit, self.cues, meter);
        if fixed { Self { window: self.bounds.depth, drain: None, ..next } } else { next }
    }

    fn new(bounds: Bounds, window: u64, limit: Limit, cues: &'a Cues, meter: &'a Meter) -> Self {
        let now: Instant = meter.begin();
        let (last, deadline, drain) = match limit {
            Limit::Count(count) => (count, None, LONGEST_DRAIN),
            Limit::Time(time) => (u64::MAX, Some(now + time), time / 10),
            Limit::Never { interval } => (u64::MAX, None, interval / 10),
        };
        // A window that drains in less than a round trip would leave a long link idle.
        let drain: Duration = drain.clamp(SHORTEST_DRAIN, LONGEST_DRAIN).max(4 * bounds.round_trip);
        Self {
            started: 0,
            settled: 0,
            last,
            deadline,
            bounds,
            window,
            opening: false,
            drain: Some(drain),
            sized: (now, 0),
            cues,
            meter,
        }
    }

    pub(super) fn started(&self) -> u64 {
        self.started
    }

    pub(super) fn in_flight(&self) -> u64 {
        self.started - self.settled
    }

    /// The operations between two looks at the clock.
    pub(super) fn stride(&self) -> u64 {
        self.window.div_ceil(4)
    }

    /// Starts as many operations as the window has room for, up to `most`.
    #[inline]
    pub(super) fn take(&mut self, most: u64) -> u64 {
        let room: u64 = self.window.saturating_sub(self.in_flight());
        let count: u64 = most.min(room).min(self.last - self.started);
        self.started += count;
        count
    }

    /// Counts an operation as done, without a look at the clock. [`report`](Self::report) it later.
    #[inline]
    pub(super) fn settle(&mut self, count: u64) {
        self.settled += count;
    }

    /// Publishes the progress so far, of which `lost` operations did not arrive.
    pub(super) fn report(&mut self, lost: u64) {
        let now: Instant = Instant::now();
        self.meter.progress(self.settled - lost, lost, now);
        let (then, before) = self.sized;
        let (count, took) = (self.settled - before, now - then);
        if let Some(drain) = self.drain
            && (count >= self.window || took >= drain)
        {
            let fitting: u64 = (count as f64 * drain.div_duration_f64(took)) as u64;
            self.opening &= fitting >= 2 * self.window && self.window < self.bounds.depth;
            self.window = fitting.min(4 * self.window).max(2).min(self.bounds.depth);
            self.sized = (now, self.settled);
        }
        self.look(now);
    }

    /// Settles the one operation in flight, which began at `start` and crossed the link `legs`
    /// times for each crossing that is reported.
    #[inline]
    pub(super) fn timed(&mut self, start: Instant, legs: u32) {
        let now: Instant = Instant::now();
        self.settled += 1;
        self.meter.sample((now - start) / legs, now);
        self.look(now);
    }

    /// Settles the one operation in flight as lost.
    pub(super) fn missed(&mut self) {
        self.settled += 1;
        self.meter.miss();
        self.look(Instant::now());
    }

    pub(super) fn meter(&self) -> &'a Meter {
        self.meter
    }

    /// Starts nothing more.
    pub(super) fn stop(&mut self) {
        self.last = self.started;
    }

    #[inline]
    fn look(&mut self, now: Instant) {
        let due: bool = !self.opening && self.deadline.is_some_and(|deadline| now >= deadline);
        if due || self.cues.is_stopped() {
            self.stop();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn near(depth: u64) -> Bounds {
        Bounds { depth, round_trip: Duration::ZERO }
    }

    #[test]
    fn a_warm_up_opens_the_window_of_a_long_link() {
        let (cues, meter) = (Cues::default(), Meter::default());
        let bounds = Bounds { depth: 5000, round_trip: Duration::from_secs(1) };
        let mut pace = Pace::warm_up(bounds, Duration::ZERO, &cues, &meter);
        while pace.take(u64::MAX) > 0 {
            pace.sized.0 -= bounds.round_trip;
            pace.settle(pace.in_flight());
            pace.report(0);
        }
        assert_eq!(pace.window, 5000);
    }

    #[test]
    fn a_counted_run_starts_its_count_within_its_depth() {
        let (cues, meter) = (Cues::default(), Meter::default());
        for (depth, fixed) in [(1, false), (7, true), (64, false)] {
            let warm_up = Pace::warm_up(near(depth), Duration::ZERO, &cues, &meter);
            let mut pace = warm_up.then(Limit::Count(1000), fixed, &meter);
            while pace.take(u64::MAX) > 0 {
                assert!(pace.in_flight() <= depth);
                assert!(!fixed || pace.in_flight() == depth || pace.started() == 1000);
                pace.settle(pace.in_flight());
                pace.report(0);
            }
            assert_eq!(pace.started(), 1000);
        }
    }

    #[test]
    fn the_window_shrinks_to_what_a_slow_link_delivers() {
        let (cues, meter) = (Cues::default(), Meter::default());
        let mut pace = Pace::new(near(1000), 1000, Limit::Count(5000), &cues, &meter);
        assert_eq!(pace.take(u64::MAX), 1000);
        pace.sized.0 -= Duration::from_secs(1);
        pace.settle(100);
        pace.report(0);
        assert!(pace.window <= 25, "{}", pace.window);
        assert_eq!(pace.take(1), 0);
    }
}
