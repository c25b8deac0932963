//! Keeps the driver task away from the worker's lock while a future on another thread needs it all the time.
//!
//! The future in a multi-thread runtime's `block_on`, as that of `#[tokio::main]`, never shares a thread with the driver.
//! If both ran freely, each pass would move a few messages and hold the other up. So that future shows that it is busy,
//! and the driver then puts its turn off until the future pauses, or a turn is worth its cost.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// With this many beats since the last turn, the future is busy.
const BUSY_FROM: u32 = 4;
/// It has paused if there is no beat for this long.
const QUIET: Duration = Duration::from_micros(5);
const LONGEST: Duration = Duration::from_micros(200);

/// Counts the work of futures outside tasks. It has its cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Pulse(AtomicU32);

impl Pulse {
    /// Two threads may lose a beat, which does no harm.
    #[inline]
    pub(crate) fn beat(&self) {
        self.0.store(self.0.load(Relaxed).wrapping_add(1), Relaxed);
    }
}

#[derive(Default)]
pub(super) struct Backoff {
    beats: u32,
    /// While the turn is put off: since when, and when the last beat was seen.
    waiting: Option<(Instant, Instant)>,
}

impl Backoff {
    pub(super) fn puts_turn_off(&mut self, pulse: &Pulse, now: impl FnOnce() -> Instant) -> bool {
        let beats = pulse.0.load(Relaxed);
        let new_beats = beats.wrapping_sub(std::mem::replace(&mut self.beats, beats));
        if self.waiting.is_none() && new_beats < BUSY_FROM {
            return false;
        }
        let now = now();
        let (since, last_beat) = self.waiting.unwrap_or((now, now));
        let last_beat = if new_beats > 0 { now } else { last_beat };
        let waits = now - last_beat < QUIET && now - since < LONGEST;
        self.waiting = waits.then_some((since, last_beat));
        if !waits && new_beats > 0 {
            // The future is still busy, however little it gets done during the turn.
            self.beats = beats.wrapping_sub(BUSY_FROM);
        }
        waits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The microseconds at which there are turns, while there are so many `beats` in each.
    fn turns(beats: impl Fn(u64) -> u32) -> Vec<u64> {
        let (pulse, mut backoff, start) = (Pulse::default(), Backoff::default(), Instant::now());
        let has_turn = |&time: &u64| {
            (0..beats(time)).for_each(|_| pulse.beat());
            !backoff.puts_turn_off(&pulse, || start + Duration::from_micros(time))
        };
        (0..500).filter(has_turn).take(4).collect()
    }

    #[test]
    fn a_turn_waits_only_for_a_busy_future_and_only_so_long() {
        assert_eq!(turns(|_| 1), [0, 1, 2, 3]);
        assert_eq!(turns(|time| if time < 10 { 4 } else { 0 }), [14, 15, 16, 17]);
        assert_eq!(turns(|time| if time == 0 { 4 } else { 1 }), [200, 401]);
    }
}
