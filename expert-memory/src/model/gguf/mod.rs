//! GGUF models, whole or split.

mod header;
mod types;

use std::io;

pub(crate) use self::header::{Header, Tensor};
use self::types::Type;
use super::{
    MAX_FILES, MAX_TENSORS,
    experts::{Extent, Owner, Routed},
    locate::{Split, file_name},
    shard::Shard,
};
use crate::{
    ExpertId, Result,
    files::{At, fault, refuse},
};

/// Opens the model that `file` is all of, or a shard of.
pub(super) fn open(file: Shard) -> Result<(Vec<Shard>, Vec<Routed>)> {
    let path = file.path().to_owned();
    let header = Header::read(file.reader()).at(&path)?;
    let count = header.split_count;
    if header.is_imatrix {
        return Err(fault!("this is an importance matrix, which is a profile and not a model"))
            .at(&path);
    } else if count <= 1 {
        let routed = routed(0, &file, &header).at(&path)?;
        return Ok((vec![file], routed));
    } else if count > MAX_FILES as u64 {
        return Err(fault!("the model has {count} shards; the limit is {MAX_FILES}")).at(&path);
    }

    let split = Split::of(file_name(&path)).filter(|split| split.count as u64 == count);
    let renamed = || {
        fault!("this is one of {count} shards, but its name is not NAME-NNNNN-of-{count:05}.gguf")
    };
    let shards = split.ok_or_else(renamed).at(&path)?.open_all(&path)?;
    let (mut all, mut tensors) = (Vec::new(), 0);
    for (number, shard) in shards.iter().enumerate() {
        let mut add = || {
            let its = Header::read(shard.reader())?;
            if (its.split_number, its.split_count) != (number as u64, count) {
                let (claimed, of) = (its.split_number.saturating_add(1), its.split_count.max(1));
                refuse!("its header says that it is shard {claimed} of {of}");
            }
            tensors += its.tensors.len();
            if tensors > MAX_TENSORS {
                refuse!("the model has more tensors than the limit of {MAX_TENSORS}");
            }
            routed(number, shard, &its)
        };
        all.extend(add().at(shard.path())?);
    }
    match header.split_tensors.filter(|&expected| expected != tensors as u64) {
        Some(expected) => {
            Err(fault!("its shards hold {tensors} tensors, not {expected}: they are a mixed set"))
                .at(&path)
        }
        None => Ok((shards, all)),
    }
}

/// The routed tensors of shard number `number`.
fn routed(number: usize, shard: &Shard, header: &Header) -> io::Result<Vec<Routed>> {
    let mut routed = Vec::new();
    let mut end = 0;
    for (index, tensor) in header.tensors.iter().enumerate() {
        let Some(owner) = owner(&tensor.name) else {
            let bytes = Type::of(tensor.type_id).and_then(|known| known.bytes(&tensor.shape));
            end = tensor.offset.saturating_add(bytes.unwrap_or(0)).max(end);
            continue;
        };
        let bytes = bytes(header, index, owner)?;
        end = tensor.offset.saturating_add(bytes).max(end);
        let bytes = bytes.try_into().map_err(|_| fault!("{} is too large", tensor.name))?;
        routed.push(Routed {
            owner,
            name: tensor.name.clone(),
            dtype: Type::name(tensor.type_id),
            shape: tensor.shape.clone(),
            extent: Extent { shard: number, offset: tensor.offset, bytes },
        });
    }
    shard.expect_bytes(end)?;
    Ok(routed)
}

/// The size of a routed tensor. A wrong one would give every expert but the first another's
/// bytes, so it is checked against the distance to the next tensor, or taken from it.
fn bytes(header: &Header, index: usize, owner: Owner) -> io::Result<u64> {
    let Header { tensors, alignment, .. } = header;
    let Tensor { name, shape, type_id, .. } = &tensors[index];
    let room = |index: usize| Some(tensors.get(index + 1)?.offset - tensors[index].offset);

    if let Some(known) = Type::of(*type_id) {
        let dtype = known.name;
        let Some(bytes) = known.bytes(shape) else {
            refuse!("{name} has the shape {shape:?}, which is impossible for {dtype}");
        };
        return match room(index) {
            Some(room) if room < bytes || room - bytes >= *alignment => {
                refuse!("{name} takes {bytes} bytes as {dtype}, but the file gives it {room}")
            }
            _ => Ok(bytes),
        };
    }

    // The end of the file is no measure of the last tensor, since a download may have stopped
    // anywhere. Another layer's tensor of the same type and shape is.
    let is_twin = |other: &Tensor| other.type_id == *type_id && other.shape == *shape;
    let room = room(index).or_else(|| room(tensors.iter().position(is_twin)?));
    let experts = match owner {
        Owner::Fused(_) => shape.first().copied().unwrap_or(1).max(1),
        Owner::One(_) => 1,
    };
    match room.map(|room| (room, room % experts)) {
        // The padding is `least`, or that plus a multiple of `experts`.
        Some((room, least)) if least < *alignment && alignment - least <= experts => {
            Ok(room - least)
        }
        _ => refuse!("{name} has the unknown type {type_id}, and the file does not show its size"),
    }
}

fn owner(name: &str) -> Option<Owner> {
    match *name.split('.').collect::<Vec<_>>() {
        [
            "blk",
            layer,
            "ffn_gate_exps" | "ffn_up_exps" | "ffn_down_exps" | "ffn_gate_up_exps",
            "weight" | "bias" | "scale" | "input_scale",
        ] => Some(Owner::Fused(layer.parse().ok()?)),
        ["blk", layer, "ffn_gate" | "ffn_up" | "ffn_down", expert, "weight"] => {
            Some(Owner::One(ExpertId::new(layer.parse().ok()?, expert.parse().ok()?)))
        }
        _ => None,
    }
}
