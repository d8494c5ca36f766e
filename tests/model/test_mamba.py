"""Our scan against transformers' stock one."""

from contextlib import nullcontext

import pytest
import torch
from bases import IDS, SIZES
from runs import ZERO3, assert_close, log_of, train
from transformers import AutoConfig, AutoModelForCausalLM

from framework.model.kernels import mamba
from framework.model.kernels import scans as scan_kernels

HYBRID = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
FAMILIES = {
    "mamba": SIZES["mamba"],
    "falcon_mamba": SIZES["mamba"],
    "jamba": {**HYBRID, "num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "zamba": {**HYBRID, "num_hidden_layers": 5, "attn_layer_period": 2, "attn_layer_offset": 1},
}


def model_of(family="mamba"):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, vocab_size=100, initializer_range=0.3, **FAMILIES[family])
    return AutoModelForCausalLM.from_config(config)


def stock_and_ours(work, family="mamba"):
    results = []
    for is_ours in (False, True):
        model = model_of(family)
        with scan_kernels.plain_scans(model) if is_ours else nullcontext():
            results.append(work(model))
    return results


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
    monkeypatch.setattr(scan_kernels, "selective_scan", lambda *a, **k: calls.append(1) or scan(*a, **k))
    return calls


@pytest.mark.parametrize(("family", "length"), [("mamba", 2), ("mamba", 16), *((family, 37) for family in FAMILIES)])
def test_loss_and_gradients_equal_those_of_the_stock_scan(family, length, scans):
    (expected, before), (found, after) = stock_and_ours(lambda model: (backward(model, length), len(scans)), family)
    assert worst_error(found, expected) < 1e-4
    assert after > before == 0


def test_under_bf16_the_gradients_are_as_near_to_fp32_as_the_stock_ones():
    exact = backward(model_of(), 37)
    stock, ours = stock_and_ours(lambda model: worst_error(backward(model, 37, torch.bfloat16), exact))
    assert ours < 1.5 * stock


def test_generation_goes_on_from_the_last_state():
    settings = {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    expected, found = stock_and_ours(lambda model: model.eval().generate(IDS, **settings).logits)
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
    assert "scans in plain torch" in log_of(config)
    assert_close(
        train(tiny("zero", model, "train.duration=3", ZERO3, "model.gradient_checkpointing=true"), 2), expected
    )
