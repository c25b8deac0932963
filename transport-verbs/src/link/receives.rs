//! The stream's receives, shared or the link's own, and the size of its window.
//!
//! The window widens while the peer waits for credit, and narrows to its first size when the link has
//! been quiet. It narrows by not renewing credit, so the peer is asked for empty messages that use it up.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::task::Context;

use tagwire_runtime::Result;
use tagwire_runtime::transport::Inbox;

use super::credits::StreamCredits;
use crate::ibv::QueuePair;
use crate::limits::QueueDepths;
use crate::memory::{SLOT, Slot, SlotPool};
use crate::queues::Member;
use crate::work_kind::WorkKind;

/// The window widens at most once in this many messages, so that one short burst pins nothing.
const MESSAGES_PER_WIDENING: u32 = 16;
/// From this length on, a second copy of a payload costs more than a second read.
const LONG: usize = 3 << 10;
/// More than the header of a frame.
const LOOKAHEAD: usize = 128;

/// The receives of a link that has a receive queue of its own.
struct PrivateReceives {
    slots: SlotPool,
    posted: VecDeque<Slot>,
}

/// A slot is in at most one of `posted`, `arrived` and `spent`. The device touches only those that are
/// posted, and the peer has no key to any, so the others can be read as ordinary slices.
pub(super) struct Receives {
    private: Option<PrivateReceives>,
    /// Received slots, each with the bytes in it that are still unread.
    arrived: VecDeque<(Slot, Range<usize>)>,
    /// Slots that have been read, and wait to be posted again.
    spent: Vec<Slot>,
    /// Whether the last read stopped after a header in the hope of a long payload.
    looked_ahead: bool,
    first_window: u32,
    largest_window: u32,
    /// The window that the link asks for.
    wanted: u32,
    /// Whether that has changed since the last renewal.
    resized: bool,
    since_widening: u32,
    /// The bytes since the last trim, and whether the peer has waited since then.
    bytes_lately: usize,
    starved_lately: bool,
    /// How many more messages are wanted only to fill shared receives.
    to_flush: u32,
    /// Whether no bytes of the stream have come since the last trim. While they come, they use up the
    /// credit by themselves.
    is_quiet: bool,
    member: Arc<Member>,
}

impl Receives {
    /// Posts the `private` slots, if the link has any.
    pub(super) fn new(
        member: &Arc<Member>,
        pair: &QueuePair,
        private: Option<SlotPool>,
        depths: &QueueDepths,
    ) -> Result<Self> {
        let mut private = private.map(|slots| PrivateReceives { slots, posted: VecDeque::new() });
        private.as_mut().map(|private| private.post(pair)).transpose()?;
        Ok(Self {
            private,
            arrived: VecDeque::new(),
            spent: Vec::new(),
            looked_ahead: false,
            first_window: depths.first_window,
            largest_window: depths.stream_receives,
            wanted: depths.first_window,
            resized: false,
            since_widening: 0,
            bytes_lately: 0,
            starved_lately: false,
            to_flush: 0,
            is_quiet: false,
            member: Arc::clone(member),
        })
    }

    /// The slot of the oldest receive on the link's own queue, which has completed.
    #[inline]
    pub(super) fn oldest_posted(&mut self) -> Slot {
        let oldest = self.private.as_mut().and_then(|private| private.posted.pop_front());
        oldest.expect("a completion has a receive")
    }

    /// Takes a slot whose `unread` bytes, if any, belong to the stream.
    #[inline]
    pub(super) fn push(&mut self, slot: Slot, unread: Range<usize>) {
        self.bytes_lately = self.bytes_lately.saturating_add(unread.len());
        self.since_widening = self.since_widening.saturating_add(1);
        self.to_flush = self.to_flush.saturating_sub(1);
        self.is_quiet &= unread.is_empty();
        if unread.is_empty() {
            self.spent.push(slot)
        } else {
            self.arrived.push_back((slot, unread))
        }
    }

    #[inline]
    pub(super) fn has_unread(&self) -> bool {
        !self.arrived.is_empty()
    }

    /// How much to put into `inbox`. What passes a payload's final buffer is copied a second time, so
    /// among long payloads a read goes only far enough for the runtime to find the next one's buffer.
    #[inline]
    fn reach(&mut self, inbox: &mut Inbox<'_>) -> usize {
        let next = inbox.chunk().len();
        let has_final_buffer = next < inbox.room();
        let is_long = self.arrived.front().is_some_and(|(_, unread)| unread.len() >= LONG);
        self.looked_ahead = !has_final_buffer && is_long && !self.looked_ahead;
        match () {
            () if has_final_buffer && next >= LONG => next + LOOKAHEAD,
            () if self.looked_ahead => LOOKAHEAD,
            () => usize::MAX,
        }
    }

