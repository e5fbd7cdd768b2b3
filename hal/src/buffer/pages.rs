//! The ways in which host pages are held, each with the call that lets go of them.

use std::{mem, ptr::NonNull, sync::Arc};

use crate::{Error, HostPinAllocator, Result, os};

/// One mapping, pinned chunk or locked range.
pub(super) struct Pages {
    pub start: NonNull<u8>,
    pub len: usize,
    pub alias: Option<u64>,
    pub owner: Owner,
}

pub(super) enum Owner {
    Mapped { _mapping: os::Mapping },
    Locked { _within: Arc<Pages> },
    Allocated { allocator: Arc<dyn HostPinAllocator> },
    Registered { allocator: Arc<dyn HostPinAllocator>, within: Arc<Pages> },
}

// SAFETY: `Pages` never reads or writes through `start`, and any thread may release the memory.
unsafe impl Send for Pages {}
// SAFETY: it has no interior mutability.
unsafe impl Sync for Pages {}

impl Pages {
    /// Takes charge of pages that `owner` has just acquired, and releases them on failure.
    ///
    /// # Safety
    ///
    /// `start` and `len` are exactly what `owner` mapped, locked, allocated or registered.
    pub unsafe fn adopt(start: NonNull<u8>, len: usize, owner: Owner) -> Result<Arc<Self>> {
        let mut pages = Self { start, len, alias: None, owner };
        if let Owner::Allocated { allocator } | Owner::Registered { allocator, .. } = &pages.owner {
            // SAFETY: `start` is the start of a live chunk of this allocator.
            pages.alias = match unsafe { allocator.device_alias(start) } {
                Err(Error::Unsupported(_)) => None,
                alias => Some(alias?),
            };
        }
        Ok(Arc::new(pages))
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        let Self { start, len, .. } = *self;
        // SAFETY: the range is the one that was acquired, and every copy holds a buffer in it.
        let released = unsafe {
            match &self.owner {
                Owner::Mapped { .. } => Ok(()),
                Owner::Locked { .. } => os::unlock(start, len),
                Owner::Allocated { allocator } => allocator.free(start, len),
                // Pages that the driver still knows must never be mapped for anything else.
                Owner::Registered { allocator, within } => {
                    allocator.unregister(start, len).inspect_err(|_| mem::forget(within.clone()))
                }
            }
        };
        if let Err(error) = released {
            tracing::debug!(%error, bytes = len, "host memory was not released");
        }
    }
}
