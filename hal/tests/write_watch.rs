//! A watch that gets no inotify instance. The test lowers a limit of the whole process, so it is
//! alone in its program.

#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used, reason = "helpers of tests")]

use std::{fmt::Debug, sync::mpsc};

use hostpin_hal::os::{DataFile, WriteWatch, Writes};
use tracing::{Event, Level, Metadata, Subscriber, field::Field, span};

struct Warnings(mpsc::Sender<String>);

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata) -> bool {
        *metadata.level() == Level::WARN
    }

    fn event(&self, event: &Event) {
        event
            .record(&mut |_: &Field, value: &dyn Debug| self.0.send(format!("{value:?}")).unwrap());
    }

    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// Returns the limit that it replaces.
fn set_open_limit(files: libc::rlim_t) -> libc::rlim_t {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call writes only `limit`.
    assert_eq!(unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) }, 0);
    let before = std::mem::replace(&mut limit.rlim_cur, files);
    // SAFETY: the call only reads `limit`.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit) }, 0);
    before
}

#[test]
fn files_that_inotify_cannot_watch_give_one_warning_with_the_cause() {
    let temporary = tempfile::NamedTempFile::new_in("/dev/shm").unwrap().into_temp_path();
    let file = DataFile::open(&temporary).unwrap();
    let (sender, warnings) = mpsc::channel();
    let _subscriber = tracing::subscriber::set_default(Warnings(sender));
    let watch = || WriteWatch::new(&file).unwrap().writes(&file);

    // `inotify_init` then fails with EMFILE, as it does when the user has no instance left.
    let limit = set_open_limit(0);
    let unwatched = [watch(), watch()];
    set_open_limit(limit);
    assert_eq!(unwatched, [Writes::Unknown; 2]);
    assert_eq!(watch(), Writes::None);

    let warnings = Vec::from_iter(warnings.try_iter());
    assert_eq!(warnings.len(), 1, "{warnings:?}");
    for words in ["os error 24", "max_user_instances", "rename"] {
        assert!(warnings[0].contains(words), "{warnings:?}");
    }
}
