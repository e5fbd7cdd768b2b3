import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from safetensors.numpy import save_file

import hostpin

LAYERS, EXPERTS = (1, 3), 8
SHAPES = {"down_proj": (32, 64), "gate_proj": (64, 32), "up_proj": (64, 32)}
EXPERT_BYTES = 3 * 32 * 64 * 4


def name(layer, expert, part):
    return f"model.layers.{layer}.mlp.experts.{expert}.{part}.weight"


def run(path, *passages, env=None):
    """Runs the passages as one program, which knows `path` and must end well and in silence."""
    program = "\n".join([f"path = {str(path)!r}", *map(textwrap.dedent, passages)])
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, check=False, env=env
    )
    assert (done.returncode, done.stderr.decode()) == (0, "")


@pytest.fixture(scope="session")
def weights():
    rng = np.random.default_rng(1)
    return {
        name(layer, expert, part): rng.standard_normal(shape, dtype=np.float32)
        for layer in LAYERS
        for expert in range(EXPERTS)
        for part, shape in SHAPES.items()
    }


@pytest.fixture(scope="session")
def path(weights, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    save_file(weights, path)
    return path


@pytest.fixture
def store(path):
    """Experts 0 and 1 of each layer are cached."""
    with hostpin.Store(path, backend="host", ring_slots=3) as store:
        yield store


@pytest.fixture
def ctrl_c():
    """Python's own handler, which a process that was started in the background lacks."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
