//! Frames and their encoding. docs/wire-protocol.md describes the same format.

use crate::{Error, ErrorKind, Result};

/// A payload this short counts as part of its header: it needs no byte credit and no buffer.
pub(crate) const TINY: usize = 32;
/// The frame of an empty message. One of under 16 KiB has one byte more at most, beside its payload.
pub(crate) const SHORTEST_MESSAGE: usize = 11;
/// No frame is longer, with a tiny payload included.
pub(crate) const LONGEST_FRAME: usize = 80;
/// The longest piece of a put or get, and the longest eager message.
pub(crate) const LONGEST_PIECE: usize = 1 << 20;
/// The most ranges of puts and gets, and atomics, that an initiator leaves unanswered.
pub(crate) const MOST_UNANSWERED: usize = 4096;
/// The most ranges of one put or get.
pub(crate) const MOST_BLOCKS: usize = 256;

/// Messages match only within their space, so the runtime's own take no tag from the user.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Space(pub(crate) u32);

impl Space {
    pub(crate) const USER: Self = Self(0);
    pub(crate) const REQUEST: Self = Self(1);
    pub(crate) const REPLY: Self = Self(2);
    pub(crate) const DATAGRAM_ADDRESS: Self = Self(3);
    /// The nth byte stream on a tag has two spaces, from this plus 2n.
    pub(crate) const FIRST_STREAM: Self = Self(16);
}

/// Declares an id that travels as a varint.
macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub(crate) struct $name(pub(crate) u64);

        impl Field for $name {
            fn put(self, to: &mut Vec<u8>) {
                self.0.put(to);
            }

            fn get(from: &mut &[u8]) -> Result<Self, DecodeError> {
                u64::get(from).map(Self)
            }
        }
    )*};
}

ids! {
    /// A message's sequence number. Each side numbers its messages from zero.
    Seq;
    /// Names an exposed region. It is random, so a stale key opens nothing.
    RegionId;
    /// Names one request for a lock. The side that asks numbers them.
    ClaimId;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) tag: u64,
    pub(crate) len: usize,
    /// A request's number. In a reply, nonzero if the request was dropped.
    pub(crate) call: u64,
    pub(crate) space: Space,
    /// Whether the sender wants a `Matched` frame.
    pub(crate) confirm: bool,
}

/// Declares an enum that travels as a number.
macro_rules! coded {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $code:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($variant = $code,)* }

        impl Field for $name {
            fn put(self, to: &mut Vec<u8>) {
                to.push(self as u8);
            }

            fn get(from: &mut &[u8]) -> Result<Self, DecodeError> {
                match byte(from)? {
                    $($code => Ok(Self::$variant),)*
                    _ => Err(DecodeError::Malformed),
                }
            }
        }
    };
}

coded! {
    /// How the receiver wants an offered payload.
    FetchMode { Stream = 0, Placed = 1, Discard = 2, }
}
coded! {
    /// The owner's answer to an access.
    Status { Ok = 0, Revoked = 1, Forbidden = 2, OutOfBounds = 3, Misaligned = 4, TooManyLocks = 5, }
}
coded! {
    AtomicOp { Add = 0, And = 1, Or = 2, Xor = 3, Swap = 4, CompareSwap = 5, }
}

coded! {
    /// A kind of message that goes on while the others are stalled.
    Lane { Messages = 0, Requests = 1, Streams = 2, Replies = 3, }
}

impl Lane {
    pub(crate) const ALL: [Self; 4] =
        [Self::Messages, Self::Requests, Self::Streams, Self::Replies];

    #[inline(always)]
    pub(crate) fn of(space: Space) -> Self {
        match space {
            Space::REQUEST => Self::Requests,
            Space::REPLY => Self::Replies,
            _ if space >= Space::FIRST_STREAM => Self::Streams,
            _ => Self::Messages,
        }
    }
}

