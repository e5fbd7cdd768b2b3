"""Measures llama.cpp 1.0 at its best beside the plug-in, and judges the plug-in's targets.

It needs Linux, 48 GiB of RAM, 32 GiB in TMPDIR, NumPy, and an idle NVIDIA GPU with room for the
whole model. It prints the figures as Markdown, and exits with 1 if a target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import random_model
import traffic
from cards import CARDS, Card, Comparison
from runs import GIB, MIB, PINS, Llama, Run, Way, can_limit_memory, medians, set_page_cache
from table import CPU_SHARES, Table

RESIDENT = Way("-ub 2048")
DRAFTING = "-ngld 99 --spec-type draft-simple --spec-draft-n-max 3 --spec-draft-p-min 0"


class Bench(Table):
    """The rows with a short context, and a cache of one size."""

    def __init__(self, llama: Llama, model: Path, cache_mib: int, scratch: Path) -> None:
        super().__init__(llama, model, scratch)
        self.cache_mib = cache_mib
        self.unpinned = Way(f"-ub 2048 --cpu-moe --moe-cache-mib {cache_mib} -t {os.cpu_count()}")
        # Pins by the plug-in are level with `-lm none`, and load ten times sooner.
        self.theirs = Way(self.unpinned.flags, PINS)

    @cached_property
    def resident(self) -> Run:
        return self.row("resident", RESIDENT)

    @cached_property
    def their_cache(self) -> Run:
        return self.row("its cache, pinned", self.theirs)

    @cached_property
    def ours(self) -> Way:
        """With the budget at which the peak VRAM is no more than that of llama.cpp's cache."""
        way = Way("-ub 2048 --cpu-moe", {"HOSTPIN_VRAM_BUDGET": f"{self.cache_mib} MiB"})
        peak_mib = self.llama.complete(self.model, way, generated=4).vram_mib
        budget_mib = self.cache_mib - (peak_mib - self.their_cache.vram_mib) - 8
        return way.plus(HOSTPIN_VRAM_BUDGET=f"{budget_mib} MiB")

    @property
    def contenders(self) -> list[tuple[str, Way]]:
        return [("resident", RESIDENT), ("its cache", self.theirs), ("the store", self.ours)]

    @cached_property
    def store(self) -> Run:
        return self.row("**the store**", self.ours)

    @cached_property
    def expert_bytes(self) -> float:
        serving = r"hostpin: serving ([\d.]+) "
        return self.store.figure(serving + "GiB") * GIB + self.store.figure(serving + "MiB") * MIB

    def with_cpu_shares(self, name: str, way: Way) -> list[Run]:
        shared = {share: way.plus(f"--moe-cache-cpu-share {share}") for share in CPU_SHARES}
        return [self.row(f"{name}, CPU share {it}", shared[it], generated=128) for it in shared]

    def decode(self) -> None:
        resident, theirs, store = self.resident, self.their_cache, self.store
        cached = self.row("the store, all cached", self.ours.plus(HOSTPIN_VRAM_BUDGET=""))
        self.judge("decode, times its cache", store.decode_rate / theirs.decode_rate, 1.2)
        self.judge("all cached, share of resident", cached.decode_rate / resident.decode_rate, 0.9)
        self.judge("peak VRAM, times its cache's", store.vram_mib / theirs.vram_mib, most=1)
        self.judge("warm load, s", store.load_seconds, most=2)
        self.judge_texts("in decoding", resident, store, cached)

    def search(self) -> None:
        """llama.cpp's other flags for that much VRAM. They change the text."""
        layers = int(self.store.figure(r"n_layer += (\d+)"))
        in_ram = layers - int(self.cache_mib * MIB / self.expert_bytes * layers)
        by_layers = Way(f"-ub 2048 --n-cpu-moe {in_ram} -t {os.cpu_count()}", PINS)
        runs = [self.their_cache, *self.with_cpu_shares("its cache, pinned", self.theirs)]
        runs.append(self.row(f"`--n-cpu-moe {in_ram}`, pinned", by_layers, generated=128))
        best = max(run.decode_rate for run in runs)
        self.judge("decode, times its best flags", self.store.decode_rate / best, 1)

    def prompts(self) -> None:
        for batch, tokens in [(4096, 16384), (2048, 4096), (512, 2048), (128, 1024), (16, 256)]:
            name, flags = f"{tokens} tokens at `-ub {batch}`", f"-ub {batch}"
            resident, theirs, ours = (
                self.row(f"{name}, {who}", way.plus(flags), tokens, generated=17)
                for who, way in self.contenders
            )
            if batch == 4096:
                self.judge(
                    f"{name}, share of resident", ours.prompt_rate / resident.prompt_rate, 0.9
                )
                self.judge(
                    "16 tokens after it, times its cache", ours.decode_rate / theirs.decode_rate, 1
                )
            self.judge(f"{name}, times its cache", ours.prompt_rate / theirs.prompt_rate, 1)
            self.judge_texts(f"at `-ub {batch}`", resident, ours)

    def machines(self) -> None:
        dual, wsl = (
            self.row(f"the store as `{name}`", self.ours.plus(HOSTPIN_MACHINE=name))
            for name in ["windows-dual-gpu", "wsl2"]
        )
        unpinned = [self.row("its cache, unpinned", self.unpinned, generated=64)]
        unpinned += self.with_cpu_shares("its cache, unpinned", self.unpinned)
        best = max(run.decode_rate for run in unpinned)
        self.judge(
            "`windows-dual-gpu`, share of unlimited", dual.decode_rate / self.store.decode_rate, 0.9
        )
        self.judge("`wsl2`, times its best unpinned", wsl.decode_rate / best, 1.4)
        self.judge_texts("on those machines", self.resident, dual, wsl)

    def server(self) -> None:
        draft = self.scratch / "draft.gguf"
        if not draft.exists():
            random_model.write(draft, replace(random_model.PLAIN, layers=1))
        cases = [("four slots", 4, "")]
        # The draft has the vocabulary of the generated models.
        cases += [("a draft model", 1, f"-md {draft} {DRAFTING}")] * (
            self.model.parent == self.scratch
        )
        for name, slots, flags in cases:
            resident, theirs, ours = (
                self.show(f"{name}, {who}", self.llama.serve(self.model, way.plus(flags), slots))
                for who, way in self.contenders
            )
            self.judge(f"{name}, times its cache", ours.decode_rate / theirs.decode_rate, 1)
            self.judge_texts(f"with {name}", resident, ours)

    def ram(self) -> None:
        budget = f"{self.expert_bytes * 0.856 / GIB:.1f} GiB"
        run = self.row(f"the store in {budget} of RAM", self.ours.plus(HOSTPIN_RAM_BUDGET=budget))
        self.judge(f"in {budget}, s on disk", run.figure(r"([\d.]+) s on disk"), most=0)
        self.judge_texts(f"in {budget}", self.resident, run)

    def disk(self) -> None:
        name = "in RAM for half of the experts"
        if not can_limit_memory():
            self.verdicts.append((name, "", "", "skipped: no memory cgroup can be made"))
            return
        # A GiB is for llama.cpp itself.
        limit = int(self.expert_bytes / 2) + GIB
        theirs, ours = (
            self.row(f"{name}, {who}", replace(way, memory_limit=limit), tokens=64, generated=32)
            for who, way in [("its cache", self.unpinned), ("the store", self.ours)]
        )
        self.judge(f"{name}, times its cache", ours.decode_rate / theirs.decode_rate, 1)
        self.judge_texts(name, self.llama.complete(self.model, RESIDENT, 64, 32), ours)

    def pins(self) -> None:
        """The one group that a Vulkan build can run too."""
        default = self.row("its cache, unpinned", self.unpinned, generated=64)
        ways = {"`-lm none`": self.unpinned.plus("-lm none"), "pinned": self.theirs}
        runs: dict[str, list[Run]] = {name: [] for name in ways}
        # On Vulkan the rates drift by a tenth, so each of the two ways goes first equally often.
        for name in [*ways, *reversed(ways)] * 3:
            runs[name].append(self.row(f"its cache, {name}", ways[name]))
        own, ours = (self.show(f"its cache, {name}, medians", medians(runs[name])) for name in ways)
        self.judge("pins: prompt, times unpinned", ours.prompt_rate / default.prompt_rate, 2.3)
        self.judge("pins: decode, times unpinned", ours.decode_rate / default.decode_rate, 3)
        self.judge("pins: prompt, share of `-lm none`", ours.prompt_rate / own.prompt_rate, 0.95)
        self.judge("pins: decode, share of `-lm none`", ours.decode_rate / own.decode_rate, 0.95)
        self.judge("pins: load, times `-lm none`", ours.load_seconds / own.load_seconds, most=1)
        self.judge("pins: RAM, times `-lm none`", ours.ram_mib / own.ram_mib, most=1)
        self.judge_texts("with pins", *chain(*runs.values()))


