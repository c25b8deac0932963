//! The choice of transport: attempts in turn, each ended by a swap of outcomes.

use std::net::SocketAddr;
use std::sync::Arc;

use futures::future::BoxFuture;

use super::channel::Channel;
use super::{deadline, rail_socket};
use crate::transport::{Link, RouteChoice, Setup, SetupChannel, Transport, printable};
use crate::wire::hello::{Features, Hello, Note};
use crate::{Error, ErrorKind, Fallback, RailCount, Result};

/// The transport that both sides have agreed on.
pub(super) struct Chosen {
    pub(super) link: Box<dyn Link>,
    pub(super) name: &'static str,
    pub(super) fallbacks: Vec<Fallback>,
    pub(super) channel: Channel,
    /// Whether the link is the channel's own socket.
    pub(super) socket_taken: bool,
    /// `None` unless both sides can make rails of this transport.
    pub(super) ports: Option<Ports>,
}

/// How many pairs of ports there can be, and how many of them as fast as the first.
#[derive(Clone, Copy)]
pub(super) struct Ports {
    pub(super) all: u8,
    pub(super) equal: u8,
}

impl Ports {
    /// What a side says of itself in its ready note.
    fn offer(link: &dyn Link, attempt: &Attempt, rails: RailCount) -> Vec<u8> {
        match link.properties() {
            properties if properties.route.is_some() => {
                vec![properties.ports, properties.equal_ports]
            }
            _ if !attempt.socket_taken => Vec::new(),
            _ if rails == RailCount::All => {
                vec![rail_socket::count_ports(attempt.channel.local.ip()), 1]
            }
            _ => vec![1, 1],
        }
    }

    fn agree(ours: &[u8], theirs: &[u8]) -> Option<Self> {
        let fewer = |at: usize| Some(*ours.get(at)?.min(theirs.get(at)?).max(&1));
        Some(Self { all: fewer(0)?, equal: fewer(1)? })
    }
}

/// Tries the transports that both sides offer, in the connecting side's order.
pub(super) async fn choose(
    mut channel: Channel,
    worker: u64,
    ours: &[Arc<dyn Transport>],
    theirs: &Hello,
    rails: RailCount,
) -> Result<Chosen> {
    let their_rank = |transport: &&Arc<dyn Transport>| {
        theirs.transports.iter().position(|name| name == transport.name())
    };
    let mut order: Vec<_> = ours.iter().collect();
    if !channel.initiator {
        // Those that the peer lacks keep their places, so that the better ones are reported.
        let mut common: Vec<_> = ours.iter().filter(|each| their_rank(each).is_some()).collect();
        common.sort_by_key(|each| std::cmp::Reverse(their_rank(each)));
        for place in order.iter_mut().filter(|each| their_rank(each).is_some()) {
            *place = common.pop().expect("there is one for each place");
        }
    }
    let mut fallbacks = Vec::new();
    let mut last_failure = None;
    for transport in order {
        let name = transport.name();
        let reason = if their_rank(&transport).is_some() {
            let (made, mut attempt) = Attempt::make(channel, worker, &**transport, None).await;
            let offer = match &made {
                Ok(link) if theirs.features.has(Features::RAILS) => {
                    Ports::offer(&**link, &attempt, rails)
                }
                _ => Vec::new(),
            };
            let outcome = attempt.conclude(made, &offer).await?;
            let ports = Ports::agree(&offer, &attempt.their_offer);
            channel = attempt.channel;
            let socket_taken = attempt.socket_taken;
            match outcome {
                Ok(link) => {
                    return Ok(Chosen { link, name, fallbacks, channel, socket_taken, ports });
                }
                Err(error) => last_failure.insert(error).to_string(),
            }
        } else {
            format!("the peer offers only {}", theirs.transports.join(", "))
        };
        tracing::info!(transport = name, reason, "transport not usable");
        fallbacks.push(Fallback { transport: name, reason });
    }
    let reasons: Vec<_> = fallbacks.iter().map(Fallback::to_string).collect();
    let allowed: Vec<_> = ours.iter().map(|transport| transport.name()).collect();
    let (allowed, reasons) = (allowed.join(", "), reasons.join("; "));
    let text = format!("none of the transports allowed ({allowed}) works: {reasons}");
    Err(last_failure.into_iter().fold(Error::new(ErrorKind::Unavailable, text), Error::caused_by))
}

