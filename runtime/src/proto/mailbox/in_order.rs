//! The fast path for short messages that are received in the order in which they came.
//!
//! They wait in a plain queue for each sender, behind all of that sender's that the matcher has, and a receive
//! takes the first if it fits. Only when it does not, or another kind of message comes, do they move to the
//! matcher. Each has its order from the matcher, so a receive on the worker still finds the earliest of all.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BinaryHeap, VecDeque};

use super::payload::{Payload, Tiny};
use crate::Buffer;
use crate::proto::ids::{ConnectionId, Id};
use crate::proto::matching::Label;
use crate::wire::frame::{Header, Space, TINY};

/// An empty queue keeps room for this many messages.
const KEPT_CAPACITY: usize = 8;
const LONGEST_RUN: usize = 64;

/// A message that a receive has taken.
#[derive(Default)]
pub(crate) struct Delivery {
    pub(crate) header: Header,
    pub(crate) source: ConnectionId,
    pub(crate) payload: Payload,
}

#[derive(Clone, Copy)]
pub(super) struct ShortMessage {
    /// A longer payload waits in a queue beside this one, so that entries stay plain data.
    tiny: Tiny,
    tag: u64,
    pub(super) order: u64,
    pub(super) source: ConnectionId,
    pub(super) len: u32,
}

impl ShortMessage {
    #[inline(always)]
    fn new(source: ConnectionId, order: u64, header: Header, tiny: Tiny) -> Self {
        Self { tiny, tag: header.tag, order, source, len: header.len as u32 }
    }

    #[inline(always)]
    pub(super) fn label(&self) -> Label {
        Label { tag: self.tag, space: Space::USER, source: self.source }
    }
}

#[derive(Default)]
struct Queue {
    messages: VecDeque<ShortMessage>,
    buffers: VecDeque<Buffer>,
}

impl Queue {
    #[inline(never)]
    fn deliver_buffer(&mut self, to: &mut Delivery) {
        to.payload = Payload::Buffer(self.buffers.pop_front().expect("a longer message has one"));
    }
}

#[derive(Default)]
pub(super) struct InOrder {
    /// By sender, each with whether `fronts` has an entry for it.
    queues: Vec<(Queue, bool)>,
    /// For each sender with messages, an order that is no later than its first one's. Only a look for the
    /// earliest of all brings these up to date.
    fronts: BinaryHeap<Reverse<(u64, usize)>>,
    /// The room of a long queue that has run empty, for the next that grows. Idle senders thus keep none.
    spare: Queue,
    /// Tiny messages on their way to a queue. Adding them there one by one would take a call for each.
    run: Vec<ShortMessage>,
    len: usize,
}

impl InOrder {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn len_of(&self, source: ConnectionId) -> usize {
        self.queues.get(source.index()).map_or(0, |(queue, _)| queue.messages.len())
    }

    #[inline(always)]
    pub(super) fn push(
        &mut self,
        source: ConnectionId,
        order: u64,
        header: Header,
        payload: Payload,
    ) {
        let is_ready = |(queue, is_listed): &(Queue, bool)| {
            *is_listed && queue.messages.len() < queue.messages.capacity()
        };
        if !self.queues.get(source.index()).is_some_and(is_ready) {
            self.prepare(source, order, 1);
        }
        let (queue, _) = &mut self.queues[source.index()];
        let blank = ShortMessage::new(Default::default(), 0, Header::default(), Tiny([0; TINY]));
        let tiny = match payload {
            Payload::Tiny(tiny) => tiny,
            Payload::Buffer(buffer) => {
                queue.buffers.push_back(buffer);
                blank.tiny
            }
            Payload::InRegion(_) => unreachable!("it has had no receive"),
        };
        // It is built in place, since copying an entry whose fields were just written stalls the CPU.
        queue.messages.push_back(blank);
        *queue.messages.back_mut().expect("it was just pushed") =
            ShortMessage::new(source, order, header, tiny);
        self.len += 1;
    }

    /// Adds tiny messages, each with its order, until `next` has none. Returns their number.
    #[inline(always)]
    pub(super) fn push_tiny<'a>(
        &mut self,
        source: ConnectionId,
        mut next: impl FnMut() -> Option<(u64, Header, &'a [u8; TINY])>,
    ) -> u64 {
        let before = self.len;
        loop {
            self.run.clear();
            while self.run.len() < LONGEST_RUN
                && let Some((order, header, tiny)) = next()
            {
                self.run.push(ShortMessage::new(source, order, header, Tiny(*tiny)));
            }
            let Some(first) = self.run.first() else { break };
            self.prepare(source, first.order, self.run.len());
            self.queues[source.index()].0.messages.extend(&self.run);
            self.len += self.run.len();
            if self.run.len() < LONGEST_RUN {
                break;
            }
        }
        (self.len - before) as u64
    }

