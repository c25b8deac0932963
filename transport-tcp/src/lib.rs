//! tagwire over TCP, with UDP datagrams. The link is the connection that carried the hello.

#![forbid(unsafe_code)]

mod link;
mod udp;

use tagwire_runtime::transport::{BoxFuture, Link, Setup, Transport};
use tagwire_runtime::{Config, Error, Result};

/// The transport named `tcp`. It reaches every peer.
#[derive(Debug)]
pub struct Tcp {
    traffic_class: Option<u8>,
}

impl Tcp {
    /// Makes the transport for one worker.
    pub fn new(config: &Config) -> Self {
        Self { traffic_class: config.traffic_class() }
    }
}

impl Transport for Tcp {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn connect<'a>(&'a self, setup: &'a mut Setup) -> BoxFuture<'a, Result<Box<dyn Link>>> {
        Box::pin(async move {
            let path: Path = Path {
                local: setup.local_addr(),
                peer: setup.peer_addr(),
                traffic_class: self.traffic_class,
            };
            let link = link::TcpLink::new(setup.take_socket()?, path);
            Ok(Box::new(link.map_err(|cause| Error::io("cannot set up the socket", cause))?)
                as Box<dyn Link>)
        })
    }
}

/// The route of a link, which its datagrams take too.
#[derive(Clone, Copy)]
struct Path {
    local: std::net::SocketAddr,
    peer: std::net::SocketAddr,
    traffic_class: Option<u8>,
}

impl Path {
    fn mark(&self, socket: socket2::SockRef<'_>) -> std::io::Result<()> {
        match self.traffic_class {
            Some(class) if self.peer.is_ipv4() => socket.set_tos_v4(class.into()),
            Some(class) => socket.set_tclass_v6(class.into()),
            None => Ok(()),
        }
    }
}
