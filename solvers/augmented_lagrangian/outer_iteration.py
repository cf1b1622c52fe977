"""The outer iteration of the method of multipliers, and its termination test.

A subproblem is opened, its solver is watched after each pass, and closing it updates the multipliers and the
penalty. Some subproblems are for restoration, and minimise the violation alone: where the constraints may
contradict each other, where the unknowns have grown far, and to remove the last trace of a violation.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, TRUE, int32
from optcompile.base.hashing import jitter
from optcompile.base.hints import when
from optcompile.base.trees import anywhere, inf_norm, select
from optcompile.core import Objective, ReturnCode, SolverState
from optcompile.core.termination import verdict
from optcompile.core.tolerances import (
    ROUNDING,
    Tolerances,
    grown,
    is_near_overflow,
    relative,
    rounding_error,
    sizes,
)
from optcompile.solvers.augmented_lagrangian.subproblem import (
    Sample,
    Scaling,
    Subproblem,
    constraint_noise,
    perturbed,
    relative_step,
    scaling_at,
)
from optcompile.solvers.constraints import ROUNDINGS, Box, Reference, Trend, excess_over, trend, violations

# Birgin and Martínez's constants, under their names
_TAU = 0.5  # the factor by which the residual must fall
_GAMMA = 10.0  # and that by which the penalty otherwise grows

_FIRST_PENALTY = 100.0
_LARGE_PENALTY = 1e4 * _FIRST_PENALTY  # if even this is too small, the constraints may contradict each other
_FORCING = 0.01  # a subproblem may end at a gradient this small beside the coming change of multipliers
_DIVERGENCE = 10.0  # growth of the scaled violation that shows the penalty to be too small
_STALE = 0.1  # in scales: a change after which they are measured again
_OUT_OF_SCALE = 64.0  # and one that cannot wait for the end of the subproblem
_CANCELLED = 1e-2  # of their terms: what is left of forces that no solver could follow further
_LARGE_OFFSET = 10.0  # the unknowns over the distance in which the gradient doubles
_MOST_FAILURES = 6  # subproblems that achieve nothing at a feasible point


class Outer(NamedTuple):
    """What passes from one subproblem to the next."""

    subproblem: Subproblem
    start: Sample  # of the subproblem
    first_optimality: Array  # there
    due: Array  # whether the subproblem is yet to be opened
    exact: Array  # whether only its solver's termination test may end it
    seems_infeasible: Array  # whether its start seems to be a stationary point of the violation
    stationary: Array  # whether it is one of the problem, but for a trace of violation
    may_be_saddle: Array  # whether it is one, and a perturbation is to show that it is a minimum
    saddle_tested: Array  # whether one has been made, and the value has stayed as it was
    residual: Array  # after the last subproblem that was solved, in the constraints' own units
    scaled_at: tuple[Array, Array]  # the unknowns and multipliers with which the scaling was measured
    largest: Array  # magnitude that each unknown has had
    origin: Array  # that of the largest unknown at the start
    noise: Array  # of each constraint, at the start of the subproblem
    reference: Reference  # of the test for unboundedness
    failures: Array

    @classmethod
    def at(cls, start: Sample) -> "Outer":
        u = start.point.u
        real = u.dtype.type
        subproblem = Subproblem(
            multipliers=start.multipliers,
            penalty=real(_FIRST_PENALTY),
            scaling=Scaling.blank(start),
            offset=real(1),
            restoring=FALSE,
        )
        return cls(
            subproblem=subproblem,
            start=start,
            first_optimality=real(0),
            due=TRUE,
            exact=FALSE,
            seems_infeasible=FALSE,
            stationary=FALSE,
            may_be_saddle=FALSE,
            saddle_tested=FALSE,
            residual=jnp.full_like(start.constraints, np.inf),
            scaled_at=(jnp.full_like(u, np.inf), start.multipliers),
            largest=lax.abs(u),
            origin=inf_norm(u),
            noise=jnp.zeros_like(start.constraints),
            reference=Reference.none(jnp.concatenate([u, start.constraints])),
            failures=int32(0),
        )

    @property
    def scaling(self) -> Scaling:
        return self.subproblem.scaling

    @property
    def has_been_feasible(self) -> Array:
        return lax.is_finite(self.reference.value)

    @property
    def first_size(self) -> Array:
        """Against which the growth of the unknowns is measured."""
        return jnp.maximum(self.origin, 1)


def inner_tolerances(objective: Objective, tolerances: Tolerances) -> Tolerances:
    """Those of a subproblem."""
    least = 2 * ROUNDING * objective.eps
    if objective.differentiable:
        reltol = jnp.full_like(tolerances.reltol, least)
    else:
        reltol = jnp.maximum(tolerances.reltol**1.2, least)
    return Tolerances(reltol=reltol, abstol=0 * reltol, eps=tolerances.eps)


def _dual_tolerance(objective: Objective, tolerances: Tolerances) -> Array:
    """For the Lagrangian's gradient, and for the last change of the multipliers."""
    reltol = jnp.maximum(tolerances.reltol, objective.eps**0.5)
    return reltol ** (2 / 3 if objective.differentiable else 1 / 2)


