//! A byte stream on a tag.
//!
//! Each write is a message that asks to be confirmed, which gives the stream a window of its own:
//! one stalled stream does not use up the endpoint's budget. An empty message is the end.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::operation::{Operation, Scope};
use super::receive::Receiver;
use crate::protocol::frame::Header;
use crate::protocol::{OpId, PeerId};
use crate::{Buffer, Endpoint, ErrorKind, Message, Result, Tag};

const WINDOW: usize = 2 << 20;
const LONGEST_WRITE: usize = 256 << 10;
/// What a write takes of the window beyond its bytes.
const OVERHEAD: usize = 512;

/// A stream of bytes in both directions, for codecs and protocols written for sockets. Made by
/// [`Endpoint::byte_stream`].
///
/// A writer waits when it is 2 MiB ahead of the reader. Shutting it down ends this direction alone.
/// Dropping the stream ends both: the peer reads what was written and then the end, and its writes
/// fail.
#[must_use = "dropping a byte stream ends it"]
pub struct ByteStream {
    // The receivers come before `open`, so that they give their messages back before it clears up.
    data: Receiver<Endpoint>,
    reader_gone: Receiver<Endpoint>,
    open: Open,
    /// The message being read, and how much of it has been.
    reading: Option<(Message, usize)>,
    /// An error stays, since what follows it would come after a gap.
    read_end: Option<Result<()>>,
    /// Writes that the peer has not read, with what each takes of the window.
    unread: VecDeque<(Operation<Endpoint>, usize)>,
    window_used: usize,
    broken: bool,
}

struct Open {
    endpoint: Endpoint,
    header: Header,
    shut_down: bool,
}

impl Open {
    fn shut_down(&mut self) {
        if !std::mem::replace(&mut self.shut_down, true) {
            self.endpoint.notify(self.header);
        }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let (id, Header { tag, space, .. }): (PeerId, Header) = (self.endpoint.0.id, self.header);
        self.shut_down();
        self.endpoint.notify(Header { space: space + 1, ..self.header });
        self.endpoint.shared().on_drop(move |core| core.engine.close_stream(id, tag, space));
    }
}

impl Endpoint {
    /// Opens a byte stream. The nth that is opened on a tag here pairs with the nth that the peer
    /// opens on it, and either may write first. Messages with the same tag are not affected.
    pub fn byte_stream(&self, tag: Tag) -> ByteStream {
        let space: u32 = self.shared().with(|core| core.engine.open_stream(self.0.id, tag.0));
        ByteStream {
            data: Receiver::new(self.clone(), space, tag),
            reader_gone: Receiver::new(self.clone(), space + 1, tag),
            open: Open {
                endpoint: self.clone(),
                header: Header { tag: tag.0, space, ..Header::default() },
                shut_down: false,
            },
            reading: None,
            read_end: None,
            unread: VecDeque::new(),
            window_used: 0,
            broken: false,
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
            let count: usize = buf.remaining().min(message.len() - *done);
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
    fn poll_window(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.broken
            && let Poll::Ready(notice) = self.reader_gone.poll(cx)
        {
            notice?;
            self.broken = true;
        }
        if self.broken || self.open.shut_down {
            let why: &str = if self.broken {
                "the peer has dropped the byte stream"
            } else {
                "the byte stream is shut down"
            };
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::BrokenPipe, why)));
        }
        while self.window_used >= WINDOW
            && let Some((oldest, charge)) = self.unread.front_mut()
        {
            let outcome: Result<u64> = ready!(Pin::new(oldest).poll(cx));
            self.window_used -= *charge;
            self.unread.pop_front();
            outcome?;
        }
        Poll::Ready(Ok(()))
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
        let len: usize = bufs.iter().map(|buf| buf.len()).sum::<usize>().min(LONGEST_WRITE);
        if len == 0 {
            return Poll::Ready(Ok(0));
        }
        let turn = ready!(tokio::task::coop::poll_proceed(cx));
        ready!(self.poll_window(cx))?;
        turn.made_progress();
        let endpoint: Endpoint = self.open.endpoint.clone();
        let len: usize = len.min(
            endpoint.shared().with(|core| core.engine.peer(endpoint.0.id).max_message_len()).max(1),
        );
        let mut chunk: Buffer = endpoint.shared().pool.take(len)?;
        let mut room: &mut [u8] = &mut chunk;
        for buf in bufs {
            io::Write::write(&mut room, buf)?;
        }
        let read: Option<OpId> =
            endpoint.enqueue(Header { confirm: true, ..self.open.header }, chunk.into())?;
        self.unread.push_back((
            Operation::committed(endpoint, read.expect("it asked to confirm")),
            len + OVERHEAD,
        ));
        self.window_used += len + OVERHEAD;
        Poll::Ready(Ok(len))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// What was written is on its way already. [`Endpoint::flush`] waits until the peer has it.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.open.shut_down();
        Poll::Ready(Ok(()))
    }
}

impl fmt::Debug for ByteStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ByteStream")
            .field("endpoint", &self.open.endpoint)
            .field("tag", &Tag(self.open.header.tag))
            .finish()
    }
}
