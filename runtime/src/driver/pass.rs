//! Moves bytes and work between a link and the engine. Each step does a bounded amount.

use std::sync::Arc;
use std::task::{Context, Poll};

use super::{Core, Slot, Transports, slot};
use crate::Result;
use crate::memory::Backing;
use crate::protocol::{Peer, PeerId};
use crate::transport::{Inbox, Work};

/// No multiple of a page. On Zen 3 the kernel's copy is over ten times slower while its destination is
/// 1 to 31 bytes further into a page than its source, and full reads of whole pages would stay so.
const SCRATCH_LEN: usize = (64 << 10) + 1216;
/// After a payload this long, more like it are expected. A read then takes little more than a
/// header, so that the next payload can go straight to its buffer.
const DIRECT_FROM: usize = 16 << 10;
const LOOKAHEAD: usize = 128;
const BYTES_PER_STEP: usize = 512 << 10;
const MESSAGES_PER_STEP: usize = 1024;
pub(super) const CALLS_PER_STEP: usize = 256;
/// A sending task writes by itself once this much waits.
const WRITE_FROM: usize = 256 << 10;
/// Pinning more than this would stall the executor.
const PIN_INLINE_UP_TO: usize = 2 << 20;

/// How a step ended.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Step {
    Idle,
    Done,
    CutShort,
}

impl Core {
    pub(super) fn read(&mut self, id: PeerId, cx: &mut Context<'_>, calls: usize) -> Result<Step> {
        let Some(link) = &mut slot(&mut self.slots, id).link else { return Ok(Step::Idle) };
        self.scratch.resize(SCRATCH_LEN, 0);
        let enough: usize = self.engine.peer(id).uptake().1 + MESSAGES_PER_STEP;
        let mut total: usize = 0;
        for _ in 0..calls {
            let peer: &Peer = self.engine.peer(id);
            if total >= BYTES_PER_STEP || peer.uptake().1 >= enough {
                break;
            }
            let reach: usize =
                if peer.last_payload_len() >= DIRECT_FROM { LOOKAHEAD } else { SCRATCH_LEN };
            let (mut inbox, target_len) = match peer.target() {
                Some(target) => {
                    (Inbox::with_target(target, &mut self.scratch[..reach]), target.len())
                }
                None => (Inbox::new(&mut self.scratch[..reach]), 0),
            };
            if link.poll_read(cx, &mut inbox)?.is_pending() {
                return Ok(if total == 0 { Step::Idle } else { Step::Done });
            }
            let filled: usize = inbox.filled();
            let direct: usize = filled.min(target_len);
            self.engine.feed(id, direct, &self.scratch[..filled - direct])?;
            total += filled;
        }
        Ok(Step::CutShort)
    }

    pub(super) fn collect(&mut self, id: PeerId, cx: &mut Context<'_>) -> Result<Step> {
        let Some(link) = &mut slot(&mut self.slots, id).link else { return Ok(Step::Idle) };
        for count in 0..MESSAGES_PER_STEP {
            match link.poll_completion(cx)? {
                Poll::Ready(completion) => self.engine.complete(id, completion)?,
                Poll::Pending => return Ok(if count == 0 { Step::Idle } else { Step::Done }),
            }
        }
        Ok(Step::CutShort)
    }

    pub(super) fn write(&mut self, id: PeerId) -> Result<Step> {
        let Some(link) = &mut slot(&mut self.slots, id).link else { return Ok(Step::Idle) };
        let mut total: usize = 0;
        for _ in 0..CALLS_PER_STEP {
            let more: bool = self.engine.pump(id);
            let peer: &mut Peer = self.engine.peer(id);
            if !peer.work.is_empty() {
                for (work_id, work) in peer.work.drain(..) {
                    pin_destination(&work, &self.transports);
                    link.submit(work_id, work)?;
                }
            }
            let before: usize = peer.outbox.len();
            let written: Poll<()> =
                link.poll_write(&mut Context::from_waker(&peer.driver), &mut peer.outbox)?;
            total += before.saturating_sub(peer.outbox.len());
            if written.is_pending() || !more {
                return Ok(if total == 0 { Step::Idle } else { Step::Done });
            }
            if total >= 2 * BYTES_PER_STEP {
                break;
            }
        }
        Ok(Step::CutShort)
    }

    /// Gets an operation that the application has just started on its way.
    ///
    /// The first since the endpoint's task last ran leaves at once, for latency. Those behind it
    /// wait for the task and share a write, for rate.
    #[inline]
    pub(crate) fn dispatch(&mut self, id: PeerId) {
        let slot: &mut Slot = slot(&mut self.slots, id);
        let peer: &mut Peer = self.engine.peer(id);
        slot.stirred = true;
        if std::mem::replace(&mut slot.bursting, true)
            && self.coalesce
            && peer.outbox.len() < WRITE_FROM
        {
            slot.queued = slot.queued.saturating_add(1);
            return peer.kick();
        }
        self.write_now(id);
    }

    fn write_now(&mut self, id: PeerId) {
        if slot(&mut self.slots, id).failure.is_none() {
            match self.write(id) {
                Ok(Step::CutShort) => self.engine.peer(id).kick(),
                Ok(_) => {}
                Err(cause) => self.fail(id, cause),
            }
        }
    }
}

/// Pins a pooled buffer the first time that a device is to fill it. The link copies through its own
/// buffers for as long as that is not done, or if it fails.
fn pin_destination(work: &Work, transports: &Transports) {
    let (Work::Receive(span) | Work::Read(span, _)) = work else { return };
    let Some(block) = span.block().filter(|block| block.backing.is_due_for_pinning()) else {
        return;
    };
    let (backing, transports): (Arc<Backing>, Transports) =
        (block.backing.clone(), transports.clone());
    let pin = move || {
        if let Err(error) = backing.pin(&transports) {
            tracing::info!(%error, "a receive buffer is not pinned, so its data is copied");
        }
    };
    match tokio::runtime::Handle::try_current() {
        Ok(runtime) if block.len() > PIN_INLINE_UP_TO => drop(runtime.spawn_blocking(pin)),
        _ => pin(),
    }
}
