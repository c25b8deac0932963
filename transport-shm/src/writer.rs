//! The sending half of a link. It copies bytes into the ring, and sends large payloads as loans.
//!
//! The span of a loan is held until the reader has passed its record, or until the record has been
//! pointed at a copy or withdrawn.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Release};

use bytes::Bytes;
use tagwire_runtime::Result;
use tagwire_runtime::transport::{Outbox, Span};

use crate::doorbell::Doorbell;
use crate::flag::{PeerSleepFlag, SleepFlag};
use crate::layout::Direction;
use crate::memory::SharedWord;
use crate::ring::{Producer, corruption};
use crate::sizes::{AWAITS_ROOM, BATCH, LARGE_RECORD, LEND_FROM, LEND_PIECES_FROM, MAX_LENT};
use crate::width::WriterWidth;

pub(crate) struct RingWriter {
    ring: Producer,
    width: WriterWidth,
    spare: Producer,
    pub(crate) flag: SleepFlag,
    reader: PeerSleepFlag,
    closed: SharedWord,
    refused: SharedWord,
    lends: bool,
    /// Whether the last [`try_write`](Self::try_write) found room.
    keeps_up: bool,
    /// The bytes that have been written since the last announcement.
    unannounced: usize,
    /// Payloads that the reader may be copying, each with the position of its record.
    loans: VecDeque<(u64, Span)>,
    /// The total length of `loans`.
    lent: usize,
    /// Loans that the reader could not copy, on their way through the spare ring.
    owed: VecDeque<Span>,
}

impl RingWriter {
    pub(crate) fn new(direction: Direction, lends: bool) -> Self {
        Self {
            ring: Producer::new(direction.ring),
            width: WriterWidth::new(direction.wide),
            spare: Producer::new(direction.spare),
            flag: SleepFlag::new(direction.writer_sleeps),
            reader: PeerSleepFlag::new(direction.reader_sleeps),
            closed: direction.closed,
            refused: direction.refused,
            lends,
            keeps_up: false,
            unannounced: 0,
            loans: VecDeque::new(),
            lent: 0,
            owed: VecDeque::new(),
        }
    }

    /// Whether everything that was taken from the outbox has left this process.
    #[inline]
    pub(crate) fn is_settled(&self) -> bool {
        self.loans.is_empty() && self.owed.is_empty()
    }

    /// Sends `head` and `payload` as one record if there is room, and returns whether it did. If it `may_wait`, it gives
    /// a reader that is keeping up a moment to make room, which costs less than queueing.
    #[inline(always)]
    pub(crate) fn try_write(&mut self, head: &[u8], payload: &[u8], may_wait: bool) -> bool {
        // SAFETY: both are slices.
        self.keeps_up =
            unsafe { self.ring.push_whole(head, payload) } || self.retry(head, payload, may_wait);
        self.keeps_up
    }

    /// An error is left to the next [`write`](Self::write).
    #[inline(never)]
    fn retry(&mut self, head: &[u8], payload: &[u8], may_wait: bool) -> bool {
        let waits = if may_wait && self.keeps_up { AWAITS_ROOM } else { 0 };
        for _ in 0..=waits {
            // SAFETY: both are slices.
            if self.ring.refresh().is_ok() && unsafe { self.ring.push_whole(head, payload) } {
                return true;
            } else if !self.ring.is_half_full() {
                break;
            }
            std::hint::spin_loop();
        }
        false
    }

    /// Lets the reader hear of `len` bytes by the next [`write`](Self::write) at the latest. A fence would stall the
    /// copies that are under way, so until then only a reader that has slept for a while is woken.
    #[inline(always)]
    pub(crate) fn announce_later(&mut self, len: usize, doorbell: &mut Doorbell) {
        self.unannounced += len;
        if self.unannounced >= BATCH && self.reader.seems_raised() {
            self.announce(doorbell);
        }
    }

    /// Starts to take the next record's first line from the reader.
    #[inline(always)]
    pub(crate) fn claim(&self) {
        self.ring.claim();
    }

