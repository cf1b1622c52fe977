"""Families of curves to fit from ones. A model takes a vector of unknowns, x, and NumPy or `jax.numpy`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize

NOISE = 0.01  # of a curve's range
SLACK = 1.001  # a fit has reached the minimum if its squares are within this factor of those near the truth


@dataclasses.dataclass(frozen=True)
class Family:
    model: Callable[[Any, Any, Any], Any]
    x: np.ndarray
    ranges: list[tuple[float, float]]  # of the true values

    def draw(self, seed: int) -> "Curve":
        rng = np.random.default_rng(seed)
        truth = rng.uniform(*np.transpose(self.ranges))
        clean = self.model(truth, self.x, np)
        y = clean + rng.normal(0, NOISE * np.ptp(clean), clean.shape)
        best, _ = scipy.optimize.leastsq(lambda u: self.model(u, self.x, np) - y, truth)
        return Curve(self, truth, y, best)


@dataclasses.dataclass(frozen=True)
class Curve:
    family: Family
    truth: np.ndarray
    y: np.ndarray
    best: np.ndarray  # from a fit that starts at the truth

    def squares(self, u: np.ndarray) -> float:
        with np.errstate(all="ignore"):
            return float(np.sum((self.family.model(u, self.family.x, np) - self.y) ** 2))

    def is_minimum(self, u: np.ndarray) -> bool:
        return self.squares(u) <= SLACK * self.squares(self.best)


def peaks(u: Any, x: Any, xp: Any) -> Any:
    """A height, a centre and a width for each, and then a constant."""
    terms = (u[i] * xp.exp(-0.5 * ((x - u[i + 1]) / u[i + 2]) ** 2) for i in range(0, len(u) - 1, 3))
    return sum(terms, u[-1])


def two_lorentzians_on_a_slope(u: Any, x: Any, xp: Any) -> Any:
    lines = (u[i] / (1 + ((x - u[i + 1]) / u[i + 2]) ** 2) for i in (0, 3))
    return sum(lines, u[6] + u[7] * x)


FAMILIES = {
    "A late decay": Family(
        lambda u, x, xp: u[0] * xp.exp(-x / u[1]) + u[2],
        np.linspace(45, 2400, 80),
        [(30, 90), (200, 900), (10, 30)],
    ),
    "Two decays": Family(
        lambda u, x, xp: u[0] * xp.exp(-u[1] * x) + u[2] * xp.exp(-u[3] * x) + u[4],
        np.linspace(0, 50, 120),
        [(100, 900), (0.04, 0.12), (100, 900), (0.5, 1.5), (5, 50)],
    ),
    "A peak": Family(peaks, np.linspace(400, 700, 150), [(200, 2000), (450, 650), (5, 25), (10, 100)]),
    "Three peaks": Family(
        peaks,
        np.linspace(0, 10, 200),
        [x for centre in ((1.5, 3), (4, 5.5), (6.5, 8.5)) for x in ((2, 10), centre, (0.2, 0.6))] + [(0, 1)],
    ),
    "A damped oscillation": Family(
        lambda u, x, xp: u[0] * xp.exp(-x / u[1]) * xp.cos(u[2] * x + u[3]) + u[4],
        np.linspace(0, 2e-3, 250),
        [(0.5, 5), (5e-4, 2e-3), (1e4, 6e4), (-3, 3), (-1, 1)],
    ),
    "A dose response": Family(
        lambda u, x, xp: u[0] / (1 + (u[1] / x) ** u[2]) + u[3],
        np.geomspace(1e-10, 1e-4, 40),
        [(40, 100), (1e-8, 1e-6), (0.7, 2.5), (0, 20)],
    ),
    "A logistic step": Family(
        lambda u, x, xp: u[0] / (1 + xp.exp(-u[1] * (x - u[2]))) + u[3],
        np.linspace(1950, 2020, 71),
        [(1e5, 1e6), (0.1, 0.6), (1965, 2005), (0, 1e4)],
    ),
    "Two lines on a slope": Family(
        two_lorentzians_on_a_slope,
        np.linspace(1200, 1700, 300),
        [(300, 900), (1300, 1400), (8, 30), (300, 900), (1540, 1620), (5, 20), (100, 300), (-0.1, 0.1)],
    ),
    "An Arrhenius law": Family(
        lambda u, x, xp: u[0] * xp.exp(-u[1] / x) + u[2],
        np.linspace(280, 420, 60),
        [(1e5, 1e7), (3000, 6000), (0, 1)],
    ),
}
