//! A sender's credit, and the choice between eager and rendezvous that follows from it.

use super::budget::{FLOOR_BYTES, FLOOR_HEADERS, WAITS_UP_TO};
use crate::wire::frame::TINY;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SendProtocol {
    /// The payload follows its header.
    Eager,
    /// The payload is offered, and moves when the receiver asks for it.
    Rendezvous,
}

pub(crate) struct Allowance {
    eager_limit: usize,
    headers: u64,
    bytes: u64,
    /// Whether the receiver has said that no byte credit is coming soon.
    receiver_is_full: bool,
    /// Whether it has said so of header credit.
    pub(crate) is_blocked: bool,
}

impl Allowance {
    pub(crate) fn new(eager_limit: usize) -> Self {
        let (headers, bytes) = (FLOOR_HEADERS, FLOOR_BYTES);
        Self { eager_limit, headers, bytes, receiver_is_full: false, is_blocked: false }
    }

    /// For a lane that needs no credit.
    pub(crate) fn unlimited(eager_limit: usize) -> Self {
        Self { headers: u64::MAX, bytes: u64::MAX, ..Self::new(eager_limit) }
    }

    /// How a message of `len` bytes can leave now, or `None` if it waits for credit.
    #[inline(always)]
    pub(crate) fn protocol(&self, len: usize) -> Option<SendProtocol> {
        if self.headers == 0 {
            None
        } else if len <= TINY || len <= self.eager_limit && len as u64 <= self.bytes {
            Some(SendProtocol::Eager)
        } else {
            let waits = len <= self.eager_limit && len as u64 <= WAITS_UP_TO;
            (!waits || self.receiver_is_full).then_some(SendProtocol::Rendezvous)
        }
    }

    #[inline(always)]
    pub(crate) fn spend(&mut self, protocol: SendProtocol, len: usize) {
        debug_assert_eq!(self.protocol(len), Some(protocol));
        self.headers -= 1;
        if protocol == SendProtocol::Eager && len > TINY {
            self.bytes -= len as u64;
        }
    }

    /// How many tiny messages can leave now.
    pub(crate) fn headers(&self) -> u64 {
        self.headers
    }

    pub(crate) fn spend_on_tiny(&mut self, count: u64) {
        self.headers -= count;
    }

    pub(crate) fn on_credit(&mut self, headers: u64, bytes: u64, full: bool) {
        self.headers = self.headers.saturating_add(headers);
        self.bytes = self.bytes.saturating_add(bytes);
        self.receiver_is_full = full;
    }
}
