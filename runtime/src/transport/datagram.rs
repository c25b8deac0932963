//! A transport's unreliable datagrams.

use std::task::{Context, Poll};

use crate::Result;

/// A port that swaps unreliable datagrams with one port of the peer.
///
/// It is polled by the application's tasks, apart from its link, which it may outlive. One task may
/// wait to send while another waits to receive, so keep a waker for each.
pub trait DatagramPort: Send + 'static {
    /// What the peer's [`connect`](Self::connect) needs, in at most 1,000 bytes. The port is ready
    /// to receive by now.
    fn address(&self) -> Vec<u8>;

    /// Aims the port at the peer's `address`, which is untrusted, and returns the length of the
    /// longest datagram. Datagrams from elsewhere are dropped. It may block.
    fn connect(&mut self, address: &[u8]) -> Result<usize>;

    /// Sends a copy of `datagram`, which is no longer than allowed. Pending means not taken.
    fn poll_send(&mut self, cx: &mut Context<'_>, datagram: &[u8]) -> Poll<Result<()>>;

    /// Moves the next datagram into `buffer`, which holds the longest, and returns its length.
    fn poll_recv(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>>;
}
