"""When a round of the method of multipliers ends, what it shows, and how the next one is set up.

Between rounds the problem's scales are measured afresh and the point is judged against them. The inner
solver's own verdict is not enough, since a stiff penalty makes any point on a constraint look stationary.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array
from optcompile.base.hints import computed_once
from optcompile.base.trees import inf_norm, select
from optcompile.core import Objective, ReturnCode, SolverState, first_code
from optcompile.core.measures import grown, relative, runaway, sizes
from optcompile.solvers.parts.penalty import Penalty
from optcompile.solvers.parts.scaling import Sample, Scales, blank_scales, nearby, survey, violations

# A stiffness is the penalty's curvature over the objective's. A round cuts the gaps by about that factor.
_FIRST_STIFFNESS = 100.0
_STIFFENING = 10.0
_PROGRESS = 0.03  # the factor by which a round must cut the gaps, or the penalty is stiffened
_CLOSING = 0.8  # the factor above which a round has hardly cut them at all
_SLACK = 0.03  # a gap that shows the penalty to be too soft, however the rounds before it went
_SLOPPINESS = 0.02  # a round ends once its gradient is this small beside the coming change of multipliers
_LEASH = 10.0  # growth of the violation, in spans, which shows that the penalty is too soft to hold f
_OUTGROWN = 64.0  # units beyond which an unknown makes the scales stale
_FIRST_PATIENCE = np.int32(100)  # steps in a round; it doubles whenever it runs out
_FLOOR_ROUNDS = 2  # without progress, after which the tolerances of the noise floor apply
_STALLED_ROUNDS = 8


class Tolerances(NamedTuple):
    """Relative changes in the unknowns and multipliers that must account for what is left."""

    gap: Array  # far below `reltol`: it is cheap, and users hold a violation to absolute standards
    slope: Array
    noisy_gap: Array  # these two apply where further rounds gain nothing
    noisy_slope: Array

    @classmethod
    def of(cls, objective: Objective) -> "Tolerances":
        reltol = jnp.maximum(objective.reltol, 8 * objective.eps)
        gap = jnp.maximum(reltol**1.7, 8 * objective.eps) if objective.differentiable else reltol
        noisy_gap, noisy_slope = (jnp.maximum(reltol, objective.eps**power) for power in (1 / 2, 1 / 3))
        return cls(gap, reltol / 8, noisy_gap, noisy_slope)


class _Round(NamedTuple):
    inner: SolverState
    penalty: Penalty
    tolerances: Tolerances
    start: Sample  # to fall back on
    first_optimality: Array
    leash: Array  # the violation, in spans, at which to do so
    steps: Array = np.int32(0)
    solved: Array = np.False_  # whether the subproblem is, well enough to update the multipliers
    lost: Array = np.False_
    over: Array = np.False_


class _Record(NamedTuple):
    """What the rounds so far have shown."""

    origin: Sample
    largest: Array  # magnitude that each unknown has had
    gaps: Array  # after the last solved round, in the constraints' own units
    least_error: Array
    needed: Array  # a stiffness below which the gaps close too slowly
    idle: Array = np.int32(0)  # rounds since that fell
    patience: Array = _FIRST_PATIENCE
    retried: Array = np.False_  # whether the solve has begun again from its origin


class Progress(NamedTuple):
    sample: Sample
    round: _Round
    record: _Record


def outset(objective: Objective, sample: Sample, placeholder: Callable[[Penalty], SolverState]) -> Progress:
    """An empty round that is over. The first iteration opens a real one, so that is compiled only once."""
    real = objective.dtype.type
    penalty = Penalty(sample.weights, real(_FIRST_STIFFNESS), blank_scales(sample), real(1))
    empty = _Round(placeholder(penalty), penalty, Tolerances.of(objective), sample, real(0), real(0))
    return Progress(sample, empty._replace(over=np.True_), _fresh_record(sample))


def _fresh_record(origin: Sample) -> _Record:
    real = origin.constraints.dtype.type
    unknown = real(np.inf)
    return _Record(
        origin,
        lax.abs(origin.point.u),
        jnp.full_like(origin.constraints, unknown),
        unknown,
        real(_FIRST_STIFFNESS),
    )


def after_step(objective: Objective, progress: Progress, inner: SolverState, going: Array) -> Progress:
    """Take in a step of the inner solver, and decide whether it ends the round."""
    current, penalty, sample = progress.round, progress.round.penalty, inner.point.aux
    steps, solved = current.steps + np.int32(1), inner.code != ReturnCode.Default
    lost = (inner.code == ReturnCode.Unstable) | (inner.code == ReturnCode.InitialFailure)
    lost |= ~(_violation(objective, sample, penalty.scales) <= current.leash)
    stale = steps >= progress.record.patience
    if objective.differentiable:
        gap, wanted = inf_norm(penalty.gaps(objective, sample.constraints)), current.tolerances.gap
        enough = lax.min(lax.min(gap, 1 / penalty.stiffness), current.first_optimality)
        slope = _slope_excess(objective, sample, penalty, wanted / 8, current.tolerances)
        solved |= (inner.optimality <= _SLOPPINESS * enough) | jnp.all(slope <= wanted * penalty.scales.slope)
        stale |= inf_norm(sample.point.u / penalty.scales.units) > _OUTGROWN
    current = current._replace(
        inner=inner, steps=steps, solved=solved & ~lost, lost=lost, over=solved | lost | stale
    )
    return Progress(
        select(going, select(lost, current.start, sample), progress.sample), current, progress.record
    )


class _Findings(NamedTuple):
    """What the end of a round shows."""

    gaps: Array
    gap: Array  # the relative change in the unknowns that would close them all
    error: Array  # the larger of that and its like for the gradient, each over its tolerance
    shrinkage: Array  # of the gaps, since the last solved round
    feasible: Array  # this and the next to the tolerances of the noise floor
    stationary: Array
    remote: Array  # whether the gap is far from those
    tired: Array  # whether the round used up its steps


def review(
    objective: Objective, progress: Progress, begin: Callable[[Penalty, Array], SolverState]
) -> tuple[Progress, Array]:
    """Judge the round that is over, and open the next through `begin`. Also returns the solve's code."""
    (sample, last, record), tolerances = progress, Tolerances.of(objective)
    u, record = sample.point.u, record._replace(largest=grown(record.largest, sample.point.u))
    scales = computed_once(
        survey(objective, sample, computed_once(sizes(u, record.largest, lax.sqrt(tolerances.noisy_gap))))
    )
    found = computed_once(examine(objective, progress, scales, tolerances))
    stiffness, record = _adapt(last, record, found, tolerances)
    exhausted = stiffness > _FIRST_STIFFNESS**2 * objective.eps**-0.5  # rounding then hides the objective
    code = _verdict(objective, progress._replace(record=record), found, exhausted)

    # A violation that does not yield may be at a saddle or a peak, which a nudge leaves.
    trapped = last.solved & found.remote & (found.shrinkage > _CLOSING)
    u = lax.select(trapped, nearby(objective, u, scales.units, last.steps), u)
    weights = lax.select(last.solved, sample.weights, last.penalty.weights)
    offset = jnp.where(sample.point.value < 0, -1, 1).astype(objective.dtype)
    penalty, u, exhausted, code = computed_once(
        (Penalty(weights, stiffness, scales, offset), u, exhausted, code)
    )
    inner = begin(penalty, u)
    failed = inner.code == ReturnCode.InitialFailure
    start = select(failed, sample, inner.point.aux)
    leash = _LEASH * (1 + _violation(objective, start, scales))
    opened = Progress(sample, _Round(inner, penalty, tolerances, start, inner.optimality, leash), record)
    code = first_code((failed & (last.steps == 0), ReturnCode.InitialFailure), otherwise=code)
    return select(exhausted & (code == ReturnCode.Default), _retried(opened), opened), code


