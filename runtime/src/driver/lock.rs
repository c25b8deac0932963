//! A worker's shared state, and its lock.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Mutex, PoisonError};

use super::{Core, Transports};
use crate::memory::Pool;
use crate::protocol::Engine;
use crate::{Config, Error, Result};

pub(crate) struct Shared {
    core: Mutex<Core>,
    pub(crate) config: Config,
    pub(crate) transports: Transports,
    pub(crate) pool: Arc<Pool>,
    /// Tells this worker's keys from another's.
    pub(crate) id: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Holding {
    No,
    Yes,
    WithWorkPutOff,
}

thread_local! {
    static HOLDING: Cell<Holding> = const { Cell::new(Holding::No) };
    static PUT_OFF: RefCell<Vec<Box<dyn FnOnce()>>> = const { RefCell::new(Vec::new()) };
}

/// Marks this thread as holding a worker's lock. It is dropped after the lock.
struct Mark;

impl Drop for Mark {
    #[inline]
    fn drop(&mut self) {
        if HOLDING.replace(Holding::No) == Holding::WithWorkPutOff {
            PUT_OFF.take().into_iter().for_each(|work| work());
        }
    }
}

impl Shared {
    pub(crate) fn new(config: Config, transports: Transports) -> Result<Self> {
        let pool: Arc<Pool> = Arc::default();
        let core: Core = Core {
            engine: Engine::new(config.clone(), pool.clone()),
            slots: Vec::new(),
            scratch: Vec::new(),
            transports: transports.clone(),
            coalesce: config.coalesce(),
        };
        Ok(Self { core: Mutex::new(core), config, transports, pool, id: Self::random()? })
    }

    pub(crate) fn random() -> Result<u64> {
        let mut bytes: [u8; 8] = [0; 8];
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
            .map_err(|cause| Error::io("cannot get random bytes", cause))?;
        Ok(u64::from_le_bytes(bytes))
    }

    #[inline]
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Core) -> T) -> T {
        HOLDING.set(Holding::Yes);
        let _mark: Mark = Mark;
        let mut core = self.core.lock().unwrap_or_else(PoisonError::into_inner);
        work(&mut core)
    }

    /// For destructors. The runtime drops payloads and wakers under the lock, and those may own
    /// anything, such as a received message with its endpoint.
    pub(crate) fn on_drop(self: &Arc<Self>, work: impl FnOnce(&mut Core) + 'static) {
        if HOLDING.get() == Holding::No {
            return self.with(work);
        }
        let shared: Arc<Self> = self.clone();
        PUT_OFF.with_borrow_mut(|all| all.push(Box::new(move || shared.with(work))));
        HOLDING.set(Holding::WithWorkPutOff);
    }
}
