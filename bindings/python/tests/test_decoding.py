"""Decode passes as steps of the store: compiled by `generate`, and on a GPU captured."""

import contextlib
import gc
import importlib
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import packed
import pytest
import tiny
import torch
import transformers
import zoo
from comparing import DEVICES, PADDED, PROMPT, assert_same, generate, needs_gpu, plain, server_of

import hostpin
from hostpin.transformers import _sizing, from_pretrained, get_store, record_trace


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def folder(tmp_path):
    tiny.model("qwen3_moe").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def static(device, backend="aot_eager"):
    """`generate`'s arguments. A graph break is an error."""
    options = {} if device == "cuda" else {"backend": backend, "mode": None}
    config = transformers.CompileConfig(fullgraph=True, **options)
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config}


class Counter:
    """A store that counts the calls of its methods."""

    def __init__(self, model):
        self.store, self.calls = get_store(model), []
        server_of(model).stores = [self]

    def __getattr__(self, name):
        self.calls.append(name)
        return getattr(self.store, name)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("prompt", "ring_slots"), [(PROMPT, 2), (PADDED, 3)], ids=["one", "a batch beyond the ring"]
)
def test_a_static_cache_compiles_the_whole_step(prompt, ring_slots, device, folder):
    quarter = hostpin.Model(folder).expert_bytes // 4
    model = from_pretrained(folder, device=device, vram_budget=quarter, ring_slots=ring_slots)
    counter = Counter(model)
    assert_same(model, plain(folder, device), prompt, **static(device))
    after_prompt = counter.calls[counter.calls.index("end_token") + 1 :]
    assert set(after_prompt) == {"report", "step", "resolve"}
    assert after_prompt.count("step") == 11
    # A GPU runs the step once, captures it, and from then on replays it.
    runs = 2 if device == "cuda" else 11
    assert after_prompt.count("resolve") == runs * 2 * len(prompt)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_moe", "inkling"])
def test_packed_and_rearranged_experts_compile(architecture, device, tmp_path, monkeypatch):
    built = zoo.lively(architecture)
    built.save_pretrained(folder := tmp_path / "plain")
    if architecture != "inkling":
        folder = (
            packed.as_mxfp4(folder)
            if architecture == "gpt_oss"
            else packed.as_fp8(folder, [24, 24])
        )
    model = from_pretrained(folder, device=device, vram_budget=0)
    reference = type(built).from_pretrained(tmp_path / "plain", device_map=device)
    counter, replays, replay = Counter(model), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda it: replays.append(replay(it)))
    assert_same(model, reference, tokens=6, **static(device, "eager"))
    assert counter.calls.count("step") == 5
    if device == "cuda":
        ours = len(replays)
        torch.compiler.reset()
        generate(reference, PROMPT, 6, **static(device))
        assert ours == len(replays) - ours


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["ergo", "muse_spark"])
def test_a_norm_after_each_expert_compiles(architecture, device, tmp_path):
    if architecture not in zoo.architectures():
        pytest.skip(f"transformers {transformers.__version__} lacks {architecture}")
    built = zoo.lively(architecture)
    built.save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, device=device, vram_budget=0)
    reference, counter = type(built).from_pretrained(tmp_path, device_map=device), Counter(model)
    assert_same(model, reference, tokens=4, **static(device, "eager"))
    assert counter.calls.count("step") == 3


@pytest.mark.parametrize("device", DEVICES)
def test_a_second_model_does_not_run_on_the_first_ones_store(device, folder):
    for _ in range(2):
        model = from_pretrained(folder, device=device, vram_budget=0)
        # Nor does it use up the versions that the first may be compiled in.
        with torch._dynamo.config.patch(recompile_limit=1):
            assert_same(model, plain(folder, device), tokens=5, **static(device, "eager"))
        assert get_store(model).stats()["tokens"] == 5
        get_store(model).close()
        del model


@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_model_frees_its_store(device, folder):
    model = from_pretrained(folder, device=device)
    generate(model, PROMPT, 4, **static(device))
    held = [
        weakref.ref(it)
        for it in (get_store(model), model.model.layers[0].mlp.experts.hostpin.bank[0])
    ]
    gc.collect()
    del model
    assert [it() is None for it in held] == [True, True]


@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_model_that_is_deleted_is_gone_before_the_next_load(device, folder):
    model = from_pretrained(folder, device=device)
    gc.disable()
    try:
        generate(model, PROMPT, 4, **static(device))
        old, seen = weakref.ref(get_store(model)), []
        del model
        from_pretrained(folder, device=device, progress=lambda *_: seen.append(old() is None))
    finally:
        gc.enable()
    assert set(seen) == {True}


