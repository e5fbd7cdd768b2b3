//! Keeping values alive until a timeline has finished with them.

use std::{
    any::Any,
    mem::ManuallyDrop,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::AcqRel},
    },
};

use parking_lot::Mutex;

use crate::{Fence, Result, Timeline, os::Process};

/// Anything that a [`Hold`] can keep alive.
pub type Held = Arc<dyn Any + Send + Sync>;

/// Owns values until a timeline has passed the point at which the hold was made.
///
/// Clones share one hold. The first to see the fence done drops the values, so afterwards
/// [`Arc::get_mut`] succeeds for their owner. Dropping the last clone waits; if that fails the
/// values are leaked, since the device may still be using them.
#[derive(Clone)]
pub struct Hold(Arc<Shared>);

struct Shared {
    timeline: Arc<dyn Timeline>,
    /// Drawn before the fence is recorded, so that the fence covers every hold of a lower number.
    number: u64,
    pending: Mutex<Option<Pending>>,
    process: Process,
}

struct Pending {
    /// Missing while recording fails. Any later fence of the same timeline serves as well.
    fence: Option<Arc<dyn Fence>>,
    /// Only a passed fence drops them, so every other way out, a panic too, leaks them.
    values: ManuallyDrop<Vec<Held>>,
}

impl Hold {
    /// Holds `values` until the work enqueued on `timeline` so far is over.
    ///
    /// If no fence can be recorded now, the next use of the hold tries again and reports the error.
    pub fn new(timeline: Arc<dyn Timeline>, values: Vec<Held>) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let values = ManuallyDrop::new(values);
        let number = MADE.fetch_add(1, AcqRel);
        let fence = timeline.record().ok();
        let pending = Mutex::new(Some(Pending { fence, values }));
        Self(Arc::new(Shared { timeline, number, pending, process: Process::current() }))
    }

    /// Whether the fence has passed. Never waits for the device. A hold that was made during a
    /// graph capture is pending at least until the capture ends.
    pub fn poll(&self) -> Result<bool> {
        let fence = match self.0.fence() {
            Err(error) if error.is_capturing() => return Ok(false),
            fence => fence?,
        };
        if fence.map_or(Ok(true), |fence| fence.is_done())? {
            self.0.release();
            return Ok(true);
        }
        Ok(false)
    }

    /// Like [`poll`](Self::poll), but asks no driver if `later` is released and was made after this
    /// hold on the same timeline.
    pub fn poll_behind(&self, later: &Self) -> Result<bool> {
        let is_covered = self.is_on(later.timeline()) && self.0.number <= later.0.number;
        if is_covered && later.is_released() {
            self.0.release();
            return Ok(true);
        }
        self.poll()
    }

    /// Blocks until the fence has passed.
    pub fn wait(&self) -> Result<()> {
        self.0.wait()
    }

    /// Makes later work on `timeline` wait for this hold, without blocking the host.
    pub fn order_before(&self, timeline: &Arc<dyn Timeline>) -> Result<()> {
        if self.is_on(timeline) {
            return Ok(());
        }
        self.0.fence()?.map_or(Ok(()), |fence| timeline.wait_for(&fence))
    }

    /// The timeline on which the hold was made.
    pub fn timeline(&self) -> &Arc<dyn Timeline> {
        &self.0.timeline
    }

    /// Whether the hold was made on `timeline`.
    pub fn is_on(&self, timeline: &Arc<dyn Timeline>) -> bool {
        Arc::ptr_eq(&self.0.timeline, timeline)
    }

    /// Whether some clone has seen the fence pass. Calls no driver.
    pub fn is_released(&self) -> bool {
        self.0.process.is_current() && self.0.pending.lock().is_none()
    }
}

impl PartialEq for Hold {
    /// Whether the two are clones of one hold.
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Shared {
    fn fence(&self) -> Result<Option<Arc<dyn Fence>>> {
        self.process.check("the timeline")?;
        let mut pending = self.pending.lock();
        let Some(pending) = pending.as_mut() else {
            return Ok(None);
        };
        if pending.fence.is_none() {
            pending.fence = Some(self.timeline.record()?);
        }
        Ok(pending.fence.clone())
    }

    fn wait(&self) -> Result<()> {
        self.fence()?.map_or(Ok(()), |fence| fence.wait())?;
        self.release();
        Ok(())
    }

    /// Drops the values under the lock, so that whoever sees the hold released finds them gone.
    fn release(&self) {
        let mut pending = self.pending.lock();
        drop(pending.take().map(|passed| ManuallyDrop::into_inner(passed.values)));
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return;
        }
        // One failed wait says little about the work behind it, so ask twice before leaking.
        if let Err(error) = self.wait().or_else(|_| self.wait()) {
            tracing::debug!(%error, "leaking buffers that the device may still be using");
        }
    }
}
