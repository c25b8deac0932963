//! Carries each connection's progress from its thread to the one that reports.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use crate::report::measurement::{Latency, Tally};

#[derive(Clone, Copy)]
struct Progress {
    began: Instant,
    /// When the last delivery was known.
    at: Instant,
    delivered: u64,
    lost: u64,
}

#[derive(Default)]
struct Readings {
    progress: Option<Progress>,
    /// The latencies that the reporter has not taken yet.
    times: Option<Times>,
}

/// Latencies in nanoseconds. The extremes and the mean are exact, and the rest within 0.1%.
struct Times {
    histogram: Histogram<u64>,
    least: u64,
    most: u64,
    sum: u128,
}

impl Default for Times {
    fn default() -> Self {
        let histogram: Histogram<u64> = Histogram::new(3).expect("3 digits are in range");
        Self { histogram, least: u64::MAX, most: 0, sum: 0 }
    }
}

impl Times {
    fn record(&mut self, time: u64) {
        self.histogram.record(time).expect("the histogram grows");
        (self.least, self.most) = (self.least.min(time), self.most.max(time));
        self.sum += u128::from(time);
    }

    fn add(&mut self, other: &Self) {
        self.histogram.add(&other.histogram).expect("the histogram grows");
        (self.least, self.most) = (self.least.min(other.least), self.most.max(other.most));
        self.sum += other.sum;
    }

    fn summary(&self) -> Option<Latency> {
        let histogram: &Histogram<u64> = Some(&self.histogram).filter(|it| !it.is_empty())?;
        let quantile = |share: f64| {
            histogram.value_at_quantile(share).clamp(self.least, self.most) as f64 / 1e3
        };
        Some(Latency {
            min_us: self.least as f64 / 1e3,
            max_us: self.most as f64 / 1e3,
            median_us: quantile(0.5),
            mean_us: self.sum as f64 / histogram.len() as f64 / 1e3,
            stdev_us: histogram.stdev() / 1e3,
            p99_us: quantile(0.99),
            p999_us: quantile(0.999),
        })
    }
}

/// What one initiator has achieved.
#[derive(Clone, Default)]
pub(crate) struct Meter(Arc<Mutex<Readings>>);

impl Meter {
    fn readings(&self) -> MutexGuard<'_, Readings> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn update(&self, change: impl FnOnce(&mut Progress)) {
        self.readings().progress.as_mut().map(change);
    }

    pub(super) fn begin(&self) -> Instant {
        let now: Instant = Instant::now();
        self.readings().progress = Some(Progress { began: now, at: now, delivered: 0, lost: 0 });
        now
    }

    pub(super) fn progress(&self, delivered: u64, lost: u64, at: Instant) {
        self.update(|progress| *progress = Progress { at, delivered, lost, ..*progress });
    }

    pub(super) fn sample(&self, time: Duration, at: Instant) {
        let mut readings = self.readings();
        readings.times.get_or_insert_default().record(time.as_nanos() as u64);
        if let Some(progress) = &mut readings.progress {
            (progress.delivered, progress.at) = (progress.delivered + 1, at);
        }
    }

    pub(super) fn miss(&self) {
        self.update(|progress| (progress.lost, progress.at) = (progress.lost + 1, Instant::now()));
    }

    /// Takes back a miss: the datagram was only late.
    pub(super) fn found(&self) {
        self.update(|progress| progress.lost -= 1);
    }

    /// Corrects the counts for datagrams that came after the last report. The time stays.
    pub(super) fn recount(&self, delivered: u64, lost: u64) {
        self.update(|progress| *progress = Progress { delivered, lost, ..*progress });
    }
}

/// One meter, and what it read when the present stretch and interval began.
struct Watched {
    meter: Meter,
    stretch: Option<Progress>,
    interval: Option<Progress>,
}

/// The meters of a round.
#[derive(Default)]
pub(crate) struct Meters {
    watched: Vec<Watched>,
    /// The best rate of a stretch, in this interval and overall.
    interval_peak: f64,
    peak: f64,
    interval_began: Option<Instant>,
    times: Times,
}

impl Progress {
    fn outset(self) -> Self {
        Self { at: self.began, delivered: 0, lost: 0, ..self }
    }
}

impl Meters {
    pub(crate) fn add(&mut self) -> Meter {
        let meter: Meter = Meter::default();
        self.watched.push(Watched { meter: meter.clone(), stretch: None, interval: None });
        meter
    }

