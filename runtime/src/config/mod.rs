//! A worker's settings.

mod names;
mod rails;
mod security;
mod text;
mod tls;
mod units;

use std::time::Duration;

pub(crate) use names::unknown;
pub use rails::RailCount;
use security::Security;
pub use security::TlsMode;
pub use units::{parse_duration, parse_size};

use crate::{Error, ErrorKind, Result};

/// A worker's settings. `Config::default()` suits most programs.
///
/// ```
/// # use tagwire_runtime::Config;
/// let config = Config::builder()
///     .transports(["verbs", "tcp"])
///     .traffic_class(160)
///     .env()? // TAGWIRE_* variables override what is set above
///     .build()?;
/// # Ok::<(), tagwire_runtime::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Config {
    transports: Vec<String>,
    devices: Vec<String>,
    device_port: Option<u8>,
    gid_index: Option<u32>,
    mtu: Option<u32>,
    traffic_class: Option<u8>,
    service_level: Option<u8>,
    inline_size: Option<u32>,
    receive_depth: Option<u32>,
    pkey: Option<u16>,
    retry_timeout: Duration,
    retry_count: u8,
    rdma_cm: bool,
    rails: RailCount,
    send_budget: usize,
    receive_budget: usize,
    header_budget: usize,
    worker_budget: usize,
    drop_unread: bool,
    max_message_len: usize,
    eager_limit: Option<usize>,
    coalesce: bool,
    liveness: Option<Duration>,
    connect_timeout: Duration,
    spin: Duration,
    own_thread: bool,
    biased_lock: bool,
    security: Security,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            transports: Vec::new(),
            devices: Vec::new(),
            device_port: None,
            gid_index: None,
            mtu: None,
            traffic_class: None,
            service_level: None,
            inline_size: None,
            receive_depth: None,
            pkey: None,
            retry_timeout: Duration::from_secs(2),
            retry_count: 7,
            rdma_cm: false,
            rails: RailCount::Auto,
            send_budget: 128 << 20,
            receive_budget: 16 << 20,
            header_budget: 1 << 17,
            worker_budget: 256 << 20,
            drop_unread: false,
            max_message_len: 16 << 30,
            eager_limit: None,
            coalesce: true,
            liveness: Some(Duration::from_secs(10)),
            connect_timeout: Duration::from_secs(10),
            spin: Duration::ZERO,
            own_thread: false,
            biased_lock: true,
            security: Security::default(),
        }
    }
}

/// Builds a [`Config`]. A later call overrides an earlier one.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ConfigBuilder(Config);

