//! Request and reply.

use std::fmt;
use std::future::poll_fn;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::Stream;

use super::operation::{AnyScope, Operation, Scope};
use super::receive::Receiver;
use super::send::{enqueue, notify};
use crate::proto::Delivery;
use crate::wire::frame::{Header, Space};
use crate::{Buffer, Endpoint, Error, ErrorKind, Filter, Message, Result, Tag, Worker};

impl Endpoint {
    /// Sends a request to the peer's `recv_request`, and waits for its reply. Any number of calls
    /// may be in flight, and be answered in any order.
    ///
    /// ```no_run
    /// # use tagwire_runtime::*;
    /// # async fn example(peer: Endpoint) -> Result<()> {
    /// let reply = peer.call(Tag(3), "ping").await?;
    /// assert_eq!(&reply[..], b"pong");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::Unanswered`] if the peer drops the request, and otherwise as for
    /// [`send`](Self::send) and [`recv`](Self::recv).
    ///
    /// # Cancel safety
    /// If the future is dropped, the request arrives whole or not at all, and its reply is thrown
    /// away.
    pub async fn call(&self, tag: Tag, payload: impl Into<Bytes>) -> Result<Message> {
        let call = self.0.info.calls.fetch_add(1, Ordering::Relaxed);
        let mut receiver = Receiver::new(self, Space::REPLY, Tag(call));
        receiver.post();
        let payload = payload.into();
        let (id, len) = (self.0.id, payload.len());
        let header = Header { tag: tag.0, len, call, space: Space::REQUEST, confirm: false };
        let mut payload = Some(payload);
        let admission = self.shared().with(|core| {
            core.engine.connection(id).count_call(len, true);
            let admission = enqueue(core, id, header, &mut payload);
            if payload.is_some() {
                core.engine.connection(id).count_call(len, false);
            }
            admission
        });
        // A request that was copied at once takes nothing of the send budget.
        let _awaited = payload.take().is_none().then(|| AwaitedCall { endpoint: self, len });
        self.admitted(admission?).await?;
        let mut reply = receiver.next().await?;
        if receiver.call != 0 {
            return Err(self.blame(Error::new(
                ErrorKind::Unanswered,
                "the request was dropped without a reply",
            )));
        }
        reply.contents_mut().delivery.header.tag = tag.0;
        Ok(reply)
    }
}

/// Lets a request of `len` bytes exceed the send budget for as long as its call lasts.
struct AwaitedCall<'a> {
    endpoint: &'a Endpoint,
    len: usize,
}

impl Drop for AwaitedCall<'_> {
    fn drop(&mut self) {
        self.endpoint.with_connection(|connection| connection.count_call(self.len, false));
    }
}

fn poll_request(
    receiver: &mut Receiver<impl Scope>,
    cx: &mut Context<'_>,
) -> Poll<Result<Request>> {
    let error = match ready!(receiver.poll(cx)) {
        Ok(message) => return Poll::Ready(Ok(Request { message, call: Some(receiver.call) })),
        Err(error) => error,
    };
    // A request that no memory holds would otherwise stand before all later ones for good.
    if let (Some(len), Some(handle)) = (error.message_len(), receiver.scope.handle()) {
        let discarded = handle.shared.with(|core| {
            core.engine.probe(&receiver.pattern).filter(|(_, header)| header.len == len)?;
            core.engine.discard_first(&receiver.pattern)
        });
        discarded
            .into_iter()
            .for_each(|(_, header)| refuse(&Endpoint(handle.clone()), header.call));
    }
    Poll::Ready(Err(error))
}

