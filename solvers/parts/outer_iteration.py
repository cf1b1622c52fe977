"""The outer iteration of the method of multipliers: Algorithm 4.1 of Birgin and Martínez (2014), scaled.

A subproblem is `opened`, its solver is `observed` after each trip, and the multipliers and the penalty are
then `updated`. Some subproblems are for restoration, and minimise the violation alone: where the constraints
may contradict each other, where the unknowns have grown far, and to remove the last trace of a violation.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import TRUE, AnyArray
from optcompile.base.hashing import jitter
from optcompile.base.hints import computed_once, when
from optcompile.base.trees import anywhere, inf_norm, select
from optcompile.core import Objective, ReturnCode, SolverState
from optcompile.core.termination.verdict import Evidence, Step, decide, has_converged
from optcompile.core.tolerances import (
    ROUNDING,
    Tolerances,
    grown,
    is_near_overflow,
    relative,
    rounding_error,
    sizes,
)
from optcompile.solvers.parts import divergence
from optcompile.solvers.parts.barrier import Box
from optcompile.solvers.parts.divergence import Milestone, Stretch
from optcompile.solvers.parts.kkt_test import ROUNDINGS, excess_over
from optcompile.solvers.parts.penalty import Subproblem
from optcompile.solvers.parts.scaling import Sample, Scaling, perturbed, resolution, scaling_at, violations

_REDUCTION, _GROWTH = 0.5, 10.0  # Birgin and Martínez's tau and gamma
_FIRST_PENALTY = 100.0
_FORCING = 0.01  # a subproblem may end at a gradient this small beside the coming change of multipliers
_STRAYED = 10.0  # growth of the scaled violation that shows the penalty to be too small to hold the objective
_MOVED = 0.1  # in scales: a change after which they are measured again
_OUTGROWN = 64.0  # and one that cannot wait for the end of the subproblem
_DOUBTFUL = 1e4  # times the first penalty: if even this is too small, the constraints may contradict
_OPPOSED = 1e-2  # of their terms: what is left of forces that no solver could follow further
_OFFSET = 10.0  # the unknowns over the distance in which the gradient doubles
_FAILURES = 6  # subproblems that gain nothing at a feasible point


def inner_tolerances(objective: Objective, tolerances: Tolerances) -> Tolerances:
    """Those of a subproblem."""
    least = 2 * ROUNDING * objective.eps
    if objective.differentiable:
        reltol = jnp.full_like(tolerances.reltol, least)
    else:
        reltol = jnp.maximum(tolerances.reltol**1.2, least)
    return Tolerances(reltol=reltol, abstol=0 * reltol, eps=tolerances.eps)


def _dual_tolerance(objective: Objective, tolerances: Tolerances) -> AnyArray:
    """For the Lagrangian's gradient, and for the last change of the multipliers."""
    reltol = jnp.maximum(tolerances.reltol, objective.eps**0.5)
    return reltol ** (2 / 3 if objective.differentiable else 1 / 2)


class Outer(NamedTuple):
    """What passes from one subproblem to the next."""

    subproblem: Subproblem
    start: Sample  # of the subproblem
    first_optimality: AnyArray  # there
    due: AnyArray  # whether the subproblem is yet to be opened
    exact: AnyArray  # whether only its solver's termination test may end it
    trapped: AnyArray  # whether its start seems to be a stationary point of the violation
    stationary: AnyArray  # whether it is one of the problem, but for a trace of violation
    shaken: AnyArray  # whether it is one, and a perturbation is to show that it is no saddle
    confirming: AnyArray  # whether one has, and the unknowns have stayed near that point
    residual: AnyArray  # after the last subproblem that was solved, in the constraints' own units
    scaled_at: tuple[AnyArray, AnyArray]  # the unknowns and multipliers with which the scaling was measured
    largest: AnyArray  # magnitude that each unknown has had
    origin: AnyArray  # that of the largest unknown at the start
    resolution: AnyArray  # of each constraint, at the start of the subproblem
    milestone: Milestone
    failures: AnyArray

    @classmethod
    def at(cls, start: Sample) -> "Outer":
        u, real = start.point.u, start.point.u.dtype.type
        return cls(
            subproblem=Subproblem(
                start.multipliers, real(_FIRST_PENALTY), Scaling.blank(start), real(1), np.False_
            ),
            start=start,
            first_optimality=real(0),
            due=np.True_,
            exact=np.False_,
            trapped=np.False_,
            stationary=np.False_,
            shaken=np.False_,
            confirming=np.False_,
            residual=jnp.full_like(start.constraints, np.inf),
            scaled_at=(jnp.full_like(u, np.inf), start.multipliers),
            largest=lax.abs(u),
            origin=inf_norm(u),
            resolution=jnp.zeros_like(start.constraints),
            milestone=Milestone.none(jnp.concatenate([u, start.constraints])),
            failures=np.int32(0),
        )


