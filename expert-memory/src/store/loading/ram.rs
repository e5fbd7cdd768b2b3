//! Filling RAM: the standby's cells, the complement and what is held twice, or else the file's pages.

use hostpin_hal::{DeviceKind, HostBuffer, Route};

use super::sizing::Assignment;
use crate::{
    Config, RamReport, Result, Tier, Warning,
    pins::{InPlace, Placer},
    progress::Tracker,
    store::{
        memory::{Classes, HostCopy, pin_cells},
        steps::Resolver,
        transfer::Engine,
    },
};

pub(super) struct RamFiller<'a> {
    engine: &'a Engine,
    config: &'a Config,
    pub placer: Placer,
    /// By class: the standby cells that were last wanted, and those that are pinned.
    pub wanted: Vec<usize>,
    pub pinned: Vec<usize>,
    /// What the standby takes of the budget. The cells that a round of swaps needs are outside it.
    charged: u64,
    /// The bytes that are pinned in place, and those copied out, if that is the route.
    in_place: Option<(u64, u64)>,
    /// In a rehearsal, the pins that stand for those.
    rehearsed: Vec<HostBuffer>,
}

/// The RAM that would hold all that is to be there.
pub(super) fn wanted(classes: &Classes, config: &Config, assignment: &Assignment) -> u64 {
    let is_in_place = config.route == Some(Route::InPlace);
    let twice = if is_in_place { &assignment.cached } else { &assignment.duplicates };
    classes.cell_bytes(assignment.complement.iter().chain(twice))
}

impl<'a> RamFiller<'a> {
    pub fn new(engine: &'a Engine, config: &'a Config, placer: Placer) -> Self {
        let (wanted, pinned) = (vec![0; engine.classes.len()], vec![0; engine.classes.len()]);
        Self {
            engine,
            config,
            placer,
            wanted,
            pinned,
            charged: 0,
            in_place: None,
            rehearsed: Vec::new(),
        }
    }

    /// Has `placer` pin the file's own pages, after which no cell is taken. If it cannot, nothing
    /// has changed, and the answer is the warning.
    pub fn pin_in_place(
        &mut self,
        mut placer: Placer,
        resolver: Option<&Resolver>,
        tracker: &mut Tracker,
    ) -> Result<Option<Warning>> {
        let inventory = &self.engine.inventory;
        let is_reserved = self.placer.first_pinner().holds_reserve();
        let (copies, bytes, copied_bytes) = if self.config.is_rehearsal {
            let experts;
            (experts, self.rehearsed) =
                match placer.rehearse_pin_files(inventory, self.config, is_reserved)? {
                    Ok(pinned) => pinned,
                    Err(obstacle) => return Ok(Some(obstacle.warning())),
                };
            let bytes = self.rehearsed.iter().map(|chunk| chunk.len() as u64).sum();
            (Vec::from_iter(experts.iter().map(|&expert| (expert, HostCopy::None))), bytes, 0)
        } else {
            let InPlace { images, bytes, copied_bytes } =
                match placer.pin_files(inventory, self.config, is_reserved, tracker)? {
                    Ok(in_place) => in_place,
                    Err(obstacle) => return Ok(Some(obstacle.warning())),
                };
            resolver.map_or(Ok(()), |resolver| resolver.set_in_place(self.engine, &images))?;
            // With no device it is the CPU that copies, which a file that shrinks would stop.
            let is_cpu = self.engine.backend.info().kind == DeviceKind::Host;
            let copy = |(expert, image)| {
                (expert, if is_cpu { HostCopy::None } else { HostCopy::InPlace(image) })
            };
            (images.into_iter().map(copy).collect(), bytes, copied_bytes)
        };
        self.engine.state().add_cells_in_place(copies);
        placer.take_reserve_of(&mut self.placer);
        (self.placer, self.in_place) = (placer, Some((bytes, copied_bytes)));
        Ok(None)
    }

    /// Takes the pins that another store's ladder must not get first: the cells for a round of
    /// swaps, and the engine's reserve.
    pub fn reserve_pins(&mut self, assignment: &Assignment) -> Result<()> {
        if self.config.route != Some(Route::InPlace) {
            self.pin_standby(assignment, None)?;
        }
        self.placer.pinner().map(drop)
    }

