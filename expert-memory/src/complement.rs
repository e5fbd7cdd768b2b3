//! Experts in host RAM, pinned as far as the driver allows.

use std::{fmt, iter, ops::ControlFlow, sync::Arc, time::Instant};

use hostpin_hal::{HostBuffer, HostPinAllocator, os::Process};

use crate::{
    Config, ExpertId, ExpertSource, ExpertView, Progress, Report, Result, Tier, Tiers,
    inventory::Inventory,
    pins::{Level, Obstacle, Pinner, Placer, Ram},
    progress::Tracker,
};

/// Experts in pinned chunks, for an engine that manages the device itself.
///
/// A complement replaces one big pinned allocation. Experts never move, and none crosses a chunk.
/// The hottest experts are pinned, except any single expert that is too large for the driver.
pub struct Complement {
    inventory: Inventory,
    cells: Vec<Option<HostBuffer>>,
    report: Report,
    process: Process,
}

impl Complement {
    /// Reads the experts of `source` into RAM. A failure releases everything.
    pub fn load(
        allocator: Arc<dyn HostPinAllocator>,
        source: Arc<dyn ExpertSource>,
        config: &Config,
    ) -> Result<Self> {
        Self::load_with_progress(allocator, source, config, |_| ControlFlow::Continue(()))
    }

    /// Like [`load`](Self::load), calling `progress` on this thread. If that breaks, the load ends
    /// in [`Error::Cancelled`](crate::Error::Cancelled).
    pub fn load_with_progress(
        allocator: Arc<dyn HostPinAllocator>,
        source: Arc<dyn ExpertSource>,
        config: &Config,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Self> {
        let started = Instant::now();
        let inventory = Inventory::new(source, config)?;
        let mut tracker = Tracker::new(inventory.total(), &mut progress);
        let mut warnings = inventory.warnings();
        warnings.extend(Obstacle::without_store(config));
        let ram = Ram::read(allocator.clone(), config)?;
        let pinner = Pinner::new(allocator, config, &mut warnings)?;
        let budget = config.ram_budget.unwrap_or(ram.room);
        let mut placer = Placer::new(Level::Complement, pinner, ram, budget, config, started);

        let order = inventory.ranking();
        let mut cells: Vec<_> = iter::repeat_with(|| None).take(inventory.capacity()).collect();
        let required = if config.require_pinned { order.len() } else { 0 };
        let loaded =
            placer.read(&inventory, order, &inventory.sizes(order), required, &mut tracker)?;
        for (&index, cell) in order.iter().zip(loaded) {
            cells[index] = Some(cell);
        }
        tracker.finish()?;

        let tiers = order.iter().map(|&index| (index, Tier::of(cells[index].as_ref())));
        let mut report = placer.finish(Tiers::count(&inventory, tiers), warnings);
        report.ram.complement_bytes = cells.iter().flatten().map(|cell| cell.len() as u64).sum();
        Ok(Self { inventory, cells, report, process: Process::current() })
    }

    /// Where an expert is. It fails in a forked child, which does not inherit pinned memory.
    pub fn get(&self, id: ExpertId) -> Result<ExpertView<'_>> {
        self.process.check("the experts' RAM")?;
        let index = self.inventory.index_of(id)?;
        let host = self.cells[index].as_ref();
        Ok(ExpertView { inventory: &self.inventory, index, device: None, device_parts: None, host })
    }

    /// What the load did.
    pub fn report(&self) -> &Report {
        &self.report
    }
}

impl fmt::Debug for Complement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Complement").field("tiers", &self.report.tiers).finish_non_exhaustive()
    }
}
