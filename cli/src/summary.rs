//! A load's report, for people.

use std::fmt;

use console::Style;
use expert_memory::{RamReport, Report, Stop, Tally, Tiers, VramReport};
use hostpin_hal::Route;

use crate::terminal::{count, field, percent, size};

const BAR_WIDTH: usize = 60;
/// A longer list of sizes shows its two ends.
const MAX_LISTED: usize = 6;

pub fn report(f: &mut fmt::Formatter, report: &Report, is_timed: bool) -> fmt::Result {
    let (experts, bytes) = (count(report.experts, "expert"), report.expert_bytes);
    // Experts that stay in the file were never read.
    let (seconds, read) = (report.seconds, bytes - report.tiers.file.bytes);
    let rate = read as f64 / 1e9 / seconds;
    let time = if is_timed { format!(", in {seconds:.2} s ({rate:.1} GB/s)") } else { "".into() };
    field(f, "Loaded", format!("{experts}, {}{time}", size(bytes)))?;
    writeln!(f, "\n{:10}{}", "", bar(&report.tiers, BAR_WIDTH))?;
    for TierStyle { name, glyph, style, tally } in tiers(&report.tiers) {
        let (glyph, share) = (style.apply_to(glyph), percent(tally.bytes, bytes));
        let (experts, bytes) = (tally.experts, size(tally.bytes));
        writeln!(f, "{:10}{glyph} {name:<9}{experts:>7} experts{bytes:>12}{share:>7.1}%", "")?;
    }
    writeln!(f)?;
    pinning(f, report)?;
    ram(f, &report.ram)?;
    report.vram.as_ref().map_or(Ok(()), |it| vram(f, it))
}

/// One device's layers, and where their experts are.
pub fn share(layers: &[u32], of: &Tiers) -> String {
    let run = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let runs = Vec::from_iter(layers.chunk_by(|a, b| a + 1 == *b).map(run)).join(", ");
    let tiers = tiers(of).into_iter().map(|it| format!("{} {}", size(it.tally.bytes), it.name));
    format!("{} ({runs}): {}", count(layers.len(), "layer"), Vec::from_iter(tiers).join(", "))
}

fn pinning(f: &mut fmt::Formatter, report: &Report) -> fmt::Result {
    let how = match report.route {
        Route::Register => "filled, then pinned",
        Route::InPlace => "of the file, pinned in place",
        _ => "allocated by the driver",
    };
    let chunks: Vec<_> = report.chunks.iter().map(|chunk| chunk.bytes).collect();
    match chunks.len() {
        0 => field(f, "Chunks", "none")?,
        count => field(f, "Chunks", format!("{count} {how}: {}", list(&chunks)))?,
    }
    let refused: Vec<_> = report.refusals.iter().map(|refusal| refusal.bytes).collect();
    match report.refusals.last() {
        None => field(f, "Refusals", "none")?,
        Some(last) => {
            field(f, "Refusals", format!("{}: {}", refused.len(), list(&refused)))?;
            field(f, "", &last.answer)?;
        }
    }
    let stop = match report.stop {
        Stop::Complete if chunks.is_empty() => "nothing was left to pin",
        Stop::Complete => "all experts in RAM are pinned",
        Stop::Refused => "stopped when the driver refused even the smallest chunk",
        Stop::RamBudget => "stopped when the RAM budget was spent",
        Stop::RamLow => "stopped when available RAM ran low",
        _ => "stopped early",
    };
    field(f, "Pinning", stop)
}

fn ram(f: &mut fmt::Formatter, ram: &RamReport) -> fmt::Result {
    let uses = [
        (ram.complement_bytes, "of experts"),
        (ram.in_place_bytes, "of the file's own pages"),
        (ram.duplicate_bytes, "of copies of cached experts"),
        (ram.spare_bytes, "for experts that leave VRAM"),
        (ram.staging_bytes, "of copy buffers"),
    ];
    let (held, budget) = (size(uses.iter().map(|it| it.0).sum::<u64>()), size(ram.budget_bytes));
    field(f, "RAM", format!("{held} in use; the budget for experts is {budget}"))?;
    let uses = uses.iter().filter(|it| it.0 > 0).map(|it| format!("{} {}", size(it.0), it.1));
    field(f, "", uses.collect::<Vec<_>>().join(", "))
}

