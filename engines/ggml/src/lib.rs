//! A plug-in that serves the experts of an unmodified llama.cpp.
//!
//! llama.cpp loads it from `GGML_BACKEND_PATH`. It offers one device, `HOSTPIN`, that takes the
//! experts which stay in RAM and computes nothing: the arithmetic remains ggml's. Those experts go to
//! a store, from whose VRAM the GPU multiplies. Where no store can run they are pinned, which speeds
//! up llama.cpp's own copies.
//!
//! | Module | Job |
//! |---|---|
//! | `ggml` | ggml's structs, and its functions as found in the process |
//! | `device` | the callbacks of our own device |
//! | `loading` | what a model's load shows: which GPU has which layer |
//! | `buffers` | the weights that we hold, from their load to their release |
//! | `store` | serving them inside ggml's graphs |
//! | `mapped` | the tensors of a mapped file, and pinning them |
//! | `allocator` | pinned memory: the driver's, which CUDA and HIP recognise whoever has pinned it |
//! | `host_buffers` | or ggml's own, for Vulkan and SYCL |
//! | `remap` | a mapping of its own for each of those tensors |
//! | `say` | what the user is told |
//!
//! The crate `hostpin-llama-settings` decides whether pins or the store help this llama.cpp, and on
//! which GPU.
//!
//! A failure during a load costs only speed, and one during a graph is that graph's error status. No
//! panic reaches llama.cpp.

mod allocator;
mod buffers;
mod device;
mod ggml;
mod host_buffers;
mod loading;
mod mapped;
mod remap;
mod say;
mod store;

use std::{
    env,
    ffi::c_void,
    fs::File,
    panic::{self, AssertUnwindSafe},
    ptr,
    sync::LazyLock,
};

use hostpin_llama_settings::CommandLine;

/// What ggml calls after loading the library, perhaps more than once. Null declines.
#[unsafe(no_mangle)]
extern "C" fn ggml_backend_init() -> *mut c_void {
    static REGISTRY: LazyLock<Option<usize>> = LazyLock::new(|| {
        // `hostpin run` warns if this file does not appear.
        let _ = env::var_os("HOSTPIN_RECEIPT").map(File::create_new);
        if let Some(reason) = CommandLine::of_process().objection_to_plugin() {
            say::aside(&reason);
            return None;
        }
        let ggml = ggml::Ggml::find().inspect_err(|reason| say::aside(reason)).ok()?;
        Some(device::register(ggml).expose_provenance())
    });
    let registry = catch_panic(|| *REGISTRY).flatten();
    registry.map_or(ptr::null_mut(), ptr::with_exposed_provenance_mut)
}

/// Runs `work`, and keeps a panic from aborting the host.
fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).ok()
}
