"""FP8 and MXFP4 models give the logits of their dequantised form, and stay packed."""

from functools import partial

import packed
import pytest
import torch
import transformers
import zoo
from comparing import DEVICES, assert_same, server_of
from safetensors.torch import load_file, save_file

import hostpin
from hostpin.transformers import _packing, from_pretrained, get_store

FORMS = {
    "qwen3_moe": partial(packed.as_fp8, block=[16, 16]),
    "glm4_moe": partial(packed.as_fp8, block=[8, 16]),
    # The last blocks are short, and two even ones would fit as well.
    "deepseek_v3": partial(packed.as_fp8, block=[24, 24]),
    # Fused and transposed.
    "qwen3_vl_moe": partial(packed.as_fp8, block=[16, 8]),
    # One scale for each matrix.
    "olmoe": partial(packed.as_fp8, block=None),
    "deepseek_v4": packed.as_fp4_in_fp8,
    "gpt_oss": packed.as_mxfp4,
}


def write(architecture, folder, dtype=torch.float32):
    built = zoo.lively(architecture).to(dtype)
    built.save_pretrained(folder / "plain")
    return type(built), FORMS[architecture](folder / "plain")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", FORMS)
def test_a_packed_model_gives_the_logits_of_its_unpacked_form(architecture, device, tmp_path):
    family, folder = write(architecture, tmp_path)
    size = hostpin.Model(folder).expert_bytes
    model = from_pretrained(folder, device=device, vram_budget=size // 4, ring_slots=3)
    reference = family.from_pretrained(tmp_path / "plain", device_map=device)
    server_of(model).steps_uncompiled = True
    assert_same(model, reference, tokens=4)
    assert model.num_parameters() == reference.num_parameters()
    report = get_store(model).report()
    assert report["tiers"]["vram"]["experts"] > 0
    assert report["expert_bytes"] < hostpin.Model(tmp_path / "plain").expert_bytes / 2


@pytest.mark.parametrize(
    ("architecture", "form"),
    [("qwen3_moe", transformers.FineGrainedFP8Config), ("gpt_oss", transformers.Mxfp4Config)],
)
def test_bfloat16_is_rounded_as_transformers_dequantises_it(architecture, form, tmp_path):
    family, folder = write(architecture, tmp_path, torch.bfloat16)
    reference = family.from_pretrained(folder, quantization_config=form(dequantize=True))
    model = from_pretrained(folder, device="cpu")
    for name, theirs in reference.named_parameters():
        module, _, short = name.rpartition(".")
        if theirs.ndim == 3:
            layer = model.get_submodule(module).hostpin
            with get_store(model).fetch(layer.layout.layer, layer.layout.experts) as lease:
                slots = torch.tensor(lease.slots)
                ours = layer.layout.matrices[short].gather(layer.bank, slots, torch.bfloat16)
        else:
            ours = model.get_parameter(name)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=name)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("is_compiled", [False, True], ids=["uncompiled", "compiled"])
def test_every_code_has_its_value(is_compiled, dtype, device):
    def unpack(codes):
        one = torch.ones(1, 1, device=device)
        return _packing.from_fp8(codes, one, None, dtype), _packing.from_fp4(codes, one, dtype)

    if is_compiled:
        torch.compiler.reset()
        backend = "inductor" if device == "cuda" else "eager"
        unpack = torch.compile(unpack, fullgraph=True, backend=backend)
    codes = torch.arange(256).byte().view(1, -1)
    fp8, fp4 = (it.float().cpu() for it in unpack(codes.to(device)))
    wanted = codes.view(torch.float8_e4m3fn).float()
    assert torch.equal(fp8[~wanted.isnan()], wanted[~wanted.isnan()])
    assert torch.equal(fp4[0, ::2], packed.E2M1.repeat(16))
    assert torch.equal(fp4[0, 1::2], packed.E2M1.repeat_interleave(16))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda name, it: None,
            r"\(F8_E4M3\) is neither unquantised, nor FP8 or MXFP4 with scales",
        ),
        (lambda name, it: torch.ones(3, 2), r"\[3, 2\] scales do not divide a matrix"),
    ],
    ids=["missing", "misshapen"],
)
def test_scales_that_cannot_be_right_are_refused(change, message, tmp_path):
    file = write("qwen3_moe", tmp_path)[1] / "model.safetensors"
    tensors = {
        name: change(name, it) if "experts" in name and "scale" in name else it.clone()
        for name, it in load_file(file).items()
    }
    save_file({name: it for name, it in tensors.items() if it is not None}, file)
    with pytest.raises(hostpin.FormatError, match=message):
        from_pretrained(file.parent, device="cpu")
