//! The API, protocol and [`Transport`](transport::Transport) trait of tagwire.
//!
//! Applications use the `tagwire` crate, which adds the transports. Depend on this one to write a
//! transport of your own.

#![deny(unsafe_code)]
#![allow(dead_code)]

mod access;
mod config;
mod connect;
mod error;
#[allow(unsafe_code)]
mod memory;
pub mod transport;

pub use access::Access;
pub use config::{Config, ConfigBuilder, parse_duration, parse_size};
pub use error::{BufferError, Error, ErrorKind, Result};
pub use memory::Buffer;
