//! The outgoing stream: numbered segments, kept until the peer has delivered them.

use std::collections::{BTreeSet, VecDeque};

use bytes::{Bytes, BytesMut};

use super::subflow::{Subflow, emptiest, lead};
use super::window::SEGMENTS;
use crate::transport::{Outbox, Span};
use crate::wire::rails::{MOST_UNACKNOWLEDGED, RailId, Record, SEGMENT_COST};
use crate::{Error, Result};

/// From this length on, a payload is kept by reference, and bytes go to any rail.
const LONG: usize = 8 << 10;
/// The peer holds a segment that comes early, and a slow rail is silent while it carries one.
const LONGEST_SEGMENT: usize = 256 << 10;

struct Segment {
    span: Span,
    /// Whether it takes a share of a window, or holds the application's memory.
    urgent: bool,
    rail: RailId,
}

pub(super) struct Sender {
    kept: VecDeque<Segment>,
    /// The number of the first of those.
    delivered: u64,
    /// What they cost, and may.
    cost: usize,
    limit: usize,
    /// The numbers of those whose rail was lost.
    orphans: BTreeSet<u64>,
    /// What is left of a payload that has been taken out of the outbox.
    rest: Option<Span>,
    copies: BytesMut,
    pub(super) bytes_resent: u64,
}

impl Sender {
    pub(super) fn new(send_budget: usize) -> Self {
        Self {
            kept: VecDeque::new(),
            delivered: 0,
            cost: 0,
            limit: send_budget.min(MOST_UNACKNOWLEDGED),
            orphans: BTreeSet::new(),
            rest: None,
            copies: BytesMut::new(),
            bytes_resent: 0,
        }
    }

    /// Whether every byte that it has taken is on a live rail.
    pub(super) fn is_sent(&self) -> bool {
        self.rest.is_none() && self.orphans.is_empty()
    }

    /// Whether the peer has delivered every segment.
    pub(super) fn is_delivered(&self) -> bool {
        self.kept.is_empty()
    }

    /// Whether the peer has yet to deliver a segment that went on `subflow`.
    #[inline]
    pub(super) fn waits_for(&self, subflow: &Subflow) -> bool {
        subflow.segments_end > self.delivered
    }

    /// Sends as much as there is room for. `received` is what this side has delivered of the peer's.
    #[inline]
    pub(super) fn send(&mut self, outbox: &mut Outbox, subflows: &mut [Subflow], received: u64) {
        if !self.orphans.is_empty() {
            self.resend(subflows, received);
        }
        // Each rail may need an empty segment first.
        let reserve = SEGMENT_COST * subflows.len();
        while (self.rest.is_some() || !outbox.is_empty()) && self.cost + reserve + LONG < self.limit
        {
            if self.rest.is_none() && outbox.len() >= LONG {
                self.rest = outbox.take_span(LONG);
            }
            let waiting =
                self.rest.as_ref().map_or_else(|| outbox.len_before_span(LONG), Span::len);
            let urgent = self.rest.is_some() || waiting >= LONG;
            let at = match urgent {
                true => emptiest(subflows, SEGMENTS, |it| {
                    it.windows[SEGMENTS].has_room() && !it.is_backed_up()
                }),
                false => lead(subflows).filter(|&at| !subflows[at].is_backed_up()),
            };
            let Some(at) = at else { return };
            let len = match urgent {
                true => {
                    waiting.min(subflows[at].windows[SEGMENTS].piece_len()).min(LONGEST_SEGMENT)
                }
                false => waiting,
            };
            let span = self.cut(outbox, len.min(self.limit - self.cost - reserve));
            self.fence_writes(subflows, at, received);
            self.push(span, urgent, &mut subflows[at], received);
        }
    }

    #[inline]
    fn cut(&mut self, outbox: &mut Outbox, len: usize) -> Span {
        match self.rest.take() {
            Some(rest) if rest.len() == len => rest,
            Some(rest) => self.rest.insert(rest).split_to(len),
            // The shared buffer would stay as large as its longest segment.
            None if len >= LONG => {
                let mut copy = vec![0; len];
                outbox.copy_to(&mut copy);
                Bytes::from(copy).into()
            }
            None => {
                self.copies.resize(len, 0);
                outbox.copy_to(&mut self.copies);
                self.copies.split().freeze().into()
            }
        }
    }

    /// A device orders its writes only before what it delivers itself. An empty segment through it keeps
    /// later ones on other rails from being read first.
    #[inline]
    fn fence_writes(&mut self, subflows: &mut [Subflow], next: usize, received: u64) {
        for (at, subflow) in subflows.iter_mut().enumerate() {
            if std::mem::take(&mut subflow.has_written) && at != next {
                self.push(Bytes::new().into(), false, subflow, received);
            }
        }
    }

    #[inline]
    fn push(&mut self, span: Span, urgent: bool, subflow: &mut Subflow, received: u64) {
        let segment = Segment { span, urgent, rail: subflow.id };
        emit(&segment, self.delivered + self.kept.len() as u64, subflow, received);
        self.cost += segment.span.len() + SEGMENT_COST;
        debug_assert!(self.cost <= self.limit);
        self.kept.push_back(segment);
    }

    #[cold]
    fn resend(&mut self, subflows: &mut [Subflow], received: u64) {
        while let Some(at) = emptiest(subflows, SEGMENTS, |_| true)
            && let Some(number) = self.orphans.pop_first()
        {
            let Some(place) = number.checked_sub(self.delivered) else { continue };
            let segment = &mut self.kept[place as usize];
            segment.rail = subflows[at].id;
            self.bytes_resent += segment.span.len() as u64;
            emit(segment, number, &mut subflows[at], received);
        }
    }

    /// The peer has delivered `count` segments. An older count may come late, on another rail.
    #[inline]
    pub(super) fn on_delivered(&mut self, count: u64) -> Result<()> {
        while self.delivered < count {
            let unsent = || Error::protocol("an acknowledgement of what was not sent");
            self.cost -= self.kept.pop_front().ok_or_else(unsent)?.span.len() + SEGMENT_COST;
            self.delivered += 1;
        }
        Ok(())
    }

    pub(super) fn on_lost(&mut self, rail: RailId) {
        let lost = (self.delivered..).zip(&self.kept).filter(|(_, segment)| segment.rail == rail);
        self.orphans.extend(lost.map(|(number, _)| number));
    }

    /// Swaps what it keeps of `region` for copies.
    pub(super) fn detach(&mut self, region: &Span) {
        let spans = self.kept.iter_mut().map(|segment| &mut segment.span).chain(&mut self.rest);
        for span in spans.filter(|span| span.shares_owner(region)) {
            *span = span.copied();
        }
    }
}

#[inline]
fn emit(segment: &Segment, number: u64, subflow: &mut Subflow, delivered: u64) {
    let (len, urgent) = (segment.span.len(), segment.urgent);
    subflow.emit(Record::Segment { number, len, delivered, urgent });
    if urgent {
        subflow.outbox.push(segment.span.clone());
        subflow.urgent_sent.push_back(subflow.windows[SEGMENTS].take(len));
    } else {
        segment.span.append_to(subflow.outbox.tail());
    }
    subflow.segments_end = subflow.segments_end.max(number + 1);
    subflow.bytes += len as u64;
}
