//! The endpoint, and its life from connected to closed.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::operation::{Operation, Scope};
use crate::driver::Shared;
use crate::protocol::{Engine, OpId, Peer, PeerId};
use crate::{Counters, Error, Result, TransportInfo};

/// A connection to one peer.
///
/// Clones share the connection, and so does each [`Message`](crate::Message) that came over it.
/// Dropping the last of them closes it in the background; await [`close`](Self::close) to know
/// that the peer has everything.
///
/// An operation takes its place in line when it is first polled.
#[derive(Clone)]
pub struct Endpoint(pub(crate) Arc<Handle>);

/// What the hello found out, and what else must outlast any one handle.
pub(crate) struct Facts {
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    pub(crate) peer_worker: u64,
    pub(crate) transport: TransportInfo,
    pub(crate) calls: AtomicU64,
    pub(crate) datagram_ports: AtomicU64,
    pub(crate) certificate: Option<Box<[u8]>>,
}

pub(crate) struct Handle {
    pub(super) shared: Arc<Shared>,
    pub(crate) id: PeerId,
    pub(super) facts: Arc<Facts>,
}

impl Handle {
    pub(crate) fn new(shared: Arc<Shared>, id: PeerId, facts: Arc<Facts>) -> Self {
        Self { shared, id, facts }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let id: PeerId = self.id;
        self.shared.on_drop(move |core| core.release(id));
    }
}

impl Endpoint {
    /// The peer's address on the TCP connection that carried the hello.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.facts.peer
    }

    /// This side's address on that connection.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.facts.local
    }

    /// The certificate, in DER, with which the peer authenticated itself. `None` without TLS.
    pub fn peer_certificate(&self) -> Option<&[u8]> {
        self.0.facts.certificate.as_deref()
    }

    /// Which transport is in use, and why the better ones are not.
    pub fn transport(&self) -> &TransportInfo {
        &self.0.facts.transport
    }

    /// What this endpoint has done so far.
    pub fn counters(&self) -> Counters {
        self.shared().with(|core| core.endpoint_counters(self.0.id))
    }

    /// Resolves when the peer has all messages that came before, and all earlier puts and gets have
    /// ended. Once the peer's receive budget is full, that waits for its application.
    ///
    /// # Cancel safety
    /// Dropping the future changes nothing.
    pub async fn flush(&self) -> Result<()> {
        Operation::withdrawable(self, self.start(Peer::flush)?).await.map(drop)
    }

    /// Closes the endpoint for both sides, and resolves as [`flush`](Self::flush) does. The process
    /// may exit then.
    ///
    /// Neither side can start a send or an access afterwards. What either had started is finished,
    /// and both go on receiving until they have it all; then receives fail with
    /// [`Closed`](crate::ErrorKind::Closed).
    ///
    /// # Cancel safety
    /// Once polled, the close goes on in the background. Call it again to wait for it.
    pub async fn close(&self) -> Result<()> {
        Operation::withdrawable(self, self.start(Peer::close)?).await.map(drop)
    }

    /// Resolves when no more messages will come, with the reason: [`Closed`](crate::ErrorKind::Closed)
    /// after an orderly close by either side. Messages that have arrived stay readable.
    ///
    /// # Cancel safety
    /// Dropping the future changes nothing.
    pub async fn closed(&self) -> Error {
        let watch: Result<OpId> = self.shared().with(|core| {
            let Engine { peers, ops, .. } = &mut core.engine;
            peers[self.0.id as usize].watch(ops)
        });
        match watch {
            Ok(op) => Operation::withdrawable(self, op).await.expect_err("a watch only fails"),
            Err(reason) => reason,
        }
    }

    /// Whether it has ended and has nothing left to read.
    pub(super) fn is_spent(&self) -> bool {
        self.shared().with(|core| {
            let peer: &Peer = core.engine.peer(self.0.id);
            peer.has_ended() && peer.uptake().1 == 0
        })
    }

    #[cold]
    pub(super) fn blame(&self, error: Error) -> Error {
        error.context(format_args!("peer {}", self.peer_addr()))
    }
}

/// Handles are equal if they share a connection.
impl PartialEq for Endpoint {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.facts, &other.0.facts)
    }
}

impl Eq for Endpoint {}

impl Hash for Endpoint {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0.facts).hash(state);
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("peer", &self.peer_addr())
            .field("transport", &self.transport().name())
            .finish()
    }
}
