"""`hostpin run`, with real builds of llama.cpp and with an emulated card."""

import json

import pytest
from support import BUILT, FLAGS, MODEL, TOOLS, each_version, machine, needs_model, run, text_alone

pytestmark = needs_model
RUN = [BUILT / "hostpin", "run", "--"]
ON_THE_CPU = {"HOSTPIN_BACKEND": "host", "HOSTPIN_MODE": "store", "HOSTPIN_VRAM_BUDGET": "200M"}
IN_RAM = "OVERRIDE_TENSOR=ffn_.*exps=CPU"


@each_version
@pytest.mark.parametrize("flags", ["", "--cpu-moe"])
def test_every_shared_build_gets_the_store(version, flags):
    program = TOOLS / str(version) / "bin/llama-completion"
    words = ["-m", MODEL, "-p", "The capital of France is", *f"{FLAGS} {flags}".split()]
    text, lines = run([*RUN, program, *words], **ON_THE_CPU)
    assert text == text_alone(version)
    assert lines[0].startswith("serving" if flags else "adding -ot ffn_.*exps=CPU")
    assert "% hits" in lines[-1]


def test_llama_bench_gets_flags_in_place_of_variables():
    words = ["-m", MODEL, "-p", "0", "-n", "2", "-r", "1", "-t", "1", "-o", "json"]
    output, lines = run([*RUN, TOOLS / "2/bin/llama-bench", *words], **ON_THE_CPU)
    assert json.loads(output)[0]["tensor_buft_overrides"] == "ffn_.*exps=CPU"
    assert "% hits" in lines[-1]


def supplied(tmp_path, flags, vram_mib, library="libggml-cuda.so", **variables):
    """The variables that a program is given, and what the command says."""
    program = tmp_path / "llama-server"
    program.write_text(
        '#!/bin/sh\ntouch "$HOSTPIN_RECEIPT"\nenv | sed -n "s/^LLAMA_ARG_//p" | sort\n'
    )
    program.chmod(0o755)
    (tmp_path / library).touch()
    card = machine(tmp_path, f'[vram]\ntotal = "{vram_mib} MiB"')
    output, lines = run([*RUN, program, *flags.split()], HOSTPIN_MACHINE=card, **variables)
    return output.split(), " ".join(lines)


# The reserve takes 700 MiB, and each token of a batch 194 KiB.
@pytest.mark.parametrize(
    ("flags", "vram_mib", "expected"),
    [
        ("-c 1024", 1000, [IN_RAM]),
        ("-c 1024", 1200, [IN_RAM, "UBATCH=1024"]),
        ("-c 1024 -ngl 99", 1500, [IN_RAM, "UBATCH=2048"]),
        ("-c 1024 -ub 64", 1500, [IN_RAM]),
        ("-c 1024 --n_cpu_moe 9", 1500, ["OVERRIDE_TENSOR=^$=CPU", "UBATCH=2048"]),
        ("-c 1024 -ot up_exps=CPU", 1500, ["UBATCH=2048"]),
        ("-c 1024 -ngl 12", 1500, ["OVERRIDE_TENSOR=^$=CPU", "UBATCH=2048"]),
        ("-c 1024 -ngl 24", 1500, [IN_RAM, "UBATCH=2048"]),
        ("-c 1024 -ncmoe 0", 1500, [IN_RAM, "UBATCH=2048"]),
        ("-c 1024 -ngl 99 --no-mmap", 1500, [IN_RAM]),
        ("-c 1024 --fit off --mlock", 1500, [IN_RAM]),
        ("-c 1024 --fit 1", 1500, ["UBATCH=2048"]),
        ("-c 32768 -nkvo", 1500, [IN_RAM, "UBATCH=2048"]),
        ("-c 1024 -fa off", 1500, [IN_RAM]),
        ("-c 1024 -b 1500", 1500, [IN_RAM, "UBATCH=1024"]),
        ("-c 32768 -ctk q4_0 -ctv q4_0", 1500, [IN_RAM]),
        ("-c 1024 --cpu-moe --no-mmap", 1500, ["OVERRIDE_TENSOR=^$=CPU"]),
        ("-c 1024 --cpu-moe", 8000, ["OVERRIDE_TENSOR=^$=CPU"]),
    ],
)
def test_the_flags_suit_the_card_and_yield_to_the_users(tmp_path, flags, vram_mib, expected):
    assert supplied(tmp_path, f"-m {MODEL} {flags}", vram_mib)[0] == expected


