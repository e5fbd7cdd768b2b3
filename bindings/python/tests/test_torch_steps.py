"""Resolving PyTorch's tensors: in a CUDA graph on a GPU, and by the host on the CPU."""

import contextlib
import gc
import warnings

import pytest
import torch
from conftest import name
from safetensors.torch import save_file

import hostpin

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
LAYERS, EXPERTS, WIDTH, ROWS, TOP = 3, 24, 256, 2, 4
PARTS = ("down", "up")


@pytest.fixture(scope="module")
def weights():
    """Whole numbers, so that every order of adding gives the same sum. An expert is 512 KiB."""
    shape = (LAYERS, len(PARTS), EXPERTS, WIDTH, WIDTH)
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(0)).float()


@pytest.fixture(scope="module")
def path(weights, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    named = {
        name(layer, expert, part): weights[layer, at, expert].clone()
        for layer in range(LAYERS)
        for at, part in enumerate(PARTS)
        for expert in range(EXPERTS)
    }
    save_file(named, path)
    return path


def load(path, device, **settings):
    if device == "cuda":
        gc.collect()  # An earlier test's graph must not be destroyed during a capture.
    backend = "host" if device == "cpu" else "hip" if torch.version.hip else "cuda"
    sizes = {"vram_budget": "8 MiB", "ring_slots": ROWS * TOP, "swap_half_life": 4}
    store = hostpin.Store(path, backend=backend, resolve=True, **sizes, **settings)
    assert store.can_capture == (device == "cuda")
    return store


class Decoder:
    """A model whose routing depends on the layer before. On a GPU, its step is one graph."""

    def __init__(self, store, weights, device, dtype=torch.int64):
        self.store, self.resident, self.dtype = store, weights.to(device), dtype
        self.random = torch.Generator().manual_seed(1)
        self.state = torch.zeros(ROWS, WIDTH, device=device)
        self.bias = torch.zeros(LAYERS, ROWS, EXPERTS, device=device)
        self.tie_breaker = torch.arange(EXPERTS, device=device)
        # Added to the last layer's ids, to make them bad.
        self.shift = torch.zeros((), dtype=torch.int64, device=device)
        self.prepare()

    def prepare(self):
        self.banks = [self.store.bank(layer).tensors() for layer in range(LAYERS)]
        self.graph = None
        # It also loads PyTorch's kernels and cuBLAS, which cannot start during a capture.
        self.check(0)
        if self.store.can_capture:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.output = self.forward(self.banks, self.store.resolve)

    def forward(self, tables, find):
        state = self.state
        for layer, (down, up) in enumerate(tables):
            scores = (self.bias[layer] + state[:, :EXPERTS]) * EXPERTS + self.tie_breaker
            ids = scores.topk(TOP + 1).indices
            ids = ids + self.shift if layer == LAYERS - 1 else ids
            ids = ids.to(self.dtype)[:, :TOP]
            assert not ids.is_contiguous()
            rows = find(layer, ids).flatten()
            inputs = state[:, None].expand(ROWS, TOP, WIDTH).reshape(-1, WIDTH, 1)
            hidden = torch.bmm(up[rows], inputs).remainder(7)
            output = torch.bmm(down[rows], hidden).view(ROWS, TOP, WIDTH).sum(1)
            state = output.remainder(5)
        return output

    def run(self):
        with self.store.step():
            if self.graph is None:
                return self.forward(self.banks, self.store.resolve)
            self.graph.replay()
        return self.output

    def check(self, token):
        """Six experts are hot, and which ones drifts with the token."""
        is_hot = (torch.arange(EXPERTS) - token // 6) % EXPERTS < 6
        self.bias.copy_(torch.randint(8, self.bias.shape, generator=self.random) + 5 * is_hot)
        self.state.copy_(torch.randint(5, self.state.shape, generator=self.random))
        expected = self.forward(self.resident, lambda _, ids: ids)
        assert expected.any()
        assert torch.equal(self.run(), expected), f"token {token}"

    def resize(self, size):
        if self.store.bank(0).is_mapped:
            return self.store.resize(size)
        self.banks = self.graph = None
        resized = self.store.resize(size)
        self.prepare()
        return resized


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("tier", "dtype"),
    [("pinned", torch.int64), ("pageable", torch.int32), ("file", torch.int64)],
    ids=str,
)
def test_a_step_equals_resident_weights_through_swaps_a_loan_and_resizing(
    path, weights, tmp_path, device, tier, dtype
):
    # Room for the kernel's own 16 MiB, and not for the experts.
    (tmp_path / "tight.toml").write_text('[pins]\nregions = ["20 MiB"]\n')
    settings = {
        "pinned": {"lendable_bytes": "4 MiB"},
        "pageable": {"machine": tmp_path / "tight.toml", "pin_reserve": 0, "lock": False},
        "file": {"ram_budget": 0},
    }[tier]
    if tier != "pinned":
        warnings.simplefilter("ignore", hostpin.DowngradeWarning)
    with load(path, device, **settings) as store:
        assert store.report()["tiers"][tier]["experts"] > 0
        decoder, tokens = Decoder(store, weights, device, dtype), iter(range(1000))

        def decode():
            for _ in range(20):
                decoder.check(next(tokens))

        decode()
        with store.lend("2 MiB") as loan:
            lent = [buffer.tensor().fill_(255) for buffer in loan.buffers]
            decode()
            assert all(it.eq(255).all() for it in lent)
            del lent
        decode()
        small = decoder.resize("4 MiB")
        decode()
        assert small <= 4 << 20 < decoder.resize("16 MiB")
        decode()
        stats = store.stats()
    assert stats["tokens"] > 100
    assert stats["lookups"] == stats["tokens"] * LAYERS * ROWS * TOP
    assert 0 < stats["hits"] < stats["lookups"]
    assert stats["swaps"] > 0
    assert tier == "pinned" or stats["staged_bytes"] > 0


@pytest.mark.parametrize("device", DEVICES)
def test_a_bad_id_in_the_middle_of_a_step_fails_that_step_only(path, weights, device):
    with load(path, device) as store:
        decoder = Decoder(store, weights, device)
        decoder.shift.fill_(100)
        with pytest.raises(hostpin.ArgumentError, match=r"no expert 1\d\d of layer 2"):
            decoder.run()
        decoder.shift.zero_()
        decoder.check(1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_repeats_and_padding_resolve_into_out(path, weights, device, dtype):
    ids = torch.tensor([[23, 0, -1], [23, 20, 0]], dtype=dtype, device=device)
    out = torch.full_like(ids, 99)
    with load(path, device) as store:
        up = store.bank(1)["up"].tensor()
        with store.step():
            assert store.resolve(1, ids[:0]).shape == (0, 3)
            assert store.resolve(1, ids, out=out) is out
            found = up[out.clamp(min=0).flatten()].cpu()
    assert out.eq(-1).tolist() == ids.eq(-1).tolist()
    assert out[0, :2].tolist() == out[1, ::2].tolist()
    assert torch.equal(found[[0, 1, 3, 4, 5]], weights[1, 1, [23, 0, 23, 20, 0]])


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_that_cannot_be_right_are_refused_at_once(path, device):
    ids, spare = (torch.zeros(length, dtype=torch.int64, device=device) for length in (2, 4))
    freed = ids.clone()
    freed.untyped_storage().resize_(0)
    elsewhere = ids.to("meta" if device == "cpu" else "cpu")
    with load(path, device) as store:
        with store.step():
            for bad, out, message in [
                (ids.short(), None, "must be int32 or int64"),
                (elsewhere, None, "ids: it is on (meta|cpu), and the store is on"),
                (ids, elsewhere, "out: it is on (meta|cpu), and the store is on"),
                (ids.to_sparse(), None, "sparse"),
                (freed, None, "ids: this Tensor has no memory"),
                (ids, freed, "out: this Tensor has no memory"),
                (ids, ids.int(), "and the ids are"),
                (ids, spare, "and the ids are"),
                (ids, spare[::2], "not contiguous"),
                (spare[:2], spare[1:3], "overlap"),
            ]:
                with pytest.raises(hostpin.ArgumentError, match=message):
                    store.resolve(0, bad, out=out)
            with pytest.raises(TypeError, match=r"must be a torch\.Tensor"):
                store.resolve(0, ids, out=ids.cpu().numpy())
        assert store.stats()["lookups"] == 0


def test_resolve_can_be_a_custom_operator_of_a_compiled_function(path, weights):
    with load(path, "cpu") as store:

        @torch.library.custom_op("hostpin_test::resolve", mutates_args=())
        def resolve(layer: int, ids: torch.Tensor) -> torch.Tensor:
            return store.resolve(layer, ids)

        resolve.register_fake(lambda layer, ids: ids.new_empty(ids.shape))
        gather = torch.compile(
            lambda up, ids: up[resolve(1, ids.T)], backend="aot_eager", fullgraph=True
        )
        up, ids = store.bank(1)["up"].tensor(), torch.tensor([[23, 0], [7, 20]])
        with store.step():
            assert torch.equal(gather(up, ids), weights[1, 1][ids.T])


@needs_gpu
@pytest.mark.parametrize("is_named", [False, True])
def test_a_step_may_be_on_any_stream_and_refuses_a_second(path, weights, is_named):
    own, ids = torch.cuda.Stream(), torch.tensor([23, 0], device="cuda")
    with load(path, "cuda") as store:
        up = store.bank(0)["up"].tensor()
        torch.cuda.synchronize()
        with contextlib.nullcontext() if is_named else torch.cuda.stream(own):
            step = store.step(stream=own if is_named else None)
        with step:
            with pytest.raises(hostpin.ArgumentError, match="on that step's stream"):
                store.resolve(0, ids)
            with pytest.raises(hostpin.BusyError):
                store.step()
            with torch.cuda.stream(own):
                found = up[store.resolve(0, ids)]
    assert torch.equal(found.cpu(), weights[0, 1, [23, 0]])


@needs_gpu
def test_a_resolve_waits_for_nothing_and_its_ids_may_die_meanwhile(path, weights):
    pairs = torch.tensor([[23, 99], [20, 99]], device="cuda")
    with load(path, "cuda") as store:
        up = store.bank(0)["up"].tensor()
        # A kernel's first launch loads it, which waits for the device.
        for _ in range(2):
            with store.step():
                torch.cuda._sleep(200_000_000)
                slots = store.resolve(0, pairs.clone()[:, 0])
                is_pending = not torch.cuda.current_stream().query()
                reused = [torch.full_like(pairs, 99) for _ in range(4)]
                found = up[slots]
            assert torch.equal(found.cpu(), weights[0, 1, [23, 20]])
            del reused
    assert is_pending


@needs_gpu
def test_a_graph_that_is_replayed_outside_a_step_is_reported_by_the_next(path, weights):
    with load(path, "cuda") as store:
        decoder = Decoder(store, weights, "cuda")
        decoder.graph.replay()
        torch.cuda.synchronize()
        with pytest.raises(hostpin.ArgumentError, match="launched outside a step"):
            decoder.run()
        decoder.check(1)


@needs_gpu
def test_a_step_cannot_begin_in_a_capture_and_breaks_nothing(path, weights):
    ids, graph = torch.tensor([23, 0], device="cuda"), torch.cuda.CUDAGraph()
    with load(path, "cuda") as store:
        up = store.bank(0)["up"].tensor()
        with torch.cuda.graph(graph):
            with pytest.raises(hostpin.DeviceError, match="captur"):
                store.step()
            found = up[store.resolve(0, ids)]
        with store.step():
            graph.replay()
            store.close()
    assert torch.equal(found.cpu(), weights[0, 1, [23, 0]])
