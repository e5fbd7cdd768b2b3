//! The folders that Hugging Face's tools and llama.cpp's `-hf` download into.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::{
    locate::{file_name, is_companion, names_in},
    opened::Opened,
    unfinished::without_suffix,
};
use crate::{
    Result,
    files::{At, fault, is_printable},
};

/// Where `hf download --local-dir` keeps what is under way.
const LOCAL_DOWNLOADS: &str = ".cache/huggingface/download";

/// For a cache's `models--` folder, its snapshot of the main branch or its only one. Any other
/// path is returned as it is, and so is a cache's folder whose first files are still arriving.
pub(super) fn snapshot(path: &Path) -> Result<PathBuf> {
    if !is_repository(path) {
        return Ok(path.into());
    }
    let snapshots = path.join("snapshots");
    let names = if snapshots.is_dir() { names_in(&snapshots).at(&snapshots)? } else { Vec::new() };
    let main = Some(path.join("refs/main")).filter(|it| it.is_file());
    let main = main.and_then(|it| fs::read_to_string(it).ok()).unwrap_or_default();
    match (names.iter().find(|name| *name == main.trim()), &names[..]) {
        (Some(name), _) | (None, [name]) => Ok(only_quantisation(snapshots.join(name))),
        (None, []) if !downloads(path).is_empty() => Ok(path.into()),
        (None, []) => Err(fault!("nothing of this model has been downloaded yet")).at(path),
        _ => {
            let names = names.join(", ");
            Err(fault!("none of these is of the main branch; name one: {names}")).at(&snapshots)
        }
    }
}

fn is_repository(path: &Path) -> bool {
    let has = |name| path.join(name).is_dir();
    let is_named = file_name(path).starts_with("models--");
    (has("snapshots") && is_named)
        || (has("blobs") && (is_named || has("snapshots") || has("refs")))
}

/// Repositories of GGUF files have a folder for each quantisation, of which people download one.
fn only_quantisation(snapshot: PathBuf) -> PathBuf {
    let has_weights = |folder: &Path, endings: &[&str]| {
        let names = names_in(folder).unwrap_or_default();
        let mut models = names.iter().filter(|name| !is_companion(name));
        models.any(|name| endings.iter().any(|it| name.contains(it)))
    };
    let mut folders = files_in(&snapshot).filter(|it| has_weights(it, &[".gguf"]));
    match (folders.next(), folders.next()) {
        (Some(only), None) if !has_weights(&snapshot, &[".gguf", ".safetensors"]) => only,
        _ => snapshot.clone(),
    }
}

fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
    names_in(folder).unwrap_or_default().into_iter().map(|name| folder.join(name))
}

/// The files that are on their way to `folder`, which are named by their hashes.
pub(super) fn downloads(folder: &Path) -> Vec<PathBuf> {
    let folder = folder.canonicalize().unwrap_or_default();
    let mut files = Vec::new();
    if is_repository(&folder) {
        files.extend(in_cache(&folder));
    }
    // The folder may be that of one quantisation.
    for root in folder.ancestors().take(3) {
        if let Some(repository) = root.parent().filter(|_| file_name(root) == "snapshots") {
            files.extend(in_cache(repository));
        }
        let inside = folder.strip_prefix(root).unwrap_or(root);
        files.extend(in_local_folder(&root.join(LOCAL_DOWNLOADS).join(inside), &folder));
    }
    files
}

fn in_cache(repository: &Path) -> Vec<PathBuf> {
    let blobs = repository.join("blobs");
    let mut files = longest_attempts(&blobs, |hash| blobs.join(hash).exists());
    // llama.cpp links a model's shards into the snapshot only when the last has arrived.
    if files.iter().any(|it| file_name(it).ends_with(".downloadInProgress")) {
        let mut linked = BTreeSet::new();
        let snapshots = repository.join("snapshots");
        let mut level = Vec::from_iter(files_in(&snapshots));
        for _ in 0..3 {
            level = level.iter().flat_map(|it| files_in(it)).collect();
            linked.extend(level.iter().filter_map(|it| it.canonicalize().ok()));
        }
        let is_unlinked = |it: &PathBuf| it.canonicalize().is_ok_and(|it| !linked.contains(&it));
        files
            .extend(files_in(&blobs).filter(|it| !file_name(it).contains('.')).filter(is_unlinked));
    }
    files
}

/// `NAME.metadata` in `place` has the hash of `folder`'s finished file NAME on its second line.
fn in_local_folder(place: &Path, folder: &Path) -> Vec<PathBuf> {
    let hash_of_finished = |record: PathBuf| {
        file_name(&record).strip_suffix(".metadata").filter(|it| folder.join(it).exists())?;
        let text = Opened::new(&record).ok()?.text().ok()?;
        Some(String::from_utf8_lossy(&text).lines().nth(1)?.trim().to_owned())
    };
    let finished = BTreeSet::from_iter(files_in(place).filter_map(hash_of_finished));
    longest_attempts(place, |hash| finished.contains(hash))
}

/// Each attempt that is killed leaves a file. Of those for one hash, this gives the longest.
fn longest_attempts(place: &Path, is_finished: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let mut attempts = Vec::from_iter(files_in(place));
    attempts.sort_by_cached_key(|it| it.metadata().map_or(0, |it| it.len()));
    let by_hash = attempts.iter().filter_map(|it| Some((hash_of(it)?, it.clone())));
    let longest = BTreeMap::from_iter(by_hash.filter(|(hash, _)| !is_finished(hash)));
    longest.into_values().collect()
}

/// Whether two files are attempts to download the same content.
pub(super) fn is_same_download(one: &Path, other: &Path) -> bool {
    one.file_name() == other.file_name()
        || hash_of(one).is_some_and(|it| hash_of(other) == Some(it))
}

/// A cache's download is `HASH[.ATTEMPT].SUFFIX`. In a local folder another step comes before that.
fn hash_of(download: &Path) -> Option<&str> {
    let mut steps = without_suffix(file_name(download))?.split('.');
    let first = steps.next()?;
    let is_in_cache = download.parent().is_some_and(|it| file_name(it) == "blobs");
    Some(if is_in_cache { first } else { steps.next().unwrap_or(first) })
}

/// The folder that one of the [`downloads`] is on its way to.
pub(super) fn destination(download: &Path) -> Option<PathBuf> {
    let place = download.canonicalize().ok()?.parent()?.to_owned();
    if file_name(&place) == "blobs" {
        return snapshot(place.parent().filter(|it| is_repository(it))?).ok();
    }
    let downloads = place.ancestors().find(|it| it.ends_with(LOCAL_DOWNLOADS))?;
    Some(downloads.ancestors().nth(3)?.join(place.strip_prefix(downloads).ok()?))
}

/// Where one of the [`downloads`] is to be, if the downloader has kept the repository's listing.
pub(super) fn final_path(download: &Path) -> Option<PathBuf> {
    let download = download.canonicalize().ok()?;
    let hash = hash_of(&download)?;
    let local = download.ancestors().find(|it| it.ends_with(LOCAL_DOWNLOADS));
    let home = local.or(download.parent())?.parent()?;
    files_in(&home.join("trees")).find_map(|listing| {
        let tree: Value = serde_json::from_slice(&Opened::new(&listing).ok()?.text().ok()?).ok()?;
        let (name, _) = tree["files"].as_object()?.iter().find(|it| it.1["lfs_sha256"] == hash)?;
        let root = match local {
            Some(_) => home.ancestors().nth(2)?.to_owned(),
            None => home.join("snapshots").join(listing.file_stem()?),
        };
        name.chars().all(is_printable).then(|| root.join(name))
    })
}
