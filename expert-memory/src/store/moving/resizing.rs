//! Changing the cache's size, and each class's share of it, while it serves.
//!
//! The extents that must go are written back, withdrawn and freed first, since another program may
//! be waiting for them. Then the missing slots are made, and swaps bring the hottest experts back.

use std::{collections::BTreeSet, time::Duration};

use hostpin_hal::{DeviceKind, HostMemory};

use super::Mover;
use crate::{
    Error, Result, Tier, WarningKind,
    pins::Ram,
    store::{
        cache::Cache,
        placement::{Passed, SlotId},
    },
    warning::{experts_are, human},
};

/// Aimed for beyond the reserve, so that a driver's small overheads need no second pass.
pub(in crate::store) const SLACK: u64 = 32 << 20;
/// How long another thread's leases may take to leave the slots that are to go.
const PATIENCE: Duration = Duration::from_millis(100);
/// A round that brings the hottest back has at most this many swaps, which keeps its lists short.
const SWAPS_PER_ROUND: usize = 1024;
/// The classes get other shares only if the cache then holds this much more of what is used.
const WORTH_REBALANCING: f64 = 1.02;

/// The VRAM that the cache may take, given what is `free` and must stay so.
pub(in crate::store) fn room(free: u64, reserve: u64) -> u64 {
    free.saturating_sub(reserve).saturating_sub(SLACK)
}

impl Mover {
    /// Makes the cache as large as `bytes` and the reserve allow, and returns its size.
    pub fn resize(&mut self, cache: &Cache, bytes: u64) -> Result<u64> {
        self.ceiling = bytes;
        let before = self.vram.cache_bytes();
        let budget = bytes.min(before.saturating_add(self.spare_room(cache)?));
        self.reshape(cache, budget, PATIENCE)?;
        let has_grown =
            self.vram.cache_bytes() > before && cache.backend.info().kind == DeviceKind::Discrete;
        if has_grown && let Some(deficit) = self.deficit(cache.backend.free_vram()?.usable_bytes())
        {
            // Memory can cost more than its size, and only once it is written.
            let budget = self.vram.cache_bytes().saturating_sub(deficit).max(before);
            self.reshape(cache, budget, PATIENCE)?;
        }
        match self.vram.cache_bytes() {
            now if now <= bytes => Ok(now),
            _ if self.vram.has_plain_banks() => Err(Error::Busy(
                "this driver cannot resize a bank in place, and a handle, a lease or a loan holds one",
            )),
            _ => Err(Error::Busy("a live lease or a loan holds slots that would have to go")),
        }
    }

    /// Gives the classes other shares, if their use has moved far from the present ones.
    pub(super) fn rebalance(&mut self, cache: &Cache) -> Result<()> {
        let is_due = cache.table.lock().placement.take_imbalance();
        if !is_due || self.vram.has_plain_banks() {
            return Ok(());
        }
        let ranked = cache.table.lock().placement.hottest_first(cache.inventory.ranking());
        let worth = |mut slots: Vec<usize>| -> f64 {
            let kept = ranked.iter().filter(|&&(expert, _)| {
                let left = &mut slots[cache.classes.of(expert)];
                left.checked_sub(1).map(|rest| *left = rest).is_some()
            });
            kept.map(|&(expert, count)| f64::from(count) * cache.inventory.size(expert) as f64)
                .sum()
        };
        let order: Vec<usize> = ranked.iter().map(|&(expert, _)| expert).collect();
        if worth(self.vram.divide(self.budget, &order))
            > WORTH_REBALANCING * worth(self.vram.slots())
        {
            self.reshape(cache, self.budget, Duration::ZERO)?;
        }
        Ok(())
    }

    /// Shrinks the cache by what the reserve lacks. False if it lacks nothing.
    pub(super) fn keep_reserve(&mut self, cache: &Cache, free: u64) -> Result<bool> {
        let Some(deficit) = self.deficit(free) else { return Ok(false) };
        let before = self.vram.cache_bytes();
        if before > 0 {
            self.reshape(cache, before.saturating_sub(deficit), PATIENCE)?;
        }
        if self.vram.cache_bytes() < before {
            let (before, now) = (human(before), human(self.vram.cache_bytes()));
            let message =
                format!("The cache went from {before} to {now}, to keep the reserve free.");
            cache.warn(WarningKind::VramShort, message, "It grows again when VRAM is free.");
        }
        Ok(true)
    }

