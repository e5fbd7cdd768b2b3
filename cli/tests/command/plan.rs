//! What `plan` says.

use serde_json::json;

use super::*;

const MIB: u64 = 1 << 20;
const DENSE_BYTES: u64 = 512 * MIB;

/// The header of a model whose layers have `experts` of these sizes.
pub fn start_of_safetensors(layers: &[u64], experts: u64) -> Vec<u8> {
    let (mut header, mut end) = (json!({}), 0);
    for (layer, bytes) in layers.iter().enumerate() {
        let start = end;
        end += experts * bytes;
        header[format!("model.layers.{layer}.mlp.experts.up_proj")] =
            json!({"dtype": "U8", "shape": [experts, 2, bytes / 2], "data_offsets": [start, end]});
    }
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()
}

/// The header of 8 layers of 64 experts of 4 MiB, whose context takes 32 KiB a token.
pub fn start_of_gguf() -> Vec<u8> {
    gguf_with("olmoe", &[("token_embd.weight", DENSE_BYTES)])
}

/// The same experts, and `others` of so many bytes.
fn gguf_with(architecture: &str, others: &[(&str, u64)]) -> Vec<u8> {
    let string = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let numbers = [
        ("block_count", 8_u32),
        ("expert_used_count", 4),
        ("embedding_length", 1024),
        ("attention.head_count", 8),
    ];
    let tensors = 24 + others.len() as u64;
    let mut file = [&b"GGUF\x03\0\0\0"[..], &tensors.to_le_bytes(), &5_u64.to_le_bytes()].concat();
    file.extend([string("general.architecture"), vec![8, 0, 0, 0], string(architecture)].concat());
    for (key, value) in numbers {
        let key = string(&format!("{architecture}.{key}"));
        file.extend([&key, &[4, 0, 0, 0][..], &value.to_le_bytes()].concat());
    }
    let parts = [("gate", [1024, 256, 64]), ("up", [1024, 256, 64]), ("down", [512, 1024, 64])];
    let experts = (0..8).flat_map(|layer| {
        parts.map(|(part, shape)| (format!("blk.{layer}.ffn_{part}_exps.weight"), shape.to_vec()))
    });
    let others = others.iter().map(|&(name, bytes)| (name.into(), vec![1024, bytes >> 12]));
    let mut offset = 0_u64;
    for (name, shape) in experts.chain(others) {
        file.extend([string(&name), vec![shape.len() as u8, 0, 0, 0]].concat());
        file.extend(shape.iter().flat_map(|length| length.to_le_bytes()));
        file.extend([&[0; 4][..], &offset.to_le_bytes()].concat());
        offset += 4 * shape.iter().product::<u64>();
    }
    file
}

fn downloading() -> Folder {
    let folder = Folder::new();
    folder.write("it's.gguf.part", start_of_gguf());
    folder
}

#[test]
fn the_start_of_a_download_is_planned_with_room_for_the_rest_and_is_never_loaded() {
    let folder = downloading();
    let args = "plan it's.gguf.part --vram 2GiB --ram 8GiB --context 8192 --link 16GiB/s";
    let plan = folder.json(args);
    let left = DENSE_BYTES + 8192 * (32 << 10) + 700 * MIB;
    assert_eq!(plan["vram"]["reserve_bytes"], left);
    let cache = number(&plan["tiers"]["vram"]["bytes"]);
    assert!((2048 * MIB - left - 128 * MIB).abs_diff(cache) < 80 * MIB, "{cache}");
    assert_eq!(plan["tiers"]["pinned"]["bytes"], 2048 * MIB - cache);
    assert_eq!(plan["empty_context_cache_bytes"], number(&plan["vram"]["cache_bytes"]) + 256 * MIB);
    assert_eq!(number(&plan["model"]["missing_bytes"]) / MIB, 2560);
    assert_eq!(
        [&plan["token"]["link_allows_uncached"], &plan["curve"]],
        [&json!(128.0), &Value::Null]
    );

    let text = stdout(&folder.run(args));
    let line = ["hostpin run -- llama-server -m ", ".gguf' -c 8192\n"];
    assert_has(
        &text,
        &["Yes, in VRAM and RAM", "at most", "--trace", "an empty one", line[0], line[1]],
    );
    assert!(cfg!(windows) || text.contains(r"-m 'it'\''s.gguf'"), "{text}");
    for verb in ["inspect", "load --backend sim"] {
        assert_has(&folder.fails(&format!("{verb} it's.gguf.part"), 1), &["partial download"]);
    }
}

