//! The three copies that move an expert: up to a slot, back to a cell, and from cell to cell.
//!
//! Each takes its buffers out of the table, calls the driver with no lock on that, and puts them
//! back. So does a copy that fails, or whose source panics.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::Arc,
};

use hostpin_hal::{Hold, HostBuffer};
use parking_lot::MutexGuard;

use super::{Copier, copier::Target, stager::Delivery};
use crate::{
    Error, Result, Tier,
    inventory::Reading,
    store::{
        cache::{Cache, Table},
        placement::{CellId, Load, Passed, Rehoming, WriteBack},
    },
};

/// Write-backs get a fence after about this much, so that a miss waits little for its victim's.
const WRITE_BACK_BATCH: usize = 16 << 20;

/// Uploads with their buffers, which only [`Cache::send`] gives back.
#[must_use]
pub(in crate::store) struct Shipment {
    parcels: Vec<(Load, Option<Arc<HostBuffer>>, Target)>,
    /// What has to pass before the ring slots among them are written.
    readers: Vec<Hold>,
}

impl Table {
    pub fn pack(&mut self, loads: Vec<Load>) -> Shipment {
        let mut readers: Vec<Hold> =
            loads.iter().flat_map(|load| self.handles.readers(load.slot)).cloned().collect();
        readers.dedup();
        let parcel = |load: Load| {
            let cell = load.cell.map(|cell| self.handles.cell(cell));
            (load, cell, self.handles.take_slot(load.slot))
        };
        Shipment { parcels: loads.into_iter().map(parcel).collect(), readers }
    }
}

impl Shipment {
    pub fn experts(&self) -> impl Iterator<Item = usize> {
        self.parcels.iter().map(|(load, ..)| load.expert)
    }
}

impl Cache {
    /// Enqueues the uploads, and returns a hold that passes when all are over, if there are any.
    pub fn send(
        &self,
        shipment: Shipment,
        copier: &Copier,
        reading: Reading,
    ) -> Result<Option<Hold>> {
        let Shipment { mut parcels, readers } = shipment;
        if parcels.is_empty() {
            return Ok(None);
        }
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            readers.iter().try_for_each(|reader| reader.order_before(copier.queue.timeline()))?;
            let deliveries = parcels.iter_mut().map(|(load, cell, slot)| Delivery {
                expert: load.expert,
                cell: cell.as_ref(),
                slot,
            });
            self.stager.deliver(copier, reading, deliveries)
        }));
        let (arrival, unreadable) = match &outcome {
            Ok(Ok(arrival)) => (arrival.clone(), None),
            Ok(Err(Error::Read { expert, .. })) => (None, self.inventory.index_of(*expert).ok()),
            _ => (None, None),
        };
        let end = arrival.clone().unwrap_or_else(|| copier.end());

        let ends = parcels.iter().flat_map(|(load, ..)| load.ends()).collect();
        let mut table = self.table.lock();
        for (load, _, slot) in parcels {
            table.handles.put_slot(load.slot, slot);
            if let Some(arrival) = &arrival {
                table.handles.set_arrival(load.slot, arrival);
                table.stats.swaps += u64::from(table.placement.sent(&load));
            } else {
                table.placement.not_sent(&load, unreadable == Some(load.expert));
            }
        }
        self.log_changes(table);
        self.retirement.push(end, ends);
        outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))
    }

    /// Sends experts to the slots that they were promised, for as long as `takes` agrees.
    pub fn send_promised(
        &self,
        takes: impl FnMut(usize, Tier) -> bool,
        reading: Reading,
    ) -> Result<Option<Hold>> {
        let mut table = self.table.lock();
        let loads = table.placement.fill_promised(takes);
        let shipment = table.pack(loads);
        self.log_changes(table);
        self.send(shipment, &self.background, reading)
    }

    /// Enqueues the downloads on a queue of their own, so that they overlap uploads. With a
    /// `piece`, each of so many bytes is a call of its own.
    pub fn write_back(&self, write_backs: &[WriteBack], piece: Option<usize>) -> Result<()> {
        let per_batch = (WRITE_BACK_BATCH / self.inventory.largest()).max(1);
        let batches = write_backs.chunks(per_batch);
        batches.map(|batch| self.write_back_batch(batch, piece)).fold(Ok(()), Result::and)
    }

    /// Frees pinned cells for the standby, by copies on the host.
    pub fn rehome(&self) -> Result<()> {
        let moves = self.table.lock().placement.begin_rehoming();
        if moves.is_empty() {
            return Ok(());
        }
        let written = moves.iter().try_for_each(|it| self.await_write(it.from));
        let mut table = self.table.lock();
        if written.is_err() {
            moves.iter().for_each(|it| table.placement.rehomed(it, false));
            return written;
        }
        let copy = |&Rehoming { expert, from, to }: &Rehoming| {
            (expert, table.handles.cell(from), table.handles.take_whole_cell(to))
        };
        let copies = moves.iter().map(copy).collect();
        let homes = MutexGuard::unlocked(&mut table, || self.stager.copy_cells(copies));
        for (rehoming, home) in moves.iter().zip(homes) {
            table.handles.put_cell(rehoming.to, home);
            table.placement.rehomed(rehoming, true);
        }
        Ok(())
    }

    /// Waits for the write-back to `cell` that is under way, if one is.
    pub fn await_write(&self, cell: CellId) -> Result<()> {
        let Some(write) = self.table.lock().handles.write_of(cell).cloned() else { return Ok(()) };
        self.meters.link_time.time(|| write.wait())?;
        self.table.lock().finish_cell(cell);
        Ok(())
    }

    fn write_back_batch(&self, batch: &[WriteBack], piece: Option<usize>) -> Result<()> {
        let mut table = self.table.lock();
        let take = |it: &WriteBack| {
            let size = self.inventory.size(it.expert);
            (table.handles.take_slot(it.slot), table.handles.take_cell(it.cell), size)
        };
        let mut copies: Vec<_> = batch.iter().map(take).collect();
        drop(table);

        let ends = copies.iter_mut().map(|(slot, cell, size)| (slot, cell, *size));
        let enqueued = self.write_backs.queue.write_back_in_pieces(ends, piece);
        let end = enqueued.as_ref().map_or_else(|_| self.write_backs.end(), Hold::clone);
        let bytes = copies.iter().map(|(.., size)| *size as u64).sum();

        let mut table = self.table.lock();
        for (write_back, (slot, cell, _)) in batch.iter().zip(copies) {
            table.handles.put_slot(write_back.slot, slot);
            table.handles.put_writing_cell(write_back.cell, cell, &end);
            table.placement.written_back(write_back, enqueued.is_ok());
        }
        drop(table);
        let written = |it: &WriteBack| Passed::Written { slot: it.slot, cell: it.cell };
        self.retirement.push(end, batch.iter().map(written).collect());
        enqueued?;
        self.write_backs.bytes.add(bytes);
        Ok(())
    }
}
