//! A kernel measures time by its looks for a tray, and takes each to cross a link. A CPU's last a
//! few nanoseconds, so the self-test would give up before a busy machine had run the host's thread.

use std::ptr;

use hostpin_hal::kernel::{Launch, NAMES};

/// About as many looks at RAM as take the time of one across a link.
const SLOWDOWN: u32 = 256;
/// The offsets of `Resolve::head` and `Head::patience` in `kernels.c`.
const HEAD: usize = 24;
const PATIENCE: usize = 28;

/// Calls `run`, during which `launch` has that many times its patience.
///
/// # Safety
///
/// The addresses that the launch names are valid pointers, and no other kernel is running.
pub unsafe fn stretched<T>(launch: &Launch, run: impl FnOnce() -> T) -> T {
    if NAMES[launch.kernel()] != c"hostpin_resolve" {
        return run();
    }
    let head = usize::from_ne_bytes(launch.argument()[HEAD..].as_chunks().0[0]);
    let patience = ptr::with_exposed_provenance_mut::<u32>(head + PATIENCE);
    // SAFETY: the caller's promise. The head is in device memory, which only kernels use.
    unsafe {
        let looks = patience.replace(patience.read().saturating_mul(SLOWDOWN));
        let result = run();
        patience.write(looks);
        result
    }
}
