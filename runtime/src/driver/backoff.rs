//! Keeps the driver task away from the worker's lock while a future on another thread needs it all the time.
//!
//! The future in a multi-thread runtime's `block_on`, as that of `#[tokio::main]`, never shares a thread with the driver.
//! If both ran freely, each pass would move a few messages and hold the other up. So that future shows that it is busy,
//! and the driver then puts its turn off until the future pauses, or a turn is worth its cost.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

/// With this many operations since the last turn, the future is busy.
const BUSY_FROM: u32 = 8;
/// It has paused if it shows none for this long.
const QUIET: Duration = Duration::from_micros(10);
/// If it has many messages yet to take, it has more likely lost its core or is being woken. Reading on would fill the
/// receive budget. A future that has found none is not behind.
const QUIET_BEHIND: Duration = Duration::from_millis(5);
/// The longest that links go without a pass, and that one does for which the future keeps standing in. The second lets
/// the future keep the lock's bias.
const LONGEST: Duration = Duration::from_micros(200);
const LONGEST_STOOD_IN: Duration = Duration::from_millis(5);

/// Counts the work of futures outside tasks. It has its cache lines to itself. Two threads may lose a count, which
/// does no harm.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Pulse {
    operations: AtomicU32,
    stand_ins: AtomicU32,
    /// Whether a receive has had to wait since the last turn that a busy future could have put off.
    has_run_dry: AtomicBool,
    is_watched: AtomicBool,
}

impl Pulse {
    /// Whether any driver of the worker has had threads.
    #[inline]
    pub(super) fn is_watched(&self) -> bool {
        self.is_watched.load(Relaxed)
    }

    #[inline]
    pub(super) fn beat(&self, operations: u32) {
        self.operations.store(self.operations.load(Relaxed).wrapping_add(operations), Relaxed);
    }

    pub(super) fn note_run_dry(&self) {
        self.has_run_dry.store(true, Relaxed);
    }

    /// Counts a pass whose reading and writing the future has done.
    pub(super) fn count_stand_in(&self) {
        self.stand_ins.store(self.stand_ins.load(Relaxed).wrapping_add(1), Relaxed);
    }
}

/// What the next turn would be for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Due {
    OneLink,
    /// The same, and it has read far ahead of the application.
    OneLinkAhead,
    More,
}

/// A turn that is being put off.
#[derive(Clone, Copy)]
struct Delay {
    began: Instant,
    /// When the future last did the turn's work.
    served: Instant,
}

pub(super) struct Backoff {
    operations: u32,
    stand_ins: u32,
    /// When the future last showed operations, unless it has paused since.
    busy_at: Option<Instant>,
    delay: Option<Delay>,
}

impl Backoff {
    pub(super) fn new(pulse: &Pulse) -> Self {
        pulse.is_watched.store(true, Relaxed);
        Self { operations: 0, stand_ins: 0, busy_at: None, delay: None }
    }

    pub(super) fn puts_turn_off(
        &mut self,
        pulse: &Pulse,
        due: impl FnOnce() -> Due,
        now: impl FnOnce() -> Instant,
    ) -> bool {
        let news = |count: &AtomicU32, seen: &mut u32| {
            let count = count.load(Relaxed);
            count.wrapping_sub(std::mem::replace(seen, count))
        };
        let operations = news(&pulse.operations, &mut self.operations);
        let has_stood_in = news(&pulse.stand_ins, &mut self.stand_ins) > 0;
        if self.busy_at.is_none() && operations < BUSY_FROM {
            return false;
        }
        let (due, now) = (due(), now());
        if operations >= BUSY_FROM || operations > 0 && self.delay.is_some() {
            self.busy_at = Some(now);
        }
        self.busy_at.take_if(|at| now - *at >= QUIET_BEHIND);
        let is_behind = due == Due::OneLinkAhead && !pulse.has_run_dry.load(Relaxed);
        let quiet = if is_behind { QUIET_BEHIND } else { QUIET };
        let Delay { began, served } = self.delay.unwrap_or(Delay { began: now, served: now });
        let served = if has_stood_in && due != Due::More { now } else { served };
        let waits = self.busy_at.is_some_and(|at| now - at < quiet)
            && now - served < LONGEST
            && now - began < LONGEST_STOOD_IN;
        self.delay = waits.then_some(Delay { began, served });
        if !waits {
            pulse.has_run_dry.store(false, Relaxed);
        }
        waits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The microseconds at which there are turns, while there are so many `operations` in each.
    fn turns(operations: impl Fn(u64) -> u32, stands_in: bool, due: Due) -> Vec<u64> {
        let (pulse, start) = (Pulse::default(), Instant::now());
        let mut backoff = Backoff::new(&pulse);
        let has_turn = |&time: &u64| {
            pulse.beat(operations(time));
            if stands_in && time % 100 == 0 {
                pulse.count_stand_in();
            }
            !backoff.puts_turn_off(&pulse, || due, || start + Duration::from_micros(time))
        };
        (0..20_000).filter(has_turn).collect()
    }

    #[test]
    fn a_turn_waits_only_for_a_busy_future_and_only_so_long() {
        assert_eq!(turns(|_| 1, false, Due::OneLink)[..4], [0, 1, 2, 3]);
        let pausing = |time| if time < 10 { 8 } else { 0 };
        assert_eq!(turns(pausing, true, Due::OneLink)[..4], [19, 20, 21, 22]);
        let busy = |time| if time == 0 { 8 } else { 1 };
        assert_eq!(turns(busy, false, Due::OneLink)[..2], [200, 401]);
        assert_eq!(turns(busy, true, Due::More)[..2], [200, 401]);
        assert_eq!(turns(busy, true, Due::OneLink)[..2], [5000, 10_001]);
    }

    #[test]
    fn a_link_that_is_far_ahead_waits_longer_for_a_future_that_was_busy() {
        assert_eq!(turns(|_| 0, false, Due::OneLinkAhead)[..2], [0, 1]);
        let turns = turns(|time| if time == 0 { 8 } else { 0 }, false, Due::OneLinkAhead);
        assert_eq!((&turns[..2], &turns[24..26]), (&[200, 401][..], &[5000, 5001][..]));
    }

    #[test]
    fn a_future_that_has_caught_up_gets_its_turn_as_soon_as_it_is_quiet() {
        let (pulse, start) = (Pulse::default(), Instant::now());
        let mut backoff = Backoff::new(&pulse);
        let mut waits = |time| {
            backoff.puts_turn_off(
                &pulse,
                || Due::OneLinkAhead,
                || start + Duration::from_micros(time),
            )
        };
        pulse.beat(BUSY_FROM);
        assert!(waits(0) && waits(50));
        pulse.note_run_dry();
        assert!(!waits(51));
        assert!(waits(52), "that turn has read ahead again");
    }
}
