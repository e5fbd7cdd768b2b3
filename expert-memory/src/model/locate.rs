//! From the path that a user gives to the files of a model.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use super::{MAX_FILES, shard::Shard};
use crate::{
    Result,
    files::{At, is_printable, refuse},
};

pub(super) const INDEX_SUFFIX: &str = ".safetensors.index.json";

pub(super) enum Kind {
    Gguf,
    Safetensors,
    Index,
}

/// Tells a file by its content, since a download cache names files by their hashes.
pub(super) fn kind(file: &Shard) -> io::Result<Kind> {
    let start = file.start()?;
    let text = start.strip_prefix(super::safetensors::BOM).unwrap_or(&start).trim_ascii_start();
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

/// The file to start from: `path` itself, or one of the one model in that folder.
pub(super) fn entry(path: &Path) -> Result<PathBuf> {
    if !path.is_dir() {
        return Ok(path.into());
    }
    names_in(path).and_then(|names| Ok(path.join(choose(&names)?))).at(path)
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

fn choose(names: &[String]) -> io::Result<&str> {
    let ending = |suffix: &str| {
        // Each split model once, by its first shard.
        let mut models = BTreeMap::new();
        for name in names.iter().filter(|name| name.to_ascii_lowercase().ends_with(suffix)) {
            let key = Split::of(name).map_or((name.as_str(), 0), |it| (it.stem, it.count));
            models.entry(key).or_insert(name.as_str());
        }
        models.into_values().collect::<Vec<_>>()
    };
    // Repositories keep adapters and second copies beside the one that transformers loads.
    let standard = ["model.safetensors", "model.safetensors.index.json"];
    let mut models = match standard.into_iter().find(|it| names.iter().any(|name| name == it)) {
        Some(name) => vec![name],
        None => ending(INDEX_SUFFIX),
    };
    if models.is_empty() {
        models = ending(".safetensors");
    }
    let is_companion = |name: &str| {
        name.contains("mmproj") || name.starts_with("imatrix") || name.ends_with(".imatrix.gguf")
    };
    models.extend(ending(".gguf").into_iter().filter(|name| !is_companion(name)));

    let unfinished = [".part", ".partial", ".incomplete", ".crdownload", ".downloadInProgress"];
    match models.as_slice() {
        [name] => Ok(name),
        [] => match names.iter().find(|name| unfinished.iter().any(|it| name.ends_with(it))) {
            Some(name) => refuse!("this folder holds only a partial download, {name}"),
            None => refuse!("this folder holds no GGUF or safetensors model"),
        },
        _ => refuse!("this folder holds {} models; name one: {}", models.len(), models.join(", ")),
    }
}

/// A name of the form `STEM-00002-of-00005.EXTENSION`.
pub(super) struct Split<'a> {
    stem: &'a str,
    digits: usize,
    /// All that follows `-of-`.
    tail: &'a str,
    pub count: usize,
}

impl<'a> Split<'a> {
    pub fn of(name: &'a str) -> Option<Self> {
        let (head, tail) = name.rsplit_once("-of-")?;
        let (stem, number) = head.rsplit_once('-')?;
        let count = tail.split_once('.')?.0.parse().ok()?;
        (number.parse::<usize>().ok()? <= count && (1..=MAX_FILES).contains(&count))
            .then_some(Self { stem, digits: number.len(), tail, count })
    }

    /// Opens every shard in the folder of `path`, in order.
    pub fn open_all(&self, path: &Path) -> Result<Vec<Shard>> {
        let Self { stem, digits, tail, count } = *self;
        let path = |number| path.with_file_name(format!("{stem}-{number:0digits$}-of-{tail}"));
        // gpt-oss numbers its shards from zero.
        let numbers = usize::from(!path(0).exists())..count + 1;
        numbers.clone().map(|number| Shard::open_one_of(numbers.len(), &path(number))).collect()
    }
}

pub(super) fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}
