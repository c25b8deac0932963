//! One connection of a transport.

use std::panic::AssertUnwindSafe;
use std::task::{Context, Poll};

use super::{DatagramPort, Gather, Inbox, Outbox, Peeked, Route, Span};
use crate::{Error, ErrorKind, Result};

/// An ordered, reliable stream of bytes to one peer.
///
/// The worker's driver task drives each link in passes: [`poll_read`](Self::poll_read) and
/// [`poll_completion`](Self::poll_completion) until they are pending, then
/// [`submit`](Self::submit) for new work, then [`poll_write`](Self::poll_write). A pass that is cut
/// short for fairness is followed by another. Between passes, other tasks may call any method, as one
/// that sends does with `poll_write`. Calls never overlap, and always carry the same waker, which
/// schedules this link's next pass.
///
/// No method blocks. One that returned `Pending` has the waker woken when it can go on, even if it
/// is another method that finds this out. An error from a `poll_` method ends the endpoint.
///
/// When a link's drop returns, neither a device nor the peer touches this process's memory through
/// it, and it has dropped its spans. Only a region's [exposure](super::Exposure) may outlast that.
pub trait Link: Send + 'static {
    /// What the link can do. Asked once.
    fn properties(&self) -> Properties;

    /// Puts at least one received byte into `inbox`. The end of the stream is an error, reported
    /// after the last byte.
    fn poll_read(&mut self, cx: &mut Context<'_>, inbox: &mut Inbox<'_>) -> Poll<Result<()>>;

    /// Shows the stream's next bytes where they lie, so that a receive can take a short message without a
    /// pass. They are empty if none have come. It makes no system call, and arranges no wakeup.
    ///
    /// With `None`, only [`poll_read`](Self::poll_read) can tell what comes next.
    fn peek(&mut self) -> Option<Peeked<'_>> {
        None
    }

    /// Uses up the first `count` of the bytes that [`peek`](Self::peek) has just shown. It causes no
    /// pass, so a link that needs one afterwards shows bytes only while one is due.
    fn consume(&mut self, _count: usize) {}

    /// Sends from `outbox`, and is ready once that is empty. What it takes must leave without
    /// further calls other than the passes that the link asks for by waking.
    ///
    /// It ends every pass, even with an empty outbox, so this is the place to start submitted work
    /// in one batch and to return the link's own credits.
    fn poll_write(&mut self, cx: &mut Context<'_>, outbox: &mut Outbox) -> Poll<Result<()>>;

    /// Sends `head` and then `payload` if it can copy them at once, and returns whether it did. It is called
    /// only while the outbox is empty, and they go there otherwise. `head` is never empty.
    ///
    /// With `more`, a `poll_write` will follow, so the peer need not hear of them before.
    fn try_write(&mut self, _head: &[u8], _payload: &[u8], _more: bool) -> bool {
        false
    }

    /// Is ready once the bytes written so far would reach the peer even if the link were dropped or
    /// the process exited. Used only while closing.
    fn poll_flush(&mut self, _cx: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// While `spinning`, passes follow one another without a wakeup: look at the device each time,
    /// and do not arm it. That is with the `spin` setting, and in a burst of short messages. A whole pass follows a change to `false` before the task sleeps.
    ///
    /// A pass also runs with this set once the peer's process is known to be gone, to collect what
    /// it sent last.
    fn set_spinning(&mut self, _spinning: bool) {}

    /// Finds the start of the peer's region from its [`Exposure::key`](super::Exposure::key), which
    /// is untrusted. With `None`, puts and gets to the region travel as frames.
    fn resolve(&self, _key: &[u8]) -> Option<RemoteAddress> {
        None
    }

    /// Queues work, without limit, to be started by the next `poll_write`. Each piece of work gets
    /// one [`Completion`] with its `id`; ids may repeat. Work that is submitted in a row under one id is
    /// awaited as a whole, so a device need signal only its last.
    ///
    /// Only a link that declares [`Properties::placement`] is given sends and receives, and only
    /// one that [resolves](Self::resolve) keys is given writes and reads.
    fn submit(&mut self, _id: u64, _work: Work) -> Result<()> {
        Err(Error::new(ErrorKind::Unavailable, "this link moves bytes only in its stream"))
    }

    /// The next finished piece of work, in any order. Its spans have been dropped.
    fn poll_completion(&mut self, _cx: &mut Context<'_>) -> Poll<Result<Completion>> {
        Poll::Pending
    }

    /// Lets go of `region`, which is being revoked, so that a slow peer cannot hold it.
    ///
    /// Only a link that keeps what [`Outbox::take_span`] gives it needs this. It swaps each such
    /// span that [shares an owner](Span::shares_owner) with `region` for a copy.
    fn detach(&mut self, _region: &Span) {}

    /// Opens a port for unreliable datagrams along the same path.
    fn open_datagrams(&mut self) -> Result<Box<dyn DatagramPort>> {
        Err(Error::new(ErrorKind::Unavailable, "this transport has no datagrams"))
    }

    /// Whether this side's port is known to be down. It is asked now and then of a rail that is silent,
    /// which is then given up without further waiting.
    fn is_port_down(&self) -> bool {
        false
    }

    /// Whether its stream may be waiting for a part of the link that is being connected. A rail may then
    /// stay silent for longer.
    fn is_connecting(&self) -> bool {
        false
    }

    /// What the link has done so far.
    fn counters(&self) -> LinkCounters {
        LinkCounters::default()
    }
}

/// What a link can do, and how it likes its data. Start from `Properties::default()`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Properties {
    /// The longest message worth sending before the receiver asks for it.
    pub eager_limit: usize,
    /// The size, up to 1 MiB, into which a large payload is cut in the stream.
    pub piece_len: usize,
    /// How many bytes of short messages are worth a write. A task that sends without pause writes at this many.
    pub batch_len: usize,
    /// Whether the link can take many more bytes than its path holds, as a socket does. The runtime then limits what
    /// large payloads have in flight, so that short messages do not wait behind them.
    pub has_deep_queues: bool,
    /// Whether the link does [`Work::Send`] and [`Work::Receive`]. Both ends must agree.
    pub placement: bool,
    /// Facts for people, such as `("device", "mlx5_0")`.
    pub details: Vec<(&'static str, String)>,
    /// The ports that it joins. A transport that gives this can make further rails, and follows
    /// [`Setup::route_choice`](super::Setup::route_choice). One that takes the socket needs neither.
    pub route: Option<Route>,
    /// With a `route`: how many ports this side could use for rails.
    pub ports: u8,
    /// How many of those are as fast as the link's own.
    pub equal_ports: u8,
}

impl Default for Properties {
    fn default() -> Self {
        Self {
            eager_limit: 64 << 10,
            piece_len: 256 << 10,
            batch_len: 256 << 10,
            has_deep_queues: false,
            placement: false,
            details: Vec::new(),
            route: None,
            ports: 1,
            equal_ports: 1,
        }
    }
}

/// A transfer beside the stream. None is empty, and any may exceed what a device moves at once.
///
/// A later kind of work will go only to links that declare it in their [`Properties`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Work {
    /// Sends a payload into the peer's [`Receive`](Self::Receive). The nth send meets the nth
    /// receive, which has the same length and was submitted earlier.
    Send(Gather),
    /// Receives a payload straight into its final buffer.
    Receive(Span),
    /// Writes to the peer's region. It completes when the bytes are visible to the peer, or will be
    /// before any that are written to the stream afterwards.
    Write(Span, RemoteAddress),
    /// Reads from the peer's region.
    Read(Span, RemoteAddress),
}

