"""Every architecture that uses transformers' experts interface gives plain transformers' logits."""

import logging

import pytest
import torch
import transformers
import zoo
from comparing import DEVICES, PROMPT, assert_same, server_of

import hostpin
from hostpin.transformers import from_pretrained, get_store

SERVED = [it for it in zoo.architectures() if zoo.uses_the_interface(it)]
OTHERS = sorted(set(zoo.architectures()) - set(SERVED))
pytestmark = pytest.mark.filterwarnings("ignore:.*is served as layers")


def logits(model, **inputs):
    torch.manual_seed(0)
    inputs = {"input_ids": PROMPT} | inputs
    with torch.no_grad():
        return model(**{name: it.to(model.device) for name, it in inputs.items()}).logits


def pair(architecture, folder, device="cpu", original=True):
    """The model with a quarter of its experts cached, and as transformers loads it."""
    built = zoo.lively(architecture)
    built.save_pretrained(folder, save_original_format=original)
    quarter = hostpin.Model(folder).expert_bytes // 4
    model = from_pretrained(folder, device=device, vram_budget=quarter, ring_slots=3)
    config = transformers.AutoConfig.from_pretrained(folder)
    return model, type(built).from_pretrained(folder, config=config, device_map=device)


def roll_experts(model):
    for name, parameter in model.named_parameters():
        if ".experts." in name and parameter.ndim == 3:
            parameter.data = parameter.roll(1, 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", SERVED)
def test_an_architecture_gives_the_logits_of_plain_transformers(
    architecture, device, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    whole, reference = pair(architecture, tmp_path, device)
    assert "LOAD REPORT" not in caplog.text
    assert type(whole) is type(reference)
    assert whole.num_parameters() == reference.num_parameters()

    model, reference = (getattr(it, "thinker", it) for it in (whole, reference))
    torch.testing.assert_close(logits(model), logits(reference), rtol=1e-4, atol=1e-5)
    if hasattr(reference, "_sample"):
        # As on a GPU: the passes after the prompt are steps, and a batch takes several resolves.
        server_of(whole).steps_uncompiled, server_of(whole).most_routes = True, 1000
        assert_same(model, reference, PROMPT.view(2, -1), tokens=3)
    stats = get_store(whole).stats()
    assert 0 < stats["hits"] < stats["lookups"]

    roll_experts(reference)
    assert (logits(model) - logits(reference)).abs().max() > 1e-3


# Plain transformers 5.17 cannot run the tiny DeepSeek V4 in bfloat16.
@pytest.mark.parametrize("architecture", [it for it in SERVED if it != "deepseek_v4"])
def test_an_architecture_in_bfloat16_rounds_as_plain_transformers(architecture, tmp_path):
    built = zoo.lively(architecture)
    built.save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    reference = type(built).from_pretrained(tmp_path, config=config, dtype=torch.bfloat16)
    model = from_pretrained(tmp_path, device="cpu", dtype=torch.bfloat16)
    torch.testing.assert_close(*(logits(getattr(it, "thinker", it)) for it in (model, reference)))


@pytest.mark.parametrize("architecture", ["inkling", "nemotron_h", "qwen3_5_moe", "qwen3_vl_moe"])
def test_a_checkpoint_may_have_the_names_and_layout_of_the_modules(architecture, tmp_path):
    model, reference = pair(architecture, tmp_path, original=False)
    torch.testing.assert_close(logits(model), logits(reference), rtol=1e-4, atol=1e-5)


OTHER_EXPERTS = {
    "dots3_note": "model.vision_tower.blocks.2.mlp.experts",
    "ernie4_5_vl_moe": "model.language_model.layers.1.mlp.vision_moe.experts",
    "qwen3_omni_moe": "talker.model.layers.1.mlp.experts",
}


@pytest.mark.parametrize("architecture", [it for it in OTHER_EXPERTS if it in SERVED])
def test_the_experts_for_images_and_speech_are_served_too(architecture, tmp_path):
    name = OTHER_EXPERTS[architecture]
    ours, theirs = (it.get_submodule(name) for it in pair(architecture, tmp_path))
    hidden = torch.randn(5, theirs.down_proj.shape[1])
    routing = torch.rand(5, theirs.num_experts).topk(2)
    with torch.no_grad():
        outputs = [it(hidden, routing.indices, routing.values) for it in (ours, theirs)]
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("architecture", OTHERS)
def test_any_other_architecture_is_refused_from_its_configuration(architecture, tmp_path):
    model = zoo.build(architecture)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    with pytest.raises(
        hostpin.FormatError, match=f"{model.config.model_type} is not supported: no layer uses"
    ):
        from_pretrained(tmp_path, device="cpu")
