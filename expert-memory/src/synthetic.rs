//! Models and routing made from a seed, for demonstrations, tests and benchmarks.

use std::{
    io::{self, Seek, SeekFrom, Write},
    path::Path,
};

use hostpin_hal::threads;
use serde_json::json;
use tempfile::NamedTempFile;

use crate::{Catalog, Error, Model, Result, Trace, model, save::Kind};

const SAFETENSORS: Kind = Kind { name: "in safetensors", is_at: model::is_safetensors };

/// What one thread writes at a time. It is generated in pieces that stay in the CPU's cache.
const SPAN_BYTES: u64 = 16 << 20;
const PIECE_BYTES: usize = 1 << 20;
/// Tokens between two changes of a layer's popularity.
const DRIFT_TOKENS: usize = 16;

/// A model of pseudo-random bytes, none of them zero, that is written as one safetensors file.
///
/// ```
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.safetensors");
/// // Two layers of eight experts, each expert in three parts.
/// let layers = vec![vec![4096, 1024, 1024], vec![8192, 1024, 1024]];
/// let model = expert_memory::SyntheticModel::new(layers, 8).seed(7).write(&path)?;
/// assert_eq!(model.catalog().bytes(), 8 * (6144 + 10240));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct SyntheticModel {
    layers: Vec<Vec<usize>>,
    experts_per_layer: u32,
    seed: u64,
}

impl SyntheticModel {
    /// `layers` holds, for each layer, the bytes of each part of one of its experts.
    pub fn new(layers: Vec<Vec<usize>>, experts_per_layer: u32) -> Self {
        Self { layers, experts_per_layer, seed: 0 }
    }

    /// The 48 layers and three expert sizes (1.2 to 1.5 MB) of Qwen3.8-Flash-Next in IQ2_XS, with
    /// the fewest experts in a layer that make at least `bytes` in all.
    pub fn iq2_xs(bytes: u64) -> Self {
        let layer = |index: usize| {
            let gate = match index {
                _ if index % 16 == 1 => 358_400,
                ..44 if index % 4 == 2 => 422_400,
                _ => 524_800,
            };
            vec![460_800, gate, gate]
        };
        let one = Self::new((0..48).map(layer).collect(), 1);
        let experts = bytes.div_ceil(one.bytes()).clamp(1, u32::MAX.into());
        Self { experts_per_layer: experts as u32, ..one }
    }

    /// Chooses the bytes. The same seed always gives the same file.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The bytes of all experts.
    pub fn bytes(&self) -> u64 {
        let each = self.layers.iter().flatten().map(|&part| part as u64);
        each.fold(0, u64::saturating_add).saturating_mul(self.experts_per_layer.into())
    }

    /// Writes the file on all cores, replacing any safetensors file at `path`, and opens it.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<Model> {
        let bytes = self.bytes();
        if !(1..1 << 60).contains(&bytes) {
            return Err(Error::Invalid(format!("a model cannot have {bytes} bytes of experts")));
        }
        let header = self.header();
        SAFETENSORS.save(path.as_ref(), |file| {
            file.as_file().write_all(&header)?;
            file.as_file().set_len(header.len() as u64 + bytes)?;
            // In order, so that the file system extends one region and not one for each thread.
            let starts = (0..bytes).step_by(SPAN_BYTES as usize);
            let write = |start| {
                self.write_span(file, header.len() as u64, start, SPAN_BYTES.min(bytes - start))
            };
            threads::try_map(threads::cores(), starts, write).map(drop)
        })?;
        Model::open(path)
    }

    fn header(&self) -> Vec<u8> {
        let (experts, mut end) = (u64::from(self.experts_per_layer), 0);
        let mut tensors = serde_json::Map::new();
        for (layer, parts) in self.layers.iter().enumerate() {
            let digits = parts.len().to_string().len();
            for (part, &bytes) in parts.iter().enumerate() {
                let offsets = [end, end + experts * bytes as u64];
                end = offsets[1];
                tensors.insert(
                    format!("model.layers.{layer}.mlp.experts.part{part:0digits$}"),
                    json!({"dtype": "U8", "shape": [experts, 1, bytes], "data_offsets": offsets}),
                );
            }
        }
        let mut text = serde_json::Value::Object(tensors).to_string().into_bytes();
        text.resize(text.len().next_multiple_of(8), b' ');
        [(text.len() as u64).to_le_bytes().into(), text].concat()
    }

    fn write_span(&self, file: &NamedTempFile, data: u64, start: u64, len: u64) -> io::Result<()> {
        let mut file = file.reopen()?;
        file.seek(SeekFrom::Start(data + start))?;
        let mut random = Random(Random(self.seed).next() ^ Random(start).next());
        let mut words = vec![[0; 8]; PIECE_BYTES.min(len as usize).div_ceil(8)];
        for done in (0..len as usize).step_by(PIECE_BYTES) {
            words.fill_with(|| (random.next() | 0x0101_0101_0101_0101).to_le_bytes());
            file.write_all(&words.as_flattened()[..PIECE_BYTES.min(len as usize - done)])?;
        }
        Ok(())
    }
}

impl Trace {
    /// Routes `tokens` tokens to `top_k` different experts in each layer, or to all of a layer
    /// that has fewer. A few experts get most of the tokens, and which ones drifts.
    pub fn synthetic(catalog: &Catalog, tokens: usize, top_k: usize, seed: u64) -> Result<Self> {
        let mut random = Random(seed);
        // Each layer's experts, most popular first.
        let mut layers: Vec<Vec<_>> =
            catalog.layers().map(|layer| layer.iter().map(|it| it.id).collect()).collect();
        layers.iter_mut().for_each(|layer| layer.sort_by_cached_key(|_| random.next()));
        let (mut trace, mut chosen) = (Self::empty(catalog), Vec::new());
        for token in 1..=tokens {
            for layer in &mut layers {
                let count = layer.len();
                if token.is_multiple_of(DRIFT_TOKENS) {
                    layer.swap(random.skewed(count), random.next() as usize % count);
                }
                chosen.clear();
                while chosen.len() < top_k.min(count) {
                    let ranks = (random.skewed(count)..).take(count);
                    chosen
                        .extend(ranks.map(|it| layer[it % count]).find(|it| !chosen.contains(it)));
                }
                trace.push(&chosen).map_err(|cause| Error::Invalid(cause.to_string()))?;
            }
        }
        Ok(trace)
    }
}

/// SplitMix64. It is spelled out so that no update of a dependency changes what a seed gives.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    /// A rank below `count`. The first quarter gets 63% of the draws.
    fn skewed(&mut self, count: usize) -> usize {
        let uniform = (self.next() >> 11) as f64 / (1u64 << 53) as f64;
        (uniform * uniform * uniform * count as f64) as usize
    }
}
