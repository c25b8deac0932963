//! Unix sockets with random abstract names, which leave no file behind.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use tagwire_runtime::{Error, Result};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Sixteen bytes that nobody can guess.
pub(crate) type Nonce = [u8; 16];

pub(crate) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(crate) fn nonce() -> Result<Nonce> {
    let mut nonce = [0; 16];
    getrandom::fill(&mut nonce).map_err(|cause| Error::io("cannot get random bytes", cause))?;
    Ok(nonce)
}

/// A peer sends a nonce and never a whole name, so it cannot aim this side at another service.
pub(crate) fn address(name: Nonce) -> SocketAddrUnix {
    let name = format!("tagwire-shm-{:032x}", u128::from_be_bytes(name));
    SocketAddrUnix::new_abstract_name(name.as_bytes()).expect("the name is short enough")
}

fn failed(cause: Errno) -> Error {
    Error::io("cannot open a Unix socket", cause)
}

pub(crate) fn socket(kind: SocketType) -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, kind, FLAGS, None).map_err(failed)
}

/// A socket under a new name.
pub(crate) fn bind(kind: SocketType) -> Result<(OwnedFd, Nonce)> {
    let (socket, name) = (socket(kind)?, nonce()?);
    net::bind(&socket, &address(name)).map_err(failed)?;
    Ok((socket, name))
}

/// Watches `socket` for input only: tokio's own sockets also wake when the peer reads.
#[allow(deprecated, reason = "sound for an OwnedFd, and older tokio lacks the replacement")]
pub(crate) fn watch(socket: OwnedFd) -> Result<AsyncFd<OwnedFd>> {
    AsyncFd::with_interest(socket, Interest::READABLE)
        .map_err(|cause| Error::io("cannot watch a Unix socket", cause))
}

/// Sends a few bytes, with a descriptor if there is one.
pub(crate) fn send(
    socket: impl AsFd,
    parts: &[IoSlice<'_>],
    file: Option<BorrowedFd<'_>>,
) -> Result<(), Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    net::sendmsg(socket, parts, &mut control, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).map(drop)
}

/// Returns the number of bytes, and any descriptor that came with them.
pub(crate) fn recv(
    socket: impl AsFd,
    parts: &mut [IoSliceMut<'_>],
) -> Result<(usize, Option<OwnedFd>), Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let got =
        net::recvmsg(socket, parts, &mut control, RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC)?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok((got.bytes, file))
}
