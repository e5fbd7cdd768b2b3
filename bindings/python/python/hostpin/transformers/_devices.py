"""Which device runs which module."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any

import torch

from .. import ArgumentError, DowngradeWarning
from ._layout import matrices

Name = torch.device | str | int
DeviceMap = dict[str, torch.device]


def device(name: Name | None, argument: str = "device", gpu: int | None = None) -> torch.device:
    """By default a GPU, or else the CPU. A GPU with no number is `gpu`, or the current one."""
    if name is None and not torch.cuda.is_available():
        message = 'PyTorch sees no GPU, so RAM stands in for it. Pass device="cpu" to mean that.'
        warnings.warn(message, DowngradeWarning, stacklevel=3)
        name = "cpu"
    unsupported = ArgumentError(f"{argument}: {name} is not supported; cuda (ROCm too) and cpu are")
    try:
        found = torch.device("cuda" if name is None else name)
    except (RuntimeError, TypeError) as error:
        raise unsupported from error
    if found.type not in ("cpu", "cuda"):
        raise unsupported
    if found.type == "cuda" and (found.index or 0) >= torch.cuda.device_count():
        raise ArgumentError(f"{argument}: there is no {found}")
    if found.type == "cuda" and found.index is None:
        return torch.device("cuda", torch.cuda.current_device() if gpu is None else gpu)
    return found


def device_map(
    given: object, skeleton: Any, experts: Mapping[str, Any], gpu: int | None = None
) -> DeviceMap:
    """`skeleton` is the model with no weights, and `experts` has its experts modules by name."""
    if isinstance(given, Mapping):
        return _disjoint(
            {key: device(it, "device_map", gpu) for key, it in given.items()}, skeleton
        )
    if given in ("auto", "balanced"):
        gpus = range(torch.cuda.device_count())
        devices = [torch.device("cuda", index) for index in gpus] or [device(None)]
    else:
        names: Any = given if isinstance(given, list | tuple | range) else [given]
        devices = list(dict.fromkeys(device(name, "device_map", gpu) for name in names))
    if not devices:
        raise ArgumentError("device_map: it names no device")
    return {"": devices[0]} if len(devices) == 1 else _in_runs(devices, skeleton, experts)


def _disjoint(named: DeviceMap, skeleton: Any) -> DeviceMap:
    """With no key inside another, where accelerate would send a module's inputs to the outer one's
    device."""

    def is_split(_parent: object, name: str) -> bool:
        return any(str(key).startswith(f"{name}.") for key in named)

    units = dict(_units(skeleton, "", is_split))
    for key in named:
        if key and not any(f"{name}.".startswith(f"{key}.") for name in units):
            raise ArgumentError(f"device_map: the model has no {key!r}")
    # What has no weights needs no device.
    has_key = [name for name in units if units[name] or name in named or "" in named]
    placed = {name: device_of(name, named) for name in has_key}
    return placed if len(devices := set(placed.values())) > 1 else {"": devices.pop()}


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

    def is_split(parent: object, name: str) -> bool:
        """A layer stays whole, and so does all that has no experts."""
        has_experts = any(it.startswith(f"{name}.") for it in experts)
        return has_experts and not isinstance(parent, torch.nn.ModuleList)

    placed: DeviceMap = {}
    owners: dict[int, torch.device] = {}
    given = 0
    for name, tensors in _units(skeleton, "", is_split):
        size = sum(it for key, it in sizes.items() if f"{key}.".startswith(f"{name}."))
        due = devices[sum(end <= given + size / 2 for end in ends)]
        # The output's weights may be the embedding's.
        placed[name] = next((owners[id(it)] for it in tensors if id(it) in owners), due)
        owners |= {id(it): placed[name] for it in tensors}
        given += size
    return placed


def _units(
    module: Any, prefix: str, is_split: Callable[[object, str], bool]
) -> Iterator[tuple[str, list[Any]]]:
    """What is not split further, in order, each with its weights."""
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    yield from ((prefix + name, [tensor]) for name, tensor in own)
    for short, child in module.named_children():
        if is_split(module, name := prefix + short):
            yield from _units(child, f"{name}.", is_split)
        else:
            yield name, list(child.parameters())
