"""The `train` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from framework.config.values import (
    Arguments,
    Change,
    Count,
    Duration,
    NameOrPath,
    NonNegative,
    Point,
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
