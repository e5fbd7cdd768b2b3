//! Banks whose parts lie in several arrays.

use std::sync::Arc;

use expert_memory::{
    BankLayout, Catalog, Config, Expert, ExpertSource, IdWidth, Part, Store, Tier, hal::Route,
};
use hostpin_backends::sim::Sim;

use crate::{banks::verify_by_slot, loans::scribble, steps::decoder::Decoder, support::*};

/// Blocks of Q4_K, Q6_K and IQ3_XXS, in numbers that leave the last two parts unaligned.
const PARTS: [usize; 3] = [144 * 512, 210 * 353, 98 * 751];
const SIZE: usize = PARTS[0] + PARTS[1] + PARTS[2];

fn by_part(slots: usize) -> Config {
    let mut config = cache_of(slots * SIZE);
    (config.bank_layout, config.resolve) = (BankLayout::ByPart, true);
    (config.ring_slots, config.swaps.half_life) = (4.try_into().ok(), 1.0);
    config
}

fn strides(store: &Store, layer: u32) -> Vec<usize> {
    store.bank(layer).unwrap().part_views().map(|part| part.stride).collect()
}

fn resolve_all(sim: &Arc<Sim>, store: &Store) {
    let mut decoder = Decoder::new(sim, store, 3, IdWidth::Bits32).unwrap();
    for first in (0..14).flat_map(|first| [first; 3]) {
        decoder.token(&[&[first, first + 1, first + 2], &[15 - first, first]]).unwrap();
    }
}

#[test]
fn parts_of_unrelated_block_sizes_waste_nothing_and_are_served_from_every_tier() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    // The second layer has the same size, and other parts.
    let model = write_model(&path, &[PARTS.into(), PARTS.into_iter().rev().collect()], 16);
    type Setting = fn(&Sim, &mut Config);
    let settings: [(Setting, Tier); 4] = [
        (|_, _| {}, Tier::Pinned),
        (|_, config| config.route = Some(Route::InPlace), Tier::Pinned),
        (|_, config| config.ram_budget = Some(12 * SIZE as u64), Tier::File),
        (|sim, _| limit_pins(sim, 22 * MIB), Tier::Pageable),
    ];
    for ((change, slowest), is_mapped) in
        settings.into_iter().flat_map(|it| [(it, true), (it, false)])
    {
        let (sim, mut config) = (sim(128 * KIB), by_part(8));
        sim.set_mapping(is_mapped);
        change(&sim, &mut config);
        let store = Store::load(sim.clone(), model.clone(), &config).unwrap();
        let report = store.report();
        assert_eq!(report.route == Route::InPlace, config.route.is_some());
        assert_eq!(
            block(0..2, 0..16).iter().any(|&id| tier(&store, id) == Tier::File),
            slowest == Tier::File || config.route.is_some()
        );
        assert_eq!(report.tiers.pageable.experts > 0, slowest == Tier::Pageable, "{report:?}");
        assert_eq!(report.vram.unwrap().cache_bytes, report.tiers.vram.bytes);
        assert_eq!(strides(&store, 0), PARTS);

        for slots in [8, 3, 20] {
            assert_eq!(store.resize((slots * SIZE) as u64).unwrap(), (slots * SIZE) as u64);
            verify_by_slot(&sim, &store);
            resolve_all(&sim, &store);
            let engine = Engine::new(&sim);
            let loan = store.lend(2 * SIZE as u64, &engine.timeline).unwrap();
            assert_eq!(loan.bytes(), 2 * SIZE as u64);
            scribble(&engine, &loan);
            loan.give_back().unwrap();
            // This also reads the experts that were written back, with their padding.
            engine.compute(&store.lease(&block(0..2, 0..16), &engine.timeline).unwrap());
            engine.finish();
        }
        assert!(store.stats().swaps > 0);
        drop(store);
        assert_clean(&sim);
    }
}

/// The bytes of [`Source`], with the types of a GGUF file.
struct Typed(Catalog, Arc<Source>);

impl ExpertSource for Typed {
    fn catalog(&self) -> &Catalog {
        &self.0
    }

    fn read(
        &self,
        id: expert_memory::ExpertId,
        part: usize,
        at: usize,
        into: &mut [u8],
    ) -> std::io::Result<()> {
        self.1.read(id, part, at, into)
    }
}

fn typed() -> Arc<Typed> {
    let part = |(bytes, dtype)| Part::new("w", bytes).typed(dtype, vec![]);
    let parts = Vec::from_iter(PARTS.into_iter().zip(["Q4_K", "Q6_K", "IQ3_XXS"]).map(part));
    let experts = block(0..2, 0..16).into_iter().map(|id| Expert::new(id, parts.clone()));
    Arc::new(Typed(
        Catalog::new(experts.collect()).unwrap(),
        Source::new(&vec![PARTS.into(); 2], 16),
    ))
}

#[test]
fn a_padded_stride_is_whole_blocks_and_the_padding_is_zeros() {
    let (sim, mut config) = (sim(KIB), by_part(8));
    config.tail_padding = 420;
    let store = Store::load(sim.clone(), typed(), &config).unwrap();
    let strides = strides(&store, 0);
    assert!(strides.iter().zip([144, 210, 98]).all(|(stride, block)| stride % block == 0));
    assert!(strides.iter().sum::<usize>() < SIZE + SIZE / 50, "{strides:?}");

    let engine = Engine::new(&sim);
    let loan = store.lend(7 * SIZE as u64, &engine.timeline).unwrap();
    scribble(&engine, &loan);
    loan.give_back().unwrap();
    for id in block(0..2, 0..16) {
        let lease = store.fetch(&[id], &engine.timeline).unwrap();
        for (part, bytes) in PARTS.into_iter().enumerate() {
            let end = lease.get(0).unwrap().part_address(part).unwrap() + bytes as u64;
            engine.expect(end, vec![0; 420], format!("the padding of {id}"));
        }
    }
    assert!(engine.finish() >= 96);
    resolve_all(&sim, &store);
}

#[test]
fn parts_that_are_grouped_share_an_array() {
    let (sim, mut config) = (sim(KIB), by_part(8));
    config.bank_layout = "5, 1, 5".parse().unwrap();
    let store = Store::load(sim.clone(), typed(), &config).unwrap();
    let parts = Vec::from_iter(store.bank(0).unwrap().part_views());
    assert_eq!(parts[2].address - parts[0].address, PARTS[0] as u64);
    assert_eq!((parts[0].stride, parts[1].stride), (parts[2].stride, PARTS[1]));
    assert!([256, 144, 98].iter().all(|block| parts[0].stride % block == 0));
    verify_by_slot(&sim, &store);
    resolve_all(&sim, &store);

    config.bank_layout = BankLayout::Grouped(vec![0, 1]);
    assert_eq!(
        Store::load(sim, typed(), &config).unwrap_err().to_string(),
        "the bank layout has arrays for 2 parts, and expert 0 of layer 0 has 3"
    );
    assert!("0,x".parse::<BankLayout>().unwrap_err().to_string().contains("by-part"));
}
