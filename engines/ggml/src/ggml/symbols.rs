//! Looking up ggml's functions among the libraries that the process has loaded.

use std::ffi::c_void;

#[cfg(unix)]
use libloading::os::unix::Library;
#[cfg(windows)]
use libloading::os::windows::Library;

/// A function that finds a symbol. It loads nothing.
pub fn finder() -> impl Fn(&str) -> Option<*mut c_void> {
    let libraries = loaded();
    move |name| {
        // SAFETY: an address alone is taken. ggml stays loaded for as long as it can call us.
        let address = |library: &Library| unsafe { library.get::<*mut c_void>(name) }.ok();
        libraries.iter().find_map(|library| address(library).map(|symbol| *symbol))
    }
}

/// A program that opens ggml by itself, as Python does, keeps it out of the global scope.
#[cfg(unix)]
fn loaded() -> Vec<Library> {
    // SAFETY: with `RTLD_NOLOAD` no initialiser runs.
    let open = |name| unsafe { Library::open(Some(name), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    let by_name = ["libggml.so.1", "libggml.so.0", "libggml.so"].into_iter().flat_map(open);
    [Library::this()].into_iter().chain(by_name).collect()
}

#[cfg(windows)]
fn loaded() -> Vec<Library> {
    let names = ["ggml.dll", "ggml-base.dll", "libggml.dll", "libggml-base.dll"];
    names.into_iter().flat_map(Library::open_already_loaded).chain(Library::this()).collect()
}
