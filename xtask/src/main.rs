//! The one way to run the project's checks.

mod bench;
mod ci;
mod kernels;
mod matrix;
mod shell;
mod wine;

use std::{env, process::ExitCode};

const USAGE: &str = "\
Usage: cargo xtask COMMAND

  bench             pack the benchmark for a GPU machine; `bench chart RESULTS` draws what it wrote
  ci [STEP...]      every check, or the named ones; `.ci/run` installs their tools first
  matrix [WORD...]  every backend on every platform and machine, or the rows with all these words";

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let result = match arguments.split_first().map(|(command, rest)| (command.as_str(), rest)) {
        Some(("bench", arguments)) => bench::run(arguments),
        Some(("ci", steps)) => ci::run(steps),
        Some(("matrix", words)) => matrix::run(words).map(drop),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    result.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
