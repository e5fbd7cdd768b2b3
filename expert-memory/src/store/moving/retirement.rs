//! Holds that nobody waits for.
//!
//! Every copy, dropped lease and ended loan leaves a [`Hold`], with what its passing means for the
//! placement. A clone of each is kept here until then, so dropping any other clone never blocks.

use std::{collections::VecDeque, mem, sync::Arc};

use hostpin_hal::{self as hal, Hold};
use parking_lot::Mutex;

use crate::{
    Result,
    store::{cache::Table, placement::Passed},
};

/// Fences are polled after this many new holds, which bounds the events in use.
const POLL_INTERVAL: usize = 32;

pub(in crate::store) struct Retirement {
    table: Arc<Mutex<Table>>,
    /// Locked only to push, so that adding a hold never waits for a driver.
    incoming: Mutex<Vec<Entry>>,
    lanes: Mutex<Vec<Lane>>,
    /// Holds that are done with. One may be the last owner of an engine's timeline, whose
    /// destructor must not run under any lock.
    spent: Mutex<Vec<Hold>>,
}

struct Entry {
    hold: Hold,
    ends: Vec<Passed>,
}

/// The holds of one timeline, oldest first.
struct Lane {
    entries: VecDeque<Entry>,
    /// A caller has been told that its fences fail.
    is_reported: bool,
}

impl Retirement {
    pub fn new(table: Arc<Mutex<Table>>) -> Self {
        Self { table, incoming: Mutex::default(), lanes: Mutex::default(), spent: Mutex::default() }
    }

    pub fn push(&self, hold: Hold, ends: Vec<Passed>) {
        let mut incoming = self.incoming.lock();
        incoming.push(Entry { hold, ends });
        let is_due = incoming.len().is_multiple_of(POLL_INTERVAL);
        drop(incoming);
        if is_due && let Some(mut lanes) = self.lanes.try_lock() {
            self.admit(&mut lanes);
            // An error is met again by the next caller that can report it.
            lanes.iter_mut().for_each(|lane| _ = self.retire(lane));
        }
    }

    /// Retires what has passed, and never waits for the device. A timeline whose fences fail holds
    /// up no other, and fails only the first poll that meets it.
    pub fn poll(&self) -> Result<()> {
        let mut lanes = self.lanes.lock();
        self.admit(&mut lanes);
        let mut outcome = Ok(());
        for lane in lanes.iter_mut() {
            let retired = self.retire(lane);
            let was_reported = mem::replace(&mut lane.is_reported, retired.is_err());
            if !was_reported || matches!(retired, Err(hal::Error::DeviceLost { .. })) {
                outcome = outcome.and(retired);
            }
        }
        Ok(outcome?)
    }

    /// Waits for every hold so far that has an end that `matters`, and retires them.
    pub fn wait_for(&self, matters: impl Fn(&Passed) -> bool) -> Result<()> {
        let mut lanes = self.lanes.lock();
        self.admit(&mut lanes);
        let entries = lanes.iter().flat_map(|lane| &lane.entries);
        let wanted = entries.filter(|entry| entry.ends.iter().any(&matters));
        let holds: Vec<Hold> = wanted.map(|entry| entry.hold.clone()).collect();
        drop(lanes);
        if holds.is_empty() {
            return Ok(());
        }
        // Newest first: one sleep covers a whole timeline.
        let waited = holds.iter().rev().try_for_each(Hold::wait);
        self.spend(holds.into_iter());
        waited?;
        self.poll()
    }

    /// Takes clones that a caller with a lock must not drop, as they may be the last.
    pub fn spend(&self, holds: impl Iterator<Item = Hold>) {
        self.spent.lock().extend(holds);
    }

    /// Drops the holds that are done with. The caller holds no lock.
    pub fn drop_spent(&self) {
        let spent = mem::take(&mut *self.spent.lock());
        drop(spent);
    }

    fn admit(&self, lanes: &mut Vec<Lane>) {
        lanes.retain(|lane| !lane.entries.is_empty());
        let incoming = mem::take(&mut *self.incoming.lock());
        for entry in incoming {
            match lanes.iter_mut().find(|lane| lane.entries[0].hold.is_on(entry.hold.timeline())) {
                Some(lane) => lane.entries.push_back(entry),
                None => lanes.push(Lane { entries: [entry].into(), is_reported: false }),
            }
        }
    }

    fn retire(&self, lane: &mut Lane) -> hal::Result<()> {
        let (count, outcome) = lane.release();
        if count > 0 {
            let mut table = self.table.lock();
            for Entry { hold, ends } in lane.entries.range(..count) {
                ends.iter().for_each(|&end| table.pass(end, hold));
            }
            drop(table);
            self.spent.lock().extend(lane.entries.drain(..count).map(|entry| entry.hold));
        }
        outcome
    }
}

impl Lane {
    /// Releases the leading holds that have passed, and returns how many and the first error. A
    /// fence speaks for all before it, so a search asks the driver about few of them.
    fn release(&self) -> (usize, hal::Result<()>) {
        let mut outcome = Ok(());
        let mut has_passed = |answer: hal::Result<bool>| {
            answer.unwrap_or_else(|error| {
                outcome = mem::replace(&mut outcome, Ok(())).and(Err(error));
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

impl Drop for Retirement {
    /// Where it cannot be known that the device is done with the store's memory, that is leaked.
    fn drop(&mut self) {
        let lanes = self.lanes.get_mut().iter().flat_map(|lane| &lane.entries);
        let entries = lanes.chain(self.incoming.get_mut().iter());
        // One failed wait says little about the work behind it, so ask twice.
        if !entries.rev().all(|entry| entry.hold.wait().or_else(|_| entry.hold.wait()).is_ok()) {
            mem::forget(self.table.clone());
        }
    }
}
