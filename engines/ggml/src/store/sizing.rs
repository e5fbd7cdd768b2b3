//! The settings of a model's store.

use std::sync::Arc;

use anyhow::{Result, bail};
use expert_memory::{Config, ExpertSource, ggml};
use hostpin_hal::Backend;
use hostpin_llama_settings::{Mode, Target};

use super::weights::Weights;
use crate::say::size;

/// What the other stores, the pins and the context mean for one more store.
pub struct Neighbours {
    /// The RAM that they have taken.
    pub ram_bytes: u64,
    /// The experts that still wait for a store, this one's included.
    pub waiting_bytes: u64,
    /// The VRAM of the context's buffers that the cache will be able to borrow from.
    pub context_bytes: u64,
}

/// The settings that any store inside ggml needs. Each token is routed to so many experts.
pub fn for_ggml(backend: &dyn Backend, weights: &Weights, routed: usize) -> Config {
    let mut config = Config::default();
    config.tail_padding = weights.tail_padding;
    ggml::configure(&mut config, backend, weights.catalog(), routed);
    config
}

/// The most that ggml's kernels can address, if the cache could otherwise be larger.
pub fn largest_cache(backend: &dyn Backend, weights: &Weights) -> Option<u64> {
    let otherwise = weights.catalog().bytes().min(backend.info().total_bytes);
    Some(weights.max_cache_bytes).filter(|&most| most < otherwise)
}

/// The settings for a model's experts, or why a store would not help.
pub fn for_model(
    backend: &Arc<dyn Backend>,
    target: &Target,
    (weights, routed): (&Weights, usize),
    neighbours: Neighbours,
) -> Result<Config> {
    let mut config = for_ggml(&**backend, weights, routed);
    let bytes = weights.catalog().bytes();
    config.vram_reserve = target.vram_reserve.unwrap_or(config.vram_reserve);
    let room = backend.free_vram()?.usable_bytes().saturating_sub(config.vram_reserve);
    let room = room + neighbours.context_bytes;
    let is_worth_it = ggml::is_worth_a_store(room, weights.catalog());
    if target.mode == Mode::Auto && target.vram_budget.is_none() && !is_worth_it {
        bail!(
            "VRAM has room for only {} of {} of experts. With --cpu-moe, a shorter context or a \
             smaller model the cache gets more. HOSTPIN_MODE=store uses it all the same",
            size(room),
            size(bytes)
        );
    }
    let most = largest_cache(&**backend, weights);
    config.vram_budget = [target.vram_budget, most].into_iter().flatten().min();
    config.follow_free_vram = ggml::is_elastic(&**backend);

    let budget = target.ram_budget.map(|budget| budget.saturating_sub(neighbours.ram_bytes));
    let share = bytes as f64 / neighbours.waiting_bytes.max(bytes) as f64;
    config.ram_budget = budget.map(|budget| (budget as f64 * share) as u64);
    config.mirror = ggml::mirrors(backend, budget, neighbours.waiting_bytes)?;
    Ok(config)
}
