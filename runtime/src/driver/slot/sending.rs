//! What a task does for the operations that it starts: it writes the first itself, and leaves those behind that to
//! the next pass.

use super::{Progress, Slot};
use crate::driver::pace::BURST_FROM;
use crate::proto::{ConnectionId, Engine};
use crate::wire::frame::Header;

/// What a message counts for in a batch: a header, and its payload up to a limit, since a long one may wait for a
/// rendezvous.
const HEADER: usize = 16;
const COUNTED_UP_TO: usize = 4 << 10;
/// A shorter payload shares its cache lines with the next, so in a batch it waits in the outbox.
const UNBATCHED_FROM: usize = 512;

/// What it took to send a short message.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Sent {
    InMemory,
    /// It waits for credit or room, which only a pass finds.
    InLine,
    /// The link was written to, which may be a system call.
    Written,
}

impl Slot {
    /// Takes a copy of a short payload, if it can leave at once or is tiny and needs no wait for admission. With its own `id`
    /// from the caller, the connection is loaded beside the slot and not after it.
    #[inline(always)]
    pub(in crate::driver) fn send(
        &mut self,
        id: ConnectionId,
        engine: &mut Engine,
        header: Header,
        payload: &[u8],
    ) -> Option<Sent> {
        let connection = engine.connection(id);
        if !connection.may_send_at_once(header) {
            return if header.is_plain() {
                self.send_later(engine, header.tag, payload)
            } else {
                None
            };
        }
        let joins = self.batch.begun && self.batch_len > 0;
        // Work is submitted before the bytes that follow it are written.
        let is_written = if (!joins || payload.len() >= UNBATCHED_FROM)
            && connection.output.outbox.is_empty()
            && connection.output.work.is_empty()
            && self.failure.is_none()
            && let (Some(link), Some((head, len))) = (&mut self.link, header.encode_short())
        {
            link.try_write(&head[..len], payload, joins)
        } else {
            false
        };
        connection.on_sent_at_once(header);
        if !is_written {
            connection.output.emit_copy(header, payload);
            return Some(self.dispatch(engine, payload.len()));
        }
        (self.batch.active, self.batch.begun) = (true, true);
        if joins {
            self.join_batch(engine);
        }
        Some(Sent::InMemory)
    }

    /// Puts a copy of a plain message in line, if it is tiny. A whole header would be built in memory for this
    /// call, at a cost to those that leave at once.
    #[inline(never)]
    fn send_later(&mut self, engine: &mut Engine, tag: u64, payload: &[u8]) -> Option<Sent> {
        let header = Header { tag, len: payload.len(), ..Header::default() };
        if !engine.connection(self.id).send_tiny(header, payload) {
            return None;
        }
        Some(self.dispatch(engine, header.len).max(Sent::InLine))
    }

    /// Gets an operation on its way that the application has just started, with `len` bytes of a message.
    #[inline(always)]
    pub(in crate::driver) fn dispatch(&mut self, engine: &mut Engine, len: usize) -> Sent {
        self.batch.active = true;
        self.batch.bytes += HEADER + len.min(COUNTED_UP_TO);
        if std::mem::replace(&mut self.batch.begun, true) && self.batch.bytes < self.batch_len {
            self.join_batch(engine);
            return Sent::InMemory;
        }
        self.batch.bytes = 0;
        self.write_now(engine);
        Sent::Written
    }

    /// Leaves what is yet to be done for an operation to the next pass.
    #[inline(always)]
    fn join_batch(&mut self, engine: &mut Engine) {
        self.batch.queued = self.batch.queued.saturating_add(1);
        self.schedule(engine);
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
