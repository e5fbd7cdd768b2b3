//! Whole layers, for prompts.

use expert_memory::{BankPart, LayerRequest, LayerStream};
use hostpin_hal::os::Process;
use parking_lot::{Mutex, MutexGuard};

use crate::{
    HostpinExpertId, HostpinOptional, HostpinStatus, HostpinStore, HostpinTimeline,
    arguments::{array, check_flags, required},
    handle::{create, release},
    lease::with_ids,
    sized::{self, Input, SizedStruct},
    status::{Failure, Result, guard},
};

/// Brings one layer's experts after another to the device, for a prompt or a large batch. Each part
/// is then an ordinary tensor `[experts, ...]`, and the routing need not be known.
///
/// Its buffers are a loan from the cache, so keep it for all batches of a prompt and release it
/// before decoding.
pub struct HostpinLayerStream {
    state: Mutex<State>,
    process: Process,
}

struct State {
    stream: LayerStream,
    /// The parts that the last load brought, each with its number.
    loaded: Vec<(usize, BankPart)>,
}

/// Checks the process before it takes the lock, since a thread of the parent may have held that.
fn lock(stream: Option<&HostpinLayerStream>) -> Result<MutexGuard<'_, State>> {
    let HostpinLayerStream { state, process } = required(stream, "stream")?;
    process.check("the layer stream")?;
    Ok(state.lock())
}

/// What to bring of a layer. A sized struct. By default that is every part of every expert.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HostpinLayerRequest {
    /// Set by `HOSTPIN_INIT`.
    pub struct_size: usize,
    /// The model's number for the layer.
    pub layer: u32,
    /// Zero: no flag is defined yet.
    pub flags: u32,
    /// The length of `experts`.
    pub expert_count: usize,
    /// The numbers of the experts to bring, which may repeat. The places of the others hold any
    /// bytes. NULL is all of them.
    pub experts: *const u32,
    /// The one part to bring. By default all of them.
    pub part: HostpinOptional,
}

// SAFETY: it is laid out as the trait asks, which `.ci/c` checks.
unsafe impl SizedStruct for HostpinLayerRequest {}
// SAFETY: its fields are numbers and a pointer that may be null.
unsafe impl Input for HostpinLayerRequest {}

impl HostpinLayerRequest {
    /// The request at `from`, and the number of the first part that it names.
    ///
    /// # Safety
    ///
    /// `from` and what it points to follow the header's rules.
    unsafe fn read(from: *const Self) -> Result<(LayerRequest, usize)> {
        // SAFETY: the caller's promise.
        let this = unsafe { sized::read(from, "request") }?;
        check_flags(this.flags, 0)?;
        let mut request = LayerRequest::new(this.layer);
        if !this.experts.is_null() || this.expert_count > 0 {
            // SAFETY: the caller's promise.
            let experts = unsafe { array(this.experts, this.expert_count, "experts") }?;
            request = request.experts(experts.iter().copied());
        }
        Ok(match this.part.get("part")? {
            Some(part) => (request.part(part), part),
            None => (request, 0),
        })
    }
}

/// One part of a loaded layer, over all of its experts. A sized struct.
///
/// The experts lie in the order of their numbers. Where the store holds only some of a layer's
/// experts, the others take no room.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HostpinLayerView {
    /// Set by `HOSTPIN_INIT`.
    pub struct_size: usize,
    /// The part of the first expert.
    pub device_address: u64,
    /// The bytes from one expert to the next, which is the part's stride in the layer's bank.
    pub stride: u64,
    /// The part's length in each expert.
    pub bytes: u64,
}

// SAFETY: it is laid out as the trait asks, which `.ci/c` checks.
unsafe impl SizedStruct for HostpinLayerView {}