    /// The budget that free VRAM allows, if that is at least `step` more or all that is wanted.
    pub(super) fn larger_budget(&self, cache: &Cache, free: u64, step: u64) -> Option<u64> {
        let wanted = self.ceiling.min(cache.classes.most_bytes());
        let spare = room(free, self.cells.config().vram_reserve);
        let allowed = self.vram.cache_bytes().saturating_add(spare).min(wanted);
        let is_worth_it =
            self.budget < wanted && allowed >= self.budget.saturating_add(step).min(wanted);
        is_worth_it.then_some(allowed)
    }

    pub(super) fn grow_to(&mut self, cache: &Cache, budget: u64) -> Result<()> {
        self.reshape(cache, budget, PATIENCE)
    }

    /// By how much the cache could grow.
    fn spare_room(&self, cache: &Cache) -> Result<u64> {
        let ram = || Ram::read(cache.backend.clone(), self.cells.config()).map(|ram| ram.room);
        let reserve = self.cells.config().vram_reserve;
        Ok(match cache.backend.info().kind {
            DeviceKind::Host => ram()?,
            DeviceKind::Integrated => ram()?.saturating_sub(reserve),
            _ => room(cache.backend.free_vram()?.usable_bytes(), reserve),
        })
    }

    /// What to give back for the reserve to be free.
    fn deficit(&self, free: u64) -> Option<u64> {
        let missing = self.cells.config().vram_reserve.saturating_sub(free);
        (missing > 0).then(|| missing.saturating_add(SLACK))
    }

    fn reshape(&mut self, cache: &Cache, budget: u64, patience: Duration) -> Result<()> {
        let ranked = cache.table.lock().placement.hottest_first(cache.inventory.ranking());
        let order: Vec<usize> = ranked.into_iter().map(|(expert, _)| expert).collect();
        let targets = self.vram.divide(budget, &order);
        let returning = self.shrink(cache, &targets, &order, patience)?;

        let mut made = Vec::new();
        let grown = self.vram.grow(&targets, budget, &mut made);
        if grown.is_err() {
            // A plain bank lost its ring with the rest, and serves nothing without one.
            let _ = self.vram.grow(&targets, 0, &mut made);
        }
        cache.add_slots(made, returning.into_iter().chain(order));
        let slots = self.vram.slots();
        self.budget = if slots == targets { budget } else { self.vram.cache_bytes() };
        cache.note_size(&self.vram);
        grown?;

        self.add_cells(cache, &slots, &vec![0; slots.len()])?;
        cache.keep_standby_cells(&slots);
        self.settle(cache)?;
        self.keep_hottest(cache, slots.iter().sum())
    }

    /// Frees the extents that keep a class above its target, as far as leases allow. Returns the
    /// experts that had to leave without a cell, and are to have the slots that are made anew.
    fn shrink(
        &mut self,
        cache: &Cache,
        targets: &[usize],
        hottest_first: &[usize],
        patience: Duration,
    ) -> Result<Vec<usize>> {
        let mut blocked = BTreeSet::new();
        if patience.is_zero() {
            let placement = &cache.table.lock().placement;
            let slots = self.vram.lending_order().map(|slot| slot.id);
            blocked.extend(slots.filter(|&slot| placement.has_users(slot)));
        }
        loop {
            let (surplus, kept) = self.vram.surplus(targets, &blocked);
            if surplus.is_empty() {
                return Ok(Vec::new());
            }
            let remade: Vec<usize> =
                targets.iter().zip(kept).map(|(all, kept)| all.saturating_sub(kept)).collect();
            let (returning, leaving) =
                cache.classes.split(&remade, &occupants(cache, &surplus, hottest_first)?);
            self.write_back_leavers(cache, targets, &leaving, &returning)?;
            let withdrawal = match cache.withdraw(surplus, patience)? {
                Ok(withdrawal) => withdrawal,
                Err(used) => {
                    blocked.extend(used);
                    continue;
                }
            };

            self.vram.remove(withdrawal.slots());
            let mut table = cache.table.lock();
            let memory: Vec<_> =
                withdrawal.slots().iter().map(|&it| table.handles.take_slot(it)).collect();
            table.placement.remove(withdrawal);
            let is_on_file = |&expert: &usize| table.placement.home(expert) == Tier::File;
            let on_file = leaving.into_iter().filter(is_on_file).count();
            let returning = returning.into_iter().filter(is_on_file).collect();
            drop(table);
            drop(memory);
            if on_file > 0 {
                let experts_are = experts_are(on_file);
                let message = format!(
                    "{experts_are} in the file, because RAM has no room for what left the cache."
                );
                cache.warn(WarningKind::OnFile, message, "Free some RAM, or raise the budget.");
            }
            return Ok(returning);
        }
    }

