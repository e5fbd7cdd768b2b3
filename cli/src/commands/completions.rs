//! `hostpin completions`.

use std::fmt;

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;
use serde::Serialize;

#[derive(clap::Args)]
pub struct Args {
    /// The shell to write the script for
    #[arg(ignore_case = true)]
    shell: Shell,
}

#[derive(Serialize)]
pub struct Completions {
    script: String,
}

pub fn run(args: &Args) -> Result<Completions> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::Cli::command(), "hostpin", &mut script);
    Ok(Completions { script: String::from_utf8(script)? })
}

impl fmt::Display for Completions {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.script)
    }
}