def compare(bench: Bench, card: Card) -> None:
    Comparison(bench, card).measure()


GROUPS: dict[str, Callable[[Bench], None]] = {
    group.__name__: group
    for group in [
        Bench.decode,
        Bench.search,
        Bench.prompts,
        Bench.machines,
        Bench.server,
        Bench.ram,
        Bench.pins,
        Bench.disk,
    ]
}
GROUPS |= {
    name.replace(" ", "").lower(): partial(compare, card=card) for name, card in CARDS.items()
}
GROUPS["traffic"] = traffic.measure


def measure(bench: Bench, groups: list[str]) -> bool:
    set_page_cache(bench.model, cold=False)
    for name in groups:
        GROUPS[name](bench)
    return bench.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "llama",
        type=Path,
        help="the folder of llama-completion and llama-server, built with GGML_BACKEND_DL",
    )
    parser.add_argument("plugin", type=Path, help="libggml_hostpin.so")
    parser.add_argument(
        "--model", type=Path, help="by default two, of 17 and 20 GiB, are generated in TMPDIR"
    )
    parser.add_argument("--cache-mib", type=int, default=4400, help="of llama.cpp's own cache")
    parser.add_argument(
        "--only", nargs="+", choices=GROUPS, default=list(GROUPS), help="groups of rows"
    )
    given = parser.parse_args()
    subprocess.run(
        ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"], check=True
    )
    llama, are_met = Llama(given.llama.absolute(), given.plugin.absolute()), []
    try:
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            if given.model:
                are_met.append(
                    measure(Bench(llama, given.model, given.cache_mib, scratch), given.only)
                )
            hybrids = [group for group in given.only if group in ("decode", "search", "12gb")]
            for shape, groups in [(random_model.PLAIN, given.only), (random_model.HYBRID, hybrids)]:
                if groups and not given.model:
                    model = scratch / f"{shape.architecture}.gguf"
                    random_model.write(model, shape)
                    are_met.append(measure(Bench(llama, model, given.cache_mib, scratch), groups))
                    for path in scratch.iterdir():
                        path.unlink()
    finally:
        llama.close()
    sys.exit(not all(are_met))


if __name__ == "__main__":
    main()
