"""The kernels that only a GPU has, against plain computations."""

import pytest
import torch
import torch.nn.functional as F
from gpu import ALIGNED, MARKS, comparing_values, on_gpu, train_all
from runs import assert_close, log_of

from framework.model.kernels import attention, cross_entropy
from framework.optim.muon import orthogonalize

pytestmark = MARKS


def errors(found, expected):
    return [((one.double() - other).norm() / other.norm()).item() for one, other in zip(found, expected, strict=True)]


def test_variable_length_attention_has_the_values_and_gradients_of_a_mask():
    def work():
        torch.manual_seed(0)
        bounds = torch.tensor([0, 1, 150, 300, 420, 600, 600, 600], dtype=torch.int32, device="cuda")
        document = torch.bucketize(torch.arange(600, device="cuda"), bounds, right=True).view(2, 1, 300)
        found = []
        for window, size, dropout in [(None, 64, 0.0), (40, 64, 0.0), (40, 20, 0.0), (None, 64, 1e-9), (40, 64, 1e-9)]:
            parts = [torch.randn(2, heads, 300, size, device="cuda").bfloat16().requires_grad_() for heads in (6, 2, 2)]
            exact = [part.detach().double().requires_grad_() for part in parts]
            mask = (document[..., None] == document[..., None, :]).tril().triu(1 - (window or 300))
            ours = attention.attend_within_documents(*parts, attention.Documents(bounds, window), None, dropout)
            theirs = F.scaled_dot_product_attention(*exact, mask, enable_gqa=True).transpose(1, 2)
            seed = torch.randn_like(ours)
            gradients = torch.autograd.grad(ours, parts, seed), torch.autograd.grad(theirs, exact, seed.double())
            found += errors([ours, *gradients[0]], [theirs, *gradients[1]])
        return found

    found = on_gpu(work)
    with comparing_values():
        assert all(error < 1e-2 for error in found), found


def test_the_chunked_loss_equals_cross_entropy_compiled_and_not():
    def work():
        torch.manual_seed(0)
        cross_entropy.CHUNK_ELEMENTS["cuda"] = 2**22
        inputs = [
            torch.randn(shape, device="cuda").bfloat16().requires_grad_() for shape in ((300, 8), (50257, 8), 50257)
        ]
        exact = [part.detach().double().requires_grad_() for part in inputs]
        targets = torch.randint(50257, (300,), device="cuda")
        targets[::7] = -100
        logits = F.linear(*exact)
        theirs = F.cross_entropy(logits, targets, reduction="sum")
        theirs = theirs + 1e-3 * logits[targets >= 0].logsumexp(1).square().sum()
        expected, found = [theirs, *torch.autograd.grad(theirs, exact)], []
        for compiled in (False, True):
            ours, _ = cross_entropy.linear_cross_entropy(*inputs, targets, 1e-3, compiled=compiled)
            found += errors([ours, *torch.autograd.grad(ours, inputs)], expected)
        return found

    found = on_gpu(work)
    with comparing_values():
        assert all(error < 2e-2 for error in found), found


def test_newton_schulz_in_fp16_is_nearer_to_fp64_than_torchs_in_bf16():
    def work():
        from torch.optim._muon import _zeropower_via_newtonschulz as by_torch

        torch.manual_seed(0)
        found = []
        for decay in (0.0, 1.0, 3.0):  # Gradients have a few large singular values and many small ones.
            left = torch.linalg.qr(torch.randn(512, 512))[0] * torch.arange(1, 513) ** -decay
            matrix = (left @ torch.randn(512, 2048)).cuda()
            ours = torch.compile(orthogonalize)(matrix[None], torch.float16)[0]
            exact = orthogonalize(matrix[None].double(), torch.float64)[0]
            found.append(errors([ours, by_torch(matrix, (3.4445, -4.7750, 2.0315), 5, 1e-7)], [exact, exact]))
        return found

    found = on_gpu(work)
    with comparing_values():
        assert all(ours < theirs for ours, theirs in found), found


@pytest.mark.parametrize("name", ["auto", "flex_attention", "flash_attention_2"])
def test_fast_attention_isolates_documents_as_a_mask_does(tiny, name):
    if name.startswith("flash"):
        pytest.importorskip("flash_attn")
    common = [*ALIGNED, "model.config.model_type=mistral", "model.config.sliding_window=9"]
    fast = tiny("fast", *common, f"model.attention={name}", "model.compile=true")
    curves = train_all(fast, tiny("masked", *common, "model.attention=sdpa", "data.isolate_documents=true"))
    assert "documents isolated" in log_of(fast)
    with comparing_values():
        assert_close(*curves, tolerance=3e-2)