/// Makes a further link of an endpoint, with a transport that both sides know to take.
pub(super) async fn repeat(
    channel: Channel,
    worker: u64,
    transport: &dyn Transport,
    choice: Option<RouteChoice>,
) -> Result<(Box<dyn Link>, Channel)> {
    let (made, mut attempt) = Attempt::make(channel, worker, transport, choice).await;
    Ok((attempt.conclude(made, &[]).await??, attempt.channel))
}

/// Gives `reason` to a peer that cannot read a refusal in a hello, as the failure of each transport
/// that it tries.
pub(super) async fn fail_each(mut channel: Channel, ours: &Hello, theirs: &Hello, reason: &Error) {
    for _ in ours.transports.iter().filter(|name| theirs.transports.contains(name)) {
        let mut attempt = Attempt::new(channel);
        if attempt.conclude::<()>(Err(reason.clone()), &[]).await.is_err() {
            return;
        }
        channel = attempt.channel;
    }
}

/// One transport's try at making a link.
struct Attempt {
    channel: Channel,
    /// The peer's outcome, once it has come.
    verdict: Option<Result<()>>,
    /// The body of its ready note.
    their_offer: Vec<u8>,
    socket_taken: bool,
}

impl Attempt {
    fn new(channel: Channel) -> Self {
        Self { channel, verdict: None, their_offer: Vec::new(), socket_taken: false }
    }

    /// Has `transport` make its link. The caller [concludes](Self::conclude) the attempt.
    async fn make(
        channel: Channel,
        worker: u64,
        transport: &dyn Transport,
        choice: Option<RouteChoice>,
    ) -> (Result<Box<dyn Link>>, Self) {
        let mut setup = Setup::new(Self::new(channel), worker, choice);
        (transport.connect(&mut setup).await, setup.into_channel())
    }

    /// The peer's next setup message, or `None` if its outcome came instead.
    async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        self.verdict = Some(match self.channel.recv().await? {
            (Note::Setup, message) => return Ok(Some(message)),
            (Note::Ready, offer) => {
                self.their_offer = offer;
                Ok(())
            }
            (Note::Failed, reason) => {
                let text = format!("at the peer: {}", printable(&reason));
                Err(Error::new(ErrorKind::Unavailable, text))
            }
            (Note::Hello, _) => return Err(Error::protocol("a second hello")),
        });
        Ok(None)
    }

    /// Ends the attempt by swapping outcomes. The outer error means that the connection is lost, and
    /// the inner one that the next transport is due.
    async fn conclude<T>(&mut self, ours: Result<T>, offer: &[u8]) -> Result<Result<T>> {
        match &ours {
            Ok(_) => self.channel.send(Note::Ready, offer).await?,
            Err(reason) => {
                let reason = printable(reason.to_string().as_bytes());
                self.channel.send(Note::Failed, reason.as_bytes()).await?;
            }
        }
        let theirs = loop {
            match self.verdict.take() {
                Some(verdict) => break verdict,
                None => drop(self.next().await?),
            }
        };
        Ok(ours.and_then(|made| theirs.map(|()| made)))
    }
}

impl SetupChannel for Attempt {
    fn is_initiator(&self) -> bool {
        self.channel.initiator
    }

    fn local_addr(&self) -> SocketAddr {
        self.channel.local
    }

    fn peer_addr(&self) -> SocketAddr {
        self.channel.peer
    }

    fn send<'a>(&'a mut self, message: &'a [u8]) -> BoxFuture<'a, Result<()>> {
        Box::pin(self.channel.send(Note::Setup, message))
    }

    fn recv(&mut self) -> BoxFuture<'_, Result<Vec<u8>>> {
        Box::pin(async {
            if self.verdict.is_none()
                && let Some(message) = self.next().await?
            {
                return Ok(message);
            }
            Err(match &self.verdict {
                Some(Err(reason)) => reason.clone(),
                _ => Error::protocol("the peer ended the transport's setup early"),
            })
        })
    }

    fn restart_deadline(&mut self) {
        deadline::restart();
    }

    fn take_socket(&mut self) -> Result<std::net::TcpStream> {
        self.channel.share_socket().inspect(|_| self.socket_taken = true)
    }
}
