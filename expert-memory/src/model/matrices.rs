//! Which matrices make an expert, and whether every expert lacks one.

use std::collections::BTreeSet;

use super::{
    checkpoint::{Checkpoint, Format, Role, Tensor},
    words::{has_word, stem, words},
};

/// Where in an expert a matrix is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Side {
    /// The first matrix, which has a gate beside it or within it if the expert is gated.
    First,
    /// One of a gated expert's two input matrices, which is never alone.
    Second,
    /// Both input matrices, or the only one.
    Inputs,
    Down,
}

impl Side {
    pub fn of(name: &str) -> Option<Self> {
        if has_word(name, &["gate"]) && has_word(name, &["up"]) {
            return Some(Self::Inputs);
        }
        words(name).rev().find_map(|word| match word {
            "up" | "w1" => Some(Self::First),
            "gate" | "w3" | "v1" => Some(Self::Second),
            "w13" | "wi" | "fc1" | "mlp1" | "input" => Some(Self::Inputs),
            "down" | "w2" | "wo" | "fc2" | "mlp2" | "output" => Some(Self::Down),
            _ => None,
        })
    }
}

/// What no expert has, though its other matrices or the configuration call for it.
pub(super) fn absent_from_all(checkpoint: &Checkpoint) -> Option<String> {
    let declared = &checkpoint.declared;
    let routed = checkpoint.tensors.iter().filter_map(|tensor| match &tensor.role {
        Role::Routed { part, .. } => Some((part, tensor)),
        Role::Left(_) => None,
    });
    let weights = routed.clone().filter(|(_, tensor)| tensor.is_weights());
    // A matrix of an unknown name may be the one that seems to be absent.
    let sides = weights.map(|(part, tensor)| Some((Side::of(stem(part))?, tensor)));
    let sides = sides.collect::<Option<Vec<_>>>()?;
    let elements = |side| {
        let (_, tensor) = sides.iter().find(|it| it.0 == side)?;
        tensor.shape.iter().try_fold(1u64, |product, &it| product.checked_mul(it))
    };
    let has_sizes = declared.hidden_size.is_some() && !declared.widths.is_empty();
    let is_gate =
        |it: &Tensor| it.name.contains("mlp.gate_proj") || it.name.contains("ffn_gate_shexp");
    let is_gated = || declared.is_gated || checkpoint.tensors.iter().any(is_gate);
    let absent = match Vec::from_iter(BTreeSet::from_iter(sides.iter().map(|it| it.0)))[..] {
        // One matrix, of which nothing else is said, may be an engine's own packing of all.
        [] | [Side::First | Side::Down] if !has_sizes => return None,
        [Side::Down] | [Side::Second, Side::Down] => "an up matrix",
        [Side::First, Side::Down]
            if elements(Side::First) == elements(Side::Down) && is_gated() =>
        {
            "a gate matrix"
        }
        [.., last] if last != Side::Down => "a down matrix",
        _ => {
            let is_quantised = |it: &(_, &Tensor)| !matches!(&*it.1.dtype, "F16" | "BF16" | "F32");
            let has_scales = routed.clone().any(|(part, _)| part.contains("scale"));
            let needs_scales = checkpoint.format == Format::Safetensors && declared.has_scales;
            if has_scales || !needs_scales || !sides.iter().any(is_quantised) {
                return None;
            }
            "the scales of its quantised weights"
        }
    };
    Some(format!("no expert has {absent}"))
}
