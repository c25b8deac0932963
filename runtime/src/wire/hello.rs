//! The hello, and the feature bits with which a release adds to wire version 1.

use bytes::{Buf, BufMut};

use crate::error::printable;
use crate::{Error, RailCount, Result};

pub(crate) const MAGIC: &[u8; 8] = b"tagwire\0";
pub(crate) const VERSION: u16 = 1;

/// The kinds of note that two sides swap before they have a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Note {
    Hello = 1,
    Setup = 2,
    Ready = 3,
    Failed = 4,
}

/// Additions to wire version 1. One is used only when both hellos have its bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Features(pub(crate) u64);

impl Features {
    /// A hello can refuse the connection, with a reason.
    pub(crate) const REFUSAL: Self = Self(1);
    /// A side that is closing still answers the calls that it has received.
    pub(crate) const LATE_REPLIES: Self = Self(2);
    /// Byte streams are numbered from the sender's oldest open one, so that a tag can be forgotten.
    pub(crate) const RELATIVE_STREAMS: Self = Self(4);
    /// A side that aborts says why.
    pub(crate) const ABORT: Self = Self(8);
    /// One put or get can name several ranges.
    pub(crate) const BLOCKS: Self = Self(16);
    /// Requests and byte streams have credit of their own, and replies need none.
    pub(crate) const LANES: Self = Self(32);
    /// An endpoint can run over several links.
    pub(crate) const RAILS: Self = Self(64);
    /// A sender can ask how far its stream has been read.
    pub(crate) const MARKS: Self = Self(128);
    /// All that this release has.
    pub(crate) const SUPPORTED: Self = Self(2 * Self::MARKS.0 - 1);

    pub(crate) fn shared_with(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    #[inline]
    pub(crate) fn has(self, feature: Self) -> bool {
        self.shared_with(feature) == feature
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Hello {
    /// The id that the sender's keys carry.
    pub(crate) context: u64,
    pub(crate) max_message_len: usize,
    /// Best first.
    pub(crate) transports: Vec<String>,
    pub(crate) features: Features,
    /// Why the sender has no room for this connection.
    pub(crate) refusal: Option<String>,
    pub(crate) rails: RailCount,
}

impl Hello {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut body = Vec::new();
        body.put_u64_le(self.context);
        body.put_u64_le(self.max_message_len as u64);
        body.put_u8(self.transports.len() as u8);
        for name in &self.transports {
            body.put_u8(name.len() as u8);
            body.put_slice(name.as_bytes());
        }
        body.put_u64_le(self.features.0);
        if self.features.has(Features::REFUSAL) {
            let reason = self.refusal.as_deref().unwrap_or_default();
            body.put_u16_le(reason.len() as u16);
            body.put_slice(reason.as_bytes());
        }
        if self.features.has(Features::RAILS) {
            body.put_u8(match self.rails {
                RailCount::Auto => 0,
                RailCount::Exactly(count) => count,
                RailCount::All => u8::MAX,
            });
        }
        body
    }

    /// Bytes past the known fields are ignored, so that a later release can add some.
    pub(crate) fn decode(mut body: &[u8]) -> Result<Self> {
        let mut fields = || {
            let context = body.try_get_u64_le().ok()?;
            let max_message_len = body.try_get_u64_le().ok()?.min(1 << 46) as usize;
            let count = body.try_get_u8().ok()?;
            let name = |_| {
                let len = usize::from(body.try_get_u8().ok()?);
                body.split_off(..len).map(printable)
            };
            let transports = (0..count).map(name).collect::<Option<_>>()?;
            // The first release's hello ends here.
            let features = Features(body.try_get_u64_le().unwrap_or(0));
            let mut refusal = None;
            if features.has(Features::REFUSAL) {
                let len = usize::from(body.try_get_u16_le().ok()?);
                refusal = Some(printable(body.split_off(..len)?)).filter(|text| !text.is_empty());
            }
            let rails = match body.first().filter(|_| features.has(Features::RAILS)) {
                None | Some(0) => RailCount::Auto,
                Some(&u8::MAX) => RailCount::All,
                Some(&count) => RailCount::Exactly(count.min(RailCount::MOST)),
            };
            Some(Self { context, max_message_len, transports, features, refusal, rails })
        };
        fields().ok_or_else(|| Error::protocol("a hello that is cut short"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST_RELEASE: &[u8] = b"\x07\0\0\0\0\0\0\0\0\x04\0\0\0\0\0\0\x01\x03tcp";

    fn hello(features: Features, refusal: Option<&str>) -> Hello {
        let (transports, refusal) = (vec!["tcp".into()], refusal.map(Into::into));
        Hello {
            context: 7,
            max_message_len: 1024,
            transports,
            features,
            refusal,
            rails: RailCount::Auto,
        }
    }

    #[test]
    fn the_first_releases_hello_has_no_features_and_is_a_prefix_of_ours() {
        assert_eq!(Hello::decode(FIRST_RELEASE).unwrap(), hello(Features(0), None));
        let ours = Hello { rails: RailCount::All, ..hello(Features::SUPPORTED, Some("full")) };
        assert!(ours.encode().starts_with(FIRST_RELEASE));
        assert_eq!(Hello::decode(&ours.encode()).unwrap(), ours);
    }

    #[test]
    fn unknown_features_and_their_fields_are_ignored() {
        let later = [&hello(Features(u64::MAX), None).encode()[..], b"more fields"].concat();
        let features = Hello::decode(&later).unwrap().features;
        assert_eq!(Features::SUPPORTED.shared_with(features), Features::SUPPORTED);
    }
}
