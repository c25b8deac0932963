//! Flushing, closing, and what is left when an endpoint has ended.
//!
//! Each side sends `Close` after its last message, at its application's wish or in answer to the
//! other's. The link is done when both have been acknowledged.

use std::collections::VecDeque;

use super::accessing::Barrier;
use super::frame::{Frame, space};
use super::mailbox::{Body, Incoming};
use super::ops::{OpId, Ops};
use super::peer::Peer;
use super::sending::Waiter;
use super::{Engine, PeerId};
use crate::transport::Outbox;
use crate::{Error, ErrorKind, Result};

/// What an ended peer costs beyond its messages.
const ORPHAN_COST: u64 = 4096;
const LEAST_FOR_ORPHANS: u64 = 64 << 20;

#[derive(Default)]
pub(super) struct Closing {
    /// Why new operations are refused, once either side has begun to close.
    refusal: Option<Error>,
    sent: bool,
    pub(super) peer_closed: bool,
    /// Why no more messages will come, once the application may know.
    silence: Option<Error>,
    /// Why the driver is to end the endpoint.
    fault: Option<Error>,
    said_deaf: bool,
    /// Set once the peer has said that it will acknowledge no more.
    peer_deaf: Option<Error>,
    ended: bool,
    /// Whether it has been without a handle since it ended.
    orphaned: bool,
    /// The result of `close`, once it is known.
    outcome: Option<Result<u64>>,
    acked: u64,
    ack_asked: u64,
    /// The peer wants acknowledgements until one reaches this.
    ack_wanted: u64,
    ack_sent: u64,
    /// With the count that each waits for, sorted.
    flushes: VecDeque<(u64, OpId)>,
    closers: Vec<OpId>,
    watchers: Vec<OpId>,
}

impl Peer {
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.closing.refusal.is_none()
    }

    #[inline]
    pub(crate) fn check_open(&self) -> Result<()> {
        self.closing.refusal.clone().map_or(Ok(()), Err)
    }

    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.closing.ended
    }

    #[inline]
    pub(crate) fn end_of_messages(&self) -> Option<&Error> {
        self.closing.silence.as_ref()
    }

    fn refuse_more(&mut self, why: &str) {
        if self.is_open() {
            self.closing.refusal = Some(self.blame(&Error::new(ErrorKind::Closed, why)));
        }
    }

    pub(crate) fn flush(&mut self, ops: &mut Ops) -> Result<OpId> {
        if self.has_ended() {
            return self.close(ops);
        }
        let op: OpId = ops.start(2);
        self.after_accesses(Barrier::Flush(op), ops);
        self.wait_in_line(op, Waiter::Flush, ops);
        Ok(op)
    }

    pub(super) fn await_ack(&mut self, op: OpId, ops: &mut Ops) {
        let count: u64 = self.sending.admitted;
        if self.closing.acked >= count {
            return ops.finish(op, Ok(0));
        }
        if let Some(error) = &self.closing.peer_deaf {
            return ops.finish(op, Err(error.clone()));
        }
        if std::mem::replace(&mut self.closing.ack_asked, count) < count {
            self.emit(Frame::Flush { count });
        }
        self.closing.flushes.push_back((count, op));
    }

    pub(crate) fn begin_close(&mut self) {
        self.refuse_more("the endpoint was closed on this side");
        self.kick();
    }

    pub(crate) fn close(&mut self, ops: &mut Ops) -> Result<OpId> {
        if let Some(outcome) = self.closing.outcome.clone() {
            return outcome.map(|_| ops.start(0));
        }
        self.begin_close();
        let op: OpId = ops.start(1);
        self.closing.closers.push(op);
        Ok(op)
    }

    /// An operation that fails with the reason why no more messages will come.
    pub(crate) fn watch(&mut self, ops: &mut Ops) -> Result<OpId> {
        self.closing.silence.clone().map_or(Ok(()), Err)?;
        let op: OpId = ops.start(1);
        self.closing.watchers.push(op);
        Ok(op)
    }

    /// Undoes what can be undone of a send, flush, close or watch whose future was dropped.
    pub(crate) fn withdraw(&mut self, op: OpId, ops: &mut Ops) {
        let closing: &mut Closing = &mut self.closing;
        let listed = |closing: &Closing| {
            closing.flushes.len() + closing.closers.len() + closing.watchers.len()
        };
        let before: usize = listed(closing);
        closing.flushes.retain(|(_, each)| *each != op);
        closing.closers.retain(|each| *each != op);
        closing.watchers.retain(|each| *each != op);
        match listed(closing) < before {
            true => ops.finish(op, Ok(0)),
            false => self.leave_line(op, ops),
        }
    }

    pub(super) fn on_flush(&mut self, count: u64) {
        self.closing.ack_wanted = self.closing.ack_wanted.max(count);
    }

    pub(super) fn on_ack(&mut self, count: u64, ops: &mut Ops) -> Result<()> {
        if count < self.closing.acked
            || count > self.sending.admitted + u64::from(self.closing.sent)
        {
            return Err(Error::protocol("an acknowledgement of what was not sent"));
        }
        self.closing.acked = count;
        while let Some(&(_, op)) =
            self.closing.flushes.front().filter(|(wanted, _)| *wanted <= count)
        {
            self.closing.flushes.pop_front();
            ops.finish(op, Ok(0));
        }
        Ok(())
    }

    pub(super) fn condemn(&mut self, cause: Error) {
        self.closing.fault.get_or_insert(cause);
        self.kick();
    }

    pub(super) fn on_deaf(&mut self, ops: &mut Ops) {
        let why: &str = "the peer dropped the endpoint with messages unread";
        let error: Error = self.blame(&Error::new(ErrorKind::Closed, why));
        if !self.close_is_acked() {
            self.settle_close(Err(error.clone()), ops);
        }
        self.closing.flushes.drain(..).for_each(|(_, op)| ops.finish(op, Err(error.clone())));
        self.fail_waiting(&error, ops);
        self.refuse_more(why);
        self.closing.peer_deaf = Some(error);
    }

    pub(super) fn is_deaf(&self) -> bool {
        self.closing.peer_deaf.is_some()
    }

    pub(super) fn on_close(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.closing.peer_closed, true) {
            return Err(Error::protocol("a second close"));
        }
        self.receiving.count += 1;
        self.refuse_more("the endpoint was closed by the peer");
        Ok(())
    }

    #[inline]
    pub(super) fn pump_closing(&mut self) {
        // While closing, the peer hears of everything unasked, since this side may soon be gone.
        if self.closing.ack_sent < self.closing.ack_wanted || !self.is_open() {
            let count: u64 = self.receiving.whole();
            if std::mem::replace(&mut self.closing.ack_sent, count) < count {
                self.emit(Frame::Ack { count });
            }
            if !self.is_open()
                && !self.closing.sent
                && self.sending.is_announced()
                && self.accessing.is_idle()
            {
                self.closing.sent = true;
                self.emit(Frame::Close {});
            }
        }
    }

    fn close_is_acked(&self) -> bool {
        self.closing.acked > self.sending.admitted
    }

    /// Whether the caller should flush the link and then call [`Engine::flushed`].
    ///
    /// An application often exits as soon as it hears of a close, so it hears only when the
    /// acknowledgement that the other side waits for is out of this process.
    #[inline]
    pub(crate) fn wants_flush(&self) -> bool {
        !self.is_open()
            && self.outbox.is_empty()
            && (self.closing.peer_closed || self.close_is_acked())
    }

    fn settle_close(&mut self, outcome: Result<u64>, ops: &mut Ops) {
        let outcome: &Result<u64> = self.closing.outcome.get_or_insert(outcome);
        self.closing.closers.drain(..).for_each(|op| ops.finish(op, outcome.clone()));
    }

    fn has_all(&self) -> bool {
        self.closing.peer_closed && self.receiving.whole() == self.receiving.count
    }
}

