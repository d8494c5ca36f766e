"""`model.zero_init`."""

import pytest
import torch
from commands import figures
from runs import assert_same_run, log_of, train, weights
from tiny_families import family

from framework import UserError

ZEROED = "model.zero_init=['*.o_proj.weight', '*.down_proj.weight']"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_named_weights_start_at_zero_and_the_others_as_they_would(tiny, precision):
    keys = ["optimizer.lr=0", "train.duration=1", f"train.precision={precision}"]
    train(plain := tiny("plain", *keys))
    train(zeroed := tiny("zeroed", *keys, ZEROED))
    expected = {name: weight * ("o_proj" not in name and "down" not in name) for name, weight in weights(plain).items()}
    torch.testing.assert_close(weights(zeroed), expected, rtol=0, atol=0)
    assert figures("replay", zeroed.run.dir, "--step=1")["matches"]


def test_a_resume_does_not_zero_them_again(tiny):
    train(tiny("stopped", ZEROED, "run.stop_after_step=3"))
    for config in (configs := [tiny("stopped", ZEROED), tiny("whole", ZEROED)]):
        train(config)
    assert_same_run(*configs)
    assert all(weight.any() for weight in weights(configs[0]).values())


def test_zeros_do_not_hide_from_the_probes_that_documents_see_each_other(tiny):
    train(config := tiny("run", family("mamba"), "model.zero_init=['*.out_proj.weight']", "train.duration=1"))
    assert "documents isolated" not in log_of(config) and "Using: " in log_of(config)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.zero_init=[o_proj]"], "matches no parameter"),
        ([ZEROED, "model.freeze=['*.0.*']"], "frozen and would stay zero"),
        ([ZEROED, "model.pretrained=gpt2"], "would erase pretrained weights"),
    ],
)
def test_a_glob_that_would_do_nothing_or_harm_is_refused(tiny, overrides, message):
    with pytest.raises(UserError, match=message):
        train(tiny("run", *overrides))
