//! Joins the protocol to links and to tokio.
//!
//! All of a worker's state is behind one lock. Each endpoint has a task that moves bytes between
//! its link and the engine, and one that watches whether the peer is alive.

mod lock;
mod lookout;
mod pass;
mod task;
mod watchdog;

use std::sync::{Arc, Weak};

pub(crate) use self::lock::Shared;
pub(crate) use self::task::start;
use crate::api::{Facts, Handle};
use crate::protocol::{Engine, PeerId};
use crate::transport::{Link, LinkCounters, Transport};
use crate::{Counters, Endpoint, Error};

pub(crate) type Transports = Arc<[Arc<dyn Transport>]>;

/// What the worker's lock guards.
pub(crate) struct Core {
    pub(crate) engine: Engine,
    /// By peer.
    slots: Vec<Option<Slot>>,
    /// Where links put bytes whose place is not known yet. It is empty between passes, so all share it.
    scratch: Vec<u8>,
    transports: Transports,
    coalesce: bool,
}

/// An endpoint's link, and what goes with it.
struct Slot {
    link: Option<Box<dyn Link>>,
    facts: Arc<Facts>,
    handle: Weak<Handle>,
    /// A failure found outside the endpoint's task, which that has yet to act on.
    failure: Option<Error>,
    /// Whether the next operation should wait for the task, to share a write with those behind it.
    bursting: bool,
    /// The operations that have done so since the last pass.
    queued: u32,
    /// Whether the application has started anything since the last pass.
    stirred: bool,
    lookout: lookout::Lookout,
    /// What the endpoint's counters include of the link's.
    counted: LinkCounters,
}

#[inline]
fn slot(slots: &mut [Option<Slot>], id: PeerId) -> &mut Slot {
    slots[id as usize].as_mut().expect("a peer has a slot")
}

impl Core {
    pub(crate) fn link(&mut self, id: PeerId) -> Option<&mut Box<dyn Link>> {
        slot(&mut self.slots, id).link.as_mut()
    }

    /// A handle for the application. It is a new one if all earlier ones are gone.
    #[inline]
    pub(crate) fn endpoint(&mut self, shared: &Arc<Shared>, id: PeerId) -> Endpoint {
        let slot: &mut Slot = slot(&mut self.slots, id);
        Endpoint(slot.handle.upgrade().unwrap_or_else(|| {
            let handle: Arc<Handle> = Arc::new(Handle::new(shared.clone(), id, slot.facts.clone()));
            slot.handle = Arc::downgrade(&handle);
            self.engine.peer(id).handles += 1;
            handle
        }))
    }

    pub(crate) fn release(&mut self, id: PeerId) {
        self.engine.release(id);
        self.free_slots();
    }

    pub(crate) fn revoke(&mut self, region: u64) {
        let Some(span) = self.engine.revoke(region) else { return };
        let links = self.slots.iter_mut().flatten().filter_map(|slot| slot.link.as_mut());
        links.for_each(|link| link.detach(&span));
    }

    fn free_slots(&mut self) {
        self.engine.forgotten.drain(..).for_each(|id| self.slots[id as usize] = None);
    }

    pub(crate) fn endpoint_counters(&mut self, id: PeerId) -> Counters {
        self.count_link(id);
        self.engine.peer(id).counters
    }

    pub(crate) fn worker_counters(&mut self) -> Counters {
        (0..self.slots.len()).for_each(|id| self.count_link(id as PeerId));
        self.engine.counters()
    }

    fn count_link(&mut self, id: PeerId) {
        let Some(Slot { link: Some(link), counted, .. }) = &mut self.slots[id as usize] else {
            return;
        };
        let before: LinkCounters = std::mem::replace(counted, link.counters());
        let counters: &mut Counters = &mut self.engine.peer(id).counters;
        counters.bytes_copied += counted.bytes_copied.saturating_sub(before.bytes_copied);
        counters.link_operations += counted.operations.saturating_sub(before.operations);
    }

    /// Has the endpoint's task end it.
    fn fail(&mut self, id: PeerId, cause: Error) {
        slot(&mut self.slots, id).failure.get_or_insert(cause);
        self.engine.peer(id).kick();
    }
}
