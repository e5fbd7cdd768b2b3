"""Running a model of `hostpin.transformers` beside one of plain transformers."""

import pytest
import torch
import transformers

from hostpin.transformers._load import served_layers

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
PROMPT = torch.arange(1, 25).view(1, -1)
PADDED = torch.tensor([[0, 0, 0, 5, 6], [7, 8, 9, 10, 11]])


def plain(folder, device="cpu", **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device, **options)


def server_of(model):
    return next(iter(served_layers(model).values())).server


def generate(model, prompt, tokens=12, **options):
    prompt = prompt.to(model.device)
    return model.generate(
        prompt,
        attention_mask=(prompt != 0).long(),
        max_new_tokens=tokens,
        min_new_tokens=tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )


def assert_same(model, reference, prompt=PROMPT, tolerance=1e-4, tokens=12, **options):
    """`options` are for `model` alone."""
    ours, theirs = generate(model, prompt, tokens, **options), generate(reference, prompt, tokens)
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=tolerance, atol=tolerance)
    return ours.sequences
