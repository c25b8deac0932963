//! The TCP sockets that carry hellos.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};

use crate::{Address, Error, ErrorKind, Result};

const BACKLOG: i32 = 4096;

pub(crate) async fn bind(address: &Address) -> Result<TcpListener> {
    let mut failure: Option<Error> = None;
    for address in address.resolve().await? {
        match bind_one(address) {
            Ok(listener) => return Ok(listener),
            // Going on to the name's other addresses would split its clients between two servers.
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {
                let text: String = format!(
                    "cannot listen on {address}: the port is in use; stop its owner or choose another"
                );
                return Err(Error::new(ErrorKind::AddressInUse, text));
            }
            Err(cause) => {
                failure = Some(Error::io(format_args!("cannot listen on {address}"), cause))
            }
        }
    }
    Err(failure.expect("there was an address"))
}

fn bind_one(address: SocketAddr) -> io::Result<TcpListener> {
    let every_ipv6: bool = address.is_ipv6() && address.ip().is_unspecified();
    let socket: Socket =
        match Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None) {
            Err(cause) if every_ipv6 && cause.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
                return bind_one((Ipv4Addr::UNSPECIFIED, address.port()).into());
            }
            socket => socket?,
        };
    if every_ipv6 {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

/// Connects to the first address that answers. Each gets an equal share of `patience`.
pub(crate) async fn dial(address: &Address, patience: Duration) -> Result<TcpStream> {
    let addresses: Vec<SocketAddr> = address.resolve().await?;
    let share: Duration = patience / addresses.len() as u32;
    let mut failure: Option<Error> = None;
    for address in addresses {
        let attempt = tokio::time::timeout(share, TcpStream::connect(address)).await;
        let cause: io::Error = match attempt.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
        {
            Ok(socket) => return Ok(socket),
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => io::Error::new(
                cause.kind(),
                "connection refused; is the peer listening on that port?",
            ),
            Err(cause) => cause,
        };
        failure = Some(Error::io(format_args!("cannot connect to {address}"), cause));
    }
    Err(failure.expect("there was an address"))
}
