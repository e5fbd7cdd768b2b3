//! The CUDA driver API, as in `cuda.h`.

use std::{cell::RefCell, slice};

use hostpin_hal::{Access, HostPinAllocator};

use crate::{
    capture,
    gpu::{Fault, Gpu, Outcome, is_set, number, require, write_text},
};

const PRIMARY_CONTEXT: usize = 0xC0DA_0000;
const ATTRIBUTE_INTEGRATED: u32 = 18;
const ATTRIBUTE_HOST_POINTER_FOR_REGISTERED: u32 = 91;
const ATTRIBUTE_VIRTUAL_MEMORY: u32 = 102;
const PORTABLE_AND_DEVICE_MAP: u32 = 1 | 2;
const REGISTER_READ_ONLY: u32 = 8;

thread_local!(static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) });

pub fn code(outcome: Outcome) -> u32 {
    match outcome {
        Ok(()) => 0,
        Err(Fault::Breach(_) | Fault::ReadOnly) => 1,
        Err(Fault::Refused | Fault::RefusedRegistration | Fault::TooLarge) => refusal(),
        Err(Fault::NotReady) => 600,
        Err(Fault::Lost) => 719,
        Err(Fault::Unsupported) => 801,
    }
}

/// Users report "invalid value" and "OS call failed" besides "out of memory".
fn refusal() -> u32 {
    number("HOSTPIN_EMULATED_REFUSAL").unwrap_or(2) as u32
}

fn is_aliased() -> bool {
    is_set("HOSTPIN_EMULATED_ALIASED")
}

impl Gpu {
    pub fn in_context(&mut self) -> Outcome<&mut Self> {
        let current = CONTEXTS.with_borrow(|stack| !stack.is_empty());
        require(current && self.references[0] > 0, "no context is current").map(|()| self)
    }
}

/// # Safety
///
/// The arguments are those of `cuMemcpyBatchAsync`.
unsafe fn batch(
    gpu: &mut Gpu,
    arrays: [*const usize; 3],
    count: usize,
    (attributes, starts, attribute_count): (*const u32, *const usize, usize),
    stream: usize,
) -> Outcome {
    // SAFETY: the caller's promise. An attribute's first field is its `srcAccessOrder`.
    unsafe {
        let ordered = attribute_count > 0 && *starts == 0 && (1..=3).contains(&*attributes);
        require(ordered, "a batch needs a source access order from its first copy on")?;
        let arrays = arrays.map(|array| slice::from_raw_parts(array, count));
        let copies: Vec<_> = (0..count).map(|index| arrays.map(|array| array[index])).collect();
        // The device uses a batch's addresses as they are, and faults after the call has returned.
        if is_aliased() && arrays[..2].concat().into_iter().any(|end| gpu.is_registered(end)) {
            gpu.sim.lose_device();
            return Ok(());
        }
        gpu.in_context()?.copy(stream, &copies)
    }
}

