//! Receiving messages, on an endpoint or from any peer.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::Stream;

use super::operation::{AnyScope, Scope, inlined};
use super::spare::{Contents, break_run, extend_run};
use super::turns::{self, Debt};
use crate::driver::{Locked, Look, Patience, Shared};
use crate::proto::{ConnectionId, Delivery, Pattern, ReceiveId, Room, SHORT, Wanted};
use crate::wire::frame::{Header, Space};
use crate::{Endpoint, Envelope, ErrorKind, Filter, Message, Result, Tag, Worker};

/// Bounds how long `recv_many` holds the worker's lock.
const MOST_AT_ONCE: usize = 4096;

/// Receives one message after another. Each receive is posted by its first poll.
pub(super) struct Receiver<S: Scope> {
    pub(super) scope: S,
    pub(super) pattern: Pattern,
    posted: Option<ReceiveId>,
    /// Where the message is to land. After a receive it is here again, unless the payload is in it.
    pub(super) room: Option<Room>,
    /// The `call` field of the latest message.
    pub(super) call: u64,
}

#[inline]
fn pattern(scope: &impl Scope, space: Space, filter: Filter) -> Pattern {
    Pattern { tag: filter.tag, mask: filter.mask, space, source: scope.connection() }
}

#[inline(always)]
fn endpoint(scope: &impl Scope, core: &mut Locked, source: ConnectionId) -> Endpoint {
    Endpoint(scope.handle().cloned().unwrap_or_else(|| scope.shared().handle(core, source)))
}

fn envelope(
    scope: &impl Scope,
    core: &mut Locked,
    source: ConnectionId,
    header: Header,
) -> Envelope {
    Envelope { tag: Tag(header.tag), len: header.len, source: endpoint(scope, core, source) }
}

/// What a [`Message`] is made of, once the lock is released.
#[inline]
fn with_source(scope: &impl Scope, core: &mut Locked, delivery: Delivery) -> (Delivery, Endpoint) {
    let source = endpoint(scope, core, delivery.source);
    (delivery, source)
}

/// Takes a short message that has come in order, or that comes while this polls the link. It takes none while the
/// task is due to be charged.
#[inline(always)]
fn take_short(scope: &impl Scope, filter: Filter, longest: usize) -> Option<Message> {
    if Debt::now().is_due() {
        return None;
    }
    let (pattern, patience) = (&pattern(scope, Space::USER, filter), &mut Patience::new());
    let shared = scope.shared();
    let (wanted, mut message) = (Wanted { pattern, longest }, Message::blank());
    let Contents { delivery, source } = message.contents_mut();
    // This is an atomic operation, which had better come before the wait than after it.
    if let Some(handle) = scope.handle()
        && !source.as_ref().is_some_and(|it| Arc::ptr_eq(&it.0, handle))
    {
        *source = Some(Endpoint(handle.clone()));
    }
    let mut replaced = None;
    loop {
        let look = shared.with(
            #[inline(always)]
            |core| {
                let look = core.take_short(wanted, delivery, patience);
                let is_right = |Endpoint(it): &Endpoint| {
                    it.id == delivery.source && Arc::ptr_eq(&it.shared, shared)
                };
                if look == Look::Taken
                    && scope.handle().is_none()
                    && !source.as_ref().is_some_and(is_right)
                {
                    replaced = source.replace(endpoint(scope, core, delivery.source));
                }
                look
            },
        );
        match look {
            Look::Taken => break,
            Look::Again => {}
            Look::Wait => {
                break_run();
                return None;
            }
        }
    }
    drop(replaced);
    extend_run();
    turns::count_short(delivery.header.len);
    Some(message)
}

/// Takes a message that is ready, or else posts the receive if need be and polls it. With `None`, call again
/// after releasing the lock.
#[inline(always)]
fn poll_matcher(
    core: &mut Locked,
    pattern: &Pattern,
    posted: &mut Option<ReceiveId>,
    room: &mut Option<Room>,
    cx: &Context<'_>,
    patience: &mut Patience,
) -> Option<Poll<Result<Delivery>>> {
    if posted.is_none()
        && room.is_none()
        && let Some(delivery) = core.engine.take_ready(pattern)
    {
        return Some(Poll::Ready(Ok(delivery)));
    }
    let id = *posted.get_or_insert_with(|| core.engine.post_receive(*pattern, room.take()));
    Some(core.poll_receive(id, pattern.source, cx.waker(), patience)?.map(|(outcome, own)| {
        (*posted, *room) = (None, own);
        outcome
    }))
}

impl<S: Scope> Receiver<S> {
    #[inline]
    pub(super) fn new(scope: S, space: Space, filter: impl Into<Filter>) -> Self {
        Self {
            pattern: pattern(&scope, space, filter.into()),
            scope,
            posted: None,
            room: None,
            call: 0,
        }
    }

    /// Takes the receive's place in line without waiting.
    pub(super) fn post(&mut self) {
        if self.posted.is_none() {
            self.posted = Some(
                self.scope
                    .shared()
                    .with(|core| core.engine.post_receive(self.pattern, self.room.take())),
            );
        }
    }

