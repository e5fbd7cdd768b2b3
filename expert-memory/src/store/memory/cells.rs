//! Getting cells that hold no expert yet.

use std::{sync::Arc, time::Instant};

use hostpin_hal::{Backend, HostBuffer};

use super::Classes;
use crate::{
    Config, Profile, Result,
    ladder::Ladder,
    pins::{Level, Pinner, Placer, Ram},
};

/// Pins up to `wanted[class]` cells, for one class after another in turn so that none goes without.
pub(in crate::store) fn pin_cells(
    pinner: &Pinner,
    classes: &Classes,
    wanted: &[usize],
) -> Result<Vec<(usize, HostBuffer)>> {
    let order = in_turn(wanted);
    let sizes: Vec<usize> = order.iter().map(|&class| classes.cell_size(class)).collect();
    let mut ladder = Ladder::new(pinner.policy.max_chunk, 0);
    let mut cells = Vec::new();
    while let Some(run) = ladder.next(&sizes) {
        let Some(mut chunk) = pinner.try_pin(run.bytes)? else {
            if ladder.step_down(&run) {
                continue;
            }
            break;
        };
        for at in run.units.clone() {
            cells.push((order[at], chunk.split_front(sizes[at])?));
        }
        ladder.pass(&run);
    }
    Ok(cells)
}

/// What is left of a load's RAM budget, for the experts that a smaller cache turns out.
pub(in crate::store) struct CellSupply {
    config: Config,
    left: u64,
}

impl CellSupply {
    pub fn new(config: &Config, left: u64) -> Self {
        Self {
            config: Config { experts: None, profile: Profile::default(), ..config.clone() },
            left,
        }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Up to `wanted[class]` cells, pinned as far as the driver goes, as at the load.
    pub fn take(
        &mut self,
        backend: &Arc<dyn Backend>,
        classes: &Classes,
        wanted: &[usize],
    ) -> Result<Vec<(usize, HostBuffer)>> {
        let order = in_turn(wanted);
        let sizes: Vec<usize> = order.iter().map(|&class| classes.cell_size(class)).collect();
        if sizes.first().is_none_or(|&size| size as u64 > self.left) {
            return Ok(Vec::new());
        }
        let ram = Ram::read(backend.clone(), &self.config)?;
        let budget = self.left.min(ram.room);
        let pinner = Pinner::new(backend.clone(), &self.config, &mut Vec::new())?;
        let mut placer =
            Placer::new(Level::Store, pinner, ram, budget, &self.config, Instant::now());
        let cells = placer.blank(&sizes)?;
        self.left -= budget - placer.left();
        Ok(order.into_iter().zip(cells).collect())
    }
}

/// Each class as often as it is `wanted`, in rounds.
fn in_turn(wanted: &[usize]) -> Vec<usize> {
    let rounds = 0..wanted.iter().copied().max().unwrap_or(0);
    rounds.flat_map(|round| (0..wanted.len()).filter(move |&class| round < wanted[class])).collect()
}
