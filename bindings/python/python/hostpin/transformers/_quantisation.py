"""The ways in which checkpoints are quantised, and loading their weights outside the experts.

Those are unpacked once, at the load. The experts stay packed, and `_layout` finds their scales.
"""

from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import safe_open
from torch import Tensor
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from .. import FormatError, Model
from . import _packing

COMPRESSED = "compressed-tensors"
FORMS = {
    "fp8": transformers.FineGrainedFP8Config,
    "mxfp8": transformers.FineGrainedFP8Config,
    COMPRESSED: transformers.FineGrainedFP8Config,
    "mxfp4": transformers.Mxfp4Config,
}
BLOCK = (128, 128)
# Activations and the key-value cache are not quantised, so their scales are of no use.
UNUSED_SCALES = r"[._](input|activation|k|v)_scale$"


class Quantisation(NamedTuple):
    """What the configuration says."""

    method: str | None = None
    block: _packing.Block = None

    def options(self, config_class: Any, folder: Path, options: dict[str, Any]) -> dict[str, Any]:
        """transformers' arguments, so that it unpacks and puts in no quantised modules."""
        if self.method is None:
            return options
        if self.method == COMPRESSED:
            # It differs from transformers' own FP8 in the names alone.
            names = {r"\.weight_scale$": ".weight_scale_inv"} | (options.get("key_mapping") or {})
            options = _with_config(config_class, folder, options) | {"key_mapping": names}
            options["config"].quantization_config = {"quant_method": "fp8"}
        return options | {"quantization_config": FORMS[self.method](dequantize=True)}

    def take_over(self, transforms: Iterable[Any], dtype: torch.dtype) -> None:
        """transformers' own unpacking takes no short last block."""
        for operation in (it for each in transforms for it in getattr(each, "operations", [])):
            if isinstance(operation, Fp8Dequantize):
                operation._dequantize_one = partial(self._unpack, dtype)
                operation.convert = partial(_convert_and_cast, operation.convert)

    def _unpack(
        self,
        dtype: torch.dtype,
        weight: Tensor,
        scales: Tensor,
        output_dtype: torch.dtype | None = None,
    ) -> Tensor:
        dtype, scales = output_dtype or dtype, torch.atleast_2d(scales)
        if weight.dtype == torch.int8:
            return _packing.from_fp4(weight.view(torch.uint8), scales, dtype)
        return _packing.scaled(weight.to(dtype, copy=True), scales, self.block)

    def check(self, checkpoint: Model) -> None:
        """transformers would use an FP8 weight without its scales, and say nothing."""
        experts, shapes, packed = checkpoint.expert_tensors, {}, {}
        for path in checkpoint.files:
            with safe_open(path, "pt") as file:
                for name in set(file.keys()) - experts:
                    tensor = file.get_slice(name)
                    shapes[name] = tensor.get_shape()
                    if tensor.get_dtype() in ("F8_E4M3", "F8_E5M2"):
                        packed[name] = path
        for name, path in sorted(packed.items()):
            if self.method in (None, "mxfp4"):
                raise FormatError(f"{path}: {name} is FP8, but config.json does not say so")
            known = [it for it in scale_names(name) if it in shapes]
            if self.method != COMPRESSED and f"{name}_scale" in known:
                known.remove(f"{name}_scale")
            if not known:
                raise FormatError(f"{path}: {name} is FP8, but has no scales")
            try:
                _packing.block_of([1, 1, *shapes[name]], [1, 1, *shapes[known[0]]], self.block)
            except ValueError as error:
                raise FormatError(f"{path}: {name}: {error}") from None


def _convert_and_cast(convert: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """transformers 5.21 to 5.23 leave an unquantised weight in the file's type, not the model's."""
    converted, name = convert(*arguments, **keywords), keywords.get("full_layer_name", "")
    if isinstance(converted.get(name), Tensor):
        converted[name] = converted[name].to(keywords["model"].get_parameter_or_buffer(name).dtype)
    return converted


def _with_config(config_class: Any, folder: Path, options: dict[str, Any]) -> dict[str, Any]:
    """With a configuration that may be changed, and that has taken the options meant for it."""
    given = options.get("config") or folder
    if isinstance(given, transformers.PreTrainedConfig):
        return options | {"config": deepcopy(given)}
    kept = {key: options[key] for key in options.keys() & {"config", "dtype", "torch_dtype"}}
    others = {key: options[key] for key in options.keys() - kept.keys()}
    config, unused = config_class.from_pretrained(given, return_unused_kwargs=True, **others)
    return {**unused, **kept, "config": config}


def declared(name: str, config: Any) -> Quantisation:
    """Refuses what cannot be served."""
    found = (getattr(it, "quantization_config", None) for it in (config, config.get_text_config()))
    if (settings := next(filter(None, found), None)) is None:
        return Quantisation()
    method = detail = settings.get("quant_method", "by an unnamed method")
    block = settings.get("weight_block_size", BLOCK if method in ("fp8", COMPRESSED) else None)
    if method == COMPRESSED:
        # A group may be only the name of a preset.
        groups = [
            it for it in (settings.get("config_groups") or {}).values() if isinstance(it, dict)
        ]
        weights = [it["weights"] for it in groups if it.get("weights")]
        block = next(filter(None, (it.get("block_structure") for it in weights)), block)
        is_offset = not all(it.get("symmetric", True) for it in weights)
        is_reordered = any(it.get("actorder") in (True, "group", "dynamic") for it in weights)
        if settings.get("format") != "float-quantized":
            detail = f"{method}, {settings.get('format')}"
        elif settings.get("transform_config") or is_offset or is_reordered:
            detail = f"{method}, with weights that are rotated, reordered or offset"
    if detail not in FORMS:
        raise FormatError(f"{name}: it is quantised ({detail}); only FP8 and MXFP4 are supported")
    match block:
        case None:
            return Quantisation(method)
        case [int(rows), int(columns)] if rows > 0 < columns:
            return Quantisation(method, (rows, columns))
    raise FormatError(f"{name}: config.json: {block} is not the rows and columns of a block")


def scale_names(weight: str) -> tuple[str, ...]:
    """What the scales of a weight may be called."""
    stem = weight.removesuffix(".weight").removesuffix("_blocks")
    return f"{weight}_scale_inv", f"{weight}_scale", f"{stem}.scale", f"{stem}_scales"
