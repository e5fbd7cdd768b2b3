"""Checkpoints with random weights, in the shapes, names and formats of released models."""

import json
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

QWEN3_30B_A3B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
GPT_OSS_20B = {"num_local_experts": 32}
BLOCK, FP8_MAX = 128, 448
QUANTISATIONS = {
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]},
    "mxfp4": {"quant_method": "mxfp4"},
    "w4a16": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {
            "group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": BLOCK}}
        },
    },
}
Tensors = Iterator[tuple[str, Tensor]]


def configuration(form: str, layers: int) -> Any:
    """gpt-oss for the form `mxfp4`, and Qwen3-30B-A3B for the others."""
    kind, shape = ("gpt_oss", GPT_OSS_20B) if form == "mxfp4" else ("qwen3_moe", QWEN3_30B_A3B)
    return transformers.AutoConfig.for_model(
        kind, num_hidden_layers=layers, dtype="bfloat16", **shape
    )


def expert_bytes(form: str, layers: int) -> int:
    """Of the form `bf16`, or of `mxfp4` with its scales and biases."""
    config = configuration(form, layers)
    hidden: int = config.hidden_size
    if form == "mxfp4":
        count, inner = config.num_local_experts, config.intermediate_size
        size = 3 * hidden * inner * 17 // 32 + 2 * (2 * inner + hidden)
    else:
        count, size = config.num_experts, 3 * hidden * config.moe_intermediate_size * 2
    return int(layers * count * size)


def write(folder: Path, form: str, layers: int, workers: Executor, device: str) -> None:
    """The forms `bf16`, `fp8` and `w4a16` are made from the same weights."""
    config = configuration(form, layers)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shards: dict[str, dict[str, Any]] = {}
    for name, tensor in model.state_dict().items():
        shard = name.split(".")[2] if name.startswith("model.layers.") else name
        shards.setdefault(f"model-{shard}.safetensors", {})[name] = tensor.shape
    if form in QUANTISATIONS:
        config.quantization_config = QUANTISATIONS[form]
    config.save_pretrained(folder)
    jobs = {
        file: workers.submit(_write_shard, folder / file, shapes, form, seed, device)
        for seed, (file, shapes) in enumerate(shards.items())
    }
    files = {name: file for file, job in jobs.items() for name in job.result()}
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _write_shard(
    file: Path, shapes: dict[str, Any], form: str, seed: int, device: str
) -> list[str]:
    torch.manual_seed(seed)
    with torch.device(device):
        made = (it for name, shape in shapes.items() for it in _tensors(name, shape, form))
        tensors = {name: it.to("cpu", copy=True) for name, it in made}
    torch.cuda.empty_cache()
    save_file(tensors, file)
    return list(tensors)


def _tensors(name: str, shape: torch.Size, form: str) -> Tensors:
    if "norm" in name:
        yield name, torch.ones(shape, dtype=torch.bfloat16)
    elif len(shape) < 3:
        # With small embeddings a random model repeats one token, and so one route, which would
        # flatter the cache and make equal tokens mean little.
        weight = _normal(shape, 1 if "embed_tokens" in name else 0.02)
        for suffix, tensor in _quantised(weight, form if "_proj" in name else "bf16"):
            yield name + suffix, tensor
    elif form == "mxfp4":
        blocks = (shape[0], shape[2], shape[1] // 32)
        yield f"{name}_blocks", torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        yield f"{name}_scales", torch.randint(118, 121, blocks, dtype=torch.uint8)
    else:
        experts, _, fused = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
        for part, stack in zip(parts, _normal(shape, 0.02).chunk(len(parts), 1), strict=True):
            for suffix, tensors in _quantised(stack, form):
                for number, tensor in enumerate(tensors.cpu()):
                    yield f"{experts}.{number}.{part}.weight{suffix}", tensor


def _normal(shape: torch.Size, deviation: float) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).normal_(std=deviation)


def _quantised(weight: Tensor, form: str) -> Tensors:
    """The tensors of a matrix or a stack, each with what it adds to the weight's name."""
    if form == "fp8":
        blocks = weight.float().unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
        scales = blocks.abs().amax((-3, -1), keepdim=True) / FP8_MAX
        yield "", (blocks / scales).to(torch.float8_e4m3fn).view(weight.shape)
        yield "_scale_inv", scales[..., 0, :, 0]
    elif form == "w4a16":
        groups = weight.unflatten(-1, (-1, BLOCK))
        scales = groups.abs().amax(-1, keepdim=True) / 7.5
        codes = (groups / scales).round().clamp(-8, 7).add(8).byte().flatten(-2)
        yield "_packed", (codes[..., ::2] | codes[..., 1::2] << 4).view(torch.int32)
        yield "_scale", scales[..., 0]
        yield "_shape", torch.tensor(weight.shape[-2:]).repeat(*weight.shape[:-2], 1)
    else:
        yield "", weight
