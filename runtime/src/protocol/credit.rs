//! How much a receiver lets each sender send.
//!
//! Every message takes one header credit, and an eager payload takes byte credit too. Credit is
//! *promised* until it is used, and *held* from then until a receive matches the message.

use super::PeerId;
use super::frame::Frame;
use crate::{Config, Error, Result};

/// What every sender starts with, and can count on whatever other peers hold.
pub(super) const FLOOR_HEADERS: u64 = 64;
pub(super) const FLOOR_BYTES: u64 = 64 << 10;
/// A payload up to this long waits for byte credit unless the receiver is full. A longer one is
/// offered instead, since that costs it little.
pub(super) const WAITS_UP_TO: u64 = FLOOR_BYTES / 2;
/// What a waiting message costs in tables.
const HEADER_COST: u64 = 192;
/// What a payload's buffer costs beyond its bytes.
const BUFFER_COST: u64 = 256;
const WIDEST_HEADERS: u64 = 16_384;
const WIDEST_BYTES: u64 = 4 << 20;

/// The memory that all endpoints of a worker share, in bytes.
pub(super) struct Budget {
    pub(super) limit: u64,
    held: u64,
    promised: u64,
    /// The peers that wait for others to free some.
    pub(super) starved: Vec<PeerId>,
    freed: u64,
}

impl Budget {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            limit: config.worker_budget() as u64,
            held: 0,
            promised: 0,
            starved: Vec::new(),
            freed: 0,
        }
    }

    /// How much more a peer may have: as much as leaves free what it then has. Many flooding peers
    /// so come to equal shares, and some is always left.
    fn room(&self, has: u64) -> u64 {
        self.limit.saturating_sub(self.held + self.promised + has) / 2
    }

    /// Whether enough has come free to be worth waking the starved.
    #[inline]
    pub(super) fn has_eased(&mut self) -> bool {
        let eased: bool =
            !self.starved.is_empty() && (self.freed >= self.limit / 64 || self.held == 0);
        if eased {
            self.freed = 0;
        }
        eased
    }

    #[cfg(any(test, fuzzing))]
    pub(super) fn in_use(&self) -> u64 {
        self.held + self.promised
    }
}

struct Window {
    promised: u64,
    held: u64,
    /// What `promised` is topped up to. It doubles with use, so a quiet peer is promised little.
    target: u64,
    floor: u64,
    widest: u64,
    limit: u64,
    /// The bytes of the worker's budget that one unit takes.
    cost: u64,
}

impl Window {
    fn new(floor: u64, widest: u64, limit: usize, cost: u64) -> Self {
        let limit: u64 = limit as u64;
        Self {
            promised: floor,
            held: 0,
            target: floor,
            floor,
            widest: widest.min(limit / 4).max(floor),
            limit,
            cost,
        }
    }

    #[inline]
    fn is_low(&self) -> bool {
        self.promised <= self.target / 2
    }

    #[inline]
    fn spend(&mut self, units: u64, budget: &mut Budget) -> Result<()> {
        let left: Option<u64> = self.promised.checked_sub(units);
        self.promised = left.ok_or_else(|| Error::protocol("a message without credit"))?;
        budget.promised -= units * self.cost;
        Ok(())
    }

    /// Returns the units granted, and sets `starved` if the worker's budget cut them.
    fn top_up(&mut self, has: u64, budget: &mut Budget, starved: &mut bool) -> u64 {
        if !self.is_low() {
            return 0;
        }
        let taken: u64 = self.held + self.promised;
        let wanted: u64 = (self.target - self.promised).min(self.limit.saturating_sub(taken));
        let room: u64 = (budget.room(has) / self.cost).max(self.floor.saturating_sub(taken));
        *starved |= room < wanted;
        let mut granted: u64 = wanted.min(room);
        // Promises cannot be taken back, so idle peers must not sit on the whole budget.
        if budget.promised > budget.limit / 2 {
            granted = granted.min(self.floor.saturating_sub(self.promised));
            self.target = self.floor;
        } else if self.promised + granted == self.target {
            self.target = (self.target * 2).min(self.widest);
        }
        self.promised += granted;
        budget.promised += granted * self.cost;
        granted
    }
}

