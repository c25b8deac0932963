//! Unreliable datagrams: `send_bw` and `send_lat` with `-c UD`.
//!
//! Marks and counts travel on the reliable connection, so no loss can stall them. A datagram starts
//! with a stamp: the low bits of its number, and below them the run that it belongs to, so that a
//! straggler from the warm-up is not counted.

use std::collections::VecDeque;
use std::pin::pin;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tagwire::{Datagrams, Endpoint, Message};
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::pace::Pace;
use super::{BACK, FILLER, FORTH, Initiator, Job, confused, pack, unpack};
use crate::failure::Result;

/// How long the end of a run waits in silence for the datagrams that are still missing.
const GRACE: Duration = Duration::from_millis(200);
/// A ping that is unanswered for a whole period of this length is overdue, and the next one leaves.
const PATIENCE: Duration = Duration::from_millis(20);
/// The overdue pings whose echoes still count. A one-byte stamp tells 128 apart.
const OVERDUE: usize = 100;

/// Asks for the count now.
const MARK: u64 = 0;
/// Asks for the count once the stragglers are in, and ends the run.
const LAST_MARK: u64 = 1;

fn stamp_len(size: usize) -> usize {
    size.min(4)
}

fn stamp_of(datagram: &[u8]) -> u32 {
    let mut stamp: [u8; 4] = [0; 4];
    let len: usize = stamp_len(datagram.len());
    stamp[..len].copy_from_slice(&datagram[..len]);
    u32::from_le_bytes(stamp)
}

/// Whether `datagram` belongs to `run`. Under `--verify` it must then be intact.
fn belongs(job: &Job, run: u32, datagram: &[u8]) -> Result<bool> {
    let stamp: u32 = stamp_of(datagram);
    if datagram.len() != job.size() || stamp & 1 != run & 1 {
        return Ok(false);
    }
    if job.plan.verify {
        job.pattern().check((stamp >> 1).into(), &datagram[stamp_len(datagram.len())..])?;
    }
    Ok(true)
}

pub(super) struct Sender<'a> {
    job: &'a Job,
    port: &'a Datagrams,
    datagram: Vec<u8>,
    run: u32,
}

impl<'a> Sender<'a> {
    pub(super) fn new(job: &'a Job, port: &'a Datagrams) -> Self {
        Self { job, port, datagram: vec![FILLER; job.size()], run: 0 }
    }

    /// Makes datagram `number` of this run, and returns its stamp.
    fn compose(&mut self, number: u64) -> u32 {
        let (head, body) = self.datagram.split_at_mut(stamp_len(self.job.size()));
        head.copy_from_slice(&((number as u32) << 1 | self.run & 1).to_le_bytes()[..head.len()]);
        let stamp: u32 = stamp_of(head);
        if self.job.plan.verify {
            self.job.pattern().fill((stamp >> 1).into(), body);
        }
        stamp
    }

    async fn stream(&mut self, pace: &mut Pace<'_>) -> Result<()> {
        let endpoint: &Endpoint = &self.job.lane.endpoint;
        loop {
            let batch: u64 = pace.take(pace.stride());
            for number in pace.started() - batch..pace.started() {
                self.compose(number);
                self.port.send(&self.datagram).await?;
            }
            let answer: Option<Message> = match (batch, pace.in_flight()) {
                (0, 0) => return Ok(()),
                (0, _) => Some(endpoint.recv(BACK).await?),
                _ => {
                    endpoint.send(FORTH, pack([MARK, pace.started()])).await?;
                    endpoint.try_recv(BACK)?
                }
            };
            if let Some(answer) = answer {
                let [marked, arrived] = unpack(&answer)?;
                let after: Option<u64> = pace.started().checked_sub(marked);
                let newly: Option<u64> = after.and_then(|it| pace.in_flight().checked_sub(it));
                pace.settle(newly.ok_or_else(confused)?);
                pace.report(marked.saturating_sub(arrived));
            }
        }
    }

