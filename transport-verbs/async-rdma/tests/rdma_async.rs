//! The conformance suite on async-rdma, and what is particular to this transport.

use std::sync::Arc;
use std::time::Duration;

use tagwire_async_rdma::AsyncRdma;
use tagwire_runtime::conformance::Fixture;
use tagwire_runtime::transport::Transport;
use tagwire_runtime::{Access, Config, ConfigBuilder, Endpoint, ErrorKind, Result, Tag, Worker};

const BOTH: Access = Access::READ.union(Access::WRITE);
const LEN: usize = 1 << 20;

fn worker(device: &str, settings: ConfigBuilder) -> Result<Worker> {
    let config = settings.devices([device]).build()?;
    let transport: Arc<dyn Transport> = Arc::new(AsyncRdma::new(&config));
    Worker::new(config, [transport])
}

fn fixture() -> Fixture {
    Fixture::new("async-rdma", |settings| worker("rxe1", settings))
        .connecting(|settings| worker("rxe0", settings))
        .address([192, 0, 2, 2])
        .slowdown(40)
}

tagwire_runtime::conformance_suite!(
    #[ignore = "needs RDMA devices; scripts/test runs it in the guest"]
    mod conformance = fixture()
);

fn settings() -> ConfigBuilder {
    Config::builder().liveness(None).connect_timeout(Duration::from_secs(60))
}

/// The connecting end and the accepting end.
async fn connect(client: &Worker, server: &Worker) -> Result<(Endpoint, Endpoint)> {
    let listener = server.listen("192.0.2.2:0").await?;
    Ok((client.connect(listener.local_addr()).await?, listener.accept().await?))
}

#[tokio::test]
#[ignore = "needs RDMA devices; scripts/test runs it in the guest"]
async fn its_own_memory_is_written_and_read_while_the_owner_is_frozen() -> Result<()> {
    let (client, server) = (worker("rxe0", settings())?, worker("rxe1", settings())?);
    let owner = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let owner = owner.unwrap();
    let serving = owner.spawn(async move {
        let region = server.expose(server.alloc(LEN).await?, BOTH).await?;
        Result::<_>::Ok((region, server.listen("192.0.2.2:0").await?))
    });
    let (region, listener) = serving.await.unwrap()?;
    assert!(region.fallbacks().is_empty());
    let peer = client.connect(listener.local_addr()).await?;
    assert_eq!(peer.transport().detail("device"), Some("rxe0"));
    assert_eq!(peer.transport().detail("gid_type"), Some("RoCE v2"));
    peer.get(region.key(), 0, 1).await?;

    let ((ice, thawed), (freezing, frozen)) =
        (std::sync::mpsc::channel::<()>(), tokio::sync::oneshot::channel());
    owner.spawn(async move { freezing.send(()).map(|()| thawed.recv()) });
    frozen.await.unwrap();
    let round = async {
        peer.put(region.key(), 0, vec![7; LEN]).await?;
        peer.get(region.key(), 0, LEN).await
    };
    let got = tokio::time::timeout(Duration::from_secs(30), round).await;
    drop(ice);
    owner.shutdown_background();
    assert!(got.expect("the owner's worker was needed")?[..] == [7; LEN]);
    Ok(())
}

#[tokio::test]
#[ignore = "needs RDMA devices; scripts/test runs it in the guest"]
async fn other_memory_is_served_by_the_owner_and_says_so() -> Result<()> {
    let (client, server) = (worker("rxe0", settings())?, worker("rxe1", settings())?);
    let (peer, _other) = connect(&client, &server).await?;
    let region = server.expose(vec![3; 100], BOTH).await?;
    assert!(region.fallbacks()[0].reason().contains("Worker::alloc"));
    assert_eq!(peer.get(region.key(), 0, 100).await?[..], [3; 100]);
    Ok(())
}

#[tokio::test]
#[ignore = "needs RDMA devices; scripts/test runs it in the guest"]
async fn the_shallowest_queues_and_unequal_mtus_carry_a_flood_both_ways() -> Result<()> {
    let client = worker("rxe0", settings().receive_depth(1).mtu(1024))?;
    let server = worker("rxe1", settings().receive_depth(5))?;
    let (a, b) = connect(&client, &server).await?;
    assert_eq!(b.transport().detail("mtu"), Some("1024"));
    for end in [&a, &b] {
        end.send(Tag(1), vec![9; LEN]).await?;
    }
    for end in [&a, &b] {
        assert!(end.recv(Tag(1)).await?[..] == [9; LEN]);
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs RDMA devices; scripts/test runs it in the guest"]
async fn iwarp_and_unknown_devices_are_errors_that_say_why() -> Result<()> {
    for (device, why) in [("siw2", "siw2 is iWARP"), ("mlx9", "no device mlx9")] {
        let (client, server) = (worker(device, settings())?, worker("rxe1", settings())?);
        let error = connect(&client, &server).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains(why), "{error}");
    }
    Ok(())
}

/// The kilobytes that the kernel counts as pinned by this process.
fn pinned() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

#[tokio::test]
#[ignore = "needs RDMA devices; scripts/test runs it in the guest"]
async fn closed_links_unpin_their_receives_while_the_domain_lives_on() -> Result<()> {
    let (client, server) = (worker("rxe0", settings())?, worker("rxe1", settings())?);
    let _keeping_the_domains_open = (client.alloc(1).await?, server.alloc(1).await?);
    let before = pinned();
    for _ in 0..3 {
        let (a, b) = connect(&client, &server).await?;
        assert!(pinned() > before);
        a.close().await?;
        b.closed().await;
    }
    // An ended link is flushed in the background, and nothing announces when that is done.
    let unpinned = async {
        while pinned() > before {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), unpinned).await.expect("memory stays pinned");
    Ok(())
}
