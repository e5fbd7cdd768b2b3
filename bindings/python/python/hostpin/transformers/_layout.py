"""Which parts of an expert's slot make which parameter of an experts module, and reading them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from . import _packing


class Source(NamedTuple):
    """One weight matrix of an expert, by the positions of its parts."""

    format: Literal["float", "fp8", "fp4", "fp4 blocks"]
    weight: int
    scales: int = -1
    block: _packing.Block = None

    def gather(self, bank: Sequence[Tensor], slots: Tensor, dtype: torch.dtype) -> Tensor:
        weight = bank[self.weight][slots]
        if self.format == "float":
            return weight.to(dtype)
        scales = bank[self.scales][slots]
        if scales.ndim < 3:
            scales = scales.reshape(len(slots), -1, 1)
        if self.format == "fp8":
            return _packing.from_fp8(weight, scales, self.block, dtype)
        if self.format == "fp4":
            return _packing.from_fp4(weight, scales, dtype)
        # Blocks run along a matrix's inputs, which the parameter has first.
        return _packing.from_fp4(weight.flatten(-2), scales, dtype).mT


@dataclass
class Matrix:
    """How to make a parameter for some experts, such as `gate_up_proj`, from their slots."""

    sources: list[Source]
    joined_along: int = 1
    changes: list[Callable[[Tensor], Tensor]] = field(default_factory=list)

    def gather(self, bank: Sequence[Tensor], slots: Tensor, dtype: torch.dtype) -> Tensor:
        stacks = [source.gather(bank, slots, dtype) for source in self.sources]
        stack = torch.cat(stacks, self.joined_along) if len(stacks) > 1 else stacks[0]
        for change in self.changes:
            stack = change(stack)
        return stack


@dataclass
class Layout:
    """Where the experts of one module are in the checkpoint."""

    layer: int
    experts: range
    matrices: dict[str, Matrix] = field(default_factory=dict)
    is_widened: bool = False
    """The module multiplies in float32, whatever the model's type."""

    def widen(self, dtype: torch.dtype) -> None:
        """Has the matrices rounded to the model's `dtype`, and then multiplied in float32."""
        self.is_widened = True
        for matrix in self.matrices.values():
            matrix.changes.append(lambda stack: stack.to(dtype).float())


def matrices(module: torch.nn.Module) -> dict[str, Tensor]:
    """The parameters of an experts module that the store serves. Biases are small, and stay."""
    return {name: it for name, it in module.named_parameters(recurse=False) if it.ndim == 3}
