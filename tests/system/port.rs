//! A listener under a crowd of peers, and short of descriptors.

use std::collections::HashSet;

use futures::future::join_all;
use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

use super::puppet::Puppet;
use super::stage::{Stage, echo};

pub async fn five_hundred_connects_at_once_all_succeed(stage: Stage) {
    let settings = if stage.emulated { "connect_timeout=120s liveness=120s" } else { "" };
    let (mut puppet, address) = stage.puppet_server(settings).await;
    let worker = stage.client(settings);
    let peers = join_all((0..500).map(async |seed| {
        let peer = worker.connect(address).await.unwrap();
        assert_eq!(peer.transport().name(), stage.transport);
        echo(&peer, seed, 1000).await;
        peer
    }));
    let peers = peers.await;
    assert_eq!(peers.iter().map(|peer| peer.local_addr()).collect::<HashSet<_>>().len(), 500);
    puppet.ask("await-open 500").await;
}

/// Lets the puppet open `spare` more descriptors, or any number.
fn ration(puppet: &Puppet, spare: Option<u64>) {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = spare.map(|spare| puppet.process.limit_for(spare)).or(maximum);
    prlimit(Some(puppet.pid()), Resource::Nofile, Rlimit { current, maximum }).unwrap();
}

/// One more descriptor is allowed each time, so that each step of a connect fails in turn.
pub async fn running_out_of_descriptors_fails_one_connect(stage: Stage) {
    let (server, address) = stage.puppet_server("").await;
    let worker = stage.client("");
    let earlier = worker.connect(address).await.unwrap();
    echo(&earlier, 0, 8).await;
    for spare in 0.. {
        ration(&server, Some(spare));
        let outcome = worker.connect(address).await;
        echo(&earlier, 0, 1000).await;
        match outcome {
            Ok(peer) => {
                assert!(spare > 0, "the limit had no effect");
                echo(&peer, 0, 1000).await;
                break;
            }
            Err(error) => {
                assert!(error.kind() != tagwire::ErrorKind::TimedOut && spare < 20, "{error}")
            }
        }
    }
    ration(&server, None);
    echo(&worker.connect(address).await.unwrap(), 0, 1 << 20).await;

    let (_worker, listener) = stage.server("").await;
    let (mut client, earlier) = stage.puppet_client(&listener, "").await;
    for spare in 0.. {
        ration(&client, Some(spare));
        let outcome = client.ask(&format!("try-connect {}", listener.local_addr())).await;
        echo(&earlier, 0, 1000).await;
        if outcome == "ok" {
            assert!(spare > 0, "the limit had no effect");
            break;
        }
        assert!(outcome.contains("ulimit -n") && spare < 20, "no remedy in: {outcome}");
    }
}
