"""The config, and those of its sections that have no module of their own."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, WrapValidator, model_validator

from framework.config.data import DataConfig, TokenizerConfig
from framework.config.train import OptimizerConfig, Precision, ScheduleConfig, TrainConfig
from framework.config.values import (
    Arguments,
    Beta,
    Change,
    Count,
    Duration,
    Fraction,
    FsspecUrl,
    Glob,
    Interval,
    LocalPath,
    NameOrPath,
    NonNegativeInt,
    PathOrUrl,
    Period,
    Positive,
    Section,
    Settings,
    Span,
    Switch,
    Time,
    null_is_empty,
)
from framework.system import limits
from framework.system.remote import remote_path

Width = Annotated[Count, Field(le=limits.WIDTH)]


def _check_recomputation(value: object, validate: Callable[[object], object]) -> object:
    try:
        return validate(value)
    except ValueError:
        raise ValueError("give auto, selective, true, false, or a share from 0 to 1 such as 0.25") from None


Recomputation = Annotated[Literal["auto", "selective"] | bool | Fraction, WrapValidator(_check_recomputation)]


class RunConfig(Section):
    dir: Annotated[LocalPath, Change.FREE] = Path("runs/default")
    """The folder for everything that the run writes. Starting again with the same folder resumes the run."""
    seed: Annotated[NonNegativeInt, Change.BRANCH] = 0
    """The seed for weight initialization, data order and dropout."""
    stop_after_step: Annotated[Count | None, Change.FREE] = None
    """Save after this step and exit with status 0. The learning-rate schedule is not affected."""
    time_limit: Annotated[Time | None, Change.FREE] = None
    """A wall-clock limit, such as `23.5 h`. The run saves and exits early enough to stay within it."""
    init_from: PathOrUrl | None = None
    """A checkpoint or a run to branch from, as a path or a mirror's URL. It is used only until this run has its own
    checkpoint."""
    init_weights_only: bool = False
    """Load only the weights from `init_from`, and start at step 1 with a new optimizer."""
    step_timeout: Annotated[Time, Change.FREE] = Span(10, "min")
    """A step that takes longer than this counts as hung, and ends the job."""
    io_timeout: Annotated[Time, Change.FREE] = Span(2, "h")
    """The timeout for slow phases: building and loading the model, the compiling first step, evaluating and saving."""


class Lora(Section):
    r: Annotated[Count, Field(le=limits.LORA_RANK)] = 16
    """The rank of the adapters."""
    alpha: Positive = 32
    """The update is scaled by `alpha / r`."""
    dropout: Beta = 0.0
    """Dropout on the adapters' input."""
    targets: tuple[str, ...] | str = "all-linear"
    """The modules to adapt, as peft's `target_modules`."""
    merge: Annotated[bool, Change.EXPORT] = False
    """Export the merged weights to `final/` instead of the adapter."""


