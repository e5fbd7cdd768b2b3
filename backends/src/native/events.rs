//! Pooled events, and the fences made of them.

use std::{
    collections::VecDeque,
    hint, mem,
    sync::{
        Arc, LazyLock, Weak,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use hostpin_hal::{Error, Fence, Result};
use parking_lot::Mutex;

use super::{Driver, Handle, gpu::Device, nap, stream::Stream};

/// How many events are made ahead of need.
const STOCK: usize = 256;

/// How long a wait polls before it sleeps. Waking costs tens of microseconds, which is much of a
/// small copy; but on two cores, polling takes one from the threads that are being waited for.
static POLL: LazyLock<Duration> = LazyLock::new(|| match thread::available_parallelism() {
    Ok(cores) if cores.get() > 2 => Duration::from_millis(1),
    _ => Duration::ZERO,
});

/// The events of one device that no fence holds.
#[derive(Default)]
pub(super) struct Events {
    idle: Mutex<Vec<Handle>>,
    /// Events that streams may still signal or wait for, where the driver does not track that.
    ///
    /// They leave strictly in order. A wait's receipt enters while the awaited fence is still
    /// alive, so the awaited event is behind it and is not reset until the wait is over.
    retiring: Mutex<VecDeque<Handle>>,
}

impl Events {
    pub fn stock<D: Driver>(&self, driver: &D) -> Result<()> {
        while self.idle.lock().len() < STOCK {
            let event = driver.create_event()?;
            self.idle.lock().push(event);
        }
        Ok(())
    }

    /// Takes an event and has `enqueue` put it on a stream.
    pub fn signal<D: Driver>(
        &self,
        driver: &D,
        enqueue: impl FnOnce(Handle) -> Result<()>,
    ) -> Result<Handle> {
        if !D::TRACKS_PENDING_WORK {
            self.reclaim(driver)?;
        }
        let idle = self.idle.lock().pop();
        let event = idle.map_or_else(|| driver.relaxed(|| driver.create_event()), Ok)?;
        enqueue(event).inspect_err(|_| self.idle.lock().push(event))?;
        Ok(event)
    }

    /// Takes back an event that [`signal`](Self::signal) gave out.
    pub fn retire<D: Driver>(&self, event: Handle) {
        match D::TRACKS_PENDING_WORK {
            true => self.idle.lock().push(event),
            false => self.retiring.lock().push_back(event),
        }
    }

    /// Two for each one taken: enough to catch up, and no call pays for a whole backlog.
    fn reclaim<D: Driver>(&self, driver: &D) -> Result<()> {
        let mut retiring = self.retiring.lock();
        for _ in 0..2 {
            let Some(&event) = retiring.front() else { break };
            // SAFETY: the event is ours, and by the queue's order no stream still waits for it.
            unsafe {
                if !driver.is_signalled(event)? {
                    break;
                }
                driver.reset_event(event)?;
            }
            retiring.pop_front();
            self.idle.lock().push(event);
        }
        Ok(())
    }

    pub fn destroy<D: Driver>(&self, driver: &D) -> Result<()> {
        let retiring = mem::take(&mut *self.retiring.lock());
        for &event in &retiring {
            // SAFETY: the event is ours and was enqueued.
            drain(|| unsafe { driver.sleep_until(event) })?;
        }
        let mut result = Ok(());
        for event in mem::take(&mut *self.idle.lock()).into_iter().chain(retiring) {
            // SAFETY: the event is ours, and no stream needs it any more.
            result = result.and(unsafe { driver.destroy_event(event) });
        }
        result
    }
}

/// Waits before something is destroyed. One failed wait says little, so it asks twice; and a lost
/// device runs nothing any more.
pub(super) fn drain(wait: impl Fn() -> Result<()>) -> Result<()> {
    match wait().or_else(|_| wait()) {
        Err(Error::DeviceLost { .. }) => Ok(()),
        result => result,
    }
}

/// One recording of a pooled event.
pub(super) struct EventFence<D: Driver> {
    device: Arc<Device<D>>,
    event: Handle,
    /// The engine's stream, where a capture on it would put the event out of reach.
    origin: Option<Weak<Stream<D>>>,
    done: AtomicBool,
}

/// Taken before the driver is entered, because dropping it may run an engine's destructor.
type Origin<D> = Option<Arc<Stream<D>>>;

impl<D: Driver> EventFence<D> {
    /// `event` comes from [`Events::signal`] on `device`.
    pub fn new(device: Arc<Device<D>>, event: Handle, origin: Option<Weak<Stream<D>>>) -> Self {
        Self { device, event, origin, done: AtomicBool::new(false) }
    }

    /// Whether streams of `device` can wait for it.
    pub fn is_of(&self, device: &Arc<Device<D>>) -> bool {
        Arc::ptr_eq(&self.device, device)
    }

    pub fn origin(&self) -> Origin<D> {
        self.origin.as_ref().and_then(Weak::upgrade)
    }

    /// The event, unless using it now would break a capture.
    pub fn event(&self, driver: &D, origin: &Origin<D>) -> Result<Option<Handle>> {
        let is_taken = origin.as_ref().map_or(Ok(false), |stream| stream.is_capturing(driver))?;
        Ok((!is_taken).then_some(self.event))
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
                if start.elapsed() < *POLL {
                    // A query takes locks in the driver that other threads' copies need.
                    (0..16).for_each(|_| hint::spin_loop());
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
