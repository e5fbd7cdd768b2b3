//! `hostpin run`.

mod arguments;
mod card;
mod child;
pub mod settings;
pub mod watcher;

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::{self, Command},
};

use anyhow::{Context, Result, anyhow, bail};
use expert_memory::Outline;
use hostpin_backends::BackendKind;
use hostpin_llama_settings::{Choice, CommandLine, Mode, choose};

use self::{arguments::Arguments, settings::Flag, watcher::Watcher};
use super::plugin;
use crate::terminal::{self, plain};

/// A pattern that no tensor's name matches. Any override makes llama.cpp load plug-ins.
const NO_TENSOR: &str = "^$=CPU";

#[derive(clap::Args)]
#[command(after_help = "Example: hostpin run -- llama-server -m model.gguf -c 32768")]
pub struct Args {
    /// One of llama.cpp's programs, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Ends this process with the program's status, and so returns only an error.
pub fn run(args: &Args) -> Result<()> {
    let (name, words) = args.command.split_first().context("there is no program to run")?;
    let program = which::which(name).map_err(|_| {
        anyhow!(
            "running {}: there is no such program, or it is not executable. For one that is not on \
             PATH, give its path, as in ./llama-server",
            name.display()
        )
    })?;
    let mut command = Command::new(&program);
    command.args(words).env("GGML_BACKEND_PATH", plugin_path()?);

    let (given, mut watcher) = (Arguments(CommandLine::of_program(words)), None);
    match (!given.runs_no_model()).then(|| flags_for(&program, &given)) {
        Some(Ok(flags)) => {
            supply(&mut command, &program, &flags);
            let started = Watcher::start(&program).context("starting a second hostpin")?;
            command.env("HOSTPIN_RECEIPT", &watcher.insert(started).receipt);
        }
        Some(Err(reason)) => {
            terminal::to_stderr(&format!("hostpin: adding no flags, because {}.", plain(reason)));
        }
        None => {}
    }
    let status = child::run(command);
    if let Some(watcher) = watcher {
        watcher.finish(status.is_ok())?;
    }
    // Windows has statuses of 32 bits.
    process::exit(status.with_context(|| format!("running {}", program.display()))?)
}

/// The best flags that the user has not overruled, or why llama.cpp does best with the user's alone.
fn flags_for(program: &Path, given: &Arguments) -> Result<Vec<Flag>, String> {
    let model = given.model().map(Outline::open).transpose();
    let model = model.map_err(|error| format!("hostpin cannot serve {error}"))?;
    if given.uses_no_gpu() {
        return Err("llama.cpp is told to use no GPU".into());
    }
    let best = for_store(program, given, model.as_ref());
    let is_in_ram = given.keeps_weights_in_ram(model.as_ref());
    let is_placed = is_in_ram || given.places_tensors();
    // With the user's own placement, pins may still help, as the plug-in will tell.
    let mut flags = if is_placed { best.unwrap_or_default() } else { best? };
    flags.retain(|flag| !(is_placed && matches!(flag, Flag::Override(_))));
    flags.extend(is_in_ram.then_some(Flag::Override(NO_TENSOR)));
    flags.retain(|flag| !given.overrules(flag));
    Ok(flags)
}

/// The flags that keep all experts in RAM, for the store. A build without a store gets none. Where a
/// setting rules the store out, llama.cpp's own placement is faster, so they are only a last resort.
fn for_store(
    program: &Path,
    given: &Arguments,
    model: Option<&Outline>,
) -> Result<Vec<Flag>, String> {
    let (command_line, gpus) = (&given.0, card::gpus(program));
    let mut target = match choose(command_line, &gpus) {
        Ok(Choice::Driver(target)) => target,
        Err(reason) if gpus.iter().any(|gpu| !gpu.integrated) => return Err(reason),
        _ => return Ok(Vec::new()),
    };
    if let Some(reason) = command_line.objection_to_plugin() {
        return Err(reason.into());
    }
    let objection = given.objection_to_store();
    match (target.mode, objection) {
        (Mode::Pins, _) if given.lets_llama_fit() => return Ok(Vec::new()),
        (_, Some(reason)) if given.lets_llama_fit() => return Err(reason.into()),
        (Mode::Pins, _) | (_, Some(_)) => target.is_elastic = false,
        (_, None) => {}
    }
    if target.kind == BackendKind::Host {
        return Ok(vec![Flag::Override(settings::EXPERTS_IN_RAM)]);
    }
    match card::measure(command_line, &gpus, &target) {
        Some(card) => Ok(settings::best(card, model, &given.context(model))?),
        None => Ok(Vec::new()),
    }
}

/// Variables reach the servers that a router starts, and do no harm to a program that lacks a flag.
/// Only llama-bench reads none, and it always loads plug-ins.
fn supply(command: &mut Command, program: &Path, flags: &[Flag]) {
    let is_bench = program.file_stem().is_some_and(|name| name == "llama-bench");
    let mut told = String::new();
    for flag in flags {
        let ([name, ..], variable, value) = (flag.names(), flag.variable(), flag.value());
        let only_loads = *flag == Flag::Override(NO_TENSOR);
        if !is_bench {
            command.env(variable, &value);
        } else if !only_loads {
            command.args([name, &value]);
        }
        if !only_loads {
            told += &format!(" {name} {value}");
        }
    }
    if !told.is_empty() {
        terminal::to_stderr(&format!("hostpin: adding{told}"));
    }
}

/// ggml loads one library by `GGML_BACKEND_PATH`.
fn plugin_path() -> Result<PathBuf> {
    let is_ours = |path: &Path| {
        path.file_name().is_some_and(|it| it.to_string_lossy().contains("ggml_hostpin"))
    };
    match env::var_os("GGML_BACKEND_PATH").filter(|path| !path.is_empty()).map(PathBuf::from) {
        Some(other) if !is_ours(&other) => bail!(
            "GGML_BACKEND_PATH names {}, and ggml loads only one library that way. Put that one \
             beside the program, and unset the variable",
            other.display()
        ),
        given => plugin::run().map(|it| it.path).or_else(|missing| given.ok_or(missing)),
    }
}
