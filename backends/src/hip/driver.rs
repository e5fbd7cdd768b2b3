//! The calls on one HIP device.

use std::{
    ffi::{c_char, c_int},
    path::PathBuf,
    ptr::{self, NonNull},
};

use hostpin_hal::{ChunkPolicy, DeviceCopy, Error, HostPinAllocator, PcieLink, RawCopy, Result};
use parking_lot::Mutex;

use super::{card::Card, sys::*};
use crate::native::{
    Direction, Driver, Handle, Kernels, capture, host_memory, out, pointer, ready,
};

pub(super) struct Hip {
    pub api: Api,
    pub device: c_int,
    pub card: Card,
    pub policy: ChunkPolicy,
    /// The bytes that the runtime counts as the device's beyond the device's own memory, and would
    /// take from RAM.
    pub borrowed_bytes: u64,
    /// The path that the user gave for the library.
    pub runtime: Option<PathBuf>,
    /// The kernels, once they are built.
    pub code: Mutex<Vec<c_char>>,
}

// Nothing read-only is registered: AMD's header says that its devices ignore the flag for it.
//
// SAFETY: HIP's host allocations are mapped memory of their own, and registering changes no byte.
unsafe impl HostPinAllocator for Hip {
    fn policy(&self) -> ChunkPolicy {
        self.policy.clone()
    }

    fn allocate(&self, len: usize) -> Result<NonNull<u8>> {
        let flags = hipHostMallocPortable | hipHostMallocMapped;
        // SAFETY: the answer goes to a pointer.
        host_memory(|start| unsafe { self.api.hipHostMalloc(start, len, flags) })
    }

    unsafe fn free(&self, start: NonNull<u8>, _len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.hipHostFree(start.as_ptr().cast()) }
    }

    unsafe fn register(&self, start: NonNull<u8>, len: usize) -> Result<()> {
        let flags = hipHostRegisterPortable | hipHostRegisterMapped;
        // SAFETY: the caller's promise.
        unsafe { self.api.hipHostRegister(start.as_ptr().cast(), len, flags) }
    }

    unsafe fn unregister(&self, start: NonNull<u8>, _len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.hipHostUnregister(start.as_ptr().cast()) }
    }

    unsafe fn device_alias(&self, start: NonNull<u8>) -> Result<u64> {
        let start = start.as_ptr().cast();
        // SAFETY: the caller's promise.
        let query = |alias| unsafe { self.api.hipHostGetDevicePointer(alias, start, 0) };
        Ok(out(ptr::null_mut(), query)? as u64)
    }
}

// SAFETY: streams run in order, device memory is aligned to 256 bytes, and a wait captures the
// event as it is at the call, so that recording it again changes nothing.
unsafe impl Driver for Hip {
    const TRACKS_PENDING_WORK: bool = true;

    // AMD's runtime remembers an event's stream, and not whether that was capturing at the time.
    const CAPTURE_TAKES_EVENTS: bool = true;

    type Stream = hipStream_t;

