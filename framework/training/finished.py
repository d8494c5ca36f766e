"""What a job does when it finds that its run has finished already."""

import logging
from contextlib import closing, suppress

from framework.checkpoint.reader import restore_weights
from framework.export.provenance import CorruptExportError, verify_export
from framework.migration.round_robin import refuse_if_scrambled
from framework.model.building.placement import Placement
from framework.run.mirroring import Mirroring
from framework.system.errors import Failure, RunError, UserError
from framework.training.job import Job
from framework.training.planner import Planner
from framework.training.start_checks import refuse_idle_changes

log = logging.getLogger(__name__)


def is_finished(job: Job, planner: Planner, total_steps: int, final_step: int) -> bool:
    """Whether `final/`, at step 0 if there is none, is this config's result. A run that is over refuses changes."""
    point = planner.point
    if max(final_step, point.step if point.is_own and not point.state.unfinished else 0) >= total_steps:
        job.world.run_on_rank0(lambda: refuse_idle_changes(job.config, point))
    if 0 < final_step < total_steps and not point.is_own:
        raise UserError(f"{job.folder.path} has a final model but no checkpoint to resume from. Choose a new run.dir.")
    return final_step >= total_steps


def deliver_result(job: Job, planner: Planner, step: int) -> None:
    """Verify `final/`, load its weights into a model that the user has passed, and bring the mirror up to date."""
    folder, point = job.folder, planner.point
    checkpoint = point.checkpoint if point.is_own else None
    if checkpoint and checkpoint.step == step:
        refuse_if_scrambled(checkpoint, planner.config)
    try:
        job.world.run_on_rank0(lambda: verify_export(folder.final))
    except CorruptExportError as error:
        raise RunError(f"{error}. Move it away, and the same command exports it again from the checkpoint.") from None
    log.info("%s has finished already, at step %d. The model is in %s", folder.path, step, folder.final)
    if planner.inputs.model is not None:
        if not checkpoint or checkpoint.step != step:
            raise UserError(
                f"{folder.path} has no checkpoint to load into the model that you passed. Load {folder.final}."
            )
        restore_weights(model := planner.builder.build(Placement()), checkpoint)
        planner.builder.stages.apply(model, checkpoint.stage_index)

    def mark_finished() -> None:
        """The job that exported the model may have been killed before it could say so."""
        if folder.status().state != "finished":
            folder.update_status(state="finished", cause=None, reason=None, step=step, total_steps=step)

    if planner.config.checkpoint.mirror and checkpoint:
        with closing(Mirroring(job.config, job.world, job.lease_id, point)) as mirroring:
            mirroring.catch_up(checkpoint.path)
            job.world.run_on_rank0(mark_finished)
            with suppress(Failure):  # Only the status has yet to go up.
                mirroring.catch_up(checkpoint.path)
    elif planner.config.checkpoint.mirror:
        raise UserError(f"{folder.path} has no checkpoint left, and cannot be mirrored. Set checkpoint.mirror=null.")
    job.world.run_on_rank0(mark_finished)
