"""Runs llama.cpp's programs once, and reads their figures."""

import hashlib
import json
import mmap
import os
import random
import re
import socket
import string
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median, median_low
from typing import Any

MIB, GIB = 1 << 20, 1 << 30
COMMON = "-ngl 99 -fa on --fit off"
# A high temperature makes the text, and so the routing, as varied as a real model's.
SAMPLING = "--seed 1 --temp 5 --top-k 0 --top-p 1 --min-p 0 --ignore-eos"
PINS = {"HOSTPIN_MODE": "pins"}
CGROUP = Path("/sys/fs/cgroup/hostpin-bench")


@dataclass(frozen=True)
class Way:
    """How llama.cpp is started. With no `variables`, the plug-in is not loaded."""

    flags: str = ""
    variables: dict[str, str] | None = None
    memory_limit: int | None = None

    def plus(self, flags: str = "", **variables: str) -> "Way":
        merged = None if self.variables is None else self.variables | variables
        return Way(f"{self.flags} {flags}", merged, self.memory_limit)


@dataclass
class Run:
    text: str = ""
    """A digest of it."""
    load_seconds: float = 0
    prompt_rate: float = 0
    decode_rate: float = 0
    vram_mib: int = 0
    ram_mib: int = 0
    """What the program took of the available RAM while it decoded, the driver's pins included."""
    log: str = field(default="", repr=False)

    def figure(self, pattern: str) -> float:
        """The last one in the log, or zero."""
        return float([0, *re.findall(pattern, self.log)][-1])


def medians(runs: list[Run]) -> Run:
    """The median of each figure, with no text and no log."""
    return Run(
        load_seconds=median(run.load_seconds for run in runs),
        prompt_rate=median(run.prompt_rate for run in runs),
        decode_rate=median(run.decode_rate for run in runs),
        vram_mib=median_low(run.vram_mib for run in runs),
        ram_mib=median_low(run.ram_mib for run in runs),
    )


def prompt(tokens: int) -> str:
    """Each character is a token, and llama.cpp adds four."""
    return "".join(random.Random(1).choices(string.ascii_letters + string.digits, k=tokens - 4))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:6]


def set_page_cache(model: Path, cold: bool) -> None:
    with model.open("rb", buffering=0) as file:
        if cold:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        else:
            piece = bytearray(16 * MIB)
            while file.readinto(piece):
                pass


def available_ram_mib() -> int:
    """MemAvailable plus the free pages on the kernel's per-CPU lists, which it leaves out. Those
    vary by hundreds of MiB with what was freed last."""
    kib = int(re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[0])
    pages = sum(map(int, re.findall(r" count: +(\d+)", Path("/proc/zoneinfo").read_text())))
    return ((kib << 10) + pages * mmap.PAGESIZE) // MIB


def can_limit_memory() -> bool:
    try:
        CGROUP.mkdir(exist_ok=True)
        (CGROUP / "memory.max").write_text("max")
    except OSError:
        return False
    return True


@dataclass
class Server:
    port: int
    pid: int
    run: Run

    def ask(self, path: str, body: dict[str, object]) -> Any:
        """Waits until the server has loaded."""
        address, kind = f"http://127.0.0.1:{self.port}/{path}", {"Content-Type": "application/json"}
        request = urllib.request.Request(address, json.dumps(body).encode(), kind)
        deadline = time.monotonic() + 120
        while True:
            try:
                with urllib.request.urlopen(request) as answer:
                    return json.load(answer)
            except urllib.error.URLError as error:
                is_loading = getattr(error, "code", 503) == 503
                if not is_loading or time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def complete(self, prompts: list[str], generated: int, slot: int = -1) -> list[dict[str, Any]]:
        answers = self.ask(
            "completion", {"prompt": prompts, "n_predict": generated, "id_slot": slot}
        )
        return answers if isinstance(answers, list) else [answers]

    @staticmethod
    def rate(answers: list[dict[str, Any]]) -> float:
        """That of all slots together."""
        return float(sum(answer["timings"]["predicted_per_second"] for answer in answers))


