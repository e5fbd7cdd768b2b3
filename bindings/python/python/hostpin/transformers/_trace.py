"""Recording what the routers choose."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .. import Trace
from ._load import experts_modules, get_store


@contextmanager
def record_trace(model: Any, path: str | os.PathLike[str] | None = None) -> Iterator[Trace]:
    """Records the routing of every token that `model` reads inside the block, padding aside.

    When the block ends, even by an exception, the tokens are written to `path` in the form that
    `hostpin replay` and the `profile` setting read. Run the model from one thread meanwhile.
    """
    trace = Trace(get_store(model).model)
    modules = experts_modules(model).values()
    routes: dict[torch.nn.Module, torch.Tensor] = {}

    def after_router(module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        routes[module] = arguments[1]

    def after_step(_model: object, _arguments: object, keywords: Any, _output: object) -> None:
        tokens = torch.stack([routes.pop(module) for module in modules], 1)
        mask = keywords.get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.dim() == 2:
            tokens = tokens[mask[:, -(len(tokens) // len(mask)) :].flatten().bool()]
        for number, token in enumerate(tokens.tolist()):
            trace.append(token, same_pass=number > 0)

    if path is not None:
        # A path that cannot be written fails now, and not after an hour of generating.
        with open(path, "ab"):
            pass
    with ExitStack() as stack:
        if path is not None:
            stack.callback(trace.save, path)
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(after_router))
        stack.enter_context(model.base_model.register_forward_hook(after_step, with_kwargs=True))
        yield trace
