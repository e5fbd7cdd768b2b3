//! The work between an engine's requests: swaps, loans, and changes of the cache's size.
//!
//! The size changes on request, to keep the reserve free, and to follow the use of each class.

mod swaps;

use std::{
    collections::BTreeSet,
    ops::Range,
    sync::{Arc, Weak},
    time::Duration,
};

use hostpin_hal::{DeviceKind, HostMemory};

use self::swaps::Withdrawn;
pub(super) use self::swaps::{Swapper, WriteBacks};
use super::{
    memory::{BankShape, CellSupply, Vram, cache_room, deficit, room},
    placement::{CellId, Passed, SlotId},
    transfer::{Engine, forbidden_io_uring},
    updates::Sizes,
};
use crate::{
    Busy, Error, Result, Tier, WarningKind,
    warning::{experts_are, human},
};

/// How long another thread's leases may take to leave the slots that are to go.
const LEASE_TIMEOUT: Duration = Duration::from_millis(100);
/// Dividing the cache anew takes RAM for the class that loses slots. So the cache must then hold this
/// much more of what is used.
const LARGE_GAIN: f64 = 1.25;
/// The gain that is enough where a class has less than half of its share.
const SMALL_GAIN: f64 = 1.02;
/// Tokens after which VRAM that the driver did not give back is asked for again.
const RETRY_TOKENS: u32 = 64;
/// A round that brings the hottest back has at most this many swaps, which keeps its lists short.
const SWAPS_PER_ROUND: usize = 1024;

/// It is behind a lock, whose holder alone reclaims cells, lends slots or resizes the cache.
pub(super) struct Upkeep {
    vram: Vram,
    cells: CellSupply,
    pub swapper: Swapper,
    engine: Arc<Engine>,
    /// The loan that the engine has, if it has one.
    loan: Weak<Lent>,
    /// The most that the engine lets the cache take.
    ceiling: u64,
    /// Slots whose leases outlasted an attempt to free them.
    long_leased: BTreeSet<SlotId>,
    /// False from when RAM has been too short to divide the cache anew until its size changes.
    may_rebalance: bool,
    /// Tokens until a rebalancing that lost VRAM is tried again, or zero.
    retry_in: u32,
}

