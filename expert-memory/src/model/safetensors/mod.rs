//! safetensors files, alone or sharded, and the names that each model family gives its experts.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Read},
    path::Path,
};

use safetensors::tensor::Metadata;
use serde::Deserialize;

use super::{
    MAX_FILES, MAX_HEADER_BYTES, MAX_TENSORS,
    experts::{Extent, Owner, Routed},
    locate::{self, INDEX_SUFFIX, Split},
    shard::Shard,
};
use crate::{
    ExpertId, Result,
    files::{At, fault, is_printable, refuse},
};

pub(super) const BOM: &[u8] = "\u{feff}".as_bytes();

/// The file of each tensor.
type WeightMap = BTreeMap<String, String>;

/// Opens the model that `file` is all of, or a shard of.
pub(super) fn open(file: Shard) -> Result<(Vec<Shard>, Vec<Routed>)> {
    let path = file.path().to_owned();
    let (name, folder) = (locate::file_name(&path), path.parent().unwrap_or(&path));
    // Shards can have any names, so only an index knows them all. One that cannot be read, like a
    // folder that cannot be listed, may be nothing to do with this file.
    let beside = locate::names_in(folder).unwrap_or_default();
    for index in beside.iter().filter(|name| name.ends_with(INDEX_SUFFIX)) {
        let index = folder.join(index);
        let map = Shard::open(&index).and_then(|file| weight_map(&file).at(&index));
        if let Some(map) = map.ok().filter(|map| map.values().any(|shard| shard == name)) {
            return open_mapped(&index, &map);
        }
    }
    let shards = Split::of(name).map_or(Ok(vec![file]), |split| split.open_all(&path))?;
    let mut stacks = Stacks::default();
    for (number, shard) in shards.iter().enumerate() {
        stacks.add(number, shard, None).at(shard.path())?;
    }
    Ok((shards, stacks.largest()))
}

pub(super) fn open_index(index: &Shard) -> Result<(Vec<Shard>, Vec<Routed>)> {
    open_mapped(index.path(), &weight_map(index).at(index.path())?)
}

fn open_mapped(index: &Path, map: &WeightMap) -> Result<(Vec<Shard>, Vec<Routed>)> {
    let mut files = BTreeMap::<&str, Vec<String>>::new();
    for (tensor, file) in map {
        files.entry(file).or_default().push(tensor.clone());
    }
    let (count, mut shards, mut stacks) = (files.len(), Vec::new(), Stacks::default());
    for (file, tensors) in files {
        let shard = Shard::open_one_of(count, &index.with_file_name(file))?;
        stacks.add(shards.len(), &shard, Some(tensors)).at(shard.path())?;
        shards.push(shard);
    }
    Ok((shards, stacks.largest()))
}

fn weight_map(index: &Shard) -> io::Result<WeightMap> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: WeightMap,
    }
    if index.bytes() > MAX_HEADER_BYTES {
        refuse!("the index has {} bytes; the limit is {MAX_HEADER_BYTES}", index.bytes());
    }
    let mut text = Vec::new();
    index.reader().read_to_end(&mut text)?;
    let Index { weight_map } = serde_json::from_slice(text.strip_prefix(BOM).unwrap_or(&text))
        .map_err(|error| fault!("this is not a safetensors index: {error}"))?;
    let files: BTreeSet<_> = weight_map.values().collect();
    if files.len() > MAX_FILES {
        refuse!("the index names {} files; the limit is {MAX_FILES}", files.len());
    }
    // Only the name is judged. A link is the folder owner's doing, and a download cache is links.
    let stays_inside = |file: &str| {
        file.split('/').all(|step| !matches!(step, "" | ".."))
            && file.chars().all(|c| is_printable(c) && !matches!(c, '\\' | ':'))
    };
    if let Some(file) = files.into_iter().find(|file| !stays_inside(file)) {
        refuse!(
            "the index names the shard \"{file}\", which is not a plain path inside its folder"
        );
    }
    Ok(weight_map)
}

/// The header, and where the data begins.
fn header(shard: &Shard) -> io::Result<(Metadata, u64)> {
    let (mut reader, mut length) = (shard.reader(), [0; 8]);
    reader.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        refuse!("its safetensors header claims {length} bytes; the limit is {MAX_HEADER_BYTES}");
    }
    let data = 8 + length;
    shard.expect_bytes(data)?;
    let mut text = vec![0; length as usize];
    reader.read_exact(&mut text)?;
    let header: Metadata = serde_json::from_slice(&text)
        .map_err(|error| fault!("the safetensors header is not valid: {error}"))?;
    shard.expect_bytes(data.saturating_add(header.data_len() as u64))?;
    Ok((header, data))
}

/// Routed tensors by what precedes `layers.N`. A checkpoint may hold a draft head or a second
/// tower whose layers count from zero too.
#[derive(Default)]
struct Stacks {
    routed: BTreeMap<String, Vec<Routed>>,
    tensors: usize,
}

impl Stacks {
    /// Takes the tensors `names`, or else all, from shard number `number`.
    fn add(&mut self, number: usize, shard: &Shard, names: Option<Vec<String>>) -> io::Result<()> {
        let (header, data) = header(shard)?;
        let names = names.unwrap_or_else(|| header.offset_keys());
        self.tensors += names.len();
        if self.tensors > MAX_TENSORS {
            refuse!("the model has more tensors than the limit of {MAX_TENSORS}");
        }
        for name in names {
            let Some(info) = header.info(&name) else {
                refuse!("the index places {name} in this shard, which does not hold it");
            };
            let Some((stack, owner)) = owner(&name) else { continue };
            let (start, end) = info.data_offsets;
            self.routed.entry(stack.into()).or_default().push(Routed {
                owner,
                dtype: info.dtype.to_string(),
                shape: info.shape.iter().map(|&length| length as u64).collect(),
                extent: Extent { shard: number, offset: data + start as u64, bytes: end - start },
                name,
            });
        }
        Ok(())
    }

    /// The language model's. The other stacks stay with the engine, like any other tensor.
    fn largest(self) -> Vec<Routed> {
        let bytes = |stack: &Vec<Routed>| stack.iter().map(|it| it.extent.bytes as u128).sum();
        self.routed.into_values().rev().max_by_key::<u128, _>(bytes).unwrap_or_default()
    }
}

/// The stack and the owner of a routed tensor.
fn owner(name: &str) -> Option<(&str, Owner)> {
    let (stack, rest) =
        name.strip_prefix("layers.").map(|rest| ("", rest)).or(name.split_once(".layers."))?;
    let (layer, rest) = rest.split_once('.')?;
    let layer = layer.parse().ok()?;
    let steps: Vec<_> = rest.splitn(4, '.').collect();
    let inside = match steps.as_slice() {
        ["block_sparse_moe", "input_linear" | "output_linear", ..]
        | ["moe", "gate_proj" | "up_proj" | "down_proj", ..]
        | [_, "switch_mlp", _, ..] => return Some((stack, Owner::Fused(layer))),
        // Attention can have experts too, behind a router of its own.
        ["self_attn" | "self_attention", ..] => return None,
        ["experts", inside @ ..] | [_, "experts", inside @ ..] => *inside.first()?,
        _ => return None,
    };
    match inside.parse() {
        Ok(expert) => Some((stack, Owner::One(ExpertId::new(layer, expert)))),
        // Some families keep the router's bias or a common norm under `experts`.
        Err(_) if inside == "e_score_correction_bias" || inside.ends_with("norm") => None,
        Err(_) => Some((stack, Owner::Fused(layer))),
    }
}
