//! A TCP socket as a link.
//!
//! The link buffers nothing: bytes move straight between the socket and the runtime's inbox and
//! outbox. While it spins, it calls the socket directly and ignores tokio's readiness.

use std::io::{self, ErrorKind::WouldBlock};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use rustix::event::{self, PollFd, PollFlags, Timespec};
use socket2::SockRef;
use tagwire_runtime::transport::{DatagramPort, Inbox, Link, LinkCounters, Outbox, Properties};
use tagwire_runtime::{Error, ErrorKind, Result};

use crate::route::TcpRoute;
use crate::udp::UdpPort;
use crate::watch::Watch;

pub(crate) struct TcpLink {
    socket: Arc<TcpStream>,
    watch: Watch,
    route: TcpRoute,
    spinning: bool,
    /// Whether the last write found the socket full.
    blocked: bool,
    /// Whether the last read emptied the socket.
    drained: bool,
    writes: u64,
    /// The value of `writes` when a flush last completed.
    flushed: u64,
}

fn broken(cause: io::Error) -> Error {
    Error::new(ErrorKind::PeerLost, format!("the connection broke: {cause}")).caused_by(cause)
}

impl TcpLink {
    pub(crate) fn new(socket: TcpStream, route: TcpRoute) -> io::Result<Self> {
        route.set_traffic_class((&socket).into())?;
        let socket = Arc::new(socket);
        Ok(Self {
            watch: Watch::new(socket.clone())?,
            socket,
            route,
            spinning: false,
            blocked: false,
            drained: false,
            writes: 0,
            flushed: 0,
        })
    }
}

/// Asks the kernel whether the socket is writable or broken.
fn is_writable(socket: &TcpStream) -> io::Result<bool> {
    let mut sockets = [PollFd::new(socket, PollFlags::OUT)];
    Ok(rustix::io::retry_on_intr(|| event::poll(&mut sockets, Some(&Timespec::default())))? > 0)
}

/// Reads once, and returns whether any bytes came.
fn read(socket: &TcpStream, inbox: &mut Inbox<'_>) -> Result<bool> {
    match inbox.read_from(socket.as_fd()) {
        Ok(0) => {
            Err(Error::new(ErrorKind::PeerLost, "the peer hung up without closing the endpoint"))
        }
        Ok(_) => Ok(true),
        Err(cause) if cause.kind() == WouldBlock => Ok(false),
        Err(cause) => Err(broken(cause)),
    }
}

/// Writes once, and returns whether the socket had room.
fn write(socket: &TcpStream, outbox: &mut Outbox) -> Result<bool> {
    match outbox.write_to(socket.as_fd()) {
        Err(cause) if cause.kind() != WouldBlock => Err(broken(cause)),
        written => Ok(written.is_ok()),
    }
}

impl Link for TcpLink {
    fn properties(&self) -> Properties {
        let mut properties = Properties::default();
        properties.eager_limit = 256 << 10;
        properties.piece_len = 512 << 10;
        properties.has_deep_queues = true;
        properties
    }

