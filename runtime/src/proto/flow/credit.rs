//! What a receiver has promised one sender, and when it promises more.

use std::sync::Arc;

use super::budget::{Account, Budget, FLOOR_BYTES, FLOOR_HEADERS, HEADER_COST, Hold, WAITS_UP_TO};
use crate::wire::frame::{Frame, LONGEST_PIECE, Lane, Space};
use crate::{Config, Error, Result};

/// The most unread writes of byte streams that an endpoint holds. A sender lets any stream add to the first
/// half, and keeps the second for streams that have only a few, so that stalled ones stop no other.
pub(crate) const STREAM_HEADERS: usize = 1 << 18;

const WIDEST_HEADERS: u64 = 16_384;
const WIDEST_BYTES: u64 = 4 << 20;

/// The promises of one kind of credit.
struct Promises {
    promised: u64,
    /// What `promised` is topped up to. It doubles with use, so a quiet peer is promised little.
    target: u64,
    floor: u64,
    widest: u64,
    /// The most that may be promised and held together.
    limit: u64,
    /// The bytes of the worker's budget that one unit takes.
    cost: u64,
}

impl Promises {
    fn new(floor: u64, widest: u64, limit: usize, cost: u64) -> Self {
        let limit = limit as u64;
        let widest = widest.min(limit / 4).max(floor);
        Self { promised: floor, target: floor, floor, widest, limit, cost }
    }

    #[inline(always)]
    fn is_low(&self) -> bool {
        self.promised <= self.target / 2
    }

    /// What the promises take of the worker's budget.
    #[inline(always)]
    fn charge(&self) -> u64 {
        self.promised.saturating_sub(self.floor) * self.cost
    }

    /// `units` are promised.
    #[inline(always)]
    fn take(&mut self, units: u64, budget: &Budget) {
        budget.promised.subtract(units.min(self.promised.saturating_sub(self.floor)) * self.cost);
        self.promised -= units;
    }

    /// Returns the units granted, and sets `starved` if the worker's budget cut them.
    fn top_up(&mut self, held: u64, room: u64, budget: &Budget, starved: &mut bool) -> u64 {
        if !self.is_low() {
            return 0;
        }
        let taken = held + self.promised;
        let wanted = (self.target - self.promised).min(self.limit.saturating_sub(taken));
        let room = (room / self.cost).max(self.floor.saturating_sub(taken));
        *starved |= room < wanted;
        let mut granted = wanted.min(room);
        // Promises cannot be taken back, so peers that fall idle must not sit on the whole budget.
        if budget.promised.get() > budget.limit() / 2 {
            granted = granted.min(self.floor.saturating_sub(self.promised));
            self.target = self.floor;
        } else if self.promised + granted == self.target {
            self.target = (self.target * 2).min(self.widest);
        }
        let before = self.charge();
        self.promised += granted;
        budget.promised.add(self.charge() - before);
        granted
    }
}

/// The credit of one lane.
struct LaneCredit {
    headers: Promises,
    bytes: Promises,
    /// The lane's account, with the credit of the messages that have no holds of their own.
    held: Hold,
    /// What the sender was last told.
    full: bool,
    blocked: bool,
    /// Whether a short payload has been offered since headers were last granted, and whether the budget has had room
    /// to fetch one.
    has_short_offers: bool,
    has_prefetched: bool,
}

impl LaneCredit {
    fn new(header_limit: usize, byte_limit: usize, budget: Arc<Budget>) -> Self {
        let account = Account { budget, headers: Default::default(), bytes: Default::default() };
        Self {
            headers: Promises::new(FLOOR_HEADERS, WIDEST_HEADERS, header_limit, HEADER_COST),
            bytes: Promises::new(FLOOR_BYTES, WIDEST_BYTES, byte_limit, 1),
            held: Hold::empty(Arc::new(account)),
            full: false,
            blocked: false,
            has_short_offers: false,
            has_prefetched: false,
        }
    }

    /// What it has of the receive budget, promises included.
    fn bytes_taken(&self) -> u64 {
        self.held.account.bytes.get() + self.bytes.charge()
    }

    fn share(&self) -> u64 {
        self.held.account.headers.get() * HEADER_COST + self.headers.charge() + self.bytes_taken()
    }

