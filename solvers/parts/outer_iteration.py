"""The outer iteration of the method of multipliers: Algorithm 4.1 of Birgin and Martínez (2014), scaled.

A subproblem is `opened`, its solver is `observed` after each trip, and the multipliers and the penalty are
then `updated`. `Success` and `Infeasible` both rest on the inner solver's own termination test.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array
from optcompile.base.hints import computed_once, when
from optcompile.base.trees import anywhere, inf_norm, select
from optcompile.core import Objective, ReturnCode, SolverState, first_code
from optcompile.core.measures import ROUNDING, grown, relative, runaway, sizes
from optcompile.solvers.parts.penalty import Subproblem
from optcompile.solvers.parts.scaling import Sample, Scaling, perturbed, scaling_at, violations

_REDUCTION, _GROWTH = 0.5, 10.0  # Birgin and Martínez's tau and gamma
_FIRST_PENALTY = 100.0
_FORCING = 0.01  # a subproblem may end at a gradient this small beside the coming change of multipliers
_STRAYED = 10.0  # growth of the scaled violation that shows the penalty to be too small to hold the objective
_MOVED = 0.1  # in scales: a change after which they are measured again
_OUTGROWN = 64.0  # and one that cannot wait for the end of the subproblem
_DIVERGED = 1e30  # growth of the unknowns that shows there to be no minimum
_FAILURES = 6  # subproblems that gain nothing at a feasible point


class Tolerances(NamedTuple):
    """All are relative to the scaling."""

    residual: Array  # far below `reltol`: it is cheap, and users hold a violation to absolute standards
    noisy_residual: Array  # where it falls no further
    dual: Array  # for the Lagrangian's gradient, and for the last change of the multipliers

    @classmethod
    def of(cls, objective: Objective) -> "Tolerances":
        least = 2 * ROUNDING * objective.eps
        reltol, noisy = (jnp.maximum(objective.reltol, x) for x in (least, objective.eps**0.5))
        if not objective.differentiable:
            return cls(jnp.maximum(reltol**1.2, least), noisy, noisy ** (1 / 2))
        return cls(jnp.maximum(reltol**1.7, least), noisy, noisy ** (2 / 3))


class Outer(NamedTuple):
    """What passes from one subproblem to the next."""

    subproblem: Subproblem
    start: Sample  # of the subproblem
    first_optimality: Array  # there
    due: Array  # whether the subproblem is yet to be opened
    exact: Array  # whether only its solver's termination test may end it
    trapped: Array  # whether its start seems to be a stationary point of the violation
    residual: Array  # after the last subproblem that was solved, in the constraints' own units
    scaled_at: tuple[Array, Array]  # the unknowns and multipliers with which the scaling was measured
    largest: Array  # magnitude that each unknown has had
    origin: Array  # that of the largest unknown at the start
    failures: Array

    @classmethod
    def at(cls, start: Sample) -> "Outer":
        u, real = start.point.u, start.point.u.dtype.type
        subproblem = Subproblem(start.multipliers, real(_FIRST_PENALTY), Scaling.blank(start), real(1))
        return cls(
            subproblem, start, first_optimality=real(0), due=np.True_, exact=np.False_, trapped=np.False_,
            residual=jnp.full_like(start.constraints, np.inf),
            scaled_at=(jnp.full_like(u, np.inf), start.multipliers),
            largest=lax.abs(u), origin=inf_norm(u), failures=np.int32(0),
        )  # fmt: skip


class Ending(NamedTuple):
    """The ways in which a subproblem ends. At most one holds."""

    solved: Array  # well enough to update the multipliers
    strayed: Array  # from the constraints, so that it must begin again with a larger penalty
    outgrown: Array  # its scaling


def opened(objective: Objective, outer: Outer) -> tuple[Outer, Array]:
    """Scale the next subproblem and safeguard its multipliers. Also returns the unknowns to start from."""
    old, u = outer.subproblem, outer.start.point.u

    def measured(_: object) -> tuple[Scaling, tuple[Array, Array]]:
        size = sizes(u, outer.largest, lax.sqrt(Tolerances.of(objective).noisy_residual))
        return scaling_at(objective, outer.start, computed_once(size)), (u, outer.start.multipliers)

    # New scales would weigh the violations anew, and so move the very point that is being tested.
    scaling, scaled_at = when(
        _is_stale(outer, outer.start) & ~outer.trapped, measured, (old.scaling, outer.scaled_at)
    )
    most = scaling.objective / scaling.constraints / objective.eps  # beyond it, rounding hides the objective
    subproblem = Subproblem.at(
        outer.start.point.value, jnp.clip(old.multipliers, -most, most), old.penalty, scaling
    )
    # A stationary point of the violation may be a saddle or a maximum, which a perturbation leaves.
    u = lax.select(outer.trapped, perturbed(objective, u, scaling.unknowns, objective.iteration), u)
    return outer._replace(subproblem=subproblem, scaled_at=scaled_at), u


def observed(objective: Objective, outer: Outer, inner: SolverState) -> tuple[Outer, Ending]:
    """Take note of a trip of the inner solver."""
    sample, subproblem, scaling = inner.point.aux, outer.subproblem, outer.subproblem.scaling
    first = lax.select(outer.due, inner.optimality, outer.first_optimality)
    now, before = (inf_norm(violations(objective, x) / scaling.constraints) for x in (sample, outer.start))
    strayed = (inner.code == ReturnCode.Unstable) | (inner.code == ReturnCode.InitialFailure)
    strayed |= ~(now <= _STRAYED * (1 + before))
    outgrown = ~strayed & anywhere(
        lax.abs(sample.point.u) > _OUTGROWN * lax.max(scaling.unknowns, outer.largest)
    )
    solved = inner.code != ReturnCode.Default
    if objective.differentiable:
        residual = inf_norm(subproblem.residual(objective, sample.constraints))
        enough = _FORCING * lax.min(lax.min(residual, 1 / subproblem.penalty), first)
        solved |= (inner.optimality <= enough) & (residual > Tolerances.of(objective).residual) & ~outer.exact
    ending = Ending(solved & ~strayed & ~outgrown, strayed, outgrown)
    return outer._replace(first_optimality=first, due=solved | strayed | outgrown), ending


def updated(objective: Objective, outer: Outer, inner: SolverState, ending: Ending) -> tuple[Outer, Array]:
    """After a subproblem: the next one's multipliers and penalty, and the solve's code."""
    old, tolerances, solved = outer.subproblem, Tolerances.of(objective), ending.solved
    sample, scales = select(ending.strayed, outer.start, inner.point.aux), old.scaling.constraints
    u, rounding = sample.point.u, ROUNDING * objective.eps * lax.abs(sample.constraints)
    unscaled = jnp.maximum(lax.abs(old.residual(objective, sample.constraints)) * scales - rounding, 0)
    residual, before = inf_norm(unscaled / scales), inf_norm(outer.residual / scales)
    feasible, slow = residual <= tolerances.noisy_residual, solved & ~(residual < _REDUCTION * before)
    tested = solved & (inner.code == ReturnCode.Success)

    converged = tested & ~_is_stale(outer, sample) & ((residual <= tolerances.residual) | (feasible & slow))
    converged &= _is_dual_feasible(objective, old, sample, residual, tolerances.dual)
    # Where the penalty term outweighs the objective so far, the subproblem is to minimise the violation.
    trapped = slow & ~feasible & (old.penalty * residual * objective.eps**0.5 >= 1)
    infeasible = tested & trapped & outer.trapped & (residual > (1 - tolerances.dual) * before)
    failed = slow & feasible & (inner.code != ReturnCode.Default) & ~converged
    failures = outer.failures + failed.astype(np.int32)

    penalty = jnp.where(ending.strayed | (slow & ~feasible), _GROWTH * old.penalty, old.penalty)
    penalty = jnp.where(failed, jnp.maximum(penalty / _GROWTH, 1), penalty)  # Birgin and Martínez (2012)
    penalty = jnp.where(ending.outgrown, _FIRST_PENALTY, penalty)
    multipliers = lax.select(solved, sample.multipliers, old.multipliers)

    stuck = (penalty * objective.eps > _FIRST_PENALTY) | (failures >= _FAILURES)
    growth = inf_norm(u) / jnp.maximum(outer.origin, 1)
    diverged = (growth > _DIVERGED) | (stuck & (ending.strayed | (growth * objective.eps > 1)))
    code = first_code(
        (runaway(sample.point.value, u) | diverged, ReturnCode.Unstable),
        (converged & (objective.reltol > 0), ReturnCode.Success),
        (solved & feasible & (sample.optimality(objective) < objective.abstol), ReturnCode.Success),
        (infeasible, ReturnCode.Infeasible),
        (stuck, ReturnCode.Stalled),
    )
    return outer._replace(
        subproblem=old._replace(multipliers=multipliers, penalty=penalty),
        start=sample,
        exact=(slow & feasible) | trapped,
        trapped=trapped,
        residual=lax.select(solved, unscaled, outer.residual),
        largest=grown(outer.largest, u),
        failures=failures,
    ), code


def _is_stale(outer: Outer, sample: Sample) -> Array:
    """Whether the unknowns or the multipliers have changed enough to call for a new scaling."""
    (u, multipliers), scaling = outer.scaled_at, outer.subproblem.scaling
    changed = lax.abs(sample.multipliers - multipliers) * scaling.constraints > _MOVED * scaling.objective
    changed |= (multipliers == 0) & (sample.multipliers != 0)
    return anywhere(changed) | anywhere(lax.abs(sample.point.u - u) > _MOVED * scaling.unknowns)


def _is_dual_feasible(
    objective: Objective, subproblem: Subproblem, sample: Sample, residual: Array, tolerance: Array
) -> Array:
    """Whether the multipliers have settled, and balance the objective's gradient.

    A short Newton step does not show that, since the penalty multiplies what is left of it.
    """
    scaling = subproblem.scaling
    size = jnp.maximum(inf_norm(sample.multipliers * scaling.constraints) / scaling.objective, 1)
    settled = subproblem.penalty * residual <= tolerance * size
    if not objective.differentiable:
        return settled
    downhill = objective.feasible_part(sample.point.u, -sample.gradient)
    return settled & (relative(downhill, scaling.gradient) <= tolerance)
