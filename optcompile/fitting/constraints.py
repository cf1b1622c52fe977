"""The directions in which a constrained fit is free to move: the null space of its active constraints."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, flatten_real
from optcompile.core import Objective
from optcompile.linalg.dense import Dense

_ROUNDINGS = 32  # within which constraints repeat each other


class NullSpace(NamedTuple):
    """In terms of the unknowns over their `scaling`."""

    scaling: AnyArray  # zero for an unknown that is held
    range_basis: AnyArray  # orthonormal rows that span the active constraints' gradients, and rows of zeros
    projector: AnyArray  # onto what is orthogonal to those
    pinned: AnyArray  # the unknowns that the constraints alone decide
    rank: AnyArray  # the number of independent active constraints


class ConstraintModel(NamedTuple):
    jacobian: AnyArray  # a row for each constraint, which is zero unless that is active
    gradient: AnyArray  # this and the next: what the constraints add to the Lagrangian's derivatives
    hessian: AnyArray | None


def constraint_model(
    second_order: bool, objective: Objective, unknowns: Leaves, multipliers: AnyArray
) -> ConstraintModel:
    """For the Lagrangian `f - multipliers @ cons`. Its Hessian is formed only if `second_order`."""
    objective, u = objective.as_vector(), flatten_real(unknowns, objective.dtype)
    assert objective.constraint_bounds is not None
    dense, hessian = Dense(multipliers.size, u.size), None
    forward, backward = functools.partial(objective.pushforward, u), functools.partial(objective.pullback, u)
    active = (multipliers != 0) | jnp.equal(*objective.constraint_bounds)
    jacobian = dense.jacobian(forward, backward, u)[0].scaled(rows=active.astype(u.dtype))
    if second_order:
        hessian = dense.hessian(functools.partial(objective.constraint_hvp, u, -multipliers), u)[0].entries
    return ConstraintModel(jacobian.entries, jacobian.tdot(-multipliers), hessian)


def null_space(xp: Any, eps: float, jacobian: AnyArray, curvatures: AnyArray, held: AnyArray) -> NullSpace:
    """Of the active constraints' `jacobian`. `curvatures` holds the square root of each unknown's.

    An unknown with no curvature takes its scale from the constraints.
    """

    def inverse(x: AnyArray, otherwise: float) -> AnyArray:
        return xp.where(x > 0, 1 / xp.where(x > 0, x, 1), otherwise)

    rows = xp.where(held | ~xp.isfinite(jacobian), 0, jacobian)
    rows = rows * inverse(xp.abs(rows * inverse(curvatures, 0)).max(1), 1)[:, None]
    scaling = xp.where(held, 0, inverse(xp.where(curvatures > 0, curvatures, xp.abs(rows).max(0)), 1))
    rows = rows * scaling
    rows = rows * inverse(xp.abs(rows).max(1), 0)[:, None]
    _, singular, axes = xp.linalg.svd(rows, full_matrices=False)
    least = _ROUNDINGS * eps * singular.max()
    independent = singular > least
    range_basis = xp.where(independent[:, None], axes, 0)
    projector = xp.eye(len(held), dtype=rows.dtype) - range_basis.T @ range_basis
    blur = xp.minimum(least / xp.where(independent, singular, np.inf).min(), eps**0.5)
    pinned = xp.abs(projector).max(1) <= blur
    return NullSpace(scaling, range_basis, projector, pinned, independent.sum().astype(np.int32))
