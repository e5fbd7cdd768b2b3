//! Reading large files: through the page cache, around it, and many reads at once.

mod file;
mod positional;
#[cfg(windows)]
mod write_lock;
mod writes;

#[cfg(all(target_os = "linux", not(miri)))]
#[path = "linux/mod.rs"]
mod sys;
#[cfg(not(all(target_os = "linux", not(miri))))]
#[path = "elsewhere.rs"]
mod sys;

pub use file::DataFile;
pub use positional::Finished;
#[cfg(not(windows))]
pub use sys::WriteWatch;
pub use sys::{DirectFile, ReadQueue};
#[cfg(windows)]
pub use write_lock::WriteWatch;
pub use writes::Writes;
