//! llama.cpp's importance matrix, which counts the tokens that reached each expert.

use std::{
    collections::BTreeMap,
    io::{self, Read},
};

use crate::{
    Catalog, ExpertId,
    files::refuse,
    input::{self, word},
    model::gguf::{Header, Tensor},
};

const F32: u32 = 0;

pub(super) fn read(mut bytes: impl Read, catalog: &Catalog) -> io::Result<Vec<(ExpertId, f64)>> {
    let header = Header::read(&mut bytes)?;
    if header.file_type != "imatrix" {
        refuse!("this GGUF file is not an importance matrix");
    }
    let tensors: Vec<_> = header.tensors.iter().filter_map(counted).collect();
    if tensors.is_empty() {
        refuse!("this importance matrix counts no experts; it is of a dense model");
    }
    let found: BTreeMap<_, _> = tensors.iter().map(|&(layer, size, _)| (layer, size)).collect();
    let model: Vec<_> = catalog.layers().map(|it| (it[0].id.layer, it.len())).collect();
    // llama-imatrix runs no draft layer, and a model need not say that its last layer is one.
    let is_enough = catalog.layer_counts().contains(&found.len()) || found.len() + 1 == model.len();
    if !is_enough || !model.starts_with(&Vec::from_iter(found.clone())) {
        let found = input::geometry(found.into_values());
        return Err(input::mismatch(format_args!("the profile has {found}"), catalog));
    }

    let (mut counts, mut position) = (Vec::new(), header.bytes);
    for (layer, experts, Tensor { name, type_id, offset, .. }) in tensors {
        if *type_id != F32 || *offset < position {
            refuse!("{name} is not a tensor of 32-bit floats with bytes of its own");
        }
        io::copy(&mut bytes.by_ref().take(offset - position), &mut io::sink())?;
        for expert in 0..experts as u32 {
            let id = input::known(ExpertId::new(layer, expert), catalog)?;
            counts.push((id, f32::from_bits(word(&mut bytes)?).into()));
        }
        position = offset + 4 * experts as u64;
    }
    Ok(counts)
}

/// The layer and the number of experts of a tensor of counts. Every expert has a down projection.
fn counted(tensor: &Tensor) -> Option<(u32, usize, &Tensor)> {
    let layer = tensor.name.strip_prefix("blk.")?.strip_suffix(".ffn_down_exps.weight.counts")?;
    let experts = tensor.shape.iter().copied().fold(1, u64::saturating_mul);
    Some((layer.parse().ok()?, experts.try_into().ok()?, tensor))
}