@pytest.mark.parametrize("call", [lambda it: generate(it, PROMPT, 2), lambda it: it(PROMPT)])
def test_an_interrupt_whose_traceback_is_kept_holds_up_no_other_thread(call, folder, monkeypatch):
    model = from_pretrained(folder, device="cpu", vram_budget=0)
    manager = contextlib._GeneratorContextManager
    leave, interrupts = manager.__exit__, [KeyboardInterrupt]

    def interrupt_as_a_turn_ends(self, *error):
        if self.gen.__name__ == "turn" and interrupts:
            raise interrupts.pop()
        return leave(self, *error)

    monkeypatch.setattr(manager, "__exit__", interrupt_as_a_turn_ends)
    with pytest.raises(KeyboardInterrupt) as kept:
        call(model)
    with ThreadPoolExecutor(1) as other:
        assert other.submit(server_of(model)._lock.acquire, blocking=False).result(), kept


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ram_budget", [None, 0], ids=["pinned", "on disk"])
@pytest.mark.filterwarnings("ignore::hostpin.DowngradeWarning")
def test_generate_runs_ahead_only_of_a_step_that_cannot_fail(ram_budget, device, folder):
    model = from_pretrained(folder, device=device, vram_budget=0, ram_budget=ram_budget)
    store, ended = get_store(model), []

    def watch(_ids, scores):
        ended.append(store.stats()["tokens"])
        return scores

    options = static(device, "eager") | {"logits_processor": [watch]}
    assert_same(model, plain(folder, device), tokens=4, **options)
    assert ended == ([1, 1, 2, 3] if ram_budget is None else [1, 2, 3, 4])
    assert store.stats()["tokens"] == 4


@pytest.mark.parametrize("device", DEVICES)
def test_a_step_that_generate_ran_ahead_of_ends_before_other_work(device, folder):
    model, reference = from_pretrained(folder, device=device, vram_budget=0), plain(folder, device)

    def watch(ids, scores):
        torch.testing.assert_close(model(ids).logits, reference(ids).logits, rtol=1e-4, atol=1e-4)
        return scores

    def interrupt(ids, scores):
        if ids.shape[1] == 26:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        generate(model, PROMPT, logits_processor=[interrupt, watch], **static(device, "eager"))
    get_store(model).settle()


def test_a_model_that_nothing_else_holds_can_generate(folder):
    tokens = from_pretrained(folder, device="cpu").generate(PROMPT, max_new_tokens=3)
    assert tokens.tolist() == plain(folder).generate(PROMPT, max_new_tokens=3).tolist()


def test_a_large_batch_and_a_prompt_in_chunks_are_not_compiled(folder):
    model = from_pretrained(folder, device="cpu", ring_slots=2)
    counter, options = Counter(model), static("cpu", backend=pytest.fail)
    assert_same(model, plain(folder), PROMPT.view(6, 4), prefill_chunk_size=2, **options)
    assert "step" not in counter.calls


def test_a_gpu_without_triton_decodes_uncompiled_and_says_so(folder, monkeypatch):
    model = from_pretrained(folder, device="cpu")
    monkeypatch.setattr("hostpin.transformers._steps.has_triton", lambda: False)
    server_of(model).devices = [torch.device("cuda")]
    with pytest.warns(hostpin.DowngradeWarning, match="Triton is missing"):
        assert_same(model, plain(folder), tokens=3, **static("cpu", "inductor"))


@pytest.mark.parametrize("device", DEVICES)
def test_a_thread_without_pytorchs_graphs_decodes_uncompiled_and_says_so(
    device, folder, monkeypatch
):
    trees = importlib.import_module("torch._inductor.cudagraph_trees")
    # As in PyTorch 2.11. Later versions give each thread its own.
    monkeypatch.setattr(trees, "_initialize_tls", Mock(side_effect=AssertionError), raising=False)
    model, options = from_pretrained(folder, device=device), static("cuda")
    monkeypatch.setattr("hostpin.transformers._steps.has_triton", lambda: True)
    server_of(model).devices = [torch.device("cuda", 0)]
    with ThreadPoolExecutor(1) as pool, pytest.warns(hostpin.DowngradeWarning, match="thread"):
        pool.submit(assert_same, model, plain(folder, device), tokens=3, **options).result()


def test_experts_that_went_to_disk_after_the_load_end_the_steps(folder):
    model = from_pretrained(folder, device="cpu")
    server_of(model).steps_uncompiled = True
    assert server_of(model).may_overlap
    # As after a resize, which only CUDA's banks allow.
    counter = Counter(model)
    counter.report = lambda: {"route": "register", "tiers": {"file": {"experts": 1}}}
    assert_same(model, plain(folder), tokens=3)
    assert "step" not in counter.calls
    assert not server_of(model).may_overlap


def test_a_recording_has_the_tokens_of_a_model_that_was_compiled_before(folder):
    model, options = from_pretrained(folder, device="cpu"), static("cpu", "eager")
    generate(model, PROMPT, 3, **options)
    with record_trace(model) as trace:
        generate(model, PROMPT, 3, **options)
    assert len(trace) == 24 + 2


