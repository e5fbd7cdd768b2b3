//! The VRAM of elastic ranges, which comes from the cache and returns to it.
//!
//! The store holds all the VRAM that it has promised, so that no other program takes it: in the cache
//! as far as there are experts, and as *ballast* beyond that.
//!
//! A page is freed and allocated anew when it changes hands. CUDA maps an allocation only whole, and
//! a mapping costs the same whatever its length. So to hand pages over as they are, the cache would
//! have to be made of the smallest ones, and a commit would take four times as long.

use std::iter;

use hostpin_hal::{DeviceBuffer, Hold};

use super::Upkeep;
use crate::{
    Busy, Error, Result, WarningKind,
    store::{
        memory::{Footprint, RangePages, RangeSize, SLACK},
        transfer::Priority,
    },
    warning::human,
};

/// Ballast is freed in pieces of this size.
const BALLAST_PIECE: u64 = 64 << 20;

/// The sums over all ranges.
#[derive(Default)]
pub(super) struct Promises {
    pub reserved: u64,
    /// The part of that which has VRAM.
    pub committed: u64,
    /// The part of `reserved` whose VRAM came from the engine, and so is outside the cache's ceiling.
    pub brought: u64,
    /// The RAM of offloaded pages.
    pub offloaded: u64,
    ballast: Vec<DeviceBuffer>,
    /// These still count in the sums, until their pages are freed.
    dropped: Vec<DroppedRange>,
    /// The layer buffers of dropped streams, each with the bytes by which the cache shrank for them.
    dropped_buffers: Vec<(Hold, u64)>,
    /// The cache's size and its budget have parted, at a time when the cache could not follow.
    is_refit_due: bool,
}

pub(in crate::store) struct DroppedRange {
    /// Frees the pages when the engine's work on them is over.
    pub pages: Hold,
    pub bytes: u64,
    pub footprint: Footprint,
    pub is_brought: bool,
}

impl Promises {
    fn uncommitted(&self) -> u64 {
        self.reserved - self.committed
    }

    pub fn ballast_bytes(&self) -> u64 {
        self.ballast.iter().map(|piece| piece.len() as u64).sum()
    }
}

impl Upkeep {
    /// Promises a new range VRAM of the cache, and sets RAM aside for the experts that it would evict.
    pub fn reserve(&mut self, size: RangeSize) -> Result<RangePages> {
        let most = self.holdings()?.min(self.allowance());
        let room = most.saturating_sub(self.working_set() + self.promises.uncommitted());
        if size.bytes > room {
            return Err(Error::NoRoom(format!(
                "a range of {} does not fit: VRAM has {} beside the other ranges and the smallest cache",
                human(size.bytes),
                human(room)
            )));
        }
        if !size.is_mapped {
            return self.allocate_whole(size);
        }
        let promised = self.promises.uncommitted() + size.bytes;
        self.set_ram_aside(self.vram.budget.min(most).saturating_sub(promised))?;
        let pages = self.new_pages(size)?;
        self.promises.reserved += size.bytes;
        self.refit_or_warn()?;
        Ok(pages)
    }

    /// Promises a new range the VRAM that `free` gives up, which the cache has meanwhile. The answer is
    /// an error only if `free` was not called.
    pub fn reserve_in_place_of(
        &mut self,
        size: RangeSize,
        free: impl FnOnce(),
    ) -> Result<RangePages> {
        if !size.is_mapped {
            return Err(hostpin_hal::Error::Unsupported("mapping device pages").into());
        }
        let pages = self.new_pages(size)?;
        free();
        self.promises.reserved += size.bytes;
        self.promises.brought += size.bytes;
        self.vram.budget = self.vram.budget.saturating_add(size.bytes);
        // A device that is lost fails the next call.
        let _ = self.refit_or_warn();
        Ok(pages)
    }

    /// Shrinks the cache, and commits the pages with these `numbers`.
    pub fn commit(&mut self, pages: &mut RangePages, numbers: &[usize]) -> Result<()> {
        if !pages.is_mapped() {
            return pages.commit(numbers);
        }
        let (bytes, mut charged) = (pages.vram_for(numbers), pages.footprint());
        let affordable = self.affordable_budget(self.holdings()?);
        self.promises.committed += bytes;
        charged.vram_bytes += bytes;
        let budget = affordable.saturating_sub(bytes).max(self.least_budget());
        self.vram.budget = budget;
        let outcome = self.commit_beside_cache(pages, numbers);

        self.vram.budget = budget;
        pages.undo_commit(numbers);
        self.note_change(charged, pages.footprint());
        outcome.and(self.refit_or_warn())
    }

    /// Frees the pages with these `numbers`, which no work uses, and grows the cache.
    pub fn release(&mut self, pages: &mut RangePages, numbers: &[usize]) -> Result<()> {
        self.give_up(pages, |_, pages| {
            pages.release(numbers);
            Ok(())
        })
    }

