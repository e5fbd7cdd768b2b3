"""Loading a model: first all but the experts onto the device, then the store into what is left."""

import os
import re
import warnings
from threading import Lock
from typing import Any, NoReturn

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from .. import ArgumentError, DowngradeWarning, FileError, FormatError, Model, Settings, Store
from . import _checkpoint
from ._experts import NAME, Layer, Plan

FAMILIES = {
    "granitemoe": "GraniteMoeForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "olmoe": "OlmoeForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
REFUSED_OPTIONS = {
    "backend": "it follows from `device`",
    "device_map": "pass `device`; the model runs on one",
    "experts": "the model needs all of its experts",
    "experts_implementation": "hostpin is the implementation",
    "gguf_file": "the checkpoint must be in safetensors",
    "output_loading_info": "only the model is returned",
    "quantization_config": "quantised models are not supported",
    "subfolder": "pass the path of that folder",
    "variant": "only the plain checkpoint is read",
}


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    **options: Any,
) -> Any:
    """Loads a causal language model, with its experts in a store and the rest on `device`.

    `name_or_path` is a folder or a model on the Hugging Face hub. `device` is by default the
    current GPU, or else the CPU. Of `options`, those in `hostpin.Settings` go to the store and the
    others, such as `dtype`, to transformers. The result is the family's own model class.
    """
    for option in options.keys() & REFUSED_OPTIONS.keys():
        raise ArgumentError(f"`{option}` cannot be set: {REFUSED_OPTIONS[option]}")
    settings = {key: options.pop(key) for key in options.keys() & Settings.__annotations__}
    hub_options = {key: options.pop(key) for key in options.keys() & HUB_OPTIONS}
    name = os.fspath(name_or_path)
    family = _family(name, hub_options)
    target = _target(device)
    entry = _checkpoint.locate(name, hub_options)
    checkpoint = Model(entry)

    model = _without_experts(family).from_pretrained(
        entry.parent, device_map={"": target}, experts_implementation=NAME, **options
    )
    modules = experts_modules(model)
    positions = {
        number: _checkpoint.positions(
            checkpoint, number, it.num_experts, it.hidden_dim, it.intermediate_dim
        )
        for number, it in modules.items()
    }
    if target.type == "cuda":
        torch.cuda.empty_cache()
        settings.update(backend="hip" if torch.version.hip else "cuda", device=target.index)
    else:
        settings.update(backend="host")
    held = [(number, expert) for number, it in modules.items() for expert in range(it.num_experts)]
    store = Store(checkpoint, experts=held, **settings)

    ring_slots, lock = store.report()["vram"]["ring_slots"], Lock()
    for number, module in modules.items():
        plan = Plan.of(module.down_proj, ring_slots, module.hidden_dim, module.intermediate_dim)
        layer = Layer(store, number, positions[number], plan, number == max(modules), lock)
        setattr(module, NAME, layer)
        del module.gate_up_proj, module.down_proj
    # A graph for gradients would keep every expert that it used leased.
    model.requires_grad_(False)
    # Each layer waits for its router, so there is no whole step to compile.
    model.generation_config.disable_compile = True
    model.save_pretrained = _refuse_to_save
    model.name_or_path = model.config.name_or_path = name
    return model


def get_store(model: torch.nn.Module) -> Store:
    """The store that serves `model`, for its report, statistics and profile."""
    for module in experts_modules(model).values():
        if isinstance(layer := getattr(module, NAME, None), Layer):
            return layer.store
    raise ArgumentError("this model was not loaded by hostpin.transformers.from_pretrained")


def experts_modules(model: torch.nn.Module) -> dict[int, Any]:
    """The experts module of each layer that has one, by the layer's number."""
    pattern = re.compile(r"layers\.(\d+)\.\w+\.experts$")
    return {
        int(it[1]): module for name, module in model.named_modules() if (it := pattern.search(name))
    }


def _family(name: str, hub_options: dict[str, Any]) -> type[PreTrainedModel]:
    """Reads only the configuration, so that a refusal comes before a download."""
    config, _ = PreTrainedConfig.get_config_dict(name, **hub_options)
    if not config:
        raise FileError(f"{name}: there is no config.json in it")
    kind = config.get("model_type")
    if kind not in FAMILIES:
        raise FormatError(
            f"{name}: the architecture {kind} is not supported; these are: {', '.join(FAMILIES)}"
        )
    if quantisation := config.get("quantization_config"):
        method = quantisation.get("quant_method")
        raise FormatError(f"{name}: it is quantised ({method}), which is not supported")
    family: type[PreTrainedModel] = getattr(transformers, FAMILIES[kind])
    return family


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


def _without_experts(family: Any) -> Any:
    """A class whose `from_pretrained` builds a `family` that has no parameters for experts, so
    that transformers never reads theirs."""

    def build(_loader: type, *arguments: Any, **keywords: Any) -> Any:
        model = family(*arguments, **keywords)
        for module in experts_modules(model).values():
            for name in ("gate_up_proj", "down_proj"):
                # The family's initialisation expects to find something under these names.
                delattr(module, name)
                module.register_buffer(name, torch.empty(0), persistent=False)
        ignored = {r"\.experts\.", r"\.(input|output)_linear\."}
        model._keys_to_ignore_on_load_unexpected = ignored.union(
            model._keys_to_ignore_on_load_unexpected or ()
        )
        return model

    return type(family.__name__, (family,), {"__new__": build})


def _refuse_to_save(*_arguments: object, **_keywords: object) -> NoReturn:
    raise ArgumentError("the experts are in a store, so the saved model would lack them")
