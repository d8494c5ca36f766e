"""`pretrain ladder`."""

import pytest
from commands import call, figures, pretrain, refusal
from pages import Page
from runs import FIXTURES, TINY, curve, metrics, train, weights
from torch.testing import assert_close

from framework import load_config

SETTINGS = ["model.base_width=6", "model.config.num_hidden_layers=1", "optimizer.lr=3e-2", "eval.every=null"]
SETTINGS += ["schedule={warmup: 1, min_lr_ratio: 0}", "checkpoint={every: 3, keep: 1}"]


@pytest.fixture
def ladder(tmp_path, corpus):
    return ["ladder", TINY, f"run.dir={tmp_path / 'ladder'}", f"data.sources.0.path={corpus}", *SETTINGS]


def steps_of(run):
    return [row["step"] for row in metrics(load_config(f"{run['dir']}/config.yaml"))]


def assert_equals_a_separate_run(run, tiny):
    keys = [f"model.width={run['width']}", f"train.duration={run['metrics']['step']}", "schedule.name=wsd"]
    rows = train(alone := tiny(f"alone-{run['metrics']['step']}", *SETTINGS, *keys))
    branch = load_config(f"{run['dir']}/config.yaml")
    assert curve(metrics(branch)) == curve(rows[-len(metrics(branch)) :])
    assert_close(weights(branch), weights(alone), rtol=0, atol=0)


@pytest.mark.slow
def test_a_ladder_branches_its_runs_from_trunks_and_fits_a_law_to_them(ladder, tiny, tmp_path, started_trials):
    command = [*ladder, "--widths=6,12,18", "--tokens-per-parameter=1,1.5,2", "--flops=1e9"]
    found = figures(*command)
    runs = found["trials"]
    assert [(run["width"], run["tokens_per_parameter"]) for run in runs[2:4]] == [(6, 2), (12, 1)]
    for run in runs:
        assert 0 <= run["metrics"]["step"] * 144 - run["parameters"] * run["tokens_per_parameter"] < 144
    assert_equals_a_separate_run(runs[4], tiny)

    sizes = [run["parameters"] for run in (*runs[::3], *runs)]
    spent = sum(size * len(steps_of(run)) for size, run in zip(sizes, found["trunks"] + runs, strict=True))
    assert found["compute_share"] == pytest.approx(spent / sum(r["parameters"] * r["metrics"]["step"] for r in runs))
    assert found["held_out"]["dir"] == runs[-1]["dir"] and found["held_out"]["loss"] == runs[-1]["metrics"]["eval/loss"]
    (best,) = found["best_sizes"]
    assert 6 * best["parameters"]["value"] * best["tokens"]["value"] == pytest.approx(1e9)

    parts = {"": found, ", trial": runs[0], ", fit": found["fit"], ", held out": found["held_out"]}
    parts |= {", best size": best, ", estimate": best["loss"]}
    fields = {f"output of ladder --json{place}: {key}" for place, tree in parts.items() for key in tree}
    assert fields == {line for line in (FIXTURES / "interface.txt").read_text().splitlines() if "of ladder" in line}

    assert f"{found['held_out']['error']:+.2%}" in pretrain(*command)
    assert len(started_trials) == 12
    assert "eval/loss against FLOPs" in Page((tmp_path / "ladder/ladder.html").read_text()).text


@pytest.mark.slow
def test_a_ladder_takes_more_budgets_later_and_says_what_a_fit_needs(ladder, tiny, started_trials):
    figures(*ladder, "--widths=6", "--tokens-per-parameter=1,3")
    found = figures(*ladder, "--widths=6", "--tokens-per-parameter=1,2,3,4")
    first, between, _, last = found["trials"]
    assert steps_of(between)[0] == steps_of(first)[0] > 1
    assert steps_of(last)[0] == steps_of(found["trunks"][0])[-1] + 1
    for run in (between, last):
        assert_equals_a_separate_run(run, tiny)
    assert len(started_trials) == 6 and found["fit"] is None and "A fit needs 7" in found["warnings"][-1]
    assert "optimizer.lr was" in refusal(*ladder, "optimizer.lr=1", "--widths=6", "--tokens-per-parameter=1")


def test_a_warmup_in_percent_cannot_change_and_a_ladder_that_only_diverges_fails(ladder, started_trials):
    command = [
        *ladder,
        "--widths=6",
        "--tokens-per-parameter=2",
        "optimizer.lr=1e30",
        "stability.max_nonfinite_steps=1",
    ]
    status, _, err = call([*command, "schedule.warmup=20%"])
    assert status == 1 and "Every run diverged" in err
    assert "schedule.warmup was" in refusal(*command, "schedule.warmup=60%")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--widths=6,13"], "multiple of 6"),
        (["--widths=6;12"], "numbers with commas"),
        (["--tokens-per-parameter=0,1"], "greater than 0"),
        (["schedule.warmup=100"], "leaves none after the 100 of schedule.warmup"),
        (["train.stages=[{start: 2, global_batch_size: 2}]"], "one batch and one context"),
    ],
)
def test_a_mistake_is_refused_before_a_run_starts(ladder, started_trials, options, message):
    assert message in refusal(*ladder, "--widths=6,12", "--tokens-per-parameter=1,2", *options)
    assert not started_trials


@pytest.mark.slow
def test_a_short_run_of_a_ladder_leaves_out_what_the_config_asks_of_later_steps(ladder, started_trials):
    later = "train.skip_steps=[[2, 2], [900, 901]]", "checkpoint.milestones=[800]", "train.duration=1000"
    later += ("checkpoint.keep_steps=[9, 14]",)
    figures(*ladder, *later, "--widths=6", "--tokens-per-parameter=1")
    runs = figures(*ladder, *later, "--widths=6", "--tokens-per-parameter=1,2")["trials"]
    assert [run["state"] for run in runs] == ["finished"] * 2
