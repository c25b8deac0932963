//! The Unix socket on which a side sleeps.
//!
//! Each side has its own end. An eventfd would be one open file shared by both, which a peer could
//! switch to blocking and fill, and it would not show the peer's death.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::task::{Context, Poll};

use rustix::io::Errno;
use rustix::net::{self, SendFlags, Shutdown};
use tagwire_runtime::{Error, Result};
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;

use crate::socket;

/// How many signals one read takes.
const AT_ONCE: usize = 256;
/// A socket holds fewer reads of signals than this.
const MOST_READS: usize = 64;

pub(crate) struct Doorbell {
    socket: AsyncFd<OwnedFd>,
    /// The runtime whose reactor watches the socket.
    runtime: Handle,
    hung_up: bool,
    /// Why the peer could not be signalled. The next call of `listen` reports it.
    failure: Option<Errno>,
    rings: u64,
    /// The latest descriptor that has come with a signal.
    file: Option<OwnedFd>,
    /// Whether signals have been read that have woken nobody.
    overheard: bool,
}

/// Returns how many signals it has read.
fn hear(socket: &AsyncFd<OwnedFd>, file: &mut Option<OwnedFd>) -> Result<usize, Errno> {
    let (count, new_file) = socket::recv(socket, &mut [IoSliceMut::new(&mut [0; AT_ONCE])])?;
    *file = new_file.or(file.take());
    Ok(count)
}

impl Doorbell {
    pub(crate) fn new(socket: OwnedFd) -> Result<Self> {
        let (socket, runtime) = (socket::watch(socket)?, Handle::current());
        Ok(Self {
            socket,
            runtime,
            hung_up: false,
            failure: None,
            rings: 0,
            file: None,
            overheard: false,
        })
    }

    pub(crate) fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// Wakes the peer.
    pub(crate) fn ring(&mut self) {
        self.rings += 1;
        match net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            // A full socket will wake the peer anyway, and `listen` notices a closed one.
            Ok(_) | Err(Errno::AGAIN | Errno::PIPE | Errno::CONNRESET) => {}
            Err(cause) => self.failure = Some(cause),
        }
    }

    /// Reads the signals that have arrived, and arranges for `cx` to be woken by the next.
    ///
    /// The reading and the writing half of a link call this with the same waker. If one half
    /// consumes a signal that was meant for the other, that signal has already woken the waker, so
    /// another pass follows.
    pub(crate) fn listen(&mut self, cx: &mut Context<'_>) -> Result<()> {
        if let Some(cause) = self.failure {
            return Err(Error::io("cannot wake the peer", cause));
        }
        while !self.hung_up
            && let Poll::Ready(ready) = self.socket.poll_read_ready(cx)
        {
            let mut ready = ready.map_err(|cause| Error::io("cannot wait for the peer", cause))?;
            match hear(&self.socket, &mut self.file) {
                Ok(0) | Err(Errno::CONNRESET) => self.hung_up = true,
                // Yield, so that a peer which signals without pause cannot hold the task.
                Ok(AT_ONCE) => {
                    cx.waker().wake_by_ref();
                    break;
                }
                Ok(_) | Err(Errno::AGAIN) => ready.clear_ready(),
                Err(cause) => return Err(Error::io("cannot hear from the peer", cause)),
            }
        }
        Ok(())
    }

    pub(crate) fn send_file(&mut self, file: BorrowedFd<'_>) -> Result<()> {
        socket::send(&self.socket, &[IoSlice::new(&[0])], Some(file))
            .map_err(|cause| Error::io("cannot pass a descriptor", cause))
    }

    /// The descriptor that the peer is known to have sent, unless this process had no room for it.
    pub(crate) fn take_file(&mut self) -> Option<OwnedFd> {
        self.overheard = true;
        for _ in 0..MOST_READS {
            // `listen` meets a failure again, and reports it.
            if !hear(&self.socket, &mut self.file).is_ok_and(|count| count > 0) {
                break;
            }
        }
        self.file.take()
    }

    /// Whether the caller must wake the link, since [`take_file`](Self::take_file) may have read a signal.
    #[inline(always)]
    pub(crate) fn take_overheard(&mut self) -> bool {
        std::mem::take(&mut self.overheard)
    }

    #[inline]
    pub(crate) fn is_hung_up(&self) -> bool {
        self.hung_up
    }

    pub(crate) fn rings(&self) -> u64 {
        self.rings
    }
}

impl Drop for Doorbell {
    fn drop(&mut self) {
        // Closing alone would tell the peer nothing while a forked child holds the descriptor.
        let _ = net::shutdown(&self.socket, Shutdown::Both);
    }
}
