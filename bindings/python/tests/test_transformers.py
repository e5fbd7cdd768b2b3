"""`hostpin.transformers` against plain transformers."""

import json
import logging
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import hostpin
from hostpin.transformers import from_pretrained, get_store, record_trace
from hostpin.transformers._experts import Plan

GPU = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
)
PROMPT = torch.arange(1, 25).view(1, -1)
PADDED = torch.tensor([[0, 0, 0, 5, 6], [7, 8, 9, 10, 11]])


def plain(folder, device="cpu", **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device, **options)


def generate(model, prompt, tokens=12):
    prompt = prompt.to(model.device)
    return model.generate(
        prompt,
        attention_mask=prompt != 0,
        max_new_tokens=tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )


def assert_same(model, reference, prompt=PROMPT, tolerance=1e-4):
    ours, theirs = generate(model, prompt), generate(reference, prompt)
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=tolerance, atol=tolerance)
    return ours.sequences


@pytest.fixture
def folder(tmp_path):
    tiny.model("mixtral").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("device", ["cpu", GPU])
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


@pytest.mark.parametrize("family", ["granitemoe", "mixtral"])
def test_the_stacked_kernels_of_a_gpu_compute_the_same(tmp_path, family, monkeypatch):
    monkeypatch.setattr(Plan, "of", lambda *_: Plan(stack=3, grouped=True))
    tiny.model(family).save_pretrained(tmp_path)
    assert_same(from_pretrained(tmp_path, device="cpu", ring_slots=3), plain(tmp_path))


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


def test_the_model_is_for_inference_and_frees_its_store(folder, tmp_path):
    model = from_pretrained(folder, device="cpu")
    assert not model(PROMPT).logits.requires_grad
    store = weakref.ref(get_store(model))
    del model
    assert store() is None

    model = from_pretrained(folder, device="cpu")
    with pytest.raises(hostpin.ArgumentError, match="would lack them"):
        model.save_pretrained(tmp_path / "copy")
    with pytest.raises(hostpin.ArgumentError, match="inference only"):
        model.requires_grad_()(PROMPT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt_oss"}, "architecture gpt_oss is not supported; these are: granitemoe"),
        ({"quantization_config": {"quant_method": "awq"}}, r"quantised \(awq\)"),
        ({"intermediate_size": 40}, r"shape \[48, 32\], but the configuration gives \[40, 32\]"),
        ({"num_hidden_layers": 4}, "layer 3 has 0 experts"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*may be only part of a model")
def test_a_configuration_that_cannot_be_served_is_refused_by_name(folder, change, message):
    config = folder / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), **change}))
    with pytest.raises(hostpin.FormatError, match=message):
        from_pretrained(folder, device="cpu")


@pytest.mark.filterwarnings("ignore:.*may be only part of a model")
def test_missing_weights_are_named(folder):
    file = folder / "model.safetensors"
    weights = {key: it.clone() for key, it in load_file(file).items() if "experts.5.w3" not in key}
    save_file(weights, file)
    with pytest.raises(
        hostpin.FormatError, match="expert 5 of layer 0 has the matrices gate, down"
    ):
        from_pretrained(folder, device="cpu")
    file.unlink()
    with pytest.raises(hostpin.FileError, match=r"there is no model\.safetensors"):
        from_pretrained(folder, device="cpu")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device_map": "auto"}, hostpin.ArgumentError, "`device_map` cannot be set"),
        ({"device": "meta"}, hostpin.ArgumentError, "meta is not supported"),
        ({"device": "cpu", "vram_buget": 1}, TypeError, "vram_buget"),
    ],
)
def test_a_bad_option_is_refused(folder, options, error, message):
    with pytest.raises(error, match=message):
        from_pretrained(folder, **options)
