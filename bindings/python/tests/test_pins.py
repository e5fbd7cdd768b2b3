"""Pins, with NumPy alone."""

import _thread
import array
import collections
import functools
import gc
import mmap
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hostpin

MIB = 1 << 20


def host(**settings):
    return hostpin.Pins(backend="host", pin_reserve=0, **settings)


def mapped(nbytes=MIB):
    """An array that shares no page with another."""
    return np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)


def apart(count):
    """Arrays of 1 MiB that cannot be one chunk."""
    return list(mapped(count * 2 * MIB).reshape(count, -1)[:, :MIB])


def tiers(blocks):
    return [block.tier for block in blocks]


def covers(block, values):
    low, high = np.lib.array_utils.byte_bounds(values)
    return low in block.chunk and high - 1 in block.chunk


@pytest.fixture
def machine(tmp_path):
    def machine(pins):
        (tmp_path / "machine.toml").write_text(f"[pins]\n{pins}\n")
        return tmp_path / "machine.toml"

    return machine


@pytest.fixture
def file(tmp_path):
    np.arange(MIB, dtype=np.int32).tofile(tmp_path / "weights")
    return np.memmap(tmp_path / "weights", np.int32, "r")


def test_an_array_is_pinned_where_it_lies_and_reported():
    values = np.arange(MIB, dtype=np.float32)
    pins = host()
    (block,) = pins.pin([values])
    assert (block.array is values, block.tier, block.nbytes) == (True, "pinned", 4 * MIB)
    assert covers(block, values)
    assert repr(block) == "<hostpin.Block: 4194304 bytes, pinned>"
    report = pins.finish()
    assert report["tiers"]["pinned"] == {"experts": 1, "bytes": 4 * MIB}
    assert (report["backend"], report["warnings"], pins.finish()) == ("host", [], report)
    np.testing.assert_array_equal(values, np.arange(MIB))
    with pytest.raises(hostpin.ArgumentError, match="the pins are finished"):
        pins.pin([mapped()])


@pytest.mark.parametrize(
    ("view", "nbytes"),
    [
        (lambda it: it.T, MIB),
        (lambda it: it[::-1, ::-1], MIB),
        (lambda it: it[256:512, 8:16], 255 * 1024 + 8),
        (lambda it: np.broadcast_to(it[3], (9000, 1024)), 1024),
        (lambda it: it.view("datetime64[s]"), MIB),
        (lambda it: memoryview(it[::-2]), MIB - 1024),
    ],
)
def test_a_view_is_pinned_from_its_first_byte_to_its_last(view, nbytes):
    values = view(mapped().reshape(1024, 1024))
    (block,) = host().pin([values])
    assert (block.nbytes, covers(block, np.asarray(values))) == (nbytes, True)
    assert len(block.chunk) < nbytes + 2 * mmap.PAGESIZE


@pytest.mark.parametrize(
    "buffer", [bytes(MIB), bytearray(MIB), array.array("d", [1] * 999)], ids=type
)
def test_any_buffer_is_pinned(buffer):
    assert covers(host().pin([buffer])[0], np.frombuffer(buffer, np.uint8))


def test_views_of_one_array_share_a_chunk_in_one_call_and_are_refused_in_two():
    values, pins = mapped(), host()
    blocks = pins.pin([values[:5000], values[4000:], values[:5000]])
    assert len({block.chunk for block in blocks}) == 1
    with pytest.raises(hostpin.ArgumentError, match=r"array 1: .* already; .* in one call"):
        pins.pin([mapped(), values[9000:]])


def test_an_empty_array_needs_no_pin():
    pins = host()
    blocks = pins.pin([np.empty((3, 0)), mapped(), b""]) + pins.allocate(
        [((0, 4), "f4"), (3, "u1")]
    )
    assert [(it.nbytes, it.chunk is None) for it in blocks] == [
        (0, True),
        (MIB, False),
        (0, True),
        (0, True),
        (3, False),
    ]
    assert (blocks[3].array.shape, pins.finish()["experts"]) == ((0, 4), 2)