    fn enter<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the answer goes to an integer.
        let previous = out(0, |device| unsafe { self.api.hipGetDevice(device) })?;
        if previous == self.device {
            return calls();
        }
        // SAFETY: the device was listed, and the choice holds for this thread alone.
        unsafe { self.api.hipSetDevice(self.device) }?;
        let result = calls();
        // SAFETY: as above. Its failure must not hide what `calls` acquired.
        let _ = unsafe { self.api.hipSetDevice(previous) };
        result
    }

    fn relaxed<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the mode is a valid one, and holds for this thread alone.
        let exchange = |mode: &mut _| unsafe { self.api.hipThreadExchangeStreamCaptureMode(mode) };
        capture::in_mode(hipStreamCaptureModeRelaxed, exchange, calls)
    }

    fn allocate_device(&self, len: usize) -> Result<u64> {
        // SAFETY: the answer goes to a pointer.
        Ok(out(ptr::null_mut(), |address| unsafe { self.api.hipMalloc(address, len) })? as u64)
    }

    unsafe fn free_device(&self, address: u64, _len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.hipFree(pointer(address)) }
    }

    fn kernels(&self) -> Result<&dyn Kernels<hipStream_t>> {
        Ok(self)
    }

    fn runtime_free_bytes(&self) -> Result<u64> {
        // SAFETY: both answers go to sizes.
        let free = out(0, |free| unsafe { self.api.hipMemGetInfo(free, &mut 0) })?;
        Ok((free as u64).saturating_sub(self.borrowed_bytes))
    }

    fn card_free_bytes(&self) -> Result<u64, String> {
        self.card.free_bytes()
    }

    fn link(&self) -> Option<PcieLink> {
        let which = hipDeviceAttributeIntegrated;
        // SAFETY: the answer goes to an integer.
        let is_apu = out(0, |to| unsafe { self.api.hipDeviceGetAttribute(to, which, self.device) });
        // An APU with a carve-out counts as discrete, but no byte crosses the link that it lists.
        self.card.link().filter(|_| matches!(is_apu, Ok(0)))
    }

    fn create_stream(&self) -> Result<hipStream_t> {
        // SAFETY: the answer goes to a handle.
        let create = |to| unsafe { self.api.hipStreamCreateWithFlags(to, hipStreamNonBlocking) };
        out(Handle::NULL, create)
    }

    unsafe fn adopt_stream(&self, handle: Handle) -> Result<hipStream_t> {
        let address = handle.0.addr();
        // The per-thread handle names another stream on each thread, and threads share a timeline.
        if address == hipStreamPerThread {
            return Err(Error::Unsupported("adopting the per-thread stream"));
        }
        // The same stream as null, but older runtimes dereference this spelling.
        Ok(if address == hipStreamLegacy { Handle::NULL } else { handle })
    }

    fn handle_of(stream: &hipStream_t) -> Handle {
        *stream
    }

    unsafe fn is_capturing(&self, stream: &hipStream_t) -> Result<bool> {
        // SAFETY: the caller's promise, and the answer goes to a status.
        let status = out(0, |to| unsafe { self.api.hipStreamIsCapturing(*stream, to) });
        let answer = status.map(|status| status != hipStreamCaptureStatusNone);
        capture::is_capturing(answer, hipErrorStreamCaptureImplicit)
    }

    unsafe fn destroy_stream(&self, stream: &hipStream_t) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.hipStreamDestroy(*stream) }
    }

    unsafe fn copy(&self, stream: &hipStream_t, way: Direction, copies: &[RawCopy]) -> Result<()> {
        let kind = match way {
            Direction::Upload => hipMemcpyHostToDevice,
            Direction::Download => hipMemcpyDeviceToHost,
        };
        copies.iter().try_for_each(|copy| {
            let (to, from) = way.ends(copy);
            // SAFETY: the caller's promise.
            unsafe { self.api.hipMemcpyAsync(to, from, copy.len, kind, *stream) }
        })
    }

    unsafe fn copy_within(&self, stream: &hipStream_t, copies: &[DeviceCopy]) -> Result<()> {
        copies.iter().try_for_each(|copy| {
            let (to, from) = (pointer(copy.to), pointer(copy.from));
            // SAFETY: the caller's promise.
            unsafe { self.api.hipMemcpyAsync(to, from, copy.len, hipMemcpyDeviceToDevice, *stream) }
        })
    }

    unsafe fn zero(&self, stream: &hipStream_t, address: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.hipMemsetAsync(pointer(address), 0, len, *stream) }
    }

    unsafe fn record(&self, stream: &hipStream_t, event: Handle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.hipEventRecord(event, *stream) }
    }

    unsafe fn wait_on(&self, stream: &hipStream_t, event: Handle, _receipt: Handle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.hipStreamWaitEvent(*stream, event, 0) }
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no argument.
        unsafe { self.api.hipDeviceSynchronize() }
    }

    fn create_event(&self) -> Result<Handle> {
        let flags = hipEventDisableTiming;
        // SAFETY: the answer goes to a handle.
        out(Handle::NULL, |event| unsafe { self.api.hipEventCreateWithFlags(event, flags) })
    }

    unsafe fn destroy_event(&self, event: Handle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.hipEventDestroy(event) }
    }

    unsafe fn is_signalled(&self, event: Handle) -> Result<bool> {
        // SAFETY: the caller's promise.
        ready(unsafe { self.api.hipEventQuery(event) }, hipErrorNotReady)
    }
}
