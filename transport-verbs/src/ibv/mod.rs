//! Owners of the libraries' objects. Each keeps alive what its object was made from.

mod context;

use std::ffi::{CStr, c_char, c_int};
use std::io;

pub(crate) use self::context::{Context, DeviceList};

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
