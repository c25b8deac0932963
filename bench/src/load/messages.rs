//! Tagged sends: `send_bw` and `send_lat` on a reliable connection.
//!
//! A send resolves when it is queued, which proves nothing. So each batch ends with a mark, and the
//! responder answers that with the number of messages that it has taken.

use std::time::Instant;

use bytes::Bytes;
use tagwire::{Endpoint, Message};

use super::pace::Pace;
use super::{BACK, FORTH, Initiator, Job, confused, pack, unpack};
use crate::failure::Result;

const MARK: u8 = 0;
const END: u8 = 1;

/// Signals share the tag of the data, to keep their place among it, and differ from it in length.
fn signal(kind: u8, size: usize) -> Bytes {
    static SIGNALS: [[u8; 2]; 2] = [[MARK; 2], [END; 2]];
    Bytes::from_static(&SIGNALS[usize::from(kind)][..if size == 1 { 2 } else { 1 }])
}

pub(super) struct Sender<'a> {
    job: &'a Job,
    payload: Bytes,
    /// The messages sent in this round, warm-up included.
    sent: u64,
}

impl<'a> Sender<'a> {
    pub(super) async fn new(job: &'a Job) -> Result<Self> {
        Ok(Self { job, payload: job.payload().await?, sent: 0 })
    }

    async fn stream(&mut self, pace: &mut Pace<'_>) -> Result<()> {
        let endpoint: &Endpoint = &self.job.lane.endpoint;
        let mut taken: u64 = self.sent;
        loop {
            let batch: u64 = pace.take(pace.stride());
            if self.job.plan.verify {
                for sequence in self.sent..self.sent + batch {
                    endpoint.send(FORTH, self.job.patterned(sequence).await?).await?;
                }
            } else {
                for _ in 0..batch {
                    endpoint.send(FORTH, self.payload.clone()).await?;
                }
            }
            self.sent += batch;
            let mut answer: Option<Message> = match (batch, pace.in_flight()) {
                (0, 0) => return Ok(()),
                (0, _) => Some(endpoint.recv(BACK).await?),
                _ => {
                    endpoint.send(FORTH, signal(MARK, self.job.size())).await?;
                    endpoint.try_recv(BACK)?
                }
            };
            while let Some(message) = answer {
                let [total] = unpack(&message)?;
                if !(taken..=self.sent).contains(&total) {
                    return Err(confused());
                }
                pace.settle(total - taken);
                pace.report(0);
                taken = total;
                answer = endpoint.try_recv(BACK)?;
            }
        }
    }

    async fn ping(&mut self, pace: &mut Pace<'_>) -> Result<()> {
        let (job, endpoint): (&Job, &Endpoint) = (self.job, &self.job.lane.endpoint);
        while pace.take(1) == 1 {
            let payload: Bytes = match job.plan.verify {
                true => job.patterned(self.sent).await?,
                false => self.payload.clone(),
            };
            let start: Instant = Instant::now();
            endpoint.send(FORTH, payload).await?;
            let echo: Message = endpoint.recv(BACK).await?;
            pace.timed(start, 2);
            if echo.len() != job.size() {
                return Err(confused());
            }
            if job.plan.verify {
                job.pattern().check(self.sent, &echo)?;
            }
            self.sent += 1;
        }
        Ok(())
    }
}

impl Initiator for Sender<'_> {
    async fn run(&mut self, pace: &mut Pace<'_>) -> Result<()> {
        match self.job.plan.test.is_latency() {
            true => self.ping(pace).await,
            false => self.stream(pace).await,
        }
    }

    async fn end(self) -> Result<()> {
        Ok(self.job.lane.endpoint.send(FORTH, signal(END, self.job.size())).await?)
    }
}

pub(super) async fn respond(job: &Job) -> Result<()> {
    let endpoint: &Endpoint = &job.lane.endpoint;
    let (size, verify) = (job.size(), job.plan.verify);
    let echo: Option<Bytes> = match job.plan.test.is_latency() {
        true => Some(job.payload().await?),
        false => None,
    };
    let mut taken: u64 = 0;
    loop {
        let message: Message = endpoint.recv(FORTH).await?;
        if message.len() != size {
            match &*message {
                found if *found == signal(MARK, size) => endpoint.send(BACK, pack([taken])).await?,
                found if *found == signal(END, size) => return Ok(()),
                _ => return Err(confused()),
            }
            continue;
        }
        if verify {
            job.pattern().check(taken, &message)?;
        }
        match &echo {
            Some(_) if verify => endpoint.send(BACK, message.into_bytes()).await?,
            Some(echo) => endpoint.send(BACK, echo.clone()).await?,
            None => {}
        }
        taken += 1;
    }
}
