"""One iteration of `InteriorPoint`. Equation numbers are those of Wächter and Biegler (2006).

Restoration, which here minimises the squared violation, the first multipliers and a step along a
`curvature_ray` are modes of the same iteration, so it compiles once.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array
from optcompile.base.hashing import jitter
from optcompile.base.hints import computed_once, when
from optcompile.base.trees import dot, inf_norm, select
from optcompile.core import Objective, ReturnCode, SolverState
from optcompile.core.measures import relative, tolerance
from optcompile.core.point import IDLE
from optcompile.core.secants import FAINT
from optcompile.core.solver import is_finite
from optcompile.core.verdict import Evidence, decide
from optcompile.linalg.structure import Matrix
from optcompile.solvers.parts import curvature_ray, divergence, filter_search, interior_start, newton_system
from optcompile.solvers.parts.barrier import Box
from optcompile.solvers.parts.curvature_ray import Ray
from optcompile.solvers.parts.divergence import Milestone, Stretch
from optcompile.solvers.parts.filter_search import Filter, Line, Merit, Search, Trial
from optcompile.solvers.parts.interior_start import Scaling
from optcompile.solvers.parts.kkt_test import (
    ROUNDINGS,
    Candidate,
    Examination,
    Rounding,
    excess_over,
    violations,
)
from optcompile.solvers.parts.newton_system import Direction, System, largest_entry

# The paper's constants
_KAPPA_EPSILON, _KAPPA_MU, _THETA_MU, _TAU_MIN, _S_MAX = 10.0, 0.2, 1.5, 0.99, 100.0
_LAMBDA_MAX, _RHO, _KAPPA_RESTO, _KAPPA_PUSH = 1e3, 1e3, 0.9, 1e-2

_STEEPEST_FALL = 1e-4  # of `mu`, in one step; rounding would swamp what is left of the distances
_COARSE = 1e-2  # of the largest unknown: the least size against which a step is called short
_NEGLIGIBLE_SHIFT = 1e-4  # a larger inertia correction can make a step short far from any solution
_NOISE_FLOOR, _STALLED = 3, 15  # tests without progress, until noise is allowed for, and until the end
_PERTURBATION = 1e-2  # relative, to leave a saddle or a peak of the violation
_CRAWL, _MOST_CRAWLS = 0.05, 8  # so many steps in a row that remove less of the residual call for restoration
_LEAST_BARRIER = 1e-2  # of the objective's curvature: the barrier of an active bound has more
_FIRM_BARRIER = 1e3  # the same, beyond any logarithm of a float


class Restoration(NamedTuple):
    active: Array
    weight: Array  # of the squared violation
    theta: Array  # where it began, or zero if it must go on to a feasible point
    first_violation: Array  # the largest there, scaled
    mu: Array  # to go on with afterwards
    perturb: Array  # whether the next step is to be a random one
    least: Array  # the residual at which it last came to rest


class Tests(NamedTuple):
    """The record of the candidates for a solution."""

    least_error: Array
    last_error: Array
    failed: Array  # those that were no better than the one before, since the best
    stationary: Array  # whether the last iteration's met the first-order conditions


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
    resting: Array  # whether it was so short, if only through the inertia correction
    throttled: Array  # whether that correction or rounding limited it, more than curvature did
    crawls: Array  # steps in a row that have removed next to none of the residual
    radius: Array  # in scales: beyond it the unknowns may step only from a feasible point
    milestone: Milestone
    tests: Tests
    missed: Array
    flat: Array  # the free unknowns that show no slope or curvature, and that no active constraint holds

    @classmethod
    def at(cls, box: Box, constraints: Array, multipliers: Array) -> "InteriorState":
        zero = jnp.zeros((), box.lower.dtype)
        infinity = zero + np.inf
        return cls(
            constraints=constraints,
            slacks=constraints,
            multipliers=multipliers,
            bound_multipliers=jnp.zeros_like(jnp.stack(box)),
            mu=zero,
            scaling=Scaling(jnp.ones_like(box.lower), zero),
            filter=Filter.empty(zero),
            restoration=Restoration(
                active=np.False_,
                weight=zero,
                theta=zero,
                first_violation=zero,
                mu=zero,
                perturb=np.False_,
                least=infinity,
            ),
            shift=zero,
            solved=np.False_,
            resting=np.False_,
            throttled=np.False_,
            crawls=np.int32(0),
            radius=zero + divergence.NEIGHBOURHOOD,
            milestone=Milestone.none(box.lower),
            tests=Tests(least_error=infinity, last_error=infinity, failed=np.int32(0), stationary=np.False_),
            missed=np.False_,
            flat=jnp.zeros(len(box.lower) - len(constraints), bool),
        )


def active_bounds(box: Box, here: Trial, state: InteriorState) -> Array:
    """The bounds that are nearer than their multipliers are large."""
    scales, cost = state.scaling
    return box.present & (state.bound_multipliers * scales / cost >= box.distances(here.primal) / scales)


class Iteration:
    """One trip of the loop, as it is traced. Its methods are called in order."""

    def __init__(self, objective: Objective, current: SolverState) -> None:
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

    def _flat_unknowns(self) -> Array:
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
        # A step right up to a bound would leave a logarithm there a hundred iterations to recover from.
        self.fraction = jnp.clip(1 - mu, _TAU_MIN, 1 - self.objective.eps**0.5)

    def _excess(self, trial: Trial) -> Array:
        """Each constraint's scaled residual beyond its rounding."""
        excess = lax.abs(trial.constraints - trial.slacks) - self.rounding.constraints / ROUNDINGS
        return jnp.maximum(excess, 0) / self.state.scaling.scales[self.size :]

    def _merit(self, trial: Trial, mu: Array, restoring: Array) -> Merit:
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
        least_curvature = slope / jnp.maximum(self._extent(self.here), 1)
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
            )

        suspect = (state.tests.stationary | state.resting) & (self.shift > 0)
        self.ray = when(suspect | state.throttled, flattest, Ray.none(self.system))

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

        def direction(residual: Array) -> Direction:
            step, dual = newton_system.solve(self.system, self.factorised, self.barrier_gradient, residual)
            step = jnp.where(perturb, jnp.where(box.free, random, 0), step)
            step = jnp.where(on_ray, self.ray.step, step)
            return Direction(jnp.where(self.starting, 0, step), jnp.where(on_ray, 0, dual))

        def evaluate(step: Array) -> Trial:
            moved = computed_once(box.inside(primal + step))
            point = self.objective.replace(mends=False).evaluate(moved[:size])
            constraints = self.objective.constraints(point.u)
            # The slack reset of Byrd, Hribar and Nocedal (1999) lowers both the residual and the barrier.
            limits = self.limits.part(slice(size, None))
            roomier = limits.free & (limits.distances(constraints) >= limits.distances(moved[size:])).all(0)
            slacks = jnp.where(roomier, constraints, moved[size:])
            return Trial(
                point, constraints, jnp.where(self.restoring, jnp.clip(constraints, *limits), slacks)
            )

        def merit(trial: Trial) -> Merit:
            usual = self._merit(trial, state.mu, self.restoring)
            return select(on_ray, self._ray_merit(trial, usual), usual)

        line = Line(
            direction=direction,
            longest=lambda step: box.longest_step(primal, step, self.fraction),
            evaluate=evaluate,
            merit=merit,
            trusted=lambda step: (self._is_negligible(step) & ~on_ray) | perturb | self.starting,
            gradient=self.descent,
            residual=jnp.where(self.regular, state.constraints - state.slacks, 0),
        )
        search = filter_search.search(line, self.here, state.filter.emptied(self.restoring | on_ray))
        # The search forgives a rise within rounding, but a ray must prove itself.
        proved = ~on_ray | (search.reduction * cost > self.rounding.value)
        return search._replace(accepted=search.accepted & proved)

    def _extent(self, trial: Trial) -> Array:
        """The largest unknown, in scales."""
        return inf_norm(trial.point.u / self.state.scaling.scales[: self.size])

    def _is_short(self, step: Array) -> Array:
        """Whether the next Newton step should be within the tolerance."""
        floor = _COARSE * jnp.maximum(self._extent(self.here), self.objective.eps**0.5)
        sizes = lax.max(lax.abs(self.point.u), floor * self.state.scaling.scales[: self.size])
        return relative(step[: self.size], sizes) <= lax.sqrt(tolerance(self.objective))

    def _is_negligible(self, step: Array) -> Array:
        """Whether rounding or noise would decide the merit. Far from zero, even a bold step is short."""
        state, multipliers = self.state, lax.abs(self.state.multipliers)
        change = lax.abs(dot(self.descent, step)) * state.scaling.cost
        residual = (multipliers * lax.abs(state.constraints - state.slacks)).sum()
        noise = ROUNDINGS * self.rounding.value + tolerance(self.objective) * lax.abs(self.point.value)
        restoration_noise = (multipliers * self.rounding.constraints).sum() / ROUNDINGS
        hidden = jnp.where(self.restoring, change <= restoration_noise, change + residual <= noise)
        return self._is_short(step) & hidden

    def conclude(self, search: Search) -> SolverState:
        """Take the step, test the result, and enter or leave restoration."""
        objective, old, here = self.objective, self.state, self.here
        newton = self.regular & ~self.ray.useful
        # Far out, rounding would hide a contradiction between the constraints. So that is settled first.
        was_feasible = excess_over(violations(self.limits, here.constraints), self.rounding.constraints) <= 1
        premature = self.regular & search.accepted & ~was_feasible & (self._extent(search.trial) > old.radius)
        moved = search.accepted & ~self.starting & ~premature
        trial = select(moved, search.trial, here)
        state = self._stepped(search, trial, moved)
        rounding = Rounding.at(objective, self.system, trial, state.multipliers)
        violation = excess_over(violations(self.limits, trial.constraints), rounding.constraints)
        state = self._with_progress(state, search, trial, violation)
        radius = jnp.maximum(divergence.vast(objective.dtype), divergence.NEIGHBOURHOOD * self._extent(here))
        state = state._replace(radius=jnp.where(premature | was_feasible, radius, old.radius))

        short = self._is_short(search.newton.primal)
        stuck = newton & ~search.accepted & ~short
        still = self._is_negligible(trial.primal - here.primal) | ~moved
        tested = self.regular & ~premature & (still | (short & newton)) & (objective.reltol > 0)
        tests, found, evidence = when(
            tested,
            lambda x: self._test(state, x[1], rounding, still, stuck),
            (state.tests, Candidate.unpolished(trial, state.multipliers), (np.False_, violation)),
        )
        stretch = self._stretch(state, trial, rounding)
        stationary, polished_violation = evidence[0] & ~stretch.hidden, evidence[1]
        state = state._replace(tests=tests._replace(stationary=stationary))
        ray_is_left = state.throttled & (violation <= 1)
        exhausted = self.regular & ~stationary & ((stuck & ~ray_is_left) | (tests.failed >= _STALLED))

        fully = premature | (state.crawls >= _MOST_CRAWLS)
        # A violation that the test has put down to noise calls for no restoration.
        violated = (violation > 1) & (polished_violation > 1)
        entering = self.regular & ~stationary & violated & (fully | exhausted)
        state, least_violation, jammed = when(
            entering | self.restoring,
            lambda x: self._restore(x[0], trial, search, violation <= 1, fully),
            (state, np.False_, np.False_),
        )
        state = state._replace(milestone=select(violation <= 1, stretch.end, old.milestone))
        optimality = self._optimality(state, trial)
        within_abstol = self.regular & (optimality < objective.abstol)
        searched = old.tests.stationary & ~(self.ray.useful & moved)
        code = decide(
            Evidence(
                converged=stationary | within_abstol,
                exhausted=jammed | (exhausted & ~entering & (objective.reltol > 0)),
                violation=jnp.where(stationary, polished_violation, violation),
                least_violation=least_violation,
                diverged=stretch.diverged(exhausted),
                # Wrong inertia counts as such until a ray from a stationary point has found no way down.
                negative_curvature=(self.shift > 0) & ~searched & ~within_abstol,
            )
        )
        final = state._replace(
            constraints=found.trial.constraints, slacks=found.trial.slacks, multipliers=found.multipliers
        )
        return select(
            stationary & (code == ReturnCode.Success),
            SolverState(found.trial.point, inf_norm(found.gradient), code, final, phase=IDLE),
            SolverState(trial.point, optimality, code, state, phase=IDLE),
        )

    def _stepped(self, search: Search, trial: Trial, moved: Array) -> InteriorState:
        """The state at `trial`, which is where it was unless the step has `moved` it."""
        old, here = self.state, self.here
        scales, cost = old.scaling
        duals = self.box.stepped_multipliers(
            old.bound_multipliers, here.primal, search.used.primal, trial.primal, old.mu * cost, self.fraction
        )
        multipliers = old.multipliers + jnp.where(moved, search.length * search.used.dual, 0)
        fitted = largest_entry(search.newton.dual * scales[self.size :]) <= _LAMBDA_MAX * cost
        merit = self._merit(here, old.mu, np.False_)
        filter = old.filter.augmented(merit, self.regular & ~(moved & search.armijo))
        # The residual that a step leaves grows with the unknowns.
        reference = lax.max(filter.reference, self._extent(trial) / divergence.NEIGHBOURHOOD)

        # Beyond a saddle other bounds may be active, and only a barrier in proportion to the gain finds them.
        leapt = self.ray.useful & moved
        gain = (here.point.value - trial.point.value) / cost / (_KAPPA_EPSILON * len(scales))
        return old._replace(
            constraints=trial.constraints,
            slacks=trial.slacks,
            multipliers=jnp.where(self.starting & fitted, search.newton.dual, multipliers),
            bound_multipliers=jnp.where(moved, duals, old.bound_multipliers),
            mu=jnp.where(leapt & self.ray.concave & ~old.throttled, lax.max(old.mu, gain), old.mu),
            filter=filter._replace(reference=reference).emptied(leapt),
            tests=old.tests._replace(least_error=jnp.where(leapt, np.inf, old.tests.least_error)),
        )

    def _with_progress(
        self, state: InteriorState, search: Search, trial: Trial, violation: Array
    ) -> InteriorState:
        """Record what a Newton step has achieved, and what has held it back."""
        old, size, step = self.state, self.size, search.newton.primal
        newton = self.regular & ~self.ray.useful
        residual = old.constraints - old.slacks
        short, whole = self._is_short(step), search.length > _TAU_MIN
        negligible = self._is_negligible(step)
        centred = (lax.abs(dot(self.descent, step)) <= old.mu) | negligible
        resting = newton & short & ((whole & centred) | ~search.accepted)

        damped = whole & self._is_damped(search.newton) & ((self.shift > 0) | ~negligible)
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

    def _is_damped(self, newton: Direction) -> Array:
        """Whether the shift or the factor's rounding accounts for most of the curvature along a step."""
        step, move = newton.primal, newton.primal[: self.size]
        residual = jnp.where(self.regular, self.state.constraints - self.state.slacks, 0)
        assumed = (newton.dual * residual).sum() - dot(self.barrier_gradient, step)
        actual = dot(move, self.hessian.dot(move)) + dot(step, self.system.curvature * step)
        actual += (self.system.relaxed * newton.dual**2).sum()
        return (assumed > 0) & (actual < assumed / 2)

    def _test(
        self, state: InteriorState, start: Candidate, rounding: Rounding, still: Array, stuck: Array
    ) -> tuple[Tests, Candidate, tuple[Array, Array]]:
        """Also returns whether the candidate meets the first-order conditions, and its violation."""
        trial, old = start.trial, state.tests
        # Where the objective curves far more than the barrier, as a logarithm does, no bound holds it.
        change = jnp.pad(self.hessian.diagonal(), (0, len(state.slacks))) * self.box.distances(
            self.here.primal
        )
        held = state.bound_multipliers >= _LEAST_BARRIER * lax.abs(change)
        active = active_bounds(self.box, trial, state) & held
        examination = Examination(
            objective=self.objective,
            system=self.system,
            factorised=self.factorised,
            origin=self.here,
            origin_multipliers=self.state.multipliers,
            iterate=trial,
            active=active,
            firmly_held=~(active & (state.bound_multipliers < _FIRM_BARRIER * change)).any(),
            rounding=rounding,
        )
        found = examination.polished(start)
        failed = old.failed + (still & ~(found.error < old.last_error))
        tests = old._replace(
            least_error=jnp.fmin(found.error, old.least_error),
            last_error=found.error,
            failed=jnp.where(found.error < old.least_error, 0, failed),
        )
        evidence = examination.evidence(found, stuck | (tests.failed >= _NOISE_FLOOR))
        return tests, found, (decide(evidence) == ReturnCode.Success, evidence.violation)

    def _stretch(self, state: InteriorState, trial: Trial, rounding: Rounding) -> Stretch:
        return divergence.stretch(
            old=state.milestone,
            new=Milestone(trial.primal, trial.point.value),
            box=self.limits,
            scales=state.scaling.scales,
            gradient=trial.point.grad + self.jacobian.tdot(state.multipliers),
            rounding=rounding.gradient,
        )

    def _optimality(self, state: InteriorState, trial: Trial) -> Array:
        """Inside the bounds: the Lagrangian's gradient less their multipliers, or the complementarity."""
        box, multipliers = self.box, jnp.where(state.restoration.active, 0, state.multipliers)
        gradient = trial.point.grad + self.objective.pullback(trial.point.u, multipliers)
        dual = jnp.concatenate([gradient, -multipliers]) - box.net(state.bound_multipliers)
        products = state.bound_multipliers * box.distances(trial.primal)
        return inf_norm((jnp.where(box.free & lax.is_finite(dual), dual, 0), products))

    def _restore(
        self, state: InteriorState, trial: Trial, search: Search, feasible: Array, fully: Array
    ) -> tuple[InteriorState, Array, Array]:
        """Begin restoration, go on with it, or return from it (section 3.3).

        Also returns whether the violation is least here, and whether there is no way forward.
        """
        old, entering = state.restoration, ~self.restoring
        cost, scales = state.scaling.cost, state.scaling.scales[self.size :]
        residual = violations(self.limits, trial.constraints) / scales
        largest = largest_entry(residual)
        begun = old._replace(
            weight=_RHO * lax.max(state.mu, largest) / largest**2,
            theta=jnp.where(fully, 0, self._merit(trial, state.mu, np.False_).theta),
            first_violation=largest,
            mu=state.mu,
        )
        restoration = select(entering, begun, old)

        limits = self.limits.part(slice(self.size, None))
        room = lax.min(lax.max(largest, restoration.first_violation) * scales, limits.upper - limits.lower)
        inside = trial._replace(slacks=limits.inside(trial.constraints, _KAPPA_PUSH * room))
        reached = self._merit(inside, restoration.mu, np.False_)
        improved = (reached.theta < _KAPPA_RESTO * restoration.theta) & state.filter.accepts(reached)
        leaving = (improved | feasible) & ~entering

        # The violation is least once the Newton step predicts no gain and the barrier is negligible.
        value = restoration.weight * (residual**2).sum() / 2
        rounding = jnp.where(residual != 0, self.rounding.constraints / ROUNDINGS / scales, 0)
        negligible = tolerance(self.objective) * value + restoration.weight * (rounding**2).sum()
        solved = (-dot(self.descent, search.newton.primal) <= negligible) & ~old.perturb
        opposed = self._forces_cancel()
        solved &= opposed | ~self._is_damped(search.newton)
        rested = solved & (state.mu <= self.objective.eps * value) & ~entering & ~leaving
        perturb = rested & (reached.theta < _KAPPA_RESTO * old.least)
        over = ~(entering | leaving | perturb | old.perturb)
        # A large inertia correction makes the gain small anywhere.
        undamped = (self.shift <= value) | opposed

        afresh = entering | perturb
        mu = jnp.where(leaving, restoration.mu, jnp.where(afresh, lax.max(restoration.mu, largest), state.mu))
        central = jnp.where(leaving | ~self.is_slack, self.limits.central(inside.primal, mu * cost), 0)
        forces = restoration.weight * cost * residual / scales
        state = state._replace(
            slacks=jnp.where(leaving, inside.slacks, jnp.clip(trial.constraints, *limits)),
            multipliers=jnp.where(leaving, -self.box.net(central)[self.size :], forces),
            bound_multipliers=jnp.where(afresh | leaving, central, state.bound_multipliers),
            mu=mu,
            shift=jnp.where(entering | leaving, 0, state.shift),
            filter=state.filter.emptied(leaving & feasible),
            restoration=restoration._replace(
                active=~leaving, perturb=perturb, least=jnp.where(perturb, reached.theta, old.least)
            ),
            solved=solved & ~afresh & ~leaving,
            resting=np.False_,
            throttled=np.False_,
        )
        return state, over & rested & undamped, over & (rested | ~(search.accepted | solved))

    def _forces_cancel(self) -> Array:
        """In restoration: whether the violated constraints pull against each other on every unknown."""
        multipliers, magnitudes = lax.abs(self.state.multipliers), self.jacobian.map(jnp.abs)
        rounding = lax.min(self.rounding.constraints / self.system.relaxed, _COARSE * multipliers)
        allowed = magnitudes.tdot(lax.sqrt(tolerance(self.objective)) * multipliers + rounding)
        return relative(self.descent[: self.size] * self.state.scaling.cost, allowed) <= 1


def _finite(matrix: Matrix) -> Matrix:
    """A derivative that does not exist counts as zero, so that a step leaves that point."""
    return matrix.map(lambda x: jnp.where(lax.is_finite(x), x, 0))
