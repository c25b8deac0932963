//! Sending messages.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::Sink;
use tokio::task::coop;

use super::operation::{Operation, Scope};
use crate::protocol::frame::Header;
use crate::protocol::{OpId, Peer};
use crate::transport::Gather;
use crate::{Endpoint, Error, Result, Tag};

impl Endpoint {
    /// Sends a message of any size. Messages match at the peer in the order of their sends.
    ///
    /// It resolves when the message is admitted to the send budget, not when it is received, so two
    /// sides can both send first. Use [`flush`](Self::flush) or [`close`](Self::close) before you
    /// exit. A large payload from [`Worker::alloc`](crate::Worker::alloc) is never copied on verbs.
    ///
    /// # Cancel safety
    /// If the future is dropped, the message arrives whole or not at all.
    #[inline]
    pub async fn send(&self, tag: Tag, payload: impl Into<Bytes>) -> Result<()> {
        let admission: Option<OpId> =
            self.enqueue(Header { tag: tag.0, ..Header::default() }, payload.into())?;
        self.admitted(admission).await
    }

    /// Like [`send`](Self::send), but resolves when a receive at the peer has taken the message.
    ///
    /// # Cancel safety
    /// If the future is dropped, the message arrives whole or not at all.
    pub async fn send_matched(&self, tag: Tag, payload: impl Into<Bytes>) -> Result<()> {
        let header: Header = Header { tag: tag.0, confirm: true, ..Header::default() };
        let matched: Option<OpId> = self.enqueue(header, payload.into())?;
        self.admitted(matched).await
    }

    /// Sends `parts` as one message, without joining them first.
    ///
    /// # Cancel safety
    /// If the future is dropped, the message arrives whole or not at all.
    pub async fn send_vectored(
        &self,
        tag: Tag,
        parts: impl IntoIterator<Item = Bytes>,
    ) -> Result<()> {
        let payload: Gather = Gather::from_parts(parts.into_iter());
        let header: Header = Header { tag: tag.0, len: payload.len(), ..Header::default() };
        let admission: Option<OpId> = self.start(|peer, ops| peer.send(header, payload, ops))?;
        self.admitted(admission).await
    }

    /// A [`Sink`] that sends each item as a message with `tag`.
    pub fn sink(&self, tag: Tag) -> TagSink {
        TagSink { endpoint: self.clone(), tag, admission: None, closing: None }
    }

    /// Puts a message in line, and returns an operation if there is something to wait for.
    #[inline]
    pub(super) fn enqueue(&self, header: Header, payload: Bytes) -> Result<Option<OpId>> {
        let header: Header = Header { len: payload.len(), ..header };
        self.start(|peer, ops| match peer.send_at_once(header, &payload) {
            true => Ok(None),
            false => peer.send(header, payload.into(), ops),
        })
    }

    #[inline]
    pub(super) async fn admitted(&self, admission: Option<OpId>) -> Result<()> {
        match admission {
            Some(op) => drop(Operation::withdrawable(self, op).await?),
            None => coop::consume_budget().await,
        }
        Ok(())
    }

    /// Sends an empty message that nobody waits for, if the endpoint is still open. Safe in a drop.
    pub(super) fn notify(&self, header: Header) {
        let id = self.0.id;
        self.shared().on_drop(move |core| {
            let engine = &mut core.engine;
            if let Ok(admission) =
                engine.peers[id as usize].send(header, Bytes::new().into(), &mut engine.ops)
            {
                admission.into_iter().for_each(|op| engine.ops.detach(op));
                core.dispatch(id);
            }
        });
    }
}

/// Sends each item as a message with one tag. Made by [`Endpoint::sink`].
///
/// Flushing waits for admission, as [`Endpoint::send`] does. Closing waits as [`Endpoint::flush`]
/// does, and leaves the endpoint open.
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
    let outcome: Result<u64> = ready!(Pin::new(pending).poll(cx));
    *operation = None;
    Poll::Ready(outcome.map(drop))
}

impl Sink<Bytes> for TagSink {
    type Error = Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(coop::poll_proceed(cx)).made_progress();
        self.poll_flush(cx)
    }

    fn start_send(mut self: Pin<&mut Self>, item: Bytes) -> Result<()> {
        let admission: Option<OpId> =
            self.endpoint.enqueue(Header { tag: self.tag.0, ..Header::default() }, item)?;
        self.admission = admission.map(|op| Operation::committed(self.endpoint.clone(), op));
        Ok(())
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        poll_optional(&mut self.admission, cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(poll_optional(&mut self.admission, cx))?;
        if self.closing.is_none() {
            let flush: OpId = self.endpoint.start(Peer::flush)?;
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
