//! Writes that leave a file's length and time of modification as they were.

use std::{
    fs::{self, File},
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    ptr, thread,
    time::Duration,
};

use expert_memory::{ExpertSource, Model, SyntheticModel};

use crate::{scene::Scene, support::*};

const BYTES: usize = 100_000;
const CHANGED: [&str; 2] = ["m.safetensors", "changed after it was opened"];

/// A model's path, and an offset in the middle of expert 5 of layer 1.
fn write_model(folder: &Path) -> (PathBuf, u64) {
    let path = folder.join("m.safetensors");
    let model = SyntheticModel::new(vec![vec![BYTES]; 3], 8).write(&path).unwrap();
    let offset = model.location(id(1, 5), 0).unwrap().offset + BYTES as u64 / 2;
    // The clock of a file system may tick only every 10 ms.
    thread::sleep(Duration::from_millis(25));
    (path, offset)
}

fn writer(path: &Path) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

/// What `cp -p` of a file with one other byte does. A synthetic model has no zero.
fn write_and_restore_the_time(path: &Path, offset: u64) {
    let file = writer(path);
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(&[0], offset).unwrap();
    file.set_modified(modified).unwrap();
}

/// One byte of a shared mapping, whose descriptor is closed.
struct MappedByte(*mut u8, usize);

impl MappedByte {
    fn new(path: &Path, offset: u64) -> Self {
        let (file, len) = (writer(path), offset as usize + 1);
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping overlaps nothing.
        let start = unsafe {
            libc::mmap(ptr::null_mut(), len, access, libc::MAP_SHARED, file.as_raw_fd(), 0)
        };
        assert_ne!(start, libc::MAP_FAILED);
        Self(start.cast(), len)
    }

    fn flip(&self) {
        let byte = self.0.wrapping_add(self.1 - 1);
        // SAFETY: the byte is in the mapping and in the file.
        unsafe { byte.write_volatile(!byte.read_volatile()) }
    }
}

impl Drop for MappedByte {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped.
        unsafe { libc::munmap(self.0.cast(), self.1) };
    }
}

#[test]
fn one_byte_that_is_written_under_the_old_time_fails_a_fetch_and_a_step() {
    for way in Scene::ALL {
        let folder = Folder::new();
        let (path, offset) = write_model(folder.path());
        let scene = Scene::load(&path, way).unwrap();
        scene.ask(0).unwrap();
        write_and_restore_the_time(&path, offset);
        // What is harmless alone does not hide the write.
        fs::set_permissions(&path, fs::Permissions::from_mode(0o400)).unwrap();
        fs::remove_file(&path).unwrap();
        assert_refused(scene.ask(5), &CHANGED);
    }
}

#[test]
fn a_store_through_a_mapping_from_before_the_load_fails_a_fetch_and_a_step() {
    for (way, restores_the_time) in Scene::ALL.into_iter().zip([false, true, true, false]) {
        let folder = Folder::new();
        let (path, offset) = write_model(folder.path());
        let byte = MappedByte::new(&path, offset);
        // The page is dirty from here on, so that another store to it would not fault.
        byte.flip();
        let (scene, before) = (Scene::load(&path, way).unwrap(), path.metadata().unwrap());
        scene.ask(0).unwrap();
        byte.flip();
        if restores_the_time {
            let times = fs::FileTimes::new().set_modified(before.modified().unwrap());
            let times = times.set_accessed(before.accessed().unwrap());
            File::open(&path).unwrap().set_times(times).unwrap();
        }
        assert_refused(scene.ask(5), &CHANGED);
    }
}

#[test]
fn on_tmpfs_a_mapping_fails_the_open_or_the_read() {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let (path, offset) = write_model(folder.path());
    let byte = MappedByte::new(&path, offset);
    assert_refused(Model::open(&path), &["m.safetensors", "open for writing"]);
    drop(byte);

    for stays_mapped in [true, false] {
        let model = Model::open(&path).unwrap();
        let read = || model.read(id(1, 5), 0, 0, &mut vec![0; BYTES]);
        fs::read(&path).and_then(|_| read()).unwrap();
        let byte = MappedByte::new(&path, offset);
        byte.flip();
        let _kept = stays_mapped.then_some(byte);
        assert!(read().unwrap_err().to_string().contains(CHANGED[1]));
    }
}

#[test]
fn a_write_fails_only_the_models_that_were_open_then() {
    let folder = Folder::new();
    let (path, offset) = write_model(folder.path());
    let [dropped, earlier] = [(); 2].map(|()| Model::open(&path).unwrap());
    drop(dropped);
    write_and_restore_the_time(&path, offset);
    let later = Model::open(&path).unwrap();
    thread::sleep(Duration::from_millis(25));
    fs::rename(&path, folder.path().join("moved")).unwrap();
    assert_eq!(read_part(&later, id(1, 5), 0)[BYTES / 2], 0);
    assert!(earlier.read(id(1, 5), 0, 0, &mut [0]).is_err());
}

#[test]
fn on_tmpfs_any_number_of_readers_fails_no_read_and_hides_no_mapping() {
    let queue = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    let queue: usize = queue.trim().parse().unwrap();
    let folders = [(); 2].map(|()| tempfile::tempdir_in("/dev/shm").unwrap());
    let files = folders.each_ref().map(|it| write_model(it.path()));
    let models = files.each_ref().map(|(path, _)| Model::open(path).unwrap());
    let read = |model: &Model| model.read(id(1, 5), 0, 0, &mut [0]);
    // The files take turns, since inotify merges an event with an equal one just before it.
    let overflow_the_queue = || {
        for (path, _) in files.iter().cycle().take(queue + 2) {
            File::open(path).unwrap();
        }
    };
    overflow_the_queue();
    for model in &models {
        read(model).unwrap();
    }

    overflow_the_queue();
    let byte = MappedByte::new(&files[0].0, files[0].1);
    byte.flip();
    read(&models[1]).unwrap();
    assert!(read(&models[0]).unwrap_err().to_string().contains(CHANGED[1]));
}
