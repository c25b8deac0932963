//! Puts, gets and atomics on a region that the responder exposes.
//!
//! As in perftest, every operation uses the same bytes. Under `--verify` each one in flight has a
//! slot of its own, and the responder fills or checks the slots between batches.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::Bytes;
use futures::future::{MaybeDone, maybe_done, try_join_all};
use tagwire::{Access, Buffer, Endpoint, Key, Message, Region};
use tokio::task::coop;

use super::pace::Pace;
use super::{BACK, FORTH, Initiator, Job, confused, pack, unpack};
use crate::failure::{Failure, Result};
use crate::session::plan::Operation;

pub(super) struct Origin<'a> {
    job: &'a Job,
    key: Key,
    /// The operations verified in this round, warm-up included.
    verified: u64,
    local: Local,
}

/// This side's memory.
enum Local {
    Source(Bytes),
    Destination(Region),
    None,
}

impl<'a> Origin<'a> {
    pub(super) async fn new(job: &'a Job) -> Result<Self> {
        let local: Local = match job.plan.test.operation() {
            _ if job.plan.verify => Local::None,
            Operation::Put => Local::Source(job.buffer(job.size()).await?.into()),
            Operation::Get => {
                let buffer: Buffer = job.buffer(job.size().max(1)).await?;
                Local::Destination(job.lane.worker.expose(buffer, Access::empty()).await?)
            }
            _ => Local::None,
        };
        let key: Key = Key::from_bytes(&job.lane.endpoint.recv(BACK).await?)?;
        Ok(Self { job, key, verified: 0, local })
    }

    async fn repeat<T, F>(&self, pace: &mut Pace<'_>, start: impl Fn() -> F) -> Result<()>
    where
        F: Future<Output = tagwire::Result<T>>,
    {
        if !self.job.plan.test.is_latency() {
            let mut window: Window<F> = Window { running: VecDeque::new(), spare: Vec::new() };
            let mut unreported: u64 = 0;
            let poll = move |cx: &mut Context<'_>| window.poll(cx, pace, &mut unreported, &start);
            return std::future::poll_fn(poll).await;
        }
        while pace.take(1) == 1 {
            let began: Instant = Instant::now();
            start().await?;
            pace.timed(began, 1);
            coop::consume_budget().await;
        }
        Ok(())
    }

    async fn verify(&mut self, pace: &mut Pace<'_>) -> Result<()> {
        let (job, key): (&Job, &Key) = (self.job, &self.key);
        let (endpoint, size): (&Endpoint, usize) = (&job.lane.endpoint, job.size());
        loop {
            let (first, count): (u64, u64) = (self.verified, pace.take(u64::MAX));
            if count == 0 {
                return Ok(());
            }
            let slots = (0..count as usize).map(|slot| slot * size);
            let responder = async || {
                endpoint.send(FORTH, pack([first, count])).await?;
                endpoint.recv(BACK).await
            };
            match job.plan.test.operation() {
                Operation::Put => {
                    let data = (first..first + count).map(|sequence| job.patterned(sequence));
                    let data: Vec<Bytes> = try_join_all(data).await?;
                    let puts = slots.zip(data).map(|(slot, data)| endpoint.put(key, slot, data));
                    batch(job, pace, puts).await?;
                    responder().await?;
                }
                Operation::Get => {
                    responder().await?;
                    let gets = slots.map(|slot| endpoint.get(key, slot, size));
                    for (sequence, data) in (first..).zip(batch(job, pace, gets).await?) {
                        job.pattern().check(sequence, &data)?;
                    }
                }
                _ => {
                    let adds = slots.map(|_| endpoint.fetch_add(key, 0, 1u64));
                    let mut fetched: Vec<u64> = batch(job, pace, adds).await?;
                    // Atomics in flight together have no order, but each value comes once.
                    fetched.sort_unstable();
                    if let Some((due, found)) = (first..).zip(fetched).find(|(a, b)| a != b) {
                        return Err(job.pattern().mismatch(due, format!("it fetched {found}")));
                    }
                }
            }
            self.verified += count;
        }
    }
}

/// Runs `operations` together, and settles them.
async fn batch<T>(
    job: &Job,
    pace: &mut Pace<'_>,
    operations: impl Iterator<Item = impl Future<Output = tagwire::Result<T>>>,
) -> Result<Vec<T>> {
    let all = try_join_all(operations);
    let began: Instant = Instant::now();
    let results: Vec<T> = all.await?;
    if job.plan.test.is_latency() {
        pace.timed(began, 1);
    } else {
        pace.settle(results.len() as u64);
        pace.report(0);
    }
    Ok(results)
}

impl Initiator for Origin<'_> {
    async fn run(&mut self, pace: &mut Pace<'_>) -> Result<()> {
        if self.job.plan.verify {
            return self.verify(pace).await;
        }
        let (endpoint, key, size) = (&self.job.lane.endpoint, &self.key, self.job.size());
        match &self.local {
            Local::Source(data) => self.repeat(pace, || endpoint.put(key, 0, data.clone())).await,
            Local::Destination(region) => {
                self.repeat(pace, || endpoint.get_into(key, 0, region, 0..size)).await
            }
            Local::None => self.repeat(pace, || endpoint.fetch_add(key, 0, 1u64)).await,
        }
    }

