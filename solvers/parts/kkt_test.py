"""What `InteriorPoint` measures for its verdict, at the very point that it would return.

That point is `polished`: it is moved onto the active bounds, and then takes simplified Newton steps, which
reuse the last factor, for as long as they lower the KKT residuals. Those residuals are evaluated afresh, so
an entry that a sparse matrix lacks cannot lead to a false verdict. Each is compared with the rounding of the
terms that it sums, which holds in any units and for any origin.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.hints import repeat, when
from optcompile.base.trees import anywhere, dot, inf_norm
from optcompile.core import Objective
from optcompile.core.differences import without_differences
from optcompile.core.termination.verdict import Evidence, Step, has_converged
from optcompile.core.tolerances import Tolerances, relative, rounding_error
from optcompile.solvers.parts.barrier import Box
from optcompile.solvers.parts.filter_search import Trial
from optcompile.solvers.parts.newton_system import (
    Direction,
    Factorised,
    System,
    solve_regularised,
)

ROUNDINGS = 16  # units in the last place of its terms that a residual may have
_CONTRACTION = 0.25  # of the residuals in one simplified step; if they fall less, a new factor does better
_MOST_STEPS = 6  # of polishing
_SETTLED = 0.1  # a relative change of the multipliers; those that diverge grow by more in each iteration


class Rounding(NamedTuple):
    """What rounding, that of the unknowns too, can do to each quantity at a point."""

    constraints: AnyArray
    gradient: AnyArray  # the Lagrangian's
    value: AnyArray

    @classmethod
    def at(cls, objective: Objective, system: System, trial: Trial, multipliers: AnyArray) -> "Rounding":
        eps, scales = objective.eps, system.scales[: objective.size]
        magnitudes = lax.abs(trial.point.u)
        slopes = _slopes(system, trial, multipliers)
        curvature = system.hessian.map(jnp.abs).dot(magnitudes)
        terms = slopes + curvature
        # An entry whose terms all vanish at the solution shares the rounding of the others.
        shared = inf_norm(terms * magnitudes) / lax.max(magnitudes, scales)
        return cls(
            constraints=ROUNDINGS * eps * _constraint_terms(system, trial, eps**0.5),
            gradient=eps * (ROUNDINGS * terms + shared),
            value=rounding_error(
                objective, lax.abs(trial.point.value) + dot(slopes + eps * curvature, magnitudes)
            ),
        )


class Candidate(NamedTuple):
    """A point with its active bounds met exactly, and no multiplier for an inactive constraint."""

    trial: Trial
    multipliers: AnyArray
    gradient: AnyArray  # the Lagrangian's, projected
    residual: AnyArray  # of each active or violated constraint
    step: Direction  # the simplified Newton step from here
    error: AnyArray  # the largest scaled residual, beyond its rounding

    @classmethod
    def unpolished(cls, trial: Trial, multipliers: AnyArray) -> "Candidate":
        return cls(
            trial=trial,
            multipliers=multipliers,
            gradient=jnp.zeros_like(trial.point.u),
            residual=jnp.zeros_like(multipliers),
            step=Direction(jnp.zeros_like(trial.primal), jnp.zeros_like(multipliers)),
            error=jnp.full_like(trial.point.value, np.inf),
        )


def violations(box: Box, constraints: AnyArray) -> AnyArray:
    limits = box.part(slice(len(box.lower) - len(constraints), None))
    return constraints - jnp.clip(constraints, *limits)


def excess_over(residual: AnyArray, allowed: AnyArray) -> AnyArray:
    """The largest residual, in units of what it is allowed."""
    return inf_norm(residual / (allowed + np.finfo(residual.dtype).tiny))


def active_multipliers(box: Box, active: AnyArray, multipliers: AnyArray) -> AnyArray:
    """Without those of inequalities that are not `active` on the side that their sign says."""
    rows = slice(len(box.lower) - len(multipliers), None)
    kept = ~box.free[rows] | jnp.where(multipliers < 0, active[0, rows], active[1, rows])
    return jnp.where(kept, multipliers, 0)


class Examination(NamedTuple):
    """Of the `iterate` that a Newton step has reached."""

    objective: Objective
    tolerances: Tolerances
    system: System
    factorised: Factorised
    origin: Trial  # of the step, where the system was assembled
    origin_multipliers: AnyArray
    iterate: Trial
    active: AnyArray  # bounds
    firmly_held: AnyArray  # whether their multipliers will not change sign on the way there
    rounding: Rounding

    def polished(self, start: Candidate) -> Candidate:
        def attempt(carry: tuple[Candidate, AnyArray, AnyArray]) -> tuple[Candidate, AnyArray, AnyArray]:
            old, _, count = carry
            new = self._stepped(old)
            return new, (new.error > 0) & (new.error < _CONTRACTION * old.error), count + 1

        return repeat(attempt, lambda x: x[1] & (x[2] < _MOST_STEPS), (start, np.True_, np.int32(0)))[0]

    def _stepped(self, old: Candidate) -> Candidate:
        objective, system, size = self.objective, self.system, self.objective.size
        box = Box.of(objective)
        primal = old.trial.primal + old.step.primal
        primal = jnp.where(self.active[0], box.lower, jnp.where(self.active[1], box.upper, primal))
        point = without_differences(objective).evaluate(primal[:size])
        # On a bound a gradient may not exist, as that of a square root. The iterate's then stands in.
        undefined = self.firmly_held & ~lax.is_finite(point.grad)
        point = point._replace(grad=jnp.where(undefined, self.iterate.point.grad, point.grad))
        trial = Trial(point, objective.constraints(point.u), primal[size:])
        multipliers = active_multipliers(box, self.active, old.multipliers + old.step.dual)
        # With no gradient to balance, whatever is left of the multipliers is rounding.
        multipliers = jnp.where(anywhere(point.grad != 0), multipliers, 0)

        gradient = point.grad + objective.pullback(point.u, multipliers)
        gradient = -objective.feasible_part(point.u, jnp.where(box.free[:size], -gradient, 0))
        residual = trial.constraints - trial.slacks
        residual = jnp.where(multipliers != 0, residual, violations(box, trial.constraints))
        dual_excess = (lax.abs(gradient) - self.rounding.gradient) * system.scales[:size] / system.cost
        primal_excess = (lax.abs(residual) - self.rounding.constraints) / system.scales[size:]
        error = inf_norm(jnp.maximum(jnp.concatenate([dual_excess, primal_excess]), 0))
        padded = jnp.pad(gradient, (0, len(residual)))
        # A step that has left nothing but rounding is a bound on the next.
        needed = (error != 0) | ~lax.is_finite(old.error)
        return Candidate(
            trial=trial,
            multipliers=multipliers,
            gradient=gradient,
            residual=residual,
            step=when(
                needed, lambda _: solve_regularised(system, self.factorised, padded, residual), old.step
            ),
            error=error,
        )

    def evidence(self, found: Candidate, exhausted: AnyArray) -> Evidence:
        """`exhausted` says that iterations have ceased to lower the candidates' error."""
        objective, point, reltol = self.objective, found.trial.point, self.tolerances.step
        move = lax.abs(found.step.primal[: objective.size])
        sizes = lax.max(lax.abs(point.u), self.system.scales[: objective.size])
        complementarity = lax.abs(found.multipliers * found.residual).sum()
        step = Step(
            length=relative(move, lax.abs(point.u)),
            predicted=dot(lax.abs(found.gradient), move) + complementarity,
            value=point.value,
            first=self.system.cost,
            rounding=self.rounding.value + dot(self.rounding.gradient, move),
            short=relative(move, sizes) <= lax.sqrt(reltol),
            vanishing=relative(move, sizes) <= ROUNDINGS * objective.eps,
        )
        # A short step alone would not do: near a singularity, as of a logarithm, it grows from step to step.
        lost_in_start = found.error <= objective.eps**1.5
        at_rest = lost_in_start | exhausted
        allowed = when(exhausted, lambda _: self._noise(found), self.rounding.constraints)
        return Evidence(
            converged=at_rest & step.short & has_converged(step, at_rest, reltol),
            exhausted=exhausted,
            violation=excess_over(found.residual, allowed),
            reliable=self._is_reliable(found, sizes),
        )

    def _is_reliable(self, found: Candidate, sizes: AnyArray) -> AnyArray:
        """Whether the Newton system describes the problem at the candidate."""
        objective, system, point = self.objective, self.system, found.trial.point
        # The barrier and the inertia correction shorten a step too. It must remove the gradient without them.
        forces = system.jacobian.tdot(jnp.where(found.multipliers != 0, found.step.dual, 0))
        left = found.gradient + system.hessian.dot(found.step.primal[: objective.size]) + forces
        allowed = lax.abs(found.gradient) / 2 + 2 * self.rounding.gradient
        undamped = relative(jnp.where(found.gradient != 0, left, 0), allowed) <= 1
        # Where the objective and the multipliers vanish, the constraints' rounding is all that is left in it.
        vanished = (found.error <= objective.eps) & (lax.abs(point.value) <= objective.eps**2 * system.cost)
        undamped |= (found.error == 0) | vanished

        change = system.jacobian.map(jnp.abs).tdot(lax.abs(found.multipliers - self.origin_multipliers))
        slopes = inf_norm(_slopes(system, found.trial, found.multipliers) * sizes)
        settled = inf_norm(change * sizes) <= _SETTLED * slopes + objective.eps**0.5 * system.cost
        return undamped & settled & lax.is_finite(point.value + found.error)

    def _noise(self, found: Candidate) -> AnyArray:
        """In each constraint: the change that its slopes fail to explain, and the rounding of the start."""
        eps, trial = self.objective.eps, found.trial
        move = trial.point.u - self.origin.point.u
        before = self.system.jacobian.dot(move)
        after = self.objective.pushforward(trial.point.u, move)
        # Curvature or a kink explains as much as the slopes at the two ends differ.
        unexplained = lax.abs(trial.constraints - self.origin.constraints - after) - 2 * lax.abs(
            after - before
        )
        terms = _constraint_terms(self.system, trial, 1)
        return ROUNDINGS * eps * terms + lax.min(4 * jnp.fmax(unexplained, 0), eps**0.5 * terms)


def _constraint_terms(system: System, trial: Trial, floor: float) -> AnyArray:
    """The magnitude of what each constraint sums. No unknown counts for less than `floor` of its scale."""
    sizes = lax.max(lax.abs(trial.point.u), floor * system.scales[: len(trial.point.u)])
    return system.jacobian.map(jnp.abs).dot(sizes) + lax.abs(trial.constraints)


def _slopes(system: System, trial: Trial, multipliers: AnyArray) -> AnyArray:
    """The magnitude of what each entry of the Lagrangian's gradient sums."""
    return lax.abs(trial.point.grad) + system.jacobian.map(jnp.abs).tdot(lax.abs(multipliers))
