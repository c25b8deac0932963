//! Reads the rails, and acts on their records.

use std::task::Waker;

use tokio::time::Instant;

use super::state::Rails;
use super::subflow::Body;
use super::window::SEGMENTS;
use crate::transport::Inbox;
use crate::wire::abort;
use crate::wire::rails::{MOST_FETCHES, MOST_UNACKNOWLEDGED, RailId, Record};
use crate::{Error, ErrorKind, Result};

/// The most steps of one read that delivers nothing, before other links have a turn.
const MOST_STEPS: usize = 256;

/// How a step on one rail ended.
enum Step {
    Idle,
    Moved,
    /// The rail's link has ended.
    Ended(Error),
}

impl Rails {
    /// Reads until bytes have been delivered or every rail is idle. An error ends the endpoint.
    #[inline]
    pub(super) fn read(&mut self, waker: &Waker, inbox: &mut Inbox<'_>) -> Result<()> {
        let (before, mut idle) = (inbox.filled(), 0);
        for _ in 0..MOST_STEPS {
            self.receiver.deliver(inbox)?;
            let count = self.subflows.len();
            if self.failure.is_some() || idle >= count || inbox.room() == 0 {
                return Ok(());
            }
            let at = if self.turn < count { self.turn } else { 0 };
            if inbox.filled() > before && !self.subflows[at].has_unread() {
                self.turn = at + 1;
                return Ok(());
            }
            let step = match self.subflows[at].may_read {
                true => self.step(at, waker, inbox)?,
                false => Step::Idle,
            };
            (self.turn, idle) = match step {
                Step::Idle => (at + 1, idle + 1),
                Step::Moved => (at, 0),
                Step::Ended(cause) => {
                    self.on_link_ended(at, cause);
                    (at, 0)
                }
            };
        }
        self.turn += 1;
        waker.wake_by_ref();
        Ok(())
    }

    #[inline]
    fn step(&mut self, at: usize, waker: &Waker, inbox: &mut Inbox<'_>) -> Result<Step> {
        let subflow = &mut self.subflows[at];
        if let Some(body) = subflow.body.take() {
            return self.read_body(at, body, waker, inbox);
        }
        if !subflow.has_unread() {
            match subflow.read_ahead(waker) {
                Ok(true) => {}
                outcome => return Ok(outcome.map_or_else(Step::Ended, |_| Step::Idle)),
            }
        }
        let Some(record) = subflow.next_record()? else {
            let moved = |any| if any { Step::Moved } else { Step::Idle };
            return Ok(subflow.read_ahead(waker).map_or_else(Step::Ended, moved));
        };
        if !subflow.is_proven {
            self.on_proven(at);
        }
        let (missing, mut is_direct) = (record.body_len(), false);
        if let Record::Segment { number, delivered, .. } = record {
            self.sender.on_delivered(delivered)?;
            is_direct = self.receiver.expects(number);
        }
        let bytes = (!is_direct).then(|| vec![0; missing]);
        self.read_body(at, Body { record, missing, bytes }, waker, inbox)
    }

    #[inline]
    fn read_body(
        &mut self,
        at: usize,
        mut body: Body,
        waker: &Waker,
        inbox: &mut Inbox<'_>,
    ) -> Result<Step> {
        let subflow = &mut self.subflows[at];
        let read = match &mut body.bytes {
            _ if body.missing == 0 => Ok(0),
            None => subflow.read_body(waker, inbox, body.missing),
            Some(bytes) => {
                let filled = bytes.len() - body.missing;
                subflow.read_body(waker, &mut Inbox::new(&mut bytes[filled..]), body.missing)
            }
        };
        let count = match read {
            Ok(count) => count,
            Err(cause) => return Ok(Step::Ended(cause)),
        };
        body.missing -= count;
        if let (Record::Segment { number, .. }, None) = (body.record, &body.bytes) {
            self.receiver.advance(number, count, body.missing == 0)?;
        }
        if body.missing > 0 {
            subflow.body = Some(body);
            return Ok(if count > 0 { Step::Moved } else { Step::Idle });
        }
        match (body.record, body.bytes) {
            (Record::Segment { number, len, urgent, .. }, bytes) => {
                subflow.bytes += len as u64;
                subflow.urgent_received += u64::from(urgent);
                subflow.owes_ack |= urgent;
                bytes.map_or(Ok(()), |bytes| self.receiver.hold(number, bytes, urgent))?;
            }
            (record, bytes) => self.on_record(at, record, &bytes.unwrap_or_default())?,
        }
        Ok(Step::Moved)
    }

