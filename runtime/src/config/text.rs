//! Settings given by name, as in the environment.

use std::time::Duration;

use super::{ConfigBuilder, RailCount, TlsMode, parse_duration, parse_size, unknown};
use crate::error::printable;
use crate::{Error, ErrorKind, Result};

const PREFIX: &str = "TAGWIRE_";

type Setter = fn(ConfigBuilder, &str) -> Result<ConfigBuilder>;

const SETTINGS: &[(&str, Setter)] = &[
    ("transports", |b, v| Ok(b.transports(list(v)))),
    ("devices", |b, v| Ok(b.devices(list(v)))),
    ("device_port", |b, v| Ok(b.device_port(number(v, u8::MAX)?))),
    ("gid_index", |b, v| Ok(b.gid_index(number(v, u32::MAX)?))),
    ("mtu", |b, v| Ok(b.mtu(number(v, u32::MAX)?))),
    ("traffic_class", |b, v| Ok(b.traffic_class(number(v, u8::MAX)?))),
    ("service_level", |b, v| Ok(b.service_level(number(v, 15)?))),
    ("inline_size", |b, v| Ok(b.inline_size(number(v, u32::MAX)?))),
    ("receive_depth", |b, v| Ok(b.receive_depth(number(v, u32::MAX)?))),
    ("pkey", |b, v| Ok(b.pkey(number(v, u16::MAX)?))),
    ("retry_timeout", |b, v| Ok(b.retry_timeout(parse_duration(v)?))),
    ("retry_count", |b, v| Ok(b.retry_count(number(v, 7)?))),
    ("rdma_cm", |b, v| Ok(b.rdma_cm(switch(v)?))),
    ("rails", |b, v| Ok(b.rails(v.parse::<RailCount>()?))),
    ("send_budget", |b, v| Ok(b.send_budget(parse_size(v)?))),
    ("receive_budget", |b, v| Ok(b.receive_budget(parse_size(v)?))),
    ("header_budget", |b, v| Ok(b.header_budget(parse_size(v)?))),
    ("worker_budget", |b, v| Ok(b.worker_budget(parse_size(v)?))),
    ("drop_unread", |b, v| Ok(b.drop_unread(switch(v)?))),
    ("max_message_len", |b, v| Ok(b.max_message_len(parse_size(v)?))),
    ("eager_limit", |b, v| Ok(b.eager_limit(parse_size(v)?))),
    ("coalesce", |b, v| Ok(b.coalesce(switch(v)?))),
    ("liveness", |b, v| Ok(b.liveness(duration_or_off(v)?))),
    ("connect_timeout", |b, v| Ok(b.connect_timeout(parse_duration(v)?))),
    ("spin", |b, v| Ok(b.spin(duration_or_off(v)?.unwrap_or_default()))),
    ("own_thread", |b, v| Ok(b.own_thread(switch(v)?))),
    ("biased_lock", |b, v| Ok(b.biased_lock(switch(v)?))),
    ("tls", ConfigBuilder::tls_files),
    ("tls_mode", |b, v| Ok(b.tls_mode(TlsMode::parse(v)?))),
    ("tls_name", |b, v| Ok(b.tls_name(v))),
];

impl ConfigBuilder {
    /// Sets a setting by its name and its value as a person types it: `set("liveness", "30s")`.
    pub fn set(self, name: &str, value: &str) -> Result<Self> {
        let name = name.trim().to_lowercase().replace('-', "_");
        match SETTINGS.iter().find(|(known, _)| *known == name) {
            Some((_, setter)) => setter(self, unquoted(value)).map_err(|error| error.context(name)),
            None => Err(unknown("setting", &name, SETTINGS.iter().map(|(known, _)| *known))),
        }
    }

    /// Applies every `TAGWIRE_*` environment variable: `TAGWIRE_GID_INDEX=3` sets `gid_index`.
    ///
    /// An empty variable is ignored, and so is one that names no setting, since other programs share
    /// the prefix. If such a name looks like a misspelt setting, a warning is logged.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] if a setting's value cannot be read.
    pub fn env(self) -> Result<Self> {
        let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        self.variables(std::env::vars_os().map(|(name, value)| (lossy(name), lossy(value))))
    }

    fn variables(mut self, variables: impl Iterator<Item = (String, String)>) -> Result<Self> {
        let names: Vec<String> =
            SETTINGS.iter().map(|(name, _)| format!("{PREFIX}{}", name.to_uppercase())).collect();
        for (name, value) in variables {
            let name = name.to_uppercase();
            if !name.starts_with(PREFIX) {
                continue;
            }
            let Some(index) = names.iter().position(|known| *known == name) else {
                if let Some(setting) = misspelt(&name, &names) {
                    let name = printable(name.as_bytes());
                    tracing::warn!(target: "tagwire_runtime::config", "ignoring {name}; did you mean {setting}?");
                }
                continue;
            };
            let value = unquoted(&value);
            if !value.is_empty() {
                self = SETTINGS[index].1(self, value).map_err(|error| error.context(name))?;
            }
        }
        Ok(self)
    }
}

/// The one of `settings` that the variable `name` differs from by a typing mistake.
fn misspelt<'a>(name: &str, settings: &'a [String]) -> Option<&'a String> {
    // Kubernetes sets this for a service called tagwire, and it is two letters from DEVICE_PORT.
    if name == "TAGWIRE_SERVICE_PORT" {
        return None;
    }
    let distance = |setting: &&String| strsim::damerau_levenshtein(name, setting);
    let nearest = settings.iter().min_by_key(distance)?;
    (distance(&nearest) <= ((nearest.len() - PREFIX.len()) / 4).max(1)).then_some(nearest)
}

