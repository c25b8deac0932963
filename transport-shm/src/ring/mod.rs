//! A ring of records with one producer and one consumer, neither of which trusts the other.
//!
//! A record starts on a cache line, never wraps, and opens with a word that holds its position,
//! kind and length. The consumer watches that word instead of an index, so a small message costs
//! one line. Where the next record will start, it may find only zero or the word of the lap before;
//! the producer clears anything else before it publishes the record in front.
//!
//! A consumer may say that it reads *extended* records. A payload then starts on a line of its own, which makes both
//! copies faster, and a message that would be cut at the ring's end starts the next lap instead.
//!
//! Both keep their own position privately. The consumer's is published now and then, and the
//! producer reads it only when it seems to be out of room or waits for a loan.

mod consumer;
mod producer;

use tagwire_runtime::{Error, ErrorKind};

pub(crate) use self::consumer::{Consumer, Kind, RingRecord};
pub(crate) use self::producer::Producer;
use crate::memory::{SharedMemory, SharedWord};

const LINE: usize = 64;
const HEADER: usize = 8;
/// Where a loan keeps its address and its length.
const ADDRESS: usize = 8;
const LENGTH: usize = 16;

/// The kinds of record, in the two lowest bits of a byte. Its others count the padding before the bytes.
const BYTES: u8 = 1;
const LOAN: u8 = 2;
/// In place of a length it has a [`Signal`], or `GAP` if the rest of the lap is empty.
const SIGNAL: u8 = 3;
const KIND_BITS: u32 = 2;
const GAP: usize = 0;

/// Short records let the consumer start while the producer goes on.
const LONGEST: usize = 32 << 10;

/// What a producer says about [another ring](crate::width).
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Signal {
    Offer = 1,
    Move,
}

#[cold]
pub(crate) fn corruption(what: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer wrote nonsense to shared memory: {what}"))
}

fn stamp(position: u64) -> u32 {
    (position / LINE as u64) as u32
}

fn header(position: u64, kind: u8, len: usize) -> u64 {
    u64::from(stamp(position)) << 32 | u64::from(kind) << 24 | len as u64
}

/// The room that a record with `len` bytes after its header takes.
fn footprint(len: usize) -> u64 {
    (HEADER + len).next_multiple_of(LINE) as u64
}

/// Where a ring lies in shared memory.
pub(crate) struct Ring {
    memory: SharedMemory,
    start: usize,
    /// A power of two, from one line to 16 MiB.
    capacity: usize,
    /// The room that a record may take.
    longest: usize,
    consumed: SharedWord,
    extended: SharedWord,
}

impl Ring {
    pub(crate) fn new(
        memory: &SharedMemory,
        start: usize,
        capacity: usize,
        consumed: SharedWord,
        extended: SharedWord,
    ) -> Self {
        assert!(capacity.is_power_of_two() && (LINE..=1 << 24).contains(&capacity));
        let longest = (capacity / 4).clamp(LINE, LONGEST);
        Self { memory: memory.clone(), start, capacity, longest, consumed, extended }
    }

    #[inline]
    fn offset(&self, position: u64) -> usize {
        self.start + (position as usize & (self.capacity - 1))
    }

    #[inline]
    fn until_end(&self, position: u64) -> usize {
        self.start + self.capacity - self.offset(position)
    }

    /// Whether `word`, found where the record at `position` will start, means "nothing yet".
    #[inline]
    fn is_vacant(&self, position: u64, word: u64) -> bool {
        word == 0 || (word >> 32) as u32 == stamp(position.wrapping_sub(self.capacity as u64))
    }
}
