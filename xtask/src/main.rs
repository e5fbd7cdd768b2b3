//! The one way to run the project's checks.

mod ci;
mod matrix;
mod shell;
mod wine;

use std::{env, process::ExitCode};

const USAGE: &str = "\
Usage: cargo xtask COMMAND

  ci [STEP...]      every check, or the named ones; `.ci/run` installs their tools first
  matrix [WORD...]  every backend on every platform and machine, or the rows with all these words";

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let result = match arguments.split_first().map(|(command, rest)| (command.as_str(), rest)) {
        Some(("ci", steps)) => ci::run(steps),
        Some(("matrix", words)) => matrix::run(words),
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
