//! Stores whose RAM is the model file's own pages.

use std::{fs, io::Write, path::PathBuf, sync::Arc};

use expert_memory::{
    Complement, Config, Error, IdWidth, Model, Pins, Store, Tier, WarningKind,
    hal::{HostTimeline, Route},
};
use hostpin_backends::{host::Host, sim::Sim};
use tempfile::TempDir;

use crate::{loans::scribble, steps::decoder::Decoder, support::*};

/// Parts start at every alignment, and are padded in memory. One is too short to stay in the file.
const PARTS: [usize; 3] = [150_001, 4096, 108_002];
const SIZE: usize = 256 * KIB;

struct Scene {
    sim: Arc<Sim>,
    model: Arc<Model>,
    path: PathBuf,
    config: Config,
    _folder: TempDir,
}

/// Two layers of 16 experts, with room for 8 in the cache. Chunks end inside experts.
fn scene() -> Scene {
    let (folder, mut config) = (TempDir::new().unwrap(), cache_of(8 * SIZE));
    let path = folder.path().join("model.safetensors");
    (config.route, config.max_chunk) = (Some(Route::InPlace), Some(640 * KIB));
    (config.ring_slots, config.swaps.half_life) = (4.try_into().ok(), 1.0);
    let model = write_model(&path, &vec![PARTS.into(); 2], 16);
    Scene { sim: sim(128 * KIB), model, path, config, _folder: folder }
}

impl Scene {
    fn load(&self) -> Store {
        Store::load(self.sim.clone(), self.model.clone(), &self.config).unwrap()
    }

    fn end(&self, store: Store) {
        Engine::new(&self.sim).verify(&store, &block(0..2, 0..16));
        drop(store);
        assert_clean(&self.sim);
    }

    /// Windows lets nobody shrink a file that is mapped.
    fn spoil(&self, shrinks: bool) {
        let mut file = fs::File::options().write(true).open(&self.path).unwrap();
        match shrinks && cfg!(unix) {
            true => file.set_len(100).unwrap(),
            false => file.write_all(&vec![7; file.metadata().unwrap().len() as usize]).unwrap(),
        }
        // The clock of a file system may not have ticked since the model was written.
        file.set_modified(std::time::SystemTime::UNIX_EPOCH).unwrap();
    }

    #[track_caller]
    fn assert_names_the_file(&self, error: Option<Error>) {
        let text = error.as_ref().map(Error::to_string).unwrap_or_default();
        assert!(matches!(error, Some(Error::Read { .. })), "{error:?}");
        assert!(
            text.contains("model.safetensors") && text.contains("after it was opened"),
            "{text}"
        );
    }
}

#[test]
fn nothing_is_copied_or_written_back_through_swaps_loans_and_resizes() {
    for (layout, tail_padding) in Layout::ALL.into_iter().zip([0, 512, 0]) {
        let mut scene = scene();
        layout.apply(&scene.sim, &mut scene.config);
        (scene.config.tail_padding, scene.config.require_pinned) = (tail_padding, true);
        let (store, engine) = (scene.load(), Engine::new(&scene.sim));
        let report = store.report();
        assert_eq!((report.route, kinds(&report)), (Route::InPlace, vec![]));
        assert_eq!(report.chunks.iter().map(|chunk| chunk.experts).sum::<usize>(), 32);
        assert!(report.chunks.len() > 10 && report.ram.in_place_bytes >= report.expert_bytes);

        assert_eq!(decode(&store, &block(0..2, 13..16), 6), 1.0);
        let loan = store.lend(4 * SIZE as u64, &engine.timeline).unwrap();
        scribble(&engine, &loan);
        loan.give_back().unwrap();
        store.resize(3 * SIZE as u64).unwrap();
        store.prefetch(&block(0..1, 8..11)).unwrap();
        engine.verify(&store, &block(0..2, 8..16));
        store.resize(20 * SIZE as u64).unwrap();

        let (stats, report) = (store.stats(), store.report());
        assert_eq!((stats.staged_bytes, stats.downloaded_bytes, stats.bytes_from_file), (0, 0, 0));
        assert_eq!(report.ram.complement_bytes + report.ram.spare_bytes, 0);
        assert_eq!(report.tiers.vram.experts + report.tiers.pinned.experts, 32);
        drop(engine);
        scene.end(store);
    }
}

#[test]
fn a_step_reads_the_pages_by_itself_or_by_the_host() {
    for has_kernels in [true, false] {
        let mut scene = scene();
        scene.config.resolve = true;
        scene.sim.set_kernels(has_kernels);
        let store = scene.load();
        let mut decoder = Decoder::new(&scene.sim, &store, 2, IdWidth::Bits32).unwrap();
        for first in (0..16).step_by(2).flat_map(|first| [first; 3]) {
            decoder.token(&[&[first, first + 1], &[15 - first, first]]).unwrap();
        }
        let stats = store.stats();
        assert!(stats.swaps > 0 && stats.bytes_from_pinned > 0, "{stats:?}");
        assert_eq!((stats.staged_bytes, stats.downloaded_bytes), (0, 0));
        drop(decoder);
        scene.end(store);
    }
}

#[test]
fn short_parts_are_copied_out_unless_they_are_most_of_a_large_model() {
    for (experts, route) in [(16, Route::InPlace), (1100, Route::Register)] {
        let mut scene = scene();
        scene.model = write_model(&scene.path.with_file_name("short"), &[vec![64 * KIB]], experts);
        let store = scene.load();
        let report = store.report();
        assert_eq!(report.route, route);
        match report.warnings.first() {
            Some(warning) => assert!(warning.message.contains("parts are too short"), "{warning}"),
            None => assert!(route == Route::InPlace && report.ram.staging_bytes > 16 << 16),
        }
        Engine::new(&scene.sim).verify(&store, &block(0..1, 0..16));
    }
}

