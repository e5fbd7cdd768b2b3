//! Loads that run side by side, and share one RAM budget and one limit on pins.
//!
//! They meet three times: to divide the RAM once their caches are sized, before any takes the
//! ladder, and when all have. On the ladder they keep pace, so that pins which run out have gone
//! to the hottest experts of each, in the same share.

use std::ops::ControlFlow;

use hostpin_hal::DeviceKind;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::budget::Budget;
use crate::{Error, Progress, Result};

/// By this share of its experts a load may be ahead of the slowest.
const LEAD: f64 = 1.0 / 32.0;

/// What one load knows of the others.
pub(in crate::store) struct Peers<'a> {
    /// With this load's place there.
    pub meeting: Option<(&'a Meeting, usize)>,
    /// The most that its cache and its rings may take.
    pub most_vram: u64,
}

pub(in crate::store) struct Meeting {
    /// The RAM budget of all.
    ram: u64,
    state: Mutex<State>,
    changed: Condvar,
    securing: Mutex<()>,
}

struct State {
    loads: Vec<Load>,
    is_called_off: bool,
}

#[derive(Clone, Copy, Default)]
struct Load {
    meetings: u32,
    /// The RAM that would hold its experts, what it may take, and what its cache takes of the budget.
    wanted: u64,
    granted: u64,
    charged: u64,
    done_bytes: u64,
    has_ended: bool,
}

impl Load {
    /// How far it is up the ladder, from 0 to 1, if it is on it.
    fn climbed(&self) -> Option<f64> {
        let all = self.wanted.min(self.granted);
        (self.meetings == 2 && self.done_bytes < all).then(|| self.done_bytes as f64 / all as f64)
    }
}

impl Peers<'_> {
    pub const NONE: Self = Self { meeting: None, most_vram: u64::MAX };

    /// Where there are others, runs `secure` while none of them does, and then meets them. So the
    /// reserve is one hole in the driver's space.
    pub(super) fn secure(&self, secure: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some((meeting, _)) = self.meeting else { return Ok(()) };
        let turn = meeting.securing.lock();
        secure()?;
        drop(turn);
        self.meet()
    }

    /// Waits until the others have come as far. If one has failed, this one is cancelled.
    pub(super) fn meet(&self) -> Result<()> {
        self.meeting.map_or(Ok(()), |(meeting, place)| meeting.meet(place).map(drop))
    }

    /// This load's RAM budget beside a cache of `cache` bytes: a share by what each has `wanted`.
    pub(super) fn divide_ram(&self, wanted: u64, budget: &Budget, cache: u64) -> Result<u64> {
        let Some((meeting, place)) = self.meeting else { return Ok(budget.complement(cache)) };
        let is_charged = match budget.kind {
            DeviceKind::Host => budget.config.ram_budget.is_none(),
            kind => kind == DeviceKind::Integrated,
        };
        let charged = if is_charged { cache } else { 0 };
        meeting.state.lock().loads[place] = Load { wanted, charged, ..Load::default() };
        let loads = &mut meeting.meet(place)?.loads;
        let ram = meeting.ram.saturating_sub(loads.iter().map(|load| load.charged).sum());
        loads[place].granted = share(ram, &Vec::from_iter(loads.iter().map(|it| it.wanted)), place);
        Ok(loads[place].granted)
    }
}

/// RAM that is short goes by need. What is left over is for standbys and smaller caches, which a
/// store that needs nothing yet may have too.
fn share(ram: u64, wanted: &[u64], place: usize) -> u64 {
    let all: u64 = wanted.iter().sum();
    match ram.checked_sub(all) {
        Some(left) => wanted[place] + left / wanted.len() as u64,
        None => (u128::from(ram) * u128::from(wanted[place]) / u128::from(all)) as u64,
    }
}

impl Meeting {
    pub fn new(loads: usize, ram: u64) -> Self {
        let state = State { loads: vec![Load::default(); loads], is_called_off: false };
        Self { ram, state: state.into(), changed: Condvar::new(), securing: Mutex::new(()) }
    }

    /// Notes how far a load is, and holds it up while it is ahead on the ladder.
    pub fn keep_pace(&self, place: usize, progress: Progress) -> ControlFlow<()> {
        let mut state = self.state.lock();
        state.loads[place].done_bytes = progress.done_bytes;
        self.changed.notify_all();
        self.changed.wait_while(&mut state, |State { loads, is_called_off }| {
            let slowest = loads.iter().filter_map(Load::climbed).fold(1.0, f64::min);
            !*is_called_off && loads[place].climbed().is_some_and(|own| own > slowest + LEAD)
        });
        if state.is_called_off { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    /// One that has failed calls the others off.
    pub fn end(&self, place: usize, has_failed: bool) {
        let mut state = self.state.lock();
        state.loads[place].has_ended = true;
        state.is_called_off |= has_failed;
        self.changed.notify_all();
    }

    /// Waits for news, and returns the bytes that all have placed, until all have ended.
    pub fn next_progress(&self) -> Option<u64> {
        let mut state = self.state.lock();
        let is_over = |state: &State| state.loads.iter().all(|load| load.has_ended);
        if !is_over(&state) {
            self.changed.wait(&mut state);
        }
        (!is_over(&state)).then(|| state.loads.iter().map(|load| load.done_bytes).sum())
    }

    pub fn call_off(&self) {
        self.state.lock().is_called_off = true;
        self.changed.notify_all();
    }

    fn meet(&self, place: usize) -> Result<MutexGuard<'_, State>> {
        let mut state = self.state.lock();
        state.loads[place].meetings += 1;
        let own = state.loads[place].meetings;
        self.changed.notify_all();
        self.changed.wait_while(&mut state, |state| {
            !state.is_called_off && state.loads.iter().any(|load| load.meetings < own)
        });
        if state.is_called_off { Err(Error::Cancelled) } else { Ok(state) }
    }
}
