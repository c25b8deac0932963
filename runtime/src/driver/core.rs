//! What a worker's lock guards, and the turning of the protocol's events into wakeups.

use std::sync::Arc;
use std::task::{Poll, Waker};

use foldhash::HashMap;
use tokio::net::TcpStream;
use tokio::runtime;

use super::farewell::Farewell;
use super::pace::{AHEAD, PASSES_PER_TURN, Patience, Spinning};
use super::ready::{LinkSignal, ReadyList};
use super::slot::{EndpointInfo, Look, Next, Sent, Slot};
use super::waiters::Waiters;
use crate::context::{Claimant, Resources, WorkerId};
use crate::memory::{Effect, Pool, Span};
use crate::proto::locks::{Answer, Claim, Claims};
use crate::proto::{
    Connection, ConnectionId, Delivery, Engine, Event, Events, Garbage, Id, LockRequest, OpId,
    Parameters, Pattern, ReceiveId, Received, Room, Wanted,
};
use crate::transport::{Link, RemoteAddress};
use crate::wire::frame::{ClaimId, Frame, Header, RegionId};
use crate::{Counters, Error, ErrorKind, Key, Result};

/// What must wait until the worker's lock is released.
#[derive(Default)]
pub(super) struct Deferred {
    pub(super) garbage: Vec<Garbage>,
    pub(super) wakers: Vec<Waker>,
    pub(super) answers: Vec<Answer<Claimant>>,
}

/// The token of the worker's own claims. A connection's has its serial number above its id.
const OWN_TOKEN: u64 = 0;

/// A connection, as the driver keeps it. `H` is what the holder of the lock keeps for its handles.
struct Driven<H> {
    slot: Slot,
    claimant: Claimant,
    handles: H,
}

pub(crate) struct Core<H> {
    pub(crate) engine: Engine,
    pub(crate) waiters: Waiters,
    pub(super) deferred: Deferred,
    context: Arc<Resources>,
    worker: WorkerId,
    /// By connection id.
    connections: Vec<Option<Driven<H>>>,
    connections_made: u32,
    /// The ready list of each driver task, with its number of links. A link belongs to the runtime that
    /// connected it, so a worker has more than one task only if it connects from several runtimes.
    tasks: HashMap<runtime::Id, (Arc<ReadyList>, usize)>,
    /// It is empty between passes, so all links share it.
    scratch: Vec<u8>,
    own_claims: Claims,
    spinning: Spinning,
}

#[inline(always)]
fn driven<H>(connections: &mut [Option<Driven<H>>], id: ConnectionId) -> &mut Driven<H> {
    connections[id.index()].as_mut().expect("a connection has a slot")
}

/// The application's calls.
impl<H> Core<H> {
    pub(super) fn new(context: Arc<Resources>, worker: WorkerId, pool: Arc<Pool>) -> Self {
        Self {
            engine: Engine::new(context.config.clone(), pool, context.regions.clone()),
            waiters: Waiters::default(),
            deferred: Deferred::default(),
            context,
            worker,
            connections: Vec::new(),
            connections_made: 0,
            tasks: HashMap::default(),
            scratch: Vec::new(),
            own_claims: Claims::default(),
            spinning: Spinning::default(),
        }
    }

    #[inline]
    pub(super) fn handles(&mut self, id: ConnectionId) -> &mut H {
        &mut driven(&mut self.connections, id).handles
    }

    pub(crate) fn link(&mut self, id: ConnectionId) -> Option<&mut Box<dyn Link>> {
        driven(&mut self.connections, id).slot.link.as_mut()
    }

    /// Makes an access to the region that `key` opens, if it is mapped and one may start. The inner value is
    /// `None` if a revocation overtook it.
    #[inline(always)]
    pub(crate) fn access_mapped<T>(
        &mut self,
        id: ConnectionId,
        key: &Key,
        effect: Effect,
        access: impl FnOnce(&Span, &mut Counters) -> T,
    ) -> Option<Option<T>> {
        let connection = self.engine.connection(id);
        let mappings = driven(&mut self.connections, id).slot.mappings.as_mut();
        let mappings = mappings.filter(|_| connection.may_use_mappings())?;
        Some(
            mappings
                .open(key)?
                .access(effect, |data| access(data, &mut connection.output.counters)),
        )
    }

