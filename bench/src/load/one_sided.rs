//! Puts, gets and atomics on a region that the responder exposes.
//!
//! As in perftest, every operation uses the same bytes. Under `--verify` each one in flight has a
//! slot of its own, and the responder fills or checks the slots between batches.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::Bytes;
use futures::future::try_join_all;
use tagwire::{Access, Key, Region};
use tokio::task::coop;

use super::initiator::LoadGenerator;
use super::job::{BORROWED_UP_TO, Job};
use super::pacer::Pacer;
use super::wire::{TO_INITIATOR, TO_RESPONDER, pack, unexpected_message, unpack};
use crate::failure::Result;
use crate::plan::OperationKind;

/// The initiator of one-sided operations.
pub(super) struct OneSidedLoad<'a> {
    job: &'a Job,
    key: Key,
    /// The operations verified in this round, warm-up included.
    verified: u64,
    local: LocalMemory,
}

/// This side's memory.
enum LocalMemory {
    Source(Bytes),
    Borrowed(Region),
    None,
}

impl<'a> OneSidedLoad<'a> {
    pub(super) async fn new(job: &'a Job) -> Result<Self> {
        let local = match job.plan.test.operation() {
            _ if job.plan.verify => LocalMemory::None,
            OperationKind::Put if job.size() > BORROWED_UP_TO => {
                LocalMemory::Source(job.buffer(job.size()).await?.into())
            }
            OperationKind::Put | OperationKind::Get => {
                let buffer = job.buffer(job.size().max(1)).await?;
                LocalMemory::Borrowed(job.connection.worker.expose(buffer, Access::empty()).await?)
            }
            _ => LocalMemory::None,
        };
        let key = Key::from_bytes(&job.connection.endpoint.recv(TO_INITIATOR).await?)?;
        Ok(Self { job, key, verified: 0, local })
    }

