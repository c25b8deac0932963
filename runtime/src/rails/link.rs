//! The rails of an endpoint, as the one link that the driver sees.

use std::task::{Context, Poll, Waker};

use super::state::Rails;
use super::subflow::lead;
use crate::transport::{
    Completion, DatagramPort, Inbox, Link, LinkCounters, Outbox, Properties, RemoteAddress, Span,
    Work,
};
use crate::wire::abort;
use crate::wire::rails::{MOST_UNACKNOWLEDGED, Record};
use crate::{Error, ErrorKind, Result};

/// A transfer of this length calls for the rails that are made on demand.
const LARGE: usize = 256 << 10;

impl Rails {
    #[inline]
    fn write(&mut self, waker: &Waker, outbox: &mut Outbox) -> Result<()> {
        if outbox.len() >= LARGE {
            self.want_rails();
        }
        let Self { subflows, sender, receiver, fetcher, server, accesses, finished, .. } = self;
        fetcher.ask(subflows)?;
        let before = finished.len();
        accesses.start(subflows, finished)?;
        if finished.len() > before {
            waker.wake_by_ref();
        }
        if receiver.take_owed_ack() {
            lead(subflows).into_iter().for_each(|at| subflows[at].owes_ack = true);
        }
        let (delivered, landed) = (receiver.delivered, fetcher.landed);
        // A peer that does not read cannot make acknowledgements pile up.
        for subflow in
            subflows.iter_mut().filter(|it| it.owes_ack && it.outbox.len() < MOST_UNACKNOWLEDGED)
        {
            subflow.owes_ack = false;
            subflow.emit(Record::Ack { delivered, urgent: subflow.urgent_received, landed });
        }
        let mut has_made_room = true;
        while std::mem::take(&mut has_made_room) {
            sender.send(outbox, subflows, delivered);
            for subflow in subflows.iter_mut() {
                server.serve(subflow)?;
                let was_backed_up = subflow.is_backed_up();
                subflow.write(waker);
                has_made_room |= was_backed_up && !subflow.is_backed_up();
            }
        }
        if self.watch.next_tick.is_none() && self.needs_ticks() {
            self.alarm.ring();
        }
        Ok(())
    }

    /// Has the next read end the endpoint.
    #[cold]
    fn fail(&mut self, cause: Error, waker: &Waker) {
        self.failure.get_or_insert(cause);
        waker.wake_by_ref();
    }

    fn is_over(&self) -> bool {
        self.failure.is_some() || self.ending.is_some()
    }
}

/// Only `poll_read` reports a failure, so that it comes after the last byte.
impl Link for Rails {
    fn properties(&self) -> Properties {
        // Each rail has windows of its own.
        Properties { has_deep_queues: false, ..self.properties.clone() }
    }

