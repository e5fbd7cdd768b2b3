//! What the readers of files have in common.
//!
//! A parser knows no path. It returns an `io::Error`, made by [`refuse!`] where the content is at
//! fault, and [`At::at`] then names the file.

use std::{
    io::{self, ErrorKind},
    path::Path,
};

use crate::{Error, Result};

/// The most characters of a cause, which may quote a file at any length.
const MAX_CAUSE_CHARS: usize = 600;

/// An error that blames a file's content.
macro_rules! fault {
    ($($cause:tt)*) => {
        std::io::Error::new(std::io::ErrorKind::InvalidData, format!($($cause)*))
    };
}

/// Returns a [`fault!`].
macro_rules! refuse {
    ($($cause:tt)*) => {
        return Err($crate::files::fault!($($cause)*))
    };
}

pub(crate) use {fault, refuse};

pub(crate) trait At<T> {
    /// Names the file. Every cause passes through here, so none can carry a terminal escape.
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| {
            let cause = match cause.kind() {
                ErrorKind::InvalidData => printable(&cause.to_string()),
                ErrorKind::UnexpectedEof => {
                    "the file is truncated; it may be a partial download".into()
                }
                _ => return Error::Io { path: path.into(), cause },
            };
            Error::Format { path: path.into(), cause }
        })
    }
}

/// Whether a terminal shows `c` as itself.
pub(crate) fn is_printable(c: char) -> bool {
    let reorders = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    !c.is_control() && !reorders
}

/// `text`, cut to a length for a message, with what a terminal would obey spelled out.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::new();
    for (index, c) in text.chars().enumerate() {
        match c {
            _ if index == MAX_CAUSE_CHARS => return shown + "...",
            c if is_printable(c) => shown.push(c),
            c => shown.extend(c.escape_default()),
        }
    }
    shown
}

/// Refuses the things that a failed download leaves in a file's place, given its first bytes.
pub(crate) fn refuse_placeholder(start: &[u8]) -> io::Result<()> {
    let begins = |prefix: &[u8]| {
        let start = start.trim_ascii_start().get(..prefix.len());
        start.is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    };
    if start.is_empty() {
        refuse!("the file is empty");
    } else if begins(b"version https://git-lfs") {
        refuse!("this is a Git LFS pointer and not the file itself; run `git lfs pull`");
    } else if begins(b"<!doctype html") || begins(b"<html") {
        refuse!("this is a web page and not the file itself; download the raw file");
    } else if start.starts_with(&[0; 16]) {
        refuse!("the file begins with zeros; it may be a partial download");
    }
    Ok(())
}
