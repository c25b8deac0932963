//! One region shared by its owner and by processes on different transports.

use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;

use futures::future::join_all;
use futures::{join, poll};
use tagwire::{Endpoint, Key};
use tokio::task::yield_now;

use super::puppet::Puppet;
use super::stage::Stage;
use super::{BOTH, DATA};

/// The offsets of three counters, each kept right by another means.
const ADDED: usize = 0;
const SWAPPED: usize = 8;
const LOCKED: usize = 16;

/// A puppet's part: raises each counter `rounds` times.
pub async fn count(owner: &Endpoint, rounds: usize) {
    let key = &Key::from_bytes(&owner.recv(DATA).await.unwrap()).unwrap();
    let adding = async {
        let mut guess: u32 = 0;
        for _ in 0..rounds {
            owner.fetch_add(key, ADDED, 1u64).await.unwrap();
            loop {
                let seen = owner.compare_swap(key, SWAPPED, guess, guess + 1).await.unwrap();
                if std::mem::replace(&mut guess, seen) == seen {
                    break;
                }
            }
        }
    };
    let locking = async {
        for _ in 0..rounds {
            let _guard = owner.lock(key, 0).await.unwrap();
            let seen = owner.get(key, LOCKED, 8).await.unwrap();
            let next = u64::from_ne_bytes(seen[..].try_into().unwrap()) + 1;
            owner.put(key, LOCKED, next.to_ne_bytes().to_vec()).await.unwrap();
        }
    };
    join!(adding, locking);
}

pub async fn atomics_and_locks_hold_across_transports(stage: Stage) {
    let transports: &[&str] =
        if stage.transport == "verbs" { &["verbs", "shm", "tcp"] } else { &["shm", "tcp"] };
    let rounds = stage.amount(2000, 100);
    let (worker, listener) = stage.server(&format!("transports={}", transports.join(","))).await;
    let region = &worker.expose(worker.alloc(24).await.unwrap(), BOTH).await.unwrap();
    let (mut puppets, mut peers) = (Vec::new(), Vec::new());
    for transport in transports {
        let (puppet, peer) = Stage { transport, ..stage }.puppet_client(&listener, "").await;
        peer.send(DATA, region.key().to_bytes()).await.unwrap();
        puppets.push(puppet);
        peers.push(peer);
    }
    let command = format!("count {rounds}");
    let counting = puppets.iter_mut().map(|puppet: &mut Puppet| puppet.ask(&command));
    let (mut counting, mut own) = (pin!(join_all(counting)), 0);
    let (added, locked) = (region.atomic_u64(ADDED).unwrap(), region.atomic_u64(LOCKED).unwrap());
    let swapped = region.atomic_u32(SWAPPED).unwrap();
    while poll!(&mut counting).is_pending() {
        let _guard = region.lock(0).await.unwrap();
        let seen = locked.load(SeqCst);
        yield_now().await;
        locked.store(seen + 1, SeqCst);
        added.fetch_add(1, SeqCst);
        own += 1;
        if own <= 100 {
            swapped.fetch_add(1, SeqCst);
        }
    }
    let theirs = (transports.len() * rounds) as u64;
    assert_eq!((added.load(SeqCst), locked.load(SeqCst)), (theirs + own, theirs + own));
    assert_eq!(u64::from(swapped.load(SeqCst)), theirs + own.min(100));
}
