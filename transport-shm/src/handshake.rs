//! How two sides find that they share a host, and come to share memory.
//!
//! 1. The responder listens on a Unix socket, and sends its name and a secret through the setup.
//! 2. The initiator connects, and sends the secret, where it keeps it, and the memfd.
//! 3. The responder sends where it keeps the secret, and whether it could read the initiator's.
//! 4. The initiator sends whether it could read the responder's.
//!
//! Steps 2 to 4 use the Unix socket, each followed by an empty setup message. So a side waits only
//! on the setup, which also tells it when the other has given up.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, SocketType};
use tagwire_runtime::transport::Setup;
use tagwire_runtime::{Error, ErrorKind, Result};

use crate::doorbell::Doorbell;
use crate::layout::SHARED_LEN;
use crate::link::{CopyAgreement, RingLink};
use crate::memory::{self, SharedMemory};
use crate::process::PeerProcess;
use crate::socket::{self, Nonce};

/// The version of this handshake and of the layout of the shared memory.
const VERSION: u8 = 1;
const BACKLOG: i32 = 64;

fn unavailable(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, reason)
}

fn malformed() -> Error {
    Error::new(ErrorKind::Protocol, "a malformed shared-memory handshake")
}

pub(crate) async fn initiate(setup: &mut Setup, copy: bool) -> Result<RingLink> {
    let (name, secret) = parse_invitation(&setup.recv().await?)?;
    let socket = socket::socket(SocketType::STREAM)?;
    net::connect(&socket, &socket::address(name)).map_err(|cause| match cause {
        Errno::CONNREFUSED => {
            unavailable("the peer is on another host, or in another network namespace")
                .caused_by(io::Error::from(cause))
        }
        _ => Error::io("cannot reach the peer's Unix socket", cause),
    })?;
    let pid = check_credentials(socket.as_fd())?;
    let file = memory::create(SHARED_LEN)?;
    let memory = SharedMemory::map(file.as_fd(), SHARED_LEN)?;
    let proof = Box::new(secret);
    let mut ours = HandshakeMessage { secret, proof: proof_address(&proof, copy), can_read: false };
    ours.send(&socket, Some(file.as_fd()))?;
    setup.send(&[]).await?;

    setup.recv().await?;
    let (theirs, _) = HandshakeMessage::recv(&socket, secret)?;
    memory::commit(file.as_fd(), SHARED_LEN)?;
    let lender = probe(pid, &theirs, copy);
    ours.can_read = lender.is_ok();
    ours.send(&socket, None)?;
    setup.send(&[]).await?;

    let agreement = agreement(pid, lender, copy && theirs.can_read, proof);
    Ok(RingLink::new(&memory, true, Doorbell::new(socket)?, agreement))
}

pub(crate) async fn respond(setup: &mut Setup, copy: bool) -> Result<RingLink> {
    let (listener, name) = socket::bind(SocketType::STREAM)?;
    net::listen(&listener, BACKLOG).map_err(|cause| Error::io("cannot listen", cause))?;
    let secret = socket::nonce()?;
    setup.send(&[&[VERSION][..], &name, &secret].concat()).await?;

    setup.recv().await?;
    let (socket, theirs, file) = accept_peer(listener, secret)?;
    let pid = check_credentials(socket.as_fd())?;
    let memory = SharedMemory::map(file.as_fd(), SHARED_LEN)?;
    memory::commit(file.as_fd(), SHARED_LEN)?;
    drop(file);
    let lender = probe(pid, &theirs, copy);
    let proof = Box::new(secret);
    HandshakeMessage { secret, proof: proof_address(&proof, copy), can_read: lender.is_ok() }
        .send(&socket, None)?;
    setup.send(&[]).await?;

    setup.recv().await?;
    let (theirs, _) = HandshakeMessage::recv(&socket, secret)?;
    let agreement = agreement(pid, lender, copy && theirs.can_read, proof);
    Ok(RingLink::new(&memory, false, Doorbell::new(socket)?, agreement))
}

fn parse_invitation(bytes: &[u8]) -> Result<(Nonce, Nonce)> {
    match bytes.split_first() {
        Some((&VERSION, rest)) => match rest.as_chunks() {
            ([name, secret], []) => Ok((*name, *secret)),
            _ => Err(malformed()),
        },
        Some((version, _)) => Err(unavailable(format!(
            "the peer's shared memory is of version {version}, and this side's of {VERSION}"
        ))),
        None => Err(malformed()),
    }
}

/// Accepts connections until one presents `secret`. Anybody on the host can see the socket's name
/// and connect to it.
fn accept_peer(listener: OwnedFd, secret: Nonce) -> Result<(OwnedFd, HandshakeMessage, OwnedFd)> {
    for _ in 0..=BACKLOG {
        let socket = match net::accept_with(&listener, socket::FLAGS) {
            Ok(socket) => socket,
            Err(Errno::AGAIN) => break,
            Err(cause) => return Err(Error::io("cannot accept on a Unix socket", cause)),
        };
        if let Ok((message, file)) = HandshakeMessage::recv(&socket, secret) {
            // The kernel drops a descriptor for which the receiver has no room.
            let lost = || Error::io("the peer's shared memory did not arrive", Errno::MFILE);
            return Ok((socket, message, file.ok_or_else(lost)?));
        }
    }
    Err(unavailable("the peer did not reach this side's Unix socket"))
}

