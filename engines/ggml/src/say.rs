//! What the user is told. It goes to standard error, because llama.cpp hides ggml's own log.

use std::{
    fmt::Display,
    io::{self, Write},
};

use bytesize::ByteSize;
use expert_memory::{Report, WarningKind};

/// How the experts reached pinned memory.
#[derive(Clone, Copy)]
pub enum PinMethod {
    InPlace,
    Copied,
    Allocated,
}

pub fn aside(reason: &dyn Display) {
    line(format_args!("standing aside, because {reason}."));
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
    for it in &report.warnings {
        let remedy = match it.kind {
            WarningKind::RouteChanged => "Only loading is slower.",
            WarningKind::OnFile => {
                "Free some RAM, raise HOSTPIN_RAM_BUDGET, or keep more experts in VRAM."
            }
            _ => &it.remedy,
        };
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
