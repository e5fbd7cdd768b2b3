//! An open driver, and the only way to call it.

use std::mem::ManuallyDrop;

use hostpin_hal::{DeviceInfo, Error, Held, Result, os::Process};

use super::{driver::Driver, events::Events, module::Module};

/// What a backend shares with its streams and fences, any of which may outlive it.
pub(super) struct Device<D: Driver> {
    /// The driver, then whatever keeps its adopted handles valid: they drop in that order.
    opened: ManuallyDrop<(D, Option<Held>)>,
    pub events: Events,
    pub module: Module,
    pub info: DeviceInfo,
    process: Process,
}

impl<D: Driver> Device<D> {
    pub fn new(driver: D, info: DeviceInfo, keep_alive: Option<Held>) -> Self {
        Self {
            opened: ManuallyDrop::new((driver, keep_alive)),
            events: Events::default(),
            module: Module::default(),
            info,
            process: Process::current(),
        }
    }

    /// The driver, for those of its methods that do not use the vendor's runtime.
    pub fn driver(&self) -> &D {
        &self.opened.0
    }

    /// Calls the driver, whatever graph any thread is capturing.
    pub fn call<T>(&self, calls: impl FnOnce(&D) -> Result<T>) -> Result<T> {
        self.enqueue(|driver| driver.relaxed(|| calls(driver)))
    }

    /// Calls the driver with the device current. Use this directly only for work on a stream, which
    /// a capture on another stream does not forbid. Anything else goes through
    /// [`call`](Self::call).
    pub fn enqueue<T>(&self, calls: impl FnOnce(&D) -> Result<T>) -> Result<T> {
        self.check_process()?;
        let driver = &self.opened.0;
        driver.enter(|| calls(driver))
    }

    pub fn check_process(&self) -> Result<()> {
        self.process.check(self.info.backend)
    }

    pub fn is_forked(&self) -> bool {
        !self.process.is_current()
    }
}

impl<D: Driver> Drop for Device<D> {
    fn drop(&mut self) {
        if self.is_forked() {
            return;
        }
        if let Err(error) = self.call(|driver| self.events.destroy(driver)) {
            tracing::debug!(%error, "events were not destroyed");
            if !D::TRACKS_PENDING_WORK && !matches!(error, Error::DeviceLost { .. }) {
                // The device may still write to the events, so their pools and context must stay.
                return;
            }
        }
        // SAFETY: all memory that a kernel of ours could use keeps the device alive, so is gone.
        if let Err(error) = self.call(|driver| unsafe { self.module.unload(driver) }) {
            tracing::debug!(%error, "the kernels were not unloaded");
        }
        // SAFETY: this is the last use of the field.
        unsafe { ManuallyDrop::drop(&mut self.opened) }
    }
}
