"""Every key of a run's config but those of `tokenizer` and `data`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from framework import limits
from framework.config.data import DataConfig, TokenizerConfig
from framework.config.values import (
    Arguments,
    CorrectedSection,
    Count,
    Duration,
    Fraction,
    Interval,
    LocalPath,
    NameOrPath,
    NonNegative,
    Period,
    Point,
    Positive,
    Section,
    Settings,
    Span,
    Switch,
    Time,
    Whole,
    at_most,
)

Precision = Literal["fp32", "bf16", "fp16"]
Beta = Annotated[Fraction, Field(lt=1)]


class RunConfig(Section):
    dir: LocalPath = Path("runs/default")
    """Holds all that the run writes. Starting again with the same folder resumes."""
    seed: Whole = 0
    """Decides the fresh weights, the order of the data and dropout."""
    stop_after_step: Count | None = None
    """Save after this step and exit with status 0. The schedule is unchanged."""
    time_limit: Time | None = None
    """Save and exit in time to end this long after the start, such as `23.5 h`."""
    init_from: LocalPath | None = None
    """A checkpoint, or a run's folder, to branch from while this run has no checkpoint of its own."""
    init_weights_only: bool = False
    """Take only the weights of `init_from`, and start at step 1 with a fresh optimizer."""
    step_timeout: Time = Span(10, "min")
    """A step that takes longer counts as hung, and ends the job."""
    io_timeout: Time = Span(2, "h")
    """The same for slow work: building and loading the model, the first step, which compiles, evaluating and saving."""


class Lora(Section):
    r: Annotated[Count, at_most(limits.LORA_RANK)] = 16
    """The rank."""
    alpha: Positive = 32
    """The update is scaled by `alpha / r`."""
    dropout: Beta = 0.0
    """Dropout on the adapters' input."""
    targets: tuple[str, ...] | str = "all-linear"
    """The modules to adapt, as peft's `target_modules`."""
    merge: bool = False
    """Give `final/` the merged weights instead of the adapter."""


class ModelConfig(CorrectedSection):
    pretrained: NameOrPath | None = None
    """A hub id or a folder, whose weights are loaded."""
    config: Settings | NameOrPath | None = None
    """Fresh weights, for a mapping with `model_type`, or the config of a hub id, folder or JSON file."""
    factory: NameOrPath | None = None
    """Your own torch module: `package.module:build` or `file.py:build`."""
    factory_args: Arguments = Field(default={})
    """Keyword arguments of the factory. It also gets `vocab_size` and `seq_len` if it has those parameters."""
    overrides: Settings = Field(default={})
    """Changes to the config that `pretrained` or `config` names, such as `{attention_dropout: 0.1}`."""
    trust_remote_code: bool = False
    """Run the Python code that comes with a model or tokenizer."""
    attention: str = "auto"
    """A transformers attention implementation. `auto` is flash attention where it can run, and otherwise SDPA."""
    compile: Switch = "auto"
    """Compile each block. `auto` does so when the run is long enough to repay it, except under ZeRO-3."""
    chunked_loss: Switch = "auto"
    """Compute the loss without holding the full logits. `auto` does so where it equals the model's own loss."""
    gradient_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""
    pad_vocab_to: Annotated[Count, at_most(limits.VOCABULARY)] = 1
    """Round the number of embedding rows up to a multiple of this."""
    lora: Lora | None = None
    """Train low-rank adapters on a pretrained model. `{}` takes the defaults."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        self.at_most_one_of("pretrained", "config", "factory")
        if self.factory_args and not self.factory:
            raise ValueError("factory_args needs factory")
        if self.overrides and not (self.pretrained or self.config):
            raise ValueError("overrides needs pretrained or config")
        if self.lora and (self.config or self.factory):
            raise ValueError("lora adapts a pretrained transformers model: set pretrained")
        limits.check_model_sizes({"config": self.config, "overrides": self.overrides})
        return self


class TrainConfig(Section):
    duration: Duration = Span(1000)
    """Steps, or `2.5B tokens`, `100M words`, `10 epochs`, rounded up to a whole step."""
    global_batch_size: Annotated[Count, at_most(limits.GLOBAL_BATCH)] = 32
    """Sequences a step, over all ranks."""
    micro_batch_size: Count | Literal["auto"] = "auto"
    """Sequences in one forward pass on one rank. `auto` is the most that fit, by an estimate."""
    precision: Precision | Literal["auto"] = "auto"
    """`auto` is the launcher's choice if it made one; else bf16 on a GPU that has it, fp16 on others, fp32 on CPU."""
    tf32: bool = True
    """Let fp32 matrix products use TF32 on a GPU."""
    deterministic: bool = False
    """Use only deterministic kernels. A resume on CUDA is bit-equal only with this on."""
    deepspeed: str | None = None
    """A DeepSpeed JSON file, or the name of one in `ds_configs/`. By default the launcher's, if it has one."""
    z_loss: NonNegative = 0.0
    """Adds this times the squared log of the softmax's sum, which keeps the logits small. `train/loss` includes it."""
    skip_steps: tuple[tuple[Count, Count], ...] = ()
    """Ranges of steps, as `[first, last]`, that pass without training on their batches."""

    @model_validator(mode="after")
    def _ranges_ascend(self) -> Self:
        for first, last in self.skip_steps:
            if first > last:
                raise ValueError(f"skip_steps has [{first}, {last}]: write each range as [first, last]")
        return self


