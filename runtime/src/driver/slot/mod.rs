//! One connection's link, and the passes that move bytes and work between it and the engine.
//! Each step of a pass does a bounded amount.

mod ending;
mod polling;
mod sending;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::task::{Context, Poll, Waker};

use tokio::net::TcpStream;

pub(crate) use self::polling::Look;
pub(crate) use self::sending::Sent;
use super::mappings::{Copied, Mappings};
use super::pace::{BURST_FROM, BUSY_FROM, Pace, uptime};
use super::pinning::pin_destination;
use super::ready::LinkSignal;
use crate::context::Resources;
use crate::proto::{ConnectionId, Engine, Event};
use crate::rails::Board;
use crate::transport::{Completion, Inbox, Link, LinkCounters, Peeked, Work};
use crate::{Error, Result, TransportInfo};

/// No multiple of a page. On Zen 3 the kernel's copy is over ten times slower while its destination is
/// 1 to 31 bytes further into a page than its source, and full reads of whole pages would stay so.
const SCRATCH_LEN: usize = (64 << 10) + 1216;
/// After a payload this long, more like it are expected. A read then takes little more than a
/// header, so that the next payload can go straight to its buffer.
const DIRECT_FROM: usize = 16 << 10;
const LOOKAHEAD: usize = 128;
const BYTES_PER_STEP: usize = 512 << 10;
const MESSAGES_PER_STEP: usize = 1024;
const CALLS_PER_STEP: usize = 256;

/// What the hello found out, and what else must outlast any one handle of an endpoint.
pub(crate) struct EndpointInfo {
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    pub(crate) peer_context: u64,
    pub(crate) transport: TransportInfo,
    /// Whether this side may map the peer's regions.
    pub(crate) maps_regions: bool,
    pub(crate) batch_len: usize,
    pub(crate) calls: AtomicU64,
    pub(crate) datagram_ports: AtomicU64,
    pub(crate) certificate: Option<Box<[u8]>>,
    /// `None` if the endpoint has one link for good.
    pub(crate) rails: Option<Arc<Board>>,
}

/// How a step ended.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    Idle,
    Done,
    CutShort,
}

/// What follows a pass.
pub(super) enum Next {
    Sleep,
    /// Another pass, after the tasks that are ready.
    Spin,
    /// Another pass, after everything else has had a turn: tasks that yielded, and the I/O driver.
    Yield,
    /// The connection's end, with the cause unless it closed in good order.
    End(Option<Error>),
}

/// The first operation since the last pass leaves at once, for latency. Those behind it wait for the
/// next pass and share a write, for rate.
#[derive(Default)]
struct Batch {
    /// Whether the next operation waits.
    begun: bool,
    /// The operations that have waited since the last pass.
    queued: u32,
    /// The bytes of those that have not been written.
    bytes: usize,
    /// Whether the application has started anything since the last pass.
    active: bool,
    /// Whether a future has polled the link with success since then, and whether one has in vain.
    received: bool,
    found_nothing: bool,
}

pub(super) struct Slot {
    id: ConnectionId,
    context: Arc<Resources>,
    /// `None` from the connection's end on.
    pub(super) link: Option<Box<dyn Link>>,
    /// `None` if the peer's regions cannot be mapped, and from the connection's end on.
    pub(super) mappings: Option<Box<Mappings>>,
    /// The hello's socket with its waker, unless that is the link. Its end shows a dead process.
    pub(super) socket: Option<(TcpStream, Waker)>,
    /// Set if the link is a set of rails.
    pub(super) rails: Option<Arc<Board>>,
    pub(super) signal: Arc<LinkSignal>,
    pub(super) waker: Waker,
    /// Whether a pass will run without a further wakeup.
    pub(super) scheduled: bool,
    /// A failure that was found outside a pass, which the next one acts on. Nothing is written after it.
    pub(super) failure: Option<Error>,
    /// Why the application has aborted, if it has.
    pub(super) abort_reason: Option<String>,
    /// Whether a read has failed, after which the stream may have a gap.
    unreadable: bool,
    /// Whether a receive has taken a message from the link since a pass last found any.
    takes_directly: bool,
    asleep: bool,
    /// Whether the link has been told to arrange no wakeups, since passes follow without them.
    unarmed: bool,
    /// It is zero without coalescing.
    batch_len: usize,
    batch: Batch,
    /// Whether the application last started several operations between two passes. If the first of those
    /// waited for its reply, they would go one by one.
    in_bursts: bool,
    /// Whether it started any before the last pass.
    pub(super) was_active: bool,
    pace: Pace,
    /// What the connection's counters include of the link's.
    counted: LinkCounters,
}

