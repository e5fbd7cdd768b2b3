"""Every architecture with experts that transformers can save is read whole, or refused by name."""

import math
import re
import warnings

import pytest
from zoo import architectures, build, uses_the_interface

import hostpin

# transformers saves under the names of the published checkpoint, or under those of its own modules.
FORMS = ("published", "modules")
REFUSED = {
    ("doge", "published"): "there are no experts in it, though config.json gives 6",
    ("doge", "modules"): "there are no experts in it, though config.json gives 6",
    ("jetmoe", "published"): "each behind its own router",
    ("jetmoe", "modules"): "each behind its own router",
    ("ernie4_5_vl_moe", "modules"): "each behind its own router",
}
WARNED = {
    "dots3_note": "served as layers 4 to 7",
    "nllb_moe": "served as layers 4 to 7",
    "qwen3_omni_moe": "served as layers 4 to 7",
    "switch_transformers": "served as layers 4 to 7",
}
if not uses_the_interface("longcat_flash"):
    # Before transformers 5.25, its experts that do nothing are saved with two of three matrices.
    REFUSED["longcat_flash", "modules"] = "holds 8 experts, but its layer has 6"
    WARNED["longcat_flash"] = "expert 6 of layer 0 lacks"


def routed_parameters(model):
    """Goes by the classes of the modules, of which the files say nothing."""
    modules = [it for it in model.modules() if re.search("Experts$|NaiveMoe$", type(it).__name__)]
    routed = (it for it in modules if "Shared" not in type(it).__name__.replace("MoeShared", ""))
    named = (it for module in routed for it in module.named_parameters())
    # A norm after the experts stays with the engine.
    return sum(it.numel() for it in {it for name, it in named if "post_expert_norm" not in name})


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
