//! What only Linux does with a file.

mod direct;
mod page_cache;
mod queue;
mod write_watch;

pub use direct::{DirectFile, DirectReads};
pub use page_cache::{Residency, evict, next_hole};
pub use queue::ReadQueue;
pub use write_watch::WriteWatch;
