//! Whole notes over the TCP connection, before there is a link.

use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::{Error, ErrorKind, Result};

/// The longest body of a note.
const LONGEST: usize = 16 << 10;
/// A note starts with its kind and the length of its body.
const HEADER: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Note {
    Hello = 1,
    Setup = 2,
    Ready = 3,
    Failed = 4,
}

/// It never reads past a note, since what follows the last one belongs to the link.
pub(crate) struct Channel {
    pub(crate) socket: TcpStream,
    pub(crate) initiator: bool,
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    unsent: Vec<u8>,
    partial: Vec<u8>,
}

/// A listener on `[::]` sees IPv4 peers in IPv6 form.
fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

fn broken(cause: std::io::Error) -> Error {
    Error::io("the connection broke during the hello", cause)
}

impl Channel {
    pub(crate) fn new(socket: TcpStream, initiator: bool) -> Result<Self> {
        socket.set_nodelay(true).map_err(broken)?;
        let local: SocketAddr = canonical(socket.local_addr().map_err(broken)?);
        let peer: SocketAddr = canonical(socket.peer_addr().map_err(broken)?);
        Ok(Self { socket, initiator, local, peer, unsent: Vec::new(), partial: Vec::new() })
    }

    pub(crate) async fn send(&mut self, note: Note, body: &[u8]) -> Result<()> {
        if body.len() > LONGEST {
            return Err(Error::too_large(body.len(), "the 16 KiB of a setup message"));
        }
        self.unsent.push(note as u8);
        self.unsent.extend_from_slice(&(body.len() as u16).to_le_bytes());
        self.write(body).await
    }

    pub(crate) async fn recv(&mut self) -> Result<(Note, Vec<u8>)> {
        self.fill(HEADER).await?;
        let kinds = [Note::Hello, Note::Setup, Note::Ready, Note::Failed];
        let note: Option<Note> = kinds.into_iter().find(|note| *note as u8 == self.partial[0]);
        let len: usize = usize::from(u16::from_le_bytes([self.partial[1], self.partial[2]]));
        let Some(note) = note.filter(|_| len <= LONGEST) else {
            return Err(Error::protocol("a malformed note in the hello"));
        };
        Ok((note, self.read(HEADER + len).await?.split_off(HEADER)))
    }

    pub(crate) async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.unsent.extend_from_slice(bytes);
        while !self.unsent.is_empty() {
            let count: usize = self.socket.write(&self.unsent).await.map_err(broken)?;
            self.unsent.drain(..count);
        }
        Ok(())
    }

    pub(crate) async fn read(&mut self, len: usize) -> Result<Vec<u8>> {
        self.fill(len).await?;
        Ok(std::mem::take(&mut self.partial))
    }

    async fn fill(&mut self, len: usize) -> Result<()> {
        while self.partial.len() < len {
            let missing: u64 = (len - self.partial.len()) as u64;
            let mut limited = (&mut self.socket).take(missing);
            if limited.read_buf(&mut self.partial).await.map_err(broken)? == 0 {
                return Err(Error::new(ErrorKind::PeerLost, "the peer hung up during the hello"));
            }
        }
        Ok(())
    }
}
