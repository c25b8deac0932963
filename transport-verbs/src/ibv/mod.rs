//! Safe owners for the objects of libibverbs and librdmacm.
//!
//! Each object holds an `Arc` of whatever it was made from, so objects are always destroyed in the
//! order that the libraries require. Nothing here knows about links.

mod audit;
mod channel;
mod cm;
mod completions;
mod context;
mod domain;
mod events;
mod faults;
mod footprint;
mod queue_pair;
mod receive_queue;
mod watch;

use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::ptr::NonNull;

pub(crate) use self::channel::CompletionChannel;
pub(crate) use self::cm::{CmChannel, CmEvent, CmId};
pub(crate) use self::completions::{CompletionQueue, status_text};
pub(crate) use self::context::{DeviceContext, DeviceEntry, DeviceList};
pub(crate) use self::domain::{MemoryRegion, ProtectionDomain, RegisteredPages};
pub(crate) use self::events::EventReader;
pub(crate) use self::queue_pair::{
    AddressHandle, NEIGHBOUR_LOOKS, NEIGHBOUR_WAIT, QueuePair, QueuePairSpec, SendBatch,
    WorkRequest, found_no_neighbour,
};
pub(crate) use self::receive_queue::SharedReceiveQueue;
pub(crate) use self::watch::FaultWatch;

/// The outcome of a call that returns an error number. Some providers negate it, or return -1 and
/// set `errno`.
fn status(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// # Safety
/// `text` must point to a C string.
unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// The outcome of a call that returns null and sets `errno` on failure.
fn made<T>(raw: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(raw).ok_or_else(io::Error::last_os_error)
}

/// Logs a failed destructor. That happens when the device has been removed, which has already cut
/// it off from this process's memory.
fn destroyed(what: &str, code: c_int) {
    if let Err(cause) = status(code) {
        tracing::warn!(%cause, "cannot destroy {what}");
    }
}
