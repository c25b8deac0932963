//! What a receive yields.

use std::cell::Cell;
use std::fmt;
use std::ops::Deref;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use bytes::Bytes;

use crate::proto::{Delivery, Payload};
use crate::{Buffer, Endpoint, Tag};

/// A message's tag, length and sender.
#[derive(Clone, Debug)]
pub struct Envelope {
    pub(super) tag: Tag,
    pub(super) len: usize,
    pub(super) source: Endpoint,
}

impl Envelope {
    /// The tag that it was sent with.
    pub fn tag(&self) -> Tag {
        self.tag
    }

    /// The payload's length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the payload is empty.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The endpoint that it came over.
    pub fn source(&self) -> &Endpoint {
        &self.source
    }
}

thread_local! {
    /// The box of the message that this thread dropped last, with its buffer if that is short.
    static SPARE: Cell<Option<Box<Contents>>> = const { Cell::new(None) };
    /// The messages that this thread has taken without a wait, up to [`LONG_RUN`].
    static RUN: Cell<u32> = const { Cell::new(0) };
}

/// Cloning and dropping a message's endpoint are a quarter of what a short message costs. So from this many in a row on,
/// the spare box keeps its endpoint. It lets go when the task has yielded, or when this thread drops the last other
/// handle, so an endpoint that is dropped still closes.
const LONG_RUN: u32 = 32;

/// A run lasts for as long as this lives.
struct Run;

impl Wake for Run {
    fn wake(self: Arc<Self>) {}
}

impl Drop for Run {
    fn drop(&mut self) {
        RUN.set(0);
        release_spare_source(|_| true);
    }
}

/// Counts a message that was taken without a wait.
#[inline(always)]
pub(super) fn extend_run() {
    if RUN.get() < LONG_RUN {
        count_towards_run();
    }
}

#[inline(never)]
fn count_towards_run() {
    RUN.set(RUN.get() + 1);
    if RUN.get() == LONG_RUN {
        // tokio holds this waker until the thread's tasks have yielded. Outside its scheduler, it holds none.
        let waker = Waker::from(Arc::new(Run));
        let _ = pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(&waker));
    }
}

/// Takes note of a wait. A long run goes on until the task has yielded.
#[inline(always)]
pub(super) fn break_run() {
    RUN.set(RUN.get() / LONG_RUN * LONG_RUN);
}

fn release_spare_source(is_due: impl FnOnce(&mut Endpoint) -> bool) {
    // A thread that is exiting has no spare.
    let _ = SPARE.try_with(|spare| {
        let mut contents = spare.take();
        let source = contents.as_mut().and_then(|it| it.source.take_if(is_due));
        spare.set(contents);
        source
    });
}

impl Drop for Endpoint {
    #[inline]
    fn drop(&mut self) {
        if Arc::strong_count(&self.0) == 2 && RUN.get() == LONG_RUN {
            release_spare_source(|source| Arc::ptr_eq(&source.0, &self.0));
        }
    }
}

#[derive(Default)]
pub(super) struct Contents {
    pub(super) delivery: Delivery,
    pub(super) source: Option<Endpoint>,
}

/// A received message. It dereferences to its payload, whose buffer is recycled when it is dropped.
// It is a pointer, so that it passes through the layers of a future in a register. Each move of a larger value
// that has just been written stalls the CPU. Only the drop takes the box.
pub struct Message(Option<Box<Contents>>);

impl Message {
    /// One that has yet to be given its [contents](Self::contents_mut). It may have an earlier one's source.
    #[inline(always)]
    pub(super) fn blank() -> Self {
        Self(Some(SPARE.try_with(Cell::take).ok().flatten().unwrap_or_default()))
    }

    /// It may drop an endpoint, so the caller must not hold a worker's lock.
    #[inline]
    pub(super) fn new((delivery, source): (Delivery, Endpoint)) -> Self {
        let mut message = Self::blank();
        *message.contents_mut() = Contents { delivery, source: Some(source) };
        message
    }

    #[inline(always)]
    fn contents(&self) -> &Contents {
        self.0.as_ref().expect("it has not been dropped")
    }

    #[inline(always)]
    pub(super) fn contents_mut(&mut self) -> &mut Contents {
        self.0.as_mut().expect("it has not been dropped")
    }

    pub(super) fn into_parts(mut self) -> (Envelope, Payload) {
        let Contents { delivery: Delivery { header, payload, .. }, source } =
            std::mem::take(self.contents_mut());
        let source = source.expect("it has been received");
        (Envelope { tag: Tag(header.tag), len: header.len, source }, payload)
    }

    /// The tag that it was sent with.
    #[inline]
    pub fn tag(&self) -> Tag {
        Tag(self.contents().delivery.header.tag)
    }

    /// The endpoint that it came over.
    #[inline]
    pub fn source(&self) -> &Endpoint {
        self.contents().source.as_ref().expect("it has been received")
    }

    /// The payload alone. Only one of up to 32 bytes is copied.
    pub fn into_bytes(self) -> Bytes {
        match self.contents().delivery.payload {
            Payload::Buffer(_) => self.into_buffer().into(),
            _ => Bytes::copy_from_slice(&self),
        }
    }

    /// The payload as a buffer that can be written, split and sent on. Only one of up to 32 bytes is copied.
    pub fn into_buffer(self) -> Buffer {
        match self.into_parts() {
            (Envelope { len, .. }, Payload::Buffer(mut buffer)) => {
                buffer.truncate(len);
                buffer
            }
            (Envelope { len, source, .. }, Payload::Tiny(bytes)) => {
                let mut buffer = source.0.shared.pool.take_for_copy(len).expect("a few bytes");
                buffer.copy_from_slice(&bytes.0[..len]);
                buffer
            }
            (_, Payload::InRegion(_)) => unreachable!("only a receive into a region gets that"),
        }
    }
}

impl Drop for Message {
    #[inline]
    fn drop(&mut self) {
        let Some(mut contents) = self.0.take() else { return };
        contents.delivery.payload.keep_only_if_short();
        let is_shared = |source: &Endpoint| Arc::strong_count(&source.0) > 1;
        if RUN.get() < LONG_RUN || !contents.source.as_ref().is_some_and(is_shared) {
            contents.source = None;
        }
        // A thread that is exiting keeps none.
        if let Ok(Some(older)) = SPARE.try_with(|spare| spare.replace(Some(contents))) {
            drop(older);
        }
    }
}

impl Deref for Message {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let Delivery { header, payload, .. } = &self.contents().delivery;
        match payload {
            Payload::Tiny(bytes) => &bytes.0[..header.len],
            Payload::Buffer(buffer) => &buffer[..header.len],
            Payload::InRegion(_) => &[],
        }
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl From<Message> for Bytes {
    fn from(message: Message) -> Self {
        message.into_bytes()
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("tag", &self.tag())
            .field("len", &self.len())
            .field("source", self.source())
            .finish()
    }
}
