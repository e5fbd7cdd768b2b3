"""Imports that are made during a call, because the library is optional or slow to import.

A child that is forked while another thread imports a module would wait for that import for ever.
Such a child gets an error instead. Delaying the fork could deadlock with other fork handlers.
"""

import importlib
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ._errors import UnavailableError

# For each open `importing` block: its thread, and the modules that were loaded when it began.
_open_blocks: dict[object, tuple[int, frozenset[str]]] = {}
# In a child: for each block that the fork interrupted, the modules that were loaded before it.
_interrupted: list[frozenset[str]] = []


def optional(name: str) -> Any:
    """The module `name`, which is imported if need be."""
    if name in sys.modules and all(name in loaded for loaded in _interrupted):
        return importlib.import_module(name)
    with importing():
        return importlib.import_module(name)


@contextmanager
def importing() -> Iterator[None]:
    """Marks code that may import modules."""
    if _interrupted:
        raise UnavailableError(
            "this process was forked while another thread was importing a library for hostpin, "
            "and that import cannot finish here. Fork before or after that call, or use `spawn`"
        )
    key = object()
    _open_blocks[key] = threading.get_ident(), frozenset(sys.modules)
    try:
        yield
    finally:
        del _open_blocks[key]


def _after_fork_in_child() -> None:
    survivor = threading.get_ident()
    _interrupted.extend(loaded for thread, loaded in _open_blocks.values() if thread != survivor)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
