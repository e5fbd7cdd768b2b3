//! Synthetic models on disk, which leave nothing behind when they are not wanted.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use expert_memory::SyntheticModel;
use hostpin_hal::os;
use tempfile::TempDir;

use crate::{
    interrupt,
    terminal::{self, Counting},
};

const PREFIX: &str = "hostpin-";
/// A file in each folder that shows, while it is claimed, that the folder is in use.
const CLAIM: &str = ".hostpin-scratch";
const TICK: Duration = Duration::from_millis(100);

/// A model in a folder of its own, which is removed with this value.
pub struct ScratchModel {
    /// The first field, so that it is closed before the folder goes: Windows cannot remove an open
    /// file.
    _claim: File,
    folder: TempDir,
}

impl ScratchModel {
    /// Writes `model` into a new folder under `parent`.
    pub fn write(model: SyntheticModel, parent: &Path) -> Result<Self> {
        interrupt::catch()?;
        clear_abandoned(parent);
        let claimed = |folder: TempDir| {
            Ok(Self { _claim: os::create_claimed(&folder.path().join(CLAIM))?, folder })
        };
        let scratch = TempDir::with_prefix_in(PREFIX, parent).and_then(claimed);
        let scratch = scratch.with_context(|| format!("writing in {}", parent.display()))?;
        let bar = terminal::progress("Writing", Counting::Steps, 1)?;
        // The write cannot be cancelled, so it gets a thread that an interrupt can leave behind.
        let (path, bytes, (done, outcome)) = (scratch.path(), model.bytes(), mpsc::channel());
        let write = move || done.send(model.write(path).map(drop));
        thread::Builder::new().spawn(write).context("starting a thread to write the model")?;
        loop {
            let elapsed = bar.elapsed().as_secs();
            bar.set_message(format!("a model of {}, {elapsed} s", terminal::size(bytes)));
            match outcome.recv_timeout(TICK) {
                Ok(written) => return Ok(written.map(|()| scratch)?),
                Err(RecvTimeoutError::Timeout) => interrupt::check()?,
                Err(RecvTimeoutError::Disconnected) => bail!("the model was not written"),
            }
        }
    }

    pub fn path(&self) -> PathBuf {
        self.folder.path().join("model.safetensors")
    }

    /// Moves the model to `path`, which is on the same file system.
    pub fn keep(self, path: &Path) -> Result<()> {
        fs::rename(self.path(), path).with_context(|| path.display().to_string())
    }
}

/// Removes the folders of runs that were killed. A folder that cannot be removed does not fail this
/// run.
fn clear_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let is_ours = entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry.file_type().is_ok_and(|kind| kind.is_dir());
        if is_ours && os::remove_unclaimed(&entry.path().join(CLAIM)).is_ok() {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// The folder that a new file at `path` goes into. Asking first spares a long job whose result
/// could not be saved.
pub fn folder_for(path: &Path) -> Result<&Path> {
    let folder = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    if path.is_dir() {
        bail!("{}: this is a folder, and a file name is needed", path.display());
    }
    if path.exists() && !path.is_file() {
        bail!("{}: this is not a regular file", path.display());
    }
    if !folder.is_dir() {
        bail!("{}: there is no folder {}", path.display(), folder.display());
    }
    // A link may lead to another folder.
    if !path.is_symlink() {
        let unwritable = || format!("{}: writing in {}", path.display(), folder.display());
        tempfile::tempfile_in(folder).with_context(unwritable)?;
    }
    Ok(folder)
}
