//! One connection's life, in which both sides run all the [lanes](super::lanes) at once.

use std::cell::Cell;
use std::time::Duration;

use fastrand::Rng;
use futures::{TryFutureExt, join, try_join};
use tagwire::{Endpoint, ErrorKind, Filter, Key, Result, Tag, Worker};
use tokio::time::timeout;

use super::lanes::{self, Remote};
use crate::system::BOTH;

const INTRODUCTION: Tag = Tag(1);
/// The visitor has left the ledger in order, so that the endpoint may close.
const LEDGER_DONE: Tag = Tag(2);
const ALL_DONE: Tag = Tag(3);

pub async fn as_visitor(worker: &Worker, peer: Endpoint, mut random: Rng) -> Result<()> {
    let early = random.u8(..3) == 0;
    let mut introduction = std::process::id().to_le_bytes().to_vec();
    introduction.push(early.into());
    peer.send(INTRODUCTION, introduction).await?;
    let ledger = Key::from_bytes(&peer.recv(INTRODUCTION).await?)?;
    let (for_ledger, for_worker) = (random.fork(), random.fork());
    let prelude = async {
        try_join!(lanes::keep_ledger(&peer, &ledger, for_ledger), lanes::greet(&peer, for_worker))?;
        peer.send(LEDGER_DONE, "").await
    };
    within_deadline(run(worker, &peer, prelude, early, random)).await
}

pub async fn as_host(
    worker: &Worker,
    peer: Endpoint,
    ledger: &Key,
    visitor: &Cell<Option<u32>>,
    random: Rng,
) -> Result<()> {
    let introduction = peer.recv(INTRODUCTION).await?;
    visitor.set(Some(u32::from_le_bytes(introduction[..4].try_into().unwrap())));
    peer.send(INTRODUCTION, ledger.to_bytes()).await?;
    let prelude = peer.recv(LEDGER_DONE).map_ok(drop);
    let outcome = within_deadline(run(worker, &peer, prelude, introduction[4] == 1, random)).await;
    // What a dead visitor left would otherwise fill the worker's budget for good.
    while let Ok(Some(_)) = peer.try_recv(Filter::ANY) {}
    while peer.recv_request(Filter::ANY).await.is_ok() {}
    outcome
}

async fn within_deadline(session: impl Future<Output = Result<()>>) -> Result<()> {
    timeout(Duration::from_secs(90), session).await.expect("a session hangs")
}

/// With `early`, either side may close while the lanes are still at work.
async fn run(
    worker: &Worker,
    peer: &Endpoint,
    prelude: impl Future<Output = Result<()>>,
    early: bool,
    mut random: Rng,
) -> Result<()> {
    let region = worker.expose(worker.alloc(lanes::REGION).await?, BOTH).await?;
    let revoked = worker.expose(vec![0; 8], BOTH).await?.key().clone();
    let mut forks: [Rng; 6] = std::array::from_fn(|_| random.fork());
    let [sends, receives, memory, calls, bytes, pause] = &mut forks;
    // Opened even if the session ends at once: bytes for a stream that never is would fail a close.
    let stream = peer.byte_stream(Tag(lanes::BYTES));
    let work = async {
        let remote = Remote::swap(peer, region.key(), &revoked).await?;
        try_join!(
            lanes::send(peer, &remote, sends),
            lanes::receive(peer, receives),
            lanes::put_and_get(worker, peer, &remote, memory),
            lanes::call(peer, calls),
            lanes::answer(peer),
            lanes::stream_bytes(stream, bytes),
        )?;
        peer.send(ALL_DONE, "").await?;
        peer.recv(ALL_DONE).await.map(drop)
    };
    let outcome = if early {
        let (mut prelude, mut work) = (std::pin::pin!(prelude), std::pin::pin!(work));
        let prelude = async {
            prelude.as_mut().await?;
            lanes::dawdle(pause.usize(..200)).await;
            Ok(())
        };
        let mut prelude = std::pin::pin!(prelude);
        tokio::select! {
            outcome = &mut prelude => outcome,
            outcome = &mut work => match outcome {
                Ok(()) => prelude.await,
                failed => failed,
            },
        }
    } else {
        try_join!(prelude, work).map(drop)
    };
    match outcome {
        Err(error) if !(early && error.kind() == ErrorKind::Closed) => return Err(error),
        // The caller drops the last handle, which closes too.
        Ok(()) if !early && random.bool() => return Ok(()),
        _ => {}
    }
    let messages = async { while peer.recv(Filter::ANY).await.is_ok() {} };
    let requests = async { while peer.recv_request(Filter::ANY).await.is_ok() {} };
    join!(peer.close(), messages, requests).0
}
