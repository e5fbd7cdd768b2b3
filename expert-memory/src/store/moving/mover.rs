//! Moving experts into cache slots while every expert stays readable.
//!
//! A move passes through these lists in order, and skips those that it does not need:
//!
//! | List | Waits for | Then publishes |
//! |---|---|---|
//! | `evicting` | the cold expert's download into a spare | it is in that cell, and not in the slot |
//! | `draining` | the slot's leases to retire | |
//! | `empty` | the hot expert's upload to be enqueued | |
//! | `filling` | that upload | it is in the slot; its old cell is the next spare |
//! | `rehoming` | leases on an old cell that is not pinned | the cold expert is in that cell |
//!
//! Only handles move, so chunk boundaries do not matter. A step that fails leaves its move where
//! it was, and the next advance tries again.

use std::{mem, sync::Arc};

use hostpin_hal::{DeviceBuffer, HostBuffer, HostMemory, Transfer};

use super::{
    Shared,
    choice::{Standing, Swap},
    link::Target,
    retirement::unique,
    spares::{Spare, Spares},
    stager::Delivery,
    table::CacheSlot,
};
use crate::{Result, inventory::Reading};

pub(super) struct Mover {
    spares: Spares,
    evicting: Vec<(Move, Spare)>,
    draining: Vec<(Move, Arc<DeviceBuffer>)>,
    empty: Vec<(Move, Target)>,
    filling: Vec<(Move, Target)>,
    rehoming: Vec<(usize, Arc<HostBuffer>)>,
}

/// Expert `hot` on its way into cache slot `slot`.
#[derive(Clone, Copy)]
struct Move {
    slot: usize,
    hot: usize,
    /// The expert that gives the slot up. A refill after a loan has none.
    cold: Option<usize>,
    /// The cold expert took a spare, so the hot one owes its cell. Otherwise it keeps it, which is
    /// how the experts in lendable slots stay duplicated.
    owes_cell: bool,
}

impl Move {
    /// Keeps both experts out of other swaps.
    fn fix(&self, store: &Shared) {
        let heat = &mut store.table.lock().heat;
        self.cold
            .into_iter()
            .chain([self.hot])
            .for_each(|expert| heat.set(expert, Standing::Fixed));
    }
}

impl Mover {
    pub fn new(spares: Spares) -> Self {
        let (evicting, draining, rehoming) = Default::default();
        Self { spares, evicting, draining, empty: Vec::new(), filling: Vec::new(), rehoming }
    }

    /// Begins as many of `swaps` as a round and the spares allow.
    pub fn begin(&mut self, store: &Shared, swaps: Vec<Swap>) -> Result<()> {
        // Only a failed fill leaves slots here. Until it works, evicting would drain the cache.
        if !self.empty.is_empty() {
            return Ok(());
        }
        let (mut downloads, mut allowed) = (Vec::new(), store.swaps.per_round);
        for Swap { hot, cold } in swaps {
            let table = store.table.lock();
            let (class, leaving) = (table.heat.class(hot), &table.entries[cold]);
            let Some(slot) = leaving.slot.as_ref().filter(|_| allowed > 0) else { break };
            // In place of a newcomer from the file, the cold expert drops to the file.
            let owes_cell = leaving.cell.is_none() && table.entries[hot].cell.is_some();
            let step = Move { slot: slot.number, hot, cold: Some(cold), owes_cell };
            let memory = slot.memory.clone();
            drop(table);
            if owes_cell {
                let Some(spare) = self.spares.take(class) else { continue };
                downloads.push((step, class, memory, spare));
            } else {
                step.fix(store);
                self.evict(store, step, None);
            }
            allowed -= 1;
        }
        let mut batch: Vec<_> =
            downloads.iter_mut().map(|(.., slot, spare)| (&*slot, spare)).collect();
        let enqueued = if batch.is_empty() { Ok(()) } else { store.swap_link.download(&mut batch) };
        for (step, class, _, spare) in downloads {
            if enqueued.is_ok() {
                step.fix(store);
                self.evicting.push((step, spare));
            } else {
                self.spares.put_back(class, spare);
            }
        }
        enqueued
    }

    /// Brings `expert` back into a slot that was lent.
    pub fn refill(&mut self, expert: usize, CacheSlot { number, memory }: CacheSlot) {
        let step = Move { slot: number, hot: expert, cold: None, owes_cell: false };
        self.draining.push((step, memory));
    }