def examine(objective: Objective, progress: Progress, scales: Scales, tolerances: Tolerances) -> _Findings:
    sample, last, record = progress
    gaps = last.penalty.gaps(objective, sample.constraints) * last.penalty.scales.spans
    gap, slope = computed_once(_errors(objective, sample, last, scales, gaps, tolerances))
    return _Findings(
        gaps,
        gap,
        error=lax.max(gap / tolerances.gap, slope / tolerances.slope),
        shrinkage=inf_norm(gaps / scales.spans) / inf_norm(record.gaps / scales.spans),
        feasible=gap <= tolerances.noisy_gap,
        stationary=slope <= tolerances.noisy_slope,
        remote=gap > lax.sqrt(tolerances.noisy_slope),
        tired=last.steps >= record.patience,
    )


def _adapt(last: _Round, record: _Record, found: _Findings, tolerances: Tolerances) -> tuple[Array, _Record]:
    """The next round's stiffness, and the record with this round in it."""
    solved, stiffness = last.solved, last.penalty.stiffness
    fell = solved & (found.error < record.least_error / 2)
    closing = (found.gap > tolerances.gap) & (found.shrinkage < _CLOSING)
    idle = solved & found.feasible & ~fell
    too_soft = solved & ~found.feasible & (found.shrinkage > _PROGRESS)
    too_soft |= last.lost | ((solved | found.tired) & (found.gap > _SLACK))
    # Where the gaps are small but the descent along the constraints is slow, the penalty is in the way.
    too_stiff = found.tired & ~solved & ~found.remote & (stiffness > record.needed)
    too_stiff |= idle & ~found.stationary
    stiffness = jnp.where(too_stiff, jnp.maximum(stiffness / _STIFFENING, 1), stiffness)
    stiffness = jnp.where(too_soft, last.penalty.stiffness * _STIFFENING, stiffness)
    return stiffness, record._replace(
        needed=lax.select(too_soft & solved & closing, stiffness, record.needed),
        gaps=lax.select(solved, found.gaps, record.gaps),
        least_error=lax.select(fell, found.error, record.least_error),
        idle=lax.select(fell, np.int32(0), record.idle + (idle & ~closing).astype(np.int32)),
        patience=lax.select(found.tired & ~too_soft, record.patience * np.int32(2), record.patience),
    )