    /// Sends as much as the reader has made room for.
    #[inline]
    pub(crate) fn write(&mut self, outbox: &mut Outbox, doorbell: &mut Doorbell) -> Result<()> {
        let mut unannounced = !self.is_settled() && self.settle()?;
        unannounced |= self.unannounced > 0;
        if self.width.is_due(&self.ring, !outbox.is_empty()) && self.is_settled() {
            unannounced |= self.width.adapt(&mut self.ring, doorbell)?;
        }
        let mut in_run = false;
        while !outbox.is_empty() {
            let chunk = outbox.chunk();
            let lendable = self.lends
                && chunk.len() >= LEND_PIECES_FROM
                && (chunk.len() >= LEND_FROM || in_run || starts_run(outbox));
            if lendable && self.lent >= MAX_LENT {
                break;
            }
            let payload = if lendable { None } else { short_payload(outbox) };
            // SAFETY: the outbox keeps both chunks alive.
            if let Some(payload) = payload.filter(|&it| unsafe { self.ring.push_whole(chunk, it) })
            {
                outbox.advance(chunk.len() + payload.len());
                (unannounced, in_run) = (true, false);
                continue;
            }
            let len = self.ring.room(chunk.len() + payload.map_or(0, <*const [u8]>::len))?;
            if len == 0 {
                break;
            }
            in_run = false;
            if lendable && let Some(span) = outbox.take_span(LEND_PIECES_FROM) {
                in_run = true;
                self.lent += span.len();
                self.loans.push_back((self.ring.lend(span.as_ptr() as u64, span.len()), span));
            } else if let Some(payload) = payload.filter(|_| len > chunk.len()) {
                let part = std::ptr::slice_from_raw_parts(payload.cast(), len - chunk.len());
                // SAFETY: the outbox keeps both chunks alive, and `len` is at most their length.
                unsafe { self.ring.push_joined(chunk, part) };
                outbox.advance(len);
            } else {
                // SAFETY: the outbox keeps the chunk alive, and `len` is at most its length.
                unsafe { self.ring.push(chunk.cast(), len) };
                outbox.advance(len);
            }
            // The reader copies a run of loans at once, so it hears of them together.
            unannounced = len < LARGE_RECORD || in_run && chunk.len() < LEND_FROM;
            if !unannounced {
                self.announce(doorbell);
            }
        }
        if unannounced {
            self.announce(doorbell);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn announce(&mut self, doorbell: &mut Doorbell) {
        self.unannounced = 0;
        if self.reader.take() {
            doorbell.ring();
        }
    }

    /// Lets go of the loans that the reader has passed, and sends the bytes of those that it has
    /// refused. Returns whether it wrote anything.
    #[inline(never)]
    fn settle(&mut self) -> Result<bool> {
        if !self.loans.is_empty() {
            // The refusal is loaded before the read position. The reader stores them in the
            // opposite order, so the first loan that it has not passed is the one that it refused.
            let refused = self.refused.load(Acquire);
            self.ring.refresh()?;
            while let Some((position, span)) = self.loans.front()
                && self.ring.has_passed(*position)
            {
                self.lent -= span.len();
                self.loans.pop_front();
            }
            if let Some(taken) = refused.checked_sub(1) {
                self.stop_lending(taken)?;
            }
        }
        debug_assert_eq!(self.lent, self.loans.iter().map(|(_, span)| span.len()).sum::<usize>());
        debug_assert!(self.owed.is_empty() || !self.lends, "loans go on after a refusal");
        let mut wrote = false;
        while let Some(span) = self.owed.front_mut()
            && let len @ 1.. = self.spare.room(span.len())?
        {
            // SAFETY: the span keeps its memory alive, and `len` is at most its length.
            unsafe { self.spare.push(span.as_ptr(), len) };
            span.advance(len);
            if span.is_empty() {
                self.owed.pop_front();
            }
            wrote = true;
        }
        Ok(wrote)
    }

    /// The reader has `taken` bytes of the first loan, and can copy no more.
    #[cold]
    fn stop_lending(&mut self, taken: u64) -> Result<()> {
        match self.loans.front_mut() {
            Some((_, span)) if taken < span.len() as u64 => span.advance(taken as usize),
            _ => return Err(corruption("a refusal of bytes that were never lent")),
        }
        tracing::debug!(loans = self.loans.len(), "the peer cannot copy loans; using the ring");
        self.owed.extend(self.loans.drain(..).map(|(_, span)| span));
        (self.lends, self.lent) = (false, 0);
        Ok(())
    }

    /// Replaces every span of `region` that this half holds with a copy.
    pub(crate) fn detach(&mut self, region: &Span) {
        let copy = |span: &Span| {
            let mut bytes = vec![0; span.len()];
            span.read(0, &mut bytes);
            Span::from(Bytes::from(bytes))
        };
        for (position, span) in self.loans.iter_mut().filter(|(_, span)| span.shares_owner(region))
        {
            let copied = copy(span);
            self.ring.redirect(*position, copied.as_ptr() as u64);
            *span = copied;
        }
        for span in self.owed.iter_mut().filter(|span| span.shares_owner(region)) {
            *span = copy(span);
        }
    }
}

/// The chunk behind the next one, if it is a short payload by itself. It shares a record with its header, so that the
/// reader finds the message in one piece.
#[inline]
fn short_payload(outbox: &Outbox) -> Option<*const [u8]> {
    let first = outbox.chunk().len();
    if first == outbox.len() || first >= LEND_PIECES_FROM {
        return None;
    }
    let mut later = outbox.chunks().skip(1);
    let payload = later.next().filter(|it| it.len() < LARGE_RECORD)?;
    later.next().is_none_or(|it| it.len() < LEND_PIECES_FROM).then_some(payload)
}

/// Whether the next pieces are worth one cross-process copy together. A header between two ends the run.
fn starts_run(outbox: &Outbox) -> bool {
    let pieces = outbox.chunks().map(<*const [u8]>::len).take_while(|&len| len >= LEND_PIECES_FROM);
    pieces.take(LEND_FROM / LEND_PIECES_FROM).sum::<usize>() >= LEND_FROM
}

impl Drop for RingWriter {
    fn drop(&mut self) {
        for (position, _) in &self.loans {
            self.ring.redirect(*position, 0);
        }
        self.closed.store(1, Release);
    }
}
