//! A Python object's share of a Rust value, which it can give up before it is collected.

use std::sync::Arc;

use expert_memory::hal::os::Process;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::error::{ArgumentError, OrRaise};

/// Every use of a store, a lease, a loan or pins goes through one of these, so this is where a
/// forked child is kept from their locks and their memory.
pub struct Slot<T: Send + Sync> {
    value: Mutex<Option<Arc<T>>>,
    /// What a use is told once the share is gone.
    gone: &'static str,
    process: Process,
}

impl<T: Send + Sync> Slot<T> {
    pub fn new(value: T, gone: &'static str) -> Self {
        Self { value: Mutex::new(Some(Arc::new(value))), gone, process: Process::current() }
    }

    /// Fails in a forked child.
    pub fn check_process(&self) -> PyResult<()> {
        self.process.check("this object").or_raise()
    }

    pub fn get(&self) -> PyResult<Arc<T>> {
        self.check_process()?;
        let value = self.value.lock().clone();
        value.ok_or_else(|| ArgumentError::new_err(self.gone))
    }

    /// Gives up the share. The last one waits for the device and unpins, so not under the GIL.
    pub fn clear(&self, py: Python<'_>) {
        if !self.process.is_current() {
            return;
        }
        let value = self.value.lock().take();
        if let Some(last) = value.and_then(Arc::into_inner) {
            py.detach(|| drop(last));
        }
    }
}

impl<T: Send + Sync> Drop for Slot<T> {
    fn drop(&mut self) {
        Python::try_attach(|py| self.clear(py));
    }
}
