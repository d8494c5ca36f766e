"""A plan as the terminal shows it, and as JSON."""

import json
from dataclasses import asdict, astuple
from typing import Any

from framework.config import Config
from framework.planning.forecast import Forecast, Setting
from framework.system.formatting import count, duration, size, table, three_digits

_UNKNOWN = "unknown"


def as_json_text(forecast: Forecast) -> str:
    def described(setting: Setting) -> dict[str, Any]:
        return {
            "deepspeed": setting.deepspeed,
            "gradient_checkpointing": setting.gradient_checkpointing,
            "parallel": setting.parallel.model_dump(),
            "micro_batch_size": setting.engine.micro_batch,
            "host": setting.host,
            "total": setting.total,
            "traffic": setting.traffic,
            "step_seconds": setting.seconds,
            "fits": setting.fits,
        } | asdict(setting.memory)

    keys = ("checkpoint_bytes", "export_bytes", "node_bytes", "peak_flops", "mfu", "hours", "notes")
    figures = {key: getattr(forecast, key) for key in keys}
    figures |= {
        key: getattr(forecast.cost, key) for key in ("parameters", "active_parameters", "trainable", "flops_per_token")
    }
    figures |= {
        "precision": forecast.plan.precision,
        "ranks": forecast.hardware.ranks,
        "capacity": forecast.hardware.capacity,
        **asdict(forecast.budget),
    }
    for source in () if forecast.budget.has_several_contexts else figures["sources"].values():
        del source["seen_twice"]
    figures |= {
        "configured": described(forecast.configured),
        "fastest": forecast.fastest and described(forecast.fastest),
    }
    return json.dumps(figures | {"settings": list(map(described, forecast.settings))}, indent=1)


def as_text(forecast: Forecast, config: Config) -> str:
    key = "A figure marked ~ is an estimate. The others are counted."
    parts = [
        _overview(forecast, config),
        _memory(forecast),
        _verdict(forecast, config),
        _stages(forecast),
        _sources(forecast),
        "\n".join([key, *forecast.notes]),
    ]
    return "\n\n".join(filter(None, parts))


def _overview(forecast: Forecast, config: Config) -> str:
    hardware, budget, cost, keep = forecast.hardware, forecast.budget, forecast.cost, config.checkpoint.most_kept
    about = "" if budget.counted or config.train.duration.unit != "epochs" else "~"
    steps = f"{about}{budget.steps:,}" if budget.steps else "unknown, each"
    tokens = time = _UNKNOWN
    if budget.tokens:
        tokens = f"{about}{count(budget.tokens)}, or {about}{three_digits(budget.tokens / cost.parameters)} a parameter"
    if forecast.hours:
        peak = f"{three_digits(forecast.peak_flops / 1e12)} TFLOP/s"
        time = f"~{duration(forecast.hours * 3600)} at {forecast.mfu:.0%} MFU of {peak}"
        time += f", or ~{three_digits(forecast.hours * hardware.ranks)} GPU-hours" if hardware.device != "cpu" else ""
    trained = f", of which {cost.trainable:,} train" if cost.trainable < cost.parameters else ""
    trained += f", with {cost.active_parameters:,} active for a token" * (cost.active_parameters < cost.parameters)
    kept = f", {size(keep * forecast.checkpoint_bytes)} for the {keep} that are kept" if keep and keep > 1 else ""
    where = "" if hardware.gpu else ", as on this machine (--gpu-type plans for another)"
    only = budget.stages[0] if budget.stages else None
    shape = f"{(only or config.train).global_batch_size:,} x {(only or config.data).seq_len:,}"
    lines = {
        "Hardware": f"{hardware.ranks} x {hardware.name} in {forecast.plan.precision}{where}",
        "Parameters": f"{'' if forecast.vocabulary_known else '~'}{cost.parameters:,}{trained}",
        "Steps": f"{steps} of {shape} tokens" if len(budget.stages) < 2 else f"{steps} in {len(budget.stages)} stages",
        "Tokens": tokens,
        "Time": time,
        "Checkpoint": f"{size(forecast.checkpoint_bytes)}{kept}; an export is {size(forecast.export_bytes)}",
        "Host memory": f"~{size(forecast.node_bytes)} a node, which `pretrain submit` asks for",
    }
    return "\n".join(f"{name:<12}{text}" for name, text in lines.items())


