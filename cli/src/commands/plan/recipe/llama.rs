//! The command line for llama.cpp.

use std::path::Path;

use expert_memory::{DeviceReport, GroupReport};
use hostpin_hal::DeviceKind;
use hostpin_llama_settings::Gpu;

use super::{Facts, Recipe};
use crate::{commands::plan::launch::Launch, terminal::size};

pub fn recipe(facts: &Facts, launch: Launch) -> Recipe {
    let GroupReport { total, devices, .. } = facts.report;
    let (mut lines, mut notes) = (Vec::new(), Vec::new());
    if let Some(remote) = facts.remote {
        let files = quoted(&remote.pattern);
        lines.push(format!("hf download {} --include {files} --local-dir .", remote.repository));
    }
    if let Launch::Store { .. } | Launch::Pins = launch {
        lines.extend(variables(facts));
    }
    let model = model(facts).unwrap_or_else(|| {
        notes.push("For MODEL.gguf, put the path of the finished file.".into());
        "MODEL.gguf".into()
    });
    let is_card = devices[0].device.kind == DeviceKind::Discrete;
    let launcher = if is_card { "hostpin run -- " } else { "" };
    let mut line = format!("{launcher}llama-server -m {model} -c {}", facts.room.context);
    if let Some(cache_type) = facts.room.cache_type {
        line += &format!(" -ctk {cache_type} -ctv {cache_type}");
    }
    let names: Option<Vec<_>> = devices.iter().map(|it| Some(Gpu::of(&it.device)?.name)).collect();
    if let Some(names) = names.filter(|_| facts.chosen.devices) {
        line += &format!(" -dev {}", names.join(","));
    }
    if devices.len() > 1 && launch != Launch::NoStore {
        let split = Vec::from_iter(split(devices).iter().map(u64::to_string));
        line += &format!(" -ts {}", split.join(","));
    }
    lines.push(line);

    let note = match launch {
        Launch::Pins => Some(
            "The cache would be too small to help, so the plug-in only pins the experts, for faster prompts.",
        ),
        Launch::NoStore if is_card && !facts.fits => {
            Some("llama.cpp then chooses which layers the CPU runs, which is slower.")
        }
        Launch::NoStore if is_card && total.tiers.vram.experts < total.experts => Some(
            "Use llama.cpp's SYCL or Vulkan build. With those there is no cache: llama.cpp fills VRAM with the experts of some layers, and the plug-in pins the others.",
        ),
        _ => None,
    };
    notes.extend(note.map(String::from));

    let in_ram = total.tiers.pinned.bytes + total.tiers.locked.bytes + total.tiers.pageable.bytes;
    let table = facts.room.on_demand_bytes;
    let outgrows_ram = table > total.ram.budget_bytes.saturating_sub(in_ram);
    if outgrows_ram {
        notes.push(format!(
            "RAM has no room for an embedding table of {}, so llama.cpp reads a few of its rows from the disk for each token.",
            size(table)
        ));
    }
    Recipe { engine: "llama.cpp", lines, notes, outgrows_ram }
}

/// The lines that give the plug-in the budgets of the plan's flags.
fn variables(facts: &Facts) -> impl Iterator<Item = String> {
    // The plug-in's reserve comes on top of the other weights and the context.
    let each = facts.room.layer_bytes() / facts.report.devices.len() as u64;
    let settings = [
        ("HOSTPIN_RAM_BUDGET", facts.config.ram_budget),
        ("HOSTPIN_VRAM_BUDGET", facts.config.vram_budget),
        ("HOSTPIN_VRAM_RESERVE", facts.chosen.vram_reserve.map(|it| it.saturating_sub(each))),
    ];
    settings.into_iter().filter_map(|(name, bytes)| match cfg!(windows) {
        true => Some(format!("$env:{name} = {}", bytes?)),
        false => Some(format!("export {name}={}", bytes?)),
    })
}

/// `None` if the file is to get another name, or has one that a terminal cannot show.
fn model(facts: &Facts) -> Option<String> {
    if let Some(remote) = facts.remote {
        return Some(quoted(&remote.first_file));
    }
    let text = facts.outline.path().to_str().filter(|text| !text.contains(char::is_control))?;
    let name = Path::new(text).file_name()?.to_string_lossy().to_lowercase();
    (facts.outline.missing_bytes() == 0 || name.contains(".gguf")).then(|| quoted(text))
}

/// Each device's layers as llama.cpp counts them: with the dense ones, and the output as the last.
fn split(devices: &[DeviceReport]) -> Vec<u64> {
    let owned = |(at, it): (usize, &DeviceReport)| {
        Vec::from_iter(it.layers.iter().map(|&layer| (u64::from(layer), at)))
    };
    let mut layers = Vec::from_iter(devices.iter().enumerate().flat_map(owned));
    layers.sort_unstable();
    layers.extend(layers.last().map(|&(layer, at)| (layer + 1, at)));
    let (mut counts, mut counted) = (vec![0; devices.len()], 0);
    for (layer, at) in layers {
        counts[at] += layer + 1 - counted;
        counted = layer + 1;
    }
    counts
}

/// A path as one word for this system's shell.
fn quoted(text: &str) -> String {
    if cfg!(windows) {
        format!("'{}'", text.replace('\'', "''"))
    } else if text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+".contains(c)) {
        text.into()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}
