//! A decode step that is captured once in a CUDA graph, and launched for every token.
//!
//! The expert ids are read on the device, so the host does nothing between layers. Every result is
//! compared with the CPU's.
//!
//! ```text
//! cargo run --release -p hostpin-backends --example cudarc-graph --features cudarc,cudarc/nvrtc
//! ```

mod weights;

use std::{collections::HashMap, error::Error, sync::Arc};

use cudarc::{
    driver::{
        CudaContext, DevicePtr, DevicePtrMut, LaunchConfig, PushKernelArg,
        sys::{CUgraphInstantiate_flags, CUstreamCaptureMode},
    },
    nvrtc::Ptx,
};
use expert_memory::{Config, ExpertId, ExpertSource, IdWidth, Routing, Store, Trace};
use hostpin_backends::CudarcDevice;

use crate::weights::{WORDS, Weights};

const TOP_K: usize = 4;
const TOKENS: usize = 200;

fn main() -> Result<(), Box<dyn Error>> {
    // What the engine has anyway.
    let context = CudaContext::new(0)?;
    // cudarc would make the stream wait for each slice's events, and waiting for one from before a
    // capture breaks it. This must come before the slices are allocated.
    // SAFETY: every slice is used on one stream only.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;
    let module = context.load_module(Ptx::from_src(include_str!("digest_slots.ptx")))?;
    let kernel = module.load_function("digest_slots")?;
    let block_per_id = LaunchConfig {
        grid_dim: (TOP_K as u32, 1, 1),
        block_dim: (256, 1, 1),
        shared_mem_bytes: 0,
    };

    // What it adds: a store in its context, with a quarter of the experts cached.
    let device = CudarcDevice::new(&context)?;
    let timeline = device.timeline(&stream)?;
    let weights = Arc::new(Weights::new()?);
    let mut config = Config::default();
    config.vram_budget = Some(weights.catalog().bytes() / 4);
    config.resolve = true;
    let store = Store::load(device.backend(), weights, &config)?;
    if !store.can_capture() {
        // An engine would enqueue the same calls in every step instead.
        return Err(format!("no graphs here: {:?}", store.report().warnings).into());
    }
    // Kept for as long as the graph, which has their addresses.
    let layers = 0..store.catalog().layers().len() as u32;
    let banks = layers.map(|layer| store.bank(layer)).collect::<Result<Vec<_>, _>>()?;

    let mut ids = stream.alloc_zeros::<i32>(banks.len() * TOP_K)?;
    let mut slots = stream.alloc_zeros::<i32>(TOP_K)?;
    let mut sums = stream.alloc_zeros::<u32>(ids.len())?;

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    stream.memset_zeros(&mut sums)?;
    for (layer, bank) in banks.iter().enumerate() {
        // Where a router's kernel would write.
        let from = ids.slice(layer * TOP_K..).device_ptr(&stream).0;
        let to = slots.device_ptr_mut(&stream).0;
        // SAFETY: both arrays and the store outlive the graph, and only this stream uses them.
        let routing = unsafe { Routing::new(from, to, TOP_K, IdWidth::Bits32) }?;
        store.resolve(layer as u32, &routing, &timeline)?;

        let (address, stride) = (bank.address(), bank.stride() as u64);
        let mut sums = sums.slice_mut(layer * TOP_K..);
        let mut launch = stream.launch_builder(&kernel);
        launch.arg(&address).arg(&stride).arg(&slots).arg(&WORDS).arg(&mut sums);
        // SAFETY: the arguments are the kernel's, and the slots hold until the next resolve.
        unsafe { launch.launch(block_per_id) }?;
    }
    let graph = stream.end_capture(CUgraphInstantiate_flags(0))?.ok_or("nothing was captured")?;

    let trace = Trace::synthetic(store.catalog(), TOKENS, TOP_K, 1)?;
    let (mut expected, mut wrong) = (HashMap::new(), 0);
    for token in trace.tokens() {
        let routed: Vec<ExpertId> = token.flatten().copied().collect();
        let numbers: Vec<i32> = routed.iter().map(|id| id.expert as i32).collect();
        stream.memcpy_htod(&numbers, &mut ids)?;

        let step = store.begin_step(&timeline)?;
        graph.launch()?;
        step.finish()?;

        for (&id, sum) in routed.iter().zip(stream.clone_dtoh(&sums)?) {
            let right = *expected.entry(id).or_insert_with(|| Weights::digest(id));
            wrong += usize::from(sum != right);
        }
    }

    let stats = store.stats();
    println!(
        "{}: {} launches of one graph, {} of {} lookups hit, {} swaps, {wrong} wrong results",
        device.backend().info().name,
        stats.tokens,
        stats.hits,
        stats.lookups,
        stats.swaps,
    );
    if wrong > 0 || stats.swaps == 0 {
        return Err("expected swaps, and no wrong result".into());
    }
    Ok(())
}
