//! Shifts of a context whose pages could not be committed.
//!
//! llama.cpp only logs the failure of the graph that rotates the keys. It then decodes at the shifted
//! positions, which would give wrong text. So that batch fails too, and llama.cpp shifts again before
//! the next one.

use std::ffi::c_void;

use anyhow::{Result, ensure};
use parking_lot::Mutex;

use crate::ggml::{Ptr, sys::ggml_backend_t};

/// The backends whose next batch is to fail.
static FAILED: Mutex<Vec<Ptr<c_void>>> = Mutex::new(Vec::new());

pub fn note_failure(backend: ggml_backend_t) {
    FAILED.lock().push(Ptr(backend));
}

/// Fails once after a failure on `backend`.
pub fn check(backend: ggml_backend_t) -> Result<()> {
    ensure!(!forget(backend), "the context could not be shifted");
    Ok(())
}

/// Returns whether there was a failure to forget.
pub fn forget(backend: ggml_backend_t) -> bool {
    FAILED.lock().extract_if(.., |failed| failed.0 == backend).count() > 0
}
