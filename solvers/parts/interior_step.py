"""One iteration of `InteriorPoint`. Equation numbers are those of Wächter and Biegler (2006).

Restoration, which here minimises the squared residual, and the first multipliers are modes of the same
iteration, so it compiles once.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array
from optcompile.base.hashing import jitter
from optcompile.base.hints import computed_once, when
from optcompile.base.trees import dot, inf_norm, select
from optcompile.core import Objective, Point, ReturnCode, SolverState, first_code
from optcompile.core.measures import relative, rounding, tolerance
from optcompile.core.point import IDLE
from optcompile.core.solver import is_finite
from optcompile.linalg.structure import Matrix
from optcompile.solvers.parts import filter_search, interior_start, kkt_test, newton_system
from optcompile.solvers.parts.barrier import Box
from optcompile.solvers.parts.filter_search import Filter, Line, Merit, Search, Trial
from optcompile.solvers.parts.interior_start import Scaling
from optcompile.solvers.parts.kkt_test import Magnitudes
from optcompile.solvers.parts.newton_system import Direction, System, largest_entry

# The paper's constants
_KAPPA_EPSILON, _KAPPA_MU, _THETA_MU, _TAU_MIN, _S_MAX = 10.0, 0.2, 1.5, 0.99, 100.0
_LAMBDA_MAX, _RHO, _KAPPA_RESTO, _DIVERGING = 1e3, 1e3, 0.9, 1e20

_STEEPEST_FALL = 1e-4  # of `mu`, in one step; rounding would swamp what is left of the distances
_COARSE = 1e-2  # of the largest unknown: the least size against which a step is called short
_NEGLIGIBLE_SHIFT = 1e-4  # a larger inertia correction can make a step short far from any solution
_NOISE_FLOOR, _STALLED = 3, 15  # tests without progress, until looser tolerances apply, and until the end
_PERTURBATION = 1e-2  # relative, to leave a saddle or a peak of the violation


class Restoration(NamedTuple):
    active: Array
    weight: Array  # of the squared residual
    theta: Array  # where it began
    mu: Array  # to go on with afterwards
    perturb: Array  # whether the next step is to be a random one
    least: Array  # the residual at which it last came to rest


class InteriorState(NamedTuple):
    constraints: Array
    slacks: Array
    multipliers: Array  # the Lagrangian is `f + multipliers @ (cons - s)`
    bound_multipliers: Array
    mu: Array  # in units of `scaling.cost`
    scaling: Scaling  # with a `cost` of zero until it is chosen
    filter: Filter
    restoration: Restoration
    shift: Array  # of the last inertia correction
    solved: Array  # whether the last step was too short to lower the barrier problem's error further
    largest: Array  # magnitude that each unknown has had
    least_error: Array
    failed_tests: Array  # since that last halved
    missed: Array


def active_bounds(box: Box, here: Trial, state: InteriorState) -> Array:
    """The bounds that are nearer than their multipliers are large."""
    scales, cost = state.scaling
    return box.present & (state.bound_multipliers * scales / cost >= box.distances(here.primal) / scales)


class Iteration:
    """One trip of the loop, as it is traced. Its methods are called in order."""

    def __init__(self, objective: Objective, current: SolverState) -> None:
        self.objective, self.box, self.size = objective, Box.of(objective), objective.size
        self.state: InteriorState = current.state._replace(missed=np.False_)
        self.point, self.starting = current.point, current.starting
        self.restoring = self.state.restoration.active

    @property
    def here(self) -> Trial:
        return Trial(self.point, self.state.constraints, self.state.slacks)

    def linearise(self) -> None:
        """Assemble the Jacobian and the Hessian, and at the start choose the scaling by them."""
        objective, u = self.objective, self.point.u
        free = self.box.free[: self.size].astype(objective.dtype)
        weight = jnp.where(self.restoring, 0, 1).astype(u.dtype)
        jacobian, missed = objective.constraint_jacobian(u)
        hessian, also_missed = objective.lagrangian_hessian(u, weight, self.state.multipliers)
        self.jacobian = _finite(jacobian.scaled(columns=free))
        self.hessian = _finite(hessian.scaled(free, free))
        self.missed = missed | also_missed

        def begun(state: InteriorState) -> InteriorState:
            args = self.box, self.here, state.multipliers, self.jacobian, self.hessian, ~self.starting
            state = state._replace(**interior_start.start(*args)._asdict())
            residual = (state.constraints - state.slacks) / state.scaling.scales[self.size :]
            return state._replace(filter=Filter.empty(lax.abs(residual).sum()))

        self.state = state = when(self.state.scaling.cost == 0, begun, self.state)
        sizes = self._sizes(self.point, objective.eps ** (1 / 3))
        self.magnitudes = Magnitudes.of(self.box, self.here, sizes, self.jacobian, self.hessian)
        pulled = jnp.concatenate([self.jacobian.tdot(state.multipliers), -state.multipliers])
        self.gradient = jnp.pad(weight * self.point.grad, (0, len(state.slacks)))
        self.lagrangian_gradient = self.gradient + pulled

    def _sizes(self, point: Point, floor: float) -> Array:
        scales, curvatures = self.state.scaling.scales[: self.size], self.hessian.diagonal()
        return kkt_test.sizes(self.objective, point, curvatures, self.state.largest, scales, floor)

    def lower_mu(self) -> None:
        """For as long as the barrier problem is solved to its tolerance (5, 7)."""
        state, box, (scales, cost) = self.state, self.box, self.state.scaling
        duals = state.bound_multipliers * scales / cost
        count, total = box.present.sum().astype(cost.dtype), duals.sum()
        every = total + lax.abs(state.multipliers * scales[self.size :] / cost).sum()
        s_d, s_c = (jnp.fmax(x / _S_MAX, 1) for x in (every / (count + len(state.slacks)), total / count))
        dual = jnp.where(box.free, self.lagrangian_gradient - box.net(state.bound_multipliers), 0)
        primal = jnp.where(self.restoring, 0, largest_entry(self._excess(self.here)))
        error = lax.max(inf_norm(dual * scales / cost) / s_d, primal)
        products = state.bound_multipliers * box.distances(self.here.primal) / cost
        least = np.finfo(cost.dtype).tiny ** 0.5

        def solved(mu: Array) -> Array:
            off_centre = inf_norm(jnp.where(box.present, products - mu, 0)) / s_c
            within = lax.max(error, off_centre) <= _KAPPA_EPSILON * mu
            return (within | (state.solved & (mu == state.mu))) & (mu > least) & ~self.starting

        def lowered(mu: Array) -> Array:
            return jnp.clip(mu**_THETA_MU, _STEEPEST_FALL * mu, _KAPPA_MU * mu)

        mu = lax.while_loop(solved, lowered, state.mu)
        self.state = state._replace(mu=mu, filter=state.filter.emptied((mu < state.mu) & ~self.restoring))
        self.fraction = jnp.maximum(_TAU_MIN, 1 - mu)

    def _excess(self, trial: Trial) -> Array:
        """Each constraint's scaled residual beyond its rounding."""
        excess = lax.abs(trial.constraints - trial.slacks) - self.objective.eps * self.magnitudes.constraints
        return jnp.maximum(excess, 0) / self.state.scaling.scales[self.size :]

    def _merit(self, trial: Trial, mu: Array, restoring: Array) -> Merit:
        scales, cost = self.state.scaling
        residual = (trial.constraints - trial.slacks) / scales[self.size :]
        value = jnp.where(
            restoring, self.state.restoration.weight * (residual**2).sum() / 2, trial.point.value / cost
        )
        finite = is_finite(trial.point, inf_norm(trial.point.grad))
        phi = jnp.where(finite, value + mu * self.box.barrier(trial.primal, scales), np.nan)
        return Merit(jnp.where(restoring, 0, self._excess(trial).sum()), phi)

    def search(self) -> Search:
        """Factorise the Newton system, and search along its direction."""
        state, box, primal, size = self.state, self.box, self.here.primal, self.size
        (scales, cost), restoration = state.scaling, state.restoration
        barrier = state.mu * cost * box.barrier_gradient(primal, scales)
        curvature = (state.bound_multipliers / box.distances(primal)).sum(0)
        sizes = lax.max(scales, lax.abs(primal))
        curvature += jnp.where(self.restoring, lax.sqrt(state.mu), 0) * cost / sizes**2
        relaxed = jnp.where(self.restoring, scales[size:] ** 2 / (restoration.weight * cost), 0)
        # The first multipliers fit the gradient by least squares (36): a step with the identity as Hessian.
        hessian = self.hessian.map(lambda x: jnp.where(self.starting, 0, x))
        curvature = jnp.where(self.starting, cost / scales**2, curvature)
        gradient = self.lagrangian_gradient + jnp.where(
            self.starting, -box.net(state.bound_multipliers), barrier
        )
        # The paper shifts in the first scaling, which throttles a variable that has since grown far larger.
        # Outside restoration the unknowns keep that: it took fewer iterations on collocation problems.
        self.shifted_sizes = jnp.where(self.restoring | (jnp.arange(len(scales)) >= size), sizes, scales)
        system = System(
            hessian, self.jacobian, curvature, relaxed, box.free, scales, self.shifted_sizes, cost
        )
        slope = lax.max(inf_norm(jnp.where(box.free, self.gradient, 0) * scales) / cost, state.mu)
        least_curvature = slope / inf_norm((sizes / scales)[:size])
        factorised = newton_system.factorise(self.objective.kkt, system, state.shift, least_curvature)
        self.shift = factorised.shift
        self.state = state._replace(shift=jnp.where(factorised.shift > 0, factorised.shift, state.shift))
        random = _PERTURBATION * sizes * jitter(primal, self.objective.iteration)

        def direction(residual: Array) -> Direction:
            step, dual = newton_system.solve(system, factorised, gradient, residual)
            step = jnp.where(restoration.perturb, jnp.where(box.free, random, 0), step)
            return Direction(jnp.where(self.starting, 0, step), dual)

        def evaluate(step: Array) -> Trial:
            moved = computed_once(box.inside(primal + step))
            point = self.objective.replace(mends=False).evaluate(moved[:size])
            return Trial(point, self.objective.constraints(point.u), moved[size:])

        def trusted(step: Array) -> Array:
            # So near a solution, rounding decides the merit.
            short = relative(step[:size], self.magnitudes.unknowns) <= lax.sqrt(tolerance(self.objective))
            return (
                (short & self._nearly_feasible(self.here) & ~self.restoring)
                | restoration.perturb
                | self.starting
            )

        descent = (jnp.where(self.restoring, self.lagrangian_gradient, self.gradient) + barrier) / cost
        self.descent = jnp.where(box.free, descent, 0)
        line = Line(
            direction, lambda step: box.longest_step(primal, step, self.fraction), evaluate,
            lambda trial: self._merit(trial, state.mu, self.restoring), trusted, self.descent,
            jnp.where(self.restoring | self.starting, 0, state.constraints - state.slacks),
        )  # fmt: skip
        return filter_search.search(line, self.here, state.filter.emptied(self.restoring))

    def _residual(self, trial: Trial) -> Array:
        return kkt_test.relative_residual(trial.constraints - trial.slacks, self.magnitudes)

    def _nearly_feasible(self, trial: Trial) -> Array:
        return self._residual(trial) <= self.objective.eps**0.25

    def conclude(self, search: Search) -> SolverState:
        """Take the step, enter or leave restoration, and test the result."""
        objective, box, old, here = self.objective, self.box, self.state, self.here
        (scales, cost), regular = old.scaling, ~self.restoring & ~self.starting
        moved = search.accepted & ~self.starting
        trial = select(moved, search.trial, here)
        duals = box.stepped_multipliers(
            old.bound_multipliers, here.primal, search.used.primal, trial.primal, old.mu * cost, self.fraction
        )
        multipliers = old.multipliers + jnp.where(moved, search.length * search.used.dual, 0)
        fitted = largest_entry(search.newton.dual * scales[self.size :]) <= _LAMBDA_MAX * cost
        multipliers = jnp.where(self.starting & fitted, search.newton.dual, multipliers)
        short = relative(search.newton.primal[: self.size], self._sizes(trial.point, _COARSE))
        short = (short <= lax.sqrt(tolerance(objective))) & regular & self._nearly_feasible(trial)
        merit = self._merit(here, old.mu, np.False_)
        state = old._replace(
            constraints=trial.constraints, slacks=trial.slacks, multipliers=multipliers,
            bound_multipliers=jnp.where(moved, duals, old.bound_multipliers),
            filter=old.filter.augmented(merit, regular & ~(moved & search.armijo)),
            solved=short & ((search.length > _TAU_MIN) | ~moved) & (self.shift <= _NEGLIGIBLE_SHIFT),
            largest=lax.max(old.largest, lax.abs(trial.point.u)),
        )  # fmt: skip

        stuck = regular & ~moved & ~short
        entering = stuck & (self._residual(here) > tolerance(objective))
        state, code = when(
            entering | self.restoring,
            lambda x: self._restore(x[0], trial, search, merit),
            (state, first_code()),
        )
        diverged = inf_norm(trial.point.u / scales[: self.size]) > _DIVERGING
        code = first_code((diverged, ReturnCode.Unstable), otherwise=code)
        optimality = self._optimality(state, trial)
        feasible = self._residual(trial) <= objective.eps**0.5
        code = first_code(
            (regular & feasible & (optimality < objective.abstol), ReturnCode.Success), otherwise=code
        )
        new = SolverState(trial.point, optimality, code, state, phase=IDLE)
        due = (short | (stuck & ~entering)) & (code == ReturnCode.Default) & (objective.reltol > 0)
        return when(due, lambda new: self._test(new, search, stuck), new)

    def _optimality(self, state: InteriorState, trial: Trial) -> Array:
        """Inside the bounds: the Lagrangian's gradient less their multipliers, or the complementarity."""
        box, multipliers = self.box, jnp.where(state.restoration.active, 0, state.multipliers)
        gradient = trial.point.grad + self.objective.pullback(trial.point.u, multipliers)
        dual = jnp.concatenate([gradient, -multipliers]) - box.net(state.bound_multipliers)
        products = state.bound_multipliers * box.distances(trial.primal)
        return inf_norm((jnp.where(box.free & lax.is_finite(dual), dual, 0), products))

    def _test(self, new: SolverState, search: Search, stuck: Array) -> SolverState:
        state, trial = new.state, Trial(new.point, new.state.constraints, new.state.slacks)
        active = active_bounds(self.box, trial, state)
        found = kkt_test.examine(
            self.objective, self.box, trial, active, state.multipliers, search.newton.dual, self.magnitudes
        )
        progress = found.error < state.least_error / 2
        failed = jnp.where(progress, 0, state.failed_tests + 1)
        state = state._replace(
            failed_tests=failed, least_error=jnp.where(progress, found.error, state.least_error)
        )
        code = first_code((stuck | (failed >= _STALLED), ReturnCode.Stalled))
        final = state._replace(
            constraints=found.trial.constraints, slacks=found.trial.slacks, multipliers=found.multipliers
        )
        converged = found.converged | (found.acceptable & (stuck | (failed >= _NOISE_FLOOR)))
        return select(
            converged & ~self._still_falling(search),
            SolverState(found.trial.point, found.optimality, np.int32(ReturnCode.Success), final, phase=IDLE),
            new._replace(code=code, state=state),
        )

    def _still_falling(self, search: Search) -> Array:
        """Whether the step is short only through the inertia correction, as along an endless valley."""
        step, sizes = search.newton.primal / self.shifted_sizes, self.magnitudes.unknowns
        reduction = -dot(self.gradient, search.newton.primal)
        reduction = lax.min(reduction, self.shift * self.state.scaling.cost * dot(step, step))
        noise = rounding(self.objective, dot(lax.abs(self.point.grad) + self.magnitudes.curvature, sizes))
        return reduction > noise + tolerance(self.objective) * lax.abs(self.point.value)

    def _restore(
        self, state: InteriorState, trial: Trial, search: Search, merit: Merit
    ) -> tuple[InteriorState, Array]:
        """Begin restoration, go on with it, or return from it (section 3.3)."""
        objective, (scales, cost), old = self.objective, state.scaling, state.restoration
        residual = (trial.constraints - trial.slacks) / scales[self.size :]
        largest, entering = largest_entry(residual), ~self.restoring
        begun = old._replace(weight=_RHO / largest, theta=merit.theta, mu=state.mu)
        restoration = select(entering, begun, old)

        reached = self._merit(trial, restoration.mu, np.False_)
        feasible = self._residual(trial) <= tolerance(objective)
        leaving = (reached.theta <= _KAPPA_RESTO * restoration.theta) & state.filter.accepts(reached)
        leaving = (leaving | feasible) & ~entering

        # The violation is least once the Newton step predicts no gain and the barrier is negligible.
        value = restoration.weight * (residual**2).sum() / 2
        solved = (-dot(self.descent, search.newton.primal) <= tolerance(objective) * value) & ~old.perturb
        rested = solved & (state.mu <= objective.eps**2 * value) & ~entering & ~leaving
        perturb = rested & (reached.theta < _KAPPA_RESTO * old.least)
        undamped = self.shift <= value  # a large inertia correction makes the gain small anywhere
        code = first_code(
            (entering | leaving | perturb | old.perturb, ReturnCode.Default),
            (rested & undamped & ~self._nearly_feasible(trial), ReturnCode.Infeasible),
            (rested | ~(search.accepted | solved), ReturnCode.Stalled),
        )

        afresh = entering | perturb
        mu = jnp.where(leaving, restoration.mu, jnp.where(afresh, lax.max(restoration.mu, largest), state.mu))
        central = self.box.central(trial.primal, mu * cost)
        state = state._replace(
            multipliers=jnp.where(leaving, 0, restoration.weight * cost * residual / scales[self.size :]),
            bound_multipliers=jnp.where(afresh | leaving, central, state.bound_multipliers),
            mu=mu,
            shift=jnp.where(entering | leaving, 0, state.shift),
            filter=state.filter.emptied(leaving & feasible),
            restoration=restoration._replace(
                active=~leaving, perturb=perturb, least=jnp.where(perturb, reached.theta, old.least)
            ),
            solved=solved & ~afresh & ~leaving,
        )
        return state, code


def _finite(matrix: Matrix) -> Matrix:
    """A derivative that does not exist counts as zero, so that a step leaves that point."""
    return matrix.map(lambda x: jnp.where(lax.is_finite(x), x, 0))