def test_pinned_memory_cannot_be_freed_until_it_is_unpinned():
    grown, mapping, values = bytearray(MIB), mmap.mmap(-1, MIB), np.ones(MIB)
    alive = weakref.ref(values)
    with host() as pins:
        pins.pin([grown, mapping, values])
        del values
        assert alive() is not None
        for free in (grown.clear, mapping.close):
            with pytest.raises(BufferError):
                free()
    grown.clear()
    mapping.close()
    assert alive() is None


def test_closing_unpins_though_the_blocks_live():
    values = mapped()
    with host() as pins:
        (block,) = pins.pin([values])
    pins.close()
    for use in (lambda: block.tier, lambda: pins.pin([values]), pins.finish):
        with pytest.raises(hostpin.ArgumentError, match="the pins are closed"):
            use()


def test_a_block_keeps_its_array_pinned_without_the_pins():
    mapping = mmap.mmap(-1, MIB)
    (block,) = host().pin([mapping])
    with pytest.raises(BufferError):
        mapping.close()
    del block
    mapping.close()


def test_pins_in_a_cycle_with_their_callback_are_collected():
    class Engine:
        def show(self, done, total):
            pass

    engine, mapping = Engine(), mmap.mmap(-1, MIB)
    engine.pins = host(progress=engine.show)
    engine.pins.pin([mapping])
    del engine
    gc.collect()
    mapping.close()
    assert mapping.closed


def test_a_read_only_mapping_is_pinned_within_the_budget(file):
    pins = host(ram_budget="3 MiB")
    assert pins.can_pin_in_place(read_only=True)
    assert tiers(pins.pin(np.split(file, 2))) == ["pinned", "file"]
    assert pins.budget_left == MIB
    with pytest.warns(hostpin.DowngradeWarning, match="RAM budget") as caught:
        report = pins.finish()
    assert ([str(caught[0].message)], caught[0].filename) == (report["warnings"], __file__)


def test_a_new_array_has_its_exact_size_and_outlives_the_pins():
    with host(ram_budget="8 MiB") as pins:
        blocks = pins.allocate([((5, 1024, 256), np.float32), (3, "u2"), ((), bool)])
        assert 3 * MIB - 2 * mmap.PAGESIZE <= pins.budget_left < 3 * MIB
    assert [(it.tier, it.nbytes) for it in blocks] == [("pinned", n) for n in (5 * MIB, 6, 1)]
    assert all(covers(block, block.array) for block in blocks)
    large, small, scalar = (block.array for block in blocks)
    view = large[4]
    del pins, blocks, large
    view[:], small[:], scalar[...] = 1.5, 7, True
    assert (view.shape, view.dtype, view.sum()) == ((1024, 256), np.float32, 1.5 * 1024 * 256)
    assert (small.tolist(), scalar.tolist()) == ([7, 7, 7], True)


def test_a_new_array_is_unpinned_with_its_last_view(machine):
    pins = host(machine=machine('regions = ["1 MiB"]'))
    view = pins.allocate([(MIB, "u1")])[0].array[5:]
    with pytest.raises(hostpin.ArgumentError, match="already"):
        pins.pin([view])
    del view
    assert tiers(pins.pin([mapped()])) == ["pinned"]


def test_past_the_budget_a_block_has_no_array():
    blocks = host(ram_budget="3 MiB").allocate([(2 * MIB, "u1"), (2 * MIB, "u1"), (MIB, "u1")])
    assert tiers(blocks) == ["pinned", "file", "pinned"]
    assert (blocks[1].array, blocks[1].chunk, blocks[1].nbytes) == (None, None, 2 * MIB)


def test_the_hottest_are_pinned_and_closing_warns_of_the_rest(machine):
    pins = host(machine=machine('regions = ["2 MiB"]'))
    assert tiers(pins.pin(apart(4)[::-1])) == ["pinned", "pinned", "pageable", "pageable"]
    with pytest.warns(hostpin.DowngradeWarning, match="pinned 2.0 MiB of 4.0 MiB"):
        pins.close()


def test_a_call_that_cannot_pin_all_that_is_required_pins_nothing(machine):
    pins, mapping = (
        host(machine=machine('regions = ["2 MiB"]'), require_pinned=True),
        mmap.mmap(-1, MIB),
    )
    with pytest.raises(hostpin.NotPinnedError, match="not all of the blocks"):
        pins.pin([mapping, *apart(2)])
    mapping.close()


