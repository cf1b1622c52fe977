"""The covariance `C` of one fit, from dense derivatives at its solution.

    least squares          C = sigma^2 inv(J'J)                                    `from_jacobian`
    a robust loss          the same, with weighted rows and another `sigma`        `Scatter`
    any other objective    C = 2 errordef inv(H)                                   `from_hessian`
    an active bound        more curvature in `H`, for a one-sided error            `_bound_curvature`
    active constraints     the inverse is taken within their null space            `_NullSpace`

`linear_model` and `quadratic_model` take the derivatives, and are traced. The linear algebra is done in the
namespace `xp`, which is NumPy or `jax.numpy`. Each unknown is first scaled to a curvature of one, so that the
rank, and which unknowns the data determine, do not depend on the user's units.
"""

import functools
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import AnyArray, Leaves, flatten_real, namespace
from optcompile.core import Objective
from optcompile.core.differences import with_differences
from optcompile.core.objective import by_axes
from optcompile.linalg.dense import Dense, DenseMatrix
from optcompile.linalg.triangular import singular_pairs
from optcompile.problem.losses import counted_residuals, loss_weights
from optcompile.problem.tracing import Evaluation

_ROUNDINGS = 32  # within which a singular value or an eigenvalue is zero
_MOST_LEAK = 1e-2  # of a quantity along the flat directions, beyond which it is never called determined
_VALLEY = 8  # a curved valley's floor has at most this many times the curvature that the gradient explains
_NEGLIGIBLE = 1e-2  # of a standard error: the precision to which a report prints a value

# For a Hessian that comes from differences
_SYMMETRIC = 1e-3  # relative to the diagonal: differences that agree so well across it are not repeated
_STRETCH = 8  # of their steps, from one attempt to the next
_MOST_STRETCH = 4096  # at which the steps reach 2% of each unknown, in float64


class Spread(NamedTuple):
    """A factor of the covariance: `C = F F'` with `F = sigma * scaling[:, None] * axes`."""

    axes: AnyArray
    flat: AnyArray  # the columns of `axes` along which `C` is infinite; those are unit vectors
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

    def stderr(self, gradients: AnyArray, xp: ModuleType = jnp) -> AnyArray:
        """`sqrt(g'C g)` for each column `g`: the standard error of a quantity with that gradient."""
        scaled = xp.where(self.scaling[:, None] == 0, 0, gradients * self.scaling[:, None])
        maxima = xp.abs(scaled).max(0)
        scaled = scaled / or_one(xp, maxima)  # so that no square overflows or underflows
        squares = (self.axes.T @ scaled) ** 2
        undetermined = xp.where(self.flat[:, None], squares, 0).sum(0) > self.leak**2 * (scaled**2).sum(0)
        variances = xp.where(self.flat[:, None], 0, squares).sum(0)
        return standard_errors(xp, self.sigma, maxima, variances, undetermined)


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

    @classmethod
    def of(cls, objective: Objective, u: Array) -> "Position":
        return cls(u=u, fixed=objective.fixed, lower=objective.lower, upper=objective.upper)

    def held_and_on_bound(self, xp: ModuleType) -> tuple[AnyArray, AnyArray]:
        """Which unknowns cannot move, and which others rest on a bound."""
        held = xp.zeros(len(self.u), bool) if self.fixed is None else self.fixed != 0
        if self.lower is None:
            return held, xp.zeros_like(held)
        held |= self.lower == self.upper
        return held, ~held & ((self.u <= self.lower) | (self.u >= self.upper))


# Least squares


