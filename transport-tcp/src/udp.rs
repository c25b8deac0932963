//! Datagrams over UDP, between the two addresses of a link's TCP connection.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::task::{Context, Poll, ready};

use rustix::net::sockopt;
use socket2::SockRef;
use tagwire_runtime::transport::DatagramPort;
use tagwire_runtime::{Error, ErrorKind, Result};
use tokio::io::ReadBuf;
use tokio::net::UdpSocket;

use crate::route::TcpRoute;

/// The kernel grants as much of this as `net.core.rmem_max` allows.
const RECEIVE_BUFFER: usize = 4 << 20;

pub(crate) struct UdpPort {
    socket: UdpSocket,
    peer: SocketAddr,
    port: u16,
    max_len: u16,
}

impl UdpPort {
    pub(crate) fn open(link: &TcpStream, route: TcpRoute) -> io::Result<Self> {
        let mut local = route.local;
        local.set_port(0);
        let socket = std::net::UdpSocket::bind(local)?;
        socket.set_nonblocking(true)?;
        SockRef::from(&socket).set_recv_buffer_size(RECEIVE_BUFFER)?;
        route.set_traffic_class((&socket).into())?;
        let (mtu, headers) = match route.peer {
            SocketAddr::V4(_) => (sockopt::ip_mtu(link)?, 20 + 8),
            SocketAddr::V6(_) => (sockopt::ipv6_mtu(link)?, 40 + 8),
        };
        let max_len = mtu.min(u16::MAX.into()).saturating_sub(headers) as u16;
        let port = socket.local_addr()?.port();
        Ok(Self { socket: UdpSocket::from_std(socket)?, peer: route.peer, port, max_len })
    }
}

/// Whether the error only says that an earlier datagram found the peer's port closed, which counts
/// as ordinary loss.
fn is_loss(cause: &io::Error) -> bool {
    cause.kind() == io::ErrorKind::ConnectionRefused
}

impl DatagramPort for UdpPort {
    /// The port and the longest datagram. The host is always the link's peer, so a peer cannot aim
    /// this side at another.
    fn address(&self) -> Vec<u8> {
        [self.port.to_le_bytes(), self.max_len.to_le_bytes()].concat()
    }

    fn connect(&mut self, address: &[u8]) -> Result<usize> {
        let &[a, b, c, d] = address else {
            return Err(Error::new(ErrorKind::Protocol, "a malformed UDP address"));
        };
        self.peer.set_port(u16::from_le_bytes([a, b]));
        let connected = SockRef::from(&self.socket).connect(&self.peer.into());
        connected.map_err(|cause| Error::io("cannot aim the UDP socket", cause))?;
        Ok(self.max_len.min(u16::from_le_bytes([c, d])).into())
    }

    fn poll_send(&mut self, cx: &mut Context<'_>, datagram: &[u8]) -> Poll<Result<()>> {
        Poll::Ready(match ready!(self.socket.poll_send(cx, datagram)) {
            Err(cause) if !is_loss(&cause) => Err(Error::io("cannot send a datagram", cause)),
            _ => Ok(()),
        })
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        loop {
            let mut filled = ReadBuf::new(buffer);
            // Datagrams that others sent before the socket was connected are still queued, so the
            // sender is checked.
            match ready!(self.socket.poll_recv_from(cx, &mut filled)) {
                Ok(from) if (from.ip(), from.port()) == (self.peer.ip(), self.peer.port()) => {
                    return Poll::Ready(Ok(filled.filled().len()));
                }
                Err(cause) if !is_loss(&cause) => {
                    return Poll::Ready(Err(Error::io("cannot receive a datagram", cause)));
                }
                _ => {}
            }
        }
    }
}
