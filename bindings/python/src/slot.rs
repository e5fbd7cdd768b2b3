//! A Python object's share of a Rust value, which it can give up before it is collected.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::error::ArgumentError;

pub struct Slot<T: Send + Sync> {
    value: Mutex<Option<Arc<T>>>,
    /// What a use is told once the share is gone.
    gone: &'static str,
}

impl<T: Send + Sync> Slot<T> {
    pub fn new(value: T, gone: &'static str) -> Self {
        Self { value: Mutex::new(Some(Arc::new(value))), gone }
    }

    pub fn get(&self) -> PyResult<Arc<T>> {
        let value = self.value.lock().clone();
        value.ok_or_else(|| ArgumentError::new_err(self.gone))
    }

    /// Gives up the share. The last one waits for the device and unpins, so not under the GIL.
    pub fn clear(&self, py: Python<'_>) {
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
