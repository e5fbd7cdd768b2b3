"""Opening the stores for a hollow model, and connecting the two."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm
from transformers import PreTrainedModel
from transformers.utils import logging

from .. import Buffer, Member, Model, StoreGroup
from . import _sizing
from ._devices import DeviceMap, device_of
from ._experts import NAME
from ._layer import Layer
from ._layout import Layout
from ._ranks import Ranks
from ._steps import Server
from ._weights import as_stored

PLACES = {
    "vram": "in VRAM",
    "pinned": "in pinned RAM",
    "locked": "in locked RAM",
    "pageable": "in pageable RAM",
    "file": "on disk",
}
# A pass with this many tokens for each expert of a layer leaves few of them unused.
TOKENS_PER_EXPERT = 8
Layouts = dict[Any, Layout]


def serve(
    model: Any,
    checkpoint: Model,
    layouts: Layouts,
    devices: DeviceMap,
    ranks: Ranks | None,
    context: int,
    settings: dict[str, Any],
) -> None:
    """Gives each experts module its `Layer`, and makes steps of the model's decode passes."""
    stacks = stacks_of(model, layouts)
    homes = {it: device_of(name, devices) for name, it in model.named_modules() if it in layouts}
    # A large embedding table stays on the CPU.
    kinds = {it.device.type for it in model.parameters()}
    is_spread = len(set(devices.values())) > 1 or len(kinds) > 1
    opener = Opener(checkpoint, homes, ranks, is_spread)
    context_bytes = _sizing.context_bytes(next(iter(stacks)), layouts, context) if context else {}

    # A bank has one kind of expert for each layer. A second kind is for images, which come only in
    # prompts, so it gets a store with no cache.
    main = {module: it for module, it in layouts.items() if it.experts.start == 0}
    if second := {module: it for module, it in layouts.items() if module not in main}:
        uncached = settings | {"vram_budget": 0, "whole_layers": False}
        _connect(opener.open(second, {}, uncached), second, homes, stacks)
    server = opener.open(main, context_bytes, settings)
    _connect(server, main, homes, stacks)
    for module in model.modules():
        if module is model or (isinstance(module, PreTrainedModel) and module.can_generate()):
            server.take_over(module)


def stacks_of(model: Any, modules: Any) -> dict[Any, list[Any]]:
    """Experts modules by the innermost model that runs them, such as a wrapper's text model."""
    models = {name: it for name, it in model.named_modules() if isinstance(it, PreTrainedModel)}
    stacks: dict[Any, list[Any]] = {}
    for name, module in model.named_modules():
        if module in modules:
            owner = max((it for it in models if not it or name.startswith(f"{it}.")), key=len)
            stacks.setdefault(models[owner], []).append(module)
    return stacks


@dataclass
class Opener:
    """What all of a model's stores have in common."""

    checkpoint: Model
    homes: dict[Any, torch.device]
    """By experts module."""
    ranks: Ranks | None
    is_spread: bool

    def open(
        self, layouts: Layouts, context_bytes: dict[Any, int], settings: dict[str, Any]
    ) -> Server:
        devices = list(dict.fromkeys(home for it, home in self.homes.items() if it in layouts))
        experts = max(len(it.experts) for it in layouts.values())
        held = {
            (it.layer, it.experts[at]) for it in layouts.values() for at in _own(it, self.ranks)
        }
        torch.cuda.empty_cache()
        width = min(_sizing.width(layouts, device) for device in devices)
        settings = settings | {"experts": held, "resolve": True}
        if settings.get("ring_slots") is None:
            settings["ring_slots"] = _sizing.ring_slots(width, experts)
        if isinstance(settings["ring_slots"], int):
            width = min(width, settings["ring_slots"])

        with ExitStack() as rooms:
            work_bytes = _sizing.work_bytes(layouts, width)
            for device in devices:
                rooms.enter_context(_sizing.room(device, context_bytes.get(device, 0), work_bytes))
            if self.ranks:
                settings |= self.ranks.budgets(devices[0], settings)
            group = _load(self.checkpoint, [self._member(it, layouts) for it in devices], settings)
            if self.ranks:
                self.ranks.wait()
        if context_bytes and settings.get("follow_free_vram"):
            for store in group.stores:
                # Or it would grow into the room for the context.
                store.resize(store.report()["vram"]["cache_bytes"])
        ring_slots = group.report()["vram"]["ring_slots"]
        prompt_width, width = width, min(width, ring_slots)
        return Server(
            group,
            group.stores,
            devices,
            self.ranks,
            self.is_spread,
            ring_slots,
            width,
            prompt_width,
            most_routes=max(width, experts),
            steps_uncompiled=all(store.can_capture for store in group.stores),
            follows_free_vram=bool(settings.get("follow_free_vram")),
            long_prompt=TOKENS_PER_EXPERT * experts if settings.get("whole_layers") else None,
        )

    def _member(self, device: torch.device, layouts: Layouts) -> Member:
        vendor = "hip" if torch.version.hip else "cuda"
        return {
            "device": f"{vendor}:{device.index}" if device.type == "cuda" else "host",
            "layers": [it.layer for module, it in layouts.items() if self.homes[module] == device],
        }


def _own(layout: Layout, ranks: Ranks | None) -> range:
    return ranks.own(len(layout.experts)) if ranks else range(len(layout.experts))


def _load(checkpoint: Model, members: list[Member], settings: dict[str, Any]) -> StoreGroup:
    """Shows a bar that ends with where the experts went, unless the caller watches."""
    if settings.get("progress"):
        return StoreGroup(checkpoint, members, **settings)
    with logging.tqdm(desc="Loading experts", unit="B", unit_scale=True, unit_divisor=1024) as bar:

        def show(done: int, total: int) -> None:
            bar.total, bar.n = total, done
            bar.update(0)

        settings = settings | {"progress": show}
        group = StoreGroup(checkpoint, members, **settings)
        bar.set_postfix_str(_summary(group))
    return group


def _summary(group: StoreGroup) -> str:
    tiers = group.report()["tiers"]
    sizes = {place: tiers[tier]["bytes"] for tier, place in PLACES.items()}
    found = ((tqdm.format_sizeof(size, "B", 1024), place) for place, size in sizes.items() if size)
    return ", ".join(map(" ".join, found))


def _connect(
    server: Server, layouts: Layouts, homes: dict[Any, torch.device], stacks: dict[Any, list[Any]]
) -> None:
    for owner, stack in stacks.items():
        blocks = {child: block for block in owner.modules() for child in block.children()}
        following = None
        for module in reversed([it for it in stack if it in layouts]):
            layout, position = layouts[module], server.devices.index(homes[module])
            bank = [_tensor(part) for part in server.stores[position].bank(layout.layer).parts]
            own, router = _own(layout, server.ranks), _router(blocks[module], layout)
            following = Layer(server, position, layout, own, bank, router, following)
            setattr(module, NAME, following)


def _router(block: Any, layout: Layout) -> torch.Tensor | None:
    """A plain linear router beside the experts, which nearly every architecture has."""
    for name, it in block.named_parameters():
        if (
            it.ndim == 2
            and len(it) == len(layout.experts)
            and name.startswith(("gate.", "router."))
        ):
            router: torch.Tensor = it.detach()
            return router
    return None


def _tensor(part: Buffer) -> torch.Tensor:
    tensor = as_stored(part.tensor())
    # Or a CUDA graph would take a copy of the whole bank for its input.
    torch._dynamo.mark_static_address(tensor)
    return tensor
