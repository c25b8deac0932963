//! From a TCP connection to an endpoint: the hello, and the choice of transport.

pub(crate) mod channel;
pub(crate) mod hello;
pub(crate) mod socket;

use std::sync::Arc;
use std::time::Duration;

use self::channel::{Channel, Note};
use self::hello::Hello;
use crate::api::Facts;
use crate::driver::{self, Shared};
use crate::protocol::Terms;
use crate::tls::Session;
use crate::transport::{Link, Properties, Setup, Transport};
use crate::{Endpoint, Error, ErrorKind, Fallback, Result, TransportInfo};

/// Runs the rest of the hello on a channel whose [preambles](hello::greet) have been swapped.
pub(crate) async fn establish(shared: &Arc<Shared>, mut channel: Channel) -> Result<Endpoint> {
    shared.with(|core| core.engine.check_room())?;
    let ours: Hello = Hello {
        worker: shared.id,
        max_message_len: shared.config.max_message_len(),
        transports: shared.transports.iter().map(|transport| transport.name().to_owned()).collect(),
    };
    channel.send(Note::Hello, &ours.encode()).await?;
    let theirs: Hello = match channel.recv().await? {
        (Note::Hello, body) => Hello::decode(&body)?,
        _ => return Err(Error::protocol("the hello is missing")),
    };

    let mut setup: Setup = Setup::new(channel);
    let (mut link, name, fallbacks) = choose(shared, &mut setup, &ours, &theirs).await?;
    let (mut channel, socket_taken) = setup.finish();
    let session: Option<Session> = channel.session.take();
    let certificate: Option<Box<[u8]>> =
        session.as_ref().and_then(Session::peer_certificate).map(Box::from);
    if let Some(session) = session.filter(|_| shared.config.encrypts()) {
        link = session.wrap(link);
    }

    let Properties { eager_limit, piece_len, placement, mut details } = link.properties();
    details.extend(shared.config.tls_mode().map(|mode| ("tls", mode.name().to_owned())));
    let transport: TransportInfo = TransportInfo { name, details, fallbacks };
    tracing::info!(%transport, "connected");
    let terms: Terms = Terms {
        name: format!("peer {}", channel.peer),
        eager_limit: shared.config.eager_limit().unwrap_or(eager_limit),
        piece_len,
        placement,
        max_message_len: theirs.max_message_len,
    };
    let facts: Facts = Facts {
        local: channel.local,
        peer: channel.peer,
        peer_worker: theirs.worker,
        calls: 0.into(),
        datagram_ports: 0.into(),
        transport,
        certificate,
    };
    Ok(driver::start(shared, link, terms, facts, (!socket_taken).then_some(channel.socket)))
}

/// Tries the transports that both sides offer, in the connecting side's order.
async fn choose(
    shared: &Shared,
    setup: &mut Setup,
    ours: &Hello,
    theirs: &Hello,
) -> Result<(Box<dyn Link>, &'static str, Vec<Fallback>)> {
    let mut order: Vec<&Arc<dyn Transport>> = shared.transports.iter().collect();
    let their_rank = |transport: &Arc<dyn Transport>| {
        theirs.transports.iter().position(|name| name == transport.name())
    };
    if !setup.is_initiator() {
        // Those that the peer lacks keep their places, so that the better ones are reported.
        let mut shared_ones: Vec<&Arc<dyn Transport>> =
            order.iter().copied().filter(|each| their_rank(each).is_some()).collect();
        shared_ones.sort_by_key(|each| std::cmp::Reverse(their_rank(each)));
        for place in order.iter_mut().filter(|each| their_rank(each).is_some()) {
            *place = shared_ones.pop().expect("there is one for each place");
        }
    }
    let mut fallbacks: Vec<Fallback> = Vec::new();
    for transport in order {
        let reason: String = if their_rank(transport).is_some() {
            let attempt: Result<Box<dyn Link>> = transport.connect(setup).await;
            match setup.conclude(attempt).await? {
                Ok(link) => return Ok((link, transport.name(), fallbacks)),
                Err(error) => error.to_string(),
            }
        } else {
            format!("the peer offers only {}", theirs.transports.join(", "))
        };
        tracing::info!(transport = transport.name(), reason, "transport not usable");
        fallbacks.push(Fallback { transport: transport.name(), reason });
    }
    let reasons: Vec<String> = fallbacks.iter().map(Fallback::to_string).collect();
    let allowed: String = ours.transports.join(", ");
    let text: String =
        format!("none of the transports allowed ({allowed}) works: {}", reasons.join("; "));
    Err(Error::new(ErrorKind::Unavailable, text))
}

/// Gives a hello its deadline. The future is boxed since it is large and runs once.
pub(crate) async fn within<T>(
    patience: Duration,
    hello: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::time::timeout(patience, Box::pin(hello)).await.unwrap_or_else(|_| {
        let text: String =
            format!("the hello did not finish within the connect_timeout of {patience:?}");
        Err(Error::new(ErrorKind::TimedOut, text))
    })
}
