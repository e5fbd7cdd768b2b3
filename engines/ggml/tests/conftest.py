import os

import pytest
from support import BUILT, compiled


@pytest.fixture(scope="session", autouse=True)
def drivers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drivers")
    for name in ["libcuda.so.1", "libamdhip64.so.7", "libze_loader.so.1"]:
        (folder / name).symlink_to(BUILT / "libhostpin_emulated.so")
    os.environ["LD_LIBRARY_PATH"] = str(folder)


@pytest.fixture(scope="session", autouse=True)
def whole_output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preload")
    os.environ["LD_PRELOAD"] = str(compiled(folder, "whole_output.cpp", "-shared", "-fPIC"))