# Opening a subproblem


def open_subproblem(objective: Objective, outer: Outer) -> tuple[Outer, Array]:
    """Scale it and safeguard its multipliers (step 4). Also returns the unknowns to start from."""
    start = outer.start
    u = start.point.u

    def measured(_: object) -> tuple[Scaling, tuple[Array, Array]]:
        size = sizes(u, outer.largest, floor=jnp.asarray(objective.eps**0.25, u.dtype))
        return scaling_at(objective, start, size), (u, start.multipliers)

    # New scales would weigh the violations anew, and so move the very point that is being tested.
    rescale = _is_scaling_stale(outer, start) & ~outer.seems_infeasible
    scaling, scaled_at = when(rescale, measured, (outer.scaling, outer.scaled_at))
    most = scaling.objective / scaling.constraints / objective.eps  # beyond it, rounding hides the objective
    multipliers = jnp.clip(outer.subproblem.multipliers, -most, most)
    subproblem = outer.subproblem.starting_from(start, scaling, multipliers)

    # A stationary point may be a saddle or a maximum, which a perturbation leaves. Beside one of the problem,
    # it is just long enough for the curvature to show above rounding.
    distance = _doubling_distance(objective, scaling, start)
    visible = ROUNDINGS * lax.sqrt(objective.eps * (distance + ROUNDINGS * objective.eps))
    spread = jnp.where(outer.seems_infeasible, 1, visible / relative_step(objective)) * scaling.unknowns
    perturb = outer.seems_infeasible | outer.may_be_saddle
    u = lax.select(perturb, perturbed(objective, u, spread, objective.iteration), u)
    return outer._replace(subproblem=subproblem, scaled_at=scaled_at), u


def _is_scaling_stale(outer: Outer, sample: Sample) -> Array:
    u, multipliers = outer.scaled_at
    scaling = outer.scaling
    moved = lax.abs(sample.point.u - u) > _STALE * scaling.unknowns
    changed = lax.abs(sample.multipliers - multipliers) * scaling.constraints > _STALE * scaling.objective
    activated = (multipliers == 0) & (sample.multipliers != 0)
    return anywhere(changed | activated) | anywhere(moved)


def _doubling_distance(objective: Objective, scaling: Scaling, sample: Sample) -> Array:
    """The move, in scales, that would change the gradient by itself. An offset makes it small."""
    if not objective.differentiable:
        return jnp.ones_like(sample.point.value)
    slopes = lax.abs(sample.point.grad) + lax.abs(sample.forces)
    return jnp.fmin(inf_norm(slopes * scaling.unknowns) / inf_norm(scaling.curvature * scaling.unknowns), 1)


# Solving it (step 1)


class Ending(NamedTuple):
    """The ways in which a subproblem ends. At most one holds."""

    solved: Array  # well enough to update the multipliers
    diverged: Array  # from the constraints, so that it must begin again with a larger penalty
    out_of_scale: Array  # since the unknowns have grown
    restored: Array  # as far as it can be, if it was to minimise the violation


