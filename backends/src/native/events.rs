//! Pooled events.

use std::{collections::VecDeque, mem};

use hostpin_hal::{Error, Result};
use parking_lot::Mutex;

use super::{driver::Driver, ffi::Handle};

/// How many events are made ahead of need.
const POOL_SIZE: usize = 256;

/// The events of one device that no fence holds.
#[derive(Default)]
pub(super) struct Events {
    idle: Mutex<Vec<Handle>>,
    /// Events that streams may still signal or wait for, where the driver does not track that.
    ///
    /// Events leave this queue strictly in order. The receipt of a stream's wait (see
    /// [`Driver::wait_on`]) enters while the awaited fence is still alive. So the awaited event
    /// comes after the receipt, and is not reset until the wait is over.
    retiring: Mutex<VecDeque<Handle>>,
}

impl Events {
    pub fn fill_pool<D: Driver>(&self, driver: &D) -> Result<()> {
        while self.idle.lock().len() < POOL_SIZE {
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

    /// Moves up to two signalled events from `retiring` to `idle`. Two for each event that is taken
    /// are enough to catch up, and no call pays for a whole backlog.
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

/// Calls `wait` before something is destroyed, and once more if it fails, since one failure may be
/// transient. A lost device counts as idle, because it runs nothing any more.
pub(super) fn drain(wait: impl Fn() -> Result<()>) -> Result<()> {
    match wait().or_else(|_| wait()) {
        Err(Error::DeviceLost { .. }) => Ok(()),
        result => result,
    }
}
