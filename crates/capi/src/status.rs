//! The boundary: errors become status codes, and no panic crosses it.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::Result;
use rillgraph::ErrorKind;

/// How a call has ended. Later versions may add failures.
#[repr(u32)]
#[allow(non_camel_case_types, reason = "these are their names in C")]
#[derive(Clone, Copy, Debug)]
pub enum RgStatus {
    /// It has succeeded.
    RG_OK = 0,
    /// A pointer is null, or a size, name or option does not fit.
    RG_INVALID_ARGUMENT = 1,
    /// A file cannot be read or written.
    RG_IO_ERROR = 2,
    /// A file is damaged, or of another format.
    RG_BAD_FILE = 3,
    /// A model has what cannot be imported, exported or differentiated.
    RG_UNSUPPORTED = 4,
    /// An op has met data that it cannot handle, such as a label out of range.
    RG_RUN_FAILED = 5,
    /// This is a bug in rillgraph. A network that has met it can only be freed.
    RG_INTERNAL_ERROR = 6,
    /// A run needs more memory than there is.
    RG_OUT_OF_MEMORY = 7,
}

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

fn status_of(error: &anyhow::Error) -> RgStatus {
    match error.downcast_ref().map(rillgraph::Error::kind) {
        Some(ErrorKind::Io) => RgStatus::RG_IO_ERROR,
        Some(ErrorKind::Format | ErrorKind::Data) => RgStatus::RG_BAD_FILE,
        Some(ErrorKind::Unsupported | ErrorKind::Gradient) => RgStatus::RG_UNSUPPORTED,
        Some(ErrorKind::Run | ErrorKind::Cancelled) => RgStatus::RG_RUN_FAILED,
        Some(ErrorKind::Memory) => RgStatus::RG_OUT_OF_MEMORY,
        _ => RgStatus::RG_INVALID_ARGUMENT,
    }
}

/// Runs the body of a function of the ABI.
pub(crate) fn guarded(body: impl FnOnce() -> Result<()>) -> RgStatus {
    let (status, message) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return RgStatus::RG_OK,
        Ok(Err(error)) => (status_of(&error), rillgraph_recipe::message(&error)),
        Err(panic) => {
            let why = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            (RgStatus::RG_INTERNAL_ERROR, format!("a bug in rillgraph: {}", why.unwrap_or("it has panicked")))
        }
    };
    // A thread that is ending has nowhere to keep it.
    _ = LAST_ERROR.try_with(|last| last.replace(c_string(&message)));
    status
}

/// A zero byte becomes `\0`.
pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// Why the latest call that has failed on this thread did, or "" if none has. The text is the library's, and
/// lasts until the next failure on this thread.
#[unsafe(no_mangle)]
pub extern "C" fn rg_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, such as "1.2.3". The text is static.
#[unsafe(no_mangle)]
pub extern "C" fn rg_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
mod tests {
    use super::{LAST_ERROR, RgStatus, guarded};

    #[test]
    fn a_panic_becomes_a_status() {
        assert!(matches!(guarded(|| panic!("a\0b")), RgStatus::RG_INTERNAL_ERROR));
        assert_eq!(LAST_ERROR.take().to_str(), Ok("a bug in rillgraph: a\\0b"));
    }
}
