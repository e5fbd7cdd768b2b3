//! Whole layers, for prompts.

use std::sync::Arc;

use expert_memory::{
    BankLayout, Config, LayerRequest, LayerStream, Result, Store, Tier,
    hal::{self, Backend, DeviceInfo, DeviceKind, Queue, Route},
};
use hostpin_backends::sim::{Call, Sim};

use crate::support::*;

const PARTS: [usize; 3] = [144 * 64, 210 * 53, 98 * 75];
const SIZE: usize = PARTS[0] + PARTS[1] + PARTS[2];
const LAYERS: u32 = 8;
const EXPERTS: u32 = 8;

/// Every other layer has other parts, and one fewer.
fn layers() -> Vec<Vec<usize>> {
    let other = vec![PARTS[2] + 98, PARTS[0] + 144];
    (0..LAYERS).map(|layer| if layer % 2 == 0 { PARTS.into() } else { other.clone() }).collect()
}

fn for_prompts(cache_bytes: usize) -> Config {
    let mut config = cache_of(cache_bytes);
    (config.whole_layers, config.ring_slots) = (true, 2.try_into().ok());
    config.bank_layout = BankLayout::ByPart;
    config
}

/// Loads `experts` of a layer, or all, and has the engine read them.
pub fn multiply(
    engine: &Engine,
    stream: &mut LayerStream,
    (layer, all): (u32, u32),
    experts: Option<&[u32]>,
    part: Option<usize>,
) -> Result<()> {
    let mut request = LayerRequest::new(layer);
    if let Some(experts) = experts {
        request = request.experts(experts.iter().copied());
    }
    if let Some(part) = part {
        request = request.part(part);
    }
    for (number, view) in (part.unwrap_or(0)..).zip(stream.load(&request)?) {
        for expert in experts.map_or_else(|| (0..all).collect(), Vec::from) {
            let (id, address) =
                (id(layer, expert), view.address + u64::from(expert) * view.stride as u64);
            engine.expect(address, part_bytes(id, number, view.bytes), format!("{id}"));
        }
    }
    Ok(())
}

fn prompt(engine: &Engine, stream: &mut LayerStream) {
    for layer in 0..LAYERS {
        multiply(engine, stream, (layer, EXPERTS), None, None).unwrap();
    }
    assert_eq!(engine.finish(), 20 * EXPERTS as usize);
}

#[test]
fn every_layer_arrives_in_order_from_every_tier_and_takes_no_more_vram() {
    let folder = tempfile::tempdir().unwrap();
    let model = write_model(&folder.path().join("model.safetensors"), &layers(), EXPERTS);
    type Setting = fn(&Sim, &mut Config);
    let settings: [Setting; 8] = [
        |_, config| config.stride_multiple = 1000,
        |_, _| {},
        |sim, _| sim.set_mapping(false),
        |_, config| config.bank_layout = BankLayout::OneArray,
        |_, config| (config.mirror, config.tail_padding) = (true, 300),
        |_, config| config.route = Some(Route::InPlace),
        |_, config| config.ram_budget = Some(6 * SIZE as u64),
        |sim, _| limit_pins(sim, 700 * KIB),
    ];
    // Room for two buffers, and for one.
    for (setting, slots) in settings.into_iter().flat_map(|it| [(it, 40), (it, 12)]) {
        let (sim, mut config) = (sim(64 * KIB), for_prompts(slots * SIZE));
        setting(&sim, &mut config);
        let store = Store::load(sim.clone(), model.clone(), &config).unwrap();
        let (engine, vram) = (Engine::new(&sim), sim.live().device_bytes());
        let cached = store.report().tiers.vram.experts;
        for _ in 0..2 {
            let mut stream = store.stream_layers(&engine.timeline).unwrap();
            assert!(stream.holds_whole_layers());
            assert_eq!(sim.live().device_bytes(), vram);
            prompt(&engine, &mut stream);
            // These kernels are still pending when the cache is refilled.
            multiply(&engine, &mut stream, (2, EXPERTS), Some(&[7, 0, 3, 7]), None).unwrap();
            multiply(&engine, &mut stream, (3, EXPERTS), None, Some(1)).unwrap();
            multiply(&engine, &mut stream, (3, EXPERTS), Some(&[]), None).unwrap();
            drop(stream);
            engine.verify(&store, &block(0..LAYERS, 0..EXPERTS));
            store.settle().unwrap();
            assert_eq!(store.report().tiers.vram.experts, cached);
        }
        drop((store, engine));
        assert_clean(&sim);
    }
}

