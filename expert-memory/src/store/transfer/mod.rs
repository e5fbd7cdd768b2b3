//! The transfer engine: it makes the copies that the placement calls for.
//!
//! A pinned expert crosses the link by DMA. Any other is first cut into [jobs](job), which the
//! [thread pool](pool) copies or reads into pinned memory: into a [staging buffer](staging) for a
//! fetch, and into the kernel's bounce buffers for a resolve.

mod disk;
mod engine;
mod fences;
mod job;
mod pool;
mod read_buffers;
mod staging;

pub(super) use self::{
    disk::{DiskQueue, forbidden_io_uring},
    engine::{Engine, Priority},
    job::{Destination, Failure, FailureSlot, Job, Source, read_bytes},
};
