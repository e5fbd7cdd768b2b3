//! Where an engine keeps the weights that are no routed experts.

use expert_memory::{Format, OtherTensor, Outline, Reason};

/// The tables of llama.cpp's input layer, which the CPU looks up.
const INPUT_TABLES: [&str; 5] =
    ["token_embd", "per_layer_token_embd", "position_embd", "token_types", "value_embd"];
/// llama.cpp reads the rows of a longer `per_layer_token_embd` from the file as it needs them.
const LONGEST_LOADED_TABLE: u64 = 4 << 30;
/// In the names of the tensors that transformers keeps on the CPU.
const NGRAM_TABLE: &str = ".ple_embedding.ngram_embedding.";

#[derive(Default)]
pub struct Weights {
    pub vram_bytes: u64,
    pub ram_bytes: u64,
    /// Those of `ram_bytes` that need only be in the page cache.
    pub on_demand_bytes: u64,
    /// Those of `ram_bytes` that are there only because `hostpin run` sends the experts there, as
    /// GroveMoE's second kind of experts.
    pub overridden_bytes: u64,
}

impl Weights {
    pub fn of(outline: &Outline) -> Self {
        let tensors = outline.other_tensors();
        let tensors = Vec::from_iter(tensors.iter().filter(|it| it.reason != Reason::DraftHead));
        if outline.format() == Format::Gguf {
            return Self::in_llama(outline, &tensors);
        }
        Self::in_transformers(&tensors)
    }

    fn in_transformers(tensors: &[&OtherTensor]) -> Self {
        let shared_scale = format!("{NGRAM_TABLE}weight_scale");
        let has_shared_scale = tensors.iter().any(|it| it.name.ends_with(&shared_scale));
        let mut weights = Self::default();
        for tensor in tensors {
            let is_table = tensor.name.contains(NGRAM_TABLE);
            // FP8 and packed weights are unpacked to 16 bits, but for a table with one scale.
            let growth = match tensor {
                _ if is_table && has_shared_scale => 1,
                _ if tensor.dtype.starts_with("F8_") => 2,
                _ if is_packed(tensor) => 4,
                _ => 1,
            };
            let sum = if is_table { &mut weights.ram_bytes } else { &mut weights.vram_bytes };
            *sum = sum.saturating_add(tensor.bytes.saturating_mul(growth));
        }
        weights
    }

    fn in_llama(outline: &Outline, tensors: &[&OtherTensor]) -> Self {
        let is_tied = !tensors.iter().any(|it| it.name == "output.weight");
        let mut weights = Self::default();
        for OtherTensor { name, bytes, .. } in tensors {
            let add = |sum: &mut u64| *sum = sum.saturating_add(*bytes);
            let mut steps = name.split('.');
            let (first, layer) = (steps.next().unwrap_or_default(), steps.next());
            if layer.and_then(|it| it.parse().ok()).is_some_and(|it| outline.catalog().is_draft(it))
            {
                continue;
            }
            if name.split_once("ffn_").is_some_and(|it| it.1.contains("exps")) {
                add(&mut weights.ram_bytes);
                add(&mut weights.overridden_bytes);
                continue;
            }
            let is_table = INPUT_TABLES.contains(&first);
            if is_table {
                add(&mut weights.ram_bytes);
            }
            // An embedding that is the output matrix too has a copy on the GPU.
            if !is_table || (first == "token_embd" && is_tied) {
                add(&mut weights.vram_bytes);
            }
            if first == "per_layer_token_embd" && *bytes > LONGEST_LOADED_TABLE {
                add(&mut weights.on_demand_bytes);
            }
        }
        weights
    }
}

/// Whether a tensor has weights of four bits. Those of eight look the same, and count too much.
fn is_packed(tensor: &OtherTensor) -> bool {
    match tensor.name.rsplit('.').next() {
        Some("qweight" | "weight_packed") => true,
        Some("weight") => matches!(&*tensor.dtype, "U8" | "I8"),
        _ => false,
    }
}
