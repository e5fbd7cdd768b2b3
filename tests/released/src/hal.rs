//! Every public item of `hostpin-hal` 0.1.0.

use std::{
    any::Any, ffi::c_void, fmt::Debug, fmt::Display, hash::Hash, ops::Deref, ops::DerefMut,
    ops::Range, panic::RefUnwindSafe, panic::UnwindSafe, path::Path, ptr::NonNull, str::FromStr,
    sync::Arc,
};

use hostpin_hal::{
    Backend, ChunkPolicy, CopyOp, CopyQueue, DeviceBuffer, DeviceInfo, DeviceKind, Error, Fence,
    FreeVram, Held, Hold, HostBuffer, HostMemory, HostPinAllocator, HostTimeline, PciAddress,
    Queue, RawCopy, Route, Timeline, Transfer, conformance::Check, conformance::Outcome,
    conformance::Report, os::DataFile, os::Mapping,
};
use serde::Serialize;

use crate::{Complete, Minimal, same};

fn backend_info(it: &dyn Backend) -> &DeviceInfo {
    Backend::info(it)
}
fn backend_allocate_device(it: &dyn Backend, len: usize) -> hostpin_hal::Result<u64> {
    Backend::allocate_device(it, len)
}
unsafe fn backend_free_device(
    it: &dyn Backend,
    address: u64,
    len: usize,
) -> hostpin_hal::Result<()> {
    unsafe { Backend::free_device(it, address, len) }
}
fn backend_free_vram(it: &dyn Backend) -> hostpin_hal::Result<FreeVram> {
    Backend::free_vram(it)
}
fn backend_create_queue(it: &dyn Backend) -> hostpin_hal::Result<Arc<dyn CopyQueue>> {
    Backend::create_queue(it)
}
unsafe fn backend_adopt_stream(
    it: &dyn Backend,
    stream: *mut c_void,
    keep_alive: Option<Held>,
) -> hostpin_hal::Result<Arc<dyn Timeline>> {
    unsafe { Backend::adopt_stream(it, stream, keep_alive) }
}
fn backend_implies<T: Backend>() {
    fn is<T: HostPinAllocator>() {}
    is::<T>();
}
unsafe impl Backend for Minimal {
    fn info(&self) -> &DeviceInfo {
        unreachable!()
    }
    fn allocate_device(&self, _: usize) -> hostpin_hal::Result<u64> {
        unreachable!()
    }
    unsafe fn free_device(&self, _: u64, _: usize) -> hostpin_hal::Result<()> {
        unreachable!()
    }
    fn free_vram(&self) -> hostpin_hal::Result<FreeVram> {
        unreachable!()
    }
    fn create_queue(&self) -> hostpin_hal::Result<Arc<dyn CopyQueue>> {
        unreachable!()
    }
}
unsafe impl Backend for Complete {
    fn info(&self) -> &DeviceInfo {
        unreachable!()
    }
    fn allocate_device(&self, _: usize) -> hostpin_hal::Result<u64> {
        unreachable!()
    }
    unsafe fn free_device(&self, _: u64, _: usize) -> hostpin_hal::Result<()> {
        unreachable!()
    }
    fn free_vram(&self) -> hostpin_hal::Result<FreeVram> {
        unreachable!()
    }
    fn create_queue(&self) -> hostpin_hal::Result<Arc<dyn CopyQueue>> {
        unreachable!()
    }
    unsafe fn adopt_stream(
        &self,
        _: *mut c_void,
        _: Option<Held>,
    ) -> hostpin_hal::Result<Arc<dyn Timeline>> {
        unreachable!()
    }
}

fn chunk_policy_fields(it: &mut ChunkPolicy) {
    let _: &mut usize = &mut it.max_chunk;
    let _: &mut usize = &mut it.min_chunk;
    let _: &mut usize = &mut it.reserve;
    let _: &mut Route = &mut it.route;
    let _: &mut Option<usize> = &mut it.max_total;
    let _: &mut String = &mut it.remedy;
}
implements!(ChunkPolicy: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug, PartialEq, Eq, Serialize, Default);

