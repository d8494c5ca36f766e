"""The `optimizer` and `schedule` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from framework.config.values import (
    Arguments,
    Beta,
    Change,
    Count,
    Fraction,
    Glob,
    NameOrPath,
    NonNegative,
    Period,
    Point,
    Positive,
    Section,
    Span,
    null_is_empty,
)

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
