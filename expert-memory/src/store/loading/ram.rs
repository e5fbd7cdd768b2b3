//! Filling RAM: the standby's cells, the complement, and what is held twice.

use hostpin_hal::HostBuffer;

use super::sizing::Seating;
use crate::{
    Config, Result, Tier,
    pins::Placer,
    progress::Tracker,
    store::{cache::Cache, memory::pin_cells},
};

pub(super) struct RamFiller<'a> {
    cache: &'a Cache,
    config: &'a Config,
    pub placer: Placer,
    /// By class: the standby cells that were last wanted, and those that are pinned.
    pub wanted: Vec<usize>,
    pub pinned: Vec<usize>,
    /// What the standby takes of the budget. The cells that a round of swaps needs are outside it.
    charged: u64,
}

impl<'a> RamFiller<'a> {
    pub fn new(cache: &'a Cache, config: &'a Config, placer: Placer) -> Self {
        let none = vec![0; cache.classes.len()];
        Self { cache, config, placer, wanted: none.clone(), pinned: none, charged: 0 }
    }

    /// Gives RAM to those of `seating` that have none yet. The standby comes first, since the
    /// ladder leaves nothing for it, unless all of the complement must be pinned.
    pub fn fill(&mut self, seating: &Seating, tracker: &mut Tracker) -> Result<()> {
        let table = self.cache.table.lock();
        let is_missing = |&expert: &usize| table.placement.home(expert) == Tier::File;
        let mut order: Vec<usize> = seating.complement.iter().copied().filter(is_missing).collect();
        let required = if self.config.require_pinned { order.len() } else { 0 };
        order.extend(seating.duplicates.iter().copied().filter(is_missing));
        drop(table);
        let classes = &self.cache.classes;
        let sizes: Vec<usize> = order.iter().map(|&it| classes.cell_size(classes.of(it))).collect();
        let needed: u64 = sizes.iter().map(|&size| size as u64).sum();
        let left_over = self.left().checked_sub(needed);

        self.pin_standby(seating, left_over.map(|bytes| if required > 0 { 0 } else { bytes }))?;
        let cells = self.placer.read(&self.cache.inventory, &order, &sizes, required, tracker)?;
        let has_all = cells.len() == order.len();
        let mut table = self.cache.table.lock();
        for (&expert, cell) in order.iter().zip(cells) {
            table.add_cell(classes.of(expert), cell, Some(expert));
        }
        drop(table);
        if required > 0 || !has_all {
            self.pin_standby(seating, left_over.filter(|_| has_all))?;
        }
        Ok(())
    }

    /// Pins the cells that each class lacks. `left_over` is what the budget has beyond all experts
    /// that are to be in RAM, if it has room for them.
    fn pin_standby(&mut self, seating: &Seating, left_over: Option<u64>) -> Result<()> {
        let classes = &self.cache.classes;
        // A class without slots has a cell for the day that it gets some.
        let least = usize::from(!seating.cached.is_empty() && !self.cache.is_mirrored);
        let mut unmirrored: Vec<usize> =
            seating.slots.iter().map(|&slots| slots.max(least)).collect();
        if left_over.is_some() {
            seating.duplicates.iter().for_each(|&expert| unmirrored[classes.of(expert)] -= 1);
        }
        let per_class = |cells: &dyn Fn(usize, usize) -> usize| -> Vec<usize> {
            let all = seating.slots.iter().zip(&unmirrored).enumerate();
            all.map(|(class, (&slots, &most))| cells(class, slots).min(most)).collect()
        };
        let for_swaps = per_class(&|class, slots| classes.swap_cells(class, slots));
        self.wanted = per_class(&|class, slots| classes.standby_cells(class, slots));

        let cells = pin_cells(self.placer.first_pinner(), classes, &self.lacking(&for_swaps))?;
        self.keep(cells);
        let mut rest = self.lacking(&self.wanted);
        let bytes: usize =
            rest.iter().enumerate().map(|(class, cells)| cells * classes.cell_size(class)).sum();
        let affordable = (left_over.unwrap_or(0) as f64 / bytes.max(1) as f64).min(1.0);
        rest.iter_mut().for_each(|cells| *cells = (*cells as f64 * affordable) as usize);
        let asked: usize = rest.iter().sum();
        if asked == 0 {
            return Ok(());
        }
        let mut cells = pin_cells(self.placer.pinner()?, classes, &rest)?;
        if cells.len() < asked {
            // That is all that the driver pins, and the complement is to have half of it.
            let granted = std::mem::take(&mut cells).len();
            rest.iter_mut().for_each(|cells| *cells = *cells * granted / asked / 2);
            cells = pin_cells(self.placer.pinner()?, classes, &rest)?;
        }
        self.charged += cells.iter().map(|(_, cell)| cell.len() as u64).sum::<u64>();
        self.keep(cells);
        Ok(())
    }

    /// What is left of the budget.
    pub fn left(&self) -> u64 {
        self.placer.left().saturating_sub(self.charged)
    }

    /// The standby's bytes.
    pub fn standby_bytes(&self) -> u64 {
        let cells = self.pinned.iter().enumerate();
        cells.map(|(class, cells)| (cells * self.cache.classes.cell_size(class)) as u64).sum()
    }

    fn lacking(&self, wanted: &[usize]) -> Vec<usize> {
        wanted.iter().zip(&self.pinned).map(|(wanted, &has)| wanted.saturating_sub(has)).collect()
    }

    fn keep(&mut self, cells: Vec<(usize, HostBuffer)>) {
        cells.iter().for_each(|&(class, _)| self.pinned[class] += 1);
        self.cache.add_free_cells(cells);
    }
}
