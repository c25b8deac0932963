//! The public types: futures, wakers and cancellation over the engine.

mod atomics;
mod byte_stream;
mod call;
mod datagrams;
mod endpoint;
mod exposing;
mod listener;
mod lock_guard;
mod message;
mod operation;
mod put_get;
mod receive;
mod region;
mod send;
mod transport_info;
mod worker;

pub use atomics::Word;
pub use byte_stream::ByteStream;
pub use call::Request;
pub use datagrams::Datagrams;
pub use endpoint::Endpoint;
pub(crate) use endpoint::{Facts, Handle};
pub use listener::Listener;
pub use lock_guard::LockGuard;
pub use message::{Envelope, Message};
pub use receive::Messages;
pub use region::Region;
pub use send::TagSink;
pub use transport_info::{Fallback, TransportInfo};
pub use worker::Worker;
