//! The HIP runtime, as in `hip_runtime_api.h`, with the lasting errors of version 7.

use std::{cell::Cell, env, fs, path::Path};

use hostpin_hal::Access;
use parking_lot::Mutex;

use crate::{
    capture,
    gpu::{Fault, Gpu, Outcome, require, write_text},
};

const ATTRIBUTE_INTEGRATED: u32 = 16;
const PORTABLE_AND_MAPPED: u32 = 1 | 2;
const NOT_READY: u32 = 600;

thread_local! {
    static DEVICE: Cell<i32> = const { Cell::new(0) };
    static LAST_ERROR: Cell<u32> = const { Cell::new(0) };
}

fn code(outcome: Outcome) -> u32 {
    let code = match outcome {
        Ok(()) => return 0,
        Err(Fault::NotReady) => return NOT_READY,
        Err(Fault::Breach(_) | Fault::RefusedRegistration | Fault::ReadOnly) => 1,
        Err(Fault::Refused | Fault::TooLarge) => 2,
        Err(Fault::Lost) => 719,
        Err(Fault::Unsupported) => 801,
    };
    LAST_ERROR.set(code);
    code
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> u32 {
    LAST_ERROR.take()
}

impl Gpu {
    fn on_device(&mut self) -> Outcome<&mut Self> {
        require(LAST_ERROR.take() == 0, "an earlier error was left for the engine to find")?;
        require(self.listed(DEVICE.get())? == self.ordinal, "another device is current")?;
        Ok(self)
    }

    /// Host memory is the process's own pages, outside the GTT, unless ROCm is told otherwise.
    fn gtt_used(&self) -> u64 {
        let in_gtt = env::var_os("HSA_USERPTR_FOR_PAGED_MEM").is_some_and(|value| value == "0");
        if in_gtt { self.allocated_host_bytes() } else { 0 }
    }

    /// Writes amdgpu's figures, after any call that may have changed them.
    fn publish(&self) -> Outcome {
        static PUBLISHED: Mutex<[Option<u64>; 4]> = Mutex::new([None; 4]);
        let Some(root) = env::var_os("HOSTPIN_EMULATED_SYSFS") else { return Ok(()) };
        let figures = [
            ("mem_info_vram_total", self.card_total()),
            ("mem_info_vram_used", self.card_total() - self.card_free(self.ordinal)?),
            ("mem_info_gtt_total", self.gtt),
            ("mem_info_gtt_used", self.gtt_used()),
        ];
        for ((name, bytes), published) in figures.into_iter().zip(PUBLISHED.lock().iter_mut()) {
            if published.replace(bytes) != Some(bytes) {
                let bus = Self::bus(self.ordinal);
                let card = Path::new(&root).join(format!("bus/pci/devices/0000:{bus:02x}:00.0"));
                fs::create_dir_all(&card)
                    .and_then(|()| fs::write(card.join(name), format!("{bytes}\n")))
                    .expect("HOSTPIN_EMULATED_SYSFS is writable");
            }
        }
        Ok(())
    }
}

face! { code, gpu;
    fn hipInit(flags: u32) {
        require(flags == 0, "the flags must be 0")?;
        gpu.initialised = true;
        gpu.publish()?
    }
    fn hipGetDeviceCount(count: *mut i32) { *count = gpu.listed(gpu.ordinal)? + 1 }
    fn hipGetDevice(device: *mut i32) { *device = DEVICE.get() }
    fn hipSetDevice(device: i32) { DEVICE.set(gpu.listed(device)?) }
    fn hipDeviceGetName(name: *mut u8, len: i32, device: i32) {
        write_text(gpu.name(gpu.listed(device)?), name, len)
    }
    fn hipDeviceGetPCIBusId(id: *mut u8, len: i32, device: i32) {
        write_text(&format!("0000:{:02x}:00.0", Gpu::bus(gpu.listed(device)?)), id, len)
    }
    fn hipDeviceGetAttribute(value: *mut i32, which: u32, device: i32) {
        gpu.listed(device)?;
        require(which == ATTRIBUTE_INTEGRATED, "this attribute is not emulated")?;
        *value = gpu.integrated.into()
    }
    fn hipDeviceTotalMem(bytes: *mut u64, device: i32) {
        gpu.listed(device)?;
        *bytes = gpu.total()
    }

    fn hipMemGetInfo(free: *mut u64, total: *mut u64) {
        (*free, *total) = (gpu.on_device()?.runtime_free()?, gpu.total())
    }
    fn hipMalloc(address: *mut usize, len: usize) {
        *address = gpu.on_device()?.unsafe_in_capture()?.allocate_device(len)?;
        gpu.publish()?
    }
    fn hipFree(address: usize) {
        gpu.on_device()?.unsafe_in_capture()?.free_device(address)?;
        gpu.publish()?
    }
    fn hipHostMalloc(start: *mut usize, len: usize, flags: u32) {
        require(flags == PORTABLE_AND_MAPPED, "not portable and mapped, or write-combined")?;
        *start = gpu.on_device()?.unsafe_in_capture()?.allocate_host(len)?;
        // As users have seen amdgpu do: it grants the memory, and fails at the first copy.
        if gpu.gtt_used() > gpu.gtt {
            gpu.sim.lose_device();
            return Ok(());
        }
        gpu.publish()?
    }
    fn hipHostFree(start: usize) {
        gpu.on_device()?.unsafe_in_capture()?.free_host(start)?;
        gpu.publish()?
    }
    fn hipHostRegister(start: usize, len: usize, flags: u32) {
        require(flags == PORTABLE_AND_MAPPED, "not portable and mapped")?;
        gpu.on_device()?.unsafe_in_capture()?.register(start, len, Access::ReadWrite)?
    }
    fn hipHostUnregister(start: usize) { gpu.on_device()?.unsafe_in_capture()?.unregister(start)? }
    fn hipHostGetDevicePointer(alias: *mut usize, start: usize, flags: u32) {
        require(flags == 0, "the flags must be 0")?;
        *alias = gpu.on_device()?.alias(start)?
    }

    fn hipMemcpyAsync(to: usize, from: usize, len: usize, kind: u32, stream: usize) {
        let (host_to_device, device_to_host, device_to_device, default) = (1, 2, 3, 4);
        let shown = match (Gpu::is_device(from), Gpu::is_device(to)) {
            (true, true) => device_to_device,
            (false, true) => host_to_device,
            (_, false) => device_to_host,
        };
        require(kind == shown || kind == default, "the kind does not match the addresses")?;
        gpu.on_device()?.copy(stream, &[[to, from, len]])?;
        gpu.publish()?
    }
    fn hipMemsetAsync(address: usize, value: i32, len: usize, stream: usize) {
        gpu.on_device()?.fill(stream, address, value as u8, len)?;
        gpu.publish()?
    }

    fn hipDeviceSynchronize() { gpu.on_device()?.sim.run_all() }
    fn hipStreamCreateWithFlags(stream: *mut usize, flags: u32) {
        require(flags == 1, "the stream would wait for the engine's default stream")?;
        *stream = gpu.on_device()?.create_stream()?
    }
    fn hipStreamDestroy(stream: usize) { gpu.on_device()?.streams.remove(stream)? }
    fn hipStreamWaitEvent(stream: usize, event: usize, flags: u32) {
        require(flags == 0, "the flags must be 0")?;
        gpu.captures.outside_origin(event)?;
        gpu.on_device()?.wait_on(stream, event)?
    }
    fn hipThreadExchangeStreamCaptureMode(mode: *mut u32) { capture::exchange_mode(&mut *mode)? }
    fn hipStreamBeginCapture(stream: usize, mode: u32) {
        gpu.on_device()?.captures.begin(stream, mode)?
    }
    fn hipStreamIsCapturing(stream: usize, status: *mut u32) {
        gpu.on_device()?.streams.get(stream)?;
        *status = gpu.captures.status(stream)
    }
    fn hipStreamEndCapture(stream: usize, graph: *mut usize) {
        gpu.on_device()?.captures.end(stream)?;
        *graph = stream
    }
    fn hipEventCreateWithFlags(event: *mut usize, flags: u32) {
        require(flags < 8, "unknown flags")?;
        *event = gpu.on_device()?.events.add(None)
    }
    fn hipEventDestroy(event: usize) { gpu.on_device()?.events.remove(event)? }
    fn hipEventRecord(event: usize, stream: usize) { gpu.on_device()?.record(event, stream)? }
    fn hipEventQuery(event: usize) {
        gpu.captures.outside_origin(event)?;
        gpu.on_device()?.unsafe_in_capture()?.query(event)?
    }
}
