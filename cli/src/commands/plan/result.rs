//! A plan, for scripts and for people.

use std::fmt;

use expert_memory::{DeviceReport, Format, Outline, Report, Tiers};
use hostpin_hal::{DeviceInfo, DeviceKind};
use serde::Serialize;

use super::{
    bounds::{Point, Token},
    rates::{Rate, Rates, Source},
    recipe::Recipe,
    room::Room,
};
use crate::{
    hub::Remote,
    plot, summary,
    terminal::{count, field, percent, size},
};

const BAR_WIDTH: usize = 60;
const CURVE_WIDTH: usize = 25;

#[derive(Serialize)]
pub struct Plan {
    pub(super) model: Download,
    pub(super) backend: &'static str,
    pub(super) device: DeviceInfo,
    pub(super) available_ram_bytes: u64,
    /// Whether the devices have room for all but the experts.
    /// Experts that fit neither VRAM nor RAM are in `tiers.file`.
    pub(super) fits: bool,
    pub(super) lacking_bytes: u64,
    pub(super) room: Room,
    /// Whether the engine fetches experts into a cache, and does not leave them to the CPU.
    #[serde(skip)]
    pub(super) has_cache: bool,
    /// What the cache grows to where it can borrow the context's VRAM.
    pub(super) empty_context_cache_bytes: Option<u64>,
    #[serde(flatten)]
    pub(super) report: Report,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) devices: Vec<DeviceReport>,
    #[serde(flatten)]
    pub(super) rates: Rates,
    pub(super) token: Option<Token>,
    pub(super) curve: Option<Vec<Point>>,
    pub(super) run: Recipe,
}

#[derive(Serialize)]
pub struct Download {
    path: String,
    format: Format,
    layers: usize,
    missing_bytes: u64,
    extrapolated_bytes: u64,
}

impl Download {
    pub fn new(outline: &Outline, remote: Option<&Remote>) -> Self {
        let on_hub = remote.map(|it| format!("{}/{}", it.repository, it.first_file));
        Self {
            path: on_hub.unwrap_or_else(|| outline.path().display().to_string()),
            format: outline.format(),
            layers: outline.catalog().layers().len(),
            missing_bytes: outline.missing_bytes(),
            extrapolated_bytes: outline.extrapolated_bytes(),
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for section in [Self::setting, Self::places, Self::speed] {
            section(self, f)?;
            writeln!(f)?;
        }
        let lines = self.run.lines.iter().map(|line| ("Run", line));
        let notes = self.run.notes.iter().map(|note| ("Note", note));
        let mut last = "";
        for (label, line) in lines.chain(notes) {
            field(f, if label == last { "" } else { label }, line)?;
            last = label;
        }
        Ok(())
    }
}

impl Plan {
    fn has_card(&self) -> bool {
        self.device.kind != DeviceKind::Host
    }

    fn setting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Download { path, format, layers, missing_bytes, extrapolated_bytes } = &self.model;
        field(f, "Model", format!("{path} ({format})"))?;
        let about = if *extrapolated_bytes > 0 { "about " } else { "" };
        let (experts, bytes) =
            (count(self.report.experts, "expert"), size(self.report.expert_bytes));
        field(f, "", format!("{experts} in {}, {about}{bytes}", count(*layers, "layer")))?;
        if *extrapolated_bytes > 0 {
            let (missing, guessed) = (size(*missing_bytes), size(*extrapolated_bytes));
            field(
                f,
                "",
                format!("about {missing} to download, of which {guessed} is extrapolated"),
            )?;
        } else if *missing_bytes > 0 {
            field(
                f,
                "",
                format!("{} still to download; the sizes are exact", size(*missing_bytes)),
            )?;
        }
        let card = |device: &DeviceInfo, report: &Report| {
            let free = report
                .vram
                .map_or(0, |it| it.runtime_free_bytes.min(it.card_free_bytes.unwrap_or(u64::MAX)));
            format!("{}, with {} of VRAM free", device.name, size(free))
        };
        if !self.has_card() {
            field(f, "Device", "no GPU, so RAM stands in for one; --vram 12GiB plans for a card")?;
        } else if self.devices.is_empty() {
            field(f, "Device", card(&self.device, &self.report))?;
        }
        for (position, DeviceReport { device, layers, report, .. }) in
            self.devices.iter().enumerate()
        {
            field(f, &format!("Device {position}"), card(device, report))?;
            field(f, "", summary::share(layers, &report.tiers))?;
        }
        let (available, budget) = (self.available_ram_bytes, self.report.ram.budget_bytes);
        let beside = if !self.has_card() {
            " beside the other weights and the context"
        } else if self.room.table_bytes() > 0 {
            " beside the embedding tables"
        } else {
            ""
        };
        field(
            f,
            "RAM",
            format!("{} available{beside}; experts may take {}", size(available), size(budget)),
        )?;
        if budget > available {
            field(
                f,
                "",
                "that is too much: a load stops when RAM runs low, and leaves more on the disk",
            )?;
        }
        Ok(())
    }

