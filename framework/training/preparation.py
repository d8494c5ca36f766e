"""The part of a job's setup that needs no weights, in which every mistake that can be found that early is found."""

import logging
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from framework.config import Config
from framework.data.prepare.pipeline import bytes_to_prepare, prepare
from framework.data.sampling.corpus import open_corpus
from framework.distributed.downloads import load_in_turns
from framework.distributed.world import World
from framework.engine.hardware import Hardware
from framework.export.check import check_exports
from framework.model.tokenizer import load_tokenizer
from framework.run.compatibility import config_causes, corpus_causes, data_causes, identity_causes
from framework.run.refusal import Cause, refuse
from framework.run.resume_point import ResumePoint, find_resume_point
from framework.system import hub
from framework.system.errors import Failure, UserError
from framework.training.data_plan import DataPlan, isolates
from framework.training.extensions import Extensions
from framework.training.inputs import UserInputs
from framework.training.spec import RunSpec
from framework.training.start_checks import check_settings, check_steps

log = logging.getLogger(__name__)

_QUICKLY_TOKENIZED_BYTES = 2**26


class Prepared(NamedTuple):
    spec: RunSpec
    data: DataPlan
    extensions: Extensions


def agree_on_resume_point(config: Config, world: World) -> ResumePoint:
    """Rank 0 reads the folder and asks the hub, and the other ranks take its answers."""
    resume_point = world.run_on_rank0(lambda: find_resume_point(config))
    hub.pin(world.run_on_rank0(lambda: resume_point.pin_hub_commits(config)))
    return resume_point


def prepare_job(
    config: Config, world: World, point: ResumePoint, inputs: UserInputs, after: int | None = None
) -> Prepared:
    """Tokenizing may take hours, so it comes last. `after` is as for `RunSpec.of`."""

    def get_tokenizer(config: Config) -> Any:
        load = partial(inputs.get_tokenizer, config, point.model_folder)
        return world.run_rank0_first(load) if config.tokenizer.train else load_in_turns(world, load)

    def spec_of(config: Config) -> tuple[RunSpec, list[Cause]]:
        in_turns = partial(load_in_turns, world)
        spec = RunSpec.of(config, point, Hardware.of_job(world), get_tokenizer, inputs, world.rank, in_turns, after)
        return spec, identity_causes(point, spec.config, spec.identity(), spec.builder.meta_model, spec.tokenizer)

    if causes := config_causes(point, config):
        with suppress(Failure):  # Another mistake must not hide these.
            causes += spec_of(_with_saved_batches(config, point))[1]
    else:
        spec, causes = spec_of(config)
    if causes and point.is_own and inputs.train_data is None:
        causes += world.run_on_rank0(lambda: _quick_corpus_causes(point, config))
    refuse(point, config, causes)
    spec.encoded_prompts()
    if is_job := after is None:
        check_settings(spec.config, point, spec.builder)
    if is_job and not (point.is_own and point.checkpoint and not point.checkpoint.is_imported):
        world.run_on_rank0(lambda: check_exports(spec.config, spec.builder, spec.tokenizer))
    if config.eval.tasks and spec.tokenizer is None:
        raise UserError("eval.tasks needs a tokenizer. Pass one, or set tokenizer.pretrained.")
    extensions = Extensions.load(spec, world)
    # The data is opened with the checkpoint's isolation, to be compared. `assemble` reopens it if that changes.
    data = DataPlan.prepare(spec, world, isolates(spec) if point.state.isolated is None else point.state.isolated)
    refuse(point, config, data_causes(point, spec.config, data.identity(), data.schedule))
    if is_job:
        world.run_on_rank0(lambda: check_steps(spec.config, point, data.schedule))
    return Prepared(spec, data, extensions)


def _with_saved_batches(config: Config, point: ResumePoint) -> Config:
    """A config with which the model and the tokenizer can be compared, whatever else has changed."""
    assert point.checkpoint is not None
    old = point.checkpoint.config
    sizes = {"global_batch_size": old.train.global_batch_size, "stages": old.train.stages, "micro_batch_size": "auto"}
    train, data = config.train.model_copy(update=sizes), config.data.at_context(old.data.seq_len)
    return config.model_copy(update={"train": train, "data": data})


def _quick_corpus_causes(point: ResumePoint, config: Config) -> list[Cause]:
    """Compare the sources under the run's own tokenizer and rows, unless that would delay the refusal."""
    assert point.checkpoint is not None
    old = point.checkpoint.config.data
    data = point.as_begun(config).data.model_copy(update={"seq_len": old.seq_len, "packing": old.packing, "fim": None})
    try:
        tokenizer = load_tokenizer(str(point.model_folder))
        if bytes_to_prepare(data, tokenizer) > _QUICKLY_TOKENIZED_BYTES:
            log.warning("The corpus is not compared with the checkpoint's yet, since that needs tokenizing")
            return []
        prepare(data, tokenizer)
        corpus = open_corpus(data, tokenizer, seed=0, isolated=bool(point.state.isolated))
    except Failure as error:
        log.warning("The corpus cannot be compared with the checkpoint's: %s", error)
        return []
    return corpus_causes(point.checkpoint, data, corpus.identity)
