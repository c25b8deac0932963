//! The API, protocol and [`Transport`](transport::Transport) trait of tagwire.
//!
//! Applications use the `tagwire` crate, which adds the transports. Depend on this one to write a
//! transport of your own.

#![deny(unsafe_code)]

mod access;
mod address;
mod api;
mod config;
#[cfg(feature = "conformance")]
pub mod conformance;
mod connect;
mod counters;
mod driver;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod key;
#[allow(unsafe_code)]
mod memory;
mod protocol;
mod tag;
#[cfg_attr(not(feature = "tls"), path = "tls/absent.rs")]
mod tls;
pub mod transport;

pub use access::Access;
pub use address::Address;
pub use api::{
    ByteStream, Datagrams, Endpoint, Envelope, Fallback, Listener, LockGuard, Message, Messages,
    Region, Request, TagSink, TransportInfo, Word, Worker,
};
pub use bytes::Bytes;
pub use config::{Config, ConfigBuilder, TlsMode, parse_duration, parse_size};
pub use counters::Counters;
pub use error::{BufferError, Error, ErrorKind, Result};
pub use key::Key;
pub use memory::Buffer;
pub use tag::{Filter, Tag};
#[cfg(feature = "tls")]
pub use tls::Tls;
