"""The doctor's trials of each rank's device: a matmul, a small training step, and the engines' collectives."""

import logging
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from framework.data.batch import Batch
from framework.distributed.world import World
from framework.engine.hardware import Stopwatch
from framework.engine.matmuls import exact_matmuls
from framework.model.building.builder import ModelBuilder
from framework.model.building.placement import Placement
from framework.model.loss.model_call import MicroBatch
from framework.model.loss.model_with_loss import ModelWithLoss
from framework.model.miniature import VOCABULARY, miniature
from framework.model.structure import context_of
from framework.system.errors import first_line
from framework.system.seeds import seed_everything
from framework.training.planner import Planner

log = logging.getLogger(__name__)


_SECONDS = 0.3
_SIDE = {"cpu": 512, "cuda": 4096}
_SMALL_PARAMETERS = 10**8
_WIDTH = 64
_VALUES_SENT = {"cpu": 2**20, "cuda": 2**26}
_REPEATS = 3


class Matmul:
    """A matmul whose sums are small whole numbers, exact in every dtype, and are checked against NumPy's."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        side = _SIDE[device.type]
        left, right = np.random.default_rng(0).integers(-1, 2, (2, side, side)).astype(np.float32)
        left[:, 256:] = 0
        self._expected = torch.from_numpy(left[:, :256] @ right[:, :256].T).to(device, dtype)
        self._operands = [torch.from_numpy(each).to(device, dtype) for each in (left, right)]
        self.flops, self.is_wrong = 2 * side**3, False

    def __call__(self) -> None:
        self._result = F.linear(*self._operands)

    def check(self) -> None:
        self.is_wrong |= not torch.equal(self._result, self._expected)


class SmallStep:
    """A forward and a backward pass in fp32, of a small model of the run's family or of a user's small module."""

    def __init__(self, planner: Planner | None, device: torch.device) -> None:
        if planner:
            try:
                self._set_up(*_small_model(planner), planner.config.data.seq_len, device)
                return
            except Exception as error:  # noqa: BLE001 - A family's sizes may depend on each other in any way.
                log.info("The small step is that of a Llama, since the run's model has none (%s)", first_line(error))
        config = AutoConfig.for_model("llama", num_hidden_layers=2, num_attention_heads=8)
        with torch.device("meta"):
            llama = AutoModelForCausalLM.from_config(config)
        self._set_up(_miniature(llama), VOCABULARY, _WIDTH, device)

    def _set_up(self, model: nn.Module, tokens: int, seq_len: int, device: torch.device) -> None:
        width = min(_WIDTH, seq_len, context_of(model) or _WIDTH)
        ids = np.random.default_rng(0).integers(tokens, size=(4, width + 1))
        batch = Batch(ids[:, :-1], ids[:, 1:], np.tile(np.arange(width), (4, 1)), ids.size)
        self._model, self._micro = model.to(device).eval(), MicroBatch.of(batch, slice(None), device)
        self()

    def __call__(self) -> None:
        seed_everything("doctor")
        self._model.zero_grad()
        with exact_matmuls(), closing(ModelWithLoss(self._model)) as module:
            self._loss = module(self._micro).total / self._micro.targets
            self._loss.backward()

    def result(self) -> list[float]:
        """The loss and the gradient's norm as logarithms, and the gradient's direction along some random ones."""
        gradient = torch.cat([p.grad.flatten() for p in self._model.parameters() if p.grad is not None]).double().cpu()
        signs = torch.from_numpy(np.random.default_rng(1).choice([-1.0, 1.0], len(gradient)))
        directions = torch.stack([part.sum() for part in (gradient * signs).chunk(64)]) / gradient.norm()
        return [self._loss.log().item(), gradient.norm().log().item(), *directions.tolist()]


def _small_model(planner: Planner) -> tuple[nn.Module, int]:
    """A small model of the run's kind, and the size of its vocabulary."""
    if planner.config.model.factory and planner.cost.parameters <= _SMALL_PARAMETERS:
        return ModelBuilder(planner.config, planner.tokenizer).build(Placement()), planner.builder.tokens
    if not isinstance(planner.builder.meta_model, PreTrainedModel):
        raise ValueError("it is a large module of your own")
    return _miniature(planner.builder.meta_model), VOCABULARY


def _miniature(meta_model: Any) -> nn.Module:
    return miniature(meta_model, None, seq_len=_WIDTH, tensor=1, narrow=True, seed=0)


def seconds_for(work: Callable[[], None], device: torch.device) -> float:
    """The mean time of a call. The best time would hide a device that is throttled now and then."""
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SECONDS:
        for _ in range(batch := 10 if device.type == "cuda" else 1):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        calls += batch
    return elapsed / calls


def try_collectives(world: World) -> tuple[dict[str, float], str | None]:
    """Each collective's bandwidth in bytes that a rank sends per second, and a message if a result is wrong here."""
    ranks, device = world.size, world.device
    if ranks == 1:
        return {}, None
    places = torch.arange(ranks, device=device, dtype=torch.float32)[:, None]
    pattern = (torch.arange(-(-_VALUES_SENT[device.type] // ranks), device=device) % 7).float()

    def sent_by(rank: Tensor | int, to: Tensor | int) -> Tensor:
        """Small whole numbers, whose sums are exact in any order."""
        return pattern + rank + 2 * to

    own, summed = sent_by(world.rank, places), ranks * sent_by(0, places) + ranks * (ranks - 1) // 2

    def all_reduce(result: Tensor) -> None:
        dist.all_reduce(result.copy_(own))

    trials: dict[str, tuple[Callable[[Tensor], object], Tensor, int]] = {
        "all_reduce": (all_reduce, summed, 2),
        "all_gather": (lambda result: dist.all_gather(list(result), own[0]), sent_by(places, 0), 1),
        "reduce_scatter": (lambda result: dist.reduce_scatter(result, list(own)), summed[world.rank], 1),
        "all_to_all": (lambda result: dist.all_to_all_single(result, own), sent_by(places, world.rank), 1),
    }
    rates, wrong = {}, []
    for name, (run, expected, passes) in trials.items():
        times = []
        for _ in range(_REPEATS):
            result = torch.full_like(expected, -1)
            dist.all_reduce(torch.zeros(1, device=device))  # The ranks start together.
            with Stopwatch(device) as watch:
                run(result)
            times.append(watch.seconds)
            wrong += [] if torch.equal(result, expected) else [name]
        rates[name] = passes * own.nbytes * (ranks - 1) / ranks / max(world.all_gather(min(times)))
    return rates, f"The result of {', '.join(dict.fromkeys(wrong))} is wrong." if wrong else None
