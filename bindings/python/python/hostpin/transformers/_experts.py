"""The `hostpin` implementation of transformers' experts interface.

It brings the routed experts to the device, where `_arithmetic` multiplies them.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward

from .. import ArgumentError
from . import _arithmetic, _prompts
from ._layer import Layer
from ._layout import Matrix

NAME = "hostpin"


def forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """For each token, the weighted sum of its experts' outputs."""
    arguments = module, hidden_states, top_k_index, top_k_weights
    if not hasattr(module, NAME):
        # A draft's layer, which `generate` loads by itself with the model's configuration.
        resident: Tensor = grouped_mm_experts_forward(*arguments)
        return resident
    layer: Layer | Callable[..., Tensor] = getattr(module, NAME)
    if not isinstance(layer, Layer):
        return layer(*arguments)
    if hidden_states.requires_grad and torch.is_grad_enabled():
        raise ArgumentError("hostpin serves experts for inference only; use torch.no_grad()")
    hidden = hidden_states.float() if layer.layout.is_widened else hidden_states
    return _served(layer, module, hidden, top_k_index, top_k_weights).to(hidden_states.dtype)


def _served(layer: Layer, module: Any, hidden: Tensor, routes: Tensor, weights: Tensor) -> Tensor:
    if not layer.server.is_in_step():
        rows = _prompts.outputs(layer, module, hidden, routes)
    elif layer.server.ranks:
        held = layer.holds(routes)
        rows = _resolved_in_parts(layer, module, hidden, routes.where(held, -1))
        rows = rows.where(held.reshape(-1, 1), 0)
    elif routes.numel() > layer.server.width:
        rows = _resolved_in_parts(layer, module, hidden, routes)
    else:
        return _resolved(layer, module, hidden, routes, weights, after=hidden)
    weighted = _arithmetic.weighted(rows, weights)
    if layer.server.ranks:
        layer.server.ranks.add_up(weighted)
    return weighted.sum(1)


@contextmanager
def substituted(modules: Collection[Any], substitute: Callable[..., Tensor]) -> Iterator[None]:
    """Has `forward` call `substitute` for these modules, which have no store yet."""
    for module in modules:
        setattr(module, NAME, substitute)
    try:
        yield
    finally:
        for module in modules:
            delattr(module, NAME)


def _resolved(
    layer: Layer, module: Any, hidden: Tensor, routes: Tensor, weights: Tensor, after: Tensor
) -> Tensor:
    experts, layout = routes.flatten(), layer.layout
    first = layout.experts.start
    ids = experts + first if first else experts
    slots = layer.server.resolve(layer.position, layout.layer, ids, after)
    if layer.server.ranks:
        # Another rank's experts have no slot. The first can always be read.
        slots = slots.clamp(min=0)
    matrices = layout.matrices.items()
    unread = {name: Unread(it, layer.bank, slots, hidden.dtype) for name, it in matrices}
    return _arithmetic.batched(module, unread, hidden, routes, weights)


def _resolved_in_parts(layer: Layer, module: Any, hidden: Tensor, routes: Tensor) -> Tensor:
    """A row for each of `routes`. They are sorted, so that an expert is in few calls: one that
    passes through the ring is sent for each."""
    experts, order = routes.reshape(-1, 1).sort(0)
    order, outputs, width = order.flatten(), [hidden], layer.server.width
    for some, rows in zip(experts.split(width), order.split(width), strict=True):
        inputs, ones = hidden[rows // routes.shape[1]], hidden.new_ones(some.shape)
        outputs.append(_resolved(layer, module, inputs, some, ones, after=outputs[-1]))
    return torch.cat(outputs[1:])[order.argsort()]


@dataclass(repr=False)
class Unread:
    """A parameter whose experts are read from the bank when it is indexed."""

    matrix: Matrix
    bank: list[Tensor]
    slots: Tensor
    dtype: torch.dtype

    def __getitem__(self, experts: Tensor) -> Tensor:
        return self.matrix.gather(self.bank, self.slots[experts], self.dtype)


ExpertsInterface.register(NAME, forward)
