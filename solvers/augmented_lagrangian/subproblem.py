"""The augmented Lagrangian of Powell, Hestenes and Rockafellar, scaled, as an objective for another solver.

Birgin and Martínez divide each function by the norm of its gradient. Here the gradient is by the scaled
unknowns, so that the method works in any units. Its norm is estimated from a few random perturbations, so
that no Jacobian is formed.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import Leaves, PyTree, int32
from optcompile.base.hashing import jitter
from optcompile.base.hints import by_bits
from optcompile.base.trees import anywhere, each, inf_norm
from optcompile.core import Objective, Point
from optcompile.problem.tracing import Evaluation
from optcompile.solvers.constraints import Box, violations

FUNCTIONS = frozenset({"value", "gradient", "hvp"})  # that a subproblem can give its solver

_PROBES = 4  # in fewer, the terms of some row of a large Jacobian cancel each time
_STIFF = 1e-2  # of its scale: a Newton step that shows an unknown to be in smaller units
_ROUNDINGS = 64  # in a constraint: the inner solver may stop some units in the last place short
_LEAST_EFFECT = 1e-8  # of the largest effect on the objective: a smaller one counts as this


class Sample(NamedTuple):
    """The problem at a point. The Lagrangian is `f + multipliers @ constraints`."""

    point: Point
    constraints: Array
    multipliers: Array
    gradient: PyTree = None  # the Lagrangian's, or None without derivatives
    forces: PyTree = None  # the constraints' part of it, `J' @ multipliers`

    @classmethod
    def of(cls, objective: Objective, point: Point, constraints: Array, multipliers: Array) -> "Sample":
        if point.grad is None:
            return cls(point, constraints, multipliers)
        forces = objective.encode_gradient(objective.call("pullback", point.u, multipliers))
        return cls(point, constraints, multipliers, gradient=point.grad + forces, forces=forces)

    def optimality(self, objective: Objective) -> Array:
        """The largest component of the Lagrangian's projected gradient."""
        return objective.optimality(self.point._replace(grad=self.gradient))


class Scaling(NamedTuple):
    unknowns: Array  # powers of two, so that dividing by them rounds nothing
    objective: Array  # this and the next: the change when the unknowns change by their scales
    constraints: Array
    curvature: Array  # the same change in each entry of the Lagrangian's gradient

    @classmethod
    def blank(cls, sample: Sample) -> "Scaling":
        ones = jnp.ones_like(sample.point.u)
        rows = jnp.ones_like(sample.constraints)
        return cls(unknowns=ones, objective=ones.dtype.type(1), constraints=rows, curvature=ones)


