//! What a receive yields.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Deref;

use bytes::Bytes;

use super::spare::{self, Contents};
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

/// A received message. It dereferences to its payload, whose buffer is recycled when it is dropped.
// It is a pointer, so that it passes through the layers of a future in a register. Each move of a larger value
// that has just been written stalls the CPU. Only the drop takes the box, which leaves nothing else to drop.
pub struct Message(ManuallyDrop<Option<Box<Contents>>>);

impl Message {
    /// One that has yet to be given its [contents](Self::contents_mut). It may have an earlier one's source.
    #[inline(always)]
    pub(super) fn blank() -> Self {
        Self(ManuallyDrop::new(Some(spare::take())))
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
        if let Some(contents) = self.0.take() {
            spare::keep(contents);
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
