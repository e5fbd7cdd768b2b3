//! What llama.cpp keeps for each layer, from the GGUF keys.

use super::{
    Attention, Kept, Row, SLOTS,
    architectures::{self, Indexer, LISTED, Memory, Windows},
    ends_group,
};
use crate::model::{gguf::Header, limits::MAX_LAYERS};

/// GLM 5.2 is told from its predecessors by this length of context.
const GLM_5_2_CONTEXT: u128 = 1 << 20;

impl Attention {
    /// `layers` leaves out the draft layers.
    pub(in crate::model) fn of_gguf(layers: u32, header: &Header) -> Self {
        let kept = || {
            let architecture = header.architecture.as_deref()?;
            let memory = architectures::memory(architecture)?;
            let layers = (1..=MAX_LAYERS).contains(&layers.into()).then_some(layers as usize)?;
            let mut kept = Vec::new();
            for index in 0..layers {
                kept.extend(Layer { header, architecture, layers, index }.kept(memory)?);
            }
            Some(kept)
        };
        Self(kept())
    }
}

#[derive(Clone, Copy)]
struct Layer<'a> {
    header: &'a Header,
    architecture: &'a str,
    layers: usize,
    index: usize,
}

impl Layer<'_> {
    fn kept(self, memory: Memory) -> Option<Vec<Kept>> {
        let has_heads = self.kv_heads()? > 0;
        match memory {
            Memory::Nothing => Some(vec![]),
            Memory::Full => self.attention(None),
            Memory::Sliding(windows) => self.attention(self.window(windows)?),
            Memory::Nemotron if self.get("feed_forward_length").unwrap_or(0) > 0 => Some(vec![]),
            Memory::HybridByHeads | Memory::Nemotron if has_heads => self.attention(None),
            Memory::HybridByInterval(interval) if self.attends(interval) => self.attention(None),
            Memory::HybridByHeads | Memory::Nemotron | Memory::HybridByInterval(_) => {
                Some(vec![Kept::State { numbers: self.state()? + self.ngram_state().unwrap_or(0) }])
            }
            Memory::Lightning if self.attends(8) => self.attention(None),
            Memory::Lightning => {
                Some(vec![Kept::State { numbers: self.head("key")?.pow(2) * self.heads()? }])
            }
            Memory::Inkling => {
                let channels =
                    2 * (self.kv_heads()? * self.head("key")? + self.get("embedding_length")?);
                let numbers = channels * self.history("shortconv.l_cache")?;
                Some(
                    [self.attention(self.window(LISTED)?)?, vec![Kept::State { numbers }]].concat(),
                )
            }
            Memory::Zaya => {
                let (heads, size) = (self.kv_heads()?, self.head("key")?);
                let convolutions =
                    2 * self.history("ssm.conv_kernel")? * (self.heads()? + heads) * size;
                let numbers = convolutions + heads * size / 2;
                Some([self.attention(None)?, vec![Kept::State { numbers }]].concat())
            }
            Memory::DeepSeek4 => self.compressed(false),
            Memory::DeepSeek41 => self.compressed(true),
        }
    }

    /// The keys and values, of a window or of the whole context, and the indexer's keys.
    fn attention(self, window: Option<u128>) -> Option<Vec<Kept>> {
        let head = |kind: &str| {
            let own = window.and_then(|_| self.get(&format!("attention.{kind}_length_swa")));
            own.or_else(|| self.head(kind))
        };
        // Latent attention makes its values from the keys.
        let is_latent = self.get("attention.key_length_mla").is_some_and(|it| it > 0);
        let values = if is_latent { 0 } else { head("value")? };
        let row = match self.shares_kv() {
            true => Row::default(),
            false => {
                Row { keys: self.kv_heads()? * head("key")?, values: self.kv_heads()? * values }
            }
        };
        Some(match window {
            Some(window) => vec![Kept::Window { row, window, sequences: SLOTS }],
            None => {
                let indexer = self.indexer_row(values).unwrap_or_default();
                vec![Kept::Cells { row }, Kept::Cells { row: indexer }]
            }
        })
    }

    /// Whether the layer reads the keys and values of an earlier one.
    fn shares_kv(self) -> bool {
        let shared =
            self.get("attention.shared_kv_layers").filter(|_| self.architecture == "gemma4");
        self.get("attention.kv_source_map").is_some_and(|source| source != self.index as u128)
            || self.index as u128 + shared.unwrap_or(0) >= self.layers as u128
    }

    /// `values` is the size of a head's values in the layer's own cache.
    fn indexer_row(self, values: u128) -> Option<Row> {
        let size = self.get("attention.indexer.key_length")?;
        let (is_usual, row) = match architectures::indexer(self.architecture)? {
            Indexer::Always => return Some(Row::of_keys(size)),
            Indexer::All(vectors) => (true, Row::of_keys(vectors * size)),
            Indexer::Glm => {
                let is_older = self.get("context_length")? < GLM_5_2_CONTEXT;
                (is_older || self.index < 2 || self.index % 4 == 2, Row::of_keys(size))
            }
            // This cache has room for values too.
            Indexer::AfterDense => {
                let dense = self.get("leading_dense_block_count").unwrap_or(0);
                (self.index as u128 >= dense, Row { keys: size, values })
            }
            Indexer::Qwen => {
                let ratios = self.list("attention.compress_ratios").unwrap_or_default();
                let vectors = if ratios.iter().any(|&it| it > 0) { 2 } else { 1 };
                return Some(Row::of_keys(vectors * size));
            }
        };
        self.get("attention.indexer.types").map_or(is_usual, |it| it != 0).then_some(row)
    }

    /// The layer's window if it has one. The outer `None` means that the keys do not say.
    fn window(self, windows: Windows) -> Option<Option<u128>> {
        let window = match self.get("attention.sliding_window") {
            Some(0) => return Some(None),
            None if self.architecture != "llama4" => return Some(None),
            given => windows.fixed.or(given),
        };
        let key = "attention.sliding_window_pattern";
        let slides = match self.list(key) {
            Some(list) => list.get(self.index).is_some_and(|&it| it != 0),
            None => match self.get(key).or(windows.period)? {
                0 => true,
                period if windows.full_first => !(self.index as u128).is_multiple_of(period),
                period => !ends_group(self.index, period),
            },
        };
        Some(window.filter(|_| slides))
    }

    fn attends(self, interval: u128) -> bool {
        match self.get("attention.recurrent_layers") {
            Some(is_recurrent) => is_recurrent == 0,
            None => ends_group(self.index, self.get("full_attention_interval").unwrap_or(interval)),
        }
    }

    /// The numbers of a short convolution, of Kimi's delta attention, or of Mamba and its like.
    fn state(self) -> Option<u128> {
        if let Some(history) = self.history("shortconv.l_cache") {
            return Some(history * self.get("embedding_length")?);
        }
        let history = self.history("ssm.conv_kernel");
        if let Some(size) = self.get("kda.head_dim").filter(|&it| it > 0) {
            return Some(self.heads()? * size * (3 * history.unwrap_or(3) + size));
        }
        // Without these keys llama.cpp has no state either.
        let [inner, state, groups] = ["inner_size", "state_size", "group_count"]
            .map(|key| self.get(&format!("ssm.{key}")).unwrap_or(0));
        Some(history.unwrap_or(0) * (inner + 2 * groups * state) + state * inner)
    }

    /// The history of the convolution over an n-gram table's rows.
    fn ngram_state(self) -> Option<u128> {
        self.list("ple.layers")?.iter().find(|&&it| it == self.index as u64)?;
        let width = self.get("hyper_connection.count")? * self.get("embedding_length")?;
        let tokens = self.history("ple.conv_kernel")? * self.get("ple.ngram_size")?;
        Some(u64::try_from(width * tokens).ok()?.into())
    }

    /// DeepSeek V4's window, compressed keys, and the state that compresses them.
    fn compressed(self, is_v41: bool) -> Option<Vec<Kept>> {
        let (keys, index) = (self.head("key")?, self.get("attention.indexer.key_length")?);
        let (row, window) = (self.kv_heads()? * keys, self.get("attention.sliding_window")?);
        let mut kept = vec![Kept::Window { row: Row::of_keys(SLOTS * row), window, sequences: 1 }];
        let ratio = self.get("attention.compress_ratios")?;
        let (row, state_row) = match ratio {
            0 => return Some(kept),
            _ if is_v41 => {
                if !self.list("attention.kv_source_layers")?.contains(&(self.index as u64)) {
                    return Some(kept);
                }
                (keys + index, keys)
            }
            // These blocks overlap, so the state has twice the tokens at twice the width.
            4 => (row + index, 4 * (keys + index)),
            _ => (row, keys),
        };
        // The state has a score for each number.
        kept.extend([
            Kept::Compressed { row: Row::of_keys(row), ratio },
            Kept::State { numbers: 2 * ratio * state_row },
        ]);
        Some(kept)
    }

    /// The size of a head's `key` or `value`.
    fn head(self, kind: &str) -> Option<u128> {
        let otherwise = || self.get("embedding_length")?.checked_div(self.heads()?);
        self.get(&format!("attention.{kind}_length")).or_else(otherwise)
    }

    /// llama.cpp sizes heads and states by the first layer's count.
    fn heads(self) -> Option<u128> {
        Self { index: 0, ..self }.get("attention.head_count")
    }

    fn kv_heads(self) -> Option<u128> {
        self.get("attention.head_count_kv").or_else(|| self.get("attention.head_count"))
    }

    /// The earlier tokens that a convolution with the kernel size of `key` needs.
    fn history(self, key: &str) -> Option<u128> {
        self.get(key)?.checked_sub(1)
    }

    /// A key's value, or this layer's if it is a list. It has 32 bits, as in llama.cpp, so a
    /// product of three cannot overflow.
    fn get(self, key: &str) -> Option<u128> {
        let one = self.header.integers.get(&format!("{}.{key}", self.architecture));
        let value = one.or_else(|| self.list(key)?.get(self.index))?;
        u32::try_from(*value).ok().map(u128::from)
    }

    fn list(&self, key: &str) -> Option<&[u64]> {
        self.header.by_layer.get(&format!("{}.{key}", self.architecture)).map(Vec::as_slice)
    }
}
