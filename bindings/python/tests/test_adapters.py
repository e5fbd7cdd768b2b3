"""An adapter gives the right logits, or is refused."""

import peft
import pytest
import tiny
import torch
from comparing import PROMPT, assert_same, plain
from safetensors.torch import load_file, save_file

import hostpin
from hostpin.transformers import from_pretrained

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
EXPERTS = ATTENTION | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def with_peft(model, adapter):
    return peft.PeftModel.from_pretrained(model, adapter)


def with_transformers(model, adapter):
    model.load_adapter(str(adapter))
    return model


def save_adapter(folder, targets):
    config = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **targets)
    peft.get_peft_model(plain(folder), config).save_pretrained(folder.with_name("adapter"))
    return folder.with_name("adapter")


def save_adapter_for_each_expert(folder):
    """As they were trained when each expert was a module of its own."""
    adapter = save_adapter(folder, ATTENTION)
    tensors = {
        name: it.clone()
        for name, it in load_file(adapter / peft.utils.SAFETENSORS_WEIGHTS_NAME).items()
    }
    for name, weight in load_file(folder / "model.safetensors").items():
        if ".experts." in name:
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{stem}.lora_A.weight"] = torch.randn(4, weight.shape[1])
            tensors[f"{stem}.lora_B.weight"] = torch.randn(weight.shape[0], 4)
    save_file(tensors, adapter / peft.utils.SAFETENSORS_WEIGHTS_NAME)
    config = peft.LoraConfig.from_pretrained(adapter)
    config.target_modules |= {"gate_proj", "up_proj", "down_proj"}
    config.save_pretrained(adapter)
    return adapter


@pytest.fixture
def folder(tmp_path):
    tiny.model("qwen3_moe", mlp_only_layers=[]).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("attach", [with_peft, with_transformers])
def test_an_adapter_of_other_layers_gives_the_right_logits(attach, folder):
    adapter = save_adapter(folder, ATTENTION)
    model = attach(from_pretrained(folder, device="cpu"), adapter)
    assert_same(model, attach(plain(folder), adapter))
    with torch.no_grad():
        assert not torch.allclose(model(PROMPT).logits, plain(folder)(PROMPT).logits, atol=0.01)


@pytest.mark.parametrize("attach", [with_peft, with_transformers])
@pytest.mark.parametrize("is_fused", [True, False], ids=["fused", "for each expert"])
def test_an_adapter_of_experts_is_refused(is_fused, attach, folder):
    adapter = save_adapter(folder, EXPERTS) if is_fused else save_adapter_for_each_expert(folder)
    with pytest.raises(hostpin.ArgumentError, match="Merge an adapter that changes experts"):
        attach(from_pretrained(folder, device="cpu"), adapter)


def test_so_is_one_that_lies_in_the_models_folder(folder):
    for file in save_adapter(folder, EXPERTS).glob("adapter_*"):
        file.rename(folder / file.name)
    with pytest.raises(hostpin.ArgumentError, match="Merge an adapter that changes experts"):
        from_pretrained(folder, device="cpu")


def test_another_implementation_cannot_run_without_the_experts(folder):
    model = from_pretrained(folder, device="cpu")
    model.set_experts_implementation("grouped_mm")
    with pytest.raises(hostpin.ArgumentError, match="is in hostpin's store"):
        model(PROMPT)