/// Declares the setter and getter of each plain setting, under one description.
macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident: $given:ty => $held:ty;)*) => {
        impl ConfigBuilder {$(
            $(#[$doc])*
            pub fn $name(mut self, value: $given) -> Self {
                self.0.$name = value.into();
                self
            }
        )*}
        impl Config {$(
            $(#[$doc])*
            #[inline]
            pub fn $name(&self) -> $held {
                self.$name
            }
        )*}
    };
}

settings! {
    /// The port of the RDMA device, counted from 1. Unset, any active one.
    device_port: u8 => Option<u8>;
    /// The index into the port's GID table. Unset, the RoCE v2 entry that routes to the peer.
    gid_index: u32 => Option<u32>;
    /// The largest RDMA MTU to use: 256, 512, 1024, 2048 or 4096. Unset, the port's.
    mtu: u32 => Option<u32>;
    /// The IP type-of-service byte: 160 is DSCP 40. Unset, the system's default.
    traffic_class: u8 => Option<u8>;
    /// The InfiniBand service level, 0 to 15.
    service_level: u8 => Option<u8>;
    /// The most bytes that a work request carries inline. Unset, the transport chooses.
    inline_size: u32 => Option<u32>;
    /// The most receives posted for an endpoint's small messages. Unset, the transport chooses.
    receive_depth: u32 => Option<u32>;
    /// The key of the InfiniBand partition to use, with or without its membership bit. Unset, the
    /// port's first partition of which it is a full member.
    pkey: u16 => Option<u16>;
    /// How long an RDMA device waits for an acknowledgement before it sends again, from 1 ms to
    /// 1 hour. It is rounded up to 4.096 µs times a power of two. 2 s by default.
    retry_timeout: Duration => Duration;
    /// How often an RDMA device sends again before it gives up, 0 to 7. 7 by default.
    retry_count: u8 => u8;
    /// Whether to connect through rdma_cm on devices that do not need it. Off by default.
    rdma_cm: bool => bool;
    /// How many links an endpoint spreads its large transfers over and fails over between: a number or
    /// a [`RailCount`].
    rails: impl Into<RailCount> => RailCount;
    /// The bytes that an endpoint queues before `send` waits. 128 MiB by default.
    send_budget: usize => usize;
    /// The bytes of unmatched payload that an endpoint holds. 16 MiB by default.
    receive_budget: usize => usize;
    /// The number of unmatched messages that an endpoint knows of. 131,072 by default.
    header_budget: usize => usize;
    /// The bytes that unmatched messages take on all endpoints together. 256 MiB by default.
    worker_budget: usize => usize;
    /// Whether the oldest unread messages of ended endpoints are dropped when they fill the worker's
    /// budget. Off by default: new connections are then refused until those messages are received.
    drop_unread: bool => bool;
    /// The longest message that this worker accepts. 16 GiB by default.
    max_message_len: usize => usize;
    /// The longest message that is sent unasked, up to 1 MiB. Unset, the transport chooses.
    eager_limit: usize => Option<usize>;
    /// Whether small messages may share a write or work request. On by default.
    coalesce: bool => bool;
    /// How long a peer may stay silent before its endpoint fails; `None` is for ever.
    /// 10 s by default.
    liveness: Option<Duration> => Option<Duration>;
    /// How long connecting may take, on either side. On verbs, each step of the setup may take this
    /// long. 10 s by default.
    connect_timeout: Duration => Duration;
    /// How long an endpoint polls after its last activity before it sleeps, up to 1 s.
    /// Zero by default.
    spin: Duration => Duration;
    /// Whether each worker drives its endpoints and listeners on a thread of its own, so that peers are
    /// served while the application computes. Off by default: the caller's tokio runtime drives them.
    own_thread: bool => bool;
    /// Whether a thread that has a worker to itself takes its lock without atomic operations. On by default.
    /// Turn it off under a seccomp filter that kills the process for `membarrier`, or that comes to forbid it
    /// after the first worker is made.
    biased_lock: bool => bool;
}

impl Config {
    /// Starts from the defaults.
    pub fn builder() -> ConfigBuilder {
        ConfigBuilder::default()
    }

    /// The defaults, overridden by `TAGWIRE_*` environment variables.
    pub fn from_env() -> Result<Self> {
        Self::builder().env()?.build()
    }

    /// The transports allowed, best first. Empty allows all that the worker has.
    pub fn transports(&self) -> &[String] {
        &self.transports
    }

    /// The RDMA devices allowed, best first. Empty allows all.
    pub fn devices(&self) -> &[String] {
        &self.devices
    }
}

impl From<Config> for ConfigBuilder {
    fn from(config: Config) -> Self {
        Self(config)
    }
}

impl ConfigBuilder {
    /// Allows only these transports, best first, such as `["verbs", "tcp"]`.
    pub fn transports(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.0.transports = names.into_iter().map(|name| name.as_ref().to_lowercase()).collect();
        self
    }

    /// Allows only these RDMA devices, best first, such as `["mlx5_0"]`.
    pub fn devices(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.0.devices = names.into_iter().map(|name| name.as_ref().to_owned()).collect();
        self
    }

    /// Checks that every value is in range.
    pub fn build(self) -> Result<Config> {
        let config = self.0;
        let budget = 64 << 10..=1 << 46;
        let (moment, year) = (Duration::from_millis(10), Duration::from_secs(365 * 86_400));
        let hour = Duration::from_secs(3600);
        within("send_budget", config.send_budget, budget.clone())?;
        within("receive_budget", config.receive_budget, budget.clone())?;
        within("worker_budget", config.worker_budget, budget)?;
        within("header_budget", config.header_budget, 64..=1 << 30)?;
        within("max_message_len", config.max_message_len, 1 << 10..=1 << 46)?;
        within("eager_limit", config.eager_limit, 0..=1 << 20)?;
        within("device_port", config.device_port, 1..=u8::MAX)?;
        within("gid_index", config.gid_index, 0..=255)?;
        within("service_level", config.service_level, 0..=15)?;
        within("inline_size", config.inline_size, 0..=4096)?;
        within("receive_depth", config.receive_depth, 1..=16_384)?;
        within("retry_timeout", config.retry_timeout, Duration::from_millis(1)..=hour)?;
        within("retry_count", config.retry_count, 0..=7)?;
        within("liveness", config.liveness, moment..=year)?;
        within("connect_timeout", config.connect_timeout, moment..=year)?;
        within("spin", config.spin, Duration::ZERO..=Duration::from_secs(1))?;
        if let RailCount::Exactly(count) = config.rails {
            within("rails", count, 1..=RailCount::MOST)?;
        }
        config.security.check()?;
        if let Some(pkey @ (0 | 0x8000)) = config.pkey {
            let text = format!("pkey: {pkey:#x} names no partition; the default one is 0xffff");
            return Err(Error::new(ErrorKind::Config, text));
        }
        if let Some(mtu) = config.mtu {
            const VALID: [u32; 5] = [256, 512, 1024, 2048, 4096];
            let nearest = VALID.into_iter().min_by_key(|valid| valid.abs_diff(mtu));
            if let Some(nearest) = nearest.filter(|&nearest| nearest != mtu) {
                let text = format!("mtu: {mtu} is none of {VALID:?}; the nearest is {nearest}");
                return Err(Error::new(ErrorKind::Config, text));
            }
        }
        Ok(config)
    }
}

fn within<T: Copy + Ord + std::fmt::Debug>(
    name: &str,
    value: impl Into<Option<T>>,
    range: std::ops::RangeInclusive<T>,
) -> Result<()> {
    match value.into() {
        Some(value) if !range.contains(&value) => {
            let nearest = value.clamp(*range.start(), *range.end());
            let text = format!(
                "{name}: {value:?} is out of range; the nearest valid value is {nearest:?}"
            );
            Err(Error::new(ErrorKind::Config, text))
        }
        _ => Ok(()),
    }
}
