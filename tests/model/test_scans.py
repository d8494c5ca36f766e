"""A package's kernels for scans are used only if they give what the plain functions give."""

import inspect
import logging
from contextlib import closing

import pytest
import torch
from mixtures import keys_of
from probing import configured
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from framework.model.kernels import scans
from framework.model.loss.model_with_loss import ModelWithLoss


@pytest.mark.parametrize("error", [1.0, 1.5])
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("lfm2", "causal_conv1d_fn"),
        ("jamba", "mamba_selective_scan"),
        ("granitemoehybrid", "mamba2_chunk_scan"),
        ("qwen3_next", "torch_chunk_gated_delta_rule"),
        ("kimi_linear", "chunk_kimi_delta_attention"),
    ],
)
def test_an_installed_kernel_is_used_if_it_is_right(family, name, error, monkeypatch, caplog):
    """The plain function, which is right or off by a factor, stands in for a package that runs on CPU."""
    model = AutoModelForCausalLM.from_config(CONFIG_MAPPING[family](**keys_of(family))).eval()
    module, calls, stock = inspect.getmodule(model), [], scans.stock_scan
    plain = scans.plain_scan(module, name)

    def kernel(*arguments, **named):
        calls.append(1)
        result = plain(*arguments, **named)
        return (error * result[0], result[1]) if isinstance(result, tuple) else error * result

    kernel.__wrapped__ = plain
    monkeypatch.setattr(scans, "stock_scan", lambda owner, key: kernel if key == name else stock(owner, key))
    monkeypatch.setattr(scans, "find_spec", lambda package: package == scans.SCANS[name].package or None)
    monkeypatch.setattr(scans.PackageScans, "devices", {"cpu"})
    with closing(ModelWithLoss(model)) as with_loss, caplog.at_level(logging.WARNING):
        configured(with_loss, 96, 17)
        calls.clear()
        model(torch.arange(5)[None], use_cache=False)
    assert (bool(calls), "gives other results" in caplog.text) == (error == 1, error != 1)
    assert getattr(module, name) is stock(module, name)
