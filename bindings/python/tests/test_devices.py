"""A model over several devices, or several ranks. With no second GPU, PyTorch's `cpu:0` and `cpu:1`
stand in for two."""

import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from comparing import DEVICES, PADDED, PROMPT, assert_same, needs_gpu, plain, server_of
from transformers import CompileConfig

import hostpin
from hostpin.transformers import _devices, _hollow, from_pretrained, get_group, record_trace

TWO = ["cpu:0", "cpu:1"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.model("mixtral", tie_word_embeddings=True).save_pretrained(folder)
    return folder


def layers(model):
    return [device["layers"] for device in get_group(model).report()["devices"]]


@pytest.mark.parametrize("steps", [False, True])
@pytest.mark.parametrize("devices", [TWO, pytest.param([0, "cpu"], marks=needs_gpu, id="cuda")])
def test_each_device_serves_its_layers_and_the_logits_are_one_devices(folder, devices, steps):
    model = from_pretrained(folder, device_map=devices, vram_budget=40_000, context=300)
    server_of(model).steps_uncompiled = steps
    assert layers(model) == [[0], [1, 2]]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    with record_trace(model) as trace:
        assert_same(model, plain(folder, devices[0]), PROMPT, tolerance=1e-3)
    assert_same(model, plain(folder, devices[0]), PADDED, tolerance=1e-3)
    assert len(trace) == 24 + 11
    assert [store.stats()["tokens"] for store in get_group(model).stores] == [24, 24]


@pytest.mark.parametrize("first", ["cpu:0", pytest.param("cuda", marks=needs_gpu)])
def test_a_map_names_each_modules_device_and_one_profile_is_kept_for_all(folder, first, tmp_path):
    named = {"model.layers.1": "cpu:1", "": first}
    model = from_pretrained(folder, device_map=named, keep_profile=tmp_path / "uses.csv")
    assert layers(model) == [[0, 2], [1]]
    config = CompileConfig(backend=pytest.fail)
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": config}
    with pytest.warns(hostpin.DowngradeWarning, match="several devices"):
        assert_same(model, plain(folder, model.device), tolerance=1e-3, **options)
    assert {layer for layer, _ in get_group(model).profile()} == {0, 1, 2}


def test_auto_goes_by_free_vram_and_not_by_what_fits(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: ([300, 100][gpu.index], 0))
    with torch.device("meta"):
        model = tiny.model("mixtral", num_hidden_layers=12)
    placed = _devices.device_map("auto", model, _hollow.experts_modules(model))
    assert [placed[f"model.layers.{it}"].index for it in range(12)] == [0] * 9 + [1] * 3
    assert (placed["model.embed_tokens"].index, placed["lm_head"].index) == (0, 1)


def test_no_key_that_accelerate_gets_lies_in_another():
    with torch.device("meta"):
        model = tiny.model("mixtral", num_hidden_layers=11)
    placed = _devices.device_map({"model.layers.1": "cpu:1", "": "cpu:0"}, model, {})
    assert not [it for it in placed for other in placed if it.startswith(f"{other}.")]
    assert [placed[f"model.layers.{it}"].index for it in (0, 1, 10)] == [0, 1, 0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device_map": {"model.layers": "cpu"}}, "no device for model.embed_tokens"),
        ({"device_map": {"": "cpu", "lm_head": "disk"}}, "disk is not supported"),
        ({"device_map": {"": "cpu", "model.layer.1": "cpu"}}, "has no 'model.layer.1'"),
        ({"device_map": ["cpu", "cuda:99"]}, "device_map: there is no cuda:99"),
        ({"device_map": "sequential"}, "device_map: sequential is not supported"),
        ({"device_map": []}, "names no device"),
        ({"device_map": "auto", "device": "cpu"}, "goes with neither"),
        ({"device_map": TWO, "expert_parallel": True}, "one device"),
        ({"device": "cpu", "expert_parallel": True}, "with torchrun"),
    ],
)
def test_what_cannot_be_placed_is_refused_with_its_cause(folder, options, cause):
    with pytest.raises(hostpin.ArgumentError, match=cause):
        from_pretrained(folder, **options)


@pytest.mark.parametrize("device", DEVICES)
def test_two_ranks_give_one_processs_logits(device, tmp_path):
    tiny.model("mixtral").save_pretrained(tmp_path)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    script = Path(__file__).with_name("ranks.py")
    command = [*torchrun, "--local-addr=127.0.0.1", script, tmp_path, device]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=600)
    assert done.returncode == 0, done.stderr
    assert all(f"rank {rank} agrees" in done.stdout for rank in (0, 1))
    assert sorted(it.name for it in tmp_path.glob("*.csv")) == ["uses.rank0.csv", "uses.rank1.csv"]
