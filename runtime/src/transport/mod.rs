//! What a transport implements.
//!
//! A [`Transport`] makes [`Link`]s. A link is an ordered, reliable stream of bytes that says what
//! else it can do. It knows nothing of tags, matching or budgets.

mod datagram;
pub(crate) mod info;
mod link;
mod route;
mod setup;

pub use futures::future::BoxFuture;

pub use self::datagram::DatagramPort;
pub use self::link::{Completion, Link, LinkCounters, Properties, RemoteAddress, Work};
pub use self::route::{Route, RouteChoice};
pub use self::setup::Setup;
pub(crate) use self::setup::SetupChannel;
pub use crate::error::printable;
pub use crate::memory::{Extent, Gather, Inbox, Outbox, Peeked, Pinned, Span};
use crate::{Access, Buffer, Result};

/// A way to reach peers. Each context has its own instances, which its workers share, possibly from
/// several threads and tokio runtimes.
///
/// The methods that deal with memory may block; the runtime keeps large calls off the executor.
pub trait Transport: Send + Sync + 'static {
    /// The lower-case name by which settings and peers know this transport.
    fn name(&self) -> &'static str;

    /// Makes a link. Both sides run this at once and talk through `setup`.
    ///
    /// If either fails, both move on to the next transport, and the error's text becomes the stated
    /// reason. The link is first used after both have succeeded. The future may be dropped at any
    /// poll.
    fn connect<'a>(&'a self, setup: &'a mut Setup) -> BoxFuture<'a, Result<Box<dyn Link>>>;

    /// Prepares memory for this transport's devices, with no rights for peers. Links recognise a
    /// [`Span`] inside it by its address. `None` means that there is nothing to do.
    ///
    /// Links must also move memory that is not pinned.
    fn pin(&self, _memory: &Extent) -> Result<Option<Pinned>> {
        Ok(None)
    }

    /// Opens `memory` to peers' [`Work::Write`] and [`Work::Read`]. With `None` or an error, their
    /// puts and gets travel as frames and the owner's worker serves them.
    fn expose(&self, _memory: &Span, _access: Access) -> Result<Option<Box<dyn Exposure>>> {
        Ok(None)
    }

    /// Allocates `len` zeroed bytes for `Worker::alloc`. Only a transport that can expose no memory
    /// but its own needs this. A buffer whose address is no multiple of 64 is not used.
    fn alloc(&self, _len: usize) -> Result<Option<Buffer>> {
        Ok(None)
    }

    /// Whether the peers of its links may map regions, for which they must be processes of this host, user
    /// and PID namespace. The runtime then makes their puts, gets and atomics by itself, and gives the
    /// links no writes or reads.
    fn maps_regions(&self) -> bool {
        false
    }

    /// The bytes that this transport keeps pinned now.
    fn pinned_bytes(&self) -> u64 {
        0
    }
}

/// A region as one transport has opened it.
///
/// It holds a clone of the region's [`Span`]. When its drop returns, no new put or get succeeds.
/// If one in flight can still touch the memory, the transport keeps a clone until none can, and
/// `Region::revoke` waits for that.
pub trait Exposure: Send + Sync + 'static {
    /// What a peer's [`Link::resolve`] needs, in at most 4,096 bytes.
    fn key(&self) -> Vec<u8>;
}
