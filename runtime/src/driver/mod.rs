//! Joins the protocol to links and to tokio.
//!
//! All of a worker's state is behind one lock. Whoever releases that lock first turns the protocol's
//! events into wakeups, and then wakes the wakers and drops the payloads, so none of the application's
//! code runs under it. One task drives the worker's links from a ready list, and has its only timer.

mod backoff;
mod core;
mod farewell;
mod mappings;
mod pace;
mod pinning;
mod ready;
mod shared;
mod slot;
mod task;
mod thread;
mod waiters;

pub(crate) use self::pace::Patience;
pub(crate) use self::shared::{Handle, Locked, Shared};
pub(crate) use self::slot::{EndpointInfo, Look, Sent};
pub(crate) use self::task::start;
