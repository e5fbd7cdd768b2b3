"""Prompts and large batches: each routed expert is multiplied once, by all of its tokens.

The experts come in parts, and half of the ring is filled while the other half is multiplied. In a
pass that has a layer stream they come with their whole layer, and the next layer crosses meanwhile.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from .. import LayerStream
from . import _arithmetic
from ._layer import Layer
from ._weights import as_stored

# A pass of more tokens than this evicts nothing.
SMALL_BATCH = 16
# The tokens that a guess is made from. Few, so that it names only experts that many tokens use.
SAMPLE = 128
Parts = Generator[tuple[slice, dict[str, Tensor]], None, None]
"""Runs of a layer's routed experts, each with its experts' parameters."""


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
    stream = server.layer_streams.get(layer.position)
    whole = _whole_layer(layer, stream) if stream else None
    # A part has experts from all over the layer, since a cold cache holds one run of them.
    stride = -(-count // _most_misses(layer))
    likely = torch.empty(0) if stream else _likely(layer, hidden, routes.shape[1])
    keys, foreign = routes % stride * count + routes, stride * count
    if server.ranks:
        keys = keys.where(layer.holds(routes), foreign)
    ordered, order = keys.flatten().int().sort()
    tokens, experts = order // routes.shape[1], ordered % count
    rows_of_routes = torch.empty_like(order)
    rows_of_routes.scatter_(0, order, torch.arange(len(order), device=order.device))
    used, lengths = torch.stack(ordered.unique_consecutive(return_counts=True)).tolist()
    numbers = [layout.experts[it % count] for it in used if it != foreign]
    if whole:
        _count_last_tokens(layer, routes)
        parts = _from_whole_layer(layer, whole, numbers, hidden)
    else:
        guesses = sorted(set(likely.flatten().tolist()), key=lambda it: (it % stride, it))
        parts = _from_bank(layer, numbers, guesses, hidden)

    new = hidden.new_zeros if server.ranks else hidden.new_empty
    results, end = new(len(order), hidden.shape[1]), 0
    with closing(parts):
        for part, stacks in parts:
            rows = slice(end, end := end + sum(lengths[part]))
            inputs = hidden[tokens[rows]]
            results[rows] = _arithmetic.grouped(
                module, stacks, inputs, experts[rows], lengths[part]
            )
            del stacks, inputs
    return results[rows_of_routes]


def _most_misses(layer: Layer) -> int:
    """In one part."""
    return max(1, min(layer.server.width, layer.server.ring_slots // 2))


def _from_whole_layer(
    layer: Layer, whole: Sequence[Tensor], numbers: list[int], hidden: Tensor
) -> Parts:
    first = layer.layout.experts[layer.own.start]
    for part in _cut(numbers, set(), layer.server.prompt_width, 0):
        yield part, _stacks(layer, whole, [it - first for it in numbers[part]], hidden)


def _from_bank(layer: Layer, numbers: list[int], guesses: list[int], hidden: Tensor) -> Parts:
    """Only misses take room in the ring, so a layer that is mostly cached has few parts. That
    matters because Python takes longer to enqueue a small part than the GPU to run it."""
    store, number, most_misses = layer.store, layer.layout.layer, _most_misses(layer)
    cached = store.cached(number, numbers)
    with store.lease(number, cached) as hits:
        slots = {it: slot for it, slot in zip(cached, hits.slots, strict=True) if slot is not None}
        coming = [it for it in numbers if it not in slots]
        for part in _cut(numbers, set(coming), layer.server.prompt_width, most_misses):
            misses = [it for it in numbers[part] if it not in slots]
            del coming[: len(misses)]
            with store.fetch(number, misses) as fetched:
                if layer.server.ring_slots > 1:
                    _prefetch(layer, coming[:most_misses], guesses, most_misses)
                places = slots | dict(zip(misses, fetched.slots, strict=True))
                stacks = _stacks(layer, layer.bank, [places[it] for it in numbers[part]], hidden)
            yield part, stacks
            del stacks


def _cut(numbers: list[int], misses: set[int], width: int, most_misses: int) -> Iterator[slice]:
    """Runs of at most `width` of `numbers`, with at most `most_misses` of `misses` in each."""
    start = missed = 0
    for at, number in enumerate(numbers):
        if at - start == width or (number in misses and missed == most_misses):
            yield slice(start, at)
            start, missed = at, 0
        missed += number in misses
    if numbers:
        yield slice(start, len(numbers))


def _stacks(
    layer: Layer, parts: Sequence[Tensor], places: list[Any], hidden: Tensor
) -> dict[str, Tensor]:
    """Each parameter, for the experts at these places in a bank or a whole layer."""
    slots = _arithmetic.on_device(places, hidden)
    return {
        name: it.gather(parts, slots, hidden.dtype) for name, it in layer.layout.matrices.items()
    }


def _whole_layer(layer: Layer, stream: LayerStream) -> list[Tensor]:
    """Starts the next layer's copies too, since the host is about to wait for the routing."""
    parts = [as_stored(it) for it in stream.load(layer.layout.layer).tensors()]
    if layer.following and layer.following.position == layer.position:
        stream.prefetch(layer.following.layout.layer)
    return parts


def _count_last_tokens(layer: Layer, routes: Tensor) -> None:
    """So that the stream's slots go back to the experts that decoding is likely to begin with."""
    last, layout = set(routes[-SMALL_BATCH:].flatten().tolist()), layer.layout
    layer.store.count_uses(layout.layer, [layout.experts[it] for it in last if it in layer.own])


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
    """This layer's next misses, and in the room that they leave, guesses for the next layer."""
    if coming:
        layer.store.prefetch(layer.layout.layer, coming)
    if guesses and len(coming) < room and (ahead := layer.following):
        numbers = [ahead.layout.experts[it] for it in guesses if it in ahead.own]
        cached = set(ahead.store.cached(ahead.layout.layer, numbers))
        if misses := [it for it in numbers if it not in cached]:
            ahead.store.prefetch(ahead.layout.layer, misses[: room - len(coming)])