    /// The start of the region that `key` opens, unless puts and gets to it travel as frames.
    pub(crate) fn resolve(
        &mut self,
        id: ConnectionId,
        key: &Key,
        transport: &str,
    ) -> Option<RemoteAddress> {
        let slot = &mut driven(&mut self.connections, id).slot;
        match &mut slot.mappings {
            Some(mappings) if self.engine.connection(id).may_use_mappings() => {
                mappings.resolve(key)
            }
            Some(_) => None,
            None => slot.link.as_ref()?.resolve(key.part(transport)?),
        }
    }

    /// Starts an operation on a connection, and gets it on its way.
    #[inline]
    pub(crate) fn start(
        &mut self,
        id: ConnectionId,
        start: impl FnOnce(&mut Connection, OpId, &mut Events),
    ) -> OpId {
        let (op, (connection, events)) = (self.waiters.start(), self.engine.split(id));
        start(connection, op, events);
        self.dispatch(id, 0);
        op
    }

    /// Takes a copy of a short payload, if it can leave at once or is tiny and needs no wait for admission.
    #[inline(always)]
    pub(crate) fn send_at_once(
        &mut self,
        id: ConnectionId,
        header: Header,
        payload: &[u8],
    ) -> Option<Sent> {
        driven(&mut self.connections, id).slot.send(id, &mut self.engine, header, payload)
    }

    /// Whether the worker has had more links at once than one turn of the driver serves.
    #[inline]
    pub(crate) fn has_many_links(&self) -> bool {
        self.connections.len() > PASSES_PER_TURN
    }

    /// Gets what the application has just started on its way, which has `len` bytes if it is a message.
    #[inline]
    pub(crate) fn dispatch(&mut self, id: ConnectionId, len: usize) {
        driven(&mut self.connections, id).slot.dispatch(&mut self.engine, len);
    }

    /// Has the driver end a connection. The operation finishes when it has.
    pub(crate) fn abort(&mut self, id: ConnectionId, reason: String) -> OpId {
        let text = format!("the endpoint was aborted on this side: {reason}");
        driven(&mut self.connections, id).slot.abort_reason.get_or_insert(reason);
        let (op, (connection, events)) = (self.waiters.start(), self.engine.split(id));
        connection.abort(op, Error::new(ErrorKind::PeerLost, text), events);
        op
    }

    /// Polls a link for a future that would otherwise wait, if that pays. Returns whether it did.
    #[inline(always)]
    fn busy_poll(&mut self, source: Option<ConnectionId>, patience: &mut Patience) -> bool {
        self.spinning.link_for(source).is_some_and(|id| {
            driven(&mut self.connections, id).slot.busy_poll(
                &mut self.engine,
                &mut self.scratch,
                patience,
            )
        })
    }

    /// Takes a short message that has come in order, or else looks for one in the link.
    #[inline(always)]
    pub(crate) fn take_short(
        &mut self,
        wanted: Wanted<'_>,
        to: &mut Delivery,
        patience: &mut Patience,
    ) -> Look {
        if self.engine.take_in_order(wanted, to).is_some() {
            return Look::Taken;
        }
        // With a copy, the caller can keep the pattern in registers.
        self.take_from_link(Wanted { pattern: &{ *wanted.pattern }, ..wanted }, to, patience)
    }

    #[inline(never)]
    fn take_from_link(
        &mut self,
        wanted: Wanted<'_>,
        to: &mut Delivery,
        patience: &mut Patience,
    ) -> Look {
        let link = self.spinning.link_for(wanted.pattern.source);
        let Some(id) = link.filter(|_| self.engine.has_none_for(wanted.pattern)) else {
            return Look::Wait;
        };
        let slot = &mut driven(&mut self.connections, id).slot;
        slot.take_direct(&mut self.engine, &mut self.scratch, wanted, to, patience)
    }

