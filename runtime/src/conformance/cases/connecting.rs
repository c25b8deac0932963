//! Listening, connecting, and the lifetimes of handles.

use super::*;

pub(super) async fn both_ends_describe_the_connection(rig: Rig) {
    let hub = rig.hub(settings()).await;
    let Pair { a, b, .. } = &rig.join(&hub, settings()).await;
    assert_eq!(a.peer_addr(), hub.listener.local_addr());
    assert_eq!((a.peer_addr(), a.local_addr()), (b.local_addr(), b.peer_addr()));
    assert!(a.transport().to_string().contains(rig.fixture.transport));
    assert!(hub.worker.transports().contains(&rig.fixture.transport));
}

pub(super) async fn the_accepting_side_may_speak_first(rig: Rig) {
    for len in [SMALL, LARGE] {
        let Pair { a, b, .. } = &rig.pair().await;
        b.send(TAG, pattern(1, len)).await.unwrap();
        check(&a.recv(TAG).await.unwrap(), 1, len);
    }
}

pub(super) async fn a_worker_connects_to_itself(rig: Rig) {
    let hub = rig.hub(settings()).await;
    let Pair { a, b, .. } = &rig.connect(&hub.worker, &hub).await;
    for len in [SMALL, LARGE] {
        a.send(TAG, pattern(1, len)).await.unwrap();
        let message = hub.worker.recv(TAG).await.unwrap();
        check(&message, 1, len);
        assert_eq!(message.source().local_addr(), b.local_addr());
    }
    let (_region, key) = expose(&hub.worker, LARGE, BOTH).await;
    a.put(&key, 0, pattern(2, LARGE)).await.unwrap();
    check(&b.get(&key, 0, LARGE).await.unwrap(), 2, LARGE);
}

pub(super) async fn a_listener_streams_simultaneous_connects(rig: Rig) {
    let mut hub = rig.hub(settings()).await;
    let (worker, address) = (rig.worker(settings()), hub.listener.local_addr());
    let count = 4 + rig.scaled(20);
    let mut connects = Vec::new();
    for _ in 0..count {
        connects.push(worker.connect(address));
    }
    let clients = try_join_all(connects).await.unwrap();
    for client in &clients {
        client.send(TAG, client.local_addr().to_string()).await.unwrap();
    }
    for _ in 0..count {
        let accepted = hub.listener.next().await.unwrap().unwrap();
        assert_eq!(accepted.transport().name(), rig.fixture.transport);
        let name = accepted.recv(TAG).await.unwrap();
        assert_eq!(&name[..], accepted.peer_addr().to_string().as_bytes());
    }
    assert_waits(&mut hub.listener.next()).await;
}

pub(super) async fn endpoints_outlive_their_listener_and_worker_handles(rig: Rig) {
    let hub = rig.hub(settings()).await;
    let Pair { a, b, worker_a, worker_b } = rig.join(&hub, settings()).await;
    drop((hub, worker_a, worker_b));
    drop((a.clone(), b.clone()));
    a.send(TAG, pattern(1, LARGE)).await.unwrap();
    check(&b.recv(TAG).await.unwrap(), 1, LARGE);
}

pub(super) async fn a_busy_port_is_a_clear_error(rig: Rig) {
    let hub = rig.hub(settings()).await;
    let address = hub.listener.local_addr();
    let error = fails(hub.worker.listen(address).await, ErrorKind::AddressInUse);
    assert!(error.to_string().contains(&address.port().to_string()), "{error}");
    rig.join(&hub, settings()).await.sync().await;
}

pub(super) async fn a_dropped_connect_or_accept_harms_no_other(rig: Rig) {
    let hub = rig.hub(settings()).await;
    let (worker, address) = (rig.worker(settings()), hub.listener.local_addr());
    let mut polls = 0;
    let client = loop {
        if let Some(accepted) = advance(&mut Box::pin(hub.listener.accept()), 1).await {
            accepted.unwrap();
        }
        if let Some(client) = advance(&mut Box::pin(worker.connect(address)), polls).await {
            break client.unwrap();
        }
        polls += 1 + polls * rig.fixture.slowdown.min(4) / 2;
    };
    client.send(TAG, "at last").await.unwrap();
    // Abandoned attempts that got far enough come out as endpoints that have already ended.
    loop {
        if let Ok(message) = hub.listener.accept().await.unwrap().recv(TAG).await {
            break assert_eq!(&message[..], b"at last");
        }
    }
}
