//! Notices a peer that has died or gone silent.

use std::future::pending;
use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures::future::{Either, select};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::Instant;

use super::{Core, Shared};
use crate::api::Facts;
use crate::protocol::{Peer, PeerId};
use crate::{Error, ErrorKind};

/// The liveness deadline is this many ticks. Counting ticks rather than reading the clock keeps a
/// process that was itself stopped from blaming its peers.
const TICKS: u32 = 6;

/// All endpoints tick in step, so that an idle process wakes once for all of them.
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

pub(super) async fn watch(
    shared: Arc<Shared>,
    id: PeerId,
    facts: Arc<Facts>,
    mut socket: Option<TcpStream>,
) {
    // This task is aborted when the endpoint ends, but may run once more, with `id` in other use.
    let act = |work: &mut dyn FnMut(&mut Core)| {
        shared.with(|core| {
            if core.slots[id as usize].as_ref().is_some_and(|slot| Arc::ptr_eq(&slot.facts, &facts))
            {
                work(core);
            }
        });
    };
    let silence = async {
        let Some(deadline) = shared.config.liveness() else { return pending().await };
        let mut silent: u32 = 0;
        while silent < TICKS - 1 {
            tokio::time::sleep_until(next_tick(deadline / TICKS)).await;
            act(&mut |core| {
                let peer: &mut Peer = core.engine.peer(id);
                silent = if std::mem::take(&mut peer.heard) { 0 } else { silent + 1 };
                if silent == 1 {
                    peer.ping();
                } else if std::mem::take(&mut peer.heard_payload) {
                    // On a slow link, the sender's ping may wait longer than its deadline behind that.
                    peer.pong();
                }
            });
        }
        let text: String = format!(
            "no answer within the liveness deadline of {deadline:?}; the peer is stopped or the link is down"
        );
        Error::new(ErrorKind::TimedOut, text)
    };
    let hangup = async {
        let Some(socket) = &mut socket else { return pending().await };
        match socket.read(&mut [0]).await {
            Ok(0) => {
                Error::new(ErrorKind::PeerLost, "the peer hung up without closing the endpoint")
            }
            Ok(_) => Error::protocol("bytes on the hello's socket after the hello"),
            Err(cause) => Error::new(ErrorKind::PeerLost, format!("the connection broke: {cause}")),
        }
    };
    let cause: Error = match select(pin!(silence), pin!(hangup)).await {
        Either::Left((cause, _)) | Either::Right((cause, _)) => cause,
    };
    act(&mut |core| core.fail(id, cause.clone()));
}

/// The next tick that is far enough off for a ping to be answered.
fn next_tick(period: Duration) -> Instant {
    let soonest: Instant = Instant::now() + period / 2;
    let into_period: u128 =
        soonest.saturating_duration_since(*EPOCH).as_nanos() % period.as_nanos();
    soonest + period - Duration::from_nanos(into_period as u64)
}
