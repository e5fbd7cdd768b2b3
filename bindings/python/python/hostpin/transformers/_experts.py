"""The `hostpin` implementation of transformers' experts interface.

A last bit that rounds the other way can change a router's choice, and then every later token. So
this does the arithmetic of transformers' defaults in the same order: `batched_mm` for one token on
a GPU, and `grouped_mm` otherwise.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, linear
from transformers.integrations.moe import ExpertsInterface

from .. import ArgumentError, Store

NAME = "hostpin"
# Small experts are stacked, so that one kernel multiplies by them all. Past this size the copy
# would cost more than the launches that it saves, and would not fit the VRAM reserve.
MAX_STACK_BYTES = 256 << 20
# A pass of more tokens than this evicts nothing.
SMALL_BATCH = 16

Activation = Callable[[Tensor], Tensor]


class Positions(NamedTuple):
    """Which of an expert's parts are its gate and up matrices, fused or not, and which is down."""

    gate_up: list[int]
    down: int


class Plan(NamedTuple):
    """How to multiply on this device."""

    stack: int
    """The most experts in one stack. Zero multiplies by each where it lies."""
    grouped: bool
    """Whether one kernel multiplies a stack by rows of several tokens."""

    @classmethod
    def of(cls, weight: Tensor, ring_slots: int, hidden: int, inner: int) -> "Plan":
        """The plan for experts of the device and type of `weight`."""
        if not weight.is_cuda:
            return cls(0, False)
        stack = min(ring_slots, MAX_STACK_BYTES // (3 * hidden * inner * weight.itemsize))
        # Elsewhere `grouped_mm` is a loop that waits for the device.
        generation = torch.cuda.get_device_capability(weight.device)[0]
        has_kernel = torch.version.hip is None and generation in (9, 10)
        suits = weight.dtype == torch.bfloat16 and hidden % 8 == inner % 8 == 0
        return cls(stack, stack > 1 and has_kernel and suits)


@dataclass
class Layer:
    """One layer's experts in the store."""

    store: Store
    number: int
    positions: Positions
    plan: Plan
    is_last: bool
    lock: Lock
    """Shared by all layers, so that one thread's leases cannot leave another without a slot."""

    def forward(self, hidden: Tensor, routes: Tensor, weights: Tensor, act: Activation) -> Tensor:
        """The weighted sum, for each token, of the outputs of the experts in `routes`."""
        tokens, top_k = routes.shape
        if tokens > SMALL_BATCH:
            self.store.begin_batch()
        if tokens == 1 and top_k <= self.plan.stack:
            outputs = self._one_token(hidden, routes, act)
        else:
            outputs = self._many_tokens(hidden, routes, act)
        if self.is_last:
            self.store.end_token()
        else:
            self.store.advance()
        return (outputs.view(tokens, top_k, -1) * weights.unsqueeze(-1)).sum(1).to(hidden.dtype)

    def _one_token(self, hidden: Tensor, routes: Tensor, act: Activation) -> Tensor:
        experts = routes.tolist()[0]
        gate_up, down = self._stacked(experts, hidden.dtype)
        rows = hidden.repeat(len(experts), 1)
        gate, up = torch.bmm(gate_up, rows.unsqueeze(-1)).squeeze(-1).chunk(2, -1)
        return torch.bmm(down, (act(gate) * up).unsqueeze(-1))

    def _many_tokens(self, hidden: Tensor, routes: Tensor, act: Activation) -> Tensor:
        """Sorts the rows by expert and serves the experts in parts, each of which fits the ring."""
        order = routes.flatten().argsort()
        rows = hidden[order // routes.shape[1]]
        experts, counts = (it.tolist() for it in routes.cpu().unique(return_counts=True))
        step = self.plan.stack if self.plan.grouped else 1
        start = 0
        for first in range(0, len(experts), step):
            ends = list(accumulate(counts[first : first + step]))
            part = rows[start : start + ends[-1]]
            if self.plan.grouped:
                part.copy_(self._grouped(experts[first : first + step], part, ends, act))
            else:
                part.copy_(self._in_place(experts[first], part, act))
            start += len(part)
        return torch.empty_like(rows).index_copy_(0, order, rows)

    def _grouped(
        self, experts: list[int], rows: Tensor, ends: list[int], act: Activation
    ) -> Tensor:
        offsets = torch.tensor(ends, dtype=torch.int32).to(rows.device, non_blocking=True)
        gate_up, down = self._stacked(experts, rows.dtype)
        gate, up = grouped_mm(rows, gate_up.mT, offs=offsets).chunk(2, -1)
        return grouped_mm(act(gate) * up, down.mT, offs=offsets)

    def _in_place(self, expert: int, rows: Tensor, act: Activation) -> Tensor:
        with self._fetched([expert]) as (parts,):
            halves = [linear(rows, parts[at].to(rows.dtype)) for at in self.positions.gate_up]
            gate, up = halves if len(halves) == 2 else halves[0].chunk(2, -1)
            return linear(act(gate) * up, parts[self.positions.down].to(rows.dtype))

    def _stacked(self, experts: list[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        with self._fetched(experts) as fetched:
            gate_up = torch.cat([parts[at] for parts in fetched for at in self.positions.gate_up])
            down = torch.stack([parts[self.positions.down] for parts in fetched])
        return gate_up.view(len(experts), -1, down.shape[1]).to(dtype), down.to(dtype)

    @contextmanager
    def _fetched(self, experts: list[int]) -> Iterator[list[list[Tensor]]]:
        """Each expert's parts. Give no part a name: a traceback, such as the one that a notebook
        keeps after Ctrl-C, would hold its slot."""
        with self.lock, self.store.fetch(self.number, experts) as lease:
            fetched = lease.tensors()
            try:
                yield fetched
            finally:
                for parts in fetched:
                    parts.clear()


def forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """What transformers calls in place of an experts module's own `forward`."""
    layer: Layer | None = getattr(module, NAME, None)
    if layer is None:
        raise ArgumentError("load the model with hostpin.transformers.from_pretrained")
    if hidden_states.requires_grad and torch.is_grad_enabled():
        raise ArgumentError("hostpin serves experts for inference only; use torch.no_grad()")
    return layer.forward(hidden_states, top_k_index, top_k_weights, module.act_fn)


ExpertsInterface.register(NAME, torch.compiler.disable(forward))
