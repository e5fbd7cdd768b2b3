//! Drivers that are old, absent, broken or real.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};
use expert_memory::{ExpertSource, Store, SyntheticModel, Trace};
use hostpin_backends::BackendKind;
use hostpin_hal::{DeviceKind, Error, HostBuffer, HostTimeline};

use crate::{
    cases::{Skip, conformance},
    replay::{self, Noise},
    rig::{ORDINAL, Rig, set},
};

fn given(path: &Option<PathBuf>, what: &str) -> Result<PathBuf> {
    let path = path.as_ref().ok_or_else(|| Skip(format!("needs {what}")))?;
    Ok(std::path::absolute(path)?)
}

fn unavailable(rig: &Rig, cause: &str) -> Result<()> {
    match rig.libraries().devices(rig.kind) {
        Err(Error::Unavailable { reason, .. }) if reason.contains(cause) => Ok(()),
        other => bail!("expected an unavailable backend and {cause:?}, got {other:?}"),
    }
}

/// The names under which a backend looks for its library on Linux and on Windows.
fn file_names(kind: BackendKind) -> (&'static str, &'static str) {
    match kind {
        BackendKind::Cuda => ("libcuda.so.1", "nvcuda.dll"),
        BackendKind::Hip => ("libamdhip64.so.7", "amdhip64_7.dll"),
        _ => ("libze_loader.so.1", "ze_loader.dll"),
    }
}

fn works(rig: &mut Rig) -> Result<()> {
    conformance(rig)?;
    replay::run(&rig.open()?, &replay::config())?;
    rig.verdict()
}

pub fn cuda_stub(rig: &mut Rig) -> Result<()> {
    rig.loader = Some(given(&rig.options.cuda_stub, "NVIDIA's stub libcuda")?);
    unavailable(rig, "stub")
}

pub fn amd_runtime(rig: &mut Rig) -> Result<()> {
    rig.loader = Some(given(&rig.options.amd_runtime, "AMD's HIP runtime")?);
    if Path::new("/dev/kfd").exists() {
        bail!(Skip("this machine has an AMD GPU".into()));
    }
    unavailable(rig, "no device is visible")
}

pub fn missing_symbol(rig: &mut Rig) -> Result<()> {
    let symbol = match rig.kind {
        BackendKind::Cuda => "cuEventQuery",
        BackendKind::Hip => "hipEventQuery",
        _ => "zeEventQueryStatus",
    };
    rig.hide(symbol)?;
    unavailable(rig, &format!("lacks {symbol}"))
}

/// Takes the optional functions away, newest first.
pub fn older(rig: &mut Rig) -> Result<()> {
    let symbols: &[_] = match rig.kind {
        BackendKind::Cuda => &["cuMemcpyBatchAsync_v2", "cuMemcpyBatchAsync", "nvmlInit_v2"],
        _ => &["zeInitDrivers", "zesInit", "zeDevicePciGetPropertiesExt"],
    };
    for symbol in symbols {
        rig.hide(symbol)?;
        works(rig).with_context(|| format!("without {symbol}"))?;
    }
    let free = rig.open()?.free_vram()?;
    ensure!(free.card_free_bytes.is_none() && free.card_missing.is_some(), "{free:?}");
    Ok(())
}

pub fn new_loader(rig: &mut Rig) -> Result<()> {
    let loader = given(&rig.options.new_loader, "a recent Level Zero loader")?;
    // Not ZE_ENABLE_HANDLE_LIFETIME: it takes every immediate list for a closed one, and refuses
    // all appends. The emulated driver catches dead handles itself.
    set("ZE_ENABLE_VALIDATION_LAYER", "1");
    set("ZE_ENABLE_PARAMETER_VALIDATION", "1");
    set("ZEL_ENABLE_BASIC_LEAK_CHECKER", "1");
    behind(rig, loader)?;
    let free = rig.open()?.free_vram()?;
    ensure!(free.card_free_bytes == Some(free.runtime_free_bytes), "{free:?}");
    Ok(())
}

pub fn old_loader(rig: &mut Rig) -> Result<()> {
    let loader = given(&rig.options.old_loader, "an old Level Zero loader")?;
    behind(rig, loader)
}

fn behind(rig: &mut Rig, loader: PathBuf) -> Result<()> {
    set("ZE_ENABLE_ALT_DRIVERS", &rig.library);
    rig.loader = Some(loader);
    works(rig)
}