    /// Posts a receive whose task must yield. It gets the message that is next in its link now, so that no pass
    /// need read for it.
    pub(crate) fn post_for_later(&mut self, pattern: Pattern, room: Option<Room>) -> ReceiveId {
        let source = self.spinning.link_for(pattern.source);
        if let Some(id) = source.filter(|_| self.engine.has_none_for(&pattern)) {
            driven(&mut self.connections, id).slot.read_peeked(&mut self.engine, &mut self.scratch);
        }
        self.engine.post_receive(pattern, room)
    }

    /// Once this is ready, the id is spent. With `None`, call again after releasing the lock.
    #[inline(always)]
    pub(crate) fn poll_receive(
        &mut self,
        id: ReceiveId,
        source: Option<ConnectionId>,
        waker: &Waker,
        patience: &mut Patience,
    ) -> Option<Poll<Received>> {
        if let Some(received) = self.engine.poll_receive(id) {
            return Some(Poll::Ready(received));
        }
        if self.busy_poll(source, patience) {
            return self.engine.poll_receive(id).map(Poll::Ready);
        }
        self.waiters.await_receive(id, waker, self.engine.events());
        Some(Poll::Pending)
    }

    /// As [`poll_receive`](Self::poll_receive), for an operation.
    #[inline]
    pub(crate) fn poll_operation(
        &mut self,
        op: OpId,
        on: Option<ConnectionId>,
        waker: &Waker,
        patience: &mut Patience,
    ) -> Option<Poll<Result<u64>>> {
        // The events of this poll are settled when the lock is released.
        if on.is_some() && self.waiters.is_first_poll(op) && self.busy_poll(on, patience) {
            return None;
        }
        Some(self.waiters.poll(op, waker, self.engine.events()))
    }

    pub(crate) fn cancel_receive(&mut self, id: ReceiveId) {
        self.engine.cancel_receive(id);
        if let Some(waker) = self.waiters.take_receive_waker(id) {
            self.engine.events().drop_later(waker);
        }
    }

    /// Asks `owner`, or else this worker's own context, for a lock.
    pub(crate) fn lock(
        &mut self,
        owner: Option<ConnectionId>,
        region: RegionId,
        slot: u64,
        exclusive: bool,
    ) -> (ClaimId, OpId) {
        let op = self.waiters.start();
        let Some(id) = owner else {
            let claim = self.own_claims.start(op);
            let request = LockRequest::Acquire { claim, region, slot, exclusive };
            self.engine.events().push(Event::Lock(None, request));
            return (claim, op);
        };
        let (connection, events) = self.engine.split(id);
        let claim = connection.lock(op, region, slot, exclusive, events);
        self.dispatch(id, 0);
        (claim, op)
    }

    /// Ends a claim. It was `used` if the application got the lock.
    pub(crate) fn unlock(&mut self, owner: Option<ConnectionId>, claim: ClaimId, used: bool) {
        let Some(id) = owner else {
            self.own_claims.answer(claim, Ok(0), self.engine.events());
            return self
                .engine
                .events()
                .push(Event::Lock(None, LockRequest::Release { claim, used }));
        };
        let (connection, events) = self.engine.split(id);
        connection.unlock(claim, used, events);
    }

    pub(crate) fn endpoint_counters(&mut self, id: ConnectionId) -> Counters {
        driven(&mut self.connections, id).slot.count_link(&mut self.engine);
        self.engine.connection(id).output.counters
    }

    pub(crate) fn worker_counters(&mut self) -> Counters {
        self.connections.iter_mut().flatten().for_each(|it| it.slot.count_link(&mut self.engine));
        self.engine.counters()
    }
}

/// Events, and the context's calls.
impl<H> Core<H> {
    /// Acts on the protocol's events, and moves what cannot be done under the lock to `deferred`.
    #[inline]
    pub(super) fn settle(&mut self) {
        while !self.engine.events().queue.is_empty() {
            let mut queue = std::mem::take(&mut self.engine.events().queue);
            queue.drain(..).for_each(|event| self.on_event(event));
            // The queue keeps its allocation, and any events that these have caused.
            queue.append(&mut self.engine.events().queue);
            self.engine.events().queue = queue;
        }
    }