    async fn ping(&mut self, pace: &mut Pace<'_>) -> Result<()> {
        let mut echo: Vec<u8> = vec![0; self.port.max_len()];
        let mut overdue: VecDeque<(u32, Instant)> = VecDeque::new();
        // One timer runs throughout, so that a ping does not pay for setting one.
        let mut periods = interval(PATIENCE);
        periods.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut answered: bool = false;
        while pace.take(1) == 1 {
            let stamp: u32 = self.compose(pace.started());
            let start: Instant = Instant::now();
            self.port.send(&self.datagram).await?;
            while pace.in_flight() > 0 {
                let len: usize = tokio::select! {
                    biased;
                    len = self.port.recv(&mut echo) => len?,
                    _ = periods.tick() => {
                        if start.elapsed() >= PATIENCE {
                            overdue.truncate(OVERDUE - 1);
                            overdue.push_front((stamp, start));
                            pace.missed();
                        }
                        continue;
                    }
                };
                if len == self.job.size() && stamp_of(&echo[..len]) == stamp {
                    pace.timed(start, 2);
                }
                answered |= self.take_echo(&echo[..len], &mut overdue, pace)?;
            }
            if !answered && overdue.len() == OVERDUE {
                pace.stop();
            }
        }
        while !overdue.is_empty()
            && let Ok(len) = timeout(GRACE, self.port.recv(&mut echo)).await
        {
            self.take_echo(&echo[..len?], &mut overdue, pace)?;
        }
        Ok(())
    }

    /// Checks an echo, and gives an overdue ping its real time. False for a stray.
    fn take_echo(
        &self,
        echo: &[u8],
        overdue: &mut VecDeque<(u32, Instant)>,
        pace: &Pace<'_>,
    ) -> Result<bool> {
        if !belongs(self.job, self.run, echo)? {
            return Ok(false);
        }
        let place: Option<usize> = overdue.iter().position(|&(stamp, _)| stamp == stamp_of(echo));
        if let Some((_, start)) = place.and_then(|place| overdue.remove(place)) {
            pace.meter().found();
            pace.meter().sample(start.elapsed() / 2, Instant::now());
        }
        Ok(true)
    }
}

impl Initiator for Sender<'_> {
    async fn run(&mut self, pace: &mut Pace<'_>) -> Result<()> {
        let endpoint: &Endpoint = &self.job.lane.endpoint;
        let latency: bool = self.job.plan.test.is_latency();
        if self.run == 0 {
            // The responder's sign that it is receiving.
            endpoint.recv(BACK).await?;
        }
        match latency {
            true => self.ping(pace).await?,
            false => self.stream(pace).await?,
        }
        let awaited: u64 = if latency { 0 } else { pace.started() };
        endpoint.send(FORTH, pack([LAST_MARK, awaited])).await?;
        let [_, arrived] = unpack(&endpoint.recv(BACK).await?)?;
        if !latency {
            pace.meter().recount(arrived.min(awaited), awaited.saturating_sub(arrived));
        }
        self.run += 1;
        Ok(())
    }

    async fn end(self) -> Result<()> {
        Ok(self.job.lane.endpoint.send(FORTH, Bytes::new()).await?)
    }
}

pub(super) async fn respond(job: &Job, port: &Datagrams) -> Result<()> {
    let endpoint: &Endpoint = &job.lane.endpoint;
    let echoes: bool = job.plan.test.is_latency();
    let mut buffer: Vec<u8> = vec![0; port.max_len()];
    let (mut run, mut arrived): (u32, u64) = (0, 0);
    endpoint.send(BACK, Bytes::new()).await?;
    loop {
        let mut next_order = pin!(endpoint.recv(FORTH));
        // Datagrams go first, so that a count includes those that came before its mark.
        let order: Message = loop {
            let len: usize = tokio::select! {
                biased;
                len = port.recv(&mut buffer) => len?,
                order = &mut next_order => break order?,
            };
            if belongs(job, run, &buffer[..len])? {
                arrived += 1;
                if echoes {
                    port.send(&buffer[..len]).await?;
                }
            }
        };
        if order.is_empty() {
            return Ok(());
        }
        let [kind, sent] = unpack(&order)?;
        while kind == LAST_MARK
            && arrived < sent
            && let Ok(len) = timeout(GRACE, port.recv(&mut buffer)).await
        {
            arrived += u64::from(belongs(job, run, &buffer[..len?])?);
        }
        endpoint.send(BACK, pack([sent, arrived])).await?;
        if kind == LAST_MARK {
            (run, arrived) = (run.wrapping_add(1), 0);
        }
    }
}
