"""How a solution changes with the problem's arrays, by the implicit function theorem. All of it is traced.

At a solution the Lagrangian `f + y'c` is stationary in the free unknowns, the others rest on their bounds,
and the active constraints meet their bounds. These go on holding as the data change, so

    [H  J'] [du]     [change in the Lagrangian's gradient    ]
    [J  0 ] [dy] = - [change in the constraints less the limits]

as in Fiacco, "Introduction to Sensitivity and Stability Analysis in Nonlinear Programming" (1983). The
objective's own derivative needs no such system, by the envelope theorem.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import (
    AnyArray,
    Leaves,
    PyTree,
    flatten_real,
    is_inexact,
    real_size,
    unflatten_real,
)
from optcompile.base.hashing import jitter
from optcompile.core import Objective
from optcompile.core.report import Report
from optcompile.implicit.linearizing import Neighbourhood, Smooth, linearized
from optcompile.implicit.preconditioners import sparse_preconditioner
from optcompile.linalg.structure import Linear
from optcompile.linalg.symmetric import solve_symmetric
from optcompile.problem import Inputs, Model
from optcompile.problem.model import Functions


class _Values(NamedTuple):
    conditions: AnyArray  # the Lagrangian's gradient, then the constraints
    lagrangian: AnyArray
    grad: AnyArray
    extras: Leaves  # the floating-point leaves of `aux` and `residual`


class _Bounds(NamedTuple):
    """Of the unknowns, then of the constraints."""

    lower: AnyArray
    upper: AnyArray


def inexact_leaves(tree: PyTree) -> Leaves:
    return [leaf for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]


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

    def values(x: AnyArray, data: Leaves) -> _Values:
        return _values(objective(data), x, y)

    given, count = objective(data), x.size
    bounds, moves = jax.jvp(lambda data: _bounds(objective(data)), (data,), (changes,))
    start = jnp.abs(flatten_real(u0, real))
    around = Neighbourhood(
        bounds.lower[:count], bounds.upper[:count], jnp.where(start > 0, start, 1), given.eps
    )
    slope, resting = _resting(lambda x: values(x, data).conditions[:count], x, around)
    binding = (y != 0) | (bounds.lower == bounds.upper)[count:]
    # The upper bound acts where the Lagrangian falls with an unknown, or rises with a multiplier.
    narrow = around.lower == around.upper
    above = jnp.concatenate([jnp.where(narrow, slope < 0, around.upper - x < x - around.lower), y > 0])
    moves = jnp.where(above, moves.upper, moves.lower)
    carried, shifts = jnp.where(resting, moves[:count], 0), jnp.where(binding, moves[count:], 0)

    linear = linearized(values, _off_zeros(given, x, around), data, around, model.traces.masked)
    direct = linear(carried, changes)
    rhs = jnp.concatenate([jnp.zeros_like(x), shifts]) - direct.conditions
    live = jnp.concatenate([~resting, binding])
    dual = live & (jnp.arange(live.size) >= count)
    preconditioner = sparse_preconditioner(objective(lax.stop_gradient(data)), lax.stop_gradient(x), live)
    product = _kkt_product(given, x, data, linear, live)
    step = jnp.where(live, solve_symmetric(product, jnp.where(live, rhs, 0), dual, preconditioner), 0)
    total = linear(carried + step[:count], changes)

    # `f` is differentiated in the data alone: where `grad` was given, `f` may have no derivative in `u`.
    value = (
        linear(jnp.zeros_like(x), changes).lagrangian - y @ shifts + jnp.where(resting, slope, 0) @ carried
    )
    grad = model.signed(total.grad if given.fixed is None else jnp.where(given.fixed != 0, 0, total.grad))
    auxiliaries = len(inexact_leaves(report.aux))
    tangents = {
        "u": given.coordinates.decode(carried + step[:count]),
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


def _pull_back(objective: Objective, x: AnyArray, y: AnyArray) -> AnyArray:
    return objective.coordinates.encode(objective.call("pullback", x, y)) if y.size else jnp.zeros_like(x)


def _values(objective: Objective, x: AnyArray, y: AnyArray) -> _Values:
    out, leaves = objective.call("gradient", x)
    grad, constraints = (
        objective.coordinates.encode(leaves),
        objective.call("constraints", x) if y.size else y,
    )
    conditions = jnp.concatenate([grad + _pull_back(objective, x, y), constraints])
    return _Values(conditions, out.value + y @ constraints, grad, inexact_leaves((out.aux, out.residual)))


def _bounds(objective: Objective) -> _Bounds:
    endless = jnp.full(objective.size, np.inf, objective.dtype)
    box = (objective.lower, objective.upper) if objective.bounded else (-endless, endless)
    if objective.constraint_bounds is None:
        return _Bounds(*box)
    return _Bounds(*map(jnp.concatenate, zip(box, objective.constraint_bounds, strict=True)))


def _resting(
    slope_at: Callable[[AnyArray], AnyArray], x: AnyArray, around: Neighbourhood
) -> tuple[AnyArray, AnyArray]:
    """The Lagrangian's gradient, and which unknowns rest on a bound.

    A solver may stop just short of a bound. That counts, if the gradient is much the same on the bound itself
    and presses against it; near a free minimum it would turn.
    """
    nearest = jnp.where(around.upper - x < x - around.lower, around.upper, around.lower)
    near = jnp.abs(nearest - x) <= around.eps ** (1 / 3) * jnp.maximum(jnp.abs(x), around.typical)
    here, there = lax.map(slope_at, jnp.stack([x, jnp.where(near, nearest, x)]))
    pressing = (here * jnp.sign(nearest - x) < 0) & (jnp.abs(there - here) <= jnp.abs(here) / 2)
    return here, (x == nearest) | (near & pressing)


def _off_zeros(objective: Objective, x: AnyArray, around: Neighbourhood) -> AnyArray:
    """`x` with its complex unknowns moved by a hair, as JAX finds no curvature in `abs(z) ** 2` at zero."""
    like = objective.coordinates.like
    if all(leaf.dtype.kind != "c" for leaf in like):
        return x
    complex_part = jnp.concatenate([jnp.full(real_size(leaf), leaf.dtype.kind == "c") for leaf in like])
    size = jnp.maximum(jnp.abs(x), around.eps**0.25 * around.typical)
    hair = around.eps**0.75 * size * (0.5 + lax.abs(jitter(size, np.int32(0))))
    return x + lax.stop_gradient(jnp.where(complex_part, hair, 0))


def _kkt_product(objective: Objective, x: AnyArray, data: Leaves, linear: Smooth, live: AnyArray) -> Linear:
    """The product with the KKT matrix. `live` marks the free unknowns and the binding constraints."""
    count, unchanged = x.size, [jnp.zeros_like(leaf) for leaf in data]

    def product(step: AnyArray) -> AnyArray:
        moved = jnp.where(live, step, 0)
        pulled = jnp.pad(_pull_back(objective, x, moved[count:]), (0, step.size - count))
        return jnp.where(live, linear(moved[:count], unchanged).conditions + pulled, step)

    return product
