//! Looks for tensors that contradict the configuration, the GGUF keys or another shard.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    checkpoint::{Checkpoint, Format, Reason, Role, Tensor},
    doubt::Doubt,
    locate::file_name,
    matrices::Side,
};
use crate::Catalog;

/// The norms that have one weight for each of the hidden dimensions.
const LAYER_NORMS: [&str; 4] = [
    ".input_layernorm.weight",
    ".post_attention_layernorm.weight",
    ".attn_norm.weight",
    ".ffn_norm.weight",
];
/// The matrices that have one column for each of the hidden dimensions.
const EMBEDDINGS: [&str; 4] =
    ["model.embed_tokens.weight", "lm_head.weight", "token_embd.weight", "output.weight"];

pub(super) fn contradictions(checkpoint: &Checkpoint, catalog: &Catalog) -> Vec<Doubt> {
    let findings = [
        extra_layers(checkpoint, catalog),
        extra_experts(checkpoint, catalog),
        // One foreign shard may show in all three ways.
        undeclared_shapes(checkpoint)
            .or_else(|| hidden_sizes(checkpoint))
            .or_else(|| foreign_shard(checkpoint)),
    ];
    let doubt = |finding| Doubt {
        message: format!("{} may mix files of two models: {finding}.", checkpoint.path.display()),
        remedy: "Download all of the model's files again, from one release, into an empty folder.",
    };
    findings.into_iter().flatten().map(doubt).collect()
}

/// The tensors of the layers that the configuration describes, and those that are in no layer.
fn main_tensors(checkpoint: &Checkpoint) -> impl Iterator<Item = &Tensor> {
    let end = checkpoint.first_draft().into_iter().chain(checkpoint.second_stack).min();
    checkpoint.tensors.iter().filter(move |it| it.layer.zip(end).is_none_or(|(own, end)| own < end))
}

fn file_of<'a>(checkpoint: &'a Checkpoint, tensor: &Tensor) -> &'a str {
    file_name(checkpoint.shards[tensor.extent.shard].path())
}

/// Experts in layers past those that are declared, draft layers included.
fn extra_layers(checkpoint: &Checkpoint, catalog: &Catalog) -> Option<String> {
    let declared = &checkpoint.declared;
    let end = declared.all_layers.filter(|_| checkpoint.second_stack.is_none())?;
    let layer = catalog.layers().map(|it| it[0].id.layer).find(|&layer| layer >= end)?;
    let tensor =
        checkpoint.tensors.iter().find(|it| it.owner().is_some_and(|it| it.layer() == layer))?;
    let (file, source) = (file_of(checkpoint, tensor), declared.source);
    Some(format!(
        "{file} has experts in layer {layer}, but {source} gives {end} layers, with any draft"
    ))
}

/// More experts in a layer, or for a token, than the declared count of a layer.
fn extra_experts(checkpoint: &Checkpoint, catalog: &Catalog) -> Option<String> {
    let declared = &checkpoint.declared;
    let (given, source) =
        (*declared.experts.last().filter(|_| !declared.has_lists)?, declared.source);
    if let Some(used) = declared.experts_per_token.filter(|&used| u64::from(used) > given) {
        return Some(format!("{source} routes a token to {used} of {given} experts"));
    }
    let mut main = catalog.layers().take(*catalog.layer_counts().start());
    // Some conversions store the shared expert as one more routed one.
    let most = given.saturating_add(declared.identity_experts.max(1));
    let layer = main.find(|experts| experts.len() as u64 > most)?;
    let (number, count) = (layer[0].id.layer, layer.len());
    Some(format!("layer {number} has {count} experts, but {source} gives {given}"))
}

/// Whether the shape counts weights. A quantiser that packs them counts its words or bytes instead.
fn is_unpacked(checkpoint: &Checkpoint, tensor: &Tensor) -> bool {
    let is_float = tensor.dtype.starts_with(['F', 'B']) && !tensor.own_shape().contains(&1);
    checkpoint.format == Format::Gguf || is_float
}

/// The name without its numbers, if this is an expert's gate, up or down matrix.
fn matrix(tensor: &Tensor) -> Option<&str> {
    let Role::Routed { part, .. } = &tensor.role else { return None };
    let is_suffix = |step: &str| matches!(step, "weight" | "qweight" | "weight_packed" | "E");
    let last_step = part.rsplit('.').find(|step| !is_suffix(step))?;
    (tensor.is_weights() && Side::of(last_step).is_some()).then_some(part)
}