    #[inline]
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Message>> {
        if self.posted.is_none() && self.pattern.space == Space::USER {
            if Debt::now().poll_pay(cx, &self.scope).is_pending() {
                self.post_for_later();
                return Poll::Pending;
            }
            // A longer message can go straight to the receive's own memory.
            let longest = self.room.as_ref().map_or(usize::MAX, |room| room.len().min(SHORT - 1));
            let filter = Tag(self.pattern.tag).masked(self.pattern.mask);
            if let Some(message) = take_short(&self.scope, filter, longest) {
                return Poll::Ready(Ok(message));
            }
        }
        self.poll_in_turn(cx)
    }

    #[cold]
    fn post_for_later(&mut self) {
        let post = |core: &mut Locked| core.post_for_later(self.pattern, self.room.take());
        self.posted = Some(self.scope.shared().with(post));
    }

    #[inline(never)]
    fn poll_in_turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<Message>> {
        let Poll::Ready(turn) = turns::poll_proceed(cx, &self.scope) else {
            self.post();
            return Poll::Pending;
        };
        let Poll::Ready(outcome) = self.poll_posted(cx) else {
            if self.pattern.space == Space::USER {
                self.scope.shared().note_run_dry();
            }
            return Poll::Pending;
        };
        turn.made_progress();
        self.scope.shared().beat(1);
        Poll::Ready(outcome)
    }

    #[inline]
    fn poll_posted(&mut self, cx: &Context<'_>) -> Poll<Result<Message>> {
        let Self { scope, pattern, posted, room, call } = self;
        let patience = &mut Patience::new();
        loop {
            let outcome = scope.shared().with(|core| {
                let delivery = poll_matcher(core, pattern, posted, room, cx, patience)?;
                Some(delivery.map_ok(|delivery| {
                    *call = delivery.header.call;
                    with_source(scope, core, delivery)
                }))
            });
            if let Some(outcome) = outcome {
                return outcome.map_ok(Message::new);
            }
        }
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
            cancel(self.scope.shared(), id);
        }
    }
}

#[inline(never)]
fn cancel(shared: &Shared, id: ReceiveId) {
    shared.with(|core| core.cancel_receive(id));
}

/// Goes on with a receive for which [`take_short`] has had nothing.
#[inline(never)]
fn poll_recv<S: Scope>(
    scope: S,
    filter: Filter,
    receiver: &mut Option<Receiver<S>>,
    cx: &mut Context<'_>,
) -> Poll<Result<Message>> {
    // It has not looked if the task is due to be charged.
    let has_looked = receiver.is_none() && !Debt::now().is_due();
    let receiver = receiver.get_or_insert_with(|| Receiver::new(scope, Space::USER, filter));
    if has_looked { receiver.poll_in_turn(cx) } else { receiver.poll(cx) }
}

async fn recv_many(
    scope: impl Scope,
    filter: Filter,
    messages: &mut Vec<Message>,
    limit: usize,
) -> Result<usize> {
    if limit == 0 {
        return Ok(0);
    }
    let (mut receiver, before) = (Receiver::new(&scope, Space::USER, filter), messages.len());
    messages.push(receiver.next().await?);
    let later: Vec<_> = scope.shared().with(|core| {
        let next =
            || core.engine.take_ready(&receiver.pattern).map(|it| with_source(&scope, core, it));
        std::iter::from_fn(next).take(limit.min(MOST_AT_ONCE) - 1).collect()
    });
    messages.extend(later.into_iter().map(Message::new));
    Ok(messages.len() - before)
}

fn try_recv(scope: &impl Scope, filter: Filter) -> Result<Option<Message>> {
    let pattern = pattern(scope, Space::USER, filter);
    let taken = scope.shared().with(|core| {
        if let Some(delivery) = core.engine.take_ready(&pattern) {
            return Ok(Some(with_source(scope, core, delivery)));
        }
        if core.engine.fetch_first(&pattern)? {
            return Ok(None);
        }
        core.engine.end_of(&pattern).map_or(Ok(None), Err)
    });
    Ok(taken?.map(Message::new))
}