def watch_subproblem(objective: Objective, outer: Outer, inner: SolverState) -> tuple[Outer, Ending]:
    """After a pass of the inner solver: see whether the subproblem is over."""
    subproblem = outer.subproblem
    scaling = outer.scaling
    sample = inner.point.aux
    first_optimality = lax.select(outer.due, inner.optimality, outer.first_optimality)
    over = inner.code != ReturnCode.Default

    violation = violations(objective, sample.constraints)
    first_violation = inf_norm(violations(objective, outer.start.constraints) / scaling.constraints)
    diverged = (inner.code == ReturnCode.Unstable) | (inner.code == ReturnCode.InitialFailure)
    diverged |= ~(inf_norm(violation / scaling.constraints) <= _DIVERGENCE * (1 + first_violation))
    out_of_scale = anywhere(
        lax.abs(sample.point.u) > _OUT_OF_SCALE * lax.max(scaling.unknowns, outer.largest)
    )
    feasible = (excess_over(violation, outer.noise) <= 1) & lax.is_finite(inner.point.value)

    solved = over
    if objective.differentiable:  # while the multipliers are wrong, an inexact solution will do
        residual = subproblem.residual(objective, sample.constraints)
        tolerance = _FORCING * lax.min(lax.min(inf_norm(residual), 1 / subproblem.penalty), first_optimality)
        above_noise = excess_over(residual * scaling.constraints, outer.noise) > 1
        solved |= (inner.optimality <= tolerance) & above_noise & ~outer.exact

    regular = ~subproblem.restoring
    ending = Ending(
        solved=regular & solved & ~diverged & ~out_of_scale,
        diverged=regular & diverged,
        out_of_scale=regular & out_of_scale & ~diverged,
        restored=subproblem.restoring & (over | feasible),
    )
    return outer._replace(first_optimality=first_optimality, due=jnp.stack(ending).any()), ending


# Closing it (steps 2 and 3)


class _Feasibility(NamedTuple):
    """Of the constraints and of complementarity, where a subproblem has ended."""

    residual: Array  # its magnitudes, in the constraints' own units
    norm: Array  # the largest of them, scaled
    last_norm: Array  # the same after the last subproblem that was solved
    slow: Array  # whether this one was solved, and the norm has not fallen by `tau`
    noise: Array  # of each constraint
    violation: Array  # the largest, over that noise
    step: verdict.Step  # that would remove the residual
    met: Array  # whether that step is within the tolerance


class _Stationarity(NamedTuple):
    converged: Array  # whether this is a minimum, but perhaps for a trace of violation
    may_be_saddle: Array  # whether it would be, but needs the test of a perturbation
    saddle_tested: Array


class _Penalty(NamedTuple):
    value: Array  # for the next subproblem
    suggests_infeasibility: Array
    failures: Array
    exhausted: Array  # whether no other penalty would help


def close_subproblem(
    objective: Objective, tolerances: Tolerances, outer: Outer, inner: SolverState, ending: Ending
) -> tuple[Outer, Array]:
    """The next subproblem's start, multipliers and penalty, and the solve's code."""
    sample, far = _next_start(objective, outer, inner, ending)
    feasibility = _feasibility(objective, tolerances, outer, ending, sample)
    so_far = _trend(objective, outer, sample)
    stationarity = _stationarity(objective, tolerances, outer, inner, ending, sample, feasibility, so_far)
    penalty = _next_penalty(objective, tolerances, outer, inner, ending, feasibility, stationarity)

    # Restoration decides whether the problem is feasible. The violation is least if a second attempt, from a
    # perturbed point, finds it no lower. It also removes what is left of the violation at a minimum.
    infeasible = feasibility.violation > 1
    seems_infeasible = ending.restored & infeasible
    doubtful = seems_infeasible | far | penalty.suggests_infeasibility
    restoring = infeasible & (doubtful | stationarity.converged)
    no_lower = feasibility.norm > (1 - _dual_tolerance(objective, tolerances)) * feasibility.last_norm
    restoration_failed = seems_infeasible & outer.seems_infeasible & no_lower
    minimised = (inner.code == ReturnCode.Success) | _forces_cancel(objective, inner.point.aux, outer.scaling)

    # A feasible problem is unbounded if the objective falls faster than any penalty rises.
    unbounded = penalty.exhausted & ending.diverged & outer.has_been_feasible
    unbounded &= inner.code != ReturnCode.InitialFailure
    overflowing = is_near_overflow(sample.point.value, sample.point.u)
    within_abstol = ending.solved & (sample.optimality(objective) < tolerances.abstol)
    evidence = verdict.Evidence(
        converged=stationarity.converged | within_abstol,
        exhausted=penalty.exhausted | restoration_failed,
        violation=jnp.where(unbounded, 0, feasibility.violation),
        least_violation=restoration_failed & minimised,
        diverged=unbounded | overflowing | so_far.has_diverged(penalty.exhausted),
    )

    multipliers = lax.select(ending.solved, sample.multipliers, outer.subproblem.multipliers)
    subproblem = outer.subproblem._replace(multipliers=multipliers, penalty=penalty.value)
    old_residual = jnp.where(outer.seems_infeasible, np.inf, outer.residual)
    new = outer._replace(
        subproblem=subproblem._replace(restoring=restoring),
        start=sample,
        exact=(feasibility.slow & feasibility.met) | stationarity.may_be_saddle,
        seems_infeasible=seems_infeasible,
        stationary=stationarity.converged,
        may_be_saddle=stationarity.may_be_saddle,
        saddle_tested=stationarity.saddle_tested,
        residual=lax.select(ending.solved | seems_infeasible, feasibility.residual, old_residual),
        largest=grown(outer.largest, sample.point.u),
        noise=feasibility.noise,
        reference=select(feasibility.violation <= 1, so_far.reference, outer.reference),
        failures=penalty.failures,
    )
    return new, verdict.decide(evidence)


