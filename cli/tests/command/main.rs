//! The command as users and scripts see it.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic too")]

mod bad_input;
mod bench;
mod hub;
mod inspect;
mod load;
mod names;
mod plan;
mod plan_agrees;
mod process;
mod real;
mod replay;
#[cfg(unix)]
mod run;
#[cfg(windows)]
mod run_windows;
mod stored;
#[cfg(target_os = "linux")]
mod thread_limit;
mod tools;

use std::{fs, path::Path, process::Command};

use assert_cmd::assert::{Assert, OutputAssertExt};
use expert_memory::{Model, SyntheticModel, Trace};
use serde_json::Value;
use tempfile::TempDir;

const EXPERTS: u64 = 4 * 16;
/// No part is a multiple of 256 bytes, so each is padded in memory.
const LAYERS: [[usize; 2]; 4] = [[9000, 3001], [9000, 3001], [5000, 77], [9000, 3001]];
const EXPERT_BYTES: u64 = 16 * (3 * 12_001 + 5077);
const TOKENS: u64 = 40;
const TOP_K: u64 = 4;

/// A folder in which the command runs, holding `model.safetensors` and `trace.jsonl`.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        let model = SyntheticModel::new(LAYERS.map(Vec::from).into(), 16);
        let model = model.write(folder.path().join("model.safetensors")).unwrap();
        let trace = Trace::synthetic(model.catalog(), TOKENS as usize, TOP_K as usize, 1).unwrap();
        trace.save(folder.path().join("trace.jsonl")).unwrap();
        folder
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path().join(name), contents).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path().join(name)).unwrap()
    }

    fn files(&self) -> usize {
        fs::read_dir(self.path()).unwrap().count()
    }

    /// The command with `args`, split at spaces. Its temporary files go into this folder too.
    fn command(&self, args: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hostpin"));
        command.args(args.split_whitespace()).current_dir(self.path());
        command.env_remove("RUST_LOG").env_remove("CLICOLOR_FORCE");
        command.env("HF_HUB_OFFLINE", "1");
        command.env("TMPDIR", self.path()).env("TMP", self.path());
        command
    }

    fn run(&self, args: &str) -> Assert {
        self.command(args).assert()
    }

    fn json(&self, args: &str) -> Value {
        json(self.command(args).arg("--json"))
    }

    /// Checks the exit status, and returns what was printed on standard error alone.
    fn fails(&self, args: &str, status: i32) -> String {
        stderr(&self.run(args).code(status).stdout(""))
    }

    /// The CRC-32 that the command promises, from the file's own bytes.
    fn crc32(&self, name: &str) -> u32 {
        let (model, file) = (Model::open(self.path().join(name)).unwrap(), self.read(name));
        let mut crc = crc32fast::Hasher::new();
        for expert in model.catalog().experts() {
            for (number, part) in expert.parts.iter().enumerate() {
                let offset = model.location(expert.id, number).unwrap().offset as usize;
                crc.update(&file[offset..][..part.bytes]);
            }
        }
        crc.finalize()
    }
}

fn json(command: &mut Command) -> Value {
    serde_json::from_str(&stdout(&command.assert().success())).unwrap()
}

fn stdout(run: &Assert) -> String {
    String::from_utf8(run.get_output().stdout.clone()).unwrap()
}

fn stderr(run: &Assert) -> String {
    String::from_utf8(run.get_output().stderr.clone()).unwrap()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[track_caller]
fn assert_has(text: &str, pieces: &[&str]) {
    for piece in pieces {
        assert!(text.contains(piece), "{piece:?} is not in:\n{text}");
    }
}