    async fn end(self) -> Result<()> {
        Ok(self.job.lane.endpoint.send(FORTH, Bytes::new()).await?)
    }
}

/// The operations in flight, oldest first. Their boxes are used again, where `FuturesUnordered`
/// would allocate for each.
struct Window<F: Future> {
    running: VecDeque<Pin<Box<MaybeDone<F>>>>,
    spare: Vec<Pin<Box<MaybeDone<F>>>>,
}

impl<T, F: Future<Output = tagwire::Result<T>>> Window<F> {
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        pace: &mut Pace<'_>,
        unreported: &mut u64,
        start: impl Fn() -> F,
    ) -> Poll<Result<()>> {
        loop {
            // Operations that are always ready at once must not starve the link's driver.
            ready!(coop::poll_proceed(cx)).made_progress();
            for _ in 0..pace.take(u64::MAX) {
                let mut slot = self.spare.pop().unwrap_or_else(|| Box::pin(MaybeDone::Gone));
                slot.set(maybe_done(start()));
                // The first poll starts the operation. The slot keeps an early result.
                let _ = slot.as_mut().poll(cx);
                self.running.push_back(slot);
            }
            let Some(oldest) = self.running.front_mut() else { return Poll::Ready(Ok(())) };
            ready!(oldest.as_mut().poll(cx));
            // All that are done make room at once, so that their successors leave together.
            while let Some(oldest) = self.running.front_mut()
                && oldest.as_mut().poll(cx).is_ready()
            {
                oldest.as_mut().take_output().transpose()?;
                self.spare.extend(self.running.pop_front());
                pace.settle(1);
                *unreported += 1;
            }
            if *unreported >= pace.stride() || self.running.is_empty() {
                pace.report(0);
                *unreported = 0;
            }
        }
    }
}

pub(super) async fn respond(job: &Job) -> Result<()> {
    let (endpoint, size): (&Endpoint, usize) = (&job.lane.endpoint, job.size());
    let operation: Operation = job.plan.test.operation();
    let slots: u64 = if job.plan.verify { job.depth() } else { 1 };
    let (buffer, access): (Buffer, Access) = match operation {
        Operation::Put => (job.buffer((slots as usize * size).max(1)).await?, Access::WRITE),
        Operation::Get => (job.buffer((slots as usize * size).max(1)).await?, Access::READ),
        _ => (job.lane.worker.alloc(8).await?, Access::READ | Access::WRITE),
    };
    let region: Region = job.lane.worker.expose(buffer, access).await?;
    // Otherwise a test of RDMA writes or reads would measure sends, and not say so.
    let link: &str = endpoint.transport().name();
    if let Some(fallback) = region.fallbacks().iter().find(|it| it.transport() == link)
        && operation != Operation::FetchAdd
    {
        let reason: &str = fallback.reason();
        return Err(Failure::run(format!(
            "{link} cannot open {} bytes to the peer: {reason}",
            region.len()
        )));
    }
    endpoint.send(BACK, region.key().to_bytes()).await?;
    let mut copy: Vec<u8> = vec![0; if job.plan.verify { size } else { 0 }];
    loop {
        let order: Message = endpoint.recv(FORTH).await?;
        if order.is_empty() {
            region.revoke().await;
            return Ok(());
        }
        let [first, count] = unpack(&order)?;
        if !job.plan.verify || count > slots {
            return Err(confused());
        }
        for slot in 0..count {
            let (sequence, offset) = (first.wrapping_add(slot), slot as usize * size);
            if operation == Operation::Put {
                region.read(offset, &mut copy)?;
                job.pattern().check(sequence, &copy)?;
            } else {
                job.pattern().fill(sequence, &mut copy);
                region.write(offset, &copy)?;
            }
        }
        endpoint.send(BACK, Bytes::new()).await?;
    }
}
