//! Serving the experts that llama.cpp leaves in RAM from a store, inside ggml's own graphs.
//!
//! The experts are given a buffer type that the GPU says it supports, so the scheduler hands the GPU
//! the whole graph. We cut that graph before each layer's experts, bring those to the device, and
//! point ggml's own kernels at them.
//!
//! | Module | Job |
//! |---|---|
//! | `hooks` | what we put in the tables of ggml's GPUs |
//! | `elastic` | lends the cache the VRAM that KV caches and compute buffers do not use |
//! | `shares` | each model's experts on each GPU: when their store is loaded, or pins take over |
//! | `self_test` | proves all of the path below on a small product |
//! | `server` | one store, and the way by which each graph gets its experts |
//! | `sizing`, `cache` | the store's settings, and its size from then on |
//! | `pool` | the room that ggml's temporary buffers need |
//! | `captures` | the captured graphs of decode steps |
//! | `runner` | runs pieces of a graph, in order with the store's stream |
//! | `pieces` | where a graph is cut |
//! | `weights` | a model's tensors as a source of experts |
//! | `vectors` | the experts' biases and scales, which go to VRAM whole |
//! | `gpu` | one of ggml's devices, as it was before the hooks |

mod cache;
mod captures;
mod elastic;
mod gpu;
mod hooks;
mod pieces;
mod pool;
mod runner;
mod self_test;
mod server;
mod shares;
mod sizing;
mod vectors;
mod weights;

pub use self::{
    gpu::Gpu,
    hooks::{can_run, install},
    shares::{Share, ram_bytes, release},
    weights::{is_matrix, is_of_experts},
};
