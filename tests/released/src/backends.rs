//! Every public item of `hostpin-backends` 0.1.0.

use std::{
    ffi::c_void, fmt::Debug, fmt::Display, hash::Hash, ops::Range, panic::RefUnwindSafe,
    panic::UnwindSafe, path::Path, path::PathBuf, str::FromStr, sync::Arc,
};

#[cfg(feature = "cudarc")]
use cudarc::{driver::CudaContext, driver::CudaStream};
#[cfg(feature = "cudarc")]
use hostpin_backends::CudarcDevice;
use hostpin_backends::{
    BackendKind, DeviceSelector, Libraries, NativeDevice, host::Host, machine::Machine,
    machine::MachineError, machine::SizeError, sim::Call, sim::Live, sim::POISON, sim::PinRequest,
    sim::Sim, sim::Stream,
};
use hostpin_hal::{
    Backend, ChunkPolicy, DeviceInfo, Held, HostPinAllocator, PciAddress, Route, Timeline,
};

use crate::same;

fn backend_kind_variants(it: BackendKind) -> BackendKind {
    match it {
        BackendKind::Cuda => BackendKind::Cuda,
        BackendKind::Hip => BackendKind::Hip,
        BackendKind::LevelZero => BackendKind::LevelZero,
        BackendKind::Host => BackendKind::Host,
        BackendKind::Sim => BackendKind::Sim,
        other => other,
    }
}
const _: () = {
    assert!(BackendKind::Cuda as usize == 0);
    assert!(BackendKind::Hip as usize == 1);
    assert!(BackendKind::LevelZero as usize == 2);
    assert!(BackendKind::Host as usize == 3);
    assert!(BackendKind::Sim as usize == 4);
};
const _: &'static [BackendKind] = BackendKind::ALL;
const fn backend_kind_name(it: BackendKind) -> &'static str {
    BackendKind::name(it)
}
const fn backend_kind_is_gpu(it: BackendKind) -> bool {
    BackendKind::is_gpu(it)
}
implements!(BackendKind: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq, Hash, Display, FromStr<Err = hostpin_hal::Error>);

#[cfg(feature = "cudarc")]
fn cudarc_device_new(context: &Arc<CudaContext>) -> hostpin_hal::Result<CudarcDevice> {
    CudarcDevice::new(context)
}
#[cfg(feature = "cudarc")]
fn cudarc_device_backend(it: &CudarcDevice) -> Arc<dyn Backend> {
    CudarcDevice::backend(it)
}
#[cfg(feature = "cudarc")]
fn cudarc_device_timeline(
    it: &CudarcDevice,
    stream: &Arc<CudaStream>,
) -> hostpin_hal::Result<Arc<dyn Timeline>> {
    CudarcDevice::timeline(it, stream)
}
#[cfg(feature = "cudarc")]
implements!(CudarcDevice: Send, Sync, Unpin, Clone);

fn device_selector_variants(it: DeviceSelector) -> DeviceSelector {
    match it {
        DeviceSelector::Index(value) => DeviceSelector::Index(same::<usize>(value)),
        DeviceSelector::Pci(value) => DeviceSelector::Pci(same::<PciAddress>(value)),
        other => other,
    }
}
implements!(DeviceSelector: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq, Hash, Default, Display, FromStr<Err = hostpin_hal::Error>);

unsafe fn libraries_runtime(it: Libraries, file: impl Into<PathBuf>) -> Libraries {
    unsafe { Libraries::runtime(it, file) }
}
unsafe fn libraries_nvml(it: Libraries, file: impl Into<PathBuf>) -> Libraries {
    unsafe { Libraries::nvml(it, file) }
}
fn libraries_sysfs(it: Libraries, folder: impl Into<PathBuf>) -> Libraries {
    Libraries::sysfs(it, folder)
}
fn libraries_devices(it: &Libraries, kind: BackendKind) -> hostpin_hal::Result<Vec<DeviceInfo>> {
    Libraries::devices(it, kind)
}
fn libraries_open(
    it: &Libraries,
    kind: BackendKind,
    device: &DeviceSelector,
) -> hostpin_hal::Result<Arc<dyn Backend>> {
    Libraries::open(it, kind, device)
}
unsafe fn libraries_adopt(
    it: &Libraries,
    device: NativeDevice,
    keep_alive: Option<Held>,
) -> hostpin_hal::Result<Arc<dyn Backend>> {
    unsafe { Libraries::adopt(it, device, keep_alive) }
}
implements!(Libraries: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug, Default);

