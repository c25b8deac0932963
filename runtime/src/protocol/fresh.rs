//! The shortcut for short messages that are received in the order in which they came.
//!
//! They wait in a plain queue, behind everything in the mailbox, and a receive takes the first if it
//! fits. Only when that fails, or another kind of message comes, are they filed for matching.

use super::frame::{Header, TINY, space};
use super::mailbox::{Body, Delivery, Mailbox, Payload, Tiny};
use super::matcher::{Label, Pattern};
use super::{Engine, PeerId};
use crate::Result;

#[derive(Clone, Copy)]
pub(super) struct Fresh {
    /// A longer payload waits in a queue beside this one, so that entries stay plain data.
    tiny: Tiny,
    tag: u64,
    source: PeerId,
    len: u32,
}

impl Fresh {
    const BLANK: Self = Self { tiny: Tiny([0; TINY]), tag: 0, source: 0, len: 0 };

    #[inline(always)]
    fn label(&self) -> Label {
        Label { tag: self.tag, space: space::USER, source: self.source }
    }

    #[inline(always)]
    fn header(&self) -> Header {
        Header { tag: self.tag, len: self.len as usize, ..Header::default() }
    }
}

impl Payload {
    /// The bytes that it takes of the payload budget, if it is `len` long.
    #[inline(always)]
    pub(super) fn weight(&self, len: usize) -> usize {
        if matches!(self, Self::Tiny(_)) { 0 } else { len }
    }
}

impl Mailbox {
    /// The payload of the entry that was just taken from the queue.
    #[inline(always)]
    fn payload_of(&mut self, fresh: &Fresh) -> Payload {
        match fresh.len as usize {
            ..=TINY => Payload::Tiny(fresh.tiny),
            _ => Payload::Buffer(self.fresh_buffers.pop_front().expect("queued with its entry")),
        }
    }

    pub(super) fn has_fresh(&self, source: PeerId) -> bool {
        self.fresh.iter().any(|fresh| fresh.source == source)
    }
}

impl Engine {
    /// Takes a message that has come in one piece.
    #[inline(always)]
    pub(super) fn on_whole(
        &mut self,
        source: PeerId,
        header: Header,
        payload: Payload,
    ) -> Result<()> {
        let (peer, weight) = (&mut self.peers[source as usize], payload.weight(header.len));
        let seq: u64 = peer.accept(weight, &mut self.budget)?;
        peer.count_received(header.len);
        let label: Label = Label { tag: header.tag, space: space::USER, source };
        if header.space != space::USER
            || header.confirm
            || self.mailbox.posted.first(label).is_some()
        {
            let key: u32 = self.add_message(source, seq, header, Body::Whole(payload));
            self.place_message(key);
            return Ok(());
        }
        peer.receiving.messages += 1;
        peer.credit.hold(1, weight, &mut self.budget);
        let len: u32 = header.len as u32;
        let tiny: Tiny = match payload {
            Payload::Tiny(tiny) => tiny,
            Payload::Buffer(buffer) => {
                self.mailbox.fresh_buffers.push_back(buffer);
                Fresh::BLANK.tiny
            }
        };
        // Built in place: copying an entry whose fields were just written stalls the CPU.
        self.mailbox.fresh.push_back(Fresh::BLANK);
        *self.mailbox.fresh.back_mut().expect("just pushed") =
            Fresh { tiny, tag: header.tag, source, len };
        Ok(())
    }

    /// The caller has found nothing earlier in the mailbox.
    #[inline(always)]
    pub(super) fn take_fresh(&mut self, pattern: &Pattern) -> Option<Delivery> {
        let first: Fresh = *self.mailbox.fresh.front().filter(|it| pattern.accepts(it.label()))?;
        self.mailbox.fresh.pop_front();
        let (header, source) = (first.header(), first.source);
        self.free_credit(source, if header.len > TINY { header.len } else { 0 });
        let receiving = &mut self.peer(source).receiving;
        receiving.messages -= 1;
        receiving.taken += 1;
        Some(Delivery { header, source, payload: self.mailbox.payload_of(&first) })
    }

    /// Files messages up to the first that `wanted` accepts, and returns its key; or else all.
    #[inline]
    pub(super) fn file_fresh(&mut self, wanted: Option<&Pattern>) -> Option<u32> {
        while let Some(fresh) = self.mailbox.fresh.pop_front() {
            let body: Body = Body::Whole(self.mailbox.payload_of(&fresh));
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
