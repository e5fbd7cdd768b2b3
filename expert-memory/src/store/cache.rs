//! Serving the requests whose ids are on the host: leases, fetches and prefetches.

use std::{
    borrow::Cow,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use hostpin_hal::{Hold, HostTimeline, Timeline};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{
    placement::{Need, PageIn, Passed, Place},
    state::{Fetch, Location, State, Upload},
    transfer::{Engine, Failure, Priority},
    upkeep::{Upkeep, WriteBacks},
    worker::Worker,
};
use crate::{Busy, Error, Result, Tier, inventory::Reading};

/// A fetch that has to stage waits for one task of the prefetch worker, and a prefetch for one
/// token's promotions. So each ends with the expert that passes this.
const TASK_BYTES: usize = 32 << 20;

pub(super) struct Cache {
    /// Makes the reads that nobody waits for yet. It is first, so that its tasks end before the rest.
    prefetcher: Worker,
    upkeep: Mutex<Upkeep>,
    pub engine: Arc<Engine>,
    /// Goes with the state's lock. Notified when a step or a task of the prefetch worker has ended.
    changed: Arc<Condvar>,
    /// The timeline of prefetches, which no work reads.
    host: Arc<dyn Timeline>,
}

/// Who asks for experts on the device.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Caller {
    Fetch,
    Prefetch,
    /// The step that is under way, where that resolves by the host.
    Step,
}

impl Cache {
    pub fn new(engine: Arc<Engine>, upkeep: Upkeep) -> Self {
        let (prefetcher, host) = (Worker::new("hostpin-ahead"), HostTimeline::shared());
        Self { prefetcher, upkeep: Mutex::new(upkeep), engine, changed: Arc::default(), host }
    }