    fn poll_read(&mut self, cx: &mut Context<'_>, inbox: &mut Inbox<'_>) -> Poll<Result<()>> {
        if self.spinning {
            // A short read has just emptied the socket. Another system call now would only delay
            // the handling of those bytes.
            if std::mem::take(&mut self.drained) || !read(&self.socket, inbox)? {
                return Poll::Pending;
            }
            self.drained = inbox.room() > 0;
            self.watch.count_unwaited();
            return Poll::Ready(Ok(()));
        }
        let watch = self.watch.get().map_err(broken)?;
        loop {
            let mut readiness = ready!(watch.poll_read_ready(cx)).map_err(broken)?;
            let has_read = read(&self.socket, inbox)?;
            // After a short read the socket is empty, which takes no further system call to find out.
            if inbox.room() > 0 {
                readiness.clear_ready();
            }
            if has_read {
                return Poll::Ready(Ok(()));
            }
        }
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, outbox: &mut Outbox) -> Poll<Result<()>> {
        while !outbox.is_empty() {
            let mut readiness = None;
            if self.blocked && !self.spinning {
                let watch = self.watch.get().map_err(broken)?;
                readiness = Some(ready!(watch.poll_write_ready(cx)).map_err(broken)?);
            }
            self.writes += 1;
            self.blocked = !write(&self.socket, outbox)?;
            if let Some(mut readiness) = readiness.filter(|_| self.blocked) {
                readiness.clear_ready();
            }
            match (self.spinning, self.blocked) {
                (true, true) => return Poll::Pending,
                (true, false) => self.watch.count_unwaited(),
                (false, _) => {}
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Waits until the kernel has sent every byte. Closing a socket that has unread input, or that
    /// gets more afterwards, resets the connection and discards whatever is still unsent.
    ///
    /// A broken connection counts as flushed, so that `poll_read` reports it after the last byte.
    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        // With this low-water mark, the socket is writable only while nothing is unsent. A sandbox
        // that lacks the option offers no other way to be woken at that moment.
        let socket = SockRef::from(&*self.socket);
        if self.flushed == self.writes || socket.set_tcp_notsent_lowat(1).is_err() {
            return Poll::Ready(Ok(()));
        }
        let mut is_flushed = is_writable(&self.socket).map_err(broken)?;
        while !is_flushed {
            let watch = self.watch.get().map_err(broken)?;
            let mut readiness = ready!(watch.poll_write_ready(cx)).map_err(broken)?;
            is_flushed = is_writable(&self.socket).map_err(broken)?;
            if !is_flushed {
                readiness.clear_ready();
            }
        }
        self.flushed = self.writes;
        // Zero restores the system's default.
        Poll::Ready(socket.set_tcp_notsent_lowat(0).map_err(broken))
    }

    fn set_spinning(&mut self, spinning: bool) {
        (self.spinning, self.drained) = (spinning, false);
    }

    fn open_datagrams(&mut self) -> Result<Box<dyn DatagramPort>> {
        // The caller may be on a runtime that ends before the link does, or on none.
        let _runtime = self.watch.runtime.enter();
        let port = UdpPort::open(&self.socket, self.route);
        Ok(Box::new(port.map_err(|cause| Error::io("cannot open a UDP socket", cause))?))
    }

    fn is_port_down(&self) -> bool {
        let all = if_addrs::get_if_addrs().unwrap_or_default();
        let with = |ip| all.iter().filter(move |interface| interface.ip() == ip);
        // A connection within the host runs over the loopback interface, whatever its addresses.
        with(self.route.peer.ip()).next().is_none()
            && with(self.route.local.ip()).map(if_addrs::Interface::is_oper_up).max() == Some(false)
    }

    fn counters(&self) -> LinkCounters {
        let mut counters = LinkCounters::default();
        counters.operations = self.writes;
        counters
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::io::{Read, Write};
    use std::net::TcpListener;
    use std::task::Waker;
    use std::time::Duration;

    use super::*;

    /// Runs `test` with a link and the blocking socket at its other end.
    fn with_link(test: impl AsyncFnOnce(TcpLink, std::net::TcpStream)) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        socket.set_nonblocking(true).unwrap();
        let (local, peer) = (socket.local_addr().unwrap(), socket.peer_addr().unwrap());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let link = TcpLink::new(socket, TcpRoute { local, peer, traffic_class: None }).unwrap();
            let test = test(link, listener.accept().unwrap().0);
            tokio::time::timeout(Duration::from_secs(60), test).await.expect("the test hung");
        });
    }

    #[test]
    fn what_was_flushed_arrives_although_the_drop_resets_the_connection() {
        with_link(async |mut link, mut peer| {
            const LEN: usize = 32 << 20;
            let (mut outbox, cx) = (Outbox::default(), &mut Context::from_waker(Waker::noop()));
            outbox.extend(&vec![7; LEN]);
            assert!(link.poll_write(cx, &mut outbox).is_pending());
            assert!(link.poll_flush(cx).is_pending(), "the peer has not read anything");

            peer.write_all(b"never read").unwrap();
            let reader = std::thread::spawn(move || {
                let mut received = Vec::new();
                let _reset = peer.read_to_end(&mut received);
                received.len()
            });
            poll_fn(|cx| link.poll_flush(cx)).await.unwrap();
            drop(link);
            assert_eq!(reader.join().unwrap(), LEN - outbox.len());
        });
    }

    #[test]
    fn a_socket_that_has_left_the_reactor_finds_what_came_meanwhile_and_what_comes_later() {
        with_link(async |mut link, mut peer| {
            link.set_spinning(true);
            for _ in 0..100 {
                let mut outbox = Outbox::default();
                outbox.extend(b"x");
                poll_fn(|cx| link.poll_write(cx, &mut outbox)).await.unwrap();
            }
            assert_eq!(Arc::strong_count(&link.socket), 2, "the reactor has no share of it");
            for byte in [1, 2] {
                peer.write_all(&[byte]).unwrap();
                link.set_spinning(false);
                let mut room = [0; 8];
                poll_fn(|cx| link.poll_read(cx, &mut Inbox::new(&mut room))).await.unwrap();
                assert_eq!(room[0], byte);
            }
        });
    }

    #[test]
    fn a_reset_keeps_its_errno() {
        with_link(async |mut link, peer| {
            SockRef::from(&peer).set_linger(Some(Duration::ZERO)).unwrap();
            drop(peer);
            let read = poll_fn(|cx| link.poll_read(cx, &mut Inbox::new(&mut [0; 8])));
            let error = read.await.unwrap_err();
            let reset = rustix::io::Errno::CONNRESET.raw_os_error();
            assert_eq!((error.kind(), error.raw_os_error()), (ErrorKind::PeerLost, Some(reset)));
        });
    }
}
