"""Every architecture with experts that transformers can save is read whole, or refused by name."""

import dataclasses
import math
import re
import warnings
from pathlib import Path

import pytest
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

import hostpin

# The first pattern that matches a setting gives its value. The models need to build, not to run.
SMALL = {
    r"(n|num|moe_num)_(local_|routed_)?experts": 6,
    r"zero_expert_num|num_experts_per_tok|top_k_experts|moe_(k|topk|top_k)": 2,
    r"(n|num)_(hidden_|decoder_)?layers|..coder_layers|depth": 4,
    r"num_sparse_..coder_layers|..coder_sparse_step": 2,
    r"first_k_dense_replace|num_dense_layers|n_group|topk_group": 1,
    r".*heads": 2,
    r".*(hidden_size|intermediate_size|_dim|_rank|d_model|d_ff|d_kv|vocab_size.*)": 32,
    r"max_position_embeddings": 64,
    r"(pad|bos|eos)_token_id": 0,
    r"enable_moe_block|is_moe": True,
}
CHANGES = {
    "aria": {"text_config": {"model_type": "aria_text"}},
    "dbrx": {"attn_config": {"rope_theta": 1e4}, "ffn_config": {"ffn_hidden_size": 16}},
    "deepseek_ocr2": {
        "text_config": {"mlp_layer_types": ["dense"] + ["sparse"] * 3},
        "vision_config": {"sam_config": {"output_channels": 8, "downsample_channels": [8, 32]}},
    },
    "diffusion_gemma": {"vision_config": {"model_type": "gemma4_vision"}},
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_vl_moe": {"text_config": {"moe_intermediate_size": [32, 16], "hidden_size": 256}},
    "glm5_next": {"text_config": {"qk_rope_head_dim": 0}},
    "inkling": {"vision_config": {"patch_size": 2}},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen3_omni_moe": {
        "talker_config": {
            "spatial_merge_size": 2,
            "text_config": {"shared_expert_intermediate_size": 8},
        },
        "code2wav_config": {"codebook_size": 8},
    },
    "qwen4_exp": {
        "text_config": {"indexer_budget": 8, "indexer_compress_ratio": 2, "indexer_kv_heads": 1}
    },
    "vitpose_backbone": {"part_features": 8, "out_indices": [1]},
    "zaya": {"num_experts_per_tok": 1},
}
MODEL_TYPES = {"inkling": "inkling_mm_model", "nllb_moe": "nllb-moe"}
# transformers saves under the names of the published checkpoint, or under those of its own modules.
FORMS = ("published", "modules")
REFUSED = {
    ("doge", "published"): "there are no experts in it, though config.json gives 6",
    ("doge", "modules"): "there are no experts in it, though config.json gives 6",
    ("jetmoe", "published"): "each behind its own router",
    ("jetmoe", "modules"): "each behind its own router",
    ("ernie4_5_vl_moe", "modules"): "each behind its own router",
    ("longcat_flash", "modules"): "holds 8 experts, but its layer has 6",
}
WARNED = {
    # Its experts that do nothing are saved with two of the three matrices.
    "longcat_flash": "expert 6 of layer 0 lacks",
    "nllb_moe": "served as layers 4 to 7",
    "qwen3_omni_moe": "served as layers 4 to 7",
    "switch_transformers": "served as layers 4 to 7",
}


def architectures():
    """The packages whose configurations count experts, and one that only wraps such a model."""
    sources = Path(transformers.models.__path__[0]).glob("*/configuration_*.py")
    found = (it for it in sources if re.search(r"\n    \w*experts\w*:", it.read_text("utf-8")))
    return sorted([it.parent.name for it in found] + ["kimi_k25"])


def small(config, changes):
    """The settings of a tiny model of the class `config`."""
    settings = {}
    for name in (field.name for field in dataclasses.fields(config)):
        value = next((it for key, it in SMALL.items() if re.fullmatch(key, name)), None)
        if name in config.sub_configs:
            inner = changes.get(name, {})
            kind = inner.get("model_type")
            default = CONFIG_MAPPING[kind]() if kind else getattr(config(), name)
            if default is not None:
                settings[name] = small(type(default), inner)
                if config.sub_configs[name] is transformers.AutoConfig:
                    settings[name]["model_type"] = default.model_type
        elif value is not None:
            settings[name] = value
    return settings | {key: it for key, it in changes.items() if key not in config.sub_configs}


def build(architecture):
    """The whole model, with a head if there is one."""
    config = CONFIG_MAPPING[MODEL_TYPES.get(architecture, architecture)]
    package = getattr(transformers.models, architecture)
    heads = r"(CausalLM|ConditionalGeneration|Classification|Backbone|ForBlockDiffusion)$"
    classes = (getattr(package, it) for it in dir(package) if re.search(heads, it))
    model = max(
        (it for it in classes if it.config_class is config), key=lambda it: it.can_generate()
    )
    return model(config(**small(config, CHANGES.get(architecture, {}))))


def routed_parameters(model):
    """Goes by the classes of the modules, of which the files say nothing."""
    modules = [it for it in model.modules() if re.search("Experts$|NaiveMoe$", type(it).__name__)]
    routed = (it for it in modules if "Shared" not in type(it).__name__.replace("MoeShared", ""))
    return sum(it.numel() for it in {it for module in routed for it in module.parameters()})


def served_parameters(model):
    experts = ((layer, it) for layer, experts in model.layers.items() for it in experts)
    return sum(math.prod(part["shape"]) for expert in experts for part in model.parts(*expert))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("architecture", architectures())
def test_an_architecture_is_read_whole_or_refused_by_name(architecture, form, tmp_path):
    model = build(architecture)
    model.save_pretrained(tmp_path, save_original_format=form == "published")
    if cause := REFUSED.get((architecture, form)):
        with pytest.raises(hostpin.FormatError, match=f": {architecture}: .*{cause}"):
            hostpin.Model(tmp_path)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        checkpoint = hostpin.Model(tmp_path)
    assert served_parameters(checkpoint) == routed_parameters(model)
    said = [str(it.message) for it in caught if it.category is hostpin.DowngradeWarning]
    if architecture in WARNED:
        assert WARNED[architecture] in said.pop()
    assert said == []
