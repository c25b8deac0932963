//! Accepting connections.

use std::collections::VecDeque;
use std::fs::File;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{fmt, io};

use futures::Stream;
use futures::future::{Either, select};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tracing::Instrument;

use crate::connect::channel::Channel;
use crate::connect::{establish, hello, within};
use crate::driver::Shared;
use crate::{Endpoint, Error, ErrorKind, Result};

const MOST_HELLOS: usize = 1024;
/// While hellos are at their cap, a connection that has been silent this long loses its place.
const GRACE: Duration = Duration::from_secs(1);
/// With more endpoints than this not accepted, those that have ended and been read are dropped.
const PRUNE_FROM: usize = 1024;
const MOST_REFUSALS: usize = 64;
/// The kernel does not say when descriptors or memory come free.
const SCARCITY_PAUSE: Duration = Duration::from_millis(100);

/// Takes connections for a worker. It is also a [`Stream`] of them.
///
/// Peers connect in the background, and their messages reach [`Worker::recv`](crate::Worker::recv)
/// whether or not they have been accepted. Dropping the listener frees the port, and closes the
/// endpoints that were not accepted.
#[must_use = "dropping a listener frees its port"]
pub struct Listener {
    state: Arc<State>,
    address: SocketAddr,
    task: JoinHandle<()>,
}

struct State(Mutex<Queues>);

struct Queues {
    socket: Option<TcpListener>,
    endpoints: VecDeque<Endpoint>,
    refusals: VecDeque<Error>,
    wakers: Vec<Waker>,
    /// Whether the task that takes connections is gone.
    stopped: bool,
}

impl State {
    fn lock(&self) -> MutexGuard<'_, Queues> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut Queues)) {
        let mut queues = self.lock();
        change(&mut queues);
        let wakers: Vec<Waker> = std::mem::take(&mut queues.wakers);
        drop(queues);
        wakers.into_iter().for_each(Waker::wake);
    }

    fn report(&self, outcome: Result<Endpoint>) {
        match outcome {
            Ok(endpoint) => self.change(|queues| {
                if queues.endpoints.len() >= PRUNE_FROM && queues.endpoints.len().is_multiple_of(64)
                {
                    queues.endpoints.retain(|endpoint| !endpoint.is_spent());
                }
                queues.endpoints.push_back(endpoint);
            }),
            Err(error) => {
                tracing::warn!(%error, "a peer could not connect");
                self.change(|queues| {
                    queues.refusals.truncate(MOST_REFUSALS - 1);
                    queues.refusals.push_front(error);
                });
            }
        }
    }

    fn poll<T>(
        &self,
        cx: &Context<'_>,
        take: impl FnOnce(&mut Queues) -> Option<T>,
    ) -> Poll<Result<T>> {
        let mut queues = self.lock();
        if let Some(taken) = take(&mut queues) {
            return Poll::Ready(Ok(taken));
        }
        if queues.stopped {
            return Poll::Ready(Err(Error::new(
                ErrorKind::Closed,
                "the listener's tokio runtime has shut down",
            )));
        }
        if !queues.wakers.iter().any(|waker| waker.will_wake(cx.waker())) {
            queues.wakers.push(cx.waker().clone());
        }
        Poll::Pending
    }

    fn poll_socket(&self, cx: &mut Context<'_>) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        self.lock().socket.as_ref().map_or(Poll::Pending, |socket| socket.poll_accept(cx))
    }
}

impl Listener {
    pub(super) fn new(shared: Arc<Shared>, socket: TcpListener) -> Result<Self> {
        let address: SocketAddr =
            socket.local_addr().map_err(|cause| Error::io("cannot listen", cause))?;
        let (endpoints, refusals, wakers) = Default::default();
        let queues: Queues =
            Queues { socket: Some(socket), endpoints, refusals, wakers, stopped: false };
        let state: Arc<State> = Arc::new(State(Mutex::new(queues)));
        let acceptor: Acceptor =
            Acceptor { shared, state: state.clone(), spare: spare_descriptor() };
        Ok(Self { state, address, task: tokio::spawn(acceptor.run()) })
    }

