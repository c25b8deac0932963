//! Receiving messages, on an endpoint or from any peer.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::Stream;
use tokio::task::coop;

use super::operation::{AnyScope, Scope};
use crate::driver::Core;
use crate::protocol::frame::{Header, space};
use crate::protocol::matcher::Pattern;
use crate::protocol::{Delivery, Payload, PeerId, ReceiveId};
use crate::{
    Buffer, BufferError, Endpoint, Envelope, ErrorKind, Filter, Message, Request, Result, Tag,
    Worker,
};

/// Receives one message after another. Each receive is posted by its first poll.
pub(super) struct Receiver<S: Scope> {
    scope: S,
    pattern: Pattern,
    posted: Option<ReceiveId>,
    /// Where the message is to land. After a receive it is here again, unless the payload is in it.
    buffer: Option<Buffer>,
    /// The `call` field of the latest message.
    pub(super) call: u64,
}

#[inline]
fn pattern(scope: &impl Scope, space: u32, filter: Filter) -> Pattern {
    Pattern { tag: filter.tag, mask: filter.mask, space, source: scope.peer() }
}

#[inline]
fn envelope(scope: &impl Scope, core: &mut Core, source: PeerId, header: Header) -> Envelope {
    let source: Endpoint =
        scope.endpoint().cloned().unwrap_or_else(|| core.endpoint(scope.shared(), source));
    Envelope { tag: Tag(header.tag), len: header.len, source }
}

#[inline]
fn message(scope: &impl Scope, core: &mut Core, delivery: Delivery) -> Message {
    Message {
        envelope: envelope(scope, core, delivery.source, delivery.header),
        payload: delivery.payload,
    }
}

impl<S: Scope> Receiver<S> {
    #[inline]
    pub(super) fn new(scope: S, space: u32, filter: impl Into<Filter>) -> Self {
        Self {
            pattern: pattern(&scope, space, filter.into()),
            scope,
            posted: None,
            buffer: None,
            call: 0,
        }
    }

    /// Takes the receive's place in line without waiting.
    pub(super) fn post(&mut self) {
        if self.posted.is_none() {
            self.posted = Some(
                self.scope
                    .shared()
                    .with(|core| core.engine.post_receive(self.pattern, self.buffer.take())),
            );
        }
    }

    #[inline]
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Message>> {
        let Poll::Ready(turn) = coop::poll_proceed(cx) else {
            self.post();
            return Poll::Pending;
        };
        let outcome: Result<Message> = loop {
            let attempt: Option<Poll<Result<Message>>> = self.scope.shared().with(|core| {
                if self.posted.is_none() && self.buffer.is_none() {
                    let mut ready: Option<Delivery> = core.engine.take_ready(&self.pattern);
                    if ready.is_none() && self.pattern.source.is_some_and(|id| core.look_out(id)) {
                        ready = Some(core.engine.take_ready(&self.pattern)?);
                    }
                    if let Some(delivery) = ready {
                        self.call = delivery.header.call;
                        return Some(Poll::Ready(Ok(message(&self.scope, core, delivery))));
                    }
                }
                let post = || core.engine.post_receive(self.pattern, self.buffer.take());
                let id: ReceiveId = *self.posted.get_or_insert_with(post);
                Some(core.engine.poll_receive(id, cx.waker()).map(|(outcome, buffer)| {
                    (self.posted, self.buffer) = (None, buffer);
                    let delivery: Delivery = outcome?;
                    self.call = delivery.header.call;
                    Ok(message(&self.scope, core, delivery))
                }))
            });
            // Between looks at the link, other threads get the lock.
            if let Some(outcome) = attempt {
                break ready!(outcome);
            }
        };
        turn.made_progress();
        Poll::Ready(outcome)
    }

    #[inline]
    pub(super) fn next(&mut self) -> impl Future<Output = Result<Message>> {
        poll_fn(|cx| self.poll(cx))
    }
}

impl<S: Scope> Drop for Receiver<S> {
    #[inline]
    fn drop(&mut self) {
        if let Some(id) = self.posted {
            self.scope.shared().on_drop(move |core| core.engine.cancel_receive(id));
        }
    }
}

async fn recv_into(
    scope: impl Scope,
    filter: Filter,
    buffer: Buffer,
) -> Result<(Envelope, Buffer), BufferError> {
    let mut receiver = Receiver::new(scope, space::USER, filter);
    receiver.buffer = Some(buffer);
    match (receiver.next().await, receiver.buffer.take()) {
        (Ok(message), Some(mut buffer)) => {
            buffer[..message.len()].copy_from_slice(&message);
            let Envelope { source, len, .. } = &message.envelope;
            source
                .shared()
                .with(|core| core.engine.peer(source.0.id).counters.bytes_copied += *len as u64);
            Ok((message.envelope, buffer))
        }
        (Ok(Message { envelope, payload: Payload::Buffer(buffer) }), None) => {
            Ok((envelope, buffer))
        }
        (Ok(_), None) => unreachable!("a receive keeps its buffer unless the payload is in it"),
        // Only a transport that breaks its contract leaves no buffer to hand back.
        (Err(error), buffer) => {
            Err(BufferError::new(error, buffer.unwrap_or_else(|| Vec::new().into())))
        }
    }
}