    /// Locks the upkeep, during a step too.
    pub fn lock_upkeep(&self) -> MutexGuard<'_, Upkeep> {
        self.upkeep.lock()
    }

    /// Locks the upkeep once no prefetch holds a slot, unless a step is under way.
    pub fn upkeep_between_steps(&self) -> Result<MutexGuard<'_, Upkeep>> {
        self.changed.wait_while(&mut self.engine.state(), |it| !it.prefetching().is_empty());
        let upkeep = self.upkeep.lock();
        self.engine.state().check_between_steps()?;
        Ok(upkeep)
    }

    /// Leases `experts` where they are.
    pub fn lease(&self, experts: &[usize]) -> Result<Vec<Location>> {
        let mut state = self.engine.state_once_written(|it| it.unwritten(experts))?;
        if state.placement().any_is_arriving(experts) {
            drop(state);
            self.engine.fences.poll()?;
            state = self.engine.state_once_written(|it| it.unwritten(experts))?;
        }
        state.check_between_steps()?;
        Ok(experts.iter().map(|&expert| state.lease(expert)).collect())
    }

    /// Leases `experts` on the device, and makes `timeline` wait for the misses. A request that fails
    /// counts no use.
    pub fn fetch(
        &self,
        experts: &[usize],
        timeline: &Arc<dyn Timeline>,
        caller: Caller,
    ) -> Result<Vec<Location>> {
        let Fetch { locations, tiers, uploads, mut arrivals, .. } = self.claim(experts, caller)?;
        let bytes =
            uploads.iter().map(|it| self.engine.inventory.size(it.load.expert) as u64).sum();
        let ordered = Failure::catch(|| {
            arrivals.extend(self.engine.upload(uploads, Priority::Fetch, Reading::Miss)?);
            self.engine.meters.awaited_bytes.add(bytes);
            Ok(arrivals.iter().try_for_each(|arrival| arrival.order_before(timeline))?)
        });
        if let Err(failure) = ordered {
            self.release(locations, timeline);
            return Err(failure.resume());
        }
        let mut state = self.engine.state();
        for (&expert, tier) in experts.iter().zip(tiers) {
            state.count(expert, tier);
        }
        Ok(locations)
    }

    /// Starts bringing the misses among `experts`, for a fetch to come.
    pub fn prefetch(&self, experts: &[usize]) -> Result<()> {
        let Fetch { locations, uploads, mut deferred, .. } =
            self.claim(experts, Caller::Prefetch)?;
        let per_task = TASK_BYTES.div_ceil(self.engine.inventory.largest());
        while !deferred.is_empty() {
            self.prefetch_later(deferred.drain(..per_task.min(deferred.len())).collect());
        }
        let sent = self.engine.upload(uploads, Priority::Fetch, Reading::Miss);
        self.release(locations, &self.host);
        sent.map(drop)
    }

    /// Ends a lease. Its slots and cells are free again once `timeline` has passed this point.
    pub fn release(&self, locations: Vec<Location>, timeline: &Arc<dyn Timeline>) {
        let reader = Hold::new(timeline.clone(), Vec::new());
        // Only ring slots need the state, so releasing cached experts does not lock it.
        let mut state = None;
        let leave = |location| match location {
            Location::Slot { id, is_in_ring, .. } => {
                if is_in_ring {
                    state.get_or_insert_with(|| self.engine.state()).release_ring_slot(id, &reader);
                }
                Passed::Left(Place::Slot(id))
            }
            Location::Host { place, .. } => Passed::Left(place),
        };
        let passed = locations.into_iter().map(leave).collect();
        drop(state);
        self.engine.fences.push(reader, passed);
    }

    pub fn advance(&self) -> Result<()> {
        let Some(mut upkeep) = self.upkeep.try_lock() else { return Ok(()) };
        let is_between_steps = self.engine.state().check_between_steps().is_ok();
        if is_between_steps { upkeep.swapper.advance().map(drop) } else { Ok(()) }
    }

    /// Unless it `may_read` the source and no other thread has the upkeep, only the counts age.
    pub fn end_token(&self, write_backs: WriteBacks, may_read: bool) -> Result<()> {
        let mut upkeep = self.upkeep.try_lock().filter(|_| may_read);
        let mut state = self.engine.state();
        state.check_between_steps()?;
        state.next_token();
        let mut outcome = Ok(());
        if let Some(upkeep) = &mut upkeep {
            state.placement_mut().prepare_page_ins();
            outcome = MutexGuard::unlocked(&mut state, || upkeep.end_token(write_backs));
            self.promote(&mut state, upkeep);
        }
        state.placement_mut().age();
        outcome
    }

    /// Waits until every promotion, prefetch, swap and refill is over, but for those that leases block.
    pub fn settle(&self) -> Result<()> {
        // Promotions come first, since swaps choose among the experts that RAM has.
        self.changed.wait_while(&mut self.engine.state(), |state| state.promotions() > 0);
        self.upkeep_between_steps()?.swapper.settle()
    }

    /// Gives the slots back to the host.
    pub fn end_step(&self, mut state: MutexGuard<State>) {
        state.end_step();
        self.changed.notify_all();
    }

    /// Waits up to `timeout` until no step is under way, and returns whether none is. No other step
    /// begins while the upkeep is locked.
    pub fn await_step(&self, _locked: &Upkeep, timeout: Duration) -> bool {
        let state = &mut self.engine.state();
        self.changed.wait_while_for(state, |state| state.check_between_steps().is_err(), timeout);
        state.check_between_steps().is_ok()
    }

    /// Finds slots for `experts`. Where the prefetch worker has one of the experts, or ring slots
    /// that they need, a fetch waits for the worker and a prefetch leaves experts out.
    fn claim(&self, experts: &[usize], caller: Caller) -> Result<Fetch> {
        let mut wanted = Cow::Borrowed(experts);
        let need = if caller == Caller::Prefetch { Need::Soon } else { Need::Now };
        loop {
            let mut state = self.engine.state_once_written(|it| it.unwritten_misses(&wanted))?;
            if caller != Caller::Step {
                state.check_between_steps()?;
            }
            if need == Need::Soon {
                wanted.to_mut().retain(|expert| !state.prefetching().contains(expert));
            } else if let Some(&expert) = wanted.iter().find(|it| state.prefetching().contains(it))
            {
                self.await_prefetch(&mut state, expert);
                continue;
            }
            match (state.fetch(&wanted, need), state.prefetching().first().copied()) {
                (Err(Error::Busy(Busy::RingLeased)), Some(expert)) => match need {
                    Need::Soon => wanted.to_mut().clear(),
                    Need::Now => self.await_prefetch(&mut state, expert),
                },
                (Err(Error::Busy(Busy::BankMoving)), _) => {
                    drop(state);
                    // The thread that moves the bank has the upkeep until that is done.
                    self.upkeep.lock().restore_rings()?;
                }
                (fetch, _) => return fetch,
            }
        }
    }

    /// Waits for the prefetch worker's next task to end, for the sake of `expert`.
    fn await_prefetch(&self, state: &mut MutexGuard<State>, expert: usize) {
        let meters = &self.engine.meters;
        let meter = match state.placement().host_tier(expert) {
            Tier::File => &meters.disk_time,
            Tier::Pinned => &meters.link_time,
            _ => &meters.staging_time,
        };
        meter.time(|| self.changed.wait(state));
    }

    /// Has the worker finish `uploads`. If that fails, the fetch that follows tries again.
    fn prefetch_later(&self, uploads: Vec<Upload>) {
        let loads = Vec::from_iter(uploads.iter().map(|upload| upload.load));
        // Pages of the file are enqueued now, so that the link does not idle while the worker waits.
        let started = self.engine.start_uploads(uploads, Priority::Fetch);
        let (engine, changed) = (self.engine.clone(), self.changed.clone());
        self.prefetcher.run(move |_| {
            if let Err(Failure::Error(error)) = engine.finish_uploads(started, Reading::Ahead) {
                tracing::debug!(%error, "a prefetch failed");
            }
            let mut state = engine.state();
            for load in &loads {
                state.end_prefetch(load);
            }
            changed.notify_all();
        });
    }

    /// Has the worker read into RAM the experts that this token has shown to belong there, unless it
    /// still reads an earlier token's.
    fn promote(&self, state: &mut MutexGuard<State>, _locked: &Upkeep) {
        let mut bytes = if state.promotions() == 0 { 0 } else { TASK_BYTES };
        let takes = |expert: usize| {
            let has_room = bytes < TASK_BYTES;
            bytes += self.engine.inventory.size(expert);
            has_room
        };
        for (page_in @ PageIn { expert, .. }, mut cell) in state.begin_promotions(takes) {
            let (engine, changed) = (self.engine.clone(), self.changed.clone());
            let task = move |stop: &AtomicBool| {
                let image = &mut cell[..engine.inventory.size(expert)];
                let read = || engine.inventory.read(expert, 0, image, Reading::Ahead);
                let is_whole = !stop.load(Relaxed) && Failure::catch(read).is_ok();
                engine.state().end_promotion(page_in, cell, is_whole);
                changed.notify_all();
            };
            MutexGuard::unlocked(state, || self.prefetcher.run(task));
        }
    }
}