#[test]
fn the_verdict_and_the_flags_follow_the_memory() {
    let folder = downloading();
    let text =
        |flags| stdout(&folder.run(&format!("plan it's.gguf.part --ram 8GiB {flags}")).success());
    assert_has(&text("--vram 12GiB"), &["all in VRAM", "-c 4096\n"]);
    assert_has(&text("--vram 1GiB"), &["No: ", "316.0 MiB more VRAM", "-c 4096\n"]);
    assert_has(&text("--vram 2GiB --context 32k"), &["No: ", "shorter --context", "-c 32768\n"]);
    let budgets = text("--vram 3GiB --ram-budget 1800MiB --vram-budget 1GiB");
    assert_has(&budgets, &["Yes, in VRAM and RAM", "HOSTPIN_RAM_BUDGET", "HOSTPIN_VRAM_BUDGET"]);
    assert_has(&text("--vram 1350MiB"), &["only pins", "512 experts", "no cache"]);
    assert_has(&text("--vram 2GiB --ram 1GiB"), &["Only with the disk", "--disk"]);
    assert_has(&text("--vram 2GiB --vram-reserve 1GiB"), &["leaves only 384.0 MiB for that work"]);
    let quantised = text("--vram 2GiB -c 32k --cache-type Q4_0");
    assert_has(&quantised, &["Yes, in", "288.0 MiB for a context", "-ctk q4_0 -ctv q4_0\n"]);
    assert_has(&text("--vram 3GiB,1GiB"), &["Device 1", "-ts "]);
    assert_has(&text("--backend host"), &["no GPU", "-c 4096\n"]);
    assert_has(&text("--machine windows-single-gpu"), &["12.00 GiB of VRAM", "7.50 GiB available"]);
}

#[test]
fn a_small_reserve_gives_the_cache_nothing_of_llama_s_own_vram() {
    let args = "plan it's.gguf.part --ram 8GiB --vram 2GiB --context 16k --vram-reserve 100MiB";
    let plan = downloading().json(args);
    assert_eq!(plan["vram"]["reserve_bytes"], DENSE_BYTES + 512 * MIB);
    assert!(number(&plan["empty_context_cache_bytes"]) <= 2048 * MIB - DENSE_BYTES);
}

#[test]
fn a_plan_for_llama_gives_only_remedies_that_llama_s_users_have() {
    let folder = downloading();
    let warnings = |flags| stderr(&folder.run(&format!("plan it's.gguf.part {flags}")).success());
    assert_eq!(warnings("--vram 2GiB --ram 8GiB --context 32k"), "");
    assert_eq!(warnings("--vram 2GiB --ram 8GiB --context 16k"), "");
    let short = warnings("--vram 2GiB --ram 1GiB");
    assert!(short.contains("HOSTPIN_RAM_BUDGET") && !short.contains("lendable"), "{short}");
}

#[test]
fn llama_s_split_counts_the_output() {
    let args = "plan it's.gguf.part --ram 8GiB --vram 2GiB,1400MiB --layers 0-3,4-7";
    assert_has(&stdout(&downloading().run(args)), &["-c 4096 -ts 4,5\n"]);
}

#[test]
fn embedding_tables_take_ram_and_only_a_tied_one_takes_vram_too() {
    let folder = Folder::new();
    let tables = [
        ("token_embd.weight", 512 * MIB),
        ("output.weight", 256 * MIB),
        ("per_layer_token_embd.weight", 20_480 * MIB),
    ];
    folder.write("m.gguf.part", gguf_with("olmoe", &tables));
    let args = "plan m.gguf.part --vram 2GiB --ram 8GiB";
    let plan = folder.json(args);
    assert_eq!(plan["room"]["other_weights_bytes"], 256 * MIB);
    assert_eq!(plan["room"]["ram_weights_bytes"], (512 + 20_480) * MIB);
    // The long table is read on demand.
    assert_eq!(plan["available_ram_bytes"], (8192 - 512) * MIB);
    assert_has(&stdout(&folder.run(args)), &["needs the disk too", "table of 20.00 GiB"]);

    let tied = &downloading().json("plan it's.gguf.part --vram 2GiB --ram 8GiB")["room"];
    assert_eq!([&tied["other_weights_bytes"], &tied["ram_weights_bytes"]], [DENSE_BYTES; 2]);
}

