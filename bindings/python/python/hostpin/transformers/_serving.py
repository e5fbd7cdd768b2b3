"""Opening the store for a hollow model, and connecting the two."""

from typing import Any

import torch
from tqdm import tqdm
from transformers import PreTrainedModel
from transformers.utils import logging

from .. import Buffer, Model, Store
from . import _sizing
from ._experts import NAME
from ._layer import Layer
from ._layout import Layout
from ._steps import Server

PLACES = {
    "vram": "in VRAM",
    "pinned": "in pinned RAM",
    "locked": "in locked RAM",
    "pageable": "in pageable RAM",
    "file": "on disk",
}
Layouts = dict[Any, Layout]


def serve(
    model: Any, checkpoint: Model, layouts: Layouts, context: int, settings: dict[str, Any]
) -> None:
    """Gives each experts module its `Layer`, and makes steps of the model's decode passes."""
    device, stacks = model.device, stacks_of(model, layouts)
    if device.type == "cuda":
        settings = settings | {
            "backend": "hip" if torch.version.hip else "cuda",
            "device": device.index,
        }
    else:
        settings = settings | {"backend": "host"}
    decoder = next(iter(stacks))
    context_bytes = _sizing.context_bytes(decoder, layouts, context) if context else 0

    # A bank has one kind of expert for each layer. A second kind is for images, which come only in
    # prompts, so it gets a store with no cache.
    main = {module: it for module, it in layouts.items() if it.experts.start == 0}
    if second := {module: it for module, it in layouts.items() if module not in main}:
        server = _open(checkpoint, second, device, 0, settings | {"vram_budget": 0})
        _connect(server, second, stacks)
    server = _open(checkpoint, main, device, context_bytes, settings)
    _connect(server, main, stacks)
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


def _open(
    checkpoint: Model,
    layouts: Layouts,
    device: torch.device,
    context_bytes: int,
    settings: dict[str, Any],
) -> Server:
    experts = max(len(it.experts) for it in layouts.values())
    held = {(it.layer, expert) for it in layouts.values() for expert in it.experts}
    if device.type == "cuda":
        torch.cuda.empty_cache()
    width = _sizing.width(layouts, device)
    settings = settings | {"experts": held, "resolve": True}
    if settings.get("ring_slots") is None:
        settings["ring_slots"] = _sizing.ring_slots(width, experts)
    if isinstance(settings["ring_slots"], int):
        width = min(width, settings["ring_slots"])

    with _sizing.room(device, context_bytes, _sizing.work_bytes(layouts, width)):
        store = _load(checkpoint, settings)
    report = store.report()
    if context_bytes and settings.get("follow_free_vram"):
        # Or it would grow into the room for the context.
        store.resize(report["vram"]["cache_bytes"])
    ring_slots = report["vram"]["ring_slots"]
    width = min(width, ring_slots)
    return Server(
        store,
        device,
        ring_slots,
        width,
        most_routes=max(width, experts),
        steps_uncompiled=store.can_capture,
        follows_free_vram=bool(settings.get("follow_free_vram")),
    )


def _load(checkpoint: Model, settings: dict[str, Any]) -> Store:
    """Shows a bar that ends with where the experts went, unless the caller watches."""
    if settings.get("progress"):
        return Store(checkpoint, **settings)
    with logging.tqdm(desc="Loading experts", unit="B", unit_scale=True, unit_divisor=1024) as bar:

        def show(done: int, total: int) -> None:
            bar.total, bar.n = total, done
            bar.update(0)

        settings = settings | {"progress": show}
        store = Store(checkpoint, **settings)
        bar.set_postfix_str(_summary(store))
    return store


def _summary(store: Store) -> str:
    tiers = store.report()["tiers"]
    sizes = {place: tiers[tier]["bytes"] for tier, place in PLACES.items()}
    found = ((tqdm.format_sizeof(size, "B", 1024), place) for place, size in sizes.items() if size)
    return ", ".join(map(" ".join, found))


def _connect(server: Server, layouts: Layouts, stacks: dict[Any, list[Any]]) -> None:
    for owner, stack in stacks.items():
        blocks = {child: block for block in owner.modules() for child in block.children()}
        following = None
        for module in reversed([it for it in stack if it in layouts]):
            layout = layouts[module]
            bank = [_tensor(part) for part in server.store.bank(layout.layer).parts]
            following = Layer(server, layout, bank, _router(blocks[module], layout), following)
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
    """Packed types are bytes, which every device can gather."""
    tensor = part.tensor()
    if tensor.itemsize == 1:
        tensor = tensor.view(torch.uint8)
    # Or a CUDA graph would take a copy of the whole bank for its input.
    torch._dynamo.mark_static_address(tensor)
    return tensor