class Llama:
    def __init__(self, folder: Path, plugin: Path) -> None:
        self.folder, self.plugin = folder, plugin
        self.samples = Path(tempfile.mkdtemp(), "vram")
        query = ["--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0", "-lms", "50"]
        with self.samples.open("a") as samples:
            self.sampler = subprocess.Popen(["nvidia-smi", *query], stdout=samples)
        while not self.samples.read_text():
            time.sleep(0.05)
        self.idle_mib = int(self.samples.read_text().split()[0])

    def close(self) -> None:
        self.sampler.terminate()
        self.samples.unlink()
        self.samples.parent.rmdir()

    def complete(self, model: Path, way: Way, tokens: int = 2048, generated: int = 256) -> Run:
        flags = f"-n {generated} -c {max(4096, tokens + 512)} -b 4096 {SAMPLING} -no-cnv -lv 4"
        words = ["-p", prompt(tokens), "--no-display-prompt", *flags.split()]
        idle_ram_mib = available_ram_mib()
        with self.started("llama-completion", model, words, way) as (run, child):
            assert child.stdout
            text = ""
            while piece := child.stdout.read(64):
                text += piece
                run.ram_mib = max(run.ram_mib, idle_ram_mib - available_ram_mib())
            child.wait()
        run.text = digest(text)
        run.load_seconds = run.figure(r"load time = +([\d.]+) ms") / 1000
        run.prompt_rate = run.figure(r"prompt eval time.* ([\d.]+) tokens per second")
        run.decode_rate = run.figure(r"  eval time.* ([\d.]+) tokens per second")
        return run

    def serve(self, model: Path, way: Way, slots: int, generated: int = 128) -> Run:
        """One request with a prompt for each slot."""
        prompts = [prompt(256 * slots + 4)[slot::slots] for slot in range(slots)]
        with self.server(model, way.plus(f"-np {slots} -c 4096")) as server:
            answers = server.complete(prompts, generated)
        server.run.text = digest("".join(answer["content"] for answer in answers))
        server.run.decode_rate = server.rate(answers)
        return server.run

    def peak_mib(self) -> int:
        """The most VRAM that the present program has had."""
        return max(map(int, self.samples.read_text().split())) - self.idle_mib

    @contextmanager
    def server(self, model: Path, way: Way) -> Iterator[Server]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        words = f"--port {port} {SAMPLING}".split()
        with self.started("llama-server", model, words, way) as (run, child):
            yield Server(port, child.pid, run)

    @contextmanager
    def started(
        self, program: str, model: Path, words: list[str], way: Way
    ) -> Iterator[tuple[Run, "subprocess.Popen[str]"]]:
        command = [str(self.folder / program), "-m", str(model), *COMMON.split(), *words]
        command += way.flags.split()
        environment = {k: v for k, v in os.environ.items() if k != "GGML_BACKEND_PATH"}
        if way.variables is not None:
            environment |= way.variables | {"GGML_BACKEND_PATH": str(self.plugin)}
        if way.memory_limit:
            # Pages that are cached already would not count against the limit.
            set_page_cache(model, cold=True)
            (CGROUP / "memory.max").write_text(str(way.memory_limit))
            command = ["sh", "-c", f'echo $$ >{CGROUP}/cgroup.procs && exec "$@"', "sh", *command]
        os.truncate(self.samples, 0)
        run = Run()
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            child = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                errors="replace",
            )
            try:
                yield run, child
            finally:
                child.terminate()
                child.wait()
                log.seek(0)
                run.log = log.read()
                if child.returncode or "hostpin: error" in run.log:
                    sys.exit(f"{program} {way} ended with {child.returncode}:\n{run.log[-2000:]}")
        run.vram_mib = self.peak_mib()
