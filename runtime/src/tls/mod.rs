//! Mutual TLS 1.3: identities, the handshake in the hello, and the layer over a link.
//! docs/security.md describes what it protects and what goes over the wire.

mod handshake;
mod identity;
mod link;
mod pem;
mod session;
mod trust;

pub(crate) use handshake::{authenticate, check_name};
pub use identity::Tls;
pub(crate) use session::Session;