def test_a_model_that_its_user_compiles_gives_the_same_logits(folder):
    model = from_pretrained(folder, device="cpu")
    compiled = torch.compile(model, backend="eager")
    with torch.no_grad():
        torch.testing.assert_close(compiled(PROMPT).logits, plain(folder)(PROMPT).logits)


@pytest.mark.parametrize("device", DEVICES)
def test_an_interrupted_step_ends(device, folder):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = from_pretrained(folder, device=device, vram_budget=0)
    server_of(model).steps_uncompiled = True
    hook = model.model.layers[0].mlp.experts.act_fn.register_forward_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        model(PROMPT[:, :1].to(device))
    get_store(model).settle()
    assert_same(model, plain(folder, device))


@needs_gpu
def test_an_uncompiled_step_waits_for_no_router(folder):
    model = from_pretrained(folder, device="cuda", vram_budget=0)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        first, last = model.model.layers[0], model.model.layers[-1]
        first.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
        last.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"))
        model(PROMPT[:, :1].cuda())
        with pytest.raises(RuntimeError, match="synchroniz"):
            model(PROMPT.cuda())


@needs_gpu
@torch.no_grad()
def test_a_pass_can_be_captured_by_its_user(folder):
    model, token = from_pretrained(folder, device="cuda", vram_budget=0), PROMPT[:, :1].cuda()
    graph, reference = torch.cuda.CUDAGraph(), plain(folder, "cuda")
    cache = transformers.StaticCache(model.config, max_cache_len=8)
    model(token, past_key_values=cache)
    with torch.cuda.graph(graph):
        logits = model(token, past_key_values=cache).logits
    for number in range(2, 6):
        token.fill_(number)
        with get_store(model).step():
            graph.replay()
        wanted = reference(PROMPT[:, :number].cuda()).logits[:, -1:]
        torch.testing.assert_close(logits, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "architecture", ["qwen3_moe", "deepseek_v3", "gpt_oss", "gemma4", "qwen3_5_moe", "deepseek_v4"]
)
@torch.no_grad()
def test_a_context_is_sized_as_its_cache_turns_out(architecture, tmp_path):
    built = zoo.lively(architecture).eval()
    built.save_pretrained(tmp_path)
    cache = built(torch.ones(1, 1024, dtype=torch.long), use_cache=True).past_key_values
    layers = [sum(it.nbytes for it in _sizing._tensors(vars(layer))) for layer in cache.layers]
    sizes = []

    @contextlib.contextmanager
    def room(_device, context_bytes, _work_bytes):
        yield sizes.append(context_bytes)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_sizing, "room", room)
        model = from_pretrained(tmp_path, device="cpu", context=1024)
    if architecture == "qwen3_moe":
        assert layers == [it.keys.nbytes + it.values.nbytes for it in cache.layers]
    assert min(layers) > 0
    assert sizes == [pytest.approx(sum(layers) + max(layers), rel=0.01)]
    assert_same(model, built, tokens=2)


@needs_gpu
def test_a_context_takes_its_vram_from_the_cache(tmp_path):
    tiny.model("mixtral", intermediate_size=8192, num_local_experts=64).save_pretrained(tmp_path)
    # Each token has 3 layers of keys and values, 64 bytes each, and one layer is counted twice.
    tokens = (256 << 20) // (4 * 2 * 64)
    torch.cuda.empty_cache()
    reserve = torch.cuda.mem_get_info()[0] - (600 << 20)
    options = {"device": "cuda", "vram_reserve": reserve, "ring_slots": 2}

    def cache_bytes(**context):
        report = get_store(from_pretrained(tmp_path, **options, **context)).report()
        return report["vram"]["cache_bytes"]

    cache_bytes(context=1)
    assert cache_bytes(context=1) - cache_bytes(context=tokens) == pytest.approx(256 << 20, rel=0.1)
    with pytest.raises(hostpin.ArgumentError, match="context: its key-value cache takes"):
        cache_bytes(context=1 << 40)


@pytest.mark.parametrize("device", DEVICES)
def test_a_streamer_and_another_thread_use_the_store_while_it_generates(device, folder):
    model = from_pretrained(folder, device=device)
    server_of(model).steps_uncompiled = True
    store, waiting = get_store(model), []

    def use(*arguments):
        store.settle()
        store.fetch(0, [1]).release()
        store.lend(1).release()
        return arguments[-1]

    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore", hostpin.DowngradeWarning)
        layer = model.model.layers[-1]
        with layer.register_forward_hook(lambda *_: waiting.append(pool.submit(use, None))):
            assert_same(model, plain(folder, device), tokens=4)
        assert [it.result() for it in waiting] == [None] * 4
        options = static(device, "eager")
        assert_same(model, plain(folder, device), tokens=4, logits_processor=[use], **options)
