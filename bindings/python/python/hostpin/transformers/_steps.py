"""Running each decode pass of a model as one step of each of its stores, compiled or not."""

import gc
import traceback
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from threading import RLock, local
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils._triton import has_triton

from .. import DowngradeWarning, LayerStream, Store, StoreGroup, _imports
from ._ranks import Ranks

# The attribute of a served model that gives a context manager for its `generate` to run in.
AROUND_GENERATE = "_hostpin_around_generate"


class _Current(local):
    """The step that this thread is in, and the `generate`, by their servers' keys."""

    places: list[tuple[Store, torch.cuda.Stream | None]]

    def __init__(self) -> None:
        # Not a default in the class, which the compiler of PyTorch 2.11 takes for the value.
        self.key = self.generating = ""


_current = _Current()
_stores = weakref.WeakSet[Store]()


def free_deleted_stores() -> None:
    """accelerate's hooks, and what compiling leaves, keep a deleted model's store until a
    collection. That takes a third of a second, so it is spared where no store is left."""
    if _stores:
        gc.collect()


@dataclass(eq=False)
class Server:
    """A store on each device, and what the layers that they serve have in common."""

    group: StoreGroup
    stores: list[Store]
    devices: list[torch.device]
    ranks: Ranks | None
    is_spread: bool
    """The model runs on several devices, not all of which may have experts."""
    ring_slots: int
    width: int
    """The most experts to unpack at one time, if all of them may miss."""
    prompt_width: int
    """The same if the misses among them fit the ring."""
    most_routes: int
    """In a layer of a step. The next tokens of a larger batch are served as a prompt is."""
    steps_uncompiled: bool
    follows_free_vram: bool
    long_prompt: int | None
    """The tokens from which a pass takes whole layers, if the stores can bring those."""
    layer_streams: dict[int, LayerStream] = field(default_factory=dict)
    """During such a pass, by the position of their stores."""
    reads_files: bool = False
    may_overlap: bool = False
    """No step can fail, so `generate` may go on to prepare the next one before it has ended."""
    may_compile: bool = True
    routes_per_token: int = 1
    """As the last prompt showed."""
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    """A constant of compiled code. Otherwise a later model at the same addresses could replay a
    graph that names this store."""
    _is_surveyed: bool = False
    """`reads_files` and `may_overlap` were set after the last prompt."""
    _lock: RLock = field(default_factory=RLock)
    _unfinished: ExitStack = field(default_factory=ExitStack)

    def __post_init__(self) -> None:
        self._survey()
        _stores.update(self.stores)
        weak = weakref.ref(self)
        for store in self.stores:
            store.take_turns(lambda: server.turn() if (server := weak()) else nullcontext())

    def is_in_step(self) -> bool:
        return _current.key == self.key

    def resolve(self, position: int, layer: int, ids: Tensor, after: Tensor) -> Tensor:
        """The slots of `ids`. The last call's are lost, so `after` must depend on their use."""
        slots: Tensor = _resolve(self.key, position, layer, ids, after)
        return slots

    @contextmanager
    def turn(self) -> Iterator[None]:
        """So that no step, and no other thread's lease, leaves the caller without a slot."""
        with self._lock:
            self._unfinished.close()
            yield

    def take_over(self, model: Any) -> None:
        """Makes steps of a model's decode passes. It is held weakly, so that `del` can free it."""
        weak = weakref.ref(model)

        def whole(*arguments: Any, **keywords: Any) -> Any:
            return weak()(*arguments, **keywords)  # type: ignore[misc]

        # PyTorch keeps what it compiles with the code object, and allows each only a few versions.
        whole.__code__ = whole.__code__.replace()
        model._call_impl = partial(self._call, weak)
        model.get_compiled_call = partial(self._compile, whole)
        family: Any = type(model)
        if hasattr(family, "generate"):
            setattr(model, AROUND_GENERATE, self._generating)
            _wrap_generate(family)

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        """For as long as hooks are to run, which compiled code does not see."""
        before, self.may_compile = self.may_compile, False
        try:
            yield
        finally:
            self.may_compile = before

    def _survey(self) -> None:
        """Notes where the experts are, which a resize changes, once after each prompt."""
        if self._is_surveyed:
            return
        reports = [store.report() for store in self.stores]
        tiers = {name for each in reports for name, it in each["tiers"].items() if it["experts"]}
        self.reads_files = "file" in tiers
        # A file that is pinned in place fails a step when it changes.
        may_change = self.follows_free_vram or any(it["route"] == "in-place" for it in reports)
        self.may_overlap = tiers <= {"vram", "pinned"} and not may_change
        self._is_surveyed = True

    def _call(self, weak: Callable[[], Any], /, *arguments: Any, **keywords: Any) -> Any:
        model = weak()
        if self.ranks:
            self.ranks.check_same([*arguments, *keywords.values()])
        if torch.compiler.is_compiling():
            return type(model)._call_impl(model, *arguments, **keywords)
        with _closing_on_interrupt(), self._around(arguments, keywords):
            return type(model)._call_impl(model, *arguments, **keywords)

    def _around(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> AbstractContextManager[None]:
        """What an uncompiled pass runs in."""
        if not self._is_decode(arguments, keywords):
            self._is_surveyed = False
            tokens = _tokens(arguments, keywords)
            count = 0 if tokens is None else tokens.shape[:2].numel()
            is_long = self.long_prompt is not None and count >= self.long_prompt
            return self._streaming_layers() if is_long else nullcontext()
        if not self.steps_uncompiled:
            return nullcontext()
        self._survey()
        # A step gives up on a slow disk, and only a compiled one gains enough to be worth that.
        return nullcontext() if self.reads_files else self._step()

    @contextmanager
    def _streaming_layers(self) -> Iterator[None]:
        with self.turn(), ExitStack() as streams:
            # A wrapper's pass may run its language model's.
            if not self.layer_streams:
                streams.callback(self.layer_streams.clear)
                for position, store in enumerate(self.stores):
                    if (stream := streams.enter_context(store.stream_layers())).holds_whole_layers:
                        self.layer_streams[position] = stream
                    else:
                        stream.release()
            yield

    def _compile(self, whole: Callable[..., Any], options: Any) -> Callable[..., Any]:
        options = options or transformers.CompileConfig()
        compiled = torch.compile(whole, **options.to_dict())
        is_gpu = self.devices[0].type == "cuda"
        can_compile = self.stores[0].can_capture or not is_gpu
        obstacle = _obstacle(options) if is_gpu else None
        if self.ranks or self.is_spread:
            obstacle = "the model runs on several devices or ranks"
        if obstacle:
            warnings.warn(f"Decoding is not compiled: {obstacle}.", DowngradeWarning, stacklevel=1)
            can_compile = False

        def call(*arguments: Any, **keywords: Any) -> Any:
            if can_compile and self.may_compile and self._is_decode(arguments, keywords):
                self._survey()
                with self._step(overlaps=self.may_overlap and _current.generating == self.key):
                    return compiled(*arguments, **keywords)
            return whole(*arguments, **keywords)

        return call

    @contextmanager
    def _generating(self) -> Iterator[None]:
        """Around `generate`, whose last step ends here."""
        self._is_surveyed = False
        before, _current.generating = _current.generating, self.key
        try:
            with _closing_on_interrupt():
                yield
        finally:
            _current.generating = before
            with self._lock:
                self._unfinished.close()

    def _is_decode(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        tokens = _tokens(arguments, keywords)
        if tokens is None or tokens.shape[1] != 1:
            return False
        return len(tokens) <= max(1, self.most_routes // self.routes_per_token)

    @contextmanager
    def _step(self, overlaps: bool = False) -> Iterator[None]:
        if _current.key:
            yield
            return
        streams = [
            torch.cuda.current_stream(it) if it.type == "cuda" else None for it in self.devices
        ]
        with self.turn(), ExitStack() as step:
            # Whoever captures a pass makes a step of each replay.
            if streams[0] is None or not torch.cuda.is_current_stream_capturing():
                for store in self.stores:
                    step.enter_context(store.step())
            _current.places, _current.key = list(zip(self.stores, streams, strict=True)), self.key
            try:
                yield
            finally:
                _current.key = ""
                del _current.places
            if overlaps:
                self._unfinished = step.pop_all()


@contextmanager
def _closing_on_interrupt() -> Iterator[None]:
    """Ctrl-C can land between a `with` and its generator, which then keeps its lock or its step for
    as long as the traceback lives. A notebook keeps the last traceback."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        traceback.clear_frames(interrupt.__traceback__)
        raise


@cache
def _wrap_generate(family: Any) -> None:
    """transformers has no public hook for the end of `generate`, so this wraps the method. It does
    nothing for models that hostpin does not serve.

    The wrapper is on the class. One on the model would either hold the model, so that `del` would
    not free the store, or lose the model in `from_pretrained(name).generate(prompt)`.
    """
    own = vars(family).get("generate")

    @wraps(family.generate)
    def generate(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        method = partial(own, model) if own else super(family, model).generate
        with vars(model).get(AROUND_GENERATE, nullcontext)():
            return method(*arguments, **keywords)

    family.generate = generate


def _tokens(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor | None:
    given = (*arguments[:1], keywords.get("input_ids"), keywords.get("inputs_embeds"))
    return next((it for it in given if isinstance(it, Tensor) and it.ndim > 1), None)


def _obstacle(options: Any) -> str | None:
    """Why compiled code would fail on this GPU, or in this thread."""
    if options.backend != "inductor":
        return None
    if not has_triton():
        return "Triton is missing, or this GPU is too old for it"
    # In PyTorch 2.11, the import gives its state only to the thread that makes it first.
    cudagraph_trees = _imports.optional("torch._inductor.cudagraph_trees")
    try:
        if options.mode in ("reduce-overhead", "max-autotune"):
            cudagraph_trees.get_obj(cudagraph_trees.local, "tree_manager_containers")
    except AssertionError:
        return "PyTorch keeps its CUDA graphs in another thread. Always generate in the same one"
    return None


@torch.library.custom_op("hostpin::resolve", mutates_args=())
def _resolve(key: str, position: int, layer: int, ids: Tensor, after: Tensor) -> Tensor:
    store, stream = _current.places[position]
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
def _resolve_shapes(key: str, position: int, layer: int, ids: Tensor, after: Tensor) -> Tensor:
    return ids.new_empty(ids.shape)
