//! tagwire's transport for RoCE, InfiniBand and iWARP.
//!
//! It loads libibverbs at run time, so a program builds and starts without it. [`devices`] lists
//! what the host has.

#![allow(dead_code)]

mod ibv;
mod interfaces;
mod inventory;
mod route;
mod sys;

pub use inventory::{Device, Gid, GidType, LinkLayer, Port, PortState, devices};
