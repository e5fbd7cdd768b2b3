//! Tensors that are in an index's files and not in its model.
//!
//! A release may borrow a shard of another, for one table in it. The shard then brings the other
//! release's experts along.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    header::File,
    index::Index,
    name::{Name, canonical},
};
use crate::model::{
    checkpoint::Tensor,
    words::{is_auxiliary, stem},
};

/// Removes the tensors that `index` does not list, if some look routed and each of those is left
/// over from another model. Returns whether it did.
///
/// A tensor is left over if the index takes no expert from its file, or takes another version of
/// its matrix. Any other is one that the index has forgotten.
pub(in crate::model) fn remove(index: &Index, files: &mut [File]) -> bool {
    let (mut listed, mut unlisted) = (BTreeMap::<_, BTreeSet<_>>::new(), Vec::new());
    if files.iter().flat_map(|file| &file.tensors).all(|it| index.lists(&it.name)) {
        return false;
    }
    for (number, file) in files.iter().enumerate() {
        for tensor in &file.tensors {
            let Some(matrix) = matrix_of(tensor) else { continue };
            let is_weights = !is_auxiliary(&tensor.name);
            match index.lists(&tensor.name) {
                true if is_weights => _ = listed.entry(matrix).or_default().insert(number),
                true => {}
                false => unlisted.push((matrix, number, is_weights)),
            }
        }
    }
    let expert_files = BTreeSet::from_iter(listed.values().flatten());
    let other_versions = BTreeSet::from_iter(unlisted.iter().filter(|it| it.2).map(|it| &it.0));
    let is_left_over = |(matrix, file, _): &(String, usize, bool)| {
        !expert_files.contains(file)
            || (listed.contains_key(matrix) && other_versions.contains(matrix))
    };
    if unlisted.is_empty() || !unlisted.iter().all(is_left_over) {
        return false;
    }
    for file in files {
        file.tensors.retain(|it| index.lists(&it.name));
    }
    true
}

/// The name of the matrix that a tensor belongs to, if it may be an expert's.
fn matrix_of(tensor: &Tensor) -> Option<String> {
    let name = canonical(&tensor.name);
    let name = Name::parse(&name).filter(|it| it.may_be_routed(&tensor.shape))?;
    Some(format!("{}.{}.{}.{}", name.stack, name.layer, name.module, stem(name.inside)))
}