    /// Gets cells for those that are `leaving`. Those that are `returning` have what is left, and
    /// otherwise come back from the source.
    fn write_back_leavers(
        &mut self,
        cache: &Cache,
        targets: &[usize],
        leaving: &[usize],
        returning: &[usize],
    ) -> Result<()> {
        let mut leavers = vec![0; targets.len()];
        leaving.iter().for_each(|&expert| leavers[cache.classes.of(expert)] += 1);
        self.add_cells(cache, targets, &leavers)?;
        let mut write_backs = Vec::new();
        let mut table = cache.table.lock();
        for class in 0..targets.len() {
            let experts = leaving.iter().chain(returning).copied();
            let experts: Vec<usize> = experts.filter(|&it| cache.classes.of(it) == class).collect();
            write_backs.extend(table.placement.write_back_leavers(class, &experts));
        }
        drop(table);
        cache.write_back(&write_backs)
    }

    /// Adds the cells that each class lacks for its `leavers`, and for the standby of its `slots`.
    fn add_cells(&mut self, cache: &Cache, slots: &[usize], leavers: &[usize]) -> Result<()> {
        let missing = |class: usize| {
            let census = cache.table.lock().placement.census(class);
            let leavers = leavers[class].min(census.unmirrored);
            let standby =
                cache.classes.standby_cells(class, slots[class]).min(census.unmirrored - leavers);
            (leavers + standby).saturating_sub(census.spare_cells)
        };
        let wanted: Vec<usize> = (0..slots.len()).map(missing).collect();
        let cells = self.cells.take(&cache.backend, &cache.classes, &wanted)?;
        let bytes = |all: bool| -> u64 {
            let counted =
                cells.iter().filter(|(_, cell)| all || cell.memory() != HostMemory::Pinned);
            counted.map(|(_, cell)| cell.len() as u64).sum()
        };
        if bytes(false) > 0 {
            let (unpinned, all) = (human(bytes(false)), human(bytes(true)));
            let message = format!(
                "Of the {all} of RAM that a change of the cache took, {unpinned} is not pinned."
            );
            cache.warn(WarningKind::PinRefused, message, &cache.backend.policy().remedy);
        }
        cache.amendments.lock().added_ram += bytes(true);
        cache.add_free_cells(cells);
        Ok(())
    }

    /// Swaps until no expert outside is hotter than one of its class inside.
    fn keep_hottest(&mut self, cache: &Cache, slots: usize) -> Result<()> {
        let mut left = if cache.policy.per_round == 0 { 0 } else { slots };
        while left > 0 {
            let swaps = cache.begin_swaps(0.0, left.min(SWAPS_PER_ROUND))?;
            self.settle(cache)?;
            left = if swaps == 0 { 0 } else { left - swaps };
        }
        Ok(())
    }
}

/// The experts in `slots`, in the order of `hottest_first`, once those on their way have arrived.
fn occupants(
    cache: &Cache,
    slots: &BTreeSet<SlotId>,
    hottest_first: &[usize],
) -> Result<Vec<usize>> {
    cache
        .retirement
        .wait_for(|end| matches!(end, Passed::Arrived(slot) if slots.contains(slot)))?;
    let placement = &cache.table.lock().placement;
    let occupants: BTreeSet<usize> =
        slots.iter().filter_map(|&slot| placement.occupant(slot)).collect();
    Ok(hottest_first.iter().copied().filter(|expert| occupants.contains(expert)).collect())
}
