//! The record of what is pinned.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::{Mutex, MutexGuard};

use crate::{Error, Result, os::Process};

/// What the owning types have pinned, through every allocator that shares this ledger.
///
/// It holds all loads together to a policy's [`max_total`](crate::ChunkPolicy::max_total), and
/// keeps any byte from being pinned twice, which some drivers do not survive.
#[derive(Debug, Default)]
pub struct PinLedger {
    bytes: AtomicUsize,
    /// The end of each pin, by its start.
    ranges: Mutex<BTreeMap<usize, usize>>,
    process: OnceLock<Process>,
}

impl PinLedger {
    /// The ledger of every real driver in this process.
    pub fn of_process() -> &'static Self {
        static LEDGER: PinLedger = PinLedger {
            bytes: AtomicUsize::new(0),
            ranges: Mutex::new(BTreeMap::new()),
            process: OnceLock::new(),
        };
        &LEDGER
    }

    /// The bytes that are pinned now.
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Whether any of `addresses` is pinned now.
    pub fn overlaps(&self, addresses: &Range<usize>) -> bool {
        self.ranges().is_some_and(|ranges| overlaps(&ranges, addresses))
    }

    /// Counts `len` bytes as pinned, unless that passes `most`.
    pub(crate) fn charge(&self, len: usize, most: Option<usize>) -> Result<()> {
        let within = |total: &usize| most.is_none_or(|most| *total <= most);
        let charged =
            self.bytes.fetch_update(Relaxed, Relaxed, |it| it.checked_add(len).filter(within));
        charged
            .map(drop)
            .map_err(|_| Error::Refused { call: "the backend's limit on all pins", code: 0 })
    }

    pub(crate) fn refund(&self, len: usize) {
        self.bytes.fetch_sub(len, Relaxed);
    }

    /// Notes `addresses` as pinned, unless some of them are.
    pub(crate) fn claim(&self, addresses: &Range<usize>) -> Result<()> {
        let Some(mut ranges) = self.ranges() else { return Ok(()) };
        if overlaps(&ranges, addresses) {
            return Err(Error::Invalid(format!(
                "some of the memory at {:#x} is pinned already; \
                 pin blocks that overlap or share a page in one call",
                addresses.start
            )));
        }
        ranges.insert(addresses.start, addresses.end);
        Ok(())
    }

    pub(crate) fn release(&self, addresses: &Range<usize>) {
        if let Some(mut ranges) = self.ranges() {
            ranges.remove(&addresses.start);
        }
    }

    /// Nothing in a forked child, where the ranges are the parent's and the lock may be held.
    fn ranges(&self) -> Option<MutexGuard<'_, BTreeMap<usize, usize>>> {
        self.process.get_or_init(Process::current).is_current().then(|| self.ranges.lock())
    }
}

fn overlaps(ranges: &BTreeMap<usize, usize>, addresses: &Range<usize>) -> bool {
    let last_before_end = ranges.range(..addresses.end).next_back();
    last_before_end.is_some_and(|(_, &end)| end > addresses.start)
}