    /// Takes every step that needs no waiting for the device.
    pub fn advance(&mut self, store: &Shared) -> Result<()> {
        for (step, cell) in landed(&mut self.evicting)? {
            self.evict(store, step, Some(cell));
        }
        for (step, memory) in landed(&mut self.filling)? {
            self.publish(store, step, memory);
        }
        if self.draining.len() + self.rehoming.len() > 0 || self.spares.await_readers() {
            store.retirement.poll()?;
            self.spares.collect();
        }
        for (cold, home) in unique(&mut self.rehoming) {
            self.rehome(store, cold, home);
        }
        let drained = unique(&mut self.draining).into_iter();
        self.empty.extend(drained.map(|(step, memory)| (step, Transfer::new(memory))));
        self.fill(store)
    }

    /// Advances until all that is left is blocked by live leases.
    pub fn settle(&mut self, store: &Shared) -> Result<()> {
        let mut has_waited = false;
        loop {
            self.advance(store)?;
            if self.evicting.len() + self.filling.len() > 0 {
                let downloads = self.evicting.iter_mut().map(|(_, spare)| spare.wait().map(drop));
                let uploads = self.filling.iter_mut().map(|(_, slot)| slot.wait().map(drop));
                downloads.rev().chain(uploads.rev()).collect::<Result<(), _>>()?;
                has_waited = false;
            } else if self.is_idle() || mem::replace(&mut has_waited, true) {
                return Ok(());
            } else {
                store.retirement.wait()?;
            }
        }
    }

    /// Whether a move has its eye on a slot from `first` on.
    pub fn touches_slots_from(&self, first: usize) -> bool {
        let evicting = self.evicting.iter().map(|(step, _)| step);
        let draining = self.draining.iter().map(|(step, _)| step);
        let written = self.empty.iter().chain(&self.filling).map(|(step, _)| step);
        evicting.chain(draining).chain(written).any(|step| step.slot >= first)
    }

    fn is_idle(&self) -> bool {
        self.rehoming.is_empty() && !self.spares.await_readers() && !self.touches_slots_from(0)
    }

    fn evict(&mut self, store: &Shared, step: Move, cell: Option<HostBuffer>) {
        let mut table = store.table.lock();
        let cold = mem::replace(&mut table.occupants[step.slot], step.hot);
        let entry = &mut table.entries[cold];
        if let Some(cell) = cell {
            entry.cell = Some(Arc::new(cell));
        }
        self.draining.extend(entry.slot.take().map(|slot| (step, slot.memory)));
    }

    fn fill(&mut self, store: &Shared) -> Result<()> {
        if self.empty.is_empty() {
            return Ok(());
        }
        let table = store.table.lock();
        let cells: Vec<_> =
            self.empty.iter().map(|(step, _)| table.entries[step.hot].cell.clone()).collect();
        drop(table);
        let deliveries = self.empty.iter_mut().zip(&cells).map(|((step, slot), cell)| Delivery {
            expert: step.hot,
            cell: cell.as_ref(),
            slot,
        });
        store.stager.deliver(&store.swap_link, Reading::Repeatedly, deliveries)?;
        self.filling.append(&mut self.empty);
        Ok(())
    }

    fn publish(&mut self, store: &Shared, step: Move, memory: DeviceBuffer) {
        let mut table = store.table.lock();
        let entry = &mut table.entries[step.hot];
        entry.slot = Some(CacheSlot { number: step.slot, memory: Arc::new(memory) });
        let owed = entry.cell.take_if(|_| step.owes_cell);
        table.heat.set(step.hot, Standing::Cached);
        let Some(cold) = step.cold else { return };
        table.stats.swaps += 1;
        match owed {
            // Only a pinned cell can be a spare, so the cold expert has to give its one back.
            Some(home) if home.memory() != HostMemory::Pinned => self.rehoming.push((cold, home)),
            owed => {
                table.heat.set(cold, Standing::Outside);
                owed.into_iter().for_each(|cell| self.spares.recycle(table.heat.class(cold), cell));
            }
        }
    }

    fn rehome(&mut self, store: &Shared, cold: usize, mut home: HostBuffer) {
        let Some(spare) = store.table.lock().entries[cold].cell.clone() else { return };
        home.copy_from_slice(&spare);
        let mut table = store.table.lock();
        table.entries[cold].cell = Some(Arc::new(home));
        table.heat.set(cold, Standing::Outside);
        self.spares.recycle(table.heat.class(cold), spare);
    }
}

/// Takes out the leading transfers that are over. They share a queue, so they end in order.
fn landed<B>(list: &mut Vec<(Move, Transfer<B>)>) -> Result<Vec<(Move, B)>> {
    let mut count = 0;
    while count < list.len() && list[count].1.poll()? {
        count += 1;
    }
    list.drain(..count).map(|(step, transfer)| Ok((step, transfer.finish()?))).collect()
}
