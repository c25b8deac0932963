//! A socket's place in tokio's reactor, which it leaves while it is read and written without waiting.
//!
//! The kernel reports every segment that comes for a watched socket. That costs its sender time, and wakes an idle
//! thread of a multi-thread runtime for nothing.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;

use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;

/// Leaving and coming back are two system calls, so a socket leaves only after this many transfers without a wait.
const LEAVES_AFTER: u32 = 16;

pub(crate) struct Watch {
    socket: Arc<TcpStream>,
    /// The runtime whose reactor watches the socket.
    pub(crate) runtime: Handle,
    registration: Option<AsyncFd<Arc<TcpStream>>>,
    unwaited: u32,
}

#[allow(deprecated, reason = "sound for a shared TcpStream, and the replacement is unsafe")]
fn register(socket: &Arc<TcpStream>) -> io::Result<AsyncFd<Arc<TcpStream>>> {
    AsyncFd::new(socket.clone())
}

impl Watch {
    pub(crate) fn new(socket: Arc<TcpStream>) -> io::Result<Self> {
        let registration = Some(register(&socket)?);
        Ok(Self { socket, runtime: Handle::current(), registration, unwaited: 0 })
    }

    /// The socket's registration, to wait on. A new one learns at the reactor's next turn what is ready already.
    #[inline]
    pub(crate) fn get(&mut self) -> io::Result<&AsyncFd<Arc<TcpStream>>> {
        self.unwaited = 0;
        match &mut self.registration {
            Some(registration) => Ok(registration),
            none => {
                // The caller may be on another runtime, or on none.
                let _runtime = self.runtime.enter();
                Ok(none.insert(register(&self.socket)?))
            }
        }
    }

    /// Takes note of a transfer on a link that nothing waits for.
    #[inline]
    pub(crate) fn count_unwaited(&mut self) {
        self.unwaited = self.unwaited.saturating_add(1);
        if self.unwaited == LEAVES_AFTER {
            self.registration = None;
        }
    }
}
