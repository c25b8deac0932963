//! A byte stream on a tag.
//!
//! Each write is a message that asks to be confirmed, which gives the stream a window of its own. While an
//! endpoint's streams together are at their budget, each keeps to a narrow window instead, for which the peer
//! always has room. Stalled streams thus stop no other. An empty message is the end.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::operation::{Operation, Scope};
use super::receive::Receiver;
use super::send::{enqueue, notify};
use crate::proto::{Connection, STREAM_WINDOW, StreamId};
use crate::wire::frame::Header;
use crate::{Endpoint, Error, ErrorKind, Message, Result, Tag};

/// How far a writer may be ahead of its reader.
#[derive(Clone, Copy)]
struct Window {
    bytes: usize,
    writes: usize,
}

const WIDE: Window = Window { bytes: STREAM_WINDOW, writes: usize::MAX };
const NARROW: Window = Window { bytes: 64 << 10, writes: 8 };
const LONGEST_WRITE: usize = 256 << 10;
/// What a write takes of the window beyond its bytes.
const OVERHEAD: usize = 512;

/// A stream of bytes in both directions, for codecs and protocols written for sockets. Made by
/// [`Endpoint::byte_stream`].
///
/// A write resolves when its bytes are queued, as [`Endpoint::send`] does, and `flush` adds nothing to
/// that. A writer waits when it is 2 MiB ahead of the reader, or 64 KiB or 8 writes while the endpoint's
/// streams together have a send budget's worth unread. That writer goes on at the latest when they have half as much.
///
/// `shutdown` ends this direction alone. It resolves when the peer has every byte and the end, so
/// **await it before you exit**. Dropping the stream ends both directions in the background: the peer
/// reads what was written and then the end, and its writes fail.
#[must_use = "dropping a byte stream ends it"]
pub struct ByteStream {
    // The receivers come before `registration`, so that they give their messages back before it
    // throws away what is left.
    data: Receiver<Endpoint>,
    reader_gone: Receiver<Endpoint>,
    registration: Registration,
    /// The message being read, and how much of it has been.
    reading: Option<(Message, usize)>,
    /// An error stays, since what follows it would come after a gap.
    read_end: Option<Result<()>>,
    /// Writes that the peer has not read, with what each takes of the window.
    unread: VecDeque<(Operation<Endpoint>, usize)>,
    window_used: usize,
    /// It finishes when a writer that is held to the narrow window may use the wide one.
    widened: Option<Operation<Endpoint>>,
    reader_is_gone: bool,
    /// Why a write that had resolved was not read.
    write_error: Option<Error>,
    shutdown: Shutdown,
}

enum Shutdown {
    NotBegun,
    /// The peer has everything once it has acknowledged all messages so far, or has read the end. The
    /// second does not wait for other messages that the peer leaves unread.
    Waiting {
        flush: Operation<Endpoint>,
        end_read: Option<Operation<Endpoint>>,
    },
    Done(Result<()>),
}

/// The stream's entry in its connection.
struct Registration {
    endpoint: Endpoint,
    stream: StreamId,
    end_sent: bool,
}

impl Registration {
    /// Sends `payload` as the stream's next message, and returns the operation that finishes when the
    /// peer has read it.
    fn send(&self, payload: Bytes) -> Result<Operation<Endpoint>> {
        let (id, len, mut payload) = (self.endpoint.0.id, payload.len(), Some(payload));
        let read = self.endpoint.shared().with(|core| {
            let space = core.engine.connection(id).stream_on_wire(self.stream).data_space();
            let header = Header { tag: self.stream.tag, len, space, confirm: true, call: 0 };
            enqueue(core, id, header, &mut payload)
        })?;
        Ok(Operation::committed(self.endpoint.clone(), read.expect("it asked to confirm")))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let id = self.endpoint.0.id;
        self.endpoint.shared().with(|core| {
            let on_wire = core.engine.connection(id).stream_on_wire(self.stream);
            let end = (!self.end_sent).then_some(on_wire.data_space());
            for space in end.into_iter().chain([on_wire.notice_space()]) {
                notify(core, id, Header { tag: on_wire.tag, space, ..Header::default() });
            }
            core.engine.close_stream(id, self.stream);
        });
    }
}

