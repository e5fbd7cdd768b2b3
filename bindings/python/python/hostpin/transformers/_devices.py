"""Which device runs which module."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch

from .. import ArgumentError, DowngradeWarning
from ._layout import matrices

Name = torch.device | str | int
DeviceMap = dict[str, torch.device]


def device(name: Name | None, argument: str = "device") -> torch.device:
    """By default the current GPU, or else the CPU."""
    if name is None and not torch.cuda.is_available():
        message = 'PyTorch sees no GPU, so RAM stands in for it. Pass device="cpu" to mean that.'
        warnings.warn(message, DowngradeWarning, stacklevel=3)
        name = "cpu"
    unsupported = f"{argument}: {name} is not supported; cuda (ROCm too) and cpu are"
    if name in ("disk", "sequential", "balanced_low_0"):
        raise ArgumentError(f'{unsupported}, and "auto"')
    found = torch.device("cuda" if name is None else name)
    if found.type not in ("cpu", "cuda"):
        raise ArgumentError(unsupported)
    if found.type == "cuda" and found.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return found


def device_map(
    given: Name | Sequence[Name] | Mapping[str, Name], skeleton: Any, experts: Mapping[str, Any]
) -> DeviceMap:
    """`skeleton` is the model with no weights, and `experts` has its experts modules by name."""
    if isinstance(given, Mapping):
        named = {key: device(name, "device_map") for key, name in given.items()}
        for key, _ in skeleton.named_parameters():
            device_of(key, named)
        return named
    if given in ("auto", "balanced"):
        gpus = range(torch.cuda.device_count())
        devices = [torch.device("cuda", index) for index in gpus] or [device(None)]
    else:
        names = [given] if isinstance(given, Name) else given
        devices = list(dict.fromkeys(device(name, "device_map") for name in names))
    if not devices:
        raise ArgumentError("device_map: it names no device")
    return {"": devices[0]} if len(devices) == 1 else _in_runs(devices, skeleton, experts)


def device_of(name: str, devices: DeviceMap) -> torch.device:
    """By the longest key that names the module, or one around it."""
    keys = [key for key in devices if not key or f"{name}.".startswith(f"{key}.")]
    if not keys:
        raise ArgumentError(f"device_map: it gives no device for {name}")
    return devices[max(keys, key=len)]


def _in_runs(devices: list[torch.device], skeleton: Any, experts: Mapping[str, Any]) -> DeviceMap:
    """Runs of layers by each GPU's free VRAM. A layer goes to the device that its middle is due to.
    transformers would count the experts as weights that have to fit."""
    free = [torch.cuda.mem_get_info(it)[0] if it.type == "cuda" else 0 for it in devices]
    weights = [it or min(filter(None, free), default=1) for it in free]
    sizes = {name: sum(it.numel() for it in matrices(m).values()) for name, m in experts.items()}
    ends = [it / sum(weights) * sum(sizes.values()) for it in accumulate(weights[:-1])]

    placed: DeviceMap = {}
    owners: dict[int, torch.device] = {}
    given = 0
    for name, tensors in _units(skeleton, "", list(experts)):
        size = sum(it for key, it in sizes.items() if f"{key}.".startswith(f"{name}."))
        due = devices[sum(end <= given + size / 2 for end in ends)]
        # The output's weights may be the embedding's.
        placed[name] = next((owners[id(it)] for it in tensors if id(it) in owners), due)
        owners |= {id(it): placed[name] for it in tensors}
        given += size
    return placed


def _units(module: Any, prefix: str, experts: list[str]) -> Iterator[tuple[str, list[Any]]]:
    """What is not split further, in order: each layer, and all that has no experts."""
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    yield from ((prefix + name, [tensor]) for name, tensor in own)
    for short, child in module.named_children():
        name = prefix + short
        has_experts = any(it.startswith(f"{name}.") for it in experts)
        if has_experts and not isinstance(module, torch.nn.ModuleList):
            yield from _units(child, f"{name}.", experts)
        else:
            yield name, list(child.parameters())
