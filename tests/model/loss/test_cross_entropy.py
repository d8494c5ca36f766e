"""The chunked loss equals torch's cross-entropy, in a fraction of its memory."""

import itertools

import pytest
import torch
from probing import configured
from step_reference import llama

from framework import plan
from framework.engine import matmuls
from framework.model.kernels import cross_entropy
from framework.model.loss.model_with_loss import ModelWithLoss


@pytest.fixture(params=["MKL", "oneDNN"])
def either_library(request, monkeypatch):
    """The matmuls of a job on a processor where MKL is fast, and on one where it is not."""
    monkeypatch.setattr(matmuls, "_mkl_is_slow", lambda: request.param == "oneDNN")
    with matmuls.fast_matmuls(torch.device("cpu")):
        yield


@pytest.mark.parametrize(
    ("dtype", "tile", "compiled"),
    [
        (torch.float32, 7, False),
        (torch.bfloat16, 7, False),
        (torch.float32, 50, False),
        pytest.param(torch.float32, 50, True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("transform", [(1.0, None), (0.25, None), (0.5, 90.0)], ids=str)
@pytest.mark.usefixtures("either_library")
def test_the_chunked_loss_takes_a_bias_a_scale_a_cap_and_logits_far_from_zero(
    monkeypatch, dtype, tile, compiled, transform
):
    monkeypatch.setattr(cross_entropy, "_CPU_TILE", tile)
    torch.manual_seed(0)
    inputs = [
        tensor.to(dtype).requires_grad_() for tensor in (torch.randn(33, 8), torch.randn(50, 8), torch.randn(50) - 120)
    ]
    (scale, cap), targets, logits = transform, torch.randint(50, (33,)), inputs[0] @ inputs[1].T + inputs[2]
    logits = (cap * torch.tanh(logits * (scale / cap)) if cap else scale * logits).float()
    settings = {"transform": cross_entropy.LogitTransform(scale, cap), "compiled": compiled}
    ours, each = cross_entropy.linear_cross_entropy(*inputs, targets, 1e-3, **settings)
    theirs = (
        torch.nn.functional.cross_entropy(logits, targets, reduction="sum") + 1e-3 * logits.logsumexp(1).square().sum()
    )
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        each, torch.nn.functional.cross_entropy(logits, targets, reduction="none"), atol=1e-4, rtol=0
    )
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, inputs) for loss in (ours, theirs)), atol=tolerance, rtol=tolerance
    )


@pytest.mark.parametrize("tile", [cross_entropy._CPU_TILE, 50_000], ids=["in tiles", "whole, as on a GPU"])
@pytest.mark.usefixtures("either_library")
def test_the_chunked_loss_never_holds_the_full_logits(monkeypatch, tile):
    monkeypatch.setattr(cross_entropy, "_CPU_TILE", tile)
    hidden, weight = torch.randn(2048, 8, requires_grad=True), torch.randn(50_000, 8, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        cross_entropy.linear_cross_entropy(hidden, weight, None, torch.randint(50_000, (2048,)), 0.0)[0].backward()
    # The loss is one operator, so only the raw events show what it allocates and frees again.
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    assert 0 < max(itertools.accumulate(changes)) < 2048 * 50_000 * 4 / 5


@pytest.mark.parametrize("flaw", [None, "gradient", "failure"])
def test_the_compiled_loss_is_used_only_if_it_agrees_with_the_plain_one(monkeypatch, flaw):
    def kernel(logits, targets, *settings):
        if flaw == "failure":
            raise RuntimeError("no such kernel")
        return cross_entropy._logits_to_gradient(logits, targets.roll(1 if flaw else 0), *settings)

    monkeypatch.setattr(cross_entropy, "compiled_once", lambda _: kernel)
    monkeypatch.setattr(plan, "FUSING_DEVICES", {"cpu"})
    configured(module := ModelWithLoss(llama().eval()), 20, 17, plan=plan.Plan(compiled=True))
    names = [kernel.name for kernel in module.loss_config.kernels if "loss" in kernel.name]
    assert names == ["chunked loss", *["compiled loss"] * (not flaw)]
    module.close()
