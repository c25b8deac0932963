//! A socket as a link.

use std::io::{self, ErrorKind::WouldBlock};
use std::os::fd::AsFd;
use std::task::{Context, Poll, ready};

use tagwire_runtime::transport::{DatagramPort, Inbox, Link, LinkCounters, Outbox, Properties};
use tagwire_runtime::{Error, ErrorKind, Result};
use tokio::io::Interest;
use tokio::net::TcpStream;

use crate::Path;
use crate::udp::UdpPort;

pub(crate) struct TcpLink {
    socket: TcpStream,
    path: Path,
    spinning: bool,
    /// Whether the last write found the socket full.
    blocked: bool,
    /// Whether the last read emptied the socket.
    drained: bool,
    writes: u64,
}

fn broken(cause: io::Error) -> Error {
    Error::new(ErrorKind::PeerLost, format!("the connection broke: {cause}"))
}

impl TcpLink {
    pub(crate) fn new(socket: std::net::TcpStream, path: Path) -> io::Result<Self> {
        path.mark((&socket).into())?;
        Ok(Self {
            socket: TcpStream::from_std(socket)?,
            path,
            spinning: false,
            blocked: false,
            drained: false,
            writes: 0,
        })
    }

    /// Whether bytes came.
    fn read(&self, inbox: &mut Inbox<'_>) -> Result<bool> {
        match inbox.read_from(self.socket.as_fd()) {
            Ok(0) => Err(Error::new(
                ErrorKind::PeerLost,
                "the peer hung up without closing the endpoint",
            )),
            Ok(_) => Ok(true),
            Err(cause) if cause.kind() == WouldBlock => Ok(false),
            Err(cause) => Err(broken(cause)),
        }
    }
}

impl Link for TcpLink {
    fn properties(&self) -> Properties {
        let mut properties: Properties = Properties::default();
        properties.eager_limit = 1 << 20;
        properties.piece_len = 512 << 10;
        properties
    }

    fn poll_read(&mut self, cx: &mut Context<'_>, inbox: &mut Inbox<'_>) -> Poll<Result<()>> {
        if self.spinning {
            // Asking again straight after a short read would only delay the bytes that it got.
            if std::mem::take(&mut self.drained) || !self.read(inbox)? {
                return Poll::Pending;
            }
            self.drained = inbox.room() > 0;
            return Poll::Ready(Ok(()));
        }
        let mut outcome: Result<bool> = Ok(false);
        while matches!(outcome, Ok(false)) {
            ready!(self.socket.poll_read_ready(cx)).map_err(broken)?;
            // A short read has emptied the socket. Telling tokio so saves the call that would.
            let _ = self.socket.try_io(Interest::READABLE, || {
                outcome = self.read(inbox);
                if inbox.room() > 0 { Err(WouldBlock.into()) } else { Ok(()) }
            });
        }
        Poll::Ready(outcome.map(drop))
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, outbox: &mut Outbox) -> Poll<Result<()>> {
        while !outbox.is_empty() {
            let mut write = || {
                self.writes += 1;
                outbox.write_to(self.socket.as_fd())
            };
            let written: io::Result<usize> = if self.blocked && !self.spinning {
                ready!(self.socket.poll_write_ready(cx)).map_err(broken)?;
                self.socket.try_io(Interest::WRITABLE, write)
            } else {
                write()
            };
            self.blocked = match written {
                Err(cause) if cause.kind() != WouldBlock => return Poll::Ready(Err(broken(cause))),
                written => written.is_err(),
            };
            if self.blocked && self.spinning {
                return Poll::Pending;
            }
        }
        Poll::Ready(Ok(()))
    }

    fn set_spinning(&mut self, spinning: bool) {
        (self.spinning, self.drained) = (spinning, false);
    }

    fn open_datagrams(&mut self) -> Result<Box<dyn DatagramPort>> {
        let port = UdpPort::open(&self.socket, self.path);
        Ok(Box::new(port.map_err(|cause| Error::io("cannot open a UDP socket", cause))?))
    }

    fn counters(&self) -> LinkCounters {
        let mut counters: LinkCounters = LinkCounters::default();
        counters.operations = self.writes;
        counters
    }
}
