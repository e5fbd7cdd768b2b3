//! Models by their names on the Hugging Face hub: from its local cache, or for a plan only their
//! headers from the hub itself.

mod client;
mod files;
mod remote;

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use expert_memory::Outline;

pub use self::remote::Remote;

const FILE_ENDINGS: [&str; 3] = [".gguf", ".safetensors", ".json"];

/// The outline of a model that is here, or else of one on the hub.
pub fn outline(model: &Path) -> Result<(Outline, Option<Remote>)> {
    let here = resolve(model).and_then(|path| Ok(Outline::open(path)?));
    let name = model.to_str().filter(|_| here.is_err() && !is_offline()).unwrap_or_default();
    let (repository, tag) = split_tag(name);
    // A mistyped file in a folder that is here is not for the hub to see.
    if !is_hub_name(repository) || model.parent().is_some_and(Path::is_dir) {
        return Ok((here?, None));
    }
    let fetched = Remote::fetch(repository, tag).with_context(|| name.to_owned())?;
    Ok((fetched.0, Some(fetched.1)))
}

/// The first file of the model that llama.cpp's `-hf name` and `-hff file` mean, once it has been
/// downloaded.
pub fn in_llama_cache(name: &str, file: Option<&str>) -> Option<PathBuf> {
    let (repository, tag) = split_tag(name);
    let own = env::var_os("LLAMA_CACHE").filter(|it| !it.is_empty());
    let folder = own.map_or_else(cache, PathBuf::from).join(folder_name(repository));
    let commit = fs::read_to_string(folder.join("refs/main")).ok()?;
    let snapshot = folder.join("snapshots").join(commit.trim());
    if let Some(file) = file {
        return Some(snapshot.join(file));
    }
    let names_in = |folder: &Path| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()))
    };
    // The shards of a quantisation have a folder of their own.
    let mut paths = names_in(&snapshot);
    for folder in paths.clone() {
        paths.extend(names_in(&snapshot.join(&folder)).iter().map(|it| format!("{folder}/{it}")));
    }
    Some(snapshot.join(files::gguf(&paths, tag).ok()?.0.first()?))
}

fn split_tag(name: &str) -> (&str, Option<&str>) {
    name.split_once(':').map_or((name, None), |(repository, tag)| (repository, Some(tag)))
}

fn folder_name(repository: &str) -> String {
    format!("models--{}", repository.replace('/', "--"))
}

fn is_offline() -> bool {
    let value = env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
    ["1", "on", "yes", "true"].contains(&value.as_str())
}

/// `model` itself, unless it is no file and has the form `owner/name`.
pub fn resolve(model: &Path) -> Result<PathBuf> {
    let name = model.to_str().filter(|_| model.symlink_metadata().is_err());
    if let Some(name) = name.filter(|name| is_remote(name)) {
        bail!(
            "{name}: there is no such file, and hostpin downloads no weights. For `hostpin plan` the \
             start of the file is enough: `curl -L -r 0-32000000 -o model.gguf.part URL`"
        );
    }
    let Some(name) = name.filter(|name| is_hub_name(name)) else { return Ok(model.into()) };
    let cache = cache();
    let folder = cache.join(folder_name(name));
    if !folder.is_dir() {
        bail!(
            "{name}: there is no such file or folder, and no such model in the Hugging Face cache \
             at {}. To download it: `hf download {name}`",
            cache.display()
        );
    }
    Ok(folder)
}

/// A URL, or `owner/name:Q4_K_M` as llama.cpp takes it.
fn is_remote(text: &str) -> bool {
    text.split_once(':').is_some_and(|(head, _)| head.starts_with("http") || is_hub_name(head))
}

fn is_hub_name(text: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric())
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    text.split_once('/').is_some_and(|(owner, name)| is_word(owner) && is_word(name))
        && !FILE_ENDINGS.iter().any(|ending| text.ends_with(ending))
}

/// Where `huggingface_hub` keeps models.
fn cache() -> PathBuf {
    let places = [
        ("HF_HUB_CACHE", None),
        ("HUGGINGFACE_HUB_CACHE", None),
        ("HF_HOME", Some("hub")),
        ("XDG_CACHE_HOME", Some("huggingface/hub")),
    ];
    let home = env::home_dir().unwrap_or_default();
    let place = |(variable, inside): (&str, Option<&str>)| {
        let root = PathBuf::from(env::var_os(variable).filter(|it| !it.is_empty())?);
        let mut root = root.strip_prefix("~").map_or(root.clone(), |rest| home.join(rest));
        root.extend(inside);
        Some(root)
    };
    places.into_iter().find_map(place).unwrap_or_else(|| home.join(".cache/huggingface/hub"))
}
