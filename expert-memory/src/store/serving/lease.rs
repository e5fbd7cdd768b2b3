//! Giving experts to an engine: where they are, or brought to the device.

use std::{fmt, sync::Arc};

use hostpin_hal::{Hold, Timeline};
use parking_lot::MutexGuard;

use crate::{
    Error, ExpertId, ExpertView, Result, Tier,
    inventory::Reading,
    store::{
        Shared,
        cache::Table,
        memory::Home,
        placement::{CellId, Claim, Load, MOVING, Need, Passed, Place, RING_HELD, SlotId},
    },
};

/// Experts that stay where they are for as long as the engine uses them.
///
/// Drop the lease once the work that reads them is enqueued. That records a fence on the engine's
/// timeline, and nothing that the lease named is reused before the fence has passed. A lease keeps
/// its store alive.
///
/// No lease is given on a stream that is being captured into a graph. One that is dropped during a
/// capture is kept until that has ended. A graph that reads its experts needs it for every launch.
pub struct Lease {
    store: Arc<Shared>,
    timeline: Arc<dyn Timeline>,
    experts: Vec<usize>,
    /// The lease is a user of each.
    spots: Vec<Spot>,
}

enum Spot {
    Device {
        slot: SlotId,
        address: u64,
        number: Option<u32>,
        is_in_ring: bool,
    },
    /// Pages of the file are not lent: they have no one image, and a read of them could fault.
    Outside {
        cell: Option<CellId>,
        home: Home,
    },
}

impl Lease {
    pub(in crate::store) fn where_they_are(
        store: &Arc<Shared>,
        ids: &[ExpertId],
        timeline: &Arc<dyn Timeline>,
    ) -> Result<Self> {
        let experts = indices(store, ids, timeline)?;
        let cache = &store.cache;
        let mut table = cache.table_for(&experts)?;
        if table.placement.any_is_arriving(&experts) {
            drop(table);
            cache.retirement.poll()?;
            table = cache.table_for(&experts)?;
        }
        table.check_between_steps()?;
        let lease = |&expert: &usize| {
            let (place, tier) = table.placement.lease(expert);
            table.count(expert, tier, cache.inventory.size(expert));
            table.spot(place)
        };
        let spots = experts.iter().map(lease).collect();
        drop(table);
        Ok(Self { store: store.clone(), timeline: timeline.clone(), experts, spots })
    }

    /// Brings the misses to the device, and makes the timeline wait for them. A request that fails
    /// counts no use.
    pub(in crate::store) fn on_device(
        store: &Arc<Shared>,
        ids: &[ExpertId],
        timeline: &Arc<dyn Timeline>,
    ) -> Result<Self> {
        Self::fetch(store, ids, timeline, Table::check_between_steps)
    }

    /// The same, for the step that is under way.
    pub(in crate::store) fn for_step(
        store: &Arc<Shared>,
        ids: &[ExpertId],
        timeline: &Arc<dyn Timeline>,
    ) -> Result<Self> {
        Self::fetch(store, ids, timeline, |_| Ok(()))
    }

    fn fetch(
        store: &Arc<Shared>,
        ids: &[ExpertId],
        timeline: &Arc<dyn Timeline>,
        check: fn(&Table) -> Result<()>,
    ) -> Result<Self> {
        let (lease, tiers, arrivals) = Self::bring(store, ids, timeline, Need::Now, check)?;
        arrivals.iter().try_for_each(|arrival| arrival.order_before(timeline))?;
        let mut table = store.cache.table.lock();
        for (&expert, tier) in lease.experts.iter().zip(tiers) {
            table.count(expert, tier, store.cache.inventory.size(expert));
        }
        drop(table);
        Ok(lease)
    }

    /// Starts bringing the misses, for a fetch to come.
    pub(in crate::store) fn prefetch(store: &Arc<Shared>, ids: &[ExpertId]) -> Result<()> {
        Self::bring(store, ids, &store.host, Need::Soon, Table::check_between_steps).map(drop)
    }

