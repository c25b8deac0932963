//! A seeded mix of every operation with drops, closes and kills.
//!
//! In each round this process listens with random settings, and puppets visit it in one
//! [session] after another until they are killed. The seed fixes every choice, but not the timing.

mod lanes;
mod session;

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime};

use fastrand::Rng;
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use tagwire::{ErrorKind, Worker};
use tokio::sync::Notify;
use tokio::time::sleep;

use super::BOTH;
use super::puppet::Puppet;
use super::stage::{Stage, variable};

/// Liveness is off, so that a lost wakeup is a hang.
fn settings(random: &mut Rng) -> String {
    let choices: [(&str, &[&str]); 7] = [
        ("send_budget", &["64k", "1m", "128m"]),
        ("receive_budget", &["64k", "300k", "16m"]),
        ("header_budget", &["64", "1000"]),
        ("worker_budget", &["64k", "2m", "256m"]),
        ("eager_limit", &["0", "200", "8k", "64k"]),
        ("coalesce", &["on", "on", "off"]),
        ("spin", &["off", "off", "30us"]),
    ];
    let words = choices.map(|(name, values)| format!("{name}={}", random.choice(values).unwrap()));
    format!("liveness=off connect_timeout=60s {}", words.join(" "))
}

/// A puppet's part. Only a kill ends it.
pub async fn visit(worker: &Worker, host: &str, seed: u64) {
    let mut random = Rng::with_seed(seed);
    loop {
        let peer = worker.connect(host).await.unwrap();
        session::as_visitor(worker, peer, random.fork()).await.unwrap();
    }
}

#[derive(Default)]
struct Tally {
    /// The processes that have been killed.
    killed: RefCell<Vec<u32>>,
    /// The visitor of each session that has ended well.
    completed: RefCell<Vec<u32>>,
    cut_short: Cell<usize>,
    progress: Notify,
}

/// Starts a visitor, lets some sessions end, and kills it in the middle of another.
async fn haunt(stage: Stage, address: SocketAddr, tally: &Tally, mut random: Rng) {
    let threads = if random.bool() { "threads" } else { "" };
    let words = stage.client_words(&format!("{} {threads}", settings(&mut random)));
    let mut puppet = Puppet::start(stage.test, &words);
    puppet.tell(&format!("chaos {address} {}", random.u32(..))).await;
    // Only its own sessions count, so that no kill covers for one that hangs.
    let (pid, lifetime) = (puppet.process.0, random.usize(1..stage.amount(10, 3)));
    let living = async {
        while tally.completed.borrow().iter().filter(|each| **each == pid).count() < lifetime {
            tally.progress.notified().await;
        }
        let longest = if stage.emulated { 500 } else { 20 };
        sleep(Duration::from_millis(random.u64(..longest))).await;
    };
    tokio::select! {
        () = living => {}
        _ = puppet.answer() => unreachable!("a visitor never finishes"),
    }
    tally.killed.borrow_mut().push(puppet.process.0);
    puppet.kill().await;
}

async fn round(stage: Stage, tally: &Tally, mut random: Rng) {
    let (worker, listener) = stage.server(&settings(&mut random)).await;
    let ledger = worker.expose(worker.alloc(16).await.unwrap(), BOTH).await.unwrap();
    let visitors =
        (0..stage.amount(3, 2)).map(|_| haunt(stage, listener.local_addr(), tally, random.fork()));
    let mut visitors = std::pin::pin!(join_all(visitors));
    let mut watching = std::pin::pin!(lanes::watch_all_peers(&worker, random.fork()));
    let host = async |peer, random| {
        let visitor = Cell::new(None);
        match session::as_host(&worker, peer, ledger.key(), &visitor, random).await {
            Ok(()) => tally.completed.borrow_mut().extend(visitor.get()),
            Err(error) => {
                let killed = visitor.get().is_none_or(|pid| tally.killed.borrow().contains(&pid));
                assert!(killed, "a session with a living visitor failed: {error:?}");
                // A visitor that is killed while it closes has still said all that it had to.
                let kind = error.kind();
                assert!(kind == ErrorKind::PeerLost || kind == ErrorKind::Closed, "{error:?}");
                tally.cut_short.set(tally.cut_short.get() + 1);
            }
        }
        tally.progress.notify_waiters();
    };
    let mut sessions = FuturesUnordered::new();
    let mut all_killed = false;
    while !(all_killed && sessions.is_empty()) {
        tokio::select! {
            peer = listener.accept() => sessions.push(host(peer.unwrap(), random.fork())),
            Some(()) = sessions.next() => {}
            _ = &mut visitors, if !all_killed => all_killed = true,
            () = &mut watching => {}
        }
    }
    // Whoever held the lock is dead, so it must be free.
    drop(ledger.lock(0).await.unwrap());
}

pub async fn chaos_keeps_every_promise(stage: Stage) {
    let soak: Option<u64> = variable("CHAOS_SECONDS");
    let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let first = variable("CHAOS_SEED").unwrap_or(if soak.is_some() { clock * 1000 } else { 1 });
    let (start, mut completed, mut kills, mut cut_short) = (Instant::now(), 0, 0, 0);
    for seed in first.. {
        println!("CHAOS_SEED={seed}");
        // Each round has its own tally, since a soak outlasts the range of process ids.
        let tally = Tally::default();
        round(stage, &tally, Rng::with_seed(seed)).await;
        completed += tally.completed.take().len();
        (kills, cut_short) = (kills + tally.killed.take().len(), cut_short + tally.cut_short.get());
        if start.elapsed().as_secs() >= soak.unwrap_or(5) {
            break;
        }
    }
    println!("{completed} sessions completed; {kills} kills cut {cut_short} short");
    assert!(completed > 0);
}