class Subproblem(NamedTuple):
    """Minimise `f + sum(r * (multipliers + penalty * r / 2))` within the bounds, with all of it scaled.

    `r` is the constraints' `residual`. The sum is divided by the penalty, so that its curvature is about one.
    """

    multipliers: Array  # in the problem's own units
    penalty: Array
    scaling: Scaling
    offset: Array  # the terms that the value sums; without them a solver would underrate its rounding
    restoring: Array  # whether the objective and the multipliers are left out, to minimise the violation

    def starting_from(self, start: Sample, scaling: Scaling, multipliers: Array) -> "Subproblem":
        grad = start.point.grad
        slope = 1.0 if grad is None else inf_norm(grad * scaling.unknowns) / scaling.objective
        terms = jnp.minimum(slope, 1) + inf_norm(multipliers * scaling.constraints) / scaling.objective
        offset = jnp.where(start.point.value < 0, -terms, terms)
        return self._replace(multipliers=multipliers, scaling=scaling, offset=offset)

    def residual(self, objective: Objective, constraints: Array) -> Array:
        """The scaled violation or, within the bounds, the lesser of the slack and the multiplier's shift."""
        from_upper, from_lower = self._from_bounds(objective, constraints)
        return lax.min(lax.max(-self._shifts, from_upper), from_lower)

    def units(self, objective: Objective) -> Array:
        """Of the unknowns. A direct search is invariant already, and its options are in the user's units."""
        return self.scaling.unknowns if objective.differentiable else jnp.ones_like(self.scaling.unknowns)

    def objective(self, objective: Objective) -> Objective:
        """What the inner solver sees, as a function of `u / units`. The `aux` of its points is a `Sample`."""
        coordinates = objective.coordinates
        units = self.units(objective)
        weight = 1 / self.scaling.objective

        def scaled(gradient: Array) -> Leaves:
            return coordinates.decode(gradient * weight * units / self.penalty)

        def evaluate(x: Leaves, *_: object) -> tuple[Evaluation, Leaves | None]:
            point = objective.uncounted(coordinates.encode(x) * units)
            constraints = objective.constraints(point.u)
            sample = Sample.of(objective, point, constraints, self._next_multipliers(objective, constraints))
            residual = self.residual(objective, constraints)
            value = jnp.where(self.restoring, 0, (point.value * weight + self.offset) / self.penalty)
            value += (residual * (self._shifts + residual / 2)).sum()
            evaluation = Evaluation(value, point.state, sample)
            if point.grad is None:
                return evaluation, None
            return evaluation, scaled(lax.select(self.restoring, sample.forces, sample.gradient))

        def hvp(x: Leaves, data: object, state: object, v: Leaves, box: object) -> Leaves:
            u = coordinates.encode(x) * units
            direction = coordinates.encode(v) * units
            product = jnp.where(self.restoring, 0, objective.uncounted_hvp(u, direction))
            return scaled(product + self._constraint_hvp(objective, u, direction))

        return objective.replace(
            functions={"value": lambda *args: evaluate(*args)[0], "gradient": evaluate, "hvp": hvp},
            lower=objective.lower / units if objective.bounded else None,
            upper=objective.upper / units if objective.bounded else None,
            constraint_bounds=None,
        )

    @property
    def _shifts(self) -> Array:
        """Of the scaled constraints: `multipliers / penalty`."""
        shifts = self.multipliers / self.scaling.objective * self.scaling.constraints / self.penalty
        return jnp.where(self.restoring, 0, shifts)

    @property
    def _rates(self) -> Array:
        """The change in each multiplier for a residual of one."""
        return self.penalty * self.scaling.objective / self.scaling.constraints

    def _from_bounds(self, objective: Objective, constraints: Array) -> tuple[Array, Array]:
        lower, upper = Box.of_constraints(objective)
        scales = self.scaling.constraints
        return (constraints - upper) / scales, (constraints - lower) / scales

    def _next_multipliers(self, objective: Objective, constraints: Array) -> Array:
        """The first-order estimate. That of an inactive constraint is exactly zero."""
        from_upper, from_lower = self._from_bounds(objective, constraints)
        shifts = self._shifts
        return (jnp.maximum(shifts + from_upper, 0) + jnp.minimum(shifts + from_lower, 0)) * self._rates

    def _constraint_hvp(self, objective: Objective, u: Array, direction: Array) -> Array:
        """The constraints' part of a Hessian product, by a difference that keeps the active set."""
        length = inf_norm(direction / lax.max(self.scaling.unknowns, lax.abs(u)))
        step = objective.eps**0.5 / jnp.where(length > 0, length, 1)
        there = objective.project(u + step * direction)
        constraints = objective.constraints(u)
        multipliers = self._next_multipliers(objective, constraints)
        active = (multipliers != 0) | jnp.equal(*Box.of_constraints(objective))
        change = (objective.constraints(there) - constraints) / self.scaling.constraints * self._rates
        moved = multipliers + jnp.where(active, change, 0)
        return (objective.pullback(there, moved) - objective.pullback(u, multipliers)) / step


# Measuring the scales


class _Sensitivity(NamedTuple):
    """The largest change when the unknowns are perturbed, for a perturbation as long as their scales."""

    objective: Array  # that of its gradient, if there is one
    constraints: Array
    gradient: Array  # the Lagrangian's


class _Measurement(NamedTuple):
    scales: Array  # of the unknowns
    sensitivity: _Sensitivity
    column_norms: Array


