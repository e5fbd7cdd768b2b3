"""Measures llama.cpp 1.0 with and without the plug-in, and judges the plug-in's targets.

It needs Linux, an NVIDIA GPU, 48 GiB of RAM, NumPy and the hostpin package. It prints the figures
as Markdown, and exits with 1 if a target is missed.
"""

import argparse
import os
import random
import re
import statistics
import string
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import random_model

import hostpin

MIB, GIB = 1 << 20, 1 << 30
PROMPT = "".join(random.Random(1).choices(string.ascii_letters + string.digits, k=2044))
# A high temperature makes the text, and so the routing, as varied as a real model's.
FLAGS = (
    "-c 4096 -ub 2048 -ngl 99 -fa off -t 8 --fit off -no-cnv --no-display-prompt --cpu-moe "
    "--seed 1 --temp 5 --top-k 0 --top-p 1 --min-p 0 --ignore-eos"
)
CACHE = ("--moe-cache-mib", "4400")
OWN_PINS = ("-lm", "none")


@dataclass
class Run:
    text: str
    load_seconds: float
    prompt_rate: float
    decode_rate: float
    resident_bytes: int
    private_bytes: int
    pinned_bytes: float


@dataclass
class Row:
    """The runs of one way to start llama.cpp."""

    name: str
    flags: tuple[str, ...] = CACHE
    plugin: bool = False
    machine: str = ""
    cold: bool = False
    runs: list[Run] = field(default_factory=list)

    def __getitem__(self, figure: str) -> float:
        return float(statistics.median(getattr(run, figure) for run in self.runs))

    def show(self, figure: str, digits: int) -> str:
        values = sorted(getattr(run, figure) for run in self.runs)
        spread = f" ({values[0]:,.{digits}f}-{values[-1]:,.{digits}f})" if values[1:] else ""
        return f"{self[figure]:,.{digits}f}{spread}"


def private_bytes(pid: int) -> int:
    """Resident memory that is not a file's."""
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(int(kib) << 10 for kib in re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status))


def set_page_cache(model: Path, cold: bool) -> None:
    with model.open("rb", buffering=0) as file:
        os.fsync(file.fileno())
        if cold:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        else:
            piece = bytearray(16 * MIB)
            while file.readinto(piece):
                pass


def run(row: Row, llama: Path, plugin: Path, model: Path) -> Run:
    if row.cold:
        set_page_cache(model, cold=True)
    environment = dict(os.environ, GGML_BACKEND_PATH=str(plugin), HOSTPIN_MACHINE=row.machine)
    if not row.plugin:
        del environment["GGML_BACKEND_PATH"]
    tokens = "2" if row.cold else "256"
    command = [str(llama), "-m", str(model), "-p", PROMPT, "-n", tokens, *FLAGS.split(), *row.flags]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as out,
        tempfile.TemporaryFile("w+", errors="replace") as err,
    ):
        child = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=out, stderr=err
        )
        private = 0
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            private = max(private, private_bytes(child.pid))
            time.sleep(0.02)
        child.returncode = os.waitstatus_to_exitcode(ended[1])
        out.seek(0)
        err.seek(0)
        text, log = out.read(), err.read()
    if child.returncode:
        sys.exit(f"{row.name}: llama.cpp ended with status {child.returncode}:\n{log[-3000:]}")
    said = re.findall(r"hostpin: .*|(?:load|prompt eval| eval) time.*", log)
    print(row.name, *said, sep="\n  ", file=sys.stderr, flush=True)

    def figure(pattern: str) -> float:
        return sum(float(found) for found in re.findall(pattern, log))

    return Run(
        text=text,
        load_seconds=figure(r"load time = +([\d.]+) ms") / 1000,
        prompt_rate=figure(r"prompt eval time.* ([\d.]+) tokens per second"),
        decode_rate=figure(r"  eval time.* ([\d.]+) tokens per second"),
        resident_bytes=ended[2].ru_maxrss << 10,
        private_bytes=private,
        pinned_bytes=figure(r"hostpin: pinned ([\d.]+) GiB") * GIB
        + figure(r"hostpin: pinned ([\d.]+) MiB") * MIB,
    )


def fork_seconds() -> float:
    """The slowest of five forks, with 8 GiB of a program's own memory pinned."""
    arrays = [np.ones(GIB, np.uint8) for _ in range(8)]
    seconds = []
    # The child only exits, so the driver's threads are no danger to it.
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    with hostpin.Pins(backend="cuda", require_pinned=True) as pins:
        pins.pin(arrays)
        for _ in range(5):
            start = time.perf_counter()
            if not (child := os.fork()):
                os._exit(0)
            seconds.append(time.perf_counter() - start)
            os.waitpid(child, 0)
    return max(seconds)


