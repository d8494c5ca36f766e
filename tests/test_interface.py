"""What the manual shows, and users' scripts rely on. fixtures/interface.txt makes each change deliberate."""

import inspect
import io
import json
import re
from contextlib import redirect_stdout
from typing import Literal, get_args, get_origin

import pytest
import typer.main
from runs import FIXTURES, ROOT, At, train

import framework
from framework.callbacks.base import Run
from framework.cli import app, main
from framework.config import Config
from framework.config.values import Section
from framework.system.run_folder import RunFolder

# The tests of ladders, imports and mirrors hold their outputs to these lines.
ELSEWHERE = ("output of ladder", "output of an import", "output of a mirror")
EVENTFUL = ("train.skip_steps=[[2, 2]]", "eval.prompts=[the]", "log={every: 4, layers: 8}")
EVENTFUL += ("train.stages=[{start: 3, global_batch_size: 2, seq_len: 30}]",)


def parts_of(annotation):
    return [annotation, *(part for argument in get_args(annotation) for part in parts_of(argument))]


def keys(section, prefix=""):
    for name, field in section.model_fields.items():
        parts = parts_of(field.annotation)
        inner = [part for part in parts if inspect.isclass(part) and issubclass(part, Section)]
        default = "required" if field.is_required() else field.default
        if isinstance(default, Section):
            default = default.model_dump(exclude_unset=True)
        yield f"key {prefix}{name} = {default}"
        for choices in (get_args(part) for part in parts if get_origin(part) is Literal):
            yield from (f"key {prefix}{name} takes {choice}" for choice in choices)
        for part in inner:
            yield from keys(part, f"{prefix}{name}.")


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            if parameter.param_type_name == "argument":
                yield f"pretrain {name} {parameter.metavar}"
            else:
                default = "required" if parameter.required else parameter.default
                yield from (f"pretrain {name} {flag} = {json.dumps(default)}" for flag in parameter.opts)


def calls(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self":
            at = "" if parameter.kind == parameter.KEYWORD_ONLY else f" at {place}"
            yield f"python {name}({parameter.replace(annotation=parameter.empty)}){at}"


def python():
    yield from (f"python {name}" for name in framework.__all__)
    for name in ("Callback", "Trainer", "load_config"):
        yield from calls(name, public := getattr(framework, name))
        for member, method in inspect.getmembers(public, inspect.isfunction):
            if not member.startswith("_"):
                yield f"python {name}.{member}"
                yield from calls(f"{name}.{member}", method)
    table = (ROOT / "docs/python.md").read_text().partition("| Member of `run` |")[2]
    for member in re.findall(r"`(\w+)", " ".join(re.findall(r"^\| (.*?) \|", table, re.M))):
        yield f"python run.{member}"
        if inspect.isfunction(found := Run.__dataclass_fields__.get(member) or getattr(Run, member)):
            yield from calls(f"run.{member}", found)
    yield from (f"python outcome.{name}" for name in dir(framework.Outcome(0, None, None)) if not name.startswith("_"))


def presets():
    for folder in ("recipes", "ds_configs", "accelerate_configs"):
        yield from (f"preset {folder}/{path.name}" for path in sorted((ROOT / folder).glob("*.*")))


def outputs(config):
    def printed(*arguments):
        with redirect_stdout(io.StringIO()) as out, pytest.raises(SystemExit, match="0"):
            main([*map(str, arguments), "--json"])
        return json.loads(out.getvalue())

    train(config, callbacks=[At(4, lambda run: run.request_stop())])
    found = {f"events.jsonl, {event['event']}": event for event in RunFolder(config.run.dir).events}
    found["metrics.jsonl"] = train(config)[-1]
    found["training.json"] = json.loads((config.run.dir / "final/training.json").read_text())
    found |= {f"events.jsonl, {event['event']}": event for event in RunFolder(config.run.dir).events}
    found |= {f"{command} --json": printed(command, config.run.dir) for command in ("status", "eval")}
    found["inspect --json"] = printed("inspect", config.run.dir / "config.yaml", "--step=1")
    with redirect_stdout(io.StringIO()) as out, pytest.raises(SystemExit):
        main(["doctor", str(config.run.dir / "config.yaml"), "data.sources.0.limit=9", "--json"])
    found["doctor --json"] = diagnosis = json.loads(out.getvalue())
    found |= {"doctor --json, finding": diagnosis["warnings"][0], "doctor --json, rank": diagnosis["ranks"][0]}
    found["plan --json"] = plan = printed("plan", config.run.dir / "config.yaml")
    found |= {"plan --json, setting": plan["configured"], "plan --json, source": plan["sources"]["text"]}
    found["plan --json, stage"] = plan["stages"][0]
    found["replay --json"] = replay = printed("replay", config.run.dir, "--step=8")
    found["replay --json, document"] = replay["documents"][0]
    found["replay --json, layer"] = next(layer for layer in replay["layers"] if layer["name"] == "model.layers.0")
    tuned = [
        config.run.dir / "config.yaml",
        "train.stages=[]",
        "train.skip_steps=[]",
        "eval.prompts=[]",
        "log.layers=null",
    ]
    found["sweep --json"] = sweep = printed("sweep", *tuned, f"run.dir={config.run.dir}-sweep", "--vary=run.seed=[1]")
    found["sweep --json, trial"] = sweep["trials"][0]
    found["metrics.jsonl"] = [re.sub("^layers/.*/", "layers/NAME/", key) for key in found["metrics.jsonl"]]
    return [f"output of {place}: {key}" for place, tree in found.items() for key in tree]


def test_the_interface_is_the_one_on_record(tiny, started_trials):
    lines = (FIXTURES / "interface.txt").read_text().splitlines()
    recorded = {line for line in lines if not line.startswith(ELSEWHERE)}
    present = {*keys(Config), *flags(), *python(), *presets(), *outputs(tiny("run", *EVENTFUL))}
    assert not recorded - present, "These have changed or gone. If users gain, give the upgrade step in CHANGELOG.md"
    assert not present - recorded, "These are new. Describe them in the manual, and add them to fixtures/interface.txt"
