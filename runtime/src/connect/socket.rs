//! The TCP sockets that carry hellos.

use std::fmt::Debug;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream, ToSocketAddrs};

use crate::{Error, ErrorKind, Result};

const BACKLOG: i32 = 4096;

async fn resolve(address: impl ToSocketAddrs + Debug) -> Result<Vec<SocketAddr>> {
    let shown: String = format!("{address:?}");
    let found: io::Result<Vec<SocketAddr>> =
        tokio::net::lookup_host(address).await.map(Iterator::collect);
    match found {
        Ok(found) if !found.is_empty() => Ok(found),
        Ok(_) => Err(Error::new(ErrorKind::Unreachable, format!("{shown} has no address"))),
        Err(cause) if cause.kind() == io::ErrorKind::InvalidInput => {
            let text: String =
                format!("{shown} is not HOST:PORT, such as node2:7400 or [::1]:7400");
            Err(Error::new(ErrorKind::InvalidInput, text))
        }
        Err(cause) => {
            Err(Error::new(ErrorKind::Unreachable, format!("cannot resolve {shown}: {cause}")))
        }
    }
}

/// The host in `"node2:7400"` or `("node2", 7400)`, for TLS to look for in a certificate. tokio's
/// address trait is sealed, so the `Debug` form is the only way to it. With `None`, TLS looks for
/// the IP address.
pub(crate) fn host_name(address: &impl Debug) -> Option<String> {
    let shown: String = format!("{address:?}");
    let quoted: &str = shown.split('"').nth(1)?;
    let host: &str = if shown.starts_with('(') { quoted } else { quoted.rsplit_once(':')?.0 };
    Some(host.to_owned())
}

pub(crate) async fn bind(address: impl ToSocketAddrs + Debug) -> Result<TcpListener> {
    let mut failure: Option<Error> = None;
    for address in resolve(address).await? {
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
pub(crate) async fn dial(
    address: impl ToSocketAddrs + Debug,
    patience: Duration,
) -> Result<TcpStream> {
    let addresses: Vec<SocketAddr> = resolve(address).await?;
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