    fn places(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Report { tiers, expert_bytes, vram, .. } = self.report;
        let Tiers { pinned, locked, pageable, file, .. } = tiers;
        let verdict = if !self.fits {
            format!("No: before any expert, it needs {} more VRAM", size(self.lacking_bytes))
        } else if self.run.lines.is_empty() {
            "It has room, but no engine to run it: see the note".into()
        } else if file.experts > 0 {
            format!("Only with the disk: {} of experts are read when needed", size(file.bytes))
        } else if !self.has_card() {
            "Yes, in RAM".into()
        } else if tiers.vram.bytes == expert_bytes {
            "Yes, all in VRAM".into()
        } else if self.run.outgrows_ram {
            format!("In VRAM and RAM, but {} needs the disk too: see the note", self.run.engine)
        } else {
            "Yes, in VRAM and RAM".into()
        };
        field(f, "Fits", verdict)?;
        if !self.fits && self.room.context_bytes.is_some_and(|it| it > self.lacking_bytes) {
            field(f, "", "A shorter --context would leave room.")?;
        }
        writeln!(f, "{:10}{}", "", summary::bar(&tiers, BAR_WIDTH))?;
        let cache = if self.has_card() { "█ in VRAM" } else { "█ in the cache" };
        let rows = [
            (cache, tiers.vram),
            ("▓ in pinned RAM", pinned),
            ("▒ in locked RAM", locked),
            ("░ in ordinary RAM", pageable),
            ("· on the disk", file),
        ];
        for (name, tally) in rows.into_iter().filter(|row| row.1.experts > 0) {
            let (bytes, share) = (size(tally.bytes), percent(tally.bytes, expert_bytes));
            field(
                f,
                "",
                format!("{name:<18}{:>7} experts{bytes:>12}{share:>7.1}%", tally.experts),
            )?;
        }
        if let Some(bytes) =
            self.empty_context_cache_bytes.filter(|_| tiers.vram.bytes < expert_bytes)
        {
            let bytes = size(bytes);
            field(
                f,
                "",
                format!("That is with a full context. With an empty one the cache has {bytes}."),
            )?;
        }
        if self.has_card() && pinned.experts > 0 {
            field(f, "", "A driver may pin less than this; `hostpin probe` finds its limit.")?;
        }

        let Room { other_weights_bytes, context, context_bytes, working_bytes, .. } = self.room;
        field(f, "Beside", format!("{} for the other weights", size(other_weights_bytes)))?;
        if self.room.ram_weights_bytes > 0 {
            field(
                f,
                "",
                format!(
                    "{} of RAM for embedding tables and the like",
                    size(self.room.ram_weights_bytes)
                ),
            )?;
        }
        let tokens = count(context as usize, "token");
        match context_bytes {
            Some(bytes) => {
                field(f, "", format!("{} for a context of {tokens} (--context)", size(bytes)))?
            }
            None => field(
                f,
                "",
                "nothing for the context: its size is unknown for this model, and will come out of the cache",
            )?,
        }
        let Some(vram) = vram.filter(|_| self.has_card()) else { return Ok(()) };
        if let Some(batch) = self.room.batch.filter(|_| self.room.batch_bytes > 0) {
            field(f, "", format!("{} for batches of {batch} tokens", size(self.room.batch_bytes)))?;
        }
        let working = working_bytes * self.devices.len().max(1) as u64;
        field(f, "", format!("{} for the engine's work", size(working)))?;
        let left = vram.reserve_bytes.saturating_sub(self.room.layer_bytes());
        if left < working {
            let left = size(left);
            field(
                f,
                "",
                format!("--vram-reserve is for all of these, and leaves only {left} for that work"),
            )?;
        }
        Ok(())
    }

