//! Where the rings and control words of a link lie in its shared memory.
//!
//! Both sides must agree on this layout, so a change needs a new version of the handshake. Words that a
//! release does not know stay zero, and a reader sets one of those if it understands *extended* records.

use crate::memory::{SharedMemory, SharedWord};
use crate::ring::Ring;
use crate::sizes::{RING, SPARE_RING, WIDE_RING};

/// Control words lie this far apart, since CPUs fetch cache lines in pairs.
const STRIDE: usize = 128;
pub(crate) const CONTROL: usize = 8 * STRIDE;
/// The word by which a reader says that it understands extended records. Its answer to an offer follows.
pub(crate) const EXTENDED: usize = 6 * STRIDE;
const DIRECTION_LEN: usize = CONTROL + RING + SPARE_RING;
/// The length of a link's shared memory.
pub(crate) const SHARED_LEN: usize = 2 * DIRECTION_LEN;

/// The shared memory of one direction.
pub(crate) struct Direction {
    pub(crate) ring: Ring,
    pub(crate) spare: Ring,
    pub(crate) reader_sleeps: SharedWord,
    pub(crate) writer_sleeps: SharedWord,
    /// Set by the writer after its last record.
    pub(crate) closed: SharedWord,
    /// Zero until the reader fails to copy a loan. It then holds the number of bytes of that loan
    /// which the reader already has, plus one.
    pub(crate) refused: SharedWord,
    pub(crate) wide: WideWords,
}

/// What the reader tells the writer about a wide ring.
pub(crate) struct WideWords {
    /// Whether it has accepted the latest offer.
    pub(crate) accepted: SharedWord,
    pub(crate) consumed: SharedWord,
    extended: SharedWord,
}

impl WideWords {
    pub(crate) fn ring(&self, memory: &SharedMemory) -> Ring {
        Ring::new(memory, 0, WIDE_RING, self.consumed.clone(), self.extended.clone())
    }
}

impl Direction {
    pub(crate) fn new(memory: &SharedMemory, from_initiator: bool) -> Self {
        let start = if from_initiator { 0 } else { DIRECTION_LEN };
        let word = |index: usize| memory.word(start + index * STRIDE);
        let extended = memory.word(start + EXTENDED);
        Self {
            ring: Ring::new(memory, start + CONTROL, RING, word(0), extended.clone()),
            spare: Ring::new(memory, start + CONTROL + RING, SPARE_RING, word(1), extended.clone()),
            reader_sleeps: word(2),
            writer_sleeps: word(3),
            closed: word(4),
            refused: word(5),
            wide: WideWords {
                accepted: memory.word(start + EXTENDED + 8),
                consumed: word(7),
                extended,
            },
        }
    }
}