class Ending(NamedTuple):
    """The ways in which a subproblem ends. At most one holds."""

    solved: AnyArray  # well enough to update the multipliers
    strayed: AnyArray  # from the constraints, so that it must begin again with a larger penalty
    outgrown: AnyArray  # its scaling
    restored: AnyArray  # as far as it can be, if it was to minimise the violation


def opened(objective: Objective, outer: Outer) -> tuple[Outer, AnyArray]:
    """Scale the next subproblem and safeguard its multipliers. Also returns the unknowns to start from."""
    old, u = outer.subproblem, outer.start.point.u

    def measured(_: object) -> tuple[Scaling, tuple[AnyArray, AnyArray]]:
        size = sizes(u, outer.largest, jnp.asarray(objective.eps**0.25, u.dtype))
        return scaling_at(objective, outer.start, computed_once(size)), (u, outer.start.multipliers)

    # New scales would weigh the violations anew, and so move the very point that is being tested.
    scaling, scaled_at = when(
        _is_stale(outer, outer.start) & ~outer.trapped, measured, (old.scaling, outer.scaled_at)
    )
    most = scaling.objective / scaling.constraints / objective.eps  # beyond it, rounding hides the objective
    multipliers = jnp.clip(old.multipliers, -most, most)
    subproblem = Subproblem.at(outer.start, multipliers, old.penalty, scaling, old.restoring)
    # A stationary point may be a saddle or a maximum, which a perturbation leaves.
    # Beside one of the problem, it is just long enough for the curvature to show above rounding.
    visible = ROUNDINGS * lax.sqrt(
        objective.eps * (_reach(objective, scaling, outer.start) + ROUNDINGS * objective.eps)
    )
    spread = jnp.where(outer.trapped, 1, visible / objective.eps ** (1 / 3)) * scaling.unknowns
    u = lax.select(outer.trapped | outer.shaken, perturbed(objective, u, spread, objective.iteration), u)
    return outer._replace(subproblem=subproblem, scaled_at=scaled_at), u


def observed(objective: Objective, outer: Outer, inner: SolverState) -> tuple[Outer, Ending]:
    """Take note of a trip of the inner solver."""
    sample, subproblem, scaling = inner.point.aux, outer.subproblem, outer.subproblem.scaling
    first = lax.select(outer.due, inner.optimality, outer.first_optimality)
    over, regular = inner.code != ReturnCode.Default, ~subproblem.restoring
    now, before = (inf_norm(violations(objective, x) / scaling.constraints) for x in (sample, outer.start))
    strayed = (inner.code == ReturnCode.Unstable) | (inner.code == ReturnCode.InitialFailure)
    strayed |= ~(now <= _STRAYED * (1 + before))
    outgrown = ~strayed & anywhere(
        lax.abs(sample.point.u) > _OUTGROWN * lax.max(scaling.unknowns, outer.largest)
    )
    solved = over
    if objective.differentiable:
        residual = subproblem.residual(objective, sample.constraints)
        enough = _FORCING * lax.min(lax.min(inf_norm(residual), 1 / subproblem.penalty), first)
        unmet = excess_over(residual * scaling.constraints, outer.resolution) > 1
        solved |= (inner.optimality <= enough) & unmet & ~outer.exact
    feasible = (excess_over(violations(objective, sample), outer.resolution) <= 1) & lax.is_finite(
        inner.point.value
    )
    ending = Ending(
        solved=regular & solved & ~strayed & ~outgrown,
        strayed=regular & strayed,
        outgrown=regular & outgrown,
        restored=subproblem.restoring & (over | feasible),
    )
    return outer._replace(first_optimality=first, due=jnp.stack(ending).any()), ending


