"""Unpacking block-scaled FP8 and FP4, to the values that transformers' dequantisation gives."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

Block = tuple[int, int] | None
"""The rows and columns that share a scale, if the configuration says."""


def from_fp8(packed: Tensor, scales: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    """Matrices of E4M3 values, given as bytes, times their scales."""
    if torch.compiler.is_compiling():
        # Triton has no E4M3 before the Ada generation.
        values = _widen(packed, exponent=4, mantissa=3).to(dtype)
    else:
        values = packed.view(torch.float8_e4m3fn).to(dtype)
    return scaled(values, scales, block)


def from_fp4(packed: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Matrices of E2M1 values, two to a byte with the low half first, times their scales."""
    if torch.compiler.is_compiling():
        values = _pairs(packed).to(dtype)
    else:
        # Uncompiled, each operator is a pass over memory, so one lookup gives both values.
        narrow = dtype if dtype.itemsize == 2 else torch.bfloat16
        pairs = _table(packed.device, narrow).index_select(0, packed.flatten().int())
        values = pairs.view(narrow).view(*packed.shape[:-1], -1).to(dtype)
    return scaled(values, scales, None)


def _widen(codes: Tensor, exponent: int, mantissa: int) -> Tensor:
    """Moves a small float's fields into those of a float16, and makes up for the other bias."""
    codes, bits = codes.to(torch.int16), exponent + mantissa
    magnitude = (codes & (1 << bits) - 1) << 10 - mantissa
    sign = (codes >> bits) << 15
    return (sign | magnitude).view(torch.float16) * float(1 << 16 - (1 << exponent - 1))


def _pairs(packed: Tensor) -> Tensor:
    shifts = torch.arange(0, 8, 4, dtype=torch.uint8, device=packed.device)
    return _widen((packed.unsqueeze(-1) >> shifts & 15).flatten(-2), exponent=2, mantissa=1)


@cache
def _table(device: torch.device, dtype: torch.dtype) -> Tensor:
    return _pairs(torch.arange(256, device=device).byte()).to(dtype).view(torch.int32)


def scaled(values: Tensor, scales: Tensor, block: Block) -> Tensor:
    """Multiplies in float32 and rounds once, with no copy of `values` in float32."""
    if scales.dtype == torch.uint8:
        scales = (scales.float() - 127).exp2()
    height, width = values.shape[-2:]
    rows, columns = block_of(values.shape, scales.shape, block)
    scales = scales.float().repeat_interleave(rows, -2)[..., :height, :]
    if width % columns:
        scales, columns = scales.repeat_interleave(columns, -1)[..., :width], 1
    blocks: Tensor = values.unflatten(-1, (-1, columns))
    return blocks.mul_(scales.unsqueeze(-1)).flatten(-2)


def block_of(matrix: Sequence[int], scales: Sequence[int], block: Block) -> tuple[int, int]:
    """The last block of a row or a column may be short, as in DeepSeek's attention. So scales
    that are not for the declared block, a row or the whole matrix could belong to any rows."""
    height, width, rows, columns = *matrix[-2:], *scales[-2:]
    if block and (rows, columns) == (-(-height // block[0]), -(-width // block[1])):
        return block
    if block and (rows, columns) not in ((1, 1), (height, 1)):
        raise ValueError(
            f"{[rows, columns]} scales do not divide a matrix of {[height, width]} "
            f"into blocks of {list(block)}"
        )
    if not rows * columns or height % rows or width % columns:
        raise ValueError(f"{[rows, columns]} scales do not divide a matrix of {[height, width]}")
    return height // rows, width // columns
