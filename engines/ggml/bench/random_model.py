"""Writes a GGUF model of Qwen3-30B-A3B's shape, in Q4_K_M's types, with random weights.

It speaks nonsense, but llama.cpp moves and multiplies its bytes as it does the real model's. Each
byte of a prompt is one token. Some experts are routed to much more than others, as in a real model,
but one token's routing says nothing of the next one's. 48 layers take 17 GiB.
"""

import argparse
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

WIDTH, EXPERT_WIDTH, EXPERTS, ROUTED = 2048, 768, 128, 8
HEADS, KV_HEADS, HEAD_WIDTH, WORDS = 32, 4, 128, 32_000
ALIGNMENT = 32
BLOCK_WEIGHTS = 256

# ggml's numbers for tensor types, and the blocks of the two quantised ones.
F32, Q4_K, Q6_K = 0, 12, 14
BLOCKS = {
    Q4_K: np.dtype([("d", "<f2"), ("dmin", "<f2"), ("scales", "u1", 12), ("quants", "u1", 128)]),
    Q6_K: np.dtype([("quants", "u1", 192), ("scales", "i1", 16), ("d", "<f2")]),
}

Value = str | int | float | list[str] | list[int] | list[float]


@dataclass(frozen=True)
class Tensor:
    name: str
    type: int
    shape: tuple[int, ...]
    """The innermost dimension comes first."""

    @property
    def size(self) -> int:
        weights = math.prod(self.shape)
        if self.type == F32:
            return 4 * weights
        return weights // BLOCK_WEIGHTS * BLOCKS[self.type].itemsize


def tensors(layers: int) -> Iterator[Tensor]:
    """In the order in which llama.cpp's converter writes them."""
    yield Tensor("output", Q6_K, (WIDTH, WORDS))
    yield Tensor("output_norm", F32, (WIDTH,))
    yield Tensor("token_embd", Q4_K, (WIDTH, WORDS))
    for layer in range(layers):
        at = f"blk.{layer}."
        yield Tensor(at + "attn_k", Q4_K, (WIDTH, KV_HEADS * HEAD_WIDTH))
        yield Tensor(at + "attn_k_norm", F32, (HEAD_WIDTH,))
        yield Tensor(at + "attn_norm", F32, (WIDTH,))
        yield Tensor(at + "attn_output", Q4_K, (HEADS * HEAD_WIDTH, WIDTH))
        yield Tensor(at + "attn_q", Q4_K, (WIDTH, HEADS * HEAD_WIDTH))
        yield Tensor(at + "attn_q_norm", F32, (HEAD_WIDTH,))
        yield Tensor(at + "attn_v", Q6_K, (WIDTH, KV_HEADS * HEAD_WIDTH))
        yield Tensor(at + "ffn_down_exps", (Q4_K, Q6_K)[layer % 2], (EXPERT_WIDTH, WIDTH, EXPERTS))
        yield Tensor(at + "ffn_gate_exps", Q4_K, (WIDTH, EXPERT_WIDTH, EXPERTS))
        yield Tensor(at + "ffn_gate_inp", F32, (WIDTH, EXPERTS))
        yield Tensor(at + "ffn_norm", F32, (WIDTH,))
        yield Tensor(at + "ffn_up_exps", Q4_K, (WIDTH, EXPERT_WIDTH, EXPERTS))


def metadata(layers: int) -> dict[str, Value]:
    special = ["<unk>", "<s>", "</s>"]
    single_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    plain = [f"\u2581{number}th" for number in range(WORDS - len(special) - 256)]
    normal, unknown, control, byte = 1, 2, 3, 6
    kinds = [unknown, control, control] + [byte] * 256 + [normal] * len(plain)
    return {
        "general.architecture": "qwen3moe",
        "qwen3moe.block_count": layers,
        "qwen3moe.context_length": 32_768,
        "qwen3moe.embedding_length": WIDTH,
        "qwen3moe.feed_forward_length": 3 * WIDTH,
        "qwen3moe.expert_count": EXPERTS,
        "qwen3moe.expert_used_count": ROUTED,
        "qwen3moe.expert_feed_forward_length": EXPERT_WIDTH,
        "qwen3moe.attention.head_count": HEADS,
        "qwen3moe.attention.head_count_kv": KV_HEADS,
        "qwen3moe.attention.key_length": HEAD_WIDTH,
        "qwen3moe.attention.value_length": HEAD_WIDTH,
        "qwen3moe.attention.layer_norm_rms_epsilon": 1e-6,
        "qwen3moe.rope.freq_base": 1e6,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": special + single_bytes + plain,
        "tokenizer.ggml.scores": [0.0] * WORDS,
        "tokenizer.ggml.token_type": kinds,
    }


