//! Runs the command as scripts for version 0.1.0 do, on files that that version saved, and checks
//! that it still takes their flags and prints their fields.

use std::{
    collections::BTreeSet,
    env, fs,
    path::{self, Path},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const RUNS: &str = include_str!("../command.txt");

fn main() -> Result<()> {
    let command = env::args_os().nth(1).context("usage: hostpin-released COMMAND")?;
    let (command, folder) = (path::absolute(command)?, tempfile::tempdir()?);
    for file in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("files"))? {
        let file = file?;
        fs::copy(file.path(), folder.path().join(file.file_name()))?;
    }
    let runs: Vec<_> = RUNS.split("\n$ ").skip(1).collect();
    let mut broken = 0;
    for run in &runs {
        let (arguments, promises) = run.split_once('\n').unwrap_or((run, ""));
        if let Err(error) = check(&command, folder.path(), arguments, promises) {
            eprintln!("hostpin {arguments}\n  {error:#}");
            broken += 1;
        }
    }
    ensure!(broken == 0 && !runs.is_empty(), "{broken} of {} released runs broke", runs.len());
    println!("{} released runs still work", runs.len());
    Ok(())
}

fn check(command: &Path, folder: &Path, arguments: &str, promises: &str) -> Result<()> {
    let arguments = arguments.split_whitespace().chain(["--json"]);
    let output = Command::new(command).args(arguments).current_dir(folder).output()?;
    let statuses = promises.lines().find_map(|line| line.strip_prefix("status ")).unwrap_or("0");
    let is_allowed = statuses.split(' ').any(|it| it.parse().ok() == output.status.code());
    ensure!(is_allowed, "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));

    let is_field = |line: &&str| !line.is_empty() && !line.starts_with("status ");
    let mut missing: Vec<_> = promises.lines().filter(is_field).collect();
    if !missing.is_empty() {
        let mut facts = BTreeSet::new();
        describe(&serde_json::from_slice(&output.stdout)?, "", &mut facts);
        missing.retain(|&line| !facts.contains(line));
    }
    ensure!(missing.is_empty(), "it no longer prints {missing:?}");
    Ok(())
}

/// Adds every line of `command.txt` that would be true of `value` at `field`.
fn describe(value: &Value, field: &str, facts: &mut BTreeSet<String>) {
    let kind = match value {
        Value::Null => "any",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(items) => {
            items.iter().for_each(|item| describe(item, &format!("{field}[]"), facts));
            "array"
        }
        Value::Object(members) => {
            let dot = if field.is_empty() { "" } else { "." };
            for (name, member) in members {
                describe(member, &format!("{field}{dot}{name}"), facts);
            }
            "object"
        }
    };
    facts.extend([
        format!("{field}: any"),
        format!("{field}: {kind}"),
        format!("{field} = {value}"),
    ]);
}
