"""The `hostpin` implementation of transformers' experts interface.

It brings the routed experts to the device, and multiplies them as `generate` does a resident
model's: by transformers' `batched_mm` in a decode step, and in groups otherwise. A last bit that
rounds the other way can change a router's choice, and then every later token.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import (
    ExpertsInterface,
    batched_mm_experts_forward,
    grouped_mm_experts_forward,
)

from .. import ArgumentError
from . import _prompts
from ._layer import Layer
from ._layout import Matrix

NAME = "hostpin"


def forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """For each token, the weighted sum of its experts' outputs."""
    arguments = module, hidden_states, top_k_index
    if not hasattr(module, NAME):
        # A draft's layer, which `generate` loads by itself with the model's configuration.
        resident: Tensor = grouped_mm_experts_forward(*arguments, top_k_weights)
        return resident
    layer: Layer | None = getattr(module, NAME)
    if layer is None:
        # The model is being measured, and has no store yet.
        return torch.zeros_like(hidden_states)
    if hidden_states.requires_grad and torch.is_grad_enabled():
        raise ArgumentError("hostpin serves experts for inference only; use torch.no_grad()")
    if not layer.server.is_in_step():
        rows = _prompts.outputs(layer, *arguments)
    elif layer.server.ranks:
        held = layer.holds(top_k_index)
        rows = _resolved_in_parts(layer, module, hidden_states, top_k_index.where(held, -1))
        rows = rows.where(held.reshape(-1, 1), 0)
    elif top_k_index.numel() > layer.server.width:
        rows = _resolved_in_parts(layer, *arguments)
    else:
        return _resolved(layer, *arguments, top_k_weights, after=hidden_states)
    weighted: Tensor = rows.unflatten(0, top_k_weights.shape) * top_k_weights.unsqueeze(-1)
    if layer.server.ranks:
        layer.server.ranks.add_up(weighted)
    return weighted.sum(1).to(rows.dtype)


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
    places = torch.arange(routes.numel(), device=routes.device).view(routes.shape)
    chosen = Chosen(module, experts, unread)
    output: Tensor = batched_mm_experts_forward(chosen, hidden, places, weights)
    return output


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


class Chosen:
    """What transformers' code takes for an experts module, with only some of its experts."""

    def __init__(self, module: Any, experts: Tensor, matrices: dict[str, Unread]) -> None:
        self.module, self.experts, self.matrices = module, experts, matrices
        self.num_experts = experts.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name in self.matrices:
            return self.matrices[name]
        found = getattr(self.module, name)
        return found[self.experts] if name.endswith("_proj_bias") else found


ExpertsInterface.register(NAME, forward)
