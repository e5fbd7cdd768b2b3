//! Putting llama.cpp's KV caches and compute buffers on elastic ranges, so that the cache of experts
//! has the VRAM that they do not use.
//!
//! ggml allocates each buffer as it always does, so a context that does not fit is refused as without
//! us. A buffer that then proves to be one of those two kinds, before it holds anything, trades that
//! allocation for a range.
//!
//! Contents are dropped only when ggml says so: at a `clear`, or at the `reset` of a compute buffer. A
//! page of a KV cache that graphs have stopped naming may be another sequence's, so it goes to RAM. An
//! access that no hook sees faults, and never finds wrong bytes.
//!
//! A buffer's lock comes before a share's. A graph that runs under its share's lock touches only its own
//! compute buffer, whose pages are all committed by then.
//!
//! | Module | Job |
//! |---|---|
//! | `hooks` | what we put in the tables of buffers and backends |
//! | `graphs` | the bytes that a graph will touch |
//! | `buffer` | all buffers that are or may become elastic, and the trade |
//! | `pages` | which pages of one range are needed |
//! | `shifts` | the failure of a shift, which llama.cpp ignores |
//! | `spans` | the bytes of a tensor |

mod buffer;
mod graphs;
mod hooks;
mod pages;
mod shifts;
mod spans;

pub(super) use self::{
    buffer::{forget_backend, make_caches_elastic, make_orphans_whole, watched_bytes},
    graphs::prepare,
    hooks::{Originals, hook_backend, hook_buffer},
};
