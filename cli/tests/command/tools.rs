//! The commands other than `load`, `replay` and `bench`.

use super::*;

const GIB: f64 = (1 << 30) as f64;

fn probe(flags: &str) -> [f64; 2] {
    let probed = Folder::new().json(&format!("probe --backend sim {flags}"));
    ["largest_bytes", "total_bytes"].map(|field| number(&probed[field]) as f64 / GIB)
}

#[test]
fn probe_reproduces_what_users_measured() {
    assert_eq!(probe("--machine windows-dual-gpu"), [7.34375, 14.0]);
    assert_eq!(probe("--machine windows-single-gpu"), [14.71875, 14.5]);
    assert_eq!(probe("--machine arc-a770 --route register")[0], 3.96875);
    assert_eq!(probe("--machine wsl2"), [1.0, 1.0]);
    let text = stdout(&Folder::new().run("probe --backend sim --machine windows-dual-gpu"));
    assert_has(&text, &["7.344 GiB in one pin", "for 7.375 GiB", "14.000 GiB in pieces"]);
}

#[test]
fn probe_stops_at_its_limit_and_at_the_ram_budget() {
    assert_eq!(probe("--machine windows-dual-gpu --up-to 1.3GiB"), [1.28125, 1.0]);
    assert_eq!(probe("--up-to 0"), [0.0, 0.0]);
    assert_eq!(probe("--machine arc-a770 --up-to 1TiB")[1], 28.0);
}

#[test]
fn devices_lists_every_backend_with_a_device_or_a_reason() {
    let listed = Folder::new().json("devices");
    let backends = listed["backends"].as_array().unwrap();
    let names: Vec<_> = backends.iter().map(|backend| &backend["name"]).collect();
    assert_eq!(names, ["cuda", "hip", "level-zero", "host", "sim"]);
    for backend in backends {
        assert_eq!(backend["available"], !backend["devices"].as_array().unwrap().is_empty());
        assert_eq!(backend["available"], !backend["reason"].is_string());
    }
}

#[test]
fn devices_shows_both_figures_of_a_shared_card() {
    let listed = Folder::new().json("devices --backend sim --machine wddm-shared-vram");
    let vram = &listed["backends"][0]["devices"][0]["vram"];
    let mib = ["runtime_free_bytes", "card_free_bytes"].map(|field| number(&vram[field]) >> 20);
    assert_eq!(mib, [30_994, 24_348]);
}

#[test]
fn devices_says_when_the_link_is_unknown() {
    let folder = Folder::new();
    assert_has(&stdout(&folder.run("devices --backend host").stderr("")), &["Link    unknown"]);
    let device = &folder.json("devices --backend host")["backends"][0]["devices"][0];
    assert_eq!(device.get("link"), Some(&Value::Null));
}

#[test]
fn inspect_counts_experts_without_padding_and_groups_them_by_size() {
    let folder = Folder::new();
    let model = folder.json("inspect .");
    let counts = [&model["layers"], &model["experts"], &model["expert_bytes"]];
    assert_eq!(counts, [4, EXPERTS, EXPERT_BYTES]);
    assert_has(&stdout(&folder.run("inspect .")), &["48 experts of", "0-1, 3", "part1: U8"]);
}

#[test]
fn synthesize_writes_a_model_and_a_trace_that_replay_and_replaces_nothing_unasked() {
    let folder = Folder::new();
    let args = "synthesize new.safetensors --size 1MiB --trace new.jsonl.gz --tokens 2";
    let model = folder.json(args);
    let sizes = [0, 1, 2].map(|class| number(&model["size_classes"][class]["bytes"]));
    assert_eq!(sizes, [1_177_600, 1_305_600, 1_510_400]);
    assert_eq!(folder.json("replay new.safetensors new.jsonl.gz --backend host")["tokens"], 2);
    assert_has(&folder.fails(args, 1), &["new.safetensors", "--force"]);
    assert_eq!(folder.files(), 4);
}

#[test]
fn demo_verifies_a_replay_beats_one_pin_and_leaves_nothing_behind() {
    let folder = Folder::new();
    let demo = folder.json("demo");
    assert_eq!(demo["verified"]["experts"], demo["experts"]);
    assert!(number(&demo["hits"]) > 0);
    let dual = &demo["machines"][0];
    assert_eq!(dual["name"], "windows-dual-gpu");
    assert_eq!(dual["all_or_nothing_bytes"], 0);
    assert!(number(&dual["tiers"]["pinned"]["bytes"]) as f64 >= 13.9 * GIB);
    assert_eq!(folder.files(), 2);
}

#[test]
fn completions_know_the_flags() {
    for shell in ["bash", "zsh", "fish", "PowerShell"] {
        let script = stdout(&Folder::new().run(&format!("completions {shell}")).success());
        assert_has(&script, &["replay", "vram-budget"]);
    }
}

#[test]
fn plugin_looks_beside_the_command_and_in_the_prefix_s_lib() {
    use std::env::consts::{DLL_PREFIX, DLL_SUFFIX, EXE_SUFFIX};
    // A link, since a copy that another test's child holds open for writing cannot be run.
    let folder = Folder(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    ["bin", "lib"].iter().for_each(|name| fs::create_dir(folder.path().join(name)).unwrap());
    let installed = folder.path().join(format!("bin/hostpin{EXE_SUFFIX}"));
    fs::hard_link(env!("CARGO_BIN_EXE_hostpin"), &installed).unwrap();
    let run = || Command::new(&installed).arg("plugin").assert();

    assert_has(&stderr(&run().code(1).stdout("")), &["ggml_hostpin", "cargo build"]);
    for place in ["lib", "bin"] {
        let name = format!("{place}/{DLL_PREFIX}ggml_hostpin{DLL_SUFFIX}");
        folder.write(&name, place);
        assert_eq!(fs::read_to_string(stdout(&run().success()).trim_end()).unwrap(), place);
    }
}
