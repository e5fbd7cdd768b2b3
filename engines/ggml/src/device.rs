//! The device, its buffer type and its backend, as ggml calls them.
//!
//! llama.cpp offers each tensor that stays in RAM to devices of type ACCEL first, with a trial
//! operation. We agree to the trial of an expert and to no real operation, so the scheduler treats
//! our buffers as it does the CPU's.

use std::{
    cell::Cell,
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    ptr::{self, NonNull},
    sync::OnceLock,
};

use hostpin_llama_settings::{Choice, CommandLine, Mode, choose};
use parking_lot::Mutex;

use crate::{
    buffers::{Buffers, Key},
    catch_panic,
    ggml::{Ggml, MAX_WORDS, sys::*},
    loading,
    mapped::Tensor,
    say, store,
};

const NAME: &CStr = c"HOSTPIN";
const DESCRIPTION: &CStr = c"pinned RAM for experts";
static GUID: [u8; 16] = *b"\x9chostpin\x41\xe2\x07\x5b\xd3\x68\xaf\x1e";

/// What ggml holds pointers to, for the life of the process.
struct Plugin {
    ggml: Ggml,
    device: ggml_backend_dev_t,
    buffer_type: ggml_backend_buffer_type_t,
    cpu_buffer_type: Option<ggml_backend_buffer_type_t>,
    /// Made at the first expert, by when all of ggml's backends are loaded.
    buffers: OnceLock<Mutex<Buffers>>,
    /// Why no store can run, if the user should hear that.
    objection_to_store: OnceLock<String>,
}

// SAFETY: the structs behind the pointers never change once they are registered.
unsafe impl Send for Plugin {}
// SAFETY: as above.
unsafe impl Sync for Plugin {}

static PLUGIN: OnceLock<Plugin> = OnceLock::new();

thread_local! {
    /// Whether this thread's last question to the device was for its type or its properties.
    static WAS_EXAMINED: Cell<bool> = const { Cell::new(false) };
}

fn plugin() -> &'static Plugin {
    PLUGIN.get().expect("ggml learns of the callbacks from `register`")
}

fn with_buffers<T>(work: impl FnOnce(&mut Buffers) -> T) -> Option<T> {
    let begin = || {
        let choice = choose(&CommandLine::of_process(), &plugin().ggml.gpus());
        let choice = choice.inspect_err(|reason| say::aside(reason)).ok();
        if let Some(reason) = choice.as_ref().and(plugin().objection_to_store.get()) {
            say::only_pins(reason);
        }
        if let Some(Choice::HostBuffers { mode: Mode::Store, .. }) = choice {
            say::only_pins(&"the store needs a build for CUDA or HIP");
        }
        Mutex::new(Buffers::new(&plugin().ggml, choice))
    };
    catch_panic(|| work(&mut plugin().buffers.get_or_init(begin).lock()))
}

/// Builds the registry entry. It is called once.
pub fn register(ggml: Ggml) -> ggml_backend_reg_t {
    let iface = ggml_backend_reg_i {
        get_name: Some(name),
        get_device_count: Some(device_count),
        get_device: Some(device),
        ..Default::default()
    };
    let reg = leak(ggml_backend_reg { api_version: ggml.version, iface, context: 0 });
    let iface = ggml_backend_device_i {
        get_name: Some(name),
        get_description: Some(description),
        get_memory: Some(memory),
        get_type: Some(device_type),
        get_props: Some(properties),
        init_backend: Some(init_backend),
        get_buffer_type: Some(buffer_type),
        buffer_from_host_ptr: Some(buffer_from_host_ptr),
        supports_op: Some(supports_op),
        supports_buft: Some(supports_buffer_type),
        ..Default::default()
    };
    let device = leak(ggml_backend_device { iface, reg, context: 0 });
    let (buffer_type, buffers) = (make_buffer_type(&ggml, device), OnceLock::new());
    let (cpu_buffer_type, objection_to_store) = (ggml.cpu_buffer_type(), OnceLock::new());
    let plugin = PLUGIN.get_or_init(|| Plugin {
        ggml,
        device,
        buffer_type,
        cpu_buffer_type,
        buffers,
        objection_to_store,
    });
    if let Err(reason) = store::install(&plugin.ggml) {
        plugin.objection_to_store.get_or_init(|| reason);
    }
    reg
}

/// One more type of buffer in host memory, which the scheduler can tell from the others.
pub fn new_buffer_type() -> ggml_backend_buffer_type_t {
    make_buffer_type(&plugin().ggml, plugin().device)
}

