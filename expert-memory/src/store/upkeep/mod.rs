//! The work between an engine's requests: swaps, loans, and changes of the cache's size.
//!
//! The size changes on request, to keep the reserve free, to follow the use of each class, and for the
//! pages of elastic ranges.

mod eviction;
mod ranges;
mod rebuild;
mod swaps;

use std::{
    collections::BTreeSet,
    mem,
    ops::Range,
    sync::{Arc, Weak},
    time::Duration,
};

use hostpin_hal::DeviceKind;

pub(super) use self::{
    ranges::DroppedRange,
    swaps::{Swapper, WriteBacks},
};
use self::{ranges::Promises, swaps::Withdrawn};
use super::{
    memory::{BankShape, CellSupply, Vram, cache_room, deficit, room},
    placement::SlotId,
    transfer::Engine,
};
use crate::{Busy, Error, Result, Tier, WarningKind, warning::human};

/// How long another thread's leases may take to leave the slots that are to go.
const LEASE_TIMEOUT: Duration = Duration::from_millis(100);
/// Dividing the cache anew takes RAM for the class that loses slots. So the cache must then hold this
/// much more of what is used.
const LARGE_GAIN: f64 = 1.25;
/// The gain that is enough where a class has less than half of its share.
const SMALL_GAIN: f64 = 1.02;
/// Tokens after which VRAM that the driver did not give back is asked for again.
const RETRY_TOKENS: u32 = 64;

/// It is behind a lock, whose holder alone reclaims cells, lends slots or resizes the cache.
pub(super) struct Upkeep {
    vram: Vram,
    cells: CellSupply,
    pub swapper: Swapper,
    engine: Arc<Engine>,
    /// The loan that the engine has, if it has one.
    loan: Weak<Lent>,
    /// The most that the engine lets the cache and the ranges take.
    ceiling: u64,
    promises: Promises,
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

impl Upkeep {
    pub fn new(engine: Arc<Engine>, swapper: Swapper, vram: Vram, cells: CellSupply) -> Self {
        Self {
            ceiling: cells.config().vram_budget.unwrap_or(u64::MAX),
            vram,
            cells,
            swapper,
            engine,
            loan: Weak::new(),
            promises: Promises::default(),
            long_leased: BTreeSet::new(),
            may_rebalance: true,
            retry_in: 0,
        }
    }

    pub fn end_token(&mut self, write_backs: WriteBacks) -> Result<()> {
        self.refit_if_due()?;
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

    /// The VRAM of the slots that lie together for loans.
    pub fn lendable_bytes(&self) -> u64 {
        self.engine.classes.bytes(&self.vram.lendable_slots())
    }

    /// The addresses that a loan of just those slots gets.
    pub fn lendable_ranges(&self) -> Vec<Range<u64>> {
        self.vram.slots_to_lend(self.lendable_bytes()).1
    }

    pub fn cache_bytes(&self) -> u64 {
        self.vram.cache_bytes()
    }

    /// The VRAM that is free beyond the reserve.
    pub fn spare_bytes(&self) -> Result<u64> {
        cache_room(&self.engine.backend, self.cells.config(), self.cells.left())
    }

    /// The VRAM that the cache could have now.
    fn holdings(&self) -> Result<u64> {
        Ok(self.vram.cache_bytes() + self.promises.ballast_bytes() + self.spare_bytes()?)
    }

    /// Makes the cache as large as `bytes` and the reserve allow, and returns its size.
    pub fn resize(&mut self, bytes: u64) -> Result<u64> {
        let old_ceiling = mem::replace(&mut self.ceiling, bytes);
        let old_bytes = self.vram.cache_bytes();
        self.resize_to_ceiling().inspect_err(|error| {
            // A ceiling below the cache's size would shrink it later, with no RAM set aside for that.
            self.ceiling = match error {
                Error::Busy(Busy::Promised) => old_ceiling.min(self.least_ceiling()),
                _ if self.vram.cache_bytes() > old_bytes => bytes,
                _ => old_ceiling,
            };
        })
    }

    fn resize_to_ceiling(&mut self) -> Result<u64> {
        let before = self.vram.cache_bytes();
        self.resize_to(self.allowance().min(self.holdings()?))?;
        // Memory can cost more than its size, and only once it is written.
        if self.vram.cache_bytes() > before
            && self.engine.backend.info().kind == DeviceKind::Discrete
            && let Some(deficit) = self.deficit(self.engine.backend.free_vram()?.usable_bytes())
        {
            self.resize_to(self.vram.cache_bytes().saturating_sub(deficit).max(before))?;
        }
        let now = self.vram.cache_bytes();
        if now <= self.allowance() { Ok(now) } else { Err(self.why_not_smaller()) }
    }

    /// The cache keeps what is promised to ranges, whatever the `budget`.
    pub fn resize_to(&mut self, budget: u64) -> Result<()> {
        let (old_budget, old_bytes) = (self.vram.budget, self.vram.cache_bytes());
        self.vram.budget = budget.max(self.least_budget());
        self.free_ballast();
        let is_complete = self
            .set_ram_aside_for_ranges()
            .and_then(|()| self.rebuild(LEASE_TIMEOUT, self.slowest_allowed()));
        if !matches!(is_complete, Ok(true)) {
            let bytes = self.vram.cache_bytes();
            // The RAM for ranges was set aside for the old budget, which may be more than the cache.
            self.vram.budget = if bytes == old_bytes { old_budget } else { bytes };
        }
        self.hold_promises();
        self.may_rebalance = true;
        is_complete.map(drop)
    }

    fn is_integrated(&self) -> bool {
        self.engine.backend.info().kind == DeviceKind::Integrated
    }

    fn why_not_smaller(&self) -> Error {
        match self.vram.cache_bytes() {
            now if now <= self.least_budget() => Busy::Promised.into(),
            _ if self.vram.allocator().has_plain_banks() => Busy::BankInUse.into(),
            _ => Busy::SlotsLeased.into(),
        }
    }

    /// The slowest memory that the engine lets an expert go to.
    fn slowest_allowed(&self) -> Tier {
        if self.cells.config().require_pinned { Tier::Pinned } else { Tier::File }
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
        let mut message = "Something else needs VRAM, and the cache cannot shrink.".into();
        let mut remedy = "That part is kept for the engine's context. A shorter one leaves more.";
        if before > self.least_budget() {
            self.resize_to(before.saturating_sub(deficit))?;
            remedy = "The engine is still using that part. It shrinks once the engine's leases \
                      and loan end.";
        }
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
        let wanted = self.allowance().min(self.engine.classes.max_bytes());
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
        self.hold_promises();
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
}
