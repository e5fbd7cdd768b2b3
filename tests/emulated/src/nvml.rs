//! NVML, as in `nvml.h`.

use std::ffi::{CStr, c_char};

use hostpin_hal::PciAddress;

use crate::gpu::{Fault, Gpu, Outcome, require};

const FIRST_DEVICE: usize = 0x4E56_0000;

fn code(outcome: Outcome) -> u32 {
    match outcome {
        Ok(()) => 0,
        Err(Fault::Lost) => 15,
        Err(_) => 2,
    }
}

fn started(gpu: &Gpu) -> Outcome {
    require(gpu.references[1] > 0, "NVML is not initialised")
}

face! { code, gpu;
    fn nvmlInit_v2() { gpu.references[1] += 1 }
    fn nvmlShutdown() {
        started(gpu)?;
        gpu.references[1] -= 1
    }
    fn nvmlDeviceGetHandleByPciBusId_v2(id: *const c_char, device: *mut usize) {
        started(gpu)?;
        let address: PciAddress = CStr::from_ptr(id).to_string_lossy().parse()?;
        let ordinal = gpu.listed(i32::from(address.bus) - Gpu::bus(0) as i32)?;
        *device = FIRST_DEVICE + ordinal as usize
    }
    // `nvmlMemory_t` is total, free and used.
    fn nvmlDeviceGetMemoryInfo(device: usize, memory: *mut [u64; 3]) {
        started(gpu)?;
        let free = gpu.card_free(gpu.listed(device.wrapping_sub(FIRST_DEVICE) as i32)?)?;
        *memory = [gpu.card_total(), free, gpu.card_total() - free]
    }
}
