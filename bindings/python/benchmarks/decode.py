"""A model in transformers with a quarter of its experts cached, beside the resident model.

In FP8 the same VRAM holds half of them. The models have random weights, and are written to the
temporary folder. With 24 layers the run takes 50 GiB there, 65 GiB of RAM besides, and 120 GiB of
VRAM. It fails if a target is missed.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import checkpoints
import timing
import torch
import transformers
from timing import PROMPTS, WAYS, Case, Result, processes

import hostpin

BOUND = 1.2
# How many times an earlier version's time is taken for noise.
NOISE = 1.03
Results = dict[tuple[str, str], Result]


def cases_in(folder: Path, tokens: int, prompt: int) -> dict[str, Case]:
    def quarter(form: str) -> int:
        return hostpin.Model(folder / form).expert_bytes // 4

    one = Case(folder / "bf16", quarter("bf16"), 1, WAYS, tokens, prompt)
    eight = replace(one, batch=8, ways=("compiled",), tokens=tokens // 2)
    oss = replace(one, folder=folder / "mxfp4", cache_bytes=quarter("mxfp4"), ways=("compiled",))
    cases = {"bf16": one, "batch of 8": eight, "gpt-oss": oss}
    resident = {f"{name}, resident": replace(it, cache_bytes=None) for name, it in cases.items()}
    fp8 = replace(one, folder=folder / "fp8", ways=("compiled", "eager", "prompt"))
    return resident | cases | {"fp8": fp8}


def run(cases: dict[str, Case]) -> Results:
    """Prepares all at once, and then times one at a time."""
    results = {}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(processes(1)) for name in cases}
        for job in [workers[name].submit(timing.prepare, it) for name, it in cases.items()]:
            job.result()
        for name, case in cases.items():
            for way in case.ways:
                results[name, way] = it = workers[name].submit(timing.measure, way).result()
                print(f"{name:22}{way:23}{it}", flush=True)
    return results


def checks(results: Results, link: float) -> Iterator[tuple[str, bool]]:
    """Each target, and whether it is met."""
    for (name, way), ours in results.items():
        if (resident := results.get((f"{name}, resident", way))) is None:
            continue
        yield f"{name}, {way}: the resident model's tokens", ours.tokens == resident.tokens
        if way in PROMPTS:
            yield f"{name}, {way}: every bit of its logits", ours.logits == resident.logits
        sending = ours.sent_bytes / link
        bound = max(resident.seconds, sending) if way in PROMPTS else resident.seconds + sending
        ratio = ours.seconds / bound
        if name in ("bf16", "batch of 8") and way in ("compiled", *PROMPTS):
            yield f"{name}, {way}: {ratio:.3f} of its bound, {bound * 1e3:.2f} ms", ratio <= BOUND
    compiled = {name: it for (name, way), it in results.items() if way == "compiled"}
    yield "a compiled step is one graph", all(it.graphs == 1 for it in compiled.values())
    yield "most lookups hit, so misses do not loosen the bound", compiled["bf16"].hits > 1 / 2
    gain = compiled["bf16"].seconds / compiled["fp8"].seconds
    yield f"fp8 is {gain:.2f} times as fast as bf16", gain > 1
    for (name, way), ours in results.items():
        if before := results.get((f"{name}, before", way)):
            ratio = ours.seconds / before.seconds
            yield f"{name}, {way}: {ratio:.3f} of the time before", ratio <= NOISE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24, help="each has 1.125 GiB of experts")
    parser.add_argument("--prompt", type=int, default=4096, help="tokens in the long prompt")
    parser.add_argument("--tokens", type=int, default=128, help="steps to time")
    parser.add_argument("--before", type=Path, help="a folder with an earlier hostpin in it")
    arguments = parser.parse_args()
    if min(arguments.layers, arguments.prompt, arguments.tokens) < 2:
        parser.error("--layers, --prompt and --tokens must be 2 or more")
    if arguments.before and not (arguments.before / "hostpin").is_dir():
        parser.error(f"{arguments.before}: there is no package hostpin in it")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    with tempfile.TemporaryDirectory() as temporary:
        folder, layers = Path(temporary), arguments.layers
        with processes(8) as workers:
            for form, count in {
                "bf16": layers,
                "fp8": layers,
                "mxfp4": max(2, layers // 4),
            }.items():
                checkpoints.write(folder / form, form, count, workers, "cuda")
            link = workers.submit(timing.link_speed).result()
        print(
            f"{torch.cuda.get_device_name()}, a link of {link / 1e9:.1f} GB/s, "
            f"PyTorch {torch.__version__}, transformers {transformers.__version__}",
            flush=True,
        )
        cases = cases_in(folder, arguments.tokens, arguments.prompt)
        results = run(cases)
        # These would not fit beside the others.
        last = {"fp8, resident": replace(cases["fp8"], cache_bytes=None, ways=("eager", "prompt"))}
        if arguments.before:
            # A new process starts with this one's path.
            sys.path.insert(0, str(arguments.before))
            last |= {f"{name}, before": it for name, it in cases.items() if it.cache_bytes}
        results |= run(last)

    verdicts = list(checks(results, link))
    for text, is_met in verdicts:
        print(f"{'met   ' if is_met else 'MISSED'} {text}")
    return 0 if all(is_met for _, is_met in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