    async fn repeat<T, F>(&self, pacer: &mut Pacer<'_>, start: impl Fn() -> F) -> Result<()>
    where
        F: Future<Output = tagwire::Result<T>>,
    {
        if !self.job.plan.test.is_latency() {
            let mut window = InFlight { running: VecDeque::new(), spare: Vec::new() };
            let mut unreported = 0u64;
            let poll = move |cx: &mut Context<'_>| window.poll(cx, pacer, &mut unreported, &start);
            return std::future::poll_fn(poll).await;
        }
        while pacer.take(1) == 1 {
            let began = Instant::now();
            start().await?;
            pacer.complete_timed(began, 1);
            coop::consume_budget().await;
        }
        Ok(())
    }

    async fn verify(&mut self, pacer: &mut Pacer<'_>) -> Result<()> {
        let (job, key) = (self.job, &self.key);
        let (endpoint, size) = (&job.connection.endpoint, job.size());
        loop {
            let (first, count) = (self.verified, pacer.take(u64::MAX));
            if count == 0 {
                return Ok(());
            }
            let slots = (0..count as usize).map(|slot| slot * size);
            let responder = async || {
                endpoint.send(TO_RESPONDER, pack([first, count])).await?;
                endpoint.recv(TO_INITIATOR).await
            };
            match job.plan.test.operation() {
                OperationKind::Put => {
                    let data = (first..first + count).map(|sequence| job.patterned(sequence));
                    let data = try_join_all(data).await?;
                    let puts = slots.zip(data).map(|(slot, data)| endpoint.put(key, slot, data));
                    batch(job, pacer, puts).await?;
                    responder().await?;
                }
                OperationKind::Get => {
                    responder().await?;
                    let gets = slots.map(|slot| endpoint.get(key, slot, size));
                    for (sequence, data) in (first..).zip(batch(job, pacer, gets).await?) {
                        job.pattern().check(sequence, &data)?;
                    }
                }
                _ => {
                    let adds = slots.map(|_| endpoint.fetch_add(key, 0, 1u64));
                    let mut fetched = batch(job, pacer, adds).await?;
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

/// Runs `operations` together, and counts them as complete.
async fn batch<T>(
    job: &Job,
    pacer: &mut Pacer<'_>,
    operations: impl Iterator<Item = impl Future<Output = tagwire::Result<T>>>,
) -> Result<Vec<T>> {
    let all = try_join_all(operations);
    let began = Instant::now();
    let results = all.await?;
    if job.plan.test.is_latency() {
        pacer.complete_timed(began, 1);
    } else {
        pacer.complete(results.len() as u64);
        pacer.report(0);
    }
    Ok(results)
}

impl LoadGenerator for OneSidedLoad<'_> {
    async fn run(&mut self, pacer: &mut Pacer<'_>) -> Result<()> {
        if self.job.plan.verify {
            return self.verify(pacer).await;
        }
        let (endpoint, key, size) = (&self.job.connection.endpoint, &self.key, self.job.size());
        match &self.local {
            LocalMemory::Source(data) => {
                self.repeat(pacer, || endpoint.put(key, 0, data.clone())).await
            }
            LocalMemory::Borrowed(region)
                if self.job.plan.test.operation() == OperationKind::Put =>
            {
                self.repeat(pacer, || endpoint.put_from(key, 0, region, 0..size)).await
            }
            LocalMemory::Borrowed(region) => {
                self.repeat(pacer, || endpoint.get_into(key, 0, region, 0..size)).await
            }
            LocalMemory::None if self.job.plan.options.compare_swap => {
                self.repeat(pacer, || endpoint.compare_swap(key, 0, 0u64, 0)).await
            }
            LocalMemory::None => self.repeat(pacer, || endpoint.fetch_add(key, 0, 1u64)).await,
        }
    }

    async fn end(self) -> Result<()> {
        Ok(self.job.connection.endpoint.send(TO_RESPONDER, Bytes::new()).await?)
    }
}

/// The operations in flight, oldest first. Their boxes are used again, where `FuturesUnordered`
/// would allocate for each.
struct InFlight<F: Future> {
    running: VecDeque<Pin<Box<Option<F>>>>,
    spare: Vec<Pin<Box<Option<F>>>>,
}

fn poll_slot<T, F: Future<Output = tagwire::Result<T>>>(
    slot: &mut Pin<Box<Option<F>>>,
    cx: &mut Context<'_>,
) -> Poll<tagwire::Result<()>> {
    slot.as_mut().as_pin_mut().expect("it has been started").poll(cx).map_ok(drop)
}

impl<T, F: Future<Output = tagwire::Result<T>>> InFlight<F> {
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        pacer: &mut Pacer<'_>,
        unreported: &mut u64,
        start: impl Fn() -> F,
    ) -> Poll<Result<()>> {
        loop {
            // Operations that are always ready at once must not starve the link's driver.
            ready!(coop::poll_proceed(cx)).made_progress();
            let mut finished = 0;
            for _ in 0..pacer.take(u64::MAX) {
                let mut slot = self.spare.pop().unwrap_or_else(|| Box::pin(None));
                slot.set(Some(start()));
                // The first poll starts the operation.
                match poll_slot(&mut slot, cx)? {
                    Poll::Ready(()) => {
                        self.spare.push(slot);
                        finished += 1;
                    }
                    Poll::Pending => self.running.push_back(slot),
                }
            }
            // Collect every finished operation first, so that the next ones are posted as a batch.
            while let Some(oldest) = self.running.front_mut()
                && poll_slot(oldest, cx)?.is_ready()
            {
                self.spare.extend(self.running.pop_front());
                finished += 1;
            }
            if finished == 0 {
                return if self.running.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending };
            }
            pacer.complete(finished);
            *unreported += finished;
            if *unreported >= pacer.batch_len() || self.running.is_empty() {
                pacer.report(0);
                *unreported = 0;
            }
        }
    }
}

pub(super) async fn respond(job: &Job) -> Result<()> {
    let (endpoint, size) = (&job.connection.endpoint, job.size());
    let operation = job.plan.test.operation();
    let slots = if job.plan.verify { job.depth() } else { 1 };
    let (buffer, access) = match operation {
        OperationKind::Put => (job.buffer((slots as usize * size).max(1)).await?, Access::WRITE),
        OperationKind::Get => (job.buffer((slots as usize * size).max(1)).await?, Access::READ),
        _ => (job.connection.worker.alloc(8).await?, Access::READ | Access::WRITE),
    };
    let region = job.open_to_peer(buffer, access).await?;
    endpoint.send(TO_INITIATOR, region.key().to_bytes()).await?;
    let mut copy = vec![0; if job.plan.verify { size } else { 0 }];
    loop {
        let request = endpoint.recv(TO_RESPONDER).await?;
        if request.is_empty() {
            region.revoke().await;
            return Ok(());
        }
        let [first, count] = unpack(&request)?;
        if !job.plan.verify || count > slots {
            return Err(unexpected_message());
        }
        for slot in 0..count {
            let (sequence, offset) = (first.wrapping_add(slot), slot as usize * size);
            if operation == OperationKind::Put {
                region.read(offset, &mut copy)?;
                job.pattern().check(sequence, &copy)?;
            } else {
                job.pattern().fill(sequence, &mut copy);
                region.write(offset, &copy)?;
            }
        }
        endpoint.send(TO_INITIATOR, Bytes::new()).await?;
    }
}