class Scatter(NamedTuple):
    """What the residuals `r` tell of their noise: `sigma^2 = |r|^2 / dof`.

    A robust loss takes Huber's estimate (Robust Statistics, 1981, section 7.6). For `n` points at which the
    loss has slopes `s` and curvatures `c`, and with the weights `w = max(c, 0)`,

        C = sigma^2 inv(J' diag(w) J),    sigma^2 = n sum(s^2) sum(w) / sum(c)^2 / dof.
    """

    value: AnyArray
    counted: AnyArray | None  # which real residuals are not masked
    slopes: AnyArray | None = None  # this and the rest are only for a robust loss
    curvatures: AnyArray | None = None
    chi2: AnyArray | None = None  # the plain sum of squares

    @classmethod
    def of(cls, objective: Objective, out: Evaluation) -> "Scatter":
        counted = counted_residuals(out.residual, objective.data)
        if objective.loss is None or objective.loss == "linear":
            return cls(value=out.value, counted=counted)
        residuals = objective.residuals(out)
        weights, curvatures = loss_weights(objective.loss, out.residual, objective.data.scale)
        return cls(
            value=out.value,
            counted=counted,
            slopes=weights * residuals,
            curvatures=curvatures if counted is None else jnp.where(counted, curvatures, 0),
            chi2=(residuals**2).sum(),
        )

    def points(self, rows: int) -> AnyArray:
        return rows if self.counted is None else self.counted.sum()

    def row_factors(self, xp: ModuleType) -> AnyArray | None:
        return None if self.curvatures is None else xp.sqrt(xp.maximum(self.curvatures, 0))

    def sigma(self, xp: ModuleType, points: AnyArray, dof: AnyArray, absolute_sigma: AnyArray) -> AnyArray:
        if self.slopes is None or self.curvatures is None:
            squares = 2 * self.value
        else:
            weight = xp.maximum(self.curvatures, 0).sum()
            squares = (self.slopes**2).sum() * points * weight / xp.maximum(self.curvatures.sum(), 0) ** 2
        estimate = xp.where(dof > 0, xp.sqrt(squares / dof), np.inf)
        return xp.where(xp.isfinite(self.value), xp.where(absolute_sigma, 1, estimate), np.nan)

    def slack(self, xp: ModuleType, eps: float, effects: AnyArray) -> AnyArray:
        """The rounding error of the value, if the unknowns' sizes have these `effects` on the residuals."""
        rounding = _ROUNDINGS * eps * xp.abs(effects).sum()
        return eps**0.5 * self.value + rounding * (rounding + xp.sqrt(2 * self.value))


class LinearModel(NamedTuple):
    """The residuals near a fit."""

    position: Position
    scatter: Scatter
    columns: AnyArray  # of the Jacobian, one in each row
    constraints: AnyArray | None  # the Jacobian of the active ones


def linear_model(
    took_differences: bool, objective: Objective, unknowns: Leaves, multipliers: Array | None
) -> LinearModel:
    """If the solve took differences for derivatives that are not finite, so does this."""
    objective = objective.as_vector()
    u = flatten_real(unknowns, objective.dtype)
    out, columns = (with_differences(objective) if took_differences else objective).jacobian(u)
    return LinearModel(
        position=Position.of(objective, u),
        scatter=Scatter.of(objective, out),
        columns=columns,
        constraints=None if multipliers is None else _active_jacobian(objective, u, multipliers).entries,
    )


def from_jacobian(xp: ModuleType, eps: float, model: LinearModel, absolute_sigma: AnyArray) -> Measured:
    """`C = sigma^2 V inv(S)^2 V'` for `J = U S V'`: the linear approximation (Bates and Watts, 1988, 2.3).

    Bounds are ignored. The degrees of freedom are the points, less the directions that they determine.
    """
    scatter = model.scatter
    points = scatter.points(model.columns.shape[1])
    factors = scatter.row_factors(xp)
    held, on_bound = model.position.held_and_on_bound(xp)
    columns, norms = _unit_columns(xp, model.columns if factors is None else model.columns * factors, held)
    scaling = xp.where(held, 0, 1 / or_one(xp, norms))
    space = None
    if model.constraints is not None:
        space = _null_space(xp, eps, model.constraints, norms, held)
        columns = xp.concatenate([space.projector @ columns, space.range_basis.T], axis=1)
        scaling = space.scaling

    singular, axes = singular_pairs(columns, xp)
    least = eps * max(_ROUNDINGS, columns.shape[1] ** 0.5 / 4) * singular.max()
    dof = _degrees_of_freedom(points, (singular > least).sum(), space)
    sigma = scatter.sigma(xp, points, dof, absolute_sigma)
    spread = _spread(xp, eps, axes.T, singular, least, scaling, sigma, power=1)
    slack = scatter.slack(xp, eps, norms * model.position.u)
    return _measured(
        xp, spread, space, on_bound=on_bound, value=scatter.value, slack=slack, dof=dof, chi2=scatter.chi2
    )


