//! `hostpin plan`.
//!
//! The stores' own load runs on stand-ins for the devices, so nothing here decides where an
//! expert goes.

mod bounds;
mod computer;
mod launch;
mod rates;
mod recipe;
mod result;
mod room;
mod stand_in;
pub mod weights;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use expert_memory::{CacheType, Format, GroupReport, Rehearsal, Warning, WarningKind, ggml};
use hostpin_hal::DeviceKind;

use self::{
    bounds::Token,
    launch::Launch,
    recipe::{Chosen, Facts},
    result::{Download, Plan},
    room::Room,
};
use super::load;
use crate::{flags::routed_trace, hub, terminal};

#[derive(clap::Args)]
#[command(mut_arg("model", |it| it.index(1).help_heading(None).help("A model as for load, the start of its download, or a hub name such as owner/name or owner/name:Q4_K_M")))]
#[command(mut_arg("verify", |it| it.hide(true)), mut_arg("buffered_reads", |it| it.hide(true)))]
#[command(mut_arg("vram_reserve", |it| it.help("All the VRAM to leave for the engine [default: the other weights, the context and 700MiB]")))]
pub struct Args {
    /// The tokens of context to leave VRAM for, as in 8192 or 32k
    #[arg(short, long, value_name = "TOKENS", default_value_t = 4096, value_parser = tokens)]
    context: u32,
    /// The type of llama.cpp's KV cache, as for its -ctk and -ctv, such as q8_0 [default: f16]
    #[arg(long, value_name = "TYPE")]
    cache_type: Option<CacheType>,
    /// Routing that was recorded with this model, for the hits and the most tokens a second
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    description: computer::Description,
    #[command(flatten)]
    rates: rates::Speeds,
    #[command(flatten)]
    load: load::Args,
    /// Where `replay` has its trace.
    #[arg(index = 2, hide = true, value_name = "TRACE", conflicts_with = "trace")]
    trace_after_model: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<Plan> {
    let load::Args { model, target, division, placement, .. } = &args.load;
    let (outline, remote) = hub::outline(model)?;
    let catalog = outline.catalog();
    let trace = args.trace.as_ref().or(args.trace_after_model.as_ref());
    let trace = trace.map(|path| routed_trace(path, catalog)).transpose()?;
    let is_gguf = outline.format() == Format::Gguf;
    ensure!(is_gguf || args.cache_type.is_none(), "--cache-type is only for a model in GGUF");
    let asked = placement.config(catalog)?;
    let mut room = Room::new(&outline, args.context, args.cache_type);

    let devices = computer::devices(target, &args.description, &room)?;
    let available_ram_bytes = devices[0].available_ram()?;
    let rates = args.rates.rates(devices.iter().filter_map(|device| device.link()));
    let is_intel = computer::is_intel(target, devices[0].info())?;
    let (mut config, mut launch) = (asked.clone(), None);
    if is_gguf {
        let chosen = Launch::choose(&outline, &devices, is_intel, &asked, &mut room)?;
        chosen.configure(&mut config, &outline, &devices[0])?;
        launch = Some(chosen);
    }
    let has_store = matches!(launch, Some(Launch::Store { .. }));
    let mut members = division.members(devices, catalog)?;
    let (needs, mut lacking_bytes) = (room.by_device(&members, division.shares())?, 0_u64);
    for (member, need) in members.iter_mut().zip(needs) {
        // The plug-in's cache is made after the other weights and the context, whatever the reserve.
        let taken = if has_store { need - room.working_bytes } else { 0 };
        member.vram_reserve = Some(placement.vram_reserve.unwrap_or(need).max(taken));
        let free = match member.backend.info().kind {
            DeviceKind::Host => continue,
            DeviceKind::Integrated => available_ram_bytes,
            _ => member.backend.free_vram()?.usable_bytes(),
        };
        lacking_bytes = lacking_bytes.saturating_add(need.saturating_sub(free));
    }

    let rehearsal = Rehearsal::load(&members, &outline, &config)?;
    let (mut report, fits) = (rehearsal.report(), lacking_bytes == 0);
    let of_devices = report.devices.iter_mut().map(|device| &mut device.report);
    for report in of_devices.chain([&mut report.total]) {
        // Where the model does not fit, the verdict says what VRAM lacks.
        report.warnings.retain(|warning| fits || warning.kind != WarningKind::VramShort);
        if is_gguf {
            report.warnings.retain_mut(adapt_to_llama);
        }
    }
    report.total.warnings.iter().for_each(terminal::warn);
    let curve = trace.map(|trace| bounds::curve(&rehearsal, &outline, &config, &trace, rates));
    let token = Token::new(&outline, rates);
    let chosen = Chosen {
        profile: placement.profile.as_deref(),
        vram_reserve: placement.vram_reserve,
        devices: !target.devices.is_empty(),
        division: division.shares().is_some(),
    };
    let run = recipe::recipe(&Facts {
        outline: &outline,
        config: &asked,
        report: &report,
        room: &room,
        launch,
        is_intel,
        remote: remote.as_ref(),
        fits,
        chosen,
    });
    let GroupReport { total: report, mut devices, .. } = report;
    let device = devices[0].device.clone();
    if devices.len() == 1 {
        devices.clear();
    }
    // A cache does not grow past its budget.
    let cache_bytes = report.vram.filter(|_| asked.vram_budget.is_none()).map(|it| it.cache_bytes);
    let empty_context_cache_bytes = launch
        .zip(cache_bytes)
        .and_then(|(launch, bytes)| launch.empty_context_cache(&outline, &room, bytes));
    Ok(Plan {
        model: Download::new(&outline, remote.as_ref()),
        has_cache: if is_gguf { has_store } else { !is_intel },
        empty_context_cache_bytes,
        backend: device.backend,
        device,
        available_ram_bytes,
        fits,
        lacking_bytes,
        room,
        report,
        devices,
        rates,
        token,
        curve: curve.transpose()?,
        run,
    })
}

/// Gives `warning` the plug-in's remedy, and returns whether the plug-in would print it.
fn adapt_to_llama(warning: &mut Warning) -> bool {
    let Some(remedy) = ggml::remedy(warning) else { return false };
    warning.remedy = remedy.into();
    true
}

fn tokens(text: &str) -> Result<u32> {
    let text = text.trim();
    let (number, unit) = text.strip_suffix(['k', 'K']).map_or((text, 1), |number| (number, 1024));
    let tokens = number.parse::<u32>().ok().and_then(|number| number.checked_mul(unit));
    tokens.filter(|&it| it > 0).context("give a number of tokens, as in 8192 or 32k")
}
