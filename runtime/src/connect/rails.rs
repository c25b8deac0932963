//! Gives an endpoint its rails: the terms at the end of the hello, and the setup of each later rail.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::io::DuplexStream;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use super::channel::Channel;
use super::negotiation::{self, Ports};
use super::rail_socket;
use super::standby::BareSocket;
use super::{preamble, within};
use crate::context::Resources;
use crate::rails::{Made, Maker, Order, Plan, Rails};
use crate::tls::{self, Session};
use crate::transport::{Link, Route, RouteChoice};
use crate::wire::hello::Hello;
use crate::{Error, ErrorKind, RailCount, Result, TransportInfo};

/// The transport that an endpoint falls back to.
const FALLBACK: &str = "tcp";

/// What the hello has settled, as each later rail needs it.
pub(super) struct Origin {
    pub(super) context: Arc<Resources>,
    pub(super) worker: u64,
    pub(super) transport: &'static str,
    /// Whether the transport's links are sockets that the runtime gives it.
    pub(super) takes_socket: bool,
    pub(super) initiator: bool,
    pub(super) local: SocketAddr,
    pub(super) peer: SocketAddr,
    /// The name that was dialled.
    pub(super) host: Option<String>,
    pub(super) certificate: Option<Box<[u8]>>,
}

impl Origin {
    /// Both sides come to the same plan. There is none if one link is all that the endpoint can have.
    pub(super) fn plan(&self, theirs: &Hello, setting: RailCount, ports: Ports) -> Option<Plan> {
        let config = &self.context.config;
        let count = match setting {
            RailCount::Auto => ports.equal.min(2),
            RailCount::All => ports.all.min(RailCount::MOST),
            RailCount::Exactly(count) => count,
        };
        let falls_back = !self.takes_socket
            && self.context.transports.iter().any(|it| it.name() == FALLBACK)
            && theirs.transports.iter().any(|name| name == FALLBACK);
        let retries = config.retry_timeout() * (u32::from(config.retry_count()) + 1);
        (count > 1 || falls_back).then(|| Plan {
            is_initiator: self.initiator,
            setting,
            count: count.into(),
            has_standby: !self.takes_socket,
            falls_back,
            send_budget: config.send_budget(),
            // The liveness deadline would report no cause.
            patience: config.liveness().map_or(retries, |deadline| deadline * 3 / 4),
        })
    }

    /// Joins the `first` link and the hello's `channel`, whose session has been taken, into rails.
    pub(super) async fn start(
        self,
        plan: Plan,
        first: Box<dyn Link>,
        mut channel: Channel,
    ) -> Result<Rails> {
        let first = self.describe(first, self.transport, &channel);
        let mut standby = None;
        if plan.has_standby {
            // A session numbers its records, so each link needs one of its own.
            if self.context.config.encrypts() {
                self.greet(&mut channel).await?;
            }
            standby = Some(self.link(channel, plan.falls_back.then_some(FALLBACK), None).await?);
        }
        Ok(Rails::new(plan, first, standby, self.into_maker(plan)))
    }

    /// Each setup is a task of its own, which keeps TLS and the ranking of ports from under the worker's lock.
    fn into_maker(self, plan: Plan) -> Maker {
        let (origin, runtime) = (Arc::new(self), Handle::current());
        Box::new(move |order, tunnel| {
            let origin = origin.clone();
            let patience = origin.context.config.connect_timeout();
            let setup = async move { within(patience, origin.make(plan, order, tunnel)).await };
            // A set aborts its task when it is dropped.
            let mut task = JoinSet::new();
            task.spawn_on(setup, &runtime);
            Box::pin(async move {
                let ended = || Err(Error::new(ErrorKind::Io, "the setup of a rail ended early"));
                task.join_next().await.and_then(Result::ok).unwrap_or_else(ended)
            })
        })
    }

    async fn make(&self, plan: Plan, order: Order, tunnel: DuplexStream) -> Result<Made> {
        let mut channel = Channel::tunnelled(tunnel, self.initiator, self.local, self.peer);
        if order.is_standby || self.takes_socket {
            let patience = self.context.config.connect_timeout() / 3;
            let socket = rail_socket::meet(&mut channel, &order, patience).await?;
            channel = Channel::new(socket, self.initiator)?;
        }
        self.greet(&mut channel).await?;
        match order.is_standby {
            true => self.link(channel, plan.falls_back.then_some(FALLBACK), None).await,
            false => self.link(channel, Some(self.transport), order.choice).await,
        }
    }

    async fn greet(&self, channel: &mut Channel) -> Result<()> {
        preamble::greet(channel, &self.context.config, self.host.as_deref()).await?;
        let certificate = channel.session.as_ref().and_then(Session::peer_certificate);
        if certificate != self.certificate.as_deref() {
            let text = "a rail's certificate is not the one of its endpoint";
            return Err(Error::new(ErrorKind::Authentication, text));
        }
        Ok(())
    }

    /// Makes a link of the transport with this `name`, or else of the bare socket.
    async fn link(
        &self,
        mut channel: Channel,
        name: Option<&'static str>,
        choice: Option<RouteChoice>,
    ) -> Result<Made> {
        let mut link: Box<dyn Link>;
        match self.context.transports.iter().find(|it| Some(it.name()) == name) {
            Some(transport) => {
                (link, channel) =
                    negotiation::repeat(channel, self.worker, &**transport, choice).await?;
            }
            None => link = Box::new(BareSocket::new(channel.share_socket()?)?),
        }
        if let Some(session) = channel.session.take().filter(|_| self.context.config.encrypts()) {
            link = tls::wrap(session, link);
        }
        Ok(self.describe(link, name.unwrap_or(FALLBACK), &channel))
    }

    fn describe(&self, link: Box<dyn Link>, name: &'static str, channel: &Channel) -> Made {
        let properties = link.properties();
        let (mut details, local, peer) =
            (properties.details, channel.local.ip(), channel.peer.ip());
        let route = properties.route.unwrap_or_else(|| {
            details.extend([("local", local.to_string()), ("peer", peer.to_string())]);
            Route { local, peer }
        });
        Made { link, transport: TransportInfo { name, details, fallbacks: Vec::new() }, route }
    }
}
