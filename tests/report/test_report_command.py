import json
import math
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from commands import pretrain, refusal
from pages import MARKUP, Page
from runs import At, metrics, train, write_corpus

from framework.report.charts import SHADES, heat_maps
from framework.report.history import History, Series
from framework.system.run_folder import RunFolder


def report(*arguments):
    return Path(pretrain("report", *arguments).strip())


def page_of(*arguments):
    return Page(report(*arguments).read_text())


@pytest.fixture
def marked_up(copy_of):
    """A run with markup wherever a user's text can be."""
    run = copy_of("plain")
    folder = RunFolder(run.rename(run.with_name("<b>run")))
    folder.events.append({"step": 24, "event": "sample", "prompt": "<i>prompt", "text": MARKUP + "\ud800"})
    folder.events.append({"step": 24, "event": "stop", "reason": "<u>reason"})
    folder.metrics.append({"step": 25, "eval/<s>$\\source$/loss": 1.0})
    folder.config.write_text(folder.config.read_text() + "# <em>comment\n")
    return folder.path


def test_a_users_text_is_escaped_and_nothing_is_fetched(marked_up):
    page = page_of(marked_up)
    for text in (MARKUP, "<b>run", "<i>prompt", "<u>reason", "<s>$\\source$", "<em>comment"):
        assert text in page.text
    assert not any(map(page.count, ("script", "img", "link", "iframe", "i", "u", "s", "em")))
    links = [
        value for _, attributes in page.tags for name, value in attributes.items() if name.endswith(("href", "src"))
    ]
    assert links and all(link.startswith("#") for link in links)


