"""The entry point of the Python API."""

import logging
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from framework.callbacks.base import Callback
from framework.checkpoint.reader import restore_weights
from framework.config import Config
from framework.config.loading import parse_config
from framework.data.store import usage
from framework.data.store.catalog import cache_root
from framework.engine.fsdp_options import with_launchers_layout
from framework.export.provenance import CorruptExportError, provenance_of, verify_export
from framework.model.building.placement import Placement
from framework.model.structure import has_fp32_weights
from framework.run.legacy import refuse_if_scrambled
from framework.system.errors import Failure, RunError, UserError
from framework.training.inputs import UserInputs
from framework.training.job import Job, open_job
from framework.training.mirroring import Mirroring
from framework.training.preparation import agree_on_resume_point, prepare_job
from framework.training.setup import build_loop
from framework.training.spec import RunSpec
from framework.training.start_checks import refuse_idle_changes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """How a call of `train` ended."""

    step: int
    final: Path | None
    """The folder of the trained model, if the run has finished."""
    reason: str | None
    """Why it stopped, if it has not."""

    @property
    def finished(self) -> bool:
        return self.final is not None


class Trainer:
    """Trains the run that `config` describes. Whatever is not passed is built from the config."""

    def __init__(
        self,
        config: Config,
        *,
        model: nn.Module | None = None,
        tokenizer: Any = None,
        train_data: Any = None,
        eval_data: Any = None,
        callbacks: Iterable[Callback] = (),
        accelerator: Any = None,
    ) -> None:
        if not isinstance(config, Config):
            raise TypeError(f"config is a {type(config).__name__}: pass what load_config returns")
        self._inputs = UserInputs(model, tokenizer, train_data, eval_data, accelerator)
        parse_config(config.model_dump(mode="json"))  # A copy skips the checks that a resume would make.
        self.config = with_launchers_layout(config)
        self._callbacks = list(callbacks)
        for callback in self._callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"callbacks holds {callback!r}, which is not an instance of framework.Callback")

    def train(self) -> Outcome:
        """Resume from the newest checkpoint, if there is one, and train until the run has finished or is stopped."""
        with open_job(self.config, self._inputs.accelerator) as job, ExitStack() as starting:
            starting.enter_context(_guard_token_cache(job))
            resume_point = agree_on_resume_point(self.config, job.world)
            final_step = job.world.run_on_rank0(lambda: provenance_of(job.folder.final).get("step"))
            if final_step is None:
                job.begin()
            spec, data, _ = prepared = prepare_job(self.config, job.world, resume_point, self._inputs)
            state = resume_point.state
            if (
                max(final_step or 0, state.progress.step if resume_point.is_own and not state.unfinished else 0)
                >= data.total_steps
            ):
                job.world.run_on_rank0(lambda: refuse_idle_changes(spec.config, resume_point))
            if final_step is not None:  # The folder of a finished run is left alone, unless the config extends it.
                if final_step >= data.total_steps:
                    return _already_finished(job, spec, final_step)
                if not resume_point.is_own:
                    raise UserError(
                        f"{job.folder.path} has a final model but no checkpoint to resume from. Choose a new run.dir."
                    )
                job.begin()
            came_in_fp32 = self._inputs.model is not None and has_fp32_weights(self._inputs.model)
            loop = build_loop(job, prepared, self._callbacks)
            job.resources.enter_context(_guard_token_cache(job, loop.data.cache_entries))
            starting.close()
            with loop.train_step.stages.explaining_memory():
                loop.train()
            # This needs every rank, and so cannot follow a failure. FSDP2 has trained a copy.
            if (spec.engine.zero and came_in_fp32) or (spec.engine.dims.fsdp and self._inputs.model is not None):
                loop.train_step.engine.hand_back()
            if stop := loop.run.stopped:
                return Outcome(loop.run.step, None, stop.reason)
            return Outcome(loop.run.step, job.folder.final, None)


def _guard_token_cache(job: Job, paths: list[Path] | None = None) -> AbstractContextManager[None]:
    """Keep `pretrain cache --prune` from these entries, or from all while the job has yet to find out its own."""
    data = job.config.data
    reads_cache = bool(data.sources or data.validation_sources)
    return usage.reading(cache_root(data), paths) if reads_cache and job.world.is_rank0 else nullcontext()


def _already_finished(job: Job, spec: RunSpec, step: int) -> Outcome:
    """Status 0 says that the model is intact, here and in the mirror."""
    folder, point = job.folder, spec.resume_point
    checkpoint = point.checkpoint if point.is_own else None
    if checkpoint and checkpoint.step == step:
        refuse_if_scrambled(checkpoint, spec.config)
    try:
        job.world.run_on_rank0(lambda: verify_export(folder.final))
    except CorruptExportError as error:
        raise RunError(f"{error}. Move it away, and the same command exports it again from the checkpoint.") from None
    log.info("%s has finished already, at step %d. The model is in %s", folder.path, step, folder.final)
    if spec.inputs.model is not None:
        if not checkpoint or checkpoint.step != step:
            raise UserError(
                f"{folder.path} has no checkpoint to load into the model that you passed. Load {folder.final}."
            )
        restore_weights(model := spec.builder.build(Placement()), checkpoint)
        spec.builder.stages.apply(model, checkpoint.stage_index)

    def mark_finished() -> None:
        """The job that exported the model may have been killed before it could say so."""
        if folder.read_status().get("state") != "finished":
            folder.update_status(state="finished", cause=None, reason=None, step=step, total_steps=step)

    if spec.config.checkpoint.mirror and checkpoint:
        with closing(Mirroring(job, point)) as mirroring:
            mirroring.catch_up(checkpoint.path)
            job.world.run_on_rank0(mark_finished)
            with suppress(Failure):  # Only the status has yet to go up.
                mirroring.catch_up(checkpoint.path)
    elif spec.config.checkpoint.mirror:
        raise UserError(f"{folder.path} has no checkpoint left, and cannot be mirrored. Set checkpoint.mirror=null.")
    job.world.run_on_rank0(mark_finished)
    return Outcome(step, folder.final, None)
