//! Pairs receives with messages.
//!
//! A receive is *bound* to a message as soon as the message's header is here, but takes it only when
//! it is polled and the payload is whole. Until then either can go back to its place in line.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use slab::Slab;

use super::frame::{Frame, Header, TINY, space};
use super::fresh::Fresh;
use super::matcher::{Label, Pattern, Posted, Unexpected};
use super::ops::remember;
use super::peer::Peer;
use super::{Engine, PeerId};
use crate::memory::Landing;
use crate::{Buffer, Error};

/// A payload that needs no buffer. Aligned, it moves as whole words.
#[derive(Clone, Copy, Debug)]
#[repr(align(8))]
pub(crate) struct Tiny(pub(crate) [u8; TINY]);

/// The bytes of a message. Its header has their number.
#[derive(Debug)]
pub(crate) enum Payload {
    Tiny(Tiny),
    Buffer(Buffer),
}

pub(super) enum Body {
    /// The payload is with the sender.
    Offered,
    /// It has been asked for, and gets its buffer when the first piece comes.
    Called,
    Arriving {
        landing: Landing,
        filled: usize,
        placed: bool,
    },
    Whole(Payload),
    /// The endpoint ended first. It stays in line, so that a receive on the endpoint fails at the
    /// gap rather than skip to a later message.
    Lost,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    /// Between two of the other states, within one call.
    Loose,
    Queued,
    Bound(u32),
    /// Nobody wants it, but its payload is on the way.
    Doomed,
}

pub(super) struct Incoming {
    pub(super) header: Header,
    pub(super) source: PeerId,
    pub(super) seq: u64,
    order: u64,
    pub(super) standing: Standing,
    pub(super) body: Body,
}

impl Incoming {
    #[inline]
    fn label(&self) -> Label {
        Label { tag: self.header.tag, space: self.header.space, source: self.source }
    }

