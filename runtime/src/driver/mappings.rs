//! The regions of one peer that this process has mapped, and the puts and gets that wait to be copied.
//!
//! To the protocol this is a device like any other, with work and completions. A region that cannot be
//! mapped is reached by frames, so its owner has the last word on a wrong or revoked key.

use std::collections::VecDeque;
use std::io;

use foldhash::{HashMap, HashSet};
use slab::Slab;

use crate::memory::{Effect, MappedPages, Quota, Share, Terms};
use crate::transport::{RemoteAddress, Span, Work};
use crate::wire::frame::{RegionId, Status};
use crate::{Access, Key};

/// When this many regions have failed to map, they are forgotten and so tried again.
const MOST_FAILED: usize = 1024;

/// The pages that a process has touched count as its resident memory, although they are the owner's. So of
/// the regions that were mapped unasked, only this much stays in its page tables between accesses.
const RESIDENT_UP_TO: usize = 8 << 20;

static RESIDENT: Quota = Quota::new();

pub(crate) struct MappedRegion {
    terms: Terms,
    pages: MappedPages,
    /// `None` while its pages are evicted after each access.
    resident: Option<Share>,
}

impl MappedRegion {
    /// Comparing the words one by one keeps them in registers.
    #[inline(always)]
    fn has_terms_of(&self, key: &Key) -> bool {
        self.terms.iter().zip(key.0.terms()).all(|(&ours, its)| ours == its)
    }

    /// As [`MappedPages::access`].
    #[inline(always)]
    pub(crate) fn access<T>(&self, effect: Effect, access: impl FnOnce(&Span) -> T) -> Option<T> {
        let outcome = self.pages.access(effect, access);
        if self.resident.is_none() {
            self.pages.evict();
        }
        outcome
    }
}

#[derive(Default)]
pub(super) struct Mappings {
    regions: Slab<MappedRegion>,
    places: HashMap<RegionId, usize>,
    /// The place of the region that was used last, which spares the next access its lookup.
    latest: usize,
    /// How many regions were left when the revoked ones were last unmapped.
    kept: usize,
    /// Whether the system keeps this process from the peer's descriptors.
    denied: bool,
    failed: HashSet<RegionId>,
    work: VecDeque<(u64, Work)>,
}

impl Mappings {
    /// The region that `key` opens, which is mapped on first use.
    #[inline(always)]
    pub(super) fn open(&mut self, key: &Key) -> Option<&MappedRegion> {
        if !self.regions.get(self.latest).is_some_and(|it| it.has_terms_of(key)) {
            self.latest = self.find(key)?;
        }
        let region = self.regions.get_mut(self.latest).filter(|it| it.pages.is_open())?;
        if region.resident.is_none() {
            let was_asked = key.access().contains(Access::MAPPED);
            region.resident = RESIDENT.take(if was_asked { 0 } else { key.len() }, RESIDENT_UP_TO);
        }
        Some(region)
    }

    #[inline(never)]
    fn find(&mut self, key: &Key) -> Option<usize> {
        let place = self.places.get(&key.0.region).copied().or_else(|| self.map(key))?;
        self.regions[place].has_terms_of(key).then_some(place)
    }

    #[cold]
    fn map(&mut self, key: &Key) -> Option<usize> {
        let location =
            key.location().filter(|_| !self.denied && !self.failed.contains(&key.0.region))?;
        let (terms, writable) = (key.0.terms(), key.access().contains(Access::WRITE));
        let pages = MappedPages::open(location, key.len(), terms, writable).inspect_err(|error| {
            if self.failed.len() == MOST_FAILED {
                self.failed.clear();
            }
            self.failed.insert(key.0.region);
            self.denied = error.kind() == io::ErrorKind::PermissionDenied;
            if error.kind() == io::ErrorKind::NotFound {
                tracing::info!("a region is revoked or is not in /proc, so its owner is asked");
            } else {
                tracing::warn!(%error, "cannot map a peer's region, so its owner serves it");
            }
        });
        let pages = pages.ok()?;
        if self.regions.len() >= 2 * self.kept {
            self.regions.retain(|_, region| region.pages.is_open());
            self.places.retain(|_, &mut place| self.regions.contains(place));
            self.kept = self.regions.len();
        }
        let place = self.regions.insert(MappedRegion { terms, pages, resident: None });
        self.places.insert(key.0.region, place);
        Some(place)
    }

    /// The start of the region, for the work that [`submit`](Self::submit) takes.
    pub(super) fn resolve(&mut self, key: &Key) -> Option<RemoteAddress> {
        self.open(key).map(|_| RemoteAddress::new(0, key.0.region.0))
    }

    /// Queues a write or a read.
    pub(super) fn submit(&mut self, id: u64, work: Work) {
        self.work.push_back((id, work));
    }

    #[inline]
    pub(super) fn has_work(&self) -> bool {
        !self.work.is_empty()
    }

    /// Does the oldest work, with what was submitted in a row under the same id.
    pub(super) fn copy_next(&mut self) -> Option<Copied> {
        let (id, region) = self.work.front().map(|(id, work)| (*id, parts(work).1.key))?;
        let row = self.work.iter().take_while(|(each, _)| *each == id).map(|(_, work)| work);
        let (count, len) =
            row.clone().fold((0, 0), |(count, len), it| (count + 1, len + parts(it).0.len()));
        let region = self.places.get(&RegionId(region)).map(|&place| &self.regions[place]);
        let region = region.filter(|it| it.pages.is_open());
        let copied = region.and_then(|region| region.access(Effect::Copy, |data| copy(data, row)));
        self.work.drain(..count);
        let status = if copied.is_some() { Status::Ok } else { Status::Revoked };
        Some(Copied { id, count, len, status })
    }
}

/// The end of `count` pieces of work, which had `len` bytes together.
pub(super) struct Copied {
    pub(super) id: u64,
    pub(super) count: usize,
    pub(super) len: usize,
    pub(super) status: Status,
}

fn parts(work: &Work) -> (&Span, RemoteAddress) {
    match work {
        Work::Write(local, remote) | Work::Read(local, remote) => (local, *remote),
        _ => unreachable!("the link sends and receives"),
    }
}

fn copy<'a>(data: &Span, row: impl Iterator<Item = &'a Work>) {
    let mut row = row.peekable();
    while let Some(work) = row.next() {
        if let Some((local, remote)) = row.peek().map(|next| parts(next)) {
            local.prefetch(0);
            data.prefetch(remote.address as usize);
        }
        let (local, remote) = parts(work);
        let (offset, len) = (remote.address as usize, local.len());
        match work {
            Work::Write(..) => data.copy_from(offset, local, 0..len),
            _ => local.copy_from(0, data, offset..offset + len),
        }
    }
}
