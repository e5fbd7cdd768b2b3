"""`hostpin plan` gives the sizes that llama.cpp allocates on a GPU, or says "unknown"."""

import json
import os
import subprocess

import gguf
import numpy
import pytest
from support import ARCHITECTURES, BUILT, DENSE, TOOLS, compiled, run

MODELS = {name: path for name, path in ARCHITECTURES.items() if name not in DENSE}
# These run their layers several times.
UNKNOWN = {"inkling2_loop", "metis16"}
# Beside its cache, an indexer has a matrix of 64 KiB that the plan leaves out.
INDEXERS = {"deepseek32", "deepseek4", "dots3note", "glm-dsa", "mistral-large4"}
# Short contexts show the recurrent state, and long ones the windows.
CONTEXTS = [300, 100_000]
SLIDES = [layer % 6 != 5 for layer in range(30)]
MAMBA = {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 8}
MAMBA |= {"ssm.inner_size": 4096, "ssm.time_step_rank": 64}
GEMMA = {
    "block_count": 30,
    "embedding_length_per_layer_input": 0,
    "attention.head_count_kv": [8 if it else 2 for it in SLIDES],
    "attention.key_length": 512,
    "attention.value_length": 512,
    "attention.key_length_swa": 256,
    "attention.value_length_swa": 256,
    "attention.sliding_window": 1024,
    "attention.sliding_window_pattern": SLIDES,
}
# Architectures that the test program makes only without experts, and keys that its models lack.
BY_KEYS = {
    "gemma4": GEMMA,
    "gemma4 with shared layers": GEMMA | {"attention.shared_kv_layers": 12},
    "gpt-oss with its own pattern": {"attention.sliding_window": 128},
    "llama4 with its own window": {"interleave_moe_layer_step": 1},
    "granitehybrid": MAMBA | {"attention.head_count_kv": [0, 0, 4, 0] * 2},
    "jamba": MAMBA | {"ssm.group_count": 0, "attention.head_count_kv": [0, 0, 4, 0] * 2},
    "nemotron_h_moe": {
        "attention.head_count_kv": [0, 0, 4, 0] * 2,
        "feed_forward_length": [0, 256, 0, 256] * 2,
        "expert_shared_feed_forward_length": 256,
        **MAMBA,
    },
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder, source, libraries = (
        tmp_path_factory.mktemp("sizes"),
        TOOLS / "source-3",
        TOOLS / "3/bin",
    )
    (folder / "libggml-cpu.so").symlink_to(libraries / "libggml-cpu.so")
    flags = [f"-I{source / it}" for it in ["include", "src", "ggml/include", "ggml/src"]]
    flags += [f"-l{it}" for it in ["llama", "ggml", "ggml-base", "stdc++"]]
    return compiled(folder, "sizes.cpp", f"-L{libraries}", f"-Wl,-rpath,{libraries}", *flags)


def in_llama(program, form, context, batch, models, **variables):
    """The bytes of the weights and of the context, for each model."""
    output, _ = run([program, form, str(context), str(batch), *models], **variables)
    return [tuple(map(int, line.split())) for line in output.splitlines()]


@pytest.fixture(scope="module")
def allocated(program):
    sizes = {it: in_llama(program, "files", it, 512, MODELS.values()) for it in CONTEXTS}
    return {it: dict(zip(MODELS, sizes[it], strict=True)) for it in CONTEXTS}


def planned(model, context, vram, more=""):
    flags = f"--context {context} --vram {vram} --ram 64GiB --json {more}".split()
    output = subprocess.check_output([BUILT / "hostpin", "plan", model, *flags], text=True)
    return json.loads(output)["room"]


def test_there_are_many_architectures():
    assert len(MODELS.keys() - UNKNOWN) >= 67
    assert MODELS.keys() >= UNKNOWN


@pytest.mark.parametrize("name", MODELS)
def test_the_weights_and_the_context_are_those_of_llama(allocated, name):
    slack = 3 << 16 if name in INDEXERS else 0
    for context in CONTEXTS:
        # With no room for the whole model, the experts are in RAM.
        room, (weights, kept) = planned(MODELS[name], context, "700MiB"), allocated[context][name]
        expected = None if name in UNKNOWN else pytest.approx(kept, rel=0.01, abs=slack)
        assert room["context_bytes"] == expected
        assert room["other_weights_bytes"] == pytest.approx(weights, rel=0.1)


def test_a_cache_of_another_type_is_that_of_llama(program):
    known = {name: path for name, path in MODELS.items() if name not in UNKNOWN}
    f32 = gguf.GGMLQuantizationType.F32.value
    sizes = in_llama(program, "files", 100_000, 512, known.values(), CACHE_TYPE=f32)
    for (name, path), (_, kept) in zip(known.items(), sizes, strict=True):
        room = planned(path, 100_000, "700MiB", "--cache-type f32")
        assert room["context_bytes"] == pytest.approx(kept, rel=0.01), name


def header(path, architecture, own):
    """The start of a model with 8 GiB of experts."""
    keys = {"block_count": 8, "context_length": 1 << 17, "embedding_length": 2048}
    keys |= {"feed_forward_length": 256, "expert_feed_forward_length": 256, "vocab_size": 128}
    keys |= {"expert_count": 16, "expert_used_count": 2, "attention.head_count": 16}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-5, "attention.layer_norm_epsilon": 1e-5}
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("none")
    adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in (keys | own).items():
        adders[type(value)](f"{architecture}.{key}", value)
    for layer in range(64):
        name = f"blk.{100 + layer}.ffn_up_exps.weight"
        writer.add_tensor_info(name, (16, 1024, 2048), numpy.dtype("f4"), 128 << 20)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    # ggml wants the padding after the header too.
    os.truncate(path, path.stat().st_size + 32)
    return path


@pytest.mark.parametrize("name", BY_KEYS)
def test_the_context_is_that_of_llama_with_the_planned_batch_too(program, tmp_path, name):
    model = header(tmp_path / "model.gguf", name.split()[0], BY_KEYS[name])
    room = planned(model, 1 << 16, "8GiB")
    assert room["batch"] > 512
    for batch, extra in [(512, 0), (room["batch"], room["batch_bytes"])]:
        [(_, kept)] = in_llama(program, "keys", 1 << 16, batch, [model])
        assert room["context_bytes"] + extra == pytest.approx(kept, rel=0.01)


@pytest.mark.parametrize("cache_type", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize("name", ["gemma4", "granitehybrid"])
def test_a_quantised_context_is_that_of_llama(program, tmp_path, name, cache_type):
    model = header(tmp_path / "model.gguf", name, BY_KEYS[name])
    number = gguf.GGMLQuantizationType[cache_type].value
    [(_, kept)] = in_llama(program, "keys", 1 << 16, 512, [model], CACHE_TYPE=number)
    room = planned(model, 1 << 16, "8GiB", f"--cache-type {cache_type}")
    # The plan leaves out the matrices with which llama.cpp rotates what it quantises.
    assert room["context_bytes"] == pytest.approx(kept, abs=12 << 20)
