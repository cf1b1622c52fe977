"""One iteration of `InteriorPoint`. Equation numbers are those of Wächter and Biegler (2006).

Restoration, which here minimises the squared violation, the first multipliers and a step along a
`curvature_ray` are modes of the same iteration, so it compiles once.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.hashing import jitter
from optcompile.base.hints import computed_once, when
from optcompile.base.trees import dot, inf_norm, select
from optcompile.core import Objective, SolverState
from optcompile.core.differences import without_differences
from optcompile.core.objective import is_finite
from optcompile.core.termination.secants import FAINT
from optcompile.core.tolerances import Tolerances, relative
from optcompile.linalg.structure import Matrix
from optcompile.solvers.parts import curvature_ray, divergence, filter_search, interior_start, newton_system
from optcompile.solvers.parts.barrier import Box
from optcompile.solvers.parts.curvature_ray import Ray
from optcompile.solvers.parts.filter_search import Filter, Line, Merit, Search, Trial
from optcompile.solvers.parts.interior_state import InteriorState, Tests
from optcompile.solvers.parts.kkt_test import (
    ROUNDINGS,
    Rounding,
)
from optcompile.solvers.parts.newton_system import Direction, System

# The paper's constants
_KAPPA_EPSILON, _KAPPA_MU, _THETA_MU, _TAU_MIN, _S_MAX, _LAMBDA_MAX = 10.0, 0.2, 1.5, 0.99, 100.0, 1e3

_STEEPEST_FALL = 1e-4  # of `mu`, in one step; rounding would swamp what is left of the distances
_COARSE = 1e-2  # of the largest unknown: the least size against which a step is called short
_NEGLIGIBLE_SHIFT = 1e-4  # a larger inertia correction can make a step short far from any solution
_PERTURBATION = 1e-2  # relative, to leave a saddle or a peak of the violation
_CRAWL = 0.05  # of the constraints' residual: a step that removes less is a crawl


class Iteration:
    """One trip of the loop, as it is traced: `linearise`, `lower_mu`, `factorise`, and then `search`."""

    def __init__(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> None:
        self.tolerances = tolerances
        self.objective, self.size = objective, objective.size
        self.state: InteriorState = current.state._replace(missed=np.False_)
        self.point, self.starting = current.point, current.starting
        self.restoring = self.state.restoration.active
        self.regular = ~self.restoring & ~self.starting
        self.limits = Box.of(objective)
        self.is_slack = jnp.arange(len(self.limits.lower)) >= self.size
        # In restoration a slack has no barrier. It is held at a limit that is violated, or else is free.
        primal = self.here.primal
        held = (primal == self.limits.lower) | (primal == self.limits.upper)
        loose = Box(jnp.where(held, primal, -np.inf), jnp.where(held, primal, np.inf))
        self.box = Box(
            lower=jnp.where(self.restoring & self.is_slack, loose.lower, self.limits.lower),
            upper=jnp.where(self.restoring & self.is_slack, loose.upper, self.limits.upper),
        )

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
        pulled = jnp.concatenate([self.jacobian.tdot(state.multipliers), -state.multipliers])
        self.gradient = jnp.pad(weight * self.point.grad, (0, len(state.slacks)))
        self.lagrangian_gradient = self.gradient + pulled
        self.system = self._system()
        self.rounding = Rounding.at(objective, self.system, self.here, state.multipliers)
        self.state = state._replace(flat=self._flat_unknowns())

    def _flat_unknowns(self) -> AnyArray:
        reach = lax.max(lax.abs(self.point.u), self.state.scaling.scales[: self.size])
        forces = lax.abs(self.point.grad) + self.jacobian.map(jnp.abs).tdot(lax.abs(self.state.multipliers))
        effects = (forces + lax.abs(self.hessian.diagonal()) * reach) * reach
        unseen = self.objective.eps**FAINT * lax.abs(self.point.value)
        return (effects <= unseen) & self.box.free[: self.size] & ~self.restoring

    def _system(self) -> System:
        """All of the Newton system that does not depend on `mu`."""
        state, size = self.state, self.size
        scales, cost = state.scaling
        curvature = (state.bound_multipliers / self.box.distances(self.here.primal)).sum(0)
        sizes = lax.max(scales, lax.abs(self.here.primal))
        return System(
            # The first multipliers fit the gradient by least squares (36), with the identity as Hessian.
            hessian=self.hessian.map(lambda x: jnp.where(self.starting, 0, x)),
            jacobian=self.jacobian,
            curvature=jnp.where(self.starting, cost / scales**2, curvature),
            relaxed=jnp.where(self.restoring, scales[size:] ** 2 / (state.restoration.weight * cost), 0),
            free=self.box.free,
            scales=scales,
            # The paper shifts in the first scaling, which throttles a variable that has since grown.
            # Outside restoration the unknowns keep that: it took fewer iterations on collocation problems.
            sizes=jnp.where(self.restoring | self.is_slack, sizes, scales),
            cost=cost,
        )

    def lower_mu(self) -> None:
        """For as long as the barrier problem is solved to its tolerance (5, 7)."""
        state, box, (scales, cost) = self.state, self.box, self.state.scaling
        duals = state.bound_multipliers * scales / cost
        count, total = box.present.sum().astype(cost.dtype), duals.sum()
        every = total + lax.abs(state.multipliers * scales[self.size :] / cost).sum()
        s_d, s_c = (jnp.fmax(x / _S_MAX, 1) for x in (every / (count + len(state.slacks)), total / count))
        dual = jnp.where(box.free, self.lagrangian_gradient - box.net(state.bound_multipliers), 0)
        primal = jnp.where(self.restoring, 0, inf_norm(self._excess(self.here)))
        error = lax.max(inf_norm(dual * scales / cost) / s_d, primal)
        products = state.bound_multipliers * box.distances(self.here.primal) / cost
        least = np.finfo(cost.dtype).tiny ** 0.5

        def solved(mu: AnyArray) -> AnyArray:
            off_centre = inf_norm(jnp.where(box.present, products - mu, 0)) / s_c
            within = lax.max(error, off_centre) <= _KAPPA_EPSILON * mu
            return (within | (state.solved & (mu == state.mu))) & (mu > least) & ~self.starting

        def lowered(mu: AnyArray) -> AnyArray:
            return jnp.clip(mu**_THETA_MU, _STEEPEST_FALL * mu, _KAPPA_MU * mu)

        mu = lax.while_loop(solved, lowered, state.mu)
        self.state = state._replace(mu=mu, filter=state.filter.emptied((mu < state.mu) & ~self.restoring))
        # A step right up to a bound would leave a logarithm there a hundred iterations to recover from.
        self.fraction = jnp.clip(1 - mu, _TAU_MIN, 1 - self.objective.eps**0.5)

    def _excess(self, trial: Trial) -> AnyArray:
        """Each constraint's scaled residual beyond its rounding."""
        excess = lax.abs(trial.constraints - trial.slacks) - self.rounding.constraints / ROUNDINGS
        return jnp.maximum(excess, 0) / self.state.scaling.scales[self.size :]

    def merit(self, trial: Trial, mu: AnyArray, restoring: AnyArray) -> Merit:
        scales, cost = self.state.scaling
        residual = (trial.constraints - trial.slacks) / scales[self.size :]
        value = jnp.where(
            restoring, self.state.restoration.weight * (residual**2).sum() / 2, trial.point.value / cost
        )
        finite = is_finite(trial.point, inf_norm(trial.point.grad))
        box = select(restoring, self.box, self.limits)
        phi = jnp.where(finite, value + mu * box.barrier(trial.primal, scales), np.nan)
        return Merit(jnp.where(restoring, 0, self._excess(trial).sum()), phi)

    def _ray_merit(self, trial: Trial, merit: Merit) -> Merit:
        """The Lagrangian, which shows the curvature along the constraints, while they keep to the ray."""
        scales, cost = self.state.scaling
        bending = (trial.constraints - trial.slacks) - (self.here.constraints - self.here.slacks)
        length = inf_norm((trial.point.u - self.point.u) / scales[: self.size])
        straight = ~(lax.abs(bending) > length * self.ray.bending).any()
        lagrangian = merit.phi + (self.state.multipliers * bending).sum() / cost
        return Merit(jnp.zeros_like(merit.theta), jnp.where(straight, lagrangian, np.nan))

    def factorise(self) -> None:
        """With the least shift that gives the inertia of a minimum."""
        state, system = self.state, self.system
        scales, cost = state.scaling
        proximal = jnp.where(self.restoring, lax.sqrt(state.mu), 0) * cost / system.sizes**2
        self.system = system._replace(curvature=system.curvature + proximal)
        slope = lax.max(inf_norm(jnp.where(system.free, self.gradient, 0) * scales) / cost, state.mu)
        least_curvature = slope / jnp.maximum(self.extent(self.here), 1)
        self.factorised = newton_system.factorise(
            self.objective.kkt, self.system, state.shift, least_curvature
        )
        self.shift = self.factorised.shift
        self.state = state._replace(shift=jnp.where(self.shift > 0, self.shift, state.shift))

        def flattest(_: Ray) -> Ray:
            return curvature_ray.flattest(
                self.objective,
                self.system,
                self.factorised,
                self.point.u,
                self.lagrangian_gradient,
                self.rounding.value,
                resting=state.tests.stationary | ~state.throttled,
                stationary=state.tests.stationary,
                uphill=state.tests.rays == 1,
            )

        suspect = (state.resting & (self.shift > 0)) | state.throttled
        wanted = jnp.where(state.tests.stationary, state.tests.rays < curvature_ray.RAYS, suspect)
        self.ray = when(wanted, flattest, Ray.none(self.system))

    def search(self) -> Search:
        """Along the Newton direction, or the ray if that is useful."""
        state, box, primal, size = self.state, self.box, self.here.primal, self.size
        scales, cost = state.scaling
        perturb, on_ray = state.restoration.perturb, self.ray.useful
        barrier = state.mu * cost * box.barrier_gradient(primal, scales)
        pressure = jnp.where(self.starting, -box.net(state.bound_multipliers), barrier)
        self.barrier_gradient = jnp.where(box.free, self.lagrangian_gradient + pressure, 0)
        descent = jnp.where(self.restoring | on_ray, self.lagrangian_gradient, self.gradient) + barrier
        self.descent = jnp.where(box.free, descent / cost, 0)
        random = _PERTURBATION * self.system.sizes * jitter(primal, self.objective.iteration)

        def direction(residual: AnyArray) -> Direction:
            step, dual = newton_system.solve(self.system, self.factorised, self.barrier_gradient, residual)
            step = jnp.where(perturb, jnp.where(box.free, random, 0), step)
            step = jnp.where(on_ray, self.ray.step, step)
            return Direction(jnp.where(self.starting, 0, step), jnp.where(on_ray, 0, dual))

        def evaluate(step: AnyArray) -> Trial:
            moved = computed_once(box.inside(primal + step))
            point = without_differences(self.objective).evaluate(moved[:size])
            constraints = self.objective.constraints(point.u)
            # The slack reset of Byrd, Hribar and Nocedal (1999) lowers both the residual and the barrier.
            limits = self.limits.part(slice(size, None))
            roomier = limits.free & (limits.distances(constraints) >= limits.distances(moved[size:])).all(0)
            slacks = jnp.where(roomier, constraints, moved[size:])
            return Trial(
                point, constraints, jnp.where(self.restoring, jnp.clip(constraints, *limits), slacks)
            )

        def merit(trial: Trial) -> Merit:
            usual = self.merit(trial, state.mu, self.restoring)
            return select(on_ray, self._ray_merit(trial, usual), usual)

        line = Line(
            direction=direction,
            longest=lambda step: box.longest_step(primal, step, self.fraction),
            evaluate=evaluate,
            merit=merit,
            trusted=lambda step: (self.is_negligible(step) & ~on_ray) | perturb | self.starting,
            gradient=self.descent,
            residual=jnp.where(self.regular, state.constraints - state.slacks, 0),
        )
        search = filter_search.search(line, self.here, state.filter.emptied(self.restoring | on_ray))
        # The search forgives a rise within rounding, but a ray must prove itself.
        proved = ~on_ray | (search.reduction * cost > self.ray.least_reduction)
        return search._replace(accepted=search.accepted & proved)

    def extent(self, trial: Trial) -> AnyArray:
        """The largest unknown, in scales."""
        return inf_norm(trial.point.u / self.state.scaling.scales[: self.size])

    def is_short(self, step: AnyArray) -> AnyArray:
        """Whether the next Newton step should be within the tolerance."""
        floor = _COARSE * jnp.maximum(self.extent(self.here), self.objective.eps**0.5)
        sizes = lax.max(lax.abs(self.point.u), floor * self.state.scaling.scales[: self.size])
        return relative(step[: self.size], sizes) <= lax.sqrt(self.tolerances.step)

    def is_negligible(self, step: AnyArray) -> AnyArray:
        """Whether rounding or noise would decide the merit. Far from zero, even a bold step is short."""
        state, multipliers = self.state, lax.abs(self.state.multipliers)
        change = lax.abs(dot(self.descent, step)) * state.scaling.cost
        residual = (multipliers * lax.abs(state.constraints - state.slacks)).sum()
        noise = ROUNDINGS * self.rounding.value + self.tolerances.step * lax.abs(self.point.value)
        restoration_noise = (multipliers * self.rounding.constraints).sum() / ROUNDINGS
        hidden = jnp.where(self.restoring, change <= restoration_noise, change + residual <= noise)
        return self.is_short(step) & hidden

    def stepped(self, search: Search, trial: Trial, moved: AnyArray) -> InteriorState:
        """The state at `trial`, which is where it was unless the step has `moved` it."""
        old, here = self.state, self.here
        scales, cost = old.scaling
        duals = self.box.stepped_multipliers(
            old.bound_multipliers, here.primal, search.used.primal, trial.primal, old.mu * cost, self.fraction
        )
        multipliers = old.multipliers + jnp.where(moved, search.length * search.used.dual, 0)
        fitted = inf_norm(search.newton.dual * scales[self.size :]) <= _LAMBDA_MAX * cost
        merit = self.merit(here, old.mu, np.False_)
        filter = old.filter.augmented(merit, self.regular & ~(moved & search.armijo))
        # The residual that a step leaves grows with the unknowns.
        reference = lax.max(filter.reference, self.extent(trial) / divergence.NEIGHBOURHOOD)

        leapt = self.ray.useful & moved
        return old._replace(
            constraints=trial.constraints,
            slacks=trial.slacks,
            multipliers=jnp.where(self.starting & fitted, search.newton.dual, multipliers),
            bound_multipliers=jnp.where(moved, duals, old.bound_multipliers),
            filter=filter._replace(reference=reference).emptied(leapt),
            tests=select(leapt, Tests.none(cost)._replace(failed=old.tests.failed), old.tests),
        )

    def with_progress(
        self, state: InteriorState, search: Search, trial: Trial, violation: AnyArray
    ) -> InteriorState:
        """Record what a Newton step has achieved, and what has held it back."""
        old, size, step = self.state, self.size, search.newton.primal
        newton = self.regular & ~self.ray.useful
        residual = old.constraints - old.slacks
        short, whole = self.is_short(step), search.length > _TAU_MIN
        negligible = self.is_negligible(step)
        centred = (lax.abs(dot(self.descent, step)) <= old.mu) | negligible
        resting = newton & short & ((whole & centred) | ~search.accepted)

        damped = whole & self.is_damped(search.newton) & ((self.shift > 0) | ~negligible)
        nearly_feasible = violation * ROUNDINGS * self.objective.eps <= self.objective.eps**0.25
        throttled = newton & nearly_feasible & jnp.where(search.accepted, damped, ~short & ~old.throttled)

        move = trial.primal - self.here.primal
        left = residual + self.jacobian.dot(move[:size]) - move[size:]
        before, after = (lax.abs(x / old.scaling.scales[size:]).sum() for x in (residual, left))
        crawled = newton & (violation > 1) & (after > (1 - _CRAWL) * before)
        return state._replace(
            solved=resting & (self.shift <= _NEGLIGIBLE_SHIFT),
            resting=resting,
            throttled=throttled,
            crawls=jnp.where(crawled, old.crawls + 1, 0),
        )

    def is_damped(self, newton: Direction) -> AnyArray:
        """Whether the shift or the factor's rounding accounts for most of the curvature along a step."""
        step, move = newton.primal, newton.primal[: self.size]
        residual = jnp.where(self.regular, self.state.constraints - self.state.slacks, 0)
        assumed = (newton.dual * residual).sum() - dot(self.barrier_gradient, step)
        actual = dot(move, self.hessian.dot(move)) + dot(step, self.system.curvature * step)
        actual += (self.system.relaxed * newton.dual**2).sum()
        return (assumed > 0) & (actual < assumed / 2)


def _finite(matrix: Matrix) -> Matrix:
    """A derivative that does not exist counts as zero, so that a step leaves that point."""
    return matrix.map(lambda x: jnp.where(lax.is_finite(x), x, 0))
