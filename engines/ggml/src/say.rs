//! What the user is told. It goes to standard error, because llama.cpp hides ggml's own log.

use std::{
    fmt::Display,
    io::{self, Write},
    time::Duration,
};

use anyhow::anyhow;
use bytesize::ByteSize;
use expert_memory::{Report, Store, Waits, Warning, ggml};

use crate::catch_panic;

/// How the experts reached pinned memory.
#[derive(Clone, Copy)]
pub enum PinMethod {
    InPlace,
    Copied,
    Allocated,
}

/// How a cache has followed the contexts' use of their VRAM.
#[derive(Clone, Copy)]
pub struct Paging {
    pub smallest: u64,
    pub last: u64,
    pub time: Duration,
}

pub fn aside(reason: &dyn Display) {
    line(format_args!("standing aside, because {reason}."));
}

pub fn only_pins(reason: &dyn Display) {
    line(format_args!("pinning without the store, because {reason}."));
}

pub fn not_elastic(reason: &dyn Display) {
    line(format_args!("contexts keep the VRAM that they do not use, because {reason}."));
}

pub fn borrowed(bytes: u64, buffer: &str) {
    line(format_args!("the cache also has what is unused of a {buffer} of {}", size(bytes)));
}

/// Runs `work`, whose failure llama.cpp will be told of.
pub fn if_failed<T>(work: impl FnOnce() -> anyhow::Result<T>) -> Option<T> {
    let outcome = catch_panic(work).unwrap_or_else(|| Err(anyhow!("the plug-in has a fault")));
    let tell =
        |cause| line(format_args!("error: {cause:#}. HOSTPIN_MODE=pins runs without the store."));
    outcome.map_err(tell).ok()
}

pub fn warning(message: impl Display) {
    line(format_args!("warning: {message}"));
}

pub fn failure(error: &dyn Display) {
    warning(format_args!(
        "{error}, so some experts are not pinned. `hostpin probe` tests the driver."
    ));
}

/// One line of what was pinned, and one for each downgrade.
pub fn report(report: &Report, method: PinMethod, device: &str) {
    let (pinned, all) = (size(report.tiers.pinned.bytes), size(report.expert_bytes));
    let seconds = report.seconds;
    let how = match method {
        PinMethod::InPlace => format!("in place, in {seconds:.2} s"),
        PinMethod::Copied => format!("by copying, in {seconds:.2} s"),
        PinMethod::Allocated => "before they were read".into(),
    };
    line(format_args!("pinned {pinned} of {all} of experts for {device}, {how}"));
    report.warnings.iter().for_each(downgrade);
}

/// One line of where a store has put the experts, and one for each downgrade.
pub fn placement(report: &Report, bytes: u64, device: &str) {
    let tiers = &report.tiers;
    let places = [
        (tiers.pageable.bytes + tiers.locked.bytes, "in ordinary RAM"),
        (tiers.file.bytes, "on disk"),
    ];
    let slow = places.iter().filter(|(bytes, _)| *bytes > 0);
    let slow = String::from_iter(slow.map(|&(bytes, place)| format!(", {} {place}", size(bytes))));
    let [all, vram, pinned] = [bytes, tiers.vram.bytes, tiers.pinned.bytes].map(size);
    let seconds = report.seconds;
    line(format_args!(
        "serving {all} of experts on {device}: {vram} in VRAM, {pinned} pinned{slow}, in {seconds:.2} s"
    ));
    report.warnings.iter().for_each(downgrade);
}

/// How a store has done. Prompts make no lookups.
pub fn summary(store: &Store, paging: Option<Paging>) {
    let (stats, Waits { link_seconds, stager_seconds, disk_seconds, .. }) =
        (store.stats(), store.waits());
    let (hits, lookups) = (100.0 * stats.hits as f64 / stats.lookups.max(1) as f64, stats.lookups);
    let paging = paging.map_or_else(String::new, |Paging { smallest, last, time }| {
        let (smallest, last, seconds) = (size(smallest), size(last), time.as_secs_f64());
        format!(". The cache had {smallest} at the least and {last} at the end, and took {seconds:.2} s to change")
    });
    line(format_args!(
        "{hits:.1}% hits, of {lookups} lookups while decoding; they waited {link_seconds:.2} s for PCIe. \
         In all, {} went to VRAM, after {stager_seconds:.2} s of copying and {disk_seconds:.2} s on disk{paging}",
        size(stats.uploaded_bytes)
    ));
}

pub fn downgrade(it: &Warning) {
    if let Some(remedy) = ggml::remedy(it) {
        warning(format_args!("{} {remedy}", it.message));
    }
}

pub fn size(bytes: u64) -> String {
    format!("{:.2}", ByteSize(bytes).display().iec())
}

/// In one write, which llama.cpp's logging thread cannot split. A closed stream is no reason to
/// stop a model.
fn line(text: impl Display) {
    let _ = io::stderr().write_all(format!("hostpin: {text}\n").as_bytes());
}