/// The pid at the other end of `socket`, if that is the same user in the same PID namespace.
fn check_credentials(socket: BorrowedFd<'_>) -> Result<libc::pid_t> {
    // rustix's type for this cannot hold the pid of a process that is not visible, which is zero.
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of::<libc::ucred>() as libc::socklen_t;
    let (fd, to) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `to` is writable for `len` bytes.
    if unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, to, &mut len) } != 0 {
        return Err(Error::io("cannot identify the peer", io::Error::last_os_error()));
    }
    let (ours, theirs) = (rustix::process::geteuid().as_raw(), peer.uid);
    if theirs != ours {
        return Err(unavailable(format!("the peer runs as another user ({theirs}, not {ours})")));
    }
    if peer.pid == 0 {
        return Err(unavailable("the peer is in another PID namespace, such as a container's"));
    }
    Ok(peer.pid)
}

/// The address of the secret to tell the peer, or zero if it is not to read this process.
fn proof_address(proof: &Nonce, copy: bool) -> u64 {
    if copy { proof.as_ptr() as u64 } else { 0 }
}

/// Tries to read the peer's memory. Returns its process, or the reason why loans cannot be copied
/// from it.
fn probe(pid: libc::pid_t, theirs: &HandshakeMessage, copy: bool) -> Result<PeerProcess, String> {
    if !copy || theirs.proof == 0 {
        return Err("cross-process copy is turned off".to_owned());
    }
    PeerProcess::open(pid, theirs.proof, theirs.secret)
        .map_err(|cause| format!("this process may not read the peer's memory: {cause}"))
}

fn agreement(
    pid: i32,
    lender: Result<PeerProcess, String>,
    lends: bool,
    proof: Box<Nonce>,
) -> CopyAgreement {
    let copy = match (&lender, lends) {
        (Ok(_), true) => "cross-process".to_owned(),
        (Ok(_), false) => "ring when sending (the peer may not read this process)".to_owned(),
        (Err(reason), true) => format!("ring when receiving ({reason})"),
        (Err(reason), false) => format!("ring ({reason})"),
    };
    tracing::debug!(pid, copy, "chose how large payloads are copied");
    let details = vec![("peer_pid", pid.to_string()), ("copy", copy)];
    CopyAgreement { lender: lender.ok(), lends, proof, details }
}

/// What the sides tell each other over the Unix socket.
struct HandshakeMessage {
    secret: Nonce,
    /// The address at which the sender keeps the secret, or zero if it makes no loans.
    proof: u64,
    /// Whether the sender was able to read the receiver's memory.
    can_read: bool,
}

impl HandshakeMessage {
    fn send(&self, socket: &OwnedFd, file: Option<BorrowedFd<'_>>) -> Result<()> {
        let (proof, can_read) = (self.proof.to_le_bytes(), [u8::from(self.can_read)]);
        let parts = [&self.secret[..], &proof, &can_read].map(IoSlice::new);
        // The socket's buffer is nearly empty, so the message is sent whole.
        socket::send(socket, &parts, file)
            .map_err(|cause| Error::io("cannot write to the peer's Unix socket", cause))
    }

    /// Reads a message that has already arrived, and any descriptor that came with it.
    fn recv(socket: &OwnedFd, expected: Nonce) -> Result<(Self, Option<OwnedFd>)> {
        let (mut secret, mut proof, mut can_read) = ([0; 16], [0; 8], [0]);
        let mut parts = [&mut secret[..], &mut proof, &mut can_read].map(IoSliceMut::new);
        let len: usize = parts.iter().map(|part| part.len()).sum();
        let got = socket::recv(socket, &mut parts).ok();
        let (_, file) =
            got.filter(|(got, _)| *got == len && secret == expected).ok_or_else(malformed)?;
        Ok((Self { secret, proof: u64::from_le_bytes(proof), can_read: can_read != [0] }, file))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_invitation_is_an_error_that_says_why() {
        assert_eq!(parse_invitation(&[VERSION; 33]).unwrap(), ([VERSION; 16], [VERSION; 16]));
        for len in [0, 1, 32, 34, 49] {
            let error = parse_invitation(&vec![VERSION; len]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Protocol);
        }
        let error = parse_invitation(&[9; 33]).unwrap_err().to_string();
        assert!(error.contains("version 9") && error.contains("of 1"), "{error}");
    }

    #[test]
    fn only_the_caller_with_the_secret_is_admitted() {
        let (listener, name) = socket::bind(SocketType::STREAM).unwrap();
        net::listen(&listener, BACKLOG).unwrap();
        let file = memory::create(SHARED_LEN).unwrap();
        let _callers = [None, Some(1), Some(2)].map(|guess: Option<u8>| {
            let socket = socket::socket(SocketType::STREAM).unwrap();
            net::connect(&socket, &socket::address(name)).unwrap();
            if let Some(guess) = guess {
                let message =
                    HandshakeMessage { secret: [guess; 16], proof: guess.into(), can_read: false };
                message.send(&socket, Some(file.as_fd())).unwrap();
            }
            socket
        });
        assert_eq!(accept_peer(listener, [2; 16]).unwrap().1.proof, 2);
    }
}
