//! Peers that only look local, and a host without shared memory to spare. These need root and a
//! process to themselves, which the guest gives, and no RDMA device.

use std::process::Command;
use std::sync::Arc;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tagwire_runtime::transport::Transport;
use tagwire_runtime::{Config, Endpoint, Result, Tag, Worker};
use tagwire_transport_shm::Shm;
use tagwire_transport_tcp::Tcp;

const SERVER: &str = "SHM_TEST_SERVER";

fn worker() -> Result<Worker> {
    let config = Config::default();
    let transports: [Arc<dyn Transport>; 2] =
        [Arc::new(Shm::new(&config)), Arc::new(Tcp::new(&config))];
    Worker::new(config, transports)
}

#[track_caller]
fn assert_fell_back(end: &Endpoint, reason: &str) {
    let transport = end.transport();
    assert_eq!(transport.name(), "tcp");
    assert!(transport.fallbacks()[0].reason().contains(reason), "{transport}");
}

/// Connects to a listener on another thread, which runs `change` once its port is open.
fn meet_after(change: fn(), reason: &str) {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (telling, told) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            runtime().block_on(async {
                let listener = worker().unwrap().listen("127.0.0.1:0").await.unwrap();
                change();
                telling.send(listener.local_addr()).unwrap();
                let end = listener.accept().await.unwrap();
                assert_fell_back(&end, reason);
                assert_eq!(&end.recv(Tag(1)).await.unwrap()[..], b"hello");
                end.closed().await;
            });
        });
        let address = told.recv().unwrap();
        runtime().block_on(async {
            let end = worker().unwrap().connect(address).await.unwrap();
            assert_fell_back(&end, reason);
            end.send(Tag(1), "hello").await.unwrap();
            end.close().await.unwrap();
        });
    });
}

#[test]
#[ignore = "needs root; scripts/test runs it in the guest"]
fn another_user_gets_the_next_transport() {
    // SAFETY: the bare system call changes this thread's credentials and no memory.
    let change = || assert_eq!(unsafe { libc::syscall(libc::SYS_setresuid, 1234, 1234, 1234) }, 0);
    meet_after(change, "another user (1234, not 0)");
}

#[test]
#[ignore = "needs root; scripts/test runs it in the guest"]
fn another_network_namespace_gets_the_next_transport() {
    // SAFETY: it changes where this thread's new sockets are made, and no memory.
    let change = || assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
    meet_after(change, "another network namespace");
}

#[test]
#[ignore = "lowers a limit of the process; scripts/test runs it in the guest"]
fn scarce_memory_gets_the_next_transport_and_no_signal() {
    let before = getrlimit(Resource::Fsize);
    let change = || {
        let scarce = Rlimit { current: Some(64 << 10), ..getrlimit(Resource::Fsize) };
        setrlimit(Resource::Fsize, scarce).unwrap();
    };
    let met = std::panic::catch_unwind(|| meet_after(change, "ulimit -f"));
    setrlimit(Resource::Fsize, before).unwrap();
    met.unwrap();
}

/// It runs itself again, in a new namespace, to be its own client.
#[tokio::test]
#[ignore = "needs root; scripts/test runs it in the guest"]
async fn another_pid_namespace_gets_the_next_transport() -> Result<()> {
    if let Ok(server) = std::env::var(SERVER) {
        let end = worker()?.connect(server).await?;
        assert_fell_back(&end, "another PID namespace");
        return end.close().await;
    }
    let listener = worker()?.listen("127.0.0.1:0").await?;
    let mut client = Command::new("unshare");
    client.args(["--pid", "--fork"]).arg(std::env::current_exe().unwrap());
    client.args(["--ignored", "another_pid_namespace"]);
    client.env(SERVER, listener.local_addr().to_string());
    let ended = tokio::task::spawn_blocking(move || client.output()).await.unwrap().unwrap();
    assert!(ended.status.success(), "{ended:?}");
    assert_fell_back(&listener.accept().await?, "another PID namespace");
    Ok(())
}
