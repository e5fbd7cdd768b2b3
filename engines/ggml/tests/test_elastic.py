"""KV caches and compute buffers on elastic ranges, over ggml's CPU backend.

A page that is not committed has no access there, so an access that the plug-in missed is a crash.
"""

import re

import pytest
from support import (
    EXPERTS_IN_RAM,
    MODEL,
    PLUGIN,
    TOOLS,
    complete,
    each_version,
    machine,
    needs_model,
    run,
    served,
    text_alone,
    with_llama,
)

ELASTIC = {
    "GGML_BACKEND_PATH": PLUGIN,
    "HOSTPIN_BACKEND": "host",
    "HOSTPIN_MODE": "store",
    "HOSTPIN_ELASTIC": "on",
    "HOSTPIN_VRAM_BUDGET": "0",
}
MIB = {"B": 2**-20, "KiB": 2**-10, "MiB": 1, "GiB": 2**10}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return with_llama(tmp_path_factory.mktemp("sequences"), "sequences.c")


def borrowed(lines):
    """The MiB of each buffer that became elastic, by its kind."""
    sizes = {"KV cache": [], "compute buffer": []}
    for kind, size, unit in re.findall(r"unused of a (.*) of ([\d.]+) (\w+)", "\n".join(lines)):
        sizes[kind].append(float(size) * MIB[unit])
    return sizes


def least_and_last(line):
    """The MiB of the cache."""
    found = re.findall(r"([\d.]+) (\w+) at the (?:least|end)", line)
    return [float(size) * MIB[unit] for size, unit in found]


def converse(program, architecture, options, **variables):
    model, output = TOOLS / f"architectures/{architecture}-moe.gguf", program.with_name("answers")
    said, lines = run([program, model, output, *options.split()], **variables)
    return (said, output.read_bytes()), lines


@pytest.mark.parametrize(
    ("architecture", "options", "caches"),
    [
        ("qwen3moe", "", 1),
        ("qwen3moe", "unified", 1),
        ("qwen3moe", "no-flash", 1),
        ("qwen3moe", "unified no-flash", 1),
        ("qwen3moe", "q8", 1),
        pytest.param("gpt-oss", "", 2, id="sliding-window"),
        pytest.param("deepseek2", "unified", 1, id="latent-attention"),
        pytest.param("qwen35moe", "", 2, id="recurrent-state"),
    ],
)
def test_all_that_is_done_with_sequences_gives_the_same_bits(
    program, architecture, options, caches
):
    expected, _ = converse(program, architecture, options)
    answers, lines = converse(program, architecture, options, **ELASTIC)
    assert (answers == expected) is True
    assert len(borrowed(lines)["KV cache"]) == caches
    assert borrowed(lines)["compute buffer"]
    least, last = least_and_last(lines[-1])
    assert least < last


@pytest.mark.parametrize("options", ["fill", "fill unified"])
def test_a_context_can_be_filled_and_its_vram_returns_when_it_is_emptied(program, options):
    answers, lines = converse(program, "qwen3moe", options, **ELASTIC)
    assert (answers == converse(program, "qwen3moe", options)[0]) is True
    (kv,), (compute,) = borrowed(lines).values()
    least, last = least_and_last(lines[-1])
    # llama.cpp attends to 256 cells at the least, which is a ninth of these.
    assert least < compute < kv * 8 / 9 <= last


def test_idleness_is_counted_in_tokens_however_many_graphs_a_token_is(program):
    _, lines = converse(program, "qwen3moe", "fill unified splits", **ELASTIC)
    (kv,), (compute,) = borrowed(lines).values()
    assert least_and_last(lines[-1])[1] <= compute < kv / 2


def test_a_shift_that_fails_fails_its_batch_and_gives_no_wrong_logits(program):
    answers, lines = converse(program, "qwen3moe", "failed-shift", **ELASTIC)
    assert (answers == converse(program, "qwen3moe", "failed-shift")[0]) is True
    assert any("could not be shifted" in line for line in lines)


def test_a_context_outlives_the_store_that_it_has_lent_to(program):
    answers, lines = converse(program, "qwen3moe", "guest", **ELASTIC)
    assert (answers == converse(program, "qwen3moe", "guest")[0]) is True
    assert len(borrowed(lines)["KV cache"]) == 2


def test_pages_that_ram_has_no_room_for_stay_where_they_are(program):
    answers, lines = converse(program, "qwen3moe", "", **ELASTIC, HOSTPIN_RAM_BUDGET="0")
    assert (answers == converse(program, "qwen3moe", "")[0]) is True
    assert borrowed(lines)["KV cache"]


@needs_model
@each_version
def test_the_cache_has_what_a_long_context_does_not_use(version):
    flags = "-c 8192 -ub 64"
    text, lines = complete(version, f"{flags} {EXPERTS_IN_RAM[version]}", **ELASTIC)
    assert text == text_alone(version, flags)
    assert borrowed(lines)["KV cache"] == [384]
    # llama.cpp attends to 256 cells at the least, which take 12 MiB.
    assert 372 < least_and_last(lines[-1])[1] < 384 + borrowed(lines)["compute buffer"][0]


@needs_model
@pytest.mark.parametrize("variables", [{"HOSTPIN_ELASTIC": "off"}, {"HOSTPIN_VRAM_BUDGET": "1G"}])
def test_nothing_is_borrowed_if_that_is_turned_off_or_every_expert_is_cached(variables):
    text, (first, last) = complete(3, "--cpu-moe", **ELASTIC | variables)
    assert text == text_alone(3)
    assert first.startswith("serving")
    assert least_and_last(last) == []


@needs_model
def test_a_store_that_fails_to_load_leaves_the_context_its_buffers(tmp_path):
    refusing = machine(tmp_path, '[vram]\nlargest_allocation = "64 KiB"')
    text, lines = complete(3, "--cpu-moe", **ELASTIC, HOSTPIN_MACHINE=refusing)
    assert text == text_alone(3)
    assert lines[0].startswith("pinning without the store")
    assert borrowed(lines) == {"KV cache": [], "compute buffer": []}


@needs_model
def test_models_and_contexts_come_and_go(tmp_path):
    program = with_llama(tmp_path, "models.c")
    output, lines = run([program, MODEL], **ELASTIC)
    assert output == run([program, MODEL])[0]
    # Each context has one, also those of the model that has no store.
    assert len(borrowed(lines)["KV cache"]) == 5


@needs_model
def test_a_draft_model_and_parallel_slots_give_the_same_text(tmp_path):
    flags = f"-t 1 -td 1 -np 2 -md {MODEL} --spec-type draft-simple --spec-draft-n-max 3"
    answers, lines = served(tmp_path, MODEL, flags, [["Paris is", "One, two,"]], **ELASTIC)
    assert answers == served(tmp_path, MODEL, flags, [["Paris is", "One, two,"]])[0]
    assert len(borrowed(lines)["KV cache"]) >= 2
