//! Changing the cache's slots while it serves.

use std::{collections::BTreeSet, time::Duration};

use hostpin_hal::HostMemory;

use super::{Upkeep, WriteBacks, swaps::Withdrawn};
use crate::{
    Error, Result, Tier, WarningKind,
    store::{
        placement::{CellId, Passed, SlotId},
        transfer::forbidden_io_uring,
        updates::Sizes,
    },
    warning::{experts_are, human},
};

/// A round that brings the hottest back has at most this many swaps, which keeps its lists short.
const SWAPS_PER_ROUND: usize = 1024;

/// What one [rebuild](Upkeep::rebuild) aims at, and the experts that it has on their way.
struct Plan {
    /// The slots that each class is to have.
    targets: Vec<usize>,
    hottest_first: Vec<usize>,
    /// How long to wait for live leases. With no time at all, dropped ones are not waited for either.
    timeout: Duration,
    /// An expert that leaves the cache must have this tier or better. If not, nothing is changed,
    /// and the answer is [`Error::NotPinned`].
    slowest: Tier,
    /// The experts that stay cached although their extent goes.
    moved: Vec<usize>,
    /// Ordinary RAM that holds some of the moved experts meanwhile.
    spill_buffers: Vec<CellId>,
}

impl Upkeep {
    /// Gives the cache the slots that its budget calls for, while it serves. False if leases or the
    /// driver kept it from that.
    ///
    /// The extents that must go are written back, withdrawn and freed first, since another program
    /// may be waiting for their VRAM. Then the missing slots are made, and swaps bring the hottest
    /// experts back.
    pub(super) fn rebuild(&mut self, timeout: Duration, slowest: Tier) -> Result<bool> {
        let engine = self.engine.clone();
        let ranking = engine.inventory.ranking();
        let on_file_before = engine.state().placement().left_on_file(ranking);
        let hottest_first = engine.state().placement().hottest_first(ranking);
        let targets = self.vram.divide(&hottest_first);
        let (moved, spill_buffers) = (Vec::new(), Vec::new());
        let mut plan = Plan { targets, hottest_first, timeout, slowest, moved, spill_buffers };

        let replaced = self.replace_slots(&mut plan);
        self.cells.set_cache_bytes(self.vram.cache_bytes());
        // A spill buffer that an expert still needs is a cell like any other from now on.
        let unneeded = engine.state().remove_spare_cells(plan.spill_buffers);
        for spill_buffer in unneeded {
            self.cells.give_back(spill_buffer);
        }
        let finished = match replaced {
            Ok(true) => self.bring_back_hottest(),
            unchanged => unchanged.map(drop),
        };
        self.report_sizes();
        let on_file = engine.state().placement().left_on_file(ranking);
        if on_file > on_file_before {
            self.warn_of_disk(on_file - on_file_before, on_file_before == 0);
        }
        if let Some((message, remedy)) = self.vram.allocator().fill_empty_slots()? {
            engine.updates.warn(WarningKind::VramShort, message, remedy);
        }
        finished.map(|()| self.vram.slots() == plan.targets)
    }

    /// Makes slots towards `targets` for the first `candidates`. False if the driver refused some.
    pub(super) fn grow(&mut self, targets: &[usize], candidates: &[usize]) -> Result<bool> {
        let is_granted = self.vram.grow(targets);
        self.engine.state().add_slots(self.vram.take_new_slots(), candidates);
        self.report_sizes();
        is_granted
    }

