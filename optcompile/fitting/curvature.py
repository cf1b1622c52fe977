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

from optcompile.base.arrays import AnyArray, Leaves, flatten_real, namespace, real_mask
from optcompile.core import Objective
from optcompile.core.differences import with_differences
from optcompile.core.objective import by_axes
from optcompile.fitting.constraints import ConstraintModel, NullSpace, null_space
from optcompile.linalg.singular import singular_pairs
from optcompile.problem.losses import loss_weights
from optcompile.problem.tracing import Evaluation

_ROUNDINGS = 32  # within which a singular value or an eigenvalue is zero
_MOST_LEAK = 1e-2  # of a quantity along the flat directions, beyond which it is never called determined
_BENT = 8  # a curved valley's floor has at most this many times the curvature that the gradient explains
_NEGLIGIBLE = 1e-2  # of a standard error: the precision to which a report prints a value
_SYMMETRIC = 1e-3  # relative to the diagonal: differences that agree so well across it are not repeated
_STRETCH, _MOST_STRETCH = 8, 4096  # of their steps, which in float64 then reach 2% of each unknown


class Spread(NamedTuple):
    """`covariance = F F'` with `F = sigma * scaling[:, None] * axes`, but infinite along `flat` columns."""

    axes: AnyArray
    flat: AnyArray  # which columns of `axes` the data leave open; those are unit vectors
    scaling: AnyArray  # zero for an unknown that is held
    sigma: AnyArray
    leak: AnyArray  # the share of a quantity along the flat axes that rounding can explain

    @property
    def undetermined(self) -> AnyArray:
        """The unknowns that have a share in the flat axes. It takes any leading axes."""
        xp = namespace(self.axes)
        shares = (xp.where(self.flat[..., None, :], self.axes, 0) ** 2).sum(-1)
        return shares > xp.asarray(self.leak)[..., None] ** 2

    @property
    def rank(self) -> AnyArray:
        return (~self.flat).sum(-1)

    def stderr(self, xp: Any, gradients: AnyArray) -> AnyArray:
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
    stderr: AnyArray
    covariance: AnyArray | None  # this and the next are None for a sparse fit
    correlation: AnyArray | None
    on_bound: AnyArray
    value: AnyArray  # of the objective, as something to minimise
    slack: AnyArray  # by how much rounding could change that
    dof: AnyArray | None
    active: AnyArray | None = None  # the number of independent active constraints
    chi2: AnyArray | None = None  # only for a robust loss; otherwise it is twice the value


class Position(NamedTuple):
    """The real unknowns, and what holds them, as in `Objective`."""

    u: AnyArray
    fixed: AnyArray | None
    lower: AnyArray | None
    upper: AnyArray | None


class RobustTerms(NamedTuple):
    """What a robust loss adds to a linear model."""

    slopes: AnyArray  # of the loss, by each real residual
    curvatures: AnyArray  # likewise
    chi2: AnyArray  # the plain sum of squares


class LinearModel(NamedTuple):
    """The residuals near a fit."""

    position: Position
    value: AnyArray
    columns: AnyArray  # of the Jacobian, one in each row
    counted: AnyArray | None  # which real residuals are not masked
    robust: RobustTerms | None


class QuadraticModel(NamedTuple):
    """A general objective near a fit, but for its value and gradient."""

    position: Position
    hessian: AnyArray


def linear_model(mends: bool, objective: Objective, unknowns: Leaves) -> LinearModel:
    objective, u = objective.as_vector(), flatten_real(unknowns, objective.dtype)
    out, columns = (with_differences(objective) if mends else objective).jacobian(u)
    return LinearModel(position_of(objective, u), out.value, columns, *residual_terms(objective, out))


def residual_terms(objective: Objective, out: Evaluation) -> tuple[AnyArray | None, RobustTerms | None]:
    """The `counted` and `robust` of a `LinearModel`."""
    leaves, (_, scale, masks, _), robust = jax.tree.leaves(out.residual), objective.data, None
    if objective.loss not in (None, "linear"):
        residuals = flatten_real(leaves, objective.dtype)
        weights, curvatures = loss_weights(objective.loss, leaves, scale)
        robust = RobustTerms(slopes=weights * residuals, curvatures=curvatures, chi2=(residuals**2).sum())
    return real_mask(masks, leaves) if masks else None, robust


