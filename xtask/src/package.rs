//! Makes the wheel and the archives, and has each used as someone without Rust would use it.

use std::path::Path;

use anyhow::Result;

use crate::{
    dist::{self, LINUX, Profile, WINDOWS},
    shell::{command, root, skipped_parts, target},
    wine,
};

/// Returns the parts that were skipped.
pub fn run(profile: Profile) -> Result<Vec<String>> {
    let mut skipped = check(".ci/package-archive", &dist::archive(&LINUX, profile)?)?;
    skipped.extend(check(".ci/package-wheel", &dist::wheel(profile)?)?);
    if let Some(reason) = wine::missing() {
        println!("skipped: the Windows archive: {reason}");
        skipped.push(format!("the Windows archive: {reason}"));
    } else {
        let archive = dist::archive(&WINDOWS, profile)?;
        wine::prepare()?;
        skipped.extend(check(".ci/package-archive", &archive)?);
    }
    Ok(skipped)
}

fn check(script: &str, file: &Path) -> Result<Vec<String>> {
    let mut script = command(root().join(script));
    script.arg(file).env("HOSTPIN_TEST_LLAMA", target().join("tools/llama"));
    skipped_parts(wine::inside(&mut script))
}