impl Status {
    /// `value`, or the error that this status stands for.
    #[inline]
    pub(crate) fn outcome(self, value: u64) -> Result<u64> {
        let (kind, text) = match self {
            Self::Ok => return Ok(value),
            Self::Revoked => (ErrorKind::Refused, "the key was revoked"),
            Self::Forbidden => (ErrorKind::Refused, "the key does not grant this kind of access"),
            Self::OutOfBounds => (ErrorKind::Refused, "the access passes the end of the region"),
            Self::Misaligned => (ErrorKind::InvalidInput, "the word of an atomic is misaligned"),
            Self::TooManyLocks => (ErrorKind::Exhausted, "too many locks are held or awaited"),
        };
        Err(Error::new(kind, text))
    }
}

/// A position in a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) region: RegionId,
    pub(crate) offset: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Atomic {
    pub(crate) op: AtomicOp,
    /// 64 bits rather than 32.
    pub(crate) wide: bool,
    pub(crate) value: u64,
    pub(crate) expected: u64,
}

pub(super) enum DecodeError {
    Short,
    Malformed,
}

pub(super) trait Field: Sized {
    fn put(self, to: &mut Vec<u8>);
    fn get(from: &mut &[u8]) -> Result<Self, DecodeError>;
}

/// Declares an enum whose variants travel as a code and their fields.
macro_rules! frames {
    ($enum:ident; $($(#[$doc:meta])* $code:literal $name:ident { $($field:ident: $type:ty),* },)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum $enum { $($(#[$doc])* $name { $($field: $type),* },)* }

        impl Field for $enum {
            #[inline(always)]
            fn put(self, to: &mut Vec<u8>) {
                match self {$(
                    Self::$name { $($field),* } => {
                        to.push($code);
                        $($field.put(to);)*
                    }
                )*}
            }

            #[inline(always)]
            fn get(from: &mut &[u8]) -> Result<Self, DecodeError> {
                match byte(from)? {
                    $($code => Ok(Self::$name { $($field: Field::get(from)?),* }),)*
                    _ => Err(DecodeError::Malformed),
                }
            }
        }

        impl $enum {
            #[inline(always)]
            pub(crate) fn encode(self, to: &mut Vec<u8>) {
                self.put(to);
            }

            /// The one at the start of `bytes` and what follows it, or `None` if it is not all there.
            #[inline(always)]
            pub(crate) fn decode(mut bytes: &[u8]) -> Result<Option<(Self, &[u8])>> {
                match Self::get(&mut bytes) {
                    Ok(frame) => Ok(Some((frame, bytes))),
                    Err(DecodeError::Short) => Ok(None),
                    Err(DecodeError::Malformed) => Err(Error::protocol("a malformed frame")),
                }
            }
        }
    };
}
pub(super) use frames;

frames! {
    Frame;
    /// A message, followed by its payload.
    1 Message { header: Header },
    /// A message whose payload stays with the sender until `Go`.
    2 Offer { header: Header },
    3 Go { seq: Seq, mode: FetchMode },
    /// The next `len` bytes of an offered payload follow.
    4 Data { seq: Seq, len: usize },
    /// More credit. While `full`, a sender without byte credit offers instead of waiting.
    5 Credit { headers: u64, bytes: u64, full: bool },
    /// Asks for `Ack` frames until one reaches `count`.
    6 Flush { count: u64 },
    /// The first `count` messages have arrived whole.
    7 Ack { count: u64 },
    8 Matched { seq: Seq },
    /// No message follows. It counts as one, so that it can be acknowledged.
    9 Close {},
    10 Ping {},
    11 Pong {},
    /// Followed by `len` bytes.
    12 Put { place: Place, len: usize },
    13 Get { place: Place, len: usize },
    14 Atomic { place: Place, atomic: Atomic },
    /// Answers the oldest unanswered put, get or atomic.
    15 Done { status: Status, value: u64 },
    /// Answers a get, and is followed by `len` bytes.
    16 Got { len: usize },
    17 Lock { claim: ClaimId, region: RegionId, slot: u64, exclusive: bool },
    /// Gives up a claim, held or waiting. It was `used` if the application got the lock.
    18 Unlock { claim: ClaimId, used: bool },
    19 Locked { claim: ClaimId, status: Status, holder_died: bool },
    /// The receive budget is full, and nothing is left that could read.
    20 StopSending {},
    /// Only replies follow, and then `Close`. It counts as a message too. It needs the feature
    /// `LATE_REPLIES`.
    21 Closing {},
    /// Answers `Closing` once the endpoint is dropped, since no call is left to take a reply.
    22 StopReplies {},
    /// Followed by `len` bytes of text, and then by nothing. It needs the feature `ABORT`.
    23 Abort { len: usize },
    /// A range that the next `Put` or `Get` covers before its own. It needs the feature `BLOCKS`.
    24 Block { offset: usize, len: usize },
    /// `Credit` for one lane. While `blocked`, no header credit is coming soon. It needs the feature `LANES`.
    25 LaneCredit { lane: Lane, headers: u64, bytes: u64, full: bool, blocked: bool },
    /// Asks for `Reached`. It needs the feature `MARKS`.
    26 Mark {},
    /// The stream has been read up to the oldest unanswered `Mark`.
    27 Reached {},
}

impl Header {
    /// Whether the message is the user's own, and its sender waits for no match.
    #[inline(always)]
    pub(crate) fn is_plain(&self) -> bool {
        self.space == Space::USER && !self.confirm
    }

    /// Encodes a `Message` frame, and the commonest kind in one step.
    #[inline(always)]
    pub(crate) fn encode_message(self, to: &mut Vec<u8>) {
        let Some((bytes, len)) = self.encode_short() else {
            return Frame::Message { header: self }.encode(to);
        };
        let end = to.len() + len;
        to.extend_from_slice(&bytes);
        to.truncate(end);
    }

    /// Encodes a `Message` frame that is the user's, unconfirmed and under 16 KiB. Returns how many of the bytes it takes.
    #[inline(always)]
    pub(crate) fn encode_short(self) -> Option<([u8; 16], usize)> {
        if !self.is_plain() || self.len >= 1 << 14 {
            return None;
        }
        let (is_long, len) = (self.len >= 0x80, self.len as u64);
        let varint = len & 0x7f | u64::from(is_long) << 7 | len >> 7 << 8;
        let words = u128::from(varint) << 80 | u128::from(self.tag) << 16 | 1;
        Some((words.to_le_bytes(), SHORTEST_MESSAGE + usize::from(is_long)))
    }

    /// Decodes a whole and valid `Message` frame, which is cheaper than building a `Frame`.
    #[inline(always)]
    pub(crate) fn decode_message(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let mut rest = bytes.strip_prefix(&[1])?;
        Some((Self::get(&mut rest).ok()?, rest))
    }

    /// The same for the user's, unconfirmed, with a tiny payload. Returns [`TINY`] bytes from the payload's start, if so
    /// many are there, and the frame's length.
    #[inline(always)]
    pub(crate) fn decode_tiny(bytes: &[u8]) -> Option<(Self, &[u8; TINY], usize)> {
        let (words, _) = bytes.first_chunk::<16>()?.as_chunks();
        let (tag, len, start) = Self::decode_short([words[0], words[1]].map(u64::from_le_bytes))?;
        (len <= TINY).then_some((
            Self { tag, len, ..Self::default() },
            bytes[start..].first_chunk()?,
            start + len,
        ))
    }

    /// Decodes a `Message` frame that is the user's, unconfirmed and under 16 KiB, from its first two little-endian
    /// words. Returns its tag, its payload's length, and its own.
    #[inline(always)]
    pub(crate) fn decode_short([first, second]: [u64; 2]) -> Option<(u64, usize, usize)> {
        let (len, end) = match ((second >> 16) as u8, (second >> 24) as u8) {
            (low @ ..0x80, _) => (usize::from(low), SHORTEST_MESSAGE),
            (low, high @ ..0x80) => {
                (usize::from(low & 0x7f) | usize::from(high) << 7, SHORTEST_MESSAGE + 1)
            }
            _ => return None,
        };
        (first as u16 == 1).then_some((first >> 16 | second << 48, len, end))
    }
}

#[inline(always)]
pub(super) fn byte(from: &mut &[u8]) -> Result<u8, DecodeError> {
    from.split_off_first().copied().ok_or(DecodeError::Short)
}

/// LEB128.
impl Field for u64 {
    #[inline(always)]
    fn put(mut self, to: &mut Vec<u8>) {
        while self >= 0x80 {
            to.push(self as u8 | 0x80);
            self >>= 7;
        }
        to.push(self as u8);
    }

    #[inline(always)]
    fn get(from: &mut &[u8]) -> Result<Self, DecodeError> {
        let (mut value, mut shift) = (0, 0);
        loop {
            let next = byte(from)?;
            if shift == 63 && next > 1 {
                return Err(DecodeError::Malformed);
            }
            value |= u64::from(next & 0x7f) << shift;
            if next < 0x80 {
                return Ok(value);
            }
            shift += 7;
        }
    }
}

impl Field for usize {
    #[inline(always)]
    fn put(self, to: &mut Vec<u8>) {
        (self as u64).put(to);
    }

    #[inline(always)]
    fn get(from: &mut &[u8]) -> Result<Self, DecodeError> {
        u64::get(from)?.try_into().map_err(|_| DecodeError::Malformed)
    }
}

impl Field for bool {
    fn put(self, to: &mut Vec<u8>) {
        to.push(self.into());
    }

    fn get(from: &mut &[u8]) -> Result<Self, DecodeError> {
        byte(from)
            .and_then(|value| if value < 2 { Ok(value == 1) } else { Err(DecodeError::Malformed) })
    }
}

const CONFIRM: u8 = 1;
const EXTENDED: u8 = 2;

impl Field for Header {
    #[inline(always)]
    fn put(self, to: &mut Vec<u8>) {
        let extended = self.space != Space::USER;
        let mut fixed = [0; 9];
        fixed[0] = u8::from(self.confirm) * CONFIRM + u8::from(extended) * EXTENDED;
        fixed[1..].copy_from_slice(&self.tag.to_le_bytes());
        to.extend_from_slice(&fixed);
        self.len.put(to);
        if extended {
            u64::from(self.space.0).put(to);
            self.call.put(to);
        }
    }

    #[inline(always)]
    fn get(from: &mut &[u8]) -> Result<Self, DecodeError> {
        let (&[flags, tag @ ..], rest) = from.split_first_chunk::<9>().ok_or(DecodeError::Short)?;
        *from = rest;
        if flags > CONFIRM + EXTENDED {
            return Err(DecodeError::Malformed);
        }
        let len = Field::get(from)?;
        let (space, call) = match flags & EXTENDED {
            0 => (0, 0),
            _ => (u64::get(from)?, u64::get(from)?),
        };
        let space = Space(space.try_into().map_err(|_| DecodeError::Malformed)?);
        Ok(Self { tag: u64::from_le_bytes(tag), len, call, space, confirm: flags & CONFIRM != 0 })
    }
}

impl Field for Place {
    fn put(self, to: &mut Vec<u8>) {
        self.region.put(to);
        self.offset.put(to);
    }

    fn get(from: &mut &[u8]) -> Result<Self, DecodeError> {
        Ok(Self { region: Field::get(from)?, offset: Field::get(from)? })
    }
}

impl Field for Atomic {
    fn put(self, to: &mut Vec<u8>) {
        self.op.put(to);
        self.wide.put(to);
        self.value.put(to);
        self.expected.put(to);
    }

    fn get(from: &mut &[u8]) -> Result<Self, DecodeError> {
        let (op, wide) = (Field::get(from)?, Field::get(from)?);
        Ok(Self { op, wide, value: Field::get(from)?, expected: Field::get(from)? })
    }
}
