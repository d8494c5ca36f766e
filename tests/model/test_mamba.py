"""Our scan against transformers' stock one."""

import copy
import logging
import sys

import pytest
import torch
from bases import IDS, SIZES
from ranks import on_ranks
from runs import ZERO3, assert_close, log_of, train
from transformers import AutoConfig, AutoModelForCausalLM

from framework.model import mamba

HYBRID = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
FAMILIES = {
    "mamba": SIZES["mamba"],
    "falcon_mamba": SIZES["mamba"],
    "jamba": {**HYBRID, "num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "zamba": {**HYBRID, "num_hidden_layers": 5, "attn_layer_period": 2, "attn_layer_offset": 1},
}


def pair(family="mamba"):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, vocab_size=100, initializer_range=0.3, **FAMILIES[family])
    stock = AutoModelForCausalLM.from_config(config)
    ours = copy.deepcopy(stock)
    mamba.speed_up_scans(ours)
    return stock, ours


def backward(model, length, dtype=None):
    ids = torch.randint(100, (3, length), generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    return {"loss": loss.detach(), **{name: parameter.grad for name, parameter in model.named_parameters()}}


def worst_error(found, expected):
    """Relative to each tensor, since the scan's own parameters have the smallest gradients."""
    return max((found[name] - right).norm() / right.norm().clamp(min=1e-30) for name, right in expected.items())


@pytest.fixture
def scans(monkeypatch):
    """Counts the calls of our scan."""
    calls, scan = [], mamba.selective_scan
    monkeypatch.setattr(mamba, "selective_scan", lambda *a, **k: calls.append(1) or scan(*a, **k))
    return calls


@pytest.mark.parametrize(("family", "length"), [("mamba", 2), ("mamba", 16), *((family, 37) for family in FAMILIES)])
def test_loss_and_gradients_equal_those_of_the_stock_scan(family, length, scans):
    stock, ours = pair(family)
    found, calls = backward(ours, length), len(scans)
    assert worst_error(found, backward(stock, length)) < 1e-4
    assert len(scans) == calls > 0, "only the model that was given our scan uses it"


def test_under_bf16_the_gradients_are_as_near_to_fp32_as_the_stock_ones():
    exact = backward(pair()[0], 37)
    stock, ours = (worst_error(backward(model, 37, torch.bfloat16), exact) for model in pair())
    assert ours < 1.5 * stock


def test_generation_goes_on_from_the_last_state():
    settings = {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    expected, found = (model.eval().generate(IDS, **settings).logits for model in pair())
    torch.testing.assert_close(found, expected)


def test_the_backward_pass_keeps_no_state_for_each_token():
    x, B, A = torch.rand(2, 64, 160, requires_grad=True), torch.rand(2, 16, 160), -torch.rand(64, 16)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
        mamba.selective_scan(x, x, A, B, B)
    assert 0 < sum(kept) < 16 * x.numel() / 2


def test_a_run_uses_it_and_agrees_across_engines(tiny, scans):
    model = "model.config={model_type: mamba, hidden_size: 18, state_size: 5, num_hidden_layers: 2}"
    expected = train(config := tiny("plain", model, "train.duration=3"))
    assert scans
    assert "our chunked scan, because" in log_of(config)
    assert_close(
        train(tiny("zero", model, "train.duration=3", ZERO3, "model.gradient_checkpointing=true"), 2), expected
    )


@pytest.mark.parametrize("loads", [True, False])
def test_installed_kernels_are_used_if_they_load(tmp_path, loads):
    """A stand-in for mamba-ssm, which transformers is told runs on CPU."""
    (tmp_path / "mamba_ssm/ops").mkdir(parents=True)
    kernel = "def mamba_inner_fn(*arguments):\n    raise NotImplementedError('the kernel was called')\n"
    code = kernel if loads else "raise ImportError('undefined symbol')\n"
    (tmp_path / "mamba_ssm/ops/selective_scan_interface.py").write_text(code)

    def work():
        from unittest.mock import patch

        from transformers.integrations import hub_kernels

        sys.path.insert(0, str(tmp_path))
        hub_kernels._PACKAGE_SUPPORTED_DEVICES["mamba_ssm"] = ("cpu",)
        logging.basicConfig(filename=tmp_path / "log", level=logging.INFO, force=True)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("mamba", vocab_size=100, **SIZES["mamba"]))
        with patch("torch.cuda.is_available", return_value=True):
            mamba.speed_up_scans(model)
        backward(model, 4)

    if loads:
        with pytest.raises(NotImplementedError, match="the kernel was called"):
            on_ranks(1, work)
    else:
        on_ranks(1, work)
    assert ("use the CUDA kernels" if loads else "does not load (undefined symbol)") in (tmp_path / "log").read_text()