    /// The address that it listens on, with the port that was picked.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The next peer that has connected. No peer can make this fail.
    ///
    /// # Cancel safety
    /// Dropping the future loses no endpoint.
    pub async fn accept(&self) -> Result<Endpoint> {
        poll_fn(|cx| self.state.poll(cx, |queues| queues.endpoints.pop_front())).await
    }

    /// Why the next peer failed to connect. The latest 64 reasons are kept; all are logged.
    ///
    /// # Cancel safety
    /// Dropping the future loses no reason.
    pub async fn failed_connect(&self) -> Error {
        let (Ok(error) | Err(error)) =
            poll_fn(|cx| self.state.poll(cx, |queues| queues.refusals.pop_back())).await;
        error
    }
}

impl Stream for Listener {
    type Item = Result<Endpoint>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.state.poll(cx, |queues| queues.endpoints.pop_front()).map(Some)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.task.abort();
        let mut queues = self.state.lock();
        let rest = (queues.socket.take(), std::mem::take(&mut queues.endpoints));
        drop(queues);
        drop(rest);
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("address", &self.address).finish_non_exhaustive()
    }
}

/// Takes sockets and runs their hellos.
struct Acceptor {
    shared: Arc<Shared>,
    state: Arc<State>,
    /// Given up when descriptors run out, to take the waiting connection and turn it away.
    spare: Option<File>,
}

fn spare_descriptor() -> Option<File> {
    File::open("/dev/null").ok()
}

impl Acceptor {
    async fn run(mut self) {
        let mut hellos: JoinSet<()> = JoinSet::new();
        let crowded: watch::Sender<bool> = watch::Sender::new(false);
        loop {
            let accepted = poll_fn(|cx| {
                while let Poll::Ready(Some(_)) = hellos.poll_join_next(cx) {}
                let full: bool = hellos.len() >= MOST_HELLOS;
                crowded.send_if_modified(|crowded| std::mem::replace(crowded, full) != full);
                if full { Poll::Pending } else { self.state.poll_socket(cx) }
            });
            match accepted.await {
                Ok((socket, peer)) => {
                    let (shared, state, crowded) =
                        (self.shared.clone(), self.state.clone(), crowded.subscribe());
                    let hello = async move {
                        let outcome = within(
                            shared.config.connect_timeout(),
                            welcome(&shared, socket, crowded),
                        )
                        .await;
                        state.report(
                            outcome.map_err(|error| error.context(format_args!("peer {peer}"))),
                        );
                    };
                    hellos.spawn(hello.instrument(tracing::info_span!("accept", %peer)));
                }
                Err(cause) => self.recover(Error::io("cannot accept a connection", cause)).await,
            }
        }
    }

    async fn recover(&mut self, error: Error) {
        if error.kind() != ErrorKind::Exhausted {
            return self.state.report(Err(error));
        }
        self.spare = None;
        let turned_away = poll_fn(|cx| Poll::Ready(self.state.poll_socket(cx).map_ok(drop))).await;
        self.spare = spare_descriptor();
        // Accepting fails for lack of a descriptor even when nobody is waiting.
        if let Poll::Ready(outcome) = turned_away {
            self.state.report(Err(error));
            if outcome.is_err() {
                tokio::time::sleep(SCARCITY_PAUSE).await;
            }
        }
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.state.change(|queues| queues.stopped = true);
    }
}

async fn welcome(
    shared: &Arc<Shared>,
    socket: TcpStream,
    mut crowded: watch::Receiver<bool>,
) -> Result<Endpoint> {
    let mut channel: Channel = Channel::new(socket, false)?;
    let displaced = async {
        tokio::time::sleep(GRACE).await;
        drop(crowded.wait_for(|&crowded| crowded).await);
    };
    match select(pin!(hello::greet(&mut channel, &shared.config, None)), pin!(displaced)).await {
        Either::Left((greeted, _)) => greeted?,
        Either::Right(_) => {
            return Err(Error::new(
                ErrorKind::TimedOut,
                "silent while too many hellos are pending",
            ));
        }
    }
    establish(shared, channel).await
}