/// A buffer of that type, without memory, for tensors that lie elsewhere to name.
pub fn empty_buffer(buffer_type: ggml_backend_buffer_type_t) -> ggml_backend_buffer_t {
    #[repr(align(64))]
    struct Aligned(#[expect(dead_code, reason = "only its address is used")] u8);
    static NOTHING: Aligned = Aligned(0);
    // SAFETY: the memory is static, and no tensor lies in it.
    unsafe { wrap_as(buffer_type, (&raw const NOTHING).cast_mut().cast(), 1).cast() }
}

/// Pins tensors that a store has declined.
pub fn pin(tensors: Vec<(Key, Tensor)>) {
    with_buffers(|buffers| buffers.pin(tensors));
}

pub fn pinned_bytes() -> u64 {
    with_buffers(|buffers| buffers.pinned_bytes()).unwrap_or(0)
}

fn make_buffer_type(ggml: &Ggml, device: ggml_backend_dev_t) -> ggml_backend_buffer_type_t {
    macro_rules! buffer_type {
        ($record:ident) => {{
            let mut it = $record { device, ..Default::default() };
            it.iface.get_name = Some(name);
            it.iface.alloc_buffer = Some(allocate_buffer);
            it.iface.get_alignment = Some(alignment);
            it.iface.get_max_size = Some(max_size);
            it.iface.is_host = Some(is_host);
            leak(it).cast()
        }};
    }
    match ggml.version {
        2 => buffer_type!(ggml_backend_buffer_type_v2),
        _ => buffer_type!(ggml_backend_buffer_type_v3),
    }
}

fn leak<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

extern "C" fn name<T>(_: *mut T) -> *const c_char {
    WAS_EXAMINED.set(false);
    NAME.as_ptr()
}

extern "C" fn device_count(_: ggml_backend_reg_t) -> usize {
    1
}

extern "C" fn device(_: ggml_backend_reg_t, _index: usize) -> ggml_backend_dev_t {
    plugin().device
}

extern "C" fn description(_: ggml_backend_dev_t) -> *const c_char {
    DESCRIPTION.as_ptr()
}

/// Zero means that there is no memory to report.
unsafe extern "C" fn memory(_: ggml_backend_dev_t, free: *mut usize, total: *mut usize) {
    // SAFETY: ggml passes places for both answers.
    unsafe { (*free, *total) = (0, 0) };
}

extern "C" fn device_type(_: ggml_backend_dev_t) -> c_uint {
    WAS_EXAMINED.set(true);
    GGML_BACKEND_DEVICE_TYPE_ACCEL
}

unsafe extern "C" fn properties(_: ggml_backend_dev_t, to: *mut ggml_backend_dev_props) {
    WAS_EXAMINED.set(true);
    // SAFETY: ggml passes a zeroed struct.
    let to = unsafe { &mut *to };
    (to.name, to.description) = (NAME.as_ptr(), DESCRIPTION.as_ptr());
    to.r#type = GGML_BACKEND_DEVICE_TYPE_ACCEL;
    to.caps.buffer_from_host_ptr = true;
    // The device does no work, so events need no waiting. A device that lacked these two features
    // would make llama.cpp turn off pipelining over several GPUs.
    (to.caps.r#async, to.caps.events) = (true, true);
}

/// llama.cpp's loader asks for the device's type or properties just before it asks this. A tensor split
/// does not: it takes every device whose buffer type is not the CPU's, and would abort on ours.
extern "C" fn buffer_type(_: ggml_backend_dev_t) -> ggml_backend_buffer_type_t {
    let is_ours = WAS_EXAMINED.replace(false) || CommandLine::of_process().names_our_buffers();
    plugin().cpu_buffer_type.filter(|_| !is_ours).unwrap_or(plugin().buffer_type)
}

extern "C" fn supports_buffer_type(_: ggml_backend_dev_t, it: ggml_backend_buffer_type_t) -> bool {
    it == plugin().buffer_type || Some(it) == plugin().cpu_buffer_type
}

unsafe extern "C" fn supports_op(_: ggml_backend_dev_t, op: *const ggml_tensor) -> bool {
    let Plugin { ggml, buffer_type, .. } = plugin();
    // SAFETY: ggml passes a live operation, whose sources and their buffers are null or live.
    let (weight, routed) = unsafe {
        // A bias is the second source of its operation.
        let mut weights = (&(*op).src)[..2].iter().copied();
        let Some(weight) = weights.find(|&it| ggml.tried_in(it) == Some(*buffer_type)) else {
            return false;
        };
        // By name, because the operations have been renumbered within an API version.
        let is_an_expert = CStr::from_ptr((ggml.api.ggml_op_desc)(op)) == c"MUL_MAT_ID";
        (&*weight, is_an_expert.then(|| (*op).dim(1)))
    };
    loading::note_trial(routed);
    let is_wanted = routed.is_some() || loading::home_of(weight).is_some();
    // SAFETY: the weight is live.
    let len = unsafe { (ggml.api.ggml_nbytes)(weight) };
    is_wanted && with_buffers(|buffers| buffers.takes(len)) == Some(true)
}

/// Every context makes a backend, after its model has loaded and before it builds a graph.
extern "C" fn init_backend(_: ggml_backend_dev_t, _parameters: *const c_char) -> ggml_backend_t {
    let Plugin { ggml, device, buffers, .. } = plugin();
    loading::note_placed();
    if buffers.get().is_some() {
        with_buffers(Buffers::settle);
    }
    let mut words = [ptr::null_mut::<c_void>(); MAX_WORDS];
    words[ggml.backend_device_word] = device.cast();
    let backend = leak(words).cast::<ggml_backend_head>();
    let iface = ggml_backend_i_head {
        get_name: Some(name),
        free: Some(free_backend),
        ..Default::default()
    };
    // SAFETY: the words are more than the head, which ends before the device's.
    unsafe { backend.write(ggml_backend_head { guid: (&raw const GUID).cast_mut(), iface }) };
    backend.cast()
}

unsafe extern "C" fn free_backend(backend: ggml_backend_t) {
    // SAFETY: this is the box that `init_backend` leaked.
    drop(unsafe { Box::from_raw(backend.cast::<[*mut c_void; MAX_WORDS]>()) });
}

extern "C" fn alignment(_: ggml_backend_buffer_type_t) -> usize {
    64
}

/// ggml cuts a model into buffers of this size, or of one tensor that is larger. Each is a block.
extern "C" fn max_size(_: ggml_backend_buffer_type_t) -> usize {
    // With API version 2, llama.cpp cannot lock a model that is in several buffers.
    let wants_one = plugin().ggml.version == 2 && CommandLine::of_process().locks();
    if wants_one { usize::MAX } else { 32 << 20 }
}

extern "C" fn is_host(_: ggml_backend_buffer_type_t) -> bool {
    true
}

extern "C" fn allocate_buffer(_: ggml_backend_buffer_type_t, len: usize) -> ggml_backend_buffer_t {
    let allocate = |buffers: &mut Buffers| {
        let allocation = buffers.allocate(len, loading::is_reading_weights())?;
        // SAFETY: `buffers` keeps the memory until the buffer is freed.
        let buffer = unsafe { wrap(allocation.start()?.as_ptr().cast(), len) };
        buffers.add_allocated(buffer.addr(), allocation);
        Some(buffer.cast())
    };
    with_buffers(allocate).flatten().unwrap_or(ptr::null_mut())
}

unsafe extern "C" fn buffer_from_host_ptr(
    _: ggml_backend_dev_t,
    start: *mut c_void,
    len: usize,
    _largest_tensor: usize,
) -> ggml_backend_buffer_t {
    loading::note_placed();
    // SAFETY: the caller keeps its memory for as long as the buffer, which is ours to change.
    unsafe {
        let buffer = wrap(start, len);
        (*buffer).iface.init_tensor = Some(init_mapped_tensor);
        buffer.cast()
    }
}

/// A buffer of our type over this memory, which tells us when it is freed.
///
/// # Safety
///
/// The memory outlives the buffer.
unsafe fn wrap(start: *mut c_void, len: usize) -> *mut ggml_backend_buffer_head {
    // SAFETY: the caller's promise, and the buffer is new.
    unsafe {
        let buffer = wrap_as(plugin().buffer_type, start, len);
        (*buffer).iface.free_buffer = Some(free_buffer);
        buffer
    }
}

/// Has ggml make a CPU buffer over this memory, and gives the buffer another type. That way ggml fills
/// in its own table of functions, however long that is in this build.
///
/// # Safety
///
/// As for [`wrap`].
unsafe fn wrap_as(
    buffer_type: ggml_backend_buffer_type_t,
    start: *mut c_void,
    len: usize,
) -> *mut ggml_backend_buffer_head {
    let ggml = &plugin().ggml;
    // SAFETY: the caller's promise. The buffer is new, and the word was measured in this build.
    unsafe {
        let buffer = (ggml.api.ggml_backend_cpu_buffer_from_ptr)(start, len);
        buffer.cast::<ggml_backend_buffer_type_t>().add(ggml.buffer_type_word).write(buffer_type);
        buffer.cast()
    }
}

unsafe extern "C" fn init_mapped_tensor(
    buffer: ggml_backend_buffer_t,
    tensor: *mut ggml_tensor,
) -> c_int {
    // SAFETY: ggml passes a live tensor that it has just placed in the buffer, and llama.cpp frees
    // a model's buffers before its tensors and its mappings.
    unsafe {
        if let Some(tensor) = NonNull::new(tensor).filter(|it| it.as_ref().view_src.is_null()) {
            let len = (plugin().ggml.api.ggml_nbytes)(tensor.as_ptr());
            with_buffers(|buffers| buffers.add_mapped(buffer.expose_provenance(), tensor, len));
        }
    }
    GGML_STATUS_SUCCESS
}

extern "C" fn free_buffer(buffer: ggml_backend_buffer_t) {
    catch_panic(|| store::release(buffer.addr()));
    with_buffers(|buffers| buffers.release(buffer.addr()));
}
