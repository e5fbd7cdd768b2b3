import os

import pytest
from support import BUILT


@pytest.fixture(scope="session", autouse=True)
def drivers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drivers")
    for name in ["libcuda.so.1", "libamdhip64.so.7", "libze_loader.so.1"]:
        (folder / name).symlink_to(BUILT / "libhostpin_emulated.so")
    os.environ["LD_LIBRARY_PATH"] = str(folder)
