//! What loading, serving and moving all work on: the placement, its memory, and the copy queues.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::{Arc, atomic::AtomicBool},
    thread,
    time::{Duration, Instant},
};

use hostpin_hal::{Backend, Hold, HostBuffer};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{
    Stats,
    memory::{Classes, Handles, NewSlot, Vram},
    moving::{Copier, Retirement, Stager},
    placement::{CellId, Change, Passed, Place, Placement, Role, SlotId, Withdrawal},
    stats::Meters,
};
use crate::{Error, Result, SwapPolicy, Tier, Tiers, Warning, WarningKind, inventory::Inventory};

pub(super) struct Cache {
    /// First, because dropping it waits for all that the device still does.
    pub retirement: Arc<Retirement>,
    pub table: Arc<Mutex<Table>>,
    pub backend: Arc<dyn Backend>,
    pub inventory: Arc<Inventory>,
    pub classes: Arc<Classes>,
    pub policy: SwapPolicy,
    pub is_mirrored: bool,
    /// RAM is the file's own pages, so the store has no cells to write.
    pub is_in_place: AtomicBool,
    pub stager: Stager,
    pub fetches: Copier,
    /// Apart from fetches, which must not queue behind a swap or a refill.
    pub background: Copier,
    pub write_backs: Copier,
    pub meters: Arc<Meters>,
    pub amendments: Mutex<Amendments>,
    pub step_ended: Condvar,
    pub errand_done: Condvar,
}

/// Never locked across I/O, a driver call, the release of memory or an engine's code.
pub(super) struct Table {
    pub placement: Placement,
    pub handles: Handles,
    pub stats: Stats,
    /// The device has the placement. It is set only by whoever has the mover.
    pub is_in_step: bool,
    /// The experts that the courier is to send, and how many it is to read into RAM.
    pub coming: BTreeSet<usize>,
    pub promotions: usize,
}

/// How the store differs from the report of its load.
#[derive(Clone, Default)]
pub(super) struct Amendments {
    pub cache_bytes: u64,
    pub segments: usize,
    pub added_ram: u64,
    /// The latest of each kind.
    pub warnings: Vec<Warning>,
}

impl Table {
    pub fn check_between_steps(&self) -> Result<()> {
        if self.is_in_step { Err(Error::Busy("a step is under way")) } else { Ok(()) }
    }

    /// Applies one end of a hold that has passed.
    pub fn pass(&mut self, end: Passed, hold: &Hold) {
        match end {
            Passed::Written { cell, .. } => return self.finish_cell(cell),
            Passed::Arrived(slot) => self.handles.forget(slot, hold),
            Passed::Left(Place::Slot(slot)) if self.placement.is_in_ring(slot) => {
                self.handles.forget(slot, hold);
            }
            Passed::Left(_) => {}
        }
        self.placement.pass(end);
    }

    /// Makes a cell readable, unless it is being written again.
    pub fn finish_cell(&mut self, cell: CellId) {
        if self.handles.finish_cell(cell) {
            self.placement.cell_is_whole(cell);
        }
    }

    pub fn add_cell(&mut self, class: usize, memory: HostBuffer, owner: Option<usize>) -> CellId {
        let cell = self.placement.add_cell(class, Tier::of(Some(&memory)), owner);
        self.handles.add_cell(cell, memory);
        cell
    }
}