class OptimizerConfig(Section):
    name: Literal["adamw", "muon"] = "adamw"
    """`muon` orthogonalises the updates of the hidden matrices, and leaves the other weights to AdamW."""
    implementation: Literal["auto", "torch", "fused_adam", "cpu_adam"] = "auto"
    """`auto` is DeepSpeed's FusedAdam on CUDA, its CPUAdam under offload from a GPU, and else torch's fused AdamW."""
    lr: NonNegative = 3e-4
    """The peak learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """Adam's decay rates for the mean and the variance of the gradient."""
    eps: Positive = 1e-8
    """Added to Adam's denominator."""
    weight_decay: NonNegative = 0.1
    """Decoupled decay. Biases, norms and what the model marks are exempt."""
    decay_embeddings: bool = True
    """Whether embeddings decay too."""
    max_grad_norm: Positive | None = 1.0
    """Clip the global gradient norm to this."""
    muon_momentum: Beta = 0.95
    """Muon's Nesterov momentum."""
    muon_lr_ratio: Positive = 1.0
    """Muon's rate, as a multiple of `lr`. At 1 its updates are about as large as AdamW's."""

    @model_validator(mode="after")
    def _keys_fit_the_rule(self) -> Self:
        if self.name == "muon" and self.implementation not in ("auto", "torch"):
            raise ValueError(f"muon does not pair with the implementation {self.implementation}: set that to auto")
        for key in ("muon_momentum", "muon_lr_ratio"):
            if self.name != "muon" and getattr(self, key) != OptimizerConfig.model_fields[key].default:
                raise ValueError(f"{key} has no effect on {self.name}: set name to muon, or leave {key} out")
        return self


class ScheduleConfig(Section):
    name: Literal["cosine", "linear", "constant", "wsd", "cosine_restarts", "cooldown"] = "cosine"
    """The shape after warmup. `cooldown` falls linearly from the rate of the checkpoint in `run.init_from`."""
    warmup: Point = Span(100)
    """The rate rises linearly, and is at its peak on the last step of this span."""
    min_lr_ratio: Fraction = 0.1
    """The floor, as a share of the peak."""
    decay: Period | None = None
    """For `wsd`: the span at the end over which the rate falls linearly. By default 20%."""
    first_period: Period | None = None
    """For `cosine_restarts`: the length of the first cycle."""
    period_multiplier: Count | None = None
    """For `cosine_restarts`: each cycle is this many times as long as the one before. By default 1."""

    @model_validator(mode="after")
    def _keys_fit_the_shape(self) -> Self:
        for key, name in {
            "decay": "wsd",
            "first_period": "cosine_restarts",
            "period_multiplier": "cosine_restarts",
        }.items():
            if getattr(self, key) is not None and self.name != name:
                raise ValueError(f"{key} belongs to the schedule '{name}', not '{self.name}': set it to null")
        if self.name == "cosine_restarts" and self.first_period is None:
            raise ValueError("cosine_restarts needs first_period")
        return self


