//! Keeps revoked regions until siw has finished with them.
//!
//! siw's deregistration stops new requests, but not the copy or the read response that a queue pair
//! is in the middle of. A queue pair works in order, so the answer to a fence proves that to be over.

use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;

use futures::task::AtomicWaker;
use tagwire_runtime::transport::Span;

use crate::lock;

/// The revoked regions that one link has yet to post a fence for.
#[derive(Default)]
pub(crate) struct Revoked {
    regions: Mutex<Vec<Span>>,
    waker: AtomicWaker,
}

impl Revoked {
    /// Takes the regions. `waker` is woken by the next.
    pub(crate) fn take(&self, waker: &Waker) -> Vec<Span> {
        self.waker.register(waker);
        std::mem::take(&mut lock(&self.regions))
    }
}

/// The [`Revoked`] of each link on a device.
#[derive(Default)]
pub(crate) struct Revocations(Mutex<Vec<Weak<Revoked>>>);

impl Revocations {
    pub(crate) fn subscribe(&self) -> Arc<Revoked> {
        let revoked: Arc<Revoked> = Arc::default();
        let mut links = lock(&self.0);
        links.retain(|link| link.strong_count() > 0);
        links.push(Arc::downgrade(&revoked));
        revoked
    }

    /// Has every link hold `region`, which is deregistered by now.
    pub(super) fn announce(&self, region: &Span) {
        let links: Vec<Arc<Revoked>> = lock(&self.0).iter().filter_map(Weak::upgrade).collect();
        for link in links {
            lock(&link.regions).push(region.clone());
            link.waker.wake();
        }
    }
}
