"""The ways to run a model, timed. Each model has a process, so that all compile at once."""

import hashlib
import math
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch._inductor.config
import transformers
from torch import Tensor

from hostpin.transformers import from_pretrained, get_store

SHORT_PROMPT = 32
# The steps that are not timed. PyTorch captures its graph anew in the first of them.
SKIPPED = 4
PROMPTS = ("prompt", "prompt, no grouped_mm")
WAYS = ("compiled", "one graph", "eager", *PROMPTS)


@dataclass(frozen=True)
class Case:
    """A model, and the ways in which to run it."""

    folder: Path
    """Its name is the checkpoint's form."""
    layers: int
    cache_bytes: int | None
    """None for a resident model."""
    batch: int
    ways: tuple[str, ...]
    tokens: int
    prompt: int
    whole_layers: bool = False


class Result(NamedTuple):
    """Of one step, or of one prompt."""

    seconds: float
    sent_bytes: float
    """Of routed experts. What is sent on a wrong guess does not count."""
    hits: float
    graphs: float
    """The CUDA graphs replayed."""
    tokens: list[list[int]]
    logits: tuple[bytes, ...] = ()
    """Digests, of those after each prompt."""

    def __str__(self) -> str:
        distinct = len({token for row in self.tokens for token in row})
        return (
            f"{self.seconds * 1e3:7.2f} ms {self.sent_bytes / 1e6:8.1f} MB sent "
            f"{self.hits:6.1%} hits {self.graphs:4.1f} graphs {distinct:4} distinct tokens"
        )


class Meter:
    """Notes the time and the counts at some moments, each after a wait for the GPU."""

    def __init__(self, model: Any, case: Case) -> None:
        self.store = get_store(model) if case.cache_bytes else None
        self.marks: list[dict[str, float]] = []
        self.graphs = 0
        replay = torch.cuda.CUDAGraph.replay

        def counted(graph: torch.cuda.CUDAGraph) -> None:
            self.graphs += 1
            replay(graph)

        mock.patch.object(torch.cuda.CUDAGraph, "replay", counted).start()

    def mark(self) -> None:
        torch.cuda.synchronize()
        now = {"seconds": time.perf_counter(), "graphs": self.graphs}
        self.marks.append(now | (self.store.stats() if self.store else {}))

    def result(self, count: int, tokens: Tensor) -> Result:
        """For each of `count` passes between the last two marks."""
        first, last = self.marks[-2:]

        def each(key: str) -> float:
            return (last.get(key, 0) - first.get(key, 0)) / count

        sent = min(each("uploaded_bytes"), each("bytes_from_pinned"))
        # A resident model and whole layers look nothing up.
        hits = each("hits") / each("lookups") if each("lookups") else math.nan
        return Result(each("seconds"), sent, hits, each("graphs"), tokens.tolist())


