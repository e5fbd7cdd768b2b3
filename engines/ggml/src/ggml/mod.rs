//! The ggml that has loaded us. Nothing of it is linked, so one library fits every build.

#[cfg(test)]
mod abi;
mod compute;
mod symbols;
pub mod sys;
mod tensor;

use std::{
    array,
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    mem::offset_of,
};

pub use compute::{Compute, Context, GraphCompute};
use hostpin_llama_settings::Gpu;
use sys::*;
pub use tensor::Ptr;

/// More words than any of ggml's structs has.
pub const MAX_WORDS: usize = 128;
const WORD: usize = size_of::<usize>();

/// ggml's functions, and what differs between its builds.
///
/// Its tables of functions have grown within an API version, which moves the fields behind them.
/// So those places are measured, and not declared.
pub struct Ggml {
    pub api: Api,
    /// The version of ggml's backend API: 2 or 3.
    pub version: c_int,
    /// The word of a `ggml_backend_buffer` that names its type.
    pub buffer_type_word: usize,
    /// The word of a `ggml_backend` that names its device.
    pub backend_device_word: usize,
}

impl Ggml {
    /// Finds ggml in this process, or says why it cannot be served.
    pub fn find() -> Result<Self, String> {
        let api = Api::resolve(symbols::finder()).map_err(|missing| {
            format!(
                "this program's ggml does not export {missing}. Use one built with shared libraries"
            )
        })?;
        // SAFETY: the index is below the count, and every version's registry starts with its number.
        let version = unsafe {
            if (api.ggml_backend_reg_count)() == 0 {
                return Err("it was loaded before ggml's own backends. Load it after them".into());
            }
            (*(api.ggml_backend_reg_get)(0)).api_version
        };
        let unknown = |what: String| {
            format!(
                "this ggml has {what}, and the plug-in knows versions 2 and 3. Update the older of the two"
            )
        };
        let type_device = match version {
            2 => offset_of!(ggml_backend_buffer_type_v2, device),
            3 => offset_of!(ggml_backend_buffer_type_v3, device),
            _ => return Err(unknown(format!("backend API version {version}"))),
        };
        // SAFETY: in these versions each of the getters only reads one field.
        let ([buffer_type_word, backend_device_word], declared) = unsafe {
            let measured = [
                word_read_by(|it| (api.ggml_backend_buffer_get_type)(it)),
                word_read_by(|it| (api.ggml_backend_get_device)(it).cast()),
            ];
            let declared = [
                (word_read_by(|it| (api.ggml_backend_buft_get_device)(it).cast()), type_device),
                (
                    word_read_by(|it| (api.ggml_backend_dev_backend_reg)(it.cast()).cast()),
                    offset_of!(ggml_backend_device, reg),
                ),
                (word_read_by(|it| (api.ggml_get_data)(it.cast())), offset_of!(ggml_tensor, data)),
            ];
            (measured, declared)
        };
        let is_known = declared.iter().all(|&(word, offset)| word * WORD == offset)
            && buffer_type_word.max(backend_device_word) < MAX_WORDS - 1;
        if !is_known {
            return Err(unknown(format!("a changed form of backend API version {version}")));
        }
        Ok(Self { api, version, buffer_type_word, backend_device_word })
    }

    /// The GPUs that ggml has registered, in its order. Asking for more of their properties would
    /// create a context on each, even on those that llama.cpp was told to leave alone.
    pub fn gpus(&self) -> Vec<Gpu> {
        let api = &self.api;
        // SAFETY: the devices are live, and each name is a C string.
        let describe = |(device, kind)| unsafe {
            let integrated = match kind {
                GGML_BACKEND_DEVICE_TYPE_GPU => false,
                GGML_BACKEND_DEVICE_TYPE_IGPU => true,
                _ => return None,
            };
            let registry = (api.ggml_backend_dev_backend_reg)(device);
            Some(Gpu {
                name: text((api.ggml_backend_dev_name)(device)),
                backend: text((api.ggml_backend_reg_name)(registry)),
                integrated,
            })
        };
        self.devices().filter_map(describe).collect()
    }

    /// Each device that ggml has registered, with its type.
    pub fn devices(&self) -> impl Iterator<Item = (ggml_backend_dev_t, c_uint)> {
        // SAFETY: each index is below the count.
        unsafe {
            let devices = (0..(self.api.ggml_backend_dev_count)())
                .map(|it| (self.api.ggml_backend_dev_get)(it));
            devices.map(|device| (device, (self.api.ggml_backend_dev_type)(device)))
        }
    }

    pub fn host_buffer_api(&self) -> Result<HostBufferApi, String> {
        HostBufferApi::resolve(symbols::finder())
            .map_err(|missing| format!("this ggml does not export {missing}"))
    }

    pub fn cpu_buffer_type(&self) -> Option<ggml_backend_buffer_type_t> {
        let (cpu, _) = self.devices().find(|&(_, kind)| kind == GGML_BACKEND_DEVICE_TYPE_CPU)?;
        // SAFETY: the device is live, and this is its own function.
        unsafe { (*cpu).iface.get_buffer_type.map(|buffer_type| buffer_type(cpu)) }
    }

    /// The type of the buffer in which the loader tries `weight` out, if `weight` is in a trial.
    ///
    /// # Safety
    ///
    /// `weight` and its buffer are null or live.
    pub unsafe fn tried_in(
        &self,
        weight: *const ggml_tensor,
    ) -> Option<ggml_backend_buffer_type_t> {
        // SAFETY: the caller's promise.
        unsafe {
            let buffer = weight.as_ref().map(|it| it.buffer).filter(|it| !it.is_null())?;
            // A trial's buffer is empty. So are those of a dry run, but they are marked as weights.
            let is_a_trial = (self.api.ggml_backend_buffer_get_size)(buffer) == 0
                && (self.api.ggml_backend_buffer_get_usage)(buffer)
                    != GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
            is_a_trial.then(|| (self.api.ggml_backend_buffer_get_type)(buffer))
        }
    }
}

/// # Safety
///
/// `name` is a C string.
pub unsafe fn text(name: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned()
}

/// The index of the word that `getter` reads from its argument. It is found by passing words that
/// each hold their own index.
fn word_read_by(getter: impl FnOnce(*mut c_void) -> *mut c_void) -> usize {
    let mut words: [usize; MAX_WORDS] = array::from_fn(|number| number);
    getter(words.as_mut_ptr().cast()).addr()
}

/// The properties of `device`, by a function that fills them in.
///
/// # Safety
///
/// The device is live, and `get` is ggml's or the device's own.
pub unsafe fn properties(
    get: unsafe extern "C" fn(ggml_backend_dev_t, *mut ggml_backend_dev_props),
    device: ggml_backend_dev_t,
) -> ggml_backend_dev_props {
    // Newer builds may write more fields than we declare.
    let mut properties = [ggml_backend_dev_props::default(); 8];
    // SAFETY: the caller's promise. The properties are zeroed, as ggml wants them.
    unsafe { get(device, properties.as_mut_ptr()) };
    properties[0]
}