/// An expert's matrix that does not have the declared sizes.
fn undeclared_shapes(checkpoint: &Checkpoint) -> Option<String> {
    let declared = &checkpoint.declared;
    let hidden = declared.hidden_size?;
    let is_outer = |length| length == hidden || declared.latent_sizes.contains(&length);
    // The gate and the up matrix may be one.
    let is_inner = |length: u64| {
        let widths = &declared.widths;
        widths.is_empty()
            || widths.iter().any(|&it| it == length || it.checked_mul(2) == Some(length))
    };
    let tensor = main_tensors(checkpoint).find(|tensor| {
        let &[rows, columns] = tensor.own_shape() else { return false };
        let fits = (is_outer(columns) && is_inner(rows)) || (is_outer(rows) && is_inner(columns));
        !fits && is_unpacked(checkpoint, tensor) && matrix(tensor).is_some()
    })?;
    let widths = Vec::from_iter(declared.widths.iter().map(u64::to_string)).join(" or ");
    let widths = if widths.is_empty() { widths } else { format!(" and a width of {widths}") };
    Some(format!(
        "{} in {} has the shape {:?}, but {} gives a hidden size of {hidden}{widths}",
        tensor.name,
        file_of(checkpoint, tensor),
        tensor.shape,
        declared.source
    ))
}

/// Norms and embeddings whose hidden size is not the declared one, or not that of the others.
fn hidden_sizes(checkpoint: &Checkpoint) -> Option<String> {
    let sizes = main_tensors(checkpoint).filter_map(|tensor| {
        let is_norm =
            tensor.layer.is_some() && LAYER_NORMS.iter().any(|it| tensor.name.ends_with(it));
        let is_embedding = EMBEDDINGS.contains(&&*tensor.name) && is_unpacked(checkpoint, tensor);
        match *tensor.shape {
            [size] if is_norm => Some((tensor, size)),
            [_, size] if is_embedding => Some((tensor, size)),
            _ => None,
        }
    });
    let declared = &checkpoint.declared;
    let mut files = BTreeMap::<_, Vec<_>>::new();
    for (tensor, size) in sizes {
        files.entry(tensor.extent.shard).or_default().push((tensor, size));
    }
    let (first, first_size) = files.values().next()?[0];
    let (source, hidden) = match declared.hidden_size {
        Some(hidden) => (declared.source, hidden),
        None => (file_of(checkpoint, first), first_size),
    };
    // An architecture may give some of these another size, but not all that one file has.
    let (tensor, size) = files.values().find(|all| all.iter().all(|it| it.1 != hidden))?[0];
    let (name, file) = (&tensor.name, file_of(checkpoint, tensor));
    Some(format!("{name} in {file} has a hidden size of {size}, but {source} gives {hidden}"))
}

/// Two shards whose experts or routers have other shapes, though all layers of each shard agree.
/// Layers that were pruned or quantised unevenly differ wherever the shards end.
fn foreign_shard(checkpoint: &Checkpoint) -> Option<String> {
    if checkpoint.declared.has_lists {
        return None;
    }
    // For each matrix: a tensor of it in each shard, or none if one shard has two shapes.
    let mut matrices = BTreeMap::<_, Option<BTreeMap<usize, &Tensor>>>::new();
    for tensor in main_tensors(checkpoint) {
        let is_router = matches!(tensor.role, Role::Left(Reason::Router)) && tensor.is_weights();
        let Some(name) = matrix(tensor).or(is_router.then_some("router")) else { continue };
        let packing = (!is_unpacked(checkpoint, tensor)).then_some(&tensor.dtype);
        let entry = matrices.entry((name, packing)).or_insert(Some(BTreeMap::new()));
        let other =
            entry.as_mut().map(|shards| *shards.entry(tensor.extent.shard).or_insert(tensor));
        if other.is_some_and(|other| other.shape != tensor.shape) {
            *entry = None;
        }
    }
    // Another number of bits changes the same axis of every packed matrix. Other dimensions change
    // one axis of the up matrix, and the other of the down matrix.
    let mut packed_axes = BTreeSet::new();
    for ((_, packing), shards) in matrices {
        let shapes = shards.iter().flat_map(BTreeMap::values).map(|it| (&it.shape, *it));
        let shapes = BTreeMap::from_iter(shapes);
        let [one, other] = Vec::from_iter(shapes.into_values())[..] else { continue };
        let lengths = one.shape.iter().rev().zip(other.shape.iter().rev()).enumerate();
        let axes = lengths.filter(|(_, (a, b))| a != b).map(|(axis, _)| axis);
        packed_axes.extend(axes.filter(|_| packing.is_some()));
        if packing.is_none() || packed_axes.len() > 1 || one.experts() != other.experts() {
            let [one, other] = [one, other].map(|it| {
                format!("{} in {} has the shape {:?}", it.name, file_of(checkpoint, it), it.shape)
            });
            return Some(format!("{one}, but {other}"));
        }
    }
    None
}