    /// The bytes that it takes of the payload budget while it is queued.
    #[inline]
    fn weight(&self) -> usize {
        match &self.body {
            Body::Offered | Body::Lost => 0,
            Body::Whole(payload) => payload.weight(self.header.len),
            _ => self.header.len,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ReceiveId(u32);

pub(super) enum Progress {
    Posted,
    Bound(u32),
    Failed(Error),
}

pub(super) struct Receive {
    pub(super) pattern: Pattern,
    pub(super) order: u64,
    waker: Option<Waker>,
    /// The caller's buffer, unless the bound message is landing in it.
    pub(super) buffer: Option<Buffer>,
    pub(super) capacity: Option<usize>,
    pub(super) progress: Progress,
}

impl Receive {
    #[inline]
    pub(super) fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    pub(super) fn fail(&mut self, error: Error) {
        self.progress = Progress::Failed(error);
        self.wake();
    }
}

/// A message that a receive has taken.
pub(crate) struct Delivery {
    pub(crate) header: Header,
    pub(crate) source: PeerId,
    pub(crate) payload: Payload,
}

/// A receive's end, with the caller's buffer unless the payload is in it.
pub(crate) type Received = (Result<Delivery, Error>, Option<Buffer>);

#[derive(Default)]
pub(super) struct Mailbox {
    pub(super) messages: Slab<Incoming>,
    pub(super) receives: Slab<Receive>,
    pub(super) posted: Posted,
    unexpected: Unexpected,
    pub(super) fresh: VecDeque<Fresh>,
    pub(super) fresh_buffers: VecDeque<Buffer>,
    clock: u64,
}

impl Mailbox {
    #[inline]
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    #[inline]
    pub(super) fn add(&mut self, source: PeerId, seq: u64, header: Header, body: Body) -> u32 {
        let order: u64 = self.tick();
        self.messages.insert(Incoming {
            header,
            source,
            seq,
            order,
            standing: Standing::Loose,
            body,
        }) as u32
    }

    /// Returns the message's weight.
    #[inline]
    pub(super) fn queue(&mut self, key: u32) -> usize {
        let message: &mut Incoming = &mut self.messages[key as usize];
        message.standing = Standing::Queued;
        self.unexpected.insert(key, message.label(), message.order);
        message.weight()
    }
}

impl Engine {
    /// Takes the earliest message that fits if it is whole: a receive that need not wait.
    #[inline(always)]
    pub(crate) fn take_ready(&mut self, pattern: &Pattern) -> Option<Delivery> {
        let key: u32 = match self.first_filed(pattern) {
            Some(key) => key,
            None if self.mailbox.fresh.is_empty() => return None,
            None => match self.take_fresh(pattern) {
                Some(delivery) => return Some(delivery),
                None => self.first_queued(pattern)?,
            },
        };
        self.take_filed(key)
    }

    fn take_filed(&mut self, key: u32) -> Option<Delivery> {
        matches!(self.mailbox.messages[key as usize].body, Body::Whole(_)).then(|| {
            self.unqueue(key);
            self.deliver(key)
        })
    }

    /// Asks for the payload of the earliest message that fits, budget or not.
    pub(crate) fn hasten(&mut self, pattern: &Pattern) -> crate::Result<bool> {
        let Some(key) = self.first_queued(pattern) else { return Ok(false) };
        match self.mailbox.messages[key as usize].body {
            Body::Offered => self.fetch_for(key, pattern.source)?,
            Body::Lost => return Err(self.take_lost(key)),
            _ => {}
        }
        Ok(true)
    }

    pub(crate) fn probe(&mut self, pattern: &Pattern) -> Option<(PeerId, Header)> {
        let key: u32 = self.first_queued(pattern)?;
        let message: &Incoming = &self.mailbox.messages[key as usize];
        Some((message.source, message.header))
    }

    #[inline]
    fn first_queued(&mut self, pattern: &Pattern) -> Option<u32> {
        self.first_filed(pattern).or_else(|| self.file_fresh(Some(pattern)))
    }

    #[inline(always)]
    fn first_filed(&mut self, pattern: &Pattern) -> Option<u32> {
        if pattern.source.is_none() && !self.reads_any_source {
            self.reads_any_source = true;
            self.orphans.clear();
        }
        loop {
            let key: u32 = self.mailbox.unexpected.first(pattern)?;
            if pattern.source.is_some()
                || !matches!(self.mailbox.messages[key as usize].body, Body::Lost)
            {
                return Some(key);
            }
            self.take_lost(key);
        }
    }

    /// Removes a queued message that is lost, and returns why it is.
    #[cold]
    fn take_lost(&mut self, key: u32) -> Error {
        self.unqueue(key);
        self.remove_lost(key)
    }

    #[cold]
    fn remove_lost(&mut self, key: u32) -> Error {
        let source: PeerId = self.remove_message(key).source;
        self.peer(source).check_open().expect_err("the endpoint has ended")
    }

    pub(crate) fn post_receive(&mut self, pattern: Pattern, buffer: Option<Buffer>) -> ReceiveId {
        let order: u64 = self.mailbox.tick();
        let capacity: Option<usize> = buffer.as_ref().map(|buffer| buffer.len());
        let receive: Receive =
            Receive { pattern, order, waker: None, buffer, capacity, progress: Progress::Posted };
        let key: u32 = self.mailbox.receives.insert(receive) as u32;
        self.place_receive(key);
        ReceiveId(key)
    }

    /// Finds a message for a receive that has none and is not filed, or else files it.
    pub(super) fn place_receive(&mut self, key: u32) {
        let pattern: Pattern = self.mailbox.receives[key as usize].pattern;
        if let Some(message) = self.first_queued(&pattern) {
            self.unqueue(message);
            if !self.bind(key, message) {
                self.place_message(message);
            }
            return;
        }
        let receive: &mut Receive = &mut self.mailbox.receives[key as usize];
        match pattern.source.and_then(|id| self.peers[id as usize].end_of_messages()) {
            Some(error) => receive.fail(error.clone()),
            None => {
                receive.progress = Progress::Posted;
                self.mailbox.posted.insert(key, &pattern, receive.order);
            }
        }
    }

    /// Adds a message whose header has just come, and returns its key. `place_message` is next.
    #[inline]
    pub(super) fn add_message(
        &mut self,
        source: PeerId,
        seq: u64,
        header: Header,
        body: Body,
    ) -> u32 {
        self.file_fresh(None);
        self.peer(source).receiving.messages += 1;
        self.mailbox.add(source, seq, header, body)
    }

    /// Finds a receive for a loose message, or else queues it.
    #[inline]
    pub(super) fn place_message(&mut self, key: u32) {
        let label: Label = self.mailbox.messages[key as usize].label();
        while let Some(receive) = self.mailbox.posted.first(label) {
            self.mailbox.posted.remove(receive, &self.mailbox.receives[receive as usize].pattern);
            if self.bind(receive, key) {
                return;
            }
        }
        // A call posts its receive before it sends, so a reply without one is for a dropped call.
        if label.space == space::REPLY || self.peer(label.source).streams.is_over(label) {
            return self.discard(key);
        }
        let weight: usize = self.mailbox.queue(key);
        self.peers[label.source as usize].credit.hold(1, weight, &mut self.budget);
    }

    /// Makes a queued message loose.
    #[inline]
    pub(super) fn unqueue(&mut self, key: u32) {
        self.mailbox.unexpected.remove(key);
        let message: &mut Incoming = &mut self.mailbox.messages[key as usize];
        message.standing = Standing::Loose;
        let (source, weight) = (message.source, message.weight());
        self.free_credit(source, weight);
    }

    #[inline(always)]
    pub(super) fn free_credit(&mut self, source: PeerId, weight: usize) {
        let peer: &mut Peer = &mut self.peers[source as usize];
        peer.credit.release(weight, &mut self.budget);
        if peer.credit.is_low() || peer.receiving.has_unfetched() {
            peer.kick();
        }
        if self.budget.has_eased() {
            self.wake_starved();
        }
    }

    /// Binds a loose message, or fails the receive and returns false.
    #[inline]
    fn bind(&mut self, receive_key: u32, key: u32) -> bool {
        let receive: &mut Receive = &mut self.mailbox.receives[receive_key as usize];
        let message: &mut Incoming = &mut self.mailbox.messages[key as usize];
        if let Some(capacity) = receive.capacity.filter(|&capacity| capacity < message.header.len)
            && !matches!(message.body, Body::Lost)
        {
            let limit: String = format!("the buffer of {capacity} bytes; it stays queued");
            let error: Error = Error::too_large(message.header.len, limit);
            receive.fail(self.peers[message.source as usize].blame(&error));
            return false;
        }
        (receive.progress, message.standing) = (Progress::Bound(key), Standing::Bound(receive_key));
        match message.body {
            Body::Whole(_) => receive.wake(),
            Body::Offered => {
                let scope: Option<PeerId> = receive.pattern.source;
                if let Err(error) = self.fetch_for(key, scope) {
                    self.mailbox.receives[receive_key as usize].fail(error);
                    self.mailbox.messages[key as usize].standing = Standing::Loose;
                    return false;
                }
            }
            Body::Called | Body::Arriving { .. } | Body::Lost => {}
        }
        true
    }

    /// Once this is ready, the id is spent.
    pub(crate) fn poll_receive(&mut self, id: ReceiveId, waker: &Waker) -> Poll<Received> {
        let receive: &mut Receive = &mut self.mailbox.receives[id.0 as usize];
        let outcome: Result<u32, Error> = match &receive.progress {
            Progress::Bound(key)
                if matches!(self.mailbox.messages[*key as usize].body, Body::Whole(_)) =>
            {
                Ok(*key)
            }
            &Progress::Bound(key)
                if matches!(self.mailbox.messages[key as usize].body, Body::Lost) =>
            {
                Err(self.remove_lost(key))
            }
            Progress::Failed(error) => Err(error.clone()),
            _ => {
                remember(&mut receive.waker, waker);
                return Poll::Pending;
            }
        };
        let buffer: Option<Buffer> = self.mailbox.receives.remove(id.0 as usize).buffer;
        Poll::Ready((outcome.map(|key| self.deliver(key)), buffer))
    }

    /// The id is spent.
    pub(crate) fn cancel_receive(&mut self, id: ReceiveId) {
        let receive: Receive = self.mailbox.receives.remove(id.0 as usize);
        match receive.progress {
            Progress::Posted => self.mailbox.posted.remove(id.0, &receive.pattern),
            Progress::Bound(key) => {
                let message: &mut Incoming = &mut self.mailbox.messages[key as usize];
                message.standing = Standing::Loose;
                // Once an endpoint has ended, only receives on the worker wait, and those skip gaps.
                let skipped: bool = matches!(message.body, Body::Lost)
                    && self.mailbox.posted.first(message.label()).is_some();
                if skipped { drop(self.remove_message(key)) } else { self.place_message(key) }
            }
            Progress::Failed(_) => {}
        }
    }

    #[inline]
    fn deliver(&mut self, key: u32) -> Delivery {
        let Incoming { header, source, seq, body, .. } = self.remove_message(key);
        let Body::Whole(payload) = body else { unreachable!("only whole messages are taken") };
        let peer: &mut Peer = self.peer(source);
        peer.receiving.taken += 1;
        if header.confirm {
            peer.post(Frame::Matched { seq });
        }
        Delivery { header, source, payload }
    }

    #[inline]
    pub(super) fn remove_message(&mut self, key: u32) -> Incoming {
        let message: Incoming = self.mailbox.messages.remove(key as usize);
        self.peer(message.source).receiving.messages -= 1;
        message
    }

    /// Fails the receives that wait on this peer alone.
    pub(super) fn fail_posted(&mut self, id: PeerId, error: &Error) {
        for (key, receive) in &mut self.mailbox.receives {
            if matches!(receive.progress, Progress::Posted) && receive.pattern.source == Some(id) {
                self.mailbox.posted.remove(key as u32, &receive.pattern);
                receive.fail(error.clone());
            }
        }
    }

    pub(super) fn discard_matching(&mut self, pattern: &Pattern) {
        while let Some(key) = self.first_queued(pattern) {
            self.unqueue(key);
            self.discard(key);
        }
    }

    /// Throws away the peer's queued messages that `unwanted` picks, and returns their number.
    pub(super) fn discard_queued(
        &mut self,
        id: PeerId,
        unwanted: impl Fn(&Incoming) -> bool,
    ) -> usize {
        if self.peer(id).credit.waiting() == 0 {
            return 0;
        }
        self.file_fresh(None);
        let picked = self.mailbox.messages.iter().filter(|(_, message)| {
            message.source == id && message.standing == Standing::Queued && unwanted(message)
        });
        let keys: Vec<u32> = picked.map(|(key, _)| key as u32).collect();
        for &key in &keys {
            self.unqueue(key);
            self.discard(key);
        }
        keys.len()
    }
}
