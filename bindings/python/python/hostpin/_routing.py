"""Checks the arrays of `Store.resolve`, and makes those that it lacks.

This runs while a graph is being captured, so it reads no value and waits for nothing. It keeps no
tensor either, which `torch.compile` would take for a leak from its graph's pool.
"""

import sys
from typing import Any, NamedTuple

from ._errors import ArgumentError


class Arrays(NamedTuple):
    """Two dense arrays of one shape and type, on the store's device."""

    ids: object
    slots: object
    ids_address: int
    slots_address: int
    length: int
    itemsize: int


def prepare(ids: Any, out: Any, backend: str, index: int) -> Arrays:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(ids, torch.Tensor):
        return _tensors(torch, ids, out, backend, index)
    if numpy and isinstance(ids, numpy.ndarray):
        if backend != "host":
            raise _elsewhere("ids", "cpu", backend, index)
        return _arrays(numpy, ids, out)
    raise TypeError(f"ids: {type(ids).__name__} is not a PyTorch tensor or a NumPy array")


def _tensors(torch: Any, ids: Any, out: Any, backend: str, index: int) -> Arrays:
    _check_tensor(torch, "ids", ids, backend, index)
    _check_types(torch, torch.Tensor, ids, out)
    if out is None:
        out = ids.new_empty(ids.shape)
    else:
        _check_tensor(torch, "out", out, backend, index)
        if not out.is_contiguous():
            raise ArgumentError("out: it is not contiguous")
    # A copy may die before the kernel runs. It is made on the kernel's stream, so PyTorch gives
    # its memory only to later work.
    ids = ids.contiguous()
    return Arrays(ids, out, _address("ids", ids), _address("out", out), ids.numel(), ids.itemsize)


def _check_tensor(torch: Any, name: str, tensor: Any, backend: str, index: int) -> None:
    if backend == "host":
        is_here = tensor.is_cpu
    else:
        vendor = "hip" if torch.version.hip else "cuda"
        is_here = tensor.is_cuda and (vendor, tensor.get_device()) == (backend, index)
    if not is_here:
        raise _elsewhere(name, tensor.device, backend, index)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ArgumentError(f"{name}: it is sparse, nested or opaque")


def _address(name: str, tensor: Any) -> int:
    address: int = tensor.data_ptr()
    storage, nbytes = tensor.untyped_storage(), tensor.nbytes
    if nbytes and (not address or address + nbytes > storage.data_ptr() + storage.nbytes()):
        raise ArgumentError(f"{name}: this {type(tensor).__name__} has no memory of its own")
    return address


def _arrays(numpy: Any, ids: Any, out: Any) -> Arrays:
    _check_types(numpy, numpy.ndarray, ids, out)
    if out is None:
        out = numpy.empty(ids.shape, ids.dtype)
    elif not out.flags.writeable:
        raise ArgumentError("out: it is read-only")
    elif not out.flags.c_contiguous:
        raise ArgumentError("out: it is not contiguous")
    if not (ids.flags.c_contiguous and ids.flags.aligned):
        ids = ids.copy(order="C")
    return Arrays(ids, out, ids.ctypes.data, out.ctypes.data, ids.size, ids.itemsize)


def _check_types(library: Any, kind: type[Any], ids: Any, out: Any) -> None:
    if ids.dtype not in (library.int64, library.int32):
        raise ArgumentError(f"ids: the type is {ids.dtype}, and must be int32 or int64")
    if out is None:
        return
    if not isinstance(out, kind):
        raise TypeError(f"out: it must be a {library.__name__}.{kind.__name__}, as the ids are")
    if out.dtype != ids.dtype or out.shape != ids.shape:
        found, wanted = (f"{it.dtype}{list(it.shape)}" for it in (out, ids))
        raise ArgumentError(f"out: it is {found}, and the ids are {wanted}")


def _elsewhere(name: str, device: object, backend: str, index: int) -> ArgumentError:
    return ArgumentError(f"{name}: it is on {device}, and the store is on {backend}:{index}")
