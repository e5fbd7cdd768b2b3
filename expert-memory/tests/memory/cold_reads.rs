//! Misses from a cold file, whichever ways to read the kernel allows.

use std::{fs::File, io, path::PathBuf, sync::Arc, thread};

use expert_memory::{
    Config, Error, IdWidth, Model, Store,
    hal::{HostTimeline, os::DataFile},
};
use hostpin_backends::sim::Sim;
use libc::{SYS_io_uring_enter, SYS_io_uring_setup, SYS_pread64, SYS_preadv, c_long};
use tempfile::TempDir;

use crate::{steps::decoder::Decoder, support::*};

/// No part starts on a block, and a layer takes more reads than are ever in flight.
const PARTS: [usize; 4] = [2_300_003, 70_001, 4096, 77];

struct ColdModel {
    model: Arc<Model>,
    path: PathBuf,
    _folder: TempDir,
}

impl ColdModel {
    fn new() -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let path = folder.path().join("cold.safetensors");
        let model = write_model(&path, &vec![PARTS.into(); 2], 8);
        DataFile::open(&path).unwrap().evict().unwrap();
        Self { model, path, _folder: folder }
    }

    /// A store with every expert in the file.
    fn load(&self, change: impl FnOnce(&mut Config)) -> (Arc<Sim>, Store) {
        let (sim, mut config) = (sim(8 * KIB), cache_of(0));
        (config.ram_budget, config.resolve) = (Some(0), true);
        // Too few for a fetch to find its layer still in the ring.
        config.ring_slots = 8.try_into().ok();
        change(&mut config);
        (sim.clone(), Store::load(sim, self.model.clone(), &config).unwrap())
    }

    fn assert_cold(&self) {
        let file = DataFile::open(&self.path).unwrap();
        assert!((0..file.bytes()).step_by(4096).all(|page| file.is_cached(page) == Some(false)));
    }
}

fn fetch_all(sim: &Sim, store: &Store) {
    let engine = Engine::new(sim);
    block(0..2, 0..8).chunks(8).for_each(|layer| engine.layer(store, layer).unwrap());
    assert_eq!(engine.finish(), 16);
}

fn resolve_all(sim: &Arc<Sim>, store: &Store) -> expert_memory::Result<Vec<i64>> {
    let layer = &[7, 6, 5, 4, 3, 2, 1, 0];
    Decoder::new(sim, store, 8, IdWidth::Bits32)?.token(&[layer, layer])
}

/// Has `calls` fail in this thread and those that it starts, as a container's filter does.
fn forbid(calls: &[c_long]) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let op = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = vec![op(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for &call in calls {
        filter.push(op(BPF_JMP | BPF_JEQ, 1, call as u32));
        filter.push(op(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32));
    }
    filter.push(op(BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the kernel copies the program, which is alive.
    let failed = unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
            | libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program)
    };
    assert_eq!(failed, 0, "{}", io::Error::last_os_error());
}

/// A filter cannot be taken off, so it goes on a thread of its own.
fn on_its_own_thread(test: impl FnOnce() + Send) {
    thread::scope(|scope| drop(scope.spawn(test)));
}

fn serves_every_byte_without(calls: &[c_long]) {
    let cold = ColdModel::new();
    on_its_own_thread(|| {
        forbid(calls);
        for (threads, tail_padding) in [(1, 0), (4, 0), (4, 300)] {
            let (sim, store) = cold.load(|config| {
                (config.threads, config.tail_padding) = (threads.try_into().ok(), tail_padding);
            });
            fetch_all(&sim, &store);
            resolve_all(&sim, &store).unwrap();
            drop(store);
            assert_clean(&sim);
        }
    });
    cold.assert_cold();
}

#[test]
#[ignore = "needs io_uring"]
fn the_queue_alone_serves_every_miss_and_leaves_no_copy_in_the_page_cache() {
    serves_every_byte_without(&[SYS_pread64, SYS_preadv]);
}

#[test]
#[ignore = "needs the build folder on a disk that has direct reads"]
fn threads_do_the_same_where_the_kernel_forbids_the_queue_or_its_use() {
    serves_every_byte_without(&[SYS_io_uring_setup]);
    serves_every_byte_without(&[SYS_io_uring_enter]);
}

#[test]
fn the_report_says_so_if_experts_are_on_disk_and_the_system_forbids_the_queue() {
    let cold = ColdModel::new();
    on_its_own_thread(|| {
        forbid(&[SYS_io_uring_setup]);
        let warns = |store: &Store| {
            store.report().warnings.iter().any(|it| it.message.contains("io_uring"))
        };
        assert!(warns(&cold.load(|_| {}).1));
        let (_, store) = cold.load(|config| config.vram_budget = None);
        assert!(!warns(&store));
        store.resize(0).unwrap();
        assert!(warns(&store));
    });
}

#[test]
#[ignore = "needs the build folder on a disk that has direct reads"]
fn a_sandbox_that_closes_after_the_first_fetch_costs_no_byte() {
    let cold = ColdModel::new();
    on_its_own_thread(|| {
        let (sim, store) = cold.load(|_| {});
        fetch_all(&sim, &store);
        forbid(&[SYS_io_uring_enter]);
        (0..2).for_each(|_| fetch_all(&sim, &store));
    });
    cold.assert_cold();
}

#[test]
#[ignore = "needs the build folder on a disk that has direct reads"]
fn a_cold_file_that_shrinks_or_is_written_to_gives_an_error_that_names_it() {
    for (shrinks, cause) in [(true, "shrank"), (false, "changed")] {
        let cold = ColdModel::new();
        let (sim, store) = cold.load(|_| {});
        let file = File::options().write(true).open(&cold.path).unwrap();
        match shrinks {
            true => file.set_len(3 << 20).unwrap(),
            false => file.set_modified(std::time::UNIX_EPOCH).unwrap(),
        }
        let fetched = store.fetch(&block(0..1, 0..8), &HostTimeline::shared()).map(drop);
        for outcome in [fetched, resolve_all(&sim, &store).map(drop)] {
            let Err(Error::Read { cause: error, .. }) = outcome else { panic!("{outcome:?}") };
            let text = error.to_string();
            assert!(text.contains("cold.safetensors") && text.contains(cause), "{text}");
        }
        drop(store);
        assert_clean(&sim);
    }
}