class Runner:
    """A loaded model. Each way takes a seed for its prompt."""

    def __init__(self, case: Case) -> None:
        transformers.utils.logging.disable_progress_bar()
        # Otherwise each process picks kernels by timing them, and they sum in different orders.
        torch._inductor.config.deterministic = True
        self.case = case
        if case.cache_bytes:
            settings: dict[str, Any] = {"vram_budget": case.cache_bytes, "require_pinned": True}
            # Version 0.1.0, which `--before` may name, has no such setting.
            if case.whole_layers:
                settings["whole_layers"] = True
            self.model = from_pretrained(case.folder, device="cuda", **settings)
        else:
            self.model = _resident(case.folder)
        self.meter = Meter(self.model, case)

    def run(self, way: str, is_warm_up: bool) -> Result:
        """No two runs have the same prompt, so that none finds the cache as it needs it."""
        compiled = partial(self.decode, cache_implementation="static")
        methods: tuple[Callable[[int], Result], ...]
        methods = (compiled, self.one_graph, self.decode, self.read, self.read_without_grouped_mm)
        return methods[WAYS.index(way)](2 * WAYS.index(way) + is_warm_up)

    def generate(self, length: int, tokens: int, seed: int, **options: Any) -> Tensor:
        prompt = self.prompt(length, seed)
        options |= {"attention_mask": torch.ones_like(prompt), "max_new_tokens": tokens}
        output: Tensor = self.model.generate(prompt, do_sample=False, eos_token_id=None, **options)
        return output[:, length:]

    def prompt(self, length: int, seed: int) -> Tensor:
        shape, generator = (self.case.batch, length), torch.Generator().manual_seed(seed)
        return torch.randint(self.model.config.vocab_size, shape, generator=generator).cuda()

    def decode(self, seed: int, **options: Any) -> Result:
        """No token comes twice, since a random model's loops would flatter the cache."""
        count = self.case.tokens

        def watch(ids: Tensor, scores: Tensor) -> Tensor:
            if ids.shape[1] - SHORT_PROMPT in (SKIPPED, SKIPPED + count):
                self.meter.mark()
            return scores.scatter(1, ids, -math.inf)

        total = SKIPPED + count + 1
        tokens = self.generate(SHORT_PROMPT, total, seed, logits_processor=[watch], **options)
        return self.meter.result(count, tokens)

    @torch.no_grad()
    def one_graph(self, seed: int) -> Result:
        """The uncompiled pass and the choice of its token, captured, with no `generate` around."""
        model, store, count = self.model, self.meter.store, self.case.tokens
        cache = transformers.StaticCache(model.config, max_cache_len=SHORT_PROMPT + count + 2)

        seen = torch.zeros(self.case.batch, model.config.vocab_size, device=model.device)

        def following(ids: Tensor) -> Tensor:
            logits: Tensor = model(ids, past_key_values=cache).logits[:, -1]
            return (logits + seen.scatter_(1, ids, -math.inf)).argmax(-1, keepdim=True)

        token, tokens = following(self.prompt(SHORT_PROMPT, seed)), []
        graph = torch.cuda.CUDAGraph()
        with nullcontext() if store else _batched_mm(model):
            token = following(token)
            with torch.cuda.graph(graph):
                token.copy_(following(token))
        self.meter.mark()
        for _ in range(count):
            with store.step() if store else nullcontext():
                graph.replay()
                tokens.append(token.clone())
        self.meter.mark()
        return self.meter.result(count, torch.cat(tokens, 1))

    def read(self, seed: int) -> Result:
        """The median of three prompts."""
        results, scores = [], []

        def keep(_ids: Tensor, logits: Tensor) -> Tensor:
            scores.append(logits)
            return logits

        for number in range(3):
            self.meter.mark()
            token = self.generate(self.case.prompt, 1, 3 * seed + number, logits_processor=[keep])
            self.meter.mark()
            results.append(self.meter.result(1, token))
        tokens = [row for it in results for row in it.tokens]
        logits = tuple(hashlib.sha256(it.cpu().numpy().tobytes()).digest() for it in scores)
        return sorted(results)[1]._replace(tokens=tokens, logits=logits)

    def read_without_grouped_mm(self, seed: int) -> Result:
        """As on a GPU for which PyTorch has no such kernel."""
        # A mock would keep the tensors of every call.
        with mock.patch("transformers.integrations.moe._can_use_grouped_mm", new=_never):
            return self.read(seed)


@contextmanager
def _batched_mm(model: Any) -> Iterator[None]:
    """The implementation with which `generate` decodes a resident model."""
    before = model.get_experts_implementation()
    model.set_experts_implementation("batched_mm")
    try:
        yield
    finally:
        model.set_experts_implementation(before)


def _never(*_arguments: object) -> bool:
    return False


def _resident(folder: Path) -> Any:
    """A quantised one is dequantised."""
    forms = {"fp8": transformers.FineGrainedFP8Config, "mxfp4": transformers.Mxfp4Config}
    options = {}
    if folder.name in forms:
        options["quantization_config"] = forms[folder.name](dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cuda", **options)


_runners: list[Runner] = []


def processes(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def start() -> None:
    """Makes a worker import this module, and open the GPU."""
    torch.cuda.init()


def load(case: Case) -> None:
    _runners.append(Runner(case))


def warm_up() -> None:
    """Runs each way on another prompt. That run is as long as the one to be timed, because cuDNN's
    attention makes a plan for each new length."""
    for way in _runners[-1].case.ways:
        _runners[-1].run(way, is_warm_up=True)


def measure(way: str) -> Result:
    return _runners[-1].run(way, is_warm_up=False)


def link_speed() -> float:
    """The bytes a second of one large pinned copy, at its best."""
    source = torch.ones(1 << 30, dtype=torch.uint8, pin_memory=True)
    target, times = source.cuda(), []
    for _ in range(5):
        start = time.perf_counter()
        target.copy_(source)
        times.append(time.perf_counter() - start)
    return source.nbytes / min(times)
