//! tagwire over TCP, with UDP datagrams. The link is the connection that carried the hello.

#![forbid(unsafe_code)]

mod link;
mod route;
mod udp;
mod watch;

use tagwire_runtime::transport::{BoxFuture, Link, Setup, Transport};
use tagwire_runtime::{Config, Error, Result};

use crate::route::TcpRoute;

/// The transport named `tcp`. It reaches every peer.
#[derive(Debug)]
pub struct Tcp {
    traffic_class: Option<u8>,
}

impl Tcp {
    /// Makes the transport. It holds only settings, so any number of workers can share it.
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
            let route = TcpRoute {
                local: setup.local_addr(),
                peer: setup.peer_addr(),
                traffic_class: self.traffic_class,
            };
            let link = link::TcpLink::new(setup.take_socket()?, route);
            Ok(Box::new(link.map_err(|cause| Error::io("cannot set up the socket", cause))?)
                as Box<dyn Link>)
        })
    }
}
