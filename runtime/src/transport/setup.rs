//! The conversation in which two sides make a link.

use std::net::SocketAddr;
use std::os::fd::AsFd;

use super::printable;
use crate::connect::channel::{Channel, Note};
use crate::{Error, ErrorKind, Result};

/// A transport's line to its counterpart while they make a link.
///
/// It runs over the TCP connection that carried the hello, after any authentication.
pub struct Setup {
    channel: Channel,
    /// The peer's outcome of the present attempt, once it has come.
    verdict: Option<Result<()>>,
    socket_taken: bool,
}

impl std::fmt::Debug for Setup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Setup").field("peer", &self.channel.peer).finish_non_exhaustive()
    }
}

impl Setup {
    pub(crate) fn new(channel: Channel) -> Self {
        Self { channel, verdict: None, socket_taken: false }
    }

    /// Whether this side connected, rather than accepted.
    pub fn is_initiator(&self) -> bool {
        self.channel.initiator
    }

    /// This side's address on the TCP connection. An IPv4 address is never in IPv6 form.
    pub fn local_addr(&self) -> SocketAddr {
        self.channel.local
    }

    /// The peer's address on the TCP connection. An IPv4 address is never in IPv6 form.
    pub fn peer_addr(&self) -> SocketAddr {
        self.channel.peer
    }

    /// Sends up to 16 KiB to the peer's [`recv`](Self::recv).
    ///
    /// # Cancel safety
    /// If dropped, the message is still sent whole, ahead of the next.
    pub async fn send(&mut self, message: &[u8]) -> Result<()> {
        self.channel.send(Note::Setup, message).await
    }

    /// The peer's next message, which is untrusted. Fails with the peer's reason if it gave up.
    ///
    /// # Cancel safety
    /// Nothing is lost if this is dropped, so it can be raced against a device's events.
    pub async fn recv(&mut self) -> Result<Vec<u8>> {
        if self.verdict.is_none()
            && let Some(message) = self.next().await?
        {
            return Ok(message);
        }
        Err(match &self.verdict {
            Some(Err(reason)) => reason.clone(),
            _ => Error::protocol("the peer ended the transport's setup early"),
        })
    }

    /// Takes the TCP connection itself, in non-blocking mode, to be the link. Leave it alone until
    /// the link is first polled. Otherwise the runtime keeps it, to notice when the peer dies.
    pub fn take_socket(&mut self) -> Result<std::net::TcpStream> {
        let socket = self.channel.socket.as_fd().try_clone_to_owned();
        let socket = socket.map_err(|cause| Error::io("cannot share the socket", cause))?;
        self.socket_taken = true;
        Ok(socket.into())
    }

    async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        self.verdict = Some(match self.channel.recv().await? {
            (Note::Setup, message) => return Ok(Some(message)),
            (Note::Ready, _) => Ok(()),
            (Note::Failed, reason) => Err(Error::new(
                ErrorKind::Unavailable,
                format!("at the peer: {}", printable(&reason)),
            )),
            (Note::Hello, _) => return Err(Error::protocol("a second hello")),
        });
        Ok(None)
    }

    /// Ends an attempt by swapping outcomes. The outer error means that the connection is lost, the
    /// inner that the next transport is due.
    pub(crate) async fn conclude<T>(&mut self, ours: Result<T>) -> Result<Result<T>> {
        match &ours {
            Ok(_) => self.channel.send(Note::Ready, &[]).await?,
            Err(reason) => {
                self.channel
                    .send(Note::Failed, printable(reason.to_string().as_bytes()).as_bytes())
                    .await?
            }
        }
        let theirs: Result<()> = loop {
            match self.verdict.take() {
                Some(verdict) => break verdict,
                None => drop(self.next().await?),
            }
        };
        let outcome: Result<T> = ours.and_then(|made| theirs.map(|()| made));
        self.socket_taken &= outcome.is_ok();
        Ok(outcome)
    }

    /// The channel, and whether the link has taken its socket.
    pub(crate) fn finish(self) -> (Channel, bool) {
        (self.channel, self.socket_taken)
    }
}
