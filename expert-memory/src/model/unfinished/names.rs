//! What downloaders call a file until they are done.

use std::path::{Path, PathBuf};

use crate::model::locate::{SUFFIX, file_name, names_in};

/// What is added to a name, in any letter case. Of two that end alike, the longer comes first.
const SUFFIXES: [&str; 22] = [
    ".sync.part",          // the hf-hub crate
    ".part",               // Firefox, Transmission, JDownloader, LM Studio and many scripts
    ".partial",            // rclone, LocalAI
    "-partial",            // Ollama
    ".incomplete",         // huggingface_hub
    ".downloadInProgress", // llama.cpp
    ".crdownload",         // Chrome and Edge
    ".opdownload",         // Opera
    ".download",           // Safari
    ".downloading",        // Baidu Netdisk
    ".!qB",                // qBittorrent
    ".!ut",                // uTorrent
    ".bc!",                // BitComet
    ".bt.xltd",            // Xunlei
    ".xltd",
    ".fdmdownload", // Free Download Manager
    ".dtapart",     // DownThemAll
    ".filepart",    // WinSCP
    ".lftp",
    "_.gstmp", // gsutil and gcloud
    ".tmp",    // Jan and many scripts
    ".temp",
];
/// What LM Studio puts before a name, beside its suffix.
const LM_STUDIO_PREFIX: &str = "downloading_";
/// What GPT4All puts before a name, with no suffix.
const GPT4ALL_PREFIX: &str = "incomplete-";
/// The folder, beside the finished files, that ModelScope downloads into.
const MODELSCOPE_FOLDER: &str = "._____temp";

/// `name` without a downloader's suffix, if it has one.
pub(in crate::model) fn without_suffix(name: &str) -> Option<&str> {
    SUFFIXES.iter().find_map(|suffix| {
        let (stem, end) = name.split_at_checked(name.len().checked_sub(suffix.len())?)?;
        (end.eq_ignore_ascii_case(suffix) && !stem.is_empty()).then_some(stem)
    })
}

/// Where the file at `path` is once its download is over, as far as names tell.
pub(in crate::model) fn final_path(path: &Path) -> PathBuf {
    let (name, folder) = (file_name(path), path.parent().unwrap_or(path));
    // Safari's `NAME.download` is a folder that holds NAME.
    if file_name(folder) == MODELSCOPE_FOLDER || without_suffix(file_name(folder)) == Some(name) {
        return folder.with_file_name(name);
    }
    let Some(stem) = without_suffix(name) else {
        return name.strip_prefix(GPT4ALL_PREFIX).map_or(path.into(), |it| path.with_file_name(it));
    };
    let stem = stem.strip_prefix(LM_STUDIO_PREFIX).unwrap_or(stem);
    // rclone puts a hash before its suffix.
    let is_hash = |step: &str| step.bytes().all(|it| it.is_ascii_hexdigit());
    let stem = match stem.rsplit_once('.') {
        Some((model, step)) if is_hash(step) && has_model_extension(model) => model,
        _ => stem,
    };
    // Firefox puts a random step into the name, and keeps the final name with an empty file.
    let steps = Vec::from_iter(stem.split('.'));
    let without = |at| path.with_file_name([&steps[..at], &steps[at + 1..]].concat().join("."));
    let kept = (1..steps.len() - 1).map(without).find(|it| is_placeholder(it));
    kept.unwrap_or_else(|| path.with_file_name(stem))
}

/// The files of `folder`, with those that are in a downloader's own folder inside it.
pub(in crate::model) fn files_for(folder: &Path) -> Vec<PathBuf> {
    let inside = |folder: PathBuf| {
        names_in(&folder).unwrap_or_default().into_iter().map(move |name| folder.join(name))
    };
    let unbundled = |path: PathBuf| {
        let inner = without_suffix(file_name(&path)).map(|name| path.join(name));
        inner.filter(|it| it.is_file()).unwrap_or(path)
    };
    inside(folder.into()).map(unbundled).chain(inside(folder.join(MODELSCOPE_FOLDER))).collect()
}

/// Whether this is the empty file with which Firefox keeps the final name.
pub(super) fn is_placeholder(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| it.is_file() && it.len() == 0)
}

fn has_model_extension(name: &str) -> bool {
    [".gguf", SUFFIX].iter().any(|it| name.to_ascii_lowercase().ends_with(it))
}
