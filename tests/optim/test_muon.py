"""Muon equals torch's own, on every engine."""

import pytest
import torch
from layouts import assert_follows
from optimizers import standalone_muon
from runs import ZERO3, assert_close, assert_same_run, saved_tensors, train

from framework import UserError
from framework.config.train import OptimizerConfig
from framework.optim import muon
from framework.optim.build import parameter_groups
from framework.optim.muon import orthogonalize

MIXTURE = (
    "model.config={model_type: mixtral, hidden_size: 12, intermediate_size: 20, num_hidden_layers: 2}",
    *(f"model.config.{key}" for key in ("num_attention_heads=3", "num_key_value_heads=1", "num_local_experts=3")),
    *("optimizer.name=muon", "optimizer.muon_lr_ratio=2", "train.duration=5"),
    "optimizer.groups=[{match: '*.self_attn.*', lr_ratio: 0.5}]",  # DeepSpeed steps each group on its own.
    "train.micro_batch_size=3",  # Experts are balanced within each micro-batch.
)


def test_muon_moves_matrices_as_torchs_muon_does_and_the_rest_as_adamw():
    torch.manual_seed(0)
    start = [torch.randn(24, 8), torch.randn(8, 24), torch.randn(8, 24), torch.randn(30, 8)]
    ours, theirs = ([torch.nn.Parameter(tensor.clone()) for tensor in start] for _ in range(2))
    config = OptimizerConfig(name="muon", lr=0.01)
    groups = parameter_groups(
        dict(zip(ours, ["matrix", "matrix", "matrix", "embedding"], strict=True)), dict.fromkeys(ours, ()), config
    )
    optimizers = [
        standalone_muon(groups, config),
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


def test_normuon_equalises_the_neurons_of_each_matrix_and_keeps_its_norm(monkeypatch):
    monkeypatch.setitem(muon._STACK_ELEMENTS, "cpu", 400)  # The experts are cut into pieces of two and one.
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.zeros(shape)) for shape in [(24, 8), (8, 24), (8, 24), (3, 20, 8)]]
    config = OptimizerConfig(name="muon", normuon=True, lr=1, weight_decay=0, muon_momentum=0)
    groups = parameter_groups(dict.fromkeys(weights, "matrix"), dict.fromkeys(weights, ()), config)
    optimizer = standalone_muon(groups, config)

    def tall(tensors):
        matrices = (matrix for tensor in tensors for matrix in tensor.view(-1, *tensor.shape[-2:]))
        return [matrix.T if len(matrix) == 8 else matrix for matrix in matrices]

    expected, moments = [0] * 6, [0] * 6
    for _ in range(4):
        for weight in weights:
            weight.grad = torch.randn_like(weight) ** 3
        for index, gradient in enumerate(tall(weight.grad for weight in weights)):
            update = orthogonalize(gradient[None])[0]
            moments[index] = 0.95 * moments[index] + 0.05 * update.square().mean(1, keepdim=True)
            normalized = update / moments[index].sqrt()
            expected[index] -= 0.2 * len(update) ** 0.5 * normalized * update.norm() / normalized.norm()
        optimizer.step()
    torch.testing.assert_close(tall(weight.detach() for weight in weights), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("engine", ["train.deepspeed=null", "train.deepspeed=zero2_offload", ZERO3])
def test_muon_makes_the_same_update_on_every_engine_with_experts_too(tiny, engine):
    assert_close(train(tiny("spread", engine, *MIXTURE), 2), train(tiny("alone", *MIXTURE)))


@pytest.mark.parametrize(
    "layouts",
    [
        [(2, "train.deepspeed=null"), (2, ZERO3), (1, "train.deepspeed=null")],
        pytest.param(
            [(3, "train.deepspeed=zero2_offload"), (4, "parallel={replicate: 2, expert: 2}"), (2, "parallel.tensor=2")],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_normuon_resumes_on_other_layouts(tiny, layouts):
    keys = [*MIXTURE, "optimizer.normuon=true", "model.zero_init=['*.down_proj']", "optimizer.eps=1e-6"]
    keys += ["train.global_batch_size=12", "train.micro_batch_size=1"]
    keys += [f"model.config.{key}" for key in ("num_attention_heads=2", "num_key_value_heads=2", "num_local_experts=4")]
    train(alone := tiny("alone", *keys))
    for stop, (ranks, layout) in zip((2, 4, "null"), layouts, strict=True):
        train(moved := tiny("moved", *keys, layout, f"run.stop_after_step={stop}"), ranks)
    assert_follows(moved, alone)
    assert saved_tensors(alone.run.dir)["second_moment/model.layers.0.mlp.experts.down_proj"].shape == (4, 20)


def test_normuon_resumes_bit_for_bit_and_cannot_be_turned_off_on_the_way(tiny):
    keys = ["optimizer.name=muon", "optimizer.normuon=true"]
    train(tiny("stopped", *keys, "run.stop_after_step=3"))
    with pytest.raises(UserError, match=r"optimizer\.normuon was"):
        train(tiny("stopped", keys[0]))
    for config in (configs := [tiny("stopped", *keys), tiny("whole", *keys)]):
        train(config)
    assert_same_run(*configs)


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
