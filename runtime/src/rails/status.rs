//! What an endpoint shows of its rails.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{Error, TransportInfo};

/// One rail of an endpoint, as it was when [`Endpoint::rails`](crate::Endpoint::rails) was called. Its
/// `Display` form is one line for a log.
#[derive(Clone, Debug)]
pub struct Rail {
    pub(crate) state: RailState,
    pub(crate) transport: Arc<TransportInfo>,
    pub(crate) bytes: u64,
    pub(crate) failures: u64,
    pub(crate) last_error: Option<Error>,
}

/// What a [`Rail`] is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RailState {
    /// It is being made.
    Connecting,
    /// It carries data.
    Up,
    /// It is the socket beside RDMA rails, and carries no data now.
    Standby,
    /// It was lost or could not be made, or the endpoint has ended.
    Down,
}

impl Rail {
    pub(crate) fn new(state: RailState, transport: TransportInfo) -> Self {
        Self { state, transport: transport.into(), bytes: 0, failures: 0, last_error: None }
    }

    /// What it is doing.
    pub fn state(&self) -> RailState {
        self.state
    }

    /// Its transport, with the details of its latest link.
    pub fn transport(&self) -> &TransportInfo {
        &self.transport
    }

    /// The bytes that it has carried in both directions. Those that the peer's device has put or got
    /// count only at the peer.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// How often it was lost after it had come up.
    pub fn failures(&self) -> u64 {
        self.failures
    }

    /// Why it was last lost, or if it has never been up, why it could not be made.
    pub fn last_error(&self) -> Option<&Error> {
        self.last_error.as_ref()
    }
}

impl fmt::Display for Rail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} bytes, {}", self.state, self.bytes, self.transport)?;
        if self.failures > 0 {
            write!(f, "; failures: {}", self.failures)?;
        }
        self.last_error.iter().try_for_each(|error| write!(f, "; last error: {error}"))
    }
}

impl fmt::Display for RailState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Connecting => "connecting",
            Self::Up => "up",
            Self::Standby => "standby",
            Self::Down => "down",
        })
    }
}

/// What rails and their endpoint tell each other beside the `Link` trait.
#[derive(Default)]
pub(crate) struct Board(Mutex<Notices>);

#[derive(Default)]
pub(crate) struct Notices {
    /// As of the last call to `Link::counters`, or the link's drop.
    pub(crate) rails: Vec<Rail>,
    pub(crate) has_standby: bool,
    /// Why the application has aborted. The link's drop tells the peer.
    pub(crate) abort_reason: Option<String>,
}

impl Board {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Notices> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has the drop of the rails send `reason`, and returns whether that is enough. They must linger instead if the
    /// reason might be stuck behind data, and the peer can reach no memory through them.
    pub(crate) fn takes_abort_reason(&self, reason: &str, encrypts: bool) -> bool {
        let mut notices = self.lock();
        notices.abort_reason = Some(reason.to_owned());
        notices.rails.iter().any(|it| it.state() == RailState::Standby)
            || notices.has_standby && !encrypts
    }
}
