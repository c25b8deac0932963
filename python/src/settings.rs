//! Settings, from keyword arguments and back.

use std::path::PathBuf;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyList, PyString, PyTuple};
use tagwire::{Config, ConfigBuilder, Error, ErrorKind, RailCount};

use crate::arguments::{Items, Seconds};
use crate::error::Result;

/// For these, a bare number is seconds.
const TIMES: [&str; 4] = ["liveness", "connect_timeout", "retry_timeout", "spin"];
/// For these `None` is off. For the others it leaves the setting as it is.
const OFF_IF_NONE: [&str; 2] = ["liveness", "spin"];

/// This side's certificate and key, and whom it accepts, for the setting `tls`.
#[pyclass(frozen, module = "tagwire")]
pub(crate) struct Tls(tagwire::Tls);

#[pymethods]
impl Tls {
    /// Reads the identity that all members of a cluster share, as `tagwire keygen` writes it.
    #[staticmethod]
    fn from_identity_file(path: PathBuf) -> Result<Self> {
        Ok(Self(tagwire::Tls::from_identity_file(path)?))
    }

    /// Reads the authorities to trust, this side's certificate with its chain, and its key.
    #[staticmethod]
    fn from_pem_files(ca: PathBuf, certificate: PathBuf, key: PathBuf) -> Result<Self> {
        Ok(Self(tagwire::Tls::from_pem_files(ca, certificate, key)?))
    }
}

/// The environment's settings, overridden by `settings`.
pub(crate) fn read(settings: Option<&Bound<'_, PyDict>>) -> Result<Config> {
    let mut builder = Config::builder().env()?;
    for (name, value) in settings.into_iter().flatten() {
        builder = set(builder, &name.extract::<String>()?, &value)?;
    }
    Ok(builder.build()?)
}

fn set(builder: ConfigBuilder, name: &str, value: &Bound<'_, PyAny>) -> Result<ConfigBuilder> {
    let text = if let (Ok(tls), "tls") = (value.cast::<Tls>(), name) {
        return Ok(builder.tls(tls.get().0.clone()));
    } else if value.is_none() && OFF_IF_NONE.contains(&name) {
        "off".to_owned()
    } else if value.is_none() {
        return Ok(builder);
    } else if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
        let Items(items) = value.extract::<Items<Bound<'_, PyAny>>>()?;
        Vec::from_iter(items.iter().map(ToString::to_string)).join(",")
    } else if TIMES.contains(&name)
        && !(value.is_instance_of::<PyString>() || value.is_instance_of::<PyBool>())
    {
        let wrong = |_| Error::new(ErrorKind::Config, format!("{name}: {value:?} is not a time"));
        format!("{}ns", value.extract::<Seconds>().map_err(wrong)?.0.as_nanos())
    } else {
        value.to_string()
    };
    Ok(builder.set(name, &text)?)
}

pub(crate) fn to_dict<'py>(
    py: Python<'py>,
    config: &Config,
    spin: Duration,
) -> PyResult<Bound<'py, PyDict>> {
    let dict = PyDict::new(py);
    macro_rules! copy {
        ($($name:ident)*) => { $(dict.set_item(stringify!($name), config.$name())?;)* };
    }
    copy! {
        transports devices device_port gid_index mtu traffic_class service_level inline_size
        receive_depth rdma_cm send_budget receive_budget header_budget worker_budget drop_unread
        max_message_len eager_limit coalesce own_thread biased_lock tls_name pkey retry_count
    }
    match config.rails() {
        RailCount::Exactly(count) => dict.set_item("rails", count)?,
        word => dict.set_item("rails", word.to_string())?,
    }
    dict.set_item("retry_timeout", config.retry_timeout().as_secs_f64())?;
    dict.set_item("liveness", config.liveness().map(|it| it.as_secs_f64()))?;
    dict.set_item("connect_timeout", config.connect_timeout().as_secs_f64())?;
    dict.set_item("spin", spin.as_secs_f64())?;
    dict.set_item("tls_mode", config.tls_mode().map(|it| format!("{it:?}").to_lowercase()))?;
    Ok(dict)
}
