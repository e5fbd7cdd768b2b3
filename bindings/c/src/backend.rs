//! Devices, and the engine's streams on them.

use std::{
    ffi::{c_char, c_void},
    sync::Arc,
};

use hostpin_backends::{BackendKind, DeviceSelector, NativeDevice, machine::Machine};
use hostpin_hal::{Backend, DeviceInfo, DeviceKind, Held, HostTimeline, Timeline};

use crate::{
    HostpinStatus,
    arguments::{UserData, file, null, out_of_range, required, text},
    handle::{create, release},
    sized::{self, SizedStruct},
    status::{Result, guard},
};

/// One device of one vendor.
pub struct HostpinBackend(pub Arc<dyn Backend>);

/// Where the engine's work on experts runs: one of its streams, or the CPU.
pub struct HostpinTimeline(pub Arc<dyn Timeline>);

/// Tells the engine when hostpin has finished with something that it was lent.
///
/// `release` runs exactly once, on any thread: after the last use, or at once if the call fails.
/// With a NULL keep-alive, what was lent must outlive every handle that was made with it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct HostpinKeepAlive {
    /// The argument of `release`.
    pub user_data: *mut c_void,
    /// May be NULL.
    pub release: Option<unsafe extern "C-unwind" fn(user_data: *mut c_void)>,
}

impl HostpinKeepAlive {
    /// Takes over the engine's keep-alive. Call this before checking any other argument, so that a
    /// failure releases the keep-alive too.
    pub(crate) fn hold(this: Option<&Self>) -> Option<Held> {
        struct Lent(unsafe extern "C-unwind" fn(*mut c_void), UserData);
        impl Drop for Lent {
            fn drop(&mut self) {
                // SAFETY: the header's rules, and this is the only call.
                unsafe { self.0(self.1.0) }
            }
        }
        Some(Arc::new(Lent(this?.release?, UserData(this?.user_data))))
    }
}

/// Where a device's memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum HostpinDeviceKind {
    /// None of the below.
    Other = 0,
    /// A card with VRAM of its own.
    Discrete = 1,
    /// A GPU that shares the host's RAM.
    Integrated = 2,
    /// No GPU: RAM stands in for the device, and device addresses are pointers.
    Host = 3,
}

/// A device's identity. A sized struct.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct HostpinDeviceInfo {
    /// Set by `HOSTPIN_INIT`.
    pub struct_size: usize,
    /// The backend's name, such as "cuda".
    pub backend: [c_char; 32],
    /// The product's name.
    pub name: [c_char; 256],
    /// The PCI address, such as "0000:65:00.0", or "".
    pub pci: [c_char; 32],
    /// The device's position in its runtime's list.
    pub index: u32,
    /// Where its memory is.
    pub kind: HostpinDeviceKind,
    /// All of that memory.
    pub total_bytes: u64,
}

// SAFETY: it is laid out as the trait asks, which `.ci/c` checks.
unsafe impl SizedStruct for HostpinDeviceInfo {}

impl From<&DeviceInfo> for HostpinDeviceInfo {
    fn from(info: &DeviceInfo) -> Self {
        Self {
            struct_size: 0,
            backend: fixed(info.backend),
            name: fixed(&info.name),
            pci: fixed(&info.pci.map(|pci| pci.to_string()).unwrap_or_default()),
            index: info.index as u32,
            kind: match info.kind {
                DeviceKind::Discrete => HostpinDeviceKind::Discrete,
                DeviceKind::Integrated => HostpinDeviceKind::Integrated,
                DeviceKind::Host => HostpinDeviceKind::Host,
                _ => HostpinDeviceKind::Other,
            },
            total_bytes: info.total_bytes,
        }
    }
}

/// As many whole characters of `text` as fit before a final zero.
fn fixed<const N: usize>(text: &str) -> [c_char; N] {
    let end = (0..N).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
    std::array::from_fn(|at| if at < end { text.as_bytes()[at] as c_char } else { 0 })
}

