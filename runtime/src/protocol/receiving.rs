//! A message's way in: its header, the call for its payload, and the payload's arrival.

use std::collections::VecDeque;

use super::credit::Budget;
use super::frame::{Frame, Header, Lane, TINY};
use super::mailbox::{Body, Incoming, Payload, Progress, Receive, Standing};
use super::peer::{Peer, WorkId};
use super::{Engine, PeerId};
use crate::memory::Landing;
use crate::transport::{Span, Work};
use crate::{Buffer, Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Receiving {
    /// The number of headers so far.
    pub(super) count: u64,
    /// The number and key of each message that is not whole, sorted.
    incomplete: VecDeque<(u64, u32)>,
    /// Offers to fetch as the budget allows. Some may have been fetched by a match since.
    unfetched: VecDeque<u64>,
    /// How many of `incomplete` have not been asked for.
    offered: usize,
    /// How many of this peer's messages are in the mailbox.
    pub(super) messages: usize,
    /// How many the application has taken.
    pub(super) taken: u64,
}

impl Receiving {
    /// The number of messages that are whole along with all before them.
    #[inline]
    pub(super) fn whole(&self) -> u64 {
        self.incomplete.front().map_or(self.count, |&(seq, _)| seq)
    }

    #[inline]
    pub(super) fn has_unfetched(&self) -> bool {
        !self.unfetched.is_empty()
    }

    pub(super) fn has_offered(&self) -> bool {
        self.offered > 0
    }

    /// Whether a payload is on its way.
    pub(super) fn is_arriving(&self) -> bool {
        self.incomplete.len() > self.offered
    }

    fn position(&self, seq: u64) -> Option<usize> {
        self.incomplete.binary_search_by_key(&seq, |&(seq, _)| seq).ok()
    }

    fn key(&self, seq: u64) -> Option<u32> {
        self.position(seq).map(|index| self.incomplete[index].1)
    }

    fn settle(&mut self, seq: u64) {
        self.position(seq).and_then(|index| self.incomplete.remove(index));
    }
}

impl Peer {
    /// How many messages the application has taken, and how many wait for it.
    #[inline]
    pub(crate) fn uptake(&self) -> (u64, usize) {
        (self.receiving.taken, self.receiving.messages)
    }

    /// Checks a header and returns its message's number.
    #[inline]
    pub(super) fn accept(&mut self, eager: usize, budget: &mut Budget) -> Result<u64> {
        if self.closing.peer_closed {
            return Err(Error::protocol("a message after the close"));
        }
        self.credit.spend(eager, budget)?;
        self.receiving.count += 1;
        Ok(self.receiving.count - 1)
    }

    #[inline]
    pub(super) fn count_received(&mut self, len: usize) {
        self.counters.messages_received += 1;
        self.counters.bytes_received += len as u64;
    }
}

impl Engine {
    /// Checks the length of a message whose payload takes a buffer.
    #[inline]
    pub(super) fn check_len(&self, header: Header) -> Result<()> {
        if header.len > self.config.max_message_len() || header.len <= TINY {
            return Err(Error::protocol(format_args!("a message of {} bytes", header.len)));
        }
        Ok(())
    }

    /// Takes the header of a message that is offered or not short, and returns its number.
    pub(super) fn on_header(&mut self, id: PeerId, header: Header, eager: bool) -> Result<u64> {
        self.check_len(header)?;
        let seq: u64 =
            self.peers[id as usize].accept(if eager { header.len } else { 0 }, &mut self.budget)?;
        let key: u32 =
            self.add_message(id, seq, header, if eager { Body::Called } else { Body::Offered });
        let peer: &mut Peer = self.peer(id);
        peer.receiving.incomplete.push_back((seq, key));
        if !eager {
            peer.receiving.offered += 1;
            if peer.credit.could_hold(header.len) {
                peer.receiving.unfetched.push_back(seq);
            }
            if header.len <= peer.terms.eager_limit {
                peer.credit.widen_for(header.len);
            }
        }
        self.place_message(key);
        Ok(seq)
    }

    /// Fetches for a receive on `scope`. One on the worker never fails because of one peer, so if
    /// there is no memory for the payload, that peer's endpoint ends instead.
    pub(super) fn fetch_for(&mut self, key: u32, scope: Option<PeerId>) -> Result<()> {
        match self.fetch(key) {
            Err(error) if scope.is_none() => {
                self.peer(self.mailbox.messages[key as usize].source).condemn(error);
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Asks the sender for an offered payload.
    fn fetch(&mut self, key: u32) -> Result<()> {
        let Incoming { source, seq, header: Header { len, .. }, standing, .. } =
            self.mailbox.messages[key as usize];
        let peer: &mut Peer = self.peer(source);
        let placed: bool = peer.terms.placement && len > peer.terms.eager_limit;
        // A late buffer is a warm one, and may be a receive's own. A huge one is taken now, while
        // failing to get it costs only the receive.
        if placed || !peer.credit.could_hold(len) {
            let span: Span = self.land(key, placed)?;
            if placed {
                self.peer(source).submit(WorkId::Receive { seq }, Work::Receive(span));
            }
        } else {
            self.mailbox.messages[key as usize].body = Body::Called;
        }
        let peer: &mut Peer = &mut self.peers[source as usize];
        if standing == Standing::Queued {
            peer.credit.hold(0, len, &mut self.budget);
        }
        peer.receiving.offered -= 1;
        peer.post(Frame::Go { seq, lane: if placed { Lane::Placed } else { Lane::Stream } });
        Ok(())
    }

    /// Gives a message its final buffer: its receive's if that has one, else one from the pool.
    fn land(&mut self, key: u32, placed: bool) -> Result<Span> {
        let message: &mut Incoming = &mut self.mailbox.messages[key as usize];
        let lent: Option<Buffer> = match message.standing {
            Standing::Bound(receive) => self.mailbox.receives[receive as usize].buffer.take(),
            _ => None,
        };
        let landing: Landing =
            Landing::new(lent.map_or_else(|| self.pool.take(message.header.len), Ok)?);
        let span: Span = landing.span().truncated(message.header.len);
        message.body = Body::Arriving { landing, filled: 0, placed };
        Ok(span)
    }

    /// Where the next `len` bytes of message `seq` go, and the message's key.
    pub(super) fn on_data(&mut self, id: PeerId, seq: u64, len: usize) -> Result<(u32, Span)> {
        let unasked = || Error::protocol("data that was not asked for");
        let key: u32 = self.peer(id).receiving.key(seq).ok_or_else(unasked)?;
        let message: &Incoming = &self.mailbox.messages[key as usize];
        let mut room: Span = match &message.body {
            Body::Called => self.land(key, false)?,
            Body::Arriving { landing, placed: false, .. } => {
                landing.span().truncated(message.header.len)
            }
            _ => return Err(unasked()),
        };
        if let Body::Arriving { filled, .. } = &mut self.mailbox.messages[key as usize].body {
            room.advance(*filled);
            *filled += len.min(room.len());
        }
        if len == 0 || len > room.len() {
            return Err(unasked());
        }
        Ok((key, room.truncated(len)))
    }

    /// The bytes that `on_data` made room for are in.
    pub(super) fn on_data_end(&mut self, key: u32) -> Result<()> {
        let message: &Incoming = &self.mailbox.messages[key as usize];
        match message.body {
            Body::Arriving { filled, .. } if filled == message.header.len => self.make_whole(key),
            _ => Ok(()),
        }
    }

    pub(super) fn on_placed(&mut self, id: PeerId, seq: u64) -> Result<()> {
        let key: Option<u32> = self.peer(id).receiving.key(seq);
        let placed = |&key: &u32| {
            matches!(self.mailbox.messages[key as usize].body, Body::Arriving { placed: true, .. })
        };
        self.make_whole(key.filter(placed).ok_or_else(link_fault)?)
    }

    fn make_whole(&mut self, key: u32) -> Result<()> {
        let message: &mut Incoming = &mut self.mailbox.messages[key as usize];
        let Body::Arriving { landing, .. } = std::mem::replace(&mut message.body, Body::Called)
        else {
            unreachable!("the caller saw it arriving");
        };
        message.body = Body::Whole(Payload::Buffer(landing.finish().ok_or_else(link_fault)?));
        let peer: &mut Peer = &mut self.peers[message.source as usize];
        peer.receiving.settle(message.seq);
        peer.count_received(message.header.len);
        match message.standing {
            Standing::Bound(receive) => self.mailbox.receives[receive as usize].wake(),
            Standing::Doomed => drop(self.remove_message(key)),
            Standing::Queued | Standing::Loose => {}
        }
        Ok(())
    }

    /// Throws away a loose message.
    pub(super) fn discard(&mut self, key: u32) {
        let message: &mut Incoming = &mut self.mailbox.messages[key as usize];
        let peer: &mut Peer = &mut self.peers[message.source as usize];
        // Byte streams count on this to free their window; nobody else's confirms end up here.
        if message.header.confirm {
            peer.post(Frame::Matched { seq: message.seq });
        }
        match message.body {
            Body::Called | Body::Arriving { .. } => return message.standing = Standing::Doomed,
            Body::Offered => {
                peer.receiving.offered -= 1;
                peer.receiving.settle(message.seq);
                peer.post(Frame::Go { seq: message.seq, lane: Lane::Unwanted });
            }
            Body::Whole(_) | Body::Lost => {}
        }
        self.remove_message(key);
    }

    /// Fetches offers and grants credit, as far as the budgets allow.
    #[inline]
    pub(super) fn pump_receiving(&mut self, id: PeerId) {
        let peer: &Peer = self.peer(id);
        if peer.receiving.has_unfetched() || peer.credit.is_low() {
            self.spend_budget(id);
        }
    }

    fn spend_budget(&mut self, id: PeerId) {
        let mut starved: bool = false;
        while let Some(&seq) = self.peer(id).receiving.unfetched.front() {
            if let Some(key) = self.still_offered(id, seq) {
                let len: usize = self.mailbox.messages[key as usize].header.len;
                if !self.peers[id as usize].credit.can_hold(len, &self.budget, &mut starved) {
                    break;
                }
                // With no memory for it now, it is tried again when a receive matches it.
                let _ = self.fetch(key);
            }
            self.peer(id).receiving.unfetched.pop_front();
        }
        // Behind an offer that does not fit, those that were matched would pile up.
        let receiving: &mut Receiving = &mut self.peers[id as usize].receiving;
        if receiving.unfetched.len() > 2 * receiving.offered + 64 {
            let mut unfetched: VecDeque<u64> = std::mem::take(&mut receiving.unfetched);
            unfetched.retain(|&seq| self.still_offered(id, seq).is_some());
            self.peer(id).receiving.unfetched = unfetched;
        }
        let peer: &mut Peer = &mut self.peers[id as usize];
        if let Some(credit) = peer.credit.top_up(&mut self.budget, &mut starved) {
            peer.emit(credit);
        }
        if starved && !std::mem::replace(&mut peer.credit.starved, true) {
            self.budget.starved.push(id);
        }
    }

    fn still_offered(&self, id: PeerId, seq: u64) -> Option<u32> {
        let key: u32 = self.peers[id as usize].receiving.key(seq)?;
        matches!(self.mailbox.messages[key as usize].body, Body::Offered).then_some(key)
    }

    pub(super) fn wake_starved(&mut self) {
        for id in self.budget.starved.drain(..) {
            if let Some(peer) = self.peers.get_mut(id as usize) {
                peer.credit.starved = false;
                peer.kick();
            }
        }
    }

    /// Gives up the messages that will never be whole. No span of their buffers is left.
    pub(super) fn fail_receiving(&mut self, id: PeerId) {
        let receiving: &mut Receiving = &mut self.peer(id).receiving;
        (receiving.unfetched, receiving.offered) = (VecDeque::new(), 0);
        let mut widowed: Vec<u32> = Vec::new();
        for (_, key) in std::mem::take(&mut receiving.incomplete) {
            if self.mailbox.messages[key as usize].standing == Standing::Queued {
                self.unqueue(key);
                self.mailbox.messages[key as usize].body = Body::Lost;
                self.place_message(key);
                continue;
            }
            let message: &mut Incoming = &mut self.mailbox.messages[key as usize];
            let body: Body = std::mem::replace(&mut message.body, Body::Lost);
            let Standing::Bound(receive_key) = message.standing else {
                self.remove_message(key);
                continue;
            };
            let receive: &mut Receive = &mut self.mailbox.receives[receive_key as usize];
            if let (Some(_), None, Body::Arriving { landing, .. }) =
                (receive.capacity, &receive.buffer, body)
            {
                receive.buffer = landing.finish();
            }
            let lost_buffer: bool = receive.capacity.is_some() && receive.buffer.is_none();
            if receive.pattern.source.is_some() || lost_buffer {
                // It stays bound, so that the gap goes back in line if the receive is dropped.
                receive.wake();
            } else {
                receive.progress = Progress::Posted;
                self.remove_message(key);
                widowed.push(receive_key);
            }
        }
        widowed.sort_by_key(|&key| self.mailbox.receives[key as usize].order);
        widowed.into_iter().for_each(|key| self.place_receive(key));
    }
}

pub(crate) fn link_fault() -> Error {
    Error::new(ErrorKind::Io, "the transport reported work as finished that is not")
}
