"""Decoding with a quarter of the experts cached, beside the resident model and a CPU offload.

The model has random weights in the geometry of Qwen3-30B-A3B, with fewer layers. It is written to
the temporary folder. The run fails unless hostpin gives the resident model's tokens and logits and
is at least five times faster than the offload.
"""

import argparse
import gc
import sys
import tempfile
import time
from dataclasses import dataclass
from typing import Any

import torch
import transformers

import hostpin
from hostpin.transformers import from_pretrained, get_store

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
SPEEDUP = 5
GIB = 1 << 30


@dataclass
class Run:
    """One greedy generation."""

    tokens: list[int]
    logits: torch.Tensor
    prompt_seconds: float
    tokens_per_second: float
    vram_bytes: int


class Clock:
    """A streamer that notes when the prompt goes in and when each token reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def decode(model: Any, prompt: torch.Tensor, tokens: int) -> Run:
    """Times a generation. One from another prompt goes first, and is as long, because cuDNN's
    attention makes a plan for each new length."""
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False}
    model.generate(prompt + 1, max_new_tokens=tokens, **options)
    torch.cuda.reset_peak_memory_stats()
    clock = Clock()
    output = model.generate(
        prompt,
        max_new_tokens=tokens,
        streamer=clock,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    vram_bytes = torch.cuda.max_memory_allocated()
    start, first, *_, last = clock.times
    generated = output.sequences[0, prompt.shape[1] :].tolist()
    logits = torch.cat([step.cpu() for step in output.logits])
    return Run(generated, logits, first - start, (tokens - 1) / (last - first), vram_bytes)


def show(name: str, run: Run, resident: Run, note: str = "") -> bool:
    """Prints a row, and tells whether the run agrees with the resident model."""
    count = len(run.tokens)
    same = run.tokens == resident.tokens[:count]
    error = (run.logits - resident.logits[:count]).abs().max().item()
    print(
        f"{name:10}{run.tokens_per_second:8.2f} tokens/s  prompt {run.prompt_seconds:5.2f} s  "
        f"{run.vram_bytes / GIB:5.2f} GiB  {'same' if same else 'OTHER'} tokens  "
        f"logits within {error:.3g}  {note}",
        flush=True,
    )
    return same and error <= torch.finfo(torch.bfloat16).eps * resident.logits.abs().max().item()


def free() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def run_resident(folder: str, layers: int, prompt: torch.Tensor, tokens: int) -> Run:
    """Makes the model on the GPU, saves it, and decodes with it."""
    config = transformers.AutoConfig.for_model(
        "qwen3_moe", num_hidden_layers=layers, **QWEN3_30B_A3B
    )
    with prompt.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # With small embeddings a random model repeats one token, and so one route, which would flatter
    # the cache and make equal tokens mean little.
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    model.save_pretrained(folder, save_original_format=False)
    return decode(model.eval(), prompt, tokens)


def run_hostpin(folder: str, prompt: torch.Tensor, tokens: int) -> tuple[Run, str]:
    quarter = hostpin.Model(folder).expert_bytes // 4
    model = from_pretrained(folder, device=prompt.device, vram_budget=quarter)
    run = decode(model, prompt, tokens)
    report, stats = get_store(model).report(), get_store(model).stats()
    run.vram_bytes += report["vram"]["cache_bytes"] + report["vram"]["ring_bytes"]
    hits = stats["hits"] / stats["lookups"]
    return (
        run,
        f"{hits:.0%} hits, {stats['swaps']} swaps, store loaded in {report['seconds']:.1f} s",
    )


def run_accelerate(folder: str, prompt: torch.Tensor, tokens: int, vram: int) -> tuple[Run, str]:
    memory = {prompt.device.index: vram, "cpu": 1 << 50}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map="auto", max_memory=memory
    )
    offloaded = sum(it.nbytes for it in model.parameters() if it.is_meta)
    return decode(model, prompt, tokens), f"{offloaded / GIB:.1f} GiB offloaded"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="each has 1.125 GiB of experts")
    parser.add_argument("--prompt", type=int, default=32, help="tokens in the prompt")
    parser.add_argument("--tokens", type=int, default=128, help="tokens to generate, at least 2")
    parser.add_argument("--offload-tokens", type=int, default=4, help="the same, for accelerate")
    arguments = parser.parse_args()
    if not 2 <= arguments.offload_tokens <= arguments.tokens:
        parser.error("--offload-tokens must be from 2 to --tokens")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(0)
    prompt = torch.randint(1000, (1, arguments.prompt), device="cuda")

    with tempfile.TemporaryDirectory() as folder:
        resident = run_resident(folder, arguments.layers, prompt, arguments.tokens)
        print(
            f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, "
            f"transformers {transformers.__version__}, "
            f"{hostpin.Model(folder).expert_bytes / GIB:.2f} GiB of experts"
        )
        show("resident", resident, resident, f"{len(set(resident.tokens))} distinct tokens")
        free()
        ours, note = run_hostpin(folder, prompt, arguments.tokens)
        agrees = show("hostpin", ours, resident, note)
        free()
        offload, note = run_accelerate(folder, prompt, arguments.offload_tokens, ours.vram_bytes)
        show("accelerate", offload, resident, note)

    speedup = ours.tokens_per_second / offload.tokens_per_second
    print(f"hostpin is {speedup:.1f} times as fast as accelerate; the target is {SPEEDUP}")
    return 0 if agrees and speedup >= SPEEDUP else 1


if __name__ == "__main__":
    sys.exit(main())
