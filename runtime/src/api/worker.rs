//! The worker: one matching context with its endpoints and memory.

use std::fmt::{self, Debug};
use std::sync::Arc;

use tokio::net::TcpStream;
use tracing::Instrument;

use super::operation::Scope;
use crate::config::unknown;
use crate::connect::channel::Channel;
use crate::connect::{establish, hello, socket};
use crate::driver::Shared;
use crate::transport::Transport;
use crate::{Address, Config, Counters, Endpoint, Error, ErrorKind, Listener, Result};

/// Makes endpoints, receives from all of them, and owns the memory that they use.
///
/// Clones share one worker. Its state is behind one lock, so for more cores make more workers.
/// It needs a tokio runtime with I/O and time enabled, of either scheduler.
#[derive(Clone)]
pub struct Worker(pub(super) Arc<Owner>);

pub(super) struct Owner {
    pub(super) shared: Arc<Shared>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shared.on_drop(|core| core.engine.stop_reading_any_source());
    }
}

impl Worker {
    /// Makes a worker over `transports`, best first. If the configuration names transports, it
    /// keeps only those, in that order.
    ///
    /// Most programs call `tagwire::worker` instead, which passes the built-in ones.
    pub fn new(
        config: Config,
        transports: impl IntoIterator<Item = Arc<dyn Transport>>,
    ) -> Result<Self> {
        let given: Vec<Arc<dyn Transport>> = transports.into_iter().collect();
        let known: Vec<&str> = given.iter().map(|transport| transport.name()).collect();
        let wanted: Vec<&str> = match config.transports() {
            [] => known.clone(),
            names => names.iter().map(String::as_str).collect(),
        };
        let mut kept: Vec<Arc<dyn Transport>> = Vec::new();
        for name in wanted {
            let index: Option<usize> = known.iter().position(|known| *known == name);
            let index: usize =
                index.ok_or_else(|| unknown("transport", name, known.iter().copied()))?;
            if !kept.iter().any(|transport| transport.name() == name) {
                kept.push(given[index].clone());
            }
        }
        if kept.is_empty() {
            return Err(Error::new(
                ErrorKind::Config,
                "a worker needs a transport; enable the feature of one",
            ));
        }
        Ok(Self(Arc::new(Owner { shared: Arc::new(Shared::new(config, kept.into())?) })))
    }

    /// The worker's settings.
    pub fn config(&self) -> &Config {
        &self.shared().config
    }

    /// The names of the transports that it offers to peers, best first.
    pub fn transports(&self) -> Vec<&'static str> {
        self.shared().transports.iter().map(|transport| transport.name()).collect()
    }

    /// The totals of all endpoints that it has had, and the memory that is pinned now.
    pub fn counters(&self) -> Counters {
        let mut counters: Counters = self.shared().with(|core| core.worker_counters());
        counters.pinned_bytes =
            self.shared().transports.iter().map(|each| each.pinned_bytes()).sum();
        counters
    }

    /// Listens on a TCP port, through which peers connect over any transport.
    ///
    /// `"[::]:7400"` takes both IPv6 and IPv4, and port 0 picks a free port.
    ///
    /// # Cancel safety
    /// Dropping the future leaves nothing behind.
    pub async fn listen(&self, address: impl Into<Address>) -> Result<Listener> {
        Listener::new(self.shared().clone(), socket::bind(&address.into()).await?)
    }

    /// Connects to a listener, such as `"node2:7400"`, over the best transport that works. The
    /// listener may be this worker's own.
    ///
    /// # Cancel safety
    /// Dropping the future hangs up. The peer may see an endpoint that fails at once.
    pub async fn connect(&self, address: impl Into<Address>) -> Result<Endpoint> {
        let shared: &Arc<Shared> = self.shared();
        let patience: std::time::Duration = shared.config.connect_timeout();
        let address: Address = address.into();
        let socket: TcpStream = socket::dial(&address, patience).await?;
        let mut channel: Channel = Channel::new(socket, true)?;
        let peer: std::net::SocketAddr = channel.peer;
        let hello = async {
            hello::greet(&mut channel, &shared.config, address.host()).await?;
            establish(shared, channel).await
        };
        let outcome = crate::connect::within(patience, hello)
            .instrument(tracing::info_span!("connect", %peer));
        let outcome: Result<Endpoint> =
            outcome.await.map_err(|error| error.context(format_args!("cannot connect to {peer}")));
        outcome.inspect_err(|error| tracing::warn!(%error, "connect failed"))
    }
}

impl Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("transports", &self.transports()).finish_non_exhaustive()
    }
}
