"""Finding a checkpoint, and checking its experts against the model that will use them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from .. import FileError, FormatError, Model
from ._experts import Positions

# In transformers' order of preference.
ENTRIES = ("model.safetensors", "model.safetensors.index.json")
FLOATS = ("BF16", "F16", "F32", "F64")
ROLES = {
    "gate_proj": "gate",
    "w1": "gate",
    "up_proj": "up",
    "w3": "up",
    "gate_up_proj": "gate_up",
    "input_linear": "gate_up",
    "down_proj": "down",
    "w2": "down",
    "output_linear": "down",
}


def locate(name_or_path: str, hub_options: Mapping[str, Any]) -> Path:
    """The file from which transformers would load, downloaded if need be."""
    folder = name_or_path
    if not os.path.isdir(folder):
        patterns = ["*.json", "model*.safetensors"]
        folder = snapshot_download(name_or_path, allow_patterns=patterns, **hub_options)
    for entry in ENTRIES:
        if Path(folder, entry).is_file():
            return Path(folder, entry)
    raise FileError(f"{name_or_path}: there is no {' or '.join(ENTRIES)} in it")


def positions(model: Model, layer: int, count: int, hidden: int, inner: int) -> Positions:
    """Where the matrices are among the parts of each of a layer's `count` experts."""
    folder = model.files[0].parent
    found = model.layers.get(layer, [])
    if found != list(range(count)):
        raise FormatError(
            f"{folder}: layer {layer} has {len(found)} experts, "
            f"but the configuration numbers them from 0 to {count - 1}"
        )
    shapes = {
        "gate": [inner, hidden],
        "up": [inner, hidden],
        "gate_up": [2 * inner, hidden],
        "down": [hidden, inner],
    }

    def role(part: Mapping[str, Any]) -> str:
        name, dtype, shape = part["name"], part["dtype"], part["shape"]
        role = ROLES.get(name.removesuffix(".weight").rpartition(".")[2])
        if role is None or dtype not in FLOATS:
            raise FormatError(f"{folder}: {name} ({dtype}) is not an unquantised weight matrix")
        if shape != shapes[role]:
            raise FormatError(
                f"{folder}: an expert of {name} has the shape {shape}, "
                f"but the configuration gives {shapes[role]}"
            )
        return role

    first = [role(part) for part in model.parts(layer, 0)]
    for expert in found:
        roles = [role(part) for part in model.parts(layer, expert)]
        if roles != first or sorted(roles) not in (["down", "gate", "up"], ["down", "gate_up"]):
            raise FormatError(
                f"{folder}: expert {expert} of layer {layer} has the matrices {', '.join(roles)}; "
                "all need gate, up and down, in the same form"
            )
    gate_up = [first.index(role) for role in ("gate_up", "gate", "up") if role in first]
    return Positions(gate_up, first.index("down"))