/// The link's next bytes, if it shows any.
#[inline(always)]
fn shown(link: &mut Box<dyn Link>) -> Option<Peeked<'_>> {
    link.peek().filter(|bytes| !bytes.is_empty())
}

impl Slot {
    pub(super) fn new(
        context: Arc<Resources>,
        link: Box<dyn Link>,
        info: &EndpointInfo,
        socket: Option<TcpStream>,
        signal: Arc<LinkSignal>,
    ) -> Self {
        Self {
            id: signal.id,
            link: Some(link),
            mappings: info.maps_regions.then(Box::default),
            rails: info.rails.clone(),
            socket: socket.map(|socket| (socket, signal.socket_waker())),
            waker: signal.clone().into(),
            signal,
            scheduled: false,
            failure: None,
            abort_reason: None,
            unreadable: false,
            takes_directly: false,
            asleep: false,
            unarmed: false,
            batch_len: if context.config.coalesce() { info.batch_len } else { 0 },
            batch: Batch::default(),
            in_bursts: false,
            was_active: false,
            pace: Pace::new(context.config.spin()),
            counted: LinkCounters::default(),
            context,
        }
    }

    #[inline]
    pub(super) fn is_spinning(&self) -> bool {
        self.pace.is_spinning()
    }

    /// Makes sure that a pass follows.
    #[inline]
    pub(super) fn schedule(&self, engine: &mut Engine) {
        if !self.scheduled {
            engine.events().push(Event::Transmit(self.id));
        }
    }

    /// Has the next pass end the connection.
    pub(super) fn fail(&mut self, cause: Error, engine: &mut Engine) {
        self.failure.get_or_insert(cause);
        self.schedule(engine);
    }

    /// `scratch` is where the link puts bytes whose place is not known yet.
    #[inline]
    pub(super) fn pass(&mut self, engine: &mut Engine, scratch: &mut Vec<u8>) -> Next {
        self.scheduled = true;
        if self.signal.begin_pass()
            && let Some(cause) = self.poll_socket()
        {
            self.failure.get_or_insert(cause);
        }
        let outcome = self.failure.clone().map_or_else(|| self.try_pass(engine, scratch), Err);
        outcome.unwrap_or_else(|cause| Next::End(Some(self.on_failure(cause, engine, scratch))))
    }

