//! The protocol: a state machine with no I/O, clock, waker or `unsafe`.
//!
//! An [`Engine`] holds one worker's state. Calls from the API and bytes from links go in. Bytes in
//! each connection's outbox, work for its link, and [`Event`]s come out.
//!
//! `matching`, `flow`, `rma` and `locks` each own their state and know nothing of one another. A
//! [`Connection`] joins the parts that concern one peer, and the mailbox those that span peers.

#![forbid(unsafe_code)]

mod connection;
mod engine;
mod event;
mod flow;
mod hashing;
mod ids;
mod input;
pub(crate) mod locks;
mod mailbox;
mod matching;
mod output;
mod rma;
#[cfg(test)]
mod tests;
mod unread;

pub(crate) use self::connection::{Connection, Holder, Parameters, STREAM_WINDOW, StreamId, TICKS};
pub(crate) use self::engine::Engine;
pub(crate) use self::event::{Event, Events, Garbage, LockRequest};
pub(crate) use self::ids::{ConnectionId, Id, OpId, ReceiveId, Table};
pub(crate) use self::input::SHORT;
pub(crate) use self::mailbox::{Delivery, Payload, Received, Room, Wanted};
pub(crate) use self::matching::Pattern;
pub(crate) use self::output::Serial;
pub(crate) use self::rma::{Action, Blocks, Exposed, RegionTable, RmaRequest, apply_atomic};
