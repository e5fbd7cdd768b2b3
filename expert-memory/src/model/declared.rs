//! What a model says of itself, in `config.json` or in the keys of its GGUF header.

use std::{collections::BTreeSet, io, path::Path};

use serde_json::Value;

use super::{attention::Attention, doubt::Doubt, opened::Opened, words::has_word};
use crate::{
    Result,
    files::{At, fault},
    input,
};

/// The second is Mistral's own.
const CONFIGS: [&str; 2] = ["config.json", "params.json"];
/// Where a multimodal model keeps its language model's settings.
const LANGUAGE_MODEL: [&str; 4] =
    ["thinker_config", "text_config", "llm_config", "language_config"];
const EXPERT_COUNTS: [&str; 7] = [
    "moe_num_experts",
    "n_experts",
    "n_routed_experts",
    "num_experts",
    "num_local_experts",
    "num_moe_experts",
    "num_routed_experts",
];
const LAYER_COUNTS: [&str; 5] =
    ["num_hidden_layers", "num_layers", "n_layers", "decoder_layers", "num_decoder_layers"];
const DENSE_COUNTS: [&str; 3] =
    ["first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"];
const ROUTE_COUNTS: [&str; 5] =
    ["experts_per_token", "moe_k", "moe_topk", "top_k_experts", "num_experts_per_tok"];
const HIDDEN_SIZES: [&str; 3] = ["hidden_size", "d_model", "dim"];
/// Parts of the keys that give the inner size of a feed-forward block.
const WIDTHS: [&str; 6] =
    ["intermediate", "ffn_hidden", "ffn_dim", "d_ff", "hidden_dim", "inter_dim"];
/// The quantisers whose weights mean nothing without scales.
const SCALED: [&str; 6] = ["awq", "compressed-tensors", "fp8", "gptq", "modelopt", "mxfp4"];
/// The starts of the names of architectures whose experts have a gate matrix.
const GATED: [&str; 14] = [
    "bailing", "dbrx", "deepseek", "ernie", "gemma", "glm", "gpt-oss", "hunyuan", "llama",
    "minimax", "mixtral", "olmoe", "phimoe", "qwen",
];

#[derive(Default)]
pub(crate) struct Declared {
    /// Where this is said, for messages.
    pub source: &'static str,
    pub architecture: Option<String>,
    /// The experts in a layer. Layers and towers may differ, so there can be several numbers.
    pub experts: BTreeSet<u64>,
    /// The choices of a router that are no experts. A conversion may store weights for them.
    pub identity_experts: u64,
    /// The layers that must have tensors, draft layers aside.
    pub layers: Option<u32>,
    /// How many of the first layers are dense.
    pub dense_layers: Option<u32>,
    pub first_draft: Option<u32>,
    /// The number that no layer reaches, draft layers included.
    pub all_layers: Option<u32>,
    pub hidden_size: Option<u64>,
    /// The sizes that the experts' input may have, if that is a projection of the hidden state.
    pub latent_sizes: BTreeSet<u64>,
    /// The inner sizes of the feed-forward blocks, of which an expert has one.
    pub widths: BTreeSet<u64>,
    /// Whether counts of experts or widths are lists, so that layers or groups of experts differ.
    pub has_lists: bool,
    /// Whether an expert has a gate matrix beside its up and down matrices.
    pub is_gated: bool,
    /// Whether quantised weights come with tensors of scales.
    pub has_scales: bool,
    /// Whether this is a draft or an adapter for another model.
    pub is_companion: bool,
    pub experts_per_token: Option<u32>,
    /// The tokens of the longest context, which only a GGUF header gives.
    pub trained_context: Option<u32>,
    pub attention: Attention,
}

impl Declared {
    /// Reads the configuration beside `file`. The tensors can be judged without one.
    pub(super) fn beside(file: &Path, doubts: &mut Vec<Doubt>) -> Self {
        let Some(source) = CONFIGS.into_iter().find(|it| file.with_file_name(it).exists()) else {
            return Self::default();
        };
        match read(&file.with_file_name(source)) {
            Ok(config) => Self::of(source, &config),
            Err(error) => {
                let message =
                    format!("The model is not checked against its configuration: {error}.");
                doubts.push(Doubt { message, remedy: "Download that file again." });
                Self::default()
            }
        }
    }

