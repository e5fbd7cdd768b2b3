//! Dividing memory between the cache and the complement, for each kind of device.

use hostpin_hal::DeviceKind;

use crate::{Config, store::memory::room_on};

/// What is free once the ring is made.
pub(super) struct Budget<'a> {
    pub kind: DeviceKind,
    pub config: &'a Config,
    /// The most that the cache can take, whatever was asked for.
    pub cache_room: u64,
    free_ram: u64,
}

impl<'a> Budget<'a> {
    /// From what was free before the ring took `ring_bytes`.
    pub fn new(kind: DeviceKind, config: &'a Config, vram: u64, ram: u64, ring_bytes: u64) -> Self {
        let is_card = kind == DeviceKind::Discrete;
        let free = if is_card { vram } else { ram }.saturating_sub(ring_bytes);
        let free_ram = if is_card { ram } else { free };
        let ram_budget = config.ram_budget.unwrap_or(u64::MAX);
        let cache_room = room_on(kind, free, config.vram_reserve, ram_budget);
        Self { kind, config, cache_room, free_ram }
    }

    /// The VRAM that must be measured as free. Only a card's figure is worth measuring: integrated
    /// parts report a carve-out that is far from what they can use.
    pub fn measured_reserve(&self) -> u64 {
        if self.kind == DeviceKind::Discrete { self.config.vram_reserve } else { 0 }
    }

    /// What the cache is to take, given the experts' sizes, hottest first.
    pub fn cache(&self, sizes: &[usize]) -> u64 {
        let automatic = match self.kind {
            DeviceKind::Host => sizes[..sizes.len() / 4].iter().map(|&size| size as u64).sum(),
            _ => u64::MAX,
        };
        self.config.vram_budget.unwrap_or(automatic).min(self.cache_room)
    }

    /// What the complement may take beside a cache of `cache` bytes.
    pub fn complement(&self, cache: u64) -> u64 {
        let asked = self.config.ram_budget;
        match self.kind {
            DeviceKind::Host => asked.unwrap_or(self.free_ram.saturating_sub(cache)),
            DeviceKind::Integrated => self.cache_room.saturating_sub(cache),
            _ => asked.unwrap_or(self.free_ram),
        }
    }
}
