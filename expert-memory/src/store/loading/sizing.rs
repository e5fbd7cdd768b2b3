//! How much of the device the cache takes at first.
//!
//! No figure for free VRAM can be trusted in advance: a runtime's may ignore other processes, and
//! an allocation may cost more than its size, and only once it is written. So the cache is sized
//! from the smaller figure, written, measured again, and shrunk by what is missing.

use std::collections::BTreeSet;

use hostpin_hal::Backend;

use crate::{
    Result,
    inventory::Inventory,
    ladder::fitting,
    store::memory::{NewSlot, Vram, deficit},
};

/// A figure that stops at zero hides how much is missing, so one pass may not be enough. Another
/// process that keeps growing must not keep us here.
const MAX_PASSES: usize = 16;

/// The device's memory while its size is being settled. No expert is in it yet.
pub(super) struct Sizer<'a> {
    backend: &'a dyn Backend,
    inventory: &'a Inventory,
    pub vram: Vram,
    pub slots: Vec<NewSlot>,
    pub budget: u64,
    pub shrunk_bytes: u64,
}

impl<'a> Sizer<'a> {
    /// Makes the rings.
    pub fn new(backend: &'a dyn Backend, inventory: &'a Inventory, vram: Vram) -> Result<Self> {
        let mut sizer =
            Self { backend, inventory, vram, slots: Vec::new(), budget: 0, shrunk_bytes: 0 };
        sizer.resize(0)?;
        Ok(sizer)
    }

    /// Makes the cache. Its coldest `lendable_bytes` lie together.
    pub fn fill_budget(&mut self, budget: u64, lendable_bytes: u64) -> Result<()> {
        let (classes, inventory) = (self.vram.classes(), self.inventory);
        let planned = self.vram.divide(budget, inventory.ranking());
        let (cached, _) = classes.split(&planned, inventory.ranking());
        let strides: Vec<usize> =
            cached.iter().map(|&it| classes.slot_bytes(classes.of(it))).collect();
        let kept = fitting(&strides, classes.bytes(&planned).saturating_sub(lendable_bytes));
        let mut lendable = vec![0; classes.len()];
        for &expert in &cached[kept..] {
            lendable[classes.of(expert)] += 1;
        }
        self.vram.set_lendable(lendable);
        self.resize(budget)
    }

    /// Gives back the measured deficit until `reserve` is free, and returns what is free then.
    pub fn keep_free(&mut self, reserve: u64) -> Result<u64> {
        let mut free = self.backend.free_vram()?.usable_bytes();
        for _ in 0..MAX_PASSES {
            let before = self.vram.cache_bytes();
            let Some(deficit) = deficit(free, reserve).filter(|_| before > 0) else { break };
            self.resize(before.saturating_sub(deficit))?;
            self.shrunk_bytes += before - self.vram.cache_bytes();
            free = self.backend.free_vram()?.usable_bytes();
        }
        Ok(free)
    }

    /// The experts as the slots now divide them.
    pub fn assignment(&self, allows_duplicates: bool) -> Assignment {
        let (classes, inventory) = (self.vram.classes(), self.inventory);
        let slots = self.vram.slots();
        let (cached, complement) = classes.split(&slots, inventory.ranking());
        let lendable = self.vram.lendable_slots();
        let others: Vec<usize> =
            slots.iter().zip(lendable).map(|(all, lendable)| all - lendable).collect();
        let (others, mut duplicates) = classes.split(&others, &cached);
        if classes.is_mirrored() {
            duplicates.extend(others.into_iter().rev());
        }
        duplicates.retain(|_| allows_duplicates);
        Assignment { slots, cached, complement, duplicates }
    }

    /// Holds as many slots as fit `budget` and as the driver grants.
    fn resize(&mut self, budget: u64) -> Result<()> {
        let targets = self.vram.divide(budget, self.inventory.ranking());
        let (surplus, _) = self.vram.surplus(&targets, &BTreeSet::new());
        self.slots.retain(|slot| !surplus.contains(&slot.id));
        self.vram.remove(&surplus);
        self.vram.grow(&targets, budget, &mut self.slots)?;
        self.budget = if self.vram.slots() == targets { budget } else { self.vram.cache_bytes() };
        Ok(())
    }
}

/// Which experts start in the cache.
pub(super) struct Assignment {
    /// By class.
    pub slots: Vec<usize>,
    /// Hottest first, like the complement.
    pub cached: Vec<usize>,
    pub complement: Vec<usize>,
    /// The cached experts that are to be in RAM too, in the order in which they need it.
    pub duplicates: Vec<usize>,
}
