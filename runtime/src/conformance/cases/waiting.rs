//! Sleeping, waking and sharing the executor.

use super::*;

pub(super) async fn an_idle_endpoint_does_not_wake(rig: Rig) {
    for settings in [settings(), settings().spin(Duration::from_micros(100))] {
        let pair = &rig.pair_with(settings).await;
        pair.a.send(TAG, pattern(1, LARGE)).await.unwrap();
        pair.b.recv(TAG).await.unwrap();
        pair.sync().await;
        let wakeups = || pair.a.counters().wakeups + pair.b.counters().wakeups;
        // The last acknowledgements may still be under way, so the first stretches need not be quiet.
        // Any timer of up to a stretch's period shows in every one.
        let mut stretches = 0;
        while {
            let before = wakeups();
            assert!(timeout(Duration::from_millis(500), pair.b.recv(TAG)).await.is_err());
            wakeups() > before
        } {
            stretches += 1;
            assert!(stretches < 3, "an idle endpoint keeps waking");
        }
        pair.sync().await;
    }
}

pub(super) async fn ping_pong_across_threads_never_stalls(rig: Rig) {
    let (Pair { a, b, .. }, _peer) = &rig.join_mortal(&rig.hub(settings()).await, settings()).await;
    for round in 0..rig.scaled(2000) {
        for (from, to) in [(a, b), (b, a)] {
            from.send(TAG, pattern(round, 8)).await.unwrap();
            check(&to.recv(TAG).await.unwrap(), round, 8);
            // Pauses of a few microseconds land the next send while the peer is going to sleep.
            let until = Instant::now() + Duration::from_nanos(round as u64 * 7919 % 40_000);
            while Instant::now() < until {}
        }
    }
}

pub(super) async fn a_send_that_is_always_ready_still_yields(rig: Rig) {
    let Pair { a, .. } = &rig.pair().await;
    let mut sending = Box::pin(async {
        for _ in 0..10_000 {
            a.send(TAG, "8 bytes!").await.unwrap();
        }
    });
    assert!(futures::poll!(&mut sending).is_pending());
}

pub(super) async fn a_link_sleeps_again_after_each_burst(rig: Rig) {
    let pair = &rig.pair().await;
    for count in [7, 9, 200, rig.scaled(50_000)] {
        let (a, b) = (pair.a.clone(), pair.b.clone());
        let sides = [tokio::spawn(send_burst(a, count)), tokio::spawn(receive_burst(b, count))];
        try_join_all(sides).await.unwrap();
        // Only a link that has slept counts a wakeup.
        let wakeups = || [&pair.a, &pair.b].map(|end| end.counters().wakeups);
        let before = wakeups();
        while wakeups().iter().zip(before).any(|(now, before)| *now == before) {
            assert!(timeout(Duration::from_millis(10), pair.b.recv(TAG)).await.is_err());
            pair.sync().await;
        }
    }
}

pub(super) async fn an_endpoint_closes_when_it_is_dropped_after_a_burst(rig: Rig) {
    for elsewhere in [false, true] {
        let Pair { a, b, worker_a: _worker_a, worker_b: _worker_b } = rig.pair().await;
        send_burst(a.clone(), 60).await;
        a.flush().await.unwrap();
        let handle = std::sync::Arc::downgrade(&b.0);
        // Without a budget, the task does not yield before the drop.
        tokio::task::unconstrained(receive_burst(b.clone(), 60)).await;
        if elsewhere {
            std::thread::spawn(|| drop(b)).join().unwrap();
        } else {
            drop(b);
            assert_eq!(handle.strong_count(), 0);
        }
        assert_eq!(a.closed().await.kind(), ErrorKind::Closed);
    }
}

pub(super) async fn a_small_message_does_not_wait_for_a_large_one(rig: Rig) {
    let Pair { a, b, .. } = &rig.pair_with(settings().receive_budget(64 << 10)).await;
    a.send(TAG, pattern(1, LARGE)).await.unwrap();
    a.send(OTHER, "small").await.unwrap();
    assert_eq!(&b.recv(OTHER).await.unwrap()[..], b"small");
    check(&b.recv(TAG).await.unwrap(), 1, LARGE);
}

pub(super) async fn a_worker_is_dropped_at_once_after_heavy_traffic(rig: Rig) {
    let (pair, peer) = rig.join_mortal(&rig.hub(settings()).await, settings()).await;
    for _ in 0..rig.scaled(1000) {
        pair.sync().await;
    }
    pair.a.send(TAG, pattern(1, LARGE)).await.unwrap();
    let start = Instant::now();
    drop(pair);
    peer.kill().await;
    assert!(start.elapsed() < Duration::from_secs(5), "{:?}", start.elapsed());
}
