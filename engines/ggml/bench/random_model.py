"""Writes a GGUF model of a real one's shape and types, with random weights.

It speaks nonsense, but llama.cpp moves and multiplies its bytes as it does the real model's. Each
byte of a prompt is one token. Some experts are routed to much more than others, as in a real model,
but one token's routing says nothing of the next one's.

| Shape of | Layers | Experts | Attention | Size |
|---|---|---|---|---|
| Qwen3-30B-A3B in Q4_K_M | 48 | 128 | full | 17 GiB |
| Qwen3.5-35B-A3B in mixed types (`hybrid`) | 40 | 256 | linear in three layers of four | 20 GiB |
"""

import argparse
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

WIDTH, ROUTED, WORDS = 2048, 8, 32_000
# Of linear attention: the width of a head, and the heads of keys and of values.
STATE, KEY_HEADS, VALUE_HEADS = 128, 16, 32
ALIGNMENT = 32
BLOCK_WEIGHTS = 256

# ggml's numbers for tensor types, and the blocks of the quantised ones.
F32, Q4_K, Q5_K, Q6_K = 0, 12, 13, 14
BLOCKS = {
    Q4_K: np.dtype([("d", "<f2"), ("dmin", "<f2"), ("scales", "u1", 12), ("quants", "u1", 128)]),
    Q5_K: np.dtype([("d", "<f2"), ("dmin", "<f2"), ("scales", "u1", 12), ("quants", "u1", 160)]),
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


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    experts: int
    expert_width: int
    heads: int
    kv_heads: int
    head_width: int
    expert_types: tuple[tuple[int, int], ...]
    """The types of gate and up, and of down, for one layer after another."""


PLAIN = Shape("qwen3moe", 48, 128, 768, 32, 4, 128, ((Q4_K, Q4_K), (Q4_K, Q6_K)))
HYBRID = Shape(
    "qwen35moe", 40, 256, 512, 16, 2, 256, ((Q4_K, Q5_K), (Q4_K, Q4_K), (Q4_K, Q6_K), (Q5_K, Q6_K))
)


def attention(at: str, shape: Shape, is_gated: bool) -> Iterator[Tensor]:
    queries, keys = shape.heads * shape.head_width, shape.kv_heads * shape.head_width
    yield Tensor(at + "attn_k.weight", Q4_K, (WIDTH, keys))
    yield Tensor(at + "attn_k_norm.weight", F32, (shape.head_width,))
    yield Tensor(at + "attn_output.weight", Q4_K, (queries, WIDTH))
    yield Tensor(at + "attn_q.weight", Q4_K, (WIDTH, queries * (2 if is_gated else 1)))
    yield Tensor(at + "attn_q_norm.weight", F32, (shape.head_width,))
    yield Tensor(at + "attn_v.weight", Q6_K, (WIDTH, keys))


def linear_attention(at: str) -> Iterator[Tensor]:
    values = STATE * VALUE_HEADS
    channels = 2 * STATE * KEY_HEADS + values
    yield Tensor(at + "attn_gate.weight", Q4_K, (WIDTH, values))
    yield Tensor(at + "attn_qkv.weight", Q5_K, (WIDTH, channels))
    yield Tensor(at + "ssm_a", F32, (VALUE_HEADS,))
    yield Tensor(at + "ssm_alpha.weight", Q4_K, (WIDTH, VALUE_HEADS))
    yield Tensor(at + "ssm_beta.weight", Q4_K, (WIDTH, VALUE_HEADS))
    yield Tensor(at + "ssm_conv1d.weight", F32, (4, channels))
    yield Tensor(at + "ssm_dt.bias", F32, (VALUE_HEADS,))
    yield Tensor(at + "ssm_norm.weight", F32, (STATE,))
    yield Tensor(at + "ssm_out.weight", Q4_K, (values, WIDTH))


def tensors(shape: Shape) -> Iterator[Tensor]:
    is_hybrid = shape.architecture == HYBRID.architecture
    inner, experts = shape.expert_width, shape.experts
    yield Tensor("output.weight", Q6_K, (WIDTH, WORDS))
    yield Tensor("output_norm.weight", F32, (WIDTH,))
    yield Tensor("token_embd.weight", Q4_K, (WIDTH, WORDS))
    for layer in range(shape.layers):
        at = f"blk.{layer}."
        up, down = shape.expert_types[layer % len(shape.expert_types)]
        is_linear = is_hybrid and layer % 4 < 3
        yield Tensor(at + "attn_norm.weight", F32, (WIDTH,))
        yield from linear_attention(at) if is_linear else attention(at, shape, is_hybrid)
        yield Tensor(at + "ffn_down_exps.weight", down, (inner, WIDTH, experts))
        yield Tensor(at + "ffn_gate_exps.weight", up, (WIDTH, inner, experts))
        yield Tensor(at + "ffn_gate_inp.weight", F32, (WIDTH, experts))
        yield Tensor(at + "ffn_up_exps.weight", up, (WIDTH, inner, experts))
        if not is_hybrid:
            yield Tensor(at + "ffn_norm.weight", F32, (WIDTH,))
            continue
        yield Tensor(at + "ffn_down_shexp.weight", Q6_K, (inner, WIDTH))
        yield Tensor(at + "ffn_gate_inp_shexp.weight", F32, (WIDTH,))
        yield Tensor(at + "ffn_gate_shexp.weight", Q6_K, (WIDTH, inner))
        yield Tensor(at + "ffn_up_shexp.weight", Q6_K, (WIDTH, inner))
        yield Tensor(at + "post_attention_norm.weight", F32, (WIDTH,))


def metadata(shape: Shape) -> dict[str, Value]:
    special = ["<unk>", "<s>", "</s>"]
    single_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    plain = [f"\u2581{number}th" for number in range(WORDS - len(special) - 256)]
    normal, unknown, control, byte = 1, 2, 3, 6
    kinds = [unknown, control, control] + [byte] * 256 + [normal] * len(plain)
    sizes: dict[str, Value] = {
        "block_count": shape.layers,
        "context_length": 32_768,
        "embedding_length": WIDTH,
        "feed_forward_length": 3 * WIDTH,
        "expert_count": shape.experts,
        "expert_used_count": ROUTED,
        "expert_feed_forward_length": shape.expert_width,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_width,
        "attention.value_length": shape.head_width,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }
    if shape.architecture == HYBRID.architecture:
        sizes |= {
            "expert_shared_feed_forward_length": shape.expert_width,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": 4,
            "ssm.inner_size": STATE * VALUE_HEADS,
            "ssm.state_size": STATE,
            "ssm.time_step_rank": VALUE_HEADS,
            "ssm.group_count": KEY_HEADS,
        }
    return {
        "general.architecture": shape.architecture,
        **{f"{shape.architecture}.{key}": value for key, value in sizes.items()},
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
        file.write(string(tensor.name) + struct.pack("<I", len(tensor.shape)))
        file.write(
            np.array(tensor.shape, "<u8").tobytes() + struct.pack("<IQ", tensor.type, offset)
        )
        offset += tensor.size
    file.write(bytes(-file.tell() % ALIGNMENT))


class Weights:
    """Random weights with a mean of zero. Each tensor is a window of one long run of blocks."""

    def __init__(self, shape: Shape) -> None:
        self.random = np.random.default_rng(1)
        run = 2 * WIDTH * shape.expert_width * shape.experts // BLOCK_WEIGHTS
        self.runs = {kind: self.blocks(kind, run, step=0.002) for kind in BLOCKS}

    def blocks(self, kind: int, count: int, step: float) -> NDArray[np.void]:
        """Blocks whose weights lie within eight steps of zero."""
        blocks = np.frombuffer(
            bytearray(self.random.bytes(count * BLOCKS[kind].itemsize)), BLOCKS[kind]
        )
        if kind in (Q4_K, Q5_K):
            # All eight scales and all eight minimums are 1, in their packing of six bits.
            blocks["scales"] = [1] * 8 + [0x11] * 4
            levels = 16 if kind == Q4_K else 32
            blocks["d"], blocks["dmin"] = step * 16 / levels, step * 8 * (levels - 1) / levels
        else:
            blocks["scales"], blocks["d"] = 1, step / 4
        return blocks

    def of(self, tensor: Tensor) -> NDArray[np.generic]:
        if tensor.name.endswith("ffn_gate_inp.weight"):
            popularity = self.random.lognormal(sigma=0.8, size=(tensor.shape[1], 1))
            router = popularity * self.random.normal(scale=0.01, size=tensor.shape[::-1])
            return router.astype("<f4")
        if tensor.type == F32:
            # A negative rate makes linear attention forget.
            return np.full(tensor.shape, -1 if tensor.name.endswith("ssm_a") else 1, "<f4")
        count = math.prod(tensor.shape) // BLOCK_WEIGHTS
        if tensor.name == "token_embd.weight":
            # Unless these outweigh what the layers add, all tokens are routed alike.
            return self.blocks(tensor.type, count, step=0.5)
        run = self.runs[tensor.type]
        start = int(self.random.integers(len(run) - count))
        return run[start : start + count]


def write(path: Path, shape: Shape) -> None:
    listed, weights = list(tensors(shape)), Weights(shape)
    with path.open("xb") as file:
        write_header(file, metadata(shape), listed)
        for tensor in listed:
            weights.of(tensor).tofile(file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Writes a GGUF model with random weights.")
    parser.add_argument("path", type=Path, help="the file to create")
    parser.add_argument("--hybrid", action="store_true")
    parser.add_argument("--layers", type=int)
    given = parser.parse_args()
    chosen = HYBRID if given.hybrid else PLAIN
    write(given.path, replace(chosen, layers=given.layers or chosen.layers))
