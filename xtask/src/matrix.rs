//! Builds the matrix runner and gives it the tools that are here, then adds the rows that need
//! a compiler.

use std::{
    env::consts::{DLL_PREFIX, DLL_SUFFIX, EXE_SUFFIX, OS},
    fs,
    io::{BufRead, BufReader},
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Result, ensure};

use crate::{
    shell::{self, cargo, command, lacks_target, output, target},
    wine,
};

/// More than the matrix needs, but with the features of `cargo test`, so nothing is built twice.
pub const BUILD: &str = "build --workspace --bins --lib --tests";
pub const AMD_RUNTIME: &str = "/usr/lib/x86_64-linux-gnu/libamdhip64.so.5";
const MSVC: &str = "x86_64-pc-windows-msvc";
const FEATURES: [&str; 3] = ["cuda", "hip", "level-zero"];

/// The runner's options for vendors' real software, and where `.ci/install` puts it.
const REAL: [(&str, &str); 5] = [
    ("--new-loader", "tools/level-zero/lib/libze_loader.so.1"),
    ("--old-loader", "/usr/lib/x86_64-linux-gnu/libze_loader.so.1"),
    ("--amd-runtime", AMD_RUNTIME),
    ("--cuda-stub", "tools/cuda-stub/targets/x86_64-linux/lib/stubs/libcuda.so"),
    ("--command", "debug/hostpin"),
];

#[derive(Default)]
struct Table<'a> {
    words: &'a [String],
    passed: usize,
    failed: usize,
    skipped: Vec<String>,
}

/// Returns the rows that were skipped.
pub fn run(words: &[String]) -> Result<Vec<String>> {
    let mut table = Table { words, ..Table::default() };
    shell::run(&mut cargo(BUILD))?;
    let mut runner = command(pack()?);
    for (option, path) in REAL.map(|(option, path)| (option, target().join(path))) {
        if path.exists() {
            runner.arg(option).arg(path);
        }
    }
    let no_wine = wine::missing();
    if no_wine.is_none() && !words.iter().any(|word| word == OS) {
        shell::run(&mut cargo(&format!("{BUILD} --target {}", wine::TARGET)))?;
        wine::prepare()?;
        let exe = target().join(wine::TARGET).join("debug/hostpin-matrix.exe");
        wine::inside(&mut runner).arg("--wine").arg(exe);
    }
    table.copy_rows(runner.arg("--no-total").args(words))?;

    table.row(["all", "wine", "the workspace's tests"], "emulated", no_wine, || {
        wine::prepare()?;
        let tests = format!("test --workspace --tests --no-fail-fast --target {}", wine::TARGET);
        output(wine::inside(&mut cargo(&tests)))
    });
    table.row(["all", "msvc", "clippy"], "build", lacks_target(MSVC), || {
        output(&mut cargo(&format!(
            "clippy --workspace --all-targets --target {MSVC} -- -D warnings"
        )))
    });
    for bits in 0..1 << FEATURES.len() {
        let chosen = FEATURES.iter().enumerate().filter(|(bit, _)| bits >> bit & 1 == 1);
        let features = chosen.map(|(_, name)| *name).collect::<Vec<_>>().join(",");
        table.row(["all", OS, &format!("features [{features}]")], "build", None, || {
            let mut clippy = cargo("clippy --package hostpin-backends --package hostpin");
            clippy.args(["--no-default-features", "--features", &features]);
            output(clippy.args(["--", "-D", "warnings"]))
        });
    }
    let (passed, failed, skipped) = (table.passed, table.failed, table.skipped.len());
    println!("\nmatrix: {passed} passed, {failed} failed, {skipped} skipped");
    ensure!(passed + failed + skipped > 0, "no row has all of {words:?}");
    ensure!(failed == 0, "a row of the matrix failed");
    Ok(table.skipped)
}

/// Puts the runner and its library in a folder that can be copied to a machine with no Rust.
fn pack() -> Result<PathBuf> {
    let folder = target().join("matrix");
    fs::create_dir_all(&folder)?;
    let runner = format!("hostpin-matrix{EXE_SUFFIX}");
    for file in [&runner, &format!("{DLL_PREFIX}hostpin_emulated{DLL_SUFFIX}")] {
        fs::copy(target().join("debug").join(file), folder.join(file))?;
    }
    Ok(folder.join(runner))
}

impl Table<'_> {
    fn copy_rows(&mut self, runner: &mut Command) -> Result<()> {
        let mut child = runner.stdout(Stdio::piped()).spawn()?;
        for line in child.stdout.take().map(BufReader::new).into_iter().flat_map(BufRead::lines) {
            self.print(&line?);
        }
        let status = child.wait()?;
        ensure!(status.success() || self.failed > 0, "the runner ended with {status}");
        Ok(())
    }

    fn row(
        &mut self,
        names: [&str; 3],
        evidence: &str,
        missing: Option<String>,
        check: impl FnOnce() -> Result<String>,
    ) {
        let [backend, platform, case] = names;
        let row = format!("{backend:<12}{platform:<10}{case:<36}");
        if self.words.iter().all(|word| row.contains(word)) {
            self.print(&match missing {
                Some(reason) => format!("{row}skipped: {reason}"),
                None => match check() {
                    Ok(_) => format!("{row}pass ({evidence})"),
                    Err(error) => format!("{row}FAIL: {error:#}"),
                },
            });
        }
    }

    fn print(&mut self, row: &str) {
        println!("{row}");
        let result = row.get(12 + 10 + 36..).unwrap_or_default();
        self.passed += usize::from(result.starts_with("pass"));
        self.failed += usize::from(result.starts_with("FAIL"));
        self.skipped.extend(result.starts_with("skipped").then(|| row.into()));
    }
}
