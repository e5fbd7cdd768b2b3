//! The calls on one CUDA context.

use std::{
    ptr::NonNull,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use hostpin_hal::{
    ChunkPolicy, DeviceCopy, DeviceInfo, Error, HostPinAllocator, PciAddress, PcieLink, RawCopy,
    Result,
};

use super::{card::Card, policy::policy, sys::*};
use crate::{
    Libraries,
    native::{
        Direction, Driver, Handle, Kernels, Pages, capture, host_memory, out, pcie, ready, sysfs,
    },
};

pub(super) struct Context {
    pub handle: CUcontext,
    /// The device whose primary context this is, unless it is the engine's to release.
    pub retained_on: Option<CUdevice>,
}

impl Context {
    pub fn enter<T>(&self, api: &Api, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the answer goes to a handle.
        if out(Handle::NULL, |current| unsafe { api.cuCtxGetCurrent(current) })? == self.handle {
            return calls();
        }
        // SAFETY: the context is retained, or its engine vouches for it.
        unsafe { api.cuCtxPushCurrent_v2(self.handle) }?;
        let result = calls();
        // SAFETY: this undoes the push. Its failure must not hide what `calls` acquired.
        let _ = out(Handle::NULL, |popped| unsafe { api.cuCtxPopCurrent_v2(popped) });
        result
    }
}

pub(super) struct Cuda {
    pub api: Api,
    pub device: CUdevice,
    context: Context,
    policy: ChunkPolicy,
    batches: AtomicBool,
    /// The card in NVML. It is opened at first need, since NVML is slow to start and pinning has no
    /// use for it.
    card: OnceLock<Result<Card, String>>,
    libraries: Libraries,
    pci: Option<PciAddress>,
}

impl Cuda {
    pub fn new(
        api: Api,
        context: Context,
        device: CUdevice,
        libraries: &Libraries,
        info: &DeviceInfo,
    ) -> Self {
        // A batched copy hands its host addresses to the device as they are. Where the device knows
        // registered memory by other addresses, as under WSL 2, that ends in a lost device. A plain
        // copy translates the addresses.
        let which = CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
        // SAFETY: the device is the driver's own, and the answer goes to an integer.
        let same_address = out(0, |to| unsafe { api.cuDeviceGetAttribute(to, which, device) });
        Self {
            api,
            device,
            context,
            policy: policy(),
            batches: AtomicBool::new(matches!(same_address, Ok(1..))),
            card: OnceLock::new(),
            libraries: libraries.clone(),
            pci: info.pci,
        }
    }

    fn card(&self) -> Result<&Card, &String> {
        self.card.get_or_init(|| Card::open(self.libraries.nvml.as_deref(), self.pci)).as_ref()
    }

    /// Enqueues `copies` in few calls. `one` makes a plain copy, and `ends` gives a copy's
    /// destination, source and length.
    unsafe fn copy_all<C>(
        &self,
        stream: Handle,
        copies: &[C],
        one: impl Fn(&C) -> Result<()>,
        ends: impl Fn(&C) -> (CUdeviceptr, CUdeviceptr, usize),
    ) -> Result<()> {
        // A plain copy starts sooner than a batch, and keeps the link busy while that is prepared.
        let Some((first, rest)) = copies.split_first() else { return Ok(()) };
        one(first)?;
        if rest.len() > 1 && self.batches.load(Ordering::Relaxed) {
            // SAFETY: the caller's promise.
            match unsafe { self.batch(stream, rest.iter().map(ends).collect()) } {
                Err(Error::Unsupported(_)) => self.batches.store(false, Ordering::Relaxed),
                result => return result,
            }
        }
        rest.iter().try_for_each(one)
    }

    /// One call for all the copies, or `Unsupported` from a driver that has no such call.
    unsafe fn batch(
        &self,
        stream: Handle,
        (mut to, mut from, mut lens): (Vec<CUdeviceptr>, Vec<CUdeviceptr>, Vec<usize>),
    ) -> Result<()> {
        let (to, from, lens, n) =
            (to.as_mut_ptr(), from.as_mut_ptr(), lens.as_mut_ptr(), lens.len());
        let how = &mut CUmemcpyAttributes {
            srcAccessOrder: CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            ..Default::default()
        };
        // SAFETY: the three arrays have `n` entries, and the one attribute starts at the first.
        // The caller vouches for the ranges and the stream, which is never the null one.
        unsafe {
            match self.api.cuMemcpyBatchAsync_v2(to, from, lens, n, how, &mut 0, 1, stream) {
                Err(Error::Unsupported(_)) => {
                    self.api.cuMemcpyBatchAsync(to, from, lens, n, how, &mut 0, 1, &mut 0, stream)
                }
                result => result,
            }
        }
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        if let Some(device) = self.context.retained_on {
            // SAFETY: this pairs with the retain in `open`.
            let _ = unsafe { self.api.cuDevicePrimaryCtxRelease_v2(device) };
        }
    }
}

// SAFETY: CUDA's host allocations are mapped memory of their own, and registering changes no byte.
unsafe impl HostPinAllocator for Cuda {
    fn policy(&self) -> ChunkPolicy {
        self.policy.clone()
    }

    fn allocate(&self, len: usize) -> Result<NonNull<u8>> {
        let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the answer goes to a pointer.
        host_memory(|start| unsafe { self.api.cuMemHostAlloc(start, len, flags) })
    }

    unsafe fn free(&self, start: NonNull<u8>, _len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.cuMemFreeHost(start.as_ptr().cast()) }
    }

    unsafe fn register(&self, start: NonNull<u8>, len: usize) -> Result<()> {
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the caller's promise.
        unsafe { self.api.cuMemHostRegister_v2(start.as_ptr().cast(), len, flags) }
    }

    unsafe fn register_read_only(&self, start: NonNull<u8>, len: usize) -> Result<()> {
        let flags = CU_MEMHOSTREGISTER_PORTABLE
            | CU_MEMHOSTREGISTER_DEVICEMAP
            | CU_MEMHOSTREGISTER_READ_ONLY;
        // SAFETY: the caller's promise. A device that lacks the flag answers "not supported".
        unsafe { self.api.cuMemHostRegister_v2(start.as_ptr().cast(), len, flags) }
    }

    unsafe fn unregister(&self, start: NonNull<u8>, _len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.cuMemHostUnregister(start.as_ptr().cast()) }
    }

    unsafe fn device_alias(&self, start: NonNull<u8>) -> Result<u64> {
        let start = start.as_ptr().cast();
        // SAFETY: the caller's promise.
        out(0, |alias| unsafe { self.api.cuMemHostGetDevicePointer_v2(alias, start, 0) })
    }
}