    /// The same for committed pages whose contents go to RAM, as far as the RAM budget has room.
    pub fn offload(&mut self, pages: &mut RangePages, numbers: &[usize]) -> Result<()> {
        self.give_up(pages, |upkeep, pages| {
            let mut room = upkeep.cells.room()? / pages.page_bytes() as u64;
            for &number in numbers {
                if room > 0 && pages.offload(number, upkeep.cells.pageable(pages.page_bytes())?)? {
                    room -= 1;
                }
            }
            Ok(())
        })
    }

    /// Gives the cache the VRAM of a range: now, or else at the end of a token.
    pub fn end_range(&mut self, range: DroppedRange) -> Result<()> {
        self.promises.dropped.push(range);
        self.forget_freed_ranges();
        let is_between_steps = self.engine.state().check_between_steps().is_ok();
        if is_between_steps { self.refit_if_due() } else { Ok(()) }
    }

    /// Grows the cache by `bytes` at the end of a token, once the hold on layer `buffers` has passed.
    pub fn regrow_later(&mut self, buffers: Hold, bytes: u64) {
        self.promises.dropped_buffers.push((buffers, bytes));
    }

    pub(super) fn refit_if_due(&mut self) -> Result<()> {
        self.forget_freed_ranges();
        self.forget_freed_buffers();
        if self.promises.is_refit_due { self.refit_or_warn() } else { Ok(()) }
    }

    /// Takes the RAM that the experts would need if a cache of its budget gave every range its pages.
    pub(super) fn set_ram_aside_for_ranges(&mut self) -> Result<()> {
        if self.promises.reserved == 0 {
            return Ok(());
        }
        self.set_ram_aside(self.vram.budget.saturating_sub(self.promises.uncommitted()))
    }

    /// The most that the engine lets the cache take, beside the ranges as they are.
    pub fn allowance(&self) -> u64 {
        self.ceiling.saturating_add(self.promises.brought).saturating_sub(self.promises.committed)
    }

    /// The smallest cache that can give every range all of its pages.
    pub(super) fn least_budget(&self) -> u64 {
        match self.promises.uncommitted() {
            0 if self.promises.reserved == 0 => 0,
            0 => self.lendable_bytes(),
            uncommitted => self.working_set() + uncommitted,
        }
    }

    /// The ceiling whose [`allowance`](Self::allowance) is the [`least_budget`](Self::least_budget).
    pub(super) fn least_ceiling(&self) -> u64 {
        (self.least_budget() + self.promises.committed).saturating_sub(self.promises.brought)
    }

    /// Frees the ballast that a cache of its budget would not need.
    pub(super) fn free_ballast(&mut self) {
        let cache_bytes = self.vram.budget.min(self.engine.classes.max_bytes());
        let needed = self.least_budget().saturating_sub(cache_bytes);
        while self.promises.ballast_bytes() > needed {
            self.promises.ballast.pop();
        }
        self.charge_ram_budget();
    }

    /// Takes as ballast what is promised and not in the cache.
    pub(super) fn hold_promises(&mut self) {
        self.vram.budget = self.vram.budget.max(self.least_budget());
        self.report_sizes();
        let needed = self.least_budget().saturating_sub(self.vram.cache_bytes());
        while let missing @ 1.. = needed.saturating_sub(self.promises.ballast_bytes()) {
            let len = missing.min(BALLAST_PIECE) as usize;
            match self.engine.queue(Priority::Fetch).allocate_zeroed(len) {
                Ok(piece) => self.promises.ballast.push(piece),
                Err(error) => {
                    let missing = human(missing);
                    let message = format!(
                        "{missing} of VRAM that is promised to the engine is not held: {error}."
                    );
                    let remedy = "Close other programs on this card.";
                    self.engine.updates.warn(WarningKind::VramShort, message, remedy);
                    break;
                }
            }
        }
        self.charge_ram_budget();
    }

    /// The part of the cache that no commit gets. A prompt may have borrowed the lendable slots when the
    /// engine commits.
    fn working_set(&self) -> u64 {
        self.lendable_bytes() + self.vram.allocator().rounding_bytes()
    }

    fn new_pages(&self, size: RangeSize) -> Result<RangePages> {
        RangePages::new(&self.engine.backend, self.engine.queue(Priority::Fetch).clone(), size)
    }

    /// A range that is an ordinary allocation.
    fn allocate_whole(&mut self, size: RangeSize) -> Result<RangePages> {
        let budget = self.vram.budget.min(self.holdings()?);
        self.promises.reserved += size.bytes;
        self.promises.committed += size.bytes;
        let smaller = budget.saturating_sub(size.bytes).max(self.least_budget());
        let allocated = match self.resize_to(smaller) {
            Ok(()) if self.vram.cache_bytes() > smaller => Err(self.why_not_smaller()),
            resized => resized.and_then(|()| self.new_pages(size)),
        };
        let pages = allocated.inspect_err(|_| {
            self.promises.reserved -= size.bytes;
            self.promises.committed -= size.bytes;
            let _ = self.resize_to(budget);
        })?;
        let message = format!(
            "This driver maps no pages, so a range takes all of its {} from the start.",
            human(size.bytes)
        );
        let remedy = "The cache is smaller by that much. Reserve only what will be used.";
        self.engine.updates.warn(WarningKind::NotElastic, message, remedy);
        Ok(pages)
    }

