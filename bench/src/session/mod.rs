//! One test between a client and a server.
//!
//! A control endpoint over TCP carries the client's [`plan::Plan`] and the results. The traffic
//! that is measured has connections of its own, on the threads of a [`crew::Crew`]. A test is a
//! series of [`round::Round`]s, one for each row of the report.

pub(crate) mod client;
pub(crate) mod control;
pub(crate) mod crew;
pub(crate) mod host;
pub(crate) mod plan;
mod round;
