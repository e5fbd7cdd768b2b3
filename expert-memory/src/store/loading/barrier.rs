//! Loads that run side by side, and share one RAM budget and one limit on pins.
//!
//! The loads wait for each other three times: to divide the RAM once their caches are sized, before
//! any pins its experts, and when all have. While they pin, none gets far ahead of the others, so
//! that pins which run out have gone to the same share of each load's hottest experts.

use std::ops::ControlFlow;

use hostpin_hal::DeviceKind;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::budget::Budget;
use crate::{Error, Progress, Result};

/// By this share of its experts a load may be ahead of the slowest.
const LEAD: f64 = 1.0 / 32.0;

/// What one load knows of the others.
pub(in crate::store) struct Peers<'a> {
    /// With this load's position there.
    pub barrier: Option<(&'a Barrier, usize)>,
    /// The most that its cache and its rings may take.
    pub max_vram: u64,
}

pub(in crate::store) struct Barrier {
    /// The RAM budget of all.
    ram: u64,
    state: Mutex<Loads>,
    changed: Condvar,
    reserving: Mutex<()>,
}

struct Loads {
    loads: Vec<LoadState>,
    is_cancelled: bool,
}

#[derive(Clone, Copy, Default)]
struct LoadState {
    waits: u32,
    /// The RAM that would hold its experts, what it may take, and what its cache takes of the budget.
    wanted: u64,
    granted: u64,
    charged: u64,
    done_bytes: u64,
    has_ended: bool,
}

impl LoadState {
    /// The share of its experts that the load has pinned, while it is pinning them.
    fn pinned_share(&self) -> Option<f64> {
        let all = self.wanted.min(self.granted);
        (self.waits == 2 && self.done_bytes < all).then(|| self.done_bytes as f64 / all as f64)
    }
}

impl Peers<'_> {
    pub const NONE: Self = Self { barrier: None, max_vram: u64::MAX };

    /// Where there are others, runs `reserve` while none of them does, and then waits for them. So
    /// the pin reserve is one free range in the driver's space.
    pub(super) fn reserve(&self, reserve: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some((barrier, _)) = self.barrier else { return Ok(()) };
        let turn = barrier.reserving.lock();
        reserve()?;
        drop(turn);
        self.wait()
    }

    /// Waits until the others have come as far. If one has failed, this one is cancelled.
    pub(super) fn wait(&self) -> Result<()> {
        self.barrier.map_or(Ok(()), |(barrier, position)| barrier.wait(position).map(drop))
    }

    /// This load's RAM budget beside a cache of `cache` bytes: a share by what each has `wanted`.
    pub(super) fn divide_ram(&self, wanted: u64, budget: &Budget, cache: u64) -> Result<u64> {
        let Some((barrier, position)) = self.barrier else { return Ok(budget.complement(cache)) };
        let is_charged = match budget.kind {
            DeviceKind::Host => budget.config.ram_budget.is_none(),
            kind => kind == DeviceKind::Integrated,
        };
        let charged = if is_charged { cache } else { 0 };
        barrier.state.lock().loads[position] =
            LoadState { wanted, charged, ..LoadState::default() };
        let loads = &mut barrier.wait(position)?.loads;
        let ram = barrier.ram.saturating_sub(loads.iter().map(|load| load.charged).sum());
        loads[position].granted =
            share(ram, &Vec::from_iter(loads.iter().map(|it| it.wanted)), position);
        Ok(loads[position].granted)
    }
}

/// RAM that is short goes by need. What is left over is for standbys and smaller caches, which a
/// store that needs nothing yet may have too.
fn share(ram: u64, wanted: &[u64], position: usize) -> u64 {
    let all: u64 = wanted.iter().sum();
    match ram.checked_sub(all) {
        Some(left) => wanted[position] + left / wanted.len() as u64,
        None => (u128::from(ram) * u128::from(wanted[position]) / u128::from(all)) as u64,
    }
}

impl Barrier {
    pub fn new(loads: usize, ram: u64) -> Self {
        let state = Loads { loads: vec![LoadState::default(); loads], is_cancelled: false };
        Self { ram, state: state.into(), changed: Condvar::new(), reserving: Mutex::new(()) }
    }

    /// Notes how far a load is, and blocks while it is too far ahead in pinning.
    pub fn throttle(&self, position: usize, progress: Progress) -> ControlFlow<()> {
        let mut state = self.state.lock();
        state.loads[position].done_bytes = progress.done_bytes;
        self.changed.notify_all();
        self.changed.wait_while(&mut state, |Loads { loads, is_cancelled }| {
            let slowest = loads.iter().filter_map(LoadState::pinned_share).fold(1.0, f64::min);
            !*is_cancelled && loads[position].pinned_share().is_some_and(|own| own > slowest + LEAD)
        });
        if state.is_cancelled { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    /// A load that has failed cancels the others.
    pub fn end(&self, position: usize, has_failed: bool) {
        let mut state = self.state.lock();
        state.loads[position].has_ended = true;
        state.is_cancelled |= has_failed;
        self.changed.notify_all();
    }

    /// Waits for progress, and returns the bytes that all have placed, until all have ended.
    pub fn next_progress(&self) -> Option<u64> {
        let mut state = self.state.lock();
        let is_over = |state: &Loads| state.loads.iter().all(|load| load.has_ended);
        if !is_over(&state) {
            self.changed.wait(&mut state);
        }
        (!is_over(&state)).then(|| state.loads.iter().map(|load| load.done_bytes).sum())
    }

    pub fn cancel(&self) {
        self.state.lock().is_cancelled = true;
        self.changed.notify_all();
    }

    fn wait(&self, position: usize) -> Result<MutexGuard<'_, Loads>> {
        let mut state = self.state.lock();
        state.loads[position].waits += 1;
        let own = state.loads[position].waits;
        self.changed.notify_all();
        self.changed.wait_while(&mut state, |state| {
            !state.is_cancelled && state.loads.iter().any(|load| load.waits < own)
        });
        if state.is_cancelled { Err(Error::Cancelled) } else { Ok(state) }
    }
}