class ModelConfig(Section):
    exclusive_keys = ("pretrained", "config", "factory")
    pretrained: NameOrPath | None = None
    """A hub id or a folder to load the model and its weights from."""
    config: Settings | NameOrPath | None = None
    """A transformers config to train from scratch: a mapping with `model_type`, a hub id, a folder or a JSON file."""
    factory: NameOrPath | None = None
    """A function that builds your own torch module, as `package.module:build` or `file.py:build`."""
    factory_args: Arguments = Field(default={})
    """Keyword arguments for the factory. It also receives `vocab_size` and `seq_len` if it has those parameters."""
    overrides: Settings = Field(default={})
    """Changes to the config that `pretrained` or `config` names, such as `{attention_dropout: 0.1}`."""
    width: Width | None = None
    """Make a fresh model this wide. The heads keep their size, and their number and the MLP's size follow."""
    base_width: Annotated[Width | None, Change.WEIGHTS] = None
    """The width at which the learning rate, the weight decay and the initialisation were tuned. They
    [transfer](tuning.md#transfer-across-width) from it to the model's own width."""
    zero_init: Annotated[tuple[Glob, ...], Change.WEIGHTS] = ()
    """Globs over the names of the weights that start at zero, such as `*.o_proj.weight` and `*.down_proj.weight`."""
    trust_remote_code: bool = False
    """Allow running the Python code that comes with a model or tokenizer."""
    attention: Annotated[str, Change.FREE] = "auto"
    """A transformers attention implementation. `auto` is SDPA, and on a GPU keeps packed documents apart with torch's
    variable-length attention."""
    compile: Annotated[Switch, Change.FREE] = "auto"
    """Apply `torch.compile` to each block. `auto` does so if the run is long enough to gain."""
    cuda_graphs: Annotated[Switch, Change.FREE] = "auto"
    """Replay each micro-batch's forward and backward pass as a CUDA graph. `auto` does so on a GPU without ZeRO, for
    packed rows and a model that can be recorded."""
    fp8: Annotated[bool, Change.LEARNT] = False
    """Compute the blocks' linear layers in fp8 while training. It needs the `fp8` extra, and is emulated on CPU."""
    chunked_loss: Annotated[Switch, Change.FREE] = "auto"
    """Compute the loss in chunks, without the full logits in memory. `auto` does so if it matches the model's loss."""
    gradient_checkpointing: Annotated[Recomputation, Change.FREE] = "auto"
    """Recompute blocks' activations in the backward pass, to save memory: all, a share such as `0.25`, or with `auto`
    as few as memory needs. `selective` keeps each block's attention and narrow matmuls, and recomputes the rest."""
    pad_vocab_to: Annotated[Count, Field(le=limits.VOCABULARY)] = 1
    """Round the number of embedding rows up to a multiple of this."""
    lora: Lora | None = None
    """Train low-rank adapters (LoRA) on a pretrained model. `{}` takes the defaults."""
    freeze: Annotated[tuple[Glob, ...], Change.WEIGHTS] = ()
    """Globs over the names of the parameters that do not train, such as `model.embed_tokens.*`."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.factory_args and not self.factory:
            raise ValueError("factory_args needs factory")
        if self.overrides and not (self.pretrained or self.config):
            raise ValueError("overrides needs pretrained or config")
        if self.lora and (self.config or self.factory):
            raise ValueError("lora adapts a pretrained transformers model: set pretrained")
        if self.lora and self.freeze:
            raise ValueError("lora freezes all but its adapters: remove freeze, and choose with lora.targets")
        if self.width and not self.config:
            raise ValueError("width resizes a fresh transformers model: set config")
        if self.base_width and (self.factory or self.lora):
            raise ValueError("base_width scales all the weights of a transformers model, so not with factory or lora")
        if self.zero_init and self.pretrained:
            raise ValueError("zero_init would erase pretrained weights: set it to []")
        limits.check_model_sizes({"config": self.config, "overrides": self.overrides})
        return self


class ParallelConfig(Section):
    sequence: Count = 1
    """Split each row over this many ranks, on any engine. It must divide the attention heads and `data.seq_len`."""
    fsdp: bool = False
    """Shard the model with torch's FSDP2, in place of ZeRO. Each of the following keys implies it."""
    replicate: Count = 1
    """Keep this many copies of the sharded model (HSDP), so that weights are gathered from fewer ranks."""
    tensor: Count = 1
    """Split each block's matrices over this many ranks of a node. It must divide the key-value heads."""
    expert: Count = 1
    """Spread the experts of a mixture over this many ranks, and send each token to its experts."""
    pipeline: Count = 1
    """Cut the blocks into this many stages, which work on different micro-batches at once."""
    interleave: Literal["auto"] | Count = "auto"
    """Give each stage this many separate runs of blocks, so that it waits less. `auto` does so if a step is short."""

    @model_validator(mode="after")
    def _check_interleave(self) -> Self:
        if self.interleave not in ("auto", 1) and self.pipeline == 1:
            raise ValueError("interleave needs a pipeline")
        return self

    @property
    def uses_fsdp(self) -> bool:
        return self.fsdp or max(self.replicate, self.tensor, self.expert, self.pipeline) > 1


class Rollback(Section):
    window: Annotated[Count, Field(ge=4)] = 128
    """The number of recent losses that each step's loss is compared with."""
    sigma: Positive = 6.0
    """A loss this many standard deviations above the window's mean counts as a spike."""
    skip_before: NonNegativeInt = 8
    """Also skip this many steps before the spike, since its cause comes earlier than the spike itself."""
    limit: Count = 3
    """The maximum number of rollbacks. The next spike stops the run."""


class StabilityConfig(Section):
    max_nonfinite_steps: Count = 20
    """Stop after this many consecutive steps with a non-finite gradient."""
    rollback: Rollback | None = None
    """On a loss spike, roll back to a checkpoint and skip the batches around the spike. `{}` takes the defaults."""