def _unit_columns(xp: ModuleType, columns: AnyArray, held: AnyArray) -> tuple[AnyArray, AnyArray]:
    """At length one, and their norms. That of an unknown which is held, or has no derivative, is zero."""
    columns = xp.where((held | ~xp.isfinite(columns).all(1))[:, None], 0, columns)
    maxima = xp.abs(columns).max(1)
    columns = columns / or_one(xp, maxima)[:, None]  # so that no square overflows or underflows
    lengths = xp.sqrt((columns**2).sum(1))
    return columns / or_one(xp, lengths)[:, None], maxima * lengths


# Any other objective


class QuadraticModel(NamedTuple):
    """The objective near a fit. Its derivatives are those of the Lagrangian, `f - multipliers @ cons`."""

    position: Position
    value: AnyArray
    gradient: AnyArray
    hessian: AnyArray
    points: AnyArray | None  # the number that count, in a likelihood of residuals
    constraints: AnyArray | None  # the Jacobian of the active ones


def quadratic_model(objective: Objective, unknowns: Leaves, multipliers: Array | None) -> QuadraticModel:
    objective = objective.as_vector()
    u = flatten_real(unknowns, objective.dtype)
    out, leaves = objective.call("gradient", u)
    gradient = objective.coordinates.encode(leaves)
    hessian = _hessian(objective, u)
    counted = counted_residuals(out.residual, objective.data)
    jacobian = None
    if multipliers is not None:
        jacobian = _active_jacobian(objective, u, multipliers)
        product = functools.partial(objective.constraint_hvp, u, -multipliers)
        gradient = gradient + jacobian.tdot(-multipliers)
        hessian = hessian + Dense(multipliers.size, u.size).hessian(product, u)[0].entries
    return QuadraticModel(
        position=Position.of(objective, u),
        value=out.value,
        gradient=gradient,
        hessian=hessian,
        points=None if counted is None else counted.sum(dtype=np.int32),
        constraints=None if jacobian is None else jacobian.entries,
    )


class _Attempts(NamedTuple):
    stretch: Array  # for the next one
    rows: Array  # of the most symmetric so far
    asymmetry: Array


def _hessian(objective: Objective, u: Array) -> Array:
    """Differences across a jump of the gradient, as an adaptive integrator has, leave it asymmetric.

    Their steps are then lengthened, and the most symmetric result counts.
    """

    def product(stretch: Array, direction: Array) -> tuple[Leaves, Array | None]:
        leaves = objective.coordinates.decode(direction)
        return objective.call("stretched_hvp", u, leaves, objective.box_of(u), stretch)

    def matrix(stretch: Array) -> Array:
        return by_axes(lambda direction: flatten_real(product(stretch, direction)[0], u.dtype), u)

    def attempt(old: _Attempts) -> _Attempts:
        rows = matrix(old.stretch)
        held, _ = Position.of(objective, u).held_and_on_bound(jnp)
        scaling = jnp.where(~held & (rows.diagonal() != 0), lax.rsqrt(jnp.abs(rows.diagonal())), 0)
        asymmetry = jnp.nan_to_num(jnp.abs(rows - rows.T) * scaling * scaling[:, None]).max()
        return _Attempts(
            stretch=old.stretch * _STRETCH,
            rows=jnp.where(asymmetry < old.asymmetry, rows, old.rows),
            asymmetry=jnp.minimum(asymmetry, old.asymmetry),
        )

    def improvable(attempts: _Attempts) -> Array:
        return (attempts.asymmetry > _SYMMETRIC) & (attempts.stretch <= _MOST_STRETCH)

    one = u.dtype.type(1)
    if jax.eval_shape(product, one, u)[1] is None:  # the product is exact, so it has no step to stretch
        rows = matrix(one)
    else:
        start = _Attempts(one, rows=jnp.zeros((u.size, u.size), u.dtype), asymmetry=u.dtype.type(np.inf))
        rows = lax.while_loop(improvable, attempt, start).rows
    return (rows + rows.T) / 2


