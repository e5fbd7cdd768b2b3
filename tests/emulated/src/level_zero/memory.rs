//! Contexts and memory.

use hostpin_hal::Access;

use super::{Struct, code, devices::DRIVER};
use crate::gpu::{Fault, Gpu, Outcome, require};

const HOST_MEMORY_READ_ONLY: u32 = 1 << 4;

impl Gpu {
    fn check_allocation(&mut self, context: usize, len: usize, align: usize) -> Outcome {
        self.level_zero.contexts.get(context)?;
        require(align == 0 || align.is_power_of_two(), "the alignment is not a power of two")?;
        let allowed = len as u64 <= self.backend.info().max_allocation_bytes;
        allowed.then_some(()).ok_or(Fault::TooLarge)
    }
}

face! { code, gpu;
    fn zeContextCreate(driver: usize, desc: Struct, context: *mut usize) {
        desc.typed(0xD)?;
        require(driver == DRIVER, "not a driver")?;
        // A kernel knows host memory by the host's own pointers.
        gpu.sim.set_alias_offset(Some(0));
        *context = gpu.level_zero.contexts.add(())
    }
    fn zeContextDestroy(context: usize) { gpu.level_zero.contexts.remove(context)? }

    fn zeMemAllocHost(context: usize, desc: Struct, len: usize, align: usize, start: *mut usize) {
        gpu.check_allocation(context, len, align)?;
        let Some(existing) = desc.typed(0x16)? else {
            *start = gpu.allocate_host(len)?;
            return Ok(());
        };
        existing.typed(0x2_0037)?;
        require(!gpu.extensions()?.is_empty(), "the extension is not listed")?;
        let [address, size] = existing.get::<[usize; 2]>(16);
        let read_only = desc.get::<u32>(16) & HOST_MEMORY_READ_ONLY != 0;
        gpu.register(address, size, if read_only { Access::ReadOnly } else { Access::ReadWrite })?;
        gpu.level_zero.mapped.insert(address);
        *start = address
    }
    fn zeMemAllocDevice(
        context: usize, desc: Struct, len: usize, align: usize, device: usize, address: *mut usize
    ) {
        desc.typed(0x15)?;
        gpu.ze_working(device)?;
        gpu.check_allocation(context, len, align)?;
        *address = gpu.allocate_device(len)?
    }
    fn zeMemFree(context: usize, start: usize) {
        gpu.level_zero.contexts.get(context)?;
        gpu.flush_all()?;
        match gpu.level_zero.mapped.remove(&start) {
            true => gpu.unregister(start)?,
            false if Gpu::is_device(start) => gpu.free_device(start)?,
            false => gpu.free_host(start)?,
        }
    }
}
