//! Keeps large payloads from filling the queues between two peers, where a short message would wait behind them.
//!
//! A kernel lets a socket's buffers grow to tens of MiB if its reader is the slower side. So the sender puts *marks*
//! between the pieces, which the peer answers when it has read that far. Twice what the path delivers in its shortest
//! round trip may be unanswered. That keeps a long path full, with or without a proxy in it.

use std::collections::VecDeque;
use std::time::Duration;

use crate::{Error, Result};

/// The bytes from one mark to the next.
const STEP: usize = 1 << 20;
const SMALLEST: usize = 2 * STEP;
/// The path may change, so its shortest round trip is measured anew after this many of them, and this long at least.
const KEPT_TRIPS: u32 = 100;
const KEPT_TIME: Duration = Duration::from_secs(1);

struct Mark {
    /// The bytes since the mark before, and all that were unanswered when it left.
    len: usize,
    in_flight: usize,
    sent: Duration,
}

pub(super) struct BulkWindow {
    is_enabled: bool,
    limit: usize,
    /// The bytes since the last mark, and those before it that are unanswered.
    unmarked: usize,
    in_flight: usize,
    marks: VecDeque<Mark>,
    /// The latest mark that has been answered since the time was noted.
    answered: Option<Mark>,
    now: Duration,
    /// The shortest round trip, and when it was measured.
    shortest: Option<(Duration, Duration)>,
    /// Whether the queues are left to run empty, for a new measurement.
    is_draining: bool,
}

impl BulkWindow {
    pub(super) fn new(is_enabled: bool) -> Self {
        Self {
            is_enabled,
            limit: SMALLEST,
            unmarked: 0,
            in_flight: 0,
            marks: VecDeque::new(),
            answered: None,
            now: Duration::ZERO,
            shortest: None,
            is_draining: false,
        }
    }

    #[inline]
    pub(super) fn is_enabled(&self) -> bool {
        self.is_enabled
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.in_flight < self.limit && !self.is_draining
    }

    /// Counts a piece, and returns whether a mark is to follow it. None follows the last that waits.
    pub(super) fn on_piece(&mut self, len: usize, is_last: bool) -> bool {
        self.unmarked += len;
        if is_last || !self.is_enabled {
            (self.unmarked, self.answered) = (0, None);
        }
        if self.unmarked < STEP {
            return false;
        }
        let len = std::mem::take(&mut self.unmarked);
        self.in_flight += len;
        self.marks.push_back(Mark { len, in_flight: self.in_flight, sent: self.now });
        true
    }

    /// The peer has read up to the oldest mark. Unless pieces are `waiting`, no time is noted until the next payload.
    pub(super) fn on_reached(&mut self, waiting: bool) -> Result<()> {
        let mark = self.marks.pop_front().ok_or_else(|| Error::protocol("an answer to no mark"))?;
        self.in_flight -= mark.len;
        self.answered = Some(mark).filter(|_| waiting && !self.is_draining);
        self.is_draining &= !self.marks.is_empty();
        Ok(())
    }

    pub(super) fn note_time(&mut self, now: Duration) {
        self.now = now;
        let Some(Mark { in_flight, sent, .. }) = self.answered.take() else { return };
        let trip = now - sent;
        let (shortest, since) = self.shortest.filter(|it| it.0 < trip).unwrap_or((trip, now));
        let fitting = 2.0 * in_flight as f64 * shortest.div_duration_f64(trip).min(1.0);
        // The marks after a pause have little before them, which says nothing about the path.
        self.limit = (fitting as usize).max(self.limit - STEP / 4).max(SMALLEST);
        self.shortest = Some((shortest, since));
        if now - since > KEPT_TIME.max(KEPT_TRIPS * shortest) {
            (self.shortest, self.is_draining) = (None, !self.marks.is_empty());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);

    /// Sends for `time` over a path that takes a millisecond for a step, and `delay` more for a round trip. Returns the
    /// part of the last fifth for which the path was busy, and the longest wait in its queue meanwhile.
    fn send(window: &mut BulkWindow, delay: Duration, time: Duration) -> (f64, Duration) {
        let start = window.now;
        let (mut now, mut free, mut answers) = (start, start, VecDeque::new());
        let (mut steps, mut longest) = (0, Duration::ZERO);
        while now < start + time || !answers.is_empty() {
            window.note_time(now);
            while now < start + time && window.has_room() {
                assert!(window.on_piece(STEP, false));
                if now >= start + time * 4 / 5 {
                    (steps, longest) = (steps + 1, longest.max(free.saturating_sub(now)));
                }
                free = free.max(now) + MILLISECOND;
                answers.push_back(free + delay);
            }
            now = answers.pop_front().expect("a window without room waits for a mark");
            window.on_reached(true).unwrap();
        }
        ((steps * MILLISECOND).div_duration_f64(time / 5), longest)
    }

    #[test]
    fn a_short_path_is_kept_busy_with_a_short_queue() {
        let (busy, wait) = send(&mut BulkWindow::new(true), MILLISECOND / 20, 20 * KEPT_TIME);
        assert!(busy > 0.99 && wait <= 3 * MILLISECOND, "{busy}, {wait:?}");
    }

    #[test]
    fn a_long_path_is_filled_within_a_few_round_trips() {
        let (busy, wait) = send(&mut BulkWindow::new(true), 100 * MILLISECOND, 2 * KEPT_TIME);
        assert!(busy > 0.95 && wait <= 110 * MILLISECOND, "{busy}, {wait:?}");
    }

    #[test]
    fn the_window_follows_a_path_that_changes() {
        let window = &mut BulkWindow::new(true);
        for delay in [1, 50, 1].map(|it| it * MILLISECOND) {
            let (busy, wait) = send(window, delay, 60 * KEPT_TIME);
            assert!(
                busy > 0.95 && wait <= 2 * (delay + 2 * MILLISECOND),
                "{delay:?}: {busy}, {wait:?}"
            );
        }
    }

    #[test]
    fn a_pause_between_payloads_is_no_round_trip() {
        let mut window = BulkWindow::new(true);
        assert!(window.on_piece(STEP, false) && !window.on_piece(STEP, true));
        window.on_reached(false).unwrap();
        window.note_time(KEPT_TIME);
        assert_eq!(window.shortest, None);
    }

    #[test]
    fn a_payload_of_one_step_needs_no_mark_and_an_answer_to_none_is_a_fault() {
        let mut window = BulkWindow::new(true);
        assert!(!(0..8).any(|piece| window.on_piece(STEP / 2, piece % 2 == 1)));
        assert_eq!(window.on_reached(true).unwrap_err().kind(), crate::ErrorKind::Protocol);
    }
}