def from_hessian(xp: ModuleType, eps: float, model: QuadraticModel, errordef: AnyArray) -> Measured:
    """`C = 2 errordef V inv(L) V'` for `H = V L V'`, as in MINUIT's HESSE (James and Roos, 1975).

    The objective rises by `errordef` at one standard error.
    """
    u = model.position.u
    held, on_bound = model.position.held_and_on_bound(xp)
    diagonal = _finite_diagonal(xp, model.hessian)
    slack = eps**0.5 * xp.abs(model.value) + _ROUNDINGS * eps * (diagonal * u**2).sum()
    multipliers = xp.where(held, 0, _bound_multipliers(xp, model, diagonal, errordef))
    on_bound |= multipliers > 0

    # This much is enough where the slope alone decides, and gives a scale to an unknown with no curvature.
    matrix = model.hessian + xp.diag(_bound_curvature(xp, multipliers, 0, errordef))
    diagonal = _finite_diagonal(xp, matrix)
    scaling = 1 / or_one(xp, xp.sqrt(diagonal))
    space = None
    if model.constraints is not None:
        space = _null_space(xp, eps, model.constraints, xp.sqrt(diagonal), held)
        scaling = space.scaling
    matrix = matrix * scaling * scaling[:, None]

    # Where the floor of a flat valley curves, what is left of the gradient shows as curvature along it.
    slopes = xp.abs(model.gradient) / or_one(xp, diagonal * xp.abs(u))
    steepest = xp.minimum(xp.where(held | on_bound, 0, slopes).max(), eps**0.5)
    least = _ROUNDINGS * eps * len(u) ** 0.5 + _VALLEY * steepest

    excluded = held
    if model.position.lower is not None:
        # A signal of zero leaves its shape without curvature, but not without mixed derivatives.
        excluded = held | ((diagonal == 0) & on_bound.any() & (space is None))
        reduced = _reduced(xp, matrix, excluded, space)
        curvatures, axes = xp.linalg.eigh(xp.nan_to_num(reduced, nan=-1, posinf=-1, neginf=-1))
        excluded |= on_bound & ~(curvatures[0] > -least)  # a minimum on a bound need not be convex across it
        axes = axes if space is None else space.projector @ axes
        variances = (axes**2 / xp.maximum(curvatures, least)).sum(1)
        matrix = matrix + xp.diag(_remaining_curvature(xp, eps, multipliers * scaling, variances, errordef))

    reduced = _reduced(xp, matrix, excluded, space)
    finite = xp.isfinite(reduced).all() & xp.isfinite(model.value)
    curvatures, axes = xp.linalg.eigh(xp.where(finite, reduced, 0))
    sigma = xp.where(finite, xp.sqrt(2 * errordef), np.nan)
    roots = xp.sqrt(xp.maximum(curvatures, 0))
    spread = _spread(xp, eps, axes, roots, xp.sqrt(least), xp.where(held, 0, scaling), sigma, power=2)
    dof = None if model.points is None else _degrees_of_freedom(model.points, spread.rank, space)
    return _measured(xp, spread, space, on_bound=on_bound, value=model.value, slack=slack, dof=dof)


def _finite_diagonal(xp: ModuleType, matrix: AnyArray) -> AnyArray:
    magnitudes = xp.abs(matrix.diagonal())
    return xp.where(xp.isfinite(magnitudes), magnitudes, 0)


def _reduced(xp: ModuleType, hessian: AnyArray, excluded: AnyArray, space: "_NullSpace | None") -> AnyArray:
    """Without the rows and columns of some unknowns, and within the null space of any constraints."""
    hessian = xp.where(excluded | excluded[:, None], 0, hessian)
    if space is None:
        return hessian
    return space.projector @ hessian @ space.projector + space.range_basis.T @ space.range_basis


