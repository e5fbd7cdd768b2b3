//! Holds that nobody waits for.
//!
//! Every copy and every dropped lease leaves a [`Hold`] on the buffers that the device may still
//! be using. A clone of each is kept here until its fence has passed. So dropping any other clone
//! never blocks, and a buffer can be reused exactly when its `Arc` is unique again.

use std::{collections::VecDeque, mem, sync::Arc};

use hostpin_hal::Hold;
use parking_lot::Mutex;

use crate::Result;

/// Fences are polled after this many new holds, which bounds the events in use.
const POLL_INTERVAL: usize = 32;

#[derive(Default)]
pub(super) struct Retirement {
    /// Locked only to push, so that adding a hold never waits for a driver.
    incoming: Mutex<Vec<Hold>>,
    /// One queue for each timeline, oldest first.
    timelines: Mutex<Vec<VecDeque<Hold>>>,
}

impl Retirement {
    pub fn push(&self, hold: Hold) {
        let mut incoming = self.incoming.lock();
        incoming.push(hold);
        let is_due = incoming.len().is_multiple_of(POLL_INTERVAL);
        drop(incoming);
        if is_due && let Some(mut timelines) = self.timelines.try_lock() {
            // The holds stay queued, so the next caller that needs them meets the error again.
            let _ = self.poll_in(&mut timelines);
        }
    }

    /// Releases what has passed. Never waits for the device.
    pub fn poll(&self) -> Result<()> {
        self.poll_in(&mut self.timelines.lock())
    }

    /// Waits for every hold made so far.
    pub fn wait(&self) -> Result<()> {
        let holds: Vec<Hold> = {
            let mut timelines = self.timelines.lock();
            self.admit(&mut timelines);
            timelines.iter().flatten().cloned().collect()
        };
        // Newest first: one sleep covers a whole timeline.
        holds.iter().rev().try_for_each(Hold::wait)?;
        self.poll()
    }

    fn poll_in(&self, timelines: &mut Vec<VecDeque<Hold>>) -> Result<()> {
        self.admit(timelines);
        for holds in timelines.iter_mut() {
            while holds.front().map_or(Ok(false), Hold::poll)? {
                holds.pop_front();
            }
        }
        Ok(())
    }

    fn admit(&self, timelines: &mut Vec<VecDeque<Hold>>) {
        timelines.retain(|holds| !holds.is_empty());
        let incoming = mem::take(&mut *self.incoming.lock());
        for hold in incoming {
            match timelines.iter_mut().find(|holds| holds[0].is_on(hold.timeline())) {
                Some(holds) => holds.push_back(hold),
                None => timelines.push([hold].into()),
            }
        }
    }
}

/// Takes out the buffers that no lease and no copy holds any longer.
pub(super) fn unique<K, B>(list: &mut Vec<(K, Arc<B>)>) -> Vec<(K, B)> {
    let mut free = Vec::new();
    for (key, buffer) in mem::take(list) {
        match Arc::try_unwrap(buffer) {
            Ok(buffer) => free.push((key, buffer)),
            Err(buffer) => list.push((key, buffer)),
        }
    }
    free
}
