//! The conformance suite on shared memory, and endpoints whose cross-process copy is taken away.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use tagwire_runtime::conformance::Fixture;
use tagwire_runtime::transport::Transport;
use tagwire_runtime::{Access, Config, ConfigBuilder, Endpoint, Result, Tag, Worker};
use tagwire_transport_shm::Shm;
use tokio::runtime::Runtime;

const TAG: Tag = Tag(1);
const LEN: usize = 9 << 20;

fn worker(settings: ConfigBuilder, cross_process_copy: bool) -> Result<Worker> {
    let config = settings.build()?;
    let shm: Arc<dyn Transport> =
        Arc::new(Shm::new(&config).cross_process_copy(cross_process_copy));
    Worker::new(config, [shm])
}

fn fixture(cross_process_copy: bool) -> Fixture {
    Fixture::new("shm", move |settings| worker(settings, cross_process_copy))
}

tagwire_runtime::conformance_suite!(mod one_copy = fixture(true));
tagwire_runtime::conformance_suite!(mod ring_only = fixture(false));

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

/// A thread that drives the connecting side, so that it can be frozen or filtered alone.
struct Other(Option<Runtime>);

impl Other {
    fn new() -> Self {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        Self(Some(builder.worker_threads(1).enable_all().build().unwrap()))
    }

    fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        self.0.as_ref().unwrap().spawn(work)
    }

    /// The accepting end, which is driven by the caller's runtime, and the connecting one.
    async fn connect(&self, server: &Worker) -> Result<(Endpoint, Endpoint)> {
        let listener = server.listen("127.0.0.1:0").await?;
        let client = worker(Config::builder().liveness(None).coalesce(false), true)?;
        let address = listener.local_addr();
        let theirs = self.spawn(async move { client.connect(address).await }).await.unwrap()?;
        Ok((listener.accept().await?, theirs))
    }

    /// Has the kernel answer this thread's `process_vm_readv` with `EPERM`, as containers do.
    async fn forbid_cross_process_copy(&self) {
        let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let mut steps = [
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
            step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_process_vm_readv as u32),
            step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
            step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        ];
        let install = async move {
            let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
            let (zero, one): (libc::c_ulong, libc::c_ulong) = (0, 1);
            let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
            // SAFETY: the kernel reads a live filter.
            unsafe {
                assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, one, zero, zero, zero), 0);
                assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const filter), 0);
            }
        };
        self.spawn(install).await.unwrap();
    }
}

impl Drop for Other {
    fn drop(&mut self) {
        self.0.take().unwrap().shutdown_background();
    }
}

async fn swap_large_messages(a: &Endpoint, b: &Endpoint) -> Result<()> {
    for (from, to) in [(a, b), (b, a)] {
        for len in [LEN, 5, LEN] {
            from.send(TAG, pattern(len)).await?;
        }
        for len in [LEN, 5, LEN] {
            assert!(to.recv(TAG).await?[..] == pattern(len));
        }
    }
    Ok(())
}

#[tokio::test]
async fn large_payloads_land_in_their_final_buffer() -> Result<()> {
    let other = Other::new();
    let (ours, theirs) = other.connect(&worker(Config::builder(), true)?).await?;
    assert_eq!(ours.transport().detail("copy"), Some("cross-process"));
    assert_eq!(ours.transport().detail("peer_pid"), Some(&*std::process::id().to_string()));
    swap_large_messages(&ours, &theirs).await?;
    assert!(ours.counters().bytes_copied < 1000, "{:?}", ours.counters());
    Ok(())
}

#[tokio::test]
async fn a_forbidden_copy_is_stated_and_the_ring_takes_over() -> Result<()> {
    let other = Other::new();
    other.forbid_cross_process_copy().await;
    let (ours, theirs) = other.connect(&worker(Config::builder(), true)?).await?;
    let [here, there] = [&ours, &theirs].map(|end| end.transport().detail("copy").unwrap());
    assert!(here.starts_with("ring when sending"), "{here}");
    assert!(there.starts_with("ring when receiving") && there.contains("not permitted"), "{there}");
    swap_large_messages(&ours, &theirs).await
}

#[tokio::test]
async fn a_copy_that_is_forbidden_later_loses_nothing() -> Result<()> {
    let other = Other::new();
    let (ours, theirs) = other.connect(&worker(Config::builder(), true)?).await?;
    assert_eq!(theirs.transport().detail("copy"), Some("cross-process"));
    other.forbid_cross_process_copy().await;
    swap_large_messages(&ours, &theirs).await
}

#[tokio::test]
async fn one_side_turns_the_copy_off_for_both() -> Result<()> {
    let other = Other::new();
    let (ours, theirs) = other.connect(&worker(Config::builder(), false)?).await?;
    for end in [&ours, &theirs] {
        assert_eq!(end.transport().detail("copy"), Some("ring (cross-process copy is turned off)"));
    }
    Ok(())
}

#[tokio::test]
async fn a_frozen_reader_cannot_hold_a_region_or_see_it_after_the_revoke() -> Result<()> {
    const LENT: usize = 256 << 10;
    let (other, server) = (Other::new(), worker(Config::builder().liveness(None), true)?);
    let (ours, theirs) = other.connect(&server).await?;
    let region = server.expose(pattern(LENT), Access::READ).await?;

    // The other side sends its get and freezes in one go, so it cannot have copied the answer.
    let ((ice, thawed), key) = (mpsc::channel::<()>(), region.key().clone());
    let getting = other.spawn(async move {
        let mut get = std::pin::pin!(theirs.get(&key, 0, LENT));
        assert!(futures::poll!(&mut get).is_pending());
        theirs.send(TAG, "asked").await?;
        let _ = thawed.recv();
        get.await
    });
    // The pass that delivers this has answered the get in front of it.
    ours.recv(TAG).await?;

    let revoked = tokio::time::timeout(Duration::from_secs(30), region.revoke()).await;
    let mut buffer = revoked.expect("the frozen peer held the region");
    buffer.fill(0xcc);
    drop(ice);
    assert!(getting.await.unwrap()?[..] == pattern(LENT));
    Ok(())
}
