//! Sending messages.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::Sink;

use super::operation::{Operation, Scope, inlined};
use super::turns::{self, Debt};
use crate::driver::{Locked, Sent};
use crate::proto::{Connection, ConnectionId, OpId};
use crate::transport::{Gather, Outbox};
use crate::wire::frame::Header;
use crate::{Endpoint, Error, Result, Tag};

/// What a send that is in line waits for, if anything.
type Admission<'a> = Option<Operation<&'a Endpoint>>;

impl Endpoint {
    /// Sends a message of any size. Messages match at the peer in the order of their sends.
    ///
    /// It resolves when the message is admitted to the send budget, not when it is received, so two
    /// sides can both send first. Use [`flush`](Self::flush) or [`close`](Self::close) before you
    /// exit. A large payload from [`Worker::alloc`](crate::Worker::alloc) is never copied on verbs.
    ///
    /// ```no_run
    /// # use tagwire_runtime::*;
    /// # async fn example(peer: Endpoint) -> Result<()> {
    /// peer.send(Tag(7), "static bytes").await?;
    /// peer.send(Tag(7), vec![0; 1 << 20]).await?;
    /// peer.close().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`TooLarge`](crate::ErrorKind::TooLarge) above the peer's `max_message_len`; the endpoint goes on.
    /// [`Closed`](crate::ErrorKind::Closed) once either side has begun to close, or the error that ended the endpoint.
    ///
    /// # Cancel safety
    /// If the future is dropped, the message arrives whole or not at all.
    #[inline]
    pub fn send(&self, tag: Tag, payload: impl Into<Bytes>) -> impl Future<Output = Result<()>> {
        // An async function would move the payload twice more, and each move stalls the CPU.
        let (mut unsent, mut admission) = (Some(payload), None);
        inlined(
            #[inline(always)]
            move |cx| {
                if let Some(payload) = unsent.take().map(Into::<Bytes>::into) {
                    match self.send_at_once(tag, &payload) {
                        Some(debt) if !debt.is_due() => return Poll::Ready(Ok(())),
                        Some(_) => {}
                        None => admission = self.line_up(tag, payload.into())?,
                    }
                }
                self.poll_admission(&mut admission, cx)
            },
        )
    }

    /// Like [`send`](Self::send), but resolves when a receive at the peer has taken the message.
    ///
    /// # Errors
    /// As for [`send`](Self::send), also if the endpoint ends before the match.
    ///
    /// # Cancel safety
    /// If the future is dropped, the message arrives whole or not at all.
    pub async fn send_matched(&self, tag: Tag, payload: impl Into<Bytes>) -> Result<()> {
        let header = Header { tag: tag.0, confirm: true, ..Header::default() };
        let matched: Option<OpId> = self.enqueue(header, payload.into())?;
        self.admitted(matched).await
    }

    /// Sends `parts` as one message, without joining them first.
    ///
    /// # Errors
    /// As for [`send`](Self::send).
    ///
    /// # Cancel safety
    /// If the future is dropped, the message arrives whole or not at all.
    pub async fn send_vectored(
        &self,
        tag: Tag,
        parts: impl IntoIterator<Item = Bytes>,
    ) -> Result<()> {
        self.send_spans(tag, Gather::from_parts(parts.into_iter())).await
    }

    /// Like [`send`](Self::send), for borrowed bytes. They are copied at the first poll, and short ones
    /// need no allocation.
    ///
    /// # Errors
    /// As for [`send`](Self::send), and [`Exhausted`](crate::ErrorKind::Exhausted) if there is no memory
    /// for the copy.
    ///
    /// # Cancel safety
    /// If the future is dropped, the message arrives whole or not at all.
    #[inline]
    pub fn send_copy(&self, tag: Tag, payload: &[u8]) -> impl Future<Output = Result<()>> {
        let (mut is_unsent, mut admission) = (true, None);
        inlined(
            #[inline(always)]
            move |cx| {
                if std::mem::take(&mut is_unsent) {
                    match self.send_at_once(tag, payload) {
                        Some(debt) if !debt.is_due() => return Poll::Ready(Ok(())),
                        Some(_) => {}
                        None => admission = self.line_up_copy(tag, payload)?,
                    }
                }
                self.poll_admission(&mut admission, cx)
            },
        )
    }

    #[inline(never)]
    fn poll_admission(
        &self,
        admission: &mut Admission<'_>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<()>> {
        match admission {
            Some(operation) => Pin::new(operation).poll(cx).map_ok(drop),
            None => Debt::now().poll_pay(cx, self).map(Ok),
        }
    }

    /// Takes a copy of a short payload, if it can leave at once or is tiny and needs no wait for admission.
    #[inline(never)]
    pub(super) fn send_at_once(&self, tag: Tag, payload: &[u8]) -> Option<Debt> {
        let header = Header { tag: tag.0, len: payload.len(), ..Header::default() };
        self.shared().with(
            #[inline(always)]
            |core| send_at_once(core, self.0.id, header, payload),
        )
    }

