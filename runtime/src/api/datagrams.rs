//! Unreliable datagrams beside an endpoint.

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::sync::{Mutex, MutexGuard, PoisonError};

use futures::future::{Either, select};
use tokio::sync::Mutex as Turn;

use super::blocking::off_executor;
use super::operation::Scope;
use super::receive::Receiver;
use crate::transport::{DatagramPort, printable};
use crate::wire::frame::{Header, Space};
use crate::{Endpoint, Error, ErrorKind, Result, Tag};

/// Swaps unreliable datagrams with an endpoint's peer: UD on verbs, UDP on sockets. Made by
/// [`Endpoint::datagrams`].
///
/// A datagram arrives whole or not at all, in any order, and nothing slows a sender that outruns
/// its receiver.
pub struct Datagrams {
    endpoint: Endpoint,
    port: Mutex<Box<dyn DatagramPort>>,
    max_len: usize,
    /// The port keeps one waker for each direction, so tasks take turns.
    sending: Turn<()>,
    /// Holds a datagram that did not fit the buffer offered.
    receiving: Turn<Option<Vec<u8>>>,
}

impl Endpoint {
    /// Opens a datagram channel. Both sides call this, and the nth call here pairs with the peer's
    /// nth. It fails with [`ErrorKind::Unavailable`] on a link without datagrams.
    ///
    /// # Cancel safety
    /// A dropped call counts as made, and the peer's channel then leads nowhere.
    pub async fn datagrams(&self) -> Result<Datagrams> {
        let tag = self.0.info.datagram_ports.fetch_add(1, Ordering::Relaxed);
        let opened: Result<Box<dyn DatagramPort>> = self.shared().with(|core| {
            core.engine.connection(self.0.id).check_open()?;
            let gone = || Error::new(ErrorKind::Closed, "the endpoint is ending");
            core.link(self.0.id)
                .ok_or_else(gone)
                .and_then(|link| link.open_datagrams())
                .map_err(|error| self.blame(error))
        });
        // The peer is told of a failure too, since it waits for the address.
        let (call, body) = match &opened {
            Ok(port) => (0, port.address()),
            Err(error) => (1, error.to_string().into()),
        };
        let header = Header { tag, call, space: Space::DATAGRAM_ADDRESS, ..Header::default() };
        let admission = self.enqueue(header, body.into())?;
        self.admitted(admission).await?;
        let mut port: Box<dyn DatagramPort> = opened?;

        let mut receiver = Receiver::new(self, Space::DATAGRAM_ADDRESS, Tag(tag));
        let theirs = receiver.next().await?;
        if receiver.call != 0 {
            let text = format!("it has no datagram port: {}", printable(&theirs));
            return Err(self.blame(Error::new(ErrorKind::Unavailable, text)));
        }
        // A device may wait seconds for its neighbour's address.
        let aim = move || port.connect(&theirs).map(|max_len| (port, max_len));
        let (port, max_len) =
            off_executor(usize::MAX, aim).await.map_err(|error| self.blame(error))?;
        Ok(Datagrams {
            endpoint: self.clone(),
            port: Mutex::new(port),
            max_len,
            sending: Turn::default(),
            receiving: Turn::default(),
        })
    }
}

impl Datagrams {
    /// The length of the longest datagram: a full MTU.
    pub fn max_len(&self) -> usize {
        self.max_len
    }

    /// Sends a datagram. One longer than [`max_len`](Self::max_len) is an error.
    ///
    /// # Cancel safety
    /// If the future is dropped, the datagram was sent whole or not at all.
    pub async fn send(&self, datagram: &[u8]) -> Result<()> {
        if datagram.len() > self.max_len {
            let limit = format!("the {} bytes that a datagram carries", self.max_len);
            return Err(self.endpoint.blame(Error::too_large(datagram.len(), limit)));
        }
        self.endpoint.with_connection(|connection| connection.check_open())?;
        let _turn = self.sending.lock().await;
        self.until_closed(poll_fn(|cx| self.port().poll_send(cx, datagram))).await
    }

    /// Receives a datagram into `buffer`, and returns its length. It fails when the endpoint ends.
    /// A datagram longer than the buffer is an error, and stays for the next call.
    ///
    /// # Cancel safety
    /// Dropping the future loses no datagram.
    pub async fn recv(&self, buffer: &mut [u8]) -> Result<usize> {
        let mut held = self.receiving.lock().await;
        if held.is_none() && buffer.len() >= self.max_len {
            return self.until_closed(poll_fn(|cx| self.port().poll_recv(cx, buffer))).await;
        }
        let datagram = match held.take() {
            Some(datagram) => datagram,
            None => {
                let mut roomy = vec![0; self.max_len];
                let len =
                    self.until_closed(poll_fn(|cx| self.port().poll_recv(cx, &mut roomy))).await?;
                roomy.truncate(len);
                roomy
            }
        };
        let len = datagram.len();
        if len > buffer.len() {
            *held = Some(datagram);
            return Err(self.endpoint.blame(Error::too_large(
                len,
                format_args!("the buffer of {} bytes", buffer.len()),
            )));
        }
        buffer[..len].copy_from_slice(&datagram);
        Ok(len)
    }

    fn port(&self) -> MutexGuard<'_, Box<dyn DatagramPort>> {
        self.port.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn until_closed<T>(&self, transfer: impl Future<Output = Result<T>>) -> Result<T> {
        match select(pin!(transfer), pin!(self.endpoint.closed())).await {
            Either::Left((outcome, _)) => outcome.map_err(|error| self.endpoint.blame(error)),
            Either::Right((reason, _)) => Err(reason),
        }
    }
}

impl fmt::Debug for Datagrams {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Datagrams")
            .field("endpoint", &self.endpoint)
            .field("max_len", &self.max_len)
            .finish()
    }
}
