//! Proving the whole path on a small product, before a model depends on it.
//!
//! ggml's structs have changed within an API version, and a stride that a kernel does not expect
//! gives wrong numbers with no error. So a corner of the model's own experts is multiplied twice: from
//! a store, and from a copy on the device.

use std::{ptr, sync::Arc};

use anyhow::{Result, ensure};
use hostpin_hal::Backend;

use super::{Gpu, pieces::Graph, server::Server, sizing, weights::Weights};
use crate::{
    ggml::{Context, sys::*},
    mapped::Bytes,
};

const EXPERTS: usize = 8;
const ROUTED: usize = 2;
const MAX_ROWS: usize = 128;
/// A step three times, so that it is captured and launched again, and then whole layers.
const BATCHES: [usize; 4] = [2, 2, 2, 192];
/// Of the largest result. Another expert's weights would be off by far more.
const TOLERANCE: f32 = 0.02;

/// A backend of its own, so that the test leaves nothing in llama.cpp's pools.
struct TestBackend(&'static Gpu, ggml_backend_t);

pub fn run(
    gpu: &'static Gpu,
    backend: &Arc<dyn Backend>,
    model: &ggml_tensor,
    bytes: &Bytes,
) -> Result<()> {
    let (rows, experts) = (model.dim(1).min(MAX_ROWS), model.dim(2).min(EXPERTS));
    let mut corner = vec![0; experts * rows * model.nb[1]];
    for (expert, into) in corner.chunks_mut(rows * model.nb[1]).enumerate() {
        bytes.read(expert * model.nb[2], into)?;
    }
    let (context, ggml_backend) = (Context::new(&gpu.compute.api), TestBackend::new(gpu)?);
    let shape = [model.ne[0], rows as i64, experts as i64];
    let (_, [stored, ..]) = context.product(model.r#type, shape, [1, 1]);
    // SAFETY: the context has the tensor, and `corner` outlives the server.
    let weights = unsafe { Weights::new(gpu, [(0, &*stored, Bytes::of(&corner))]) }?;
    let mut config = sizing::for_ggml(&**backend, &weights, ROUTED);
    (config.vram_budget, config.vram_reserve) = (Some(corner.len() as u64 / 2), 0);
    (config.pin_reserve, config.threads) = (Some(0), 1.try_into().ok());
    let mut server = Server::load(gpu, backend.clone(), Arc::new(weights), &config)?;

    let most = [corner.len(), BATCHES[3] * model.dim(0).max(ROUTED * rows) * size_of::<f32>()];
    // Each of the four tensors gets as much, which leaves zeros after the weights.
    let each = (most[0].max(most[1]) + config.tail_padding).next_multiple_of(256);
    let scratch = gpu.scratch(4 * each)?;
    let mut product = None;
    for (round, tokens) in BATCHES.into_iter().enumerate() {
        product.take_if(|(_, last_tokens)| *last_tokens != tokens);
        let make = || {
            (
                context.product(model.r#type, shape, [ROUTED.min(experts) as i64, tokens as i64]),
                tokens,
            )
        };
        let ((graph, tensors), _) = *product.get_or_insert_with(make);
        let [resident, input, ids, result] = tensors;
        // SAFETY: the tensors are the context's, and each gets memory of its own that is long enough.
        unsafe {
            for (number, tensor) in tensors.into_iter().enumerate() {
                (*tensor).buffer = scratch.buffer;
                (*tensor).data =
                    ptr::without_provenance_mut(scratch.address as usize + number * each);
            }
            let (routed, columns) = ((*ids).dim(0), model.dim(0));
            let id = |at: usize| ((3 * (at / routed + round) + at % routed) % experts) as i32;
            let value = |at: usize| (at * 7 % 11) as f32 / 8.0 - 0.5;
            ggml_backend.set(resident, &corner);
            ggml_backend.set(input, &Vec::from_iter((0..tokens * columns).map(value)));
            ggml_backend.set(ids, &Vec::from_iter((0..tokens * routed).map(id)));

            (*result).src[0] = resident;
            (gpu.calls().graph_compute)(ggml_backend.1, graph);
            let expected = ggml_backend.take(result);
            ((*result).src[0], (*graph).uid) = (stored, tokens as u64);
            server.compute(Graph::new(&*graph, ggml_backend.1))?;
            (*graph).uid = 0;
            let largest = expected.iter().fold(0.0, |largest, it| it.abs().max(largest));
            let is_close = |(a, b): (&f32, f32)| (a - b).abs() <= TOLERANCE * largest;
            ensure!(
                expected.iter().zip(ggml_backend.take(result)).all(is_close),
                "a test product of {tokens} tokens by {} was wrong",
                model.name()
            );
        }
    }
    Ok(())
}

impl TestBackend {
    fn new(gpu: &'static Gpu) -> Result<Self> {
        // SAFETY: the device is live, and this is its own function.
        let backend = gpu.original.init_backend.map(|init| unsafe { init(gpu.raw, ptr::null()) });
        let backend = backend.unwrap_or_default();
        ensure!(!backend.is_null(), "ggml made no backend for a test");
        Ok(Self(gpu, backend))
    }

    /// # Safety
    ///
    /// `tensor` is on the device, and is as long as `values`.
    unsafe fn set<T>(&self, tensor: *mut ggml_tensor, values: &[T]) {
        let api = &self.0.compute.api;
        // SAFETY: the caller's promise, and the copy is waited for.
        unsafe {
            (api.ggml_backend_tensor_set_async)(
                self.1,
                tensor,
                values.as_ptr().cast(),
                0,
                size_of_val(values),
            );
            (api.ggml_backend_synchronize)(self.1);
        }
    }

    /// Reads a result, and overwrites it so that the next has to be computed anew.
    ///
    /// # Safety
    ///
    /// `tensor` is on the device, and is of 32-bit floats.
    unsafe fn take(&self, tensor: *mut ggml_tensor) -> Vec<f32> {
        let api = &self.0.compute.api;
        // SAFETY: the caller's promise, and the copy is waited for.
        unsafe {
            let len = (self.0.ggml.api.ggml_nbytes)(tensor);
            let mut values = vec![0.0_f32; len / size_of::<f32>()];
            (api.ggml_backend_tensor_get_async)(self.1, tensor, values.as_mut_ptr().cast(), 0, len);
            self.set(tensor, &vec![f32::NAN; values.len()]);
            values
        }
    }
}

impl Drop for TestBackend {
    fn drop(&mut self) {
        // SAFETY: the backend is ours.
        unsafe { (self.0.compute.api.ggml_backend_free)(self.1) }
    }
}
