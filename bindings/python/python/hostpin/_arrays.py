"""What `Pins` needs to know of PyTorch's tensors, NumPy's arrays and other buffers.

Neither library is imported unless the caller has done so, or asks for a NumPy array.
"""

import ctypes
import math
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

from . import _imports
from ._errors import ArgumentError


class Span(NamedTuple):
    """The bytes from an array's first to its last."""

    address: int
    nbytes: int
    writable: bool
    owner: object
    """Keeps the bytes where they are for as long as it lives."""


class Plan(NamedTuple):
    """An array to allocate."""

    nbytes: int
    make: Callable[[Any], object]
    """Makes it from the native module's `Memory`, or from `None` if it is empty."""


def locate(array: Any) -> Span:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(array, torch.Tensor):
        return _locate_tensor(torch, array)
    if numpy and isinstance(array, numpy.ndarray):
        # Types such as ml_dtypes' bfloat16 have no buffer.
        address, read_only = array.__array_interface__["data"]
        start, nbytes = _extent(address, array.shape, array.strides, array.itemsize)
        return Span(start, nbytes, not read_only, array)
    try:
        view = memoryview(array)
    except TypeError:
        raise TypeError(f"{type(array).__name__} is not a tensor, an array or a buffer") from None
    except ValueError as error:
        raise ArgumentError(str(error)) from None
    start, nbytes = _extent(_address(view), view.shape or (), view.strides or (), view.itemsize)
    # While a view lives, a bytearray cannot be resized and a mapping cannot be closed.
    return Span(start, nbytes, not view.readonly, view)


def _locate_tensor(torch: Any, tensor: Any) -> Span:
    if tensor.device.type != "cpu":
        raise ArgumentError(f"it is on {tensor.device}, and only a CPU tensor can be pinned")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ArgumentError("it is sparse, nested or opaque; only a dense tensor can be pinned")
    if tensor.numel() == 0:
        return Span(0, 0, True, None)
    size = tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    start, nbytes = _extent(tensor.data_ptr(), tensor.shape, strides, size)
    # The storage is the owner, since `set_` or `.data =` can give the tensor another.
    storage = tensor.untyped_storage()
    if not start or start + nbytes > storage.data_ptr() + storage.nbytes():
        raise ArgumentError(f"this {type(tensor).__name__} has no memory of its own")
    if storage.resizable():
        # `resize_` would free the pinned bytes. PyTorch forbids it once NumPy has seen a storage.
        try:
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
        except RuntimeError as error:
            raise ArgumentError(f"pinning a tensor in place needs NumPy: {error}") from None
    return Span(start, nbytes, True, storage if storage.is_shared() else _Unshared.of(storage))


class _Unshared:
    """Holds a storage, and keeps it from moving to shared memory, which would free its bytes.

    PyTorch has no flag for that, so this hides the two methods that do it.
    """

    _MOVES = ("_share_fd_cpu_", "_share_filename_cpu_")
    _live: ClassVar[weakref.WeakValueDictionary[int, "_Unshared"]] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, storage: Any) -> "_Unshared":
        """All views of one storage get the same one."""
        owner = cls._live.get(id(storage)) or cls(storage)
        cls._live[id(storage)] = owner
        return owner

    def __init__(self, storage: Any) -> None:
        self._storage = storage
        vars(storage).update(dict.fromkeys(self._MOVES, _refuse_to_share))

    def __del__(self) -> None:
        for name in self._MOVES:
            vars(self._storage).pop(name, None)


def _refuse_to_share(*_arguments: object) -> NoReturn:
    raise ArgumentError("a pinned tensor cannot move to shared memory; share it before pinning it")


def _extent(
    address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int
) -> tuple[int, int]:
    """The lowest address of an array, and the bytes from there to its highest."""
    if 0 in shape:
        return address, 0
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    below = sum(reach for reach in reaches if reach < 0)
    return address + below, sum(map(abs, reaches)) + itemsize


def _address(view: memoryview) -> int:
    # Python 3.10's stable ABI has no buffers, so the native module cannot ask. A `Py_buffer` is
    # at most 11 words, and the first is the address.
    buffer, api = (ctypes.c_size_t * 11)(), ctypes.pythonapi
    strided = 0x18
    api["PyObject_GetBuffer"](ctypes.py_object(view), buffer, strided)
    address: int = buffer[0]
    api["PyBuffer_Release"](buffer)
    return address


def is_pinned(address: int, nbytes: int) -> bool:
    """Whether PyTorch says that these bytes are pinned, by itself or by anyone else."""
    torch = sys.modules.get("torch")
    if not torch:
        return False
    # A tensor answers for the start of its storage, so each end gets a storage of its own.
    ends = [ctypes.c_char.from_address(end) for end in (address, address + nbytes - 1)]
    first, last = (torch.frombuffer(end, dtype=torch.uint8).is_pinned() for end in ends)
    if first != last:
        raise ArgumentError("a part of it is pinned already")
    return bool(first)


def plan(layout: Any) -> Plan:
    if not isinstance(layout, tuple | list) or len(layout) != 2:
        raise TypeError(f"{layout!r} is not a shape and a type")
    lengths, dtype = layout
    shape = tuple(map(operator.index, lengths if hasattr(lengths, "__iter__") else [lengths]))
    if any(length < 0 for length in shape):
        raise ArgumentError(f"the shape {shape} has a negative length")
    torch = sys.modules.get("torch")
    if torch and isinstance(dtype, torch.dtype):
        planned = _plan_tensor(torch, shape, dtype)
    else:
        planned = _plan_array(shape, dtype)
    if planned.nbytes > sys.maxsize:
        raise ArgumentError(f"the shape {shape} is too large")
    return planned


def _plan_tensor(torch: Any, shape: tuple[int, ...], dtype: Any) -> Plan:
    def make(memory: Any) -> object:
        tensor = torch.empty(shape if memory is None else 0, dtype=dtype, device="cpu")
        if memory is None:
            return tensor
        return tensor.set_(torch.from_dlpack(memory.capsule()).untyped_storage(), 0, shape)

    return Plan(math.prod(shape) * dtype.itemsize, make)


def _plan_array(shape: tuple[int, ...], name: Any) -> Plan:
    numpy = _imports.optional("numpy")
    dtype = numpy.dtype(name)
    if dtype.hasobject:
        raise ArgumentError("an array of Python objects cannot be allocated")

    def make(memory: Any) -> object:
        return numpy.ndarray(shape, dtype, None if memory is None else numpy.asarray(memory))

    return Plan(math.prod(shape) * dtype.itemsize, make)