/// # Safety
///
/// `name` is null or a C string.
unsafe fn devices(name: *const c_char) -> Result<Vec<DeviceInfo>> {
    // SAFETY: the caller's promise.
    let name = required(unsafe { text(name, "name") }?, "name")?;
    Ok(hostpin_backends::devices(name.parse()?)?)
}

/// Counts the devices of the backend `name` and opens none. No device is
/// `HOSTPIN_STATUS_UNAVAILABLE`, with the reason.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_device_count(
    name: *const c_char,
    out: Option<&mut usize>,
) -> HostpinStatus {
    guard(|| {
        let out = required(out, "out")?;
        *out = 0;
        // SAFETY: the header's rules.
        *out = unsafe { devices(name) }?.len();
        Ok(())
    })
}

/// Describes device `index` of the backend `name`, without opening it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_device_info(
    name: *const c_char,
    index: usize,
    out: *mut HostpinDeviceInfo,
) -> HostpinStatus {
    guard(|| {
        // SAFETY: the header's rules.
        let devices = unsafe { devices(name) }?;
        let info = devices.get(index).ok_or_else(|| out_of_range("index", index, devices.len()))?;
        // SAFETY: the header's rules.
        unsafe { sized::write(out, info.into()) }
    })
}

/// Opens a device. CUDA uses its primary context, which the runtime API shares.
///
/// `name` is "cuda", "hip", "level-zero", "host" or "sim". NULL takes the first vendor that has
/// the device or, on a machine with no GPU, "host" with a warning. `device` is an index such as
/// "1" or a PCI address such as "0000:65:00.0"; NULL is the first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_backend_open(
    name: *const c_char,
    device: *const c_char,
    out: Option<&mut *mut HostpinBackend>,
) -> HostpinStatus {
    create(out, || {
        // SAFETY: the header's rules.
        let (name, device) = unsafe { (text(name, "name")?, text(device, "device")?) };
        let device = device.map(str::parse::<DeviceSelector>).transpose()?.unwrap_or_default();
        Ok(HostpinBackend(match name.map(str::parse::<BackendKind>).transpose()? {
            Some(kind) => hostpin_backends::open(kind, &device)?,
            None => hostpin_backends::open_best(&device)?,
        }))
    })
}

/// # Safety
///
/// As for [`hostpin_backends::adopt`].
unsafe fn adopt(
    device: Result<NativeDevice>,
    keep_alive: Option<&HostpinKeepAlive>,
    out: Option<&mut *mut HostpinBackend>,
) -> HostpinStatus {
    let keep_alive = HostpinKeepAlive::hold(keep_alive);
    // SAFETY: the caller's promise.
    create(out, || Ok(HostpinBackend(unsafe { hostpin_backends::adopt(device?, keep_alive) }?)))
}

/// Works inside the engine's `CUcontext`, or with NULL the one that is current on this thread.
/// Nothing adopted is ever destroyed, and each thread's current context stays as it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_backend_adopt_cuda(
    context: *mut c_void,
    keep_alive: Option<&HostpinKeepAlive>,
    out: Option<&mut *mut HostpinBackend>,
) -> HostpinStatus {
    // SAFETY: the header's rules.
    unsafe { adopt(Ok(NativeDevice::Cuda { context }), keep_alive, out) }
}

/// Works on the engine's HIP device, numbered as for `hipSetDevice`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_backend_adopt_hip(
    device: i32,
    keep_alive: Option<&HostpinKeepAlive>,
    out: Option<&mut *mut HostpinBackend>,
) -> HostpinStatus {
    // SAFETY: the header's rules.
    unsafe { adopt(Ok(NativeDevice::Hip { device }), keep_alive, out) }
}

