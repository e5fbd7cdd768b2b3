//! A download is one model, under its final name, however its downloader names it meanwhile.

use std::path::Path;

use expert_memory::{Model, Outline};
use serde_json::json;

use crate::support::*;

const CACHE: &str = "models--a--b";

fn model() -> Vec<u8> {
    Gguf::default().experts(0..3).bytes()
}

/// All of `file` but for its last `missing` bytes.
fn start(file: &[u8], missing: usize) -> &[u8] {
    &file[..file.len() - missing]
}

#[track_caller]
fn assert_outline(path: impl AsRef<Path>, ending: &str, missing: u64) {
    let outline = Outline::open(path).unwrap();
    assert!(outline.path().ends_with(ending), "{:?}", outline.path());
    assert_eq!((outline.catalog().layers().len(), outline.missing_bytes()), (3, missing));
}

#[test]
fn each_downloader_s_file_is_planned_under_its_final_name() {
    let names = [
        "m-1.5.gguf.!qB",
        "m-1.5.gguf.!ut",
        "m-1.5.gguf.fdmdownload",
        "m-1.5.gguf.opdownload",
        "m-1.5.gguf.tmp",
        "m-1.5.gguf_.gstmp",
        "m-1.5.gguf.1a2b3c4d.partial",
        "m-1.Xy1-ab_9.5.gguf.part",
        "downloading_m-1.5.gguf.part",
        "incomplete-m-1.5.gguf",
        "m-1.5.gguf.download/m-1.5.gguf",
        "._____temp/m-1.5.gguf",
    ];
    for name in names {
        let folder = Folder::new();
        if name.contains("Xy1") {
            folder.put("home/m-1.5.gguf", []);
        }
        let path = folder.put(&format!("home/{name}"), start(&model(), 10));
        for path in [path, folder.path().join("home")] {
            assert_outline(&path, "home/m-1.5.gguf", 10);
            assert!(Model::open(path).is_err());
        }
    }
}

fn shards() -> [Vec<u8>; 2] {
    [(0, 0..2), (1, 2..3)].map(|(it, layers)| Gguf::default().shard(it, 2).experts(layers).bytes())
}

#[test]
fn finished_shards_and_those_under_a_temporary_name_are_one_model() {
    let (folder, [first, second]) = (Folder::new(), shards());
    let first = folder.put("m-00001-of-00002.gguf", first);
    let second = folder.put("downloading_m-00002-of-00002.gguf.part", start(&second, 10));
    for path in [folder.path(), &first, &second] {
        assert_outline(path, "m-00001-of-00002.gguf", 10);
    }
}

#[test]
fn the_attempts_for_one_hash_are_one_model_and_none_once_it_has_arrived() {
    let places = [
        (CACHE, "models--a--b/snapshots/abc", "models--a--b/blobs/", "models--a--b"),
        ("m", "m", "m/.cache/huggingface/download/Zm9v=.", "m/.cache/huggingface"),
    ];
    for (top, home, prefix, records) in places {
        let (folder, file) = (Folder::new(), model());
        let top = folder.path().join(top);
        folder.put(&format!("{home}/README.md"), "text");
        let tree = json!({"files": {"Moe.gguf": {"lfs_sha256": "f00"}}});
        folder.put(&format!("{records}/trees/abc.json"), tree.to_string());
        for (attempt, missing) in [("", 50), (".1a2b3c4d", 10), (".5e6f7a8b", 30)] {
            folder.put(&format!("{prefix}f00{attempt}.incomplete"), start(&file, missing));
        }
        let name = format!("{home}/Moe.gguf");
        assert_outline(&top, &name, 10);
        assert_refused(Model::open(&top), &["partial download"]);

        folder.put(&name, &file);
        folder.put("models--a--b/blobs/f00", &file);
        folder.put("m/.cache/huggingface/download/Moe.gguf.metadata", "abc\nf00\n1.5\n");
        assert_outline(&top, &name, 0);
        open_warned(&top, &[]);
    }
}

#[test]
fn llama_cpp_s_blobs_are_one_model_before_any_is_linked() {
    let (folder, [first, second]) = (Folder::new(), shards());
    let cache = folder.path().join(CACHE);
    let put = |name: &str, bytes: &[u8]| folder.put(&format!("{CACHE}/{name}"), bytes);
    put("refs/main", b"abc");
    put("blobs/0b.downloadInProgress", start(&second, 10));
    let blob = put("blobs/1a.downloadInProgress", start(&first, 20));
    for path in [&cache, &blob] {
        assert_outline(path, "1a.downloadInProgress", 30);
    }
    assert_refused(Model::open(&cache), &["partial download"]);
    std::fs::remove_file(blob).unwrap();
    put("blobs/1a", &first);
    assert_outline(&cache, "1a", 10);
}

#[test]
fn a_cache_s_folder_opens_its_only_quantisation() {
    let folder = Folder::new();
    let path = folder.put("models--a--b/snapshots/abc/Q4_K_M/m.gguf", model());
    assert!(open_warned(folder.path().join(CACHE), &[]).files().eq([&path]));
}
