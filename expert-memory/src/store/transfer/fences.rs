//! Keeps the buffers of background copies alive until their fences pass, and then tells the state.
//!
//! Every copy, dropped lease and ended loan leaves a [`Hold`], with the consequences of its passing.
//! A clone of each hold is kept here until then, so dropping any other clone never blocks.

use std::{collections::VecDeque, mem, sync::Arc};

use hostpin_hal::{self as hal, DeviceBuffer, Hold, Transfer};
use parking_lot::Mutex;

use crate::{
    Result,
    store::{placement::Passed, state::State},
};

/// Fences are polled after this many new holds, which bounds the events in use.
const POLL_INTERVAL: usize = 32;

pub(in crate::store) struct Fences {
    state: Arc<Mutex<State>>,
    /// Locked only to push, so that adding a hold never waits for a driver.
    incoming: Mutex<Vec<Entry>>,
    queues: Mutex<Vec<PendingQueue>>,
    /// Holds that have passed. A hold may be the last owner of an engine's timeline, whose
    /// destructor must not run under any lock.
    spent: Mutex<Vec<Hold>>,
}

struct Entry {
    hold: Hold,
    consequences: Vec<Passed>,
}

/// The holds of one timeline, oldest first.
struct PendingQueue {
    entries: VecDeque<Entry>,
    /// A caller has been told that the timeline's fences fail.
    is_reported: bool,
}

impl Fences {
    pub fn new(state: Arc<Mutex<State>>) -> Self {
        Self {
            state,
            incoming: Mutex::default(),
            queues: Mutex::default(),
            spent: Mutex::default(),
        }
    }

    pub fn push(&self, hold: Hold, consequences: Vec<Passed>) {
        let mut incoming = self.incoming.lock();
        incoming.push(Entry { hold, consequences });
        let is_due = incoming.len().is_multiple_of(POLL_INTERVAL);
        drop(incoming);
        if is_due && let Some(mut queues) = self.queues.try_lock() {
            self.sort_incoming(&mut queues);
            // An error is met again by the next caller that can report it.
            for queue in queues.iter_mut() {
                let _ = self.retire(queue);
            }
        }
    }

    /// Keeps the hold of a batch of uploads, which a failed batch leaves only in its slots.
    pub(super) fn keep_last_write(&self, slot: &Transfer<DeviceBuffer>) -> Option<Hold> {
        slot.last_write().cloned().inspect(|write| self.push(write.clone(), Vec::new()))
    }

    /// Retires what has passed, and never waits for the device. A timeline whose fences fail holds
    /// up no other, and fails only the first poll that meets it.
    pub fn poll(&self) -> Result<()> {
        let mut queues = self.queues.lock();
        self.sort_incoming(&mut queues);
        let mut outcome = Ok(());
        for queue in queues.iter_mut() {
            let retired = self.retire(queue);
            let was_reported = mem::replace(&mut queue.is_reported, retired.is_err());
            if !was_reported || matches!(retired, Err(hal::Error::DeviceLost { .. })) {
                outcome = outcome.and(retired);
            }
        }
        Ok(outcome?)
    }

    /// Waits for every hold so far with a consequence that `matters`, and retires them.
    pub fn wait_for(&self, matters: impl Fn(&Passed) -> bool) -> Result<()> {
        let mut queues = self.queues.lock();
        self.sort_incoming(&mut queues);
        let entries = queues.iter().flat_map(|queue| &queue.entries);
        let wanted = entries.filter(|entry| entry.consequences.iter().any(&matters));
        let holds: Vec<Hold> = wanted.map(|entry| entry.hold.clone()).collect();
        drop(queues);
        if holds.is_empty() {
            return Ok(());
        }
        // Newest first: one sleep covers a whole timeline.
        let waited = holds.iter().rev().try_for_each(Hold::wait);
        self.drop_later(holds.into_iter());
        waited?;
        self.poll()
    }

    /// Takes clones that a caller with a lock must not drop, as they may be the last.
    pub fn drop_later(&self, holds: impl Iterator<Item = Hold>) {
        self.spent.lock().extend(holds);
    }

    /// Drops the holds that have passed. Call it with no lock held.
    pub fn drop_spent(&self) {
        let spent = mem::take(&mut *self.spent.lock());
        drop(spent);
    }

    fn sort_incoming(&self, queues: &mut Vec<PendingQueue>) {
        queues.retain(|queue| !queue.entries.is_empty());
        let incoming = mem::take(&mut *self.incoming.lock());
        for entry in incoming {
            let timeline = entry.hold.timeline();
            match queues.iter_mut().find(|queue| queue.entries[0].hold.is_on(timeline)) {
                Some(queue) => queue.entries.push_back(entry),
                None => queues.push(PendingQueue { entries: [entry].into(), is_reported: false }),
            }
        }
    }

    fn retire(&self, queue: &mut PendingQueue) -> hal::Result<()> {
        let (count, outcome) = queue.release();
        if count > 0 {
            let mut state = self.state.lock();
            for Entry { hold, consequences } in queue.entries.range(..count) {
                for &passed in consequences {
                    state.pass(passed, hold);
                }
            }
            drop(state);
            self.spent.lock().extend(queue.entries.drain(..count).map(|entry| entry.hold));
        }
        outcome
    }
}

impl PendingQueue {
    /// Releases the leading holds that have passed, and returns how many and the first error. A
    /// fence speaks for all before it, so a search asks the driver about few of them.
    fn release(&self) -> (usize, hal::Result<()>) {
        let mut outcome = Ok(());
        let mut has_passed = |answer: hal::Result<bool>| {
            answer.unwrap_or_else(|error| {
                if outcome.is_ok() {
                    outcome = Err(error);
                }
                false
            })
        };
        let holds = || self.entries.iter().map(|entry| &entry.hold);
        let mut passed = holds().rposition(Hold::is_released).map_or(0, |at| at + 1);
        let mut end = self.entries.len();
        // Most often all have passed, so the newest is asked first.
        let mut next = end.saturating_sub(1);
        while passed < end {
            if has_passed(self.entries[next].hold.poll()) {
                passed = next + 1;
            } else {
                end = next;
            }
            next = passed.midpoint(end);
        }
        let Some(newest) = passed.checked_sub(1).map(|at| &self.entries[at].hold) else {
            return (0, outcome);
        };
        let count =
            holds().take(passed).take_while(|hold| has_passed(hold.poll_behind(newest))).count();
        (count, outcome)
    }
}

impl Drop for Fences {
    /// Where it cannot be known that the device is done with the store's memory, that is leaked.
    fn drop(&mut self) {
        let queues = self.queues.get_mut().iter().flat_map(|queue| &queue.entries);
        let entries = queues.chain(self.incoming.get_mut().iter());
        // One failed wait says little about the work behind it, so ask twice.
        if !entries.rev().all(|entry| entry.hold.wait().or_else(|_| entry.hold.wait()).is_ok()) {
            mem::forget(self.state.clone());
        }
    }
}
