//! What happens to a model's file while it is open.

use std::{
    fs,
    ops::ControlFlow,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use expert_memory::{Config, ExpertSource, Model, Store, SyntheticModel, hal::HostTimeline};
use hostpin_backends::sim::Sim;

use crate::support::*;

const BYTES: usize = 70_000;
const CHANGED: &str = "m.safetensors: the file changed after it was opened";

fn set_time(path: &Path) {
    let long_ago = SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000_000);
    fs::File::options().write(true).open(path).unwrap().set_modified(long_ago).unwrap();
}

/// An open model, its path, and that of another with the same header.
fn models(folder: &Folder) -> (Arc<Model>, PathBuf, PathBuf) {
    let [path, other] = [("m.safetensors", 1), ("other", 2)].map(|(name, seed)| {
        let path = folder.path().join(name);
        SyntheticModel::new(vec![vec![BYTES]; 2], 8).seed(seed).write(&path).unwrap();
        // The clock of some file systems would not tick before the test overwrites the file.
        set_time(&path);
        path
    });
    (Arc::new(Model::open(&path).unwrap()), path, other)
}

fn overwrite(path: &Path, other: &Path) {
    fs::write(path, fs::read(other).unwrap()).unwrap();
}

#[track_caller]
fn assert_unreadable(model: &Model, cause: &str) {
    for expert in model.catalog().experts() {
        for read in [Model::read, Model::read_once] {
            let error = read(model, expert.id, 0, 0, &mut vec![0; BYTES]).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}

#[test]
#[cfg_attr(windows, ignore = "Windows keeps writers from an open model")]
fn no_expert_is_read_from_a_file_that_was_overwritten() {
    let folder = Folder::new();
    let (model, path, other) = models(&folder);
    overwrite(&path, &other);
    assert_unreadable(&model, CHANGED);
}

#[test]
#[cfg_attr(windows, ignore = "Windows keeps writers from an open model")]
fn nor_from_one_that_is_shorter_now() {
    let folder = Folder::new();
    let (model, path, other) = models(&folder);
    fs::write(path, &fs::read(other).unwrap()[..2 * BYTES]).unwrap();
    assert_unreadable(&model, "m.safetensors: the file shrank");
}

#[cfg(unix)]
#[test]
fn a_copy_that_keeps_the_old_time_is_noticed() {
    use std::os::unix::fs::MetadataExt;
    let folder = Folder::new();
    let (model, path, other) = models(&folder);
    let changed = || path.metadata().map(|it| (it.ctime(), it.ctime_nsec())).unwrap();
    let before = changed();
    while changed() == before {
        overwrite(&path, &other);
        set_time(&path);
    }
    assert_unreadable(&model, CHANGED);
}

#[test]
fn linking_renaming_over_and_deleting_are_harmless() {
    let folder = Folder::new();
    let (model, path, other) = models(&folder);
    let (link, before) = (folder.path().join("link"), read_part(&model, id(1, 7), 0));
    let steps: [&dyn Fn() -> _; 4] = [
        &|| fs::hard_link(&path, &link),
        &|| fs::set_permissions(&path, path.metadata()?.permissions()),
        // Not every Windows lets an open file be replaced.
        &|| if cfg!(unix) { fs::rename(&other, &path) } else { Ok(()) },
        &|| fs::remove_file(&link),
    ];
    for step in steps {
        step().unwrap();
        assert!(read_part(&model, id(1, 7), 0) == before);
    }
}

fn half_cached() -> Config {
    let mut config = Config::default();
    config.vram_budget = Some(8 * BYTES as u64);
    config
}

#[test]
#[cfg_attr(windows, ignore = "Windows keeps writers from an open model")]
fn a_load_fails_if_the_file_is_overwritten_meanwhile() {
    let folder = Folder::new();
    let (model, path, other) = models(&folder);
    let loaded = Store::load_with_progress(Sim::new(), model, &half_cached(), |progress| {
        if progress.done_bytes > 0 {
            overwrite(&path, &other);
        }
        ControlFlow::Continue(())
    });
    // A reader may catch the file while it is still short.
    assert_refused(loaded, &["m.safetensors: the file", "after it was opened"]);
}

#[test]
#[cfg_attr(windows, ignore = "Windows keeps writers from an open model")]
fn the_cache_is_not_refilled_from_an_overwritten_file_after_a_loan() {
    let folder = Folder::new();
    let (model, path, other) = models(&folder);
    // A fixed cache has no standby, from which the refill could come.
    let mut config = half_cached();
    config.swaps.per_round = 0;
    let store = Store::load(Sim::new(), model, &config).unwrap();
    let loan = store.lend(BYTES as u64, &HostTimeline::shared()).unwrap();
    overwrite(&path, &other);
    assert_refused(loan.give_back(), &[CHANGED]);
}

#[cfg(windows)]
#[test]
fn a_writer_and_an_open_model_exclude_each_other() {
    let folder = Folder::new();
    let (model, path, _) = models(&folder);
    let writer = || fs::File::options().write(true).open(&path);
    assert!(writer().is_err());
    drop(model);
    let _writer = writer().unwrap();
    assert_refused(Model::open(&path), &["m.safetensors", "open for writing"]);
}
