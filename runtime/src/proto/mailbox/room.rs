//! The memory that a receive brings along, and the memory that a payload is arriving in.

use super::payload::Payload;
use crate::Buffer;
use crate::memory::{Landing, Pool, Span};
use crate::proto::event::{Events, Garbage};
use crate::{Error, Result};

#[derive(Debug)]
pub(crate) enum Room {
    Buffer(Buffer),
    /// A range of one of the application's regions.
    Region(Box<Span>),
}

impl Room {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Buffer(buffer) => buffer.len(),
            Self::Region(span) => span.len(),
        }
    }

    pub(super) fn release(self, events: &mut Events) {
        events.garbage.push(match self {
            Self::Buffer(buffer) => Garbage::Buffer(buffer),
            Self::Region(span) => Garbage::Span(*span),
        });
    }
}

pub(super) enum Filling {
    Buffer(Landing),
    /// A region that is `vacated` has lost its receive, and gives the payload up as soon as that is whole.
    Region {
        span: Box<Span>,
        vacated: bool,
    },
}

impl Filling {
    pub(super) fn new(room: Room) -> Self {
        match room {
            Room::Buffer(buffer) => Self::Buffer(Landing::new(buffer)),
            Room::Region(span) => Self::Region { span, vacated: false },
        }
    }

    pub(super) fn span(&self) -> Span {
        match self {
            Self::Buffer(landing) => landing.span(),
            Self::Region { span, .. } => Span::clone(span),
        }
    }

    /// The payload of `len` bytes, once it is all here. An error gives the memory back.
    pub(super) fn finish(
        self,
        len: usize,
        pool: &Pool,
        events: &mut Events,
    ) -> Result<Payload, (Error, Self)> {
        match self {
            Self::Buffer(ref landing) if !landing.is_quiet() => Err((Error::link_fault(), self)),
            Self::Buffer(landing) => Ok(Payload::Buffer(landing.finish().expect("it is quiet"))),
            Self::Region { span, vacated: false } => Ok(Payload::InRegion(span)),
            Self::Region { span, vacated } => match copy_out(&span, len, pool) {
                Ok(payload) => {
                    events.release(*span);
                    Ok(payload)
                }
                Err(error) => Err((error, Self::Region { span, vacated })),
            },
        }
    }

    /// The memory of a payload that will never be whole.
    pub(super) fn give_up(self, events: &mut Events) -> Option<Room> {
        match self {
            Self::Buffer(landing) if landing.is_quiet() => landing.finish().map(Room::Buffer),
            // Only a link that breaks its contract still has a span.
            Self::Buffer(landing) => {
                events.drop_later(landing);
                None
            }
            Self::Region { span, .. } => Some(Room::Region(span)),
        }
    }
}

/// Moves a payload of `len` bytes from a region to a buffer of its own.
pub(super) fn copy_out(span: &Span, len: usize, pool: &Pool) -> Result<Payload> {
    let mut buffer = pool.take(len)?;
    span.read(0, &mut buffer);
    Ok(Payload::Buffer(buffer))
}
