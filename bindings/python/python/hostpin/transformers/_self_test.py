"""Checking at each load that hostpin computes what every experts module's own forward computes.

Both run a few tokens on the module's device, with its real biases, norms and settings. The matrices
are random stand-ins in the memory of one, so the check reads no expert, whether packed or not, and
needs no store. It runs in float32, where rounding cannot hide a small difference.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.func import functional_call

from .. import FormatError
from . import _arithmetic, _hollow
from ._experts import substituted
from ._layout import Layout, matrices

# The sizes of the prompt's tokens. Small ones show an added term, and large ones show a clamp.
PROMPT_SCALES = (1 / 32, 1, 8, 100)
STEP_SCALE = 8
# The prompt uses as many of a module's experts as take this much, and at least one token's routes.
PROMPT_EXPERT_BYTES = 32 << 20
# The values from the start of one expert's stand-in to the next. It keeps them aligned for cuBLAS.
EXPERT_STRIDE = 64
# A token's relative error may be this much, or so many times that of a matrix product.
MIN_TOLERANCE, PRODUCT_ERRORS = 1e-4, 30

Stacks = Mapping[str, Tensor]
Tokens = tuple[Tensor, Tensor, Tensor]
"""The arguments of an experts module: hidden states, routes and routing weights."""


@torch.no_grad()
def check(model: Any, layouts: Mapping[Any, Layout]) -> None:
    """Refuses the model if any of its experts modules differs."""
    testers: dict[torch.device, Tester] = {}
    for name, module in model.named_modules():
        if module not in layouts:
            continue
        device = next(iter(matrices(module).values())).device
        refusal = (
            f"the architecture {model.config.model_type} is not supported: "
            f"hostpin does not compute what {name} ({type(module).__name__}) does"
        )
        with torch.autocast(device.type, enabled=False):
            if device not in testers:
                testers[device] = Tester(device)
            try:
                difference = testers[device].difference(module, len(layouts[module].experts))
            except (torch.OutOfMemoryError, torch.AcceleratorError):
                raise
            except Exception as error:
                raise FormatError(f"{refusal}: comparing them raised {error!r}") from error
        if difference:
            raise FormatError(f"{refusal}: their outputs differ by {difference:.2%}")


class Tester:
    """Compares the modules on one device. It leaves PyTorch's default generator alone."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator = torch.Generator(device).manual_seed(0)
        self.values = self._normal(0)
        # The program may have allowed float32 products in TF32 or bfloat16.
        left, right = self._normal(64, 256), self._normal(256, 256)
        error = _relative_errors(left @ right, left.double() @ right.double()).max().item()
        self.tolerance = max(MIN_TOLERANCE, PRODUCT_ERRORS * error)

    def difference(self, module: Any, experts: int) -> float:
        """The largest relative error of a token, or zero if rounding explains it."""
        hollow = matrices(module)
        width = hollow["down_proj"].shape[2 if module.is_transposed else 1]
        stacks = self._stand_ins(hollow, experts, width)
        top_k = _top_k(module, experts)
        affordable = PROMPT_EXPERT_BYTES // sum(it[0].nbytes for it in stacks.values())
        used = min(experts, max(top_k, affordable))
        prompt = self._tokens(PROMPT_SCALES, width, experts, used, top_k)
        step = self._tokens([STEP_SCALE], width, experts, top_k, top_k)

        errors = []
        for tokens, forward in ((prompt, _as_prompt), (step, _as_step)):
            ours = _run(module, partial(forward, stacks), {}, tokens)
            errors.append(_relative_errors(ours, _own_forward(module, stacks, tokens)))
        error = torch.cat(errors).max().item()
        # A forward may round to the model's own type on its way.
        rounding = torch.finfo(hollow["down_proj"].dtype).eps / 2
        return error if error > max(self.tolerance, rounding) else 0

    def _stand_ins(self, hollow: Stacks, experts: int, width: int) -> Stacks:
        """Parameters of the full shape. Their experts overlap in memory, and all are different."""
        count = max(it.shape[1:].numel() for it in hollow.values()) + experts * EXPERT_STRIDE
        if len(self.values) < count:
            self.values = self._normal(count).mul_(width**-0.5)
        return {
            name: self.values.as_strided((experts, *it.shape[1:]), (EXPERT_STRIDE, it.shape[2], 1))
            for name, it in hollow.items()
        }

    def _tokens(
        self, scales: Iterable[float], width: int, experts: int, used: int, top_k: int
    ) -> Tokens:
        """For each scale, enough tokens to reach `used` experts, which are picked at random."""
        picked = torch.randperm(experts, generator=self.generator, device=self.device)[:used]
        per_scale = -(-used // top_k)
        hidden = torch.cat([self._normal(per_scale, width) * scale for scale in scales])
        turns = torch.arange(len(hidden) * top_k, device=self.device)
        routes = picked[turns % used].view(-1, top_k)
        # The weights add up to no fixed sum, so a forward that normalises them shows.
        weights = self._normal(*routes.shape).sub(1).exp()
        return hidden, routes, weights

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device=self.device)


