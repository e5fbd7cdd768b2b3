//! The front door, on any machine.

use hostpin_backends::{BackendKind, DeviceSelector, Libraries, devices, open};
use hostpin_hal::Error;

const VENDORS: [(BackendKind, bool, &str); 3] = [
    (BackendKind::Cuda, cfg!(feature = "cuda"), "cuInit"),
    (BackendKind::Hip, cfg!(feature = "hip"), "hipInit"),
    (BackendKind::LevelZero, cfg!(feature = "level-zero"), "zeInit"),
];

#[test]
fn a_library_that_cannot_be_loaded_is_unavailable_and_named() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("text.so"), "not a library").unwrap();
    for ((kind, built, _), name) in VENDORS.iter().flat_map(|v| [(v, "absent.so"), (v, "text.so")])
    {
        // SAFETY: neither file can be loaded.
        let libraries = unsafe { Libraries::default().runtime(folder.path().join(name)) };
        let Err(Error::Unavailable { backend, reason }) = libraries.devices(*kind) else {
            panic!("{kind} took {name}");
        };
        assert_eq!(backend, kind.name());
        assert!(reason.contains(if *built { name } else { "this build lacks" }), "{reason}");
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[test]
fn a_library_that_lacks_a_symbol_is_unavailable_and_names_it() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let libc = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
    // SAFETY: the C library is loaded already, and exports no vendor's function.
    let libraries = unsafe { Libraries::default().runtime(libc) };
    for (kind, built, symbol) in VENDORS {
        let error = libraries.open(kind, &DeviceSelector::default()).err().unwrap().to_string();
        let lacks = if built { symbol.into() } else { format!("the `{kind}` feature") };
        assert!(error.ends_with(&format!("lacks {lacks}")), "{error}");
    }
}

#[test]
fn backends_without_a_gpu_have_exactly_one_device() {
    for kind in [BackendKind::Host, BackendKind::Sim] {
        assert_eq!(devices(kind).unwrap().len(), 1);
        assert_eq!(open(kind, &DeviceSelector::default()).unwrap().info().backend, kind.name());
        assert!(matches!(open(kind, &DeviceSelector::Index(1)), Err(Error::Unavailable { .. })));
    }
}
