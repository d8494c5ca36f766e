"""The fit of a scaling law, on points that a known law gave."""

from itertools import product
from operator import attrgetter, methodcaller

import numpy as np
import pytest

from framework.tuning.scaling_law import Fit, Law, fit_law

KNOWN = Law(E=1.69, A=406.4, alpha=0.34, B=410.7, beta=0.28)
"""The constants of Hoffmann et al. (2022)."""


def points(noise, seed=0):
    parameters, budgets = np.array(list(product(np.geomspace(2e7, 1e9, 5), [5, 10, 20, 40, 80]))).T
    tokens = parameters * budgets
    losses = 1.69 + 406.4 / parameters**0.34 + 410.7 / tokens**0.28
    return parameters, tokens, losses * np.exp(noise * np.random.default_rng(seed).normal(size=len(losses)))


def test_exact_points_give_the_law_itself():
    assert fit_law(*points(0)) == pytest.approx(KNOWN, rel=1e-3)


def test_noisy_points_give_intervals_that_hold_the_law_and_its_best_size():
    fits = [Fit.of(*points(0.002, seed)) for seed in range(5)]
    for law in (fit.law for fit in fits):
        assert (law.alpha, law.beta) == pytest.approx((0.34, 0.28), abs=0.04)
        assert law.loss(1e10, 2e11) == pytest.approx(KNOWN.loss(1e10, 2e11), rel=0.015)
    for quantity in (*map(attrgetter, Law._fields), methodcaller("best_parameters", 1e22)):
        # One interval in twenty is meant to miss.
        assert sum(low < quantity(KNOWN) < high for _, low, high in (fit.estimate(quantity) for fit in fits)) >= 4


def test_an_interval_is_as_wide_as_the_fits_to_other_noise_are_spread():
    _, low, high = Fit.of(*points(0.002)).estimate(attrgetter("alpha"))
    spread = np.std([fit_law(*points(0.002, seed), KNOWN).alpha for seed in range(100)])
    assert 0.6 < (high - low) / (2 * 1.96 * spread) < 1.6


def test_the_best_size_has_the_least_loss_for_its_compute():
    sizes = np.geomspace(1e6, 1e12, 20_000)
    losses = KNOWN.loss(sizes, 1e21 / 6 / sizes)
    assert KNOWN.best_parameters(1e21) == pytest.approx(sizes[losses.argmin()], rel=1e-3)
    assert KNOWN.best_loss(1e21) == pytest.approx(losses.min())
