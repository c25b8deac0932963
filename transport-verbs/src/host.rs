//! The devices that one worker has opened.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use tagwire_runtime::{Config, Error, ErrorKind, Result};
use tokio::runtime::Handle;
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
    latest: tokio::sync::Mutex<Option<(Instant, Arc<Survey>)>>,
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

/// The allowed devices at one moment.
#[derive(Default)]
pub(crate) struct Survey {
    pub(crate) found: Vec<inventory::Device>,
    opened: Vec<Weak<Device>>,
}

impl Survey {
    pub(crate) fn device(&self, at: usize) -> Result<Arc<Device>> {
        self.opened[at].upgrade().ok_or_else(|| {
            Error::new(
                ErrorKind::Unavailable,
                format!("{} has just gone down", self.found[at].name()),
            )
        })
    }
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

    fn is_active(&self, device: &Device) -> bool {
        let ports = 1..=device.domain.context.attributes.phys_port_cnt;
        let mut allowed =
            ports.filter(|&port| self.config.device_port().is_none_or(|it| it == port));
        !device.domain.is_dead() && allowed.any(|port| device.is_up(port))
    }

    /// Stops holding a device open if it has gone down. Removing rxe or siw waits for every process
    /// to close it, and gives no other warning.
    pub(crate) fn review(self: Arc<Self>, identity: u64, runtime: &Handle) {
        runtime.spawn_blocking(move || {
            let mut opened = lock(&self.opened);
            let down = |each: &Arc<Device>| each.identity == identity && !self.is_active(each);
            if let Some(at) = opened.devices.iter().position(down) {
                let device: Arc<Device> = opened.devices.remove(at);
                opened.loose.push(Arc::downgrade(&device));
                opened.complete = false;
            }
        });
    }

    /// The ports and addresses of the allowed devices, as they are now.
    pub(crate) async fn survey(self: &Arc<Self>) -> Result<Arc<Survey>> {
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

    fn query(&self) -> Result<Survey> {
        let devices: Vec<Arc<Device>> = self.refresh()?;
        let interfaces: Vec<Interface> = interfaces::list()?;
        let (mut survey, mut failure) = (Survey::default(), None);
        for device in &devices {
            match inventory::Device::query(&device.domain.context, &interfaces) {
                Ok(found) => {
                    survey.found.push(found);
                    survey.opened.push(Arc::downgrade(device));
                }
                Err(error) => failure = Some(error),
            }
        }
        // One broken device does not keep the others from being used.
        failure.filter(|_| survey.found.is_empty()).map_or(Ok(survey), Err)
    }

    /// The allowed devices that have an active port, best first.
    pub(crate) fn active(&self) -> Vec<Arc<Device>> {
        let known: Option<Vec<Arc<Device>>> = {
            let opened = lock(&self.opened);
            opened.complete.then(|| opened.devices.clone())
        };
        let mut devices: Vec<Arc<Device>> =
            known.or_else(|| self.refresh().ok()).unwrap_or_default();
        devices.retain(|device| self.is_active(device));
        devices
    }
}
