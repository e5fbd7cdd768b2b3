"""The `hostpin` implementation of transformers' experts interface.

It brings the routed experts to the device, and hands them to transformers' own code: `batched_mm`
in a decode step and `grouped_mm` otherwise, as `generate` chooses for a resident model. A last bit
that rounds the other way can change a router's choice, and then every later token.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import (
    ExpertsInterface,
    batched_mm_experts_forward,
    grouped_mm_experts_forward,
)

from .. import ArgumentError
from ._layout import Layout, Matrix
from ._steps import Server

NAME = "hostpin"
# A pass of more tokens than this evicts nothing.
SMALL_BATCH = 16
# The tokens that a guess is made from. Few, so that it names only experts that many tokens use.
SAMPLE = 128


class Chosen:
    """What transformers' code takes for an experts module, with only some of its experts."""

    def __init__(self, module: Any, experts: Tensor, matrices: dict[str, Any]) -> None:
        self.module, self.experts, self.matrices = module, experts, matrices
        self.num_experts = experts.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name in self.matrices:
            return self.matrices[name]
        found = getattr(self.module, name)
        return found[self.experts] if name.endswith("_proj_bias") else found


@dataclass(repr=False)
class Unread:
    """A parameter whose experts are read from the bank when it is indexed."""

    matrix: Matrix
    bank: list[Tensor]
    slots: Tensor
    dtype: torch.dtype

    def __getitem__(self, experts: Tensor | slice) -> Tensor:
        return self.matrix.gather(self.bank, self.slots[experts], self.dtype)


