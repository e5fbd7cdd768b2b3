//! `hostpin synthesize`.

use std::{
    fmt,
    path::{self, PathBuf},
};

use anyhow::{Result, bail, ensure};
use clap::builder::RangedU64ValueParser;
use expert_memory::{Model, SyntheticModel, Trace};
use serde::Serialize;

use super::inspect::Inspected;
use crate::{
    flags::positive_size,
    scratch::{self, ScratchModel},
    terminal::field,
};

/// Above this, a model has more experts than the readers take.
const MAX_BYTES: u64 = 256 << 30;

#[derive(clap::Args)]
pub struct Args {
    /// The safetensors file to write
    model: PathBuf,
    /// The bytes of all experts, rounded up to the same number in each of 48 layers
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = model_size)]
    size: u64,
    /// Write a routing trace too, as JSON Lines, gzipped if the name ends in .gz
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The trace's length
    #[arg(long, value_name = "N", default_value_t = 256, requires = "trace")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::from(1..=100_000))]
    tokens: usize,
    /// The experts that a token is routed to in each layer
    #[arg(long, value_name = "K", default_value_t = 10, requires = "trace")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::from(1..=32))]
    top_k: usize,
    /// The same seed gives the same files
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Replace files that exist
    #[arg(long)]
    force: bool,
}

#[derive(Serialize)]
pub struct Synthesized {
    #[serde(flatten)]
    model: Inspected,
    trace: Option<String>,
}

pub fn model_size(text: &str) -> Result<u64> {
    let bytes = positive_size(text)?;
    ensure!(bytes <= MAX_BYTES, "it must be at most 256 GiB");
    Ok(bytes)
}

pub fn run(args: &Args) -> Result<Synthesized> {
    if args.model.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf")) {
        bail!(
            "{}: only safetensors can be written, so end the name in .safetensors",
            args.model.display()
        );
    }
    for path in [&args.model].into_iter().chain(&args.trace) {
        scratch::folder_for(path)?;
        ensure!(args.force || !path.exists(), "{}: it exists; --force replaces it", path.display());
    }
    if let Some(trace) = &args.trace
        && path::absolute(trace)? == path::absolute(&args.model)?
    {
        bail!("{}: the model and the trace need a file each", trace.display());
    }
    let model = SyntheticModel::iq2_xs(args.size).seed(args.seed);
    ScratchModel::write(model, scratch::folder_for(&args.model)?)?.keep(&args.model)?;
    let model = Model::open(&args.model)?;
    if let Some(path) = &args.trace {
        Trace::synthetic(model.catalog(), args.tokens, args.top_k, args.seed)?.save(path)?;
    }
    let trace = args.trace.as_ref().map(|path| path.display().to_string());
    Ok(Synthesized { model: Inspected::new(&model), trace })
}

impl fmt::Display for Synthesized {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.model.headline(f)?;
        if let Some(trace) = &self.trace {
            field(f, "Trace", trace)?;
        }
        Ok(())
    }
}
