//! A pooled event as a fence.

use std::{
    hint,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use hostpin_hal::{Error, Fence, Result};

use super::{
    device::Device,
    driver::{Driver, nap},
    ffi::Handle,
};

/// How long a wait polls before it sleeps. Waking costs tens of microseconds, which is much of a
/// small copy; but on two cores, polling takes one from the threads that are being waited for.
fn poll_time() -> Duration {
    // Not a `LazyLock`, which a child would wait for if it was forked while that is being filled.
    static CORES: AtomicUsize = AtomicUsize::new(0);
    if CORES.load(Ordering::Relaxed) == 0 {
        CORES.store(thread::available_parallelism().map_or(1, usize::from), Ordering::Relaxed);
    }
    if CORES.load(Ordering::Relaxed) > 2 { Duration::from_millis(1) } else { Duration::ZERO }
}

/// A stream that may be captured into a graph.
pub(super) trait Capturable<D>: Send + Sync {
    fn is_capturing(&self, driver: &D) -> Result<bool>;
}

/// One recording of a pooled event.
pub(super) struct EventFence<D: Driver> {
    device: Arc<Device<D>>,
    event: Handle,
    /// The stream on which the event was recorded, if using the event would break a capture of it.
    origin: Option<Weak<dyn Capturable<D>>>,
    done: AtomicBool,
}

/// The stream of [`EventFence::origin`]. It is taken before the driver is entered, because dropping
/// it may run an engine's destructor.
type Origin<D> = Option<Arc<dyn Capturable<D>>>;

impl<D: Driver> EventFence<D> {
    /// `event` comes from the pool of `device`.
    pub fn new(
        device: Arc<Device<D>>,
        event: Handle,
        origin: Option<Weak<dyn Capturable<D>>>,
    ) -> Self {
        Self { device, event, origin, done: AtomicBool::new(false) }
    }

    /// Whether streams of `device` can wait for this fence.
    pub fn is_of(&self, device: &Arc<Device<D>>) -> bool {
        Arc::ptr_eq(&self.device, device)
    }

    pub fn origin(&self) -> Origin<D> {
        self.origin.as_ref().and_then(Weak::upgrade)
    }

    /// The event, unless using it now would break a capture.
    pub fn event(&self, driver: &D, origin: &Origin<D>) -> Result<Option<Handle>> {
        let is_capturing =
            origin.as_ref().map_or(Ok(false), |stream| stream.is_capturing(driver))?;
        Ok((!is_capturing).then_some(self.event))
    }

    pub fn was_seen_done(&self) -> bool {
        self.done.load(Ordering::Acquire)
    }

    /// Whether the event has passed, unless a capture keeps us from asking.
    fn poll(&self, driver: &D, origin: &Origin<D>) -> Result<Option<bool>> {
        let Some(event) = self.event(driver, origin)? else { return Ok(None) };
        // SAFETY: the event is this fence's until it drops.
        let done = unsafe { driver.is_signalled(event) }?;
        if done {
            self.done.store(true, Ordering::Release);
        }
        Ok(Some(done))
    }
}

// SAFETY: the event was recorded once for this fence, and only the driver's word sets `done`.
unsafe impl<D: Driver> Fence for EventFence<D> {
    fn is_done(&self) -> Result<bool> {
        if self.was_seen_done() {
            return self.device.check_process().map(|()| true);
        }
        let origin = self.origin();
        self.device.call(|driver| Ok(self.poll(driver, &origin)? == Some(true)))
    }

    fn wait(&self) -> Result<()> {
        if self.was_seen_done() {
            return self.device.check_process();
        }
        let origin = self.origin();
        self.device.call(|driver| {
            let start = Instant::now();
            while !self.poll(driver, &origin)?.ok_or(Error::capturing())? {
                if start.elapsed() < poll_time() {
                    // Pause between queries, which take locks that copies on other threads need.
                    for _ in 0..16 {
                        hint::spin_loop();
                    }
                } else if origin.is_some() {
                    // A capture may begin between any two queries.
                    nap(start);
                } else {
                    // SAFETY: the event is this fence's until it drops.
                    unsafe { driver.sleep_until(self.event) }?;
                    self.done.store(true, Ordering::Release);
                    break;
                }
            }
            Ok(())
        })
    }
}

impl<D: Driver> Drop for EventFence<D> {
    fn drop(&mut self) {
        if !self.device.is_forked() {
            self.device.events.retire::<D>(self.event);
        }
    }
}