    fn speed(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Report { tiers, experts, .. } = self.report;
        if !self.has_card() {
            field(f, "Speed", "Without a GPU, the CPU and the RAM set it.")?;
            return self.curve.iter().try_for_each(|curve| self.curve(f, curve));
        } else if tiers.vram.experts == experts && self.curve.is_none() {
            return field(f, "Speed", "No expert crosses the link, so the card alone sets it.");
        } else if !self.has_cache {
            return field(
                f,
                "Speed",
                "There is no cache, so the CPU multiplies the experts that are in RAM.",
            );
        }
        field(f, "Link", rate(self.rates.link, "--link"))?;
        let points = self.curve.iter().flatten();
        if tiers.file.experts > 0 || points.clone().any(|point| point.disk_bytes_per_token > 0) {
            field(f, "Disk", rate(self.rates.disk, "--disk"))?;
        }
        if let Some((curve, planned)) =
            self.curve.as_ref().zip(points.clone().find(|it| it.planned))
        {
            let bound = match planned.max_tokens_per_second.zip(planned.limited_by) {
                Some((most, by)) => {
                    format!("At most {most:.1} tokens a second on this trace, by the {by}.")
                }
                None => "No expert of this trace crosses the link.".into(),
            };
            field(f, "Speed", bound)?;
            field(f, "", "These are bounds and not forecasts: the arithmetic takes time too.")?;
            return self.curve(f, curve);
        }
        field(
            f,
            "Speed",
            "How often the cache hits depends on the routing; --trace FILE shows it.",
        )?;
        let Some(token) = &self.token else { return Ok(()) };
        let (bytes, most) = (size(token.bytes), token.link_allows_uncached);
        field(
            f,
            "",
            format!("A token uses {bytes} of experts. With no hit at all, the link allows at most"),
        )?;
        field(
            f,
            "",
            format!("{most:.1} tokens a second; if half of them hit, at most {:.1}.", 2.0 * most),
        )?;
        if tiers.file.experts > 0 {
            let most = token.disk_allows_uncached;
            field(f, "", format!("If all came from the disk, it would allow at most {most:.1}."))?;
        }
        Ok(())
    }

    fn curve(&self, f: &mut fmt::Formatter, curve: &[Point]) -> fmt::Result {
        let bounds = if self.has_card() { "  tokens a second, at most" } else { "" };
        writeln!(f, "\n{:>20}  {:<width$}{bounds}", "cache", "hits", width = CURVE_WIDTH + 7)?;
        for point in curve {
            let (hits, cache) = (percent(point.hits, point.lookups), size(point.cache_bytes));
            let (mark, bar) =
                (if point.planned { "planned" } else { "" }, plot::bar(hits, CURVE_WIDTH));
            write!(f, "{mark:>9}{cache:>11}  {bar}{hits:>6.1}%")?;
            match point.max_tokens_per_second.zip(point.limited_by).filter(|_| self.has_card()) {
                Some((most, by)) => writeln!(f, "{most:>9.1} by the {by}")?,
                None => writeln!(f)?,
            }
        }
        Ok(())
    }
}

fn rate(Rate { bytes_per_second, source }: Rate, flag: &str) -> String {
    let whence = match source {
        Source::Given => String::new(),
        Source::Device => ", the most that the card's slot carries".into(),
        Source::Assumed => format!(", assumed; {flag} sets it"),
    };
    format!("{:.2} GB/s{whence}", bytes_per_second / 1e9)
}
