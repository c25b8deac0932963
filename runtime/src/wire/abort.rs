//! The reason that a side gives when it aborts: an `Abort` frame and its text.

use super::frame::Frame;
use crate::error::printable;
use crate::{Error, ErrorKind};

/// A longer reason is cut.
pub(crate) const LONGEST_REASON: usize = 1024;

/// As much of `reason` as is sent.
pub(crate) fn cut(reason: &str) -> &[u8] {
    &reason.as_bytes()[..reason.len().min(LONGEST_REASON)]
}

pub(crate) fn encode(reason: &str, to: &mut Vec<u8>) {
    let text = cut(reason);
    Frame::Abort { len: text.len() }.encode(to);
    to.extend_from_slice(text);
}

/// The error that ends the connection, given the frame's `len` and the bytes behind it. `None` until
/// the text is all there.
pub(crate) fn decode(len: usize, rest: &[u8]) -> Option<Error> {
    if len > LONGEST_REASON {
        return Some(Error::protocol("a reason that is too long"));
    }
    let reason = printable(rest.get(..len)?);
    Some(Error::new(ErrorKind::PeerLost, format!("the peer aborted: {reason}")))
}
