//! The forms of an address, and the choice of transport.

use tagwire::ErrorKind;
use tokio::net::TcpSocket;

use crate::system::fails;
use crate::system::script::serve_echoes;
use crate::system::stage::{Stage, echo, worker};

pub async fn ipv4_ipv6_and_names_reach_a_dual_stack_listener(stage: Stage) {
    let worker = stage.client("");
    let listener = worker.listen("[::]:0").await.unwrap();
    let port = listener.local_addr().port();
    for (host, ipv4) in [("127.0.0.1", Some(true)), ("[::1]", Some(false)), ("localhost", None)] {
        let near = worker.connect(format!("{host}:{port}")).await.unwrap();
        let far = listener.accept().await.unwrap();
        assert_eq!((far.transport().name(), far.peer_addr()), (stage.transport, near.local_addr()));
        assert!(ipv4.is_none_or(|ipv4| far.peer_addr().is_ipv4() == ipv4), "{}", far.peer_addr());
        if stage.transport == "tcp" {
            let (from, to) = futures::try_join!(near.datagrams(), far.datagrams()).unwrap();
            from.send(host.as_bytes()).await.unwrap();
            assert_eq!(to.recv(&mut [0; 100]).await.unwrap(), host.len());
        }
        tokio::spawn(serve_echoes(far));
        echo(&near, 0, 1 << 20).await;
    }
    let named = worker.listen(("localhost", 0)).await.unwrap();
    worker.connect(("localhost", named.local_addr().port())).await.unwrap();
}

pub async fn a_wrong_address_says_what_is_wrong(stage: Stage) {
    let worker = stage.client("");
    let error = fails(worker.connect("localhost").await, ErrorKind::InvalidInput);
    assert!(error.to_string().contains("HOST:PORT"), "{error}");
    fails(worker.listen("127.0.0.1:99999").await, ErrorKind::InvalidInput);

    // The port is this test's own, and nothing listens on it.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind((stage.address, 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    let error = fails(worker.connect(address).await, ErrorKind::Unreachable).to_string();
    assert!(error.contains(&address.to_string()) && error.contains("listening"), "{error}");
}

pub async fn a_transport_that_the_peer_lacks_is_stated_or_refused(stage: Stage) {
    let (_server, listener) = stage.server("").await;
    let error = fails(
        worker("transports=shm").connect(listener.local_addr()).await,
        ErrorKind::Unavailable,
    );
    for text in [error.to_string(), listener.failed_connect().await.to_string()] {
        assert!(text.contains("shm") && text.contains("tcp"), "{text}");
    }
    let peer = worker("transports=shm,tcp").connect(listener.local_addr()).await.unwrap();
    let [fallback] = peer.transport().fallbacks() else { panic!("{}", peer.transport()) };
    assert_eq!((peer.transport().name(), fallback.transport()), ("tcp", "shm"));
    assert!(peer.transport().to_string().contains(fallback.reason()));
}