class CheckpointConfig(Section):
    every: Interval | None = Span(500)
    """How often to save, such as `500` or `30 min`. A run also saves at its last step and when it is stopped."""
    keep: Count | None = 3
    """The number of most recent checkpoints to keep. `null` keeps all that the run then has, for good."""
    keep_steps: tuple[Count, ...] = ()
    """Also save at these steps, and never delete those checkpoints, even under a later config."""
    background: bool = True
    """Write checkpoints while training continues. This needs a copy of the state in host memory."""
    milestones: Annotated[Literal["babylm"] | tuple[Duration, ...] | None, Change.EXPORT] = None
    """When to export a Hugging Face model to `exports/`: a list such as `[1M words, 500]`, or `babylm`."""
    export_every: Annotated[Period | None, Change.EXPORT] = None
    """Also export a model at this interval."""
    export_precision: Annotated[Precision | None, Change.EXPORT] = None
    """The precision of exports. The default is the training precision."""
    mirror: FsspecUrl | None = None
    """An fsspec URL, such as `s3://bucket/run`, to which the run is [copied](mirror.md) in the background. On an empty
    disk the run resumes from there."""

    def protects(self, step: int) -> bool:
        """Whether the checkpoint of this step is never to be deleted."""
        return self.keep is None or step in self.keep_steps

    @property
    def most_kept(self) -> int | None:
        return self.keep and self.keep + len(set(self.keep_steps))


class Generation(Section):
    max_new_tokens: Annotated[Count, Field(le=limits.NEW_TOKENS)] = 64
    """The maximum number of tokens to generate for each prompt."""
    do_sample: bool = False
    """Sample instead of decoding greedily."""
    temperature: Positive | None = None
    """The sampling temperature, as in transformers. It needs `do_sample`."""
    top_k: NonNegativeInt | None = None
    """Top-k sampling, as in transformers. It needs `do_sample`."""
    top_p: Fraction | None = None
    """Nucleus sampling, as in transformers. It needs `do_sample`."""
    repetition_penalty: Positive | None = None
    """The repetition penalty, as in transformers."""

    @model_validator(mode="after")
    def _check_sampling_keys(self) -> Self:
        for key in ("temperature", "top_k", "top_p"):
            if getattr(self, key) is not None and not self.do_sample:
                raise ValueError(f"{key} has no effect without sampling: set do_sample: true")
        return self


class EvalConfig(Section):
    every: Annotated[Interval | None, Change.FREE] = Span(500)
    """How often to evaluate. The last step is always evaluated."""
    at_start: Annotated[bool, Change.FREE] = False
    """Also evaluate before the first step, as step 0."""
    max_tokens: Count | None = 10_000_000
    """The maximum number of tokens per evaluation, divided among the validation sources."""
    prompts: Annotated[tuple[str, ...], Change.FREE] = ()
    """Prompts to generate from at each evaluation."""
    generation: Annotated[Generation, Change.FREE] = Generation()
    """The generation settings for those prompts."""
    tasks: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Tasks of lm-evaluation-harness to score at each evaluation, by name or as YAML files."""

    def max_rows(self, width: int) -> int | None:
        """Convert `max_tokens` to a number of rows of `width` tokens, at least one."""
        return self.max_tokens and max(1, self.max_tokens // width)


class Wandb(Section):
    project: str | None = None
    """The wandb project. This key and the following ones default to wandb's own environment variables."""
    entity: str | None = None
    """The team or user."""
    group: str | None = None
    """The group of runs."""
    job_type: str | None = None
    """The job type."""
    name: str | None = None
    """The run's display name."""
    tags: tuple[str, ...] | None = None
    """The run's tags."""
    mode: Literal["online", "offline"] | None = None
    """`offline` needs no account or network. Upload the run later with `wandb sync`."""
    watch: Count | None = None
    """Log gradient histograms every this many backward passes."""
    env_file: LocalPath | None = None
    """A `.env` file with `WANDB_` variables. Variables that are already set take precedence."""


class LogConfig(Section):
    every: Interval | None = Span(10)
    """How often to write a row of metrics. Evaluations and the last step are always logged."""
    layers: Period | None = None
    """How often to log each layer's gradient, weight and update norms, its activations and its experts' load."""
    dir: LocalPath | None = None
    """The folder for `train.log` and the trackers' files. The default is `run.dir`."""
    wandb: Wandb | None = None
    """Track the run in Weights & Biases. `{}` takes the defaults."""
    tensorboard: bool = False
    """Track the run in TensorBoard, under `tensorboard/`."""
    profile: tuple[Count, ...] = ()
    """The steps to trace with the torch profiler. Traces are written to `profile/`."""


class CallbackConfig(Section):
    factory: NameOrPath
    """A subclass of `Callback`, or a function that returns one, as `file.py:name` or `package.module:name`."""
    args: Arguments = Field(default={})
    """Keyword arguments for the factory."""


