//! What transformers keeps for each layer, from `config.json`.

use serde_json::Value;

use super::{Attention, Kept, Row, ends_group};
use crate::model::limits::MAX_LAYERS;

/// Keys with which a model chooses its layers' attention in a way that is not known here.
const OTHER_PATTERNS: [&str; 8] = [
    "attn_layer_period",
    "attn_type_list",
    "compress_ratios",
    "hybrid_layer_pattern",
    "hybrid_override_pattern",
    "layer_group_size",
    "linear_attn_config",
    "sliding_window_layout",
];

impl Attention {
    /// `model` is the language model's part of a `config.json` or Mistral's `params.json`.
    pub(in crate::model) fn of_config(layers: u32, model: &Value) -> Self {
        let layers = if u64::from(layers) <= MAX_LAYERS { layers as usize } else { 0 };
        let layers: Option<Vec<_>> = (0..layers).map(|layer| kept(model, layer)).collect();
        let kept = Vec::from_iter(layers.into_iter().flatten().flatten());
        // Every model attends somewhere, so without that its kinds of layer are not known here.
        Self((!kept.is_empty()).then_some(kept))
    }
}

/// `None` if it is not known, and `Some(None)` for a layer that keeps no keys.
fn kept(model: &Value, layer: usize) -> Option<Option<Kept>> {
    let number = |keys: &[&str]| {
        keys.iter().find_map(|&key| u32::try_from(model[key].as_u64()?).ok()).map(u128::from)
    };
    let kinds = ["layer_types", "layers_block_type"];
    let kind = match kinds.iter().find_map(|&key| model[key][layer].as_str()) {
        Some(kind) => kind,
        None if OTHER_PATTERNS.iter().any(|&key| !model[key].is_null()) => return None,
        None if ends_group(layer, number(&["full_attention_interval"]).unwrap_or(1).max(1)) => {
            "attention"
        }
        None => return Some(None),
    };
    let window = match kind {
        "sliding_attention" => number(&["sliding_window"])?,
        "chunked_attention" => number(&["attention_chunk_size"])?,
        _ if kind.contains("compressed") => return None,
        _ if kind.contains("attention") && !kind.contains("linear") => u128::MAX,
        _ => return Some(None),
    };
    if let Some(latent) = number(&["kv_lora_rank"]) {
        let row = Row::of_keys(latent + number(&["qk_rope_head_dim"])?);
        return Some(Some(Kept::Tokens { row, window }));
    }
    // Gemma 4's layers of full attention have heads of their own.
    let global = |key| number(&[key]).filter(|_| kind == "full_attention");
    let heads = number(&["num_attention_heads", "n_heads"])?;
    let head = || number(&["hidden_size", "d_model", "dim"])?.checked_div(heads);
    let keys = global("global_head_dim").or(number(&["head_dim"])).or_else(head)?;
    let kv_heads =
        global("num_global_key_value_heads").or(number(&["num_key_value_heads", "n_kv_heads"]));
    let (heads, values) = (kv_heads.unwrap_or(heads), number(&["v_head_dim"]).unwrap_or(keys));
    let row = Row { keys: heads * keys, values: heads * values };
    Some(Some(Kept::Tokens { row, window }))
}
