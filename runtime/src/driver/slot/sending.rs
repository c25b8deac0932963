//! What a task does for the operations that it starts: it writes the first itself, and leaves those behind that to
//! the next pass.

use std::task::{Context, Poll};

use super::{Progress, Slot};
use crate::driver::pace::BURST_FROM;
use crate::proto::Engine;

/// What a message counts for in a batch: a header, and its payload up to a limit, since a long one may wait for a
/// rendezvous.
const HEADER: usize = 16;
const COUNTED_UP_TO: usize = 4 << 10;
/// A shorter payload shares its cache lines with the next, so in a batch it waits in the outbox.
const UNBATCHED_FROM: usize = 512;

/// What it took to send a short message.
pub(crate) enum Sent {
    InMemory,
    /// The link was written to, which may be a system call.
    Written,
}

impl Slot {
    /// Adds the payload of a short message whose header is in the outbox, and gets it on its way. If it `is_alone`,
    /// nothing was ahead of it, so that the engine has nothing to add.
    #[inline(always)]
    pub(in crate::driver) fn send(
        &mut self,
        engine: &mut Engine,
        payload: &[u8],
        is_alone: bool,
    ) -> Sent {
        let (connection, events) = engine.split(self.id);
        let output = &mut connection.output;
        let joins = self.joins_batch(payload.len());
        // Work is submitted before the outbox is written.
        let is_clear = self.failure.is_none() && output.work.is_empty();
        let link =
            self.link.as_mut().filter(|_| is_clear && (!joins || payload.len() >= UNBATCHED_FROM));
        let Some(link) = link else {
            output.outbox.extend(payload);
            return self.follow_up(engine, joins);
        };
        link.append(&mut output.outbox, payload);
        if joins || !is_alone {
            return self.follow_up(engine, joins);
        }
        let sent = if output.outbox.is_empty() { Sent::InMemory } else { Sent::Written };
        let written = link.poll_write(&mut Context::from_waker(&self.waker), &mut output.outbox);
        output.reclaim(events);
        if let Poll::Ready(Err(cause)) = written {
            self.fail(cause, engine);
        }
        sent
    }

    /// Gets an operation on its way that the application has just started, with `len` bytes of a message.
    #[inline]
    pub(in crate::driver) fn dispatch(&mut self, engine: &mut Engine, len: usize) {
        let joins = self.joins_batch(len);
        self.follow_up(engine, joins);
    }

    /// Returns whether an operation waits for the next pass.
    #[inline(always)]
    fn joins_batch(&mut self, len: usize) -> bool {
        self.batch.active = true;
        self.batch.bytes += HEADER + len.min(COUNTED_UP_TO);
        let joins =
            std::mem::replace(&mut self.batch.begun, true) && self.batch.bytes < self.batch_len;
        if !joins {
            self.batch.bytes = 0;
        }
        joins
    }

    #[inline(always)]
    fn follow_up(&mut self, engine: &mut Engine, joins: bool) -> Sent {
        if !joins {
            self.write_now(engine);
            return Sent::Written;
        }
        self.batch.queued = self.batch.queued.saturating_add(1);
        self.schedule(engine);
        Sent::InMemory
    }

    #[inline(never)]
    pub(in crate::driver) fn write_now(&mut self, engine: &mut Engine) {
        if self.failure.is_none() {
            if self.scheduled && u64::from(self.batch.queued) >= BURST_FROM {
                self.set_unarmed(true);
            }
            match self.write(engine) {
                Ok(Progress::CutShort) => self.schedule(engine),
                // Only a pass flushes the link, which a close may be waiting for.
                Ok(_) if engine.connection(self.id).wants_flush() => self.schedule(engine),
                Ok(_) => {}
                Err(cause) => self.fail(cause, engine),
            }
        }
    }
}
