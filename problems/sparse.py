"""Large problems in which each residual involves only a few unknowns."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.checks import check_count
from optcompile.problem.problem import LeastSquaresProblem, NonlinearProblem

TIMES = np.linspace(0.05, 6, 30)  # at which each curve of the global fit is measured
NOISE = 0.02  # the standard deviation of those measurements
BRATU_MAXIMA = {30: 0.7952087, 100: 0.7969298}  # of the lower root at `lam = 6`, by the nodes on a side


def decays(u: dict[str, Any], t: Any, xp: Any = jnp) -> Any:
    """A row for each curve `A exp(-(k1 t)^b) + B exp(-k2 t) + C`, in the array namespace `xp`."""
    fast, slow = xp.exp(-((u["k1"] * t) ** u["b"])), xp.exp(-u["k2"] * t)
    return u["A"][:, None] * fast + u["B"][:, None] * slow + u["C"][:, None]


def global_truth(curves: int, seed: int = 0) -> dict[str, Any]:
    """The unknowns from which `global_fit` simulates its data."""
    own = np.random.default_rng(seed).uniform([1, 1, -0.5], [5, 5, 0.5], (curves, 3))
    return {"k1": 3.0, "k2": 0.5, "b": 0.9, **dict(zip("ABC", own.T, strict=True))}


def global_fit(curves: int = 2000, seed: int = 0) -> LeastSquaresProblem:
    """Fit noisy `decays` that share `k1`, `k2` and `b`, and each have their own `A`, `B` and `C`.

    `p` holds the measurements, with a row for each curve and a column for each of `TIMES`.
    """
    curves = check_count("curves", curves, 1)
    exact = decays(global_truth(curves, seed), TIMES, np)
    measured = exact + np.random.default_rng([seed, 1]).normal(0, NOISE, exact.shape)

    def residual(u: dict[str, jax.Array], p: jax.Array) -> jax.Array:
        return decays(u, TIMES) - p

    own = {"A": np.full(curves, 2.0), "B": np.full(curves, 2.0), "C": np.zeros(curves)}
    return LeastSquaresProblem(residual, {"k1": 2.0, "k2": 0.3, "b": 1.0, **own}, measured)


def bratu(nodes: int, lam: float = 6.0) -> NonlinearProblem:
    """Bratu's equation `-laplace(u) = lam exp(u)` on the unit square, with `u` zero on its edge.

    It is discretised by five-point differences on `nodes` by `nodes` inner nodes, and `p` is `lam`. There
    are two roots for a positive `lam` up to about 6.81, and none beyond.
    """
    nodes = check_count("nodes", nodes, 1)

    def equations(u: jax.Array, p: jax.Array) -> jax.Array:
        around = jnp.pad(u, 1)
        neighbours = around[:-2, 1:-1] + around[2:, 1:-1] + around[1:-1, :-2] + around[1:-1, 2:]
        return (4 * u - neighbours) * (nodes + 1) ** 2 - p * jnp.exp(u)

    return NonlinearProblem(equations, np.zeros((nodes, nodes)), lam)