    fn of(source: &'static str, config: &Value) -> Self {
        let mut model = config;
        while let Some(inner) =
            LANGUAGE_MODEL.iter().map(|&it| &model[it]).find(|it| it.is_object())
        {
            model = inner;
        }
        let numbers = |keys: &[&str]| -> Vec<u32> {
            keys.iter().filter_map(|&key| model[key].as_u64()?.try_into().ok()).collect()
        };
        let size = |keys: &[&str]| keys.iter().find_map(|&key| model[key].as_u64());
        let counts = values(config, &|key| EXPERT_COUNTS.contains(&key));
        let widths = values(model, &is_width);
        let counts_drafts =
            |key: &str| has_word(key, &["nextn", "mtp"]) && has_word(key, &["layers", "modules"]);
        let drafts = values(config, &counts_drafts);
        let drafts = integers(&drafts).max().unwrap_or(0).try_into().unwrap_or(u32::MAX);
        let quantiser = config["quantization_config"]["quant_method"].as_str();
        // LongCat counts its layers in two ways, and an encoder and its decoder may differ.
        let layers = numbers(&LAYER_COUNTS);
        Self {
            source,
            architecture: config["model_type"].as_str().map(Into::into),
            experts: integers(&counts).filter(|&count| count > 1).collect(),
            layers: layers.iter().copied().min(),
            dense_layers: numbers(&DENSE_COUNTS).pop(),
            // transformers builds no layer past the count, whether or not the draft is declared.
            first_draft: layers.first().copied(),
            identity_experts: size(&["zero_expert_num"]).unwrap_or(0),
            all_layers: layers.iter().max().map(|it| it.saturating_add(drafts)),
            hidden_size: size(&HIDDEN_SIZES),
            latent_sizes: integers(&values(model, &is_latent_size)).collect(),
            widths: integers(&widths).filter(|&width| width > 0).collect(),
            has_lists: counts.iter().chain(&widths).any(|it| it.is_array()),
            is_gated: matches!(model["hidden_act"].as_str(), Some("silu" | "swiglu"))
                || config["model_type"].as_str().is_some_and(is_gated),
            has_scales: quantiser.is_some_and(|it| SCALED.contains(&it)),
            is_companion: false,
            experts_per_token: numbers(&ROUTE_COUNTS).pop(),
            trained_context: None,
            attention: Attention::of_config(layers.first().copied().unwrap_or(0), model),
        }
    }
}

fn read(path: &Path) -> Result<Value> {
    let parse = |text: Vec<u8>| -> io::Result<Value> {
        // Python writes floats that JSON does not have, as in Mamba's `time_step_limit`.
        let text = String::from_utf8_lossy(&text).replace("Infinity", "0").replace("NaN", "0");
        let mut config =
            serde_json::from_str(&text).map_err(|error| fault!("this is not JSON: {error}"))?;
        make_integers(&mut config);
        Ok(config)
    };
    Opened::new(path)?.text().and_then(parse).at(path)
}

/// Tools that know only floats write a count as `3.0`.
fn make_integers(value: &mut Value) {
    match value {
        Value::Array(values) => values.iter_mut().for_each(make_integers),
        Value::Object(values) => values.values_mut().for_each(make_integers),
        _ => {
            if let Some(count) = value.as_f64().and_then(input::whole) {
                *value = count.into();
            }
        }
    }
}

fn is_width(key: &str) -> bool {
    WIDTHS.iter().any(|it| key.contains(it))
        || (has_word(key, &["moe", "expert"]) && has_word(key, &["size", "dim", "width"]))
}

pub(super) fn is_latent_size(key: &str) -> bool {
    has_word(key, &["moe", "expert"]) && has_word(key, &["latent", "hidden", "embedding"])
}

pub(super) fn is_gated(architecture: &str) -> bool {
    GATED.iter().any(|start| architecture.starts_with(start))
}

/// The values of the keys that are wanted, at any depth of `config`.
fn values<'a>(config: &'a Value, is_wanted: &dyn Fn(&str) -> bool) -> Vec<&'a Value> {
    let mut found = Vec::new();
    for (key, value) in config.as_object().into_iter().flatten() {
        found.extend(is_wanted(key).then_some(value));
        found.extend(values(value, is_wanted));
    }
    found
}

/// The integers among `values`, and in those that are lists.
fn integers(values: &[&Value]) -> impl Iterator<Item = u64> {
    let each = values.iter().flat_map(|&it| it.as_array().into_iter().flatten().chain([it]));
    each.filter_map(Value::as_u64)
}