    fn poll_read(&mut self, cx: &mut Context<'_>, inbox: &mut Inbox<'_>) -> Poll<Result<()>> {
        if self.alarm.take(cx.waker()) {
            self.tend();
        }
        let before = inbox.filled();
        if let Err(cause) = self.read(cx.waker(), inbox) {
            self.failure.get_or_insert(cause);
        }
        match &self.failure {
            _ if inbox.filled() > before => Poll::Ready(Ok(())),
            Some(failure) => Poll::Ready(Err(failure.clone())),
            None => Poll::Pending,
        }
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, outbox: &mut Outbox) -> Poll<Result<()>> {
        if !self.is_over()
            && let Err(cause) = self.write(cx.waker(), outbox)
        {
            self.fail(cause, cx.waker());
        }
        if outbox.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let mut is_flushed = self.sender.is_sent() && !self.is_over();
        // A socket knows only what it has sent, which a silent path may yet swallow.
        if !self.plan.has_standby && !self.sender.is_delivered() {
            is_flushed = false;
            for subflow in self.subflows.iter_mut().filter(|it| self.sender.waits_for(it)) {
                if std::mem::replace(&mut subflow.flushed_end, subflow.segments_end)
                    < subflow.segments_end
                {
                    subflow.ping(false);
                    cx.waker().wake_by_ref();
                }
            }
        }
        for subflow in self.subflows.iter_mut().filter(|it| it.is_proven && it.broken.is_none()) {
            let cx = &mut Context::from_waker(subflow.standby.as_ref().unwrap_or(cx.waker()));
            match subflow.link.poll_flush(cx) {
                Poll::Ready(Ok(())) => is_flushed &= subflow.outbox.is_empty(),
                Poll::Ready(Err(cause)) => {
                    subflow.break_off(cause);
                    self.alarm.ring();
                }
                Poll::Pending => is_flushed = false,
            }
        }
        // What went on a broken rail has yet to be sent again.
        is_flushed &= self.subflows.iter().all(|it| it.broken.is_none());
        if is_flushed { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn set_spinning(&mut self, spinning: bool) {
        self.spinning = spinning;
        let devices = self.subflows.iter_mut().filter(|it| it.standby.is_none());
        devices.filter(|it| it.broken.is_none()).for_each(|it| it.link.set_spinning(spinning));
    }

    fn resolve(&self, key: &[u8]) -> Option<RemoteAddress> {
        self.accesses.resolve(key, &self.subflows)
    }

    fn submit(&mut self, id: u64, work: Work) -> Result<()> {
        let len = match work {
            Work::Send(payload) => {
                self.server.submit(id, payload);
                0
            }
            Work::Receive(span) => {
                let len = span.len();
                self.fetcher.submit(id, span);
                len
            }
            Work::Write(span, place) => self.accesses.submit(id, true, span, place),
            Work::Read(span, place) => self.accesses.submit(id, false, span, place),
        };
        if len >= LARGE {
            self.want_rails();
        }
        Ok(())
    }

    fn poll_completion(&mut self, cx: &mut Context<'_>) -> Poll<Result<Completion>> {
        if self.finished.is_empty()
            && self.failure.is_none()
            && let Err(cause) =
                (0..self.subflows.len()).try_for_each(|at| self.collect(at, cx.waker()))
        {
            self.fail(cause, cx.waker());
        }
        self.finished.pop_front().map_or(Poll::Pending, |completion| Poll::Ready(Ok(completion)))
    }

    fn detach(&mut self, region: &Span) {
        self.sender.detach(region);
        for subflow in &mut self.subflows {
            subflow.outbox.detach(region);
            subflow.link.detach(region);
        }
    }

    fn open_datagrams(&mut self) -> Result<Box<dyn DatagramPort>> {
        let stranded = || Error::new(ErrorKind::Unavailable, "no rail is up");
        let at = lead(&self.subflows).ok_or_else(stranded)?;
        self.subflows[at].link.open_datagrams()
    }

    fn counters(&self) -> LinkCounters {
        self.board.lock().rails = self.roster.show(&self.subflows);
        let mut counters = self.counted;
        self.subflows.iter().for_each(|it| counters.add(it.link.counters()));
        counters.rail_failures = self.roster.failures();
        counters.bytes_resent = self.sender.bytes_resent;
        counters
    }
}

/// Tells the peer that the endpoint has ended, so that it does not take that for the loss of its rails.
impl Drop for Rails {
    fn drop(&mut self) {
        let reason = self.board.lock().abort_reason.take();
        let text = abort::cut(reason.as_deref().unwrap_or_default());
        let only_standby = self.subflows.iter().any(|it| it.standby.is_some() && it.is_proven);
        for mut subflow in std::mem::take(&mut self.subflows) {
            if self.ending.is_none() && (subflow.standby.is_some() || !only_standby) {
                subflow.emit(Record::End { aborted: reason.is_some(), len: text.len() });
                subflow.outbox.extend(text);
                subflow.write(self.alarm.link_waker());
            }
            self.roster.on_lost(&subflow, None);
        }
        self.board.lock().rails = self.roster.show(&[]);
    }
}
