//! A link: one queue pair at first, and up to two more once they are needed.
//!
//! The byte stream, large payloads, and puts and gets each have a queue pair and a module of their
//! own. This module hands completions to them, and decides when the link may sleep.
//!
//! At the end of every pass, either the link has gone to sleep on its worker's queues, or another
//! pass is certain to follow. A failure is reported only after all bytes and completions
//! that came before it.

mod credits;
mod header;
mod lane;
mod one_sided;
mod pieces;
mod placement;
mod receives;
mod sends;
mod source;
mod stream;
mod teardown;

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::{Context, Poll};

use tagwire_runtime::transport::{
    Completion, DatagramPort, Inbox, Link, LinkCounters, Outbox, Peeked, Properties, RemoteAddress,
    Span, Work,
};
use tagwire_runtime::{Error, ErrorKind, Result};

use self::one_sided::{OneSided, RmaOperation};
use self::pieces::PassOutput;
use self::placement::Placement;
use self::stream::Stream;
pub(crate) use self::stream::StreamMemory;
use crate::datagram::UdPort;
use crate::path::Path;
use crate::queues::{Notice, RoutedPair};
use crate::work_kind::WorkKind;
use crate::{exposure, sys};

/// The eager limit. For a longer message, copying on both sides costs more than the round trip of a
/// rendezvous.
const EAGER_LIMIT: usize = 32 << 10;

/// The parts that have a queue pair each.
struct Parts {
    stream: Stream,
    placement: Placement,
    one_sided: OneSided,
}

pub(crate) struct VerbsLink {
    /// The link's drop passes them on.
    parts: ManuallyDrop<Parts>,
    output: PassOutput,
    /// The first failure. It is reported after everything that came before it.
    failure: Option<Error>,
    /// Whether the peer has broken the protocol, after which completions are ignored. A broken
    /// queue pair does not set this, because what the other pairs have received is still valid.
    peer_misbehaved: bool,
    spinning: bool,
    /// Whether this pass has polled the completion queue.
    polled: bool,
    /// Whether this pass has given bytes or a completion to the runtime.
    delivered: bool,
    /// Whether the last `poll_read` gave bytes in a pass that has polled the completion queue. The
    /// next call then skips polling it.
    just_read: bool,
    /// Whether `poll_read` and `poll_completion` last returned `Pending`.
    reader_waits: bool,
    completer_waits: bool,
    /// Whether the last `poll_flush` found that the peer has everything.
    flushed: bool,
    /// Empty between calls.
    notices: Vec<Notice>,
    /// Why the link has this path.
    choice: String,
    /// How many ports this side could use for rails, and how many of them are as fast as this one.
    ports: (u8, u8),
    path: Arc<Path>,
}

impl Parts {
    /// Fails if the peer has broken the protocol. A broken queue pair sets `failure` instead.
    #[inline]
    fn handle(
        &mut self,
        notice: Notice,
        path: &Arc<Path>,
        output: &mut PassOutput,
        failure: &mut Option<Error>,
    ) -> Result<()> {
        let Self { stream, placement, one_sided } = self;
        let mut part = None;
        match notice {
            Notice::Received { slot, len } => part = stream.received(slot, len as usize)?,
            Notice::Completed { id, status, len, pair } => match WorkKind::of(id) {
                WorkKind::OneSided => {
                    one_sided.completed((id, status, pair), path, stream, output)?
                }
                // Its lane asks for it by itself.
                WorkKind::Probe => {}
                _ if status != sys::IBV_WC_SUCCESS => {
                    failure.get_or_insert_with(|| path.failure(status));
                }
                WorkKind::StreamReceive => {
                    let slot = stream.receives.oldest_posted();
                    part = stream.received(slot, len as usize)?;
                }
                WorkKind::StreamSend => stream.sends.completed(id as u32),
                WorkKind::PlacementReceive => placement.received(len, output)?,
                WorkKind::PlacementSend => placement.sent(id as u32, output),
                WorkKind::SharedReceive => unreachable!("it has a notice of its own"),
            },
            Notice::Trim => stream.trim(),
            Notice::Flush(messages) => stream.receives.flush(messages),
        }
        part.map_or(Ok(()), |part| placement.received_part(&part, output))
    }
}

impl VerbsLink {
    pub(crate) fn new(
        path: Arc<Path>,
        (stream, memory): (RoutedPair, StreamMemory),
        one_sided: Option<Result<RoutedPair>>,
        choice: String,
        ports: (u8, u8),
    ) -> Result<Self> {
        let parts = Parts {
            stream: Stream::new(&path, stream, memory)?,
            placement: Placement::new(&path),
            one_sided: OneSided::new(&path, one_sided),
        };
        Ok(Self {
            parts: ManuallyDrop::new(parts),
            output: PassOutput::default(),
            failure: None,
            peer_misbehaved: false,
            spinning: false,
            polled: false,
            delivered: false,
            just_read: false,
            reader_waits: false,
            completer_waits: false,
            flushed: false,
            notices: Vec::new(),
            choice,
            ports,
            path,
        })
    }