    /// Lists a sender, and gives its queue the spare room if `more` messages outgrow what it has.
    #[inline(never)]
    fn prepare(&mut self, source: ConnectionId, order: u64, more: usize) {
        if self.queues.len() <= source.index() {
            self.queues.resize_with(source.index() + 1, Default::default);
        }
        let (queue, is_listed) = &mut self.queues[source.index()];
        if !std::mem::replace(is_listed, true) {
            self.fronts.push(Reverse((order, source.index())));
        }
        let (needed, has) = (queue.messages.len() + more, queue.messages.capacity());
        if needed > has.max(KEPT_CAPACITY) && needed <= self.spare.messages.capacity() {
            self.spare.messages.append(&mut queue.messages);
            self.spare.buffers.append(&mut queue.buffers);
            std::mem::swap(queue, &mut self.spare);
        }
    }

    /// The first message from `source`, or with `None` the earliest of all.
    #[inline(always)]
    pub(super) fn first(&mut self, source: Option<ConnectionId>) -> Option<&ShortMessage> {
        let index = self.sender(source)?;
        self.queues.get(index)?.0.messages.front()
    }

    #[inline(always)]
    fn sender(&mut self, source: Option<ConnectionId>) -> Option<usize> {
        (!self.is_empty()).then(|| source.map_or_else(|| self.earliest_sender(), Id::index))
    }

    /// Some queue has a message.
    #[inline(never)]
    fn earliest_sender(&mut self) -> usize {
        loop {
            let is_alone = self.fronts.len() == 1;
            let mut earliest = self.fronts.peek_mut().expect("a sender with messages is listed");
            let Reverse((order, index)) = *earliest;
            let (queue, is_listed) = &mut self.queues[index];
            match queue.messages.front() {
                Some(first) if is_alone || first.order == order => return index,
                Some(first) => earliest.0.0 = first.order,
                None => {
                    *is_listed = false;
                    PeekMut::pop(earliest);
                }
            }
        }
    }

    /// Takes the [`first`](Self::first) message if it `is_wanted`, and returns its order.
    #[inline(always)]
    pub(super) fn pop_if(
        &mut self,
        source: Option<ConnectionId>,
        is_wanted: impl FnOnce(&ShortMessage) -> bool,
        to: &mut Delivery,
    ) -> Option<u64> {
        let index = self.sender(source)?;
        let (queue, _) = self.queues.get_mut(index)?;
        let message = queue.messages.front().filter(|it| is_wanted(it))?;
        let order = message.order;
        to.header = Header { tag: message.tag, len: message.len as usize, ..Header::default() };
        to.source = message.source;
        match message.len as usize {
            ..=TINY => to.payload.tiny_mut().0.copy_from_slice(&message.tiny.0),
            _ => queue.deliver_buffer(to),
        }
        queue.messages.pop_front();
        self.len -= 1;
        if queue.messages.is_empty() && queue.messages.capacity() > KEPT_CAPACITY {
            give_up_room(queue, &mut self.spare);
        }
        Some(order)
    }
}

#[inline(never)]
fn give_up_room(queue: &mut Queue, spare: &mut Queue) {
    if spare.messages.capacity() < queue.messages.capacity() {
        std::mem::swap(queue, spare);
    }
    if queue.messages.capacity() > KEPT_CAPACITY {
        *queue = Queue::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_earliest_of_all_is_found_whatever_was_taken_from_single_senders() {
        let (mut queues, sender) = (InOrder::default(), ConnectionId::from_index);
        let mut waiting = Vec::new();
        for order in 1..3000u64 {
            let source = sender((order * order / 7 % 5) as usize);
            queues.push(source, order, Header::default(), Payload::Tiny(Tiny([0; TINY])));
            waiting.push((order, source));
            // The queues fill and drain in waves.
            for step in 0..order / 100 % 2 * 3 {
                let from = Some(sender(((order + step) % 8) as usize)).filter(|it| it.index() < 5);
                let due =
                    waiting.iter().position(|&(_, source)| from.is_none_or(|it| it == source));
                let to = &mut Delivery::default();
                let found = queues.pop_if(from, |_| true, to).map(|order| (order, to.source));
                assert_eq!(found, due.map(|it| waiting.remove(it)));
            }
        }
        for (order, source) in waiting {
            assert_eq!(queues.first(None).map(|it| it.order), Some(order));
            queues.pop_if(Some(source), |_| true, &mut Delivery::default());
        }
        assert!(queues.is_empty());
        assert!(queues.queues.iter().all(|(it, _)| it.messages.capacity() <= KEPT_CAPACITY));
    }
}