/// A place in a peer's region, as its transport names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RemoteAddress {
    /// The address. The runtime adds offsets to it.
    pub address: u64,
    /// Whatever else the device needs, such as a remote key.
    pub key: u64,
}

impl RemoteAddress {
    /// The place at `address` under `key`.
    pub fn new(address: u64, key: u64) -> Self {
        Self { address, key }
    }
}

/// The end of one piece of [`Work`].
#[derive(Debug)]
pub struct Completion {
    pub(crate) id: u64,
    pub(crate) result: Result<()>,
    /// Writes or reads of this id that rails could not do after all, each addressed by its offset in the
    /// region. Only the id's last completion has any.
    pub(crate) undone: AssertUnwindSafe<Vec<Work>>,
}

impl Completion {
    /// Reports the work that was submitted with `id`.
    ///
    /// A write or read may fail with [`ErrorKind::Refused`] or [`ErrorKind::Aborted`], and the link
    /// goes on. A failed send or receive ends the endpoint.
    pub fn new(id: u64, result: Result<()>) -> Self {
        Self { id, result, undone: AssertUnwindSafe(Vec::new()) }
    }
}

/// What a link has done. Start from `LinkCounters::default()`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct LinkCounters {
    /// Bytes of [`Work`] that went through a staging buffer because their memory was not pinned.
    pub bytes_copied: u64,
    /// Work requests posted to send, write or read, or system calls made to write or signal.
    pub operations: u64,
    pub(crate) rail_failures: u64,
    pub(crate) bytes_resent: u64,
}

impl LinkCounters {
    /// Adds those of one rail.
    pub(crate) fn add(&mut self, rail: Self) {
        self.bytes_copied += rail.bytes_copied;
        self.operations += rail.operations;
    }
}
