//! Unreliable datagrams, on a UD queue pair.
//!
//! A port owns its queues and slots, so it can outlive its link. Sends and receives have a
//! completion queue each, because different tasks may wait for them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tagwire_runtime::transport::DatagramPort;
use tagwire_runtime::{Error, ErrorKind, Result};

use crate::ibv::{
    AddressHandle, CompletionQueue, EventReader, NEIGHBOUR_LOOKS, QueuePair, QueuePairSpec,
    RegisteredPages, SendBatch, WorkRequest, found_no_neighbour, status_text,
};
use crate::memlock::PinPurpose;
use crate::path::Path;
use crate::random::random;
use crate::sys;
use crate::wire::{self, QueuePairAddress};

/// Every receive starts with room for a global routing header.
const GRH: usize = 40;
/// A slot holds the longest datagram of any port, because one that did not fit would break the
/// queue pair.
const SLOT: usize = 4096 + 64;
const SENDS: u32 = 63;
const RECEIVES: u32 = 255;
/// The depth of each queue when pinned memory is short.
const SHORT_DEPTH: u32 = 8;
/// A queue key with the top bit set is reserved for privileged programs.
const QKEY_MASK: u32 = u32::MAX >> 1;

pub(crate) struct UdPort {
    /// Declared first, so that it is destroyed before the memory and the address handle that its
    /// requests name.
    pair: QueuePair,
    /// The slots for receives, then those for sends.
    memory: RegisteredPages,
    peer: Option<(AddressHandle, QueuePairAddress)>,
    vector: sys::ibv_ah_attr,
    qkey: u32,
    mtu: usize,
    sent: Arc<CompletionQueue>,
    received: Arc<CompletionQueue>,
    arrived: VecDeque<sys::ibv_wc>,
    /// How many sends have been posted, and how many are known to be complete.
    posted: u64,
    completed: u64,
    batch: SendBatch,
    domain: Arc<crate::ibv::ProtectionDomain>,
    _pump: Arc<EventReader>,
}

impl UdPort {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let (device, domain) = (&path.device, &path.device.domain);
        if device.is_iwarp() {
            let text = format!("{} is an iWARP device, which has no datagrams", device.name());
            return Err(Error::new(ErrorKind::Unavailable, text));
        }
        let most = device.limits.work_requests.min(device.limits.completions);
        let wanted = path.host.config.receive_depth().unwrap_or(RECEIVES).min(most);
        let pin = |sends: u32, receives: u32, purpose: PinPurpose| {
            let len = (sends + receives) as usize * SLOT;
            RegisteredPages::new(domain, len, sys::IBV_ACCESS_LOCAL_WRITE, purpose)
                .map(|it| (it, sends, receives))
        };
        let (memory, sends, receives) =
            pin(SENDS.min(most), wanted, PinPurpose::Buffer).or_else(|error| {
                tracing::debug!(%error, depth = SHORT_DEPTH, "a datagram port gets short queues");
                pin(SHORT_DEPTH, SHORT_DEPTH.min(wanted), PinPurpose::Essential)
            })?;

        let sent = CompletionQueue::new(domain, sends, &path.runtime)?;
        let received = CompletionQueue::new(domain, receives, &path.runtime)?;
        let (kind, inline) = (sys::IBV_QPT_UD, path.depths.inline);
        let watch = Some(Arc::clone(&received.watch));
        let spec = QueuePairSpec { kind, sends, receives, shared: None, inline, watch };
        let pair = QueuePair::new(&sent, &received, spec)?;
        let qkey = random()? as u32 & QKEY_MASK;
        for (qp_state, mask) in [
            (sys::IBV_QPS_INIT, sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_QKEY),
            (sys::IBV_QPS_RTR, 0),
            (sys::IBV_QPS_RTS, sys::IBV_QP_SQ_PSN),
        ] {
            let to = sys::ibv_qp_attr {
                qp_state,
                qkey,
                pkey_index: path.pkey_index(),
                port_num: path.local.port,
                ..Default::default()
            };
            pair.modify(to, sys::IBV_QP_STATE | mask)?;
        }
        let port = Self {
            pair,
            memory,
            peer: None,
            vector: path.address_vector(),
            qkey,
            mtu: path.parameters.mtu as usize,
            sent,
            received,
            arrived: VecDeque::new(),
            posted: 0,
            completed: 0,
            batch: SendBatch::default(),
            domain: Arc::clone(domain),
            _pump: Arc::clone(&path.event_reader),
        };
        (0..receives).try_for_each(|slot| port.post_receive(slot.into()))?;
        Ok(port)
    }

    fn post_receive(&self, slot: u64) -> Result<()> {
        // SAFETY: the slot is in `memory`, and is left alone until it completes.
        unsafe { self.pair.receive(slot, self.memory.entry(slot as usize * SLOT, SLOT)) }
    }

    /// Takes at least one completion from `queue`, all of them successful.
    fn poll_queue<'a>(
        &self,
        queue: &CompletionQueue,
        cx: &mut Context<'_>,
        room: &'a mut [sys::ibv_wc],
    ) -> Poll<Result<&'a [sys::ibv_wc]>> {
        let mut count = queue.poll(room)?.len();
        if count == 0 && queue.arm(cx)? {
            count = queue.poll(room)?.len();
        }
        if let Some(failed) = room[..count].iter().find(|it| it.status != sys::IBV_WC_SUCCESS) {
            let (device, why) = (&self.domain.context.name, status_text(failed.status));
            let text = format!("the datagram queue pair on {device} failed: {why}");
            return Poll::Ready(Err(Error::new(ErrorKind::Io, text)));
        }
        queue.watch.health()?;
        if count == 0 { Poll::Pending } else { Poll::Ready(Ok(&room[..count])) }
    }
}

