//! Device memory.

use std::sync::Arc;

use super::{check_split, nonzero};
use crate::{Backend, Result};

/// An exclusive range of one device allocation, which is freed with its last range.
pub struct DeviceBuffer {
    allocation: Arc<Allocation>,
    address: u64,
    len: usize,
}

struct Allocation {
    backend: Arc<dyn Backend>,
    address: u64,
    len: usize,
}

impl DeviceBuffer {
    /// Allocates `len` bytes with unspecified contents.
    pub fn allocate(backend: &Arc<dyn Backend>, len: usize) -> Result<Self> {
        let address = backend.allocate_device(nonzero(len)?)?;
        let allocation = Arc::new(Allocation { backend: backend.clone(), address, len });
        Ok(Self { allocation, address, len })
    }

    /// The device address of the first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Takes the first `len` bytes as a buffer of their own.
    pub fn split_front(&mut self, len: usize) -> Result<Self> {
        check_split(len, self.len)?;
        let front = Self { allocation: self.allocation.clone(), address: self.address, len };
        self.address += len as u64;
        self.len -= len;
        Ok(front)
    }

    /// Whether `next` directly follows in the same allocation.
    pub fn precedes(&self, next: &Self) -> bool {
        self.address + self.len as u64 == next.address
            && Arc::ptr_eq(&self.allocation, &next.allocation)
    }

    /// Appends `next` if it directly follows in the same allocation, and gives it back otherwise.
    pub fn join(&mut self, next: Self) -> Result<(), Self> {
        if !self.precedes(&next) {
            return Err(next);
        }
        self.len += next.len;
        Ok(())
    }

    pub(crate) fn backend(&self) -> &Arc<dyn Backend> {
        &self.allocation.backend
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: this is the allocation as it was made, and every copy holds a range of it.
        if let Err(error) = unsafe { self.backend.free_device(self.address, self.len) } {
            tracing::debug!(%error, bytes = self.len, "device memory was not freed");
        }
    }
}
