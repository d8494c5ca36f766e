"""The loss scale, which keeps small gradients from underflowing in fp16."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class LossScale:
    """fp16's loss scale. The trainer keeps it for every engine, so that a checkpoint carries it between them."""

    value: float = 2.0**16
    window: int | None = 1000
    """The scale doubles after this many finite steps in a row. None keeps it fixed."""
    floor: float = 1.0
    hysteresis: int = 1
    """The scale halves from this overflow on, counted since it last doubled."""
    finite_steps: int = 0
    overflows: int = 0

    def resumed_from(self, saved: "LossScale | None") -> Self:
        """This rule, at the point that a checkpoint has reached."""
        if saved is None or self.window is None:
            return self
        return replace(self, value=saved.value, finite_steps=saved.finite_steps, overflows=saved.overflows)

    def after(self, finite: bool) -> Self:
        if self.window is None:
            return self
        if not finite:
            value = max(self.value / 2, self.floor) if self.overflows + 1 >= self.hysteresis else self.value
            return replace(self, value=value, finite_steps=0, overflows=self.overflows + 1)
        if self.finite_steps + 1 >= self.window:
            return replace(self, value=self.value * 2, finite_steps=0, overflows=0)
        return replace(self, finite_steps=self.finite_steps + 1)
