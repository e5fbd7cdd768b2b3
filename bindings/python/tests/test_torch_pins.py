"""Pins over PyTorch's tensors, and on a GPU their copies."""

import copy
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import hostpin

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_exact_pins = pytest.mark.skipif(
    sys.platform != "linux" or bool(torch.version.hip), reason="needs CUDA on Linux"
)
ELEMENTS = 3 << 20


@pytest.fixture
def pins():
    with hostpin.Pins(backend="host", pin_reserve=0) as pins:
        yield pins


def test_a_parameter_is_pinned_where_it_lies_and_still_learns(pins):
    weight = torch.nn.Parameter(torch.ones(300, 100, dtype=torch.bfloat16))
    address = weight.data_ptr()
    (block,) = pins.pin([weight])
    assert (block.array is weight, block.tier, block.nbytes) == (True, "pinned", 60_000)
    assert weight.data_ptr() == address in block.chunk
    weight.sum().backward()
    torch.optim.SGD([weight], lr=1).step()
    assert not weight.any()


def test_views_of_one_storage_are_pinned_apart(pins):
    experts = torch.zeros(8, 256, 256)
    hot, cold, empty = pins.pin([experts[5].T, experts[1, :, :2], experts[:0]])
    assert [it.nbytes for it in (hot, cold, empty)] == [256 * 1024, 255 * 1024 + 8, 0]
    assert experts[5].data_ptr() in hot.chunk
    assert experts[1].data_ptr() in cold.chunk
    assert not any(experts[3].data_ptr() in it.chunk for it in (hot, cold))


def test_a_pinned_tensor_cannot_be_resized_and_its_memory_outlives_set(pins):
    tensor = torch.ones(ELEMENTS)
    storage = torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
    pins.pin([tensor])
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(2 * ELEMENTS)
    tensor.set_(torch.zeros(1))
    assert not storage.expired()
    pins.close()
    assert storage.expired()


def test_a_tensor_moves_to_shared_memory_only_while_it_is_not_pinned(pins):
    private, shared = torch.ones(2, ELEMENTS), torch.ones(ELEMENTS).share_memory_()
    pins.pin([*private, shared])
    for share in (torch.Tensor.share_memory_, ForkingPickler.dumps):
        with pytest.raises(hostpin.ArgumentError, match="share it before pinning it"):
            share(private)
    assert shared.share_memory_().is_shared()
    assert copy.deepcopy(private).share_memory_().is_shared()
    pins.close()
    assert private.share_memory_().is_shared()


def without_storage():
    tensor = torch.ones(8)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (lambda: torch.ones(8, device="meta"), "it is on meta"),
        (lambda: torch.ones(8).to_sparse(), "it is sparse"),
        (without_storage, "this Tensor has no memory"),
        pytest.param(lambda: torch.ones(8, device="cuda"), "it is on cuda", marks=needs_gpu),
    ],
)
def test_a_tensor_without_dense_host_memory_is_refused(pins, tensor, message):
    with pytest.raises(hostpin.ArgumentError, match=f"array 1: {message}"):
        pins.pin([torch.ones(8), tensor()])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool])
@pytest.mark.parametrize("shape", [(3, 5, 7), (), (2, 0)])
def test_a_new_tensor_has_its_type_and_exact_size_and_outlives_the_pins(pins, shape, dtype):
    with torch.device("meta"):
        (block,) = pins.allocate([(shape, dtype)])
    tensor, ones = block.array, torch.ones(shape).to(dtype)
    assert block.nbytes == tensor.untyped_storage().nbytes() == ones.nbytes
    pins.close()
    del block
    assert (tensor.shape, tensor.dtype, tensor.is_contiguous()) == (shape, dtype, True)
    assert tensor.copy_(ones).tolist() == ones.tolist()


@pytest.fixture
def gpu():
    # PyTorch calls nothing pinned until it has started on the GPU.
    torch.ones(1, device="cuda")
    torch.cuda._sleep(1)
    with hostpin.Pins(require_pinned=True) as pins:
        yield pins
        torch.cuda.synchronize()


def copy_behind_a_stall(tensor):
    """A copy that has not begun when this returns, which only pinned memory allows."""
    result = torch.empty_like(tensor, device="cuda")
    torch.cuda._sleep(500_000_000)
    result.copy_(tensor, non_blocking=True)
    assert not torch.cuda.current_stream().query()
    return result


@needs_gpu
def test_a_tensor_is_pinned_until_the_pins_close_and_copies_asynchronously(gpu):
    tensor = torch.arange(ELEMENTS)
    assert gpu.can_pin_in_place()
    assert not tensor.is_pinned()
    gpu.pin([tensor])
    assert tensor.is_pinned()
    assert torch.equal(copy_behind_a_stall(tensor).cpu(), tensor)
    gpu.close()
    assert not tensor.is_pinned()
    assert torch.equal(tensor.cuda().cpu(), tensor)


@needs_gpu
@pytest.mark.parametrize("route", ["allocate", "register"])
@pytest.mark.usefixtures("gpu")
def test_a_new_tensor_is_pinned_and_may_be_dropped_while_it_is_copied(route):
    expected = torch.randn(ELEMENTS).bfloat16()
    with hostpin.Pins(route=route) as pins:
        tensor = pins.allocate([(ELEMENTS, torch.bfloat16)])[0].array
    assert tensor.is_pinned()
    result = copy_behind_a_stall(tensor.copy_(expected))
    del tensor
    assert torch.equal(result.cpu(), expected)


@needs_gpu
@needs_exact_pins
def test_neighbours_on_the_heap_still_copy(gpu):
    tensors = [torch.full((1500,), n) for n in range(64)]
    blocks = gpu.pin(tensors[::2])
    assert [len(it.chunk) for it in blocks] == [12_000] * 32
    assert [it.is_pinned() for it in tensors] == [True, False] * 32
    for n, tensor in enumerate(tensors):
        tensor.copy_(tensor.to("cuda", non_blocking=True) + 1)
        assert tensor.tolist() == [n + 1] * 1500


@needs_gpu
def test_what_pytorch_has_pinned_is_left_to_it(gpu):
    tensor = torch.arange(ELEMENTS).pin_memory()
    blocks = gpu.pin([tensor, tensor.numpy()[5:], torch.ones(ELEMENTS)])
    assert [(it.tier, it.chunk is None) for it in blocks] == [("pinned", n < 2) for n in range(3)]
    gpu.close()
    assert tensor.is_pinned()


@needs_gpu
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_read_only_mapping_is_pinned_and_copied(gpu, tmp_path):
    if not gpu.can_pin_in_place(read_only=True):
        pytest.skip("this driver cannot pin read-only memory")
    np.arange(ELEMENTS).tofile(tmp_path / "weights")
    mapping = np.memmap(tmp_path / "weights", np.int64, "r")
    gpu.pin([mapping])
    tensor = torch.from_numpy(mapping)
    assert tensor.is_pinned()
    assert torch.equal(copy_behind_a_stall(tensor).cpu(), torch.arange(ELEMENTS))
