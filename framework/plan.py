"""A job's plan: how it computes, as plain data. `training/planner.py` makes it, and each checkpoint stores it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    ranks: int = 1
    zero_stage: int = 0
    precision: str = "fp32"
    isolated: bool | None = None
    """Whether packed documents are kept apart."""
