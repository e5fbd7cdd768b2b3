//! How much a model keeps of a context: llama.cpp's sizes for GGUF, and transformers' for a
//! `config.json`.

mod architectures;
mod config;
mod gguf;
mod settings;

pub use self::settings::{CacheType, ContextSettings};

/// Recurrent state has 32 bits, whatever the types of the KV cache.
const STATE_BYTES: u128 = 4;
/// The sequences of llama-server by default. They share one KV cache.
const SLOTS: u128 = 4;
/// llama.cpp rounds the cells of each KV cache up to a multiple of this.
const CELL_PADDING: u128 = 256;

/// `None` if the model does not say, or has a kind of attention that is not known here.
#[derive(Clone, Default)]
pub(crate) struct Attention(Option<Vec<Kept>>);

/// The counts of numbers that a token or a cell has.
#[derive(Clone, Copy, Default)]
struct Row {
    keys: u128,
    values: u128,
}

/// One thing that a layer keeps.
#[derive(Clone, Copy)]
enum Kept {
    /// transformers' cache, which has exactly the last `window` tokens.
    Tokens { row: Row, window: u128 },
    /// llama.cpp's cache of the whole context.
    Cells { row: Row },
    /// llama.cpp's cache of a window for each of `sequences`, and of one batch.
    Window { row: Row, window: u128, sequences: u128 },
    /// llama.cpp's cache of a cell for each `ratio` tokens, which each slot has for itself.
    Compressed { row: Row, ratio: u128 },
    /// Recurrent state, which each slot has for itself.
    State { numbers: u128 },
}

impl Row {
    fn of_keys(keys: u128) -> Self {
        Self { keys, values: 0 }
    }
}

impl Attention {
    /// For a context of `tokens`.
    pub fn bytes(&self, tokens: u64, settings: &ContextSettings) -> Option<u64> {
        let (tokens, batch) = (u128::from(tokens), u128::from(settings.batch));
        let padded = |cells: u128| cells.next_multiple_of(CELL_PADDING);
        let times = |row: Row, cells: u128| {
            let keys = settings.keys.bytes(row.keys.saturating_mul(cells));
            keys.saturating_add(settings.values.bytes(row.values.saturating_mul(cells)))
        };
        let bytes = self.0.as_ref()?.iter().map(|kept| match *kept {
            Kept::Tokens { row, window } => times(row, tokens.min(window)),
            Kept::Cells { row } => times(row, padded(tokens)),
            Kept::Window { row, .. } if settings.full_windows => times(row, padded(tokens)),
            Kept::Window { row, window, sequences } => {
                times(row, padded(tokens.min(window * sequences + batch)))
            }
            Kept::Compressed { row, ratio } => times(row, SLOTS * padded(tokens.div_ceil(ratio))),
            Kept::State { numbers } => STATE_BYTES * SLOTS * numbers,
        });
        Some(bytes.fold(0, u128::saturating_add).try_into().unwrap_or(u64::MAX))
    }
}

/// Whether `layer` is the last of a group of `interval` layers.
fn ends_group(layer: usize, interval: u128) -> bool {
    (layer as u128 + 1).is_multiple_of(interval)
}