def _verdict(objective: Objective, progress: Progress, found: _Findings, exhausted: Array) -> Array:
    sample, last, record = progress
    floored = found.feasible & found.stationary & (record.idle >= _FLOOR_ROUNDS)
    converged, stuck = (
        last.solved & ((found.error <= 1) | floored),
        exhausted | (record.idle >= _STALLED_ROUNDS),
    )
    fled = inf_norm(sample.point.u) * objective.eps > jnp.maximum(inf_norm(record.origin.point.u), 1)
    return first_code(
        (runaway(sample.point.value, sample.point.u), ReturnCode.Unstable),
        (converged & (objective.reltol > 0), ReturnCode.Success),
        (
            last.solved & found.feasible & (optimality(objective, sample) < objective.abstol),
            ReturnCode.Success,
        ),
        (converged | (exhausted & ~record.retried), ReturnCode.Default),
        (stuck & (last.lost | fled), ReturnCode.Unstable),
        (exhausted & (found.gap > last.tolerances.noisy_slope), ReturnCode.Infeasible),
        (stuck, ReturnCode.Stalled),
    )


def _retried(progress: Progress) -> Progress:
    """Begin again, far stiffer: a soft penalty may have let `f` lead the way into a dead end."""
    origin, current = progress.record.origin, progress.round
    stiffness = jnp.full_like(current.leash, _FIRST_STIFFNESS * _STIFFENING**2)
    doomed = current._replace(  # a round that is lost at once falls back on its start
        penalty=current.penalty._replace(weights=origin.weights, stiffness=stiffness),
        start=origin,
        leash=-jnp.ones_like(current.leash),
    )
    return progress._replace(round=doomed, record=_fresh_record(origin)._replace(retried=np.True_))


def _errors(
    objective: Objective, sample: Sample, last: _Round, scales: Scales, gaps: Array, tolerances: Tolerances
) -> tuple[Array, Array]:
    """The relative changes that would account for the gaps, and for the Lagrangian's gradient."""
    rounding = 4 * objective.eps * lax.abs(sample.constraints)
    gap = relative(jnp.maximum(lax.abs(gaps) - rounding, 0), scales.constraints)
    approved = last.inner.code == ReturnCode.Success
    if not objective.differentiable:  # the inner solver's word must do, unless the penalty drowns `f`
        approved &= last.penalty.stiffness * objective.eps**0.5 < 1
        return gap, jnp.where(approved, 0, np.inf).astype(objective.dtype)
    penalty = last.penalty._replace(scales=scales)
    slope = _slope_excess(objective, sample, penalty, lax.max(2 * gap, tolerances.gap), tolerances)
    return gap, relative(jnp.where(approved & (scales.leverage == 0), 0, slope), scales.slope)


def _slope_excess(
    objective: Objective, sample: Sample, penalty: Penalty, gap: Array, tolerances: Tolerances
) -> Array:
    """The projected gradient of the Lagrangian, less what a `gap` leaves open of the multipliers."""
    blur = lax.min(penalty.stiffness * gap, tolerances.noisy_slope) * penalty.scales.objective
    slope = lax.abs(objective.feasible_part(sample.point.u, -sample.slope))
    return jnp.maximum(slope - blur * penalty.scales.leverage, 0)


def _violation(objective: Objective, sample: Sample, scales: Scales) -> Array:
    return inf_norm(violations(objective, sample.constraints) / scales.spans)


def optimality(objective: Objective, sample: Sample) -> Array:
    """The largest component of the Lagrangian's projected gradient."""
    return objective.optimality(sample.point._replace(grad=sample.slope))
