//! Chooses the one model in a folder, by the content of its files.

use std::{collections::BTreeSet, path::Path};

use super::{
    checkpoint::Checkpoint,
    doubt::Doubt,
    file::open_file,
    gguf, hub,
    locate::{self, INDEX_SUFFIX, first_shards},
    safetensors,
    unfinished::{files_for, final_path},
};
use crate::{
    Result,
    files::{At, fault},
};

/// A name in the folder, and what opening it gave.
type Candidate = (String, Result<Checkpoint>);

pub(super) fn open(folder: &Path) -> Result<Checkpoint> {
    let names = locate::names_in(folder).at(folder)?;
    let mut candidates = safetensors_candidates(folder, &names);
    for name in first_shards(&names, ".gguf") {
        let path = folder.join(name);
        let opened = open_file(&path);
        // An importance matrix or an adapter is refused as a model, but is not a broken one.
        if opened.is_ok() || !gguf::is_no_model(&path) {
            candidates.push((name.into(), opened));
        }
    }
    // Only the name can tell what a broken file was meant to be.
    candidates.retain(|(name, opened)| opened.is_ok() || !locate::is_companion(name));

    // Drafts that have experts count if nothing else does, and dense models if nothing has experts.
    let rank = |(_, opened): &Candidate| match opened {
        Ok(it) if it.is_model() => 3,
        Err(_) => 2,
        Ok(it) => u8::from(it.tensors.iter().any(|tensor| tensor.owner().is_some())),
    };
    let best = candidates.iter().map(rank).max();
    let (mut chosen, others): (Vec<_>, Vec<_>) =
        candidates.into_iter().partition(|it| Some(rank(it)) == best);
    if chosen.len() > 1 && best != Some(0) {
        let names: Vec<_> = chosen.iter().map(|(name, _)| name.as_str()).collect();
        let (count, names) = (names.len(), names.join(", "));
        return Err(fault!("this folder holds {count} models; name one: {names}")).at(folder);
    }
    let Some((_, opened)) = chosen.pop() else {
        let mut files = files_for(folder).into_iter();
        let partial = files.find(|it| final_path(it) != *it).or(hub::downloads(folder).pop());
        return Err(match partial.as_deref().map(locate::file_name) {
            Some(name) => fault!("this folder holds only a partial download, {name}"),
            None => fault!("this folder holds no GGUF or safetensors model"),
        })
        .at(folder);
    };
    let mut checkpoint = opened?;
    if let Some(error) = others.into_iter().find_map(|(_, opened)| opened.err()) {
        let path = checkpoint.path.display();
        checkpoint.doubts.push(Doubt {
            message: format!("{path} was chosen, since another file does not open: {error}."),
            remedy: "Name the file that you mean.",
        });
    }
    Ok(checkpoint)
}

/// Repositories keep adapters and second copies beside the one that transformers loads.
fn safetensors_candidates(folder: &Path, names: &[String]) -> Vec<Candidate> {
    let named =
        |wanted: &str| names.iter().map(String::as_str).filter(|it| *it == wanted).collect();
    let standard_index = format!("model{INDEX_SUFFIX}");
    let mut other_indexes = first_shards(names, INDEX_SUFFIX);
    other_indexes.retain(|name| *name != standard_index);
    let open = |name: &str| (name.to_owned(), open_file(&folder.join(name)));
    let mut candidates = Vec::new();
    for tier in [named("model.safetensors"), named(&standard_index), other_indexes] {
        candidates.extend(tier.into_iter().map(open));
        if candidates.iter().any(|(_, it)| it.as_ref().map_or(true, Checkpoint::is_model)) {
            return candidates;
        }
    }
    let taken = candidates.iter().flat_map(|(_, it)| it).flat_map(|it| &it.shards);
    let taken: BTreeSet<_> = taken.map(|shard| locate::file_name(shard.path())).collect();
    let rest: Vec<_> = names.iter().filter(|it| !taken.contains(it.as_str())).cloned().collect();
    candidates.extend(safetensors::open_unindexed(folder, &rest));
    candidates
}