    /// Frees slots, makes others and fills those. True if there were any of either.
    fn replace_slots(&mut self, plan: &mut Plan) -> Result<bool> {
        let (before, ring_before) = (self.vram.slots(), self.vram.ring_slots());
        let least = self.engine.classes.bytes(&plan.targets).min(self.vram.cache_bytes());
        self.cells.set_cache_bytes(least);
        let has_shrunk = self.shrink(plan)?;
        let is_granted =
            self.grow(&plan.targets, &[&plan.moved[..], &plan.hottest_first].concat())?;

        let (slots, ring) = (self.vram.slots(), self.vram.ring_slots());
        let has_lost = (0..slots.len()).any(|it| slots[it] < before[it].min(plan.targets[it]));
        if !is_granted && (has_lost || ring < ring_before) {
            let (now, least) = (human(self.vram.cache_bytes()), human(least));
            let message = format!(
                "Something took VRAM while the cache was being resized. The cache has {now} of \
                 {least}, and there is room for {ring} uncached experts at a time."
            );
            let remedy = "Close other programs on this card.";
            self.engine.updates.warn(WarningKind::VramShort, message, remedy);
        }
        if !has_shrunk && slots == before {
            return Ok(false);
        }
        self.swapper.fill_all().map(|()| true)
    }

    /// Frees the extents that keep a class above its target, as far as leases allow. True if it did.
    fn shrink(&mut self, plan: &mut Plan) -> Result<bool> {
        let mut blocked = self.blocked_slots(plan.timeout)?;
        loop {
            let (surplus, kept) = self.vram.surplus(&plan.targets, &blocked);
            if surplus.is_empty() {
                return Ok(false);
            }
            let remade = plan.targets.iter().zip(kept).map(|(all, kept)| all.saturating_sub(kept));
            let occupants = self.occupants(&surplus, &plan.hottest_first)?;
            let (staying, evicted) = self.engine.classes.split(&Vec::from_iter(remade), &occupants);
            plan.moved = staying;
            if !self.engine.state().is_in_place() {
                self.add_cells(&plan.targets, &evicted, plan.slowest)?;
                self.write_back_occupants(&evicted, plan)?;
            }

            match self.swapper.withdraw(&surplus, plan.timeout)? {
                Withdrawn::All(withdrawal) => {
                    self.vram.remove(&surplus);
                    let memory = self.engine.state().remove_slots(withdrawal);
                    drop(memory);
                    return Ok(true);
                }
                Withdrawn::Leased(slots) => {
                    self.long_leased.extend(&slots);
                    blocked.extend(slots);
                }
            }
        }
    }

    /// The slots that are not worth withdrawing, because that would only make their experts misses
    /// for a while.
    fn blocked_slots(&mut self, timeout: Duration) -> Result<BTreeSet<SlotId>> {
        if timeout.is_zero() {
            let state = self.engine.state();
            let has_users = |&slot: &SlotId| state.placement().has_users(slot);
            return Ok(self.vram.cache_slots().filter(has_users).collect());
        }
        let was_leased = |slot: SlotId| self.long_leased.contains(&slot);
        self.engine.fences.wait_for(|passed| passed.slot().is_some_and(was_leased))?;
        let state = self.engine.state();
        self.long_leased.retain(|&slot| state.placement().has_users(slot));
        Ok(self.long_leased.clone())
    }

    /// The experts in `slots`, in the order of `hottest_first`, once all have arrived.
    fn occupants(&self, slots: &BTreeSet<SlotId>, hottest_first: &[usize]) -> Result<Vec<usize>> {
        let arrives_there =
            |it: &Passed| matches!(it, Passed::Arrived(slot) if slots.contains(slot));
        self.engine.fences.wait_for(arrives_there)?;
        let state = self.engine.state();
        let all =
            BTreeSet::from_iter(slots.iter().filter_map(|&it| state.placement().occupant(it)));
        Ok(hottest_first.iter().copied().filter(|expert| all.contains(expert)).collect())
    }

    /// The `evicted` experts get spare cells first. The `moved` ones get the rest, or spill buffers,
    /// and otherwise come back from the source.
    fn write_back_occupants(&mut self, evicted: &[usize], plan: &mut Plan) -> Result<()> {
        let all = [evicted, &plan.moved].concat();
        self.write_back(&all)?;
        for &expert in &plan.moved {
            if self.engine.state().placement().host_tier(expert) != Tier::File {
                continue;
            }
            let class = self.engine.classes.of(expert);
            let size = self.engine.classes.cell_size(class);
            let Some(cell) = self.cells.take_spill_buffer(size)? else { break };
            plan.spill_buffers.push(self.engine.state().add_cell(class, cell, None));
        }
        self.write_back(&all)
    }

