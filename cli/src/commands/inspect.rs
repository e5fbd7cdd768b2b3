//! `hostpin inspect`.

use std::{collections::BTreeMap, fmt, path::PathBuf};

use anyhow::Result;
use expert_memory::{Expert, Format, Model, Part};
use serde::Serialize;

use crate::terminal::{count, field, size};

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF or safetensors file, any shard, an index, or a folder that holds one model
    model: PathBuf,
}

#[derive(Serialize)]
pub struct Inspected {
    format: Format,
    files: Vec<String>,
    layers: usize,
    experts: usize,
    expert_bytes: u64,
    size_classes: Vec<SizeClass>,
}

/// The experts of one size.
#[derive(Serialize)]
struct SizeClass {
    bytes: usize,
    experts: usize,
    layers: Vec<u32>,
    /// Those of the first of them.
    parts: Vec<Part>,
}

pub fn run(args: &Args) -> Result<Inspected> {
    Ok(Inspected::new(&Model::open(&args.model)?))
}

impl Inspected {
    pub fn new(model: &Model) -> Self {
        let catalog = model.catalog();
        let mut classes = BTreeMap::<usize, Vec<&Expert>>::new();
        for expert in catalog.experts() {
            classes.entry(expert.bytes()).or_default().push(expert);
        }
        let class = |(bytes, experts): (usize, Vec<&Expert>)| {
            let mut layers: Vec<_> = experts.iter().map(|expert| expert.id.layer).collect();
            layers.dedup();
            SizeClass { bytes, experts: experts.len(), layers, parts: experts[0].parts.clone() }
        };
        Self {
            format: model.format(),
            files: model.files().map(|file| file.display().to_string()).collect(),
            layers: catalog.layers().len(),
            experts: catalog.experts().len(),
            expert_bytes: catalog.bytes(),
            size_classes: classes.into_iter().map(class).collect(),
        }
    }

    pub fn headline(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let files = count(self.files.len(), "file");
        field(f, "Model", format!("{} ({}, {files})", self.files[0], self.format))?;
        let (layers, bytes) = (count(self.layers, "layer"), size(self.expert_bytes));
        field(f, "Experts", format!("{} in {layers}, {bytes}", self.experts))
    }
}

impl fmt::Display for Inspected {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.headline(f)?;
        for SizeClass { bytes, experts, layers, parts } in &self.size_classes {
            writeln!(f)?;
            let experts = count(*experts, "expert");
            field(f, "Class", format!("{experts} of {} ({bytes} bytes)", size(*bytes)))?;
            field(f, "Layers", ranges(layers))?;
            for (number, Part { name, dtype, shape, bytes, .. }) in parts.iter().enumerate() {
                let label = if number == 0 { "Parts" } else { "" };
                field(f, label, format!("{name}: {dtype} {shape:?}, {}", size(*bytes)))?;
            }
        }
        Ok(())
    }
}

/// Ascending numbers as `0-3, 5, 8-9`.
fn ranges(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|a, b| b - a == 1).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(", ")
}
