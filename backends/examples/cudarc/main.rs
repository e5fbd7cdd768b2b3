//! An engine in miniature: a kernel reads every routed expert while the cache swaps beneath it.
//!
//! The host never waits for the engine's stream until the end, so only the store's fences keep
//! each expert in place for its kernel. Then every result is compared with the CPU's.
//!
//! ```text
//! cargo run --release -p hostpin-backends --example cudarc --features cudarc,cudarc/nvrtc
//! ```

mod weights;

use std::{collections::HashMap, error::Error, sync::Arc};

use cudarc::{
    driver::{CudaContext, LaunchConfig, PushKernelArg},
    nvrtc::Ptx,
};
use expert_memory::{Config, ExpertSource, Store, Trace};
use hostpin_backends::CudarcDevice;

use crate::weights::{WORDS, Weights};

const TOP_K: usize = 4;
const TOKENS: usize = 200;

fn main() -> Result<(), Box<dyn Error>> {
    // What the engine has anyway.
    let context = CudaContext::new(0)?;
    let stream = context.new_stream()?;
    let module = context.load_module(Ptx::from_src(include_str!("digest.ptx")))?;
    let kernel = module.load_function("digest")?;
    let one_block =
        LaunchConfig { grid_dim: (1, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };

    // What it adds: a store in its context, with a quarter of the experts cached.
    let device = CudarcDevice::new(&context)?;
    let timeline = device.timeline(&stream)?;
    let weights = Arc::new(Weights::new()?);
    let mut config = Config::default();
    config.vram_budget = Some(weights.catalog().bytes() / 4);
    let store = Store::load(device.backend(), weights, &config)?;

    let trace = Trace::synthetic(store.catalog(), TOKENS, TOP_K, 1)?;
    let mut sums = stream.alloc_zeros::<u32>(trace.lookups())?;
    let mut launched = Vec::new();
    for token in trace.tokens() {
        for routed in token {
            let lease = store.fetch(routed, &timeline)?;
            for expert in lease.experts() {
                let address = expert.device_address().ok_or("a fetched expert is not in VRAM")?;
                let mut sum = sums.slice_mut(launched.len()..);
                let mut launch = stream.launch_builder(&kernel);
                launch.arg(&address).arg(&WORDS).arg(&mut sum);
                // SAFETY: the arguments are the kernel's, and the lease keeps the expert's words
                // at `address` for all work enqueued on the stream before it is dropped.
                unsafe { launch.launch(one_block) }?;
                launched.push(expert.expert().id);
            }
            drop(lease);
            store.advance()?;
        }
        store.end_token()?;
    }

    let mut expected = HashMap::new();
    let results = launched.iter().zip(stream.clone_dtoh(&sums)?);
    let wrong = results
        .filter(|&(&id, sum)| sum != *expected.entry(id).or_insert_with(|| Weights::digest(id)))
        .count();
    let stats = store.stats();
    println!(
        "{}: {} kernels, {} on cached experts, {} swaps meanwhile, {wrong} wrong results",
        device.backend().info().name,
        launched.len(),
        stats.hits,
        stats.swaps,
    );
    if wrong > 0 || stats.swaps == 0 {
        return Err("expected swaps, and no wrong result".into());
    }
    Ok(())
}