def test_a_driver_that_cannot_pin_in_place_says_so_and_still_allocates(machine):
    pins = host(machine=machine("register = false"), route="allocate")
    assert not pins.can_pin_in_place()
    with pytest.raises(hostpin.DeviceError, match="not supported"):
        pins.pin([mapped()])
    assert tiers(pins.allocate([(MIB, "u1")])) == ["pinned"]


def test_progress_is_told_and_its_exception_cancels_the_call():
    calls, arrays = [], apart(3)

    def progress(done, total):
        calls.append((done, total))
        if done > MIB and total == 3 * MIB:
            raise ZeroDivisionError

    pins = host(progress=progress)
    with pytest.raises(ZeroDivisionError):
        pins.pin(arrays)
    assert tiers(pins.pin(arrays[:2])) == ["pinned"] * 2
    assert (calls[-1], pins.finish()["experts"]) == ((2 * MIB, 2 * MIB), 2)


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_cancels_pinning():
    # The callback runs no Python code, so only the call itself can notice the signal in time.
    signal_once = collections.defaultdict(_thread.interrupt_main)
    pins = host(progress=functools.partial("{0[first]}".format, signal_once))
    with pytest.raises(KeyboardInterrupt):
        pins.pin(apart(2))
    assert pins.finish()["experts"] == 0


def test_the_callback_cannot_use_the_pins_that_call_it():
    pins = host(progress=lambda done, total: pins.budget_left)
    with pytest.raises(hostpin.BusyError, match="progress"):
        pins.pin([mapped()])


def test_threads_take_turns_and_run_while_one_pins():
    # The callback needs the GIL, which a thread that waited for its turn under it would hold.
    pins = host(progress=lambda done, total: time.sleep(0))
    with ThreadPoolExecutor(4) as pool:
        blocks = list(pool.map(lambda values: pins.pin([values])[0], apart(32)))
    assert (set(tiers(blocks)), pins.finish()["experts"]) == ({"pinned"}, 32)


@pytest.mark.parametrize(
    ("method", "argument", "error", "message"),
    [
        ("pin", [b"", [1, 2]], TypeError, "array 1: list is not a tensor, an array or a buffer"),
        ("pin", np.ones((2, 2)), TypeError, "a list of arrays"),
        ("allocate", [5], TypeError, "array 0: 5 is not a shape and a type"),
        ("allocate", [(1.5, "f4")], TypeError, "array 0: .*float"),
        ("allocate", [(1, "f4"), (1, "f5")], TypeError, "array 1: .*f5"),
        ("allocate", [((2, -1), "f4")], hostpin.ArgumentError, "negative length"),
        ("allocate", [(2, object)], hostpin.ArgumentError, "Python objects"),
        ("allocate", [((1 << 40, 1 << 40), "u1")], hostpin.ArgumentError, "too large"),
    ],
)
def test_a_bad_array_is_refused_by_its_position(method, argument, error, message):
    pins = host()
    with pytest.raises(error, match=message):
        getattr(pins, method)(argument)
    assert pins.finish()["experts"] == 0


def test_every_declared_setting_is_taken_and_none_of_the_caches():
    settings = hostpin.PinSettings(
        backend="sim",
        device=0,
        machine="wsl2",
        progress=lambda done, total: None,
        ram_budget="auto",
        pin_reserve=0,
        max_chunk="1 MiB",
        route="register",
        require_pinned=True,
        lock=False,
        huge_pages=False,
        threads=1,
    )
    assert settings.keys() == hostpin.PinSettings.__annotations__.keys()
    pins = hostpin.Pins(**settings)
    pins.allocate([(MIB, "u1")] * 2)
    assert (pins.finish()["route"], len(pins.finish()["chunks"])) == ("register", 2)
    with pytest.raises(TypeError, match="vram_budget: there is no such setting"):
        host(vram_budget=1)


def test_a_program_needs_no_library_and_exits_cleanly_with_memory_pinned():
    program = """
import sys, hostpin
pins = hostpin.Pins(backend="host")
assert pins.pin([bytearray(1 << 20)])[0].tier == "pinned"
assert not {"torch", "numpy"} & sys.modules.keys()
array = pins.allocate([(8, "f4")])[0].array
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (0, b"")
