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
#[ignore = "needs qwen3/trace.jsonl.gz and granite/trace.jsonl.gz under HOSTPIN_TEST_DATA"]
fn real_traces_hit_often_and_send_little_with_a_small_standby() {
    let data = fs::canonicalize(env::var_os("HOSTPIN_TEST_DATA").unwrap()).unwrap();
    for (name, layers, experts, share, least_hit, most_sent) in [
        ("qwen3", 48, 128, 4, 0.822, 0.19),
        ("granite", 24, 32, 4, 0.525, 0.48),
        ("granite", 24, 32, 2, 0.825, 0.18),
    ] {
        let (folder, tiny) = (Folder::new(), SyntheticModel::new(vec![vec![256]; layers], experts));
        tiny.write(folder.path().join("model.safetensors")).unwrap();
        let budget = tiny.bytes() / share;
        let args = format!("replay . --backend host --vram-budget {budget} --ring-slots 16 --json");
        let replay = json(folder.command(&args).arg(data.join(name).join("trace.jsonl.gz")));
        let [lookups, hits, sent] =
            ["lookups", "hits", "uploaded_bytes"].map(|field| number(&replay[field]) as f64);
        let (hit, sent) = (hits / lookups, sent / 256.0 / lookups);
        println!("{name}, 1/{share}: {:.2}% hit, {:.2}% sent", 100.0 * hit, 100.0 * sent);
        assert_eq!(replay["vram"]["cache_bytes"], budget);
        assert!(hit >= least_hit && sent <= most_sent);
        assert!(number(&replay["ram"]["spare_bytes"]) <= budget / 8);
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

#[test]
#[ignore = "needs qwen3/trace.jsonl.gz under HOSTPIN_TEST_DATA"]
fn with_an_eighth_in_vram_and_a_quarter_in_ram_few_lookups_of_a_real_trace_read_the_file() {
    let data = fs::canonicalize(env::var_os("HOSTPIN_TEST_DATA").unwrap()).unwrap();
    let (folder, tiny) = (Folder::new(), SyntheticModel::new(vec![vec![256]; 48], 128));
    tiny.write(folder.path().join("model.safetensors")).unwrap();
    let (vram, ram) = (tiny.bytes() / 8, tiny.bytes() / 4);
    for way in ["", "--captured"] {
        let budgets = format!("--vram-budget {vram} --ram-budget {ram} --ring-slots 16");
        let args = format!("replay . --backend sim {budgets} {way} --json");
        let replay = json(folder.command(&args).arg(data.join("qwen3/trace.jsonl.gz")));
        let share =
            number(&replay["bytes_from_file"]) as f64 / 256.0 / number(&replay["lookups"]) as f64;
        println!("{way}: {:.2}% read the file, {} hits", 100.0 * share, replay["hits"]);
        assert!(share <= 0.12);
    }
}
