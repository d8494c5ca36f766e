"""Seeded sequences of all that happens to runs. Nothing protected is lost, and status 0 means an unbroken run's result.

Each job is a process of its own. The reference is a plain torch loop over the learning rates and skips of a history.
"""

import copy
import hashlib
import json
import os
import random
import re
import shutil
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from commands import figures, pretrain
from ranks import Exited, Ranks, die
from runs import metrics, tiny_config, train, weights
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from framework import Callback, Trainer, UserError

STEPS = 14
SHARED = (
    f"train.duration={STEPS}",
    "schedule={name: constant, warmup: 0}",
    "data.isolate_documents=false",
    "data.validation=null",
    "eval.every=null",
    "optimizer.max_grad_norm=null",
    "stability.rollback={window: 4, sigma: 1e9, skip_before: 2, limit: 99}",
)
REFUSALS = "has finished already|belongs to another run|keep_steps has|run.init_from: |had other settings up to"
"""What these sequences may be refused for."""


class Diary(Callback):
    """Each step's learning rate, or None if it was skipped. It travels in the checkpoints."""

    def __init__(self):
        self.rates = []

    def on_step(self, run):
        assert len(self.rates) == run.step - 1
        self.rates.append(run.config.optimizer.lr if "train/grad_norm" in run.metrics else None)

    def state_dict(self):
        return {"rates": self.rates}

    def load_state_dict(self, state):
        self.rates = list(state["rates"])


def job(config, spike_at, dies_at):
    """`dies_at` counts the renames, of which one ends each write and begins each deletion."""
    from framework.training import loop

    spikes, renames = [spike_at], count(1)
    loop.is_spike = lambda run: run.step in spikes and not spikes.clear()
    for name in ("rename", "replace"):
        real = getattr(os, name)
        setattr(os, name, lambda *paths, real=real: die() if next(renames) == dies_at else real(*paths))
    outcome = Trainer(config, callbacks=[diary := Diary()]).train()
    return outcome.finished, diary.rates


