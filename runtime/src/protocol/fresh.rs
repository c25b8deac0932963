//! The shortcut for tiny messages that are received in the order in which they came.
//!
//! They wait in a plain queue, behind everything in the mailbox, and a receive takes the first if it
//! fits. Only when that fails, or another kind of message comes, are they filed for matching.

use super::frame::{Header, space};
use super::mailbox::{Body, Delivery, Mailbox, Payload, Tiny};
use super::matcher::{Label, Pattern};
use super::{Engine, PeerId};

pub(super) struct Fresh {
    bytes: Tiny,
    tag: u64,
    source: PeerId,
    len: u32,
}

impl Fresh {
    #[inline(always)]
    fn label(&self) -> Label {
        Label { tag: self.tag, space: space::USER, source: self.source }
    }

    #[inline(always)]
    fn header(&self) -> Header {
        Header { tag: self.tag, len: self.len as usize, ..Header::default() }
    }
}

impl Mailbox {
    pub(super) fn has_fresh(&self, source: PeerId) -> bool {
        self.fresh.iter().any(|fresh| fresh.source == source)
    }
}

impl Engine {
    /// Queues a plain message that no receive waits for, and says whether this is one.
    #[inline(always)]
    pub(super) fn queue_fresh(&mut self, source: PeerId, header: Header, bytes: Tiny) -> bool {
        let label: Label = Label { tag: header.tag, space: space::USER, source };
        if header.space != space::USER
            || header.confirm
            || self.mailbox.posted.first(label).is_some()
        {
            return false;
        }
        let peer = &mut self.peers[source as usize];
        peer.receiving.messages += 1;
        peer.credit.hold(1, 0, &mut self.budget);
        self.mailbox.fresh.push_back(Fresh {
            bytes,
            tag: header.tag,
            source,
            len: header.len as u32,
        });
        true
    }

    /// The caller has found nothing earlier in the mailbox.
    #[inline(always)]
    pub(super) fn take_fresh(&mut self, pattern: &Pattern) -> Option<Delivery> {
        let first: &Fresh = self.mailbox.fresh.front()?;
        if !pattern.accepts(first.label()) {
            return None;
        }
        let delivery: Delivery = Delivery {
            header: first.header(),
            source: first.source,
            payload: Payload::Tiny(first.bytes),
        };
        self.mailbox.fresh.pop_front();
        self.free_credit(delivery.source, 0);
        let receiving = &mut self.peer(delivery.source).receiving;
        receiving.messages -= 1;
        receiving.taken += 1;
        Some(delivery)
    }

    /// Files messages up to the first that `wanted` accepts, and returns its key; or else all.
    #[inline]
    pub(super) fn file_fresh(&mut self, wanted: Option<&Pattern>) -> Option<u32> {
        while let Some(fresh) = self.mailbox.fresh.pop_front() {
            let body: Body = Body::Whole(Payload::Tiny(fresh.bytes));
            // Nothing asks for the number of a message that is whole and unconfirmed.
            let key: u32 = self.mailbox.add(fresh.source, 0, fresh.header(), body);
            self.mailbox.queue(key);
            if wanted.is_some_and(|pattern| pattern.accepts(fresh.label())) {
                return Some(key);
            }
        }
        None
    }
}