class Config(Section):
    """The complete config of a run."""

    run: RunConfig = RunConfig()
    model: ModelConfig = ModelConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    data: DataConfig = DataConfig()
    train: Annotated[TrainConfig, Change.LEARNT] = TrainConfig()
    parallel: Annotated[ParallelConfig, Change.FREE] = ParallelConfig()
    optimizer: Annotated[OptimizerConfig, Change.LEARNT] = OptimizerConfig()
    schedule: Annotated[ScheduleConfig, Change.LEARNT] = ScheduleConfig()
    stability: Annotated[StabilityConfig, Change.NOTED] = StabilityConfig()
    checkpoint: Annotated[CheckpointConfig, Change.FREE] = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    log: Annotated[LogConfig, Change.FREE] = LogConfig()
    callbacks: Annotated[tuple[CallbackConfig, ...], null_is_empty, Change.LEARNT] = ()
    """Your own [callbacks](extending.md#callbacks), in the order in which they are called."""

    @property
    def log_dir(self) -> Path:
        return self.log.dir or self.run.dir

    def changed(self, **sections: Mapping[str, Any]) -> Self:
        """A copy with other values for some keys of these sections. Nothing is validated."""
        return self.model_copy(
            update={name: getattr(self, name).model_copy(update=sections[name]) for name in sections}
        )

    def by_stage(self) -> list[Self]:
        """This config, and then one for each of `train.stages`, with the batch and the context of that stage."""
        configs = [self]
        for stage in self.train.stages:
            sizes = stage.model_dump(include={"global_batch_size", "micro_batch_size"}, exclude_none=True)
            configs.append(
                configs[-1].changed(train=sizes, data=stage.model_dump(include={"seq_len"}, exclude_none=True))
            )
        return configs

    def with_auto_micro_batches(self) -> Self:
        """A copy for a layout that the stated micro-batches were not chosen for."""
        stages = tuple(stage.model_copy(update={"micro_batch_size": "auto"}) for stage in self.train.stages)
        return self.changed(train={"micro_batch_size": "auto", "stages": stages})

    @property
    def contexts(self) -> list[int]:
        """Each length that the run's rows have at some stage."""
        return list(dict.fromkeys([self.data.seq_len, *(each.seq_len for each in self.train.stages if each.seq_len)]))

    @model_validator(mode="after")
    def _check_init_from(self) -> Self:
        if self.run.init_weights_only and not self.run.init_from:
            raise ValueError("run.init_weights_only needs run.init_from")
        if self.schedule.name == "cooldown" and (not self.run.init_from or self.run.init_weights_only):
            raise ValueError("the schedule 'cooldown' continues from a checkpoint: set run.init_from")
        return self

    @model_validator(mode="after")
    def _check_mirror(self) -> Self:
        path = self.checkpoint.mirror and remote_path(self.checkpoint.mirror, "checkpoint.mirror").local
        if path and path.resolve().is_relative_to(self.run.dir.resolve()):
            raise ValueError("checkpoint.mirror is inside run.dir, and would be lost with it: name another place")
        return self

    @model_validator(mode="after")
    def _check_base_width(self) -> Self:
        if self.model.base_width and self.optimizer.factory:
            raise ValueError("model.base_width has rules for adamw and muon, and none for optimizer.factory")
        return self

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        if conflict := self.layout_conflict():
            raise ValueError(conflict)
        return self

    def layout_conflict(self) -> str | None:
        """Why `parallel` does not go with the other sections."""
        parallel, model = self.parallel, self.model
        if parallel.uses_fsdp and self.train.deepspeed:
            return "parallel asks for FSDP2, and train.deepspeed for ZeRO: set train.deepspeed=null"
        if self.data.seq_len % parallel.sequence:
            return f"parallel.sequence is {parallel.sequence}, which must divide data.seq_len"
        if any(seq_len % parallel.sequence for seq_len in self.contexts):
            return f"parallel.sequence is {parallel.sequence}, which must divide each seq_len of train.stages"
        if self.train.loss and parallel.sequence > 1:
            return "train.loss needs whole rows, and parallel.sequence splits them: keep one of the two"
        if self.train.loss and parallel.pipeline > 1:
            return "train.loss needs the whole model's outputs, and parallel.pipeline cuts it: keep one of the two"
        if self.train.loss and (
            key := next((k for k in ("chunked_loss", "cuda_graphs") if getattr(model, k) is True), 0)
        ):
            return f"model.{key} is true, but train.loss runs your own code on the full logits: set it to auto"
        if model.cuda_graphs is True and (parallel.uses_fsdp or parallel.sequence > 1):
            return "model.cuda_graphs cannot record the collectives that parallel asks for: set it to auto"
        if parallel.uses_fsdp and self.log.wandb and self.log.wandb.watch:
            return "log.wandb.watch cannot see the gradients under FSDP2: set it to null"
        return None
