//! A queue pair, and the work requests posted to it.

use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tagwire_runtime::Result;

use super::audit::Audit;
use super::{
    CmId, CompletionQueue, FaultWatch, ProtectionDomain, SharedReceiveQueue, destroyed, footprint,
    made, status,
};
use crate::memlock::MemlockCharge;
use crate::sys;

/// The most entries of a send: a header from one place, and a payload from another.
const SEND_ENTRIES: usize = 2;

/// What kind of queue pair to make.
#[derive(Clone)]
pub(crate) struct QueuePairSpec {
    pub(crate) kind: sys::ibv_qp_type,
    pub(crate) sends: u32,
    /// The depth of its own receive queue, which is 0 if it has a `shared` one.
    pub(crate) receives: u32,
    pub(crate) shared: Option<Arc<SharedReceiveQueue>>,
    /// The most bytes inline. The device may allow fewer.
    pub(crate) inline: u32,
    /// Who hears of its asynchronous errors. Nobody does for a queue pair that the link can replace.
    pub(crate) watch: Option<Arc<FaultWatch>>,
}

/// A queue pair. When its drop returns, the device is done with all of its work requests.
pub(crate) struct QueuePair {
    raw: NonNull<sys::ibv_qp>,
    pub(crate) number: u32,
    pub(crate) spec: QueuePairSpec,
    /// Its connection, if rdma_cm made that. It must outlive the queue pair.
    pub(crate) connection: OnceLock<CmId>,
    _charge: Option<MemlockCharge>,
    queues: [Arc<CompletionQueue>; 2],
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for QueuePair {}
// SAFETY: as for `Send`.
unsafe impl Sync for QueuePair {}

impl QueuePair {
    pub(crate) fn new(
        sent: &Arc<CompletionQueue>,
        received: &Arc<CompletionQueue>,
        mut spec: QueuePairSpec,
    ) -> Result<Self> {
        let domain = &sent.watch.domain;
        let raw = loop {
            let mut attributes = sys::ibv_qp_init_attr {
                qp_context: spec.watch.as_ref().map_or(null_mut(), |watch| watch.as_context()),
                srq: spec.shared.as_ref().map_or(null_mut(), |shared| shared.raw.as_ptr()),
                send_cq: sent.raw.as_ptr(),
                recv_cq: received.raw.as_ptr(),
                cap: sys::ibv_qp_cap {
                    max_send_wr: spec.sends,
                    max_recv_wr: spec.receives,
                    max_send_sge: SEND_ENTRIES as u32,
                    max_recv_sge: spec.shared.is_none().into(),
                    max_inline_data: spec.inline,
                },
                qp_type: spec.kind,
                ..Default::default()
            };
            let create = domain.context.api.ibv_create_qp;
            // SAFETY: the domain and all of the queues are alive.
            match made(unsafe { create(domain.raw.as_ptr(), &mut attributes) }) {
                Ok(raw) => {
                    spec.inline = spec.inline.min(attributes.cap.max_inline_data);
                    break raw;
                }
                // No query gives the inline limit, and providers differ in how they refuse it.
                Err(_) if spec.inline > 0 => spec.inline = (spec.inline * 2 / 3) & !15,
                Err(cause) => return Err(domain.pin_error("create a queue pair", cause)),
            }
        };
        // SAFETY: the queue pair is alive.
        let number = unsafe { (*raw.as_ptr()).qp_num };
        let queues = [Arc::clone(sent), Arc::clone(received)];
        domain.audit.iter().for_each(|audit| audit.created(number, spec.sends, spec.inline));
        let footprint = footprint::queue_pair(spec.sends, spec.receives, spec.inline);
        let mut pair =
            Self { raw, number, spec, connection: OnceLock::new(), _charge: None, queues };
        pair._charge = domain.charge_queue(footprint)?;
        Ok(pair)
    }

    fn domain(&self) -> &ProtectionDomain {
        &self.queues[0].watch.domain
    }