    #[inline(always)]
    fn is_low(&self) -> bool {
        self.headers.is_low() || self.bytes.is_low()
    }

    #[inline(always)]
    fn covers(&self, messages: u64, eager: usize) -> bool {
        self.headers.promised >= messages && self.bytes.promised >= eager as u64
    }

    /// Takes credit that it [covers](Self::covers), and returns whether that leaves it low.
    #[inline(always)]
    fn take(&mut self, messages: u64, eager: usize) -> bool {
        let budget = &*self.held.account.budget;
        self.headers.take(messages, budget);
        if eager > 0 {
            self.bytes.take(eager as u64, budget);
        }
        self.headers.is_low() || eager > 0 && self.bytes.is_low()
    }

    #[inline(always)]
    fn spend(&mut self, messages: u64, eager: usize) -> Result<bool> {
        match self.covers(messages, eager) {
            true => Ok(self.take(messages, eager)),
            false => Err(Error::protocol("a message without credit")),
        }
    }
}

/// One sender's credit, as its receiver sees it. The lanes share the receive budget, since a lane without
/// bytes still goes on by offers. Each has its own budget of headers.
pub(crate) struct Credit {
    /// Those of messages, requests and byte streams.
    lanes: [LaneCredit; 3],
    has_lanes: bool,
    receive_budget: u64,
    /// Whether any lane is low.
    low: bool,
}

impl Credit {
    pub(crate) fn new(config: &Config, has_lanes: bool, budget: Arc<Budget>) -> Self {
        let header_limits = [config.header_budget(), config.header_budget(), STREAM_HEADERS];
        let lane = |headers| LaneCredit::new(headers, config.receive_budget(), budget.clone());
        let receive_budget = config.receive_budget() as u64;
        Self { lanes: header_limits.map(lane), has_lanes, receive_budget, low: false }
    }

    /// The lane that a message in `space` draws on, unless it needs no credit.
    #[inline(always)]
    fn lane(&mut self, space: Space) -> Option<&mut LaneCredit> {
        let lane = if self.has_lanes { Lane::of(space) } else { Lane::Messages };
        self.lanes.get_mut(lane as usize)
    }

    fn budget(&self) -> &Budget {
        &self.lanes[0].held.account.budget
    }

    /// The credit of the sender's messages in its in-order queue.
    #[inline(always)]
    pub(crate) fn in_order(&mut self) -> &mut Hold {
        &mut self.lanes[Lane::Messages as usize].held
    }

    /// The bytes of the worker's budget that this sender has.
    pub(crate) fn share(&self) -> u64 {
        self.lanes.iter().map(LaneCredit::share).sum()
    }

    /// The number of unmatched messages.
    #[cfg(test)]
    pub(crate) fn held_headers(&self) -> u64 {
        self.lanes.iter().map(|lane| lane.held.account.headers.get()).sum()
    }