/// Borrows buffers for whole layers from the cache, for work on `timeline`.
///
/// It takes banks, and is fastest with `HOSTPIN_CONFIG_WHOLE_LAYERS`. Without that, beside a loan,
/// or if the cache is smaller than a layer, one buffer is allocated, and the cache shrinks meanwhile
/// if it must.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_store_stream_layers(
    store: Option<&HostpinStore>,
    timeline: Option<&HostpinTimeline>,
    out: Option<&mut *mut HostpinLayerStream>,
) -> HostpinStatus {
    create(out, || {
        let (store, timeline) = (required(store, "store")?, required(timeline, "timeline")?);
        let state = State { stream: store.0.stream_layers(&timeline.0)?, loaded: Vec::new() };
        Ok(HostpinLayerStream { state: Mutex::new(state), process: Process::current() })
    })
}

/// Gives 1 if VRAM has room for all parts of a layer at once. With 0, ask for one part at a time.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_layer_stream_holds_whole_layers(
    stream: Option<&HostpinLayerStream>,
    out: Option<&mut u32>,
) -> HostpinStatus {
    guard(|| {
        let out = required(out, "out")?;
        *out = 0;
        *out = lock(stream)?.stream.holds_whole_layers().into();
        Ok(())
    })
}

/// Makes the stream's timeline wait for `request`. Its parts stay in place for the work that is
/// enqueued before the next load, whether or not that succeeds. It counts no use, and cannot be
/// captured.
///
/// The copies overlap the work on the layer before, if the host is ahead of the device. The host
/// waits for the copies of the layer before last, and until unpinned experts are staged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_layer_stream_load(
    stream: Option<&HostpinLayerStream>,
    request: *const HostpinLayerRequest,
) -> HostpinStatus {
    guard(|| {
        let mut state = lock(stream)?;
        state.loaded.clear();
        // SAFETY: the header's rules.
        let (request, first_part) = unsafe { HostpinLayerRequest::read(request) }?;
        let parts = state.stream.load(&request)?;
        state.loaded = (first_part..).zip(parts).collect();
        Ok(())
    })
}

/// Tells where a part lies that the last load brought.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_layer_stream_view(
    stream: Option<&HostpinLayerStream>,
    part: u32,
    out: *mut HostpinLayerView,
) -> HostpinStatus {
    guard(|| {
        let state = lock(stream)?;
        let missing = || Failure::invalid(format!("`part` is {part}, which is not loaded"));
        let found = state.loaded.iter().find(|(number, _)| *number == part as usize);
        let (_, found) = found.ok_or_else(missing)?;
        let view = HostpinLayerView {
            struct_size: 0,
            device_address: found.address,
            stride: found.stride as u64,
            bytes: found.bytes as u64,
        };
        // SAFETY: the header's rules.
        unsafe { sized::write(out, view) }
    })
}

/// Starts the copies of the next load, for an engine whose host waits for each layer. With room for
/// only one buffer it does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_layer_stream_prefetch(
    stream: Option<&HostpinLayerStream>,
    request: *const HostpinLayerRequest,
) -> HostpinStatus {
    guard(|| {
        // SAFETY: the header's rules.
        let (request, _) = unsafe { HostpinLayerRequest::read(request) }?;
        Ok(lock(stream)?.stream.prefetch(&request)?)
    })
}

/// Releases a layer stream, once the work that reads its last layer is enqueued. The borrowed slots
/// then go to the hottest experts, as after a loan.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_layer_stream_release(stream: *mut HostpinLayerStream) {
    // SAFETY: the header's rules.
    unsafe { release(stream) }
}

/// Counts a use of each of `ids`, which may repeat. Give it the routing of the last tokens of a
/// prompt that went by whole layers, so that decoding does not start cold.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_store_count_uses(
    store: Option<&HostpinStore>,
    ids: *const HostpinExpertId,
    count: usize,
) -> HostpinStatus {
    guard(|| {
        let store = required(store, "store")?;
        // SAFETY: the header's rules.
        unsafe { with_ids(ids, count, |ids| store.0.count_uses(ids)) }
    })
}
