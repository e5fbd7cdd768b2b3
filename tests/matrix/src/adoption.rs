//! Working inside handles that an engine made, and leaving them as they were.

use std::{ffi::c_void, ptr, sync::Arc};

use anyhow::{Result, ensure};
use expert_memory::{ExpertId, Store};
use hostpin_backends::{BackendKind, NativeDevice};

use crate::{
    replay::{self, Noise},
    rig::{ORDINAL, Rig, place},
};

fn handle(value: usize) -> *mut c_void {
    ptr::without_provenance_mut(value)
}

/// The engine's destructors come last, so they fail if hostpin destroyed anything of theirs.
pub fn adopt(rig: &mut Rig) -> Result<()> {
    let (mut context, mut stream, mut current) = (0_usize, 0_usize, 0_usize);
    // SAFETY: each call has the arguments of the vendor's header, and each handle outlives `serve`.
    unsafe {
        match rig.kind {
            BackendKind::Cuda => {
                rig.call("cuInit", &[0])?;
                rig.call("cuDevicePrimaryCtxRetain", &[place(&mut context), ORDINAL])?;
                rig.call("cuCtxPushCurrent_v2", &[context])?;
                rig.call("cuStreamCreate", &[place(&mut stream), 1])?;
                serve(rig, NativeDevice::Cuda { context: ptr::null_mut() }, stream)?;
                rig.call("cuCtxPopCurrent_v2", &[0])?;
                serve(rig, NativeDevice::Cuda { context: handle(context) }, stream)?;
                rig.call("cuCtxGetCurrent", &[place(&mut current)])?;
                rig.call("cuCtxPushCurrent_v2", &[context])?;
                rig.call("cuStreamDestroy_v2", &[stream])?;
                rig.call("cuDevicePrimaryCtxRelease_v2", &[ORDINAL])?;
            }
            BackendKind::Hip => {
                rig.call("hipInit", &[0])?;
                rig.call("hipSetDevice", &[ORDINAL])?;
                rig.call("hipStreamCreateWithFlags", &[place(&mut stream), 1])?;
                rig.call("hipSetDevice", &[0])?;
                serve(rig, NativeDevice::Hip { device: ORDINAL as i32 }, stream)?;
                rig.call("hipGetDevice", &[place(&mut current)])?;
                rig.call("hipSetDevice", &[ORDINAL])?;
                rig.call("hipStreamDestroy", &[stream])?;
            }
            _ => {
                let (mut driver, mut devices) = (0_usize, [0_usize; ORDINAL + 1]);
                // A context's descriptor, and that of an asynchronous queue in group 1.
                let (mut plain, mut queue) = ([0xD_u64, 0, 0], [0xE_u64, 0, 1, 2 << 32, 0]);
                rig.call("zeInit", &[1])?;
                rig.call("zeDriverGet", &[place(&mut 1), place(&mut driver)])?;
                rig.call("zeDeviceGet", &[driver, place(&mut devices.len()), place(&mut devices)])?;
                rig.call("zeContextCreate", &[driver, place(&mut plain), place(&mut context)])?;
                let list = [context, devices[ORDINAL], place(&mut queue), place(&mut stream)];
                rig.call("zeCommandListCreateImmediate", &list)?;
                let [driver, device, adopted] = [driver, devices[ORDINAL], context].map(handle);
                serve(rig, NativeDevice::LevelZero { driver, device, context: adopted }, stream)?;
                rig.call("zeCommandListDestroy", &[stream])?;
                rig.call("zeContextDestroy", &[context])?;
            }
        }
    }
    ensure!(current == 0, "the thread's current context or device was changed");
    Ok(())
}

/// # Safety
///
/// The handles are live, and belong together.
unsafe fn serve(rig: &Rig, device: NativeDevice, stream: usize) -> Result<()> {
    let engine = Arc::new(());
    // SAFETY: the caller's promise.
    let backend = unsafe { rig.libraries().adopt(device, Some(engine.clone())) }?;
    // SAFETY: the caller's promise.
    let timeline = unsafe { backend.adopt_stream(handle(stream), Some(engine.clone())) }?;
    ensure!(backend.info().index == ORDINAL, "adopted {:?}", backend.info());
    replay::run(&backend, &replay::config())?;
    let store = Store::load(backend, Noise::new()?, &replay::config())?;
    for expert in 0..64 {
        store.fetch(&[ExpertId::new(0, expert)], &timeline)?;
    }
    ensure!(store.stats().uploaded_bytes > 0, "the engine's stream waited for nothing");
    drop(store);
    ensure!(Arc::strong_count(&engine) == 3, "the engine's handles were let go too soon");
    drop(timeline);
    ensure!(Arc::strong_count(&engine) == 1, "the engine's handles are still held");
    Ok(())
}
