"""Loading a model: first all but the experts onto the device, then the store into what is left."""

import os
import tempfile
import warnings
import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn, SupportsIndex

import torch

from .. import ArgumentError, DowngradeWarning, Error, FileError, Model, Settings, Store, StoreGroup
from .._imports import importing
from . import _checkpoint, _devices, _hollow, _private_api, _ranks, _self_test, _serving, _steps
from ._devices import Name
from ._experts import NAME
from ._layer import Layer

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
REFUSED_OPTIONS = {
    "backend": "it follows from `device`",
    "experts": "the model needs all of its experts",
    "experts_implementation": "hostpin is the implementation",
    "gguf_file": _checkpoint.USE_LLAMA,
    "output_loading_info": "only the model is returned",
    "quantization_config": "experts are served in the form in which the checkpoint has them",
    "subfolder": "pass the path of that folder",
    "variant": "only the plain checkpoint is read",
}


@importing()
def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    device_map: Name | Sequence[Name] | Mapping[str, Name] | None = None,
    expert_parallel: "bool | torch.distributed.ProcessGroup" = False,
    context: int | None = None,
    keep_profile: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """Loads a model, with its experts in a store and the rest on `device`.

    `name_or_path` is a folder, a file in one, or a model on the Hugging Face hub. `device` is by
    default the current GPU, or else the CPU. Of `options`, those in `hostpin.Settings` go to the
    store, except `backend` and `experts`, and `resolve` is always on. The others, such as `dtype`,
    go to transformers. The result is the model's own class.

    `context` leaves VRAM for the key-value cache of so many tokens, over all sequences of a batch.
    Without `vram_budget`, the cache takes the free VRAM less the context, the ring, `vram_reserve`
    and room for the experts that are being multiplied. A lower `ring_slots` makes that room
    smaller.

    `keep_profile` is a profile's file. It is loaded in place of `profile` if it exists, and saved
    when the model is freed or the program ends. If the store was closed before then, nothing is
    saved and there is a warning.

    In place of `device`, `device_map` is "auto", "balanced" or a list of GPUs, which get runs of
    layers by their free VRAM. Only the experts are weighed. It can also be a dictionary, in which
    the longest key that names a module, or one around it, gives that module's device. A module on
    "cpu" runs there and is not offloaded. "disk", "sequential" and `max_memory` are refused.

    With `expert_parallel`, each rank of a process group holds a part of every layer's experts on
    one device, by default the GPU of its local rank. All ranks must be given the same input. True
    takes the default group. If none has been started, hostpin starts one, over NCCL where each rank
    has its own GPU and otherwise over gloo. The ranks of a host divide `ram_budget` evenly, and
    ranks that share a GPU divide its VRAM unless `vram_budget` is set. Each rank keeps its own
    profile, such as `name.rank0.csv`. A load that fails on one rank fails on all.

    With `whole_layers=True`, a long prompt brings each layer whole. That also sends unused experts,
    and the experts that leave the cache for the layer buffers, so it is off by default.

    For decoding in a CUDA graph, give the model's `generate` the argument
    `cache_implementation="static"`. transformers does not compile beam search. Compiled tokens can
    differ from those of a compiled resident model by rounding. PyTorch picks kernels by timing them
    unless `TORCHINDUCTOR_DETERMINISTIC=1` is set, and it keeps in float32 what eager code rounds.
    So rotary frequencies that differ in a last bit, as they can if another device computed them,
    change compiled logits where eager logits stay equal.
    """
    for option in options.keys() & REFUSED_OPTIONS.keys():
        raise ArgumentError(f"`{option}` cannot be set: {REFUSED_OPTIONS[option]}")
    if not isinstance(context, SupportsIndex | None):
        raise TypeError(f"context: {context!r} is not a whole number of tokens")
    if (context := int(context or 0)) < 0:
        raise ArgumentError(f"context: {context} is not a number of tokens")
    settings = {key: options.pop(key) for key in options.keys() & Settings.__annotations__}
    hub_options = {key: options.pop(key) for key in options.keys() & HUB_OPTIONS}
    if device_map is not None and (device is not None or options.get("max_memory")):
        raise ArgumentError("`device_map` goes with neither `device` nor `max_memory`")
    kept = None if keep_profile is None else _writable(keep_profile)
    _private_api.check()
    given = os.fspath(name_or_path)
    name = _checkpoint.folder_of(given)
    skeleton, quantisation = _checkpoint.architecture(name, hub_options)
    gpu = _ranks.local_gpu() if expert_parallel else None
    if device_map is None:
        devices = {"": _devices.device(device, gpu=gpu)}
    else:
        devices = _devices.device_map(device_map, skeleton, _hollow.experts_modules(skeleton), gpu)
    ranks, targets = None, set(devices.values())
    if expert_parallel:
        if len(targets) > 1:
            raise ArgumentError("with `expert_parallel`, each rank runs on one device")
        ranks = _ranks.Ranks.join(expert_parallel, *targets)
        kept = kept and kept.with_stem(f"{kept.stem}.rank{torch.distributed.get_rank()}")
    _steps.free_deleted_stores()
    if kept and kept.exists():
        settings["profile"] = kept

    with ranks.loading() if ranks else nullcontext():
        checkpoint, folder = _open(name, given, hub_options)
        # `cpu:0` and `cpu:1` have a store each, but are one device to PyTorch.
        placed = {
            key: it if it.type == "cuda" else torch.device("cpu") for key, it in devices.items()
        }
        options.update(device_map=placed, experts_implementation=NAME)
        model, layouts = _hollow.load(skeleton, quantisation, checkpoint, folder, options)
        # A graph for gradients would keep every expert that it used.
        model.requires_grad_(False)
        _self_test.check(model, layouts)
        _serving.serve(model, checkpoint, layouts, devices, ranks, context, settings)
    for module in model.modules():
        if hasattr(module, "save_pretrained") and _hollow.experts_modules(module):
            module.save_pretrained = _refuse_to_save
    model.name_or_path = model.config.name_or_path = name
    if kept:
        _keep_profile(model, kept)
    return model