    #[inline]
    fn try_pass(&mut self, engine: &mut Engine, scratch: &mut Vec<u8>) -> Result<Next> {
        let connection = engine.connection(self.id);
        connection.output.counters.wakeups += u64::from(std::mem::take(&mut self.asleep));
        let Batch { queued, active, received: polled, .. } = self.batch;
        self.batch = Batch { begun: queued > 0, ..Batch::default() };
        self.was_active = active;
        if active {
            self.in_bursts = queued > 0;
        }

        let (tally, link) = (&connection.arrivals.tally, &mut self.link);
        let has_unread = || link.as_mut().and_then(shown).is_some();
        let read = match self.pace.pauses(tally.taken, tally.present, has_unread) {
            true => Progress::CutShort,
            // One message wakes a receive that has run dry, and those after it take theirs where they lie.
            false if self.takes_directly && self.read_peeked(engine, scratch) => Progress::CutShort,
            // Futures that read for themselves find the bytes in the cache, so they are left the rest.
            false if polled => match self.read_once(engine, scratch, SCRATCH_LEN, 1)? {
                Some(_) => Progress::CutShort,
                None => Progress::Idle,
            },
            false => self.read(engine, scratch)?,
        };
        self.takes_directly &= read == Progress::Idle;
        let received = read.max(self.collect(engine)?).max(self.copy_mapped(engine)?);
        let step = received.max(self.write(engine)?);
        engine.check(self.id)?;
        let link = self.link.as_mut().expect("an ended connection has no passes");
        if engine.connection(self.id).wants_flush()
            && link.poll_flush(&mut Context::from_waker(&self.waker))?.is_ready()
            && engine.flushed(self.id)
        {
            return Ok(Next::End(None));
        }

        let (was_unarmed, moved) = (self.unarmed, step > Progress::Idle || active || polled);
        self.pace.end_pass(moved);
        // A wakeup in the middle of a burst would only bring a second thread to the lock.
        let lately = self.pace.taken_lately() + u64::from(queued);
        let has_more =
            step > Progress::Idle && !engine.connection(self.id).output.outbox.is_empty();
        self.set_unarmed(
            self.pace.is_spinning() || lately >= BURST_FROM || was_unarmed && has_more,
        );
        Ok(if step == Progress::CutShort || engine.connection(self.id).output.is_transmit_due() {
            Next::Yield
        } else if was_unarmed || self.unarmed {
            // After that stops, one more pass arms the link.
            // A pass that only served the peer has woken no task to make way for.
            let woke = received > Progress::Idle && engine.events().has_news();
            if woke || lately >= BUSY_FROM { Next::Yield } else { Next::Spin }
        } else {
            self.asleep = true;
            Next::Sleep
        })
    }

    #[inline]
    fn set_unarmed(&mut self, unarmed: bool) {
        if std::mem::replace(&mut self.unarmed, unarmed) != unarmed {
            self.link.iter_mut().for_each(|link| link.set_spinning(unarmed));
        }
    }

    fn read(&mut self, engine: &mut Engine, scratch: &mut Vec<u8>) -> Result<Progress> {
        let enough = engine.connection(self.id).arrivals.tally.present + MESSAGES_PER_STEP;
        let mut total = 0;
        for _ in 0..CALLS_PER_STEP {
            let read = match self.read_in_place(engine)? {
                0 => self.read_once(engine, scratch, SCRATCH_LEN, 1)?,
                len => Some(len),
            };
            let Some(len) = read else {
                return Ok(if total == 0 { Progress::Idle } else { Progress::Done });
            };
            total += len;
            if total >= BYTES_PER_STEP
                || engine.connection(self.id).arrivals.tally.present >= enough
            {
                break;
            }
        }
        Ok(Progress::CutShort)
    }

    /// Feeds the engine the short messages that lie next in the link, and returns their length.
    #[inline(always)]
    fn read_in_place(&mut self, engine: &mut Engine) -> Result<usize> {
        let Some(link) = self.link.as_mut().filter(|_| !self.unreadable) else { return Ok(0) };
        let Some(next) = shown(link) else { return Ok(0) };
        let used = engine.feed_in_place(self.id, next).inspect_err(|_| self.unreadable = true)?;
        if used > 0 {
            link.consume(used);
        }
        Ok(used)
    }

