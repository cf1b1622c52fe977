"""How a solution changes with the problem's arrays, by the implicit function theorem. All of it is traced.

At a solution the Lagrangian `f + y'c` is stationary in the free unknowns, the others rest on their bounds,
and the active constraints meet their bounds. These go on holding as the data change, so

    [H  J'] [du]     [change in the Lagrangian's gradient    ]
    [J  0 ] [dy] = - [change in the constraints less the limits]

as in Fiacco, "Introduction to Sensitivity and Stability Analysis in Nonlinear Programming" (1983). `H` is
the Lagrangian's whole Hessian, for least squares too. The objective's own derivative needs no such system, by
the envelope theorem: it is that of the Lagrangian, with `u` and `y` kept as they are. The root of a
square system is differentiated in `roots.py`, unless its Jacobian is singular or a bound is active.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import Leaves, PyTree, flatten_real, int32, is_inexact, real_size, unflatten_real
from optcompile.base.hashing import jitter
from optcompile.core import Objective
from optcompile.core.report import Report
from optcompile.implicit import roots
from optcompile.implicit.linearization import Neighbourhood, linearized
from optcompile.linalg.structure import Factor, Linear
from optcompile.linalg.symmetric import Preconditioner, solve_symmetric
from optcompile.problem import Inputs, Model
from optcompile.problem.model import KKT, MATRICES, RESIDUAL_MATRIX, WHOLE, Functions

# Powers of the precision, for a preconditioner
_RIDGE = 0.75  # it lets a singular matrix be factorised
_PENALTY = -0.4  # a larger one leaves fewer iterations, but more rounding


class _Values(NamedTuple):
    conditions: Array  # the Lagrangian's gradient, then the constraints
    equations: Array  # of a square system
    lagrangian: Array
    grad: Array
    extras: Leaves  # the floating-point leaves of `aux` and `residual`


class _Bounds(NamedTuple):
    """Of the unknowns, then of the constraints."""

    lower: Array
    upper: Array


def inexact_leaves(tree: PyTree) -> Leaves:
    return [leaf for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]


def functions_needed(model: Model) -> Functions:
    """They include a sparse matrix to precondition with, if one is known."""
    sparse = [name for name in ([KKT] if model.constrained else MATRICES) if model.sparsity.sparse(name)]
    return model.functions([WHOLE + name for name in ("gradient", "constraints", "pullback", *sparse[:1])])


def solution_tangents(
    model: Model,
    functions: Functions,
    u0: Leaves,
    operands: tuple[Leaves, Inputs],
    report: Report,
    changes: Leaves,
) -> dict[str, Leaves]:
    """The changes in the floating-point leaves of a report's fields, for changes in the operands' leaves.

    The operands are the functions' constants and the inputs. Among the `changes`, None stands for zero.
    """
    real = model.real
    with_data, data, changes = _split(operands, changes)
    x = flatten_real(report.u, real)
    multipliers = report.multipliers or []
    y = -model.signed(flatten_real(multipliers, real)) if multipliers else jnp.zeros(0, real)

    def objective(data: Leaves) -> Objective:
        consts, inputs = with_data(data)
        return Objective.of(model, functions.bound(consts), inputs).frozen().as_vector()

    def values(x: Array, data: Leaves) -> _Values:
        return _values(objective(data), x, y, model.is_square_system)

    given = objective(data)
    count = x.size
    bounds, bound_changes = jax.jvp(lambda data: _bounds(objective(data)), (data,), (changes,))
    start = jnp.abs(flatten_real(u0, real))
    typical = jnp.where(start > 0, start, 1)
    around = Neighbourhood(bounds.lower[:count], bounds.upper[:count], typical, given.eps)

    # The active set, and how its bounds move
    slope, on_bound = _active_bounds(lambda x: values(x, data).conditions[:count], x, around)
    active = (y != 0) | (bounds.lower == bounds.upper)[count:]
    # The upper bound acts where the Lagrangian falls with an unknown, or rises with a multiplier.
    at_upper = jnp.where(around.lower == around.upper, slope < 0, around.upper - x < x - around.lower)
    moves = jnp.where(jnp.concatenate([at_upper, y > 0]), bound_changes.upper, bound_changes.lower)
    du_on_bound = jnp.where(on_bound, moves[:count], 0)
    limit_changes = jnp.where(active, moves[count:], 0)

    # The system has the rows of the free unknowns and the active constraints. The others are the identity's.
    linear = linearized(values, _off_zeros(given, x, around), data, around, model.traces.masked)
    moved = linear(du_on_bound, changes)
    rhs = jnp.concatenate([jnp.zeros_like(x), limit_changes]) - moved.conditions
    rows = jnp.concatenate([~on_bound, active])
    dual = rows & (jnp.arange(rows.size) >= count)
    unchanged = [jnp.zeros_like(leaf) for leaf in data]
    by_jacobian = jnp.zeros_like(rhs)
    if structure := roots.structure_of(model, given):
        # Both systems are solved, one with no rows, since JAX cannot transpose a `cond` under `vmap`.
        system = roots.square_system(structure, lambda du: linear(du, unchanged).equations, x)
        uses_jacobian = system.is_regular & rows.all()
        equation_changes = jnp.where(uses_jacobian, moved.equations, 0)
        by_jacobian = jnp.where(uses_jacobian, -system.solve(equation_changes), 0)
        rows &= ~uses_jacobian
    preconditioner = _preconditioner(objective(lax.stop_gradient(data)), lax.stop_gradient(x), rows)
    product = _kkt_product(given, x, lambda du: linear(du, unchanged).conditions, rows)
    by_hessian = solve_symmetric(product, jnp.where(rows, rhs, 0), dual, preconditioner)
    step = by_jacobian + jnp.where(rows, by_hessian, 0)
    du = du_on_bound + step[:count]
    total = linear(du, changes)

    # `f` is differentiated in the data alone: where `grad` was given, `f` may have no derivative in `u`.
    by_data = linear(jnp.zeros_like(x), changes).lagrangian
    value = by_data - y @ limit_changes + jnp.where(on_bound, slope, 0) @ du_on_bound
    grad = model.signed(total.grad if given.fixed is None else jnp.where(given.fixed != 0, 0, total.grad))
    auxiliaries = len(inexact_leaves(report.aux))
    tangents = {
        "u": given.coordinates.decode(du),
        "objective": [model.signed(value)],
        "grad": [] if report.grad is None else given.coordinates.decode(grad),
        "multipliers": unflatten_real(-model.signed(step[count:]), multipliers),
        "optimality": [jnp.zeros_like(report.optimality)],
        "violation": [jnp.zeros_like(z) for z in inexact_leaves(report.violation)],
    }
    if not model.feeds:
        tangents |= {"aux": total.extras[:auxiliaries], "residual": total.extras[auxiliaries:]}
    return tangents


def _split(operands: PyTree, changes: Leaves) -> tuple[Callable[[Leaves], PyTree], Leaves, Leaves]:
    """A function that puts back the leaves that change, those leaves, and their changes."""
    leaves, tree = jax.tree.flatten(operands)
    places = [index for index, change in enumerate(changes) if change is not None]

    def with_data(data: Leaves) -> PyTree:
        new = dict(zip(places, data, strict=True))
        return jax.tree.unflatten(tree, [new.get(index, leaf) for index, leaf in enumerate(leaves)])

    return with_data, [leaves[index] for index in places], [changes[index] for index in places]


def _values(objective: Objective, x: Array, y: Array, has_equations: bool) -> _Values:
    out, leaves = objective.call("gradient", x)
    grad = objective.coordinates.encode(leaves)
    constraints = objective.constraints(x)
    return _Values(
        conditions=jnp.concatenate([grad + objective.pullback(x, y), constraints]),
        equations=objective.residuals(out) if has_equations else jnp.zeros(0, x.dtype),
        lagrangian=out.value + y @ constraints,
        grad=grad,
        extras=inexact_leaves((out.aux, out.residual)),
    )


def _bounds(objective: Objective) -> _Bounds:
    infinite = jnp.full(objective.size, np.inf, objective.dtype)
    box = (objective.lower, objective.upper) if objective.bounded else (-infinite, infinite)
    if objective.constraint_bounds is None:
        return _Bounds(*box)
    return _Bounds(*map(jnp.concatenate, zip(box, objective.constraint_bounds, strict=True)))


def _active_bounds(
    slope_at: Callable[[Array], Array], x: Array, around: Neighbourhood
) -> tuple[Array, Array]:
    """The Lagrangian's gradient, and which unknowns rest on a bound.

    A solver may stop just short of a bound. That counts, if the gradient is much the same on the bound itself
    and presses against it; near a free minimum it would turn.
    """
    nearest = jnp.where(around.upper - x < x - around.lower, around.upper, around.lower)
    near = jnp.abs(nearest - x) <= around.eps ** (1 / 3) * jnp.maximum(jnp.abs(x), around.typical)
    here, there = lax.map(slope_at, jnp.stack([x, jnp.where(near, nearest, x)]))
    pressing = (here * jnp.sign(nearest - x) < 0) & (jnp.abs(there - here) <= jnp.abs(here) / 2)
    return here, (x == nearest) | (near & pressing)


def _off_zeros(objective: Objective, x: Array, around: Neighbourhood) -> Array:
    """`x` with its complex unknowns moved slightly, as JAX finds no curvature in `abs(z) ** 2` at zero."""
    like = objective.coordinates.like
    if all(leaf.dtype.kind != "c" for leaf in like):
        return x
    complex_part = jnp.concatenate([jnp.full(real_size(leaf), leaf.dtype.kind == "c") for leaf in like])
    size = jnp.maximum(jnp.abs(x), around.eps**0.25 * around.typical)
    offset = around.eps**0.75 * size * (0.5 + lax.abs(jitter(size, int32(0))))
    return x + lax.stop_gradient(jnp.where(complex_part, offset, 0))


def _kkt_product(objective: Objective, x: Array, conditions: Linear, rows: Array) -> Linear:
    def product(step: Array) -> Array:
        kept = jnp.where(rows, step, 0)
        by_multipliers = jnp.pad(objective.pullback(x, kept[x.size :]), (0, step.size - x.size))
        return jnp.where(rows, conditions(kept[: x.size]) + by_multipliers, step)

    return product


def _preconditioner(objective: Objective, x: Array, rows: Array) -> Preconditioner | None:
    """By a sparse Cholesky factor. It only speeds up MINRES, so a wrong pattern cannot change the answer."""
    count = x.size
    free = rows[:count]

    def ridge() -> Array:
        return jnp.where(free, objective.eps**_RIDGE, 1).astype(x.dtype)

    def augmented(scaled: Linear, _: Array) -> Linear:
        """`diag(H + w J'J, 1 / w)` for a penalty `w` (Greif and Schötzau, 2006): eigenvalues near ±1."""
        weights = jnp.full(rows.size - count, objective.eps**_PENALTY, x.dtype)

        def primal_columns(v: Array) -> Array:
            return scaled(jnp.pad(v, (0, weights.size)))

        def dual_columns(w: Array) -> Array:
            return scaled(jnp.pad(w, (count, 0)))

        structure = objective.kkt
        ones = jnp.ones_like(x)
        jacobian = structure.jacobian(
            lambda v: primal_columns(v)[count:], lambda w: dual_columns(w)[:count], ones
        )[0]
        hessian = structure.hessian(lambda v: jnp.where(free, primal_columns(v * free)[:count], 0), ones)[0]
        factor = structure.factorize(jacobian, weights, ridge(), hessian)
        return _if_definite(factor, lambda r: jnp.concatenate([factor.solve(r[:count]), weights * r[count:]]))

    def gauss_newton(_: Linear, scale: Array) -> Linear:
        """`J'J`, which is the Hessian but for the residuals' own curvature."""
        structure = objective.sparse_residuals
        assert structure is not None
        out = objective.call("value", x)
        jacobian = objective.sparse_jacobian(x, out)[0].scaled(columns=scale * free)
        weights = objective.weighted(out, jnp.ones(structure.shape[0], x.dtype), x.dtype.type(1))[0]
        factor = structure.factorize(jacobian, weights**2, ridge())
        return _if_definite(factor, factor.solve)

    if KKT in objective.functions:
        return augmented
    return gauss_newton if RESIDUAL_MATRIX in objective.functions else None


def _if_definite(factor: Factor, inverse: Linear) -> Linear:
    return lambda vector: jnp.where(factor.margin > 0, inverse(vector), vector)
