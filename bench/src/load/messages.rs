//! Tagged sends: `send_bw` and `send_lat` on a reliable connection.
//!
//! A send resolves when it is queued, which does not show that it arrived. So each batch ends with
//! a request for an acknowledgement, and the responder answers with the number of messages that it
//! has received. Only acknowledged messages count.

use std::time::Instant;

use bytes::Bytes;
use tagwire::Message;

use super::initiator::LoadGenerator;
use super::job::{BORROWED_UP_TO, Job};
use super::pacer::Pacer;
use super::wire::{TO_INITIATOR, TO_RESPONDER, pack, unexpected_message, unpack};
use crate::failure::Result;

const ACK_REQUEST: u8 = 0;
const END: u8 = 1;

/// A control message. It shares the tag of the data so that it stays in order with it, and the
/// responder recognises it by its length, which is never `size`.
fn control_message(kind: u8, size: usize) -> Bytes {
    static MESSAGES: [[u8; 2]; 2] = [[ACK_REQUEST; 2], [END; 2]];
    Bytes::from_static(&MESSAGES[usize::from(kind)][..if size == 1 { 2 } else { 1 }])
}

pub(super) struct MessageSender<'a> {
    job: &'a Job,
    payload: Bytes,
    /// The messages sent in this round, warm-up included.
    sent: u64,
}

impl<'a> MessageSender<'a> {
    pub(super) async fn new(job: &'a Job) -> Result<Self> {
        Ok(Self { job, payload: job.payload().await?, sent: 0 })
    }

    async fn stream(&mut self, pacer: &mut Pacer<'_>) -> Result<()> {
        let endpoint = &self.job.connection.endpoint;
        let mut received = self.sent;
        loop {
            let batch = pacer.take(pacer.batch_len());
            if self.job.plan.verify {
                for sequence in self.sent..self.sent + batch {
                    endpoint.send(TO_RESPONDER, self.job.patterned(sequence).await?).await?;
                }
            } else if self.payload.len() <= BORROWED_UP_TO {
                for _ in 0..batch {
                    endpoint.send_copy(TO_RESPONDER, &self.payload).await?;
                }
            } else {
                for _ in 0..batch {
                    endpoint.send(TO_RESPONDER, self.payload.clone()).await?;
                }
            }
            self.sent += batch;
            let mut answer = match (batch, pacer.in_flight()) {
                (0, 0) => return Ok(()),
                (0, _) => Some(endpoint.recv(TO_INITIATOR).await?),
                _ => {
                    endpoint
                        .send(TO_RESPONDER, control_message(ACK_REQUEST, self.job.size()))
                        .await?;
                    endpoint.try_recv(TO_INITIATOR)?
                }
            };
            while let Some(message) = answer {
                let [total] = unpack(&message)?;
                if !(received..=self.sent).contains(&total) {
                    return Err(unexpected_message());
                }
                pacer.complete(total - received);
                pacer.report(0);
                received = total;
                answer = endpoint.try_recv(TO_INITIATOR)?;
            }
        }
    }

    /// The clock is read once for each round trip, while the message is under way. A sample thus runs from the end of
    /// one send to the end of the next, and the last one gets the time of the first send.
    async fn ping(&mut self, pacer: &mut Pacer<'_>) -> Result<()> {
        let (mut since, mut first_send) = (Instant::now(), None);
        while pacer.take(1) == 1 {
            self.send_payload().await?;
            let now = Instant::now();
            match first_send {
                Some(_) => pacer.record(now - since, 2, now),
                None => first_send = Some(now - since),
            }
            since = now;
            self.recv_echo().await?;
            pacer.complete(1);
        }
        if let Some(first_send) = first_send {
            let now = Instant::now();
            pacer.record(now - since + first_send, 2, now);
        }
        Ok(())
    }

    /// Making and checking the pattern are not timed.
    async fn ping_verified(&mut self, pacer: &mut Pacer<'_>) -> Result<()> {
        while pacer.take(1) == 1 {
            let (sequence, payload) = (self.sent, self.job.patterned(self.sent).await?);
            let start = Instant::now();
            self.job.connection.endpoint.send(TO_RESPONDER, payload).await?;
            let echo = self.recv_echo().await?;
            pacer.complete_timed(start, 2);
            self.job.pattern().check(sequence, &echo)?;
        }
        Ok(())
    }

    #[inline(always)]
    async fn send_payload(&self) -> tagwire::Result<()> {
        let endpoint = &self.job.connection.endpoint;
        match self.payload.len() <= BORROWED_UP_TO {
            true => endpoint.send_copy(TO_RESPONDER, &self.payload).await,
            false => endpoint.send(TO_RESPONDER, self.payload.clone()).await,
        }
    }

    #[inline(always)]
    async fn recv_echo(&mut self) -> Result<Message> {
        let echo = self.job.connection.endpoint.recv(TO_INITIATOR).await?;
        self.sent += 1;
        if echo.len() == self.payload.len() { Ok(echo) } else { Err(unexpected_message()) }
    }
}

impl LoadGenerator for MessageSender<'_> {
    async fn run(&mut self, pacer: &mut Pacer<'_>) -> Result<()> {
        match self.job.plan.test.is_latency() {
            true if self.job.plan.verify => self.ping_verified(pacer).await,
            true => self.ping(pacer).await,
            false => self.stream(pacer).await,
        }
    }

    async fn end(self) -> Result<()> {
        Ok(self
            .job
            .connection
            .endpoint
            .send(TO_RESPONDER, control_message(END, self.job.size()))
            .await?)
    }
}

pub(super) async fn respond(job: &Job) -> Result<()> {
    let endpoint = &job.connection.endpoint;
    let (size, verify) = (job.size(), job.plan.verify);
    let echo = match job.plan.test.is_latency() {
        true => Some(job.payload().await?),
        false => None,
    };
    let mut received = 0u64;
    loop {
        let message = endpoint.recv(TO_RESPONDER).await?;
        if message.len() != size {
            match &*message {
                found if *found == control_message(ACK_REQUEST, size) => {
                    endpoint.send(TO_INITIATOR, pack([received])).await?
                }
                found if *found == control_message(END, size) => return Ok(()),
                _ => return Err(unexpected_message()),
            }
            continue;
        }
        if verify {
            job.pattern().check(received, &message)?;
        }
        match &echo {
            Some(_) if verify => endpoint.send(TO_INITIATOR, message.into_bytes()).await?,
            Some(echo) if size <= BORROWED_UP_TO => endpoint.send_copy(TO_INITIATOR, echo).await?,
            Some(echo) => endpoint.send(TO_INITIATOR, echo.clone()).await?,
            None => {}
        }
        received += 1;
    }
}
