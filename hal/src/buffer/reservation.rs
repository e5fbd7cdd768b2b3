//! A range of device addresses, and what is mapped behind each page of it.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use parking_lot::Mutex;

use super::nonzero;
use crate::{Backend, Error, Held, Result};

pub(super) struct Reservation {
    backend: Arc<dyn Backend>,
    addresses: Range<u64>,
    page: u64,
    pages: Mutex<PageTable>,
}

#[derive(Default)]
struct PageTable {
    /// By address.
    entries: BTreeMap<u64, Entry>,
    /// What backs the pages that nothing else does: longest first, and the last is one page.
    fillers: Vec<SharedRange>,
}

struct Entry {
    len: usize,
    /// Without one, the memory is the mapping's own.
    source: Option<SharedRange>,
    is_filler: bool,
}

/// The whole of one mapping, which other reservations may map too.
#[derive(Clone)]
pub(super) struct SharedRange {
    pub address: u64,
    pub len: usize,
    pub _keep_mapped: Held,
}

/// Mapped pages. Dropping it unmaps them, so every user of the pages must hold it.
pub(super) struct Mapping {
    reservation: Arc<Reservation>,
    address: u64,
}

impl Reservation {
    pub fn new(backend: &Arc<dyn Backend>, len: usize) -> Result<Self> {
        let page = backend.device_page_size()?;
        let Some(len) = nonzero(len)?.checked_next_multiple_of(page) else {
            return Err(Error::Invalid(format!("reserving {len} bytes in pages of {page}")));
        };
        let address = backend.reserve_addresses(len)?;
        let addresses = address..address + len as u64;
        Ok(Self { backend: backend.clone(), addresses, page: page as u64, pages: Mutex::default() })
    }

    pub fn backend(&self) -> &Arc<dyn Backend> {
        &self.backend
    }

    pub fn addresses(&self) -> Range<u64> {
        self.addresses.clone()
    }

    /// The start of the page that has `address`.
    pub fn page_start(&self, address: u64) -> u64 {
        address - (address - self.addresses.start) % self.page
    }

    /// The end of the page that has the byte before `address`.
    pub fn page_end(&self, address: u64) -> u64 {
        self.page_start(address + self.page - 1)
    }

    /// Puts new memory behind whole pages, or else that of `source`, in place of any filler.
    pub fn map(
        self: &Arc<Self>,
        pages: Range<u64>,
        source: Option<SharedRange>,
    ) -> Result<Mapping> {
        let mut table = self.pages.lock();
        let below_end = table.entries.range(..pages.end).rev();
        let in_the_way = below_end.take_while(|&(start, it)| start + it.len as u64 > pages.start);
        let in_the_way = Vec::from_iter(in_the_way.map(|(&start, it)| (start, it.is_filler)));
        if pages.end > self.addresses.end || in_the_way.iter().any(|&(_, is_filler)| !is_filler) {
            return Err(Error::Invalid(format!(
                "the pages at {pages:x?} are not reserved and free"
            )));
        }
        for (start, _) in in_the_way {
            self.unmap(&mut table, start);
        }
        let entry = Entry { len: (pages.end - pages.start) as usize, source, is_filler: false };
        let mapped = self.insert(&mut table, pages.start, entry);
        self.refill(&mut table, pages.start);
        self.refill(&mut table, pages.end);
        mapped.map(|()| Mapping { reservation: self.clone(), address: pages.start })
    }

    /// Backs every page that has no memory with `fillers`, now and whenever pages are unmapped.
    /// With none, pages that are unmapped from now on stay so.
    pub fn set_fillers(&self, fillers: Vec<SharedRange>) -> Result<()> {
        let mut table = self.pages.lock();
        table.fillers = fillers;
        if table.fillers.is_empty() {
            return Ok(());
        }
        let starts = Vec::from_iter(table.entries.keys().copied().chain([self.addresses.end]));
        starts.into_iter().try_for_each(|start| self.fill_gap_before(&mut table, start))
    }

    /// Fills the gap that reaches `address`. Memory comes and goes whether or not that succeeds.
    fn refill(&self, table: &mut PageTable, address: u64) {
        if let Err(error) = self.fill_gap_before(table, address) {
            tracing::warn!("A kernel that reads an empty slot of a bank may fault: {error}.");
        }
    }

    /// Fills the pages between the last mapping that starts before `address` and the next one.
    fn fill_gap_before(&self, table: &mut PageTable, address: u64) -> Result<()> {
        let before = table.entries.range(..address).next_back();
        let start = before.map_or(self.addresses.start, |(start, it)| start + it.len as u64);
        let after = table.entries.range(address..).next();
        let mut end = after.map_or(self.addresses.end, |(&start, _)| start);
        // The short fillers come first in the gap, where the next pages will be mapped.
        for filler in table.fillers.clone() {
            while end - start >= filler.len as u64 {
                end -= filler.len as u64;
                let entry =
                    Entry { len: filler.len, source: Some(filler.clone()), is_filler: true };
                self.insert(table, end, entry)?;
            }
        }
        Ok(())
    }

    /// `entry` covers whole pages of the reservation, which have no entry yet.
    fn insert(&self, table: &mut PageTable, address: u64, entry: Entry) -> Result<()> {
        // SAFETY: the pages are reserved and not mapped. The entry keeps its source mapped.
        unsafe {
            match &entry.source {
                Some(source) => self.backend.share_pages(address, source.address, source.len),
                None => self.backend.map_pages(address, entry.len),
            }
        }?;
        table.entries.insert(address, entry);
        Ok(())
    }

    fn unmap(&self, table: &mut PageTable, address: u64) {
        let Some(entry) = table.entries.remove(&address) else { return };
        // SAFETY: this is the range as it was mapped. It is a filler, in which no buffer lies, or
        // its `Mapping` is gone.
        let unmapped = unsafe {
            match entry.source {
                Some(_) => self.backend.unshare_pages(address, entry.len),
                None => self.backend.unmap_pages(address, entry.len),
            }
        };
        if let Err(error) = unmapped {
            tracing::debug!(%error, bytes = entry.len, "device memory was not freed");
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let table = &mut self.reservation.pages.lock();
        self.reservation.unmap(table, self.address);
        self.reservation.refill(table, self.address);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let table = &mut self.pages.lock();
        while let Some(&filler) = table.entries.keys().next() {
            self.unmap(table, filler);
        }
        let Range { start, end } = self.addresses;
        // SAFETY: this is the reservation as it was made, and every mapping in it held it.
        if let Err(error) = unsafe { self.backend.free_addresses(start, (end - start) as usize) } {
            tracing::debug!(%error, bytes = end - start, "device addresses were not freed");
        }
    }
}
