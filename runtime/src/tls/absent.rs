//! Stands in for the TLS module in a build without the feature. Its types have no values, so asking
//! for TLS can only fail.

use crate::connect::channel::Channel;
use crate::transport::Link;
use crate::{Config, Error, ErrorKind, Result};

fn absent() -> Error {
    Error::new(
        ErrorKind::Config,
        "this program has no TLS; build it with tagwire's feature \"tls\"",
    )
}

#[derive(Clone, Debug)]
pub(crate) enum Tls {}

impl Tls {
    pub(crate) fn from_setting(_value: &str) -> Result<Self> {
        Err(absent())
    }
}

pub(crate) fn check_name(_name: &str) -> Result<()> {
    Err(absent())
}

pub(crate) async fn authenticate(
    _channel: &mut Channel,
    tls: &Tls,
    _config: &Config,
    _host: Option<&str>,
) -> Result<()> {
    match *tls {}
}

pub(crate) enum Session {}

impl Session {
    pub(crate) fn seal(&mut self, _plain: &[u8], _wire: &mut Vec<u8>) -> Result<()> {
        match *self {}
    }

    pub(crate) fn open_record(&mut self, _record: &[u8], _wire: &mut Vec<u8>) -> Result<()> {
        match *self {}
    }

    pub(crate) fn take_plain(&mut self, _take: impl FnOnce(&[u8]) -> usize) -> Result<usize> {
        match *self {}
    }

    pub(crate) fn peer_certificate(&self) -> Option<&[u8]> {
        match *self {}
    }

    pub(crate) fn wrap(self, _link: Box<dyn Link>) -> Box<dyn Link> {
        match self {}
    }
}