#[test]
fn cached_experts_do_not_cross_the_link_and_a_prefetched_layer_crosses_once() {
    let sim = sim(64 * KIB);
    let source = Source::new(&vec![PARTS.into(); LAYERS as usize], EXPERTS);
    let store = Store::load(sim.clone(), source, &for_prompts(48 * SIZE)).unwrap();
    let engine = Engine::new(&sim);
    let mut stream = store.stream_layers(&engine.timeline).unwrap();
    let outside = (LAYERS * EXPERTS) as usize - store.report().tiers.vram.experts;
    assert!((32..=34).contains(&outside), "{outside}");
    let waits = sim.calls_of(Call::Wait);
    for layer in 0..LAYERS {
        multiply(&engine, &mut stream, (layer, EXPERTS), None, None).unwrap();
        if layer + 1 < LAYERS {
            stream.prefetch(&LayerRequest::new(layer + 1)).unwrap();
        }
    }
    assert_eq!(sim.calls_of(Call::Wait), waits, "the host has waited");
    assert_eq!(engine.finish(), 3 * (LAYERS * EXPERTS) as usize);
    assert_eq!(store.stats().uploaded_bytes / SIZE as u64, outside as u64);
    assert_eq!(store.stats().lookups, 0);
}

#[test]
fn the_borrowed_slots_go_to_the_experts_that_the_prompt_used() {
    let sim = sim(64 * KIB);
    let source = Source::new(&vec![PARTS.into(); LAYERS as usize], EXPERTS);
    let store = Store::load(sim.clone(), source.clone(), &for_prompts(32 * SIZE)).unwrap();
    let used = block(0..LAYERS, 7..8);
    assert_eq!(tier(&store, id(0, 6)), Tier::Pinned);
    let stream = store.stream_layers(&Engine::new(&sim).timeline).unwrap();
    store.count_uses(&used).unwrap();
    drop(stream);
    store.settle().unwrap();
    assert!(used.iter().all(|&id| tier(&store, id) == Tier::Vram));
}

#[test]
fn a_cache_that_cannot_lend_a_layer_shrinks_for_one_part_and_grows_back() {
    const PART: usize = 2 * MIB;
    let sim = Sim::with_info(DeviceInfo::new("sim", "card", DeviceKind::Discrete, 80 << 20));
    sim.set_available_ram(1 << 40);
    sim.set_mapping(false);
    let mut config = for_prompts(0);
    (config.vram_budget, config.vram_reserve) = (None, 0);
    let source = Source::new(&vec![vec![PART; 3]; 2], EXPERTS);
    let store = Store::load(sim.clone(), source, &config).unwrap();
    let (engine, cache_bytes) = (Engine::new(&sim), || store.report().vram.unwrap().cache_bytes);
    let before = cache_bytes();

    let mut stream = store.stream_layers(&engine.timeline).unwrap();
    assert!(!stream.holds_whole_layers() && cache_bytes() < before);
    let error = stream.load(&LayerRequest::new(0)).unwrap_err().to_string();
    assert!(error.contains("room for only one part of layer 0"), "{error}");
    for part in 0..3 {
        multiply(&engine, &mut stream, (1, EXPERTS), None, Some(part)).unwrap();
    }
    drop(stream);
    assert_eq!((engine.finish(), cache_bytes()), (3 * EXPERTS as usize, before));
}

/// A store with no VRAM to spare and none to lend, so that a stream's buffer shrinks the cache.
fn store_that_fills_the_card() -> (Arc<Sim>, Store) {
    let (sim, mut config) = (sim(32 * MIB), config());
    (config.resolve, config.ring_slots) = (true, 2.try_into().ok());
    config.vram_reserve = sim.free_vram().unwrap().usable_bytes() - (440 << 20);
    let store = Store::load(sim.clone(), Source::hollow(&[8 * MIB; 4], 16), &config).unwrap();
    (sim, store)
}

fn cache_bytes(store: &Store) -> u64 {
    store.report().vram.unwrap().cache_bytes
}

#[test]
fn the_cache_grows_back_after_a_step_in_which_a_stream_was_dropped() {
    let (sim, store) = store_that_fills_the_card();
    let queue = Queue::for_kernels(&(sim as Arc<dyn Backend>)).unwrap();
    let (before, stream) = (cache_bytes(&store), store.stream_layers(queue.timeline()).unwrap());
    let step = store.begin_step(queue.timeline()).unwrap();
    drop(stream);
    assert!(cache_bytes(&store) < before);
    step.finish().unwrap();
    assert_eq!(cache_bytes(&store), before);
}