def updated(
    objective: Objective, tolerances: Tolerances, outer: Outer, inner: SolverState, ending: Ending
) -> tuple[Outer, AnyArray]:
    """After a subproblem: the next one's multipliers and penalty, and the solve's code."""
    old, scaling, solved = outer.subproblem, outer.subproblem.scaling, ending.solved
    reached = inner.point.aux
    # Far out, rounding would hide a contradiction between the constraints. So that is settled first.
    consistent = lax.is_finite(outer.milestone.value)
    radius = jnp.where(consistent, objective.eps**-0.25, _OUTGROWN) * _unit(outer)
    far = ending.outgrown & (inf_norm(reached.point.u) > radius)
    sample = select(ending.strayed | (far & ~consistent), outer.start, reached)
    multipliers = lax.select(old.restoring, old.multipliers, sample.multipliers)
    sample = Sample.of(objective, sample.point, sample.constraints, multipliers)

    unscaled = lax.abs(old.residual(objective, sample.constraints)) * scaling.constraints
    residual, before = (inf_norm(x / scaling.constraints) for x in (unscaled, outer.residual))
    slow = solved & ~(residual < _REDUCTION * before)
    allowed = resolution(objective, sample, scaling)
    violation = excess_over(violations(objective, sample), allowed)
    stretch = _stretch(objective, outer, sample)
    step = _step(objective, tolerances, scaling, sample, unscaled, allowed)
    met = has_converged(step, TRUE, inner_tolerances(objective, tolerances).reltol) & step.short
    tested = inner.code == ReturnCode.Success

    # What is left of the violation at a stationary point is removed by restoration, without the objective.
    balanced, cancelled = _dual_feasibility(objective, tolerances, old, sample)
    # An inner solver may take steep curvature for a kink, but at a kink no forces would cancel the gradient.
    minimised = tested | (cancelled & (inner.code == ReturnCode.Stalled))
    stationary = solved & minimised & met & (slow | step.vanishing) & ~_is_stale(outer, sample)
    unchanged = _is_unchanged(objective, tolerances, outer, sample, step)
    stationary |= ending.restored & outer.stationary & unchanged
    stationary &= balanced & ~stretch.hidden & (tolerances.reltol > 0)
    # The inner solver's probes of the curvature are too long for an unknown with a large offset.
    shaken = (
        stationary
        & solved
        & ~(outer.confirming & unchanged)
        & (_OFFSET * _reach(objective, scaling, sample) < 1)
    )

    failed = slow & met & (inner.code != ReturnCode.Default) & ~stationary & (tolerances.reltol > 0)
    failures = outer.failures + (failed | shaken).astype(np.int32)
    raised = ending.strayed | (slow & ~met)
    penalty = jnp.where(raised, _GROWTH * old.penalty, old.penalty)
    penalty = jnp.where(failed, jnp.maximum(penalty / _GROWTH, 1), penalty)  # Birgin and Martínez (2012)
    penalty = jnp.where(ending.outgrown, _FIRST_PENALTY, penalty)

    # The violation is least if a second attempt, from a perturbed point, finds it no lower.
    trapped = ending.restored & (violation > 1)
    no_lower = trapped & outer.trapped & (residual > (1 - _dual_tolerance(objective, tolerances)) * before)
    doubtful = (raised & (penalty > _DOUBTFUL * _FIRST_PENALTY) | failed) & ~consistent
    restoring = (trapped | far | doubtful | (stationary & ~shaken)) & (violation > 1)
    exhausted = (penalty * objective.eps > _FIRST_PENALTY) | (failures >= _FAILURES)
    # However large the penalty, the objective outruns it.
    outrun = exhausted & ending.strayed & consistent & (inner.code != ReturnCode.InitialFailure)
    code = decide(
        Evidence(
            converged=(stationary & ~shaken) | (solved & (sample.optimality(objective) < tolerances.abstol)),
            exhausted=exhausted | no_lower,
            violation=jnp.where(outrun, 0, violation),
            least_violation=no_lower & (tested | _forces_cancel(objective, reached, scaling)),
            diverged=stretch.diverged(exhausted)
            | is_near_overflow(sample.point.value, sample.point.u)
            | outrun,
        )
    )
    multipliers = lax.select(solved, sample.multipliers, old.multipliers)
    return outer._replace(
        subproblem=old._replace(multipliers=multipliers, penalty=penalty, restoring=restoring),
        start=sample,
        exact=(slow & met) | shaken,
        trapped=trapped,
        stationary=stationary & ~shaken,
        shaken=shaken,
        confirming=shaken | (outer.confirming & unchanged),
        residual=lax.select(solved | trapped, unscaled, jnp.where(outer.trapped, np.inf, outer.residual)),
        largest=grown(outer.largest, sample.point.u),
        resolution=allowed,
        milestone=select(violation <= 1, stretch.end, outer.milestone),
        failures=failures,
    ), code


def _step(
    objective: Objective,
    tolerances: Tolerances,
    scaling: Scaling,
    sample: Sample,
    residual: AnyArray,
    allowed: AnyArray,
) -> Step:
    """The step that would remove what is left of the violation and of the complementarity gap."""
    multipliers = lax.abs(sample.multipliers)
    length = inf_norm(residual / scaling.constraints)
    vanishing = excess_over(residual, allowed) <= 1
    return Step(
        length=length,
        predicted=(multipliers * residual).sum(),
        value=sample.point.value,
        rounding=rounding_error(objective, sample.point.value) + (multipliers * allowed).sum() / ROUNDING,
        short=vanishing | (length <= jnp.maximum(tolerances.reltol, objective.eps**0.5)),
        vanishing=vanishing,
    )


