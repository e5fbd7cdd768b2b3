//! What we put in the tables of ggml's GPUs. Each hook calls the function that was there.
//!
//! A device of our own around the GPU would be neater, but llama.cpp would not choose it: it drops a
//! second device at the same PCI address.

use std::{
    ffi::{c_char, c_int},
    sync::OnceLock,
};

use hostpin_backends::BackendKind;
use hostpin_llama_settings::{Choice, CommandLine, Mode, Target, choose, pinning_backend};

use super::{
    Gpu, elastic,
    gpu::BackendCalls,
    pieces::{Graph, buffer_type, sources},
    pool, shares,
};
use crate::{
    catch_panic, device,
    ggml::{self, Compute, Ggml, GraphCompute, sys::*},
    loading, say,
};

static GPUS: OnceLock<Vec<Gpu>> = OnceLock::new();
pub(super) const HOOKED: &str =
    "a hook is only in the tables of a known GPU, and calls what was there";

/// Hooks the devices that can run a store. An error is a reason for pins that the user should hear.
pub fn install(ggml: &'static Ggml) -> Result<(), String> {
    let (command_line, gpus) = (CommandLine::of_process(), ggml.gpus());
    let Ok(Choice::Driver(target)) = choose(&command_line, &gpus) else { return Ok(()) };
    let target = *target;
    let target_of = |(raw, kind): (ggml_backend_dev_t, _)| {
        if kind == GGML_BACKEND_DEVICE_TYPE_CPU {
            let stands_in = (target.kind, target.mode) == (BackendKind::Host, Mode::Store);
            return stands_in.then(|| (raw, target.clone()));
        }
        // SAFETY: the device is live, and its name is a C string.
        let name = unsafe { ggml::text((ggml.api.ggml_backend_dev_name)(raw)) };
        let gpu =
            gpus.iter().find(|it| it.name == name && pinning_backend(it) == Ok(target.kind))?;
        let mut target = target.clone();
        target.device = gpu.selector();
        Some((raw, target))
    };
    let devices = Vec::from_iter(ggml.devices().filter_map(target_of));
    match target.mode {
        Mode::Pins => return Ok(()),
        Mode::Auto if devices.is_empty() => return Ok(()),
        Mode::Store if devices.is_empty() => {
            return Err(format!("llama.cpp has no {} device to run the store on", target.kind));
        }
        _ => command_line.objection_to_store().map_or(Ok(()), Err)?,
    }

    let compute = &*Box::leak(Box::new(Compute::find()?));
    // SAFETY: the devices are live, and no other thread uses ggml while it loads its backends.
    unsafe {
        let describe = |(raw, target)| describe(ggml, compute, raw, target);
        for gpu in GPUS.get_or_init(|| devices.into_iter().map(describe).collect()) {
            let table = &mut (*gpu.raw).iface;
            table.supports_op = Some(supports_op);
            table.supports_buft = Some(supports_buffer_type);
            table.init_backend = Some(init_backend);
            table.get_memory = Some(memory);
            (*gpu.buffer_type.cast::<ggml_backend_buffer_type_i_head>()).alloc_buffer =
                Some(allocate_buffer);
        }
    }
    Ok(())
}

/// Whether some device is hooked.
pub fn can_run() -> bool {
    GPUS.get().is_some()
}

/// # Safety
///
/// `raw` is a live device.
unsafe fn describe(
    ggml: &'static Ggml,
    compute: &'static Compute,
    raw: ggml_backend_dev_t,
    target: Target,
) -> Gpu {
    // SAFETY: the caller's promise. Every version's buffer type begins with these functions.
    unsafe {
        let buffer_type = (compute.api.ggml_backend_dev_buffer_type)(raw);
        let (original, allocator) = ((*raw).iface, *buffer_type.cast());
        let (stored_type, backend) = (device::new_buffer_type(), OnceLock::new());
        let originals = elastic::Originals::default();
        Gpu {
            ggml,
            compute,
            raw,
            original,
            buffer_type,
            allocator,
            stored_type,
            backend,
            originals,
            target,
        }
    }
}

fn gpu(is_it: impl Fn(&Gpu) -> bool) -> &'static Gpu {
    GPUS.get().and_then(|gpus| gpus.iter().find(|gpu| is_it(gpu))).expect(HOOKED)
}

pub(super) fn gpu_of_buffer(buffer: ggml_backend_buffer_t) -> &'static Gpu {
    // SAFETY: ggml passes a live buffer.
    gpu(|gpu| gpu.buffer_type == unsafe { (gpu.ggml.api.ggml_backend_buffer_get_type)(buffer) })
}

pub(super) fn gpu_of_backend(backend: ggml_backend_t) -> &'static Gpu {
    // SAFETY: ggml passes a live backend.
    gpu(|gpu| gpu.raw == unsafe { (gpu.ggml.api.ggml_backend_get_device)(backend) })
}

unsafe extern "C" fn supports_buffer_type(
    raw: ggml_backend_dev_t,
    it: ggml_backend_buffer_type_t,
) -> bool {
    let gpu = gpu(|gpu| gpu.raw == raw);
    // SAFETY: ggml's own arguments.
    it == gpu.stored_type || unsafe { gpu.original.supports_buft.expect(HOOKED)(raw, it) }
}

