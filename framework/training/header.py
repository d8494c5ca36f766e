"""What a checkpoint's manifest says of its run, beside the index of its tensors."""

from copy import deepcopy
from typing import Any

from framework.checkpoint.manifest import Identity, LaterStage, Manifest
from framework.checkpoint.state import State
from framework.data.schedule import BatchSchedule
from framework.plan import Plan
from framework.system import hub
from framework.training.spec import RunSpec


def manifest_header(spec: RunSpec, schedule: BatchSchedule, identity: dict[str, Any], state: State) -> Manifest:
    step, stage = state.progress.step, None
    if index := schedule.timeline.stage_of(step):
        stage = LaterStage(index, schedule.at(step).data.seq_len, spec.builder.stages.config_changes(index))
    plan = Plan(spec.hardware.ranks, spec.engine.sharding.stage, spec.engine.precision, state.isolated)
    config = spec.config.model_dump(mode="json")
    return Manifest(step, config, plan, deepcopy(state), Identity(**identity), stage, hub.pins())
