//! Cuts routed tensors into experts, whatever the format.

use std::{collections::BTreeMap, io};

use super::{MAX_DIMENSIONS, MAX_EXPERTS, MAX_NAME_BYTES, MAX_TENSORS};
use crate::{Expert, ExpertId, Part, files::refuse};

/// Whose weights a tensor holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    One(ExpertId),
    /// Every expert of this layer, along the outermost dimension.
    Fused(u32),
}

/// Bytes in one of a model's files.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub shard: usize,
    pub offset: u64,
    pub bytes: usize,
}

/// A tensor that its name marks as routed. Its extent is known to lie inside its file.
pub(super) struct Routed {
    pub owner: Owner,
    pub name: String,
    pub dtype: String,
    /// Outermost dimension first.
    pub shape: Vec<u64>,
    pub extent: Extent,
}

/// The experts in order, and beside each the extents of its parts.
pub(super) fn cut(mut tensors: Vec<Routed>) -> io::Result<(Vec<Expert>, Vec<Vec<Extent>>)> {
    if tensors.is_empty() {
        refuse!("there are no experts in it; this is a dense model or an unknown architecture");
    }
    tensors.sort_by(|a, b| a.name.cmp(&b.name));
    if let Some(pair) = tensors.windows(2).find(|pair| pair[0].name == pair[1].name) {
        refuse!("there are two tensors named {}", pair[0].name);
    }
    let counts = fused_counts(&tensors)?;
    let mut shares = Vec::new();
    let mut parts = 0u64;
    for tensor in &tensors {
        let share = match tensor.owner {
            Owner::One(id) => (id, 1, tensor.shape.as_slice()),
            Owner::Fused(layer) => match (counts.get(&layer), tensor.shape.split_first()) {
                (Some(count), Some((outer, inner))) if outer == count => {
                    (ExpertId::new(layer, 0), *count, inner)
                }
                // A scale that all experts share stays with the engine.
                _ => continue,
            },
        };
        check(tensor, share.1)?;
        parts = parts.saturating_add(share.1);
        shares.push((tensor, share));
    }
    if parts > MAX_TENSORS as u64 {
        refuse!("its experts have {parts} parts; the limit is {MAX_TENSORS}");
    }

    let mut experts = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    for (tensor, (first, count, shape)) in shares {
        let bytes = tensor.extent.bytes / count as usize;
        let part = Part::new(&tensor.name, bytes).typed(&tensor.dtype, shape.into());
        for index in 0..count {
            let id = ExpertId::new(first.layer, first.expert + index as u32);
            let offset = tensor.extent.offset + index * bytes as u64;
            let (parts, extents) = experts.entry(id).or_default();
            parts.push(part.clone());
            extents.push(Extent { offset, bytes, ..tensor.extent });
            if experts.len() > MAX_EXPERTS {
                refuse!("it has more experts than the limit of {MAX_EXPERTS}");
            }
        }
    }
    Ok(experts.into_iter().map(|(id, (parts, extents))| (Expert::new(id, parts), extents)).unzip())
}

/// The number of experts in each fused layer, on which all its stacks of matrices must agree.
fn fused_counts(tensors: &[Routed]) -> io::Result<BTreeMap<u32, u64>> {
    let fused = tensors.iter().filter_map(|tensor| match tensor.owner {
        Owner::Fused(layer) => Some((layer, tensor)),
        Owner::One(_) => None,
    });
    let mut counts = BTreeMap::new();
    let (singles, fused): (Vec<_>, Vec<_>) = fused.partition(|(_, tensor)| is_single(tensor));
    for &(layer, tensor) in fused.iter().chain(&singles) {
        if let [count, _, _, ..] = *tensor.shape.as_slice() {
            let others = *counts.entry(layer).or_insert(count);
            if count != others && !is_single(tensor) {
                refuse!("{} holds {count} experts, but its layer has {others}", tensor.name);
            }
        }
    }
    // Matrices that were flattened, as some quantisers do, no longer show where an expert ends.
    for (layer, Routed { name, shape, .. }) in fused {
        if shape.len() == 2 && counts.get(&layer) != shape.first() {
            refuse!("{name} has the shape {shape:?}, which is not one slice for each expert");
        }
    }
    Ok(counts)
}

fn is_single(tensor: &Routed) -> bool {
    tensor.shape.iter().all(|&length| length == 1)
}

fn check(tensor: &Routed, count: u64) -> io::Result<()> {
    let Routed { name, shape, extent, .. } = tensor;
    if name.len() > MAX_NAME_BYTES {
        refuse!("a tensor's name has {} bytes; the limit is {MAX_NAME_BYTES}", name.len());
    } else if !name.bytes().all(|byte| byte.is_ascii_graphic()) {
        refuse!("the tensor name {name} has characters that are not printable ASCII");
    } else if shape.len() > MAX_DIMENSIONS {
        refuse!("{name} has {} dimensions; the limit is {MAX_DIMENSIONS}", shape.len());
    } else if count == 0 || !(extent.bytes as u64).is_multiple_of(count) {
        refuse!("the {} bytes of {name} do not divide among {count} experts", extent.bytes);
    }
    Ok(())
}