impl Engine {
    /// All that was written has left. Returns the endpoint's end, if the link has no more use.
    pub(crate) fn flushed(&mut self, id: PeerId) -> Option<Error> {
        let peer: &mut Peer = &mut self.peers[id as usize];
        let closed: Error = peer.closing.refusal.clone()?;
        if peer.close_is_acked() {
            peer.settle_close(Ok(0), &mut self.ops);
        }
        let done: bool = peer.close_is_acked() && peer.has_all();
        if peer.closing.peer_closed
            && !peer.receiving.is_arriving()
            && peer.closing.silence.is_none()
        {
            self.fall_silent(id, &closed);
        }
        done.then_some(closed)
    }

    /// An error if the endpoint must end although its link works.
    #[inline]
    pub(crate) fn check(&mut self, id: PeerId) -> Result<()> {
        let peer: &mut Peer = &mut self.peers[id as usize];
        peer.closing.fault.clone().map_or(Ok(()), Err)?;
        // A receive on the worker reads no byte stream, but any message gives a handle back.
        let heard = |(_, message): (usize, &Incoming)| {
            message.source == id && matches!(message.header.space, space::USER | space::REQUEST)
        };
        let deaf = || {
            !self.reads_any_source
                || !(self.mailbox.has_fresh(id) || self.mailbox.messages.iter().any(heard))
        };
        let stuck = || peer.receiving.has_offered() || peer.credit.is_spent();
        if !(peer.handles == 0 && !peer.receiving.is_arriving() && stuck() && deaf()) {
            return Ok(());
        }
        // The peer waits for reading that cannot happen. This side's own messages still go first,
        // unless the peer cannot read either.
        if !std::mem::replace(&mut peer.closing.said_deaf, true) {
            peer.emit(Frame::Deaf {});
        }
        if peer.close_is_acked() || peer.closing.peer_deaf.is_some() {
            return Err(Error::new(
                ErrorKind::Closed,
                "the endpoint was dropped with its receive budget full",
            ));
        }
        Ok(())
    }

