//! Unreliable datagrams, or their refusal.

use super::*;
use crate::Datagrams;

/// The two ports, or `None` once both sides have refused as the fixture said they would.
async fn open(rig: &Rig, pair: &Pair) -> Option<(Datagrams, Datagrams)> {
    let (near, far) = join!(pair.a.datagrams(), pair.b.datagrams());
    if rig.fixture.datagrams {
        return Some((near.unwrap(), far.unwrap()));
    }
    fails(near, ErrorKind::Unavailable);
    fails(far, ErrorKind::Unavailable);
    pair.sync().await;
    None
}

/// Datagrams may be lost, so this one is repeated until it arrives. Lengths tell repeats apart.
async fn deliver(from: &Datagrams, to: &Datagrams, len: usize) {
    let mut buffer = vec![0; to.max_len()];
    loop {
        from.send(&pattern(len, len)).await.unwrap();
        while let Ok(got) = timeout(Duration::from_millis(200), to.recv(&mut buffer)).await {
            let got = got.unwrap();
            check(&buffer[..got], got, got);
            if got == len {
                return;
            }
        }
    }
}

pub(super) async fn every_length_up_to_the_limit_keeps_its_bounds(rig: Rig) {
    let pair = &rig.pair().await;
    let Some((near, far)) = &open(&rig, pair).await else { return };
    let most = near.max_len();
    assert!(most >= 256 && most == far.max_len());
    for len in [0, 1, 40, 255, most - 1, most] {
        deliver(near, far, len).await;
        deliver(far, near, len).await;
    }
    let error = fails(near.send(&vec![0; most + 1]).await, ErrorKind::TooLarge);
    assert_eq!(error.message_len(), Some(most + 1));
    assert!(pair.b.probe(Filter::ANY).is_none());
}

pub(super) async fn an_unread_flood_blocks_nothing(rig: Rig) {
    let pair = &rig.pair().await;
    let Some((near, far)) = &open(&rig, pair).await else { return };
    let payload = pattern(200, 200);
    for _ in 0..rig.scaled(10_000) {
        near.send(&payload).await.unwrap();
    }
    pair.sync().await;
    deliver(near, far, 7).await;
}

pub(super) async fn a_waiting_receive_ends_with_its_endpoint(rig: Rig) {
    let pair = &rig.pair().await;
    let Some((_near, far)) = &open(&rig, pair).await else { return };
    let mut buffer = vec![0; far.max_len()];
    let waiting = begin(far.recv(&mut buffer)).await;
    pair.a.close().await.unwrap();
    fails(waiting.await, ErrorKind::Closed);
}
