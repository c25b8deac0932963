//! A built-in transport, wrapped to count what it is asked and to flip a byte that it sends.

#![allow(dead_code, reason = "each test binary uses a part")]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};

use tagwire::transport::{
    BoxFuture, Completion, Exposure, Extent, Inbox, Link, Outbox, Pinned, Properties, Setup, Span,
    Transport,
};
use tagwire::{Access, Buffer, ConfigBuilder, ErrorKind, Listener, Result, Tag, Worker};

use crate::rig::says;

pub struct Spy {
    inner: Arc<dyn Transport>,
    flip_at: Option<usize>,
    pub connects: AtomicUsize,
    /// Calls that show it memory, or ask it for some.
    pub memory_calls: AtomicUsize,
}

impl Spy {
    /// `settings` name the one transport to wrap.
    pub fn worker(settings: ConfigBuilder, flip_at: Option<usize>) -> (Worker, Arc<Self>) {
        let config = settings.build().unwrap();
        let mut all = tagwire::transports(&config).into_iter();
        let inner = all.find(|each| each.name() == config.transports()[0]).unwrap();
        let spy = Arc::new(Self { inner, flip_at, connects: 0.into(), memory_calls: 0.into() });
        (Worker::new(config, [spy.clone() as Arc<dyn Transport>]).unwrap(), spy)
    }
}

impl Transport for Spy {
    fn name(&self) -> &'static str {
        self.inner.name()
    }

    fn connect<'a>(&'a self, setup: &'a mut Setup) -> BoxFuture<'a, Result<Box<dyn Link>>> {
        self.connects.fetch_add(1, Relaxed);
        Box::pin(async {
            let inner = self.inner.connect(setup).await?;
            Ok(match self.flip_at {
                Some(at) => Box::new(Flipping { inner, at, passed: 0, held: Outbox::default() }),
                None => inner,
            })
        })
    }

    fn pin(&self, memory: &Extent) -> Result<Option<Pinned>> {
        self.memory_calls.fetch_add(1, Relaxed);
        self.inner.pin(memory)
    }

    fn expose(&self, memory: &Span, access: Access) -> Result<Option<Box<dyn Exposure>>> {
        self.memory_calls.fetch_add(1, Relaxed);
        self.inner.expose(memory, access)
    }

    fn alloc(&self, len: usize) -> Result<Option<Buffer>> {
        self.memory_calls.fetch_add(1, Relaxed);
        self.inner.alloc(len)
    }
}

struct Flipping {
    inner: Box<dyn Link>,
    at: usize,
    passed: usize,
    held: Outbox,
}

impl Link for Flipping {
    fn properties(&self) -> Properties {
        self.inner.properties()
    }

    fn poll_read(&mut self, cx: &mut Context<'_>, inbox: &mut Inbox<'_>) -> Poll<Result<()>> {
        self.inner.poll_read(cx, inbox)
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, outbox: &mut Outbox) -> Poll<Result<()>> {
        let mut bytes = vec![0; outbox.len()];
        outbox.copy_to(&mut bytes);
        if let Some(byte) = self.at.checked_sub(self.passed).and_then(|at| bytes.get_mut(at)) {
            *byte ^= 1;
        }
        self.passed += bytes.len();
        self.held.extend(&bytes);
        self.inner.poll_write(cx, &mut self.held)
    }

    fn poll_completion(&mut self, cx: &mut Context<'_>) -> Poll<Result<Completion>> {
        self.inner.poll_completion(cx)
    }
}

/// Sends 400 kB from `worker` to `address`, on a way that damages one byte of the first half.
/// Both endpoints must end, and what is delivered must be a correct beginning.
pub async fn send_through_damage(
    worker: &Worker,
    address: std::net::SocketAddr,
    listener: &Listener,
) {
    let payload =
        |index: usize| -> Vec<u8> { (0..20_000).map(|at| (at * 7 + index) as u8).collect() };
    let near = worker.connect(address).await.unwrap();
    let far = listener.accept().await.unwrap();
    for index in 0..20 {
        if near.send(Tag(1), payload(index)).await.is_err() {
            break;
        }
    }
    says(&far.closed().await, ErrorKind::Protocol, "failed its integrity check");
    assert_ne!(near.closed().await.kind(), ErrorKind::Closed);
    near.close().await.expect_err("not everything was delivered");
    let mut delivered = 0;
    while let Ok(message) = far.recv(Tag(1)).await {
        assert!(message[..] == payload(delivered), "message {delivered} is wrong");
        delivered += 1;
    }
    assert!(delivered <= 10, "{delivered} messages came past the damage");
}
