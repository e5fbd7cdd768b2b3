//! The libraries' `tracing` events, handed to the engine's logger.

use std::{
    ffi::{c_char, c_void},
    fmt::{self, Write},
    ptr,
    sync::{
        OnceLock,
        atomic::{AtomicPtr, Ordering::SeqCst},
    },
};

use hostpin_hal::os::PerProcess;
use tracing::{Event, Level, Metadata, Subscriber, field::Field, span};

use crate::{
    HostpinStatus,
    arguments::UserData,
    status::{Failure, c_string, guard},
};

/// How much a message matters. A later version may add levels above the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum HostpinLogLevel {
    /// A failure that no call could return.
    Error = 1,
    /// A downgrade, with its likely cause and remedy. Show it to the user.
    Warning = 2,
    /// A decision, such as the size of the cache.
    Info = 3,
    /// A detail, such as one refused pin.
    Debug = 4,
}

/// Takes one message, which has no final newline and is valid until the callback returns. It runs
/// on any thread, but on one at a time.
pub type HostpinLogFn = Option<
    unsafe extern "C-unwind" fn(
        user_data: *mut c_void,
        level: HostpinLogLevel,
        message: *const c_char,
    ),
>;

/// Sends the messages of the whole process, up to the `HostpinLogLevel` `max_level`, to `callback`,
/// or nowhere if that is NULL. Once this returns, the callback before it is not running.
///
/// hostpin never prints, so call this first: it is how a user learns that memory is not pinned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_set_log_callback(
    max_level: u32,
    callback: HostpinLogFn,
    user_data: *mut c_void,
) -> HostpinStatus {
    static IS_INSTALLED: OnceLock<bool> = OnceLock::new();
    guard(|| {
        if !IS_INSTALLED.get_or_init(|| tracing::subscriber::set_global_default(Forward).is_ok()) {
            let cause = "the messages already go to this program's own tracing subscriber";
            return Err(Failure(HostpinStatus::Unsupported, cause.into()));
        }
        let sink = Box::into_raw(Box::new((max_level, callback, UserData(user_data))));
        let _turn = TURN.lock();
        let before = SINK.swap(sink, SeqCst);
        if !before.is_null() {
            // SAFETY: an earlier call made the box, and it is only read during a turn.
            drop(unsafe { Box::from_raw(before) });
        }
        Ok(())
    })
}

/// The callback is stored beside its lock and not inside, so that a forked child keeps the callback
/// and gets a new lock.
static SINK: AtomicPtr<(u32, HostpinLogFn, UserData)> = AtomicPtr::new(ptr::null_mut());
static TURN: PerProcess<()> = PerProcess::new();

/// Takes every event, since they are rare and the level can change, and no span.
struct Forward;

impl Subscriber for Forward {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && *metadata.level() <= Level::DEBUG
    }

    fn event(&self, event: &Event) {
        let level = match *event.metadata().level() {
            Level::ERROR => HostpinLogLevel::Error,
            Level::WARN => HostpinLogLevel::Warning,
            Level::INFO => HostpinLogLevel::Info,
            _ => HostpinLogLevel::Debug,
        };
        let _turn = TURN.lock();
        // SAFETY: it is null or a box that is only freed during a turn.
        let sink = unsafe { SINK.load(SeqCst).as_ref() };
        if let Some(&(max_level, Some(callback), user_data)) = sink
            && level as u32 <= max_level
        {
            let mut line = String::new();
            event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
                let _ = match field.name() {
                    "message" => write!(line, "{value:?}"),
                    name => write!(line, " {name}={value:?}"),
                };
            });
            // SAFETY: the header's rules, and the lock keeps the callback from being replaced.
            unsafe { callback(user_data.0, level, c_string(&line).as_ptr()) };
        }
    }

    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