def contents(folder):
    return {hashlib.sha1(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


@dataclass
class Run:
    folder: Path
    mirror: Path | None
    settings: dict
    accepted: dict = field(default_factory=dict)
    """The settings of the last job that was not refused."""
    promised: list = field(default_factory=list)
    """The history as the last job with status 0 left it."""
    on_disk: set = field(default_factory=set)
    in_mirror: set = field(default_factory=set)
    """The contents that must stay in each place."""
    has_rolled_back: bool = False


class Lab:
    def __init__(self, folder, corpus, draw, reference):
        self.folder, self.corpus, self.draw, self.reference, self.runs = folder, corpus, draw, reference, []
        self.new_run({"optimizer.lr": 3e-3, "checkpoint.every": 2, "checkpoint.keep": 2})

    def new_run(self, settings):
        name = f"run{len(self.runs)}"
        mirror = self.folder / f"{name}-mirror" if self.draw.random() < 0.7 else None
        self.runs.append(run := Run(self.folder / name, mirror, dict(settings), dict(settings)))
        return run

    def config(self, run, *more):
        settings = run.settings | {"checkpoint.mirror": run.mirror, "data.cache_dir": self.folder / "cache"}
        overrides = (f"{key}={json.dumps(value, default=str)}" for key, value in settings.items())
        return tiny_config(run.folder, self.corpus, *SHARED, *overrides, *more)

    def start(self, run, stop=None, spike_at=None, dies_at=None):
        """It returns the refusal, if there is one."""
        config = self.config(run, *([f"run.stop_after_step={stop}"] if stop else []))
        run.has_rolled_back |= bool(spike_at)
        with Ranks(1, lambda: job(config, spike_at, dies_at)) as ranks:
            outcome = ranks.outcome(0)
        print("   ", repr(outcome))
        if isinstance(outcome, UserError) and re.search(REFUSALS, str(outcome)):
            run.settings = dict(run.accepted)
            return outcome
        if not (dies_at and isinstance(outcome, Exited)):
            assert not isinstance(outcome, BaseException), outcome
            self.check_result(run, config, *outcome)
            run.accepted = dict(run.settings)
        return None

    def check_result(self, run, config, finished, rates):
        rates = (
            rates or run.promised
        )  # A finished run takes no step. Its last job may have been killed at the very end.
        if finished and len(rates) < STEPS:
            rates = [
                *rates,
                *(row["train/lr"] if "train/loss" in row else None for row in metrics(config)[len(rates) :]),
            ]
        for step, (now, was) in enumerate(zip(rates, run.promised, strict=False), 1):
            assert now == was or (run.has_rolled_back and None in (now, was)), f"step {step} had {was}, and has {now}"
        assert len(rates) >= len(run.promised) or run.has_rolled_back
        run.promised, run.has_rolled_back = rates, False
        places = [run.folder, *filter(None, [run.mirror])]
        if rates and any(run.folder.glob("checkpoints/step-*")):
            self.reference.check(weights(config), rates)
        for place in places if finished else ():
            self.reference.check(load_file(place / "final/model.safetensors"), rates)
        own = [(row["step"], row["train/lr"]) for row in metrics(config) if "train/loss" in row] if rates else []
        assert (
            own
            == [(step, rate) for step, rate in enumerate(rates, 1) if rate][len(rates) - rates.count(None) - len(own) :]
        )
        for path in run.folder.glob("checkpoints/step-*/rank-00000.safetensors"):
            step = int(path.parent.name[5:])
            if config.checkpoint.keep is None or step in config.checkpoint.keep_steps:
                run.on_disk.add(content := hashlib.sha1(path.read_bytes()).digest())
                run.in_mirror |= {content} if run.mirror else set()

    def check_files(self):
        for run in self.runs:
            assert run.on_disk <= contents(run.folder), f"{run.folder} has lost something"
            assert not run.mirror or run.in_mirror <= contents(run.mirror), f"{run.mirror} has lost something"

    def later_step(self, run):
        return min(STEPS - 1, len(run.promised) + self.draw.randint(1, 4))

    def run(self, run):
        self.start(run)

    def stop(self, run):
        self.start(run, stop=self.later_step(run))

    def kill(self, run):
        spike_at = self.draw.choice([None, self.later_step(run)])
        self.start(run, min(STEPS - 1, self.later_step(run) + 3), spike_at, dies_at=self.draw.randint(1, 45))

    def roll_back(self, run):
        self.start(run, stop=(step := self.later_step(run)) + self.draw.randint(0, 1), spike_at=step)

    def change_a_setting(self, run):
        choices = {
            "optimizer.lr": [1e-3, 5e-3, 8e-3],
            "checkpoint.every": [1, 3, None],
            "checkpoint.keep": [1, 3, None],
            "checkpoint.keep_steps": [[], [self.later_step(run)]],
        }
        for key in self.draw.sample(sorted(choices), 2):
            run.settings[key] = self.draw.choice(choices[key])
        self.stop(run)

    def copy(self, run):
        if not any(run.folder.glob(f"checkpoints/step-{len(run.promised):08}")):
            return
        twin = self.new_run(run.settings)
        twin.accepted, twin.promised, twin.on_disk = dict(run.accepted), list(run.promised), set(run.on_disk)
        twin.has_rolled_back = run.has_rolled_back
        shutil.copytree(run.folder, twin.folder)
        if run.mirror and (run.mirror / "mirror.json").exists():
            own, twin.mirror, before = twin.mirror, run.mirror, contents(run.mirror)
            assert "belongs to another run" in str(self.start(twin)) and contents(run.mirror) == before
            twin.mirror = own

    def branch(self, run):
        if saved := sorted(run.folder.glob("checkpoints/step-*")):
            parent = shutil.copytree(run.folder, self.folder / f"parent{len(self.runs)}")
            step = int(self.draw.choice(saved).name[5:])
            settings = {"run.init_from": parent / f"checkpoints/step-{step:08}", "checkpoint.keep_steps": []}
            child = self.new_run(run.settings | settings | {"optimizer.lr": 2e-3})
            if step < STEPS:
                child.promised, child.has_rolled_back = run.promised[:step], run.has_rolled_back
                self.start(child, stop=step + 1)
            else:
                self.runs.remove(child)

    def lose_the_disk(self, run):
        shutil.rmtree(run.folder, ignore_errors=True)
        run.on_disk = set()
        if not (run.mirror and (run.mirror / "mirror.json").exists()):
            run.promised = []

    def prune(self, run):
        if (self.folder / "cache").exists():
            pretrain("cache", self.folder / "cache", "--prune", "--older-than=0")
        run.settings |= {"checkpoint.keep": 1, "checkpoint.keep_steps": []}
        self.stop(run)

    def leave_a_file(self, run):
        if run.promised and run.folder.exists():
            places = [run.folder, *run.folder.glob("checkpoints/step-*"), *run.folder.glob("final")]
            (self.draw.choice(places) / f"notes-{(text := str(self.draw.random()))}.txt").write_text(text)
            run.on_disk.add(hashlib.sha1(text.encode()).digest())


ACTIONS = {Lab.run: 1, Lab.stop: 4, Lab.kill: 6, Lab.roll_back: 4, Lab.change_a_setting: 5, Lab.copy: 2, Lab.branch: 2}
ACTIONS |= {Lab.lose_the_disk: 3, Lab.prune: 2, Lab.leave_a_file: 4}


class Reference:
    def __init__(self, folder, corpus):
        train(config := tiny_config(folder, corpus, *SHARED, "checkpoint.keep=null", "run.stop_after_step=1"))
        self.model = AutoModelForCausalLM.from_pretrained(
            pretrain("export", folder / "checkpoints/step-00000000").strip()
        )
        steps = (figures("inspect", config.run.dir / "config.yaml", f"--step={step}") for step in range(1, STEPS + 1))
        self.batches = [(torch.tensor(batch["input_ids"]), torch.tensor(batch["labels"])) for batch in steps]

    def check(self, found, rates):
        model = copy.deepcopy(self.model)
        matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == decays] for decays in (True, False))
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
        for rate, (ids, labels) in zip(rates, self.batches, strict=False):
            if rate:
                F.cross_entropy(model(ids).logits.flatten(0, 1), labels.flatten()).backward()
                for group in optimizer.param_groups:
                    group["lr"] = rate
                optimizer.step()
                optimizer.zero_grad()
        off, moved = (
            torch.cat([(weight - other[name]).flatten() for name, weight in model.named_parameters()]).norm()
            for other in (found, self.model.state_dict())
        )
        assert off <= 1e-3 * moved, f"the weights are not those of {rates}"


@pytest.fixture(scope="module")
def reference(tmp_path_factory, corpus):
    return Reference(tmp_path_factory.mktemp("reference"), corpus)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.matrix if seed else pytest.mark.slow) for seed in range(40)]
)
def test_whatever_happens_to_runs_nothing_is_lost_and_status_0_means_an_unbroken_run(tmp_path, corpus, reference, seed):
    lab = Lab(tmp_path, corpus, draw := random.Random(seed), reference)
    for action in draw.choices([*ACTIONS], [*ACTIONS.values()], k=20):
        run = draw.choice(lab.runs[-2:])
        print(action.__name__, run.folder.name, run.mirror and "mirrored", run.settings)
        action(lab, run)
        lab.check_files()
    for run in lab.runs:
        print("to the end", run.folder.name)
        assert not (lab.start(run) and lab.start(run)), "the run cannot be finished"
        assert len(run.promised) == STEPS
    lab.check_files()
