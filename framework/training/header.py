"""What a checkpoint's manifest says of its run, beside the index of its tensors."""

from typing import Any

from framework.checkpoint.state import BEHAVIOUR_VERSION, State
from framework.data.schedule import BatchSchedule
from framework.system import hub
from framework.training.spec import RunSpec


def manifest_header(spec: RunSpec, schedule: BatchSchedule, identity: dict[str, Any], state: State) -> dict[str, Any]:
    step = state.progress.step
    header = {
        "step": step,
        "precision": spec.engine.precision,
        "rules": BEHAVIOUR_VERSION,
        "hub": hub.pins(),
        "identity": identity,
        "config": spec.config.model_dump(mode="json"),
        "state": state.to_json(),
    }
    if index := schedule.timeline.stage_of(step):
        changes = spec.builder.stages.config_changes(index)
        header["stage"] = {"index": index, "seq_len": schedule.at(step).data.seq_len, "model": changes}
    return header
