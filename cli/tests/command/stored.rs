//! Files that version 0.1.0 saved or read still give the same figures.
//!
//! The files in `tests/stored` never change. When one of these tests fails, mend the reader.

use serde_json::json;

use super::*;

/// The JSON that the command prints on the simulator, in a copy of the stored files' folder.
fn run(args: &str) -> Value {
    let folder = Folder(TempDir::new().unwrap());
    for file in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored")).unwrap() {
        let file = file.unwrap();
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    folder.json(&format!("{args} --backend sim"))
}

#[test]
fn the_model_has_the_same_experts() {
    let loaded = run("load model.safetensors --verify");
    assert_eq!(loaded["expert_bytes"], 7016);
    assert_eq!(loaded["verified"], json!({"experts": 16, "crc32": 3_862_132_455_u32}));
}

#[test]
fn the_profile_and_the_traces_give_the_same_hits() {
    for files in ["trace.jsonl.gz --profile profile.csv", "trace.jsonl --profile trace.jsonl.gz"] {
        let fixed_cache = "--vram-budget 4KiB --swaps-per-round 0";
        let replayed = run(&format!("replay model.safetensors {files} {fixed_cache}"));
        let counts = ["tokens", "lookups", "hits"].map(|field| number(&replayed[field]));
        assert_eq!(counts, [24, 96, 62], "{files}");
    }
}

#[test]
fn every_key_of_a_machine_file_means_the_same() {
    let listed = run("devices --machine every-key.toml");
    let device = &listed["backends"][0]["devices"][0];
    for (field, expected) in [
        ("/total_bytes", json!(16_u64 << 30)),
        ("/max_allocation_bytes", json!(3_u64 << 30)),
        ("/policy/max_chunk", json!(512 << 20)),
        ("/policy/min_chunk", json!(16 << 20)),
        ("/policy/reserve", json!(128 << 20)),
        ("/policy/route", json!("allocate")),
        ("/policy/max_total", json!(4_u64 << 30)),
        ("/policy/remedy", json!("Add RAM.")),
        ("/vram/runtime_free_bytes", json!(15_u64 << 30)),
        ("/vram/card_free_bytes", json!(13_u64 << 30)),
    ] {
        assert_eq!(device.pointer(field), Some(&expected), "{field}");
    }
}

#[test]
fn the_machine_files_refuse_the_same_pins() {
    for (flags, expected_mib) in [
        ("--machine windows-dual-gpu.toml", [7520, 14_336]),
        ("--machine every-key.toml --up-to 3GiB", [1280, 2560]),
    ] {
        let probed = run(&format!("probe {flags}"));
        let bytes = ["largest_bytes", "total_bytes"].map(|field| number(&probed[field]));
        assert_eq!(bytes, expected_mib.map(|mib: u64| mib << 20), "{flags}");
    }
    let loaded = run("load model.safetensors --machine refusing.toml --vram-budget 0");
    assert_eq!(loaded["stop"], "refused");
}
