//! The locks of a worker's regions: first come, first served.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::PeerId;

/// A region and a slot in it.
pub(super) type LockId = (u64, u64);

/// One request for a lock, by a peer or by the owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Claim {
    pub(super) peer: Option<PeerId>,
    pub(super) number: u64,
}

#[derive(Default)]
struct Lock {
    holders: usize,
    exclusive: bool,
    /// With whether each wants it alone.
    queue: VecDeque<(Claim, bool)>,
}

#[derive(Default)]
pub(super) struct Locks {
    locks: HashMap<LockId, Lock>,
    /// Each claim's lock, and whether it holds it.
    claims: HashMap<Claim, (LockId, bool)>,
    /// The locks whose holder died, until an exclusive holder has been told and has unlocked.
    tainted: foldhash::HashSet<LockId>,
    /// Claims that have just got their lock, with whether it is tainted. The caller drains this.
    pub(super) granted: Vec<(Claim, bool)>,
}

impl Locks {
    pub(super) fn knows(&self, claim: Claim) -> bool {
        self.claims.contains_key(&claim)
    }

    pub(super) fn tainted(&self) -> usize {
        self.tainted.len()
    }

    pub(super) fn is_tainted(&self, id: LockId) -> bool {
        self.tainted.contains(&id)
    }

    pub(super) fn acquire(&mut self, claim: Claim, id: LockId, exclusive: bool) {
        self.claims.insert(claim, (id, false));
        self.locks.entry(id).or_default().queue.push_back((claim, exclusive));
        self.pass_on(id);
    }

    /// Ends a claim, if it is known. `used` is false if its maker never learned that it held the lock.
    pub(super) fn release(&mut self, claim: Claim, used: bool) -> bool {
        let Some((id, held)) = self.remove(claim) else { return false };
        if held && used && self.locks[&id].exclusive {
            self.tainted.remove(&id);
        }
        self.pass_on(id);
        true
    }

    /// Ends all claims of a peer that is gone.
    pub(super) fn abandon(&mut self, peer: PeerId) {
        let mut touched: foldhash::HashSet<LockId> = foldhash::HashSet::default();
        for (_, (id, held)) in self.claims.extract_if(|claim, _| claim.peer == Some(peer)) {
            let lock: &mut Lock = self.locks.get_mut(&id).expect("a claim has a lock");
            if touched.insert(id) {
                lock.queue.retain(|(claim, _)| claim.peer != Some(peer));
            }
            if held {
                lock.holders -= 1;
                self.tainted.insert(id);
            }
        }
        touched.into_iter().for_each(|id| self.pass_on(id));
    }

    /// Forgets a region's locks, and returns their claims with whether each held its lock.
    pub(super) fn revoke(&mut self, region: u64) -> Vec<(Claim, bool)> {
        self.locks.retain(|id, _| id.0 != region);
        self.tainted.retain(|id| id.0 != region);
        let ended = self.claims.extract_if(|_, (id, _)| id.0 == region);
        ended.map(|(claim, (_, holds))| (claim, holds)).collect()
    }

    fn remove(&mut self, claim: Claim) -> Option<(LockId, bool)> {
        let (id, held) = self.claims.remove(&claim)?;
        let lock: &mut Lock = self.locks.get_mut(&id)?;
        match held {
            true => lock.holders -= 1,
            false => lock.queue.retain(|(each, _)| *each != claim),
        }
        Some((id, held))
    }

    fn pass_on(&mut self, id: LockId) {
        let Some(lock) = self.locks.get_mut(&id) else { return };
        while let Some(&(claim, exclusive)) = lock.queue.front() {
            if lock.holders > 0 && (exclusive || lock.exclusive) {
                return;
            }
            lock.queue.pop_front();
            (lock.holders, lock.exclusive) = (lock.holders + 1, exclusive);
            self.claims.insert(claim, (id, true));
            self.granted.push((claim, self.tainted.contains(&id)));
        }
        if lock.holders == 0 {
            self.locks.remove(&id);
        }
    }
}
