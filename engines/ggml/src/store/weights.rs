//! A model's tensors as a source of experts.
//!
//! They are read from llama.cpp's own mapping, so the store has just the tensors that llama.cpp left
//! in RAM, whatever the files and the architecture.

use std::{
    collections::{BTreeMap, HashMap},
    io,
};

use anyhow::{Result, ensure};
use expert_memory::{Catalog, Expert, ExpertId, ExpertSource, Part};

use super::Gpu;
use crate::{
    ggml::{self, sys::ggml_tensor},
    mapped::Bytes,
};

/// ggml's kernels read a quantised row on to the next multiple of so many weights. They multiply
/// what they find there by zero, so it must not be infinite.
const ROW_PADDING: i64 = 512;

pub struct Weights {
    catalog: Catalog,
    /// By layer and part.
    parts: BTreeMap<u32, Vec<Bytes>>,
    /// By the address of ggml's tensor: its layer and part.
    places: HashMap<usize, (u32, usize)>,
    pub tail_padding: usize,
    /// The largest cache in which no array has more blocks than ggml's kernels can count.
    pub max_cache_bytes: u64,
}

/// Whether a tensor of this name in its layer belongs to the routed experts: one of their matrices, or
/// that matrix's biases or scales.
pub fn is_of_experts(name: &str) -> bool {
    let matrix = name.strip_prefix("ffn_").and_then(|rest| rest.split_once("_exps."));
    matches!(matrix, Some(("gate" | "up" | "gate_up" | "down", _)))
}

pub fn is_matrix(tensor: &ggml_tensor) -> bool {
    tensor.name().ends_with(".weight")
}

impl Weights {
    /// Each tensor comes with its layer and its bytes.
    pub fn new<'a>(
        gpu: &Gpu,
        tensors: impl IntoIterator<Item = (u32, &'a ggml_tensor, Bytes)>,
    ) -> Result<Self> {
        let api = &gpu.compute.api;
        let mut layers = BTreeMap::<u32, Vec<&ggml_tensor>>::new();
        let (mut parts, mut places) = (BTreeMap::<u32, Vec<Bytes>>::new(), HashMap::new());
        for (layer, tensor, bytes) in tensors {
            let of_layer = layers.entry(layer).or_default();
            places.insert((&raw const *tensor).addr(), (layer, of_layer.len()));
            of_layer.push(tensor);
            parts.entry(layer).or_default().push(bytes);
        }

        let (mut experts, mut tail_padding, mut max_cache_bytes) = (Vec::new(), 0, u64::MAX);
        for (&layer, tensors) in &layers {
            let (count, mut of_expert) = (tensors[0].ne[2], Vec::new());
            let expert_bytes: usize = tensors.iter().map(|tensor| tensor.nb[2]).sum();
            for tensor in tensors {
                let name = tensor.name();
                ensure!(
                    tensor.ne[2..] == [count, 1],
                    "{name} has another number of experts than its layer"
                );
                let (kind, rest) = (tensor.r#type, tensor.ne[0] % ROW_PADDING);
                // SAFETY: the type is one that ggml has accepted.
                let (dtype, is_quantised) = unsafe {
                    (ggml::text((api.ggml_type_name)(kind)), (api.ggml_is_quantized)(kind))
                };
                if rest > 0 && is_quantised {
                    // SAFETY: as above, and both numbers are whole blocks.
                    let padding = unsafe { (api.ggml_row_size)(kind, ROW_PADDING - rest) };
                    tail_padding = tail_padding.max(padding);
                }
                let (columns, rows) = (tensor.dim(0), tensor.dim(1));
                // A tenth is left for the ring, and for padding.
                let slots = i32::MAX as u64 / 10 * 9 / (tensor.nb[2] / tensor.nb[0]) as u64;
                max_cache_bytes = max_cache_bytes.min(slots * expert_bytes as u64);
                let shape = vec![rows as u64, columns as u64];
                of_expert
                    .push(Part::new(name, tensor.nb[2]).typed(dtype.to_ascii_uppercase(), shape));
            }
            let expert = |number| Expert::new(ExpertId::new(layer, number), of_expert.clone());
            experts.extend((0..count as u32).map(expert));
        }
        Ok(Self { catalog: Catalog::new(experts)?, parts, places, tail_padding, max_cache_bytes })
    }

    /// The layer and the part that `tensor` is, if it is one of these.
    pub fn place_of(&self, tensor: *const ggml_tensor) -> Option<(u32, usize)> {
        self.places.get(&tensor.addr()).copied()
    }

    /// The position of `layer` among the layers.
    pub fn position_of(&self, layer: u32) -> usize {
        self.parts.range(..layer).count()
    }

    pub fn layers(&self) -> usize {
        self.parts.len()
    }

    /// The most experts in one layer.
    pub fn longest_layer(&self) -> usize {
        self.catalog.layers().map(<[_]>::len).max().unwrap_or(0)
    }

    /// The tensor of a part, and where in it `offset` of the expert's share is.
    fn locate(&self, id: ExpertId, part: usize, offset: usize) -> io::Result<(&Bytes, usize)> {
        let expert = self.catalog.expert(id).map_err(io::Error::other)?;
        Ok((&self.parts[&id.layer][part], id.expert as usize * expert.parts[part].bytes + offset))
    }
}

impl ExpertSource for Weights {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn read(&self, id: ExpertId, part: usize, offset: usize, into: &mut [u8]) -> io::Result<()> {
        let (tensor, start) = self.locate(id, part, offset)?;
        tensor.read(start, into)
    }
}