// SAFETY: streams run in order, device memory is aligned to 256 bytes, and a wait captures the
// event as it is at the call, so that recording it again changes nothing.
unsafe impl Driver for Cuda {
    const TRACKS_PENDING_WORK: bool = true;

    type Stream = CUstream;

    fn enter<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        self.context.enter(&self.api, calls)
    }

    fn relaxed<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the mode is a valid one, and holds for this thread alone.
        let exchange = |mode: &mut _| unsafe { self.api.cuThreadExchangeStreamCaptureMode(mode) };
        capture::in_mode(CU_STREAM_CAPTURE_MODE_RELAXED, exchange, calls)
    }

    fn allocate_device(&self, len: usize) -> Result<u64> {
        // SAFETY: the answer goes to an address.
        out(0, |address| unsafe { self.api.cuMemAlloc_v2(address, len) })
    }

    unsafe fn free_device(&self, address: u64, _len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.cuMemFree_v2(address) }
    }

    fn pages(&self) -> Result<&dyn Pages> {
        Ok(self)
    }

    fn kernels(&self) -> Result<&dyn Kernels<CUstream>> {
        Ok(self)
    }

    fn runtime_free_bytes(&self) -> Result<u64> {
        // SAFETY: both answers go to sizes.
        Ok(out(0, |free| unsafe { self.api.cuMemGetInfo_v2(free, &mut 0) })? as u64)
    }

    fn card_free_bytes(&self) -> Result<u64, String> {
        self.card()?.free_bytes()
    }

    fn link(&self) -> Option<PcieLink> {
        // NVML sees only the card's own link, and not a slower one above it.
        let folder = sysfs::folder(self.libraries.sysfs.as_deref(), self.pci).ok();
        folder.and_then(|it| pcie::from_sysfs(&it)).or_else(|| self.card().ok()?.link())
    }

    fn create_stream(&self) -> Result<CUstream> {
        // SAFETY: the answer goes to a handle.
        out(Handle::NULL, |to| unsafe { self.api.cuStreamCreate(to, CU_STREAM_NON_BLOCKING) })
    }

    unsafe fn adopt_stream(&self, handle: Handle) -> Result<CUstream> {
        match handle.0.addr() {
            // The per-thread handle names another stream on each thread, and threads share a
            // timeline.
            CU_STREAM_PER_THREAD => Err(Error::Unsupported("adopting the per-thread stream")),
            _ => Ok(handle),
        }
    }

    fn handle_of(stream: &CUstream) -> Handle {
        // The default stream has two spellings.
        if stream.0.addr() == CU_STREAM_LEGACY { Handle::NULL } else { *stream }
    }

    unsafe fn is_capturing(&self, stream: &CUstream) -> Result<bool> {
        // SAFETY: the caller's promise, and the answer goes to a status.
        let status = out(0, |to| unsafe { self.api.cuStreamIsCapturing(*stream, to) });
        let answer = status.map(|status| status != CU_STREAM_CAPTURE_STATUS_NONE);
        capture::is_capturing(answer, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
    }

    unsafe fn destroy_stream(&self, stream: &CUstream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.cuStreamDestroy_v2(*stream) }
    }

    unsafe fn copy(&self, &stream: &CUstream, way: Direction, copies: &[RawCopy]) -> Result<()> {
        let one = |&RawCopy { host, device, len, .. }: &RawCopy| {
            let host = host.as_ptr().cast();
            // SAFETY: the caller's promise.
            unsafe {
                match way {
                    Direction::Upload => self.api.cuMemcpyHtoDAsync_v2(device, host, len, stream),
                    Direction::Download => self.api.cuMemcpyDtoHAsync_v2(host, device, len, stream),
                }
            }
        };
        let ends = |copy: &RawCopy| {
            let (to, from) = way.ends(copy);
            (to as CUdeviceptr, from as CUdeviceptr, copy.len)
        };
        // SAFETY: the caller's promise.
        unsafe { self.copy_all(stream, copies, one, ends) }
    }

    unsafe fn copy_within(&self, &stream: &CUstream, copies: &[DeviceCopy]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let one =
                |it: &DeviceCopy| self.api.cuMemcpyDtoDAsync_v2(it.to, it.from, it.len, stream);
            self.copy_all(stream, copies, one, |it| (it.to, it.from, it.len))
        }
    }

    unsafe fn zero(&self, stream: &CUstream, address: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.cuMemsetD8Async(address, 0, len, *stream) }
    }

    unsafe fn record(&self, stream: &CUstream, event: Handle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.cuEventRecord(event, *stream) }
    }

    unsafe fn wait_on(&self, stream: &CUstream, event: Handle, _receipt: Handle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.cuStreamWaitEvent(*stream, event, 0) }
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no argument.
        unsafe { self.api.cuCtxSynchronize() }
    }

    fn create_event(&self) -> Result<Handle> {
        // Not a blocking event, whose interrupts would add 6 µs to a fetch even if no thread slept.
        let flags = CU_EVENT_DISABLE_TIMING;
        // SAFETY: the answer goes to a handle.
        out(Handle::NULL, |event| unsafe { self.api.cuEventCreate(event, flags) })
    }

    unsafe fn destroy_event(&self, event: Handle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.cuEventDestroy_v2(event) }
    }

    unsafe fn is_signalled(&self, event: Handle) -> Result<bool> {
        // SAFETY: the caller's promise.
        ready(unsafe { self.api.cuEventQuery(event) }, CUDA_ERROR_NOT_READY)
    }
}
