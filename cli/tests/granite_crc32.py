"""Print the CRC-32 of a Granite MoE checkpoint's experts, using no code of hostpin's."""

import re
import sys
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import safetensors

FUSED = re.compile(r"\.layers\.(\d+)\.block_sparse_moe\.(input|output)_linear\.weight$")


def experts_crc32(folder: Path) -> int:
    """Experts in (layer, expert) order, each one's parts in the order of their names."""
    layers: dict[int, dict[str, Any]] = defaultdict(dict)
    for file in folder.glob("*.safetensors"):
        content = safetensors.deserialize(file.read_bytes())  # type: ignore[no-untyped-call]
        for name, tensor in content:
            if match := FUSED.search(name):
                layers[int(match[1])][name] = tensor
    crc = 0
    for _, tensors in sorted(layers.items()):
        parts = [tensors[name] for name in sorted(tensors)]
        experts = parts[0]["shape"][0]
        for expert in range(experts):
            for part in parts:
                stride = len(part["data"]) // experts
                crc = zlib.crc32(part["data"][expert * stride : (expert + 1) * stride], crc)
    return crc


if __name__ == "__main__":
    print(experts_crc32(Path(sys.argv[1])))