    #[inline(never)]
    fn line_up_copy(&self, tag: Tag, payload: &[u8]) -> Result<Admission<'_>> {
        let header = Header { tag: tag.0, len: payload.len(), ..Header::default() };
        let copy = if header.len < Outbox::COPY_BELOW {
            Bytes::copy_from_slice(payload)
        } else {
            // A long payload is not copied only to be refused.
            self.with_connection(|connection| connection.check_sendable(header))?;
            let mut copy = self.shared().pool.take_for_copy(header.len)?;
            copy.copy_from_slice(payload);
            copy.into()
        };
        self.line_up(tag, copy.into())
    }

    #[inline(never)]
    fn line_up(&self, tag: Tag, payload: Gather) -> Result<Admission<'_>> {
        let header = Header { tag: tag.0, len: payload.len(), ..Header::default() };
        let admission = self.shared().with(|core| send(core, self.0.id, header, payload))?;
        Ok(admission.map(|op| Operation::withdrawable(self, op)))
    }

    pub(super) async fn send_spans(&self, tag: Tag, payload: Gather) -> Result<()> {
        let mut admission = self.line_up(tag, payload)?;
        poll_fn(|cx| self.poll_admission(&mut admission, cx)).await
    }

    /// A [`Sink`] that sends each item as a message with `tag`.
    pub fn sink(&self, tag: Tag) -> TagSink {
        TagSink { endpoint: self.clone(), tag, admission: None, closing: None }
    }

    /// Puts a message in line, and returns an operation if there is something to wait for.
    #[inline]
    pub(super) fn enqueue(&self, header: Header, payload: Bytes) -> Result<Option<OpId>> {
        let header = Header { len: payload.len(), ..header };
        // A payload that was copied is dropped here, outside the lock.
        let mut payload = Some(payload);
        self.shared().with(|core| enqueue(core, self.0.id, header, &mut payload))
    }

    #[inline]
    pub(super) async fn admitted(&self, admission: Option<OpId>) -> Result<()> {
        let mut admission = admission.map(|op| Operation::withdrawable(self, op));
        poll_fn(|cx| self.poll_admission(&mut admission, cx)).await
    }
}

/// Puts a message in line. It takes the payload, unless a copy will do.
#[inline]
pub(super) fn enqueue(
    core: &mut Locked,
    id: ConnectionId,
    header: Header,
    payload: &mut Option<Bytes>,
) -> Result<Option<OpId>> {
    match payload.take_if(|payload| send_at_once(core, id, header, payload).is_none()) {
        Some(payload) => send(core, id, header, payload.into()),
        None => Ok(None),
    }
}

#[inline(always)]
fn send_at_once(
    core: &mut Locked,
    id: ConnectionId,
    header: Header,
    payload: &[u8],
) -> Option<Debt> {
    Some(match core.send_at_once(id, header, payload)? {
        Sent::InLine if core.has_many_links() => turns::count_in_line(),
        Sent::InMemory | Sent::InLine => turns::count_short(payload.len()),
        Sent::Written => turns::count_unit(),
    })
}

fn send(
    core: &mut Locked,
    id: ConnectionId,
    header: Header,
    payload: Gather,
) -> Result<Option<OpId>> {
    turns::count_unit();
    let (connection, events) = core.engine.split(id);
    let admission = connection.send(header, payload, || core.waiters.start(), events)?;
    core.dispatch(id, header.len);
    Ok(admission)
}

/// Sends an empty message that nobody waits for, if the endpoint still takes it.
pub(super) fn notify(core: &mut Locked, id: ConnectionId, header: Header) {
    if let Ok(Some(op)) = send(core, id, header, Bytes::new().into()) {
        let (connection, events) = core.engine.split(id);
        connection.abandon(op, events);
        core.waiters.detach(op, events);
    }
}

/// Sends each item as a message with one tag. Made by [`Endpoint::sink`].
///
/// Flushing waits for admission, as [`Endpoint::send`] does. Closing waits as [`Endpoint::flush`]
/// does, and leaves the endpoint open. Close the sink before you exit.
#[must_use]
pub struct TagSink {
    endpoint: Endpoint,
    tag: Tag,
    admission: Option<Operation<Endpoint>>,
    closing: Option<Operation<Endpoint>>,
}

fn poll_optional(
    operation: &mut Option<Operation<Endpoint>>,
    cx: &mut Context<'_>,
) -> Poll<Result<()>> {
    let Some(pending) = operation else { return Poll::Ready(Ok(())) };
    let outcome = ready!(Pin::new(pending).poll(cx));
    *operation = None;
    Poll::Ready(outcome.map(drop))
}

impl Sink<Bytes> for TagSink {
    type Error = Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(turns::poll_proceed(cx, &self.endpoint)).made_progress();
        self.poll_flush(cx)
    }

    fn start_send(mut self: Pin<&mut Self>, item: Bytes) -> Result<()> {
        let admission =
            self.endpoint.enqueue(Header { tag: self.tag.0, ..Header::default() }, item)?;
        // A close that was begun and given up does not cover this message.
        self.closing = None;
        self.admission = admission.map(|op| Operation::committed(self.endpoint.clone(), op));
        Ok(())
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        poll_optional(&mut self.admission, cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(poll_optional(&mut self.admission, cx))?;
        if self.closing.is_none() {
            let flush = self.endpoint.start(Connection::flush);
            self.closing = Some(Operation::withdrawable(self.endpoint.clone(), flush));
        }
        poll_optional(&mut self.closing, cx)
    }
}

impl fmt::Debug for TagSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TagSink").field("endpoint", &self.endpoint).field("tag", &self.tag).finish()
    }
}
