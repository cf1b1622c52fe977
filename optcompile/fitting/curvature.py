"""The covariance of one fit, from its Jacobian or its Hessian.

`linear_model` and `quadratic_model` take the derivatives, and are traced. `by_jacobian` and `by_hessian` do
the linear algebra in the namespace `xp`, which is NumPy or `jax.numpy`.

Each unknown is first scaled to a curvature of one, so that the rank, and which unknowns the data determine,
do not depend on the user's units.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from optcompile.base.arrays import Array, Leaves, flatten_real, real_mask
from optcompile.core import Objective
from optcompile.core.objective import hessian
from optcompile.linalg.singular import singular_pairs
from optcompile.problem.losses import loss_weights

_ROUNDINGS = 32  # within which a singular value or an eigenvalue is zero
_MOST_LEAK = 1e-2  # of a quantity along the flat directions, beyond which it is never called determined
_BENT = 8  # a curved valley's floor has at most this many times the curvature that the gradient explains


class Spread(NamedTuple):
    """`covariance = F F'` with `F = sigma * scaling[:, None] * axes`, but infinite along `flat` columns."""

    axes: Array
    flat: Array  # which columns of `axes` the data leave open; those are unit vectors
    scaling: Array  # zero for an unknown that is held
    sigma: Array
    leak: Array  # the share of a quantity along the flat axes that rounding can explain

    def stderr(self, xp: Any, gradients: Array) -> Array:
        """The standard errors of quantities whose gradients are the columns of `gradients`."""
        scaled = xp.where(self.scaling[:, None] == 0, 0, gradients * self.scaling[:, None])
        maxima = xp.abs(scaled).max(0)
        scaled = scaled / xp.where(maxima > 0, maxima, 1)  # so that no square overflows or underflows
        squares = (self.axes.T @ scaled) ** 2
        open_ended = xp.where(self.flat[:, None], squares, 0).sum(0) > self.leak**2 * (scaled**2).sum(0)
        errors = self.sigma * maxima * xp.sqrt(xp.where(self.flat[:, None], 0, squares).sum(0))
        return xp.where(
            xp.isnan(self.sigma), np.nan, xp.where(open_ended, np.inf, xp.where(maxima == 0, 0, errors))
        )


class Measured(NamedTuple):
    """All that is known of one fit. Vectors and matrices are by real unknown."""

    spread: Spread
    stderr: Array
    covariance: Array
    correlation: Array
    on_bound: Array
    value: Array  # of the objective, as something to minimise
    slack: Array  # by how much rounding could change that
    dof: Array | None


class Position(NamedTuple):
    """The real unknowns, and what holds them, as in `Objective`."""

    u: Array
    fixed: Array | None
    lower: Array | None
    upper: Array | None


class LinearModel(NamedTuple):
    """The residuals near a fit."""

    position: Position
    value: Array
    columns: Array  # of the Jacobian, one in each row
    counted: Array | None  # which real residuals are not masked
    robust: tuple[Array, Array] | None  # the loss's first and second derivatives by each real residual


class QuadraticModel(NamedTuple):
    """A general objective near a fit, but for its value and gradient."""

    position: Position
    hessian: Array


def linear_model(loss: str, mends: bool, objective: Objective, unknowns: Leaves) -> LinearModel:
    objective, u = objective.as_vector(), flatten_real(unknowns, objective.dtype)
    out, columns = objective.replace(mends=mends).jacobian(u)
    leaves, (_, scale, masks) = jax.tree.leaves(out.residual), objective.data
    robust = None
    if loss != "linear":
        slope, bend = loss_weights(loss, leaves, scale)
        robust = slope * flatten_real(leaves, objective.dtype), bend
    counted = real_mask(masks, leaves) if masks else None
    return LinearModel(_position(objective, u), out.value, columns, counted, robust)


def by_jacobian(xp: Any, eps: float, model: LinearModel, absolute_sigma: Array) -> Measured:
    """For least squares."""
    position, value, columns, counted, robust = model
    points = columns.shape[1] if counted is None else counted.sum()
    squares = 2 * value
    if robust is not None:
        # Huber's covariance of a robust estimate (Robust Statistics, 1981, section 7.6), with the
        # curvature of a loss that bends downwards counted as zero in the matrix.
        pulls, bend = robust
        bend = bend if counted is None else xp.where(counted, bend, 0)
        weights = xp.maximum(bend, 0)
        squares = (pulls**2).sum() * points * weights.sum() / xp.maximum(bend.sum(), 0) ** 2
        columns = columns * xp.sqrt(weights)

    held, on_bound = _bounds(xp, position)
    columns = _finite_rows(xp, columns, held)
    maxima = xp.abs(columns).max(1)
    columns = columns / _or_one(xp, maxima)[:, None]
    lengths = xp.sqrt((columns**2).sum(1))
    singular, axes = singular_pairs(columns / _or_one(xp, lengths)[:, None], xp)
    least = eps * max(_ROUNDINGS, columns.shape[1] ** 0.5 / 4) * singular.max()
    dof = (points - (singular > least).sum()).astype(np.int32)
    sigma = xp.where(absolute_sigma, 1, xp.where(dof > 0, xp.sqrt(squares / dof), np.inf))
    scaling = xp.where(held, 0, 1 / _or_one(xp, maxima * lengths))
    spread = _spread(xp, eps, axes.T, singular, least, scaling, xp.where(xp.isfinite(value), sigma, np.nan))
    rounding = _ROUNDINGS * eps * xp.abs(maxima * lengths * position.u).sum()
    slack = eps**0.5 * value + rounding * (rounding + xp.sqrt(2 * value))
    return _measured(xp, spread, on_bound, value, slack, dof)


def value_and_gradient(objective: Objective, u: Leaves) -> tuple[Array, Array]:
    out, gradient = objective.call("gradient", u)
    return out.value, flatten_real(gradient, objective.dtype)


def quadratic_model(objective: Objective, unknowns: Leaves) -> QuadraticModel:
    objective, u = objective.as_vector(), flatten_real(unknowns, objective.dtype)
    return QuadraticModel(_position(objective, u), hessian(objective.replace(fixed=None), u))


def by_hessian(
    xp: Any, eps: float, model: QuadraticModel, value: Array, gradient: Array, errordef: Array
) -> Measured:
    """For a general objective, which rises by `errordef` at one standard error."""
    u, matrix = model.position.u, model.hessian
    held, on_bound = _bounds(xp, model.position)
    diagonal = xp.abs(matrix.diagonal())
    diagonal = xp.where(xp.isfinite(diagonal), diagonal, 0)
    scaling = 1 / _or_one(xp, xp.sqrt(diagonal))
    matrix = matrix * scaling * scaling[:, None]

    def without(gone: Array) -> Array:
        return xp.where(gone | gone[:, None], 0, matrix)

    # Where the floor of a flat valley curves, what is left of the gradient shows as curvature along it.
    slopes = xp.abs(gradient) / _or_one(xp, diagonal * xp.abs(u))
    unsettled = xp.minimum(xp.where(held | on_bound, 0, slopes).max(), eps**0.5)
    least = _ROUNDINGS * eps * len(u) ** 0.5 + _BENT * unsettled
    gone = held
    if model.position.lower is not None:  # a minimum on a bound need not be convex across it
        convex = xp.linalg.eigvalsh(xp.nan_to_num(without(held), nan=-1, posinf=-1, neginf=-1))[0] > -least
        gone = held | (on_bound & ~convex)
    finite = xp.isfinite(without(gone)).all() & xp.isfinite(value)
    curvatures, axes = xp.linalg.eigh(xp.where(finite, without(gone), 0))
    sigma = xp.where(finite, xp.sqrt(2 * errordef), np.nan)
    roots = xp.sqrt(xp.maximum(curvatures, 0))
    spread = _spread(xp, eps, axes, roots, xp.sqrt(least), xp.where(held, 0, scaling), sigma, power=2)
    slack = eps**0.5 * xp.abs(value) + _ROUNDINGS * eps * (diagonal * u**2).sum()
    return _measured(xp, spread, on_bound, value, slack, None)


def _position(objective: Objective, u: Array) -> Position:
    return Position(u, objective.fixed, objective.lower, objective.upper)


def _bounds(xp: Any, position: Position) -> tuple[Array, Array]:
    """Which unknowns are held, and which others rest on a bound."""
    u, fixed, lower, upper = position
    held = xp.zeros(len(u), bool) if fixed is None else fixed != 0
    if lower is None:
        return held, xp.zeros_like(held)
    held |= lower == upper
    return held, ~held & ((u <= lower) | (u >= upper))


def _finite_rows(xp: Any, columns: Array, held: Array) -> Array:
    """Zeros for an unknown that is held, or whose derivative does not exist."""
    return xp.where((held | ~xp.isfinite(columns).all(1))[:, None], 0, columns)


def _or_one(xp: Any, x: Array) -> Array:
    return xp.where(x > 0, x, 1)


def _spread(
    xp: Any, eps: float, axes: Array, roots: Array, least: Array, scaling: Array, sigma: Array, power: int = 1
) -> Spread:
    """From the square `roots` of the curvatures along orthonormal `axes`, of a matrix of their `power`."""
    flat = roots <= least
    leak = xp.clip((least / xp.where(flat, np.inf, roots).min()) ** power, eps**0.5, _MOST_LEAK)
    return Spread(axes / xp.where(flat, 1, roots), flat, scaling, sigma.astype(scaling.dtype), leak)


def _measured(
    xp: Any, spread: Spread, on_bound: Array, value: Array, slack: Array, dof: Array | None
) -> Measured:
    same = np.eye(len(on_bound), dtype=bool)
    stderr = spread.stderr(xp, same.astype(spread.scaling.dtype))
    axes = xp.where(spread.flat | (spread.scaling == 0)[:, None], 0, spread.axes)
    axes = axes / _or_one(xp, xp.sqrt((axes**2).sum(1)))[:, None]
    known = xp.isfinite(stderr)
    correlation = xp.where(known & known[:, None], xp.clip(axes @ axes.T, -1, 1), np.nan)
    correlation = xp.where(same & ~xp.isnan(stderr), 1, correlation)
    return Measured(
        spread, stderr, correlation * stderr * stderr[:, None], correlation, on_bound, value, slack, dof
    )
