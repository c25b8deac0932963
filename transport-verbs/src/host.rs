//! The devices that one worker has opened.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use tagwire_runtime::{Config, Error, ErrorKind, Result};
use tokio::sync::Semaphore;

use crate::device::Device;
use crate::ibv::DeviceList;
use crate::interfaces::{self, Interface};
use crate::memory::Pins;
use crate::{inventory, lock};

/// Drivers serialise their slow calls, so more threads would only wait.
const BLOCKING_CALLS: usize = 4;

pub(crate) struct Host {
    pub(crate) config: Config,
    pub(crate) pins: Arc<Pins>,
    pub(crate) pinned: Arc<AtomicU64>,
    strict: bool,
    opened: Mutex<Opened>,
    /// The latest survey, and when it began.
    latest: tokio::sync::Mutex<Option<(Instant, Arc<Vec<inventory::Device>>)>>,
    threads: Semaphore,
}

#[derive(Default)]
struct Opened {
    devices: Vec<Arc<Device>>,
    /// Devices that went down, and stay open only while a link or region uses them.
    loose: Vec<Weak<Device>>,
    /// Whether `devices` is all that the last look found.
    complete: bool,
}

impl Host {
    pub(crate) fn new(config: Config, strict: bool) -> Self {
        Self {
            config,
            pins: Arc::default(),
            pinned: Arc::default(),
            strict,
            opened: Mutex::default(),
            latest: tokio::sync::Mutex::default(),
            threads: Semaphore::new(BLOCKING_CALLS),
        }
    }

    /// Runs a call that may block, off the executor.
    pub(crate) async fn blocking<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _turn = self.threads.acquire().await;
        tokio::task::spawn_blocking(call).await.unwrap_or_else(|cause| {
            Err(Error::new(
                ErrorKind::Io,
                format!("a call to the RDMA device ended early: {cause}"),
            ))
        })
    }

    /// Opens the allowed devices that are new, and lets go of those that are gone.
    fn refresh(&self) -> Result<Vec<Arc<Device>>> {
        let mut opened = lock(&self.opened);
        let Opened { devices: opened, loose, complete } = &mut *opened;
        *complete = true;
        let list: DeviceList = DeviceList::get()?;
        let (mut entries, named) = (list.entries(), self.config.devices());
        let present: Vec<String> = entries.iter().map(|entry| entry.name.clone()).collect();
        if !named.is_empty() {
            entries.retain(|entry| named.contains(&entry.name));
            entries.sort_by_key(|entry| named.iter().position(|name| *name == entry.name));
        }
        let mut before: Vec<Arc<Device>> = std::mem::take(opened);
        before.extend(loose.drain(..).filter_map(|device| device.upgrade()));
        let mut failure: Option<Error> = None;
        for entry in entries {
            let same = |device: &&Arc<Device>| {
                let domain = &device.domain;
                (device.name(), domain.context.index) == (&entry.name, entry.index)
                    && !domain.is_dead()
            };
            let open = || Device::new(entry.open()?, &self.pinned, self.strict).map(Arc::new);
            match before.iter().find(same).cloned().map_or_else(open, Ok) {
                Ok(device) => opened.push(device),
                Err(error) => failure = Some(error),
            }
        }
        let text: String = match failure {
            _ if !opened.is_empty() => return Ok(opened.clone()),
            Some(error) => return Err(error),
            None if present.is_empty() => {
                "this host has no RDMA device; see `tagwire doctor`".into()
            }
            None => format!(
                "no RDMA device is named {}; this host has {}",
                named.join(" or "),
                present.join(", ")
            ),
        };
        Err(Error::new(ErrorKind::Unavailable, text))
    }

    /// Stops holding a device open. Removing rxe or siw waits for every process to close it, and a
    /// port that goes down is the only warning.
    pub(crate) fn let_go(self: Arc<Self>, identity: u64) {
        // Closing a device is slow, and so is whoever else has the lock.
        tokio::task::spawn_blocking(move || {
            let mut opened = lock(&self.opened);
            if let Some(at) = opened.devices.iter().position(|each| each.identity == identity) {
                let device: Arc<Device> = opened.devices.remove(at);
                opened.loose.push(Arc::downgrade(&device));
                opened.complete = false;
            }
        });
    }

    /// The ports and addresses of the allowed devices, as they are now.
    pub(crate) async fn survey(self: &Arc<Self>) -> Result<Arc<Vec<inventory::Device>>> {
        let asked: Instant = Instant::now();
        let mut latest = self.latest.lock().await;
        // Connects that come together share one survey.
        if let Some((_, devices)) = latest.as_ref().filter(|(began, _)| *began > asked) {
            return Ok(Arc::clone(devices));
        }
        let (began, host) = (Instant::now(), Arc::clone(self));
        let devices = Arc::new(self.blocking(move || host.query()).await?);
        *latest = Some((began, Arc::clone(&devices)));
        Ok(devices)
    }

    fn query(&self) -> Result<Vec<inventory::Device>> {
        let devices: Vec<Arc<Device>> = self.refresh()?;
        let interfaces: Vec<Interface> = interfaces::list()?;
        let query =
            |each: &Arc<Device>| inventory::Device::query(&each.domain.context, &interfaces);
        let (found, failed): (Vec<_>, Vec<_>) = devices.iter().map(query).partition(Result::is_ok);
        // One broken device does not keep the others from being used.
        if found.is_empty() { failed } else { found }.into_iter().collect()
    }

    /// A device of the latest survey. It may block while another survey opens devices.
    pub(crate) fn device(&self, name: &str) -> Result<Arc<Device>> {
        let opened = lock(&self.opened);
        let found = opened.devices.iter().find(|device| device.name() == name).cloned();
        found
            .ok_or_else(|| Error::new(ErrorKind::Unavailable, format!("{name} has just gone down")))
    }

    /// The allowed devices that have an active port, best first.
    pub(crate) fn active(&self) -> Vec<Arc<Device>> {
        let known: Option<Vec<Arc<Device>>> = {
            let opened = lock(&self.opened);
            opened.complete.then(|| opened.devices.clone())
        };
        let mut devices: Vec<Arc<Device>> =
            known.or_else(|| self.refresh().ok()).unwrap_or_default();
        devices.retain(|device| match self.config.device_port() {
            Some(port) => device.is_up(port),
            None => (1..=device.domain.context.attributes.phys_port_cnt).any(|at| device.is_up(at)),
        });
        devices
    }
}
