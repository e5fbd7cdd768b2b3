//! Telling the caller how far a load is, and letting it cancel.

use std::ops::ControlFlow;

use crate::{Error, Result};

/// How far a load is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Bytes placed so far. Never decreases, and ends at `total_bytes`.
    pub done_bytes: u64,
    /// Bytes to place.
    pub total_bytes: u64,
}

/// Runs the caller's callback, always on the thread that asked for the load.
pub(crate) struct Tracker<'a> {
    progress: Progress,
    callback: &'a mut dyn FnMut(Progress) -> ControlFlow<()>,
}

impl<'a> Tracker<'a> {
    pub fn new(total_bytes: u64, callback: &'a mut dyn FnMut(Progress) -> ControlFlow<()>) -> Self {
        Self { progress: Progress { done_bytes: 0, total_bytes }, callback }
    }

    /// Counts `bytes` as placed. Zero only offers a chance to cancel.
    pub fn add(&mut self, bytes: usize) -> Result<()> {
        let Progress { done_bytes, total_bytes } = self.progress;
        self.progress.done_bytes = done_bytes.saturating_add(bytes as u64).min(total_bytes);
        match (self.callback)(self.progress) {
            ControlFlow::Continue(()) => Ok(()),
            ControlFlow::Break(()) => Err(Error::Cancelled),
        }
    }

    /// Reports that the load is complete. The bytes that stay in the file count as placed.
    pub fn finish(&mut self) -> Result<()> {
        self.add(usize::MAX)
    }
}
