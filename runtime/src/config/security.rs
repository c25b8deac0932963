//! The settings for TLS.

use super::{Config, ConfigBuilder, unknown};
use crate::tls::{self, Tls};
use crate::{Error, ErrorKind, Result};

/// What TLS does for an endpoint once both sides are authenticated. They must choose the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum TlsMode {
    /// Encrypts all data, on every transport. Puts and gets travel as messages, no memory is opened
    /// to a device, and there are no datagrams.
    #[default]
    Encrypt,
    /// Protects only the hello. Data then moves as without TLS: with no copy over RDMA, and open to
    /// whoever can read or forge packets.
    Authenticate,
}

impl TlsMode {
    /// As `tls_mode` spells it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Encrypt => "encrypt",
            Self::Authenticate => "authenticate",
        }
    }

    pub(super) fn parse(word: &str) -> Result<Self> {
        let (word, all) = (word.to_lowercase(), [Self::Encrypt, Self::Authenticate]);
        let found: Option<Self> = all.into_iter().find(|mode| mode.name() == word);
        found.ok_or_else(|| unknown("value", &word, all.map(Self::name)))
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Security {
    tls: Option<Tls>,
    mode: Option<TlsMode>,
    name: Option<String>,
}

impl Security {
    pub(super) fn check(&self) -> Result<()> {
        // Whoever sets these believes that TLS is on.
        if self.tls.is_none() && (self.mode.is_some() || self.name.is_some()) {
            let text: &str = "tls_mode or tls_name is set, but there is no identity; set tls too";
            return Err(Error::new(ErrorKind::Config, text));
        }
        self.name
            .as_deref()
            .map_or(Ok(()), tls::check_name)
            .map_err(|error| error.context("tls_name"))
    }
}

impl Config {
    /// What TLS does for this worker's endpoints, or `None` if it is off.
    pub fn tls_mode(&self) -> Option<TlsMode> {
        self.security.tls.as_ref().map(|_| self.security.mode.unwrap_or_default())
    }

    /// The name that every peer's certificate must have, if one is set.
    pub fn tls_name(&self) -> Option<&str> {
        self.security.name.as_deref()
    }

    pub(crate) fn tls(&self) -> Option<&Tls> {
        self.security.tls.as_ref()
    }

    pub(crate) fn encrypts(&self) -> bool {
        self.tls_mode() == Some(TlsMode::Encrypt)
    }
}

impl ConfigBuilder {
    /// Turns on mutual TLS 1.3. The worker then refuses every peer that it cannot authenticate.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, tls: Tls) -> Self {
        self.0.security.tls = Some(tls);
        self
    }

    /// Whether TLS encrypts, as it does by default, or only authenticates.
    pub fn tls_mode(mut self, mode: TlsMode) -> Self {
        self.0.security.mode = Some(mode);
        self
    }

    /// A name that every peer's certificate must have, whichever side connects, in place of the
    /// host that was dialled. With `"*"`, any certificate from the CA will do.
    pub fn tls_name(mut self, name: impl Into<String>) -> Self {
        self.0.security.name = Some(name.into());
        self
    }

    pub(super) fn tls_files(mut self, paths: &str) -> Result<Self> {
        self.0.security.tls = Some(Tls::from_setting(paths)?);
        Ok(self)
    }
}