/// The loader's trials show which GPU has which layer, and the scheduler's questions that a context
/// is about to allocate its last buffer.
unsafe extern "C" fn supports_op(raw: ggml_backend_dev_t, op: *const ggml_tensor) -> bool {
    let gpu = gpu(|gpu| gpu.raw == raw);
    // SAFETY: ggml passes a live operation, whose sources and their buffers are null or live.
    unsafe {
        for weight in sources(&*op).take(2) {
            if gpu.ggml.tried_in(weight) == Some(gpu.buffer_type) {
                catch_panic(|| loading::note_layer(weight, gpu));
            } else if buffer_type(gpu, weight) == Some(gpu.stored_type) {
                shares::of_buffer(weight.buffer).inspect(|share| share.note_scheduled());
            } else if weight.name_starts_with("moe_cache.") {
                // It was asked for in `config.ini` or in code.
                for share in shares::on(gpu) {
                    catch_panic(|| share.decline("llama.cpp has a cache of its own"));
                }
                catch_panic(|| elastic::make_orphans_whole(gpu));
            }
        }
        gpu.original.supports_op.expect(HOOKED)(raw, op)
    }
}

/// The caches make room, for a draft model or another context.
unsafe extern "C" fn allocate_buffer(
    it: ggml_backend_buffer_type_t,
    len: usize,
) -> ggml_backend_buffer_t {
    let gpu = gpu(|gpu| gpu.buffer_type == it);
    let allocate = gpu.allocator.alloc_buffer.expect(HOOKED);
    // SAFETY: ggml's own arguments.
    let buffer = shares::with_room(gpu, len as u64, || unsafe { allocate(it, len) });
    if buffer.is_null() {
        return buffer;
    } else if gpu.is_elastic() {
        // SAFETY: the buffer is new.
        unsafe { elastic::hook_buffer(gpu, buffer) };
    }
    for share in shares::on(gpu) {
        catch_panic(|| share.load_if_scheduled());
    }
    catch_panic(|| elastic::make_caches_elastic(gpu));
    buffer
}

/// What the caches would give up counts as free, so that `--fit` finds room for a second model.
unsafe extern "C" fn memory(raw: ggml_backend_dev_t, free: *mut usize, total: *mut usize) {
    let gpu = gpu(|gpu| gpu.raw == raw);
    let caches = || shares::cache_bytes(gpu);
    // SAFETY: ggml passes places for both answers.
    unsafe {
        gpu.original.get_memory.expect(HOOKED)(raw, free, total);
        *free = (*free + catch_panic(caches).unwrap_or(0) as usize).min(*total);
    }
}

unsafe extern "C" fn init_backend(
    raw: ggml_backend_dev_t,
    parameters: *const c_char,
) -> ggml_backend_t {
    let gpu = gpu(|gpu| gpu.raw == raw);
    // SAFETY: ggml's own arguments. The backend is new, and the word was measured in this build.
    unsafe {
        let backend = gpu.original.init_backend.expect(HOOKED)(raw, parameters);
        if let Some(head) = backend.cast::<ggml_backend_head>().as_mut() {
            let free = head.iface.free.replace(free_backend).expect(HOOKED);
            if gpu.is_elastic() {
                elastic::hook_backend(gpu, &mut head.iface);
            }
            let word = backend.cast::<GraphCompute>().add(gpu.compute.graph_compute_word);
            let calls = BackendCalls { graph_compute: word.replace(graph_compute), free };
            gpu.backend.get_or_init(|| calls);
        }
        backend
    }
}

unsafe extern "C" fn free_backend(backend: ggml_backend_t) {
    let gpu = gpu_of_backend(backend);
    catch_panic(|| elastic::forget_backend(backend));
    catch_panic(|| pool::forget(backend));
    for share in shares::on(gpu) {
        catch_panic(|| share.with_server(|server| server.forget(backend)));
    }
    // SAFETY: ggml's own argument.
    unsafe { (gpu.calls().free)(backend) }
}

/// A graph that has failed may have changed the context's state, so it is not run again.
unsafe extern "C" fn graph_compute(backend: ggml_backend_t, raw: *mut ggml_cgraph) -> c_int {
    let gpu = gpu_of_backend(backend);
    // SAFETY: ggml passes a graph that is ready to run on this backend.
    let graph = unsafe { Graph::new(&*raw, backend) };
    let products = graph.computed().filter(|(_, node)| node.op == gpu.compute.mul_mat_id);
    let mut weights = products.filter_map(|(_, node)| sources(node).next());
    let stored = weights.find(|it| buffer_type(gpu, it) == Some(gpu.stored_type));
    let share = stored.and_then(|weights| shares::of_buffer(weights.buffer));
    let compute = || {
        if gpu.is_elastic() {
            elastic::prepare(gpu, graph)?;
        }
        if let Some(bytes) = pool::growth(gpu, graph) {
            shares::make_room(gpu, bytes);
        }
        match share {
            Some(share) => share.compute(graph).map(|()| GGML_STATUS_SUCCESS),
            // SAFETY: ggml's own arguments.
            None => Ok(unsafe { (gpu.calls().graph_compute)(backend, raw) }),
        }
    };
    say::if_failed(compute).unwrap_or(GGML_STATUS_FAILED)
}
