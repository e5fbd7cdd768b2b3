"""Expert parallelism: every rank runs the whole model on the same tokens, with some of each layer's
experts, and the ranks add up what those give."""

import hashlib
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import ArgumentError, Error, Pins

# What a rank that shares its GPU leaves beside its cache: its reserve, and a share for its ring.
RESERVE_BYTES, CACHE_SHARE = 1 << 30, 0.9


def local_gpu() -> int:
    """The one that `torchrun` means for this process. More ranks than GPUs share them."""
    return int(os.environ.get("LOCAL_RANK", "0")) % max(1, torch.cuda.device_count())


@dataclass
class Ranks:
    """A process group, and this process's place in it."""

    group: Any
    rank: int
    count: int
    _has_heard: bool = False
    """Of another rank's failure."""

    @classmethod
    def join(cls, given: object, device: torch.device) -> "Ranks":
        """`given` is a process group, or true for the default one, which is started if need be."""
        if not isinstance(given, bool | dist.ProcessGroup):
            raise TypeError(f"expert_parallel: {given!r} is neither a bool nor a process group")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if is_ours := not dist.is_initialized():
            if "RANK" not in os.environ:
                raise ArgumentError("expert_parallel: start the program with torchrun")
            dist.init_process_group("gloo")
        group = given if isinstance(given, dist.ProcessGroup) else None
        ranks = cls(group, dist.get_rank(group), dist.get_world_size(group))
        # NCCL refuses two ranks on one GPU.
        if is_ours and len(set(ranks._gather(_uuid(device))) - {None}) == ranks.count:
            ranks.group = dist.new_group(backend="nccl")
        return ranks

    @contextmanager
    def loading(self) -> Iterator[None]:
        """A load that fails on one rank fails on all, which would otherwise wait for it."""
        try:
            yield
        except Exception as error:
            if not self._has_heard:
                dist.all_gather_object([None] * self.count, (str(error), None), self.group)
            raise
        self.wait()

    def own(self, experts: int) -> range:
        """This rank's among a layer's experts."""
        if experts < self.count:
            cause = f"{self.count} ranks are more than a layer's {experts} experts"
            raise ArgumentError(f"expert_parallel: {cause}")
        return range(experts * self.rank // self.count, experts * (self.rank + 1) // self.count)

    def budgets(self, device: torch.device, settings: dict[str, Any]) -> dict[str, int]:
        """This rank's part of its host's RAM, and of a GPU that it shares. All measure once all
        have their other weights, and before any has its experts."""
        self._gather(None)
        known = {key: settings.get(key) for key in ("machine", "ram_budget", "pin_reserve")}
        with Pins(backend="host", **known) as pins:
            ram = pins.budget_left
        gpu, host = _uuid(device), socket.gethostname()
        vram = torch.cuda.mem_get_info(device)[0] if gpu else 0
        neighbours = [it for it in self._gather((host, ram, gpu)) if it[0] == host]

        # The host's other ranks may be in groups of their own.
        on_host = max(len(neighbours), int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
        budgets = {"ram_budget": min(it[1] for it in neighbours) // on_host}
        sharers = sum(it[2] == gpu for it in neighbours)
        if gpu and sharers > 1 and settings.get("vram_budget") in (None, "auto"):
            budgets["vram_budget"] = max(0, int(vram * CACHE_SHARE / sharers) - RESERVE_BYTES)
        return budgets

    def wait(self) -> None:
        self._gather(None)

    def check_same(self, inputs: Iterable[object]) -> None:
        """Ranks with different input would add up each other's rows, and say nothing."""
        digest = hashlib.blake2b()
        for tensor in (it for it in inputs if isinstance(it, Tensor)):
            digest.update(repr(tensor.shape).encode())
            digest.update(
                tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data
            )
        if len(set(self._gather(digest.digest()))) > 1:
            raise ArgumentError(
                "the ranks were given different input. Give all the same and, to sample, the "
                "same seed"
            )

    def add_up(self, rows: Tensor) -> None:
        """Each row is zero on all ranks but one, so nothing is rounded."""
        dist.all_reduce(rows, group=self.group)

    def _gather(self, value: Any) -> list[Any]:
        answers: list[Any] = [None] * self.count
        dist.all_gather_object(answers, (None, value), self.group)
        for rank, (failure, _) in enumerate(answers):
            if failure is not None:
                self._has_heard = True
                raise Error(f"the load failed on rank {rank}: {failure}")
        return [value for _, value in answers]


def _uuid(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
