//! What a store costs its process: RAM at the peak, and CPU time at rest.

use std::{
    env, fs,
    ops::ControlFlow,
    path::Path,
    process::Command,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use expert_memory::{ExpertSource, Model, Replay, Report, Store, Trace};
use hostpin_hal::DeviceKind;
use serde::{Deserialize, Serialize};

use super::{
    Skipped,
    plan::Plan,
    race::race,
    row::{
        Bound::AtMost,
        Role::{Baseline, Ceiling, Hostpin},
        Row, Series,
    },
};
use crate::{
    engine::Engine,
    memory_source::MemorySource,
    terminal::{self, size},
};

const MIB: u64 = 1 << 20;

/// What the fresh process measured, in bytes.
#[derive(Serialize, Deserialize)]
struct Peak {
    over_idle: u64,
    held: u64,
    allowed: u64,
    /// The most RAM that no file backs during the load. `private_idle` is the same before the load.
    private: u64,
    private_idle: u64,
}

/// Loads in a fresh process: this one's high-water mark and heap remember the earlier rows.
fn peak(plan: &Plan, flags: &[&str]) -> Result<Peak> {
    resident_bytes("VmHWM:")?;
    let mut child = Command::new(env::current_exe()?);
    child.args(env::args_os().skip(1)).args(flags).arg("--peak-of").arg(plan.model()?);
    let output = child.output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}: {}", output.status, log.lines().last().unwrap_or(""));
    Ok(serde_json::from_slice(&output.stdout)?)
}

pub fn private_ram(plan: &Plan) -> Result<Row> {
    let Peak { held, private, private_idle, .. } = peak(plan, &["--route", "in-place"])?;
    let title = format!("the most private RAM of a process that pins {} in place", size(held));
    let mut row = Row::new(plan, "in-place-ram", title, "MiB");
    for (role, name, bytes) in
        [(Hostpin, "hostpin", private), (Baseline, "the driver alone", private_idle)]
    {
        row.series.extend(Series::new(role, name, vec![bytes as f64 / MIB as f64]));
    }
    Ok(row.target(AtMost(256.0)))
}

pub fn ram(plan: &Plan) -> Result<Row> {
    const ALLOWED: &str = "the allowance";
    let Peak { over_idle, held, allowed, .. } = peak(plan, &[])?;
    ensure!(over_idle >= held, Skipped("this driver's pins do not count as the process's RAM"));

    let title = format!("peak RAM over an idle process, to load {}", size(held));
    let mut row = Row::new(plan, "ram", title, "MiB");
    for (role, name, bytes) in [(Hostpin, "hostpin", over_idle), (Ceiling, ALLOWED, allowed)] {
        row.series.extend(Series::new(role, name, vec![bytes as f64 / MIB as f64]));
    }
    let rule = "the allowance is 1.01 x the experts, plus buffers, room for evicted experts, the pin reserve and 64 MiB";
    Ok(row.against(ALLOWED, AtMost(1.0)).note(rule.into()))
}

/// The fresh process's side of [`peak`].
pub fn print_peak(plan: &Plan, model: &Path) -> Result<()> {
    // A driver may start its threads and buffers with the first queue.
    let _queue = plan.backend.create_queue()?;
    let idle = resident_bytes("VmRSS:")?;
    let private_now = || anyhow::Ok(resident_bytes("RssAnon:")? + resident_bytes("RssShmem:")?);
    let (private_idle, mut private) = (private_now()?, 0);
    let (backend, model) = (plan.backend.clone(), Arc::new(Model::open(model)?));
    let store = Store::load_with_progress(backend, model, &plan.config, |_| {
        private = private_now().unwrap_or(u64::MAX).max(private);
        ControlFlow::Continue(())
    })?;
    let over_idle = resident_bytes("VmHWM:")?.saturating_sub(idle);

    let Report { expert_bytes: held, ram, vram, .. } = store.report();
    let ring_is_ram = plan.backend.info().kind != DeviceKind::Discrete;
    let ring = vram.filter(|_| ring_is_ram).map_or(0, |vram| vram.ring_bytes);
    let reserve = plan.config.pin_reserve.unwrap_or(plan.backend.policy().reserve) as u64;
    let extras = ring + ram.staging_bytes + ram.spare_bytes + reserve + 64 * MIB;
    let peak = Peak { over_idle, held, allowed: held + held / 100 + extras, private, private_idle };
    terminal::print(&serde_json::to_value(peak)?, true)
}

fn resident_bytes(key: &str) -> Result<u64> {
    let read = || {
        let status = fs::read_to_string("/proc/self/status").ok()?;
        status.split_once(key)?.1.split_whitespace().next()?.parse::<u64>().ok()
    };
    Ok(1024 * read().context(Skipped("this system does not tell a process's peak RAM"))?)
}

pub fn idle(plan: &Plan) -> Result<Row> {
    // Experts that stay in the source are staged, which starts every thread that `fetch` uses.
    let source = MemorySource::filled(&[MIB as usize], 32)?;
    let mut config = plan.with_cache(8 * MIB);
    (config.ram_budget, config.require_pinned, config.resolve) = (Some(8 * MIB), false, true);
    let used_store = || {
        let mut engine = Engine::load(&plan.backend, source.clone(), &config, false)?;
        let all: Vec<_> = source.catalog().experts().iter().map(|it| it.id).collect();
        engine.fetch_pass(&[&all])?;
        // A step that resolves the same experts starts the threads that `resolve` uses.
        let mut trace = Trace::empty(source.catalog());
        trace.push_token(&all)?;
        engine.replay(&trace)?;
        cpu_at_rest()
    };
    let contenders =
        vec![Hostpin.by("hostpin", used_store), Baseline.by("the driver alone", cpu_at_rest)];
    let row = Row::new(plan, "idle", "CPU time of a store at rest".into(), "% of a core");
    Ok(race(plan, row, contenders)?.target(AtMost(1.0)))
}

fn cpu_at_rest() -> Result<f64> {
    // Threads may look for more work for a moment before they sleep.
    thread::sleep(Duration::from_millis(10));
    let (before, started) = (cpu_time()?, Instant::now());
    thread::sleep(Duration::from_millis(100));
    Ok(100.0 * (cpu_time()? - before).div_duration_f64(started.elapsed()))
}

#[cfg(unix)]
fn cpu_time() -> Result<Duration> {
    let mut time = libc::timespec::default();
    // SAFETY: the call writes only to `time`.
    let status = unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    ensure!(status == 0, std::io::Error::last_os_error());
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

#[cfg(not(unix))]
fn cpu_time() -> Result<Duration> {
    Err(Skipped("this system has no fine clock of a process's CPU time").into())
}
