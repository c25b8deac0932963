//! One size of a test, on one side: a task for each connection and role, and their tally.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use tokio::task::JoinSet;
use tokio::time::{Interval, MissedTickBehavior, interval_at};

use super::crew::Crew;
use super::plan::{Plan, Point};
use crate::failure::Result;
use crate::load::meter::{Meter, Meters};
use crate::load::{self, Cues, Job};
use crate::report::measurement::{Latency, Tally};

/// The peak is the best rate over a stretch this long.
const STRETCH: Duration = Duration::from_millis(100);

/// Which ends of the load this side runs.
#[derive(Clone, Copy)]
pub(super) struct Roles {
    pub(super) initiates: bool,
    pub(super) responds: bool,
}

/// Dropping a round aborts its tasks.
pub(super) struct Round {
    tasks: JoinSet<Result<()>>,
    cues: Arc<Cues>,
    meters: Meters,
    /// Runs while this side's initiators do.
    stretches: Option<Interval>,
}

impl Round {
    /// Starts the tasks. Initiators warm up, then wait for [`start`](Self::start).
    pub(super) fn new(crew: &Crew, plan: &Plan, point: Point, roles: Roles) -> Self {
        let cues: Arc<Cues> = Arc::default();
        let mut tasks: JoinSet<Result<()>> = JoinSet::new();
        let mut meters: Meters = Meters::default();
        for (lane, runtime) in crew.lanes() {
            let job: Job = Job { lane: lane.clone(), plan: plan.clone(), point };
            if roles.responds {
                tasks.spawn_on(load::respond(job.clone()), runtime);
            }
            if roles.initiates {
                let meter: Meter = meters.add();
                tasks.spawn_on(load::initiate(job, Arc::clone(&cues), meter), runtime);
            }
        }
        Self { tasks, cues, meters, stretches: None }
    }

    pub(super) async fn warmed_up(&mut self) -> Result<()> {
        let (cues, count) = (Arc::clone(&self.cues), self.meters.len());
        self.during(cues.ready.reached(count)).await
    }

    pub(super) fn start(&mut self) {
        if self.meters.len() > 0 {
            let mut stretches: Interval = interval_at((Instant::now() + STRETCH).into(), STRETCH);
            stretches.set_missed_tick_behavior(MissedTickBehavior::Delay);
            self.stretches = Some(stretches);
        }
        self.cues.start();
    }

    /// Has the initiators start nothing more.
    pub(super) fn stop(&self) {
        self.cues.stop();
    }

    /// Resolves when all that this side's initiators started has been delivered.
    pub(super) fn measured(&self) -> impl Future<Output = ()> + use<> {
        let (cues, count) = (Arc::clone(&self.cues), self.meters.len());
        async move { cues.measured.reached(count).await }
    }

    /// Awaits `work`, unless a task fails first.
    pub(super) async fn during<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        let failure = async {
            self.ended().await?;
            std::future::pending().await
        };
        tokio::select! {
            done = work => Ok(done),
            failure = failure => failure,
        }
    }

    /// Waits for every task. It is safe to cancel.
    pub(super) async fn ended(&mut self) -> Result<()> {
        loop {
            let stretch = async {
                match &mut self.stretches {
                    Some(stretches) => stretches.tick().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                joined = self.tasks.join_next() => match joined {
                    Some(outcome) => outcome??,
                    None => return Ok(()),
                },
                _ = stretch => self.meters.end_stretch(),
            }
        }
    }

    /// What was delivered since the last interval.
    pub(super) fn interval(&mut self) -> (Tally, Option<Latency>) {
        self.meters.interval()
    }

    /// What was delivered since the start.
    pub(super) fn total(&mut self) -> (Tally, Option<Latency>) {
        self.meters.total()
    }
}

/// Measures this process's user and system time against the wall clock.
#[derive(Clone, Copy)]
pub(super) struct CpuWatch {
    wall: Instant,
    cpu: Duration,
}

impl CpuWatch {
    pub(super) fn start() -> Self {
        let cpu: Duration = clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default();
        Self { wall: Instant::now(), cpu }
    }

    /// The use since the start, where 100 is one core. The watch then starts again.
    pub(super) fn lap(&mut self) -> f64 {
        let then: Self = std::mem::replace(self, Self::start());
        let wall: Duration = (self.wall - then.wall).max(Duration::from_nanos(1));
        100.0 * self.cpu.saturating_sub(then.cpu).div_duration_f64(wall)
    }
}