    /// An error if the unread messages of ended endpoints leave no room for another peer.
    pub(crate) fn check_room(&self) -> Result<()> {
        let orphans = self.peers.iter().filter(|(_, peer)| peer.handles == 0 && peer.has_ended());
        let held: u64 = orphans.map(|(_, peer)| peer.credit.share() + ORPHAN_COST).sum();
        if held > self.budget.limit.max(LEAST_FOR_ORPHANS) {
            let text: &str =
                "unread messages of ended endpoints fill the worker_budget; receive them first";
            return Err(Error::new(ErrorKind::Exhausted, text));
        }
        Ok(())
    }

    /// Takes note that the application's last handle of the worker is gone.
    pub(crate) fn stop_reading_any_source(&mut self) {
        self.reads_any_source = false;
        self.peers
            .iter_mut()
            .filter(|(_, peer)| peer.handles == 0)
            .for_each(|(_, peer)| peer.kick());
    }

    fn fall_silent(&mut self, id: PeerId, why: &Error) {
        let closing: &mut Closing = &mut self.peers[id as usize].closing;
        closing.silence = Some(why.clone());
        closing.watchers.drain(..).for_each(|op| self.ops.finish(op, Err(why.clone())));
        self.fail_posted(id, why);
    }

    /// Ends everything on an endpoint whose link has been dropped, and returns how it ended.
    pub(crate) fn end(&mut self, id: PeerId, cause: &Error) -> Error {
        let peer: &mut Peer = &mut self.peers[id as usize];
        let orderly: Option<Error> = peer.closing.refusal.clone().filter(|_| peer.has_all());
        let delivered: bool = peer.close_is_acked()
            || peer.closing.peer_closed
                && peer.closing.acked == peer.sending.admitted
                && peer.sending.is_announced()
                && peer.accessing.is_idle();
        // A close that was orderly for what came in may still have lost what was going out.
        let outgoing: Error = match (&orderly, &peer.closing.peer_deaf) {
            (None, _) => peer.blame(cause),
            (Some(closed), _) if delivered => closed.clone(),
            (Some(_), Some(deaf)) => deaf.clone(),
            (Some(_), None) => peer.blame(&cause.context("it closed without all that was sent")),
        };
        let error: Error = orderly.unwrap_or_else(|| outgoing.clone());
        peer.closing.ended = true;
        peer.closing.refusal = Some(error.clone());
        // These hold spans of the buffers that go back to their owners below.
        (peer.outbox, peer.work) = (Outbox::default(), Vec::new());
        (peer.reader, peer.serving) = Default::default();

        let ops: &mut Ops = &mut self.ops;
        peer.settle_close(if delivered { Ok(0) } else { Err(outgoing.clone()) }, ops);
        peer.closing.flushes.drain(..).for_each(|(_, op)| ops.finish(op, Err(outgoing.clone())));
        peer.fail_sending(&outgoing, ops);
        peer.fail_accessing(&outgoing, ops);
        peer.credit.end(&mut self.budget);
        self.fail_locking(id, &error);
        self.fail_receiving(id);
        self.fall_silent(id, &error);
        self.wake_starved();
        self.orphan(id);
        error
    }

    /// Takes note that one of the application's handles is gone.
    pub(crate) fn release(&mut self, id: PeerId) {
        let peer: &mut Peer = self.peer(id);
        peer.handles -= 1;
        if peer.handles == 0 {
            peer.begin_close();
            self.orphan(id);
        }
    }

    /// Unread messages outlive their endpoint, for receives on the worker. An application that has
    /// never made one probably never will, so it keeps only the latest.
    fn orphan(&mut self, id: PeerId) {
        let peer: &mut Peer = self.peer(id);
        if peer.handles > 0 || !peer.has_ended() {
            return;
        }
        if !std::mem::replace(&mut peer.closing.orphaned, true) {
            self.discard_queued(id, |message| {
                matches!(message.body, Body::Lost)
                    || !matches!(message.header.space, space::USER | space::REQUEST)
            });
        }
        if self.forget_if_unused(id) || self.reads_any_source {
            return;
        }
        self.orphans.push_back(id);
        let cost = |peer: &Peer| peer.credit.share() + ORPHAN_COST;
        let mut total: u64 =
            self.orphans.iter().map(|&each| cost(&self.peers[each as usize])).sum();
        while total > self.budget.limit / 4
            && let Some(oldest) = self.orphans.pop_front()
        {
            total -= cost(self.peer(oldest));
            let count: usize = self.discard_queued(oldest, |_| true);
            let peer: &str = &self.peers[oldest as usize].terms.name;
            tracing::warn!(peer, count, "discarding unread messages of a dropped endpoint");
            self.forget_if_unused(oldest);
        }
    }

    fn forget_if_unused(&mut self, id: PeerId) -> bool {
        let unused: bool = self.peer(id).receiving.messages == 0;
        if unused {
            self.retired.add(&self.peers.remove(id as usize).counters);
            self.forgotten.push(id);
        }
        unused
    }
}
