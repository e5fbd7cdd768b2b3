//! A [`Driver`] as a backend.

use std::{ffi::c_void, mem::ManuallyDrop, process, ptr::NonNull, sync::Arc};

use hostpin_hal::{
    Backend, ChunkPolicy, CopyQueue, DeviceInfo, DeviceKind, Error, FreeVram, Held,
    HostPinAllocator, Result, Timeline,
};

use super::{Driver, Handle, events::Events, stream::Stream};

/// The backend of every vendor.
pub(crate) struct Gpu<D: Driver>(Arc<Device<D>>);

/// What a backend shares with its streams and fences, any of which may outlive it.
pub(super) struct Device<D: Driver> {
    /// The driver, then whatever keeps its adopted handles valid: they drop in that order.
    opened: ManuallyDrop<(D, Option<Held>)>,
    pub events: Events,
    info: DeviceInfo,
    process: u32,
}

impl<D: Driver> Gpu<D> {
    pub fn backend(driver: D, info: DeviceInfo, keep_alive: Option<Held>) -> Arc<dyn Backend> {
        let opened = ManuallyDrop::new((driver, keep_alive));
        let device = Device { opened, events: Events::default(), info, process: process::id() };
        Arc::new(Self(Arc::new(device)))
    }
}

impl<D: Driver> Device<D> {
    /// The only way to the driver.
    pub fn call<T>(&self, calls: impl FnOnce(&D) -> Result<T>) -> Result<T> {
        if self.is_forked() {
            let reason = "it was opened before this process was forked".into();
            return Err(Error::Unavailable { backend: self.info.backend, reason });
        }
        let driver = &self.opened.0;
        driver.enter(|| calls(driver))
    }

    /// A child has copies of our handles and locks, but not the threads and mappings behind them.
    pub fn is_forked(&self) -> bool {
        process::id() != self.process
    }
}

impl<D: Driver> Drop for Device<D> {
    fn drop(&mut self) {
        if self.is_forked() {
            return;
        }
        if let Err(error) = self.call(|driver| self.events.destroy(driver)) {
            tracing::debug!(%error, "events were not destroyed");
        }
        // SAFETY: this is the last use of the field.
        unsafe { ManuallyDrop::drop(&mut self.opened) }
    }
}

// SAFETY: every method is the driver's own, which makes the same promises.
unsafe impl<D: Driver> HostPinAllocator for Gpu<D> {
    fn policy(&self) -> ChunkPolicy {
        self.0.opened.0.policy()
    }

    fn allocate(&self, len: usize) -> Result<NonNull<u8>> {
        self.0.call(|driver| driver.allocate(len))
    }

    unsafe fn free(&self, start: NonNull<u8>, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.0.call(|driver| unsafe { driver.free(start, len) })
    }

    unsafe fn register(&self, start: NonNull<u8>, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.0.call(|driver| unsafe { driver.register(start, len) })
    }

    unsafe fn unregister(&self, start: NonNull<u8>, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.0.call(|driver| unsafe { driver.unregister(start, len) })
    }

    unsafe fn device_alias(&self, start: NonNull<u8>) -> Result<u64> {
        // SAFETY: the caller's promise.
        self.0.call(|driver| unsafe { driver.device_alias(start) })
    }
}

// SAFETY: a `Driver` promises the same of its device memory, and all streams share its context.
unsafe impl<D: Driver> Backend for Gpu<D> {
    fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    fn allocate_device(&self, len: usize) -> Result<u64> {
        self.0.call(|driver| driver.allocate_device(len))
    }

    unsafe fn free_device(&self, address: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.0.call(|driver| unsafe { driver.free_device(address, len) })
    }

    fn free_vram(&self) -> Result<FreeVram> {
        self.0.call(|driver| {
            let card = match self.0.info.kind {
                // Its tools report a small carve-out, which does not bound what can be allocated.
                DeviceKind::Integrated => Err("an integrated GPU shares the host's RAM".into()),
                _ => driver.card_free_bytes(),
            };
            Ok(FreeVram::new(driver.runtime_free_bytes()?, card))
        })
    }

    fn create_queue(&self) -> Result<Arc<dyn CopyQueue>> {
        Ok(Arc::new(Stream::create(&self.0)?))
    }

    unsafe fn adopt_stream(
        &self,
        stream: *mut c_void,
        keep_alive: Option<Held>,
    ) -> Result<Arc<dyn Timeline>> {
        // SAFETY: the caller's promise.
        Ok(Arc::new(unsafe { Stream::adopt(&self.0, Handle(stream), keep_alive) }?))
    }
}
