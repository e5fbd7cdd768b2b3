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
    groups::{Group, group},
    pinner::Answer,
    placer::Placer,
};
use crate::{Result, progress::Tracker};

/// One thread faults in this much of a mapping at a time.
const SPAN: usize = 16 << 20;
/// Bytes a second, which is more than any driver is known to pin.
const DRIVERS_SPEED: f64 = 40e9;
/// So that one slow span starts no thread.
const HEAD_START: usize = 256 << 20;

/// What became of one region.
#[derive(Clone)]
pub(super) enum Fate {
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
    ) -> Result<Vec<Fate>> {
        self.pinner.begin_list();
        let granule = self.pinner.policy.granule;
        let mut groups = group(regions.iter().map(|it| (it.footprint(granule), it.access())));
        let takes_ram: Vec<_> = regions.iter().map(Region::takes_ram).collect();
        let takes_ram = |group: &Group| group.blocks.iter().any(|&block| takes_ram[block]);
        let cost = |group: &Group| match budgets_all || takes_ram(group) {
            true => group.addresses.len() as u64,
            false => 0,
        };
        let mut left = self.left();
        groups.retain(|group| left.checked_sub(cost(group)).map(|rest| left = rest).is_some());

        let mut fates = vec![Fate::OverBudget; regions.len()];
        let faults = Faults::new(regions, &groups, self.pinner.threads);
        thread::scope(|scope| {
            let _stop = faults.start(scope);
            self.pinner.hold_reserve(self.ram.reserve, || Ok(()))?;
            for neighbours in groups.chunk_by(Group::is_followed_by) {
                let watches_ram = neighbours.iter().any(takes_ram);
                self.climb(regions, neighbours, watches_ram, &mut fates, tracker)?;
            }
            Ok::<_, crate::Error>(())
        })?;
        let is_pinned = |group: &&Group| matches!(fates[group.blocks[0]], Fate::Pinned(_));
        self.spent += groups.iter().filter(is_pinned).map(cost).sum::<u64>();
        Ok(fates)
    }

    /// Takes the ladder over groups that lie end to end.
    fn climb(
        &mut self,
        regions: &[Region],
        groups: &[Group],
        watches_ram: bool,
        fates: &mut [Fate],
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
            let fate = match self.pinner.ask(&run, blocks().count(), register)? {
                Answer::Granted(chunk) => Fate::Pinned(Arc::new(chunk)),
                Answer::PassedOver => Fate::Refused,
                Answer::Refused => continue,
            };
            blocks().for_each(|&block| fates[block] = fate.clone());
            tracker.add(run.bytes)?;
        }
        Ok(())
    }
}

/// The spans of file mappings that threads fault in, in the ladder's order and ahead of it. The
/// driver would do that on one thread, a page at a time.
///
/// Threads that are not needed only keep the driver from the address space's lock, and cost it a
/// quarter of its speed. So another starts only while those at work are slower than a driver.
struct Faults<'a> {
    spans: Vec<(&'a Region, Range<usize>)>,
    next: AtomicUsize,
    done_bytes: AtomicUsize,
    unstarted: AtomicUsize,
    started: Instant,
}

/// Ends the faulting when it is dropped.
struct Stop<'a>(&'a Faults<'a>);

impl<'a> Faults<'a> {
    fn new(regions: &'a [Region], groups: &[Group], threads: usize) -> Self {
        let mut spans = Vec::new();
        for group in groups.iter().filter(|group| group.access == Access::ReadOnly) {
            for region in group.blocks.iter().map(|&block| &regions[block]) {
                let starts = (0..region.addresses().len()).step_by(SPAN);
                spans.extend(starts.map(|start| (region, start..start + SPAN)));
            }
        }
        let (unstarted, started) = (threads.min(spans.len()).into(), Instant::now());
        Self { spans, next: 0.into(), done_bytes: 0.into(), unstarted, started }
    }

    fn start(&'a self, scope: &'a thread::Scope<'a, '_>) -> Stop<'a> {
        self.add_thread(scope);
        Stop(self)
    }

    fn add_thread(&'a self, scope: &'a thread::Scope<'a, '_>) {
        let work = move || {
            while let Some((region, span)) = self.spans.get(self.next.fetch_add(1, Relaxed)) {
                region.fault_in(span.clone());
                let len = span.end.min(region.addresses().len()) - span.start;
                let done = self.done_bytes.fetch_add(len, Relaxed) + len + HEAD_START;
                if (done as f64) < DRIVERS_SPEED * self.started.elapsed().as_secs_f64() {
                    self.add_thread(scope);
                }
            }
        };
        if self.unstarted.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
            // What a thread that did not start leaves, the driver faults in.
            let _ = thread::Builder::new().name("hostpin-read".into()).spawn_scoped(scope, work);
        }
    }
}

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.next.store(self.0.spans.len(), Relaxed);
    }
}
