//! Giving experts to an engine: where they are, or brought to the device.

use std::{
    fmt, mem,
    panic::{self, AssertUnwindSafe},
    sync::Arc,
};

use hostpin_hal::{Hold, Timeline};

use super::{Shared, ring::Claim, stager::Delivery, table::Place};
use crate::{ExpertId, ExpertView, Result, inventory::Reading};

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
    places: Vec<Place>,
    ring_slots: Vec<usize>,
}

impl Lease {
    /// Leases `ids` where they are, and then takes the step `then`. A request that fails counts no
    /// use, so trying it again does not heat its experts twice.
    pub(super) fn new(
        store: &Arc<Shared>,
        ids: &[ExpertId],
        timeline: &Arc<dyn Timeline>,
        then: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Self> {
        timeline.check_not_capturing()?;
        let experts = store.indices(ids)?;
        let places = store.table.lock().places(&experts);
        let hits = places.iter().filter(|place| matches!(place, Place::Device(_))).count();
        let (timeline, ring_slots) = (timeline.clone(), Vec::new());
        let mut lease = Self { store: store.clone(), timeline, experts, places, ring_slots };
        then(&mut lease)?;
        store.table.lock().count(&lease.experts, hits);
        Ok(lease)
    }

    /// Brings the misses into the ring, and makes the timeline wait for them.
    pub(super) fn fetch(&mut self) -> Result<()> {
        let claim = self.store.bring(&self.experts, &self.places)?;
        self.ring_slots = claim.slots.values().map(|claimed| claimed.slot).collect();
        for (expert, place) in self.experts.iter().zip(&mut self.places) {
            if let Some(claimed) = claim.slots.get(expert) {
                *place = Place::Device(claimed.anchor.clone());
            }
        }
        Ok(claim.arrivals.iter().try_for_each(|arrival| arrival.order_before(&self.timeline))?)
    }

    /// The experts, in the order in which they were asked for.
    pub fn experts(&self) -> impl ExactSizeIterator<Item = ExpertView<'_>> {
        (0..self.experts.len()).map(|position| self.view(position))
    }

    /// The expert that was asked for at `position`.
    pub fn get(&self, position: usize) -> Option<ExpertView<'_>> {
        (position < self.experts.len()).then(|| self.view(position))
    }

    fn view(&self, position: usize) -> ExpertView<'_> {
        let (device, host) = match &self.places[position] {
            Place::Device(memory) => (Some(memory.address()), None),
            Place::Host(cell) => (None, Some(&**cell)),
            Place::File => (None, None),
        };
        ExpertView { inventory: &self.store.inventory, index: self.experts[position], device, host }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.store.leak_if_forked() {
            return;
        }
        let reader = Hold::new(self.timeline.clone(), vec![Arc::new(mem::take(&mut self.places))]);
        if !self.ring_slots.is_empty() {
            self.store.ring.lock().release(self.ring_slots.drain(..), Some(&reader));
        }
        self.store.retirement.push(reader);
    }
}

impl Shared {
    fn indices(&self, ids: &[ExpertId]) -> Result<Vec<usize>> {
        let mut experts = Vec::with_capacity(ids.len());
        for &id in ids {
            experts.push(self.inventory.index_of(id)?);
        }
        Ok(experts)
    }

    /// Starts bringing the misses among `ids` into the ring.
    pub(super) fn prefetch(&self, ids: &[ExpertId]) -> Result<()> {
        let experts = self.indices(ids)?;
        let places = self.table.lock().places(&experts);
        let claim = self.bring(&experts, &places)?;
        self.ring.lock().release(claim.slots.values().map(|claimed| claimed.slot), None);
        Ok(())
    }

    /// Claims a ring slot for each expert that is not on the device, and enqueues those that the
    /// ring does not have yet. The caller releases the claim.
    fn bring(&self, experts: &[usize], places: &[Place]) -> Result<Claim> {
        let mut misses: Vec<_> = experts
            .iter()
            .zip(places)
            .filter_map(|(&expert, place)| match place {
                Place::Device(_) => None,
                Place::Host(cell) => Some((expert, Some(cell))),
                Place::File => Some((expert, None)),
            })
            .collect();
        if misses.is_empty() {
            return Ok(Claim::default());
        }
        misses.sort_by_key(|miss| miss.0);
        misses.dedup_by_key(|miss| miss.0);
        let distinct: Vec<_> = misses.iter().map(|miss| miss.0).collect();
        let mut claim = self.ring.lock().claim(&distinct)?;

        let link = &self.fetch_link;
        let deliveries = claim.vacancies.iter_mut().map(|vacancy| Delivery {
            expert: vacancy.expert,
            cell: misses[distinct.partition_point(|&other| other < vacancy.expert)].1,
            slot: &mut vacancy.target,
        });
        // The source is the engine's code. If it panics, the ring must still get its slots back.
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            claim
                .readers
                .iter()
                .try_for_each(|reader| reader.order_before(link.queue.timeline()))?;
            self.stager.deliver(link, Reading::Repeatedly, deliveries)
        }));

        let (mut ring, vacancies) = (self.ring.lock(), mem::take(&mut claim.vacancies));
        if let Ok(Ok(arrival)) = &outcome {
            ring.restore(vacancies, arrival.as_ref());
        } else {
            ring.restore(vacancies, None);
            ring.release(claim.slots.values().map(|claimed| claimed.slot), None);
        }
        drop(ring);
        claim.arrivals.extend(outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))?);
        Ok(claim)
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("experts", &self.experts.len()).finish_non_exhaustive()
    }
}