impl DatagramPort for UdPort {
    fn address(&self) -> Vec<u8> {
        wire::encode(&[QueuePairAddress { number: self.pair.number, secret: self.qkey }])
    }

    fn connect(&mut self, address: &[u8]) -> Result<usize> {
        let mut end: QueuePairAddress = wire::decode_one(address)?;
        end.secret &= QKEY_MASK;
        if self.peer.is_some() {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "the datagram port already has a peer",
            ));
        }
        let look = || AddressHandle::new(&self.domain, self.vector);
        let found = (1..NEIGHBOUR_LOOKS).map(|_| look()).find(|it| !found_no_neighbour(it));
        self.peer = Some((found.unwrap_or_else(look)?, end));
        Ok(self.mtu)
    }

    fn poll_send(&mut self, cx: &mut Context<'_>, datagram: &[u8]) -> Poll<Result<()>> {
        let (depth, len) = (u64::from(self.pair.spec.sends), datagram.len());
        // rxe would report success for a longer one, and drop it.
        let Some((handle, end)) = self.peer.as_ref().filter(|_| len <= self.mtu) else {
            let text = format!("a datagram needs a peer, and at most {} bytes", self.mtu);
            return Poll::Ready(Err(Error::new(ErrorKind::InvalidInput, text)));
        };
        if self.posted - self.completed == depth {
            let mut room: [sys::ibv_wc; 4] = Default::default();
            let done = ready!(self.poll_queue(&self.sent, cx, &mut room))?;
            self.completed = done[done.len() - 1].wr_id + 1;
        }
        let slot = self.pair.spec.receives as usize + (self.posted % depth) as usize;
        let entry = self.memory.entry(slot * SLOT, len);
        // SAFETY: the send that last used this slot has completed.
        unsafe { &mut *entry.bytes() }.copy_from_slice(datagram);
        self.batch.push(WorkRequest {
            entry: (len > 0).then_some(entry),
            inline: len > 0 && len <= self.pair.spec.inline as usize,
            signalled: (self.posted + 1).is_multiple_of(depth / 4),
            ..WorkRequest::send(self.posted, entry).addressed(handle, end.number, end.secret)
        });
        self.posted += 1;
        // SAFETY: the slot and the address handle outlive the queue pair.
        Poll::Ready(unsafe { self.pair.post(&mut self.batch) })
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        // The loop is bounded, so that a flood of datagrams from other senders cannot hold the
        // task.
        for _ in 0..self.pair.spec.receives + 1 {
            if self.arrived.is_empty() {
                let mut room: [sys::ibv_wc; 16] = Default::default();
                self.arrived.extend(ready!(self.poll_queue(&self.received, cx, &mut room))?);
            }
            let Some(done) = self.arrived.pop_front() else { continue };
            let ours = self.peer.as_ref().is_some_and(|(_, end)| end.number == done.src_qp);
            let len = (done.byte_len as usize).checked_sub(GRH);
            let len = len.filter(|&len| ours && len <= self.mtu.min(buffer.len()));
            if let Some(len) = len {
                let entry = self.memory.entry(done.wr_id as usize * SLOT + GRH, len);
                // SAFETY: the slot is in `memory`, and the device is done with it.
                buffer[..len].copy_from_slice(unsafe { &*entry.bytes() });
            }
            self.post_receive(done.wr_id)?;
            if let Some(len) = len {
                return Poll::Ready(Ok(len));
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}
