//! Pinning an engine's own memory where it lies.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Instant,
};

use hostpin_hal::{Access, Region, Registration};

use super::{
    groups::{OverlapGroup, group},
    pinner::Answer,
    placer::Placer,
};
use crate::{Result, progress::Tracker};

/// One thread faults in this much of a mapping at a time.
const PREFAULT_BYTES: usize = 16 << 20;
/// More than any driver is known to pin.
const DRIVER_BYTES_PER_SECOND: f64 = 40e9;
/// Counted as done when the threads' speed is judged, so that one slow span starts no further
/// thread.
const HEAD_START_BYTES: usize = 256 << 20;

/// What became of one region.
#[derive(Clone)]
pub(super) enum PinOutcome {
    Pinned(Arc<Registration>),
    Refused,
    OverBudget,
}

impl Placer {
    /// Pins `regions`, hottest first. Memory that holds its RAM already counts against the budget
    /// only with `budgets_all`.
    pub(super) fn pin_in_place(
        &mut self,
        regions: &[Region],
        budgets_all: bool,
        tracker: &mut Tracker,
    ) -> Result<Vec<PinOutcome>> {
        self.pinner.begin_list();
        let granule = self.pinner.policy.granule;
        let mut groups = group(regions.iter().map(|it| (it.footprint(granule), it.access())));
        let takes_ram: Vec<_> = regions.iter().map(Region::takes_ram).collect();
        let takes_ram = |group: &OverlapGroup| group.blocks.iter().any(|&block| takes_ram[block]);
        let cost = |group: &OverlapGroup| match budgets_all || takes_ram(group) {
            true => group.addresses.len() as u64,
            false => 0,
        };
        let mut left = self.left();
        groups.retain(|group| {
            let fits = cost(group) <= left;
            if fits {
                left -= cost(group);
            }
            fits
        });

        let mut outcomes = vec![PinOutcome::OverBudget; regions.len()];
        let prefault = Prefault::new(regions, &groups, self.pinner.threads);
        thread::scope(|scope| {
            let _stop = prefault.start(scope);
            self.pinner.hold_reserve(self.ram.reserve, || Ok(()))?;
            for neighbours in groups.chunk_by(OverlapGroup::is_followed_by) {
                let watches_ram = neighbours.iter().any(takes_ram);
                self.pin_adjacent(regions, neighbours, watches_ram, &mut outcomes, tracker)?;
            }
            Ok::<_, crate::Error>(())
        })?;
        let is_pinned =
            |group: &&OverlapGroup| matches!(outcomes[group.blocks[0]], PinOutcome::Pinned(_));
        self.spent += groups.iter().filter(is_pinned).map(cost).sum::<u64>();
        Ok(outcomes)
    }

    /// Runs the ladder over `groups`, which are adjacent in memory and so can share chunks.
    fn pin_adjacent(
        &mut self,
        regions: &[Region],
        groups: &[OverlapGroup],
        watches_ram: bool,
        outcomes: &mut [PinOutcome],
        tracker: &mut Tracker,
    ) -> Result<()> {
        let lens: Vec<_> = groups.iter().map(|group| group.addresses.len()).collect();
        self.pinner.ladder.restart();
        while let Some(run) = self.pinner.ladder.next(&lens) {
            tracker.add(0)?;
            let is_asked_for = self.pinner.ladder.is_worth_asking(&run);
            if is_asked_for && watches_ram && self.ram.is_low(run.bytes)? {
                self.ram_ran_low = true;
                break;
            }
            let blocks = || groups[run.units.clone()].iter().flat_map(|group| &group.blocks);
            let register = |allocator: &_| {
                Registration::new(allocator, blocks().map(|&it| regions[it].clone()).collect())
            };
            let outcome = match self.pinner.ask(&run, blocks().count(), register)? {
                Answer::Granted(chunk) => PinOutcome::Pinned(Arc::new(chunk)),
                Answer::PassedOver => PinOutcome::Refused,
                Answer::Refused => continue,
            };
            for &block in blocks() {
                outcomes[block] = outcome.clone();
            }
            tracker.add(run.bytes)?;
        }
        Ok(())
    }
}

/// The spans of file mappings that threads fault in, in the ladder's order and ahead of it. The
/// driver would do that on one thread, a page at a time.
///
/// Surplus threads compete with the driver for the address space's lock, which costs the driver a
/// quarter of its speed. So a further thread starts only while the running ones are slower than a
/// driver.
struct Prefault<'a> {
    spans: Vec<(&'a Region, Range<usize>)>,
    next: AtomicUsize,
    done_bytes: AtomicUsize,
    unstarted: AtomicUsize,
    started: Instant,
}

/// Ends the threads of a [`Prefault`] when dropped.
struct StopOnDrop<'a>(&'a Prefault<'a>);

impl<'a> Prefault<'a> {
    fn new(regions: &'a [Region], groups: &[OverlapGroup], threads: usize) -> Self {
        let mut spans = Vec::new();
        for group in groups.iter().filter(|group| group.access == Access::ReadOnly) {
            for region in group.blocks.iter().map(|&block| &regions[block]) {
                let starts = (0..region.addresses().len()).step_by(PREFAULT_BYTES);
                spans.extend(starts.map(|start| (region, start..start + PREFAULT_BYTES)));
            }
        }
        let (unstarted, started) = (threads.min(spans.len()).into(), Instant::now());
        Self { spans, next: 0.into(), done_bytes: 0.into(), unstarted, started }
    }

    fn start(&'a self, scope: &'a thread::Scope<'a, '_>) -> StopOnDrop<'a> {
        self.add_thread(scope);
        StopOnDrop(self)
    }

    fn add_thread(&'a self, scope: &'a thread::Scope<'a, '_>) {
        let work = move || {
            while let Some((region, span)) = self.spans.get(self.next.fetch_add(1, Relaxed)) {
                region.fault_in(span.clone());
                let len = span.end.min(region.addresses().len()) - span.start;
                let done = self.done_bytes.fetch_add(len, Relaxed) + len + HEAD_START_BYTES;
                if (done as f64) < DRIVER_BYTES_PER_SECOND * self.started.elapsed().as_secs_f64() {
                    self.add_thread(scope);
                }
            }
        };
        if self.unstarted.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
            // If the thread cannot start, the driver faults the pages in by itself.
            let _ = thread::Builder::new().name("hostpin-read".into()).spawn_scoped(scope, work);
        }
    }
}

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.next.store(self.0.spans.len(), Relaxed);
    }
}
