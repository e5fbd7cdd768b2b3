//! `hostpin demo`.

use std::{env, fmt, sync::Arc};

use anyhow::Result;
use console::style;
use expert_memory::{Complement, Config, Model, Report, SyntheticModel, Trace};
use hostpin_backends::{machine::Machine, sim::Sim};
use hostpin_hal::{FreeVram, HostBuffer, HostPinAllocator};
use serde::Serialize;

use super::replay::Replayed;
use crate::{
    engine::Engine,
    flags::Target,
    interrupt,
    memory_source::MemorySource,
    scratch::ScratchModel,
    summary,
    terminal::{count, percent, size},
};

const LAYERS: usize = 6;
const EXPERTS_PER_LAYER: u32 = 32;
const PART_BYTES: [usize; 3] = [32 << 10; 3];
const TOKENS: usize = 120;
const TOP_K: usize = 4;

/// The commonest expert of Qwen3.8-Flash-Next in IQ2_XS.
const FULL_EXPERT_BYTES: usize = 1_510_400;
/// The RAM of a simulated machine whose report does not give it.
const SIMULATED_RAM: u64 = 32 << 30;
const BAR_WIDTH: usize = 40;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
}

#[derive(Serialize)]
pub struct Demo {
    #[serde(flatten)]
    here: Replayed,
    machines: Vec<MachineResult>,
}

/// How much is pinned on one of the built-in machines.
#[derive(Serialize)]
struct MachineResult {
    name: String,
    description: String,
    /// What one pin of all the experts gets.
    all_or_nothing_bytes: u64,
    free_vram: FreeVram,
    #[serde(flatten)]
    report: Report,
}

pub fn run(args: &Args) -> Result<Demo> {
    let here = replay_small_model(&args.target)?;
    Ok(Demo { here, machines: Machine::built_in().iter().map(pin_on).collect::<Result<_>>()? })
}

fn replay_small_model(target: &Target) -> Result<Replayed> {
    let backend = target.open()?;
    let model = SyntheticModel::new(vec![PART_BYTES.into(); LAYERS], EXPERTS_PER_LAYER);
    let mut config = Config::default();
    config.vram_budget = Some(model.bytes() / 4);
    let file = ScratchModel::write(model, &env::temp_dir())?;
    let model = Model::open(file.path())?;
    let trace = Trace::synthetic(model.catalog(), TOKENS, TOP_K, 0)?;
    let mut engine = Engine::load(&backend, Arc::new(model), &config, true)?.show_warnings();
    let played = engine.replay(&trace)?;
    Replayed::conclude(engine, played)
}

fn pin_on(machine: &Machine) -> Result<MachineResult> {
    interrupt::check()?;
    // What each machine's owner tried to pin.
    let gib = match machine.name() {
        "windows-single-gpu" => 19.8,
        "arc-a770" => 18.04,
        _ => 14.0,
    };
    let experts = (gib * f64::from(1 << 30)) as usize / FULL_EXPERT_BYTES;
    let sim = Sim::new();
    sim.set_available_ram(SIMULATED_RAM);
    let backend = machine.lay_over(sim);
    let allocator: Arc<dyn HostPinAllocator> = backend.clone();
    let all_or_nothing_bytes = match HostBuffer::allocate(&allocator, experts * FULL_EXPERT_BYTES) {
        Err(error) if error.is_refusal() => 0,
        pinned => pinned?.len() as u64,
    };
    let mut config = Config::default();
    // Locking would make this host really provide the pages.
    (config.lock, config.huge_pages) = (false, false);
    let source = MemorySource::blank(&[FULL_EXPERT_BYTES], experts)?;
    Ok(MachineResult {
        name: machine.name().into(),
        description: machine.description().into(),
        all_or_nothing_bytes,
        free_vram: backend.free_vram()?,
        report: Complement::load(allocator, source, &config)?.report().clone(),
    })
}

impl fmt::Display for Demo {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let heading = |text| style(text).bold().underlined();
        writeln!(f, "{}\n", heading("A small model on this machine, a quarter of it cached"))?;
        writeln!(f, "{}", self.here)?;
        writeln!(f, "{}", heading("Machines that users reported, simulated at full size"))?;
        writeln!(
            f,
            "▓ is pinned, so the GPU reads it at full speed; ░ is not, so the CPU has to copy it."
        )?;
        for machine in &self.machines {
            write!(f, "\n{machine}")?;
        }
        writeln!(f, "\nNext: `hostpin probe`, or `hostpin load MODEL --verify`.")
    }
}

impl fmt::Display for MachineResult {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Report { expert_bytes: all, tiers, ref chunks, ref refusals, .. } = self.report;
        let share = |bytes| format!("{:>5.1}% of {}", percent(bytes, all), size(all));
        writeln!(f, "{}: {}", style(&self.name).bold(), self.description)?;
        let one_pin = match self.all_or_nothing_bytes {
            0 => style("░".repeat(BAR_WIDTH)).magenta(),
            _ => style("▓".repeat(BAR_WIDTH)).green(),
        };
        writeln!(f, "  one pin {one_pin} {}", share(self.all_or_nothing_bytes))?;
        let (ladder, pinned) = (summary::bar(&tiers, BAR_WIDTH), share(tiers.pinned.bytes));
        let (chunks, refusals) = (count(chunks.len(), "chunk"), count(refusals.len(), "refusal"));
        writeln!(f, "  hostpin {ladder} {pinned} in {chunks}, {refusals}")?;
        let FreeVram { runtime_free_bytes: runtime, card_free_bytes: card, .. } = self.free_vram;
        if self.free_vram.usable_bytes() < runtime {
            writeln!(
                f,
                "  VRAM    {}; the cache goes by the smaller",
                summary::free_vram(runtime, card)
            )?;
        }
        Ok(())
    }
}
