"""The covariance of one fit, from its Jacobian or its Hessian.

`linear_model` and `quadratic_model` take the derivatives, and are traced. `by_jacobian` and `by_hessian` do
the linear algebra in the namespace `xp`, which is NumPy or `jax.numpy`.

Each unknown is first scaled to a curvature of one, so that the rank, and which unknowns the data determine,
do not depend on the user's units.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import Array, Leaves, flatten_real, namespace, real_mask
from optcompile.core import Objective
from optcompile.core.objective import by_axes
from optcompile.fitting.constraints import ConstraintModel, NullSpace, null_space
from optcompile.linalg.singular import singular_pairs
from optcompile.problem.losses import loss_weights
from optcompile.problem.tracing import Evaluation

_ROUNDINGS = 32  # within which a singular value or an eigenvalue is zero
_MOST_LEAK = 1e-2  # of a quantity along the flat directions, beyond which it is never called determined
_BENT = 8  # a curved valley's floor has at most this many times the curvature that the gradient explains
_SYMMETRIC = 1e-3  # relative to the diagonal: differences that agree so well across it are not repeated
_STRETCH, _MOST_STRETCH = 8, 4096  # of their steps, which in float64 then reach 2% of each unknown


class Spread(NamedTuple):
    """`covariance = F F'` with `F = sigma * scaling[:, None] * axes`, but infinite along `flat` columns."""

    axes: Array
    flat: Array  # which columns of `axes` the data leave open; those are unit vectors
    scaling: Array  # zero for an unknown that is held
    sigma: Array
    leak: Array  # the share of a quantity along the flat axes that rounding can explain

    @property
    def undetermined(self) -> Array:
        """The unknowns that have a share in the flat axes. It takes any leading axes."""
        xp = namespace(self.axes)
        shares = (xp.where(self.flat[..., None, :], self.axes, 0) ** 2).sum(-1)
        return shares > xp.asarray(self.leak)[..., None] ** 2

    @property
    def rank(self) -> Array:
        return (~self.flat).sum(-1)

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

    spread: Any  # a `Spread` or a `SparseSpread`
    stderr: Array
    covariance: Array | None  # this and the next are None for a sparse fit
    correlation: Array | None
    on_bound: Array
    value: Array  # of the objective, as something to minimise
    slack: Array  # by how much rounding could change that
    dof: Array | None
    active: Array | None = None  # the number of independent active constraints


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


def linear_model(mends: bool, objective: Objective, unknowns: Leaves) -> LinearModel:
    objective, u = objective.as_vector(), flatten_real(unknowns, objective.dtype)
    out, columns = objective.replace(mends=mends).jacobian(u)
    return LinearModel(position_of(objective, u), out.value, columns, *residual_terms(objective, out))


def residual_terms(objective: Objective, out: Evaluation) -> tuple[Array | None, tuple[Array, Array] | None]:
    """The `counted` and `robust` of a `LinearModel`."""
    leaves, (_, scale, masks, _), robust = jax.tree.leaves(out.residual), objective.data, None
    if objective.loss not in (None, "linear"):
        slope, bend = loss_weights(objective.loss, leaves, scale)
        robust = slope * flatten_real(leaves, objective.dtype), bend
    return real_mask(masks, leaves) if masks else None, robust


def scatter(
    xp: Any, value: Array, rows: int, counted: Array | None, robust: tuple[Array, Array] | None
) -> tuple[Array, Array, Array | None]:
    """The number of points, the sum of squares that shows their noise, and any weights of the rows.

    For a robust loss they give Huber's covariance (Robust Statistics, 1981, section 7.6), with the curvature
    of a loss that bends downwards counted as zero in the matrix.
    """
    points = rows if counted is None else counted.sum()
    if robust is None:
        return points, 2 * value, None
    pulls, bend = robust
    bend = bend if counted is None else xp.where(counted, bend, 0)
    weights = xp.maximum(bend, 0)
    return (
        points,
        (pulls**2).sum() * points * weights.sum() / xp.maximum(bend.sum(), 0) ** 2,
        xp.sqrt(weights),
    )


def noise_level(xp: Any, squares: Array, dof: Array, absolute_sigma: Array) -> Array:
    return xp.where(absolute_sigma, 1, xp.where(dof > 0, xp.sqrt(squares / dof), np.inf))


def slack_of_squares(xp: Any, eps: float, value: Array, effects: Array) -> Array:
    """For unknowns whose sizes have these `effects` on the residuals."""
    rounding = _ROUNDINGS * eps * xp.abs(effects).sum()
    return eps**0.5 * value + rounding * (rounding + xp.sqrt(2 * value))


def by_jacobian(
    xp: Any, eps: float, model: LinearModel, absolute_sigma: Array, constraints: ConstraintModel | None
) -> Measured:
    """For least squares."""
    position, value, columns, *terms = model
    points, squares, factors = scatter(xp, value, columns.shape[1], *terms)
    held, on_bound = held_and_on_bound(xp, position)
    columns = _finite_rows(xp, columns if factors is None else columns * factors, held)
    maxima = xp.abs(columns).max(1)
    columns = columns / _or_one(xp, maxima)[:, None]
    lengths = xp.sqrt((columns**2).sum(1))
    columns, norms = columns / _or_one(xp, lengths)[:, None], maxima * lengths
    scaling, space = xp.where(held, 0, 1 / _or_one(xp, norms)), None
    if constraints is not None:
        space = null_space(xp, eps, constraints.jacobian, norms, held)
        columns, scaling = (
            xp.concatenate([space.projector @ columns, space.range_basis.T], axis=1),
            space.scaling,
        )
        points += space.rank
    singular, axes = singular_pairs(columns, xp)
    least = eps * max(_ROUNDINGS, columns.shape[1] ** 0.5 / 4) * singular.max()
    dof = (points - (singular > least).sum()).astype(np.int32)
    sigma = xp.where(xp.isfinite(value), noise_level(xp, squares, dof, absolute_sigma), np.nan)
    spread = _spread(xp, eps, axes.T, singular, least, scaling, sigma)
    return _measured(
        xp, spread, space, on_bound, value, slack_of_squares(xp, eps, value, norms * position.u), dof
    )


def value_and_gradient(objective: Objective, u: Leaves) -> tuple[Array, Array, Array | None]:
    """And, for a likelihood of residuals, the number that count."""
    out, gradient = objective.call("gradient", u)
    points = sum(x.sum(dtype=np.int32) for x in objective.data.masks) if objective.loss else None
    return out.value, flatten_real(gradient, objective.dtype), points


def quadratic_model(objective: Objective, unknowns: Leaves) -> QuadraticModel:
    objective, u = objective.as_vector(), flatten_real(unknowns, objective.dtype)
    return QuadraticModel(position_of(objective, u), _hessian(objective, u))


def _hessian(objective: Objective, u: Array) -> Array:
    """Differences across a jump of the gradient, as an adaptive integrator has, leave it asymmetric.

    Their steps are then lengthened, and the most symmetric result counts.
    """

    def product(stretch: Array, direction: Array) -> tuple[Leaves, Array | None]:
        given = objective.coordinates.decode(direction), objective.box_of(u), stretch
        return objective.call("stretched_hvp", u, *given)

    def matrix(stretch: Array) -> Array:
        return by_axes(lambda direction: flatten_real(product(stretch, direction)[0], u.dtype), u)

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        stretch, best, least = state
        rows, free = matrix(stretch), ~held_and_on_bound(jnp, position_of(objective, u))[0]
        scaling = jnp.where(free & (rows.diagonal() != 0), jax.lax.rsqrt(jnp.abs(rows.diagonal())), 0)
        asymmetry = jnp.nan_to_num(jnp.abs(rows - rows.T) * scaling * scaling[:, None]).max()
        return stretch * _STRETCH, jnp.where(asymmetry < least, rows, best), jnp.minimum(asymmetry, least)

    one = u.dtype.type(1)
    if jax.eval_shape(product, one, u)[1] is None:
        rows = matrix(one)
    else:
        start = one, jnp.zeros((u.size, u.size), u.dtype), u.dtype.type(np.inf)
        rows = jax.lax.while_loop(lambda x: (x[2] > _SYMMETRIC) & (x[0] <= _MOST_STRETCH), attempt, start)[1]
    return (rows + rows.T) / 2


def by_hessian(
    xp: Any,
    eps: float,
    model: QuadraticModel,
    value: Array,
    gradient: Array,
    points: Array | None,
    errordef: Array,
    constraints: ConstraintModel | None,
) -> Measured:
    """For a general objective, which rises by `errordef` at one standard error."""
    u, matrix, space = model.position.u, model.hessian, None
    if constraints is not None:
        gradient, matrix = gradient + constraints.gradient, matrix + constraints.hessian
    held, on_bound = held_and_on_bound(xp, model.position)
    if points is not None:
        # Empty bins press a background onto its bound by their slope, and add no curvature. So it gets the
        # curvature that rises by `errordef` where that slope does. Without it, all errors are inflated.
        multipliers = xp.where(on_bound & xp.isfinite(gradient), gradient, 0)
        matrix = matrix + xp.diag(2 * multipliers**2 / errordef)
    diagonal = xp.abs(matrix.diagonal())
    diagonal = xp.where(xp.isfinite(diagonal), diagonal, 0)
    scaling = 1 / _or_one(xp, xp.sqrt(diagonal))
    if constraints is not None:
        space = null_space(xp, eps, constraints.jacobian, xp.sqrt(diagonal), held)
        scaling = space.scaling
    matrix = matrix * scaling * scaling[:, None]

    def without(gone: Array) -> Array:
        kept = xp.where(gone | gone[:, None], 0, matrix)
        if space is None:
            return kept
        return space.projector @ kept @ space.projector + space.range_basis.T @ space.range_basis

    # Where the floor of a flat valley curves, what is left of the gradient shows as curvature along it.
    slopes = xp.abs(gradient) / _or_one(xp, diagonal * xp.abs(u))
    unsettled = xp.minimum(xp.where(held | on_bound, 0, slopes).max(), eps**0.5)
    least = _ROUNDINGS * eps * len(u) ** 0.5 + _BENT * unsettled
    gone = held
    if model.position.lower is not None:  # a minimum on a bound need not be convex across it
        # A signal of zero leaves its shape without curvature, but not without mixed derivatives.
        gone = held | ((diagonal == 0) & on_bound.any() & (space is None))
        convex = xp.linalg.eigvalsh(xp.nan_to_num(without(gone), nan=-1, posinf=-1, neginf=-1))[0] > -least
        gone |= on_bound & ~convex
    finite = xp.isfinite(without(gone)).all() & xp.isfinite(value)
    curvatures, axes = xp.linalg.eigh(xp.where(finite, without(gone), 0))
    sigma = xp.where(finite, xp.sqrt(2 * errordef), np.nan)
    roots = xp.sqrt(xp.maximum(curvatures, 0))
    spread = _spread(xp, eps, axes, roots, xp.sqrt(least), xp.where(held, 0, scaling), sigma, power=2)
    slack = eps**0.5 * xp.abs(value) + _ROUNDINGS * eps * (diagonal * u**2).sum()
    dof = None if points is None else (points - spread.rank + (space.rank if space else 0)).astype(np.int32)
    return _measured(xp, spread, space, on_bound, value, slack, dof)


def position_of(objective: Objective, u: Array) -> Position:
    return Position(u, objective.fixed, objective.lower, objective.upper)


def held_and_on_bound(xp: Any, position: Position) -> tuple[Array, Array]:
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
    xp: Any,
    spread: Spread,
    space: NullSpace | None,
    on_bound: Array,
    value: Array,
    slack: Array,
    dof: Array | None,
) -> Measured:
    if space is not None:  # the range space was given a curvature of one, only so that it would not be flat
        spread = spread._replace(
            axes=space.projector @ spread.axes, scaling=xp.where(space.pinned, 0, spread.scaling)
        )
    same = np.eye(len(on_bound), dtype=bool)
    stderr = spread.stderr(xp, same.astype(spread.scaling.dtype))
    axes = xp.where(spread.flat | (spread.scaling == 0)[:, None], 0, spread.axes)
    axes = axes / _or_one(xp, xp.sqrt((axes**2).sum(1)))[:, None]
    known = xp.isfinite(stderr)
    correlation = xp.where(known & known[:, None], xp.clip(axes @ axes.T, -1, 1), np.nan)
    correlation = xp.where(same & ~xp.isnan(stderr), 1, correlation)
    covariance, active = correlation * stderr * stderr[:, None], None if space is None else space.rank
    return Measured(spread, stderr, covariance, correlation, on_bound, value, slack, dof, active)
