"""Runs on a GPU. A process that uses CUDA cannot be forked, so each test starts one, and does all its runs there."""

import os
from contextlib import nullcontext, suppress

import pytest
import torch
from ranks import on_ranks
from runs import metrics

from framework import Trainer

MARKS = [pytest.mark.gpu, pytest.mark.timeout(560)]
ALIGNED = [f"model.config.{key}" for key in ("hidden_size=96", "head_dim=32", "intermediate_size=128")]
"""Sizes that every fast kernel takes."""


def comparing_values():
    """The null GPU computes nothing, so there a test goes on after such a comparison has failed or lacked a value."""
    return suppress(AssertionError, KeyError) if "NULL_GPU_RUNTIME" in os.environ else nullcontext()


def on_gpu(work, ranks=1):
    return on_ranks(min(ranks, torch.cuda.device_count()), work, timeout=540, fresh=True)[0]


def train_all(*configs, ranks=1, given=dict):
    """Each run's rows of metrics. `given()` makes the Trainer's other arguments."""

    def work():
        for config in configs:
            torch.compiler.reset()
            Trainer(config, **given()).train()

    on_gpu(work, ranks)
    return [metrics(config) for config in configs]