/// The slots of a loan and their addresses. No other loan is made while this value lives.
pub(super) struct Lent {
    pub slots: Vec<SlotId>,
    pub ranges: Vec<Range<u64>>,
}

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
    pub fn new(engine: Arc<Engine>, swapper: Swapper, vram: Vram, cells: CellSupply) -> Self {
        Self {
            ceiling: cells.config().vram_budget.unwrap_or(u64::MAX),
            vram,
            cells,
            swapper,
            engine,
            loan: Weak::new(),
            long_leased: BTreeSet::new(),
            may_rebalance: true,
            retry_in: 0,
        }
    }

    pub fn end_token(&mut self, write_backs: WriteBacks) -> Result<()> {
        self.swapper.end_token(write_backs)?;
        self.rebalance()
    }

    /// A handle on a class's bank. A plain bank does not move while the handle lives.
    pub fn bank(&mut self, class: usize) -> Result<Arc<BankShape>> {
        self.restore_rings()?;
        Ok(self.vram.allocator().bank(class).clone())
    }

    /// Makes the rings that plain banks gave up when they were to move.
    pub fn restore_rings(&mut self) -> Result<()> {
        if !self.vram.allocator().has_plain_banks() || self.vram.ring_slots() > 0 {
            return Ok(());
        }
        let no_slots = vec![0; self.engine.classes.len()];
        self.grow(&no_slots, &[])?;
        if self.vram.ring_slots() > 0 { Ok(()) } else { Err(Busy::BankMoving.into()) }
    }

    /// Makes the borrower the user of at least `bytes` of slots.
    pub fn lend(&mut self, bytes: u64) -> Result<Arc<Lent>> {
        let all = self.vram.cache_bytes();
        if bytes == 0 || bytes > all {
            let (bytes, all) = (human(bytes), human(all));
            return Err(Error::Invalid(format!("a cache of {all} cannot lend {bytes}")));
        } else if self.loan.strong_count() > 0 {
            return Err(Busy::Loan.into());
        }
        // A swap that fails is no reason to refuse. What bears on these slots is met again below.
        if let Err(error) = self.swapper.settle() {
            tracing::debug!(%error, "not every swap was finished before a loan");
        }
        let (slots, ranges) = self.vram.slots_to_lend(bytes);
        let Withdrawn::All(withdrawal) = self.swapper.withdraw(&slots, Duration::ZERO)? else {
            return Err(Busy::SlotsLeased.into());
        };
        let mut state = self.engine.state();
        let placement = state.placement_mut();
        let mut occupants = slots.iter().filter_map(|&slot| placement.occupant(slot));
        let sends_to_file = occupants.any(|expert| placement.host_tier(expert) == Tier::File);
        let slots = placement.lend(withdrawal);
        drop(state);
        if sends_to_file {
            let message = "The engine borrowed VRAM from experts that have no copy in RAM, so they \
                           are read from disk until they are back.";
            let remedy = "Make that much of the cache lendable, or mirror all of it in RAM.";
            self.engine.updates.warn(WarningKind::OnFile, message.into(), remedy);
        }
        let lent = Arc::new(Lent { slots, ranges });
        self.loan = Arc::downgrade(&lent);
        Ok(lent)
    }

    // Choosing the cache's size

    /// Makes the cache as large as `bytes` and the reserve allow, and returns its size.
    pub fn resize(&mut self, bytes: u64) -> Result<u64> {
        self.ceiling = bytes;
        let before = self.vram.cache_bytes();
        let spare = cache_room(&self.engine.backend, self.cells.config(), self.cells.left())?;
        self.resize_to(bytes.min(before.saturating_add(spare)))?;
        // Memory can cost more than its size, and only once it is written.
        if self.vram.cache_bytes() > before
            && self.engine.backend.info().kind == DeviceKind::Discrete
            && let Some(deficit) = self.deficit(self.engine.backend.free_vram()?.usable_bytes())
        {
            self.resize_to(self.vram.cache_bytes().saturating_sub(deficit).max(before))?;
        }
        match self.vram.cache_bytes() {
            now if now <= bytes => Ok(now),
            _ if self.vram.allocator().has_plain_banks() => Err(Busy::BankInUse.into()),
            _ => Err(Busy::SlotsLeased.into()),
        }
    }

    pub fn resize_to(&mut self, budget: u64) -> Result<()> {
        let slowest = if self.cells.config().require_pinned { Tier::Pinned } else { Tier::File };
        self.vram.budget = budget;
        let is_complete = self.rebuild(LEASE_TIMEOUT, slowest);
        if !matches!(is_complete, Ok(true)) {
            self.vram.budget = self.vram.cache_bytes();
        }
        self.may_rebalance = true;
        is_complete.map(drop)
    }

    /// What the cache must give back for the reserve to be free, if anything.
    pub fn deficit(&self, free: u64) -> Option<u64> {
        deficit(free, self.cells.config().vram_reserve)
    }

    /// Shrinks the cache by `deficit`, for the sake of something else on the card.
    pub fn yield_vram(&mut self, deficit: u64) -> Result<()> {
        let before = self.vram.cache_bytes();
        if before == 0 {
            return Ok(());
        }
        self.resize_to(before.saturating_sub(deficit))?;
        let mut message = "Something else needs VRAM, and the cache cannot shrink.".into();
        let mut remedy = "The engine is still using that part. It shrinks once the engine's leases \
                          and loan end.";
        if self.vram.cache_bytes() < before {
            let (before, now) = (human(before), human(self.vram.cache_bytes()));
            message = format!(
                "The cache went from {before} to {now}, because something else needs VRAM."
            );
            remedy = "It grows again when VRAM is free.";
        }
        self.engine.updates.warn(WarningKind::VramShort, message, remedy);
        Ok(())
    }

    /// The budget that `free` VRAM allows, if that is at least `step` more or all that is wanted.
    pub fn larger_budget(&self, free: u64, step: u64) -> Option<u64> {
        let wanted = self.ceiling.min(self.engine.classes.max_bytes());
        let spare = room(free, self.cells.config().vram_reserve);
        let allowed = self.vram.cache_bytes().saturating_add(spare).min(wanted);
        let least = self.vram.budget.saturating_add(step).min(wanted);
        (self.vram.budget < wanted && allowed >= least).then_some(allowed)
    }

    /// Gives the classes other shares, if their use has moved far from the present ones. The engine
    /// did not ask for that, so it waits for no lease and puts no expert in slower memory than some
    /// are in already.
    fn rebalance(&mut self) -> Result<()> {
        let is_retry = self.retry_in == 1;
        self.retry_in = self.retry_in.saturating_sub(1);
        let is_due = self.engine.state().placement_mut().take_imbalance() && self.may_rebalance;
        let can_resize = !self.vram.allocator().has_plain_banks();
        if !(can_resize && (is_retry || is_due && self.is_worth_rebalancing())) {
            return Ok(());
        }
        let slowest = self.engine.state().placement().slowest(self.engine.inventory.ranking());
        let (vram_before, ram_before) = (self.vram.cache_bytes(), self.cells.taken());
        let is_complete = self.rebuild(Duration::ZERO, slowest);
        let remedy = "Give a profile of earlier use, so that each size starts with its share.";
        if let bytes @ 1.. = self.cells.taken().saturating_sub(ram_before) {
            let bytes = human(bytes);
            let message =
                format!("Moving VRAM between experts of different sizes took {bytes} more RAM.");
            self.engine.updates.warn(WarningKind::RamGrew, message, remedy);
        }
        if !matches!(is_complete, Ok(true)) && (is_retry || self.vram.cache_bytes() < vram_before) {
            self.retry_in = RETRY_TOKENS;
        }
        if let Err(Error::NotPinned(cause)) = &is_complete {
            self.may_rebalance = false;
            self.retry_in = 0;
            let message = format!("VRAM cannot move between experts of different sizes: {cause}.");
            self.engine.updates.warn(WarningKind::NoSpares, message, remedy);
            return Ok(());
        }
        is_complete.map(drop)
    }

    fn is_worth_rebalancing(&self) -> bool {
        let (inventory, state) = (&self.engine.inventory, self.engine.state());
        let hottest_first = state.placement().hottest_first(inventory.ranking());
        let bytes_used = |it| f64::from(state.placement().heat_of(it)) * inventory.size(it) as f64;
        let worth = |slots: &[usize]| -> f64 {
            let (cached, _) = self.engine.classes.split(slots, &hottest_first);
            cached.into_iter().map(bytes_used).sum()
        };
        let (held, due) = (self.vram.slots(), self.vram.divide(&hottest_first));
        let is_starving = held.iter().zip(&due).any(|(&held, &due)| 2 * held < due);
        worth(&due) > worth(&held) * if is_starving { SMALL_GAIN } else { LARGE_GAIN }
    }

    // Rebuilding

    /// Gives the cache the slots that its budget calls for, while it serves. False if leases or the
    /// driver kept it from that.
    ///
    /// The extents that must go are written back, withdrawn and freed first, since another program
    /// may be waiting for their VRAM. Then the missing slots are made, and swaps bring the hottest
    /// experts back.
    fn rebuild(&mut self, timeout: Duration, slowest: Tier) -> Result<bool> {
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
        finished.map(|()| self.vram.slots() == plan.targets)
    }

    /// Makes slots towards `targets` for the first `candidates`. False if the driver refused some.
    fn grow(&mut self, targets: &[usize], candidates: &[usize]) -> Result<bool> {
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
