"""A sample of `tests/support/families.py`, which `make test-matrix` runs in full."""

import re

import families
import pytest
from family_exports import STARTS
from runs import ROOT

DENSE = "llama gpt2 gpt_neox qwen3 gemma2 gemma3_text gemma4_text cohere granite olmo2 phi3 falcon opt mpt bert mbart"
MIXTURES = "mixtral qwen3_moe gpt_oss jetmoe deepseek_v3 deepseek_v32 llama4_text ergo"
HYBRIDS = "mamba2 jamba bamba lfm2 qwen3_next"
WRAPPERS = "gemma3 qwen3_5 got_ocr2 fuyu"
EVERY_START = ["llama", "gemma4_text", "qwen3_moe", "gemma3"]
REFUSED = ["xlnet", "xlm"]


def listed(heading):
    row = re.search(rf"^\| {heading}.*? \| (.*) \|$", (ROOT / "docs/families.md").read_text(), re.M)
    return re.findall(r"`(.*?)`", row[1])


@pytest.mark.parametrize("name", f"{DENSE} {MIXTURES} {HYBRIDS} {WRAPPERS}".split())
@pytest.mark.slow
def test_the_first_gradients_and_the_exports_logits_are_those_of_transformers(name, tmp_path):
    starts = [*STARTS] if name in EVERY_START else [[*STARTS][len(name) % len(STARTS)]]
    assert families.verdict(name, tmp_path, starts) == ("equal", "")
    assert name in listed("Equal")


@pytest.mark.parametrize("name", REFUSED)
def test_a_family_that_sees_later_tokens_is_refused_with_that_cause(name, tmp_path):
    verdict, cause = families.verdict(name, tmp_path)
    assert verdict == "refused" and "is not causal" in cause and name in listed("Refused")