def get_store(model: torch.nn.Module) -> Store:
    """The store that serves `model`, for its report, statistics and profile. Over several devices
    it is the first one's.

    Methods that a step refuses, such as `fetch`, `lease`, `lend` and `settle`, wait for their turn
    when another thread, a streamer or a logits processor calls them. A forward hook runs inside the
    step, and gets `BusyError`.

    To capture a decode pass yourself, warm it up, capture it with `torch.cuda.graph`, and replay it
    inside `get_store(model).step()`.

    The store counts an expert once for each route of a step, and once for each prompt that uses it.
    A prompt that takes whole layers counts only its last 16 tokens.
    """
    return next(iter(served_layers(model).values())).server.stores[0]


def get_group(model: torch.nn.Module) -> StoreGroup:
    """The stores of all the devices that `model` runs on."""
    return next(iter(served_layers(model).values())).server.group


def served_layers(model: torch.nn.Module) -> dict[Any, Layer]:
    """The layers of the model's main store, by their experts modules."""
    found = ((module, vars(module).get(NAME)) for module in model.modules())
    layers = {at: it for at, it in found if isinstance(it, Layer) and it.layout.experts.start == 0}
    if not layers:
        raise ArgumentError("this model was not loaded by hostpin.transformers.from_pretrained")
    return layers


def _open(name: str, given: str, hub_options: dict[str, Any]) -> tuple[Model, Path]:
    """The checkpoint of the model `name`, which was `given` as one of its files, and its folder."""
    entry = _checkpoint.locate(name, hub_options)
    with warnings.catch_warnings():
        # transformers is the engine that those are left to.
        warnings.filterwarnings("ignore", ".* experts of a separate draft head", DowngradeWarning)
        checkpoint = Model(entry)
    if name != given:
        _checkpoint.check_is_part(Path(given), entry, checkpoint)
    return checkpoint, entry.parent


def _writable(path: str | os.PathLike[str]) -> Path:
    """A path that cannot be written fails now, and not at exit."""
    absolute = Path(path).absolute()
    try:
        tempfile.TemporaryFile(dir=absolute.parent).close()
    except OSError as error:
        raise FileError(f"{path}: it cannot be written: {error.strerror}") from None
    return absolute


def _keep_profile(model: Any, path: Path) -> None:
    store, process = get_group(model), os.getpid()
    if path.exists():
        # A trace loads as a profile, but is not replaced by one.
        store.save_profile(path)

    def save() -> None:
        try:
            if os.getpid() == process and store.stats()["lookups"]:
                store.save_profile(path)
        except Error as error:
            warnings.warn(f"{path} was not saved: {error}", DowngradeWarning, stacklevel=1)

    weakref.finalize(model, save)


def _refuse_to_save(*_arguments: object, **_keywords: object) -> NoReturn:
    raise ArgumentError("the experts are in a store, so the saved model would lack them")
