//! ggml's pool of temporary VRAM, in which its kernels convert their operands.
//!
//! Each backend has a pool. It grows without calling our hooks, keeps what it has taken, and aborts if the
//! driver refuses. The reserve covers a usual batch. For more, as with the attention scores of a
//! prompt when flash attention is off, the caches must make room before the graph runs.

use std::ffi::{CStr, c_void};

use expert_memory::Config;
use parking_lot::Mutex;

use super::{
    Gpu,
    pieces::{Graph, sources},
};
use crate::ggml::{Ptr, sys::*};

static POOLS: Mutex<Vec<(Ptr<c_void>, Pool)>> = Mutex::new(Vec::new());

#[derive(Default)]
struct Pool {
    /// The size for which room was last made.
    bytes: u64,
    /// The last graph's `uid`, or zero if it had none. A graph that is reused is not sized again.
    uid: u64,
}

impl Pool {
    /// Small growths add up, until together they are half of the `reserve`.
    fn grow_to(&mut self, needed: u64, reserve: u64) -> Option<u64> {
        let growth = needed.checked_sub(self.bytes).filter(|&growth| growth > reserve / 2)?;
        self.bytes = needed;
        Some(growth)
    }
}

/// What `graph` may add to its backend's pool, unless the reserve covers that.
pub fn growth(gpu: &Gpu, graph: Graph) -> Option<u64> {
    let mut pools = POOLS.lock();
    let position = pools.iter().position(|(backend, _)| backend.0 == graph.backend);
    let position = position.unwrap_or_else(|| {
        pools.push((Ptr(graph.backend), Pool::default()));
        pools.len() - 1
    });
    let pool = &mut pools[position].1;
    if graph.raw.uid != 0 && graph.raw.uid == pool.uid {
        return None;
    }
    pool.uid = graph.raw.uid;
    let needed = graph.computed().map(|(_, node)| temporary_bytes(gpu, node)).max()?;
    let reserve = gpu.target.vram_reserve.unwrap_or_else(|| Config::default().vram_reserve);
    pool.grow_to(needed, reserve)
}

/// `backend` is about to be freed, and its pool with it.
pub fn forget(backend: ggml_backend_t) {
    POOLS.lock().retain(|(known, _)| known.0 != backend);
}

/// About the most that ggml's CUDA backend takes from the pool for `node`.
fn temporary_bytes(gpu: &Gpu, node: &ggml_tensor) -> u64 {
    // SAFETY: the type is one that ggml has accepted.
    let is_quantised = |it: &ggml_tensor| unsafe { (gpu.compute.api.ggml_is_quantized)(it.r#type) };
    let mut operands = sources(node);
    let (Some(first), Some(second)) = (operands.next(), operands.next()) else { return 0 };
    if node.op == gpu.compute.mul_mat || node.op == gpu.compute.mul_mat_id {
        return match first.r#type {
            // The input becomes 8 bits, with scales.
            _ if is_quantised(first) => inputs(first, node) * 9 / 8,
            // The input and the result are sorted by expert.
            _ if node.op == gpu.compute.mul_mat_id => converted_bytes(first, node, 4),
            GGML_TYPE_F32 => 0,
            _ => converted_bytes(first, node, 2),
        };
    }
    // Before API version 3, flash attention converts all quantised keys and values in the pool.
    // SAFETY: the node is live, and its description is a C string.
    let name = || unsafe { CStr::from_ptr((gpu.ggml.api.ggml_op_desc)(node)) };
    if gpu.ggml.version < 3 && is_quantised(second) && name() == c"FLASH_ATTN_EXT" {
        return (numbers(second) + operands.next().map_or(0, numbers)) * 2;
    }
    0
}

/// Copies of the input and of the `product` of a `matrix`, with numbers of this size.
fn converted_bytes(matrix: &ggml_tensor, product: &ggml_tensor, number_bytes: u64) -> u64 {
    (inputs(matrix, product) + numbers(product)) * number_bytes
}

/// The numbers that `matrix` is multiplied by. With experts, each id has its own copy of its row.
fn inputs(matrix: &ggml_tensor, product: &ggml_tensor) -> u64 {
    numbers(product) / product.ne[0] as u64 * matrix.ne[0] as u64
}

fn numbers(tensor: &ggml_tensor) -> u64 {
    tensor.ne.iter().product::<i64>() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn a_prompt_without_flash_attention_has_all_its_scores_converted() {
        let tensor = |ne| ggml_tensor { ne, ..ggml_tensor::default() };
        let (values, product) = (tensor([4096, 128, 4, 1]), tensor([128, 4096, 32, 1]));
        assert_eq!(converted_bytes(&values, &product, 2), (1024 + 32) * MIB);
    }

    #[test]
    fn room_is_made_once_for_what_the_reserve_does_not_cover() {
        let mut pool = Pool::default();
        let growths = [200, 400, 400, 100, 700, 800].map(|needed| pool.grow_to(needed, 700));
        assert_eq!(growths, [None, Some(400), None, None, None, Some(400)]);
    }
}
