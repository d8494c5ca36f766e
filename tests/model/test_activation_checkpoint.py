"""Selective checkpointing."""

import pytest
from runs import DROPOUT, ZERO3, assert_same_run, train
from spies import During, Operators


@pytest.mark.parametrize(("ranks", "overrides"), [(1, ["train.precision=bf16"]), (2, [ZERO3])])
def test_it_changes_no_bit_and_resumes(tiny, ranks, overrides):
    train(plain := tiny("plain", DROPOUT, *overrides), ranks)
    for stop in (3, "null"):
        selective = [*overrides, "model.gradient_checkpointing=selective", f"run.stop_after_step={stop}"]
        train(broken := tiny("broken", DROPOUT, *selective), ranks)
    assert_same_run(broken, plain)


def test_it_recomputes_only_the_matmuls_that_widen_and_no_attention(tiny):
    counts = {}
    for setting in ("false", "selective", "true"):
        config = tiny(setting, f"model.gradient_checkpointing={setting}", "train.duration=2")
        train(config, callbacks=[During(2, operators := Operators())])
        counts[setting] = operators.counts["mm"], operators.counts["_scaled_dot_product_flash_attention_for_cpu"]
    matmuls, attentions = counts["false"]
    assert counts["selective"] == (matmuls + 2 * 2, attentions)
    assert counts["true"][0] > counts["selective"][0] and counts["true"][1] == 2 * attentions == 4
