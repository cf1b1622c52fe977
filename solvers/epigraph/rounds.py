"""Solve the smooth problem of `problem/epigraph.py`, and check its solution against the user's.

    repeat:
        rewrite the terms that the problem rises with at u
        solve the smooth problem from u
    until its solution is one of the problem as written, or another round would begin much as this one did

One round suffices for a convex problem. Otherwise the problem may rise with a term at one point and fall with
it at another, where the smooth problem gains by parting the new unknown from its term.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import int32
from optcompile.base.hashing import jitter
from optcompile.base.hints import when
from optcompile.base.trees import each, inf_norm
from optcompile.core import (
    Method,
    Objective,
    Outcome,
    ReturnCode,
    SolverState,
    Tolerances,
    Traits,
    first_code,
)
from optcompile.core.objective import Coordinates
from optcompile.problem.epigraph import Layout
from optcompile.problem.model import SMOOTH
from optcompile.solvers.constraints import Box, violations
from optcompile.solvers.epigraph.survey import SURVEY, survey, terms_at

_MOST_ROUNDS = 12
_PATIENCE = 100  # iterations, after which a round looks whether it has the right terms
_GROWTH = 1e4  # of an unknown, after which the scales that a round began with no longer suit
_NUDGE = 1e-3  # a relative change in the unknowns, for a difference
_ROUNDING = 0.75  # this power of the precision is a relative change in the unknowns that rounding may make

_MESSAGES = {
    ReturnCode.Success: "Converged to a minimum, with the kinks rewritten as constraints.",
    ReturnCode.Stalled: (
        "With the kinks rewritten, no point was found that is a minimum of the problem as written. There may "
        "be other kinks, as from `where`, `sort` or the root of a sum of squares; write those with `abs` or "
        "`maximum` if you can. Or scale the unknowns alike, try another u0, or use CMAES()."
    ),
}


class _State(NamedTuple):
    inner: SolverState
    rewritten: Array  # for each term
    origin: Array  # the user's unknowns when the round began
    rounds: Array
    unreviewed: Array  # iterations since the last review


class _Sample(NamedTuple):
    value: Array
    constraints: Array  # the user's
    forces: Array  # the two parts of the Lagrangian's gradient by the user's unknowns


class _Comparison(NamedTuple):
    agrees: Array
    reduction: Array  # of the user's objective, in this round
    predicted: Array  # the same by the smooth problem


class Rounds(Method):
    """Each pass is one of the inner method's, on the smooth problem."""

    inner: Method
    layout: Layout

    @property
    def traits(self) -> Traits:
        inner = self.inner.traits
        return inner._replace(
            needs=frozenset({"gradient", *SURVEY, *(SMOOTH + name for name in inner.needs)}),
            form="vector",
            messages={**inner.messages, **_MESSAGES},
            start_evaluates=True,
        )

    @property
    def can_pause(self) -> bool:
        return True

    def _smooth(self, objective: Objective, rewritten: Array) -> Objective:
        """The smooth problem, as the inner method sees it."""
        layout = self.layout
        functions = objective.functions.items()
        lower, upper = layout.box((objective.lower, objective.upper) if objective.bounded else (), rewritten)
        limits = Box.of_constraints(objective)
        return objective.replace(
            coordinates=Coordinates.of_vector(lower),
            functions={name.removeprefix(SMOOTH): f for name, f in functions if name.startswith(SMOOTH)},
            data=layout.data(objective.data, rewritten),
            loss=None,
            lower=lower,
            upper=upper,
            fixed=(lower == upper).astype(objective.dtype),
            constraint_bounds=(
                jnp.pad(limits.lower, (0, layout.pieces)),
                jnp.pad(limits.upper, (0, layout.pieces), constant_values=np.inf),
            ),
            multipliers=jnp.full(len(limits.lower) + layout.pieces, np.nan, objective.dtype),
        )

    def start(self, objective: Objective, tolerances: Tolerances, u: Array) -> SolverState:
        x = objective.project(objective.coordinates.conform(u))
        state = self._opened(objective, tolerances, x, None, int32(0))
        return self._shown(objective, state, state.inner.code)

    def _opened(
        self, objective: Objective, tolerances: Tolerances, x: Array, rewritten: Array | None, rounds: Array
    ) -> _State:
        """A round that begins well within the new constraints.

        `InteriorPoint` takes its scales from the start. So a new unknown begins as large as the operands of
        its term, even where those cancel, as a baseline and the data do. One that enters a nonlinear function
        begins at its term, where that is defined.
        """
        beside = objective.project(x + _NUDGE * x * jitter(x, int32(0)))
        terms = terms_at(objective, [x, beside])
        values = terms.values[0]
        rewritten = terms.weights[0] > 0 if rewritten is None else rewritten
        rewritten &= lax.is_finite(values)
        margins = terms.sizes[0] + lax.abs(terms.values[1] - values) / _NUDGE
        z = self.layout.extended(x, values + jnp.nan_to_num(margins, posinf=0), rewritten)
        inner = self.inner.start(self._smooth(objective, rewritten), tolerances, z)
        return _State(inner=inner, rewritten=rewritten, origin=x, rounds=rounds + 1, unreviewed=int32(0))

    def advance(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> SolverState:
        old = current.state
        inner = self.inner.advance(self._smooth(objective, old.rewritten), tolerances, old.inner)
        iterated = ~inner.busy & ~old.inner.starting & (inner.code >= 0)
        # A pause is the loop's to lift.
        state = old._replace(
            inner=inner._replace(code=jnp.maximum(inner.code, 0)), unreviewed=old.unreviewed + iterated
        )
        due = (inner.code > 0) | (iterated & (state.unreviewed >= _PATIENCE))
        state, code = when(due, lambda x: self._reviewed(objective, tolerances, x[0]), (state, inner.code))
        return self._shown(objective, state, code)

    def _reviewed(self, objective: Objective, tolerances: Tolerances, state: _State) -> tuple[_State, Array]:
        """The verdict; or none, with the same round or the next."""
        outcome = self.inner.result(self._smooth(objective, state.rewritten), tolerances, state.inner)
        code = state.inner.code
        x = self.layout.unknowns(outcome.point.u)
        sizes = jnp.where(state.origin == 0, 1, lax.abs(state.origin))
        reach = objective.eps**_ROUNDING * lax.max(lax.abs(x), objective.eps**0.5 * sizes)
        near = survey(objective, x, reach, self._users_part(outcome.multipliers))
        agrees, reduction, predicted = self._compared(objective, tolerances, state, outcome, reach)

        # The inner method's test says nothing of a kink that was left as written.
        on_other_kink = ((near.jumps != 0) & ~state.rewritten).any()
        solved = (code == ReturnCode.Success) & agrees & ~on_other_kink
        unbounded = (code == ReturnCode.Unstable) & (reduction >= predicted / 2)
        unproved = ((code == ReturnCode.Success) | (code == ReturnCode.Unstable)) & ~solved & ~unbounded

        # If the smooth problem has led uphill, go back, and rewrite no more terms than before.
        misled = (code != ReturnCode.Default) & ~agrees & ~(reduction > 0)
        wanted = (near.weights > 0) & (state.rewritten | ~misled)
        outgrown = (lax.abs(x) > _GROWTH * sizes).any() & (reduction > 0)
        differs = (wanted != state.rewritten).any() | outgrown
        again = differs & ~solved & ~unbounded & (state.rounds < _MOST_ROUNDS)
        x = jnp.where(misled, state.origin, x)
        state = state._replace(unreviewed=int32(0))
        state = when(again, lambda old: self._opened(objective, tolerances, x, wanted, old.rounds), state)
        return state, first_code((unproved & ~again, ReturnCode.Stalled), otherwise=state.inner.code)

    def _compared(
        self, objective: Objective, tolerances: Tolerances, state: _State, outcome: Outcome, reach: Array
    ) -> _Comparison:
        """The smooth problem at its outcome, against the same with each new unknown equal to its term.

        One that has no effect, as on a constraint that is not active, need not be equal. But the objective
        and the Lagrangian's gradient must not change, and the constraints must hold as well as before. What
        a move by `reach` does to each of these is taken for its rounding.
        """
        layout = self.layout
        smooth = self._smooth(objective, state.rewritten)
        x = layout.unknowns(outcome.point.u)
        multipliers = jnp.zeros(0, x.dtype) if outcome.multipliers is None else outcome.multipliers

        def sampled(z: Array) -> _Sample:
            out, gradient = smooth.gradient(z)
            forces = jnp.stack([gradient, smooth.pullback(z, multipliers)])[:, : layout.size]
            return _Sample(out.value, self._users_part(smooth.constraints(z)), forces)

        points = [x, objective.project(x + reach * jitter(x, int32(0))), state.origin]
        terms = terms_at(objective, points).values
        points = [layout.extended(*pair, state.rewritten) for pair in zip(points, terms, strict=True)]
        samples = lax.map(sampled, jnp.stack([outcome.point.u, *points]))
        found, true, beside, first = map(_Sample._make, zip(*samples, strict=True))
        rounding = each(lambda a, b: lax.abs(a - b) + objective.eps**_ROUNDING * lax.abs(a), true, beside)

        # The verdict rests on the user's own functions, and not on their rewritten forms.
        true = true._replace(value=objective.call("value", x).value, constraints=objective.constraints(x))

        allowed = rounding.value + tolerances.step * lax.abs(true.value) + tolerances.abstol * layout.pieces
        agrees = lax.abs(true.value - found.value) <= allowed
        allowed = lax.abs(violations(objective, found.constraints)) + rounding.constraints + tolerances.abstol
        agrees &= (lax.abs(violations(objective, true.constraints)) <= allowed).all()
        allowed = rounding.forces + lax.sqrt(tolerances.step) * inf_norm(found.forces)
        agrees &= (lax.abs(true.forces - found.forces) <= allowed).all()
        return _Comparison(agrees, reduction=first.value - true.value, predicted=first.value - found.value)

    def _users_part(self, vector: Any) -> Any:
        """Of a vector with an entry for each constraint of the smooth problem, or of None."""
        return None if vector is None else vector[: len(vector) - self.layout.pieces]

    def _shown(self, objective: Objective, state: _State, code: Array) -> SolverState:
        """Within constraints, a new unknown is above its term until the end, so the value is taken afresh."""
        inner = state.inner
        x = self.layout.unknowns(inner.point.u)
        point = inner.point._replace(u=x, grad=inner.point.grad[: self.layout.size])
        if self.layout.pieces:
            point = objective.uncounted(x)
        return SolverState(
            point=point, optimality=inner.optimality, code=code, state=state, phase=inner.phase
        )

    def result(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> Outcome:
        state = current.state
        outcome = self.inner.result(self._smooth(objective, state.rewritten), tolerances, state.inner)
        x = self.layout.unknowns(outcome.point.u)
        (flat,) = jax.tree.leaves(outcome.flat)
        return Outcome(
            point=objective.uncounted(x),
            optimality=outcome.optimality,
            violation=objective.violation(x) if objective.constrained else None,
            multipliers=self._users_part(outcome.multipliers) if objective.constrained else None,
            missed=outcome.missed,
            flat=objective.mask(flat[: self.layout.size].astype(objective.dtype)),
        )
