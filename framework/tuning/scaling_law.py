"""The loss as a function of parameters and tokens, in the form of Hoffmann et al. (2022), fitted to runs."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, stats

Vector = NDArray[np.float64]

CONFIDENCE = 0.95
EXPONENTS = (0.01, 2.0)
"""The bounds of alpha and beta."""
_FLOPS_PER_PARAMETER_AND_TOKEN = 6
_FIRST_EXPONENTS = (0.1, 0.35, 1.0)
_OUTLIER = 0.02
"""The Huber loss gives less weight to a run that is further from the law than this share of its loss."""
_RESAMPLES = 200


def training_flops(parameters: int, tokens: int) -> int:
    return _FLOPS_PER_PARAMETER_AND_TOKEN * parameters * tokens


class Law(NamedTuple):
    """loss = E + A / parameters^alpha + B / tokens^beta"""

    E: float
    A: float
    alpha: float
    B: float
    beta: float

    def loss(self, parameters: Any, tokens: Any) -> Any:
        return self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta

    def best_parameters(self, flops: float) -> float:
        """The size with the least loss for this compute. It is sought from one parameter to one token."""
        work = np.log(flops / _FLOPS_PER_PARAMETER_AND_TOKEN)
        balance = np.log(self.alpha * self.A) - np.log(self.beta * self.B)
        return float(np.exp(np.clip((balance + self.beta * work) / (self.alpha + self.beta), 0, work)))

    def best_tokens(self, flops: float) -> float:
        return flops / _FLOPS_PER_PARAMETER_AND_TOKEN / self.best_parameters(flops)

    def best_loss(self, flops: float) -> float:
        return self.loss(self.best_parameters(flops), self.best_tokens(flops))


class IntervalEstimate(NamedTuple):
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Fit:
    law: Law
    resampled: list[Law]
    """The laws of a bootstrap over the residuals."""

    @classmethod
    def of(cls, parameters: Vector, tokens: Vector, losses: Vector) -> Self:
        """Fit a law and its bootstrap. There must be more runs than a law has constants."""
        law, generator = fit_law(parameters, tokens, losses), np.random.default_rng(0)
        predicted, freedom = law.loss(parameters, tokens), len(losses) - len(law)
        residuals = np.log(losses / predicted)

        def resample() -> Law:
            # Few residuals understate the noise, and leave its size uncertain.
            scale = np.sqrt(len(losses) / stats.chi2.rvs(freedom, random_state=generator))
            noise = scale * generator.choice(residuals - residuals.mean(), len(losses))
            return fit_law(parameters, tokens, predicted * np.exp(noise), law)

        return cls(law, [resample() for _ in range(_RESAMPLES)])

    def estimate(self, quantity: Callable[[Law], float]) -> IntervalEstimate:
        low, high = np.quantile([quantity(law) for law in self.resampled], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
        value = float(quantity(self.law))
        return IntervalEstimate(value, min(float(low), value), max(float(high), value))


def fit_law(parameters: Vector, tokens: Vector, losses: Vector, near: Law | None = None) -> Law:
    """Minimise the Huber loss of the logarithms, from `near` or else from several starts."""
    # Sizes are taken relative to their middles, so that a coefficient barely moves with its exponent.
    size, length = stats.gmean(parameters), stats.gmean(tokens)

    def residuals(constants: Vector) -> Vector:
        return np.log(Law(*constants).loss(parameters / size, tokens / length) / losses)

    if near:
        starts = [near._replace(A=near.A / size**near.alpha, B=near.B / length**near.beta)]
    else:
        quarter = losses.min() / 4
        starts = [Law(2 * quarter, quarter, a, quarter, b) for a, b in product(_FIRST_EXPONENTS, repeat=2)]
    least, most = EXPONENTS
    bounds = Law(0, 1e-9, least, 1e-9, least), Law(np.inf, np.inf, most, np.inf, most)
    fits = (
        optimize.least_squares(residuals, np.clip(start, *bounds), bounds=bounds, loss="huber", f_scale=_OUTLIER)
        for start in starts
    )
    best = Law(*min(fits, key=lambda fit: fit.cost).x.tolist())
    return best._replace(A=float(best.A * size**best.alpha), B=float(best.B * length**best.beta))
