//! `hostpin load`.

use std::{fmt, path::PathBuf, sync::Arc};

use anyhow::Result;
use expert_memory::{Model, Report};
use hostpin_hal::DeviceInfo;
use serde::Serialize;

use super::devices;
use crate::{
    engine::{Engine, Verified},
    flags::{Placement, Target},
    summary,
    terminal::{count, field},
};

#[derive(clap::Args)]
#[group(id = "loading")]
pub struct Args {
    /// A GGUF or safetensors file, any shard, an index, or a folder that holds one model
    model: PathBuf,
    /// Send every expert to the device, read it back, and compare it with the file
    #[arg(long)]
    verify: bool,
    /// Read through the page cache, which is slower from a cold disk but warms the next start
    #[arg(long)]
    buffered_reads: bool,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    placement: Placement,
}

#[derive(Serialize)]
pub struct Loaded {
    backend: &'static str,
    device: DeviceInfo,
    #[serde(flatten)]
    report: Report,
    #[serde(skip_serializing_if = "Option::is_none")]
    verified: Option<Verified>,
}

pub fn run(args: &Args) -> Result<Loaded> {
    Loaded::conclude(args.load(args.open_model()?, false)?)
}

impl Args {
    pub fn open_model(&self) -> Result<Model> {
        Ok(Model::open(&self.model)?.direct_reads(!self.buffered_reads))
    }

    pub fn load(&self, model: Model, resolves: bool) -> Result<Engine> {
        let mut config = self.placement.config(model.catalog())?;
        config.resolve = resolves;
        let engine = Engine::load(&self.target.open()?, Arc::new(model), &config, self.verify)?;
        Ok(engine.show_warnings())
    }
}

impl Loaded {
    /// Takes the report as it stands, verifies if that was asked for, and releases everything.
    pub fn conclude(engine: Engine) -> Result<Self> {
        let (device, report) = (engine.device.clone(), engine.store.report());
        Ok(Self { backend: device.backend, device, report, verified: engine.verify_all()? })
    }
}

impl fmt::Display for Loaded {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        field(f, "Device", devices::describe(&self.device))?;
        summary::report(f, &self.report)?;
        let Some(Verified { experts, crc32 }) = self.verified else { return Ok(()) };
        let experts = count(experts, "expert");
        field(f, "Verified", format!("{experts} read back equal to the file; CRC-32 {crc32}"))
    }
}
