//! Resolving on the device, in steps.

pub mod decoder;
mod failures;
mod serving;

use std::{
    io,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use expert_memory::{
    Busy, Config, Error, IdWidth, Routing, Store, Tier, Trace, WarningKind,
    hal::{self, Backend, DeviceBuffer, HostTimeline, Queue},
};
use hostpin_backends::{
    host::Host,
    sim::{Call, Sim},
};

use self::decoder::Decoder;
use crate::{held_up::Faulty, loans::scribble, support::*};

const SIZE: usize = 4 * KIB;

/// Where `resolve` runs.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Kernel,
    Host,
}

const WAYS: [Way; 2] = [Way::Kernel, Way::Host];

struct Scene {
    decoder: Decoder,
    store: Store,
    source: Arc<Source>,
    sim: Arc<Sim>,
}

/// Two layers of 16 experts: the first 8 are cached, and the ring has 4 slots.
fn scene(way: Way, change: impl FnOnce(&Sim, &mut Config)) -> Scene {
    let (sim, source) = (sim(SIZE), Source::new(&vec![vec![3000, 900]; 2], 16));
    let mut config = cache_of(8 * SIZE);
    (config.resolve, config.ring_slots) = (true, 4.try_into().ok());
    let hot = block(0..2, 0..4).into_iter().map(|id| (id, 1.0));
    config.profile = expert_memory::Profile::from_counts(hot).unwrap();
    config.swaps.half_life = 1.0;
    sim.set_kernels(way == Way::Kernel);
    change(&sim, &mut config);
    let store = Store::load(sim.clone(), source.clone(), &config).unwrap();
    assert_eq!(store.can_capture(), way == Way::Kernel);
    Scene { decoder: Decoder::new(&sim, &store, 6, IdWidth::Bits64).unwrap(), store, source, sim }
}

impl Scene {
    /// Every expert is right by both ways of asking, and nothing leaks.
    fn end(self) {
        let Self { mut decoder, store, source, sim } = self;
        for first in (0..16).step_by(2) {
            decoder.token(&[&[first, first + 1], &[first + 1, first]]).unwrap();
        }
        Engine::new(&sim).verify(&store, &source.ids());
        drop((decoder, store));
        assert_clean(&sim);
    }
}

fn all_on_file(_: &Sim, config: &mut Config) {
    config.ram_budget = Some(0);
}
