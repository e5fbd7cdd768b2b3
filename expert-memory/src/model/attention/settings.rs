//! The settings of llama.cpp that change the size of a context.

use std::{fmt, str::FromStr};

use crate::{Error, Result, model::gguf};

/// The types that llama.cpp allows for a KV cache.
const CACHE_TYPES: [&str; 10] =
    ["f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"];
/// So many numbers are whole blocks in each of those types.
const BLOCK: u64 = 32;

/// How llama.cpp keeps a context. The default is llama.cpp's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ContextSettings {
    /// `--ubatch-size`. Each sliding window has room for one such batch more.
    pub batch: u64,
    /// `--cache-type-k`.
    pub keys: CacheType,
    /// `--cache-type-v`.
    pub values: CacheType,
    /// `--swa-full`, with which a sliding window takes as much as the whole context.
    pub full_windows: bool,
}

/// The type of a KV cache's numbers. It is parsed from llama.cpp's name, such as `q8_0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheType {
    name: &'static str,
    block_bytes: u64,
}

impl Default for ContextSettings {
    fn default() -> Self {
        let f16 = CacheType { name: "f16", block_bytes: 2 * BLOCK };
        Self { batch: 512, keys: f16, values: f16, full_windows: false }
    }
}

impl CacheType {
    pub(super) fn bytes(self, numbers: u128) -> u128 {
        numbers.saturating_mul(self.block_bytes.into()) / u128::from(BLOCK)
    }
}

impl FromStr for CacheType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = CACHE_TYPES.into_iter().find(|name| name.eq_ignore_ascii_case(text));
        let sized = |name: &'static str| {
            Some(Self { name, block_bytes: gguf::row_bytes(&name.to_ascii_uppercase(), BLOCK)? })
        };
        let all = CACHE_TYPES.join(", ");
        name.and_then(sized).ok_or_else(|| Error::Invalid(format!("{text:?} is not one of {all}")))
    }
}

impl fmt::Display for CacheType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name)
    }
}
