//! The runner's own table, with the emulated library in the place of a real driver.

use std::env;

use anyhow::{Result, ensure};

use crate::rig::{Rig, set};

/// Whether a run of CUDA's hardware rows with `word` succeeds, and its table.
fn table(rig: &Rig, word: &str) -> Result<(bool, String)> {
    let output = rig.command(env::current_exe()?)?.args(["cuda", "hardware", word]).output()?;
    Ok((output.status.success(), String::from_utf8(output.stdout)?))
}

pub fn counts_skips_and_errors(rig: &mut Rig) -> Result<()> {
    set("HOSTPIN_EMULATED_DEVICE", "0");
    rig.limit_to("pins.register = false")?;
    let (succeeded, rows) = table(rig, "conformance")?;
    ensure!(succeeded && rows.contains("1 passed, 0 failed, 7 skipped"), "{rows}");

    set("HOSTPIN_EMULATED_NAMELESS", "1");
    let (succeeded, rows) = table(rig, "conformance")?;
    ensure!(!succeeded && rows.contains("0 passed, 1 failed, 0 skipped"), "{rows}");
    Ok(())
}
