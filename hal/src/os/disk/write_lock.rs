//! Keeps writers from a file on Windows, whose times show no store through a mapping.

use std::{
    fs::File,
    io::{self, ErrorKind},
    os::windows::io::{AsRawHandle, FromRawHandle},
};

use windows_sys::Win32::{
    Foundation::{ERROR_SHARING_VIOLATION, GENERIC_READ, INVALID_HANDLE_VALUE},
    Storage::FileSystem::{FILE_SHARE_DELETE, FILE_SHARE_READ, ReOpenFile},
};

use crate::os::{DataFile, Writes};

/// While this lives, no program can open the file for writing. It can be renamed and deleted.
#[derive(Debug)]
pub struct WriteWatch {
    _handle: File,
}

impl WriteWatch {
    /// Begins to keep writers from `file`. The error's kind is `ResourceBusy` if a program has the
    /// file open for writing.
    pub fn new(file: &DataFile) -> io::Result<Self> {
        let (original, shared) =
            (file.handle().as_raw_handle(), FILE_SHARE_READ | FILE_SHARE_DELETE);
        // SAFETY: `original` is open for the length of the call.
        let handle = unsafe { ReOpenFile(original, GENERIC_READ, shared, 0) };
        if handle == INVALID_HANDLE_VALUE {
            let error = io::Error::last_os_error();
            let is_busy = error.raw_os_error() == Some(ERROR_SHARING_VIOLATION as i32);
            return Err(if is_busy { ErrorKind::ResourceBusy.into() } else { error });
        }
        // SAFETY: the handle is new, and nothing else owns it.
        Ok(Self { _handle: unsafe { File::from_raw_handle(handle) } })
    }

    /// Whether a write may leave all of the file's times as they are. Here there is no write.
    pub fn times_miss_writes(&self) -> bool {
        false
    }

    /// What has happened to the file.
    pub fn writes(&self, _file: &DataFile) -> Writes {
        Writes::None
    }
}