#[test]
fn a_lease_lends_no_page_of_the_file() {
    let scene = scene();
    let lease = scene.load().lease(&[id(0, 15)], &HostTimeline::shared()).unwrap();
    let view = lease.get(0).unwrap();
    assert_eq!((view.tier(), view.host_bytes(), view.device_alias()), (Tier::File, None, None));
}

#[test]
fn a_budget_pins_the_hottest_and_leaves_the_rest_in_the_file() {
    let mut scene = scene();
    scene.config.ram_budget = Some(18 * SIZE as u64);
    let store = scene.load();
    let report = store.report();
    assert_eq!((report.route, kinds(&report)), (Route::InPlace, vec![WarningKind::OnFile]));
    assert!(report.ram.in_place_bytes <= 18 * SIZE as u64);
    decode(&store, &block(0..2, 4..8), 1);
    assert_eq!(store.stats().bytes_from_pinned, 8 * SIZE as u64);
    assert_eq!(decode(&store, &block(0..2, 14..16), 8), 1.0);
    scene.end(store);

    scene.config.require_pinned = true;
    let refused = Store::load(scene.sim.clone(), scene.model.clone(), &scene.config);
    assert!(matches!(refused, Err(Error::NotPinned(_))));
    assert_clean(&scene.sim);
}

#[test]
#[cfg(unix)]
fn a_replica_takes_no_ram_for_pages_that_are_pinned_already() {
    let scene = scene();
    let first = scene.load();
    scene.sim.set_available_ram(8 * SIZE as u64);
    let second = scene.load();
    assert_eq!(second.report().tiers, first.report().tiers);
    drop((first, second));
    assert!(scene.load().report().tiers.file.experts > 0);
}

#[test]
fn where_it_cannot_be_done_another_route_is_taken_with_a_warning() {
    type Obstacle = fn(&mut Scene);
    let obstacles: [(&str, Obstacle); 3] = [
        ("read-only", |it| it.sim.set_registering_read_only(false)),
        ("refused", |it| limit_pins(&it.sim, 24 * SIZE)),
        ("no memory left to pin", |it| {
            it.config.pin_reserve = Some(16 * SIZE);
            limit_pins(&it.sim, 48 * SIZE);
        }),
    ];
    for (cause, obstruct) in obstacles {
        let mut scene = scene();
        obstruct(&mut scene);
        let store = scene.load();
        let report = store.report();
        assert_eq!((report.route, report.ram.in_place_bytes), (Route::Register, 0));
        assert_eq!(report.warnings[0].kind, WarningKind::RouteChanged);
        assert!(report.warnings[0].message.contains(cause), "{}", report.warnings[0]);
        assert!(report.tiers.pinned.experts > 0 && report.tiers.file.experts == 0);
        scene.end(store);
    }

    let Scene { sim, model, config, .. } = &scene();
    let reports = [
        Store::load(sim.clone(), Source::uniform(2, 16, SIZE), config).unwrap().report(),
        Complement::load(sim.clone(), model.clone(), config).unwrap().report().clone(),
        Pins::new(sim.clone(), config).unwrap().finish(),
    ];
    assert!(reports.iter().all(|report| kinds(report) == [WarningKind::RouteChanged]));
}

#[test]
#[cfg_attr(windows, ignore = "Windows keeps writers from an open model")]
fn a_file_that_changes_or_shrinks_fails_a_fetch_and_spoils_no_cached_expert() {
    for shrinks in [false, true] {
        let scene = scene();
        let (store, engine) = (scene.load(), Engine::new(&scene.sim));
        // Its copies are the simulator's to put off, and its kernels have not run.
        engine.layer(&store, &block(0..1, 12..15)).unwrap();
        scene.spoil(shrinks);
        assert_eq!(engine.finish(), 3);

        store.prefetch(&[id(1, 14)]).unwrap();
        scene.assert_names_the_file(engine.layer(&store, &[id(1, 14)]).err());
        let is_cached = |&id: &_| tier(&store, id) == Tier::Vram;
        engine.verify(&store, &Vec::from_iter(block(0..2, 0..16).into_iter().filter(is_cached)));
        drop((store, engine));
        assert_clean(&scene.sim);
    }
}

#[test]
#[cfg_attr(windows, ignore = "Windows keeps writers from an open model")]
fn a_file_that_changes_or_shrinks_during_a_step_fails_it_and_none_of_its_misses_stays() {
    for shrinks in [false, true] {
        let mut scene = scene();
        scene.config.resolve = true;
        let store = scene.load();
        let mut decoder = Decoder::new(&scene.sim, &store, 1, IdWidth::Bits32).unwrap();
        let step = store.begin_step(decoder.timeline()).unwrap();
        scene.spoil(shrinks);
        decoder.launch_alone(&[&[15], &[15]]);
        scene.assert_names_the_file(step.finish().err());
        assert_eq!([0, 1].map(|layer| tier(&store, id(layer, 15))), [Tier::File; 2]);
        drop((decoder, store));
        assert_clean(&scene.sim);
    }
}

#[test]
#[cfg_attr(windows, ignore = "Windows keeps writers from an open model")]
fn with_no_device_a_file_that_shrinks_is_an_error_too() {
    let scene = scene();
    let store = Store::load(Host::new(), scene.model.clone(), &scene.config).unwrap();
    assert_eq!(store.report().route, Route::InPlace);
    let last = scene.model.catalog().experts().last().map(|expert| expert.id).unwrap();
    store.fetch(&[id(0, 15)], &HostTimeline::shared()).unwrap();
    scene.spoil(true);
    scene.assert_names_the_file(store.fetch(&[last], &HostTimeline::shared()).err());
}
