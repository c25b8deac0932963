//! Replaces the queue pair for puts and gets, which a refusal breaks at both ends.
//!
//! Each side lists the pieces that it had in flight, and answers the other's list with those that
//! it would allow. Then they connect a new pair as they did the first. Either side may begin, or
//! both at once.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use futures::future::BoxFuture;
use tagwire_runtime::Result;

use super::stream::{MOST_CONTROL, Stream};
use crate::connect::{self, Line, Path, wire};
use crate::ibv::QueuePair;
use crate::limits::ONE_SIDED;
use crate::lock;
use crate::memory::Claim;

/// The stream's control messages, lent to the exchange while it is polled. It needs no waker, since
/// the link polls the exchange in every pass.
#[derive(Default)]
struct Mail {
    incoming: VecDeque<Vec<u8>>,
    outgoing: Vec<Vec<u8>>,
    greeted: bool,
}

struct Mailbox(Arc<Mutex<Mail>>);

impl Line for Mailbox {
    async fn send(&mut self, message: Vec<u8>) -> Result<()> {
        lock(&self.0).outgoing.push(message);
        Ok(())
    }

    async fn recv(&mut self) -> Result<Vec<u8>> {
        poll_fn(|_| {
            lock(&self.0).incoming.pop_front().map_or(Poll::Pending, |it| Poll::Ready(Ok(it)))
        })
        .await
    }

    async fn greeted(&mut self) -> Result<()> {
        poll_fn(|_| if lock(&self.0).greeted { Poll::Ready(Ok(())) } else { Poll::Pending }).await
    }
}

/// The new queue pair, and for each claim whether the peer would allow it.
type Outcome = Result<(QueuePair, Vec<bool>)>;

pub(super) struct Replacement {
    exchange: BoxFuture<'static, Outcome>,
    mail: Arc<Mutex<Mail>>,
}

impl Replacement {
    /// The list is queued at once, so that the peer has it before any message sent after a failure.
    pub(super) fn start(path: &Arc<Path>, stream: &mut Stream, claims: &[Claim]) -> Self {
        stream.control_out.push_back(wire::encode(claims));
        let mail: Arc<Mutex<Mail>> = Arc::default();
        let (path, mut line, count) = (Arc::clone(path), Mailbox(Arc::clone(&mail)), claims.len());
        let exchange = async move {
            let asked: Vec<Claim> = wire::decode(&line.recv().await?, 0..=ONE_SIDED as usize)?;
            let answers: Vec<bool> = asked.iter().map(|it| path.device.grants.allow(it)).collect();
            line.send(wire::encode(&answers)).await?;
            let allowed: Vec<bool> = wire::decode(&line.recv().await?, count..=count)?;
            let [.., shape] = path.shapes();
            let [pair] = connect::join(&path, &mut line, [shape]).await?;
            Ok((pair, allowed))
        };
        Self { exchange: Box::pin(exchange), mail }
    }

    pub(super) fn greeted(&self) {
        lock(&self.mail).greeted = true;
    }

    #[cold]
    pub(super) fn poll(
        &mut self,
        path: &Path,
        stream: &mut Stream,
        cx: &mut Context<'_>,
    ) -> Poll<Outcome> {
        // A sending task may call the link from outside the runtime.
        let _runtime = path.runtime.enter();
        std::mem::swap(&mut lock(&self.mail).incoming, &mut stream.control_in);
        let outcome: Poll<Outcome> = self.exchange.as_mut().poll(cx);
        let mut mail = lock(&self.mail);
        std::mem::swap(&mut mail.incoming, &mut stream.control_in);
        stream.control_out.extend(mail.outgoing.drain(..));
        if stream.control_out.len() > MOST_CONTROL {
            return Poll::Ready(Err(wire::violation("answers to messages that were never sent")));
        }
        outcome
    }
}
