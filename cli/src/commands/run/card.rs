//! The GPUs on which a build of llama.cpp can run the store.

use std::{fs, path::Path};

use expert_memory::ggml;
use hostpin_backends::{BackendKind, devices};
use hostpin_llama_settings::{CommandLine, Gpu, Target, pinning_backend};

use super::settings::Card;

/// The backends that run the store, and ggml's library for each.
const LIBRARIES: [(BackendKind, &str); 2] =
    [(BackendKind::Cuda, "ggml-cuda"), (BackendKind::Hip, "ggml-hip")];

/// The GPUs of the vendors that both this computer and the `program` have, as ggml will name them.
pub fn gpus(program: &Path) -> Vec<Gpu> {
    let libraries = ggml_libraries(program);
    let mut gpus = Vec::new();
    for (kind, library) in LIBRARIES {
        if libraries.is_empty() || libraries.iter().any(|it| it.contains(library)) {
            gpus.extend(devices(kind).unwrap_or_default().iter().filter_map(Gpu::of));
        }
    }
    gpus
}

/// The names of ggml's libraries where a release or a package puts them. There are none beside a
/// wrapper, which says nothing of the build.
fn ggml_libraries(program: &Path) -> Vec<String> {
    let program = program.canonicalize().unwrap_or_else(|_| program.into());
    let folders = [program.with_file_name("."), program.with_file_name("../lib")];
    let files = folders.into_iter().flat_map(fs::read_dir).flatten().flatten();
    let names = files.map(|file| file.file_name().to_string_lossy().into_owned());
    names.filter(|name| name.contains("ggml-")).collect()
}

/// The VRAM of those `gpus` that llama.cpp uses and that are of `target`'s vendor. Each is measured
/// with a context on it, as llama.cpp will have, and then let go.
pub fn measure(command_line: &CommandLine, gpus: &[Gpu], target: &Target) -> Option<Card> {
    let mut all = None;
    for gpu in command_line.selected(gpus) {
        let mut target = target.clone();
        target.device = gpu.selector();
        let is_of_vendor = pinning_backend(gpu) == Ok(target.kind);
        let Some(Ok(backend)) = is_of_vendor.then(|| target.open()) else { continue };
        let card = all.get_or_insert(Card { free_bytes: 0, is_elastic: target.is_elastic });
        card.free_bytes += backend.free_vram().map_or(0, |free| free.usable_bytes());
        card.is_elastic &= ggml::is_elastic(&*backend);
    }
    all
}
