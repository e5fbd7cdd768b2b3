use super::*;

#[test]
fn wrong_usage_exits_with_2_and_names_the_flag() {
    let folder = Folder::new();
    assert_has(&folder.fails("", 2), &["Usage"]);
    assert_has(&folder.fails("replay .", 2), &["TRACE"]);
    for flag in [
        "--backend=metal",
        "--device=first",
        "--route=both",
        "--ram-budget=lots",
        "--vram-budget=-1",
        "--max-chunk=0",
        "--ring-slots=0",
        "--threads=0",
        "--threads=1025",
        "--half-life=0",
        "--margin=NaN",
        "--tail-padding=2MiB",
        "--swaps-per-round=99999",
    ] {
        let name = flag.split('=').next().unwrap();
        assert_has(&folder.fails(&format!("load . {flag}"), 2), &[name]);
    }
}

#[test]
fn sizes_are_read_as_people_type_them() {
    let folder = Folder::new();
    for (text, bytes) in [("14 gib", 14u64 << 30), ("1.5G", 1536 << 20), ("4096", 4096)] {
        let mut load = folder.command("load . --backend sim --json --ram-budget");
        assert_eq!(json(load.arg(text))["ram"]["budget_bytes"], bytes);
    }
}

#[test]
fn a_bad_file_exits_with_1_and_is_named() {
    let folder = Folder::new();
    folder.write("cut.safetensors", &folder.read("model.safetensors")[..100_000]);
    folder.write("prose.txt", "Nothing here is a model, a trace or a machine.");
    folder.write("other.jsonl", "{\"experts\": [[1], [2]]}\n");
    folder.write("other.csv", "layer,expert,count\n9,0,5\n");
    let model = "model.safetensors --backend sim --json";
    for (args, file) in [
        ("inspect".into(), "absent.gguf"),
        ("inspect".into(), "prose.txt"),
        ("load".into(), "cut.safetensors"),
        (format!("replay {model}"), "absent.jsonl"),
        (format!("replay {model}"), "other.jsonl"),
        (format!("load {model} --profile"), "other.csv"),
        (format!("load {model} --machine"), "prose.txt"),
        ("probe --machine".into(), "absent"),
    ] {
        let error = folder.fails(&format!("{args} {file}"), 1);
        assert_has(&error, &["error: ", file]);
        assert_eq!(error.lines().count(), 1, "{error}");
    }
}

#[test]
fn no_rate_comes_from_a_trace_that_uses_no_expert() {
    let folder = Folder::new();
    let bench = "bench --backend sim --only resolve --size 66MiB --repeats 1 --trace";
    for (command, layers) in [("plan . --vram 2GiB --trace", 4), (bench, 48)] {
        for trace in ["[]".into(), format!("[[{}]]", vec!["[]"; layers].join(","))] {
            folder.write("idle.json", trace);
            let run = folder.run(&format!("{command} idle.json")).code(1);
            assert_has(&stderr(&run), &["idle.json: no token of this trace uses an expert"]);
        }
    }
}

#[test]
fn a_device_that_is_not_there_is_an_error_and_never_a_fallback() {
    let folder = Folder::new();
    for backend in ["cuda", "hip", "level-zero", "sim"] {
        let error = folder.fails(&format!("load . --backend {backend} --device 99"), 1);
        assert_has(&error, &[&format!("{backend} is unavailable")]);
    }
}

#[test]
fn names_from_a_file_cannot_command_the_terminal() {
    let folder = Folder::new();
    let header = r#"{"model.layers.0.mlp.experts.0.w\u001b[2J\u009b":
        {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}}"#;
    let length = (header.len() as u64).to_le_bytes();
    folder.write("evil.safetensors", [&length, header.as_bytes(), b"1234"].concat());
    for args in ["inspect evil.safetensors", "inspect evil.safetensors --json", "inspect \x1b[2J"] {
        let run = folder.run(args);
        let output = stdout(&run) + &stderr(&run);
        assert!(output.contains("[2J") && !output.contains(['\x1b', '\u{9b}']), "{output:?}");
    }
}

#[test]
fn synthesize_writes_no_safetensors_under_the_name_of_a_gguf() {
    let folder = Folder::new();
    assert_has(
        &folder.fails("synthesize new.GGUF --size 1M", 1),
        &["new.GGUF", "only safetensors"],
    );
    assert_eq!(folder.files(), 2);
}

#[cfg(target_os = "linux")]
#[test]
fn an_output_that_cannot_be_a_file_is_refused_before_the_work() {
    use std::os::unix::fs::FileTypeExt;

    let folder = Folder::new();
    let pipe = folder.path().join("pipe");
    Command::new("mkfifo").arg(&pipe).assert().success();
    assert_has(
        &folder.fails("synthesize pipe --size 1M --force", 1),
        &["pipe: this is not a regular"],
    );
    assert!(pipe.metadata().unwrap().file_type().is_fifo());

    let error = folder.fails("synthesize new.safetensors --size 1M --trace /proc/new.jsonl", 1);
    assert_has(&error, &["/proc/new.jsonl: writing in /proc"]);
    assert_eq!(folder.files(), 3);
}

#[test]
fn a_preallocated_download_is_planned_and_inspected_but_never_verified() {
    let folder = Folder::new();
    let mut file = folder.read("model.safetensors");
    let arrived = file.len() / 4;
    file[arrived..].fill(0);
    folder.write("model.safetensors", file);
    let error = folder.fails("load . --backend host --verify", 1);
    assert_has(&error, &["model.safetensors", "zeros", "partial download"]);
    let missing = number(&folder.json("plan . --vram 2GiB")["model"]["missing_bytes"]) as usize;
    assert!(missing.abs_diff(3 * arrived) < arrived / 10, "{missing}");
    assert_has(folder.json("inspect .")["missing_content"].as_str().unwrap(), &["zeros"]);
}