fn native_device_variants(it: NativeDevice) -> NativeDevice {
    match it {
        NativeDevice::Cuda { context } => {
            NativeDevice::Cuda { context: same::<*mut c_void>(context) }
        }
        NativeDevice::Hip { device } => NativeDevice::Hip { device: same::<i32>(device) },
        NativeDevice::LevelZero { driver, device, context } => NativeDevice::LevelZero {
            driver: same::<*mut c_void>(driver),
            device: same::<*mut c_void>(device),
            context: same::<*mut c_void>(context),
        },
        other => other,
    }
}
implements!(NativeDevice: Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug);

unsafe fn adopt(
    device: NativeDevice,
    keep_alive: Option<Held>,
) -> hostpin_hal::Result<Arc<dyn Backend>> {
    unsafe { hostpin_backends::adopt(device, keep_alive) }
}

fn devices(kind: BackendKind) -> hostpin_hal::Result<Vec<DeviceInfo>> {
    hostpin_backends::devices(kind)
}

fn host_new() -> Arc<Host> {
    Host::new()
}
implements!(Host: Send, Sync, Unpin, UnwindSafe, HostPinAllocator, Backend);

fn machine_open(name_or_path: impl AsRef<Path>) -> Result<Machine, MachineError> {
    Machine::open(name_or_path)
}
fn machine_parse(name: &str, text: &str) -> Result<Machine, MachineError> {
    Machine::parse(name, text)
}
fn machine_built_in() -> Vec<Machine> {
    Machine::built_in()
}
fn machine_name(it: &Machine) -> &str {
    Machine::name(it)
}
fn machine_description(it: &Machine) -> &str {
    Machine::description(it)
}
fn machine_lay_over(it: &Machine, backend: Arc<dyn Backend>) -> Arc<dyn Backend> {
    Machine::lay_over(it, backend)
}
implements!(Machine: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug, PartialEq);

fn machine_error_fields(it: &mut MachineError) {
    let _: &mut String = &mut it.file;
    let _: &mut Option<usize> = &mut it.line;
    let _: &mut String = &mut it.cause;
}
implements!(MachineError: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Debug, std::error::Error, Display);

implements!(SizeError: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug, PartialEq, Eq, std::error::Error, Display);

fn parse_size(text: &str) -> Result<u64, SizeError> {
    hostpin_backends::machine::parse_size(text)
}

fn open(kind: BackendKind, device: &DeviceSelector) -> hostpin_hal::Result<Arc<dyn Backend>> {
    hostpin_backends::open(kind, device)
}

fn open_best(device: &DeviceSelector) -> hostpin_hal::Result<Arc<dyn Backend>> {
    hostpin_backends::open_best(device)
}

fn call_variants(it: Call) -> Call {
    match it {
        Call::Allocate => Call::Allocate,
        Call::Free => Call::Free,
        Call::Register => Call::Register,
        Call::Unregister => Call::Unregister,
        Call::DeviceAlias => Call::DeviceAlias,
        Call::AllocateDevice => Call::AllocateDevice,
        Call::FreeDevice => Call::FreeDevice,
        Call::FreeVram => Call::FreeVram,
        Call::CreateQueue => Call::CreateQueue,
        Call::Upload => Call::Upload,
        Call::Download => Call::Download,
        Call::Zero => Call::Zero,
        Call::Record => Call::Record,
        Call::WaitFor => Call::WaitFor,
        Call::IsDone => Call::IsDone,
        Call::Wait => Call::Wait,
        other => other,
    }
}
const _: () = {
    assert!(Call::Allocate as usize == 0);
    assert!(Call::Free as usize == 1);
    assert!(Call::Register as usize == 2);
    assert!(Call::Unregister as usize == 3);
    assert!(Call::DeviceAlias as usize == 4);
    assert!(Call::AllocateDevice as usize == 5);
    assert!(Call::FreeDevice as usize == 6);
    assert!(Call::FreeVram as usize == 7);
    assert!(Call::CreateQueue as usize == 8);
    assert!(Call::Upload as usize == 9);
    assert!(Call::Download as usize == 10);
    assert!(Call::Zero as usize == 11);
    assert!(Call::Record as usize == 12);
    assert!(Call::WaitFor as usize == 13);
    assert!(Call::IsDone as usize == 14);
    assert!(Call::Wait as usize == 15);
};
implements!(Call: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash);

