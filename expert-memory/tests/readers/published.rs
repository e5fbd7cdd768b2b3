//! Files that other programs wrote for Granite 3.1 1B-A400M, in the folder `HOSTPIN_TEST_DATA`.

use std::{env, fs, io::Read, path::PathBuf};

use expert_memory::{Model, Profile, Trace};
use flate2::read::GzDecoder;
use serde_json::Value;

use crate::support::*;

fn granite(name: &str) -> PathBuf {
    let folder = env::var_os("HOSTPIN_TEST_DATA").expect("HOSTPIN_TEST_DATA is not set");
    PathBuf::from(folder).join("granite").join(name)
}

fn bytes(name: &str) -> Vec<u8> {
    let (file, mut inflated) = (fs::read(granite(name)).unwrap(), Vec::new());
    if !name.ends_with(".gz") {
        return file;
    }
    GzDecoder::new(&*file).read_to_end(&mut inflated).unwrap();
    inflated
}

fn json(name: &str) -> Value {
    serde_json::from_slice(&bytes(name)).unwrap()
}

/// Extends the header of `name` to a sparse file of the full size.
fn restore(folder: &Folder, name: &str, suffix: &str) -> PathBuf {
    let path = folder.put(name, bytes(&format!("{name}{suffix}")));
    let full = json("expected.json")[name]["file_bytes"].as_u64().unwrap();
    fs::File::options().write(true).open(&path).unwrap().set_len(full).unwrap();
    path
}

#[track_caller]
fn assert_fused(model: &Model, file: &str, name: &str, dtype: &Value, shape: &[u64], at: [u64; 2]) {
    let layer = name.split('.').find_map(|step| step.parse().ok()).unwrap();
    let stride = (at[1] - at[0]) / 32;
    for number in 0..32 {
        let parts = &model.catalog().expert(id(layer, number)).unwrap().parts;
        let index = parts.iter().position(|part| part.name == name).unwrap();
        let (part, location) = (&parts[index], model.location(id(layer, number), index).unwrap());
        assert!(location.file.ends_with(file) && part.dtype == *dtype, "{name}");
        assert_eq!((&*part.shape, part.bytes as u64), (&shape[1..], stride));
        assert_eq!(location.offset, at[0] + u64::from(number) * stride);
    }
}

fn numbers(list: &Value) -> Vec<u64> {
    serde_json::from_value(list.clone()).unwrap()
}

#[test]
#[ignore = "needs HOSTPIN_TEST_DATA"]
fn gguf_headers_give_the_offsets_that_python_reads() {
    let split = [1, 2, 3].map(|number| format!("g-split-{number:05}-of-00003.gguf"));
    for files in [&["g-Q4_K_M.gguf".to_owned()][..], &split] {
        let (folder, expected, mut checked) = (Folder::new(), json("expected.json"), 0);
        files.iter().for_each(|file| drop(restore(&folder, file, ".header.gz")));
        let model = Model::inspect(folder.path()).unwrap();
        for file in files {
            for tensor in expected[file]["expert_tensors"].as_array().unwrap() {
                let [start, bytes] =
                    ["file_offset", "bytes"].map(|it| tensor[it].as_u64().unwrap());
                let shape: Vec<_> = numbers(&tensor["dims"]).into_iter().rev().collect();
                let name = tensor["name"].as_str().unwrap();
                assert_fused(&model, file, name, &tensor["type"], &shape, [start, start + bytes]);
                checked += 1;
            }
        }
        assert_eq!((checked, model.expert_tensors().len()), (72, 72));
    }
}

#[test]
#[ignore = "needs HOSTPIN_TEST_DATA"]
fn the_safetensors_header_gives_every_expert() {
    let (folder, file) = (Folder::new(), "model.safetensors");
    let model = Model::inspect(restore(&folder, file, ".header")).unwrap();
    assert_eq!((model.catalog().experts().len(), model.catalog().bytes()), (768, 768 * 3_145_728));
    let header = bytes("model.safetensors.header");
    let tensors: Value = serde_json::from_slice(&header[8..]).unwrap();
    for name in model.expert_tensors() {
        let tensor = &tensors[name];
        let at = [0, 1].map(|end| numbers(&tensor["data_offsets"])[end] + header.len() as u64);
        assert_fused(&model, file, name, &tensor["dtype"], &numbers(&tensor["shape"]), at);
    }
}

#[test]
#[ignore = "needs HOSTPIN_TEST_DATA"]
fn the_importance_matrix_gives_its_counts() {
    let catalog = catalog(&Vec::from_iter(0..24), 32);
    let profile = Profile::open(granite("imatrix-code.gguf.gz"), &catalog).unwrap();
    let expected: Vec<Vec<f64>> = serde_json::from_value(json("imatrix-code.counts.json")).unwrap();
    assert_eq!(profile.counts().map(|(_, count)| count).collect::<Vec<_>>(), expected.concat());
}

#[test]
#[ignore = "needs HOSTPIN_TEST_DATA"]
fn the_recorded_trace_is_written_back_byte_for_byte() {
    let catalog = catalog(&Vec::from_iter(0..24), 32);
    let trace = Trace::open(granite("trace.jsonl.gz"), &catalog).unwrap();
    assert_eq!((trace.tokens().len(), trace.lookups()), (6000, 6000 * 24 * 8));
    let folder = Folder::new();
    trace.save(folder.path().join("copy")).unwrap();
    assert!(fs::read(folder.path().join("copy")).unwrap() == bytes("trace.jsonl.gz"));
}
