use std::{fs, io::ErrorKind, path::PathBuf, thread};

use expert_memory::{
    ExpertSource, Model, SyntheticModel,
    hal::{HostBuffer, os::DataFile},
};

use crate::support::*;

/// Longer than one direct read, and no multiple of a block.
const BYTES: usize = (2 << 20) + 70_001;

fn model(folder: &Folder) -> (Model, PathBuf) {
    let path = folder.path().join("m.safetensors");
    (SyntheticModel::new(vec![vec![BYTES]], 4).write(&path).unwrap(), path)
}

#[test]
fn both_reads_give_the_files_bytes_to_many_threads_warm_or_cold() {
    let folder = Folder::new();
    let (model, path) = model(&folder);
    let (whole, file) = (fs::read(&path).unwrap(), DataFile::open(&path).unwrap());
    let check = |expert: u32| {
        let start = model.location(id(0, expert), 0).unwrap().offset as usize;
        let mut random = fastrand::Rng::with_seed(expert.into());
        for round in 0..8 {
            let offset = if round == 0 { 0 } else { random.usize(..BYTES) };
            let len = if round < 2 { BYTES - offset } else { random.usize(..=BYTES - offset) };
            let mut bytes = vec![0; len];
            let read = if round < 6 { Model::read_once } else { Model::read };
            read(&model, id(0, expert), 0, offset, &mut bytes).unwrap();
            assert!(bytes == whole[start + offset..][..len], "{len} bytes at {offset}");
        }
    };
    let check_all = || {
        thread::scope(|scope| (0..4).for_each(|it| drop(scope.spawn(move || check(it)))));
    };
    check_all();
    assert_eq!(file.evict().is_ok(), cfg!(target_os = "linux"));
    check_all();
}

#[test]
#[ignore = "needs Linux, with the build folder on a disk that has direct reads"]
fn a_load_leaves_a_cold_file_uncached_unless_direct_reads_are_off() {
    let folder = Folder::new();
    let (model, path) = model(&folder);
    let file = DataFile::open(&path).unwrap();
    let middle = model.location(id(0, 2), 0).unwrap().offset + BYTES as u64 / 2;
    let load = |model: &Model| model.read_once(id(0, 2), 0, 0, &mut vec![0; BYTES]).unwrap();
    file.evict().unwrap();
    load(&model);
    assert_eq!(file.is_cached(middle), Some(false));
    load(&model.direct_reads(false));
    assert_eq!(file.is_cached(middle), Some(true));
}

#[test]
#[ignore = "needs Linux, with the build folder on a disk that has direct reads"]
fn a_direct_read_fills_exactly_its_bytes_at_any_alignment() {
    let folder = Folder::new();
    let (_, path) = model(&folder);
    let (whole, file) = (fs::read(&path).unwrap(), DataFile::open(&path).unwrap());
    let mut memory = HostBuffer::map(1 << 20, false).unwrap();
    for offset in [0, 8, 4095, 4096, whole.len() - 20_000] {
        for (shift, len) in [0, 1, 4, 512].into_iter().flat_map(|it| [(it, 8192), (it, 20_000)]) {
            let at = offset % 4096 + shift;
            memory.fill(0);
            file.read_direct(offset as u64, &mut memory[at..][..len]).unwrap();
            assert!(memory[at..][..len] == whole[offset..][..len], "{len} at {offset}, {shift}");
            assert!(memory[..at].iter().chain(&memory[at + len..]).all(|&byte| byte == 0));
        }
    }
    let last = (whole.len() - 8192) / 4096 * 4096;
    let error = file.read_direct(last as u64, &mut memory[..16_384]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
}

#[test]
fn a_read_never_leaves_its_part() {
    let folder = Folder::new();
    let (model, _) = model(&folder);
    for (expert, part, offset) in [(4, 0, 0), (0, 1, 0), (0, 0, BYTES - 1), (0, 0, usize::MAX)] {
        for read in [Model::read, Model::read_once] {
            let error = read(&model, id(0, expert), part, offset, &mut [0; 2]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
        }
    }
}