def scaling_at(objective: Objective, sample: Sample, sizes: Array) -> Scaling:
    """The scaling at a point whose unknowns have these sizes."""
    if objective.differentiable:
        scales, sensitivity, column_norms = _unknown_scales(objective, sample, sizes)
        effects = _effects(sample, sensitivity, scales)
        if objective.bounded:
            effects = jnp.where(objective.lower < objective.upper, effects, 0)
        typical = _typical_effect(effects, column_norms * scales)
        curvature = lax.max(sensitivity.objective, sensitivity.gradient)
    else:
        scales = jnp.where(sizes > 0, sizes, _positive(inf_norm(sizes)))
        sensitivity = _sensitivity(objective, sample, scales)
        typical = _positive(sensitivity.objective)
        curvature = scales

    # Along a chain of constraints, the terms with multipliers far outweigh the objective, and so must the
    # penalty. The upper limit keeps the two from feeding each other on an infeasible problem.
    rows = _constraint_scales(objective, sample, sensitivity)
    of_lagrangian = jnp.clip(inf_norm(sample.multipliers * rows), typical, typical / objective.eps**0.5)
    return Scaling(unknowns=scales, objective=of_lagrangian, constraints=rows, curvature=curvature)


def _unknown_scales(objective: Objective, sample: Sample, sizes: Array) -> _Measurement:
    """An unknown's scale is its size, unless it would then count for little, as one near zero does.

    The first round then raises the scale, at most to the largest size, until the unknown has its share in the
    Lagrangian. The second may lower that of an unknown which is zero. The last only measures.
    """
    largest = _positive(inf_norm(sizes))
    slopes = lax.abs(sample.point.grad)

    def measured(index: Array, old: _Measurement) -> _Measurement:
        sensitivity = _sensitivity(objective, sample, old.scales)
        terms = (_effects(sample, sensitivity, old.scales), sample.multipliers * sensitivity.constraints)
        strongest = _positive(inf_norm(terms), np.nan)
        column_norms = _column_norms(objective, sample, sensitivity, strongest)
        curvature = lax.max(sensitivity.objective, sensitivity.gradient) / _positive(sizes, np.inf)
        influence = slopes / strongest + lax.sqrt(curvature / strongest)
        raised = jnp.clip(1 / jnp.fmax(influence, column_norms), sizes, largest)
        # With no size to go by, an unknown that is far stiffer than its slope gets its Newton step.
        newton = old.scales * slopes / sensitivity.objective
        stiff = (sizes == 0) & (newton > 0) & (newton < _STIFF * old.scales)
        scales = jnp.where(index == 0, raised, jnp.where(stiff & (index == 1), newton, old.scales))
        return _Measurement(scales=_power_of_two(scales), sensitivity=sensitivity, column_norms=column_norms)

    zeros = jnp.zeros_like(sizes)
    blank = _Sensitivity(objective=zeros, constraints=jnp.zeros_like(sample.constraints), gradient=zeros)
    rounds = int32(2) + anywhere(sizes == 0)
    return lax.fori_loop(int32(0), rounds, measured, _Measurement(sizes, blank, zeros))


def _sensitivity(objective: Objective, sample: Sample, scales: Array) -> _Sensitivity:
    def observed(at: Sample) -> _Sensitivity:
        of_objective = at.point.grad if objective.differentiable else at.point.value
        return _Sensitivity(objective=of_objective, constraints=at.constraints, gradient=at.gradient)

    def probe(draw: Array, old: _Sensitivity) -> _Sensitivity:
        point = objective.evaluate(perturbed(objective, sample.point.u, scales, draw))
        there = observed(Sample.of(objective, point, objective.constraints(point.u), sample.multipliers))
        return each(lambda x, a, b: _larger(x, (a - b) / relative_step(objective)), old, there, here)

    here = observed(sample)
    return lax.fori_loop(int32(0), int32(_PROBES), probe, each(jnp.zeros_like, here))


def _constraint_scales(objective: Objective, sample: Sample, sensitivity: _Sensitivity) -> Array:
    """Each constraint's sensitivity, widened by its distance from the nearer bound."""
    lower, upper = Box.of_constraints(objective)
    distance = lax.min(lax.abs(sample.constraints - lower), lax.abs(sample.constraints - upper))
    widened = sensitivity.constraints + distance
    # With this mean, a violated constraint pulls as hard as the objective, however far away its bound is.
    mean = lax.sqrt(sensitivity.constraints) * lax.sqrt(widened)
    violated = (violations(objective, sample.constraints) != 0) & (sensitivity.constraints > 0)
    return _positive(jnp.where(violated, mean, widened))