    #[inline]
    pub(super) fn read(&mut self, inbox: &mut Inbox<'_>) {
        let mut reach = self.reach(inbox);
        while let Some(unread) = self.peek() {
            let (taken, left) = (inbox.put(&unread[..unread.len().min(reach)]), unread.len());
            self.consume(taken);
            reach -= taken;
            // A slot is likely to start with a frame, which the runtime can then take where it lies.
            if taken < left || inbox.chunk().len() == inbox.room() && left >= LONG {
                break;
            }
        }
    }

    /// The unread bytes of the oldest slot.
    #[inline]
    pub(super) fn peek(&self) -> Option<&[u8]> {
        let (slot, unread) = self.arrived.front()?;
        // SAFETY: the slot's pool keeps it, and the device is done with it.
        Some(&unsafe { &*slot.entry(unread.end).bytes() }[unread.start..])
    }

    /// Uses up `count` of those.
    #[inline]
    pub(super) fn consume(&mut self, count: usize) {
        let (slot, unread) = self.arrived.front_mut().expect("they were shown");
        unread.start += count;
        if unread.start >= unread.end {
            self.spent.push(*slot);
            self.arrived.pop_front();
        }
    }

    /// The peer has had to wait for credit.
    pub(super) fn peer_starved(&mut self) {
        self.starved_lately = true;
        if self.since_widening >= MESSAGES_PER_WIDENING && self.wanted < self.largest_window {
            self.wanted = (4 * self.wanted).min(self.largest_window);
            (self.since_widening, self.resized) = (0, true);
            self.member.await_trim();
        }
    }

    /// Gives up the wider window, unless the link has filled it once since the last call.
    pub(super) fn trim(&mut self, credits: &StreamCredits) {
        let filled = std::mem::take(&mut self.bytes_lately) >= self.wanted as usize * SLOT;
        let is_busy = std::mem::take(&mut self.starved_lately) || filled;
        self.private.iter_mut().for_each(|private| private.slots.forgive());
        if !is_busy {
            (self.wanted, self.since_widening, self.resized) = (self.first_window, 0, true);
        }
        self.is_quiet = true;
        if self.wanted.max(credits.window()) > self.first_window {
            self.member.await_trim();
        }
    }

    pub(super) fn flush(&mut self, messages: u32) {
        (self.to_flush, self.is_quiet) = (messages, true);
    }

    /// Whether a message from the peer would bring the link closer to freeing memory.
    #[inline]
    pub(super) fn wants_message(&self, credits: &StreamCredits) -> bool {
        let is_too_wide = self.wanted == self.first_window && credits.window() > self.wanted;
        self.is_quiet && (self.to_flush > 0 || is_too_wide)
    }

    /// Posts again the receives that have been read, and as many more or fewer as the window is to have.
    #[inline]
    pub(super) fn renew(
        &mut self,
        cx: &mut Context<'_>,
        pair: &QueuePair,
        credits: &mut StreamCredits,
    ) -> Result<()> {
        let is_growing = self.private.as_ref().is_some_and(|private| private.slots.is_growing());
        if self.spent.is_empty() && !self.resized && !is_growing {
            return Ok(());
        }
        self.resized = false;
        let (read, extra) = (self.spent.len() as u32, self.wanted - self.first_window);
        if let Some(private) = &mut self.private {
            self.spent.drain(..).for_each(|slot| private.slots.put(slot));
        }
        let window = self.first_window + self.member.renew(&mut self.spent, extra)?;
        let posted = match &mut self.private {
            None => window.saturating_sub(credits.window() - read),
            Some(private) => {
                private.slots.poll_grow(cx, window);
                private.slots.shrink(window);
                private.post(pair)?
            }
        };
        credits.renew(read, posted);
        Ok(())
    }
}

impl PrivateReceives {
    /// Posts every free slot, and returns their number.
    #[inline]
    fn post(&mut self, pair: &QueuePair) -> Result<u32> {
        let count = self.slots.free();
        while let Some(slot) = self.slots.take() {
            self.posted.push_back(slot);
            // SAFETY: the slot is left alone until it comes out of `posted`, and the stream drops its
            // queue pair before its slots.
            unsafe { pair.receive(WorkKind::StreamReceive.id(0), slot.entry(SLOT)) }?;
        }
        Ok(count)
    }
}

impl Drop for Receives {
    fn drop(&mut self) {
        if self.private.is_none() {
            self.spent.extend(self.arrived.drain(..).map(|(slot, _)| slot));
            // A failure has been passed on to the links that it concerns.
            let _ = self.member.renew(&mut self.spent, 0);
        }
    }
}
