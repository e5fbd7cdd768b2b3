//! Dividing memory between the cache and the complement, for each kind of device.

use hostpin_hal::DeviceKind;

use crate::{Config, store::memory::room};

/// What is free once the ring is made.
pub(super) struct Budget<'a> {
    pub kind: DeviceKind,
    pub config: &'a Config,
    free_vram: u64,
    free_ram: u64,
}

impl<'a> Budget<'a> {
    /// From what was free before the ring took `ring_bytes`.
    pub fn new(kind: DeviceKind, config: &'a Config, vram: u64, ram: u64, ring_bytes: u64) -> Self {
        let ring_in_ram = if kind == DeviceKind::Discrete { 0 } else { ring_bytes };
        let (free_vram, free_ram) =
            (vram.saturating_sub(ring_bytes), ram.saturating_sub(ring_in_ram));
        Self { kind, config, free_vram, free_ram }
    }

    /// The VRAM that must be measured as free. Only a card's figure is worth measuring: integrated
    /// parts report a carve-out that is far from what they can use.
    pub fn measured_reserve(&self) -> u64 {
        if self.kind == DeviceKind::Discrete { self.config.vram_reserve } else { 0 }
    }

    /// The most that the cache can take, whatever was asked for.
    pub fn cache_room(&self) -> u64 {
        let Config { ram_budget, vram_reserve, .. } = *self.config;
        match self.kind {
            DeviceKind::Host => self.free_ram,
            DeviceKind::Integrated => self.shared_pool(ram_budget),
            _ => room(self.free_vram, vram_reserve),
        }
    }

    /// What the cache is to take, given the experts' sizes, hottest first.
    pub fn cache(&self, sizes: &[usize]) -> u64 {
        let automatic = match self.kind {
            DeviceKind::Host => sizes[..sizes.len() / 4].iter().map(|&size| size as u64).sum(),
            _ => u64::MAX,
        };
        self.config.vram_budget.unwrap_or(automatic).min(self.cache_room())
    }

    /// What the complement may take beside a cache of `cache` bytes.
    pub fn complement(&self, cache: u64) -> u64 {
        let asked = self.config.ram_budget;
        match self.kind {
            DeviceKind::Host => asked.unwrap_or(self.free_ram.saturating_sub(cache)),
            DeviceKind::Integrated => self.shared_pool(asked).saturating_sub(cache),
            _ => asked.unwrap_or(self.free_ram),
        }
    }

    fn shared_pool(&self, asked: Option<u64>) -> u64 {
        asked.unwrap_or(u64::MAX).min(self.free_ram.saturating_sub(self.config.vram_reserve))
    }
}
