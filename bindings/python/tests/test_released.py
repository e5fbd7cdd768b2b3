"""Programs written against 0.1.0 keep working. `released.txt` lists what it offered."""

import inspect
from pathlib import Path

import pytest

import hostpin
import hostpin.transformers

PROTOCOLS = {"len", "getitem", "iter", "enter", "exit", "dlpack", "dlpack_device"}


def arguments(name, function):
    """A line for each argument, and one for all that a call must give."""
    parameters = inspect.signature(function).parameters.values()
    required = []
    for position, it in enumerate(parameters):
        if it.kind in (it.VAR_POSITIONAL, it.VAR_KEYWORD):
            yield f"{name} takes {it.kind.description}"
            continue
        default = "" if it.default is it.empty else f"={it.default!r}"
        place = "" if it.kind is it.KEYWORD_ONLY else f" at {position}"
        yield f"{name} takes {it.name}{default}{place}"
        required += [] if default else [it.name]
    yield f"{name} needs ({', '.join(required)})"


def names(module):
    for name in module.__all__:
        value, name = getattr(module, name), f"{module.__name__}.{name}"
        if not inspect.isclass(value):
            yield from arguments(name, value)
        elif issubclass(value, BaseException):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
        elif issubclass(value, dict):
            yield from (f"{name} has {key}" for key in value.__annotations__)
        else:
            yield from members(name, value)


def members(name, cls):
    if "__new__" in vars(cls):
        yield from arguments(name, cls)
    for member, value in vars(cls).items():
        if member.startswith("_") and member.strip("_") not in PROTOCOLS:
            continue
        if inspect.ismethoddescriptor(value):
            yield from arguments(f"{name}.{member}", value)
        else:
            yield f"{name} has {member}"


def keys(name, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from keys(f"{name}.{key}", inner)
    elif isinstance(value, list):
        for inner in value[:1]:
            yield from keys(f"{name}[]", inner)
    else:
        yield f"{name} is {type(value).__name__}"


def facts(path, folder):
    store = hostpin.Store(path, backend="sim", vram_budget="48 KiB")
    (folder / "tight.toml").write_text("[pins]\nlargest = 0\n")
    with pytest.warns(hostpin.DowngradeWarning):
        refused = hostpin.Store(path, backend="sim", vram_budget=0, machine=folder / "tight.toml")
    return [
        f"hostpin.__version__ is {type(hostpin.__version__).__name__}",
        *names(hostpin),
        *names(hostpin.transformers),
        *keys("report", store.report()),
        *keys("report", refused.report()),
        *keys("stats", store.stats()),
        *keys("devices", hostpin.devices("sim")),
        *keys("parts", store.model.parts(1, 0)),
        *(f"machines has {name}" for name in hostpin.machines()),
    ]


def test_every_released_name_argument_and_key_is_still_there(path, tmp_path):
    released = Path(__file__).with_name("released.txt").read_text(encoding="utf-8").splitlines()
    assert released
    assert set(released) - set(facts(path, tmp_path)) == set()
