"""Running each decode pass of a model as one step of its store, compiled or not."""

import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from threading import RLock, local
from typing import Any

import torch
from torch import Tensor

from .. import Store


class _Current(local):
    """The step that this thread is in."""

    store: Store
    stream: torch.cuda.Stream | None

    def __init__(self) -> None:
        # Not a default in the class, which the compiler of PyTorch 2.11 takes for the value.
        self.key = ""


_current = _Current()


@dataclass(eq=False)
class Server:
    """A store, and what the layers that it serves have in common."""

    store: Store
    device: torch.device
    ring_slots: int
    width: int
    """The most experts to unpack at one time."""
    widest_batch: int
    """The most sequences whose next tokens are a step. More are served as a prompt is."""
    steps_uncompiled: bool
    may_compile: bool = True
    lock: RLock = field(default_factory=RLock)
    """So that one thread's leases or step cannot leave another without a slot."""
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    """A constant of compiled code. Otherwise a later model at the same addresses could replay a
    graph that names this store."""

    def is_in_step(self) -> bool:
        return _current.key == self.key

    def resolve(self, layer: int, ids: Tensor, after: Tensor) -> Tensor:
        """The slots of `ids`. The last call's are lost, so `after` must depend on their use."""
        slots: Tensor = _resolve(self.key, layer, ids, after)
        return slots

    def take_over(self, model: Any) -> None:
        """Makes steps of a model's decode passes. It is held weakly, so `del` frees the store."""
        weak = weakref.ref(model)
        model._call_impl = partial(self._call, weak)
        model.get_compiled_call = partial(self._compile, weak)

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        """For as long as hooks are to run, which compiled code does not see."""
        before, self.may_compile = self.may_compile, False
        try:
            yield
        finally:
            self.may_compile = before

    def _call(self, weak: Callable[[], Any], /, *arguments: Any, **keywords: Any) -> Any:
        model = weak()
        if torch.compiler.is_compiling() or not self.steps_uncompiled:
            return type(model)._call_impl(model, *arguments, **keywords)
        with self._step() if self._is_decode(arguments, keywords) else nullcontext():
            return type(model)._call_impl(model, *arguments, **keywords)

    def _compile(self, weak: Callable[[], Any], options: Any) -> Callable[..., Any]:
        model = weak()
        compiled = type(model).get_compiled_call(model, options)
        can_compile = self.store.can_capture or self.device.type == "cpu"

        def call(*arguments: Any, **keywords: Any) -> Any:
            if can_compile and self.may_compile and self._is_decode(arguments, keywords):
                with self._step():
                    return compiled(*arguments, **keywords)
            return model(*arguments, **keywords)

        return call

    def _is_decode(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        given = (*arguments[:1], keywords.get("input_ids"), keywords.get("inputs_embeds"))
        tokens = next((it for it in given if isinstance(it, Tensor) and it.ndim > 1), None)
        return tokens is not None and tokens.shape[1] == 1 and len(tokens) <= self.widest_batch

    @contextmanager
    def _step(self) -> Iterator[None]:
        if _current.key:
            yield
            return
        is_gpu = self.device.type == "cuda"
        # Whoever captures a pass makes a step of each replay.
        is_captured = is_gpu and torch.cuda.is_current_stream_capturing()
        with self.lock, nullcontext() if is_captured else self.store.step():
            try:
                _current.stream = torch.cuda.current_stream(self.device) if is_gpu else None
                _current.store, _current.key = self.store, self.key
                yield
            finally:
                vars(_current).clear()
                _current.key = ""


@torch.library.custom_op("hostpin::resolve", mutates_args=())
def _resolve(key: str, layer: int, ids: Tensor, after: Tensor) -> Tensor:
    store, stream = _current.store, _current.stream
    own = stream and torch.cuda.current_stream(stream.device)
    if stream is None or own is None or own == stream or torch.cuda.is_current_stream_capturing():
        return store.resolve(layer, ids)
    # Before it captures, PyTorch runs compiled code once on a stream of its own.
    ids, slots = ids.contiguous(), ids.new_empty(ids.shape)
    stream.wait_stream(own)
    with torch.cuda.stream(stream):
        store.resolve(layer, ids, out=slots)
    own.wait_stream(stream)
    return slots


@_resolve.register_fake
def _resolve_shapes(key: str, layer: int, ids: Tensor, after: Tensor) -> Tensor:
    return ids.new_empty(ids.shape)