fn live_fields(it: &mut Live) {
    let _: &mut Vec<Range<usize>> = &mut it.pins;
    let _: &mut Vec<Range<u64>> = &mut it.device;
    let _: &mut usize = &mut it.queues;
}
fn live_is_empty(it: &Live) -> bool {
    Live::is_empty(it)
}
fn live_pinned_bytes(it: &Live) -> usize {
    Live::pinned_bytes(it)
}
fn live_device_bytes(it: &Live) -> u64 {
    Live::device_bytes(it)
}
implements!(Live: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug, Default, PartialEq, Eq);

const _: u8 = POISON;

fn pin_request_fields(it: &mut PinRequest) {
    let _: &mut usize = &mut it.len;
    let _: &mut Route = &mut it.route;
    let _: &mut usize = &mut it.pinned_bytes;
    let _: &mut usize = &mut it.pinned_chunks;
}
implements!(PinRequest: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug);

fn sim_new() -> Arc<Sim> {
    Sim::new()
}
fn sim_with_vram(bytes: u64) -> Arc<Sim> {
    Sim::with_vram(bytes)
}
fn sim_with_info(info: DeviceInfo) -> Arc<Sim> {
    Sim::with_info(info)
}
fn sim_set_policy(it: &Sim, policy: ChunkPolicy) {
    Sim::set_policy(it, policy)
}
fn sim_set_available_ram(it: &Sim, bytes: u64) {
    Sim::set_available_ram(it, bytes)
}
fn sim_set_registering(it: &Sim, supported: bool) {
    Sim::set_registering(it, supported)
}
fn sim_set_alias_offset(it: &Sim, offset: Option<u64>) {
    Sim::set_alias_offset(it, offset)
}
fn sim_refuse_pins(it: &Sim, rule: impl FnMut(&PinRequest) -> bool + Send + 'static) {
    Sim::refuse_pins(it, rule)
}
fn sim_fail_nth(it: &Sim, n: u64, error: hostpin_hal::Error) {
    Sim::fail_nth(it, n, error)
}
fn sim_fail_all(it: &Sim, call: Call, error: impl Fn() -> hostpin_hal::Error + Send + 'static) {
    Sim::fail_all(it, call, error)
}
fn sim_heal(it: &Sim) {
    Sim::heal(it)
}
fn sim_lose_device(it: &Sim) {
    Sim::lose_device(it)
}
fn sim_calls(it: &Sim) -> u64 {
    Sim::calls(it)
}
fn sim_calls_of(it: &Sim, call: Call) -> u64 {
    Sim::calls_of(it, call)
}
fn sim_live(it: &Sim) -> Live {
    Sim::live(it)
}
fn sim_violations(it: &Sim) -> Vec<String> {
    Sim::violations(it)
}
fn sim_peek(it: &Sim, address: u64, len: usize) -> hostpin_hal::Result<Vec<u8>> {
    Sim::peek(it, address, len)
}
fn sim_stream(it: &Sim) -> Arc<Stream> {
    Sim::stream(it)
}
fn sim_run_all(it: &Sim) {
    Sim::run_all(it)
}
implements!(Sim: Send, Sync, Unpin, HostPinAllocator, Backend);

fn stream_read(
    it: &Stream,
    address: u64,
    len: usize,
    reader: impl FnOnce(&[u8]) + Send + 'static,
) -> hostpin_hal::Result<()> {
    Stream::read(it, address, len, reader)
}
fn stream_write(it: &Stream, address: u64, bytes: Vec<u8>) -> hostpin_hal::Result<()> {
    Stream::write(it, address, bytes)
}
fn stream_synchronize(it: &Stream) {
    Stream::synchronize(it)
}
implements!(Stream: Send, Sync, Unpin, Timeline);