# Active bounds


def _bound_multipliers(
    xp: ModuleType, model: QuadraticModel, diagonal: AnyArray, errordef: AnyArray
) -> AnyArray:
    """The slope with which each unknown presses on a bound, or zero. `diagonal` is the Hessian's.

    An interior-point method stops short of a bound. That counts if Newton's step would cross the bound, and
    the rest of the way is a negligible part of the error.
    """
    position = model.position
    if position.lower is None:
        return xp.zeros_like(model.gradient)
    distance = xp.where(model.gradient > 0, position.u - position.lower, position.upper - position.u)
    slope = xp.where(xp.isfinite(model.gradient), xp.abs(model.gradient), 0)
    active = (distance * diagonal < slope) & (distance * slope < _NEGLIGIBLE * errordef)
    return xp.where(active, slope, 0)


def _bound_curvature(xp: ModuleType, slope: AnyArray, curvature: AnyArray, errordef: AnyArray) -> AnyArray:
    """What to add to an unknown's `curvature`, so that its error is its one-sided interval from a bound.

    At an active bound the objective rises by its slope too, and may have no curvature at all. The Hessian
    alone would inflate the error of that unknown, and of all that are correlated with it. The interval ends
    at the root `s` of `slope s + curvature s^2 / 2 = errordef`, so the sum must be `2 errordef / s^2`. This
    is a heuristic of ours.
    """
    return slope * (slope + xp.sqrt(slope**2 + 2 * curvature * errordef)) / errordef


def _remaining_curvature(
    xp: ModuleType, eps: float, slope: AnyArray, variances: AnyArray, errordef: AnyArray
) -> AnyArray:
    """What `_bound_curvature` lacks for a `curvature` of zero, given the inverse diagonal that includes it.

    The curvature that counts is the profile's, with the other unknowns fitted again. An unknown that the
    constraints decide has no variance but for rounding, and needs none.
    """
    included = _bound_curvature(xp, slope, 0, errordef)
    curvature = xp.maximum(1 / xp.where(variances > eps**0.5, variances, np.inf) - included, 0)
    return _bound_curvature(xp, slope, curvature, errordef) - included


# Active constraints


class _NullSpace(NamedTuple):
    """The directions in which a constrained fit is free to move, for the unknowns over their `scaling`.

    With a basis `Z` of those, `Z inv(Z'H Z) Z'` takes the place of `inv(H)` (Aitchison and Silvey, 1958).
    The size of `Z` depends on the data, so that is computed as `P inv(P H P + R'R) P`, with the `projector`
    and the `range_basis`. For least squares `H` is `J'J`.
    """

    scaling: AnyArray  # zero for an unknown that is held
    range_basis: AnyArray  # orthonormal rows that span the active constraints' gradients, and rows of zeros
    projector: AnyArray  # onto what is orthogonal to those
    pinned: AnyArray  # the unknowns that the constraints alone decide
    rank: AnyArray  # the number of independent active constraints


def _active_jacobian(objective: Objective, u: Array, multipliers: Array) -> DenseMatrix:
    """With a row for each constraint, which is zero unless that is active."""
    assert objective.constraint_bounds is not None
    active = (multipliers != 0) | jnp.equal(*objective.constraint_bounds)
    jacobian, _ = Dense(multipliers.size, u.size).jacobian(
        functools.partial(objective.pushforward, u), functools.partial(objective.pullback, u), u
    )
    return jacobian.scaled(rows=active.astype(u.dtype))


