//! Whole layers, read by kernels that run as late as they may.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use hostpin_c::{HostpinStatus::*, *};

use crate::rig::*;

type Stream = Handle<HostpinLayerStream>;

/// A cache that can lend one layer.
fn for_prompts() -> HostpinConfig {
    HostpinConfig { flags: HOSTPIN_CONFIG_WHOLE_LAYERS, vram_budget: some(10 * SIZE), ..config() }
}

fn open(rig: &Rig, store: &Handle<HostpinStore>) -> Result<Stream, Failure> {
    Handle::make(hostpin_layer_stream_release, |out| {
        hostpin_store_stream_layers(store.get(), Some(&rig.timeline), out)
    })
}

fn whole(layer: u32) -> HostpinLayerRequest {
    HostpinLayerRequest { layer, ..init() }
}

fn load(stream: &Stream, request: HostpinLayerRequest) -> Result<(), Failure> {
    outcome(unsafe { hostpin_layer_stream_load(stream.get(), &request) })
}

fn loaded(stream: &Stream, part: u32) -> Result<HostpinLayerView, Failure> {
    let mut view = init();
    outcome(unsafe { hostpin_layer_stream_view(stream.get(), part, &mut view) }).map(|()| view)
}

/// Enqueues a kernel for one part of an expert, which counts itself if its bytes are right.
fn run(rig: &Rig, stream: &Stream, id: HostpinExpertId, part: u32, right: &Arc<AtomicUsize>) {
    let (view, right) = (loaded(stream, part).unwrap(), right.clone());
    let kernel = move |bytes: &[u8]| {
        right.fetch_add(usize::from(bytes == weights(id, part)), Relaxed);
    };
    let address = view.device_address + u64::from(id.expert) * view.stride;
    rig.stream.read(address, view.bytes as usize, kernel).unwrap();
}

#[test]
fn kernels_read_whole_layers_some_experts_or_one_part_after_the_store_is_released() {
    for layout in [0, HOSTPIN_CONFIG_BANK_BY_PART] {
        let (rig, right) = (Rig::new(), Arc::default());
        let flags = for_prompts().flags | layout;
        let store = rig.store(&HostpinConfig { flags, ..for_prompts() }).unwrap();
        let (stream, mut holds) = (open(&rig, &store).unwrap(), 0);
        drop(store);
        ok(hostpin_layer_stream_holds_whole_layers(stream.get(), Some(&mut holds)));
        assert_eq!(holds, 1);
        for layer in 0..2 {
            load(&stream, whole(layer)).unwrap();
            ok(unsafe { hostpin_layer_stream_prefetch(stream.get(), &whole(1 - layer)) });
            for index in 0..2 * EXPERTS {
                run(&rig, &stream, id(layer, index / 2), index % 2, &right);
            }
        }
        let routed = [7, 2, 7];
        let some_experts =
            HostpinLayerRequest { experts: routed.as_ptr(), expert_count: 3, ..whole(0) };
        load(&stream, HostpinLayerRequest { part: some(1), ..some_experts }).unwrap();
        fails(loaded(&stream, 0), Invalid, "`part` is 0, which is not loaded");
        for expert in routed {
            run(&rig, &stream, id(0, expert), 1, &right);
        }
        drop(stream);
        rig.stream.synchronize();
        assert_eq!(right.load(Relaxed), 35);
        rig.assert_clean();
    }
}

#[test]
fn only_the_experts_that_are_asked_for_are_sent() {
    let rig = Rig::new();
    let store = rig.store(&HostpinConfig { vram_budget: some(0), ..for_prompts() }).unwrap();
    let (stream, routed) = (open(&rig, &store).unwrap(), [7, 2, 7]);
    for (expert_count, sent) in [(0, 0), (3, 2 * SIZE)] {
        let request = HostpinLayerRequest { experts: routed.as_ptr(), expert_count, ..whole(0) };
        load(&stream, request).unwrap();
        assert_eq!(stats(&store).uploaded_bytes, sent);
    }
}

#[test]
fn the_borrowed_slots_go_to_the_experts_whose_uses_were_counted() {
    let rig = Rig::new();
    let (store, used) = (rig.store(&for_prompts()).unwrap(), [id(0, 7), id(1, 7)]);
    let stream = open(&rig, &store).unwrap();
    let count = |ids: &[HostpinExpertId]| {
        outcome(unsafe { hostpin_store_count_uses(store.get(), ids.as_ptr(), ids.len()) })
    };
    fails(count(&[id(0, 8)]), UnknownExpert, "expert 8 of layer 0");
    count(&used).unwrap();
    drop(stream);
    ok(hostpin_store_settle(store.get()));
    let lease = rig.lease(&store, &used).unwrap();
    assert_eq!([0, 1].map(|position| view(&lease, position, 0).tier), [HostpinTier::Vram; 2]);
}

#[test]
fn a_bad_request_is_named_and_leaves_no_layer_loaded() {
    let rig = Rig::new();
    fails(open(&rig, &rig.store(&config()).unwrap()), Invalid, "without banks");
    let stream = open(&rig, &rig.store(&for_prompts()).unwrap()).unwrap();
    fails(loaded(&stream, 0), Invalid, "not loaded");
    let one_expert = HostpinLayerRequest { expert_count: 1, ..whole(0) };
    for (request, status, cause) in [
        (whole(2), Invalid, "layer 2"),
        (HostpinLayerRequest { part: some(2), ..whole(0) }, Invalid, "no part 2"),
        (HostpinLayerRequest { part: some(u64::MAX), ..whole(0) }, Invalid, "no part"),
        (HostpinLayerRequest { flags: 1, ..whole(0) }, Unsupported, "`flags` has 0x1"),
        (HostpinLayerRequest { experts: &8, ..one_expert }, UnknownExpert, "expert 8 of layer 0"),
        (one_expert, Invalid, "`experts` is null"),
    ] {
        load(&stream, whole(1)).unwrap();
        fails(load(&stream, request), status, cause);
        fails(loaded(&stream, 0), Invalid, "not loaded");
    }
}
