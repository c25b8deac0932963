//! The state kept for one endpoint.

use std::task::Waker;

use super::accessing::Accessing;
use super::closing::Closing;
use super::credit::{Budget, Credit};
use super::frame::Frame;
use super::locking::Claims;
use super::ops::Ops;
use super::reader::Reader;
use super::receiving::Receiving;
use super::sending::Sending;
use super::serving::{Regions, Serving};
use super::streams::Streams;
use crate::transport::{Outbox, Work};
use crate::{Config, Counters, Error};

/// The longest piece of a put or get, and the longest eager message.
pub(super) const LONGEST_PIECE: usize = 1 << 20;

/// What the hello and the link have settled.
#[derive(Clone, Debug)]
pub(crate) struct Terms {
    /// How errors name the peer.
    pub(crate) name: String,
    pub(crate) eager_limit: usize,
    pub(crate) piece_len: usize,
    pub(crate) placement: bool,
    /// The peer's limit.
    pub(crate) max_message_len: usize,
}

/// What the id of a piece of work stands for.
pub(super) enum WorkId {
    Send { charge: usize },
    Receive { seq: u64 },
    Access { serial: u64 },
}

impl From<u64> for WorkId {
    fn from(id: u64) -> Self {
        match id & 3 {
            0 => Self::Send { charge: (id >> 2) as usize },
            1 => Self::Receive { seq: id >> 2 },
            _ => Self::Access { serial: id >> 2 },
        }
    }
}

pub(crate) struct Peer {
    pub(super) terms: Terms,
    pub(crate) outbox: Outbox,
    /// Work for the link. It is submitted before the outbox is next written.
    pub(crate) work: Vec<(u64, Work)>,
    pub(crate) counters: Counters,
    pub(crate) driver: Waker,
    /// Whether the driver will run without a further wakeup.
    pub(crate) scheduled: bool,
    /// Whether any bytes came since the caller last cleared this.
    pub(crate) heard: bool,
    /// Whether any of those were payload.
    pub(crate) heard_payload: bool,
    /// The number of the application's handles.
    pub(crate) handles: u32,
    pub(super) reader: Reader,
    pub(super) sending: Sending,
    pub(super) receiving: Receiving,
    pub(super) credit: Credit,
    pub(super) accessing: Accessing,
    pub(super) serving: Serving,
    pub(super) claims: Claims,
    pub(super) streams: Streams,
    pub(super) closing: Closing,
}

impl Peer {
    pub(super) fn new(mut terms: Terms, config: &Config, budget: &mut Budget) -> Self {
        terms.piece_len = terms.piece_len.clamp(1, LONGEST_PIECE);
        terms.eager_limit = terms.eager_limit.min(LONGEST_PIECE);
        Self {
            terms,
            outbox: Outbox::default(),
            work: Vec::new(),
            counters: Counters::default(),
            driver: Waker::noop().clone(),
            scheduled: true,
            heard: true,
            heard_payload: false,
            handles: 0,
            reader: Reader::default(),
            sending: Sending::new(config),
            receiving: Receiving::default(),
            credit: Credit::new(config, budget),
            accessing: Accessing::default(),
            serving: Serving::default(),
            claims: Claims::default(),
            streams: Streams::default(),
            closing: Closing::default(),
        }
    }

    /// Makes sure that the driver runs.
    #[inline]
    pub(crate) fn kick(&mut self) {
        if !std::mem::replace(&mut self.scheduled, true) {
            self.driver.wake_by_ref();
        }
    }

    #[inline(always)]
    pub(super) fn emit(&mut self, frame: Frame) {
        frame.encode(self.outbox.tail());
    }

    /// Emits a frame from outside the driver, unless the link is gone.
    pub(super) fn post(&mut self, frame: Frame) {
        if !self.has_ended() {
            self.emit(frame);
            self.kick();
        }
    }

    pub(crate) fn max_message_len(&self) -> usize {
        self.terms.max_message_len
    }

    pub(crate) fn ping(&mut self) {
        self.post(Frame::Ping {});
    }

    pub(crate) fn pong(&mut self) {
        self.post(Frame::Pong {});
    }

    pub(super) fn submit(&mut self, id: WorkId, work: Work) {
        let id: u64 = match id {
            WorkId::Send { charge } => (charge as u64) << 2,
            WorkId::Receive { seq } => seq << 2 | 1,
            WorkId::Access { serial } => serial << 2 | 2,
        };
        self.work.push((id, work));
    }

    /// The same error, naming this peer.
    #[cold]
    pub(crate) fn blame(&self, error: &Error) -> Error {
        error.context(&self.terms.name)
    }

    #[inline]
    pub(super) fn has_bulk(&self) -> bool {
        self.sending.is_streaming() || self.serving.has_reply() || self.accessing.has_piece()
    }

    /// Gives pieces of payloads, replies and accesses their turns while the outbox is short, so that
    /// a small message never waits behind much. Returns whether more waits.
    #[inline]
    pub(super) fn pump_bulk(&mut self, ops: &mut Ops, regions: &Regions) -> bool {
        while self.has_bulk() {
            let messages_first: bool = self.sending.since_bulk == 0 && self.has_sendable_message();
            if messages_first
                || self.outbox.len() >= 2 * self.terms.piece_len
                || !self.sending.may_share(&self.outbox)
            {
                return true;
            }
            self.sending.since_bulk = 0;
            self.emit_reply(regions);
            self.emit_access(ops);
            self.emit_data(ops);
        }
        false
    }
}
