//! `hostpin probe`.

use std::{
    env::consts::{ARCH, OS},
    fmt,
    sync::Arc,
};

use anyhow::{Result, ensure};
use expert_memory::{Complement, Config};
use hostpin_backends::machine::parse_size;
use hostpin_hal::{DeviceInfo, Error, HostBuffer, HostPinAllocator, Route};
use serde::Serialize;

use super::devices;
use crate::{
    flags::{self, Auto, Target},
    interrupt,
    memory_source::MemorySource,
    terminal::{self, Counting, field, size},
};

const GIB: u64 = 1 << 30;
const STEP: u64 = GIB / 32;
const PIECE: u64 = GIB / 2;

#[derive(clap::Args)]
pub struct Args {
    /// The most to pin at one time [default: the RAM budget, which it never exceeds]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    up_to: Option<u64>,
    /// Whether the driver allocates pinned RAM, or pins (registers) RAM that hostpin has
    #[arg(long, default_value = "auto", ignore_case = true, value_parser = flags::route())]
    route: Auto<Route>,
    #[command(flatten)]
    target: Target,
}

#[derive(Serialize)]
pub struct Probed {
    version: &'static str,
    system: String,
    backend: &'static str,
    device: DeviceInfo,
    route: Route,
    available_ram_bytes: u64,
    up_to_bytes: u64,
    largest_bytes: u64,
    /// The driver's answer to one step more, unless the probe's own limit came first.
    largest_refusal: Option<String>,
    total_bytes: u64,
    total_refusal: Option<String>,
}

pub fn run(args: &Args) -> Result<Probed> {
    ensure!(
        args.route.0 != Some(Route::InPlace),
        "--route in-place needs a model; try `hostpin load`"
    );
    let backend = args.target.open()?;
    interrupt::catch()?;
    let (probe, budget) = Probe::like_a_load(backend.clone(), args.route.0)?;
    let driver_limit = backend.policy().max_total.map(|bytes| bytes as u64);
    let limits = [args.up_to, driver_limit];
    let up_to_bytes = limits.into_iter().flatten().fold(budget, u64::min);
    let available_ram_bytes = backend.available_ram()?;
    let (largest_bytes, largest_refusal) = probe.largest(up_to_bytes)?;
    let (total_bytes, total_refusal) = probe.total(up_to_bytes)?;
    Ok(Probed {
        version: env!("CARGO_PKG_VERSION"),
        system: format!("{OS} {ARCH}"),
        backend: backend.info().backend,
        device: backend.info().clone(),
        route: probe.route,
        available_ram_bytes,
        up_to_bytes,
        largest_bytes,
        largest_refusal,
        total_bytes,
        total_refusal,
    })
}

struct Probe {
    allocator: Arc<dyn HostPinAllocator>,
    route: Route,
}

impl Probe {
    /// Takes the route and the RAM budget from a load of one tiny expert, so that they are the
    /// ones that a real load would get.
    fn like_a_load(
        allocator: Arc<dyn HostPinAllocator>,
        route: Option<Route>,
    ) -> Result<(Self, u64)> {
        let mut config = Config::default();
        (config.route, config.pin_reserve, config.lock) = (route, Some(0), false);
        let tiny = Complement::load(allocator.clone(), MemorySource::blank(&[256], 1)?, &config)?;
        let report = tiny.report();
        Ok((Self { allocator, route: report.route }, report.ram.budget_bytes))
    }

    /// Bisects, but asks for the limit first: most machines grant it, and each large pin is slow.
    fn largest(&self, limit: u64) -> Result<(u64, Option<String>)> {
        let mut steps = limit / STEP;
        let tries = 1 + u64::BITS - steps.leading_zeros();
        let bar = terminal::progress("Largest", Counting::Steps, tries.into())?;
        let (mut granted, mut refused, mut answer) = (0, steps + 1, None);
        while granted + 1 < refused {
            bar.set_message(format!("asking for {}", size(steps * STEP)));
            match self.pin(steps * STEP)? {
                Ok(_) => granted = steps,
                Err(refusal) => (refused, answer) = (steps, Some(refusal)),
            }
            steps = granted.midpoint(refused);
            bar.inc(1);
        }
        Ok((granted * STEP, answer))
    }

    fn total(&self, limit: u64) -> Result<(u64, Option<String>)> {
        let bar = terminal::progress("In pieces", Counting::Bytes, limit)?;
        let (mut pieces, mut answer) = (Vec::new(), None);
        while (pieces.len() as u64) < limit / PIECE && answer.is_none() {
            match self.pin(PIECE)? {
                Ok(piece) => pieces.push(piece),
                Err(refusal) => answer = Some(refusal),
            }
            bar.inc(PIECE);
        }
        Ok((pieces.len() as u64 * PIECE, answer))
    }

    /// The pin, or the words with which it was refused.
    fn pin(&self, bytes: u64) -> Result<Result<HostBuffer, String>> {
        interrupt::check()?;
        let len = bytes.try_into()?;
        let pinned = match self.route {
            Route::Register => HostBuffer::map(len, true)
                .and_then(|mut pages| pages.register_front(&self.allocator, len)),
            _ => HostBuffer::allocate(&self.allocator, len),
        };
        match pinned {
            Err(error @ (Error::Refused { .. } | Error::Os { .. })) => Ok(Err(error.to_string())),
            pinned => Ok(Ok(pinned?)),
        }
    }
}

impl fmt::Display for Probed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let gib = |bytes: u64| format!("{:.3} GiB", bytes as f64 / GIB as f64);
        let end = |refusal: &Option<String>, asked: String| match refusal {
            Some(answer) => format!("for {asked}, {answer}"),
            None => "nothing was refused up to the probe's limit".into(),
        };
        field(f, "hostpin", format!("{} on {}", self.version, self.system))?;
        field(f, "Device", devices::describe(&self.device))?;
        field(f, "Route", devices::describe_route(self.route))?;
        let (available, limit) = (gib(self.available_ram_bytes), gib(self.up_to_bytes));
        field(f, "RAM", format!("{available} available; probed up to {limit}"))?;
        field(f, "Largest", format!("{} in one pin", gib(self.largest_bytes)))?;
        field(f, "", end(&self.largest_refusal, gib(self.largest_bytes + STEP)))?;
        field(f, "Total", format!("{} in pieces of 0.5 GiB", gib(self.total_bytes)))?;
        field(f, "", end(&self.total_refusal, "one more".into()))
    }
}
