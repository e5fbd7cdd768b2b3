//! The host backend with kernels. A CPU's kernels follow plain pointers, so only they need OpenCL.

use std::{ptr::NonNull, sync::Arc};

use hostpin_backends::host::Host;
use hostpin_hal::{
    Backend, ChunkPolicy, CopyQueue, DeviceInfo, DeviceKind, Error, Fence, FreeVram,
    HostPinAllocator, PinLedger, RawCopy, Result, StreamId, Timeline, kernel::Launch,
};
use parking_lot::Mutex;

use crate::runtime::Runtime;

pub struct OpenCl {
    host: Arc<Host>,
    info: DeviceInfo,
    runtime: Arc<Mutex<Runtime>>,
}

impl OpenCl {
    pub fn new(runtime: Runtime) -> Result<Self> {
        // Discrete, so that a store places experts as it does on the simulator. Its size is all of
        // RAM, since what is available may grow.
        let info =
            DeviceInfo::new("opencl", "CPU", DeviceKind::Discrete, hostpin_hal::os::total_ram()?);
        Ok(Self { host: Host::new(), info, runtime: Arc::new(Mutex::new(runtime)) })
    }
}

// SAFETY: all memory is the host backend's.
unsafe impl HostPinAllocator for OpenCl {
    fn policy(&self) -> ChunkPolicy {
        ChunkPolicy::default()
    }

    fn allocate(&self, len: usize) -> Result<NonNull<u8>> {
        self.host.allocate(len)
    }

    unsafe fn free(&self, start: NonNull<u8>, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.host.free(start, len) }
    }

    unsafe fn register(&self, start: NonNull<u8>, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.host.register(start, len) }
    }

    unsafe fn register_read_only(&self, start: NonNull<u8>, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.host.register_read_only(start, len) }
    }

    unsafe fn unregister(&self, start: NonNull<u8>, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.host.unregister(start, len) }
    }

    unsafe fn device_alias(&self, start: NonNull<u8>) -> Result<u64> {
        // SAFETY: the caller's promise.
        unsafe { self.host.device_alias(start) }
    }

    fn ledger(&self) -> &PinLedger {
        self.host.ledger()
    }
}

// SAFETY: all memory is the host backend's.
unsafe impl Backend for OpenCl {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate_device(&self, len: usize) -> Result<u64> {
        self.host.allocate_device(len)
    }

    unsafe fn free_device(&self, address: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.host.free_device(address, len) }
    }

    fn free_vram(&self) -> Result<FreeVram> {
        self.host.free_vram()
    }

    fn create_queue(&self) -> Result<Arc<dyn CopyQueue>> {
        self.host.create_queue()
    }

    fn create_stream(&self) -> Result<Arc<dyn CopyQueue>> {
        Ok(Arc::new(Stream { copies: self.host.create_queue()?, runtime: self.runtime.clone() }))
    }
}

struct Stream {
    copies: Arc<dyn CopyQueue>,
    runtime: Arc<Mutex<Runtime>>,
}

// SAFETY: a kernel is over when its launch returns, as the host backend's copies are.
unsafe impl Timeline for Stream {
    fn record(&self) -> Result<Arc<dyn Fence>> {
        self.copies.record()
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        self.copies.wait_for(fence)
    }

    fn stream_id(&self) -> Option<StreamId> {
        let stream = Arc::as_ptr(&self.copies).addr() as u64;
        Some(StreamId::new(Arc::as_ptr(&self.runtime).addr(), stream))
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        let mut runtime = self.runtime.lock();
        // SAFETY: the caller's promise. This device's addresses are pointers, and we hold its lock.
        unsafe { runtime.run(launch) }.map_err(|error| Error::Invalid(error.to_string()))
    }
}

// SAFETY: the host backend's queue does all the work.
unsafe impl CopyQueue for Stream {
    unsafe fn upload(&self, copies: &[RawCopy]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copies.upload(copies) }
    }

    unsafe fn download(&self, copies: &[RawCopy]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copies.download(copies) }
    }

    unsafe fn zero(&self, address: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copies.zero(address, len) }
    }
}
