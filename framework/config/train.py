"""The `train`, `optimizer` and `schedule` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from framework.config.values import (
    Arguments,
    Beta,
    Change,
    Count,
    Duration,
    Fraction,
    Glob,
    NameOrPath,
    NonNegative,
    Period,
    Point,
    Positive,
    Section,
    Settings,
    Span,
    null_is_empty,
)
from framework.system import limits

Precision = Literal["fp32", "bf16", "fp16"]


class TrainStage(Section):
    start: Point
    """How much of the run comes before this stage, such as `100`, `80%` or `2B tokens`."""
    global_batch_size: Annotated[Count, Field(le=limits.GLOBAL_BATCH)] | None = None
    """The global batch from here on. This key and the following ones keep their values until a stage sets them."""
    micro_batch_size: Count | Literal["auto"] | None = None
    """The micro-batch from here on, if `train.micro_batch_size` does not suit the stage."""
    seq_len: Annotated[Count, Field(le=limits.SEQ_LEN)] | None = None
    """The context from here on. The model's `max_position_embeddings` grows with it."""
    overrides: Settings = Field(default={})
    """Changes to the model's RoPE settings and context, such as `{rope_theta: 5e5}`."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if not (self.global_batch_size or self.micro_batch_size or self.seq_len or self.overrides):
            raise ValueError("the stage changes nothing: give global_batch_size, seq_len or overrides")
        limits.check_model_sizes({"overrides": self.overrides})
        return self


class TrainConfig(Section):
    duration: Duration = Span(1000)
    """The run's length: steps, or `2.5B tokens`, `100M words` or `10 epochs`, rounded up to a whole step."""
    global_batch_size: Annotated[Count, Field(le=limits.GLOBAL_BATCH), Change.STAGE] = 32
    """The number of sequences per step, summed over all ranks."""
    micro_batch_size: Annotated[Count | Literal["auto"], Change.FREE] = "auto"
    """The number of sequences per forward pass on one rank. `auto` follows DeepSpeed's JSON, or else keeps the
    checkpoint's size if that fits, or else is the largest that is estimated to fit."""
    precision: Precision | Literal["auto"] = "auto"
    """The training precision. `auto` follows the launcher if it sets one. Otherwise it is bf16 on GPUs that support
    it, fp16 on other GPUs and fp32 on CPU."""
    tf32: Annotated[bool, Change.FREE] = True
    """Allow TF32 for fp32 matmuls on a GPU."""
    deterministic: Annotated[bool, Change.FREE] = False
    """Use only deterministic kernels. On CUDA, a resumed run is bit-identical only with this on."""
    deepspeed: Annotated[str | None, Change.FREE] = None
    """A DeepSpeed JSON file, or the name of one in `ds_configs/`. The default is the launcher's, if it has one."""
    z_loss: Annotated[NonNegative, Change.LOSS] = 0.0
    """The weight of the z-loss (the logits' squared log-sum-exp), which keeps logits small. `train/loss` has it too."""
    router_loss_weight: Annotated[NonNegative | Literal["auto"], Change.LOSS] = "auto"
    """The weight of each layer's [balancing loss](models.md#mixtures-of-experts). `auto` is the model's coefficient."""
    router_bias_rate: NonNegative | Literal["auto"] = "auto"
    """How far a step moves each router's bias towards even loads. `auto` is 4 times `optimizer.lr`, within 0.001 and
    0.01, or 0 for pretrained weights."""
    mtp_weight: Annotated[NonNegative | Literal["auto"], Change.LOSS] = "auto"
    """The weight of [multi-token prediction](models.md#multi-token-prediction). `auto` is 0.3 in a model that has such
    layers, and 0 leaves them out."""
    skip_steps: Annotated[tuple[tuple[Count, Count], ...], Change.NOTED] = ()
    """Ranges of steps, each as `[first, last]`, whose batches are skipped without training."""
    stages: Annotated[tuple[TrainStage, ...], Field(max_length=limits.STAGES), null_is_empty] = ()
    """Changes to the batch, the context and RoPE during the run, in order."""
    loss: Annotated[NameOrPath | None, Change.LOSS] = None
    """Your own [loss](extending.md#your-own-loss), as `file.py:name` or `package.module:name`."""
    loss_args: Annotated[Arguments, Change.LOSS] = Field(default={})
    """Keyword arguments for that function."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.loss_args and not self.loss:
            raise ValueError("loss_args needs loss")
        for first, last in self.skip_steps:
            if first > last:
                raise ValueError(f"skip_steps has [{first}, {last}]: write each range as [first, last]")
        return self


_SCHEDULE_OF_KEY = {"decay": "wsd", "first_period": "cosine_restarts", "period_multiplier": "cosine_restarts"}


class ParameterGroup(Section):
    match: Glob
    """A glob over the parameters' names, such as `*embed_tokens*`."""
    lr_ratio: NonNegative = 1.0
    """Their learning rate, as a multiple of what it would be."""
    weight_decay: NonNegative | None = None
    """Their weight decay. By default it stays what it would be."""