class Rollback(Section):
    window: Annotated[Count, Field(ge=4)] = 128
    """How many of the latest losses a step is compared with."""
    sigma: Positive = 6.0
    """A loss this many standard deviations above their mean is a spike."""
    skip_before: Whole = 8
    """Skip this many steps before the spike as well, since its cause comes before it."""
    limit: Count = 3
    """The run stops at the spike after this many rollbacks."""


class StabilityConfig(Section):
    max_nonfinite_steps: Count = 20
    """Stop after this many steps in a row whose gradient was not finite."""
    rollback: Rollback | None = None
    """On a loss spike, go back to a checkpoint and skip the batches concerned. `{}` takes the defaults."""


class CheckpointConfig(Section):
    every: Interval | None = Span(500)
    """How often to save, such as `500` or `30 min`. The last step, and a stop, always save."""
    keep: Count | None = 3
    """How many of the newest checkpoints stay. `null` keeps all."""
    background: bool = True
    """Write while training goes on, at the cost of a copy of the state in host memory."""
    milestones: Literal["babylm"] | tuple[Duration, ...] | None = None
    """Points at which to keep a Hugging Face folder in `exports/`, such as `[1M words, 500]`, or `babylm`."""
    export_every: Period | None = None
    """Also keep one at this interval."""
    export_precision: Precision | None = None
    """The precision of exports. By default the one that the run trained in."""


class Generation(Section):
    max_new_tokens: Annotated[Count, at_most(limits.NEW_TOKENS)] = 64
    """The length of a sample."""
    do_sample: bool = False
    """Sample, instead of taking the likeliest token."""
    temperature: Positive | None = None
    """As in transformers; needs `do_sample`."""
    top_k: Whole | None = None
    """As in transformers; needs `do_sample`."""
    top_p: Fraction | None = None
    """As in transformers; needs `do_sample`."""
    repetition_penalty: Positive | None = None
    """As in transformers."""

    @model_validator(mode="after")
    def _sampling_is_on(self) -> Self:
        for key in ("temperature", "top_k", "top_p"):
            if getattr(self, key) is not None and not self.do_sample:
                raise ValueError(f"{key} has no effect without sampling: set do_sample: true")
        return self


class EvalConfig(Section):
    every: Interval | None = Span(500)
    """How often to evaluate. The last step always does."""
    at_start: bool = False
    """Also evaluate before the first step, as step 0."""
    max_tokens: Count | None = 10_000_000
    """The most tokens that one evaluation reads, shared among the sources."""
    prompts: tuple[str, ...] = ()
    """Texts that the model continues at each evaluation."""
    generation: Generation = Generation()
    """How it continues them."""

    def max_rows(self, width: int) -> int | None:
        """`max_tokens` as rows of that width, and at least one."""
        return self.max_tokens and max(1, self.max_tokens // width)


class Wandb(Section):
    project: str | None = None
    """The project. This and the keys below default to wandb's own environment variables."""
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
    """`offline` needs no account or network; upload later with `wandb sync`."""
    watch: Count | None = None
    """Log histograms of the gradients once in this many backward passes."""
    env_file: LocalPath | None = None
    """A `.env` file whose `WANDB_` variables apply where the environment has none."""


class LogConfig(Section):
    every: Interval | None = Span(10)
    """How often to write a row of metrics. An evaluation and the last step always do."""
    dir: LocalPath | None = None
    """Where `train.log` and the trackers' files go. By default `run.dir`."""
    wandb: Wandb | None = None
    """Track the run in Weights & Biases. `{}` takes the defaults."""
    tensorboard: bool = False
    """Track the run in TensorBoard, under `tensorboard/`."""
    profile: tuple[Count, ...] = ()
    """Steps of which to write a torch profiler trace, under `profile/`."""


class Config(Section):
    """A run, in full."""

    run: RunConfig = RunConfig()
    model: ModelConfig = ModelConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    stability: StabilityConfig = StabilityConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()

    @property
    def log_dir(self) -> Path:
        return self.log.dir or self.run.dir

    @model_validator(mode="after")
    def _branch_has_a_parent(self) -> Self:
        if self.run.init_weights_only and not self.run.init_from:
            raise ValueError("run.init_weights_only needs run.init_from")
        if self.schedule.name == "cooldown" and (not self.run.init_from or self.run.init_weights_only):
            raise ValueError("the schedule 'cooldown' goes on from a checkpoint: set run.init_from")
        return self