fn try_recv(scope: &impl Scope, filter: Filter) -> Result<Option<Message>> {
    let pattern: Pattern = pattern(scope, space::USER, filter);
    scope.shared().with(|core| {
        if let Some(delivery) = core.engine.take_ready(&pattern) {
            return Ok(Some(message(scope, core, delivery)));
        }
        if core.engine.hasten(&pattern)? {
            return Ok(None);
        }
        pattern
            .source
            .and_then(|id| core.engine.peer(id).end_of_messages().cloned())
            .map_or(Ok(None), Err)
    })
}

/// Gives endpoints and workers the same receiving methods.
macro_rules! receiving_methods {
    ($type:ident, $from:literal, $failure:literal) => {
        impl $type {
            #[doc = concat!("Receives the earliest message ", $from, " that `filter` accepts.")]
            ///
            /// The earliest receive that fits a message gets it, whether that is on the endpoint or
            /// on the worker.
            #[doc = $failure]
            ///
            /// # Cancel safety
            /// If the future is dropped, its message goes back to its place and is matched again.
            #[inline]
            pub async fn recv(&self, filter: impl Into<Filter>) -> Result<Message> {
                Receiver::new(self, space::USER, filter).next().await
            }

            /// Like [`recv`](Self::recv), but into the start of `buffer`, which keeps its length.
            /// A large payload that has not begun to arrive goes there without a copy.
            ///
            /// If the message is longer than the buffer, the error has its
            /// [length](crate::Error::message_len), and the message stays queued.
            ///
            /// # Cancel safety
            /// If the future is dropped, the buffer is lost, but the message is not.
            pub async fn recv_into(
                &self,
                filter: impl Into<Filter>,
                buffer: impl Into<Buffer>,
            ) -> Result<(Envelope, Buffer), BufferError> {
                recv_into(self, filter.into(), buffer.into()).await
            }

            /// Takes the message that [`recv`](Self::recv) would, if it is all here. If its payload
            /// is still with the sender, it is fetched for a later call.
            pub fn try_recv(&self, filter: impl Into<Filter>) -> Result<Option<Message>> {
                try_recv(self, filter.into())
            }

            /// Describes the message that [`recv`](Self::recv) would match now, and leaves it queued.
            pub fn probe(&self, filter: impl Into<Filter>) -> Option<Envelope> {
                let pattern: Pattern = pattern(self, space::USER, filter.into());
                self.shared().with(|core| {
                    let (source, header) = core.engine.probe(&pattern)?;
                    Some(envelope(self, core, source, header))
                })
            }

            /// A [`Stream`] of what repeated calls of [`recv`](Self::recv) yield.
            pub fn messages(&self, filter: impl Into<Filter>) -> Messages {
                Messages(Some(Receiver::new(AnyScope::$type(self.clone()), space::USER, filter)))
            }

            #[doc = concat!("Receives the earliest [`call`](Endpoint::call) ", $from, " that `filter` accepts.")]
            /// Calls and messages never match each other's receives.
            ///
            /// # Cancel safety
            /// If the future is dropped, its request goes back to its place and is matched again.
            pub async fn recv_request(&self, filter: impl Into<Filter>) -> Result<Request> {
                let mut receiver = Receiver::new(self, space::REQUEST, filter);
                let message: Message = receiver.next().await?;
                Ok(Request::new(message, receiver.call))
            }
        }
    };
}

receiving_methods!(
    Endpoint,
    "from this peer",
    "Once the endpoint has ended, it fails if no such message is left, and once for each whose payload was cut off."
);
receiving_methods!(
    Worker,
    "from any peer",
    "It waits on when a peer dies, even in the middle of its message. If there is no memory for a message, its endpoint ends."
);

/// A [`Stream`] of the messages that a filter accepts. Made by [`Endpoint::messages`] or
/// [`Worker::messages`].
///
/// On an endpoint it ends at an orderly close, or after yielding any other error that ends the
/// endpoint. Dropping it loses no message.
#[must_use = "a stream receives nothing unless it is polled"]
pub struct Messages(Option<Receiver<AnyScope>>);

impl Stream for Messages {
    type Item = Result<Message>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(receiver) = &mut self.0 else { return Poll::Ready(None) };
        let outcome: Result<Message> = ready!(receiver.poll(cx));
        let Err(error) = &outcome else { return Poll::Ready(Some(outcome)) };
        if receiver.scope.peer().is_some() && error.kind() != ErrorKind::Exhausted {
            self.0 = None;
        }
        Poll::Ready((error.kind() != ErrorKind::Closed).then_some(outcome))
    }
}

impl fmt::Debug for Messages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Messages").finish_non_exhaustive()
    }
}
