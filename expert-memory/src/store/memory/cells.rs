//! Pinned cells that hold no expert, for swaps to download into.

use std::sync::Arc;

use hostpin_hal::{HostBuffer, Transfer};

use super::retirement::unique;
use crate::{Result, Warning, WarningKind, pins::Pinner};

const BUDGET: usize = 64 << 20;

pub(super) type Spare = Transfer<HostBuffer>;

pub(super) struct Spares {
    /// By size class.
    free: Vec<Vec<Spare>>,
    /// Cells that left the table, and that leases or copies may still be reading.
    returning: Vec<(usize, Arc<HostBuffer>)>,
    pub bytes: usize,
}

impl Spares {
    /// Pins up to `wanted[class]` cells of `sizes[class]`, a class at a time in turn, within the
    /// budget and with fewer if refused.
    pub fn new(
        pinner: &Pinner,
        sizes: &[usize],
        wanted: &[usize],
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let turns = 0..wanted.iter().copied().max().unwrap_or(0);
        let in_turn = |turn| (0..sizes.len()).filter(move |&class| turn < wanted[class]);
        // Experts too large for the budget still get one spare for each of two classes.
        let mut left = BUDGET.max(in_turn(0).map(|class| sizes[class]).take(2).sum());
        let fits =
            |&class: &usize| left.checked_sub(sizes[class]).map(|rest| left = rest).is_some();
        let mut classes: Vec<usize> = turns.flat_map(in_turn).filter(fits).collect();

        let free = sizes.iter().map(|_| Vec::new()).collect();
        let mut spares = Self { free, returning: Vec::new(), bytes: 0 };
        while !classes.is_empty() {
            let bytes = classes.iter().map(|&class| sizes[class]).sum();
            let Some(mut chunk) = pinner.try_pin(bytes)? else {
                classes.truncate(classes.len() / 2);
                continue;
            };
            for class in classes.drain(..) {
                spares.free[class].push(Transfer::new(chunk.split_front(sizes[class])?));
            }
            spares.bytes = bytes;
        }
        let without = in_turn(0).filter(|&class| spares.free[class].is_empty()).count();
        if without > 0 {
            let message = format!(
                "No spare cell is pinned for {without} of {} expert sizes, so the cache does not \
                 adapt for those experts.",
                sizes.len()
            );
            let remedy = "Give a profile, so that the cache starts with the hottest experts.";
            warnings.push(Warning::raise(WarningKind::NoSpares, message, remedy));
        }
        Ok(spares)
    }

    pub fn take(&mut self, class: usize) -> Option<Spare> {
        self.free[class].pop()
    }

    /// Whether any recycled cell is not free yet.
    pub fn await_readers(&self) -> bool {
        !self.returning.is_empty()
    }

    /// Frees the recycled cells whose last reader is gone.
    pub fn collect(&mut self) {
        for (class, cell) in unique(&mut self.returning) {
            self.free[class].push(Transfer::new(cell));
        }
    }

    /// Takes back a spare that was not used after all.
    pub fn put_back(&mut self, class: usize, spare: Spare) {
        self.free[class].push(spare);
    }

    /// Makes a pinned cell a spare, once its last reader is gone.
    pub fn recycle(&mut self, class: usize, cell: Arc<HostBuffer>) {
        self.returning.push((class, cell));
    }
}
