//! What endpoints and workers count.

use super::*;

pub(super) async fn messages_bytes_and_protocols_are_counted(rig: Rig) {
    let Pair { a, b, .. } = &rig.pair_with(settings().eager_limit(1000)).await;
    let lens = [0, 1000, 1001, LARGE, 5];
    for len in lens {
        a.send(TAG, pattern(0, len)).await.unwrap();
        b.recv(TAG).await.unwrap();
    }
    a.flush().await.unwrap();
    let (sender, receiver, bytes) = (a.counters(), b.counters(), lens.iter().sum::<usize>() as u64);
    assert_eq!((sender.messages_sent, sender.bytes_sent), (5, bytes));
    assert_eq!((receiver.messages_received, receiver.bytes_received), (5, bytes));
    assert_eq!((sender.eager_sent, sender.rendezvous_sent), (3, 2));
    assert_eq!((sender.messages_received, receiver.messages_sent), (0, 0));
    assert!(receiver.wakeups > 0);
}

pub(super) async fn a_worker_sums_its_endpoints_past_and_present(rig: Rig) {
    let (hub, worker) = (rig.hub(settings()).await, rig.worker(settings()));
    let (_region, key) = expose(&hub.worker, 100, BOTH).await;
    let (one, two) = (rig.connect(&worker, &hub).await, rig.connect(&worker, &hub).await);
    for Pair { a, .. } in [&one, &two] {
        a.send(TAG, "abc").await.unwrap();
        a.put(&key, 0, vec![0; 70]).await.unwrap();
        a.get(&key, 0, 30).await.unwrap();
        a.fetch_add(&key, 0, 1u32).await.unwrap();
        let seen = a.counters();
        assert_eq!((seen.puts, seen.bytes_put, seen.gets, seen.bytes_got), (1, 70, 1, 30));
        assert_eq!((seen.atomics, seen.messages_sent), (1, 1));
    }
    one.a.close().await.unwrap();
    drop(one);
    two.sync().await;
    let sum = worker.counters();
    assert_eq!((sum.puts, sum.bytes_put, sum.gets, sum.bytes_got), (2, 140, 2, 60));
    assert_eq!((sum.atomics, sum.messages_sent), (2, 3));
}