    /// Gives RAM to the experts of `assignment` that have none yet. The standby comes first, since the
    /// ladder leaves nothing for it, unless all of the complement must be pinned.
    pub fn fill(&mut self, assignment: &Assignment, tracker: &mut Tracker) -> Result<()> {
        if self.in_place.is_some() {
            return Ok(());
        }
        let state = self.engine.state();
        let is_missing = |&expert: &usize| state.placement().host_tier(expert) == Tier::File;
        let mut order: Vec<usize> =
            assignment.complement.iter().copied().filter(is_missing).collect();
        let required = if self.config.require_pinned { order.len() } else { 0 };
        order.extend(assignment.duplicates.iter().copied().filter(is_missing));
        drop(state);
        let classes = &self.engine.classes;
        let sizes: Vec<usize> = order.iter().map(|&it| classes.cell_size(classes.of(it))).collect();
        let left_over = self.left().checked_sub(classes.cell_bytes(&order));

        self.pin_standby(assignment, left_over.map(|bytes| if required > 0 { 0 } else { bytes }))?;
        let cells = self.placer.read(&self.engine.inventory, &order, &sizes, required, tracker)?;
        let has_all = cells.len() == order.len();
        let mut state = self.engine.state();
        for (&expert, cell) in order.iter().zip(cells) {
            state.add_cell(classes.of(expert), cell, Some(expert));
        }
        drop(state);
        if required > 0 || !has_all {
            self.pin_standby(assignment, left_over.filter(|_| has_all))?;
        }
        Ok(())
    }

    /// Pins the cells that each class lacks. `left_over` is what the budget has beyond all experts
    /// that are to be in RAM, if it has room for them.
    fn pin_standby(&mut self, assignment: &Assignment, left_over: Option<u64>) -> Result<()> {
        let classes = &self.engine.classes;
        // A class without slots has a cell in case it gets slots later.
        let least = usize::from(!assignment.cached.is_empty() && !classes.is_mirrored);
        let mut unmirrored: Vec<usize> =
            assignment.slots.iter().map(|&slots| slots.max(least)).collect();
        if left_over.is_some() {
            for &expert in &assignment.duplicates {
                unmirrored[classes.of(expert)] -= 1;
            }
        }
        let per_class = |cells: &dyn Fn(usize, usize) -> usize| -> Vec<usize> {
            let all = assignment.slots.iter().zip(&unmirrored).enumerate();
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

    /// The RAM by use, and what was to be held twice.
    pub fn report(&self, assignment: &Assignment) -> (RamReport, u64) {
        let (classes, staging_bytes) = (&self.engine.classes, self.engine.staging_bytes() as u64);
        let mut report = RamReport { staging_bytes, ..RamReport::default() };
        if let Some((in_place_bytes, copied_bytes)) = self.in_place {
            report.staging_bytes += copied_bytes;
            return (RamReport { in_place_bytes, ..report }, 0);
        }
        let state = self.engine.state();
        let is_in_ram = |&&expert: &&usize| state.placement().host_tier(expert) != Tier::File;
        let spares = self.pinned.iter().enumerate();
        report.complement_bytes =
            classes.cell_bytes(assignment.complement.iter().filter(is_in_ram));
        report.duplicate_bytes = classes.cell_bytes(assignment.cached.iter().filter(is_in_ram));
        report.spare_bytes =
            spares.map(|(class, cells)| (cells * classes.cell_size(class)) as u64).sum();
        (report, classes.cell_bytes(&assignment.duplicates))
    }

    fn lacking(&self, wanted: &[usize]) -> Vec<usize> {
        wanted.iter().zip(&self.pinned).map(|(wanted, &has)| wanted.saturating_sub(has)).collect()
    }

    fn keep(&mut self, cells: Vec<(usize, HostBuffer)>) {
        let mut state = self.engine.state();
        for (class, cell) in cells {
            self.pinned[class] += 1;
            state.add_cell(class, cell, None);
        }
    }
}