@dataclass(eq=False, repr=False)
class Layer:
    """One module's experts in the store. Printing a bank would read slots that have no memory."""

    server: Server
    layout: Layout
    bank: list[Tensor]
    router: Tensor | None
    """The weights by which its experts seem to be chosen. They serve only for guesses."""
    following: "Layer | None"
    """The module that runs next. After the last one the token ends."""

    def forward(self, module: Any, hidden: Tensor, routes: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum, for each token, of the outputs of the experts in `routes`."""
        if not self.server.is_in_step():
            fetched: Tensor = self._fetched(module, hidden, routes, weights)
            return fetched
        width = self.server.width
        if routes.numel() <= width:
            return self._resolved(module, hidden, routes, weights, after=hidden)
        # Sorted, so that an expert is in few calls. One that passes through is sent for each.
        experts, order = routes.reshape(-1, 1).sort(0)
        order, outputs = order.flatten(), [hidden]
        for some, rows in zip(experts.split(width), order.split(width), strict=True):
            inputs, ones = hidden[rows // routes.shape[1]], hidden.new_ones(some.shape)
            outputs.append(self._resolved(module, inputs, some, ones, after=outputs[-1]))
        return _weighted_sum(torch.cat(outputs[1:])[order.argsort()], weights)

    def _resolved(
        self, module: Any, hidden: Tensor, routes: Tensor, weights: Tensor, after: Tensor
    ) -> Tensor:
        experts, first = routes.flatten(), self.layout.experts.start
        slots = self.server.resolve(self.layout.layer, experts + first if first else experts, after)
        places = torch.arange(routes.numel(), device=routes.device).view(routes.shape)
        chosen = Chosen(module, experts, self._unread(slots, hidden.dtype))
        output: Tensor = batched_mm_experts_forward(chosen, hidden, places, weights)
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _fetched(self, module: Any, hidden: Tensor, routes: Tensor, weights: Tensor) -> Tensor:
        store = self.server.store
        with self.server.turn():
            self.server.routes_per_token = routes.shape[1]
            if len(routes) > SMALL_BATCH:
                store.begin_batch()
            outputs = self._in_parts(module, hidden, routes)
            if self.following:
                store.advance()
            else:
                store.end_token()
        return _weighted_sum(outputs, weights)

    def _in_parts(self, module: Any, hidden: Tensor, routes: Tensor) -> Tensor:
        """Each route's output. Half of the ring is multiplied while the other half is filled."""
        store, layer, experts = self.server.store, self.layout.layer, self.layout.experts
        size = max(1, min(self.server.width, self.server.ring_slots // 2))
        # A part has experts from all over the layer, since a cold cache holds one run of them.
        stride = -(-len(experts) // size)
        likely = self._likely(hidden, routes.shape[1])
        ordered, order = (routes % stride * len(experts) + routes).flatten().sort()
        keys, places, counts = ordered.unique_consecutive(return_inverse=True, return_counts=True)
        used = keys % len(experts)
        numbers, ends = torch.stack([used + experts.start, counts.cumsum(0)]).tolist()
        bounds = [0, *ends[size - 1 : -1 : size], len(order)]
        guesses = sorted(set(likely.flatten().tolist()), key=lambda it: (it % stride, it))

        tokens, places = order // routes.shape[1], (places % size).unsqueeze(1)
        outputs, ones = hidden.new_empty(len(order), hidden.shape[1]), hidden.new_ones(places.shape)
        for at, (start, end) in zip(range(0, len(numbers), size), pairwise(bounds), strict=False):
            with store.fetch(layer, numbers[at : at + size]) as lease:
                self._prefetch(numbers[at + size : at + 2 * size], guesses, size)
                slots = torch.tensor(lease.slots).to(hidden.device, non_blocking=True)
                matrices = {name: it[:] for name, it in self._unread(slots, hidden.dtype).items()}
            chosen = Chosen(module, used[at : at + size], matrices)
            rows = slice(start, end)
            multiply = _multiplier(matrices)
            outputs[order[rows]] = multiply(chosen, hidden[tokens[rows]], places[rows], ones[rows])
            del chosen, matrices
        return outputs

    def _prefetch(self, coming: list[int], guesses: list[int], room: int) -> None:
        """This layer's next part, and in the room that it leaves, guesses for the next layer."""
        store, following = self.server.store, self.following
        if self.server.ring_slots < 2:
            return
        if coming:
            store.prefetch(self.layout.layer, coming)
        if following and (guesses := guesses[: room - len(coming)]):
            store.prefetch(following.layout.layer, [following.layout.experts[it] for it in guesses])

    def _likely(self, hidden: Tensor, top_k: int) -> Tensor:
        """Some experts that the next layer will use, by its router on a sample of this layer's
        tokens. They cross while the link would wait for the real choice."""
        # A read from a file is waited for, so a guess at one gains nothing.
        router = self.following.router if self.following and not self.server.reads_files else None
        if router is None or router.shape[1] != hidden.shape[1] or len(hidden) <= SMALL_BATCH:
            return torch.empty(0)
        sample = hidden[:: max(2, len(hidden) // SAMPLE)].to(router.dtype)
        return (sample @ router.T).topk(top_k, sorted=False).indices

    def _unread(self, slots: Tensor, dtype: torch.dtype) -> dict[str, Unread]:
        matrices = self.layout.matrices.items()
        return {name: Unread(it, self.bank, slots, dtype) for name, it in matrices}


def _multiplier(matrices: dict[str, Tensor]) -> Callable[..., Tensor]:
    """`grouped_mm` takes only rows of whole vectors, which every model but a toy has."""
    sides = [side * it.itemsize for it in matrices.values() for side in it.shape[1:]]
    multiply: Callable[..., Tensor] = (
        batched_mm_experts_forward if any(it % 16 for it in sides) else grouped_mm_experts_forward
    )
    return multiply


def _weighted_sum(outputs: Tensor, weights: Tensor) -> Tensor:
    weighted: Tensor = outputs.unflatten(0, weights.shape) * weights.unsqueeze(-1)
    return weighted.sum(1).to(outputs.dtype)


def forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """What transformers calls in place of an experts module's own `forward`."""
    layer: Layer | None = getattr(module, NAME, None)
    if layer is None:
        # A draft's layer, which `generate` loads by itself with the model's configuration.
        resident: Tensor = grouped_mm_experts_forward(
            module, hidden_states, top_k_index, top_k_weights
        )
        return resident
    if hidden_states.requires_grad and torch.is_grad_enabled():
        raise ArgumentError("hostpin serves experts for inference only; use torch.no_grad()")
    return layer.forward(module, hidden_states, top_k_index, top_k_weights)


ExpertsInterface.register(NAME, forward)
