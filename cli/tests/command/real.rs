//! Checks on the real Granite 3.1 1B-A400M.

use std::env;

use super::*;

/// A Python that has `safetensors`, in an environment of its own under the target folder.
fn python() -> Command {
    let venv = Path::new(env!("CARGO_TARGET_TMPDIR")).join("venv");
    Command::new("python3").args(["-m", "venv"]).arg(&venv).assert().success();
    let python = || Command::new(venv.join("bin/python"));
    python().args(["-m", "pip", "install", "safetensors"]).assert().success();
    python()
}

#[test]
#[ignore = "needs the model in HOSTPIN_TEST_MODEL, and python3 with pip"]
fn the_real_model_verifies_with_the_crc_that_python_computes() {
    let model = fs::canonicalize(env::var_os("HOSTPIN_TEST_MODEL").unwrap()).unwrap();
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/granite_crc32.py");
    let expected = json(python().arg(script).arg(&model));
    let report = json(Folder::new().command("load --verify --json").arg(model));
    assert_eq!(report["verified"], serde_json::json!({"experts": 768, "crc32": expected}));
}

#[test]
#[ignore = "needs granite/trace.jsonl.gz under HOSTPIN_TEST_DATA"]
fn the_real_trace_hits_more_than_stratas_defaults_with_few_swaps() {
    let data = fs::canonicalize(env::var_os("HOSTPIN_TEST_DATA").unwrap()).unwrap();
    let folder = Folder::new();
    let tiny = SyntheticModel::new(vec![vec![256]; 24], 32);
    tiny.write(folder.path().join("model.safetensors")).unwrap();
    for (share, least) in [(4, 0.530), (2, 0.825)] {
        let budget = tiny.bytes() / share;
        let args = format!("replay . --backend host --vram-budget {budget} --json");
        let replay = json(folder.command(&args).arg(data.join("granite/trace.jsonl.gz")));
        let [tokens, lookups, hits, swaps] =
            ["tokens", "lookups", "hits", "swaps"].map(|field| number(&replay[field]) as f64);
        println!(
            "1/{share}: {:.2}% hit, {:.2} swaps a token",
            100.0 * hits / lookups,
            swaps / tokens
        );
        assert_eq!(replay["tiers"]["vram"]["experts"], 768 / share);
        assert!(hits / lookups >= least && swaps / tokens <= 3.0);
    }
}

#[test]
#[ignore = "needs layouts/ under HOSTPIN_TEST_DATA"]
fn layouts_of_published_checkpoints_verify_with_their_figures() {
    let data = fs::canonicalize(env::var_os("HOSTPIN_TEST_DATA").unwrap()).unwrap().join("layouts");
    let expected: Value =
        serde_json::from_slice(&fs::read(data.join("expected.json")).unwrap()).unwrap();
    let folder = Folder::new();
    for (path, expected) in expected.as_object().unwrap() {
        let run = |args| json(folder.command(args).arg(data.join(path)));
        let report = run("load --verify --backend host --json");
        let figures = serde_json::json!({
            "layers": run("inspect --json")["layers"],
            "experts": report["verified"]["experts"],
            "expert_bytes": report["expert_bytes"],
            "crc32": report["verified"]["crc32"],
        });
        assert_eq!(figures, *expected, "{path}");
        let warnings = report["warnings"].as_array().unwrap();
        assert_eq!(warnings.len(), usize::from(path.starts_with("stale_index")), "{warnings:?}");
    }
    for model in ["glm.gguf", "hf"] {
        let mut replay =
            folder.command(&format!("replay {model} trace.jsonl --backend host --json"));
        assert_eq!(json(replay.current_dir(data.join("inline_draft_layer")))["lookups"], 24);
    }
}
