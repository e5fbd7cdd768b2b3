//! How much of the device the cache takes at first.
//!
//! No figure for free VRAM can be trusted in advance: a runtime's may ignore other processes, and
//! an allocation may cost more than its size, and only once it is written. So the cache is sized
//! from the smaller figure, written, measured again, and shrunk by what is missing.

use std::collections::BTreeSet;

use hostpin_hal::DeviceKind;

use crate::{
    Config, Result,
    ladder::fitting,
    store::{
        memory::{Vram, deficit, regions},
        transfer::Engine,
    },
};

/// A figure that stops at zero hides how much is missing, so one pass may not be enough. Another
/// process that keeps growing must not keep us here.
const MAX_PASSES: usize = 16;

/// Makes the cache, in which no expert is yet. The slots that the engine may borrow lie together.
pub(super) fn make_cache(
    engine: &Engine,
    vram: &mut Vram,
    budget: u64,
    config: &Config,
) -> Result<()> {
    let (classes, ranking) = (&engine.classes, engine.inventory.ranking());
    vram.budget = budget;
    let planned = vram.divide(ranking);
    let (cached, _) = classes.split(&planned, ranking);
    let kept_bytes = classes.bytes(&planned).saturating_sub(config.lendable_bytes);
    let kept = fitting(&classes.slot_sizes(&cached), kept_bytes);
    let mut lendable = vec![0; classes.len()];
    for &expert in &cached[kept..] {
        lendable[classes.of(expert)] += 1;
    }
    if config.whole_layers {
        let for_layers = regions::lendable_slots(classes, budget);
        lendable =
            lendable.iter().zip(for_layers).map(|(&cold, layers)| layers.max(cold)).collect();
    }
    vram.set_lendable(lendable);
    resize(engine, vram, budget)
}

/// Gives back the measured deficit until `reserve` is free, and returns what is free then.
pub(super) fn keep_free(engine: &Engine, vram: &mut Vram, reserve: u64) -> Result<u64> {
    let mut free = engine.backend.free_vram()?.usable_bytes();
    for _ in 0..MAX_PASSES {
        let before = vram.cache_bytes();
        let Some(deficit) = deficit(free, reserve).filter(|_| before > 0) else { break };
        resize(engine, vram, before.saturating_sub(deficit))?;
        free = engine.backend.free_vram()?.usable_bytes();
    }
    Ok(free)
}

/// Holds the rings, and as many empty slots as fit `budget` and as the driver grants.
pub(super) fn resize(engine: &Engine, vram: &mut Vram, budget: u64) -> Result<()> {
    vram.budget = budget;
    let targets = vram.divide(engine.inventory.ranking());
    let (surplus, _) = vram.surplus(&targets, &BTreeSet::new());
    vram.remove(&surplus);
    vram.grow(&targets)?;
    if vram.slots() != targets {
        vram.budget = vram.cache_bytes();
    }
    Ok(())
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

impl Assignment {
    /// The experts as the slots of `vram` now divide them.
    pub fn new(engine: &Engine, vram: &Vram) -> Self {
        let (classes, slots) = (&engine.classes, vram.slots());
        let (cached, complement) = classes.split(&slots, engine.inventory.ranking());
        let others = slots.iter().zip(vram.lendable_slots()).map(|(all, lendable)| all - lendable);
        let (others, mut duplicates) = classes.split(&Vec::from_iter(others), &cached);
        if engine.backend.info().kind == DeviceKind::Integrated {
            // The cache is RAM already, so a second copy buys nothing.
            duplicates.clear();
        } else if classes.is_mirrored {
            duplicates.extend(others.into_iter().rev());
        }
        Self { slots, cached, complement, duplicates }
    }
}