    pub(crate) fn len(&self) -> usize {
        self.watched.len()
    }

    /// Looks for a new peak. Deliveries are reported in batches, so the stretch reaches back to the
    /// earliest report that one of them follows: a batch is never credited to too short a time.
    pub(crate) fn end_stretch(&mut self) {
        let mut delivered: u64 = 0;
        let mut span: Option<(Instant, Instant)> = None;
        for watched in &mut self.watched {
            let Some(now) = watched.meter.readings().progress else { continue };
            let then: Progress = watched.stretch.replace(now).unwrap_or(now.outset());
            if now.delivered > then.delivered {
                delivered += now.delivered - then.delivered;
                let (from, to) = span.unwrap_or((then.at, now.at));
                span = Some((from.min(then.at), to.max(now.at)));
            }
        }
        // A few reports close together say little, as at the end of a run.
        if let Some((from, to)) = span.filter(|&(from, to)| to - from > Duration::from_millis(50)) {
            let rate: f64 = delivered as f64 / (to - from).as_secs_f64();
            (self.interval_peak, self.peak) = (self.interval_peak.max(rate), self.peak.max(rate));
        }
    }

    pub(crate) fn interval(&mut self) -> (Tally, Option<Latency>) {
        let now: Instant = Instant::now();
        let mut began: Option<Instant> = self.interval_began.replace(now);
        let peak: f64 = std::mem::take(&mut self.interval_peak);
        let mut tally: Tally = Tally { peak, ..Tally::default() };
        for watched in &mut self.watched {
            let Some(progress) = watched.meter.readings().progress else { continue };
            let then: Progress = watched.interval.replace(progress).unwrap_or(progress.outset());
            tally.delivered += progress.delivered.saturating_sub(then.delivered);
            tally.lost += progress.lost.saturating_sub(then.lost);
            began = began.or(Some(progress.began));
        }
        tally.seconds = (now - began.unwrap_or(now)).as_secs_f64();
        (tally, self.take_times().summary())
    }

    pub(crate) fn total(&mut self) -> (Tally, Option<Latency>) {
        let all: Vec<Progress> =
            self.watched.iter().filter_map(|it| it.meter.readings().progress).collect();
        let span = all.iter().map(|it| it.began).min().zip(all.iter().map(|it| it.at).max());
        let tally = Tally {
            delivered: all.iter().map(|it| it.delivered).sum(),
            lost: all.iter().map(|it| it.lost).sum(),
            seconds: span.map_or(0.0, |(from, to)| (to - from).as_secs_f64()),
            peak: self.peak,
        };
        self.take_times();
        (tally, self.times.summary())
    }

    /// The latencies since the last call. They also join the total.
    fn take_times(&mut self) -> Times {
        let mut taken: Times = Times::default();
        for watched in &self.watched {
            let times: Option<Times> = watched.meter.readings().times.take();
            times.inspect(|times| taken.add(times));
        }
        self.times.add(&taken);
        taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_add_up_to_the_total() {
        let mut meters = Meters::default();
        let (first, second) = (meters.add(), meters.add());
        let (_, began) = (first.begin(), second.begin());
        (1..=99).for_each(|us| first.sample(Duration::from_micros(us), began));
        let (tally, latency) = meters.interval();
        assert_eq!((tally.delivered, latency.unwrap().mean_us), (99, 50.0));

        second.sample(Duration::from_micros(5050), began + Duration::from_secs(2));
        second.miss();
        let (tally, latency) = meters.interval();
        assert_eq!((tally.delivered, tally.lost, latency.unwrap().min_us), (1, 1, 5050.0));

        let (tally, latency) = meters.total();
        let latency = latency.unwrap();
        assert_eq!((tally.delivered, latency.mean_us, latency.max_us), (100, 100.0, 5050.0));
        assert!((latency.median_us - 50.0).abs() < 0.1 && (latency.p99_us - 99.0).abs() < 0.1);
    }

    #[test]
    fn a_late_batch_makes_no_peak() {
        let mut meters = Meters::default();
        let meter = meters.add();
        let began = meter.begin();
        meters.end_stretch();
        meters.end_stretch();
        meter.progress(1000, 0, began + Duration::from_secs(2));
        meters.end_stretch();
        assert_eq!(meters.total().0.peak, 500.0);
    }
}