#[test]
fn a_stream_that_cannot_wait_for_its_timeline_ends_with_a_later_token() {
    let (sim, store) = store_that_fills_the_card();
    let engine = Engine::new(&sim);
    let (before, stream) = (cache_bytes(&store), store.stream_layers(&engine.timeline).unwrap());
    sim.fail_all(Call::Record, hal::Error::capturing);
    drop(stream);
    sim.heal();
    assert!(cache_bytes(&store) < before);
    for _ in 0..2 {
        store.end_token().unwrap();
        engine.finish();
    }
    assert_eq!(cache_bytes(&store), before);
    drop((store, engine));
    assert_clean(&sim);
}

#[test]
fn a_stream_that_fails_to_begin_leaves_the_cache_its_size() {
    let (sim, store) = store_that_fills_the_card();
    let (engine, before) = (Engine::new(&sim), cache_bytes(&store));
    for nth in 0.. {
        let calls = sim.calls();
        sim.fail_nth(nth, driver_error());
        let stream = store.stream_layers(&engine.timeline);
        let has_failed = sim.calls() > calls + nth;
        sim.heal();
        drop(stream);
        assert_eq!(cache_bytes(&store), before, "{nth}");
        if !has_failed {
            return assert!(nth > 4);
        }
    }
}

#[test]
fn beside_a_loan_or_with_no_cache_a_buffer_is_allocated() {
    for slots in [0, 40] {
        let (sim, source) = (sim(64 * KIB), Source::new(&layers(), EXPERTS));
        let store = Store::load(sim.clone(), source, &for_prompts(slots * SIZE)).unwrap();
        let (engine, vram) = (Engine::new(&sim), sim.live().device_bytes());
        let loan = (slots > 0).then(|| store.lend(1, &engine.timeline).unwrap());
        prompt(&engine, &mut store.stream_layers(&engine.timeline).unwrap());
        assert_eq!(sim.live().device_bytes(), vram);
        drop((loan, store, engine));
        assert_clean(&sim);
    }
}

#[test]
fn a_rank_gets_its_own_experts_in_the_order_of_their_ids() {
    let (sim, mut config) = (sim(64 * KIB), for_prompts(12 * SIZE));
    config.experts = Some([block(0..LAYERS, 1..2), block(0..LAYERS, 5..7)].concat());
    let store = Store::load(sim.clone(), Source::new(&layers(), EXPERTS), &config).unwrap();
    let engine = Engine::new(&sim);
    let view = store.stream_layers(&engine.timeline).and_then(|mut stream| {
        let view = stream.load(&LayerRequest::new(2))?[1];
        for (position, expert) in (0..).zip([1, 5, 6]) {
            let bytes = part_bytes(id(2, expert), 1, view.bytes);
            engine.expect(view.address + position * view.stride as u64, bytes, "a rank's".into());
        }
        Ok(view)
    });
    assert_eq!((view.unwrap().stride, engine.finish()), (PARTS[1], 3));
}

#[test]
fn a_request_for_what_is_not_there_is_named_and_the_stream_goes_on() {
    let (sim, source): (_, Arc<Source>) = (sim(64 * KIB), Source::new(&layers(), EXPERTS));
    let store = Store::load(sim.clone(), source.clone(), &for_prompts(40 * SIZE)).unwrap();
    let engine = Engine::new(&sim);
    let mut stream = store.stream_layers(&engine.timeline).unwrap();
    for (request, cause) in [
        (LayerRequest::new(8), "layer 8"),
        (LayerRequest::new(1).experts([8]), "expert 8 of layer 1"),
        (LayerRequest::new(1).part(2), "layer 1 has 2 parts, and no part 2"),
    ] {
        let error = stream.load(&request).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    prompt(&engine, &mut stream);
    let without_banks = Store::load(sim.clone(), source, &cache_of(SIZE)).unwrap();
    let error = without_banks.stream_layers(&engine.timeline).unwrap_err().to_string();
    assert!(error.contains("without banks"), "{error}");
}

#[test]
fn a_cache_that_has_every_expert_and_vram_to_spare_lends_nothing() {
    let (sim, source) = (sim(64 * KIB), Source::new(&layers(), EXPERTS));
    let store = Store::load(sim.clone(), source, &for_prompts(100 * SIZE)).unwrap();
    let (engine, vram) = (Engine::new(&sim), sim.live().device_bytes());
    let mut stream = store.stream_layers(&engine.timeline).unwrap();
    prompt(&engine, &mut stream);
    drop(stream);
    store.settle().unwrap();
    assert_eq!((store.stats().uploaded_bytes, sim.live().device_bytes()), (0, vram));
}
