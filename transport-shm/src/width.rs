//! Moves a busy writer to a wide ring, and back when it has calmed down.
//!
//! A narrow ring fills or drains in less time than a sleeping peer takes to wake, so both sides would wait most of the
//! time. A wide one costs too much memory for every link. The writer therefore *offers* one when its ring keeps filling,
//! and *moves* there if the reader accepts. Both steps are records, so the reader meets them in the stream's order.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use tagwire_runtime::Result;

use crate::doorbell::Doorbell;
use crate::layout::WideWords;
use crate::ring::{Consumer, Producer, Signal, corruption};
use crate::sizes::{CALM_AFTER, CROWDED_LAPS, WIDE_RING};
use crate::wide::WideMemory;

const MOST_LAPS_NEEDED: u32 = 4096;

enum State {
    Narrow,
    /// The reader has answered once it has passed the record at this position.
    Offered(WideMemory, u64),
    /// The writer is in the wide ring, where it was at `position` at that time.
    Wide {
        _memory: WideMemory,
        narrow: Producer,
        position: u64,
        at: Instant,
    },
}

pub(crate) struct WriterWidth {
    words: WideWords,
    state: State,
    /// The crowded laps before an offer. They double with each that comes to nothing.
    laps_needed: u32,
}

impl WriterWidth {
    pub(crate) fn new(words: WideWords) -> Self {
        Self { words, state: State::Narrow, laps_needed: CROWDED_LAPS }
    }

    /// Whether [`adapt`](Self::adapt) has anything to consider, before a write that `has_bytes` or not.
    #[inline(always)]
    pub(crate) fn is_due(&self, ring: &Producer, has_bytes: bool) -> bool {
        match self.state {
            State::Narrow => ring.crowded_laps >= self.laps_needed,
            State::Offered(..) => true,
            State::Wide { .. } => has_bytes,
        }
    }

    /// Takes the next step, which may exchange `ring` for the other. That must hold no loans. Returns whether it wrote
    /// a record.
    #[inline(never)]
    pub(crate) fn adapt(&mut self, ring: &mut Producer, doorbell: &mut Doorbell) -> Result<bool> {
        if let State::Wide { position, at, .. } = &mut self.state {
            let laps_due = at.elapsed().div_duration_f64(CALM_AFTER);
            if laps_due < 1.0 {
                return Ok(false);
            } else if (ring.position() - *position) as f64 >= laps_due * WIDE_RING as f64 {
                (*position, *at) = (ring.position(), Instant::now());
                return Ok(false);
            }
        }
        ring.refresh()?;
        let awaits_answer = matches!(self.state, State::Offered(_, at) if !ring.has_passed(at));
        if awaits_answer || ring.room(1)? == 0 {
            return Ok(false);
        }
        ring.crowded_laps = 0;
        match std::mem::replace(&mut self.state, State::Narrow) {
            State::Narrow => {
                self.laps_needed = self.laps_needed.saturating_mul(2).min(MOST_LAPS_NEEDED);
                let offer = ring.is_extended().then(|| WideMemory::offer(doorbell)).flatten();
                let Some(memory) = offer else { return Ok(false) };
                self.state = State::Offered(memory, ring.signal(Signal::Offer));
            }
            State::Offered(memory, _) => {
                let accepted = Some(memory).filter(|_| self.words.accepted.load(Relaxed) != 0);
                let Some(memory) = accepted.and_then(WideMemory::commit) else { return Ok(false) };
                self.laps_needed = CROWDED_LAPS;
                ring.signal(Signal::Move);
                let narrow =
                    std::mem::replace(ring, Producer::new(self.words.ring(&memory.memory)));
                self.state =
                    State::Wide { _memory: memory, narrow, position: 0, at: Instant::now() };
            }
            State::Wide { narrow, .. } => {
                ring.signal(Signal::Move);
                *ring = narrow;
            }
        }
        Ok(true)
    }
}

pub(crate) struct ReaderWidth {
    words: WideWords,
    memory: Option<WideMemory>,
    /// The narrow ring, while the writer is in the wide one.
    narrow: Option<Consumer>,
}

impl ReaderWidth {
    pub(crate) fn new(words: WideWords) -> Self {
        Self { words, memory: None, narrow: None }
    }

    /// Acts on the signal that is first in `ring`, passes it, and publishes that.
    #[cold]
    pub(crate) fn follow(
        &mut self,
        signal: Signal,
        ring: &mut Consumer,
        doorbell: &mut Doorbell,
    ) -> Result<()> {
        ring.advance(1);
        match (signal, &self.memory, self.narrow.take()) {
            (Signal::Offer, _, None) => {
                // An earlier offer may have come to nothing, and its permit is needed now.
                self.memory = None;
                self.memory = WideMemory::accept(doorbell);
                self.words.consumed.store(0, Relaxed);
                self.words.accepted.store(self.memory.is_some().into(), Relaxed);
                ring.publish();
            }
            (Signal::Move, Some(wide), None) => {
                ring.publish();
                let wide = Consumer::new(self.words.ring(&wide.memory));
                self.narrow = Some(std::mem::replace(ring, wide));
            }
            (Signal::Move, _, Some(narrow)) => {
                ring.publish();
                (*ring, self.memory) = (narrow, None);
            }
            _ => return Err(corruption("a change of ring out of turn")),
        }
        Ok(())
    }
}
