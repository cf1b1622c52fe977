"""The errors of tied unknowns, which follow from those of the others to first order."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, flatten_real, namespace
from optcompile.base.context import tracing
from optcompile.core import Objective


class TiedErrors(NamedTuple):
    """With a row for each real tied unknown."""

    gradients: AnyArray  # by the real unknowns
    stderr: AnyArray


def tied_errors(count: int, objective: Objective, u: Leaves, spread: Any) -> TiedErrors:
    def gradient(weights: AnyArray) -> AnyArray:
        return flatten_real(objective.call("tie_pullback", u, weights), objective.dtype)

    gradients = jax.vmap(gradient)(jnp.eye(count, dtype=objective.dtype))
    return TiedErrors(gradients, spread.stderr(jnp, gradients.T))


def placed(vectors: AnyArray, places: tuple[int, ...], parts: AnyArray) -> AnyArray:
    """A copy with these parts in their places along the last axis."""
    order = np.arange(vectors.shape[-1])
    order[list(places)] = len(order) + np.arange(len(places))
    return namespace(vectors, parts).concatenate([vectors, parts], -1)[..., order]


def covariance_with(
    tied: TiedErrors, places: tuple[int, ...], covariance: AnyArray, stderr: AnyArray
) -> AnyArray:
    """From one that has zeros for the tied unknowns. `stderr` has their errors in it already."""
    xp, same = namespace(covariance, tied.gradients), np.eye(stderr.shape[-1], dtype=bool)
    covariance, gradients, stderr = map(xp.asarray, (covariance, tied.gradients, stderr))
    known = xp.isfinite(stderr)
    known = placed(known, places, ~((gradients != 0) & ~known[..., None, :]).any(-1)) & known
    covariance = xp.where(xp.isfinite(covariance), covariance, 0)
    for _ in range(2):  # the columns, then the rows
        with tracing():
            covariance = placed(covariance, places, covariance @ gradients.mT).mT
    covariance = xp.where(known[..., None] & known[..., None, :], covariance, np.nan)
    return xp.where(same, stderr[..., None] ** 2, covariance)