/// Environment files pass their quotes and carriage returns through.
fn unquoted(value: &str) -> &str {
    let value = value.trim();
    let inside = |quote: char| value.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).unwrap_or(value).trim()
}

fn list(value: &str) -> impl Iterator<Item = &str> {
    value.split([',', ';', ' ', '\t']).filter(|word| !word.is_empty())
}

fn number<T: TryFrom<usize> + std::fmt::Display>(value: &str, most: T) -> Result<T> {
    let digits = value.strip_prefix("0x").or_else(|| value.strip_prefix("0X"));
    let hex = digits.and_then(|digits| usize::from_str_radix(digits, 16).ok());
    let parsed = hex.or_else(|| parse_size(value).ok());
    parsed.and_then(|number| T::try_from(number).ok()).ok_or_else(|| {
        Error::new(ErrorKind::Config, format!("{value:?} is not a whole number from 0 to {most}"))
    })
}

fn switch(value: &str) -> Result<bool> {
    const ON: [&str; 5] = ["on", "yes", "y", "true", "1"];
    const OFF: [&str; 5] = ["off", "no", "n", "false", "0"];
    match value.to_lowercase().as_str() {
        word if ON.contains(&word) => Ok(true),
        word if OFF.contains(&word) => Ok(false),
        word => Err(unknown("value", word, ON.into_iter().chain(OFF))),
    }
}

fn duration_or_off(value: &str) -> Result<Option<Duration>> {
    match value.to_lowercase().as_str() {
        "off" | "no" | "none" | "never" | "false" => Ok(None),
        _ => Ok(Some(parse_duration(value)?).filter(|duration| !duration.is_zero())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Config;

    fn read(variables: &[(&str, &str)]) -> Result<Config> {
        let owned = variables.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        Config::builder().variables(owned)?.build()
    }

    #[test]
    fn variables_are_read_as_typed() {
        let config = read(&[
            ("TAGWIRE_TRANSPORTS", "TCP, verbs"),
            ("TAGWIRE_SEND_BUDGET", "\"64 KiB\"\r"),
            ("TAGWIRE_TRAFFIC_CLASS", "0xa0"),
            ("TAGWIRE_LIVENESS", "Off"),
            ("TAGWIRE_SPIN", "50us"),
            ("TAGWIRE_GID_INDEX", ""),
            ("TAGWIRE_PKEY", "0X800B"),
            ("TAGWIRE_RAILS", " All"),
            ("HOME", "/"),
        ])
        .unwrap();
        assert_eq!(config.transports(), ["tcp", "verbs"]);
        assert_eq!(config.send_budget(), 65_536);
        assert_eq!(config.traffic_class(), Some(160));
        assert_eq!(config.liveness(), None);
        assert_eq!(config.spin(), Duration::from_micros(50));
        assert_eq!(config.gid_index(), None);
        assert_eq!(config.pkey(), Some(0x800b));
        assert_eq!(config.rails(), RailCount::All);
    }

    #[test]
    fn asking_for_tls_never_gives_plain_text() {
        let missing = if cfg!(feature = "tls") { "cannot read" } else { "feature \"tls\"" };
        for (name, value, hint) in [
            ("TAGWIRE_TLS", "/no/such/identity", missing),
            ("TAGWIRE_TLS_MODE", "Encrypt", "set tls too"),
            ("TAGWIRE_TLS_MODE", "auth", "\"authenticate\""),
            ("TAGWIRE_TLS_NAME", "cluster.example", "set tls too"),
        ] {
            let error = read(&[(name, value)]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Config);
            assert!(error.to_string().contains(hint), "{error}");
        }
    }

    #[test]
    fn a_name_that_is_no_setting_stops_nothing_and_only_a_near_miss_is_reported() {
        let settings: Vec<String> =
            SETTINGS.iter().map(|(name, _)| format!("{PREFIX}{}", name.to_uppercase())).collect();
        for (name, meant) in [
            ("TAGWIRE_TRANSPORT", Some("TAGWIRE_TRANSPORTS")),
            ("TAGWIRE_GID_IDX", Some("TAGWIRE_GID_INDEX")),
            ("TAGWIRE_TSL", Some("TAGWIRE_TLS")),
            ("TAGWIRE_SERVICE_HOST", None),
            ("TAGWIRE_SERVICE_PORT", None),
            ("TAGWIRE_PORT", None),
            ("TAGWIRE_PORT_7400_TCP_ADDR", None),
        ] {
            let config = read(&[(name, "tcp://192.0.2.1:7400"), ("TAGWIRE_MTU", "1024")]).unwrap();
            assert_eq!(config.mtu(), Some(1024));
            assert_eq!(misspelt(name, &settings).map(String::as_str), meant, "{name}");
        }
    }

    #[test]
    fn mistakes_name_the_nearest_valid_form() {
        for (name, value, hint) in [
            ("TAGWIRE_COALESCE", "flase", "\"false\""),
            ("TAGWIRE_MTU", "4200", "4096"),
            ("TAGWIRE_TRAFFIC_CLASS", "300", "255"),
            ("TAGWIRE_SEND_BUDGET", "1k", "65536"),
            ("TAGWIRE_LIVENESS", "10", "10s"),
            ("TAGWIRE_PKEY", "0", "0xffff"),
            ("TAGWIRE_RAILS", "0", "from 1 to 16"),
            ("TAGWIRE_RETRY_COUNT", "8", "is 7"),
            ("TAGWIRE_RETRY_TIMEOUT", "1us", "1ms"),
        ] {
            let error = read(&[(name, value)]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Config);
            assert!(error.to_string().contains(hint), "{error}");
        }
    }
}
