//! The backend for a machine with no GPU: RAM stands in for the device.
//!
//! Device addresses are real pointers, which an engine on the CPU may read once its timeline has
//! waited. A copy runs on the thread that asks for it, so the backend owns no thread.

use std::{
    collections::HashMap,
    ptr::{self, NonNull},
    sync::Arc,
};

use hostpin_hal::{
    Backend, ChunkPolicy, CopyQueue, DeviceInfo, DeviceKind, Error, Fence, FreeVram,
    HostPinAllocator, HostTimeline, RawCopy, Result, Route, Timeline, os,
};
use parking_lot::Mutex;

/// RAM as a device. The CPU copies any memory at full speed, so every pin is granted and free.
pub struct Host {
    info: DeviceInfo,
    mappings: Mutex<HashMap<usize, os::Mapping>>,
}

impl Host {
    /// Opens the backend.
    pub fn new() -> Arc<Self> {
        let ram = os::available_ram().unwrap_or(0);
        let mut info = DeviceInfo::new("host", "Host RAM", DeviceKind::Host, ram);
        info.max_allocation_bytes = isize::MAX as u64;
        Arc::new(Self { info, mappings: Mutex::default() })
    }

    fn unmap(&self, address: usize) -> Result<()> {
        let mapping = self.mappings.lock().remove(&address);
        mapping.map(drop).ok_or_else(|| Error::Invalid(format!("{address:#x} is not allocated")))
    }
}

// SAFETY: each chunk is a fresh zeroed mapping, and registering does nothing.
unsafe impl HostPinAllocator for Host {
    fn policy(&self) -> ChunkPolicy {
        let mut policy = ChunkPolicy::default();
        policy.reserve = 0;
        policy.route = Route::Register;
        policy.remedy = "Free some RAM.".into();
        policy
    }

    fn allocate(&self, len: usize) -> Result<NonNull<u8>> {
        let mapping = os::Mapping::new(len, true).map_err(|error| match error {
            Error::Os { call, cause } => {
                Error::Refused { call, code: cause.raw_os_error().unwrap_or(0).into() }
            }
            other => other,
        })?;
        let start = mapping.start();
        self.mappings.lock().insert(start.addr().get(), mapping);
        Ok(start)
    }

    unsafe fn free(&self, start: NonNull<u8>, _len: usize) -> Result<()> {
        self.unmap(start.addr().get())
    }

    unsafe fn register(&self, _start: NonNull<u8>, _len: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn unregister(&self, _start: NonNull<u8>, _len: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn device_alias(&self, start: NonNull<u8>) -> Result<u64> {
        Ok(start.as_ptr().expose_provenance() as u64)
    }
}

// SAFETY: each device allocation is a page-aligned mapping of its own.
unsafe impl Backend for Host {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate_device(&self, len: usize) -> Result<u64> {
        Ok(self.allocate(len)?.as_ptr().expose_provenance() as u64)
    }

    unsafe fn free_device(&self, address: u64, _len: usize) -> Result<()> {
        self.unmap(address as usize)
    }

    fn free_vram(&self) -> Result<FreeVram> {
        Ok(FreeVram::new(self.available_ram()?, Err("there is no card".into())))
    }

    fn create_queue(&self) -> Result<Arc<dyn CopyQueue>> {
        Ok(Arc::new(Memcpy))
    }
}

struct Memcpy;

fn pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

// SAFETY: this queue's work is over when a call returns, like that of any code on the CPU.
unsafe impl Timeline for Memcpy {
    fn record(&self) -> Result<Arc<dyn Fence>> {
        HostTimeline::default().record()
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        fence.wait()
    }
}

// SAFETY: each call touches only its ranges, and is over when it returns.
unsafe impl CopyQueue for Memcpy {
    unsafe fn upload(&self, copies: &[RawCopy]) -> Result<()> {
        for copy in copies {
            // SAFETY: the caller vouches for both ranges, and the destination is exclusive.
            unsafe { pointer(copy.device).copy_from_nonoverlapping(copy.host.as_ptr(), copy.len) };
        }
        Ok(())
    }

    unsafe fn download(&self, copies: &[RawCopy]) -> Result<()> {
        for copy in copies {
            // SAFETY: the caller vouches for both ranges, and the destination is exclusive.
            unsafe { pointer(copy.device).copy_to_nonoverlapping(copy.host.as_ptr(), copy.len) };
        }
        Ok(())
    }

    unsafe fn zero(&self, address: u64, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range, which is exclusive.
        unsafe { pointer(address).write_bytes(0, len) };
        Ok(())
    }
}
