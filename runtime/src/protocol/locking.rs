//! Asking for locks, and answering those who ask.

use foldhash::HashMap;

use super::accessing::Barrier;
use super::frame::{Frame, Status};
use super::locks::Claim;
use super::ops::{OpId, Ops};
use super::peer::Peer;
use super::serving::refusal;
use super::{Engine, PeerId};
use crate::{Access, Error, Result};

/// The most locks that one peer holds or awaits here.
const MOST_CLAIMS: usize = 65_536;
/// With this many locks left behind by dead holders, only those can be taken.
const MOST_TAINTED: usize = 1 << 20;

/// The claims between this worker and one other, or itself.
#[derive(Default)]
pub(super) struct Claims {
    next: u64,
    unanswered: HashMap<u64, OpId>,
    /// How many the other side has here.
    theirs: usize,
}

impl Claims {
    fn start(&mut self, ops: &mut Ops) -> (u64, OpId) {
        let op: OpId = ops.start(1);
        self.next += 1;
        self.unanswered.insert(self.next, op);
        (self.next, op)
    }

    /// An answer may cross the claim's withdrawal, so an unknown one is no error.
    pub(super) fn answer(&mut self, claim: u64, outcome: Result<u64>, ops: &mut Ops) {
        if let Some(op) = self.unanswered.remove(&claim) {
            ops.finish(op, outcome);
        }
    }
}

impl Engine {
    /// Asks `owner`, or this worker, for a lock. The operation's value is one if a holder died.
    pub(crate) fn lock(
        &mut self,
        owner: Option<PeerId>,
        region: u64,
        slot: u64,
        exclusive: bool,
    ) -> Result<(u64, OpId)> {
        let Some(id) = owner else {
            let (number, op) = self.own_claims.start(&mut self.ops);
            self.locks.acquire(Claim { peer: None, number }, (region, slot), exclusive);
            self.tell_granted();
            return Ok((number, op));
        };
        let peer: &mut Peer = &mut self.peers[id as usize];
        peer.check_open()?;
        let (claim, op) = peer.claims.start(&mut self.ops);
        peer.emit(Frame::Lock { claim, region, slot, exclusive });
        Ok((claim, op))
    }

    /// Ends a claim. If it was `used`, the lock passes on after the accesses begun so far.
    pub(crate) fn unlock(&mut self, owner: Option<PeerId>, claim: u64, used: bool) {
        let Some(id) = owner else {
            self.own_claims.answer(claim, Ok(0), &mut self.ops);
            self.locks.release(Claim { peer: None, number: claim }, used);
            return self.tell_granted();
        };
        let peer: &mut Peer = &mut self.peers[id as usize];
        peer.claims.answer(claim, Ok(0), &mut self.ops);
        match used {
            true => peer.after_accesses(Barrier::Unlock { claim }, &mut self.ops),
            false => peer.post(Frame::Unlock { claim, used }),
        }
    }

    pub(super) fn on_lock(
        &mut self,
        id: PeerId,
        number: u64,
        region: u64,
        slot: u64,
        exclusive: bool,
    ) -> Result<()> {
        let claim: Claim = Claim { peer: Some(id), number };
        if self.locks.knows(claim) {
            return Err(Error::protocol("a lock claimed twice"));
        }
        let peer: &mut Peer = &mut self.peers[id as usize];
        let crowded: bool = peer.claims.theirs >= MOST_CLAIMS
            || self.locks.tainted() >= MOST_TAINTED && !self.locks.is_tainted((region, slot));
        let needed: Access = if exclusive { Access::WRITE } else { Access::READ };
        match self.regions.open(region, needed).err().or(crowded.then_some(Status::TooManyLocks)) {
            Some(status) => peer.emit(Frame::Locked { claim: number, status, holder_died: false }),
            None => {
                peer.claims.theirs += 1;
                self.locks.acquire(claim, (region, slot), exclusive);
                self.tell_granted();
            }
        }
        Ok(())
    }

    pub(super) fn on_unlock(&mut self, id: PeerId, number: u64, used: bool) {
        if self.locks.release(Claim { peer: Some(id), number }, used) {
            self.peer(id).claims.theirs -= 1;
            self.tell_granted();
        }
    }

    fn tell(&mut self, claim: Claim, status: Status, holder_died: bool) {
        match claim.peer {
            Some(id) => {
                self.peer(id).post(Frame::Locked { claim: claim.number, status, holder_died })
            }
            None => {
                let outcome = if status == Status::Ok {
                    Ok(holder_died.into())
                } else {
                    Err(refusal(status))
                };
                self.own_claims.answer(claim.number, outcome, &mut self.ops);
            }
        }
    }

    fn tell_granted(&mut self) {
        while let Some((claim, holder_died)) = self.locks.granted.pop() {
            self.tell(claim, Status::Ok, holder_died);
        }
    }

    pub(super) fn revoke_locks(&mut self, region: u64) {
        for (claim, holds) in self.locks.revoke(region) {
            if let Some(id) = claim.peer {
                self.peer(id).claims.theirs -= 1;
            }
            if !holds {
                self.tell(claim, Status::Revoked, false);
            }
        }
    }

    pub(super) fn fail_locking(&mut self, id: PeerId, error: &Error) {
        let claims: Claims = std::mem::take(&mut self.peer(id).claims);
        claims.unanswered.into_values().for_each(|op| self.ops.finish(op, Err(error.clone())));
        if claims.theirs > 0 {
            self.locks.abandon(id);
            self.tell_granted();
        }
    }
}