@pytest.mark.slow
def test_a_browser_shows_markup_as_text(marked_up, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser:
        pytest.skip("needs Chromium")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", report(marked_up).as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout)
    assert MARKUP in page.text
    assert (page.count("svg"), page.count("script"), page.count("img")) == (7, 0, 0)


def test_a_live_run_is_reported_with_its_resume_skips_and_checkpoints(tiny):
    train(tiny("run", "train.skip_steps=[[2, 2]]", "run.stop_after_step=3"))
    config, pages = tiny("run", "train.skip_steps=[[2, 2]]"), []
    train(config, callbacks=[At(7, lambda run: pages.append(page_of(config.run.dir)))])
    (page,) = pages
    assert "running" in page.text and "6 of 8" in page.text and f"{metrics(config)[5]['train/loss']:.4f}" in page.text
    marks = {name: page.count(id=f"{name}-marks") for name in ("resume", "skip", "checkpoint", "rollback")}
    assert marks == {"resume": 6, "skip": 6, "checkpoint": 6, "rollback": 0}


def test_sources_stages_layers_tasks_and_callbacks_metrics_are_plotted(tiny, tmp_path):
    keys = [
        f"data.sources.1={{name: <i>other, path: {write_corpus(tmp_path / 'other.jsonl', seed=1)}}}",
        "log.layers=1",
    ]
    own = At(3, lambda run: run.log({"<u>probe": 1, "tasks/sums/acc": 0.5, "layers/<s>extra/grad_norm": math.nan}))
    train(config := tiny("run", *keys, "train.stages=[{start: 4, global_batch_size: 2}]"), callbacks=[own])
    page = page_of(config.run.dir)
    for text in (
        "Training loss of source",
        "<i>other",
        "<u>probe",
        "sums/acc",
        "model.layers.1",
        "<s>extra",
        "global_batch_size 2",
    ):
        assert text in page.text
    assert page.count(id="stage-marks") == 10 and not any(map(page.count, "ius"))
    assert sum("heat-map" in attributes.get("class", "") for _, attributes in page.tags) == 5


def test_a_heat_map_keeps_one_rows_spike_in_its_layer_and_place(copy_of):
    folder = RunFolder(copy_of("plain"))
    rows = ({"step": n, "layers/a/grad_norm": 1e-3, "layers/b/grad_norm": 9 if n == 601 else 2} for n in range(1, 1201))
    folder.metrics.path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    (found,) = heat_maps(History.read(folder.path, "run"))
    assert found.layers == [("a", 1e-3), ("b", 2)]
    assert found.paths == {SHADES[4]: "M0 0h120v1H0zM0 1h60v1H0zM61 1h59v1H61z", SHADES[-1]: "M60 1h1v1H60z"}


def test_a_mixtures_report_has_the_load_of_each_expert(tiny):
    mixture = "model.config.model_type=mixtral", "model.config.num_local_experts=5", "train.duration=2"
    rows = train(config := tiny("run", *mixture, "model.config.hidden_size=16", "model.config.intermediate_size=24"))
    step, loads = (history := History.read(config.run.dir, "run")).expert_loads
    assert max(max(each) * 5 / sum(each) for each in loads.values()) == rows[-1]["train/expert_imbalance"]
    assert [(len(found.layers), found.columns) for found in heat_maps(history)] == [(2, 5)]
    assert f"Tokens of each expert in step {step}" in page_of(config.run.dir).text


def test_a_killed_run_is_not_called_running(copy_of):
    RunFolder(run := copy_of("plain")).update_status(state="running")
    shutil.rmtree(run / "final")
    assert "it was killed" in page_of(run).text


def test_partial_rows_missing_values_and_a_run_without_rows_are_reported(copy_of):
    folder = RunFolder(copy_of("plain"))
    folder.metrics.append({"step": 25, "train/loss": None, "train/grad_norm": None})
    folder.events.append({"step": 20, "event": "rollback", "spike": 23, "skips": [21, 23]})
    with folder.metrics.path.open("a") as file:
        file.write('{"step": 26, "train/lo')
    page = page_of(folder.path)
    assert "not finite" in page.text and "steps 21 to 23 are skipped" in page.text and page.count(id="rollback-marks")
    folder.metrics.path.unlink()
    assert "No metrics have been logged yet" in page_of(folder.path).text


def test_runs_are_overlaid_with_the_keys_in_which_they_differ(trained, tmp_path):
    runs = [trained(kind).run.dir for kind in ("plain", "module")]
    html = report(*runs, "--out", tmp_path / "both.html").read_text()
    first_chart = html[html.index("<svg") : html.index("</svg>")]
    assert "#2a6fdb" in first_chart and "#e8710a" in first_chart
    differences = Page(html.partition('id="differences"')[2].partition("</section>")[0]).text
    assert "optimizer.lr0.020.003" in differences and "data.seq_len" not in differences
    assert all(f"{run.parent.name}/run" in differences for run in runs)


def test_downsampling_keeps_means_and_spikes():
    values = np.ones(1000)
    values[[3, 777]], values[10:20] = [math.nan, 101], math.nan
    steps, means, lows, highs = Series(np.arange(1000.0), values).downsampled(100)
    assert (steps[77], means[77], lows[77], highs[77]) == (774.5, 11, 1, 101)
    assert means[0] == 1 and math.isnan(means[1])


@pytest.mark.slow
def test_a_million_rows_give_a_small_page(copy_of):
    folder = RunFolder(copy_of("plain"))
    losses = enumerate(np.random.default_rng(0).uniform(2, 3, 10**6).tolist(), 1)
    folder.metrics.path.write_text("".join(f'{{"step": {step}, "train/loss": {loss:.3f}}}\n' for step, loss in losses))
    facts = {"reason": "why", "bytes": 1, "write_seconds": 1, "prompt": "p", "text": "text " * 40}
    events = (
        {"step": step, "event": kind} for step in range(0, 10**6, 100) for kind in ("skip", "checkpoint", "sample")
    )
    folder.events.path.write_text("".join(json.dumps(event | facts) + "\n" for event in events))
    html = report(folder.path).read_text()
    assert "1,000,000" in html and "40 of 10,000 samples" in html
    assert len(html) < 300_000 and Page(html).count() < 3000


def test_only_a_report_is_overwritten(copy_of, tmp_path):
    run = copy_of("plain")
    assert report(run) == report(run) == run / "report.html"
    before = (run / "config.yaml").read_text()
    assert "is left as it is" in refusal("report", run, "--out", run / "config.yaml")
    assert (run / "config.yaml").read_text() == before
    assert "not a run's folder" in refusal("report", tmp_path)
