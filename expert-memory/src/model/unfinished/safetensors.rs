//! A safetensors model from the headers that have arrived. The index names the missing tensors,
//! and each is taken to be like its namesake in another layer.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    arrived::Arrived,
    names::final_path,
    shortfall::{Shortfall, needs_header},
};
use crate::{
    Result,
    files::{At, fault},
    model::{
        checkpoint::{Checkpoint, Tensor},
        limits::{MAX_FILE_BYTES, MAX_TENSORS},
        locate::{Split, file_name},
        opened::Opened,
        safetensors::{File, Index, assemble, leftovers},
        words::{has_word, is_draft},
    },
    warning::human,
};

/// What stands for tensors that have no namesake, such as the output matrix.
const REMAINDER: &str = "(other tensors of missing shards)";

pub(super) fn open(arrived: &Arrived) -> Result<(Checkpoint, Shortfall)> {
    let (mut files, mut failure) = (BTreeMap::<String, File>::new(), None);
    let (mut shortfall, mut total) = (Shortfall::default(), 0);
    for path in arrived.files() {
        let (file, lacking) =
            match Opened::new(path).and_then(|it| File::read_start(it, &mut total)) {
                Ok(read) => read,
                Err(error) => {
                    failure.get_or_insert(error);
                    continue;
                }
            };
        let finished = final_path(path);
        let name = match &arrived.index {
            _ if arrived.named.contains(path) => Some(file_name(&finished)),
            Some(index) => file.tensors.iter().find_map(|it| Some(&**index.map.get(&it.name)?)),
            None => (arrived.named.is_empty() && arrived.nameless.len() == 1)
                .then_some("model.safetensors"),
        };
        if let Some(name) = name.filter(|name| !files.contains_key(*name)) {
            shortfall.cut_bytes = shortfall.cut_bytes.saturating_add(lacking);
            files.insert(name.into(), file);
        }
    }
    if let Some(error) = failure.filter(|_| files.is_empty()) {
        return Err(error);
    }

    let names = match &arrived.index {
        Some(index) => Vec::from_iter(index.files().into_iter().map(String::from)),
        None => match files.keys().next().and_then(|name| Split::of(name)) {
            Some(split) => split.names(&arrived.named[0]),
            None => files.keys().cloned().collect(),
        },
    };
    let absent = names.iter().find(|name| !files.contains_key(*name));
    match (&arrived.index, absent) {
        (Some(index), Some(_)) => extrapolate(index, &mut files, &mut shortfall)?,
        (None, Some(name)) => {
            let because = "no model.safetensors.index.json beside it names its tensors";
            return Err(needs_header(
                &arrived.folder.join(name),
                because,
                "megabyte, or that index",
            ));
        }
        _ => {}
    }
    let Some(first) = names.first() else {
        return Err(fault!("no index says which of the downloads make the model"))
            .at(&arrived.folder);
    };
    shortfall.path = arrived.folder.join(first);
    let doubt = shortfall.doubt(files.len(), names.len());
    let mut files = Vec::from_iter(files.into_values());
    if let Some(index) = &arrived.index {
        leftovers::remove(index, &mut files);
    }
    let mut checkpoint = assemble(&shortfall.path, files)?;
    checkpoint.doubts.extend(doubt);
    Ok((checkpoint, shortfall))
}

/// Adds the tensors of the absent files to one that is there.
fn extrapolate(
    index: &Index,
    files: &mut BTreeMap<String, File>,
    shortfall: &mut Shortfall,
) -> Result<()> {
    if index.map.len() > MAX_TENSORS {
        return Err(fault!("it names more tensors than the limit of {MAX_TENSORS}"))
            .at(&index.path);
    }
    let seen = || files.values().flat_map(|file| &file.tensors);
    let twins = BTreeMap::from_iter(seen().map(|tensor| (form(&tensor.name), tensor)));
    let known = BTreeSet::from_iter(seen().map(|tensor| &tensor.name));
    let (mut added, mut has_others) = (Vec::new(), false);
    for (name, file) in &index.map {
        if files.contains_key(file) || known.contains(name) {
            continue;
        } else if let Some(twin) = twins.get(&form(name)) {
            added.push(shortfall.extrapolate(twin, name.clone()));
        } else if has_word(name, &["experts", "moe", "switch"]) && !is_draft(name) {
            let size = index.total_bytes.map(|it| format!(" (the whole model has {})", human(it)));
            let because = format!("no other shows the size of {name}{}", size.unwrap_or_default());
            return Err(needs_header(&index.path.with_file_name(file), &because, "megabyte"));
        } else {
            has_others = true;
        }
    }
    let bytes =
        seen().chain(&added).fold(0, |sum: u64, it| sum.saturating_add(it.extent.bytes as u64));
    let remainder = index.total_bytes.unwrap_or(0).saturating_sub(bytes);
    if let Some(any) =
        seen().next().filter(|_| has_others && (1..=MAX_FILE_BYTES).contains(&remainder))
    {
        let mut rest = Tensor { dtype: "U8".into(), shape: vec![remainder], ..any.clone() };
        rest.extent.bytes = remainder as usize;
        added.push(shortfall.extrapolate(&rest, REMAINDER.into()));
    }
    let Some(file) = files.values_mut().next() else {
        let first = index.files().first().map(|name| index.path.with_file_name(name));
        return Err(needs_header(&first.unwrap_or_default(), "nor has any other", "megabyte"));
    };
    file.tensors.extend(added);
    Ok(())
}

/// The steps of a name, but for the numbers of its layer and its expert.
fn form(name: &str) -> Vec<&str> {
    let is_number = |word: &str| word.parse::<u32>().is_ok();
    name.split(['.', '_']).map(|word| if is_number(word) { "" } else { word }).collect()
}
