"""A job's plan: how it computes, as plain data. `training/planner.py` makes it, and each checkpoint stores it."""

from dataclasses import dataclass, field

from framework.progress import StepRates

FUSING_DEVICES = {"cuda"}


@dataclass(frozen=True)
class Saving:
    """What a step trades between memory and time."""

    recomputed: float = 0.0
    """The share of the blocks that the backward pass computes again."""
    lean: bool = False
    """Whether compiled blocks compute their norms and activation functions again, which takes no matmul."""
    stays_gathered: bool = False
    """Whether FSDP2 gathers the weights only once in a step."""

    def __str__(self) -> str:
        notes = [f"{self.recomputed:.0%} of the blocks recomputed"] * bool(self.recomputed)
        return ", ".join(notes + ["lean blocks"] * self.lean + ["weights stay gathered"] * self.stays_gathered)


@dataclass(frozen=True)
class StagePlan:
    global_batch_size: int
    seq_len: int
    micro_batch: int | None = None
    """The rows of one forward pass on one rank."""
    saving: Saving = Saving()
    flops_per_token: int = 0
    memory: int = 0
    """The estimated bytes on each device."""
    fits: bool = True
    refusal: str | None = None
    """Why this job's ranks could not take the stage's steps. Only a stage that is over may have one."""


@dataclass(frozen=True)
class Plan:
    device: str = "cpu"
    ranks: int = 1
    zero_stage: int = 0
    precision: str = "fp32"
    isolated: bool | None = None
    """Whether packed documents are kept apart. None leaves that to the first job after an import."""
    compiled: bool | None = None
    not_compiled: str | None = None
    """The reason, if the model is not compiled."""
    cuda_graphs: bool = False
    kernels: tuple[str, ...] = ()
    stages: tuple[StagePlan, ...] = ()
    """The run's first stage, and then one for each of `train.stages`."""
    total_steps: int | None = None
    starts: dict[str, int] = field(default_factory=dict)
    """The number of steps before each of `train.stages` and `data.stages`, by `start_key`."""
    inherited_starts: tuple[str, ...] = ()
    """The keys of the starts that stay where a parent had them."""
    rates: tuple[tuple[int, StepRates], ...] = ()
    """The tokens, words and epochs that a step is taken to have, from each of these numbers of steps on."""

    @property
    def fuses(self) -> bool:
        """Whether the norms outside the blocks, the loss and Muon are compiled too, which pays only on a GPU."""
        return bool(self.compiled) and self.device in FUSING_DEVICES
