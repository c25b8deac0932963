//! What a future does before it waits: it looks at the link itself, which saves the trip through the scheduler.

use super::{Progress, SCRATCH_LEN, Slot, shown};
use crate::driver::pace::Patience;
use crate::proto::{Delivery, Engine, Wanted};

/// A future that polls the link lets other threads have the lock after this many tries.
const POLLS_PER_LOCK: usize = 8;
const PEEKS_PER_LOCK: usize = 32;

/// How a receive's look for a short message has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Look {
    Taken,
    /// It should look again, after it has released the lock.
    Again,
    /// It should be posted.
    Wait,
}

impl Slot {
    /// Takes the message that is next in the link, as [`Engine::take_direct`] does, or that comes while this polls.
    #[inline(always)]
    pub(in crate::driver) fn take_direct(
        &mut self,
        engine: &mut Engine,
        scratch: &mut Vec<u8>,
        wanted: Wanted<'_>,
        to: &mut Delivery,
        patience: &mut Patience,
    ) -> Look {
        let mut peeks_left = None;
        while let Some(link) = self.link.as_mut().filter(|_| !self.unreadable)
            && let Some(bytes) = link.peek()
        {
            if bytes.is_empty() {
                peeks_left = Some(match peeks_left {
                    Some(0) => return self.on_nothing_found(patience),
                    Some(left) => left - 1,
                    None if engine.connection(self.id).output.has_work_in_flight() => break,
                    None if !self.may_busy_poll(engine, patience) => return Look::Wait,
                    None if self.awaits_reply() => PEEKS_PER_LOCK,
                    None => 0,
                });
                // Without this, many looks are in flight when the bytes come, and the CPU must take them all back.
                std::hint::spin_loop();
                continue;
            }
            let Some(len) = engine.take_direct((self.id, bytes), wanted, to) else { break };
            link.consume(len);
            self.on_reply();
            (self.batch.received, self.takes_directly) = (true, true);
            return Look::Taken;
        }
        self.read_instead(engine, scratch, patience)
    }

    #[inline(always)]
    fn on_nothing_found(&mut self, patience: &mut Patience) -> Look {
        self.batch.found_nothing = true;
        patience.spend(false);
        Look::Again
    }

    #[inline(never)]
    fn read_instead(
        &mut self,
        engine: &mut Engine,
        scratch: &mut Vec<u8>,
        patience: &mut Patience,
    ) -> Look {
        if !patience.is_spent() && self.read_peeked(engine, scratch) {
            patience.spend(true);
            return Look::Again;
        }
        if self.busy_poll(engine, scratch, patience) { Look::Again } else { Look::Wait }
    }

    /// Reads no further than the end of the next message, if that is short and lies in the link. The one behind
    /// it can then be taken directly. Returns whether it did.
    pub(in crate::driver) fn read_peeked(
        &mut self,
        engine: &mut Engine,
        scratch: &mut Vec<u8>,
    ) -> bool {
        let connection = engine.connection(self.id);
        let link = self.link.as_mut().filter(|_| self.failure.is_none());
        let Some(reach) = link.and_then(shown).and_then(|it| connection.reader.within_frame(it))
        else {
            return false;
        };
        let received = connection.output.counters.messages_received;
        match self.read_once(engine, scratch, reach, 1) {
            Ok(_) => (self.batch.received, self.takes_directly) = (true, true),
            Err(cause) => self.fail(cause, engine),
        }
        if engine.connection(self.id).output.counters.messages_received > received {
            self.on_reply();
        }
        // Only a pass answers what has been read.
        self.schedule(engine);
        true
    }

    /// Reads and writes as the pass would that is due. Its other work, and any failure, are left to that.
    /// Returns whether there is none of that.
    pub(in crate::driver) fn stand_in(
        &mut self,
        engine: &mut Engine,
        scratch: &mut Vec<u8>,
    ) -> bool {
        if !self.scheduled || self.failure.is_some() || self.link.is_none() {
            return false;
        }
        // A sender needs the peer's credit. A receiver reads for itself when it runs dry.
        if self.batch.queued > 0
            && let Err(cause) = self.read_once(engine, scratch, SCRATCH_LEN, 1)
        {
            self.fail(cause, engine);
        }
        self.write_now(engine);
        self.failure.is_none() && !engine.connection(self.id).output.has_work_in_flight()
    }

    /// Whether one operation has just left whole, and the application does not start them in bursts.
    #[inline(always)]
    fn expects_reply(&self) -> bool {
        self.batch.begun && self.batch.queued == 0 && !self.in_bursts
    }

    #[inline(always)]
    fn awaits_reply(&self) -> bool {
        self.expects_reply() && self.pace.is_spinning()
    }

    /// If a reply was expected, the next operation is the first of its batch again.
    #[inline(always)]
    fn on_reply(&mut self) {
        self.batch.begun &= !self.expects_reply();
    }

    /// Futures poll an unarmed link until they find nothing. They go on beyond that if it spins and a reply is due.
    #[inline(never)]
    fn may_busy_poll(&mut self, engine: &mut Engine, patience: &Patience) -> bool {
        (!self.batch.found_nothing || self.awaits_reply())
            && !patience.is_spent()
            && (self.pace.allows_busy_poll() || self.unarmed && !self.pace.is_spinning())
            && self.failure.is_none()
            && engine.connection(self.id).output.is_flushed()
            && !self.mappings.as_ref().is_some_and(|it| it.has_work())
    }

    /// Polls an unarmed link for a future that would otherwise wait. Returns whether the future should look again.
    #[inline]
    pub(in crate::driver) fn busy_poll(
        &mut self,
        engine: &mut Engine,
        scratch: &mut Vec<u8>,
        patience: &mut Patience,
    ) -> bool {
        if !self.may_busy_poll(engine, patience) {
            return false;
        }
        let expects_reply = self.expects_reply();
        let has_work = engine.connection(self.id).output.has_work_in_flight();
        let tries = if self.awaits_reply() { POLLS_PER_LOCK } else { 1 };
        let (rounds, tries) = if has_work { (tries, 1) } else { (1, tries) };
        for _ in 0..rounds {
            let mut step = self
                .read_once(engine, scratch, SCRATCH_LEN, tries)
                .map(|len| len.map_or(Progress::Idle, |_| Progress::Done));
            if has_work && matches!(step, Ok(Progress::Idle)) {
                step = self.collect(engine);
            }
            match step {
                Ok(Progress::Idle) => continue,
                // What has come may be for another task, so only the rest of it is waited for.
                Ok(_) if expects_reply => {
                    self.batch.begun = engine.connection(self.id).reader.is_in_mid_frame();
                }
                Ok(_) => {}
                Err(cause) => self.fail(cause, engine),
            }
            self.batch.received = true;
            patience.spend(true);
            return true;
        }
        self.on_nothing_found(patience);
        true
    }
}
