"""The doctor's checks, in their order. Every rank makes them all, and gets the same diagnosis."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from framework.config import Config, dump_config
from framework.data.demand import Demand
from framework.data.encoder import digest, tokenizer_fingerprint
from framework.distributed.environment import read_launch
from framework.distributed.watchdog import Watchdog
from framework.distributed.world import World, load_in_turns
from framework.doctor import machine
from framework.doctor.device import Matmul, SmallStep, seconds_for, try_collectives
from framework.doctor.findings import Diagnosis, Finding, odd_ones_out, reported, slow_ranks, wrong_results
from framework.doctor.machine import check_run_folder, check_tokens
from framework.engine.hardware import Hardware, compute_settings
from framework.engine.split_check import check_split
from framework.model.tokenizer import build_tokenizer
from framework.planning.forecast import plan_without_tokens
from framework.planning.preflight import check_start, checkpoint_bytes, node_bytes
from framework.run.resume_point import ResumePoint, find_start
from framework.system.errors import Failure, UserError, first_line
from framework.system.logs import log_to_console
from framework.training.planner import Planner

_SLOW = {"matmul": {"cuda": 1.15, "cpu": 1.6}, "small step": {"cuda": 1.6, "cpu": 1.6}}
"""A rank is slow if it takes this many times as long as a typical one, in each of the trials."""
_TRIALS = 3


def examine(config: Config) -> Diagnosis:
    launch = read_launch(config.run.dir)
    log_to_console(launch.rank)
    world = World.join(launch)
    with ExitStack() as stack:
        stack.enter_context(compute_settings(config.train, world.device, world.local_size))
        timing = partial(stack.enter_context(Watchdog(config.run, world)).timing, slow=False)
        diagnosis = Diagnosis(world, world.all_gather(_facts(world)))
        found = diagnosis.findings
        found += machine.check_versions([each["versions"] for each in diagnosis.ranks])
        found += odd_ones_out("devices", "The device", [each["device"] for each in diagnosis.ranks], is_problem=False)
        with timing("Trying the collectives"):
            diagnosis.bandwidth, wrong = try_collectives(world)
            found += reported("collectives", world.all_gather(wrong))
        with timing("Reading the config, the tokenizer and the tokens"):
            planner = _check_inputs(config, world, diagnosis)
        with timing("Taking the small step"):
            found += _check_devices(planner, world, diagnosis.ranks)
        with timing("Checking the layout"):
            found += _check_layout(planner, world) if planner else []
    return diagnosis


def _facts(world: World) -> dict[str, Any]:
    name = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "CPU"
    facts = {"rank": world.rank, "host": world.hosts[world.rank], "device": name}
    return facts | machine.limits() | {"versions": machine.versions(world.device)}


def _check_inputs(config: Config, world: World, diagnosis: Diagnosis) -> Planner | None:
    """Add what is wrong to the diagnosis, and return the run's planner if every rank has the same one."""
    point, found = find_start(config, world), diagnosis.findings
    hardware = Hardware.of_job(world)
    planner, tokenizer, failure = load_in_turns(world, lambda: _read(config, point, hardware, world.rank))
    failures = world.all_gather(failure)
    if failure and len(set(map(str, failures))) == 1:
        raise failure
    differences = list(reported("config", [f"The job would not start. {each}" if each else None for each in failures]))
    differences += odd_ones_out("config", "The config's digest", world.all_gather(digest(dump_config(config))[:12]))
    fingerprints = world.all_gather(tokenizer and tokenizer_fingerprint(tokenizer)[:12])
    differences += odd_ones_out("tokenizer", "The tokenizer's fingerprint", fingerprints)
    models = world.all_gather(planner and digest(planner.builder.identity())[:12])
    differences += [] if differences else odd_ones_out("config", "The model's digest", models)
    planner = None if differences else planner
    found += differences
    found += check_run_folder(config, world, planner and checkpoint_bytes(config, planner.cost, planner.engine_config))
    found += check_tokens(config, tokenizer, point.demand(config) if planner else Demand(), world)
    diagnosis.layout = str(planner.engine_config) if planner else None
    if planner and not any(finding.is_problem for finding in found):
        plan = world.run_on_rank0(lambda: plan_without_tokens(planner, tokenizer, [])[1])
        if not all(stage.fits for stage in plan.stages[planner.first_stage :]):
            advice = "By the estimate, a micro-batch does not fit. `pretrain plan` shows what would."
            found.append(Finding("memory", tuple(range(world.size)), advice))
        diagnosis.layout = str(planner.engine_for(plan))
    found += machine.check_limits(world, planner and node_bytes(planner, world.local_size, world.device.type))
    return planner


def _read(config: Config, point: ResumePoint, hardware: Hardware, rank: int) -> tuple[Any, Any, Failure | None]:
    """The planner and the tokenizer, or why this rank has none. A tokenizer that is yet to be trained is None."""
    try:
        try:
            tokenizer = build_tokenizer(config, point.model_folder, may_train=False)
        except UserError:
            if not config.tokenizer.train:
                raise
            tokenizer = None
        return check_start(config, tokenizer, hardware, point, rank), tokenizer, None
    except Failure as failure:
        return None, None, failure


def _check_devices(planner: Planner | None, world: World, ranks: list[dict[str, Any]]) -> Iterator[Finding]:
    """Find slow and wrong devices, and add their measurements to `ranks`."""
    device, works, result, failure = world.device, dict[str, Any](), None, None
    try:
        matmul, step = (
            Matmul(device, planner.engine_config.dtype if planner else torch.float32),
            SmallStep(planner, device),
        )
        matmul()
        matmul.check()
        works, result = {"matmul": matmul, "small step": step}, step.result()
    except RuntimeError as error:
        failure = f"The device fails: {first_line(error)}"
    seconds = {name: _timed(works.get(name), world, limits[device.type]) for name, limits in _SLOW.items()}
    if works:
        matmul.check()
        failure = "A matmul of whole numbers gives a wrong result." if matmul.is_wrong else None
    failures, flops = world.all_gather(failure), world.first_of(matmul.flops if works else None)
    yield from reported("result", failures)
    yield from wrong_results(world.all_gather(result), {rank for rank, each in enumerate(failures) if each})
    for facts, of_matmul, of_step in zip(ranks, *seconds.values(), strict=True):
        facts |= {"matmul_flops": flops and of_matmul and flops / of_matmul, "step_seconds": of_step}
    for name, times in seconds.items():
        for rank, ratio in slow_ranks(times, _SLOW[name][device.type]).items():
            yield Finding("speed", (rank,), f"The {name} is slow: it takes {ratio:.1f} times as long as is typical.")


def _timed(work: Any, world: World, limit: float) -> list[float | None]:
    """Each rank's best time. While any looks slow all try again. On CPU a node's ranks take turns at its cores."""
    turns = 1 if world.device.type == "cuda" else max(map(world.hosts.count, set(world.hosts)))
    turn, times = world.hosts[: world.rank].count(world.hosts[world.rank]) % turns, []
    for _ in range(_TRIALS):
        for now in range(turns):
            times += world.run_on_all(lambda: [seconds_for(work, world.device)] if work and now == turn else [])  # noqa: B023
        best = world.all_gather(min(times, default=None))
        if not slow_ranks(best, limit):
            break
    return best


def _check_layout(planner: Planner, world: World) -> Iterator[Finding]:
    if planner.engine_config.dims.fsdp:
        world.connect()
    try:
        check_split(planner.builder.meta_model, planner.config.model.lora, planner.engine_config.layout, world)
    except UserError as error:
        yield Finding("layout", tuple(range(world.size)), str(error))