def test_a_model_that_is_not_here_yet_gets_the_flags_for_any_card(tmp_path):
    assert supplied(tmp_path, "-hf some/model", 1500)[0] == [IN_RAM, "UBATCH=2048"]
    assert supplied(tmp_path, "", 1500, LLAMA_ARG_UBATCH=8)[0] == [IN_RAM, "UBATCH=8"]


def test_a_model_that_llama_has_downloaded_is_sized(tmp_path):
    repository = tmp_path / "cache/models--some--model"
    for folder in ["refs", "snapshots/abc/Q4_K_M"]:
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("abc")
    (repository / "snapshots/abc/Q4_K_M/model-Q4_K_M.gguf").symlink_to(MODEL)
    (repository / "snapshots/abc/model-Q2_K.gguf").write_text("<html>")

    def said(flags):
        return supplied(tmp_path, f"{flags} -c 1024", 8000, LLAMA_CACHE=tmp_path / "cache")[1]

    assert "the whole model fits" in said("-hf some/model")
    assert "model-Q2_K.gguf" in said("-hf some/model:q2_k")
    assert "model-Q2_K.gguf" in said("-hf some/model -hff model-Q2_K.gguf")
    assert "adding -ot" in said("-hf some/model:Q8_0")


def test_variables_count_as_the_plugin_and_llama_read_them(tmp_path):
    def given(**variables):
        return supplied(tmp_path, f"-m {MODEL} -c 1024", 1500, **variables)

    assert given(HOSTPIN_MODE="pins") == ([], "")
    assert given(HOSTPIN_MODE="pins", LLAMA_ARG_MLOCK=1) == (["MLOCK=1"], "")
    assert given(LLAMA_ARG_CPU_MOE=0)[0] == ["CPU_MOE=0", IN_RAM, "UBATCH=2048"]
    variables, said = given(HOSTPIN_MODE="pin")
    assert (variables, "HOSTPIN_MODE is wrong" in said) == ([], True)


def test_a_build_for_another_backend_keeps_its_own_placement(tmp_path):
    assert supplied(tmp_path, f"-m {MODEL} -c 1024", 1500, "libggml-vulkan.so") == ([], "")


@pytest.mark.parametrize(
    ("flags", "vram_mib", "reason"),
    [
        (f"-m {MODEL} -c 1024", 8000, "the whole model fits"),
        (f"-m {MODEL} -c 65536", 1500, "do not fit the card"),
        (f"-m {MODEL} -c 32768 -ctk q4_0", 1500, "do not fit the card"),
        (f"-m {MODEL} -c 0", 1500, "do not fit the card"),
        (f"-m {MODEL} --fit off", 1500, "do not fit the card"),
        (f"-m {MODEL} --no-host", 1500, "--no-host asks"),
        (f"-m {MODEL} -sm tensor", 1500, "every device"),
        (f"-m {MODEL} --no-op-offload", 1500, "for the CPU to multiply"),
        (f"-m {MODEL} --no-mmap", 1500, "a mapped model"),
        (f"-m {MODEL} -lm dio", 1500, "a mapped model"),
        (f"-m {MODEL} -dev none", 1500, "no GPU"),
        (f"-m {__file__}", 1500, f"cannot serve {__file__}: "),
    ],
)
def test_where_llama_does_best_alone_nothing_is_added(tmp_path, flags, vram_mib, reason):
    variables, said = supplied(tmp_path, flags, vram_mib)
    assert variables == []
    assert reason in said
