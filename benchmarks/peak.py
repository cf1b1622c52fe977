"""The model of `batch`, `refit` and `tall`: a Gaussian peak on a baseline."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

X = np.linspace(-5.0, 5.0, 64)
START = np.array([2.0, 0.0, 1.0, 0.5])
LOWEST, HIGHEST = np.array([1.0, -1.0, 0.5, 0.0]), np.array([5.0, 1.0, 1.5, 1.0])
NOISE = 0.1
_BLOCK = 2_000


def peak(u: Any, x: Any, xp: Any = np) -> Any:
    height, centre, width, baseline = u
    return height * xp.exp(-((x - centre) ** 2) / (2 * width**2)) + baseline


def three_peaks(u: Any, x: Any, xp: Any = np) -> Any:
    return u[9] + sum(u[i] * xp.exp(-0.5 * ((x - u[i + 1]) / u[i + 2]) ** 2) for i in (0, 3, 6))


def residual(u: jax.Array, data: tuple[jax.Array, jax.Array]) -> jax.Array:
    x, y = data
    return peak(u, x, jnp) - y


def peak_jacobian(u: np.ndarray, x: np.ndarray = X) -> np.ndarray:
    height, centre, width, _ = u
    z = (x - centre) / width
    shape = np.exp(-0.5 * z * z)
    slope = height / width * shape * z
    return np.array([shape, slope, slope * z, np.ones_like(z)])


def simulate(fits: int) -> tuple[np.ndarray, np.ndarray]:
    """True parameters and noisy curves, made in blocks so that they do not set the memory's peak."""
    rng = np.random.default_rng(0)
    truth, y = np.empty((fits, len(START))), np.empty((fits, len(X)))
    for first in range(0, fits, _BLOCK):
        block = slice(first, first + _BLOCK)
        truth[block] = rng.uniform(LOWEST, HIGHEST, truth[block].shape)
        y[block] = peak(truth[block].T[..., None], X) + rng.normal(0.0, NOISE, y[block].shape)
    return truth, y