fn copy_op_new<'a, S, D>(source: &'a Arc<S>, target: &'a mut Transfer<D>) -> CopyOp<'a, S, D> {
    CopyOp::<'a, S, D>::new(source, target)
}
fn copy_op_at<'a, S, D>(it: CopyOp<'a, S, D>, offset: usize) -> CopyOp<'a, S, D> {
    CopyOp::<'a, S, D>::at(it, offset)
}
fn copy_op_only<'a, S, D>(it: CopyOp<'a, S, D>, part: Range<usize>) -> CopyOp<'a, S, D> {
    CopyOp::<'a, S, D>::only(it, part)
}
implements!(CopyOp<'static, u8, u8>: Send, Sync, Unpin);

unsafe fn copy_queue_upload(it: &dyn CopyQueue, copies: &[RawCopy]) -> hostpin_hal::Result<()> {
    unsafe { CopyQueue::upload(it, copies) }
}
unsafe fn copy_queue_download(it: &dyn CopyQueue, copies: &[RawCopy]) -> hostpin_hal::Result<()> {
    unsafe { CopyQueue::download(it, copies) }
}
unsafe fn copy_queue_zero(it: &dyn CopyQueue, address: u64, len: usize) -> hostpin_hal::Result<()> {
    unsafe { CopyQueue::zero(it, address, len) }
}
fn copy_queue_implies<T: CopyQueue>() {
    fn is<T: Timeline>() {}
    is::<T>();
}
unsafe impl CopyQueue for Minimal {
    unsafe fn upload(&self, _: &[RawCopy]) -> hostpin_hal::Result<()> {
        unreachable!()
    }
    unsafe fn download(&self, _: &[RawCopy]) -> hostpin_hal::Result<()> {
        unreachable!()
    }
    unsafe fn zero(&self, _: u64, _: usize) -> hostpin_hal::Result<()> {
        unreachable!()
    }
}
unsafe impl CopyQueue for Complete {
    unsafe fn upload(&self, _: &[RawCopy]) -> hostpin_hal::Result<()> {
        unreachable!()
    }
    unsafe fn download(&self, _: &[RawCopy]) -> hostpin_hal::Result<()> {
        unreachable!()
    }
    unsafe fn zero(&self, _: u64, _: usize) -> hostpin_hal::Result<()> {
        unreachable!()
    }
}

fn device_buffer_allocate(
    backend: &Arc<dyn Backend>,
    len: usize,
) -> hostpin_hal::Result<DeviceBuffer> {
    DeviceBuffer::allocate(backend, len)
}
fn device_buffer_address(it: &DeviceBuffer) -> u64 {
    DeviceBuffer::address(it)
}
fn device_buffer_len(it: &DeviceBuffer) -> usize {
    DeviceBuffer::len(it)
}
fn device_buffer_is_empty(it: &DeviceBuffer) -> bool {
    DeviceBuffer::is_empty(it)
}
fn device_buffer_split_front(
    it: &mut DeviceBuffer,
    len: usize,
) -> hostpin_hal::Result<DeviceBuffer> {
    DeviceBuffer::split_front(it, len)
}
fn device_buffer_precedes(it: &DeviceBuffer, next: &DeviceBuffer) -> bool {
    DeviceBuffer::precedes(it, next)
}
fn device_buffer_join(
    it: &mut DeviceBuffer,
    next: DeviceBuffer,
) -> hostpin_hal::Result<(), DeviceBuffer> {
    DeviceBuffer::join(it, next)
}
implements!(DeviceBuffer: Send, Sync, Unpin);

fn device_info_fields(it: &mut DeviceInfo) {
    let _: &mut &'static str = &mut it.backend;
    let _: &mut usize = &mut it.index;
    let _: &mut String = &mut it.name;
    let _: &mut Option<PciAddress> = &mut it.pci;
    let _: &mut DeviceKind = &mut it.kind;
    let _: &mut u64 = &mut it.total_bytes;
    let _: &mut u64 = &mut it.max_allocation_bytes;
}
fn device_info_new(
    backend: &'static str,
    name: impl Into<String>,
    kind: DeviceKind,
    total_bytes: u64,
) -> DeviceInfo {
    DeviceInfo::new(backend, name, kind, total_bytes)
}
implements!(DeviceInfo: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug, PartialEq, Eq, Serialize);

fn device_kind_variants(it: DeviceKind) -> DeviceKind {
    match it {
        DeviceKind::Discrete => DeviceKind::Discrete,
        DeviceKind::Integrated => DeviceKind::Integrated,
        DeviceKind::Host => DeviceKind::Host,
        other => other,
    }
}
const _: () = {
    assert!(DeviceKind::Discrete as usize == 0);
    assert!(DeviceKind::Integrated as usize == 1);
    assert!(DeviceKind::Host as usize == 2);
};
implements!(DeviceKind: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq, Serialize);

fn error_variants(it: Error) -> Error {
    match it {
        Error::Refused { call, code } => {
            Error::Refused { call: same::<&'static str>(call), code: same::<i64>(code) }
        }
        Error::Unavailable { backend, reason } => Error::Unavailable {
            backend: same::<&'static str>(backend),
            reason: same::<String>(reason),
        },
        Error::Unsupported(value) => Error::Unsupported(same::<&'static str>(value)),
        Error::DeviceLost { call, code } => {
            Error::DeviceLost { call: same::<&'static str>(call), code: same::<i64>(code) }
        }
        Error::Driver { call, code } => {
            Error::Driver { call: same::<&'static str>(call), code: same::<i64>(code) }
        }
        Error::Os { call, cause } => {
            Error::Os { call: same::<&'static str>(call), cause: same::<std::io::Error>(cause) }
        }
        Error::Invalid(value) => Error::Invalid(same::<String>(value)),
        other => other,
    }
}
fn error_is_refusal(it: &Error) -> bool {
    Error::is_refusal(it)
}
implements!(Error: Send, Sync, Unpin, Debug, std::error::Error, Display);

fn fence_is_done(it: &dyn Fence) -> hostpin_hal::Result<bool> {
    Fence::is_done(it)
}
fn fence_wait(it: &dyn Fence) -> hostpin_hal::Result<()> {
    Fence::wait(it)
}
fn fence_implies<T: Fence>() {
    fn is<T: Any + Send + Sync>() {}
    is::<T>();
}
unsafe impl Fence for Minimal {
    fn is_done(&self) -> hostpin_hal::Result<bool> {
        unreachable!()
    }
    fn wait(&self) -> hostpin_hal::Result<()> {
        unreachable!()
    }
}
unsafe impl Fence for Complete {
    fn is_done(&self) -> hostpin_hal::Result<bool> {
        unreachable!()
    }
    fn wait(&self) -> hostpin_hal::Result<()> {
        unreachable!()
    }
}

fn free_vram_fields(it: &mut FreeVram) {
    let _: &mut u64 = &mut it.runtime_free_bytes;
    let _: &mut Option<u64> = &mut it.card_free_bytes;
    let _: &mut Option<String> = &mut it.card_missing;
}
fn free_vram_new(runtime_free_bytes: u64, card: Result<u64, String>) -> FreeVram {
    FreeVram::new(runtime_free_bytes, card)
}
fn free_vram_usable_bytes(it: &FreeVram) -> u64 {
    FreeVram::usable_bytes(it)
}
implements!(FreeVram: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug, PartialEq, Eq, Serialize);

fn held(it: Held) -> Arc<dyn Any + Send + Sync> {
    it
}

fn hold_new(timeline: Arc<dyn Timeline>, values: Vec<Held>) -> Hold {
    Hold::new(timeline, values)
}
fn hold_poll(it: &Hold) -> hostpin_hal::Result<bool> {
    Hold::poll(it)
}
fn hold_wait(it: &Hold) -> hostpin_hal::Result<()> {
    Hold::wait(it)
}
fn hold_order_before(it: &Hold, timeline: &Arc<dyn Timeline>) -> hostpin_hal::Result<()> {
    Hold::order_before(it, timeline)
}
fn hold_timeline(it: &Hold) -> &Arc<dyn Timeline> {
    Hold::timeline(it)
}
fn hold_is_on(it: &Hold, timeline: &Arc<dyn Timeline>) -> bool {
    Hold::is_on(it, timeline)
}
fn hold_is_released(it: &Hold) -> bool {
    Hold::is_released(it)
}
implements!(Hold: Send, Sync, Unpin, Clone, PartialEq);

fn host_buffer_map(len: usize, huge_pages: bool) -> hostpin_hal::Result<HostBuffer> {
    HostBuffer::map(len, huge_pages)
}
fn host_buffer_allocate(
    allocator: &Arc<dyn HostPinAllocator>,
    len: usize,
) -> hostpin_hal::Result<HostBuffer> {
    HostBuffer::allocate(allocator, len)
}
fn host_buffer_register_front(
    it: &mut HostBuffer,
    allocator: &Arc<dyn HostPinAllocator>,
    len: usize,
) -> hostpin_hal::Result<HostBuffer> {
    HostBuffer::register_front(it, allocator, len)
}
fn host_buffer_lock_front(it: &mut HostBuffer, len: usize) -> hostpin_hal::Result<HostBuffer> {
    HostBuffer::lock_front(it, len)
}
fn host_buffer_split_front(it: &mut HostBuffer, len: usize) -> hostpin_hal::Result<HostBuffer> {
    HostBuffer::split_front(it, len)
}
fn host_buffer_join(it: &mut HostBuffer, next: HostBuffer) -> hostpin_hal::Result<(), HostBuffer> {
    HostBuffer::join(it, next)
}
fn host_buffer_memory(it: &HostBuffer) -> HostMemory {
    HostBuffer::memory(it)
}
fn host_buffer_device_alias(it: &HostBuffer) -> Option<u64> {
    HostBuffer::device_alias(it)
}
implements!(HostBuffer: Unpin, Send, Sync, Deref<Target = [u8]>, DerefMut);

fn host_memory_variants(it: HostMemory) -> HostMemory {
    match it {
        HostMemory::Pinned => HostMemory::Pinned,
        HostMemory::Locked => HostMemory::Locked,
        HostMemory::Pageable => HostMemory::Pageable,
        other => other,
    }
}
const _: () = {
    assert!(HostMemory::Pinned as usize == 0);
    assert!(HostMemory::Locked as usize == 1);
    assert!(HostMemory::Pageable as usize == 2);
};
implements!(HostMemory: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq);

fn host_pin_allocator_policy(it: &dyn HostPinAllocator) -> ChunkPolicy {
    HostPinAllocator::policy(it)
}
fn host_pin_allocator_allocate(
    it: &dyn HostPinAllocator,
    len: usize,
) -> hostpin_hal::Result<NonNull<u8>> {
    HostPinAllocator::allocate(it, len)
}
unsafe fn host_pin_allocator_free(
    it: &dyn HostPinAllocator,
    start: NonNull<u8>,
    len: usize,
) -> hostpin_hal::Result<()> {
    unsafe { HostPinAllocator::free(it, start, len) }
}
unsafe fn host_pin_allocator_register(
    it: &dyn HostPinAllocator,
    start: NonNull<u8>,
    len: usize,
) -> hostpin_hal::Result<()> {
    unsafe { HostPinAllocator::register(it, start, len) }
}
unsafe fn host_pin_allocator_unregister(
    it: &dyn HostPinAllocator,
    start: NonNull<u8>,
    len: usize,
) -> hostpin_hal::Result<()> {
    unsafe { HostPinAllocator::unregister(it, start, len) }
}
unsafe fn host_pin_allocator_device_alias(
    it: &dyn HostPinAllocator,
    start: NonNull<u8>,
) -> hostpin_hal::Result<u64> {
    unsafe { HostPinAllocator::device_alias(it, start) }
}
fn host_pin_allocator_available_ram(it: &dyn HostPinAllocator) -> hostpin_hal::Result<u64> {
    HostPinAllocator::available_ram(it)
}
fn host_pin_allocator_implies<T: HostPinAllocator>() {
    fn is<T: Send + Sync>() {}
    is::<T>();
}
unsafe impl HostPinAllocator for Minimal {
    fn policy(&self) -> ChunkPolicy {
        unreachable!()
    }
    fn allocate(&self, _: usize) -> hostpin_hal::Result<NonNull<u8>> {
        unreachable!()
    }
    unsafe fn free(&self, _: NonNull<u8>, _: usize) -> hostpin_hal::Result<()> {
        unreachable!()
    }
    unsafe fn device_alias(&self, _: NonNull<u8>) -> hostpin_hal::Result<u64> {
        unreachable!()
    }
}
unsafe impl HostPinAllocator for Complete {
    fn policy(&self) -> ChunkPolicy {
        unreachable!()
    }
    fn allocate(&self, _: usize) -> hostpin_hal::Result<NonNull<u8>> {
        unreachable!()
    }
    unsafe fn free(&self, _: NonNull<u8>, _: usize) -> hostpin_hal::Result<()> {
        unreachable!()
    }
    unsafe fn register(&self, _: NonNull<u8>, _: usize) -> hostpin_hal::Result<()> {
        unreachable!()
    }
    unsafe fn unregister(&self, _: NonNull<u8>, _: usize) -> hostpin_hal::Result<()> {
        unreachable!()
    }
    unsafe fn device_alias(&self, _: NonNull<u8>) -> hostpin_hal::Result<u64> {
        unreachable!()
    }
    fn available_ram(&self) -> hostpin_hal::Result<u64> {
        unreachable!()
    }
}

fn host_timeline_shared() -> Arc<dyn Timeline> {
    HostTimeline::shared()
}
implements!(HostTimeline: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, Default, Timeline);

fn pci_address_fields(it: &mut PciAddress) {
    let _: &mut u32 = &mut it.domain;
    let _: &mut u8 = &mut it.bus;
    let _: &mut u8 = &mut it.device;
    let _: &mut u8 = &mut it.function;
}
fn pci_address_new(domain: u32, bus: u8, device: u8, function: u8) -> PciAddress {
    PciAddress::new(domain, bus, device, function)
}
implements!(PciAddress: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq, Hash, FromStr<Err = Error>, Display, Serialize);

fn queue_new(backend: &Arc<dyn Backend>) -> hostpin_hal::Result<Queue> {
    Queue::new(backend)
}
fn queue_timeline(it: &Queue) -> &Arc<dyn Timeline> {
    Queue::timeline(it)
}
fn queue_upload<'a>(
    it: &Queue,
    copies: impl IntoIterator<Item = CopyOp<'a, HostBuffer, DeviceBuffer>>,
) -> hostpin_hal::Result<Hold> {
    Queue::upload(it, copies)
}
fn queue_download<'a>(
    it: &Queue,
    copies: impl IntoIterator<Item = CopyOp<'a, DeviceBuffer, HostBuffer>>,
) -> hostpin_hal::Result<Hold> {
    Queue::download(it, copies)
}
fn queue_zero(it: &Queue, target: &mut Transfer<DeviceBuffer>) -> hostpin_hal::Result<Hold> {
    Queue::zero(it, target)
}
implements!(Queue: Send, Sync, Unpin, Clone);

fn raw_copy_fields(it: &mut RawCopy) {
    let _: &mut NonNull<u8> = &mut it.host;
    let _: &mut u64 = &mut it.device;
    let _: &mut usize = &mut it.len;
}
fn raw_copy_new(host: NonNull<u8>, device: u64, len: usize) -> RawCopy {
    RawCopy::new(host, device, len)
}
implements!(RawCopy: Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug);

fn result<T, E>(it: hostpin_hal::Result<T, E>) -> Result<T, E> {
    it
}
fn result_default<T>(it: hostpin_hal::Result<T>) -> Result<T, Error> {
    it
}

fn route_variants(it: Route) -> Route {
    match it {
        Route::Allocate => Route::Allocate,
        Route::Register => Route::Register,
        other => other,
    }
}
const _: () = {
    assert!(Route::Allocate as usize == 0);
    assert!(Route::Register as usize == 1);
};
implements!(Route: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq, Serialize, serde::de::DeserializeOwned);

fn timeline_record(it: &dyn Timeline) -> hostpin_hal::Result<Arc<dyn Fence>> {
    Timeline::record(it)
}
fn timeline_wait_for(it: &dyn Timeline, fence: &Arc<dyn Fence>) -> hostpin_hal::Result<()> {
    Timeline::wait_for(it, fence)
}
fn timeline_implies<T: Timeline>() {
    fn is<T: Send + Sync>() {}
    is::<T>();
}
unsafe impl Timeline for Minimal {
    fn record(&self) -> hostpin_hal::Result<Arc<dyn Fence>> {
        unreachable!()
    }
    fn wait_for(&self, _: &Arc<dyn Fence>) -> hostpin_hal::Result<()> {
        unreachable!()
    }
}
unsafe impl Timeline for Complete {
    fn record(&self) -> hostpin_hal::Result<Arc<dyn Fence>> {
        unreachable!()
    }
    fn wait_for(&self, _: &Arc<dyn Fence>) -> hostpin_hal::Result<()> {
        unreachable!()
    }
}

fn transfer_new<B>(buffer: B) -> Transfer<B> {
    Transfer::<B>::new(buffer)
}
fn transfer_poll<B>(it: &mut Transfer<B>) -> hostpin_hal::Result<bool> {
    Transfer::<B>::poll(it)
}
fn transfer_wait<B>(it: &mut Transfer<B>) -> hostpin_hal::Result<&mut B> {
    Transfer::<B>::wait(it)
}
fn transfer_finish<B>(it: Transfer<B>) -> hostpin_hal::Result<B> {
    Transfer::<B>::finish(it)
}
fn transfer_last_write<B>(it: &Transfer<B>) -> Option<&Hold> {
    Transfer::<B>::last_write(it)
}
fn transfer_order_before<B>(
    it: &Transfer<B>,
    timeline: &Arc<dyn Timeline>,
) -> hostpin_hal::Result<()> {
    Transfer::<B>::order_before(it, timeline)
}
fn transfer_address(it: &Transfer<DeviceBuffer>) -> u64 {
    Transfer::<DeviceBuffer>::address(it)
}
implements!(Transfer<u8>: Send, Sync, Unpin);

fn check_fields(it: &mut Check) {
    let _: &mut &'static str = &mut it.name;
    let _: &mut Outcome = &mut it.outcome;
}
implements!(Check: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug, PartialEq, Eq, Serialize, Display);

fn outcome_variants(it: Outcome) -> Outcome {
    match it {
        Outcome::Passed => Outcome::Passed,
        Outcome::Failed(value) => Outcome::Failed(same::<String>(value)),
        Outcome::Skipped(value) => Outcome::Skipped(same::<String>(value)),
        other => other,
    }
}
implements!(Outcome: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug, PartialEq, Eq, Serialize);

fn report_fields(it: &mut Report) {
    let _: &mut Vec<Check> = &mut it.checks;
}
fn report_failures(it: &Report) -> impl Iterator<Item = &Check> {
    Report::failures(it)
}
fn report_is_ok(it: &Report) -> bool {
    Report::is_ok(it)
}
implements!(Report: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug, PartialEq, Eq, Serialize, Display);

fn run(backend: &Arc<dyn Backend>) -> Report {
    hostpin_hal::conformance::run(backend)
}

fn data_file_open(path: &Path) -> std::io::Result<DataFile> {
    DataFile::open(path)
}
fn data_file_bytes(it: &DataFile) -> u64 {
    DataFile::bytes(it)
}
fn data_file_read(it: &DataFile, offset: u64, into: &mut [u8]) -> std::io::Result<()> {
    DataFile::read(it, offset, into)
}
fn data_file_read_direct(it: &DataFile, offset: u64, into: &mut [u8]) -> std::io::Result<()> {
    DataFile::read_direct(it, offset, into)
}
fn data_file_is_cached(it: &DataFile, offset: u64) -> Option<bool> {
    DataFile::is_cached(it, offset)
}
fn data_file_evict(it: &DataFile) -> std::io::Result<()> {
    DataFile::evict(it)
}
implements!(DataFile: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Debug);

fn mapping_new(len: usize, huge_pages: bool) -> hostpin_hal::Result<Mapping> {
    Mapping::new(len, huge_pages)
}
fn mapping_start(it: &Mapping) -> NonNull<u8> {
    Mapping::start(it)
}
implements!(Mapping: Unpin, UnwindSafe, RefUnwindSafe, Debug, Send, Sync);

fn available_ram() -> hostpin_hal::Result<u64> {
    hostpin_hal::os::available_ram()
}

fn lock_remedy() -> String {
    hostpin_hal::os::lock_remedy()
}

fn page_size() -> usize {
    hostpin_hal::os::page_size()
}