    /// Feeds the engine what the first of `tries` polls finds, and returns its length. That is up to `reach` bytes
    /// beside those that go straight to a payload's buffer.
    #[inline(always)]
    fn read_once(
        &mut self,
        engine: &mut Engine,
        scratch: &mut Vec<u8>,
        reach: usize,
        tries: usize,
    ) -> Result<Option<usize>> {
        let Some(link) = self.link.as_mut().filter(|_| !self.unreadable) else { return Ok(None) };
        if scratch.is_empty() {
            scratch.resize(SCRATCH_LEN, 0);
        }
        let reader = &engine.connection(self.id).reader;
        let reach =
            if reader.last_payload_len >= DIRECT_FROM { LOOKAHEAD } else { SCRATCH_LEN }.min(reach);
        let (mut inbox, target_len) = match reader.target() {
            Some(target) => (Inbox::with_target(target, &mut scratch[..reach]), target.len()),
            None => (Inbox::new(&mut scratch[..reach]), 0),
        };
        let cx = &mut Context::from_waker(&self.waker);
        for _ in 0..tries {
            let Poll::Ready(outcome) = link.poll_read(cx, &mut inbox) else { continue };
            let (filled, direct) = (inbox.filled(), inbox.filled().min(target_len));
            let fed =
                outcome.and_then(|()| engine.feed(self.id, direct, &scratch[..filled - direct]));
            self.unreadable = fed.is_err();
            return fed.map(|()| Some(filled));
        }
        Ok(None)
    }

    #[inline]
    fn collect(&mut self, engine: &mut Engine) -> Result<Progress> {
        let Some(link) = &mut self.link else { return Ok(Progress::Idle) };
        for count in 0..MESSAGES_PER_STEP {
            match link.poll_completion(&mut Context::from_waker(&self.waker))? {
                Poll::Ready(completion) => engine.complete(self.id, completion)?,
                Poll::Pending => {
                    return Ok(if count == 0 { Progress::Idle } else { Progress::Done });
                }
            }
        }
        Ok(Progress::CutShort)
    }

    #[inline]
    fn copy_mapped(&mut self, engine: &mut Engine) -> Result<Progress> {
        let Some(mappings) = self.mappings.as_mut().filter(|it| it.has_work()) else {
            return Ok(Progress::Idle);
        };
        let mut total = 0;
        while total < 2 * BYTES_PER_STEP
            && let Some(Copied { id, count, len, status }) = mappings.copy_next()
        {
            for _ in 0..count {
                engine.complete(self.id, Completion::new(id, status.outcome(0).map(drop)))?;
            }
            total += len;
        }
        Ok(Progress::Done)
    }

    fn write(&mut self, engine: &mut Engine) -> Result<Progress> {
        let Some(link) = &mut self.link else { return Ok(Progress::Idle) };
        let mut total = 0;
        for _ in 0..CALLS_PER_STEP {
            engine.connection(self.id).note_time(uptime);
            let more = engine.transmit(self.id);
            let (connection, events) = engine.split(self.id);
            let output = &mut connection.output;
            if !output.work.is_empty() {
                for (work_id, work) in output.work.drain(..) {
                    match (&mut self.mappings, &work) {
                        (Some(mappings), Work::Write(..) | Work::Read(..)) => {
                            mappings.submit(work_id, work)
                        }
                        _ => {
                            pin_destination(&work, &self.context);
                            link.submit(work_id, work)?;
                        }
                    }
                }
            }
            let before = output.outbox.len();
            let written =
                link.poll_write(&mut Context::from_waker(&self.waker), &mut output.outbox)?;
            output.reclaim(events);
            total += before.saturating_sub(output.outbox.len());
            if written.is_pending() || !more {
                if self.mappings.as_ref().is_some_and(|it| it.has_work()) {
                    break;
                }
                return Ok(if total == 0 { Progress::Idle } else { Progress::Done });
            }
            if total >= 2 * BYTES_PER_STEP {
                break;
            }
        }
        Ok(Progress::CutShort)
    }

    /// Adds what the link has done since the last call to the connection's counters.
    pub(super) fn count_link(&mut self, engine: &mut Engine) {
        let Some(link) = &self.link else { return };
        let before = std::mem::replace(&mut self.counted, link.counters());
        let counters = &mut engine.connection(self.id).output.counters;
        counters.bytes_copied += self.counted.bytes_copied.saturating_sub(before.bytes_copied);
        counters.link_operations += self.counted.operations.saturating_sub(before.operations);
        counters.rail_failures = self.counted.rail_failures;
        counters.bytes_resent = self.counted.bytes_resent;
    }
}