def _column_norms(objective: Objective, sample: Sample, sensitivity: _Sensitivity, strongest: Array) -> Array:
    """Those of the Jacobian, with each row weighted by its multiplier or, lacking one, over its sensitivity.

    By the multipliers, a row whose unknowns are all near zero does not hold their scales down.
    """
    weights = lax.abs(sample.multipliers) / strongest
    weights = jnp.where(weights > 0, weights, 1 / _positive(sensitivity.constraints, np.inf))

    def probe(draw: Array, old: Array) -> Array:
        return _larger(old, objective.pullback(sample.point.u, jitter(weights, draw) * weights))

    return lax.fori_loop(int32(_PROBES), int32(2 * _PROBES), probe, jnp.zeros_like(sample.point.u))


def _effects(sample: Sample, sensitivity: _Sensitivity, scales: Array) -> Array:
    """The change in the objective when one unknown changes by its scale."""
    return (lax.abs(sample.point.grad) + sensitivity.objective) * scales


def _typical_effect(effects: Array, column_norms: Array) -> Array:
    """The geometric mean over the unknowns on which the constraints act, however steep `f` is in others."""
    strongest = _positive(inf_norm(effects))
    weights = jnp.where(effects > 0, column_norms, 0)
    logarithms = lax.log(jnp.maximum(effects / strongest, _LEAST_EFFECT))
    return strongest * _positive(lax.exp((weights * logarithms).sum() / weights.sum()))


def constraint_noise(objective: Objective, sample: Sample, scaling: Scaling) -> Array:
    """The violation of each constraint that rounding or noise explains.

    Both are measured over a step that is too short to feel any curvature, even far from zero.
    """
    if not objective.differentiable:
        return objective.eps**0.5 * scaling.constraints  # a direct search locates a minimum no better
    u = sample.point.u
    length = objective.eps**0.75

    def probe(draw: Array, old: tuple[Array, Array]) -> tuple[Array, Array]:
        slopes, noise = old
        step = (perturbed(objective, u, scaling.unknowns, draw) - u) * length / relative_step(objective)
        points = jnp.stack([objective.project(u + step), objective.project(u + 2 * step)])
        near, far = lax.map(objective.constraints, points) - sample.constraints
        return _larger(slopes, near / length), _larger(noise, far - 2 * near)

    zeros = jnp.zeros_like(sample.constraints)
    slopes, noise = lax.fori_loop(int32(0), int32(_PROBES), probe, (zeros, zeros))
    rounding = _ROUNDINGS * objective.eps * (slopes + lax.abs(sample.constraints))
    return rounding + lax.min(2 * noise, objective.eps**0.5 * scaling.constraints)


def perturbed(objective: Objective, u: Array, scales: Array, draw: Array) -> Array:
    """A point within the bounds, about one `relative_step` away in every unknown."""
    step = relative_step(objective) * scales * jitter(u, draw)
    return objective.project(jnp.where(objective.project(u + step) == u + step, u + step, u - step))


def relative_step(objective: Objective) -> float:
    return objective.eps ** (1 / 3)  # a difference over this is neither rounding nor far from local


def _larger(norm: Array, x: Array) -> Array:
    return jnp.where(lax.is_finite(x), lax.max(norm, lax.abs(x)), norm)


def _positive(x: Array, otherwise: float = 1) -> Array:
    return jnp.where((x > 0) & lax.is_finite(x), x, otherwise)


def _power_of_two(x: Array) -> Array:
    """The greatest that does not exceed `x`: its bits without the fraction."""

    def truncated(x: Array) -> Array:
        info = np.finfo(x.dtype)
        bits = lax.bitcast_convert_type(lax.max(x, info.tiny), np.dtype(f"int{info.bits}"))
        return lax.bitcast_convert_type(bits >> info.nmant << info.nmant, x.dtype)

    def through_float32(x: Array) -> Array:
        return truncated(x.astype(np.float32)).astype(x.dtype)

    return by_bits(truncated, x, on_tpu=through_float32, wide=x.dtype.itemsize == 8)
