//! Senders that a receiver ignores.

use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use futures::join;
use tagwire::Endpoint;
use tokio::time::timeout;

use super::DATA;
use super::pattern::pattern;
use super::stage::{Stage, echo};

/// Sends until one send has waited for a second, and returns how many went before it.
async fn flood(peer: &Endpoint, most: usize, payload: impl Fn(usize) -> Bytes) -> usize {
    for seed in 0..most {
        match timeout(Duration::from_secs(1), peer.send(DATA, payload(seed))).await {
            Ok(sent) => sent.unwrap(),
            Err(_) => return seed,
        }
    }
    panic!("all {most} messages were admitted with nobody receiving");
}

pub async fn a_flood_leaves_the_receiver_under_64_mib(stage: Stage) {
    let count = stage.amount(2_000_000, 200_000);
    let (mut puppet, address) = stage.puppet_server("").await;
    let peer = stage.client("").connect(address).await.unwrap();
    let admitted = flood(&peer, count, |seed| pattern(seed, 1024)).await;
    let stalled = puppet.process.peak_resident();
    let sending = async {
        for seed in admitted..count {
            peer.send(DATA, pattern(seed, 1024)).await.unwrap();
        }
    };
    let command = format!("drain {count} 1024");
    join!(puppet.ask(&command), sending);
    let peak = puppet.process.peak_resident();
    println!("the sender waited after {admitted}; resident then {stalled}, at most {peak}");
    assert!(peak < 64 << 20, "the receiver grew to {peak} bytes");
}

pub async fn the_worker_budget_bounds_many_flooders_and_starves_nobody(stage: Stage) {
    const LEN: usize = 4000;
    let (mut puppet, address) = stage.puppet_server("worker_budget=4m").await;
    let (worker, before) = (stage.client("send_budget=256k"), puppet.process.resident());
    let mut flooders = Vec::new();
    for _ in 0..stage.amount(16, 8) {
        flooders.push(worker.connect(address).await.unwrap());
    }
    let floods = flooders.iter().map(|peer| flood(peer, 100_000, |_| pattern(0, LEN)));
    let admitted: usize = join_all(floods).await.into_iter().sum();
    // Their own budgets would hold 16 MiB each. Each link also has buffers of its own.
    let grown = puppet.process.peak_resident() - before;
    assert!(grown < (8 + 2 * flooders.len() as u64) << 20, "the receiver grew by {grown} bytes");

    let newcomer = worker.connect(address).await.unwrap();
    for (seed, len) in [8, 1 << 20, LEN].into_iter().cycle().take(30).enumerate() {
        echo(&newcomer, seed, len).await;
    }
    puppet.ask(&format!("drain-any-order {admitted} {LEN}")).await;
}