#[test]
fn an_ngram_table_in_safetensors_takes_ram_and_stays_in_fp8_if_it_has_one_scale() {
    const TABLE: &str = "model.layers.1.ple.ple_embedding.ngram_embedding";
    for (scale, table_bytes) in
        [("weight_scale", 2048 * MIB), ("shard_0.weight_scale_inv", 4096 * MIB)]
    {
        let tensor = |dtype, shape: &[u64], start: u64, bytes: u64| json!({"dtype": dtype, "shape": shape, "data_offsets": [start, start + bytes]});
        let header = json!({
            "model.layers.0.mlp.experts.up_proj": tensor("BF16", &[4, 8, 8], 0, 512),
            "model.norm.weight": tensor("BF16", &[8], 512, 16),
            format!("{TABLE}.{scale}"): tensor("BF16", &[1], 528, 2),
            format!("{TABLE}.shard_0.weight"): tensor("F8_E4M3", &[MIB, 2048], 530, 2048 * MIB),
        })
        .to_string();
        let (folder, length) = (Folder::new(), (header.len() as u64).to_le_bytes());
        folder.write("ngram.safetensors.part", [&length[..], header.as_bytes()].concat());
        let plan = folder.json("plan ngram.safetensors.part --vram 1GiB --ram 8GiB");
        assert_eq!(plan["fits"], true);
        assert_eq!(plan["room"]["other_weights_bytes"], 16);
        assert_eq!(plan["room"]["ram_weights_bytes"], table_bytes + 2);
    }
}

#[test]
fn an_unknown_architecture_is_never_refused_for_its_context() {
    let folder = Folder::new();
    folder.write("m.gguf.part", gguf_with("next-year", &[]));
    let text = stdout(&folder.run("plan m.gguf.part --vram 2GiB --ram 8GiB --context 1024k"));
    assert_has(&text, &["Yes, in VRAM and RAM", "unknown"]);
}

#[test]
fn a_described_machine_keeps_ram_for_its_system() {
    let args = "plan model.safetensors --machine windows-single-gpu";
    assert_eq!(Folder::new().json(args)["available_ram_bytes"], 28_u64 << 30);
}

#[test]
fn an_arc_is_promised_no_cache_and_no_python_call() {
    let folder = downloading();
    let text = stdout(&folder.run("plan it's.gguf.part --machine arc-a770 --vram 2GiB"));
    assert_has(&text, &["SYCL or Vulkan", "There is no cache", "hostpin run -- "]);
    let text = stdout(&folder.run("plan model.safetensors --machine arc-a770"));
    assert_has(&text, &["no engine", "take a GGUF release"]);
    assert!(!text.contains("from_pretrained"), "{text}");
}

#[test]
fn a_download_with_no_name_yet_is_not_put_in_llama_s_line() {
    let folder = Folder::new();
    folder.write("f00.incomplete", start_of_gguf());
    let text = stdout(&folder.run("plan f00.incomplete --vram 12GiB"));
    assert_has(&text, &["-m MODEL.gguf ", "the finished file"]);
    for name in ["https://example.org/m.gguf", "owner/name:Q4_K_M"] {
        assert_has(&folder.fails(&format!("plan {name}"), 1), &[name, "curl"]);
    }
}

#[test]
#[cfg_attr(windows, ignore = "Windows charges for memory that is never touched")]
fn a_machine_s_ram_is_not_limited_by_this_one_s() {
    let folder = Folder::new();
    folder.write("big.toml", "ram = '1 TiB'\n[vram]\ntotal = '1 GiB'");
    folder.write("big.part", start_of_safetensors(&[48 * MIB; 58], 256));
    let tiers = &folder.json("plan big.part --machine big.toml --route allocate")["tiers"];
    assert_eq!(number(&tiers["vram"]["experts"]) + number(&tiers["pinned"]["experts"]), 58 * 256);
}