class OptimizerConfig(Section):
    name: Annotated[Literal["adamw", "muon"], Change.WEIGHTS] = "adamw"
    """The optimizer. `muon` orthogonalises the updates of the hidden matrices, and uses AdamW for other weights."""
    implementation: Annotated[Literal["auto", "torch", "fused_adam", "cpu_adam"], Change.FREE] = "auto"
    """The AdamW kernel. `auto` is DeepSpeed's FusedAdam under ZeRO on CUDA, its CPUAdam when offloading from a GPU,
    and torch's fused AdamW otherwise."""
    lr: NonNegative = 3e-4
    """The peak learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """Adam's decay rates for the first and second moments of the gradient."""
    eps: Positive = 1e-8
    """The epsilon in Adam's denominator."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay. Biases, norms and parameters that the model marks as exempt do not decay."""
    decay_embeddings: bool = True
    """Whether weight decay also applies to the embeddings."""
    max_grad_norm: Positive | None = 1.0
    """Clip the global gradient norm to this value."""
    muon_momentum: Beta = 0.95
    """Muon's Nesterov momentum."""
    muon_lr_ratio: Positive = 1.0
    """Muon's learning rate, as a multiple of `lr`. At 1 its updates are about as large as AdamW's."""
    normuon: Annotated[bool, Change.WEIGHTS] = False
    """Divide Muon's update by a running size for each neuron, as NorMuon does."""
    embedding_lr_ratio: Positive = 1.0
    """The learning rate of the embeddings, and of a head that is tied to them, as a multiple of `lr`."""
    head_lr_ratio: Positive = 1.0
    """The learning rate of an untied head, as a multiple of `lr`."""
    norm_lr_ratio: Positive = 1.0
    """The learning rate of the norms, the biases and the other weights that never decay, as a multiple of `lr`."""
    groups: Annotated[tuple[ParameterGroup, ...], null_is_empty] = ()
    """Other learning rates and weight decays for some parameters. The first group that matches a parameter applies."""
    factory: NameOrPath | None = None
    """Your own [optimizer](extending.md#your-own-optimizer), as `file.py:name` or `package.module:name`."""
    factory_args: Arguments = Field(default={})
    """Keyword arguments for the factory."""

    @model_validator(mode="after")
    def _check_factory(self) -> Self:
        if self.factory_args and not self.factory:
            raise ValueError("factory_args needs factory")
        if self.factory and (self.name, self.implementation) != ("adamw", "auto"):
            raise ValueError("factory takes the place of name and implementation: set them to adamw and auto")
        return self

    @model_validator(mode="after")
    def _check_muon_keys(self) -> Self:
        if self.name == "muon" and self.implementation not in ("auto", "torch"):
            raise ValueError(f"muon does not pair with the implementation {self.implementation}: set that to auto")
        for key in ("muon_momentum", "muon_lr_ratio", "normuon"):
            if self.name != "muon" and getattr(self, key) != OptimizerConfig.model_fields[key].default:
                raise ValueError(f"{key} has no effect on {self.name}: set name to muon, or leave {key} out")
        return self


class ScheduleConfig(Section):
    name: Literal["cosine", "linear", "constant", "wsd", "cosine_restarts", "cooldown"] = "cosine"
    """The schedule after warmup. `cooldown` decays linearly from the learning rate that `run.init_from` had reached."""
    warmup: Point = Span(100)
    """The length of the linear warmup. The learning rate reaches its peak on the warmup's last step."""
    min_lr_ratio: Fraction = 0.1
    """The minimum learning rate, as a fraction of the peak."""
    decay: Period | None = None
    """For `wsd`: the length of the final linear decay. The default is 20% of the run."""
    first_period: Period | None = None
    """For `cosine_restarts`: the length of the first cycle."""
    period_multiplier: Count | None = None
    """For `cosine_restarts`: each cycle is this many times as long as the one before. The default is 1."""

    @property
    def unused_keys(self) -> list[str]:
        """The keys that are set, and belong to another schedule."""
        return [key for key, name in _SCHEDULE_OF_KEY.items() if getattr(self, key) is not None and self.name != name]

    @model_validator(mode="after")
    def _check_schedule_keys(self) -> Self:
        for key in self.unused_keys if self.name != "cooldown" else ():  # A cooldown has its parent's keys.
            raise ValueError(
                f"{key} belongs to the schedule '{_SCHEDULE_OF_KEY[key]}', not '{self.name}': set it to null"
            )
        if self.name == "cosine_restarts" and self.first_period is None:
            raise ValueError("cosine_restarts needs first_period")
        return self
