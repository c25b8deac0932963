//! The shared-memory transport of tagwire, for peers on one host.
//!
//! Each direction of a link is a ring in a sealed memfd. A side that runs out of work raises a flag
//! and sleeps on a Unix socket, its doorbell. The other side writes to that socket only if it finds
//! the flag raised.
//!
//! A large payload is sent as a *loan*: it stays where it is, the ring carries its address, and the
//! reader copies it straight into the final buffer with `process_vm_readv`.

// `tests/model` runs `flag`, `layout`, `link`, `reader`, `ring`, `width` and `writer` under loom, with
// stand-ins for `datagram`, `doorbell`, `memory`, `process`, `sizes` and `wide`. The first group must
// therefore reach the operating system only through the second.
mod datagram;
mod doorbell;
mod flag;
mod handshake;
mod layout;
mod link;
#[cfg(test)]
mod link_tests;
mod memory;
mod process;
mod reader;
mod ring;
mod sizes;
mod socket;
mod wide;
mod width;
mod writer;

use tagwire_runtime::transport::{BoxFuture, Link, Setup, Transport};
use tagwire_runtime::{Config, Result, TlsMode};

/// The transport `"shm"`.
///
/// It links two processes of one user that share their network and PID namespaces, or two endpoints
/// of one process. Any other peer gets the next transport, and the endpoint states why.
///
/// An endpoint's detail `"copy"` is `"cross-process"` if large payloads take one copy both ways.
/// Otherwise it starts with `"ring"` and gives the reason. If the kernel stops allowing the copy
/// later, the link logs a warning and goes on through the ring.
#[derive(Debug)]
pub struct Shm {
    cross_process_copy: bool,
    may_spin: bool,
}

impl Shm {
    /// Makes the transport, which holds nothing until it connects.
    pub fn new(config: &Config) -> Self {
        // Encrypted data goes through the ring, so the peer has nothing to read in this process.
        let cross_process_copy = config.tls_mode() != Some(TlsMode::Encrypt);
        Self { cross_process_copy, may_spin: !config.spin().is_zero() }
    }

    /// Whether links may use `process_vm_readv` and map regions, in either direction. On by default.
    /// Turn it off under a seccomp filter that kills the process instead of failing the call.
    #[must_use]
    pub fn cross_process_copy(mut self, allowed: bool) -> Self {
        self.cross_process_copy = allowed;
        self
    }
}

impl Transport for Shm {
    fn name(&self) -> &'static str {
        "shm"
    }

    fn maps_regions(&self) -> bool {
        self.cross_process_copy
    }

    fn connect<'a>(&'a self, setup: &'a mut Setup) -> BoxFuture<'a, Result<Box<dyn Link>>> {
        Box::pin(async move {
            let mut link = if setup.is_initiator() {
                handshake::initiate(setup, self.cross_process_copy).await?
            } else {
                handshake::respond(setup, self.cross_process_copy).await?
            };
            link.may_spin = self.may_spin;
            Ok(Box::new(link) as Box<dyn Link>)
        })
    }
}
