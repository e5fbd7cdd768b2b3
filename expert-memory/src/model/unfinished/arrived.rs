//! Finds the files of a download, whatever they are called so far.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use super::names::{files_for, final_path, is_placeholder};
use crate::{
    Result,
    files::{At, fault},
    model::{
        checkpoint::Format,
        hub,
        locate::{self, INDEX_SUFFIX, Kind, SUFFIX, Split, file_name},
        opened::Opened,
        safetensors::Index,
    },
};

pub(super) struct Arrived {
    pub format: Format,
    /// Where the model is to be.
    pub folder: PathBuf,
    pub index: Option<Index>,
    /// Files of the model. Any may be too short for its header.
    pub named: Vec<PathBuf>,
    /// Files that only their content can place, and that may be another model's.
    pub nameless: Vec<PathBuf>,
}

impl Arrived {
    pub fn has_unfinished_name(&self) -> bool {
        self.files().any(|file| final_path(file) != *file)
    }

    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.named.iter().chain(&self.nameless)
    }

    /// Where the shard at `position` is to be, as far as names tell.
    pub fn shard(&self, position: usize) -> Option<PathBuf> {
        let known = &final_path(self.named.first()?);
        let name = Some(file_name(known)).filter(|it| format_by_name(it).is_some())?;
        let names = Split::of(name).map_or(vec![name.into()], |split| split.names(known));
        Some(known.with_file_name(names.get(position)?))
    }
}

pub(super) fn find(path: &Path) -> Result<Option<Arrived>> {
    if path.is_dir() {
        return in_folder(path, None);
    }
    let finished = final_path(path);
    let (name, folder) = (file_name(&finished), finished.parent().unwrap_or(&finished));
    let format = match (kind(path), format_by_name(name)) {
        (Some(Kind::Index), _) => return in_folder(folder, None),
        (Some(Kind::Gguf), _) => Format::Gguf,
        (Some(Kind::Safetensors), _) => Format::Safetensors,
        (None, Some(format)) => format,
        (None, None) => return Ok(None),
    };
    let destination = hub::destination(path).filter(|_| format_by_name(name).is_none());
    let (folder, named, nameless) = match destination {
        Some(folder) if format == Format::Safetensors => return in_folder(&folder, None),
        Some(folder) => {
            let mut others = hub::downloads(&folder);
            others.retain(|other| !hub::is_same_download(other, path));
            (folder, vec![path.into()], others)
        }
        None if format_by_name(name).is_some()
            && (Split::of(name).is_some()
                || format == Format::Safetensors
                || is_placeholder(path)) =>
        {
            return in_folder(folder, Some(path));
        }
        None => (folder.into(), vec![path.into()], vec![]),
    };
    Ok(Some(Arrived { format, folder, index: None, named, nameless }))
}

/// The one model in `folder`, or the one that has the file `chosen`.
fn in_folder(folder: &Path, chosen: Option<&Path>) -> Result<Option<Arrived>> {
    let wanted = chosen.map(final_path);
    let wanted = wanted.as_deref().map(file_name);
    let mut files = files_for(folder);
    files.retain(|file| !is_placeholder(file));
    let is_index = |file: &&PathBuf| file_name(file).ends_with(INDEX_SUFFIX);
    let read = |file: &PathBuf| Opened::new(file).and_then(|file| Index::read(&file)).ok();
    let mut indexes = Vec::from_iter(files.iter().filter(is_index).filter_map(read));
    indexes.retain(|index| wanted.is_none_or(|name| index.files().contains(name)));
    // The one that transformers loads comes last, and is taken.
    indexes.sort_by_key(|index| file_name(&index.path).strip_suffix(INDEX_SUFFIX) == Some("model"));
    let index = indexes.pop();
    let listed = index.as_ref().map(Index::files);

    // Of the files for one name, the chosen one counts, then a finished one, then the longest attempt.
    files.sort_by_cached_key(|it| {
        let bytes = it.metadata().map_or(0, |it| it.len());
        (chosen != Some(it), final_path(it) != *it, Reverse(bytes))
    });
    let finished = Vec::from_iter(files.iter().map(|file| final_path(file)));
    // By model, and then by the finished name.
    let mut models = BTreeMap::<_, BTreeMap<&str, PathBuf>>::new();
    for (file, finished) in files.iter().zip(&finished) {
        let whole = file_name(finished);
        let belongs = match (&listed, wanted) {
            (Some(listed), _) => listed.contains(whole),
            (None, Some(wanted)) => model_of(wanted) == model_of(whole),
            (None, None) => !locate::is_companion(whole),
        };
        if belongs && format_by_name(whole).is_some() {
            let model = models.entry(listed.is_none().then(|| model_of(whole))).or_default();
            model.entry(whole).or_insert_with(|| file.clone());
        }
    }
    if models.len() > 1 {
        let names = Vec::from_iter(
            models.values().flat_map(|it| it.values().next()).map(|it| file_name(it)),
        );
        let (count, names) = (names.len(), names.join(", "));
        return Err(fault!("this folder holds {count} models; name one: {names}")).at(folder);
    }
    let named = Vec::from_iter(models.into_values().flat_map(BTreeMap::into_values));
    let is_whole_model =
        |file: &PathBuf| index.is_none() && Split::of(file_name(&final_path(file))).is_none();
    let nameless = if named.iter().any(is_whole_model) { vec![] } else { nameless(folder, &files) };
    let by_name = named.first().and_then(|file| format_by_name(file_name(&final_path(file))));
    let by_content = || {
        nameless.iter().find_map(|file| match kind(file)? {
            Kind::Gguf => Some(Format::Gguf),
            Kind::Safetensors => Some(Format::Safetensors),
            Kind::Index => None,
        })
    };
    let format = index.as_ref().map(|_| Format::Safetensors).or(by_name).or_else(by_content);
    Ok(format.map(|format| Arrived { format, folder: folder.into(), index, named, nameless }))
}

/// Downloads that may be for `folder`, such as Chrome's `Unconfirmed 123.crdownload` among its `files`.
pub(super) fn nameless(folder: &Path, files: &[PathBuf]) -> Vec<PathBuf> {
    let is_nameless = |file: &&PathBuf| {
        let finished = final_path(file);
        finished != **file && format_by_name(file_name(&finished)).is_none()
    };
    files.iter().filter(is_nameless).cloned().chain(hub::downloads(folder)).collect()
}

/// What the shards of one model have in common.
fn model_of(name: &str) -> (&str, usize, bool) {
    let (stem, count) = Split::of(name).map_or((name, 0), |split| (split.stem, split.count));
    (stem, count, format_by_name(name) == Some(Format::Gguf))
}

fn format_by_name(name: &str) -> Option<Format> {
    // wget keeps a link's query in the name.
    let name = name.trim_end_matches("?download=true");
    let formats = [(".gguf", Format::Gguf), (SUFFIX, Format::Safetensors)];
    formats.into_iter().find(|it| name.to_ascii_lowercase().ends_with(it.0)).map(|it| it.1)
}

fn kind(path: &Path) -> Option<Kind> {
    locate::kind(&Opened::new(path).ok()?).ok()
}
