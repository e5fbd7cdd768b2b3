//! Tells a file that some process is still writing from one whose writer was killed.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

/// Creates a new file, which [`remove_unclaimed`] leaves alone for as long as it is open. The
/// error's kind is `AlreadyExists` if another name should be tried.
pub fn create_claimed(path: &Path) -> io::Result<File> {
    let file = File::create_new(path)?;
    // On Windows an open handle is claim enough. Where there are no locks, nothing is removed.
    #[cfg(unix)]
    if lock(&file).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) || !path.exists() {
        // Another process came between the creation and the lock, and removes the file.
        return Err(io::ErrorKind::AlreadyExists.into());
    }
    Ok(file)
}

/// Removes a file of [`create_claimed`], or fails if its creator still has it open.
pub fn remove_unclaimed(path: &Path) -> io::Result<()> {
    #[cfg(unix)]
    let _locked = File::open(path).and_then(|file| lock(&file).map(|()| file))?;
    #[cfg(windows)]
    std::os::windows::fs::OpenOptionsExt::share_mode(File::options().read(true), 0).open(path)?;
    fs::remove_file(path)
}

#[cfg(unix)]
fn lock(file: &File) -> io::Result<()> {
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(file);
    // SAFETY: locking an open file touches none of our memory.
    match unsafe { libc::flock(descriptor, libc::LOCK_EX | libc::LOCK_NB) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
