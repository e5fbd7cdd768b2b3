//! GGUF models, whole or split.

mod header;
mod routing;
mod sizes;
mod types;

use std::{io, path::Path};

pub(super) use self::routing::split;
pub(crate) use self::{
    header::{Header, Tensor},
    types::{block_bytes, row_bytes},
};
use self::{routing::Routing, types::Type};
use super::{
    attention::Attention,
    checkpoint::{self, Checkpoint, Format, Role},
    declared::{Declared, is_gated, is_latent_size},
    extent::Extent,
    limits::{MAX_FILES, MAX_TENSORS},
    locate::{Split, file_name},
    opened::Opened,
};
use crate::{
    Result,
    files::{At, fault, refuse},
};

/// Whether the file at `path` says that it is an importance matrix or an adapter.
pub(super) fn is_no_model(path: &Path) -> bool {
    let header = Opened::new(path).and_then(|file| Header::read(file.reader()).at(path));
    header.is_ok_and(|header| refuse_other_types(&header).is_err())
}

pub(super) fn refuse_other_types(header: &Header) -> io::Result<()> {
    match header.file_type.as_str() {
        "imatrix" => refuse!("this is an importance matrix, which is a profile and not a model"),
        "adapter" => refuse!("this is an adapter and not a model"),
        _ => Ok(()),
    }
}

/// Opens the model that `file` is all of, or a shard of.
pub(super) fn open(file: Opened) -> Result<Checkpoint> {
    let path = file.path().to_owned();
    let header = Header::read(file.reader()).at(&path)?;
    refuse_other_types(&header).at(&path)?;
    let mut checkpoint = Checkpoint::new(&path, Format::Gguf, declared(&header));
    let count = header.split_count;
    if count <= 1 {
        add(&mut checkpoint, file, &header).at(&path)?;
        return Ok(checkpoint);
    } else if count > MAX_FILES as u64 {
        return Err(fault!("the model has {count} shards; the limit is {MAX_FILES}")).at(&path);
    }

    let split = Split::of(file_name(&path)).filter(|split| split.count as u64 == count);
    let renamed = || {
        fault!("this is one of {count} shards, but its name is not NAME-NNNNN-of-{count:05}.gguf")
    };
    let names = split.ok_or_else(renamed).at(&path)?.names(&path);
    let mut first = None;
    for (number, name) in names.iter().enumerate() {
        let path = path.with_file_name(name);
        let file = Opened::one_of(names.len(), &path)?;
        let its = Header::read(file.reader()).at(&path)?;
        if (its.split_number, its.split_count) != (number as u64, count) {
            let (claimed, of) = (its.split_number.saturating_add(1), its.split_count.max(1));
            return Err(fault!("its header says that it is shard {claimed} of {of}")).at(&path);
        } else if its.split_tensors.zip(header.split_tensors).is_some_and(|(a, b)| a != b) {
            let cause = fault!("it and {name} count different tensors: they are a mixed set");
            return Err(cause).at(&checkpoint.path);
        } else if number == 0 {
            // Usually only the first shard has the model's keys.
            checkpoint.declared = declared(&its);
        } else if let Some(key) = first.as_ref().and_then(|first| other_key(first, &its)) {
            let cause = fault!("it and {name} differ in {key}: they are a mixed set");
            return Err(cause).at(&checkpoint.path.with_file_name(&names[0]));
        }
        add(&mut checkpoint, file, &its).at(&path)?;
        first.get_or_insert(its);
    }
    let tensors = checkpoint.tensors.len();
    match header.split_tensors.filter(|&expected| expected != tensors as u64) {
        Some(expected) => {
            Err(fault!("its shards hold {tensors} tensors, not {expected}: they are a mixed set"))
                .at(&path)
        }
        None => Ok(checkpoint),
    }
}

/// A key of the architecture that two shards both have, with different values.
fn other_key<'a>(first: &'a Header, other: &Header) -> Option<&'a str> {
    let architecture = first.architecture.as_ref()?;
    if other.architecture.as_ref().is_some_and(|it| it != architecture) {
        return Some("general.architecture");
    }
    let mut keys = first.integers.iter().filter(|(key, _)| key.starts_with(architecture));
    keys.find(|(key, value)| other.integers.get(*key).is_some_and(|it| it != *value))
        .map(|it| &**it.0)
}

