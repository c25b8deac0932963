//! The first bytes on a connection. docs/wire-protocol.md describes the same format.

use bytes::{Buf, BufMut};

use super::channel::Channel;
use crate::transport::printable;
use crate::{Config, Error, ErrorKind, Result, TlsMode, tls};

const MAGIC: &[u8; 8] = b"tagwire\0";
const VERSION: u16 = 1;
/// By their byte in the preamble.
const MODES: [Option<TlsMode>; 3] = [None, Some(TlsMode::Encrypt), Some(TlsMode::Authenticate)];

/// Swaps preambles, and authenticates the peer if TLS is on. `host` is the name that was dialled.
///
/// The magic and the version come first in every version.
pub(crate) async fn greet(
    channel: &mut Channel,
    config: &Config,
    host: Option<&str>,
) -> Result<()> {
    let ours: Option<TlsMode> = config.tls_mode();
    let mode: usize = MODES.iter().position(|mode| *mode == ours).expect("every mode is listed");
    channel.write(&[&MAGIC[..], &VERSION.to_le_bytes(), &[mode as u8]].concat()).await?;
    // The first byte is checked alone, so that a short stray request is turned away at once.
    for expected in [&MAGIC[..1], &MAGIC[1..]] {
        if channel.read(expected.len()).await? != expected {
            return Err(Error::protocol("the other side is not tagwire"));
        }
    }
    let version: u16 = channel.read(2).await?.as_slice().get_u16_le();
    if version != VERSION {
        let text: String = format!(
            "the peer speaks wire version {version} and this side version {VERSION}; upgrade the older one"
        );
        return Err(Error::new(ErrorKind::Protocol, text));
    }
    let refusal: String = match (ours, MODES.get(usize::from(channel.read(1).await?[0]))) {
        (_, Some(&theirs)) if theirs == ours => {
            let Some(tls) = config.tls() else { return Ok(()) };
            return tls::authenticate(channel, tls, config, host).await;
        }
        (None, _) => {
            "the peer requires TLS, and this side has no identity; set TAGWIRE_TLS here".into()
        }
        (_, Some(None)) => {
            "this side requires TLS, and the peer has no identity; set TAGWIRE_TLS there".into()
        }
        (Some(ours), theirs) => format!(
            "this side's tls_mode is {} and the peer's is {}; set the same on both",
            ours.name(),
            theirs.copied().flatten().map_or("unknown to this release", TlsMode::name)
        ),
    };
    Err(Error::new(ErrorKind::Authentication, refusal))
}

/// All that the two preambles have agreed on, as one word.
#[cfg(feature = "tls")]
pub(crate) fn summary(config: &Config) -> String {
    format!("tagwire/{VERSION}/{}", config.tls_mode().unwrap_or_default().name())
}

#[derive(Debug, PartialEq)]
pub(crate) struct Hello {
    pub(crate) worker: u64,
    pub(crate) max_message_len: usize,
    /// Best first.
    pub(crate) transports: Vec<String>,
}

impl Hello {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut body: Vec<u8> = Vec::new();
        body.put_u64_le(self.worker);
        body.put_u64_le(self.max_message_len as u64);
        body.put_u8(self.transports.len() as u8);
        for name in &self.transports {
            body.put_u8(name.len() as u8);
            body.put_slice(name.as_bytes());
        }
        body
    }

    /// Bytes past the known fields are ignored, so that a later release can add some.
    pub(crate) fn decode(mut body: &[u8]) -> Result<Self> {
        let mut fields = || -> Option<Self> {
            let worker: u64 = body.try_get_u64_le().ok()?;
            let max_message_len: usize = body.try_get_u64_le().ok()?.min(1 << 46) as usize;
            let count: u8 = body.try_get_u8().ok()?;
            let name = |_| {
                let len: usize = body.try_get_u8().ok()?.into();
                body.split_off(..len).map(printable)
            };
            Some(Self {
                worker,
                max_message_len,
                transports: (0..count).map(name).collect::<Option<_>>()?,
            })
        };
        fields().ok_or_else(|| Error::protocol("a hello that is cut short"))
    }
}
