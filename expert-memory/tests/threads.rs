//! The threads that a store starts. It is the only test in its process, so that it can list them.

#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]

use std::{collections::BTreeMap, fs, sync::Arc, thread, time::Duration};

use expert_memory::{
    Config, ExpertId, IdWidth, Store, SyntheticModel,
    hal::{Backend, HostTimeline, Queue, threads::Affinity},
};
use hostpin_backends::sim::Sim;
use hostpin_decoder::{Decoder, Options};
use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// Waits for the store's threads to be `expected`, since a thread names itself once it runs and is
/// still listed just after it has been joined.
#[track_caller]
fn assert_threads(expected: &[(&str, usize)]) {
    let expected = BTreeMap::from_iter(expected.iter().map(|&(name, n)| (name.to_owned(), n)));
    let mut found = BTreeMap::new();
    for _ in 0..1000 {
        thread::sleep(Duration::from_millis(10));
        found.clear();
        for task in fs::read_dir("/proc/self/task").unwrap() {
            let name = fs::read_to_string(task.unwrap().path().join("comm")).unwrap_or_default();
            if let Some(name) = name.trim().strip_prefix("hostpin-") {
                *found.entry(name.to_owned()).or_default() += 1;
            }
        }
        if found == expected {
            return;
        }
    }
    panic!("the threads are {found:?}");
}

#[test]
fn threads_start_when_they_are_needed_and_fetches_and_steps_share_one_pool() {
    let folder = tempfile::tempdir().unwrap();
    let model = SyntheticModel::new(vec![vec![1 << 20]; 2], 8).write(folder.path().join("m"));
    let model = Arc::new(model.unwrap());
    let serve = |ram_budget| {
        let backend: Arc<dyn Backend> = Sim::new();
        let mut config = Config::default();
        (config.resolve, config.mirror, config.threads) = (true, true, 4.try_into().ok());
        (config.vram_budget, config.ram_budget) = (Some(4 << 20), ram_budget);
        let store = Store::load(backend.clone(), model.clone(), &config).unwrap();
        assert_threads(&[]);
        let loaders_cores = Affinity::current();
        let mut one_core = CpuSet::new();
        one_core.set(sched_getcpu());
        sched_setaffinity(None, &one_core).unwrap();

        let layer = Vec::from_iter((0..8).map(|expert| ExpertId::new(0, expert)));
        store.fetch(&layer, &HostTimeline::shared()).unwrap();
        store.end_token().unwrap();
        let (stream, options) =
            (Queue::new(&backend).unwrap(), Options::new(&store, 4, IdWidth::Bits32));
        let mut decoder = Decoder::new(&store, &stream, options).unwrap();
        decoder.start_step(&[[4, 5, 6, 7]; 2]).unwrap().finish().unwrap();
        loaders_cores.apply();
        store
    };

    let all_pinned = serve(None);
    assert!(all_pinned.stats().bytes_from_pinned > 0);
    assert_threads(&[]);
    let on_file = serve(Some(0));
    assert_threads(&[("misses", 1), ("stage", 3)]);
    for task in fs::read_dir("/proc/self/task").unwrap() {
        let id = task.unwrap().file_name().to_str().unwrap().parse().unwrap();
        assert_eq!(sched_getaffinity(Pid::from_raw(id)).unwrap(), sched_getaffinity(None).unwrap());
    }
    drop(on_file);
    assert_threads(&[]);
}
