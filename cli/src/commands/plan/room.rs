//! The VRAM that the engine needs beside the experts.

use anyhow::Result;
use expert_memory::{CacheType, Config, ContextSettings, Member, Outline};
use serde::Serialize;

use super::weights::Weights;

#[derive(Serialize)]
pub struct Room {
    pub other_weights_bytes: u64,
    /// The other weights that the engine keeps in RAM: above all, embedding tables.
    pub ram_weights_bytes: u64,
    /// Those of them that it reads from the file as it needs them.
    #[serde(skip)]
    pub on_demand_bytes: u64,
    pub context: u32,
    #[serde(skip)]
    pub cache_type: Option<CacheType>,
    /// Missing if the model's kind of attention is not known.
    pub context_bytes: Option<u64>,
    /// The `-ub` that `hostpin run` supplies, and the VRAM that the cache loses to it.
    pub batch: Option<u64>,
    pub batch_bytes: u64,
    /// On each device, for activations and the like.
    pub working_bytes: u64,
}

impl Room {
    pub fn new(outline: &Outline, context: u32, cache_type: Option<CacheType>) -> Self {
        let weights = Weights::of(outline);
        let mut room = Self {
            other_weights_bytes: weights.vram_bytes,
            ram_weights_bytes: weights.ram_bytes,
            on_demand_bytes: weights.on_demand_bytes,
            context,
            cache_type,
            context_bytes: None,
            batch: None,
            batch_bytes: 0,
            working_bytes: Config::default().vram_reserve,
        };
        room.context_bytes = outline.context_bytes_with(context.into(), &room.settings());
        room
    }

    pub fn settings(&self) -> ContextSettings {
        let mut settings = ContextSettings::default();
        if let Some(cache_type) = self.cache_type {
            (settings.keys, settings.values) = (cache_type, cache_type);
        }
        settings
    }

    /// What goes with the layers, and so is divided among the devices.
    pub fn layer_bytes(&self) -> u64 {
        let context = self.context_bytes.unwrap_or(0).saturating_add(self.batch_bytes);
        self.other_weights_bytes.saturating_add(context)
    }

    /// The RAM that the other weights take from the experts.
    pub fn table_bytes(&self) -> u64 {
        self.ram_weights_bytes - self.on_demand_bytes
    }

    /// What each member must leave free: by its share of the layers, or else by its free VRAM.
    pub fn by_device(&self, members: &[Member], shares: Option<Vec<f64>>) -> Result<Vec<u64>> {
        let free = |it: &Member| Ok(it.backend.free_vram()?.usable_bytes().max(1) as f64);
        let shares = shares.map_or_else(|| members.iter().map(free).collect::<Result<_>>(), Ok)?;
        let all: f64 = shares.iter().sum();
        let part = |share: &f64| (self.layer_bytes() as f64 * (share / all)).ceil() as u64;
        Ok(shares.iter().map(|share| part(share).saturating_add(self.working_bytes)).collect())
    }
}
