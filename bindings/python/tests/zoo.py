"""A tiny random model of each architecture with experts."""

import dataclasses
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

# The first pattern that matches a setting gives its value.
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
    "bailing_hybrid": {"layer_group_size": 2},
    "dbrx": {"attn_config": {"rope_theta": 1e4}, "ffn_config": {"ffn_hidden_size": 16}},
    "deepseek_ocr2": {
        "text_config": {"mlp_layer_types": ["dense"] + ["sparse"] * 3},
        "vision_config": {"sam_config": {"output_channels": 8, "downsample_channels": [8, 32]}},
    },
    "diffusion_gemma": {"vision_config": {"model_type": "gemma4_vision"}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {
        "text_config": {"layer_types": ["full_attention"] * 4, "head_dim": 64},
        "vision_config": {"pyramid_num_routed": [-1, -1, 4, 6], "num_experts_per_tok": 2},
        "audio_config": {"adapter_input_size": 32},
    },
    "ernie4_5_vl_moe": {"text_config": {"moe_intermediate_size": [32, 16], "hidden_size": 256}},
    "glm4v_moe": {"text_config": {"rope_parameters": {"mrope_section": [2, 1, 1]}}},
    "glm5_next": {"text_config": {"qk_rope_head_dim": 0}},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hy_v4_vl": {"text_config": {"rope_parameters": {"mrope_section": [6, 5, 5]}}},
    "inkling": {"vision_config": {"patch_size": 2}},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"qk_head_dim": 64},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "nemotron_h": {"n_groups": 1, "layers_block_type": ["mamba", "moe", "attention", "moe"]},
    "qwen3_omni_moe": {
        "thinker_config": {"vision_start_token_id": 31},
        "talker_config": {
            "spatial_merge_size": 2,
            "text_config": {"shared_expert_intermediate_size": 8},
        },
        "code2wav_config": {"codebook_size": 8},
    },
    "qwen4_exp": {
        "text_config": {"indexer_budget": 8, "indexer_compress_ratio": 2, "indexer_kv_heads": 1}
    },
    "qwen4_moe": {"text_config": {"indexer_kv_heads": 1}},
    "step3p7": {"text_config": {"sliding_window": 8}},
    "vitpose_backbone": {"part_features": 8, "out_indices": [1]},
    "zaya": {"num_experts_per_tok": 1},
}
CHANGES["nemotron3_5_transcribe"] = {
    "text_config": CHANGES["nemotron_h"],
    "word_timestamp_config": {"blank_token_id": 1},
}
CHANGES["nemotron_h_omni"] = {
    "text_config": CHANGES["nemotron_h"],
    "vision_config": {"video_temporal_patch_size": 2, "max_img_size": 224},
    "vision_hidden_size": 32,
}
MODEL_TYPES = {
    "inkling": "inkling_mm_model",
    "nemotron3_5_transcribe": "nemo_speechlm",
    "nllb_moe": "nllb-moe",
}
# These have no experts of their own, and wrap a model that uses the experts interface.
WRAPPERS = ("kimi_k25", "nemotron3_5_transcribe", "nemotron_h_omni")


def architectures():
    """The packages whose configurations count experts, and the wrappers that are installed."""
    models = Path(transformers.models.__path__[0])
    sources = models.glob("*/configuration_*.py")
    found = (it for it in sources if re.search(r"\n    \w*experts\w*:", it.read_text("utf-8")))
    wrappers = [it for it in WRAPPERS if (models / it).is_dir()]
    return sorted([it.parent.name for it in found] + wrappers)


def modelling_package(architecture):
    """An architecture may have only a configuration, and borrow its model from another."""
    if any(Path(transformers.models.__path__[0], architecture).glob("modeling_*.py")):
        return architecture
    borrowed = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[architecture]]
    return borrowed.__module__.split(".")[-2]


def uses_the_interface(architecture):
    package = Path(transformers.models.__path__[0], modelling_package(architecture))
    sources = (it.read_text("utf-8") for it in package.glob("modeling_*.py"))
    return architecture in WRAPPERS or any("\n@use_experts_implementation" in it for it in sources)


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
    settings = small(config, CHANGES.get(architecture, {}))
    if modelling_package(architecture) != architecture:
        return transformers.AutoModelForCausalLM.from_config(config(**settings))
    package = getattr(transformers.models, architecture)
    heads = (
        r"(CausalLM|ConditionalGeneration|Classification|Backbone|ForBlockDiffusion|Reasoning_V3)$"
    )
    classes = (getattr(package, it) for it in dir(package) if re.search(heads, it))
    model = max(
        (it for it in classes if it.config_class is config), key=lambda it: it.can_generate()
    )
    return model(config(**settings))


@torch.no_grad()
def lively(architecture):
    """One whose routers spread the tokens, and whose experts and their biases decide the result."""
    torch.manual_seed(1)
    model = build(architecture)
    for name, parameter in model.named_parameters():
        if ".experts." in name or (parameter.ndim > 1 and not parameter.any()):
            parameter.normal_(std=0.2)
    return model
