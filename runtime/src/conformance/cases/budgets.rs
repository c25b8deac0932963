//! When a send resolves, and what a receiver that posts nothing holds.

use super::*;

/// Sends numbered messages until one has to wait, and returns how many were admitted.
async fn fill_budgets(pair: &Pair, word: &Key, len: usize, most: usize) -> usize {
    let before = pair.a.counters().messages_sent;
    for seed in 0..=most {
        let mut send = Box::pin(pair.a.send(TAG, pattern(seed, len)));
        match pair.unless_stalled(word, &mut send).await {
            Some(sent) => sent.unwrap(),
            None => {
                // It may have been admitted since its last poll.
                drop(send);
                return (pair.a.counters().messages_sent - before) as usize;
            }
        }
    }
    panic!("more than {most} messages of {len} bytes were admitted with nobody receiving");
}

pub(super) async fn both_sides_send_100_mib_before_they_receive(rig: Rig) {
    let defaults = Config::default();
    let settings = settings()
        .send_budget(rig.scaled(defaults.send_budget()))
        .receive_budget(rig.scaled(defaults.receive_budget()).max(64 << 10));
    let Pair { a, b, .. } = &rig.pair_with(settings).await;
    for count in [1, 400] {
        let len = rig.scaled(100 << 20) / count;
        let payload = pattern(count, len);
        for end in [a, b] {
            for _ in 0..count {
                end.send(TAG, payload.clone()).await.unwrap();
            }
        }
        for end in [a, b] {
            for _ in 0..count {
                check(&end.recv(TAG).await.unwrap(), count, len);
            }
        }
    }
}

pub(super) async fn an_empty_queue_admits_any_size(rig: Rig) {
    let pair = &rig.pair_with(tight()).await;
    let (_region, word) = expose(&pair.worker_b, 8, BOTH).await;
    pair.a.send(TAG, pattern(1, LARGE)).await.unwrap();
    let mut second = Box::pin(pair.a.send(TAG, pattern(2, LARGE)));
    assert!(pair.unless_stalled(&word, &mut second).await.is_none());
    check(&pair.b.recv(TAG).await.unwrap(), 1, LARGE);
    second.await.unwrap();
    check(&pair.b.recv(TAG).await.unwrap(), 2, LARGE);
}

pub(super) async fn a_flood_makes_the_sender_wait_and_loses_nothing(rig: Rig) {
    for len in [0, 100, 5000, 100_000] {
        let pair = &rig.pair_with(tight()).await;
        let (_region, word) = expose(&pair.worker_b, 8, BOTH).await;
        // Even an empty message has a header, which counts against the budgets.
        let most = (384 << 10) / len.max(8) + 64 + 1;
        let admitted = fill_budgets(pair, &word, len, most).await;
        // Large messages run out of send budget before their headers run out of credit.
        assert!(admitted > 0 && (admitted < 64 || pair.a.counters().credit_waits > 0));
        let sending = async {
            for seed in admitted..admitted + 20 {
                pair.a.send(TAG, pattern(seed, len)).await.unwrap();
            }
        };
        let receiving = async {
            for seed in 0..admitted + 20 {
                check(&pair.b.recv(TAG).await.unwrap(), seed, len);
            }
        };
        join!(sending, receiving);
    }
}

pub(super) async fn only_messages_wait_for_credit(rig: Rig) {
    let pair = &rig.pair_with(tight()).await;
    let Pair { a, b, worker_b, .. } = pair;
    let (_region, key) = expose(worker_b, LARGE, BOTH).await;
    fill_budgets(pair, &key, 2000, 1000).await;
    a.put(&key, 0, pattern(1, LARGE)).await.unwrap();
    check(&a.get(&key, 0, LARGE).await.unwrap(), 1, LARGE);
    drop(a.lock(&key, 0).await.unwrap());
    // The other direction needs the stalled side's credits and its "go".
    for seed in 0..5 {
        b.send(OTHER, pattern(seed, 200_000)).await.unwrap();
        check(&a.recv(OTHER).await.unwrap(), seed, 200_000);
    }
}

pub(super) async fn flush_waits_for_the_application_only_past_the_budget(rig: Rig) {
    let pair = &rig.pair_with(tight()).await;
    let Pair { a, b, worker_b, .. } = pair;
    let (_region, word) = expose(worker_b, 8, BOTH).await;
    a.flush().await.unwrap();
    a.send(TAG, pattern(1, SMALL)).await.unwrap();
    a.flush().await.unwrap();
    check(&b.try_recv(TAG).unwrap().unwrap(), 1, SMALL);

    a.send(TAG, pattern(2, LARGE)).await.unwrap();
    let mut flush = Box::pin(a.flush());
    assert!(pair.unless_stalled(&word, &mut flush).await.is_none());
    assert_eq!(b.probe(TAG).unwrap().len(), LARGE);
    check(&b.recv(TAG).await.unwrap(), 2, LARGE);
    flush.await.unwrap();
}

pub(super) async fn a_flooder_does_not_starve_another_peer(rig: Rig) {
    let hub = rig.hub(settings().worker_budget(256 << 10)).await;
    let flooder = rig.join(&hub, tight()).await;
    let (_region, word) = expose(&hub.worker, 8, BOTH).await;
    // The endpoint's own budget of 16 MiB would take 800 of these.
    let admitted = fill_budgets(&flooder, &word, 20_000, 100).await;
    let Pair { a, b, .. } = &rig.join(&hub, settings()).await;
    for (seed, len) in [SMALL, LARGE, 20_000, 0].into_iter().cycle().take(8).enumerate() {
        a.send(TAG, pattern(seed, len)).await.unwrap();
        check(&b.recv(TAG).await.unwrap(), seed, len);
    }
    for seed in 0..admitted {
        check(&hub.worker.recv(TAG).await.unwrap(), seed, 20_000);
    }
}