fn vram(f: &mut fmt::Formatter, vram: &VramReport) -> fmt::Result {
    let (cache, ring) = (size(vram.cache_bytes), size(vram.ring_bytes));
    let uncached = count(vram.ring_slots, "uncached expert");
    field(f, "VRAM", format!("{cache} of cache, and {ring} for {uncached} at a time"))?;
    field(
        f,
        "",
        format!("free before: {}", free_vram(vram.runtime_free_bytes, vram.card_free_bytes)),
    )?;
    let (after, reserve) = (size(vram.free_after_bytes), size(vram.reserve_bytes));
    field(f, "", format!("free after: {after}; {reserve} is to stay free for the engine"))?;
    if vram.shrunk_bytes > 0 {
        field(f, "", format!("the cache gave back {} for that", size(vram.shrunk_bytes)))?;
    }
    Ok(())
}

pub fn free_vram(runtime: u64, card: Option<u64>) -> String {
    let (runtime, card) = (size(runtime), card.map(size));
    match card {
        Some(card) if card == runtime => card,
        Some(card) => format!("{runtime} by the driver, {card} counting all programs"),
        None => format!("{runtime}, which may not count other programs"),
    }
}

/// Sizes in order, with repeats counted.
fn list(sizes: &[u64]) -> String {
    let sizes: Vec<_> = sizes.iter().map(|&bytes| size(bytes)).collect();
    let run = |run: &[String]| match run.len() {
        1 => run[0].clone(),
        repeats => format!("{repeats} × {}", run[0]),
    };
    let mut runs: Vec<_> = sizes.chunk_by(|a, b| a == b).map(run).collect();
    if runs.len() > MAX_LISTED {
        runs.splice(2..runs.len() - 3, ["…".into()]);
    }
    runs.join(", ")
}

/// A tier has a glyph as well as a colour, so the bar reads the same in a log file.
struct TierStyle {
    name: &'static str,
    glyph: &'static str,
    style: Style,
    tally: Tally,
}

/// The tiers that hold any experts, fastest first.
fn tiers(tiers: &Tiers) -> Vec<TierStyle> {
    let all = [
        ("VRAM", "█", Style::new().cyan(), tiers.vram),
        ("pinned", "▓", Style::new().green(), tiers.pinned),
        ("locked", "▒", Style::new().yellow(), tiers.locked),
        ("ordinary", "░", Style::new().magenta(), tiers.pageable),
        ("on disk", "·", Style::new().red(), tiers.file),
    ];
    let all = all.map(|(name, glyph, style, tally)| TierStyle { name, glyph, style, tally });
    all.into_iter().filter(|tier| tier.tally.experts > 0).collect()
}

/// A bar of exactly `width` cells. Each tier gets one at least, so no downgrade rounds away.
pub fn bar(of: &Tiers, width: usize) -> String {
    let tiers = tiers(of);
    let (total, shared) = (tiers.iter().map(|it| it.tally.bytes).sum(), width - tiers.len());
    let (mut bytes, mut drawn) = (0, 0);
    let stretch = |tier: &TierStyle| {
        bytes += tier.tally.bytes;
        let start = drawn;
        drawn = (percent(bytes, total) / 100.0 * shared as f64).round() as usize;
        tier.style.apply_to(tier.glyph.repeat(1 + drawn - start)).to_string()
    };
    tiers.iter().map(stretch).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tiny_tier_still_shows_and_the_bar_keeps_its_width() {
        let mut tiers = Tiers::default();
        (tiers.vram.experts, tiers.vram.bytes) = (1, 1 << 30);
        (tiers.pinned.experts, tiers.pinned.bytes) = (2, 2 << 30);
        (tiers.file.experts, tiers.file.bytes) = (1, 1);
        assert_eq!(console::strip_ansi_codes(&bar(&tiers, 12)), "████▓▓▓▓▓▓▓·");
    }

    #[test]
    fn repeats_are_counted_and_a_long_list_keeps_its_ends() {
        assert_eq!(list(&[9, 9, 9, 4]), "3 × 9 B, 4 B");
        assert_eq!(list(&[9, 8, 7, 6, 5, 4, 3]), "9 B, 8 B, …, 5 B, 4 B, 3 B");
    }
}