face! { code, gpu;
    fn cuInit(flags: u32) {
        require(flags == 0, "the flags must be 0")?;
        // The real driver keeps track of single bytes.
        let mut policy = gpu.sim.policy();
        policy.granule = 1;
        gpu.sim.set_policy(policy);
        gpu.initialised = true
    }
    fn cuDeviceGetCount(count: *mut i32) { *count = gpu.listed(gpu.ordinal)? + 1 }
    fn cuDeviceGet(device: *mut i32, ordinal: i32) { *device = gpu.listed(ordinal)? }
    fn cuDeviceGetName(name: *mut u8, len: i32, device: i32) {
        if is_set("HOSTPIN_EMULATED_NAMELESS") {
            return Err(Fault::Lost);
        }
        write_text(gpu.name(gpu.listed(device)?), name, len)
    }
    fn cuDeviceGetPCIBusId(id: *mut u8, len: i32, device: i32) {
        write_text(&format!("0000:{:02X}:00.0", Gpu::bus(gpu.listed(device)?)), id, len)
    }
    fn cuDeviceGetAttribute(value: *mut i32, which: u32, device: i32) {
        gpu.listed(device)?;
        *value = match which {
            ATTRIBUTE_INTEGRATED => gpu.integrated.into(),
            ATTRIBUTE_HOST_POINTER_FOR_REGISTERED => (!is_aliased()).into(),
            ATTRIBUTE_VIRTUAL_MEMORY => 1,
            _ => return require(false, "this attribute is not emulated"),
        }
    }
    fn cuDeviceTotalMem_v2(bytes: *mut u64, device: i32) {
        gpu.listed(device)?;
        *bytes = gpu.total()
    }

    fn cuDevicePrimaryCtxRetain(context: *mut usize, device: i32) {
        require(gpu.listed(device)? == gpu.ordinal, "the device is a decoy")?;
        gpu.references[0] += 1;
        *context = PRIMARY_CONTEXT
    }
    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        require(device == gpu.ordinal && gpu.references[0] > 0, "the context is not retained")?;
        gpu.references[0] -= 1
    }
    fn cuCtxGetCurrent(context: *mut usize) {
        *context = CONTEXTS.with_borrow(|stack| stack.last().copied().unwrap_or(0))
    }
    fn cuCtxGetDevice(device: *mut i32) { *device = gpu.in_context()?.ordinal }
    fn cuCtxSynchronize() { gpu.in_context()?.sim.run_all() }
    fn cuCtxPushCurrent_v2(context: usize) {
        require(context == PRIMARY_CONTEXT && gpu.references[0] > 0, "not a live context")?;
        CONTEXTS.with_borrow_mut(|stack| stack.push(context))
    }
    fn cuCtxPopCurrent_v2(context: *mut usize) {
        gpu.in_context()?;
        let popped = CONTEXTS.with_borrow_mut(Vec::pop);
        context.as_mut().into_iter().zip(popped).for_each(|(to, popped)| *to = popped)
    }

    fn cuMemGetInfo_v2(free: *mut u64, total: *mut u64) {
        (*free, *total) = (gpu.in_context()?.runtime_free()?, gpu.total())
    }
    fn cuMemAlloc_v2(address: *mut usize, len: usize) {
        *address = gpu.in_context()?.unsafe_in_capture()?.allocate_device(len)?
    }
    fn cuMemFree_v2(address: usize) { gpu.in_context()?.unsafe_in_capture()?.free_device(address)? }
    fn cuMemHostAlloc(start: *mut usize, len: usize, flags: u32) {
        require(flags == PORTABLE_AND_DEVICE_MAP, "not portable and mapped, or write-combined")?;
        *start = gpu.in_context()?.unsafe_in_capture()?.allocate_host(len)?
    }
    fn cuMemFreeHost(start: usize) { gpu.in_context()?.unsafe_in_capture()?.free_host(start)? }
    fn cuMemHostRegister_v2(start: usize, len: usize, flags: u32) {
        require(flags & !REGISTER_READ_ONLY == PORTABLE_AND_DEVICE_MAP, "not portable and mapped")?;
        let read_only = flags & REGISTER_READ_ONLY != 0;
        let access = if read_only { Access::ReadOnly } else { Access::ReadWrite };
        gpu.in_context()?.unsafe_in_capture()?.register(start, len, access)?
    }
    fn cuMemHostUnregister(start: usize) {
        gpu.in_context()?.unsafe_in_capture()?.unregister(start)?
    }
    fn cuMemHostGetDevicePointer_v2(alias: *mut usize, start: usize, flags: u32) {
        require(flags == 0, "the flags must be 0")?;
        *alias = gpu.in_context()?.alias(start)?
    }

    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        require(Gpu::is_device(to) && !Gpu::is_device(from), "the copy is no upload")?;
        gpu.in_context()?.copy(stream, &[[to, from, len]])?
    }
    fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        require(Gpu::is_device(to) && Gpu::is_device(from), "an end is not on the device")?;
        gpu.in_context()?.copy(stream, &[[to, from, len]])?
    }
    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        require(Gpu::is_device(from) && !Gpu::is_device(to), "the copy is no download")?;
        gpu.in_context()?.copy(stream, &[[to, from, len]])?
    }
    fn cuMemcpyBatchAsync_v2(
        to: *const usize, from: *const usize, lens: *const usize, count: usize,
        attributes: *const u32, starts: *const usize, attribute_count: usize, stream: usize
    ) {
        batch(gpu, [to, from, lens], count, (attributes, starts, attribute_count), stream)?
    }
    fn cuMemcpyBatchAsync(
        to: *const usize, from: *const usize, lens: *const usize, count: usize,
        attributes: *const u32, starts: *const usize, attribute_count: usize,
        failed: *mut usize, stream: usize
    ) {
        *failed = usize::MAX;
        batch(gpu, [to, from, lens], count, (attributes, starts, attribute_count), stream)?
    }
    fn cuMemsetD8Async(address: usize, value: u8, len: usize, stream: usize) {
        gpu.in_context()?.fill(stream, address, value, len)?
    }

    fn cuStreamCreate(stream: *mut usize, flags: u32) {
        require(flags == 1, "the stream would wait for the engine's default stream")?;
        *stream = gpu.in_context()?.create_stream()?
    }
    fn cuStreamDestroy_v2(stream: usize) { gpu.in_context()?.streams.remove(stream)? }
    fn cuStreamWaitEvent(stream: usize, event: usize, flags: u32) {
        require(flags == 0, "the flags must be 0 outside a capture")?;
        gpu.in_context()?.wait_on(stream, event)?
    }
    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32) { capture::exchange_mode(&mut *mode)? }
    fn cuStreamBeginCapture_v2(stream: usize, mode: u32) {
        gpu.in_context()?.captures.begin(stream, mode)?
    }
    fn cuStreamIsCapturing(stream: usize, status: *mut u32) {
        gpu.in_context()?.streams.get(stream)?;
        *status = gpu.captures.status(stream)
    }
    fn cuStreamEndCapture(stream: usize, graph: *mut usize) {
        gpu.in_context()?.captures.end(stream)?;
        *graph = stream
    }
    fn cuEventCreate(event: *mut usize, flags: u32) {
        require(flags < 8, "unknown flags")?;
        *event = gpu.in_context()?.events.add(None)
    }
    fn cuEventDestroy_v2(event: usize) { gpu.in_context()?.events.remove(event)? }
    fn cuEventRecord(event: usize, stream: usize) { gpu.in_context()?.record(event, stream)? }
    fn cuEventQuery(event: usize) { gpu.in_context()?.unsafe_in_capture()?.query(event)? }
}