def _memory(forecast: Forecast) -> str:
    hardware = forecast.hardware
    unit, scale = ("GiB", 2**30) if forecast.settings[0].memory.total >= 2**30 else ("MiB", 2**20)
    rows = []
    for setting in forecast.settings:
        sizes = (*astuple(setting.memory), setting.total, setting.host)
        marks = {"configured": setting == forecast.configured, "fastest": setting == forecast.fastest}
        rows.append(
            [
                _layout(setting),
                _recomputation(setting),
                str(setting.engine.micro_batch),
                *(f"{value / scale:,.1f}" for value in sizes),
                size(setting.traffic),
                f"{three_digits(setting.seconds)} s",
                ", ".join(["yes" if setting.fits else "no", *(mark for mark in marks if marks[mark])]),
            ]
        )
    header = ["layout", "recompute", "micro", "params", "grads", "optim", "~activ", "~work", "~total", "~host"]
    title = f"Memory a GPU in {unit}, of which {hardware.capacity / scale:,.1f} may be used"
    if hardware.device == "cpu":
        title = f"Memory a rank in {unit}. A step may use {hardware.capacity / scale:,.1f}; the total includes host"
    return f"{title}\n{table([*header, '~traffic', '~step', 'fits'], rows, left={0, 1, 12})}"


def _recomputation(setting: Setting) -> str:
    share = setting.gradient_checkpointing
    return (
        {True: "on", False: "off"}[share]
        if isinstance(share, bool)
        else share
        if isinstance(share, str)
        else f"{share:.0%}"
    )


def _layout(setting: Setting) -> str:
    dims = setting.engine.dims
    engine = "fsdp" if dims.fsdp else setting.deepspeed or "null"
    return ", ".join([engine, *(f"{key} {size}" for key, size in dims.splits.items())])


def _verdict(forecast: Forecast, config: Config) -> str:
    fastest, verdict = forecast.fastest, f"The config {'fits' if forecast.configured.fits else 'does not fit'}"
    if fastest is None:
        return f"{verdict}, nor does any other setting. Add GPUs, or lower data.seq_len or train.micro_batch_size."
    if fastest == forecast.configured:
        return f"{verdict}, and is likely the fastest setting that does."
    keys, configured = [f"train.deepspeed={fastest.deepspeed or 'null'}"], dict(forecast.configured.parallel)
    if config.model.gradient_checkpointing not in ("auto", fastest.gradient_checkpointing):
        keys.append("model.gradient_checkpointing=auto")
    keys += [f"parallel.{key}={json.dumps(value)}" for key, value in fastest.parallel if value != configured[key]]
    return f"{verdict}. The fastest setting that does is likely:\n  {' '.join(keys)}"


def _stages(forecast: Forecast) -> str:
    rows = [
        [
            *(f"{n:,}" for n in (stage.first_step, stage.steps, stage.global_batch_size, stage.seq_len)),
            count(stage.tokens),
        ]
        for stage in forecast.budget.stages
    ]
    return table(["from step", "steps", "batch", "context", "tokens"], rows, left=set()) if len(rows) > 1 else ""


def _sources(forecast: Forecast) -> str:
    about = "" if forecast.budget.counted else "~"
    header = ["source", "tokens", "share", "epochs", *(["seen twice"] if forecast.budget.has_several_contexts else [])]
    rows = [
        [
            name,
            _UNKNOWN if source.tokens is None else about + count(source.tokens),
            _UNKNOWN if source.share is None else f"{source.share:.1%}",
            _UNKNOWN if source.epochs is None else about + three_digits(source.epochs),
            _UNKNOWN if source.seen_twice is None else f"~{source.seen_twice:.1%}",
        ][: len(header)]
        for name, source in forecast.budget.sources.items()
    ]
    return "\n".join(filter(None, [table(header, rows, left={0}), _store(forecast)])) if rows else ""


def _store(forecast: Forecast) -> str:
    if not (stored := forecast.budget.store_bytes):
        return ""
    seconds = 3600 * (forecast.budget.prepare_core_hours or 0)
    work = f"Tokenizing takes ~{duration(seconds)} on one core, or ~{duration(seconds / 64)} on 64."
    return f"The token store takes ~{size(stored)}. {work if seconds else 'It is prepared.'}"