#[test]
fn safetensors_get_the_python_call_and_an_unknown_context_is_said_to_be() {
    let folder = Folder::new();
    let args = "plan model.safetensors --vram 1GiB --context 100 --ram-budget 1MiB";
    let call = r#"hostpin.transformers.from_pretrained(".", context=100, ram_budget=1048576)"#;
    assert_has(&stdout(&folder.run(args)), &[call, "unknown"]);
    let more = stdout(&folder.run(&format!("{args} --route in-place --mirror")));
    assert_has(&more, &[r#"ram_budget=1048576, route="in-place", mirror=True)"#]);
    assert_eq!(folder.json(args)["room"]["context_bytes"], Value::Null);
    folder.write(
        "config.json",
        r#"{"num_hidden_layers": 4, "num_attention_heads": 2, "head_dim": 8}"#,
    );
    assert_eq!(folder.json(args)["room"]["context_bytes"], 100 * 4 * 2 * (8 + 8) * 2);
}

#[test]
fn four_bit_weights_outside_the_experts_count_unpacked_and_an_unserved_form_is_named() {
    let planned = |part: &str| {
        let tensor = |shape: &[u64], start: u64| {
            let end = start + 4 * shape.iter().product::<u64>();
            json!({"dtype": "I32", "shape": shape, "data_offsets": [start, end]})
        };
        let header = json!({
            "model.layers.0.self_attn.q_proj.qweight": tensor(&[8, 8], 0),
            format!("model.layers.0.mlp.experts.up_proj.{part}"): tensor(&[4, 8, 8], 256),
        })
        .to_string();
        let folder = Folder::new();
        let length = (header.len() as u64).to_le_bytes();
        folder.write("packed.safetensors", [&length[..], header.as_bytes()].concat());
        folder.json("plan packed.safetensors --vram 1GiB")
    };
    let served = planned("qweight");
    assert_eq!(served["room"]["other_weights_bytes"], 4 * 256);
    assert!(!served.to_string().contains("does not serve"), "{served}");
    assert_has(&planned("trellis").to_string(), &["does not serve this quantisation"]);
}

#[test]
fn the_bound_is_that_of_the_slower_of_the_link_and_the_disk() {
    let folder = Folder::new();
    let planned = |flags: &str| {
        let args = "plan model.safetensors trace.jsonl --vram 1GiB --vram-budget 0 --link 8GB/s";
        let point = folder.json(&format!("{args} {flags}"))["curve"][0].clone();
        assert_eq!([&point["planned"], &point["hits"]], [&json!(true), &json!(0)]);
        (point["limited_by"].clone(), point["max_tokens_per_second"].as_f64().unwrap().round())
    };
    // A token takes four experts of each layer, with their padding.
    let bound = |by, rate: f64| (json!(by), (rate / ((3 * 12_288 + 5376) * TOP_K) as f64).round());
    assert_eq!(planned("--disk 1GB/s"), bound("link", 8e9));
    assert_eq!(planned("--disk 1GB/s --ram-budget 0"), bound("disk", 1e9));
    assert_eq!(planned("--disk 9GB/s --ram-budget 0"), bound("link", 8e9));
    let text =
        stdout(&folder.run("plan model.safetensors trace.jsonl --vram 1GiB --vram-budget 99KiB"));
    assert_has(&text, &["At most", "not forecasts", "assumed", "planned", "█"]);
}

#[test]
fn wrong_descriptions_are_refused_with_the_right_form() {
    let folder = Folder::new();
    let refusal = |flags, status| folder.fails(&format!("plan model.safetensors {flags}"), status);
    assert_has(&refusal("--vram 12", 2), &["12GiB"]);
    assert_has(&refusal("--vram 12288", 2), &["12288MiB"]);
    assert_has(&refusal("--link 40Gb/s", 2), &["bits"]);
    assert_has(&refusal("--link 25", 2), &["GB/s"]);
    assert_has(&refusal("--vram 1GiB,2GiB --device sim", 1), &["--vram has 2"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_model_of_700_gb_is_planned_in_little_memory() {
    use std::process::Stdio;
    let folder = Folder::new();
    folder.write("big.part", start_of_safetensors(&[47_000_002; 58], 256));
    let mut command = folder.command("plan big.part --machine wsl2 --vram 24GiB --ram 1TiB");
    let child =
        command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(|it| it.id()).unwrap();
    // SAFETY: all zeros are a valid `rusage`, and both pointers are valid places for the answer.
    let (status, usage) = unsafe {
        let (mut status, mut usage) = (1, std::mem::zeroed::<libc::rusage>());
        libc::wait4(child as i32, &mut status, 0, &mut usage);
        (status, usage)
    };
    assert_eq!(status, 0);
    // The figure begins at this process's own, in which other tests load models.
    let own = fs::read_to_string("/proc/self/status").unwrap();
    let own = own.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap();
    assert!(
        usage.ru_maxrss <= own.parse::<i64>().unwrap().max(128 << 10),
        "{} KiB",
        usage.ru_maxrss
    );
}
