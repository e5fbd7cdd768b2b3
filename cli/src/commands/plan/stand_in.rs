//! A device that answers as another would, and only keeps count.

use std::{
    collections::HashMap,
    ptr::NonNull,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use hostpin_hal::{
    Backend, ChunkPolicy, CopyQueue, DeviceInfo, DeviceKind, Error, Fence, FreeVram,
    HostPinAllocator, HostTimeline, PcieLink, PinLedger, RawCopy, Result, Timeline, os,
};

/// The RAM that a computer has left, which its devices share.
pub type Ram = Arc<AtomicU64>;

/// It takes no VRAM, pins nothing and copies nothing, so it is of use only to a `Rehearsal`.
pub struct StandIn {
    /// Asked only for its policy, its ledger, its page size and its link.
    original: Arc<dyn Backend>,
    info: DeviceInfo,
    free_at_first: FreeVram,
    ram: Ram,
    vram_taken: AtomicU64,
    next_address: AtomicU64,
    mappings: Mutex<HashMap<usize, os::Mapping>>,
}

/// Every address is a multiple of any device's page.
const ADDRESS_STEP: u64 = 1 << 30;
const REFUSED: Error = Error::Refused { call: "a planned allocation", code: 2 };

impl StandIn {
    pub fn of(
        original: Arc<dyn Backend>,
        info: DeviceInfo,
        free: FreeVram,
        ram: Ram,
    ) -> Arc<dyn Backend> {
        Arc::new(Self {
            original,
            info,
            free_at_first: free,
            ram,
            vram_taken: 0.into(),
            next_address: ADDRESS_STEP.into(),
            mappings: Mutex::default(),
        })
    }

    fn take_ram(&self, len: usize) -> Result<()> {
        let taken = self.ram.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(len as u64));
        taken.map(drop).map_err(|_| REFUSED)
    }

    fn take_vram(&self, len: usize) -> Result<()> {
        if self.info.kind != DeviceKind::Discrete {
            self.take_ram(len)?;
        } else if len as u64
            > self.free_vram()?.runtime_free_bytes.min(self.info.max_allocation_bytes)
        {
            return Err(REFUSED);
        }
        self.vram_taken.fetch_add(len as u64, Relaxed);
        Ok(())
    }

    fn give_vram_back(&self, len: usize) -> Result<()> {
        if self.info.kind != DeviceKind::Discrete {
            self.ram.fetch_add(len as u64, Relaxed);
        }
        self.vram_taken.fetch_sub(len as u64, Relaxed);
        Ok(())
    }
}

// SAFETY: each chunk is a fresh zeroed mapping, and registering does nothing.
unsafe impl HostPinAllocator for StandIn {
    fn policy(&self) -> ChunkPolicy {
        self.original.policy()
    }

    fn allocate(&self, len: usize) -> Result<NonNull<u8>> {
        let mapping = os::Mapping::new(len, false)?;
        let start = mapping.start();
        self.take_ram(len)?;
        self.mappings
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(start.addr().get(), mapping);
        Ok(start)
    }

    unsafe fn free(&self, start: NonNull<u8>, len: usize) -> Result<()> {
        self.mappings.lock().unwrap_or_else(PoisonError::into_inner).remove(&start.addr().get());
        self.ram.fetch_add(len as u64, Relaxed);
        Ok(())
    }

    // Registered RAM is not counted: a load watches it while it reads, so timing would have a say.
    unsafe fn register(&self, _start: NonNull<u8>, _len: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn register_read_only(&self, _start: NonNull<u8>, _len: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn unregister(&self, _start: NonNull<u8>, _len: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn device_alias(&self, _start: NonNull<u8>) -> Result<u64> {
        Err(Error::Unsupported("a device alias"))
    }

    fn available_ram(&self) -> Result<u64> {
        Ok(self.ram.load(Relaxed))
    }

    fn ledger(&self) -> &PinLedger {
        self.original.ledger()
    }
}

// SAFETY: device addresses are distinct numbers that nothing ever follows.
unsafe impl Backend for StandIn {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate_device(&self, len: usize) -> Result<u64> {
        self.take_vram(len)?;
        self.reserve_addresses(len)
    }

    unsafe fn free_device(&self, _address: u64, len: usize) -> Result<()> {
        self.give_vram_back(len)
    }

    fn device_page_size(&self) -> Result<usize> {
        self.original.device_page_size()
    }

    fn reserve_addresses(&self, len: usize) -> Result<u64> {
        Ok(self.next_address.fetch_add((len as u64 + 1).next_multiple_of(ADDRESS_STEP), Relaxed))
    }

    unsafe fn free_addresses(&self, _address: u64, _len: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn map_pages(&self, _address: u64, len: usize) -> Result<()> {
        self.take_vram(len)
    }

    unsafe fn unmap_pages(&self, _address: u64, len: usize) -> Result<()> {
        self.give_vram_back(len)
    }

    unsafe fn share_pages(&self, _address: u64, _source: u64, _len: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn unshare_pages(&self, _address: u64, _len: usize) -> Result<()> {
        Ok(())
    }

    fn free_vram(&self) -> Result<FreeVram> {
        let (mut free, taken) = (self.free_at_first.clone(), self.vram_taken.load(Relaxed));
        free.runtime_free_bytes = free.runtime_free_bytes.saturating_sub(taken);
        free.card_free_bytes = free.card_free_bytes.map(|bytes| bytes.saturating_sub(taken));
        Ok(free)
    }

    fn link(&self) -> Option<PcieLink> {
        self.original.link()
    }

    fn create_queue(&self) -> Result<Arc<dyn CopyQueue>> {
        Ok(Arc::new(Idle))
    }
}

struct Idle;

// SAFETY: nothing is ever pending.
unsafe impl Timeline for Idle {
    fn record(&self) -> Result<Arc<dyn Fence>> {
        HostTimeline::default().record()
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        fence.wait()
    }
}

// SAFETY: no call touches any memory.
unsafe impl CopyQueue for Idle {
    unsafe fn upload(&self, _copies: &[RawCopy]) -> Result<()> {
        Ok(())
    }

    unsafe fn download(&self, _copies: &[RawCopy]) -> Result<()> {
        Ok(())
    }

    unsafe fn zero(&self, _address: u64, _len: usize) -> Result<()> {
        Ok(())
    }
}
