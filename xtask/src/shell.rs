//! Folders and child processes.

use std::{
    env,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

/// A check that did not fail.
pub enum Outcome {
    Passed,
    /// It passed, but for these parts, which were skipped.
    PassedExcept(Vec<String>),
    Skipped(String),
}

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

pub fn target() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

pub fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).with_context(|| folder.display().to_string())?;
    entries.map(|entry| Ok(entry?.path())).collect()
}

/// Copies `file` into `folder`, which it makes, and returns the copy's path.
pub fn copy_into(file: &Path, folder: &Path) -> Result<PathBuf> {
    let copy = folder.join(file.file_name().unwrap_or_default());
    fs::create_dir_all(folder).with_context(|| folder.display().to_string())?;
    fs::copy(file, &copy).with_context(|| file.display().to_string())?;
    Ok(copy)
}

/// `program`, to be run in the workspace's root.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(root());
    // `cargo run` describes xtask in these, and build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|it| name.to_string_lossy().starts_with(it))
        {
            command.env_remove(name);
        }
    }
    command
}

/// Cargo with the words of `arguments`.
pub fn cargo(arguments: &str) -> Command {
    let mut cargo = command("cargo");
    cargo.args(arguments.split_whitespace());
    cargo
}

pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot run {}", name(command)))?;
    ensure!(status.success(), "`{}` ended with {status}", name(command));
    Ok(())
}

/// Runs a check.
pub fn check(command: &mut Command) -> Result<Outcome> {
    run(command).map(|()| Outcome::Passed)
}

/// The standard output of a command. Everything it printed is shown only if it fails.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {}", name(command)))?;
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    if !output.status.success() {
        eprintln!("{text}{}", String::from_utf8_lossy(&output.stderr));
    }
    ensure!(output.status.success(), "`{}` ended with {}", name(command), output.status);
    Ok(text)
}

/// Runs a script, and returns the parts that it reported in lines that begin with `skipped: `.
pub fn skipped_parts(script: &mut Command) -> Result<Vec<String>> {
    let log = output(script)?;
    print!("{log}");
    Ok(log.lines().filter_map(|line| line.strip_prefix("skipped: ")).map(Into::into).collect())
}

/// Whether a command exists and succeeds.
pub fn works(command: &mut Command) -> bool {
    command.stdout(Stdio::null()).stderr(Stdio::null()).status().is_ok_and(|it| it.success())
}

/// Why this target cannot be built, if its standard library is not installed.
pub fn lacks_target(triple: &str) -> Option<String> {
    let folder = output(command("rustc").args(["--print", "target-libdir", "--target", triple]));
    let installed = folder.is_ok_and(|folder| Path::new(folder.trim()).exists());
    (!installed).then(|| format!("needs `rustup target add {triple}`"))
}

fn name(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}