    /// Handles the notices that have been taken from the mailbox, and returns whether there was any.
    #[inline]
    fn handle_notices(&mut self) -> bool {
        let Self { parts, output, failure, peer_misbehaved, notices, path, .. } = self;
        if notices.is_empty() {
            return false;
        }
        for notice in notices.drain(..) {
            match notice {
                // Its slot must still go back.
                Notice::Received { slot, .. } if *peer_misbehaved => {
                    parts.stream.receives.push(slot, 0..0);
                }
                _ if *peer_misbehaved => {}
                _ => {
                    if let Err(error) = parts.handle(notice, path, output, failure) {
                        *peer_misbehaved = true;
                        failure.get_or_insert(error);
                    }
                }
            }
        }
        let Parts { stream, one_sided, .. } = &mut **parts;
        one_sided.join_peer(path, stream);
        true
    }

    /// Handles every queued completion, and returns whether there was any.
    #[inline]
    fn drain(&mut self) -> bool {
        // The fault is read before the completions, so that it cannot overtake one that came
        // earlier. A fault that comes later wakes the link.
        let health = self.path.member.watch.health();
        let polled = self.path.member.poll(&mut self.notices);
        let any_completed = self.handle_notices();
        if let Err(fault) = health.and(polled) {
            self.failure.get_or_insert_with(|| self.path.fault(fault));
        }
        any_completed
    }

    /// Has the next completion wake the link. Returns whether something came before that, which needs
    /// another pass.
    #[inline]
    fn sleep(&mut self, cx: &mut Context<'_>) -> Result<bool> {
        let asleep = self.path.member.sleep(cx, &mut self.notices);
        let any_completed = self.handle_notices();
        asleep.map(|()| any_completed || self.path.member.watch.health().is_err())
    }

    #[inline]
    fn poll_queue(&mut self) {
        self.polled = true;
        self.drain();
    }

    /// Posts every work request for which there is credit and room.
    #[inline]
    fn post_all(&mut self, cx: &mut Context<'_>, outbox: &mut Outbox) -> Result<()> {
        let Self { parts, output, path, delivered, .. } = self;
        let Parts { stream, placement, one_sided } = &mut **parts;
        stream.renew(cx)?;
        placement.advance(cx, path, stream)?;
        let held = one_sided.advance(cx, path, (stream, outbox.len()), output)?;
        stream.write(path, (!held).then_some(outbox), &mut output.batch, *delivered)?;
        placement.post_sends(path, stream, output, cx.waker())
    }

    /// Ends a pass. Afterwards, either the device will wake the link or another pass follows.
    #[inline]
    fn end_pass(&mut self, cx: &mut Context<'_>) -> Result<()> {
        (self.polled, self.just_read) = (false, false);
        let delivered = std::mem::take(&mut self.delivered);
        let mut again = delivered && self.parts.stream.owes_credit();
        if !self.spinning {
            // Arming costs system calls. After a delivery it is put off for one more pass, so the
            // application's answer leaves first and a busy link never arms at all.
            again = delivered || self.sleep(cx)?;
        }
        if again || self.owes_wakeup() {
            cx.waker().wake_by_ref();
        }
        Ok(())
    }

    /// Whether bytes or completions have turned up for a method that has already returned
    /// `Pending`.
    #[inline]
    fn owes_wakeup(&self) -> bool {
        (self.reader_waits && self.parts.stream.receives.has_unread())
            || (self.completer_waits && !self.output.finished.is_empty())
    }

    /// The result of a poll that has nothing to give: the link's failure once everything before it
    /// has been delivered, and otherwise `Pending`.
    #[inline]
    fn pending<T>(&self, cx: &Context<'_>) -> Poll<Result<T>> {
        let Some(failure) = &self.failure else { return Poll::Pending };
        if self.parts.stream.receives.has_unread() || !self.output.finished.is_empty() {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(Err(failure.clone()))
    }
}

impl Drop for VerbsLink {
    fn drop(&mut self) {
        if self.failure.is_some() {
            self.path.event_reader.request_check();
        }
        self.path.member.retire(self.flushed);
        // SAFETY: the field is not used again.
        let Parts { stream, placement, one_sided } = unsafe { ManuallyDrop::take(&mut self.parts) };
        // Destroying a queue pair is slow. But the runtime counts on its memory being quiet now, so
        // a part that could still touch that is dropped here.
        let one_sided = Some(one_sided).filter(|it| !it.touches_memory(&self.path));
        let placement = Some(placement).filter(|it| !it.holds_payloads());
        let stream = Some(stream).filter(|it| !it.holds_payloads());
        teardown::spawn(&self.path, stream, (placement, one_sided));
    }
}

impl Link for VerbsLink {
    fn properties(&self) -> Properties {
        let mut properties = Properties::default();
        properties.eager_limit = EAGER_LIMIT;
        properties.piece_len = 64 << 10;
        properties.placement = true;
        properties.details = self.path.details(self.parts.stream.pair.spec.inline);
        properties.details.push(("choice", self.choice.clone()));
        properties.route = Some(self.path.local.candidate.route_to(&self.path.peer));
        (properties.ports, properties.equal_ports) = self.ports;
        properties
    }