def _null_space(
    xp: ModuleType, eps: float, jacobian: AnyArray, norms: AnyArray, held: AnyArray
) -> _NullSpace:
    """`norms` has the square root of each unknown's curvature. Without any, the constraints give a scale."""

    def inverse(x: AnyArray, otherwise: float) -> AnyArray:
        return xp.where(x > 0, 1 / or_one(xp, x), otherwise)

    rows = xp.where(held | ~xp.isfinite(jacobian), 0, jacobian)
    rows = rows * inverse(xp.abs(rows * inverse(norms, 0)).max(1), 1)[:, None]
    scaling = xp.where(held, 0, inverse(xp.where(norms > 0, norms, xp.abs(rows).max(0)), 1))
    rows = rows * scaling
    rows = rows * inverse(xp.abs(rows).max(1), 0)[:, None]

    _, singular, axes = xp.linalg.svd(rows, full_matrices=False)
    least = _ROUNDINGS * eps * singular.max()
    independent = singular > least
    range_basis = xp.where(independent[:, None], axes, 0)
    projector = xp.eye(len(held), dtype=rows.dtype) - range_basis.T @ range_basis
    rounding = xp.minimum(least / xp.where(independent, singular, np.inf).min(), eps**0.5)
    return _NullSpace(
        scaling=scaling,
        range_basis=range_basis,
        projector=projector,
        pinned=xp.abs(projector).max(1) <= rounding,
        rank=independent.sum().astype(np.int32),
    )


def _degrees_of_freedom(points: AnyArray, rank: AnyArray, space: _NullSpace | None) -> AnyArray:
    """The `rank` includes that of the constraints, which take nothing from the data."""
    return (points - rank if space is None else points - rank + space.rank).astype(np.int32)


# From a decomposition to the errors


def _spread(
    xp: ModuleType,
    eps: float,
    axes: AnyArray,
    roots: AnyArray,
    least: AnyArray,
    scaling: AnyArray,
    sigma: AnyArray,
    power: int,
) -> Spread:
    """From the square `roots` of the curvatures along orthonormal `axes`. Up to `least`, a root is zero.

    The matrix that was decomposed had the roots to this `power`, which decides how exact the axes are.
    """
    flat = roots <= least
    leak = xp.clip((least / xp.where(flat, np.inf, roots).min()) ** power, eps**0.5, _MOST_LEAK)
    axes = axes / xp.where(flat, 1, roots)
    return Spread(axes=axes, flat=flat, scaling=scaling, sigma=sigma.astype(scaling.dtype), leak=leak)


def _measured(xp: ModuleType, spread: Spread, space: _NullSpace | None, **others: AnyArray) -> Measured:
    if space is not None:
        scaling = xp.where(space.pinned, 0, spread.scaling)
        spread = spread._replace(axes=space.projector @ spread.axes, scaling=scaling)
    stderr = spread.stderr(np.eye(len(spread.scaling), dtype=spread.scaling.dtype), xp)
    axes = xp.where(spread.flat | (spread.scaling == 0)[:, None], 0, spread.axes)
    axes = axes / or_one(xp, xp.sqrt((axes**2).sum(1)))[:, None]
    correlation = correlation_matrix(xp, axes @ axes.T, stderr)
    return Measured(
        spread=spread,
        stderr=stderr,
        covariance=correlation * stderr * stderr[:, None],
        correlation=correlation,
        active=None if space is None else space.rank,
        **others,
    )


def standard_errors(
    xp: ModuleType, sigma: AnyArray, scales: AnyArray, variances: AnyArray, undetermined: AnyArray
) -> AnyArray:
    """`sigma * scales * sqrt(variances)`. What is held has no error, even if `sigma` is infinite."""
    errors = xp.where(undetermined, np.inf, sigma * scales * xp.sqrt(variances))
    return xp.where(xp.isnan(sigma), np.nan, xp.where(scales == 0, 0, errors))


def correlation_matrix(xp: ModuleType, estimate: AnyArray, stderr: AnyArray) -> AnyArray:
    """The `estimate` within its range, with ones on the diagonal, and NaN beside an unbounded error."""
    known = xp.isfinite(stderr)
    correlation = xp.where(known[..., None] & known[..., None, :], xp.clip(estimate, -1, 1), np.nan)
    return xp.where(xp.eye(stderr.shape[-1], dtype=bool) & ~xp.isnan(stderr)[..., None], 1, correlation)


def or_one(xp: ModuleType, x: AnyArray) -> AnyArray:
    """A divisor: `x` where that is positive."""
    return xp.where(x > 0, x, 1)
