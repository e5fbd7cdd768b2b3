//! Slots as strided tensors.

use std::{collections::BTreeMap, sync::Arc};

use expert_memory::{
    Catalog, Error, Expert, ExpertSource, Part, Store,
    hal::{DeviceInfo, DeviceKind, HostTimeline},
};
use hostpin_backends::{machine::Machine, sim::Sim};

use crate::support::*;

/// Fetches every expert, and reads each part where its bank and slot number say that it is.
pub fn verify_by_slot(sim: &Sim, store: &Store) {
    let engine = Engine::new(sim);
    let all = Vec::from_iter(store.catalog().experts().iter().map(|expert| expert.id));
    for ids in all.chunks(2) {
        let lease = store.fetch(ids, &engine.timeline).unwrap();
        for (&id, slot) in ids.iter().zip(lease.slots()) {
            let (bank, slot) = (store.bank(id.layer).unwrap(), slot.unwrap() as usize);
            assert!(slot < bank.slots());
            for (number, part) in bank.part_views().enumerate() {
                let address = part.address + (slot * part.stride) as u64;
                engine.expect(address, part_bytes(id, number, part.bytes), id.to_string());
            }
        }
        drop(lease);
        store.end_token().unwrap();
    }
    assert!(engine.finish() >= all.len());
}

#[test]
fn hits_and_misses_of_a_layer_lie_in_one_bank_at_the_stride_that_was_asked_for() {
    for layout in [Layout::MappedBanks, Layout::PlainBanks] {
        let source = Source::new(&[vec![3000, 900], vec![7000], vec![900, 3000]], 12);
        let (sim, mut config) = (sim(KIB), cache_of(12 * 26_880));
        layout.apply(&sim, &mut config);
        // The block of Q6_K.
        (config.stride_multiple, config.lendable_bytes) = (210, 8 << 10);
        let store = Store::load(sim.clone(), source.clone(), &config).unwrap();

        let banks = [0, 1, 2].map(|layer| store.bank(layer).unwrap());
        assert_eq!(banks.each_ref().map(|bank| bank.stride()), [26_880; 3]);
        assert!(
            banks[0].address() == banks[2].address() && banks[0].address() != banks[1].address()
        );
        assert_eq!(banks[2].part_ranges().collect::<Vec<_>>(), [0..900, 1024..4024]);
        assert_eq!(banks[0].is_mapped(), layout == Layout::MappedBanks);
        verify_by_slot(&sim, &store);
        assert!(store.stats().hits > 0 && store.stats().swaps > 0);
        drop((store, banks));
        assert_clean(&sim);
    }
}

#[test]
fn a_limit_on_one_allocation_makes_more_banks() {
    for layout in [Layout::MappedBanks, Layout::PlainBanks] {
        let mut info = DeviceInfo::new("sim", "card", DeviceKind::Discrete, 8 << 30);
        info.max_allocation_bytes = 100 << 10;
        let (sim, source) = (Sim::with_info(info), Source::uniform(6, 16, 8 * KIB));
        let mut config = cache_of(24 * 8 * KIB);
        layout.apply(&sim, &mut config);
        config.ring_slots = 4.try_into().ok();
        let store = Store::load(sim.clone(), source.clone(), &config).unwrap();

        let banks = (0..6).map(|layer| store.bank(layer).unwrap());
        let spans: BTreeMap<_, _> =
            banks.map(|it| (it.address(), it.slots() * it.stride())).collect();
        assert_eq!(Vec::from_iter(spans.into_values()), [96 * KIB; 3]);
        assert_eq!((store.report().tiers.vram.experts, store.report().warnings), (24, vec![]));
        verify_by_slot(&sim, &store);
    }
}

#[test]
fn an_arc_a770_is_filled_with_banks_within_its_limit() {
    for layout in [Layout::MappedBanks, Layout::PlainBanks] {
        let (sim, mut config) = (sim(32 * MIB), config());
        layout.apply(&sim, &mut config);
        // Nothing is read for the complement, and the cache's zeroes take no RAM in the simulator.
        (config.ram_budget, config.threads) = (Some(0), None);
        let backend = Machine::open("arc-a770").unwrap().lay_over(sim);
        let source = Source::hollow(&[2_764_800; 48], 128);
        let store = Store::load(backend.clone(), source, &config).unwrap();

        let limit = backend.info().max_allocation_bytes as usize;
        assert!(limit < 4 * GIB);
        assert!(
            (0..48).map(|it| store.bank(it).unwrap()).all(|it| it.slots() * it.stride() <= limit)
        );
        let vram = store.report().vram.unwrap();
        assert!(vram.cache_bytes > 13 << 30 && vram.free_after_bytes < 800 << 20, "{vram:?}");
    }
}

#[test]
fn what_cannot_be_a_bank_is_refused_with_the_cause() {
    let (source, mut config) = (Source::uniform(2, 4, KIB), config());
    let store = Store::load(sim(KIB), source.clone(), &config).unwrap();
    assert_eq!(store.bank(0).unwrap_err().to_string(), "the store was loaded without banks");
    assert!(store.fetch(&[id(0, 0)], &HostTimeline::shared()).unwrap().slots().eq([None]));
    config.banks = true;
    let store = Store::load(sim(KIB), source.clone(), &config).unwrap();
    assert_eq!(store.bank(2).unwrap_err().to_string(), "there is no expert of layer 2 here");

    struct Uneven(Catalog);
    impl ExpertSource for Uneven {
        fn catalog(&self) -> &Catalog {
            &self.0
        }

        fn read(
            &self,
            _: expert_memory::ExpertId,
            _: usize,
            _: usize,
            _: &mut [u8],
        ) -> std::io::Result<()> {
            Ok(())
        }
    }
    let experts = [0, 1].map(|it| Expert::new(id(0, it), vec![Part::new("w", 100 + it as usize)]));
    let uneven = Arc::new(Uneven(Catalog::new(experts.into()).unwrap()));
    let error = Store::load(sim(KIB), uneven, &config).unwrap_err().to_string();
    assert!(
        error.ends_with("expert 1 of layer 0 differ from those of expert 0 of layer 0"),
        "{error}"
    );

    config.stride_multiple = 0;
    assert!(matches!(Store::load(sim(KIB), source, &config), Err(Error::Invalid(_))));
}