impl Endpoint {
    /// Opens a byte stream. The nth that is opened on a tag here pairs with the nth that the peer
    /// opens on it, and either may write first. Messages with the same tag are not affected.
    ///
    /// ```no_run
    /// # use tagwire_runtime::{Endpoint, Tag};
    /// use tokio::io::AsyncWriteExt;
    /// # async fn example(peer: Endpoint) -> std::io::Result<()> {
    /// let mut stream = peer.byte_stream(Tag(9));
    /// stream.write_all(b"hello").await?;
    /// stream.shutdown().await?;
    /// # Ok(()) }
    /// ```
    pub fn byte_stream(&self, tag: Tag) -> ByteStream {
        let stream = self.with_connection(|connection| connection.open_stream(tag.0));
        ByteStream {
            data: Receiver::new(self.clone(), stream.data_space(), tag),
            reader_gone: Receiver::new(self.clone(), stream.notice_space(), tag),
            registration: Registration { endpoint: self.clone(), stream, end_sent: false },
            reading: None,
            read_end: None,
            unread: VecDeque::new(),
            window_used: 0,
            widened: None,
            reader_is_gone: false,
            write_error: None,
            shutdown: Shutdown::NotBegun,
        }
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.reading.is_none() && self.read_end.is_none() && buf.remaining() > 0 {
            match ready!(self.data.poll(cx)) {
                Ok(message) if !message.is_empty() => self.reading = Some((message, 0)),
                Err(error) if error.kind() != ErrorKind::Closed => self.read_end = Some(Err(error)),
                _ => self.read_end = Some(Ok(())),
            }
        }
        self.read_end.clone().transpose()?;
        if let Some((message, done)) = &mut self.reading {
            let count = buf.remaining().min(message.len() - *done);
            buf.put_slice(&message[*done..][..count]);
            *done += count;
            if *done == message.len() {
                self.reading = None;
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl ByteStream {
    /// Returns the most that the next write may take.
    fn poll_window(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        if !self.reader_is_gone
            && let Poll::Ready(notice) = self.reader_gone.poll(cx)
        {
            notice?;
            self.reader_is_gone = true;
        }
        if self.reader_is_gone || self.registration.end_sent {
            let why = if self.reader_is_gone {
                "the peer has dropped the byte stream"
            } else {
                "the byte stream is shut down"
            };
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::BrokenPipe, why)));
        }
        loop {
            let (has_room, longest) = self.registration.endpoint.with_connection(|connection| {
                (connection.streams_have_room(), connection.parameters.max_message_len)
            });
            if self.poll_read_below(cx, if has_room { WIDE } else { NARROW })?.is_ready() {
                let room = if has_room { LONGEST_WRITE } else { NARROW.bytes - self.window_used };
                return Poll::Ready(Ok(room.min(longest).max(1)));
            }
            if has_room {
                return Poll::Pending;
            }
            let endpoint = &self.registration.endpoint;
            let widened = self.widened.get_or_insert_with(|| {
                let op = endpoint.start(Connection::await_room_for_streams);
                Operation::withdrawable(endpoint.clone(), op)
            });
            let outcome = ready!(Pin::new(widened).poll(cx));
            self.widened = None;
            outcome?;
        }
    }

    /// Waits until the peer has read so much that the rest does not fill `window`.
    fn poll_read_below(&mut self, cx: &mut Context<'_>, window: Window) -> Poll<Result<()>> {
        while (self.window_used >= window.bytes || self.unread.len() >= window.writes)
            && let Some((oldest, charge)) = self.unread.front_mut()
        {
            let outcome = ready!(Pin::new(oldest).poll(cx));
            self.window_used -= *charge;
            self.unread.pop_front();
            self.write_error = self.write_error.take().or(outcome.err());
        }
        Poll::Ready(self.write_error.clone().map_or(Ok(()), Err))
    }

    fn poll_delivered(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if let Shutdown::NotBegun = self.shutdown {
            self.registration.end_sent = true;
            // An endpoint that is closing sends no end, and its close ends the stream instead.
            let end_read = self.registration.send(Bytes::new()).ok();
            let endpoint = &self.registration.endpoint;
            let flush =
                Operation::withdrawable(endpoint.clone(), endpoint.start(Connection::flush));
            self.shutdown = Shutdown::Waiting { flush, end_read };
        }
        let (flush, end_read) = match &mut self.shutdown {
            Shutdown::Waiting { flush, end_read } => (flush, end_read),
            Shutdown::Done(outcome) => return Poll::Ready(outcome.clone()),
            Shutdown::NotBegun => unreachable!("it has just begun"),
        };
        if let Some(Poll::Ready(read)) = end_read.as_mut().map(|it| Pin::new(it).poll(cx)) {
            *end_read = None;
            if read.is_ok() {
                return Poll::Ready(Ok(()));
            }
        }
        let flushed = ready!(Pin::new(flush).poll(cx));
        // A peer that read every byte before it went has lost nothing.
        let all_read = flushed.is_err()
            && matches!(
                self.poll_read_below(cx, Window { writes: 1, ..WIDE }),
                Poll::Ready(Ok(()))
            );
        Poll::Ready(if all_read { Ok(()) } else { flushed.map(drop) })
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let len = bufs.iter().map(|buf| buf.len()).sum::<usize>();
        if len == 0 {
            return Poll::Ready(Ok(0));
        }
        let turn = ready!(super::turns::poll_proceed(cx, &self.data.scope));
        let len = len.min(ready!(self.poll_window(cx))?);
        turn.made_progress();
        let mut chunk = self.registration.endpoint.shared().pool.take_for_copy(len)?;
        let mut room = &mut chunk[..];
        for buf in bufs {
            io::Write::write(&mut room, buf)?;
        }
        let read = self.registration.send(chunk.into())?;
        self.unread.push_back((read, len + OVERHEAD));
        self.window_used += len + OVERHEAD;
        Poll::Ready(Ok(len))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// What was written is on its way already. Protocols flush after every frame, so waiting for
    /// the peer here would cost each a round trip. `shutdown` and [`Endpoint::flush`] do wait.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let outcome = ready!(self.poll_delivered(cx));
        self.shutdown = Shutdown::Done(outcome.clone());
        Poll::Ready(Ok(outcome?))
    }
}

impl fmt::Debug for ByteStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ByteStream")
            .field("endpoint", &self.registration.endpoint)
            .field("tag", &Tag(self.registration.stream.tag))
            .finish()
    }
}
