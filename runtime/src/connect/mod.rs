//! From a TCP connection to an endpoint: the preambles, the hello, and the choice of transport.

pub(crate) mod channel;
mod deadline;
#[cfg(feature = "tls")]
mod handshake;
mod negotiation;
pub(crate) mod preamble;
mod rail_socket;
mod rails;
pub(crate) mod socket;
mod standby;

use std::sync::Arc;

use self::channel::Channel;
pub(crate) use self::deadline::within;
use self::negotiation::Chosen;
use self::rails::Origin;
use crate::driver::{self, EndpointInfo, Handle, Shared};
use crate::proto::Parameters;
use crate::tls::{self, Session};
use crate::transport::Properties;
use crate::wire::hello::{Features, Hello, Note};
use crate::{Error, ErrorKind, Result, TransportInfo};

/// Runs the rest of the hello on a channel whose [preambles](preamble::greet) have been swapped. `host` is
/// the name that was dialled.
pub(crate) async fn establish(
    shared: &Arc<Shared>,
    mut channel: Channel,
    host: Option<&str>,
) -> Result<Arc<Handle>> {
    let (context, config) = (&shared.context, &shared.context.config);
    let room = shared.with(|core| core.engine.make_room());
    let ours = Hello {
        context: context.id,
        max_message_len: config.max_message_len(),
        transports: context.transports.iter().map(|each| each.name().to_owned()).collect(),
        features: Features::SUPPORTED,
        refusal: room.as_ref().err().map(Error::to_string),
        rails: config.rails(),
    };
    channel.send(Note::Hello, &ours.encode()).await?;
    let theirs = match channel.recv().await? {
        (Note::Hello, body) => Hello::decode(&body)?,
        _ => return Err(Error::protocol("the hello is missing")),
    };
    let features = ours.features.shared_with(theirs.features);
    if let Err(reason) = room {
        if !features.has(Features::REFUSAL) {
            negotiation::fail_each(channel, &ours, &theirs, &reason).await;
        }
        return Err(reason);
    }
    if let Some(reason) = &theirs.refusal {
        return Err(Error::new(ErrorKind::Exhausted, format!("at the peer: {reason}")));
    }

    let worker = context.number_of(&**shared);
    let rails = ours.rails.shared_with(theirs.rails);
    let Chosen { mut link, name, fallbacks, mut channel, socket_taken, ports } =
        negotiation::choose(channel, worker, &context.transports, &theirs, rails).await?;
    let session = channel.session.take();
    let certificate: Option<Box<[u8]>> =
        session.as_ref().and_then(Session::peer_certificate).map(Box::from);
    if let Some(session) = session.filter(|_| config.encrypts()) {
        link = tls::wrap(session, link);
    }

    let (local, peer) = (channel.local, channel.peer);
    let origin = Origin {
        context: context.clone(),
        worker,
        transport: name,
        takes_socket: socket_taken,
        initiator: channel.initiator,
        local,
        peer,
        host: host.map(Into::into),
        certificate: certificate.clone(),
    };
    let (mut socket, mut board) = (None, None);
    match ports.and_then(|ports| origin.plan(&theirs, rails, ports)) {
        Some(plan) => {
            let rails = Box::pin(origin.start(plan, link, channel)).await?;
            (board, link) = (Some(rails.board()), Box::new(rails));
        }
        None => socket = channel.into_socket().filter(|_| !socket_taken),
    }

    let Properties {
        eager_limit,
        piece_len,
        batch_len,
        has_deep_queues,
        placement,
        mut details,
        ..
    } = link.properties();
    details.extend(config.tls_mode().map(|mode| ("tls", mode.name().to_owned())));
    let transport = TransportInfo { name, details, fallbacks };
    tracing::info!(%transport, features = features.0, "connected");
    let parameters = Parameters {
        name: format!("peer {peer}"),
        eager_limit: config.eager_limit().unwrap_or(eager_limit),
        piece_len,
        has_deep_queues,
        placement,
        max_message_len: theirs.max_message_len,
        features,
    };
    let info = EndpointInfo {
        local,
        peer,
        peer_context: theirs.context,
        maps_regions: context
            .memory_transports()
            .iter()
            .any(|it| it.name() == name && it.maps_regions()),
        batch_len,
        calls: 0.into(),
        datagram_ports: 0.into(),
        transport,
        certificate,
        rails: board,
    };
    Ok(driver::start(shared, link, parameters, info, socket))
}
