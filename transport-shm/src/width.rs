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
}

impl WriterWidth {
    pub(crate) fn new(words: WideWords) -> Self {
        Self { words, state: State::Narrow }
    }

    /// Whether [`adapt`](Self::adapt) has anything to consider, before a write that `has_bytes` or not.
    #[inline(always)]
    pub(crate) fn is_due(&self, ring: &Producer, has_bytes: bool) -> bool {
        match self.state {
            State::Narrow => ring.crowded_laps >= CROWDED_LAPS,
            State::Offered(..) => true,
            State::Wide { .. } => has_bytes,
        }
    }

    /// Takes the next step, which may exchange `ring` for the other. That must hold no loans. Returns whether it wrote
    /// a record.
    #[inline(never)]
    pub(crate) fn adapt(&mut self, ring: &mut Producer, doorbell: &mut Doorbell) -> Result<bool> {
        if let State::Wide { position, at, .. } = &mut self.state {
            if at.elapsed() < CALM_AFTER {
                return Ok(false);
            } else if ring.position() - *position >= WIDE_RING as u64 {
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
                let offer = ring.is_extended().then(|| WideMemory::offer(doorbell)).flatten();
                let Some(memory) = offer else { return Ok(false) };
                self.state = State::Offered(memory, ring.signal(Signal::Offer));
            }
            State::Offered(memory, _) => {
                let accepted = Some(memory).filter(|_| self.words.accepted.load(Relaxed) != 0);
                let Some(memory) = accepted.and_then(WideMemory::commit) else { return Ok(false) };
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
        let next = match (signal, &self.memory, self.narrow.is_some()) {
            (Signal::Offer, _, false) => {
                self.memory = WideMemory::accept(doorbell);
                self.words.consumed.store(0, Relaxed);
                self.words.accepted.store(self.memory.is_some().into(), Relaxed);
                None
            }
            (Signal::Move, Some(wide), false) => Some(Consumer::new(self.words.ring(&wide.memory))),
            (Signal::Move, _, true) => {
                self.memory = None;
                self.narrow.take()
            }
            _ => return Err(corruption("a change of ring out of turn")),
        };
        ring.advance(1);
        ring.publish();
        if let Some(next) = next {
            self.narrow = Some(std::mem::replace(ring, next)).filter(|_| self.memory.is_some());
        }
        Ok(())
    }
}
