"""Expert parallelism: every rank runs the whole model on the same tokens, with some of each layer's
experts, and the ranks add up what those give."""

import os
import socket
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import ArgumentError, Pins

# What a rank that shares its GPU leaves beside its cache: its reserve, and a share for its ring.
RESERVE_BYTES, CACHE_SHARE = 1 << 30, 0.9


def local_device() -> str | None:
    """The GPU that `torchrun` means for this process. More ranks than GPUs share them."""
    gpus = torch.cuda.device_count()
    return f"cuda:{int(os.environ.get('LOCAL_RANK', '0')) % gpus}" if gpus else None


@dataclass
class Ranks:
    """A process group, and this process's place in it."""

    group: Any
    rank: int
    count: int

    @classmethod
    def join(cls, given: object, device: torch.device) -> "Ranks":
        """`given` is a process group, or true for the default one, which is started if need be."""
        if not isinstance(given, bool | dist.ProcessGroup):
            raise TypeError(f"expert_parallel: {given!r} is neither a bool nor a process group")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            if "RANK" not in os.environ:
                raise ArgumentError("expert_parallel: start the program with torchrun")
            # NCCL refuses two ranks on one GPU.
            local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            has_own_gpu = device.type == "cuda" and local_ranks <= torch.cuda.device_count()
            dist.init_process_group("nccl" if has_own_gpu else "gloo")
        group = given if isinstance(given, dist.ProcessGroup) else None
        return cls(group, dist.get_rank(group), dist.get_world_size(group))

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
        gpu, vram = None, 0
        if device.type == "cuda":
            gpu = str(torch.cuda.get_device_properties(device).uuid)
            vram = torch.cuda.mem_get_info(device)[0]
        host = socket.gethostname()
        neighbours = [it for it in self._gather((host, ram, gpu)) if it[0] == host]

        budgets = {"ram_budget": min(it[1] for it in neighbours) // len(neighbours)}
        sharers = sum(it[2] == gpu for it in neighbours)
        if gpu and sharers > 1 and settings.get("vram_budget") in (None, "auto"):
            budgets["vram_budget"] = max(0, int(vram * CACHE_SHARE / sharers) - RESERVE_BYTES)
        return budgets

    def wait(self) -> None:
        self._gather(None)

    def check_same(self, tokens: Tensor) -> None:
        """Ranks with different tokens would add up each other's rows, and say nothing."""
        ids = tokens.flatten()[: 0 if tokens.is_floating_point() else None].long()
        digest = (ids * torch.arange(1, len(ids) + 1, device=ids.device)).sum()
        marks = torch.stack([digest, digest.new_tensor(tokens.numel())])
        bounds = torch.stack([marks, -marks])
        dist.all_reduce(bounds, dist.ReduceOp.MAX, self.group)
        if not torch.equal(bounds[0], -bounds[1]):
            raise ArgumentError(
                "the ranks were given different tokens. Give all the same input and, to sample, "
                "the same seed"
            )

    def add_up(self, rows: Tensor) -> None:
        """Each row is zero on all ranks but one, so nothing is rounded."""
        dist.all_reduce(rows, group=self.group)

    def _gather(self, value: Any) -> list[Any]:
        values = [None] * self.count
        dist.all_gather_object(values, value, self.group)
        return values