    #[cold]
    fn on_proven(&mut self, at: usize) {
        let subflow = &mut self.subflows[at];
        (subflow.is_proven, subflow.owes_ack) = (true, true);
        let rail = subflow.id.index;
        tracing::info!(rail, transport = %self.roster.describe(rail), "a rail is up");
        self.assign_carriers();
    }

    #[inline(never)]
    fn on_record(&mut self, at: usize, record: Record, body: &[u8]) -> Result<()> {
        let subflow = &mut self.subflows[at];
        if subflow.outbox.len() > 2 * MOST_UNACKNOWLEDGED {
            return Err(Error::protocol("the peer sends but does not read"));
        }
        match record {
            Record::Segment { .. } => unreachable!("the caller takes segments"),
            Record::Ack { delivered, urgent, landed } => {
                while subflow.urgent_reported < urgent {
                    let share = subflow.urgent_sent.pop_front();
                    let unsent = || Error::protocol("an acknowledgement of what was not sent");
                    subflow.windows[SEGMENTS].give_back(share.ok_or_else(unsent)?);
                    subflow.urgent_reported += 1;
                }
                self.sender.on_delivered(delivered)?;
                self.server.on_landed(landed, &mut self.finished)?;
            }
            Record::Ping { worried } => {
                subflow.emit(Record::Pong {});
                subflow.owes_ack = true;
                if worried {
                    let rail = subflow.id;
                    self.drop_rails_without_path(|it| it.id != rail);
                }
            }
            Record::Pong {} => {
                let pings = &mut subflow.health.unanswered_pings;
                *pings = pings.checked_sub(1).ok_or_else(|| Error::protocol("a pong unasked"))?;
                self.watch.suspicion.take_if(|_| *pings == 0);
            }
            Record::Lost { rail, is_answer } => {
                if !is_answer {
                    subflow.emit(Record::Lost { rail, is_answer: true });
                }
                self.on_destroyed(rail);
            }
            Record::Fetch { .. } if subflow.asked.len() == MOST_FETCHES => {
                return Err(Error::protocol("too many fetches in flight"));
            }
            Record::Fetch { excerpt } => subflow.asked.push_back(excerpt),
            Record::Part { .. } => self.fetcher.on_part(subflow, body, &mut self.finished)?,
            Record::Open { rail } => {
                let over = subflow.id;
                self.on_open(rail, over)?;
            }
            Record::Setup { rail, .. } => self.roster.on_setup(rail, body)?,
            Record::Want {} => self.want_rails(),
            Record::End { aborted, len } => {
                let reason = abort::decode(len, body).filter(|_| aborted);
                self.on_end(at, reason.unwrap_or_else(Error::hung_up));
            }
        }
        Ok(())
    }

    /// The peer has destroyed its end of `rail`. This side's goes before the next record is read.
    fn on_destroyed(&mut self, rail: RailId) {
        if let Some(at) = self.subflows.iter().position(|it| it.id == rail) {
            self.lose(at, Error::new(ErrorKind::PeerLost, "the peer has lost it"), true);
        } else if let Some(at) = self.unconfirmed.iter().position(|it| *it == rail) {
            self.unconfirmed.swap_remove(at);
            self.accesses.on_destroyed(rail);
            self.assign_carriers();
        } else {
            self.roster.abandon(rail);
        }
    }

    fn on_open(&mut self, rail: RailId, over: RailId) -> Result<()> {
        if rail.index == over.index {
            return Err(Error::protocol("a rail that is to replace itself"));
        }
        if self.roster.is_new(rail)? && self.ending.is_none() {
            if let Some(at) = self.subflows.iter().position(|it| it.id.index == rail.index) {
                self.lose(at, Error::new(ErrorKind::PeerLost, "the peer has replaced it"), false);
            }
            self.roster.begin(rail, over, None);
            self.alarm.ring();
        }
        Ok(())
    }

    /// What the peer's device has sent is here by now. Other sockets are read to their own ends.
    fn on_end(&mut self, at: usize, cause: Error) {
        if self.plan.has_standby {
            return self.end(cause);
        }
        self.ending.get_or_insert(cause.clone());
        self.watch.stranded.get_or_insert((Instant::now() + self.plan.patience, cause.clone()));
        self.lose(at, cause, true);
        self.alarm.ring();
    }

    #[cold]
    fn on_link_ended(&mut self, at: usize, cause: Error) {
        // A process that dies closes its sockets, and tells its RDMA peers nothing.
        if self.subflows[at].standby.is_some() && self.watch.suspicion.is_none() {
            (self.watch.suspicion, self.watch.quiet_ticks) = (Some(cause.clone()), 0);
        }
        self.lose(at, cause, false);
    }
}
