//! The `tagwire` binary on one host, with no RDMA device.

mod compare;
mod fabric;
mod failures;
#[path = "../harness/mod.rs"]
mod harness;
mod relayed;
mod reports;
mod serve;
mod tls;
