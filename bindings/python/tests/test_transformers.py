"""`hostpin.transformers` against plain transformers."""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
import transformers
import zoo
from comparing import DEVICES, PADDED, PROMPT, assert_same, generate, plain
from conftest import run
from safetensors.torch import load_file, save_file

import hostpin
from hostpin.transformers import _arithmetic, _checkpoint, from_pretrained, get_store, record_trace


def change_config(folder, **changes):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    tiny.model("mixtral").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("original", [True, False], ids=["as published", "fused"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_quarter_cached_generates_as_plain_transformers(tmp_path, family, original, device):
    tiny.model(family).save_pretrained(
        tmp_path, save_original_format=original, max_shard_size="200KB"
    )
    quarter = hostpin.Model(tmp_path).expert_bytes // 4
    # The prompt has more misses in a layer than the ring has slots.
    model = from_pretrained(tmp_path, device=device, vram_budget=quarter, ring_slots=2)
    reference = plain(tmp_path, device)
    assert type(model) is type(reference)
    assert_same(model, reference)
    assert_same(model, reference, PADDED)
    report, stats = get_store(model).report(), get_store(model).stats()
    assert stats["tokens"] == 24
    assert 0 < stats["hits"] < stats["lookups"]
    assert stats["swaps"] > 0
    assert report["vram"]["cache_bytes"] == quarter


def test_a_prompt_copies_the_next_experts_before_it_multiplies_these(folder):
    model = from_pretrained(folder, device="cpu", vram_budget=0, ring_slots=4)
    store, sent = get_store(model), []
    size = store.model.expert_bytes // 24
    for layer in model.model.layers:
        layer.mlp.experts.act_fn.register_forward_hook(
            lambda *_: sent.append(store.stats()["uploaded_bytes"] // size)
        )
    model(torch.arange(128).view(1, -1))
    # Two at a time, from one layer into the next, and none of them twice.
    assert sent == [*range(4, 25, 2), 24]
    assert store.stats()["lookups"] == 24


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_stale", [False, True], ids=["cached", "evicted meanwhile"])
def test_cached_experts_take_no_room_in_the_parts_of_a_prompt(
    is_stale, device, tmp_path, monkeypatch
):
    tiny.model("mixtral").save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, device=device, vram_budget=0 if is_stale else "64 MiB")
    server, parts = model.model.layers[0].mlp.experts.hostpin.server, []
    server.ring_slots = 4
    if is_stale:
        monkeypatch.setattr(hostpin.Store, "cached", lambda _store, _layer, experts: experts)
    grouped = _arithmetic.grouped
    monkeypatch.setattr(
        _arithmetic, "grouped", lambda *given: parts.append(len(given[-1])) or grouped(*given)
    )
    prompt = torch.arange(60, device=device)[None]
    torch.testing.assert_close(model(prompt).logits, plain(tmp_path, device)(prompt).logits)
    assert parts == ([2] * 12 if is_stale else [8] * 3)


def test_a_prompt_copies_ahead_only_what_the_next_router_is_likely_to_choose(tmp_path):
    built = tiny.model("mixtral")
    built.model.embed_tokens.weight.data[:, 0] = 100
    for layer, pair in zip(built.model.layers, ([0, 1], [6, 7], [3, 4]), strict=True):
        layer.mlp.gate.weight.data[pair, 0] = 100
    built.save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, device="cpu", vram_budget=0, ring_slots=8)
    store, sent = get_store(model), []
    size = store.model.expert_bytes // 24
    for layer in model.model.layers:
        layer.register_forward_hook(lambda *_: sent.append(store.stats()["uploaded_bytes"] // size))
    model(PROMPT)
    assert sent == [4, 6, 6]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("has_kernel", [True, False], ids=["grouped_mm", "no grouped_mm"])
@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss", "nemotron_h"])
def test_a_prompt_in_bfloat16_has_every_bit_of_the_resident_logits(
    architecture, has_kernel, device, tmp_path, monkeypatch
):
    if not has_kernel:
        monkeypatch.setattr("transformers.integrations.moe._can_use_grouped_mm", lambda *_: False)
    zoo.lively(architecture).bfloat16().save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, device=device, vram_budget=0, ring_slots=4)
    assert_same(model, plain(tmp_path, device), tolerance=0, tokens=1)


def test_a_toy_whose_rows_are_no_whole_vectors_runs_too(tmp_path):
    tiny.model("mixtral", intermediate_size=37).save_pretrained(tmp_path)
    reference = plain(tmp_path, experts_implementation="eager")
    assert_same(from_pretrained(tmp_path, device="cpu"), reference)


def test_a_draft_layer_is_left_in_the_file(tmp_path):
    tiny.model("olmoe").save_pretrained(tmp_path)
    change_config(tmp_path, num_hidden_layers=2, num_nextn_predict_layers=1)
    model = from_pretrained(tmp_path, device="cpu")
    with record_trace(model) as trace:
        assert_same(model, plain(tmp_path))
    assert get_store(model).report()["experts"] == 2 * 8
    assert len(trace) == 24 + 11


def edit_weights(folder, change):
    file = folder / "model.safetensors"
    weights = {name: it.clone() for name, it in load_file(file).items()}
    save_file(weights | {name: it.clone() for name, it in change(weights).items()}, file)


@pytest.mark.filterwarnings("error::hostpin.DowngradeWarning")
def test_a_separate_draft_head_is_left_without_a_warning(folder):
    edit_weights(
        folder,
        lambda old: {k.replace("model.", "mtp."): it for k, it in old.items() if "s.0." in k},
    )
    assert_same(from_pretrained(folder, device="cpu"), plain(folder))


def test_generate_can_use_a_draft_layer(tmp_path):
    config = zoo.build("glm4_moe").config
    last, config.num_hidden_layers = config.num_hidden_layers, config.num_hidden_layers + 1
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    draft = {name: torch.ones(32) for name in ("enorm", "hnorm", "shared_head.norm")}
    draft["eh_proj"] = torch.randn(32, 64) / 10
    edit_weights(tmp_path, lambda _: {f"model.layers.{last}.{k}.weight": draft[k] for k in draft})
    change_config(tmp_path, num_hidden_layers=last, num_nextn_predict_layers=1, num_mtp_layers=1)
    model = from_pretrained(tmp_path, device="cpu")
    # transformers knows only the number that the layer has in the released model.
    model._keys_to_ignore_on_load_unexpected.add(rf"model\.layers\.{last}.*")
    tokens = model.generate(PROMPT, max_new_tokens=5, use_mtp=True)
    assert tokens.tolist() == plain(tmp_path).generate(PROMPT, max_new_tokens=5).tolist()


def test_expert_weights_that_the_model_would_not_use_are_refused(folder):
    def biases(old):
        return {k.replace("weight", "bias"): it[:, 0] for k, it in old.items() if ".w2." in k}

    edit_weights(folder, biases)
    with pytest.raises(hostpin.FormatError, match=r"weights for .*w2\.bias, which the model lacks"):
        from_pretrained(folder, device="cpu")


@pytest.mark.skipif("HOSTPIN_TEST_MODEL" not in os.environ, reason="HOSTPIN_TEST_MODEL is not set")
def test_the_real_granite_generates_the_same_tokens_with_a_quarter_cached():
    folder = os.environ["HOSTPIN_TEST_MODEL"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("The three largest cities of France are", return_tensors="pt").input_ids
    model = from_pretrained(folder, device="cpu")
    assert get_store(model).report()["tiers"]["vram"]["experts"] == 24 * 32 // 4
    # A few units in the last place of bfloat16.
    sequences = assert_same(model, plain(folder), prompt, tolerance=2**-5)
    assert "Paris" in tokenizer.decode(sequences[0])


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's figure for peak memory")
def test_the_experts_are_never_held_twice(folder, tmp_path_factory):
    large = tmp_path_factory.mktemp("large")
    tiny.model("mixtral", intermediate_size=2048, num_local_experts=96).save_pretrained(large)
    program = f"""
from hostpin.transformers import from_pretrained
def peak():
    return next(int(it.split()[1]) << 10 for it in open("/proc/self/status") if "VmHWM" in it)
from_pretrained({str(folder)!r}, device="cpu")
before = peak()
from_pretrained({str(large)!r}, device="cpu", ring_slots=2, threads=1)
print(peak() - before)
"""
    grown = int(subprocess.check_output([sys.executable, "-c", program]))
    assert 0.8 < grown / hostpin.Model(large).expert_bytes < 1.2


def test_a_hub_name_is_found_in_the_hubs_cache(tmp_path):
    repository, commit = tmp_path / "models--example--tiny", "0" * 40
    tiny.model("olmoe").save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    options = {"cache_dir": tmp_path, "local_files_only": True}
    model = from_pretrained("example/tiny", device="cpu", **options)
    assert model.name_or_path == "example/tiny"
    assert_same(model, plain("example/tiny", **options))


@pytest.mark.parametrize(
    "file", ["config.json", "model.safetensors.index.json", "model-00002-of-*.safetensors"]
)
def test_a_file_of_a_model_stands_for_its_folder(tmp_path, file):
    tiny.model("olmoe").save_pretrained(tmp_path, max_shard_size="200KB")
    assert_same(from_pretrained(next(tmp_path.glob(file)), device="cpu"), plain(tmp_path))


def test_a_file_that_transformers_would_not_load_says_what_to_do(folder, tmp_path_factory):
    other = tmp_path_factory.mktemp("other")
    (other / "model.GGUF").write_bytes(b"GGUF")
    shutil.copy(folder / "model.safetensors", folder / "tuned.safetensors")
    (adapter := tmp_path_factory.mktemp("adapter")).joinpath("adapter_config.json").touch()
    for path, error, message in [
        (adapter, hostpin.FormatError, "it is an adapter. Load its base model"),
        (other / "model.GGUF", hostpin.FormatError, "use hostpin's llama.cpp plug-in"),
        (other, hostpin.FormatError, "use hostpin's llama.cpp plug-in"),
        (folder / "tuned.safetensors", hostpin.FormatError, "tuned.safetensors: it is no part of"),
        (folder / "absent.safetensors", hostpin.FileError, "no such file"),
    ]:
        with pytest.raises(error, match=message):
            from_pretrained(path, device="cpu")
    shutil.copy(folder / "model.safetensors", other)
    with pytest.raises(hostpin.FileError, match=r"there is no config\.json"):
        from_pretrained(other / "model.safetensors", device="cpu")


def test_only_the_shards_of_the_index_are_downloaded(tmp_path, monkeypatch):
    hub, cache = tmp_path / "hub", tmp_path / "cache"
    tiny.model("olmoe").save_pretrained(hub)
    shutil.copy(hub / "model.safetensors", hub / "consolidated.safetensors")
    shard = (hub / "model.safetensors").rename(hub / "layers-0.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (hub / "model.safetensors.index.json").write_text(json.dumps(index))

    def download(_name, allow_patterns, **_options):
        for file in (it for pattern in allow_patterns for it in hub.glob(pattern)):
            shutil.copy(file, cache)
        return str(cache)

    cache.mkdir()
    monkeypatch.setattr(_checkpoint, "snapshot_download", download)
    assert _checkpoint.locate("example/tiny", {}) == cache / "model.safetensors.index.json"
    assert [it.name for it in cache.glob("*.safetensors")] == [shard.name]


def test_a_load_shows_the_experts_progress_and_where_they_went(folder, capsys):
    model = from_pretrained(folder, device="cpu")
    last = capsys.readouterr().err.splitlines()[-1]
    assert re.match(r"Loading experts: 100%.*108kB in VRAM, 324kB in pinned RAM\]", last)
    count = plain(folder).num_parameters()
    assert model.num_parameters() == sum(it.numel() for it in model.parameters()) == count

    seen = []
    from_pretrained(folder, device="cpu", progress=lambda *it: seen.append(it))
    assert seen[-1][0] == seen[-1][1] > 0
    assert "Loading experts" not in capsys.readouterr().err

    transformers.logging.disable_progress_bar()
    try:
        from_pretrained(folder, device="cpu")
    finally:
        transformers.logging.enable_progress_bar()
    assert capsys.readouterr().err == ""


def test_a_kept_profile_is_saved_at_the_end_and_warms_the_next_load(folder, tmp_path):
    path = tmp_path / "profile.csv"
    from_pretrained(folder, device="cpu", keep_profile=path)
    assert not path.exists()
    model = from_pretrained(folder, device="cpu", keep_profile=path)
    generate(model, PROMPT)
    learned = get_store(model).profile()
    del model

    program = f"""
import torch
from hostpin.transformers import from_pretrained
model = from_pretrained({str(folder)!r}, device="cpu", keep_profile={str(path)!r})
model(torch.tensor([[1]]))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    store = get_store(from_pretrained(folder, device="cpu", keep_profile=path))
    assert sum(store.profile().values()) == sum(learned.values()) + 3 * 2
    layer, expert = max(learned, key=learned.get)
    assert store.lease(layer, [expert])[0].tier == "vram"


def test_a_trace_is_not_kept_as_a_profile(folder, tmp_path):
    model, path = from_pretrained(folder, device="cpu"), tmp_path / "trace.jsonl"
    with record_trace(model, path):
        model(PROMPT)
    before = path.read_bytes()
    with pytest.raises(hostpin.Error, match=r"trace\.jsonl"):
        from_pretrained(folder, device="cpu", keep_profile=path)
    assert path.read_bytes() == before


def test_options_reach_transformers(tmp_path):
    tiny.model("olmoe").bfloat16().save_pretrained(tmp_path)
    options = {"dtype": torch.float32, "num_experts_per_tok": 3, "attn_implementation": "eager"}
    assert_same(from_pretrained(tmp_path, device="cpu", **options), plain(tmp_path, **options))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_load_complains_of_no_weights(tmp_path, family, caplog, monkeypatch):
    tiny.model(family).save_pretrained(tmp_path)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    from_pretrained(tmp_path, device="cpu")
    assert caplog.text == ""


def test_a_trace_has_each_real_tokens_routing_and_warms_the_next_load(folder, tmp_path):
    model = from_pretrained(folder, device="cpu")
    with record_trace(model, tmp_path / "trace.jsonl") as trace:
        generate(model, PADDED, tokens=3)
    generate(model, PADDED, tokens=1)
    lines = (tmp_path / "trace.jsonl").read_text().splitlines()
    assert [json.loads(line)["experts"] for line in lines] == list(trace)
    assert len(trace) == 7 + 2 * 2
    starts = [number for number, line in enumerate(lines) if "same_pass" not in json.loads(line)]
    assert starts == [0, 7, 9]
    logits = plain(folder)(PADDED[1:], output_router_logits=True).router_logits
    assert list(trace)[2:7] == torch.stack(logits, 1).topk(2).indices.tolist()

    layer, expert = max(trace.profile(), key=trace.profile().get)
    warm = from_pretrained(folder, device="cpu", profile=tmp_path / "trace.jsonl")
    assert get_store(warm).lease(layer, [expert])[0].tier == "vram"


def test_an_interrupted_step_leaves_no_slot_held(folder):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = from_pretrained(folder, device="cpu", vram_budget=0, ring_slots=1)
    hook = model.model.layers[1].mlp.experts.act_fn.register_forward_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt) as kept:
        generate(model, PROMPT)
    assert_same(model, plain(folder))
    assert kept.traceback


def test_threads_generate_side_by_side_through_one_slot(folder):
    model = from_pretrained(folder, device="cpu", ring_slots=1)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: generate(model, PROMPT).sequences.tolist(), range(3)))
    assert results == [generate(plain(folder), PROMPT).sequences.tolist()] * 3


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_while_a_thread_loads_a_model_is_told(folder):
    program = """
    import os, threading, warnings
    import hostpin.transformers, pytest, transformers

    warnings.filterwarnings("ignore", category=DeprecationWarning)
    transformers.logging.disable_progress_bar()
    inside, forked = threading.Event(), threading.Event()

    def load(progress=None):
        hostpin.transformers.from_pretrained(path, device="cpu", progress=progress)

    thread = threading.Thread(target=load, args=(lambda *_: (inside.set(), forked.wait()),))
    thread.start()
    assert inside.wait(120)
    if child := os.fork():
        forked.set()
        assert os.waitpid(child, 0)[1] == 0
    else:
        with pytest.raises(hostpin.UnavailableError, match="forked while another thread"):
            load()
        os._exit(0)
    """
    run(folder, program)


def test_the_model_is_for_inference_and_frees_its_store(folder, tmp_path):
    model = from_pretrained(folder, device="cpu")
    assert not model(PROMPT).logits.requires_grad
    store = weakref.ref(get_store(model))
    del model
    assert store() is None

    model = from_pretrained(folder, device="cpu")
    with pytest.raises(hostpin.ArgumentError, match="would lack them"):
        model.save_pretrained(tmp_path / "copy")
    with pytest.raises(hostpin.ArgumentError, match="would lack them"):
        model.model.save_pretrained(tmp_path / "copy")
    with pytest.raises(hostpin.ArgumentError, match="inference only"):
        model.requires_grad_()(PROMPT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "kimi_k2"}, "architecture kimi_k2 is not supported: transformers"),
        ({"model_type": "mistral"}, "architecture mistral is not supported: no layer uses"),
        ({"hidden_size": "wide"}, "config.json: .*hidden_size"),
        ({"hidden_act": "nope"}, "config.json gives no model: KeyError.'nope'"),
        ({"num_attention_heads": 0}, "config.json.*ZeroDivisionError"),
        ({"num_local_experts": 6}, "layer 0 has 8 experts .* from 0 to 5"),
        ({"quantization_config": {"quant_method": "hqq"}}, r"quantised \(hqq\)"),
        ({"intermediate_size": 40}, r"shape \[96, 32\], but the configuration gives \[80, 32\]"),
        ({"num_hidden_layers": 4}, "no weights for model.layers.3.mlp.experts"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*may (be only part of a model|mix files of two models)")
def test_a_configuration_that_cannot_be_served_is_refused_by_name(folder, change, message):
    change_config(folder, **change)
    with pytest.raises(hostpin.FormatError, match=message):
        from_pretrained(folder, device="cpu")


@pytest.mark.filterwarnings("ignore:.*may be only part of a model")
def test_missing_weights_are_named(folder):
    file = folder / "model.safetensors"
    weights = {key: it.clone() for key, it in load_file(file).items() if "experts.5.w3" not in key}
    save_file(weights, file)
    with pytest.raises(hostpin.FormatError, match=r"expert 5 of layer 0 differs .*w3.weight"):
        from_pretrained(folder, device="cpu")
    file.unlink()
    with pytest.raises(hostpin.FileError, match=r"there is no model\.safetensors"):
        from_pretrained(folder, device="cpu")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"variant": "fp16"}, hostpin.ArgumentError, "`variant` cannot be set"),
        ({"context": -1}, hostpin.ArgumentError, "context: -1 is not"),
        ({"context": "8k"}, TypeError, "context"),
        ({"keep_profile": "no/such/profile.csv"}, hostpin.FileError, "cannot be written"),
        ({"device": "cpu", "ring_slots": "4"}, TypeError, "ring_slots"),
        ({"device": "meta"}, hostpin.ArgumentError, "meta is not supported"),
        ({"device": "cpu", "vram_buget": 1}, TypeError, "vram_buget"),
    ],
)
def test_a_bad_option_is_refused(folder, options, error, message):
    with pytest.raises(error, match=message):
        from_pretrained(folder, **options)