def _is_unchanged(
    objective: Objective, tolerances: Tolerances, outer: Outer, sample: Sample, step: Step
) -> AnyArray:
    """Whether the subproblem has left the value as it was, within the tolerance."""
    change = lax.abs(sample.point.value - outer.start.point.value)
    return change <= _dual_tolerance(objective, tolerances) * lax.abs(step.value) + ROUNDING * step.rounding


def _reach(objective: Objective, scaling: Scaling, sample: Sample) -> AnyArray:
    """The move, in scales, that would change the gradient by itself. An offset makes it small."""
    if not objective.differentiable:
        return jnp.ones_like(sample.point.value)
    slopes = lax.abs(sample.point.grad) + lax.abs(sample.forces)
    return jnp.fmin(inf_norm(slopes * scaling.unknowns) / inf_norm(scaling.curvature * scaling.unknowns), 1)


def _unit(outer: Outer) -> AnyArray:
    """Against which the growth of the unknowns is measured."""
    return jnp.maximum(outer.origin, 1)


def _stretch(objective: Objective, outer: Outer, sample: Sample) -> Stretch:
    scaling, u = outer.subproblem.scaling, sample.point.u
    units = jnp.full_like(u, _unit(outer))
    return divergence.stretch(
        old=outer.milestone,
        new=Milestone(jnp.concatenate([u, sample.constraints]), sample.point.value),
        box=Box.of(objective),
        scales=jnp.concatenate([units, scaling.constraints * _unit(outer) / inf_norm(scaling.unknowns)]),
        gradient=jnp.zeros_like(u),  # short steps pass steep points on the way to any distant minimum
        # A solver without a Hessian loses a slope well before rounding does.
        rounding=objective.differentiable
        * objective.eps ** (2 / 3)
        / ROUNDINGS
        * scaling.curvature
        * jnp.maximum(relative(u, scaling.unknowns), 1),
    )


def _is_stale(outer: Outer, sample: Sample) -> AnyArray:
    """Whether the unknowns or the multipliers have changed enough to call for a new scaling."""
    (u, multipliers), scaling = outer.scaled_at, outer.subproblem.scaling
    changed = lax.abs(sample.multipliers - multipliers) * scaling.constraints > _MOVED * scaling.objective
    changed |= (multipliers == 0) & (sample.multipliers != 0)
    return anywhere(changed) | anywhere(lax.abs(sample.point.u - u) > _MOVED * scaling.unknowns)


def _force_terms(objective: Objective, sample: Sample) -> AnyArray:
    """About the magnitude of what the constraints' forces sum: with random factors, little cancels."""
    factors = jitter(sample.multipliers, objective.iteration)
    return lax.abs(objective.pullback(sample.point.u, factors * sample.multipliers))


def _forces_cancel(objective: Objective, sample: Sample, scaling: Scaling) -> AnyArray:
    """In restoration: whether the violated constraints pull against each other."""
    if not objective.differentiable:
        return np.False_
    net = objective.feasible_part(sample.point.u, -sample.forces)
    terms = _force_terms(objective, sample)
    return inf_norm(net * scaling.unknowns) <= _OPPOSED * inf_norm(terms * scaling.unknowns)


def _dual_feasibility(
    objective: Objective, tolerances: Tolerances, subproblem: Subproblem, sample: Sample
) -> tuple[AnyArray, AnyArray]:
    """Whether the multipliers balance the objective's gradient: but for rounding, and entry by entry.

    A short Newton step does not show that, since the penalty multiplies what is left of it.
    """
    scaling, tolerance, u = subproblem.scaling, _dual_tolerance(objective, tolerances), sample.point.u
    if not objective.differentiable:
        change = inf_norm((sample.multipliers - subproblem.multipliers) * scaling.constraints)
        size = lax.max(inf_norm(sample.multipliers * scaling.constraints), scaling.objective)
        return change <= tolerance * size, np.False_

    slopes = lax.abs(sample.point.grad) + lax.abs(sample.forces)
    shared = inf_norm((slopes * scaling.unknowns, sample.multipliers * scaling.constraints))
    unresolved = ROUNDINGS**2 * objective.eps * (scaling.curvature + shared / scaling.unknowns)
    unresolved += objective.eps * inf_norm(scaling.curvature * scaling.unknowns) / scaling.unknowns
    terms = _force_terms(objective, sample)
    allowed = tolerance * (slopes + terms) + unresolved
    downhill = objective.feasible_part(u, -sample.gradient)
    # Where the objective vanishes, the multipliers are only the penalty times the constraints' rounding.
    vanished = lax.abs(sample.point.value) <= objective.eps**2 * scaling.objective
    vanished &= shared <= objective.eps ** (2 / 3) * scaling.objective
    return (relative(downhill, allowed) <= 1) | vanished, relative(downhill, slopes + terms) <= tolerance
