//! Where a connection stands in its incoming stream of bytes, between two reads.

use crate::memory::{Gather, Peeked, Span};
use crate::proto::event::Events;
use crate::proto::ids::MessageId;
use crate::proto::output::Piece;
use crate::wire::frame::{Header, SHORTEST_MESSAGE, Status};
use crate::wire::short::{short_header, starts_run};
use crate::{Error, ErrorKind};

/// So many tiny messages are read at a time. More would push one another out of the cache.
const RUN: usize = 128;

/// What a payload in the stream belongs to.
#[derive(Clone, Copy)]
pub(crate) enum Destination {
    Message(MessageId),
    Put(Status),
    Get(Piece),
}

pub(crate) struct PartialPayload {
    /// Where the rest goes. Without a target it is thrown away.
    pub(crate) target: Option<Gather>,
    pub(crate) remaining: usize,
    pub(crate) destination: Destination,
}

#[derive(Default)]
pub(crate) struct Reader {
    /// The start of a frame or short message whose end has not come.
    pub(crate) carry: Vec<u8>,
    pub(crate) payload: Option<PartialPayload>,
    /// The length of the latest payload, as a hint of what comes next.
    pub(crate) last_payload_len: usize,
    /// The first fault in the stream. No byte after it is parsed, since frames no longer line up.
    pub(crate) fault: Option<Error>,
}

impl Reader {
    /// Where the link's next bytes belong, if they are part of a payload.
    #[inline]
    pub(crate) fn target(&self) -> Option<&Gather> {
        self.payload.as_ref()?.target.as_ref()
    }

    /// Whether the start of a frame or payload has come, and its end has not.
    #[inline]
    pub(crate) fn is_in_mid_frame(&self) -> bool {
        self.payload.is_some() || !self.carry.is_empty()
    }

    /// How many bytes are missing of a short message whose header has come.
    #[inline]
    pub(crate) fn rest_of_message(&self) -> Option<usize> {
        Header::decode_message(&self.carry).map(|(header, begun)| header.len - begun.len())
    }

    /// How much of the link's `next` bytes can be read without passing the end of the next frame, or of a run of tiny
    /// messages. It is `None` unless that frame may be a short message.
    pub(crate) fn within_frame(&self, next: Peeked<'_>) -> Option<usize> {
        if self.payload.is_some() {
            return None;
        }
        if !self.carry.is_empty() {
            let header = SHORTEST_MESSAGE.saturating_sub(self.carry.len()).max(1);
            return self
                .rest_of_message()
                .or((self.carry.len() <= SHORTEST_MESSAGE).then_some(header));
        }
        match short_header(next) {
            // The messages of a run are likely to have one length.
            Some((_, len, start)) if starts_run(len, next) => {
                Some(next.len().min(RUN * (start + len)))
            }
            Some((_, len, start)) => Some(start + len),
            None => (next.len() <= SHORTEST_MESSAGE).then_some(next.len()),
        }
    }

    /// The peer's reason, if the stream has ended with one. No other fault is of its kind.
    pub(crate) fn abort_reason(&self) -> Option<Error> {
        self.fault.clone().filter(|fault| fault.kind() == ErrorKind::PeerLost)
    }

    /// Stops a put that is being written into `region`.
    pub(super) fn stop_put(&mut self, region: &Span, events: &mut Events) {
        if let Some(PartialPayload { target, destination: Destination::Put(status), .. }) =
            &mut self.payload
            && let Some(target) = target.take_if(|target| target.front().shares_owner(region))
        {
            *status = Status::Revoked;
            events.release_all(target);
        }
    }

    /// Gives up the payload that is arriving, and returns what it belongs to.
    #[inline]
    pub(crate) fn take_payload(&mut self, events: &mut Events) -> Option<Destination> {
        let PartialPayload { target, destination, .. } = self.payload.take()?;
        // A put's span is never the last of its region, since revoking that takes the span away first. A
        // message keeps a span of its own.
        if let (Some(target), Destination::Get(_)) = (target, destination) {
            events.release_all(target);
        }
        Some(destination)
    }
}