    fn poll_read(&mut self, cx: &mut Context<'_>, inbox: &mut Inbox<'_>) -> Poll<Result<()>> {
        // Another pass follows every delivery, so polling the queue twice in this one would gain
        // nothing.
        if !(self.parts.stream.receives.has_unread() || std::mem::take(&mut self.just_read)) {
            self.poll_queue();
        }
        self.reader_waits = !self.parts.stream.receives.has_unread();
        if self.reader_waits {
            return self.pending(cx);
        }
        self.parts.stream.receives.read(inbox);
        (self.delivered, self.just_read) = (true, self.polled);
        Poll::Ready(Ok(()))
    }

    /// A pass is due while there are unread bytes, and it posts their slots again.
    fn peek(&mut self) -> Option<Peeked<'_>> {
        self.parts.stream.receives.peek().map(Peeked::from)
    }

    fn consume(&mut self, count: usize) {
        self.parts.stream.receives.consume(count);
        self.delivered = true;
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, outbox: &mut Outbox) -> Poll<Result<()>> {
        if self.failure.is_none()
            && let Err(error) = self.post_all(cx, outbox).and_then(|()| self.end_pass(cx))
        {
            // A device that refuses a request has usually failed an earlier one, whose completion
            // explains more.
            self.drain();
            let kind = match error.kind() {
                ErrorKind::Protocol | ErrorKind::Exhausted => error.kind(),
                _ => ErrorKind::PeerLost,
            };
            self.failure.get_or_insert(Error::new(kind, error.to_string()).caused_by(error));
        }
        if self.failure.is_none() && outbox.is_empty() {
            Poll::Ready(Ok(()))
        } else {
            self.pending(cx)
        }
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.failure.is_none() {
            let came_before = !self.spinning && self.sleep(cx)?;
            if self.drain() || came_before {
                cx.waker().wake_by_ref();
            }
        }
        self.flushed = self.failure.is_none()
            && self.parts.stream.flush(&self.path, &mut self.output.batch)?;
        if self.flushed { Poll::Ready(Ok(())) } else { self.pending(cx) }
    }

    fn set_spinning(&mut self, spinning: bool) {
        (self.spinning, self.just_read) = (spinning, false);
        if spinning {
            self.path.member.stay_awake();
        }
    }

    fn resolve(&self, key: &[u8]) -> Option<RemoteAddress> {
        let address = exposure::resolve(key, self.path.parameters.identity);
        address.filter(|_| !self.parts.one_sided.is_declined())
    }

    fn detach(&mut self, region: &Span) {
        self.parts.stream.source.detach(region);
    }

    fn submit(&mut self, id: u64, work: Work) -> Result<()> {
        match work {
            Work::Receive(span) | Work::Read(span, _) if !span.is_writable() => {
                return Err(Error::new(ErrorKind::InvalidInput, "the destination is read-only"));
            }
            Work::Send(payload) => self.parts.placement.sends.push_back((id, payload)),
            Work::Receive(span) => self.parts.placement.receives.push_back((id, span)),
            Work::Write(span, to) => {
                self.parts.one_sided.operations.push_back(RmaOperation::new(id, true, span, to))
            }
            Work::Read(span, from) => {
                self.parts.one_sided.operations.push_back(RmaOperation::new(id, false, span, from))
            }
            _ => return Err(Error::new(ErrorKind::Unavailable, "an unknown kind of work")),
        }
        Ok(())
    }

    fn poll_completion(&mut self, cx: &mut Context<'_>) -> Poll<Result<Completion>> {
        if self.output.finished.is_empty() && !self.polled {
            self.poll_queue();
        }
        let next = self.output.finished.pop_front();
        self.completer_waits = next.is_none();
        self.delivered |= next.is_some();
        next.map_or_else(|| self.pending(cx), |completion| Poll::Ready(Ok(completion)))
    }

    fn open_datagrams(&mut self) -> Result<Box<dyn DatagramPort>> {
        Ok(Box::new(UdPort::open(&self.path)?))
    }

    fn is_port_down(&self) -> bool {
        self.path.device.domain.is_known_down(self.path.local.port)
    }

    fn is_connecting(&self) -> bool {
        self.parts.one_sided.is_connecting()
    }

    fn counters(&self) -> LinkCounters {
        let mut counters = LinkCounters::default();
        counters.bytes_copied = self.output.bytes_copied;
        counters.operations = self.output.batch.posted;
        counters
    }
}
