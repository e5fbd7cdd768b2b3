//! The simulator behind the backend traits.

use std::{ptr::NonNull, sync::Arc};

use hostpin_hal::{
    Access, Backend, ChunkPolicy, CopyQueue, DeviceInfo, Error, FreeVram, HostPinAllocator,
    PinLedger, Result, Route, kernel, os,
};

use super::{
    Call, PinRequest, Sim, State,
    faults::refused,
    memory::{DEVICE_PAGE, Memory, host_address, nonzero},
    stream::Copier,
};

impl State {
    fn admit_pin(&mut self, len: usize, route: Route) -> Result<()> {
        let live = self.memory.live();
        let (pinned_bytes, pinned_chunks) = (live.pinned_bytes(), live.pins.len());
        self.faults.admit(&PinRequest { len, route, pinned_bytes, pinned_chunks })
    }

    fn register(&mut self, start: NonNull<u8>, len: usize, access: Access) -> Result<()> {
        self.faults.enter(Call::Register)?;
        let checked = self.memory.check_registration(start, len, self.policy.granule);
        self.police(checked)?;
        if access == Access::ReadOnly && self.faults.no_read_only {
            return Err(Error::Unsupported("registering read-only memory"));
        }
        self.admit_pin(len, Route::Register)?;
        self.memory.pin(start, len, access, None);
        Ok(())
    }

    fn release(
        &mut self,
        call: Call,
        (address, len): (u64, usize),
        release: impl FnOnce(&mut Memory) -> Result<(), String>,
    ) -> Result<()> {
        let fate = self.faults.enter(call);
        let released = self.work.check_idle(address, len).and_then(|()| release(&mut self.memory));
        self.police(released).and(fate)
    }
}

impl Sim {
    fn admit_vram(&self, state: &State, len: usize) -> Result<()> {
        let free = self.info.total_bytes - state.memory.device_bytes();
        if len as u64 > free.min(self.info.max_allocation_bytes) {
            return Err(refused("the simulator's device allocation"));
        }
        Ok(())
    }
}

// SAFETY: each chunk is a fresh zeroed mapping, and registering only takes note of a range.
unsafe impl HostPinAllocator for Sim {
    fn policy(&self) -> ChunkPolicy {
        self.shared.enter().map(|state| state.policy.clone()).unwrap_or_default()
    }

    fn allocate(&self, len: usize) -> Result<NonNull<u8>> {
        let mut state = self.shared.enter()?;
        state.faults.enter(Call::Allocate)?;
        state.police(nonzero(len))?;
        state.admit_pin(len, Route::Allocate)?;
        let mapping = os::Mapping::new(len, false).map_err(|_| refused("the simulator's pin"))?;
        let start = mapping.start();
        state.memory.pin(start, len, Access::ReadWrite, Some(mapping));
        Ok(start)
    }

    unsafe fn free(&self, start: NonNull<u8>, len: usize) -> Result<()> {
        let mut state = self.shared.enter()?;
        state.release(Call::Free, (host_address(start), len), |m| m.unpin(start, len, true))
    }

    unsafe fn register(&self, start: NonNull<u8>, len: usize) -> Result<()> {
        self.shared.enter()?.register(start, len, Access::ReadWrite)
    }

    unsafe fn register_read_only(&self, start: NonNull<u8>, len: usize) -> Result<()> {
        self.shared.enter()?.register(start, len, Access::ReadOnly)
    }

    unsafe fn unregister(&self, start: NonNull<u8>, len: usize) -> Result<()> {
        let mut state = self.shared.enter()?;
        state.release(Call::Unregister, (host_address(start), len), |m| m.unpin(start, len, false))
    }

    unsafe fn device_alias(&self, start: NonNull<u8>) -> Result<u64> {
        let mut state = self.shared.enter()?;
        state.faults.enter(Call::DeviceAlias)?;
        let alias = state.memory.alias(start);
        state.police(alias)?.ok_or(Error::Unsupported("a device alias"))
    }

    fn available_ram(&self) -> Result<u64> {
        let set = self.shared.enter()?.available_ram;
        // Miri has no host to ask.
        set.or(cfg!(miri).then_some(64 << 30)).map_or_else(os::available_ram, Ok)
    }

    fn ledger(&self) -> &PinLedger {
        &self.ledger
    }
}

// SAFETY: device addresses are multiples of 256 that only grow, and all queues share them.
unsafe impl Backend for Sim {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate_device(&self, len: usize) -> Result<u64> {
        let mut state = self.shared.enter()?;
        state.faults.enter(Call::AllocateDevice)?;
        state.police(nonzero(len))?;
        self.admit_vram(&state, len)?;
        Ok(state.memory.allocate_device(len))
    }

    unsafe fn free_device(&self, address: u64, len: usize) -> Result<()> {
        let mut state = self.shared.enter()?;
        state.release(Call::FreeDevice, (address, len), |m| m.free_device(address, len, false))
    }

    fn device_page_size(&self) -> Result<usize> {
        match self.shared.enter()?.faults.no_mapping {
            true => Err(Error::Unsupported("mapping device pages")),
            false => Ok(DEVICE_PAGE),
        }
    }

    fn reserve_addresses(&self, len: usize) -> Result<u64> {
        let mut state = self.shared.enter()?;
        state.faults.enter(Call::ReserveAddresses)?;
        let address = state.memory.reserve(len);
        state.police(address)
    }

    unsafe fn free_addresses(&self, address: u64, len: usize) -> Result<()> {
        let mut state = self.shared.enter()?;
        state.release(Call::FreeAddresses, (address, len), |m| m.free_addresses(address, len))
    }

    unsafe fn map_pages(&self, address: u64, len: usize) -> Result<()> {
        let mut state = self.shared.enter()?;
        state.faults.enter(Call::MapPages)?;
        self.admit_vram(&state, len)?;
        let mapped = state.memory.map(address, len);
        state.police(mapped)
    }

    unsafe fn unmap_pages(&self, address: u64, len: usize) -> Result<()> {
        let mut state = self.shared.enter()?;
        state.release(Call::UnmapPages, (address, len), |m| m.free_device(address, len, true))
    }

    unsafe fn share_pages(&self, address: u64, source: u64, len: usize) -> Result<()> {
        let mut state = self.shared.enter()?;
        state.faults.enter(Call::SharePages)?;
        let shared = state.memory.share(address, source, len);
        state.police(shared)
    }

    unsafe fn unshare_pages(&self, address: u64, len: usize) -> Result<()> {
        let mut state = self.shared.enter()?;
        state.release(Call::UnsharePages, (address, len), |m| m.unshare(address, len))
    }

    fn free_vram(&self) -> Result<FreeVram> {
        let mut state = self.shared.enter()?;
        state.faults.enter(Call::FreeVram)?;
        let free = self.info.total_bytes - state.memory.device_bytes();
        Ok(FreeVram::new(free, Ok(free)))
    }

    fn create_queue(&self) -> Result<Arc<dyn CopyQueue>> {
        self.shared.enter()?.faults.enter(Call::CreateQueue)?;
        Ok(Arc::new(Copier::new(self.shared.clone())))
    }

    fn create_stream(&self) -> Result<Arc<dyn CopyQueue>> {
        let mut state = self.shared.enter()?;
        state.faults.enter(Call::CreateStream)?;
        if state.faults.no_kernels || !kernel::CAN_SIMULATE {
            return Err(Error::Unsupported("running kernels"));
        }
        drop(state);
        Ok(Arc::new(Copier::new(self.shared.clone())))
    }
}