macro_rules! recv_request_method {
    ($type:ident, $from:literal) => {
        impl $type {
            #[doc = concat!("Receives the earliest [`call`](Endpoint::call) ", $from, " that `filter` accepts.")]
            /// Calls and messages never match each other's receives.
            ///
            /// # Errors
            /// As for [`recv`](Self::recv), except that a request for which there is no memory is
            /// dropped, which fails its call.
            ///
            /// # Cancel safety
            /// If the future is dropped, its request goes back to its place and is matched again.
            pub async fn recv_request(&self, filter: impl Into<Filter>) -> Result<Request> {
                let mut receiver = Receiver::new(self, Space::REQUEST, filter);
                poll_fn(|cx| poll_request(&mut receiver, cx)).await
            }

            /// A [`Stream`] of what repeated calls of [`recv_request`](Self::recv_request) yield.
            pub fn requests(&self, filter: impl Into<Filter>) -> Requests {
                Requests(Some(Receiver::new(Box::new(self.clone()), Space::REQUEST, filter)))
            }
        }
    };
}

recv_request_method!(Endpoint, "from this peer");
recv_request_method!(Worker, "from any peer");

/// A [`Stream`] of the calls that a filter accepts. Made by [`Endpoint::requests`] or
/// [`Worker::requests`].
///
/// It ends at an orderly close or shutdown, or after yielding any other error that ends the endpoint. A
/// request for which there is no memory is one error, and the stream goes on. Dropping it loses no request.
#[must_use = "a stream receives nothing unless it is polled"]
pub struct Requests(Option<Receiver<AnyScope>>);

impl Stream for Requests {
    type Item = Result<Request>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(receiver) = &mut self.0 else { return Poll::Ready(None) };
        let outcome = ready!(poll_request(receiver, cx));
        let Err(error) = &outcome else { return Poll::Ready(Some(outcome)) };
        let ended = receiver.scope.shared().with(|core| core.engine.end_of(&receiver.pattern));
        if ended.is_some_and(|reason| reason.kind() == error.kind()) {
            self.0 = None;
        }
        Poll::Ready((error.kind() != ErrorKind::Closed).then_some(outcome))
    }
}

impl fmt::Debug for Requests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Requests").finish_non_exhaustive()
    }
}

/// A peer's [`call`](Endpoint::call). It dereferences to the message that came with it.
///
/// Dropping it without a [`reply`](Self::reply) fails the call.
#[derive(Debug)]
pub struct Request {
    message: Message,
    /// The call's number, until it is answered.
    call: Option<u64>,
}

impl Request {
    /// Takes the payload, as [`Message::into_buffer`] does, so that it can be written and can outlast the
    /// reply. The request is empty afterwards.
    pub fn take_buffer(&mut self) -> Buffer {
        let mut empty = Message::new((Delivery::default(), self.message.source().clone()));
        empty.contents_mut().delivery.header.tag = self.message.tag().0;
        std::mem::replace(&mut self.message, empty).into_buffer()
    }

    /// Answers the call. It resolves as [`Endpoint::send`] does, and works while the endpoint closes.
    ///
    /// ```no_run
    /// # use tagwire_runtime::*;
    /// # async fn example(peer: Endpoint) -> Result<()> {
    /// let request = peer.recv_request(Tag(3)).await?;
    /// request.reply("pong").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::TooLarge`] above the caller's `max_message_len`, or the error that ended the
    /// endpoint. The call then fails too.
    ///
    /// # Cancel safety
    /// Once polled, the reply is sent even if the future is dropped. Before that, the call fails.
    pub async fn reply(mut self, payload: impl Into<Bytes>) -> Result<()> {
        let header =
            Header { tag: self.call.unwrap_or(0), space: Space::REPLY, ..Header::default() };
        let admission = self.message.source().enqueue(header, payload.into())?;
        self.call = None;
        match admission {
            Some(op) => Operation::committed(self.message.source(), op).await.map(drop),
            None => Ok(()),
        }
    }
}

impl Deref for Request {
    type Target = Message;

    fn deref(&self) -> &Message {
        &self.message
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(call) = self.call {
            refuse(self.source(), call);
        }
    }
}

/// Tells a caller that its request goes unanswered.
fn refuse(source: &Endpoint, call: u64) {
    let header = Header { tag: call, call: 1, space: Space::REPLY, ..Header::default() };
    source.shared().with(|core| notify(core, source.0.id, header));
}
