//! The orderly end of an endpoint.

use super::*;

const LENS: [usize; 5] = [SMALL, LARGE, 0, 70_000, 1];

async fn send_all(end: &Endpoint) {
    for (seed, len) in LENS.into_iter().enumerate() {
        end.send(TAG, pattern(seed, len)).await.unwrap();
    }
}

async fn read_to_the_end(end: &Endpoint) {
    for (seed, len) in LENS.into_iter().enumerate() {
        check(&end.recv(TAG).await.unwrap(), seed, len);
    }
    fails(end.recv(TAG).await, ErrorKind::Closed);
    assert_eq!(end.closed().await.kind(), ErrorKind::Closed);
}

/// A receive budget that [`LENS`] overflows, and a send budget that it does not.
fn holding() -> ConfigBuilder {
    settings().receive_budget(64 << 10)
}

pub(super) async fn the_reader_gets_the_data_and_then_closed(rig: Rig) {
    let (Pair { a, b, .. }, sender) = rig.join_mortal(&rig.hub(settings()).await, settings()).await;
    send_all(&a).await;
    a.close().await.unwrap();
    sender.kill().await;
    assert_eq!(b.closed().await.kind(), ErrorKind::Closed);
    read_to_the_end(&b).await;
}

pub(super) async fn a_closed_endpoint_refuses_every_operation(rig: Rig) {
    let Pair { a, b, worker_a, worker_b } = &rig.pair().await;
    let (_at_a, key_a) = expose(worker_a, 8, BOTH).await;
    let (_at_b, key_b) = expose(worker_b, 8, BOTH).await;
    let waiting = [begin(a.recv(TAG)).await, begin(b.recv(TAG)).await];
    let mut on_worker = begin(worker_b.recv(TAG)).await;
    b.close().await.unwrap();
    for receive in waiting {
        fails(receive.await, ErrorKind::Closed);
    }
    for (end, key) in [(a, &key_b), (b, &key_a)] {
        assert_eq!(end.closed().await.kind(), ErrorKind::Closed);
        fails(end.send(TAG, "late").await, ErrorKind::Closed);
        fails(end.call(TAG, "late").await, ErrorKind::Closed);
        fails(end.try_recv(TAG), ErrorKind::Closed);
        fails(end.put(key, 0, "late").await, ErrorKind::Closed);
        fails(end.get(key, 0, 1).await, ErrorKind::Closed);
        fails(end.fetch_add(key, 0, 1u64).await, ErrorKind::Closed);
        fails(end.lock(key, 0).await, ErrorKind::Closed);
        let failure = end.recv_into(TAG, vec![5; 9]).await.expect_err("it is closed");
        assert_eq!(&failure.into_buffer()[..], [5; 9]);
        end.close().await.unwrap();
    }
    assert_waits(&mut on_worker).await;
}

pub(super) async fn close_waits_for_payloads_that_the_peer_has_no_room_for(rig: Rig) {
    let Pair { a, b, .. } = &rig.pair_with(holding()).await;
    send_all(a).await;
    let mut close = begin(a.close()).await;
    assert!(timeout(Duration::from_millis(100), &mut close).await.is_err());
    join!(close, read_to_the_end(b)).0.unwrap();
}

pub(super) async fn both_sides_keep_receiving_while_they_close(rig: Rig) {
    let Pair { a, b, .. } = &rig.pair_with(holding()).await;
    send_all(a).await;
    send_all(b).await;
    let closing = async { try_join!(a.close(), b.close()) };
    join!(closing, read_to_the_end(a), read_to_the_end(b)).0.unwrap();
}

pub(super) async fn closing_loses_nothing_that_the_peer_had_sent(rig: Rig) {
    let Pair { a, b, .. } = &rig.pair().await;
    send_all(b).await;
    a.close().await.unwrap();
    read_to_the_end(a).await;
}

pub(super) async fn close_lets_puts_and_gets_in_flight_finish(rig: Rig) {
    let Pair { a, worker_b, .. } = &rig.pair().await;
    let (region, key) = expose(worker_b, 2 * LARGE, BOTH).await;
    region.write(LARGE, &pattern(2, LARGE)).unwrap();
    let transfers =
        async { try_join!(a.put(&key, 0, pattern(1, LARGE)), a.get(&key, LARGE, LARGE)) };
    let transfers = start(transfers).await;
    a.close().await.unwrap();
    check(&contents(&region)[..LARGE], 1, LARGE);
    check(&transfers.await.unwrap().1, 2, LARGE);
}

pub(super) async fn dropping_the_last_handle_closes_in_good_order(rig: Rig) {
    let Pair { a, b, worker_a, .. } = rig.pair_with(holding()).await;
    send_all(&a).await;
    drop((a, worker_a));
    read_to_the_end(&b).await;
}

/// The worker could read the dropped endpoint's messages, but nobody can read its byte stream.
pub(super) async fn close_fails_when_a_dropped_peer_can_never_read(rig: Rig) {
    let Pair { a, b, worker_b, .. } = rig.pair_with(holding()).await;
    let _on_worker = begin(worker_b.recv(OTHER)).await;
    a.byte_stream(TAG).write_all(&pattern(1, 200_000)).await.unwrap();
    drop(b);
    assert!(a.close().await.is_err(), "close claimed that the peer has the bytes");
}

pub(super) async fn a_dropped_close_goes_on(rig: Rig) {
    let Pair { a, b, .. } = &rig.pair_with(holding()).await;
    send_all(a).await;
    drop(begin(a.close()).await);
    read_to_the_end(b).await;
    a.close().await.unwrap();
}

pub(super) async fn what_a_close_leaves_unmatched_fails(rig: Rig) {
    let pair = &rig.pair().await;
    let matched = begin(pair.a.send_matched(TAG, "never taken")).await;
    let call = begin(pair.a.call(OTHER, "never answered")).await;
    pair.sync().await;
    pair.b.close().await.unwrap();
    fails(matched.await, ErrorKind::Closed);
    fails(call.await, ErrorKind::Closed);
}
