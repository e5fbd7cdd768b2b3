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
}
Tensors = Iterator[tuple[str, Tensor]]


def write(folder: Path, form: str, layers: int, workers: Executor, device: str) -> None:
    """Qwen3-30B-A3B for the forms `bf16` and `fp8`, with the same weights; gpt-oss for `mxfp4`."""
    kind, shape = ("gpt_oss", GPT_OSS_20B) if form == "mxfp4" else ("qwen3_moe", QWEN3_30B_A3B)
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=layers, dtype="bfloat16", **shape
    )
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
    save_file(tensors, file)
    return list(tensors)


def _tensors(name: str, shape: torch.Size, form: str) -> Tensors:
    if "norm" in name:
        yield name, torch.ones(shape, dtype=torch.bfloat16)
    elif len(shape) < 3:
        # With small embeddings a random model repeats one token, and so one route, which would
        # flatter the cache and make equal tokens mean little.
        yield from _matrix(name, _normal(shape, 1 if "embed_tokens" in name else 0.02), form)
    elif form == "mxfp4":
        blocks = (shape[0], shape[2], shape[1] // 32)
        yield f"{name}_blocks", torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        yield f"{name}_scales", torch.randint(118, 121, blocks, dtype=torch.uint8)
    else:
        experts, _, fused = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
        for number, expert in enumerate(_normal(shape, 0.02)):
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                yield from _matrix(f"{experts}.{number}.{part}.weight", weight, form)


def _normal(shape: torch.Size, deviation: float) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).normal_(std=deviation)


def _matrix(name: str, weight: Tensor, form: str) -> Tensors:
    if form != "fp8" or "_proj" not in name:
        yield name, weight
        return
    blocks = weight.float().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    scales = blocks.abs().amax((1, 3), keepdim=True) / FP8_MAX
    yield name, (blocks / scales).to(torch.float8_e4m3fn).view(weight.shape)
    yield f"{name}_scale_inv", scales[:, 0, :, 0]
