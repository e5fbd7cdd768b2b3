//! The rows of the matrix.

use std::fmt;

use anyhow::{Result, ensure};
use hostpin_backends::BackendKind::{self, Cuda, Hip, Host, LevelZero, Sim};

use crate::{adoption, drivers, machines, replay, rig::Rig};

/// The error of a row that cannot run here, with the reason.
#[derive(Debug)]
pub struct Skip(pub String);

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Skip {}

type Run = fn(&mut Rig) -> Result<()>;

pub struct Case {
    pub name: &'static str,
    pub backends: &'static [BackendKind],
    pub run: Run,
    pub only_on: Option<&'static str>,
    pub on_hardware: bool,
    /// Text that the row's process must print.
    pub prints: Option<&'static str>,
}

const fn emulated(name: &'static str, backends: &'static [BackendKind], run: Run) -> Case {
    Case { name, backends, run, only_on: None, on_hardware: false, prints: None }
}

const fn anywhere(name: &'static str, backends: &'static [BackendKind], run: Run) -> Case {
    Case { on_hardware: true, ..emulated(name, backends, run) }
}

const fn linux(name: &'static str, backends: &'static [BackendKind], run: Run) -> Case {
    Case { only_on: Some("linux"), ..emulated(name, backends, run) }
}

const ALL: &[BackendKind] = &[Cuda, Hip, LevelZero, Host, Sim];
const GPUS: &[BackendKind] = &[Cuda, Hip, LevelZero, Sim];
const VENDORS: &[BackendKind] = &[Cuda, Hip, LevelZero];

pub const CASES: &[Case] = &[
    anywhere("conformance", ALL, conformance),
    anywhere("replay through every tier", ALL, replay::every_tier),
    anywhere("windows-dual-gpu", GPUS, machines::windows_dual_gpu),
    anywhere("windows-single-gpu", GPUS, machines::windows_single_gpu),
    anywhere("arc-a770", GPUS, machines::arc_a770),
    anywhere("wddm-shared-vram", GPUS, machines::wddm_shared_vram),
    anywhere("wsl2", GPUS, machines::wsl2),
    emulated("an engine's context and stream", VENDORS, adoption::adopt),
    emulated("an integrated GPU", VENDORS, drivers::integrated),
    emulated("a lost device", VENDORS, drivers::lost_device),
    emulated("a missing symbol", VENDORS, drivers::missing_symbol),
    emulated("older drivers", &[Cuda, LevelZero], drivers::older),
    Case { only_on: Some("windows"), ..emulated("the DLL search", VENDORS, drivers::dll_search) },
    #[cfg(unix)]
    linux("a forked child", VENDORS, drivers::forked_child),
    linux("the command finds the library", VENDORS, drivers::command),
    linux("NVIDIA's stub library", &[Cuda], drivers::cuda_stub),
    linux("AMD's runtime with no device", &[Hip], drivers::amd_runtime),
    linux("amdgpu's GTT limit", &[Hip], machines::gtt_limit),
    Case {
        prints: Some("zeContextDestroy"),
        ..linux("Intel's loader, validating", &[LevelZero], drivers::new_loader)
    },
    linux("Intel's old loader", &[LevelZero], drivers::old_loader),
];

pub fn conformance(rig: &mut Rig) -> Result<()> {
    let report = hostpin_hal::conformance::run(&rig.open()?);
    let failures: Vec<_> = report.failures().map(ToString::to_string).collect();
    ensure!(failures.is_empty(), failures.join("; "));
    // Only a real driver has an excuse for lacking a feature.
    let complete =
        report.checks.iter().all(|it| it.outcome == hostpin_hal::conformance::Outcome::Passed);
    ensure!(complete || rig.hardware, "{report}");
    Ok(())
}