def scatter(
    xp: Any, value: AnyArray, rows: int, counted: AnyArray | None, robust: RobustTerms | None
) -> tuple[AnyArray, AnyArray, AnyArray | None]:
    """The number of points, the sum of squares that shows their noise, and any weights of the rows.

    For a robust loss they give Huber's covariance (Robust Statistics, 1981, section 7.6), with the curvature
    of a loss that bends downwards counted as zero in the matrix.
    """
    points = rows if counted is None else counted.sum()
    if robust is None:
        return points, 2 * value, None
    curvatures = robust.curvatures if counted is None else xp.where(counted, robust.curvatures, 0)
    weights = xp.maximum(curvatures, 0)
    squares = (robust.slopes**2).sum() * points * weights.sum() / xp.maximum(curvatures.sum(), 0) ** 2
    return points, squares, xp.sqrt(weights)


def noise_level(xp: Any, squares: AnyArray, dof: AnyArray, absolute_sigma: AnyArray) -> AnyArray:
    return xp.where(absolute_sigma, 1, xp.where(dof > 0, xp.sqrt(squares / dof), np.inf))


def slack_of_squares(xp: Any, eps: float, value: AnyArray, effects: AnyArray) -> AnyArray:
    """For unknowns whose sizes have these `effects` on the residuals."""
    rounding = _ROUNDINGS * eps * xp.abs(effects).sum()
    return eps**0.5 * value + rounding * (rounding + xp.sqrt(2 * value))


def by_jacobian(
    xp: Any, eps: float, model: LinearModel, absolute_sigma: AnyArray, constraints: ConstraintModel | None
) -> Measured:
    """For least squares."""
    position, value, columns, counted, robust = model
    points, squares, factors = scatter(xp, value, columns.shape[1], counted, robust)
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
    slack = slack_of_squares(xp, eps, value, norms * position.u)
    measured = _measured(xp, spread, space, on_bound, value, slack, dof)
    return measured._replace(chi2=None if robust is None else robust.chi2)


def value_and_gradient(objective: Objective, u: Leaves) -> tuple[AnyArray, AnyArray, AnyArray | None]:
    """And, for a likelihood of residuals, the number that count."""
    out, gradient = objective.call("gradient", u)
    points = sum(x.sum(dtype=np.int32) for x in objective.data.masks) if objective.loss else None
    return out.value, flatten_real(gradient, objective.dtype), points


def quadratic_model(objective: Objective, unknowns: Leaves) -> QuadraticModel:
    objective, u = objective.as_vector(), flatten_real(unknowns, objective.dtype)
    return QuadraticModel(position_of(objective, u), _hessian(objective, u))


def _hessian(objective: Objective, u: AnyArray) -> AnyArray:
    """Differences across a jump of the gradient, as an adaptive integrator has, leave it asymmetric.

    Their steps are then lengthened, and the most symmetric result counts.
    """

    def product(stretch: AnyArray, direction: AnyArray) -> tuple[Leaves, AnyArray | None]:
        given = objective.coordinates.decode(direction), objective.box_of(u), stretch
        return objective.call("stretched_hvp", u, *given)

    def matrix(stretch: AnyArray) -> AnyArray:
        return by_axes(lambda direction: flatten_real(product(stretch, direction)[0], u.dtype), u)

    def attempt(state: tuple[AnyArray, AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray, AnyArray]:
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
    value: AnyArray,
    gradient: AnyArray,
    points: AnyArray | None,
    errordef: AnyArray,
    constraints: ConstraintModel | None,
) -> Measured:
    """For a general objective, which rises by `errordef` at one standard error.

    At an active bound it rises by its slope too, and may have no curvature at all. The Hessian alone would
    then inflate the error of that unknown, and of all that are correlated with it. So each such unknown gets
    the curvature that makes its error the one-sided interval of the quadratic model.
    """
    u, matrix, space = model.position.u, model.hessian, None
    if constraints is not None:
        gradient, matrix = gradient + constraints.gradient, matrix + constraints.hessian
    held, on_bound = held_and_on_bound(xp, model.position)
    own_diagonal = xp.abs(matrix.diagonal())
    own_diagonal = xp.where(xp.isfinite(own_diagonal), own_diagonal, 0)
    slack = eps**0.5 * xp.abs(value) + _ROUNDINGS * eps * (own_diagonal * u**2).sum()
    multipliers = xp.where(held, 0, _bound_multipliers(xp, model.position, gradient, own_diagonal, errordef))
    on_bound |= multipliers > 0
    # This much is enough where the slope alone decides, and gives a scale to an unknown with no curvature.
    matrix = matrix + xp.diag(_bound_curvature(xp, multipliers, 0, errordef))
    diagonal = xp.abs(matrix.diagonal())
    diagonal = xp.where(xp.isfinite(diagonal), diagonal, 0)
    scaling = 1 / _or_one(xp, xp.sqrt(diagonal))
    if constraints is not None:
        space = null_space(xp, eps, constraints.jacobian, xp.sqrt(diagonal), held)
        scaling = space.scaling
    matrix = matrix * scaling * scaling[:, None]

    def without(gone: AnyArray) -> AnyArray:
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
        curvatures, axes = xp.linalg.eigh(xp.nan_to_num(without(gone), nan=-1, posinf=-1, neginf=-1))
        gone |= on_bound & ~(curvatures[0] > -least)
        axes = axes if space is None else space.projector @ axes
        variances = (axes**2 / xp.maximum(curvatures, least)).sum(1)
        matrix = matrix + xp.diag(_remaining_curvature(xp, eps, multipliers * scaling, variances, errordef))
    finite = xp.isfinite(without(gone)).all() & xp.isfinite(value)
    curvatures, axes = xp.linalg.eigh(xp.where(finite, without(gone), 0))
    sigma = xp.where(finite, xp.sqrt(2 * errordef), np.nan)
    roots = xp.sqrt(xp.maximum(curvatures, 0))
    spread = _spread(xp, eps, axes, roots, xp.sqrt(least), xp.where(held, 0, scaling), sigma, power=2)
    dof = None if points is None else (points - spread.rank + (space.rank if space else 0)).astype(np.int32)
    return _measured(xp, spread, space, on_bound, value, slack, dof)