    /// Changes the attributes in `mask`. On RoCE, setting an address may block to resolve it.
    pub(crate) fn modify(&self, mut to: sys::ibv_qp_attr, mask: u32) -> Result<()> {
        let context = &self.domain().context;
        // SAFETY: the queue pair is alive.
        status(unsafe { (context.api.ibv_modify_qp)(self.raw.as_ptr(), &mut to, mask as i32) })
            .map_err(|cause| match mask & sys::IBV_QP_AV {
                0 => context.error("set up a queue pair", cause),
                _ => context.error("reach the peer's RDMA address", cause),
            })
    }

    /// Moves it to the error state, in which it takes nothing more and flushes what it has.
    pub(crate) fn break_off(&self) -> Result<()> {
        let to = sys::ibv_qp_attr { qp_state: sys::IBV_QPS_ERR, ..Default::default() };
        self.modify(to, sys::IBV_QP_STATE)
    }

    /// # Safety
    /// The entry's memory must be registered for writing, and stay so, untouched, until the receive
    /// completes or the queue pair is dropped.
    #[inline]
    pub(crate) unsafe fn receive(&self, id: u64, mut entry: sys::ibv_sge) -> Result<()> {
        let context = &self.domain().context;
        let mut request =
            sys::ibv_recv_wr { wr_id: id, next: null_mut(), sg_list: &mut entry, num_sge: 1 };
        // SAFETY: the queue pair is alive, and the caller vouches for the memory.
        status(unsafe {
            let post = (*context.raw.as_ptr()).ops.post_recv.expect("every provider receives");
            post(self.raw.as_ptr(), &mut request, &mut null_mut())
        })
        .map_err(|cause| context.error("post a receive", cause))
    }

    /// Posts the batch as one chain, and empties it.
    ///
    /// # Safety
    /// Each entry's memory must be valid now if it is inline. Otherwise it must be registered, and
    /// stay so until this or a later request completes or the queue pair is dropped. The same goes
    /// for an address handle.
    #[inline]
    pub(crate) unsafe fn post(&self, batch: &mut SendBatch) -> Result<()> {
        let count = batch.requests.len();
        if count == 0 {
            return Ok(());
        }
        let context = &self.domain().context;
        self.domain().audit.iter().for_each(|audit| self.audit(audit, batch));
        let (first, entries) = (batch.requests.as_mut_ptr(), batch.entries.as_mut_ptr());
        // SAFETY: both vectors have `count` items, and the caller vouches for what they name.
        let code = unsafe {
            for at in 0..count {
                (*first.add(at)).sg_list = entries.add(at).cast();
                if at + 1 < count {
                    (*first.add(at)).next = first.add(at + 1);
                }
            }
            let post = (*context.raw.as_ptr()).ops.post_send.expect("every provider sends");
            post(self.raw.as_ptr(), first, &mut null_mut())
        };
        batch.posted += count as u64;
        batch.requests.clear();
        batch.entries.clear();
        status(code).map_err(|cause| context.error("post a work request", cause))
    }

    #[cold]
    fn audit(&self, audit: &Audit, batch: &SendBatch) {
        for (request, entries) in batch.requests.iter().zip(&batch.entries) {
            let entries = &entries[..request.num_sge as usize];
            let outcome = audit.posting(self.number, request, entries);
            outcome.unwrap_or_else(|fault| panic!("a NIC would not take {fault}"));
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.domain().audit.iter().for_each(|audit| audit.destroying(self.number));
        // SAFETY: this is the only owner.
        let code = unsafe { (self.domain().context.api.ibv_destroy_qp)(self.raw.as_ptr()) };
        destroyed("a queue pair", code);
    }
}

/// A work request for a send queue.
#[derive(Clone, Copy)]
pub(crate) struct WorkRequest {
    pub(crate) id: u64,
    pub(crate) opcode: sys::ibv_wr_opcode,
    /// `None` for no bytes, since mlx4 reads an empty entry as 2 GiB.
    pub(crate) entry: Option<sys::ibv_sge>,
    pub(crate) inline: bool,
    pub(crate) signalled: bool,
    pub(crate) target: sys::ibv_send_wr__bindgen_ty_2,
}

impl WorkRequest {
    #[inline]
    pub(crate) fn send(id: u64, entry: sys::ibv_sge) -> Self {
        let (opcode, target) = (sys::IBV_WR_SEND, Default::default());
        Self { id, opcode, entry: Some(entry), inline: false, signalled: false, target }
    }

