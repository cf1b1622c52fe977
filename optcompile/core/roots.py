"""The test that a solution of a `NonlinearProblem` is a root. It follows any solver, and holds in any units.

An equation counts as zero if it is no larger than the change that moving the unknowns by the tolerance makes
in it: the componentwise backward error of Oettli and Prager (1964). The changes are central differences along
a few irregular directions. So they need no derivative, they show the noise in an equation, and they do not
mistake the curvature at a minimum for a slope.

That alone would pass a small misfit in a stiff system, where each equation could be met but not all at once.
So the sum of the equations, weighted by their values, must pass too. At a minimum of the squares it has no
slope at all.

An unknown that should be zero holds the rounding of the others, which no relative change removes. So each
equation is also evaluated with the negligible unknowns at zero, and the smaller value counts.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array, Leaves, flatten_real
from optcompile.base.hashing import jitter
from optcompile.base.hints import when
from optcompile.base.trees import dot, inf_norm
from optcompile.core.codes import ReturnCode, first_code
from optcompile.core.measures import sizes, tolerance
from optcompile.core.objective import Objective
from optcompile.core.residual_matrix import residuals_in
from optcompile.linalg.triangular import inverse_or_zero

_DIRECTIONS = 4
_MARGIN = 16  # an equation's terms may cancel along a direction, but hardly this well along all of them


def within_abstol(value: Array, abstol: Array) -> Array:
    """Whether the equations' norm is below `abstol`, given half the sum of their squares."""
    return (2 * value) ** 0.5 < abstol


def root_verdict(objective: Objective, u: Leaves, largest: Array, code: Array) -> tuple[Array, Array]:
    """The code, which is `Stalled` if a solver came to rest at no root; and 1 if so, or else 0.

    `largest` is the greatest magnitude that each real unknown has had.
    """
    objective, x = objective.as_vector(), flatten_real(u, objective.dtype)
    resting = (code == ReturnCode.Success) | (code == ReturnCode.Stalled)
    rootless = when(resting, lambda _: ~_is_root(objective, x, largest), np.False_)
    return first_code((rootless, ReturnCode.Stalled), otherwise=code), rootless.astype(np.int8)


def _is_root(objective: Objective, u: Array, largest: Array) -> Array:
    reltol = tolerance(objective)
    perturbation = reltol * sizes(u, largest, lax.sqrt(reltol))
    rounded = jnp.where(lax.abs(u) <= reltol * inf_norm(u), 0, u)

    def equations(probe: tuple[Array, Array]) -> Array:
        index, sign = probe
        moved = lax.select(index == 0, rounded, u + sign * perturbation * jitter(u, index // 2))
        return residuals_in(objective, objective.call("value", objective.project(moved)))

    signs = np.array([0, 0, *[1, -1] * _DIRECTIONS], u.dtype)
    found = lax.map(equations, (np.arange(len(signs), dtype=np.int32), signs))
    found = jnp.where(lax.is_finite(found), found, found[1])  # a root may lie on the edge of the domain
    here = jnp.where(lax.abs(found[0]) < lax.abs(found[1]), found[0], found[1])
    changes = found[2::2] - found[3::2]
    weights = here * inverse_or_zero(inf_norm(here))
    each_zero = jnp.all(lax.abs(here) <= _MARGIN * lax.abs(changes).max(0))
    # Along an irregular direction n terms add up to the root of n, where the worst direction gives n.
    spread = max(here.size, u.size) ** 0.5
    all_zero = dot(weights, here) <= _MARGIN * spread * inf_norm((changes * weights).sum(1))
    return (each_zero & all_zero) | (inf_norm(here) <= objective.abstol)
