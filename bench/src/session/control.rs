//! What client and server say to each other around a test: calls whose payloads are JSON.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tagwire::transport::printable;
use tagwire::{Endpoint, Message, Request, Tag};
use tokio::time::timeout;

use super::plan::{Plan, Point};
use crate::failure::{Failure, Result};
use crate::report::measurement::Measurement;

/// Covers these messages and those of `crate::load`.
pub(super) const VERSION: u32 = 1;

/// An empty call, to time a round trip.
pub(crate) const PING: Tag = Tag(0);
/// A call with an [`Opening`], answered by [`Opened`].
pub(crate) const OPEN: Tag = Tag(1);
/// A call with a [`Step`].
pub(super) const STEP: Tag = Tag(2);
/// A message with the reason why its sender gives up.
const FAILED: Tag = Tag(3);
/// An empty message: the server has had a Ctrl-C.
pub(super) const INTERRUPTED: Tag = Tag(4);

/// How long a side that has failed waits for its last words to arrive.
const PARTING: Duration = Duration::from_secs(2);

#[derive(Deserialize, Serialize)]
pub(super) struct Opening<P = Plan> {
    pub(super) version: u32,
    pub(super) plan: P,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Opened {
    /// Where each of the server's threads listens. 0 is the port that the client first dialled.
    pub(super) ports: Vec<u16>,
    /// Tells this test's connections from strays.
    pub(super) token: u64,
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) enum Step {
    /// Set a round up, and warm up.
    Prepare(Point),
    Start,
    /// Answered by the `Tally` of the server's load so far.
    Sample,
    /// Wait for the round to end, or `stop` it. Answered by that `Tally` and the server's CPU use.
    Finish {
        stop: bool,
    },
    /// Print a row.
    Show(Measurement),
    /// Answered by how the counters of the server's NIC moved, once the test's memory is free.
    Close,
}

/// A control endpoint.
#[derive(Clone)]
pub(crate) struct Control {
    pub(crate) endpoint: Endpoint,
    /// What the other side is: "server" or "client".
    pub(crate) peer: &'static str,
}

impl Control {
    pub(crate) async fn call<T: DeserializeOwned>(
        &self,
        tag: Tag,
        request: &impl Serialize,
    ) -> Result<T> {
        let reply: Message = self.endpoint.call(tag, encode(request)).await?;
        self.decode(&reply)
    }

    pub(crate) fn decode<T: DeserializeOwned>(&self, json: &[u8]) -> Result<T> {
        serde_json::from_slice(json).map_err(|cause| {
            let cause: String = printable(cause.to_string().as_bytes());
            Failure::run(format!("the {} sent something unreadable: {cause}", self.peer))
        })
    }

    /// Runs `work` until it ends or the peer fails. A reason from the peer is preferred to the
    /// errors that its leaving causes here.
    pub(crate) async fn guard<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let relayed = |reason: Message| {
            let (peer, address) = (self.peer, self.endpoint.peer_addr());
            Failure::run(format!("the {peer} at {address} reports: {}", printable(&reason)))
        };
        tokio::select! {
            biased;
            done = work => done.map_err(|own| match self.endpoint.try_recv(FAILED) {
                Ok(Some(reason)) => relayed(reason),
                _ => own,
            }),
            reason = self.endpoint.recv(FAILED) => Err(match reason {
                Ok(reason) => relayed(reason),
                Err(error) => Failure::run(format!("lost the {}: {error}", self.peer)),
            }),
        }
    }

    /// Closes the endpoint, after telling the peer of a `failure`. The caller keeps the test's
    /// connections and any unanswered request until then, so that the reason arrives first.
    pub(crate) async fn part(&self, failure: Option<&Failure>) {
        let parting = async {
            if let Some(failure) = failure {
                self.endpoint.send(FAILED, failure.to_string()).await?;
            }
            self.endpoint.close().await
        };
        // The outcome is settled, and the peer may well be gone.
        let _ = timeout(PARTING, parting).await;
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("the control messages have string keys")
}

pub(crate) async fn reply(request: Request, answer: &impl Serialize) -> Result<()> {
    Ok(request.reply(encode(answer)).await?)
}
