//! What can go wrong, in terms that no vendor owns.

use std::io;

/// The result of a call into a backend or the operating system.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of a backend or the operating system.
///
/// Each backend translates its native codes once. Only [`Error::Refused`] means that asking for
/// less may succeed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The driver will not grant this much memory.
    #[error("{call} refused the request (code {})", native(*code))]
    Refused {
        /// The driver function.
        call: &'static str,
        /// Its native result.
        code: i64,
    },
    /// The library, a required symbol or the device is missing.
    #[error("{backend} is unavailable: {reason}")]
    Unavailable {
        /// The backend's name.
        backend: &'static str,
        /// What is missing.
        reason: String,
    },
    /// This driver, device or memory cannot do what is named.
    #[error("{0} is not supported")]
    Unsupported(&'static str),
    /// The device is gone, or its context is beyond use.
    #[error("the device was lost in {call} (code {})", native(*code))]
    DeviceLost {
        /// The driver function.
        call: &'static str,
        /// Its native result.
        code: i64,
    },
    /// Any other answer of the driver.
    #[error("{call} failed (code {})", native(*code))]
    Driver {
        /// The driver function.
        call: &'static str,
        /// Its native result.
        code: i64,
    },
    /// The operating system failed a call.
    #[error("{call} failed: {cause}")]
    Os {
        /// The system call or file.
        call: &'static str,
        /// The system's error.
        cause: io::Error,
    },
    /// The caller broke a rule of the interface.
    #[error("invalid request: {0}")]
    Invalid(String),
}

const CAPTURING: &str = "this call on a stream that is being captured into a graph";

impl Error {
    /// The answer of a [`Timeline`](crate::Timeline) whose stream is being captured into a graph.
    pub const fn capturing() -> Self {
        Self::Unsupported(CAPTURING)
    }

    /// Whether a smaller request may be granted.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Refused { .. })
    }

    pub(crate) fn is_capturing(&self) -> bool {
        matches!(self, Self::Unsupported(CAPTURING))
    }

    pub(crate) fn last_os(call: &'static str) -> Self {
        let cause = io::Error::last_os_error();
        Self::Os { call, cause }
    }
}

/// Writes a code as vendors' headers do: small ones in decimal, bit patterns in hexadecimal.
fn native(code: i64) -> String {
    if code > 0xFFFF { format!("{code:#x}") } else { code.to_string() }
}
