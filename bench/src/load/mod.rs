//! The traffic of a test on one connection.
//!
//! An initiator makes the load and measures it. A responder on the other side does its part until
//! the initiator says that the round is over. With `-b`, each side runs one of both.

mod datagrams;
mod messages;
pub(crate) mod meter;
mod one_sided;
mod pace;
mod pattern;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use tagwire::{Buffer, Datagrams, Endpoint, Tag, Worker};
use tokio::sync::watch;

use self::meter::Meter;
use self::pace::{Bounds, Pace};
use self::pattern::Pattern;
use crate::failure::{Failure, Result};
use crate::session::plan::{Limit, Operation, Plan, Point};

/// From initiator to responder.
const FORTH: Tag = Tag(2);
/// From responder to initiator.
const BACK: Tag = Tag(3);

/// One connection of a test.
#[derive(Clone)]
pub(crate) struct Lane {
    pub(crate) number: u16,
    pub(crate) worker: Worker,
    pub(crate) endpoint: Endpoint,
    pub(crate) datagrams: Option<Arc<Datagrams>>,
}

/// What a task does in one round.
#[derive(Clone)]
pub(crate) struct Job {
    pub(crate) lane: Lane,
    pub(crate) plan: Plan,
    pub(crate) point: Point,
}

/// Counts the initiators that have come to some point.
#[derive(Default)]
pub(crate) struct Count(watch::Sender<usize>);

impl Count {
    fn add(&self) {
        self.0.send_modify(|count| *count += 1);
    }

    pub(crate) async fn reached(&self, target: usize) {
        // This fails only when every sender is gone, and `self` is one.
        let _ = self.0.subscribe().wait_for(|&count| count >= target).await;
    }
}

/// Keeps the initiators of a round in step.
#[derive(Default)]
pub(crate) struct Cues {
    pub(crate) ready: Count,
    pub(crate) measured: Count,
    started: Count,
    stopped: AtomicBool,
}

impl Cues {
    pub(crate) fn start(&self) {
        self.started.add();
    }

    pub(crate) fn stop(&self) {
        self.stopped.store(true, Ordering::Relaxed);
    }

    fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Relaxed)
    }
}

/// One kind of load, from the initiator's side.
trait Initiator {
    /// Starts operations as `pace` allows, and returns when they have all been delivered.
    async fn run(&mut self, pace: &mut Pace<'_>) -> Result<()>;

    /// Lets the responder go.
    async fn end(self) -> Result<()>;
}

pub(crate) async fn initiate(job: Job, cues: Arc<Cues>, meter: Meter) -> Result<()> {
    match (&job.lane.datagrams, job.plan.test.operation()) {
        (Some(port), _) => drive(datagrams::Sender::new(&job, port), &job, &cues, &meter).await,
        (None, Operation::Send) => {
            drive(messages::Sender::new(&job).await?, &job, &cues, &meter).await
        }
        (None, _) => drive(one_sided::Origin::new(&job).await?, &job, &cues, &meter).await,
    }
}

pub(crate) async fn respond(job: Job) -> Result<()> {
    match (&job.lane.datagrams, job.plan.test.operation()) {
        (Some(port), _) => datagrams::respond(&job, port).await,
        (None, Operation::Send) => messages::respond(&job).await,
        (None, _) => one_sided::respond(&job).await,
    }
}

async fn drive(mut load: impl Initiator, job: &Job, cues: &Cues, meter: &Meter) -> Result<()> {
    let unread: Meter = Meter::default();
    let bounds: Bounds = Bounds { depth: job.depth(), round_trip: job.plan.round_trip };
    let mut pace: Pace<'_> = Pace::warm_up(bounds, job.point.warm_up, cues, &unread);
    load.run(&mut pace).await?;
    cues.ready.add();
    cues.started.reached(1).await;
    // Where no deadline can be overrun, -t is taken literally.
    let fixed: bool = job.plan.depth.is_some() && matches!(job.point.limit, Limit::Count(_));
    load.run(&mut pace.then(job.point.limit, fixed, meter)).await?;
    cues.measured.add();
    load.end().await
}

impl Job {
    fn size(&self) -> usize {
        self.point.size
    }

    fn depth(&self) -> u64 {
        self.plan.depth(self.size())
    }

    fn pattern(&self) -> Pattern {
        Pattern::new(self.lane.number, self.size())
    }

    /// A buffer whose pages have all been written. Untouched ones would share one page of zeros,
    /// which stays in the cache and flatters the result.
    async fn buffer(&self, len: usize) -> Result<Buffer> {
        let mut buffer: Buffer = self.lane.worker.alloc(len).await?;
        for piece in buffer.chunks_mut(4 << 20) {
            piece.fill(FILLER);
            // The worker must go on answering its peer while gigabytes are filled.
            tokio::task::yield_now().await;
        }
        Ok(buffer)
    }

    /// What an unverified message carries.
    async fn payload(&self) -> Result<Bytes> {
        // Static bytes are cloned without an atomic operation, and small ones are copied anyway.
        static SMALL: [u8; 1024] = [FILLER; 1024];
        Ok(match SMALL.get(..self.size()) {
            Some(small) => Bytes::from_static(small),
            None => self.buffer(self.size()).await?.into(),
        })
    }

    /// What operation `sequence` carries under `--verify`.
    async fn patterned(&self, sequence: u64) -> Result<Bytes> {
        let mut buffer: Buffer = self.lane.worker.alloc(self.size()).await?;
        self.pattern().fill(sequence, &mut buffer);
        Ok(buffer.into())
    }
}

const FILLER: u8 = 0xa5;

fn pack<const N: usize>(numbers: [u64; N]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_le_bytes()).collect()
}

fn unpack<const N: usize>(bytes: &[u8]) -> Result<[u64; N]> {
    match bytes.as_chunks::<8>() {
        (words, []) if words.len() == N => {
            Ok(std::array::from_fn(|index| u64::from_le_bytes(words[index])))
        }
        _ => Err(confused()),
    }
}

#[cold]
fn confused() -> Failure {
    Failure::run("the peer sent a message that does not belong to this test")
}
