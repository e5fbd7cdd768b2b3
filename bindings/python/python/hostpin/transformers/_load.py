"""Loading a model: first all but the experts onto the device, then the store into what is left."""

import os
import tempfile
import warnings
import weakref
from pathlib import Path
from typing import Any, NoReturn, SupportsIndex

import torch

from .. import ArgumentError, DowngradeWarning, Error, FileError, Model, Settings, Store
from . import _checkpoint, _hollow, _serving
from ._experts import NAME
from ._layer import Layer

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
REFUSED_OPTIONS = {
    "backend": "it follows from `device`",
    "device_map": "pass `device`; the model runs on one",
    "experts": "the model needs all of its experts",
    "experts_implementation": "hostpin is the implementation",
    "gguf_file": _checkpoint.USE_LLAMA,
    "output_loading_info": "only the model is returned",
    "quantization_config": "experts are served in the form in which the checkpoint has them",
    "subfolder": "pass the path of that folder",
    "variant": "only the plain checkpoint is read",
}


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    context: int | None = None,
    keep_profile: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """Loads a model, with its experts in a store and the rest on `device`.

    `name_or_path` is a folder, a file in one, or a model on the Hugging Face hub. `device` is by
    default the current GPU, or else the CPU. `context` leaves VRAM for the key-value cache of so
    many tokens. `keep_profile` is a profile's file, which is loaded if it exists, and saved when
    the model is freed or the program ends. Of `options`, those in `hostpin.Settings` go to the
    store and the others, such as `dtype`, to transformers. The result is the model's own class.

    For decoding in a CUDA graph, give its `generate` the argument `cache_implementation="static"`.
    """
    for option in options.keys() & REFUSED_OPTIONS.keys():
        raise ArgumentError(f"`{option}` cannot be set: {REFUSED_OPTIONS[option]}")
    if not isinstance(context, SupportsIndex | None):
        raise TypeError(f"context: {context!r} is not a whole number of tokens")
    if (context := int(context or 0)) < 0:
        raise ArgumentError(f"context: {context} is not a number of tokens")
    settings = {key: options.pop(key) for key in options.keys() & Settings.__annotations__}
    hub_options = {key: options.pop(key) for key in options.keys() & HUB_OPTIONS}
    kept = None if keep_profile is None else _writable(keep_profile)
    if kept and kept.exists():
        settings["profile"] = kept
    given = os.fspath(name_or_path)
    name = _checkpoint.folder_of(given)
    family, quantisation = _checkpoint.architecture(name, hub_options)
    target = _target(device)
    entry = _checkpoint.locate(name, hub_options)
    with warnings.catch_warnings():
        # transformers is the engine that those are left to.
        warnings.filterwarnings("ignore", ".* experts of a separate draft head", DowngradeWarning)
        checkpoint = Model(entry)
    quantisation.check(checkpoint)
    if name != given:
        _checkpoint.check_is_part(Path(given), entry, checkpoint)

    options.update(device_map={"": target}, experts_implementation=NAME)
    model, layouts = _hollow.load(family, quantisation, checkpoint, entry.parent, options)
    # A graph for gradients would keep every expert that it used.
    model.requires_grad_(False)
    _serving.serve(model, checkpoint, layouts, context, settings)
    for module in model.modules():
        if hasattr(module, "save_pretrained") and _hollow.experts_modules(module):
            module.save_pretrained = _refuse_to_save
    model.name_or_path = model.config.name_or_path = name
    if kept:
        _keep_profile(model, kept)
    return model


def get_store(model: torch.nn.Module) -> Store:
    """The store that serves `model`, for its report, statistics and profile."""
    return next(iter(served_layers(model).values())).server.store


def served_layers(model: torch.nn.Module) -> dict[Any, Layer]:
    """The layers of the model's main store, by their experts modules."""
    found = ((module, vars(module).get(NAME)) for module in model.modules())
    layers = {at: it for at, it in found if isinstance(it, Layer) and it.layout.experts.start == 0}
    if not layers:
        raise ArgumentError("this model was not loaded by hostpin.transformers.from_pretrained")
    return layers


def _target(device: torch.device | str | int | None) -> torch.device:
    if device is None and not torch.cuda.is_available():
        message = 'PyTorch sees no GPU, so RAM stands in for it. Pass device="cpu" to mean that.'
        warnings.warn(message, DowngradeWarning, stacklevel=3)
        device = "cpu"
    target = torch.device("cuda" if device is None else device)
    if target.type not in ("cpu", "cuda"):
        raise ArgumentError(f"device: {target} is not supported; cuda (ROCm too) and cpu are")
    if target.type == "cuda" and target.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return target


def _writable(path: str | os.PathLike[str]) -> Path:
    """A path that cannot be written fails now, and not at exit."""
    absolute = Path(path).absolute()
    try:
        tempfile.TemporaryFile(dir=absolute.parent).close()
    except OSError as error:
        raise FileError(f"{path}: it cannot be written: {error.strerror}") from None
    return absolute


def _keep_profile(model: Any, path: Path) -> None:
    store, process = get_store(model), os.getpid()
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