    /// The same request as an RDMA write or read.
    #[inline]
    pub(crate) fn one_sided(mut self, write: bool, address: u64, rkey: u32) -> Self {
        self.opcode = if write { sys::IBV_WR_RDMA_WRITE } else { sys::IBV_WR_RDMA_READ };
        self.target.rdma.remote_addr = address;
        self.target.rdma.rkey = rkey;
        self
    }

    /// The same request as a datagram.
    #[inline]
    pub(crate) fn addressed(mut self, handle: &AddressHandle, number: u32, qkey: u32) -> Self {
        self.target.ud.ah = handle.raw.as_ptr();
        self.target.ud.remote_qpn = number;
        self.target.ud.remote_qkey = qkey;
        self
    }
}

/// Work requests that will be posted together.
#[derive(Default)]
pub(crate) struct SendBatch {
    requests: Vec<sys::ibv_send_wr>,
    entries: Vec<[sys::ibv_sge; SEND_ENTRIES]>,
    /// How many have been posted from it.
    pub(crate) posted: u64,
}

// SAFETY: the pointers in a request are followed only while it is posted.
unsafe impl Send for SendBatch {}

impl SendBatch {
    #[inline]
    pub(crate) fn push(&mut self, request: WorkRequest) {
        self.entries.push([request.entry.unwrap_or_default(), sys::ibv_sge::default()]);
        self.requests.push(sys::ibv_send_wr {
            wr_id: request.id,
            num_sge: request.entry.is_some().into(),
            opcode: request.opcode,
            send_flags: (u32::from(request.inline) * sys::IBV_SEND_INLINE)
                | (u32::from(request.signalled) * sys::IBV_SEND_SIGNALED),
            wr: request.target,
            ..Default::default()
        });
    }

    /// Gives the last request, which has one entry, a second one.
    #[inline]
    pub(crate) fn extend_last(&mut self, entry: sys::ibv_sge) {
        let last = self.requests.len() - 1;
        (self.entries[last][1], self.requests[last].num_sge) = (entry, 2);
    }

    /// Asks for a completion of the last request.
    #[inline]
    pub(crate) fn signal_last(&mut self) {
        if let Some(last) = self.requests.last_mut() {
            last.send_flags |= sys::IBV_SEND_SIGNALED;
        }
    }
}

/// On RoCE, a call that sets an address waits this long for the neighbour to answer. ARP repeats a request only
/// after the same time, so one lost packet fails the call.
pub(crate) const NEIGHBOUR_WAIT: Duration = Duration::from_secs(1);
/// So it is made up to this many times, which is as often as ARP asks.
pub(crate) const NEIGHBOUR_LOOKS: u32 = 3;

/// Whether such a call has waited in vain.
pub(crate) fn found_no_neighbour<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ETIMEDOUT))
}

/// The destination of datagrams.
pub(crate) struct AddressHandle {
    raw: NonNull<sys::ibv_ah>,
    domain: Arc<ProtectionDomain>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for AddressHandle {}

impl AddressHandle {
    pub(crate) fn new(
        domain: &Arc<ProtectionDomain>,
        mut vector: sys::ibv_ah_attr,
    ) -> Result<Self> {
        let context = &domain.context;
        // SAFETY: the domain is alive.
        let raw = made(unsafe { (context.api.ibv_create_ah)(domain.raw.as_ptr(), &mut vector) })
            .map_err(|cause| context.error("reach the peer's RDMA address", cause))?;
        Ok(Self { raw, domain: Arc::clone(domain) })
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        let code = unsafe { (self.domain.context.api.ibv_destroy_ah)(self.raw.as_ptr()) };
        destroyed("an address handle", code);
    }
}
