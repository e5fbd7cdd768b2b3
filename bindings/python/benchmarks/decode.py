"""A model in transformers with a quarter of its experts cached, beside the resident model.

In FP8 the same VRAM holds half of them, and in W4A16 nearly all. The models have random weights,
and are written to the temporary folder. With all models of 24 layers the run takes an estimated
59 GiB there, 70 GiB of RAM besides, and 130 GiB of VRAM. It fails if a target is missed.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import checkpoints
import timing
import torch
import transformers
from timing import PROMPTS, WAYS, Case, Result, processes

MODELS = ("w4a16", "fp8", "gpt-oss", "bf16", "batch of 8")
# How many times its bound a pass may take, and how many times the resident prompt a packed one may.
BOUND, PACKED_PROMPT = 1.2, 1.5
# A row is slower than in an earlier version if it takes more than so many times as long.
NOISE = 1.03
Results = dict[tuple[str, str], Result]


def cases_in(folder: Path, arguments: argparse.Namespace) -> dict[str, Case]:
    layers, tokens = arguments.layers, arguments.tokens
    quarter = checkpoints.expert_bytes("bf16", layers) // 4
    one = Case(folder / "bf16", layers, quarter, 1, WAYS, tokens, arguments.prompt)
    oss = replace(one, folder=folder / "mxfp4", layers=max(2, layers // 4), ways=("compiled",))
    cases = {
        "w4a16": replace(one, folder=folder / "w4a16", ways=("compiled", "prompt")),
        "fp8": replace(one, folder=folder / "fp8", ways=("compiled", "eager", "prompt")),
        "gpt-oss": replace(oss, cache_bytes=checkpoints.expert_bytes("mxfp4", oss.layers) // 4),
        "bf16": one,
        "batch of 8": replace(one, batch=8, ways=("compiled",), tokens=tokens // 2),
    }
    return {name: case for name, case in cases.items() if name in arguments.models}


def rounds(cases: Mapping[str, Case]) -> tuple[dict[str, Case], dict[str, Case]]:
    """`cases` and what they are compared with, which would not all fit at once."""
    first, second = dict(cases), {}
    for name, case in cases.items():
        if name == "w4a16":
            second["w4a16, whole layers"] = replace(case, ways=("prompt",), whole_layers=True)
        elif name == "fp8":
            second["fp8, resident"] = replace(case, cache_bytes=None, ways=("eager", "prompt"))
        else:
            first[f"{name}, resident"] = replace(case, cache_bytes=None)
    return first, second


def run(cases: Mapping[str, Case]) -> Results:
    """Prepares all at once, and then times one at a time."""
    results = {}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(processes(1)) for name in cases}
        for worker in workers.values():
            # It imports while the files are written.
            worker.submit(timing.start)
        # The resident models load last, since the free VRAM sets the size of a prompt's parts.
        served = [name for name, case in cases.items() if case.cache_bytes]
        loads, warm_ups = [], []
        with processes(8) as writers:
            for name in served:
                if not (folder := cases[name].folder).exists():
                    checkpoints.write(folder, folder.name, cases[name].layers, writers, "cuda")
                loads.append(workers[name].submit(timing.load, cases[name]))
                warm_ups.append(workers[name].submit(timing.warm_up))
        for job in loads:
            job.result()
        for name in cases.keys() - served:
            warm_ups.append(workers[name].submit(timing.load, cases[name]))
            warm_ups.append(workers[name].submit(timing.warm_up))
        for job in warm_ups:
            job.result()
        for name, case in cases.items():
            for way in case.ways:
                results[name, way] = it = workers[name].submit(timing.measure, way).result()
                print(f"{name:22}{way:23}{it}", flush=True)
    return results


def beside_resident(results: Results, link: float) -> Iterator[tuple[str, bool]]:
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


def beside_each_other(results: Results) -> Iterator[tuple[str, bool]]:
    steps = {name: it for (name, way), it in results.items() if way == "compiled"}
    yield "a compiled step is one graph", all(it.graphs == 1 for it in steps.values())
    if "bf16" in steps:
        yield "most lookups hit, so misses do not loosen the bound", steps["bf16"].hits > 1 / 2
    for packed, larger in [("fp8", "bf16"), ("w4a16", "fp8")]:
        if {packed, larger} <= steps.keys():
            gain = steps[larger].seconds / steps[packed].seconds
            yield f"{packed} is {gain:.2f} times as fast as {larger}", gain > 1
    if prompt := results.get(("w4a16", "prompt")):
        whole = results["w4a16, whole layers", "prompt"]
        yield "w4a16: whole layers give the same tokens", whole.tokens == prompt.tokens
        if resident := results.get(("bf16, resident", "prompt")):
            ratio = prompt.seconds / resident.seconds
            yield f"w4a16, prompt: {ratio:.2f} of the resident bf16 one", ratio <= PACKED_PROMPT
    for (name, way), ours in results.items():
        if before := results.get((f"{name}, before", way)):
            ratio = ours.seconds / before.seconds
            yield f"{name}, {way}: {ratio:.3f} of the time before", ratio <= NOISE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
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

    with tempfile.TemporaryDirectory() as folder:
        cases = cases_in(Path(folder), arguments)
        first, second = rounds(cases)
        results = run(first)
        if arguments.before:
            # A new process starts with this one's path. Version 0.1.0 has no W4A16.
            sys.path.insert(0, str(arguments.before))
            results |= run({f"{name}, before": it for name, it in cases.items() if name != "w4a16"})
            del sys.path[0]
        results |= run(second)
    link = timing.link_speed()
    print(
        f"{torch.cuda.get_device_name()}, a link of {link / 1e9:.1f} GB/s, "
        f"PyTorch {torch.__version__}, transformers {transformers.__version__}"
    )

    verdicts = [*beside_resident(results, link), *beside_each_other(results)]
    for text, is_met in verdicts:
        print(f"{'met   ' if is_met else 'MISSED'} {text}")
    return 0 if all(is_met for _, is_met in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