def table(rows: list[Row]) -> None:
    print("| | Load, s | Prompt, tokens/s | Decode, tokens/s |", end=" ")
    print("Pinned by us, GiB | Peak RAM, GiB | Of it private |")
    print("|---" * 7 + "|")
    for row in rows:
        rates = ["", ""] if row.cold else [row.show("prompt_rate", 0), row.show("decode_rate", 1)]
        sizes = [
            f"{row[it] / GIB:.2f}" for it in ("pinned_bytes", "resident_bytes", "private_bytes")
        ]
        print("|", " | ".join([row.name, row.show("load_seconds", 2), *rates, *sizes]), "|")


def measure(llama: Path, plugin: Path, model: Path, repeats: int) -> bool:
    repeated = [
        default := Row("default"),
        ours := Row("plug-in", plugin=True),
        own := Row("`-lm none`", CACHE + OWN_PINS),
        uncached := Row("default, no cache", ()),
        ours_uncached := Row("plug-in, no cache", (), plugin=True),
    ]
    once = [
        both := Row("`-lm none` and the plug-in", CACHE + OWN_PINS, plugin=True),
        dual := Row("plug-in as `windows-dual-gpu`", plugin=True, machine="windows-dual-gpu"),
        wsl := Row("plug-in as `wsl2`", plugin=True, machine="wsl2"),
        own_cold := Row("`-lm none`, cold file", CACHE + OWN_PINS, cold=True),
        ours_cold := Row("plug-in, cold file", plugin=True, cold=True),
    ]
    set_page_cache(model, cold=False)
    for row in repeated * repeats + once:
        row.runs.append(run(row, llama, plugin, model))
    table(repeated + once)

    def texts(*rows: Row) -> int:
        return len({it.text for row in rows for it in row.runs})

    at_least = [
        ("prompt, times the default's", ours["prompt_rate"] / default["prompt_rate"], 2.3),
        ("decode, times the default's", ours["decode_rate"] / default["decode_rate"], 3),
        ("prompt, % of `-lm none`", 100 * ours["prompt_rate"] / own["prompt_rate"], 90),
        ("decode, % of `-lm none`", 100 * ours["decode_rate"] / own["decode_rate"], 95),
        ("load, times sooner than `-lm none`", own["load_seconds"] / ours["load_seconds"], 8),
        ("the same from a cold file", own_cold["load_seconds"] / ours_cold["load_seconds"], 1),
        ("GiB pinned as `windows-dual-gpu`", dual["pinned_bytes"] / GIB, 13),
    ]
    at_most = [
        (
            "MiB of peak RAM beyond the default's",
            (ours["resident_bytes"] - default["resident_bytes"]) / MIB,
            256,
        ),
        ("the same of private RAM", (ours["private_bytes"] - default["private_bytes"]) / MIB, 256),
        ("different texts, with the cache", texts(default, ours, own, both, dual, wsl), 1),
        ("different texts, without it", texts(uncached, ours_uncached), 1),
        ("ms for a fork with 8 GiB pinned", 1000 * fork_seconds(), 100),
    ]
    verdicts = [(name, it, f"{bound} or more", it >= bound) for name, it, bound in at_least]
    verdicts += [(name, it, f"{bound} or less", it <= bound) for name, it, bound in at_most]
    print("\n| | Measured | Target | |\n|---|---|---|---|")
    for name, value, target, is_met in verdicts:
        print(f"| {name} | {value:.4g} | {target} | {'met' if is_met else 'MISSED'} |")
    return all(is_met for *_, is_met in verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "llama", type=Path, help="llama-completion, built with CUDA and GGML_BACKEND_DL"
    )
    parser.add_argument("plugin", type=Path, help="libggml_hostpin.so")
    parser.add_argument(
        "--model", type=Path, help="by default one of 17 GiB is generated in TMPDIR"
    )
    parser.add_argument("--repeats", type=int, default=3, help="of the first five rows, in turn")
    given = parser.parse_args()
    print(
        subprocess.check_output(
            ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"], text=True
        )
    )
    with tempfile.TemporaryDirectory() as scratch:
        model = given.model or Path(scratch, "random.gguf")
        if not given.model:
            random_model.write(model)
        sys.exit(not measure(given.llama.absolute(), given.plugin.absolute(), model, given.repeats))


if __name__ == "__main__":
    main()