def _top_k(module: Any, experts: int) -> int:
    """The routes of a token, in case the forward counts on the configuration's number."""
    configured = getattr(module.config, "num_experts_per_tok", None)
    return min(experts, configured if isinstance(configured, int) and configured > 0 else 2)


def _as_prompt(
    stacks: Stacks, module: Any, hidden: Tensor, routes: Tensor, weights: Tensor
) -> Tensor:
    """A prompt's arithmetic, on one expert at a time so that no matrix is copied."""
    experts = routes.flatten()
    rows = hidden.new_empty(len(experts), hidden.shape[1])
    for expert in set(experts.tolist()):
        (run,) = torch.where(experts == expert)
        part = {name: it[expert : expert + 1] for name, it in stacks.items()}
        inputs = hidden[run // routes.shape[1]]
        rows[run] = _arithmetic.grouped(module, part, inputs, experts[run], [len(run)])
    return _arithmetic.weighted(rows, weights).sum(1)


def _as_step(
    stacks: Stacks, module: Any, hidden: Tensor, routes: Tensor, weights: Tensor
) -> Tensor:
    """A decode step's arithmetic, on one route at a time so that no matrix is copied."""
    output = torch.zeros_like(hidden)
    for token, rank in product(*map(range, routes.shape)):
        route = slice(token, token + 1), slice(rank, rank + 1)
        part = {name: OneExpert(it[int(routes[route])]) for name, it in stacks.items()}
        arguments = hidden[token : token + 1], routes[route], weights[route]
        output[token] += _arithmetic.batched(module, part, *arguments)[0]
    return output


@dataclass
class OneExpert:
    """A stack of one matrix, which indexing does not copy."""

    matrix: Tensor

    def __getitem__(self, positions: Tensor) -> Tensor:
        return self.matrix.expand(len(positions), -1, -1)


class EagerConfig:
    """A configuration that selects the module's own forward. The real one is shared."""

    _experts_implementation = "eager"

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def _own_forward(module: Any, stacks: Stacks, tokens: Tokens) -> Tensor:
    def unreachable(*_arguments: object) -> NoReturn:
        raise RuntimeError("this version of transformers did not run the module's own forward")

    config, module.config = module.config, EagerConfig(module.config)
    try:
        with _hollow.unguarded(module):
            return _run(module, unreachable, stacks, tokens)
    finally:
        module.config = config


def _run(module: Any, forward: Callable[..., Tensor], stacks: Stacks, tokens: Tokens) -> Tensor:
    """Calls `module` with `forward` as hostpin's implementation, `stacks` as its matrices, and its
    other tensors in float32. It gets copies, since it may change its arguments and buffers."""
    hollow = matrices(module)
    copies = {
        name: it.to(torch.float32 if it.is_floating_point() else it.dtype, copy=True)
        for name, it in (*module.named_parameters(), *module.named_buffers())
        if name not in hollow
    }
    with substituted([module], forward):
        arguments = tuple(it.clone() for it in tokens)
        output: Tensor = functional_call(module, {**copies, **stacks}, arguments)
    return output


def _relative_errors(found: Tensor, wanted: Tensor) -> Tensor:
    """For each row. Values that overflowed in the same way count as equal."""
    if found.shape != wanted.shape:
        raise ValueError(f"the outputs have the shapes {list(found.shape)}, {list(wanted.shape)}")
    found, wanted = (it.float().nan_to_num().double() for it in (found, wanted))
    distances = (found - wanted).norm(dim=1)
    errors: Tensor = distances / wanted.norm(dim=1).clamp(min=torch.finfo(torch.float32).tiny)
    return errors
