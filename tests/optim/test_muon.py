"""Muon equals torch's own, on every engine."""

import pytest
import torch
from runs import ZERO3, assert_close, train

from framework.config.optimizer import OptimizerConfig
from framework.distributed.parallel_dims import ParallelDims
from framework.optim.groups import parameter_groups
from framework.optim.muon import Muon, orthogonalize


def test_muon_moves_matrices_as_torchs_muon_does_and_the_rest_as_adamw():
    torch.manual_seed(0)
    start = [torch.randn(24, 8), torch.randn(8, 24), torch.randn(8, 24), torch.randn(30, 8)]
    ours, theirs = ([torch.nn.Parameter(tensor.clone()) for tensor in start] for _ in range(2))
    config = OptimizerConfig(name="muon", lr=0.01)
    groups = parameter_groups(
        dict(zip(ours, ["matrix", "matrix", "matrix", "embedding"], strict=True)), dict.fromkeys(ours, ()), config
    )
    optimizers = [
        Muon(groups, config, ParallelDims(), torch.device("cpu"), torch.float32),
        torch.optim.Muon(theirs[:3], lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[3:], lr=0.01, betas=(0.9, 0.95), weight_decay=0.1),
    ]
    for _ in range(5):
        for mine, other in zip(ours, theirs, strict=True):
            other.grad = torch.randn_like(mine)
            mine.grad = other.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for first, mine, other in zip(start, ours, theirs, strict=True):
        # torch orthogonalises in bf16.
        assert (mine - other).norm() < 0.02 * (other - first).norm()
    torch.testing.assert_close(ours[3], theirs[3])


@pytest.mark.parametrize("engine", ["train.deepspeed=null", "train.deepspeed=zero2_offload", ZERO3])
def test_muon_makes_the_same_update_on_every_engine_with_experts_too(tiny, engine):
    model = "model.config={model_type: mixtral, hidden_size: 12, intermediate_size: 20, num_hidden_layers: 2, "
    model += "num_attention_heads: 3, num_key_value_heads: 1, num_local_experts: 3}"
    overrides = ["optimizer.name=muon", "optimizer.muon_lr_ratio=2", model, "train.duration=5"]
    overrides.append("train.micro_batch_size=3")  # Experts are balanced within each micro-batch.
    assert_close(train(tiny("spread", engine, *overrides), 2), train(tiny("alone", *overrides)))


@pytest.mark.parametrize("decay", [0.0, 1.0, 3.0])
def test_the_gram_form_equals_the_plain_iteration_and_in_fp16_beats_that_in_bf16(decay):
    """Gradients have a few large singular values and many small ones."""
    torch.manual_seed(0)
    matrix = (torch.linalg.qr(torch.randn(96, 96))[0] * torch.arange(1, 97) ** -decay) @ torch.randn(96, 384)

    def plain(dtype):
        x = (matrix / matrix.norm()).to(dtype)
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
        return x

    def error(found):
        return (found.double() - plain(torch.float64)).norm() / plain(torch.float64).norm()

    assert error(orthogonalize(matrix[None])[0]) < 1e-4
    assert error(orthogonalize(matrix[None], torch.float16)[0]) < error(plain(torch.bfloat16))
