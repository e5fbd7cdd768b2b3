"""Prompts and large batches: half of the ring is multiplied while the other half is filled.

The products are those of transformers' `grouped_mm` implementation. That one is not called, since
for each part it would sort the rows again and, on most GPUs, wait for their counts.
"""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

from ._layer import Layer

# A pass of more tokens than this evicts nothing.
SMALL_BATCH = 16
# The tokens that a guess is made from. Few, so that it names only experts that many tokens use.
SAMPLE = 128


@torch.compiler.disable  # type: ignore[untyped-decorator]
def outputs(layer: Layer, module: Any, hidden: Tensor, routes: Tensor) -> Tensor:
    """A row for each of `routes`, which is zero where another rank has the expert."""
    server = layer.server
    with server.turn():
        server.routes_per_token = routes.shape[1]
        if len(routes) > SMALL_BATCH:
            layer.store.begin_batch()
        rows = _in_parts(layer, module, hidden, routes)
        if layer.following:
            layer.store.advance()
        else:
            for store in server.stores:
                store.end_token()
    return rows


def _in_parts(layer: Layer, module: Any, hidden: Tensor, routes: Tensor) -> Tensor:
    server, layout, count = layer.server, layer.layout, len(layer.layout.experts)
    size = max(1, min(server.width, server.ring_slots // 2))
    # A part has experts from all over the layer, since a cold cache holds one run of them.
    stride = -(-count // size)
    likely = _likely(layer, hidden, routes.shape[1])
    keys, foreign = routes % stride * count + routes, stride * count
    if server.ranks:
        keys = keys.where(layer.holds(routes), foreign)
    ordered, order = keys.flatten().int().sort()
    tokens, experts = order // routes.shape[1], ordered % count
    used, lengths = torch.stack(ordered.unique_consecutive(return_counts=True)).tolist()
    numbers = [layout.experts[it % count] for it in used if it != foreign]
    del lengths[len(numbers) :]
    guesses = sorted(set(likely.flatten().tolist()), key=lambda it: (it % stride, it))

    new = hidden.new_zeros if server.ranks else hidden.new_empty
    results, end = new(len(order), hidden.shape[1]), 0
    for at in range(0, len(numbers), size):
        part = lengths[at : at + size]
        rows = slice(end, end := end + sum(part))
        with layer.store.fetch(layout.layer, numbers[at : at + size]) as lease:
            if server.ring_slots > 1:
                _prefetch(layer, numbers[at + size : at + 2 * size], guesses, size)
            slots = _on_device(lease.slots, hidden)
            matrices = layout.matrices.items()
            stacks = {name: it.gather(layer.bank, slots, hidden.dtype) for name, it in matrices}
        results[order[rows]] = _apply(module, stacks, hidden[tokens[rows]], experts[rows], part)
        del stacks
    return results


def _likely(layer: Layer, hidden: Tensor, top_k: int) -> Tensor:
    """Some experts that the next layer will use, by its router on a sample of this layer's tokens.
    They cross while the link would wait for the real choice."""
    is_near = layer.following and layer.following.position == layer.position
    router = layer.following.router if layer.following and is_near else None
    if router is None or len(hidden) <= SMALL_BATCH:
        return torch.empty(0)
    if (router.shape[1], router.device) != (hidden.shape[1], hidden.device):
        return torch.empty(0)
    sample = hidden[:: max(2, len(hidden) // SAMPLE)].to(router.dtype)
    return (sample @ router.T).topk(top_k, sorted=False).indices


def _prefetch(layer: Layer, coming: list[int], guesses: list[int], room: int) -> None:
    """This layer's next part, and in the room that it leaves, guesses for the next layer."""
    if coming:
        layer.store.prefetch(layer.layout.layer, coming)
    if ahead := layer.following:
        numbers = [ahead.layout.experts[it] for it in guesses if it in ahead.own]
        if numbers := numbers[: room - len(coming)]:
            ahead.store.prefetch(ahead.layout.layer, numbers)


def _apply(
    module: Any, stacks: dict[str, Tensor], rows: Tensor, experts: Tensor, lengths: list[int]
) -> Tensor:
    """The experts in `stacks`, each on its run of `rows`. `experts` has each row's number."""

    def linear(name: str, inputs: Tensor) -> Tensor:
        weights = stacks[name] if module.is_transposed else stacks[name].mT
        product = _grouped(inputs.to(weights.dtype), weights, lengths)
        if module.has_bias:
            product += getattr(module, f"{name}_bias")[experts]
        return product

    if module.has_gate:
        return linear("down_proj", module._apply_gate(linear("gate_up_proj", rows)))
    return linear("down_proj", module.act_fn(linear("up_proj", rows)))


def _grouped(rows: Tensor, weights: Tensor, lengths: list[int]) -> Tensor:
    """Each run of `rows` times its matrix, with no wait for the device."""
    if _has_kernel(rows, weights):
        ends = _on_device(list(accumulate(lengths)), rows, torch.int32)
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


def _on_device(numbers: list[Any], like: Tensor, dtype: torch.dtype = torch.long) -> Tensor:
    """Made there directly, it would wait for the device."""
    return torch.tensor(numbers, dtype=dtype).to(like.device, non_blocking=True)