/// Gives endpoints and workers the same receiving methods.
macro_rules! receiving_methods {
    ($type:ident, $name:literal, $from:literal, $failure:literal) => {
        impl $type {
            #[doc = concat!("Receives the earliest message ", $from, " that `filter` accepts.")]
            ///
            /// The earliest receive that fits a message gets it, whether that is on the endpoint or
            /// on the worker.
            ///
            /// ```no_run
            /// # use tagwire_runtime::*;
            #[doc = concat!("# async fn example(", $name, ": ", stringify!($type), ") -> Result<()> {")]
            #[doc = concat!("let exact = ", $name, ".recv(Tag(7)).await?;")]
            #[doc = concat!("let masked = ", $name, ".recv(Tag(0x100).masked(0xf00)).await?;")]
            /// println!("{} bytes with {:?}", masked.len(), masked.tag());
            /// # Ok(()) }
            /// ```
            ///
            /// # Errors
            #[doc = $failure]
            ///
            /// # Cancel safety
            /// If the future is dropped, its message goes back to its place and is matched again.
            #[inline]
            pub fn recv(&self, filter: impl Into<Filter>) -> impl Future<Output = Result<Message>> {
                let (filter, mut receiver) = (filter.into(), None);
                inlined(#[inline(always)] move |cx| {
                    if receiver.is_none() && let Some(message) = self.take_short(filter) {
                        return Poll::Ready(Ok(message));
                    }
                    poll_recv(self, filter, &mut receiver, cx)
                })
            }

            #[inline(never)]
            fn take_short(&self, filter: Filter) -> Option<Message> {
                take_short(self, filter, usize::MAX)
            }

            /// Waits as [`recv`](Self::recv) does, and then also takes the later messages that are here
            /// already. It appends up to `limit` of them, and at most 4,096, to `messages`, and returns
            /// their number. That is zero only if `limit` is.
            ///
            /// # Errors
            /// As for `recv`, and then nothing is appended.
            ///
            /// # Cancel safety
            /// If the future is dropped, it has taken no message.
            pub async fn recv_many(
                &self,
                filter: impl Into<Filter>,
                messages: &mut Vec<Message>,
                limit: usize,
            ) -> Result<usize> {
                recv_many(self, filter.into(), messages, limit).await
            }

            /// Takes the message that [`recv`](Self::recv) would, if it is all here. If its payload
            /// is still with the sender, it is fetched for a later call.
            ///
            /// # Errors
            /// As for `recv`.
            pub fn try_recv(&self, filter: impl Into<Filter>) -> Result<Option<Message>> {
                try_recv(self, filter.into())
            }

            /// Describes the message that [`recv`](Self::recv) would match now, and leaves it queued.
            pub fn probe(&self, filter: impl Into<Filter>) -> Option<Envelope> {
                let pattern: Pattern = pattern(self, Space::USER, filter.into());
                self.shared().with(|core| {
                    let (source, header) = core.engine.probe(&pattern)?;
                    Some(envelope(self, core, source, header))
                })
            }

            /// Throws away the message that [`recv`](Self::recv) would match now, and describes it. A
            /// payload that is still with the sender never moves, so this gets past a message for which
            /// there is no memory. To its sender, the message counts as received.
            pub fn discard(&self, filter: impl Into<Filter>) -> Option<Envelope> {
                let pattern = pattern(self, Space::USER, filter.into());
                self.shared().with(|core| {
                    let (source, header) = core.engine.discard_first(&pattern)?;
                    Some(envelope(self, core, source, header))
                })
            }

            /// A [`Stream`] of what repeated calls of [`recv`](Self::recv) yield.
            pub fn messages(&self, filter: impl Into<Filter>) -> Messages {
                let scope = Box::new(self.clone());
                Messages { receiver: Some(Receiver::new(scope, Space::USER, filter)), stuck_at: None }
            }
        }
    };
}

receiving_methods!(
    Endpoint,
    "peer",
    "from this peer",
    "Once the endpoint has ended, it fails if no such message is left, and once for each whose payload was cut off. \
     It fails with [`ErrorKind::Exhausted`] if there is no memory for the message, which stays queued until you \
     [`discard`](Self::discard) it."
);
receiving_methods!(
    Worker,
    "worker",
    "from any peer",
    "It fails only after [`shutdown`](Worker::shutdown). It waits on when a peer dies, and takes another peer's message when one stalls in the middle of its own. If there is no memory for a message, its endpoint ends."
);

/// A [`Stream`] of the messages that a filter accepts. Made by [`Endpoint::messages`] or
/// [`Worker::messages`].
///
/// It ends at an orderly close or shutdown, or after yielding any other error that ends the
/// endpoint. A message for which there is no memory is one error, and the stream then ends unless that
/// message has been [discarded](Endpoint::discard). Dropping the stream loses no message.
#[must_use = "a stream receives nothing unless it is polled"]
pub struct Messages {
    receiver: Option<Receiver<AnyScope>>,
    /// How many of the endpoint's messages had been taken when one last found no memory.
    stuck_at: Option<u64>,
}

impl Stream for Messages {
    type Item = Result<Message>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(receiver) = &mut self.receiver else { return Poll::Ready(None) };
        let outcome = ready!(receiver.poll(cx));
        let Err(error) = &outcome else { return Poll::Ready(Some(outcome)) };
        let taken = receiver.scope.shared().with(|core| {
            let connection = core.engine.connection(receiver.scope.connection()?);
            (!connection.has_ended()).then_some(connection.arrivals.tally.taken)
        });
        let stuck_at = taken.filter(|_| error.kind() == ErrorKind::Exhausted);
        let repeated =
            stuck_at.is_some() && std::mem::replace(&mut self.stuck_at, stuck_at) == stuck_at;
        if stuck_at.is_none() || repeated {
            self.receiver = None;
        }
        Poll::Ready((error.kind() != ErrorKind::Closed && !repeated).then_some(outcome))
    }
}

impl fmt::Debug for Messages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Messages").finish_non_exhaustive()
    }
}