pub(super) fn declared(header: &Header) -> Declared {
    let number = |key: &str| -> Option<u32> {
        let key = format!("{}.{key}", header.architecture.as_ref()?);
        (*header.integers.get(&key)?).try_into().ok()
    };
    // The count includes the draft layers, and each pass of a model that repeats its layers.
    let drafts = number("nextn_predict_layers").unwrap_or(0);
    let layers = number("block_count").map(|all| all.saturating_sub(drafts));
    let passes = number("metis.pass_count").unwrap_or(1).max(1);
    let is_width = |key: &String| key.ends_with("feed_forward_length");
    let lists =
        Vec::from_iter(header.by_layer.iter().filter(|it| is_width(it.0)).flat_map(|it| it.1));
    let widths = header.integers.iter().filter(|it| is_width(it.0)).map(|it| it.1);
    // Without a key for the experts, llama.cpp shares the dense width among those of a token.
    let share = number("feed_forward_length").zip(number("expert_used_count"));
    let share = share.filter(|_| number("expert_feed_forward_length").is_none());
    let share = share.and_then(|(width, used)| width.checked_div(used)).map(u64::from);
    Declared {
        all_layers: number("block_count"),
        hidden_size: number("embedding_length").map(u64::from),
        latent_sizes: header
            .integers
            .iter()
            .filter(|it| is_latent_size(it.0))
            .map(|it| *it.1)
            .collect(),
        identity_experts: 0,
        has_lists: !lists.is_empty(),
        widths: widths.chain(lists).copied().chain(share).filter(|&it| it > 0).collect(),
        is_gated: header.architecture.as_deref().is_some_and(is_gated),
        has_scales: false,
        source: "its header",
        architecture: header.architecture.clone(),
        experts: number("expert_count").filter(|&it| it > 1).map(u64::from).into_iter().collect(),
        layers: layers.map(|layers| layers / passes),
        dense_layers: number("leading_dense_block_count"),
        first_draft: layers.filter(|_| drafts > 0),
        is_companion: header.has_target,
        experts_per_token: number("expert_used_count"),
        trained_context: number("context_length"),
        attention: Attention::of_gguf(layers.unwrap_or(0), header),
    }
}

/// Adds a shard and its tensors.
fn add(checkpoint: &mut Checkpoint, file: Opened, header: &Header) -> io::Result<()> {
    file.expect_bytes(add_tensors(checkpoint, header)?)?;
    checkpoint.shards.push(file.close());
    Ok(())
}

/// Adds the tensors of the next shard, and returns the length that they give it.
pub(super) fn add_tensors(checkpoint: &mut Checkpoint, header: &Header) -> io::Result<u64> {
    if checkpoint.tensors.len() + header.tensors.len() > MAX_TENSORS {
        refuse!("the model has more tensors than the limit of {MAX_TENSORS}");
    }
    let routing = Routing::new(&header.tensors, &checkpoint.declared.experts);
    let mut end = 0;
    for (index, tensor) in header.tensors.iter().enumerate() {
        let role = routing.role(tensor);
        let bytes = match role {
            Role::Routed { owner, .. } => sizes::routed_bytes(header, index, owner)?,
            Role::Left(_) => {
                let known = Type::of(tensor.type_id).and_then(|known| known.bytes(&tensor.shape));
                known.or(sizes::room(header, index)).unwrap_or(0)
            }
        };
        end = tensor.offset.saturating_add(bytes).max(end);
        let bytes = bytes.try_into().map_err(|_| fault!("{} is too large", tensor.name))?;
        checkpoint.tensors.push(checkpoint::Tensor {
            name: tensor.name.clone(),
            dtype: Type::name(tensor.type_id),
            shape: tensor.shape.clone(),
            extent: Extent { shard: checkpoint.shards.len(), offset: tensor.offset, bytes },
            layer: routing::split(&tensor.name).map(|(layer, _)| layer),
            role,
        });
    }
    Ok(end)
}
