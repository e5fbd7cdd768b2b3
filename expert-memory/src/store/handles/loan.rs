//! Lending the cold end of the cache as scratch VRAM.

use std::{fmt, ops::Range, sync::Arc};

use hostpin_hal::{Hold, Timeline};

use crate::{
    Result,
    store::{
        placement::{Passed, Place},
        shared::Shared,
        upkeep::Lent,
    },
};

/// Cache slots that the engine may use as it likes, such as for a prompt's activations.
///
/// Their experts are misses meanwhile. Dropping the loan starts the refill, which follows the work
/// enqueued on the engine's timeline and goes on with [`Store::advance`](crate::Store::advance).
pub struct Loan {
    lent: Arc<Lent>,
    store: Arc<Shared>,
    timeline: Arc<dyn Timeline>,
}

impl Loan {
    pub(in crate::store) fn new(
        store: &Arc<Shared>,
        bytes: u64,
        timeline: &Arc<dyn Timeline>,
    ) -> Result<Self> {
        timeline.check_not_capturing()?;
        let lent = store.cache.upkeep_between_steps()?.lend(bytes)?;
        Ok(Self { store: store.clone(), timeline: timeline.clone(), lent })
    }

    /// The device addresses that are lent, one range for each segment of the cache. A loan within
    /// [`Config::lendable_bytes`](crate::Config::lendable_bytes) is one range, or one for each
    /// array of each bank, unless the driver refuses an allocation of that size.
    pub fn ranges(&self) -> &[Range<u64>] {
        &self.lent.ranges
    }

    /// All that is lent, which is at least what was asked for.
    pub fn bytes(&self) -> u64 {
        self.lent.ranges.iter().map(|range| range.end - range.start).sum()
    }

    /// Ends the loan, and waits for the engine's work and for the refill. During a step it ends the
    /// loan, but cannot wait, and is [`Error::Busy`](crate::Error::Busy).
    pub fn give_back(self) -> Result<()> {
        let store = self.store.clone();
        drop(self);
        store.checked(|cache| cache.upkeep_between_steps()?.swapper.settle())
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if self.store.leak_if_forked() {
            return;
        }
        let passed = self.lent.slots.iter().map(|&slot| Passed::Left(Place::Slot(slot))).collect();
        let borrower = Hold::new(self.timeline.clone(), Vec::new());
        self.store.cache.engine.fences.push(borrower, passed);
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan").field("ranges", &self.lent.ranges).finish_non_exhaustive()
    }
}