    fn write_back(&self, experts: &[usize]) -> Result<()> {
        let (classes, mut state) = (&self.engine.classes, self.engine.state());
        let mut write_backs = Vec::new();
        for class in 0..classes.len() {
            let of_class =
                Vec::from_iter(experts.iter().copied().filter(|&it| classes.of(it) == class));
            write_backs.extend(state.placement_mut().write_back_evicted(class, &of_class));
        }
        drop(state);
        self.engine.write_back(&write_backs, None)
    }

    /// Adds the cells that each class lacks for the `evicted` experts and for the standby of its
    /// `slots`, unless those cells are not all of the tier `slowest` or better.
    fn add_cells(&mut self, slots: &[usize], evicted: &[usize], slowest: Tier) -> Result<()> {
        let classes = &self.engine.classes;
        let missing = |class: usize| {
            let state = self.engine.state();
            let evicted = evicted.iter().filter(|&&expert| classes.of(expert) == class).count();
            let wanted = evicted + classes.standby_cells(class, slots[class]);
            let spare = state.placement().spare_cells(class, |_| true);
            wanted.min(state.placement().unmirrored_slots(class)).saturating_sub(spare)
        };
        let cells =
            self.cells.take(classes, &Vec::from_iter((0..slots.len()).map(missing)), slowest)?;

        let unpinned = cells.iter().filter(|(_, cell)| cell.memory() != HostMemory::Pinned);
        if let bytes @ 1.. = unpinned.map(|(_, cell)| cell.len()).sum::<usize>() {
            let bytes = human(bytes);
            let message = format!(
                "Experts that left VRAM went to {bytes} of ordinary RAM, from which copies are slower."
            );
            let remedy = &self.engine.backend.policy().remedy;
            self.engine.updates.warn(WarningKind::PinRefused, message, remedy);
        }
        let mut state = self.engine.state();
        for (class, cell) in cells {
            state.add_cell(class, cell, None);
        }
        Ok(())
    }

    /// Swaps until no expert outside is hotter than one of its class inside.
    fn bring_back_hottest(&mut self) -> Result<()> {
        let slots = self.vram.slots();
        if !self.engine.state().is_in_place() {
            // A standby is of use only in pinned RAM. Without more, the cache adapts less quickly.
            match self.add_cells(&slots, &[], Tier::Pinned) {
                Err(Error::NotPinned(cause)) => tracing::debug!(cause, "the standby did not grow"),
                added => added?,
            }
        }
        self.engine.state().keep_standby_cells(&slots);
        let is_fixed = self.engine.state().placement().policy().per_round == 0;
        let mut left = if is_fixed { 0 } else { slots.iter().sum() };
        while left > 0 {
            let swaps =
                self.swapper.begin_swaps(0.0, left.min(SWAPS_PER_ROUND), WriteBacks::Now)?;
            self.swapper.fill_all()?;
            left = if swaps == 0 { 0 } else { left - swaps };
        }
        self.engine.demote()
    }

    fn report_sizes(&self) {
        let (cache_bytes, segments) = (self.vram.cache_bytes(), self.vram.segments());
        self.engine.updates.set_sizes(Sizes {
            cache_bytes,
            segments,
            ring_slots: self.vram.ring_slots(),
            added_ram: self.cells.taken(),
        });
    }

    fn warn_of_disk(&self, experts: usize, are_first: bool) {
        let experts_are = experts_are(experts);
        let message = format!(
            "{experts_are} now read from disk, because RAM has no room for what left the cache."
        );
        self.engine.updates.warn(
            WarningKind::OnFile,
            message,
            "Free some RAM, or raise the RAM budget.",
        );
        if are_first && let Some((message, remedy)) = forbidden_io_uring(&self.engine.inventory) {
            self.engine.updates.warn(WarningKind::NoIoUring, message, remedy);
        }
    }
}
