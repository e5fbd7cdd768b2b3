//! Telling a model's files by their names and their first bytes.

use std::{collections::BTreeMap, fs, io, path::Path};

use super::{
    limits::MAX_FILES,
    opened::{BOM, Opened},
};
use crate::files::{is_printable, refuse};

pub(super) const SUFFIX: &str = ".safetensors";
pub(super) const INDEX_SUFFIX: &str = ".safetensors.index.json";

pub(super) enum Kind {
    Gguf,
    Safetensors,
    Index,
}

/// Tells a file by its content, since a download cache names files by their hashes.
pub(super) fn kind(file: &Opened) -> io::Result<Kind> {
    let start = file.start()?;
    let text = start.strip_prefix(BOM).unwrap_or(&start).trim_ascii_start();
    Ok(match start.as_slice() {
        [b'G', b'G', b'U', b'F', ..] => Kind::Gguf,
        [_, _, _, _, _, _, _, 0, b'{', ..] => Kind::Safetensors,
        _ if text.starts_with(b"{") => Kind::Index,
        [b'P', b'K', 3, 4, ..] => {
            refuse!("this is a zip archive or a PyTorch checkpoint, not GGUF or safetensors")
        }
        _ => refuse!("this is not a GGUF file, a safetensors file or a safetensors index"),
    })
}

/// The sorted names in `folder`, less hidden ones and any that a message could not show.
pub(super) fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder.join("."))? {
        names.extend(entry?.file_name().into_string());
    }
    names.retain(|name| !name.starts_with('.') && name.chars().all(is_printable));
    names.sort();
    Ok(names)
}

/// The names that end in `suffix`, and of each split model only the first.
pub(super) fn first_shards<'a>(names: &'a [String], suffix: &str) -> Vec<&'a str> {
    let mut models = BTreeMap::new();
    for name in names.iter().filter(|name| name.to_ascii_lowercase().ends_with(suffix)) {
        let key = Split::of(name).map_or((name.as_str(), 0), |it| (it.stem, it.count));
        models.entry(key).or_insert(name.as_str());
    }
    models.into_values().collect()
}

/// A name of the form `STEM-00002-of-00005.EXTENSION`, or the same with underscores.
pub(super) struct Split<'a> {
    /// All that precedes the shard's number.
    pub stem: &'a str,
    digits: usize,
    /// All that follows it.
    tail: &'a str,
    pub count: usize,
}

impl<'a> Split<'a> {
    pub fn of(name: &'a str) -> Option<Self> {
        let (head, tail) = name.split_at(name.rfind("-of-").or_else(|| name.rfind("_of_"))?);
        let (stem, number) = head.split_at(head.rfind(['-', '_'])? + 1);
        let count = tail["-of-".len()..].split_once('.')?.0.parse().ok()?;
        (number.parse::<usize>().ok()? <= count && (1..=MAX_FILES).contains(&count))
            .then_some(Self { stem, digits: number.len(), tail, count })
    }

    /// The name of every shard beside `path`, in order.
    pub fn names(&self, path: &Path) -> Vec<String> {
        let Self { stem, digits, tail, count } = *self;
        let name = |number| format!("{stem}{number:0digits$}{tail}");
        // gpt-oss numbers its shards from zero.
        let first = usize::from(!path.with_file_name(name(0)).exists());
        (first..=count).map(name).collect()
    }
}

pub(super) fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// Whether the name is that of a projector or an importance matrix.
pub(super) fn is_companion(name: &str) -> bool {
    name.contains("mmproj") || name.contains("imatrix")
}
