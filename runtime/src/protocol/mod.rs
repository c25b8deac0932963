//! The protocol, as a state machine with no I/O, no clock and no `unsafe`.
//!
//! An [`Engine`] holds one worker's state. Calls from the API and bytes from links go in; bytes in
//! each peer's outbox, work for its link and wakeups come out.

#![forbid(unsafe_code)]

mod accessing;
mod closing;
mod credit;
pub(crate) mod frame;
mod fresh;
mod locking;
mod locks;
mod mailbox;
pub(crate) mod matcher;
mod ops;
mod peer;
mod reader;
mod receiving;
mod sending;
mod serving;
mod streams;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;

use slab::Slab;

pub(crate) use self::accessing::{Request, Transfer};
use self::credit::Budget;
use self::locking::Claims;
use self::locks::Locks;
use self::mailbox::Mailbox;
pub(crate) use self::mailbox::{Delivery, Payload, ReceiveId};
pub(crate) use self::ops::{OpId, Ops};
use self::peer::WorkId;
pub(crate) use self::peer::{Peer, Terms};
pub(crate) use self::receiving::link_fault;
use self::serving::Regions;
use crate::memory::Pool;
use crate::transport::Completion;
use crate::{Config, Counters, Result};

/// A peer's number. It is used again only after the peer has been [forgotten](Engine::forgotten).
pub(crate) type PeerId = u32;

pub(crate) struct Engine {
    config: Config,
    pool: Arc<Pool>,
    pub(crate) peers: Slab<Peer>,
    pub(crate) ops: Ops,
    mailbox: Mailbox,
    budget: Budget,
    regions: Regions,
    locks: Locks,
    own_claims: Claims,
    /// Whether the application receives on the worker, and so can read what no endpoint can.
    reads_any_source: bool,
    /// Ended peers without a handle whose messages are unread, oldest first.
    orphans: VecDeque<PeerId>,
    /// Peers that are gone for good, for the caller to drain.
    pub(crate) forgotten: Vec<PeerId>,
    /// The counters of those.
    retired: Counters,
}

impl Engine {
    pub(crate) fn new(config: Config, pool: Arc<Pool>) -> Self {
        Self {
            budget: Budget::new(&config),
            config,
            pool,
            peers: Slab::new(),
            ops: Ops::default(),
            mailbox: Mailbox::default(),
            regions: Regions::default(),
            locks: Locks::default(),
            own_claims: Claims::default(),
            reads_any_source: false,
            orphans: VecDeque::new(),
            forgotten: Vec::new(),
            retired: Counters::default(),
        }
    }

    pub(crate) fn add_peer(&mut self, terms: Terms) -> PeerId {
        self.peers.insert(Peer::new(terms, &self.config, &mut self.budget)) as PeerId
    }

    #[inline]
    pub(crate) fn peer(&mut self, id: PeerId) -> &mut Peer {
        &mut self.peers[id as usize]
    }

    pub(crate) fn counters(&self) -> Counters {
        let mut total: Counters = self.retired;
        self.peers.iter().for_each(|(_, peer)| total.add(&peer.counters));
        total
    }

    /// Whether nothing is left of any peer or operation.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn is_empty(&self) -> bool {
        let mail: usize =
            self.mailbox.messages.len() + self.mailbox.fresh.len() + self.mailbox.receives.len();
        self.peers.len() + self.ops.len() + mail == 0 && self.budget.in_use() == 0
    }

    /// Moves what is due into the peer's outbox. Returns whether more waits for room there.
    #[inline]
    pub(crate) fn pump(&mut self, id: PeerId) -> bool {
        self.pump_receiving(id);
        let peer: &mut Peer = &mut self.peers[id as usize];
        peer.pump_messages(&mut self.ops);
        let more: bool = peer.pump_bulk(&mut self.ops, &self.regions);
        peer.pump_closing();
        more || peer.has_sendable_message()
    }

    /// Takes the end of a piece of work from the peer's link. An error ends the endpoint.
    pub(crate) fn complete(&mut self, id: PeerId, completion: Completion) -> Result<()> {
        let peer: &mut Peer = &mut self.peers[id as usize];
        match WorkId::from(completion.id) {
            WorkId::Send { charge } => {
                completion.result.map(|()| peer.refund(charge, &mut self.ops))
            }
            WorkId::Receive { seq } => completion.result.and_then(|()| self.on_placed(id, seq)),
            WorkId::Access { serial } => {
                let outcome: Result<u64> = completion.result.map(|()| 0);
                peer.finish_piece(serial, outcome, &mut self.ops)
            }
        }
    }
}