def _next_start(
    objective: Objective, outer: Outer, inner: SolverState, ending: Ending
) -> tuple[Sample, Array]:
    """The point to go on from, with its multipliers; and whether the inner solver has gone far out.

    Far out, rounding would hide a contradiction between the constraints. So that is settled first, at the old
    start.
    """
    reached = inner.point.aux
    radius = jnp.where(outer.has_been_feasible, objective.eps**-0.25, _OUT_OF_SCALE) * outer.first_size
    far = ending.out_of_scale & (inf_norm(reached.point.u) > radius)
    sample = select(ending.diverged | (far & ~outer.has_been_feasible), outer.start, reached)
    multipliers = lax.select(outer.subproblem.restoring, outer.subproblem.multipliers, sample.multipliers)
    return Sample.of(objective, sample.point, sample.constraints, multipliers), far


def _feasibility(
    objective: Objective, tolerances: Tolerances, outer: Outer, ending: Ending, sample: Sample
) -> _Feasibility:
    scales = outer.scaling.constraints
    residual = lax.abs(outer.subproblem.residual(objective, sample.constraints)) * scales
    norm = inf_norm(residual / scales)
    last_norm = inf_norm(outer.residual / scales)
    noise = constraint_noise(objective, sample, outer.scaling)
    within_noise = excess_over(residual, noise) <= 1
    multipliers = lax.abs(sample.multipliers)
    step = verdict.Step(
        length=norm,
        predicted=(multipliers * residual).sum(),
        value=sample.point.value,
        rounding=rounding_error(objective, sample.point.value) + (multipliers * noise).sum() / ROUNDING,
        short=within_noise | (norm <= jnp.maximum(tolerances.reltol, objective.eps**0.5)),
        vanishing=within_noise,
    )
    return _Feasibility(
        residual=residual,
        norm=norm,
        last_norm=last_norm,
        slow=ending.solved & ~(norm < _TAU * last_norm),
        noise=noise,
        violation=excess_over(violations(objective, sample.constraints), noise),
        step=step,
        met=step.short & verdict.has_converged(step, TRUE, inner_tolerances(objective, tolerances).reltol),
    )


def _trend(objective: Objective, outer: Outer, sample: Sample) -> Trend:
    scaling = outer.scaling
    u = sample.point.u
    slack_scales = scaling.constraints * outer.first_size / inf_norm(scaling.unknowns)
    # A solver without a Hessian loses a slope well before rounding does.
    precision = objective.eps ** (2 / 3) / ROUNDINGS if objective.differentiable else 0.0
    return trend(
        old=outer.reference,
        new=Reference(primal=jnp.concatenate([u, sample.constraints]), value=sample.point.value),
        box=Box.of(objective),
        scales=jnp.concatenate([jnp.full_like(u, outer.first_size), slack_scales]),
        gradient=jnp.zeros_like(u),  # short steps pass steep points on the way to any distant minimum
        rounding=precision * scaling.curvature * jnp.maximum(relative(u, scaling.unknowns), 1),
    )


def _stationarity(
    objective: Objective,
    tolerances: Tolerances,
    outer: Outer,
    inner: SolverState,
    ending: Ending,
    sample: Sample,
    feasibility: _Feasibility,
    so_far: Trend,
) -> _Stationarity:
    step = feasibility.step
    balanced, balanced_closely = _dual_feasibility(objective, tolerances, outer.subproblem, sample)
    # An inner solver may take steep curvature for a kink, but at a kink no forces would cancel the gradient.
    minimised = (inner.code == ReturnCode.Success) | (balanced_closely & (inner.code == ReturnCode.Stalled))
    residual_is_least = feasibility.met & (feasibility.slow | step.vanishing)
    found = ending.solved & minimised & residual_is_least & ~_is_scaling_stale(outer, sample)

    # A stationary point stays one through restoration, if that leaves the value as it was.
    allowed = _dual_tolerance(objective, tolerances) * lax.abs(step.value) + ROUNDING * step.rounding
    unchanged = lax.abs(sample.point.value - outer.start.point.value) <= allowed
    kept = ending.restored & outer.stationary & unchanged
    stationary = (found | kept) & balanced & ~so_far.slope_is_lost & (tolerances.reltol > 0)

    # The inner solver's probes of the curvature are too long for an unknown with a large offset.
    large_offset = _LARGE_OFFSET * _doubling_distance(objective, outer.scaling, sample) < 1
    tested = outer.saddle_tested & unchanged
    may_be_saddle = stationary & ending.solved & large_offset & ~tested
    return _Stationarity(
        converged=stationary & ~may_be_saddle,
        may_be_saddle=may_be_saddle,
        saddle_tested=may_be_saddle | tested,
    )