    /// Takes the credit for a message that came with `eager` bytes.
    #[inline(always)]
    pub(crate) fn spend(&mut self, space: Space, eager: usize) -> Result<()> {
        let Some(lane) = self.lane(space) else {
            let fits = eager <= LONGEST_PIECE;
            return if fits { Ok(()) } else { Err(Error::protocol("a long reply, unasked")) };
        };
        self.low |= lane.spend(1, eager)?;
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn messages_promised(&self) -> u64 {
        self.lanes[Lane::Messages as usize].headers.promised
    }

    /// Whether the sender has the credit for one of the user's messages with `eager` bytes.
    #[inline(always)]
    pub(crate) fn covers_message(&self, eager: usize) -> bool {
        self.lanes[Lane::Messages as usize].covers(1, eager)
    }

    /// Takes that credit.
    #[inline(always)]
    pub(crate) fn spend_on_message(&mut self, eager: usize) {
        self.low |= self.lanes[Lane::Messages as usize].take(1, eager);
    }

    /// Takes the credit for tiny messages, and holds it for the in-order queue.
    #[inline(always)]
    pub(crate) fn spend_on_tiny(&mut self, count: u64) -> Result<()> {
        let lane = &mut self.lanes[Lane::Messages as usize];
        lane.held.grow(count, 0);
        self.low |= lane.spend(count, 0)?;
        Ok(())
    }

    /// The credit of one unmatched message, with a buffer of `buffer_len` bytes unless that is zero.
    pub(crate) fn hold(&mut self, space: Space, buffer_len: usize) -> Hold {
        let held = &mut self.lane(space).expect("a reply never waits unmatched").held;
        held.add_message(buffer_len);
        held.split_message(buffer_len)
    }

    /// Whether a payload of `len` bytes could ever be fetched before it is matched.
    pub(crate) fn could_hold(&self, len: usize) -> bool {
        len as u64 <= self.receive_budget
    }

    /// Whether it can be fetched now. Sets `starved` if only the worker's budget is in the way.
    pub(crate) fn can_hold(&self, len: usize, starved: &mut bool) -> bool {
        let held = self.lanes.iter().map(|lane| lane.held.account.bytes.get());
        let after = held.sum::<u64>() + len as u64;
        let shared = after <= FLOOR_BYTES || len as u64 <= self.budget().room(self.share());
        *starved |= after <= self.receive_budget && !shared;
        after <= self.receive_budget && shared
    }

    /// Takes note that a payload of `len` bytes was offered although it was short enough to be eager.
    pub(crate) fn widen_for(&mut self, space: Space, len: usize) {
        let Some(lane) = self.lane(space) else { return };
        lane.has_short_offers |= len as u64 <= WAITS_UP_TO;
        lane.bytes.target = lane.bytes.target.max(4 * len as u64).min(lane.bytes.widest);
        self.low |= lane.is_low();
    }

    /// Takes note that a payload is fetched before it is matched.
    pub(crate) fn on_prefetch(&mut self, space: Space) {
        self.lane(space).into_iter().for_each(|lane| lane.has_prefetched = true);
    }

    /// Whether the sender may be waiting for `top_up`.
    #[inline(always)]
    pub(crate) fn is_low(&self) -> bool {
        self.low
    }

    /// Whether the sender can send no further message of some lane until one is matched.
    pub(crate) fn is_spent(&self) -> bool {
        self.lanes.iter().any(|lane| lane.headers.promised == 0)
    }

    /// Promises more, and emits the frames that say so.
    pub(crate) fn top_up(&mut self, starved: &mut bool, mut emit: impl FnMut(Frame)) {
        for (index, name) in Lane::ALL.into_iter().enumerate().take(self.lanes.len()) {
            if !self.lanes[index].is_low() {
                continue;
            }
            let bytes_taken: u64 = self.lanes.iter().map(LaneCredit::bytes_taken).sum();
            let (share, lane) = (self.share(), &mut self.lanes[index]);
            let (others, bytes_of_others) =
                (share - lane.share(), bytes_taken - lane.bytes_taken());
            lane.bytes.limit = self.receive_budget.saturating_sub(bytes_of_others).max(FLOOR_BYTES);

            // Short payloads are offered only while the budget is full, and cost many times more that way. A sender that
            // could go on offering would keep it full, so it gets few headers while the application is making room.
            if lane.has_short_offers && lane.has_prefetched {
                lane.headers.target = lane.headers.floor;
            }
            let Account { budget, headers, bytes } = &*lane.held.account;
            let headers = lane.headers.top_up(headers.get(), budget.room(share), budget, starved);
            if headers > 0 {
                (lane.has_short_offers, lane.has_prefetched) = (false, false);
            }
            let room = budget.room(others + lane.share());
            let bytes = lane.bytes.top_up(bytes.get(), room, budget, starved);

            let full = lane.bytes.promised < WAITS_UP_TO;
            let blocked = self.has_lanes && lane.headers.promised == 0;
            if headers > 0 || bytes > 0 || (full, blocked) != (lane.full, lane.blocked) {
                (lane.full, lane.blocked) = (full, blocked);
                emit(match self.has_lanes {
                    true => Frame::LaneCredit { lane: name, headers, bytes, full, blocked },
                    false => Frame::Credit { headers, bytes, full },
                });
            }
        }
        self.low = self.lanes.iter().any(LaneCredit::is_low);
    }

    /// Takes back all promises, once the sender is gone.
    pub(crate) fn end(&mut self) {
        for LaneCredit { headers, bytes, held, .. } in &mut self.lanes {
            for window in [headers, bytes] {
                held.account.budget.promised.subtract(window.charge());
                held.account.budget.freed.add(window.charge());
                window.promised = 0;
            }
        }
    }
}
