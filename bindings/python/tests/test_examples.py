"""The Python blocks of the manual, run as they stand."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import tokenizers
import transformers

ROOT = Path(__file__).parents[3]
# transformers takes a folder of this name before the hub's model.
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """The real model if there is one, or else a tiny one with its layers and experts."""
    if real := os.environ.get("HOSTPIN_TEST_MODEL"):
        return Path(real).resolve()
    folder = tmp_path_factory.mktemp("granite")
    geometry = {"num_hidden_layers": 24, "num_local_experts": 32, "num_experts_per_tok": 8}
    tiny.model("granitemoe", **geometry).bfloat16().save_pretrained(folder)
    letters = tokenizers.models.BPE({chr(code): code for code in range(128)}, [])
    tokenizer = transformers.TokenizersBackend(tokenizer_object=tokenizers.Tokenizer(letters))
    tokenizer.chat_template = "{{ messages[-1].content }}"
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("page", ["docs/python.md", "docs/transformers.md", "README.md"])
def test_a_pages_examples_run_in_order(page, granite, tmp_path):
    text = (ROOT / page).read_text(encoding="utf-8")
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert blocks, f"{page} has no Python example"
    for link in (tmp_path / GRANITE, tmp_path / "granite"):
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(granite, target_is_directory=True)
    (tmp_path / "example.py").write_text("\n".join(blocks), encoding="utf-8")
    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, check=True)