/// Works with the engine's `ze_driver_handle_t`, `ze_device_handle_t` and `ze_context_handle_t`,
/// as SYCL's `get_native` gives them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_backend_adopt_level_zero(
    driver: *mut c_void,
    device: *mut c_void,
    context: *mut c_void,
    keep_alive: Option<&HostpinKeepAlive>,
    out: Option<&mut *mut HostpinBackend>,
) -> HostpinStatus {
    let handles = [("driver", driver), ("device", device), ("context", context)];
    let native = match handles.iter().find(|(_, handle)| handle.is_null()) {
        Some((name, _)) => Err(null(name)),
        None => Ok(NativeDevice::LevelZero { driver, device, context }),
    };
    // SAFETY: the header's rules.
    unsafe { adopt(native, keep_alive, out) }
}

/// Makes a second backend: `backend` with the limits of another machine laid over it. `machine` is
/// a built-in name such as "windows-dual-gpu", or the path of a machine file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_backend_limit(
    backend: Option<&HostpinBackend>,
    machine: *const c_char,
    out: Option<&mut *mut HostpinBackend>,
) -> HostpinStatus {
    create(out, || {
        let backend = required(backend, "backend")?.0.clone();
        // SAFETY: the header's rules.
        Ok(HostpinBackend(Machine::open(unsafe { file(machine, "machine") }?)?.lay_over(backend)))
    })
}

/// Describes a backend's device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_backend_info(
    backend: Option<&HostpinBackend>,
    out: *mut HostpinDeviceInfo,
) -> HostpinStatus {
    // SAFETY: the header's rules.
    guard(|| unsafe { sized::write(out, required(backend, "backend")?.0.info().into()) })
}

/// Releases a backend.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_backend_release(backend: *mut HostpinBackend) {
    // SAFETY: the header's rules.
    unsafe { release(backend) }
}

/// The timeline of an engine that computes on the CPU. Its work is over when it releases a lease,
/// and a fetch on it blocks until the copies are.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_timeline_host(out: Option<&mut *mut HostpinTimeline>) -> HostpinStatus {
    create(out, || Ok(HostpinTimeline(HostTimeline::shared())))
}

/// The timeline of the engine's own stream, which belongs to `backend`'s device and context. Make
/// it once for each stream.
///
/// `stream` is a `CUstream`, `cudaStream_t` or `hipStream_t`, where NULL is the default stream and
/// the per-thread stream is unsupported, or an immediate `ze_command_list_handle_t`. Where the
/// vendor forbids using it from two threads at once, any call on a store that was given the
/// timeline counts as a use.
///
/// A SYCL queue must be in order and immediate, and you must check the type of its handle. Any
/// other gives one of several lists, a list that its kernels have not reached yet, or a command
/// queue. hostpin cannot tell, and kernels would read wrong weights.
///
/// ```cpp
/// sycl::queue queue{context, device, {sycl::property::queue::in_order{},
///     sycl::ext::intel::property::queue::immediate_command_list{}}};
/// auto native = sycl::get_native<sycl::backend::ext_oneapi_level_zero>(queue);
/// auto *list = std::get_if<ze_command_list_handle_t>(&native);
/// if (!queue.is_in_order() || !list) throw std::runtime_error("not an immediate list");
/// hostpin_timeline_adopt(backend, *list, nullptr, &timeline);
/// ```
///
/// While a CUDA or HIP stream is being captured into a graph, fetching, leasing or lending on it
/// fails as unsupported and breaks nothing. A lease that is released during a capture is kept until
/// that ends. A graph that reads experts needs their lease for every launch, unless it finds them
/// with `hostpin_store_resolve_i32`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_timeline_adopt(
    backend: Option<&HostpinBackend>,
    stream: *mut c_void,
    keep_alive: Option<&HostpinKeepAlive>,
    out: Option<&mut *mut HostpinTimeline>,
) -> HostpinStatus {
    let keep_alive = HostpinKeepAlive::hold(keep_alive);
    create(out, || {
        let backend = &required(backend, "backend")?.0;
        // SAFETY: the header's rules.
        Ok(HostpinTimeline(unsafe { backend.adopt_stream(stream, keep_alive) }?))
    })
}

/// Releases a timeline.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_timeline_release(timeline: *mut HostpinTimeline) {
    // SAFETY: the header's rules.
    unsafe { release(timeline) }
}