impl Cache {
    /// The table, at a moment when none of `experts` is only in a cell that is being written.
    pub fn table_for(&self, experts: &[usize]) -> Result<MutexGuard<'_, Table>> {
        self.table_once_written(|placement| placement.unwritten(experts))
    }

    /// The table, at a moment when `unwritten` finds no cell to wait for.
    pub fn table_once_written(
        &self,
        unwritten: impl Fn(&Placement) -> Option<CellId>,
    ) -> Result<MutexGuard<'_, Table>> {
        let mut table = self.table.lock();
        while let Some(cell) = unwritten(&table.placement) {
            MutexGuard::unlocked(&mut table, || self.await_write(cell))?;
        }
        Ok(table)
    }

    /// Waits until the courier has sent every prefetch, and so holds no slot.
    pub fn await_prefetches(&self) {
        self.errand_done.wait_while(&mut self.table.lock(), |table| !table.coming.is_empty());
    }

    /// Waits for the courier's next errand to end, for the sake of `expert`.
    pub fn await_errand(&self, table: &mut MutexGuard<Table>, expert: usize) {
        let meter = match table.placement.home(expert) {
            Tier::File => &self.meters.disk_time,
            Tier::Pinned => &self.meters.link_time,
            _ => &self.meters.stager_time,
        };
        meter.time(|| self.errand_done.wait(table));
    }

    /// Gives the placement back to the host.
    pub fn leave_step(&self, mut table: MutexGuard<Table>) {
        table.is_in_step = false;
        self.step_ended.notify_all();
        self.log_changes(table);
    }

    /// Waits until no step is under way, and returns whether it came to that. The caller has the
    /// mover, so no other begins.
    pub fn await_step(&self, patience: Duration) -> bool {
        let table = &mut self.table.lock();
        self.step_ended.wait_while_for(table, |table| table.is_in_step, patience);
        !table.is_in_step
    }

    /// Each expert once, in the fastest memory that has it now.
    pub fn tiers(&self) -> Tiers {
        let placement = &self.table.lock().placement;
        let tiers = self.inventory.ranking().iter().map(|&it| (it, placement.tier(it)));
        Tiers::count(&self.inventory, tiers)
    }

    pub fn add_free_cells(&self, cells: Vec<(usize, HostBuffer)>) {
        let mut table = self.table.lock();
        cells.into_iter().for_each(|(class, cell)| _ = table.add_cell(class, cell, None));
    }

    /// Promises new slots to the first of `candidates` that want one. The lendable slots get the
    /// last of those.
    pub fn add_slots(&self, mut made: Vec<NewSlot>, candidates: impl Iterator<Item = usize>) {
        let mut queues = vec![VecDeque::new(); self.classes.len()];
        candidates.for_each(|expert| queues[self.classes.of(expert)].push_back(expert));
        made.sort_by_key(|slot| slot.role == Role::Mirrored);
        let mut table = self.table.lock();
        for NewSlot { id, class, role, number, memory } in made {
            let mut waiting = std::iter::from_fn(|| queues[class].pop_front());
            let (role, occupant) = match role {
                Role::Ring => (role, None),
                _ => {
                    let occupant = waiting.find(|&expert| table.placement.wants_slot(expert));
                    (if self.is_mirrored { Role::Mirrored } else { role }, occupant)
                }
            };
            table.handles.add_slot(id, number, memory);
            table.placement.add_slot(id, class, role, occupant);
        }
    }

    /// Sets aside the standby cells of classes with so many `slots`.
    pub fn keep_standby_cells(&self, slots: &[usize]) {
        let placement = &mut self.table.lock().placement;
        for (class, &slots) in slots.iter().enumerate() {
            let wanted = self.classes.standby_cells(class, slots);
            placement.keep_standby_cells(class, wanted.min(placement.census(class).unmirrored));
        }
    }

    /// Takes `slots` out of service and waits for their users. If live leases outlast `patience`,
    /// nothing has changed, and the answer is the slots that they hold. The caller has the mover.
    pub fn withdraw(
        &self,
        slots: BTreeSet<SlotId>,
        patience: Duration,
    ) -> Result<Result<Withdrawal, Vec<SlotId>>> {
        let withdrawal = self.table.lock().placement.withdraw(slots.iter().copied().collect());
        let started = Instant::now();
        let used = loop {
            let matters = |end: &Passed| end.slot().is_some_and(|slot| slots.contains(&slot));
            let waited = self.retirement.wait_for(matters);
            let used = waited.map(|()| self.table.lock().placement.still_used(&withdrawal));
            match used {
                Ok(used) if used.is_empty() => return Ok(Ok(withdrawal)),
                Ok(_) if started.elapsed() < patience => thread::sleep(Duration::from_millis(1)),
                used => break used,
            }
        };
        self.table.lock().placement.put_back(withdrawal);
        used.map(Err)
    }

    pub fn note_size(&self, vram: &Vram) {
        let mut amendments = self.amendments.lock();
        amendments.cache_bytes = vram.cache_bytes();
        amendments.segments = vram.segments();
    }

    /// Logs a downgrade and adds it to the report, unless it is the same as the last of its kind.
    pub fn warn(&self, kind: WarningKind, message: String, remedy: &str) {
        if self.amendments.lock().warnings.iter().any(|earlier| earlier.message == message) {
            return;
        }
        let warning = Warning::raise(kind, message, remedy);
        let warnings = &mut self.amendments.lock().warnings;
        warnings.retain(|earlier| earlier.kind != kind);
        warnings.push(warning);
    }

    /// Unlocks the table, and logs the placement's changes.
    pub fn log_changes(&self, mut table: MutexGuard<Table>) {
        let changes = table.placement.take_log();
        drop(table);
        for Change { expert, state, cell } in changes {
            tracing::trace!(expert = %self.inventory.expert(expert).id, ?state, ?cell, "placed");
        }
    }
}
