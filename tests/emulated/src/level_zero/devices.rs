//! Drivers, devices and Sysman.

use hostpin_hal::{Error, HostBuffer, os};

use super::{Struct, code, enumerate, handles};
use crate::gpu::{Gpu, Outcome, require, write_text};

pub const DRIVER: usize = 0x2E00_0000;
const FIRST_DEVICE: usize = 0x2E10_0000;
const SYSMAN_DRIVER: usize = 0x2E20_0000;
const FIRST_SYSMAN_DEVICE: usize = 0x2E30_0000;
/// Each card has a module of system memory at an even handle, then its own.
const FIRST_MODULE: usize = 0x2E40_0000;

/// The flags of each queue group: compute and copy, then copy alone.
pub const GROUPS: [u32; 2] = [1 | 2, 2];

const EXTENSIONS: [&str; 2] =
    ["ZE_extension_external_memmap_sysmem", "ZE_extension_device_usablemem_size_properties"];

impl Gpu {
    fn ze_device(&self, handle: usize) -> Outcome<i32> {
        self.listed(handle.wrapping_sub(FIRST_DEVICE) as i32)
    }

    pub(super) fn ze_working(&self, device: usize) -> Outcome {
        require(self.ze_device(device)? == self.ordinal, "the device is a decoy")
    }

    fn zes_index(&self, handle: usize, first: usize) -> Outcome<i32> {
        require(self.level_zero.sysman && handle >> 16 == first >> 16, "not a Sysman handle")?;
        Ok((handle - first) as i32)
    }

    /// A machine that cannot register has a driver from before both extensions.
    pub(super) fn extensions(&self) -> Outcome<&'static [&'static str]> {
        let (allocator, page) = (self.backend.clone() as _, os::page_size());
        let registered = HostBuffer::map(page, false)?.register_front(&allocator, page);
        Ok(if matches!(registered, Err(Error::Unsupported(_))) { &[] } else { &EXTENSIONS })
    }
}

face! { code, gpu;
    fn zeInit(flags: u32) { gpu.initialised = true }
    fn zeInitDrivers(count: *mut u32, list: Struct, desc: Struct) {
        desc.typed(0x2_0021)?;
        gpu.initialised = true;
        handles((count, list), &[DRIVER])?
    }
    fn zeDriverGet(count: *mut u32, list: Struct) {
        gpu.listed(0)?;
        handles((count, list), &[DRIVER])?
    }
    fn zeDriverGetApiVersion(driver: usize, version: *mut u32) { *version = 1 << 16 | 4 }
    fn zeDriverGetProperties(driver: usize, answer: Struct) { *answer.at(16) = [0x2E_u8; 16] }
    fn zeDriverGetExtensionProperties(driver: usize, count: *mut u32, list: Struct) {
        require(driver == DRIVER, "not a driver")?;
        let names = gpu.extensions()?;
        enumerate((count, list), (names.len(), 260), |index, entry| {
            write_text(names[index], entry.0, 256);
            *entry.at(256) = 1_u32 << 16;
            Ok(())
        })?
    }

    fn zeDeviceGet(driver: usize, count: *mut u32, list: Struct) {
        require(driver == DRIVER, "not a driver")?;
        handles((count, list), &Vec::from_iter(FIRST_DEVICE..=FIRST_DEVICE + gpu.ordinal as usize))?
    }
    fn zeDeviceGetProperties(device: usize, answer: Struct) {
        let (device, gpu_type) = (gpu.ze_device(device)?, 1_u32);
        if let Some(usable) = answer.typed(0x3)? {
            usable.typed(0x2_0041)?;
            *usable.at(16) = gpu.runtime_free()?;
        }
        *answer.at(16) = gpu_type;
        *answer.at(28) = u32::from(gpu.integrated);
        *answer.at(40) = gpu.backend.info().max_allocation_bytes;
        write_text(gpu.name(device), answer.0.add(112), 256)
    }
    fn zeDeviceGetMemoryProperties(device: usize, count: *mut u32, list: Struct) {
        gpu.ze_device(device)?;
        enumerate((count, list), (1, 296), |_, memory| {
            *memory.at(32) = gpu.total();
            memory.typed(0x7).map(drop)
        })?
    }
    fn zeDeviceGetCommandQueueGroupProperties(device: usize, count: *mut u32, list: Struct) {
        gpu.ze_device(device)?;
        enumerate((count, list), (GROUPS.len(), 40), |index, group| {
            (*group.at(16), *group.at(24), *group.at(32)) = (GROUPS[index], 1_usize, 1_u32);
            group.typed(0x6).map(drop)
        })?
    }
    fn zeDevicePciGetPropertiesExt(device: usize, answer: Struct) {
        answer.typed(0x1_0008)?;
        *answer.at(16) = [0, Gpu::bus(gpu.ze_device(device)?), 0, 0]
    }

    fn zesInit(flags: u32) { gpu.level_zero.sysman = true }
    fn zesDriverGet(count: *mut u32, list: Struct) { handles((count, list), &[SYSMAN_DRIVER])? }
    // In the opposite order to the runtime's, so that only the address finds a card.
    fn zesDeviceGet(driver: usize, count: *mut u32, list: Struct) {
        gpu.zes_index(driver, SYSMAN_DRIVER)?;
        let devices = FIRST_SYSMAN_DEVICE..=FIRST_SYSMAN_DEVICE + gpu.ordinal as usize;
        handles((count, list), &Vec::from_iter(devices.rev()))?
    }
    fn zesDevicePciGetProperties(device: usize, answer: Struct) {
        answer.typed(0x2)?;
        *answer.at(16) = [0, Gpu::bus(gpu.zes_index(device, FIRST_SYSMAN_DEVICE)?), 0, 0]
    }
    fn zesDeviceEnumMemoryModules(device: usize, count: *mut u32, list: Struct) {
        let first = FIRST_MODULE + 2 * gpu.zes_index(device, FIRST_SYSMAN_DEVICE)? as usize;
        handles((count, list), &[first, first + 1])?
    }
    fn zesMemoryGetProperties(module: usize, answer: Struct) {
        answer.typed(0xB)?;
        *answer.at(28) = gpu.zes_index(module, FIRST_MODULE)? % 2
    }
    fn zesMemoryGetState(module: usize, answer: Struct) {
        answer.typed(0x1E)?;
        let module = gpu.zes_index(module, FIRST_MODULE)?;
        let free = if module % 2 == 1 { gpu.card_free(module / 2)? } else { gpu.total() };
        *answer.at(24) = [free, gpu.card_total().max(free)]
    }
}
