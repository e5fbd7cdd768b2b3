"""How much VRAM the model needs beside the cache: for a context, and to multiply experts."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import ArgumentError
from ._experts import substituted
from ._layout import matrices

# The experts that are unpacked at one time take this share of the free VRAM, or at least so much.
WORK_SHARE, MIN_WORK_BYTES = 1 / 48, 128 << 20
# Unpacking and joining them takes this many times their size.
WORK_OVERHEAD = 3 / 2
# By default the ring is no longer than eight sequences' routes in most models.
MAX_RING_SLOTS = 64
# Two lengths that are whole blocks of any compressed attention.
PROBES = (128, 256)


def width(modules: Iterable[Any], device: torch.device) -> int:
    """The most experts to unpack at one time."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
    return max(1, int(max(MIN_WORK_BYTES, free * WORK_SHARE) // _expert_bytes(modules)))


def ring_slots(width: int, experts: int) -> int:
    """Never fewer than a store takes by itself for large experts, which is one token's routes."""
    return max(min(width, MAX_RING_SLOTS), min(16, max(2, -(-experts // 2))))


def work_bytes(modules: Iterable[Any], width: int) -> int:
    return int(width * _expert_bytes(modules) * WORK_OVERHEAD)


def _expert_bytes(modules: Iterable[Any]) -> int:
    """Of the largest expert, unpacked."""
    sizes = ([it.shape[1:].numel() * it.itemsize for it in matrices(m).values()] for m in modules)
    return max(map(sum, sizes))


@torch.no_grad()
def context_bytes(decoder: Any, modules: Collection[Any], tokens: int) -> dict[Any, int]:
    """The key-value cache of so many tokens, by device. It is measured on two short passes, since
    latent, sliding, shared and linear attention each keep something else."""
    caches = []
    with substituted(modules, lambda _module, hidden, *_routing: torch.zeros_like(hidden)):
        for length in PROBES:
            ids = torch.zeros(1, length, dtype=torch.long, device=decoder.device)
            cache = getattr(decoder(input_ids=ids, use_cache=True), "past_key_values", None)
            caches.append(getattr(cache, "layers", []))
    sizes: dict[Any, list[int]] = {}
    for short, long in zip(*caches, strict=True):
        for tensor in _tensors(vars(long))[-1:]:
            sizes.setdefault(tensor.device, []).append(_layer_bytes(short, long, tokens))
    # A dynamic cache grows a layer by copying it.
    return {device: sum(it) + max(it) for device, it in sizes.items()}


def _layer_bytes(short: Any, long: Any, tokens: int) -> int:
    """Extends the growth between the two passes to `tokens`, or to the end of a sliding window."""
    first, last = (sum(it.nbytes for it in _tensors(vars(layer))) for layer in (short, long))
    window = getattr(long, "sliding_window", None) or tokens
    # What grows beside a window that was already full is a compressed past.
    kept = tokens if window <= PROBES[0] else min(tokens, window)
    return last + max(0, kept - PROBES[1]) * (last - first) // (PROBES[1] - PROBES[0])


def _tensors(value: object) -> list[Tensor]:
    """Those in `value`, the largest last."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sorted((tensor for it in value for tensor in _tensors(it)), key=Tensor.numel)
    return [value] if isinstance(value, Tensor) else []


@contextmanager
def room(device: torch.device, context_bytes: int, work_bytes: int) -> Iterator[None]:
    """Holds that much VRAM, so that a store which is sized meanwhile leaves it and its reserve."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0]
    if context_bytes >= free:
        raise ArgumentError(
            f"context: its key-value cache takes {context_bytes / 2**30:.1f} GiB, and only "
            f"{free / 2**30:.1f} GiB of VRAM is free beside the weights"
        )
    size = context_bytes + min(work_bytes, (free - context_bytes) // 2)
    held = torch.empty(size, dtype=torch.uint8, device=device)
    try:
        yield
    finally:
        del held
        torch.cuda.empty_cache()
