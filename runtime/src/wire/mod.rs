//! The bytes that peers exchange: the hello, frames and packed keys. Nothing here keeps state.
//! docs/wire-protocol.md describes the same formats.

pub(crate) mod abort;
pub(crate) mod frame;
pub(crate) mod hello;
pub(crate) mod key;
pub(crate) mod rails;
pub(crate) mod short;
#[cfg(test)]
pub(crate) mod tests;
