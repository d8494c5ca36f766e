"""fp8, which a CPU emulates."""

import pytest
import torch
from bases import load_strictly, logits_of
from runs import DROPOUT, ZERO3, At, assert_same_run, log_of, train
from spies import During, Operators

from framework.system.errors import UserError

SIZES = ["model.config.hidden_size=48", "model.config.intermediate_size=48", "model.config.head_dim=16"]
FP8 = [*SIZES, "model.fp8=true", "train.precision=bf16"]


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [(1, []), pytest.param(2, [ZERO3, "model.gradient_checkpointing=selective"], marks=pytest.mark.slow)],
)
def test_it_trains_near_bf16_and_resumes_bit_for_bit(tiny, ranks, overrides):
    rows = train(unbroken := tiny("unbroken", *FP8, DROPOUT, *overrides), ranks)
    assert "14 linear layers compute in fp8, emulated on CPU" in log_of(unbroken)
    for stop in (3, "null"):
        train(broken := tiny("broken", *FP8, DROPOUT, *overrides, f"run.stop_after_step={stop}"), ranks)
    assert_same_run(broken, unbroken)
    plain = train(tiny("bf16", *FP8, DROPOUT, *overrides, "model.fp8=false"), ranks)
    assert (
        0 < max(abs(row["train/loss"] / other["train/loss"] - 1) for row, other in zip(rows, plain, strict=True)) < 0.02
    )


def test_only_training_is_in_fp8_and_the_export_is_a_stock_model(tiny):
    config, operators, seen = tiny("run", *FP8), Operators(), []
    ids = torch.arange(12)[None]
    train(config, callbacks=[During(2, operators), At(8, lambda run: seen.append(logits_of(run.model, ids)))])
    types = {getattr(result, "dtype", None) for _, _, result in operators.calls}
    assert {torch.float8_e4m3fn, torch.float8_e5m2} <= types
    assert torch.equal(seen[0], logits_of(load_strictly(config.run.dir / "final"), ids))


def test_a_model_without_a_layer_for_it_is_refused(tiny):
    with pytest.raises(UserError, match="multiples of 16"):
        train(tiny("run", "model.fp8=true"))