def _next_penalty(
    objective: Objective,
    tolerances: Tolerances,
    outer: Outer,
    inner: SolverState,
    ending: Ending,
    feasibility: _Feasibility,
    stationarity: _Stationarity,
) -> _Penalty:
    """It rises while the residual is slow to fall.

    If the constraints are met and the inner solver still finds no stationary point, the penalty falls, since
    it is what makes the subproblem ill-conditioned (Birgin and Martínez, 2012).
    """
    stationary = stationarity.converged | stationarity.may_be_saddle
    gave_up = (inner.code != ReturnCode.Default) & ~stationary & (tolerances.reltol > 0)
    raised = ending.diverged | (feasibility.slow & ~feasibility.met)
    lowered = feasibility.slow & feasibility.met & gave_up

    penalty = outer.subproblem.penalty
    penalty = jnp.where(raised, _GAMMA * penalty, penalty)
    penalty = jnp.where(lowered, jnp.maximum(penalty / _GAMMA, 1), penalty)
    penalty = jnp.where(ending.out_of_scale, _FIRST_PENALTY, penalty)
    failures = outer.failures + (lowered | stationarity.may_be_saddle).astype(np.int32)
    return _Penalty(
        value=penalty,
        suggests_infeasibility=((raised & (penalty > _LARGE_PENALTY)) | lowered) & ~outer.has_been_feasible,
        failures=failures,
        exhausted=(penalty * objective.eps > _FIRST_PENALTY) | (failures >= _MOST_FAILURES),
    )


def _dual_feasibility(
    objective: Objective, tolerances: Tolerances, subproblem: Subproblem, sample: Sample
) -> tuple[Array, Array]:
    """Whether the multipliers balance the objective's gradient: allowing for rounding, and without that.

    A short Newton step does not show it, since the penalty multiplies what is left of the step.
    """
    eps = objective.eps
    scaling = subproblem.scaling
    tolerance = _dual_tolerance(objective, tolerances)
    if not objective.differentiable:
        change = inf_norm((sample.multipliers - subproblem.multipliers) * scaling.constraints)
        size = lax.max(inf_norm(sample.multipliers * scaling.constraints), scaling.objective)
        return change <= tolerance * size, FALSE

    slopes = lax.abs(sample.point.grad) + lax.abs(sample.forces)
    terms = slopes + _force_terms(objective, sample)
    largest_term = inf_norm((slopes * scaling.unknowns, sample.multipliers * scaling.constraints))
    rounding = ROUNDINGS**2 * eps * (scaling.curvature + largest_term / scaling.unknowns)
    rounding += eps * inf_norm(scaling.curvature * scaling.unknowns) / scaling.unknowns
    downhill = objective.feasible_part(sample.point.u, -sample.gradient)
    # Where the objective vanishes, the multipliers are only the penalty times the constraints' rounding.
    vanished = lax.abs(sample.point.value) <= eps**2 * scaling.objective
    vanished &= largest_term <= eps ** (2 / 3) * scaling.objective
    balanced = relative(downhill, tolerance * terms + rounding) <= 1
    return balanced | vanished, relative(downhill, terms) <= tolerance


def _forces_cancel(objective: Objective, sample: Sample, scaling: Scaling) -> Array:
    """In restoration: whether the violated constraints pull against each other."""
    if not objective.differentiable:
        return FALSE
    net = objective.feasible_part(sample.point.u, -sample.forces)
    terms = _force_terms(objective, sample)
    return inf_norm(net * scaling.unknowns) <= _CANCELLED * inf_norm(terms * scaling.unknowns)


def _force_terms(objective: Objective, sample: Sample) -> Array:
    """About the magnitude of what the constraints' forces sum: with random factors, little cancels."""
    factors = jitter(sample.multipliers, objective.iteration)
    return lax.abs(objective.pullback(sample.point.u, factors * sample.multipliers))
