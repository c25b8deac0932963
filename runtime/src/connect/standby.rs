//! The hello's socket as a link, where the settings allow no TCP transport. It carries no data, only the
//! records with which rails are watched and made.

use std::io::ErrorKind::WouldBlock;
use std::os::fd::AsFd;
use std::task::{Context, Poll, ready};

use tokio::io::Interest;
use tokio::net::TcpStream;

use crate::transport::{Inbox, Link, Outbox, Properties};
use crate::{Error, Result};

pub(super) struct BareSocket(TcpStream);

impl BareSocket {
    pub(super) fn new(socket: std::net::TcpStream) -> Result<Self> {
        TcpStream::from_std(socket).map(Self).map_err(Error::broken)
    }
}

impl Link for BareSocket {
    fn properties(&self) -> Properties {
        Properties::default()
    }

    fn poll_read(&mut self, cx: &mut Context<'_>, inbox: &mut Inbox<'_>) -> Poll<Result<()>> {
        loop {
            ready!(self.0.poll_read_ready(cx)).map_err(Error::broken)?;
            return Poll::Ready(
                match self.0.try_io(Interest::READABLE, || inbox.read_from(self.0.as_fd())) {
                    Ok(0) => Err(Error::hung_up()),
                    Err(cause) if cause.kind() == WouldBlock => continue,
                    outcome => outcome.map(drop).map_err(Error::broken),
                },
            );
        }
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, outbox: &mut Outbox) -> Poll<Result<()>> {
        // The first try does not go by tokio's readiness, since the endpoint's drop makes only that one.
        let mut written = outbox.write_to(self.0.as_fd());
        loop {
            match written {
                Err(cause) if cause.kind() != WouldBlock => {
                    return Poll::Ready(Err(Error::broken(cause)));
                }
                _ if outbox.is_empty() => return Poll::Ready(Ok(())),
                _ => ready!(self.0.poll_write_ready(cx)).map_err(Error::broken)?,
            }
            written = self.0.try_io(Interest::WRITABLE, || outbox.write_to(self.0.as_fd()));
        }
    }
}