pub fn integrated(rig: &mut Rig) -> Result<()> {
    set("HOSTPIN_EMULATED_INTEGRATED", "1");
    let backend = rig.open()?;
    ensure!(backend.info().kind == DeviceKind::Integrated, "{:?}", backend.info());
    let free = backend.free_vram()?;
    ensure!(free.usable_bytes() == free.runtime_free_bytes, "the carve-out counts: {free:?}");
    let mut config = replay::config();
    config.ram_budget = Some(16 << 20);
    let tiers = replay::run(&backend, &config)?.report().tiers;
    ensure!(tiers.vram.bytes + tiers.pinned.bytes <= 16 << 20, "two budgets: {tiers:?}");
    Ok(())
}

pub fn lost_device(rig: &mut Rig) -> Result<()> {
    let (backend, source) = (rig.open()?, Noise::new()?);
    let store = Store::load(backend.clone(), source.clone(), &replay::config())?;
    // SAFETY: it takes nothing.
    unsafe { rig.call("emulatedLoseDevice", &[]) }?;
    rig.leaks = true;
    let pin = HostBuffer::allocate(&(backend as _), 4096).err();
    ensure!(matches!(pin, Some(Error::DeviceLost { .. })), "a pin gave {pin:?}");
    let fetch = |id| store.fetch(&[id], &HostTimeline::shared()).err();
    let error = source.catalog().experts().iter().find_map(|expert| fetch(expert.id));
    ensure!(error.as_ref().is_some_and(|it| it.to_string().contains("lost")), "{error:?}");
    Ok(())
}

/// The emulated library aborts a child that calls it.
#[cfg(unix)]
pub fn forked_child(rig: &mut Rig) -> Result<()> {
    use expert_memory::Complement;
    use hostpin_hal::{DeviceBuffer, Queue, Route, Transfer};

    let backend = rig.open()?;
    let mut config = replay::config();
    config.route = Some(Route::Register);
    let complement = Complement::load(backend.clone(), Noise::new()?, &config)?;
    let store = replay::run(&backend, &replay::config())?;
    let (queue, mut slot) =
        (Queue::new(&backend)?, Transfer::new(DeviceBuffer::allocate(&backend, 256)?));
    queue.zero(&mut slot)?;
    let mut status = 0;
    // SAFETY: the other threads are asleep and hold no lock, and the child leaves by `_exit`.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(30);
            let refused = backend.allocate(4096).is_err() && slot.wait().is_err();
            drop((slot, queue, store, complement, backend));
            libc::_exit((!refused).into());
        }
        ensure!(child > 0 && libc::waitpid(child, &mut status, 0) == child, "cannot fork");
    }
    ensure!(status == 0, "the child ended with status {status:#x}");
    slot.wait()?;
    Ok(())
}

/// A DLL planted in the working directory or on `PATH` is not loaded, but an engine's copy is used.
pub fn dll_search(rig: &mut Rig) -> Result<()> {
    let planted = rig.folder.path().join(file_names(rig.kind).1);
    fs::copy(&rig.library, &planted)?;
    env::set_current_dir(rig.folder.path())?;
    set("PATH", rig.folder.path());
    let found =
        |kind| hostpin_backends::devices(kind).is_ok_and(|all| all[0].name.contains("Emulated"));
    ensure!(!found(rig.kind), "the planted DLL was loaded");
    rig.library = planted;
    rig.verdict()?;
    ensure!(found(rig.kind), "the DLL that the process has loaded was not used");
    Ok(())
}

/// `hostpin replay --verify`, with the library where the system would have the driver.
pub fn command(rig: &mut Rig) -> Result<()> {
    let command = given(&rig.options.command, "the hostpin command")?;
    let folder = rig.folder.path();
    fs::copy(&rig.library, folder.join(file_names(rig.kind).0))?;
    let model = SyntheticModel::new(vec![vec![30_000, 50_001]; 4], 32)
        .write(folder.join("m.safetensors"))?;
    Trace::synthetic(model.catalog(), 50, 4, 1)?.save(folder.join("trace.jsonl"))?;
    let output = Command::new(command)
        .args(["replay", "m.safetensors", "trace.jsonl", "--verify", "--vram-budget", "2MiB"])
        .args(["--backend", rig.kind.name(), "--device", &ORDINAL.to_string(), "--json"])
        .current_dir(folder)
        .env("LD_LIBRARY_PATH", folder)
        .output()?;
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    ensure!(
        output.status.success() && !err.contains("emulated driver:"),
        "{}: {err}",
        output.status
    );
    ensure!(out.contains("\"crc32\""), "nothing was verified: {out}");
    Ok(())
}
