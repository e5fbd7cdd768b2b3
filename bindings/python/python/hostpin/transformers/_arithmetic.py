"""Multiplying tokens by experts that are on the device, as `generate` does a resident model's.

A decode step uses transformers' `batched_mm`, and a prompt has the products of its `grouped_mm`. A
last bit that rounds the other way can change a router's choice, and then every later token.
`_self_test` compares both with each module's own forward.
"""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.integrations import moe


class Stack(Protocol):
    """One parameter of some experts. Indexing it gives their matrices."""

    def __getitem__(self, positions: Tensor, /) -> Tensor: ...


def batched(
    module: Any, stacks: Mapping[str, Stack], hidden: Tensor, routes: Tensor, weights: Tensor
) -> Tensor:
    """For each token, the weighted sum of its experts' outputs. Each of `stacks` has a matrix for
    each of the flattened `routes`."""
    positions = torch.arange(routes.numel(), device=routes.device).view(routes.shape)
    chosen = Chosen(module, routes.flatten(), stacks)
    output: Tensor = moe.batched_mm_experts_forward(chosen, hidden, positions, weights)
    return output


class Chosen:
    """What transformers' code takes for an experts module, with only some of its experts."""

    def __init__(self, module: Any, experts: Tensor, stacks: Mapping[str, Stack]) -> None:
        self.module, self.experts, self.stacks = module, experts, stacks
        self.num_experts = experts.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name in self.stacks:
            return self.stacks[name]
        found = getattr(self.module, name)
        return found[self.experts] if name.endswith("_proj_bias") else found

    def _apply_post_expert_norm(self, rows: Tensor, positions: Tensor) -> Tensor:
        return _normalised(self.module, rows, self.experts[positions])


def grouped(
    module: Any, stacks: Mapping[str, Tensor], rows: Tensor, experts: Tensor, lengths: list[int]
) -> Tensor:
    """The experts in `stacks`, each on its run of `rows`. `experts` has each row's number.

    transformers' `grouped_mm` is not called, since for each part of a prompt it would sort the rows
    again and, on most GPUs, wait for their counts.
    """

    def linear(name: str, inputs: Tensor) -> Tensor:
        weights = stacks[name] if module.is_transposed else stacks[name].mT
        product = _grouped_mm(inputs.to(weights.dtype), weights, lengths)
        if module.has_bias:
            product += getattr(module, f"{name}_bias")[experts]
        return product

    if module.has_gate:
        activations = module._apply_gate(linear("gate_up_proj", rows))
    else:
        activations = module.act_fn(linear("up_proj", rows))
    return _normalised(module, linear("down_proj", activations), experts)


def weighted(rows: Tensor, weights: Tensor) -> Tensor:
    """A row for each route times its routing weight, as `[tokens, routes, width]`."""
    product: Tensor = rows.unflatten(0, weights.shape) * weights.unsqueeze(-1)
    return product


def on_device(numbers: list[Any], like: Tensor, dtype: torch.dtype = torch.long) -> Tensor:
    """A tensor that was made directly on the device would wait for the device."""
    return torch.tensor(numbers, dtype=dtype).to(like.device, non_blocking=True)


def _normalised(module: Any, rows: Tensor, experts: Tensor) -> Tensor:
    """Applies the norm that some architectures have after each expert."""
    if not getattr(module, "has_post_expert_norm", False):
        return rows
    # Before transformers 5.26 there is no such method, and the norm is not told the experts.
    method = getattr(module, "_apply_post_expert_norm", None)
    normalised: Tensor = method(rows, experts) if method else module.post_expert_norm(rows)
    return normalised


def _grouped_mm(rows: Tensor, weights: Tensor, lengths: list[int]) -> Tensor:
    """Each run of `rows` times its matrix, with no wait for the device."""
    if _has_kernel(rows, weights):
        ends = on_device(list(accumulate(lengths)), rows, torch.int32)
        return torch.nn.functional.grouped_mm(rows, weights, offs=ends)
    product = rows.new_empty(len(rows), weights.shape[2])
    for run, weight, out in zip(rows.split(lengths), weights, product.split(lengths), strict=True):
        torch.mm(run, weight, out=out)
    return product


def _has_kernel(rows: Tensor, weights: Tensor) -> bool:
    """PyTorch has one for bfloat16 in whole vectors, on two generations. Elsewhere it loops."""
    return (
        rows.is_cuda
        and rows.dtype == torch.bfloat16
        and weights.shape[1] % 8 == weights.shape[2] % 8 == 0
        and not torch.version.hip
        and torch.cuda.get_device_capability(rows.device)[0] in (9, 10)
        and moe._can_use_grouped_mm(rows, weights, None)
    )