def string(text: str) -> bytes:
    encoded = text.encode()
    return len(encoded).to_bytes(8, "little") + encoded


def encode(value: Value, signed: bool = False) -> tuple[int, bytes]:
    """GGUF's number for the value's type, and its bytes. Integers in a list are signed."""
    match value:
        case str():
            return 8, string(value)
        case int():
            return 5 if signed else 4, struct.pack("<i", value)
        case float():
            return 6, struct.pack("<f", value)
        case list():
            items = [encode(item, signed=True) for item in value]
            return 9, struct.pack("<IQ", items[0][0], len(items)) + b"".join(it for _, it in items)


def write_header(file: BinaryIO, keys: dict[str, Value], listed: list[Tensor]) -> None:
    file.write(struct.pack("<4sIQQ", b"GGUF", 3, len(listed), len(keys)))
    for key, value in keys.items():
        kind, encoded = encode(value)
        file.write(string(key) + struct.pack("<I", kind) + encoded)
    offset = 0
    for tensor in listed:
        file.write(string(f"{tensor.name}.weight") + struct.pack("<I", len(tensor.shape)))
        file.write(
            np.array(tensor.shape, "<u8").tobytes() + struct.pack("<IQ", tensor.type, offset)
        )
        offset += tensor.size
    file.write(bytes(-file.tell() % ALIGNMENT))


class Weights:
    """Random weights with a mean of zero. Each tensor is a window of one long run of blocks."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        run = 2 * WIDTH * EXPERT_WIDTH * EXPERTS // BLOCK_WEIGHTS
        self.runs = {kind: self.blocks(kind, run, step=0.002) for kind in BLOCKS}

    def blocks(self, kind: int, count: int, step: float) -> NDArray[np.void]:
        """Blocks whose weights lie within eight steps of zero."""
        blocks = np.frombuffer(
            bytearray(self.random.bytes(count * BLOCKS[kind].itemsize)), BLOCKS[kind]
        )
        if kind == Q4_K:
            # All eight scales and all eight minimums are 1, in their packing of six bits.
            blocks["scales"] = [1] * 8 + [0x11] * 4
            blocks["d"], blocks["dmin"] = step, 7.5 * step
        else:
            blocks["scales"], blocks["d"] = 1, step / 4
        return blocks

    def of(self, tensor: Tensor) -> NDArray[np.generic]:
        if tensor.name.endswith("ffn_gate_inp"):
            popularity = self.random.lognormal(sigma=0.8, size=(EXPERTS, 1))
            return (popularity * self.random.normal(scale=0.01, size=(EXPERTS, WIDTH))).astype(
                "<f4"
            )
        if tensor.type == F32:
            return np.ones(tensor.shape, "<f4")
        count = math.prod(tensor.shape) // BLOCK_WEIGHTS
        if tensor.name == "token_embd":
            # Unless these outweigh what the layers add, all tokens are routed alike.
            return self.blocks(tensor.type, count, step=0.5)
        run = self.runs[tensor.type]
        start = int(self.random.integers(len(run) - count))
        return run[start : start + count]


def write(path: Path, layers: int = 48) -> None:
    listed, weights = list(tensors(layers)), Weights(seed=1)
    with path.open("xb") as file:
        write_header(file, metadata(layers), listed)
        for tensor in listed:
            weights.of(tensor).tofile(file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the file to create")
    parser.add_argument("--layers", type=int, default=48)
    arguments = parser.parse_args()
    write(arguments.path, arguments.layers)