def _bound_multipliers(
    xp: Any, position: Position, gradient: AnyArray, diagonal: AnyArray, errordef: AnyArray
) -> AnyArray:
    """The slope with which each unknown presses on a bound, or zero. `diagonal` is the Hessian's.

    An interior-point method stops short of a bound. That counts if Newton's step would cross the bound, and
    the rest of the way is a negligible part of the error.
    """
    if position.lower is None:
        return xp.zeros_like(gradient)
    distance = xp.where(gradient > 0, position.u - position.lower, position.upper - position.u)
    slope = xp.where(xp.isfinite(gradient), xp.abs(gradient), 0)
    active = (distance * diagonal < slope) & (distance * slope < _NEGLIGIBLE * errordef)
    return xp.where(active, slope, 0)


def _bound_curvature(xp: Any, slope: AnyArray, curvature: AnyArray, errordef: AnyArray) -> AnyArray:
    """What to add to a parabola's `curvature`, so that it reaches `errordef` as soon as with the `slope`.

    That is at the root `s` of `slope s + curvature s^2 / 2 = errordef`, and the sum is `2 errordef / s^2`.
    """
    return slope * (slope + xp.sqrt(slope**2 + 2 * curvature * errordef)) / errordef


def _remaining_curvature(
    xp: Any, eps: float, slope: AnyArray, variances: AnyArray, errordef: AnyArray
) -> AnyArray:
    """What `_bound_curvature` lacks for a `curvature` of zero, given the inverse diagonal that includes it.

    The curvature that counts is the profile's, with the other unknowns fitted again. An unknown that the
    constraints decide has no variance but for rounding, and needs none.
    """
    included = _bound_curvature(xp, slope, 0, errordef)
    curvature = xp.maximum(1 / xp.where(variances > eps**0.5, variances, np.inf) - included, 0)
    return _bound_curvature(xp, slope, curvature, errordef) - included


def position_of(objective: Objective, u: AnyArray) -> Position:
    return Position(u, objective.fixed, objective.lower, objective.upper)


def held_and_on_bound(xp: Any, position: Position) -> tuple[AnyArray, AnyArray]:
    """Which unknowns are held, and which others rest on a bound."""
    u, fixed, lower, upper = position
    held = xp.zeros(len(u), bool) if fixed is None else fixed != 0
    if lower is None:
        return held, xp.zeros_like(held)
    held |= lower == upper
    return held, ~held & ((u <= lower) | (u >= upper))


def _finite_rows(xp: Any, columns: AnyArray, held: AnyArray) -> AnyArray:
    """Zeros for an unknown that is held, or whose derivative does not exist."""
    return xp.where((held | ~xp.isfinite(columns).all(1))[:, None], 0, columns)


def _or_one(xp: Any, x: AnyArray) -> AnyArray:
    return xp.where(x > 0, x, 1)


def _spread(
    xp: Any,
    eps: float,
    axes: AnyArray,
    roots: AnyArray,
    least: AnyArray,
    scaling: AnyArray,
    sigma: AnyArray,
    power: int = 1,
) -> Spread:
    """From the square `roots` of the curvatures along orthonormal `axes`, of a matrix of their `power`."""
    flat = roots <= least
    leak = xp.clip((least / xp.where(flat, np.inf, roots).min()) ** power, eps**0.5, _MOST_LEAK)
    return Spread(axes / xp.where(flat, 1, roots), flat, scaling, sigma.astype(scaling.dtype), leak)


def _measured(
    xp: Any,
    spread: Spread,
    space: NullSpace | None,
    on_bound: AnyArray,
    value: AnyArray,
    slack: AnyArray,
    dof: AnyArray | None,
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
