"""How soon the VRAM reserve is back when another process takes 4 GiB, and the cache afterwards.

    python follow_vram.py MODEL [--banks] [--mirror]

The model needs more than 8 GiB of experts. A thread decodes all the while, and compares a checksum
of every expert that it gets with the first one that it saw of that expert.
"""

import argparse
import random
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable

import torch

import hostpin

GIB = 1 << 30
CACHE = 8 * GIB
ROUNDS = 3
# Its context comes first, so that what it takes and frees on each line is exactly 4 GiB.
OTHER_PROCESS = """
import sys, torch
torch.ones(1, device="cuda")
print(flush=True)
held = None
for _ in sys.stdin:
    held = torch.empty(4 << 30, dtype=torch.uint8, device="cuda") if held is None else None
    torch.cuda.empty_cache()
    print(flush=True)
"""


def seconds_until(holds: Callable[[], bool]) -> float:
    started = time.perf_counter()
    while not holds():
        if time.perf_counter() - started > 30:
            raise TimeoutError
        time.sleep(0.005)
    return time.perf_counter() - started


def decode(store: hostpin.Store, stop: threading.Event, counts: list[int]) -> None:
    """Counts the experts that were checked, and those that were wrong."""
    first: dict[tuple[int, int], float] = {}
    while not stop.is_set():
        for layer, experts in store.model.layers.items():
            routed = list({min(random.choices(experts, k=3)) for _ in range(6)})
            with store.fetch(layer, routed) as lease:
                parts = (torch.cat([it.flatten() for it in expert]) for expert in lease.tensors())
                sums = torch.stack([it.view(torch.int32).sum() for it in parts]).tolist()
            for expert, checksum in zip(routed, sums, strict=True):
                counts[0] += 1
                counts[1] += first.setdefault((layer, expert), checksum) != checksum
            store.advance()
        store.end_token()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--banks", action="store_true")
    parser.add_argument("--mirror", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore", hostpin.DowngradeWarning)

    command = [sys.executable, "-c", OTHER_PROCESS]
    other = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    assert other.stdin is not None
    assert other.stdout is not None
    other.stdout.readline()
    reserve = torch.cuda.mem_get_info()[0] - CACHE
    store = hostpin.Store(
        args.model,
        vram_reserve=reserve,
        follow_free_vram=True,
        banks=args.banks,
        mirror=args.mirror,
    )

    def cache() -> float:
        return int(store.report()["vram"]["cache_bytes"]) / GIB

    stop, counts = threading.Event(), [0, 0]
    decoder = threading.Thread(target=decode, args=(store, stop, counts), daemon=True)
    decoder.start()
    print(store.device["name"])
    for _ in range(ROUNDS):
        time.sleep(1)
        before = cache()
        other.stdin.write(b"\n")
        other.stdout.readline()
        back = seconds_until(lambda: torch.cuda.mem_get_info()[0] >= reserve)
        time.sleep(1)
        small = cache()
        other.stdin.write(b"\n")
        other.stdout.readline()
        regrown = seconds_until(lambda: cache() > CACHE / GIB - 1)
        print(
            f"{before:.2f} to {small:.2f} GiB: the reserve was back in {back:.2f} s; "
            f"{cache():.2f} GiB again {regrown:.2f} s after the other process let go"
        )
    was_alive = decoder.is_alive()
    stop.set()
    decoder.join()
    other.stdin.close()
    other.wait()
    print(f"{counts[0]} experts checked, {counts[1]} wrong")
    sys.exit(counts[1] > 0 or not was_alive)


if __name__ == "__main__":
    main()