    /// Where live leases keep the cache large, the pages come from the reserve until they end.
    fn commit_beside_cache(&mut self, pages: &mut RangePages, numbers: &[usize]) -> Result<()> {
        self.refit_cache_or_warn()?;
        loop {
            let refusal = match pages.commit(numbers) {
                Err(Error::Backend(error)) if error.is_refusal() => error,
                outcome => return outcome,
            };
            // Another program has taken what the cache gave up.
            let before = self.vram.cache_bytes();
            let smaller = before.saturating_sub(pages.vram_for(numbers));
            self.vram.budget = smaller.max(self.lendable_bytes()).min(self.vram.budget);
            let had_ballast = self.promises.ballast.pop().is_some();
            self.refit_cache_or_warn()?;
            if !had_ballast && self.vram.cache_bytes() >= before {
                let is_held = self.vram.cache_bytes() > self.vram.budget;
                return Err(if is_held { Busy::SlotsLeased.into() } else { refusal.into() });
            }
        }
    }

    fn give_up(
        &mut self,
        pages: &mut RangePages,
        unmap: impl FnOnce(&Self, &mut RangePages) -> Result<()>,
    ) -> Result<()> {
        let before = pages.footprint();
        let outcome = unmap(self, pages);
        self.note_change(before, pages.footprint());
        outcome.and(self.refit_if_due())
    }

    fn forget_freed_ranges(&mut self) {
        let is_freed = |range: &mut DroppedRange| range.pages.poll().unwrap_or(false);
        for range in Vec::from_iter(self.promises.dropped.extract_if(.., is_freed)) {
            self.promises.reserved -= range.bytes;
            self.note_change(range.footprint, Footprint::default());
            if range.is_brought {
                self.promises.brought -= range.bytes;
                self.vram.budget = self.vram.budget.saturating_sub(range.bytes);
            }
            self.promises.is_refit_due = true;
            self.engine.fences.drop_later(iter::once(range.pages));
        }
    }

    fn forget_freed_buffers(&mut self) {
        let is_freed = |(buffers, _): &mut (Hold, u64)| buffers.poll().unwrap_or(false);
        for (buffers, bytes) in self.promises.dropped_buffers.extract_if(.., is_freed) {
            self.vram.budget = self.vram.budget.saturating_add(bytes);
            self.promises.is_refit_due |= bytes > 0;
            self.engine.fences.drop_later(iter::once(buffers));
        }
    }

    /// Updates the sums for a range that has no more VRAM `now` than `before`. The cache's budget gets
    /// the difference.
    fn note_change(&mut self, before: Footprint, now: Footprint) {
        let freed = before.vram_bytes - now.vram_bytes;
        self.promises.committed -= freed;
        self.promises.offloaded = self.promises.offloaded + now.ram_bytes - before.ram_bytes;
        self.promises.is_refit_due |= freed > 0;
        self.vram.budget = self.vram.budget.saturating_add(freed);
        self.charge_ram_budget();
        self.report_sizes();
    }

    fn charge_ram_budget(&mut self) {
        let vram_bytes = self.promises.committed + self.promises.ballast_bytes();
        self.cells.set_ranges(Footprint { vram_bytes, ram_bytes: self.promises.offloaded });
    }

    /// The cache's budget, as far as the engine and its `holdings` allow.
    fn affordable_budget(&self, holdings: u64) -> u64 {
        self.vram.budget.min(self.allowance()).min(holdings.saturating_add(SLACK))
    }

    /// Gives the cache the size that the ranges leave, and holds the rest of their VRAM.
    fn refit_or_warn(&mut self) -> Result<()> {
        let affordable = self.affordable_budget(self.holdings().unwrap_or(u64::MAX));
        self.vram.budget = affordable.max(self.least_budget());
        let outcome = self.refit_cache_or_warn();
        self.hold_promises();
        outcome
    }

    /// A cache that cannot follow makes no range wrong, unless the device is lost.
    fn refit_cache_or_warn(&mut self) -> Result<()> {
        self.free_ballast();
        let outcome = self.refit();
        self.promises.is_refit_due = outcome.is_err() || self.vram.cache_bytes() > self.vram.budget;
        match outcome {
            Err(error) if !error.is_device_lost() => {
                let message = format!("The cache could not follow the engine's ranges: {error}.");
                self.engine.updates.warn(WarningKind::NotAdapting, message, "It keeps trying.");
                Ok(())
            }
            outcome => outcome,
        }
    }
}