    #[inline]
    fn on_event(&mut self, event: Event) {
        let waker = match event {
            Event::Transmit(id) => {
                let slot = &mut driven(&mut self.connections, id).slot;
                (!std::mem::replace(&mut slot.scheduled, true)).then(|| slot.waker.clone())
            }
            Event::Finished(op, outcome) => self.waiters.finish(op, outcome),
            Event::Received(id) => self.waiters.take_receive_waker(id),
            Event::Lock(id, request) => return self.on_lock(id, request),
            Event::Failed(id, cause) => {
                return driven(&mut self.connections, id).slot.fail(cause, &mut self.engine);
            }
            Event::Forgotten(id) => return self.connections[id.index()] = None,
        };
        self.deferred.wakers.extend(waker);
    }

    #[inline(never)]
    fn on_lock(&mut self, from: Option<ConnectionId>, request: LockRequest) {
        let own = Claimant { worker: self.worker, token: OWN_TOKEN };
        let claimant = from.map_or(own, |id| driven(&mut self.connections, id).claimant);
        let outcome = self.context.with_locks(&mut self.deferred.answers, |locks| {
            match request {
                LockRequest::Acquire { claim: id, region, slot, exclusive } => match from {
                    Some(_) => {
                        locks.acquire_for_peer(Claim { claimant, id }, region, slot, exclusive)?
                    }
                    None => locks.acquire(Claim { claimant, id }, region, slot, exclusive),
                },
                LockRequest::Release { claim: id, used } => {
                    locks.release(Claim { claimant, id }, used)
                }
                LockRequest::Abandon => locks.abandon(claimant),
            }
            Ok(())
        });
        if let (Some(id), Err(cause)) = (from, outcome) {
            driven(&mut self.connections, id).slot.fail(cause, &mut self.engine);
        }
    }

    pub(super) fn answer(&mut self, Answer { claim, status, holder_died }: Answer<Claimant>) {
        if claim.claimant.token == OWN_TOKEN {
            let outcome = status.outcome(holder_died.into());
            return self.own_claims.answer(claim.id, outcome, self.engine.events());
        }
        // The connection may have ended since, and its id may be another's.
        let id = ConnectionId::from_index(claim.claimant.token as u32 as usize);
        if self.connections[id.index()].as_ref().is_some_and(|it| it.claimant == claim.claimant) {
            let (connection, events) = self.engine.split(id);
            connection.post(Frame::Locked { claim: claim.id, status, holder_died }, events);
        }
    }

    pub(super) fn revoke(&mut self, region: RegionId, span: &Span) {
        for id in self.engine.revoke(region, span) {
            self.link(id).into_iter().for_each(|link| link.detach(span));
            let (connection, events) = self.engine.split(id);
            connection.output.reclaim(events);
        }
    }
}

/// The driver task's calls.
impl<H> Core<H> {
    /// Adds a connection. Also returns the ready list if `runtime` has no driver task for it yet.
    pub(super) fn add(
        &mut self,
        runtime: runtime::Id,
        link: Box<dyn Link>,
        socket: Option<TcpStream>,
        parameters: Parameters,
        info: &EndpointInfo,
        handles: H,
    ) -> (ConnectionId, Option<Arc<ReadyList>>) {
        let id = self.engine.add(parameters);
        let (list, links) = self.tasks.entry(runtime).or_insert_with(|| (ReadyList::new(), 0));
        *links += 1;
        let signal = LinkSignal::new(id, list.clone());
        let slot = Slot::new(self.context.clone(), link, info, socket, signal);
        slot.schedule(&mut self.engine);
        self.connections_made = self.connections_made.checked_add(1).unwrap_or(1);
        let token = u64::from(self.connections_made) << 32 | id.index() as u64;
        let claimant = Claimant { worker: self.worker, token };
        if self.connections.len() <= id.index() {
            self.connections.resize_with(id.index() + 1, || None);
        }
        self.connections[id.index()] = Some(Driven { slot, claimant, handles });
        (id, (*links == 1).then(|| list.clone()))
    }