/// One sender's credit, as its receiver sees it.
pub(super) struct Credit {
    headers: Window,
    bytes: Window,
    /// What the sender was last told.
    full: bool,
    pub(super) starved: bool,
}

impl Credit {
    pub(super) fn new(config: &Config, budget: &mut Budget) -> Self {
        budget.promised += FLOOR_HEADERS * HEADER_COST + FLOOR_BYTES;
        Self {
            headers: Window::new(
                FLOOR_HEADERS,
                WIDEST_HEADERS,
                config.header_budget(),
                HEADER_COST,
            ),
            bytes: Window::new(FLOOR_BYTES, WIDEST_BYTES, config.receive_budget(), 1),
            full: false,
            starved: false,
        }
    }

    /// The bytes of the worker's budget that this peer has.
    pub(super) fn share(&self) -> u64 {
        (self.headers.held + self.headers.promised) * HEADER_COST
            + self.bytes.held
            + self.bytes.promised
    }

    /// The number of unmatched messages.
    #[inline]
    pub(super) fn waiting(&self) -> u64 {
        self.headers.held
    }

    /// Takes the credit for a message that came with `eager` bytes.
    #[inline]
    pub(super) fn spend(&mut self, eager: usize, budget: &mut Budget) -> Result<()> {
        self.headers.spend(1, budget)?;
        self.bytes.spend(eager as u64, budget)
    }

    /// Counts `headers` unmatched messages, and a buffer of `len` bytes unless that is zero.
    #[inline]
    pub(super) fn hold(&mut self, headers: u64, len: usize, budget: &mut Budget) {
        self.headers.held += headers;
        self.bytes.held += charge(len);
        budget.held += headers * HEADER_COST + charge(len);
    }

    /// Undoes `hold` for one message.
    #[inline]
    pub(super) fn release(&mut self, len: usize, budget: &mut Budget) {
        self.headers.held -= 1;
        self.bytes.held -= charge(len);
        budget.held -= HEADER_COST + charge(len);
        budget.freed += HEADER_COST + charge(len);
    }

    /// Whether a payload of `len` bytes could ever be fetched before it is matched.
    pub(super) fn could_hold(&self, len: usize) -> bool {
        len as u64 <= self.bytes.limit
    }

    /// Whether it can be fetched now. Sets `starved` if only the worker's budget is in the way.
    pub(super) fn can_hold(&self, len: usize, budget: &Budget, starved: &mut bool) -> bool {
        let after: u64 = self.bytes.held + len as u64;
        let shared: bool = after <= FLOOR_BYTES || len as u64 <= budget.room(self.share());
        *starved |= after <= self.bytes.limit && !shared;
        after <= self.bytes.limit && shared
    }

    /// Notes that a payload of `len` bytes was offered although it was short enough to be eager.
    pub(super) fn widen_for(&mut self, len: usize) {
        self.bytes.target = self.bytes.target.max(4 * len as u64).min(self.bytes.widest);
    }

    /// Whether the sender may be waiting for `top_up`.
    #[inline]
    pub(super) fn is_low(&self) -> bool {
        self.headers.is_low() || self.bytes.is_low()
    }

    /// Whether the sender can send no further message until one is matched.
    pub(super) fn is_spent(&self) -> bool {
        self.headers.promised == 0
    }

    pub(super) fn top_up(&mut self, budget: &mut Budget, starved: &mut bool) -> Option<Frame> {
        let headers: u64 = self.headers.top_up(self.share(), budget, starved);
        let bytes: u64 = self.bytes.top_up(self.share(), budget, starved);
        let full: bool = self.bytes.promised < WAITS_UP_TO;
        let changed: bool = std::mem::replace(&mut self.full, full) != full;
        (changed || headers > 0 || bytes > 0).then_some(Frame::Credit { headers, bytes, full })
    }

    /// Takes back all promises, once the sender is gone.
    pub(super) fn end(&mut self, budget: &mut Budget) {
        for window in [&mut self.headers, &mut self.bytes] {
            budget.promised -= window.promised * window.cost;
            budget.freed += window.promised * window.cost;
            window.promised = 0;
        }
    }
}

#[inline]
fn charge(len: usize) -> u64 {
    if len == 0 { 0 } else { len as u64 + BUFFER_COST }
}