    /// The experts, in the order in which they were asked for.
    pub fn experts(&self) -> impl ExactSizeIterator<Item = ExpertView<'_>> {
        (0..self.experts.len()).map(|position| self.view(position))
    }

    /// The expert that was asked for at `position`.
    pub fn get(&self, position: usize) -> Option<ExpertView<'_>> {
        (position < self.experts.len()).then(|| self.view(position))
    }

    /// Each expert's slot in the [`Bank`](super::Bank) of its layer, in the order in which they
    /// were asked for. After a fetch from a store with banks, every expert has one.
    pub fn slots(&self) -> impl ExactSizeIterator<Item = Option<u32>> {
        self.spots.iter().map(|spot| match spot {
            Spot::Device { number, .. } => *number,
            _ => None,
        })
    }

    /// Returns where each expert was found too, and what must pass before they are read.
    fn bring(
        store: &Arc<Shared>,
        ids: &[ExpertId],
        timeline: &Arc<dyn Timeline>,
        need: Need,
        check: fn(&Table) -> Result<()>,
    ) -> Result<(Self, Vec<Tier>, Vec<Hold>)> {
        let mut experts = indices(store, ids, timeline)?;
        let cache = &store.cache;
        let (mut table, Claim { slots, tiers, mut loads }) =
            claim(store, &mut experts, need, check)?;
        let is_slow =
            |load: &mut Load| need == Need::Soon && !table.handles.home(load.cell).is_pinned_cell();
        let slow = loads.extract_if(.., is_slow).collect();
        let slow = table.reserve(slow, &cache.inventory);
        let shipment = table.pack(loads);
        let arrivals = slots.iter().filter_map(|&slot| table.handles.arrival(slot));
        let mut arrivals: Vec<Hold> = arrivals.cloned().collect();
        arrivals.dedup();
        let spots = slots.into_iter().map(|slot| table.spot(Place::Slot(slot))).collect();
        drop(table);

        let lease = Self { store: store.clone(), timeline: timeline.clone(), experts, spots };
        slow.into_iter().for_each(|slow| store.courier.prefetch(cache, slow));
        let bytes = shipment.loads().map(|load| cache.inventory.size(load.expert) as u64).sum();
        arrivals.extend(cache.send(shipment, &cache.fetches, Reading::Miss)?);
        if need == Need::Now {
            cache.meters.awaited_bytes.add(bytes);
        }
        Ok((lease, tiers, arrivals))
    }

    fn view(&self, position: usize) -> ExpertView<'_> {
        let (device, host) = match &self.spots[position] {
            Spot::Device { address, .. } => (Some(*address), None),
            Spot::Outside { home, .. } => (None, home.cell().map(Arc::as_ref)),
        };
        let inventory = &self.store.cache.inventory;
        ExpertView { inventory, index: self.experts[position], device, host }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.store.leak_if_forked() {
            return;
        }
        let cache = &self.store.cache;
        let reader = Hold::new(self.timeline.clone(), Vec::new());
        let mut table: Option<MutexGuard<Table>> = None;
        let end = |spot: Spot| match spot {
            Spot::Device { slot, is_in_ring, .. } => {
                if is_in_ring {
                    let table = table.get_or_insert_with(|| cache.table.lock());
                    table.handles.add_reader(slot, &reader);
                    table.placement.unclaim(slot);
                }
                Passed::Left(Place::Slot(slot))
            }
            Spot::Outside { cell, .. } => Passed::Left(cell.map_or(Place::File, Place::Cell)),
        };
        let ends = self.spots.drain(..).map(end).collect();
        drop(table);
        cache.retirement.push(reader, ends);
        cache.retirement.drop_spent();
    }
}

impl Table {
    fn count(&mut self, expert: usize, found_in: Tier, bytes: usize) {
        self.placement.count(expert, 1);
        self.stats.count(found_in, bytes, 1);
    }

    fn spot(&self, place: Place) -> Spot {
        match place {
            Place::Slot(slot) => Spot::Device {
                slot,
                address: self.handles.address(slot),
                number: self.handles.number(slot),
                is_in_ring: self.placement.is_in_ring(slot),
            },
            Place::Cell(cell) => {
                Spot::Outside { cell: Some(cell), home: self.handles.home(Some(cell)) }
            }
            Place::File => Spot::Outside { cell: None, home: Home::Source },
        }
    }
}

/// Finds slots for `experts`. Where the courier has one of them, or slots that they need, a fetch
/// waits for it and a prefetch leaves experts out.
fn claim<'a>(
    store: &'a Shared,
    experts: &mut Vec<usize>,
    need: Need,
    check: fn(&Table) -> Result<()>,
) -> Result<(MutexGuard<'a, Table>, Claim)> {
    let cache = &store.cache;
    loop {
        let mut table = cache.table_once_written(|it| it.unwritten_misses(experts))?;
        check(&table)?;
        if need == Need::Soon {
            experts.retain(|expert| !table.coming.contains(expert));
        } else if let Some(&expert) = experts.iter().find(|it| table.coming.contains(it)) {
            cache.await_errand(&mut table, expert);
            continue;
        }
        match (table.placement.claim(experts, need), table.coming.first()) {
            (Err(Error::Busy(RING_HELD)), Some(_)) if need == Need::Soon => experts.clear(),
            (Err(Error::Busy(RING_HELD)), Some(&expert)) => cache.await_errand(&mut table, expert),
            (Err(Error::Busy(MOVING)), _) => {
                drop(table);
                // Whoever moves the bank has the mover until that is done.
                store.mover.lock().restore_rings(cache)?;
            }
            (claim, _) => return Ok((table, claim?)),
        }
    }
}

fn indices(store: &Shared, ids: &[ExpertId], timeline: &Arc<dyn Timeline>) -> Result<Vec<usize>> {
    timeline.check_not_capturing()?;
    let mut experts = Vec::with_capacity(ids.len());
    for &id in ids {
        experts.push(store.cache.inventory.index_of(id)?);
    }
    Ok(experts)
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("experts", &self.experts.len()).finish_non_exhaustive()
    }
}
