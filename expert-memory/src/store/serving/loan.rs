//! Lending the cold end of the cache as scratch VRAM.

use std::{fmt, ops::Range, sync::Arc};

use hostpin_hal::{Held, Hold, Timeline};

use super::{Shared, choice::Standing, sizing, table::CacheSlot};
use crate::{Error, Result, warning::human};

/// Cache slots that the engine may use as it likes, such as for a prompt's activations.
///
/// Their experts are misses meanwhile. Dropping the loan starts the refill, which follows the work
/// enqueued on the engine's timeline and goes on with [`Store::advance`](super::Store::advance).
pub struct Loan {
    store: Arc<Shared>,
    timeline: Arc<dyn Timeline>,
    slots: Vec<(usize, CacheSlot)>,
    ranges: Vec<Range<u64>>,
}

impl Loan {
    pub(super) fn new(
        store: &Arc<Shared>,
        bytes: u64,
        timeline: &Arc<dyn Timeline>,
    ) -> Result<Self> {
        timeline.check_not_capturing()?;
        let mut mover = store.mover.lock();
        let occupants = store.table.lock().occupants.clone();
        let sizes = store.inventory.sizes(&occupants);
        let cache: u64 = sizes.iter().map(|&size| size as u64).sum();
        if bytes == 0 || bytes > cache {
            let (bytes, cache) = (human(bytes), human(cache));
            return Err(Error::Invalid(format!("a cache of {cache} cannot lend {bytes}")));
        }
        let first = sizing::tail_start(&sizes, bytes);
        mover.settle(store)?;
        if mover.touches_slots_from(first) {
            return Err(Error::Busy("a swap in the slots to lend waits for a live lease"));
        }

        // Out of the table first, so that no new lease can name them.
        let mut table = store.table.lock();
        let experts = table.occupants[first..].to_vec();
        if experts.iter().any(|&expert| table.entries[expert].slot.is_none()) {
            return Err(Error::Busy("another loan is out"));
        }
        let take = |expert: usize| Some((expert, table.entries[expert].slot.take()?));
        let mut slots: Vec<_> = experts.into_iter().filter_map(take).collect();
        drop(table);

        let retired = store.retirement.wait();
        let is_free = slots.iter_mut().all(|(_, slot)| Arc::get_mut(&mut slot.memory).is_some());
        let mut table = store.table.lock();
        if retired.is_err() || !is_free {
            for (expert, slot) in slots {
                table.entries[expert].slot = Some(slot);
            }
            return retired.and(Err(Error::Busy("a live lease names a slot to lend")));
        }
        slots.iter().for_each(|&(expert, _)| table.heat.set(expert, Standing::Fixed));
        drop(table);

        let ranges = slots.chunk_by(|a, b| a.1.memory.precedes(&b.1.memory)).map(|run| {
            let start = run[0].1.memory.address();
            start..start + run.iter().map(|(_, slot)| slot.memory.len() as u64).sum::<u64>()
        });
        Ok(Self {
            store: store.clone(),
            timeline: timeline.clone(),
            ranges: ranges.collect(),
            slots,
        })
    }

    /// The device addresses that are lent, one range for each segment of the cache. A loan within
    /// [`Config::lendable_bytes`](crate::Config::lendable_bytes) is one range, unless the driver
    /// refuses an allocation of that size.
    pub fn ranges(&self) -> &[Range<u64>] {
        &self.ranges
    }

    /// All that is lent, which is at least what was asked for.
    pub fn bytes(&self) -> u64 {
        self.ranges.iter().map(|range| range.end - range.start).sum()
    }

    /// Ends the loan, and waits for the engine's work and for the refill.
    pub fn give_back(self) -> Result<()> {
        let store = self.store.clone();
        drop(self);
        store.checked(|| store.mover.lock().settle(&store))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if self.store.leak_if_forked() {
            return;
        }
        let memory = self.slots.iter().map(|(_, slot)| slot.memory.clone() as Held).collect();
        self.store.retirement.push(Hold::new(self.timeline.clone(), memory));
        let mut mover = self.store.mover.lock();
        self.slots.drain(..).for_each(|(expert, slot)| mover.refill(expert, slot));
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan").field("ranges", &self.ranges).finish_non_exhaustive()
    }
}