    #[inline]
    pub(super) fn pass(&mut self, id: ConnectionId) -> Next {
        let slot = &mut driven(&mut self.connections, id).slot;
        let was_spinning = slot.is_spinning();
        let next = slot.pass(&mut self.engine, &mut self.scratch);
        self.spinning.update(id, was_spinning, slot.is_spinning());
        if let Next::Sleep = next {
            // The pass has sent what its own events ask for, so they need no further pass.
            self.settle();
            let slot = &mut driven(&mut self.connections, id).slot;
            if slot.failure.is_some() {
                return Next::Spin;
            }
            slot.scheduled = false;
        }
        next
    }

    /// Whether many short messages of a connection wait in order, and the application has lately only taken them.
    pub(super) fn is_ahead(&mut self, id: ConnectionId) -> bool {
        self.engine.waiting_in_order(id) >= AHEAD
            && !driven(&mut self.connections, id).slot.was_active
    }

    /// Does the work of a pass that is due anyway, for a future that has a thread to itself. Returns whether
    /// that pass can wait.
    pub(super) fn stand_in(&mut self, id: ConnectionId) -> bool {
        driven(&mut self.connections, id).slot.stand_in(&mut self.engine, &mut self.scratch)
    }

    pub(super) fn ready_list(&self, runtime: runtime::Id) -> Option<Arc<ReadyList>> {
        self.tasks.get(&runtime).map(|(list, _)| list.clone())
    }

    /// The connections that the task with this list drives.
    pub(super) fn driven_from(&self, list: &Arc<ReadyList>) -> Vec<ConnectionId> {
        let slots = self.connections.iter().flatten().map(|it| &it.slot);
        let ours = slots.filter(|slot| slot.link.is_some() && Arc::ptr_eq(&slot.signal.list, list));
        ours.map(|slot| slot.signal.id).collect()
    }

    /// Counts one tick of the liveness deadline.
    pub(super) fn tick(&mut self, id: ConnectionId) {
        let (connection, events) = self.engine.split(id);
        if connection.tick(events) {
            let deadline = self.context.config.liveness().unwrap_or_default();
            let text = format!(
                "no answer within the liveness deadline of {deadline:?}; the peer is stopped or the link is down"
            );
            events.push(Event::Failed(id, Error::new(ErrorKind::TimedOut, text)));
        }
    }

    /// Closes a connection as far as one write can. Telling the peer what has arrived lets its own
    /// close succeed. Returns whether that leaves messages unsent.
    pub(super) fn close_at_once(&mut self, id: ConnectionId) -> bool {
        let (connection, events) = self.engine.split(id);
        connection.begin_close(events);
        driven(&mut self.connections, id).slot.write_now(&mut self.engine);
        self.engine.connection(id).has_unsent()
    }

    pub(super) fn is_aborted(&mut self, id: ConnectionId) -> bool {
        driven(&mut self.connections, id).slot.abort_reason.is_some()
    }

    /// Takes the link, for the caller to drop or send off before it calls [`end`](Self::end).
    pub(super) fn take_link(
        &mut self,
        id: ConnectionId,
    ) -> (impl Sized + use<H>, Option<Farewell>) {
        let slot = &mut driven(&mut self.connections, id).slot;
        self.spinning.update(id, slot.is_spinning(), false);
        slot.retire(&mut self.engine)
    }

    /// Returns the connection's error, unless everything had arrived in both directions.
    pub(super) fn end(&mut self, id: ConnectionId, cause: Option<&Error>) -> Result<()> {
        self.engine.events().push(Event::Lock(Some(id), LockRequest::Abandon));
        self.engine.end(id, cause)
    }

    /// Counts one link less for a runtime's task. Returns whether that was its last, so that it ends.
    pub(super) fn leave_task(&mut self, runtime: runtime::Id) -> bool {
        let (_, links) = self.tasks.get_mut(&runtime).expect("the task is running");
        *links -= 1;
        *links == 0 && self.tasks.remove(&runtime).is_some()
    }

    /// Makes sure that no further link joins a task that is being dropped. Returns whether it has any.
    pub(super) fn remove_task(&mut self, runtime: runtime::Id, list: &Arc<ReadyList>) -> bool {
        let is_current = self.tasks.get(&runtime).is_some_and(|(each, _)| Arc::ptr_eq(each, list));
        is_current && self.tasks.remove(&runtime).is_some()
    }
}
