"""Scale the unknowns, the objective and each constraint, so that `AugmentedLagrangian` works in any units.

Birgin and Martínez divide each function by the norm of its gradient. Here the gradient is by the scaled
unknowns, and its norm is estimated from a few random perturbations, so that no Jacobian is formed.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.hashing import jitter
from optcompile.base.hints import by_bits
from optcompile.base.trees import anywhere, each, inf_norm
from optcompile.core import Objective, Point

_PROBES = 4  # in fewer, the terms of some row of a large Jacobian cancel each time
_STIFF = 1e-2  # of its scale: a Newton step that shows an unknown to be in smaller units
_ROUNDINGS = 64  # in a constraint: the inner solver may stop some units in the last place short
_FAINTEST = 1e-8  # of the largest effect on the objective: a smaller one counts as this


class Sample(NamedTuple):
    """The problem at a point. The Lagrangian is `f + multipliers @ constraints`."""

    point: Point
    constraints: AnyArray
    multipliers: AnyArray
    gradient: AnyArray  # the Lagrangian's, or None without derivatives
    forces: AnyArray  # the constraints' part of it

    @classmethod
    def of(cls, objective: Objective, point: Point, constraints: AnyArray, multipliers: AnyArray) -> "Sample":
        if point.grad is None:
            return cls(point, constraints, multipliers, None, None)
        forces = objective.encode_gradient(objective.call("pullback", point.u, multipliers))
        return cls(point, constraints, multipliers, point.grad + forces, forces)

    def optimality(self, objective: Objective) -> AnyArray:
        """The largest component of the Lagrangian's projected gradient."""
        return objective.optimality(self.point._replace(grad=self.gradient))


class Scaling(NamedTuple):
    unknowns: AnyArray  # powers of two, so that dividing by them rounds nothing
    objective: AnyArray  # this and the next: the change when the unknowns change by their scales
    constraints: AnyArray
    curvature: AnyArray  # the same change in each entry of the Lagrangian's gradient

    @classmethod
    def blank(cls, sample: Sample) -> "Scaling":
        ones = jnp.ones_like(sample.point.u)
        return cls(ones, ones.dtype.type(1), jnp.ones_like(sample.constraints), ones)


class _Response(NamedTuple):
    """To a perturbation of the unknowns, per unit of its length."""

    objective: AnyArray  # that of its gradient, if there is one
    constraints: AnyArray
    gradient: AnyArray  # the Lagrangian's


def constraint_bounds(objective: Objective) -> tuple[AnyArray, AnyArray]:
    assert objective.constraint_bounds is not None
    return objective.constraint_bounds


def violations(objective: Objective, sample: Sample) -> AnyArray:
    """How far each constraint is above its upper bound or, if negative, below its lower one."""
    return sample.constraints - jnp.clip(sample.constraints, *constraint_bounds(objective))


def perturbed(objective: Objective, u: AnyArray, scales: AnyArray, draw: AnyArray) -> AnyArray:
    """A point within the bounds, about one relative step away in every unknown."""
    step = _relative_step(objective) * scales * jitter(u, draw)
    return objective.project(jnp.where(objective.project(u + step) == u + step, u + step, u - step))


def scaling_at(objective: Objective, sample: Sample, size: AnyArray) -> Scaling:
    """The scaling at a point whose unknowns have these sizes.

    An unknown's scale is its size, unless it would then count for little, as one near zero does. The scale
    is then raised, at most to the largest size, until it has its share in the Lagrangian.
    """
    largest = _positive(inf_norm(size))
    if not objective.differentiable:
        scales = jnp.where(size > 0, size, largest)
        found = _response(objective, sample, scales)
        rows = _constraint_scales(objective, sample, found)
        typical = _lagrangian_scale(objective, sample, _positive(found.objective), rows)
        return Scaling(scales, typical, rows, scales)

    def measure(
        count: AnyArray, old: tuple[AnyArray, _Response, AnyArray]
    ) -> tuple[AnyArray, _Response, AnyArray]:
        found = _response(objective, sample, old[0])
        terms = _effects(sample, found, old[0]), sample.multipliers * found.constraints
        strongest = _positive(inf_norm(terms), np.nan)
        columns = _column_norms(objective, sample, found, strongest)
        curvature = lax.max(found.objective, found.gradient) / _positive(size, np.inf)
        influence = lax.abs(sample.point.grad) / strongest + lax.sqrt(curvature / strongest)
        raised = jnp.clip(1 / jnp.fmax(influence, columns), size, largest)
        # With no size to go by, an unknown that is far stiffer than its slope gets its Newton step.
        newton = old[0] * lax.abs(sample.point.grad) / found.objective
        stiff = (size == 0) & (newton > 0) & (newton < _STIFF * old[0])
        scales = jnp.where(count == 0, raised, jnp.where(stiff & (count == 1), newton, old[0]))
        return _power_of_two(scales), found, columns

    blank = each(jnp.zeros_like, (_Response(size, sample.constraints, size), size))
    scales, found, columns = lax.fori_loop(
        np.int32(0), np.int32(2) + anywhere(size == 0), measure, (size, *blank)
    )
    rows, effects = _constraint_scales(objective, sample, found), _effects(sample, found, scales)
    if objective.bounded:
        effects = jnp.where(objective.lower < objective.upper, effects, 0)
    typical = _lagrangian_scale(objective, sample, _typical(effects, columns * scales), rows)
    return Scaling(scales, typical, rows, lax.max(found.objective, found.gradient))


def resolution(objective: Objective, sample: Sample, scaling: Scaling) -> AnyArray:
    """The violation of each constraint that rounding or noise explains.

    Both are measured over a step that is too short to feel any curvature, even far from zero.
    """
    if not objective.differentiable:
        return objective.eps**0.5 * scaling.constraints  # a direct search locates a minimum no better
    u, length = sample.point.u, objective.eps**0.75

    def probe(draw: AnyArray, old: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
        step = (perturbed(objective, u, scaling.unknowns, draw) - u) * length / _relative_step(objective)
        points = jnp.stack([objective.project(u + step), objective.project(u + 2 * step)])
        near, far = lax.map(objective.constraints, points) - sample.constraints
        return _larger(old[0], near / length), _larger(old[1], far - 2 * near)

    zero = jnp.zeros_like(sample.constraints)
    slopes, noise = lax.fori_loop(np.int32(0), np.int32(_PROBES), probe, (zero, zero))
    rounding = _ROUNDINGS * objective.eps * (slopes + lax.abs(sample.constraints))
    return rounding + lax.min(2 * noise, objective.eps**0.5 * scaling.constraints)


def _response(objective: Objective, sample: Sample, scales: AnyArray) -> _Response:
    def observed(at: Sample) -> _Response:
        return _Response(
            at.point.grad if objective.differentiable else at.point.value, at.constraints, at.gradient
        )

    def probe(draw: AnyArray, old: _Response) -> _Response:
        point = objective.evaluate(perturbed(objective, sample.point.u, scales, draw))
        there = observed(Sample.of(objective, point, objective.constraints(point.u), sample.multipliers))
        return each(lambda x, a, b: _larger(x, (a - b) / _relative_step(objective)), old, there, here)

    here = observed(sample)
    return lax.fori_loop(np.int32(0), np.int32(_PROBES), probe, each(jnp.zeros_like, here))


def _constraint_scales(objective: Objective, sample: Sample, found: _Response) -> AnyArray:
    """Each constraint's response, widened by its distance from the nearer bound."""
    lower, upper = constraint_bounds(objective)
    distance = lax.min(lax.abs(sample.constraints - lower), lax.abs(sample.constraints - upper))
    rows, wide = found.constraints, found.constraints + distance
    # With this mean, a violated constraint pulls as hard as the objective, however far away its bound is.
    violated = (violations(objective, sample) != 0) & (rows > 0)
    return _positive(jnp.where(violated, lax.sqrt(rows) * lax.sqrt(wide), wide))


def _lagrangian_scale(objective: Objective, sample: Sample, least: AnyArray, rows: AnyArray) -> AnyArray:
    """The objective's scale, `least`, or that of the largest term with a multiplier.

    Along a chain of constraints those terms far outweigh the objective, and so must the penalty. The upper
    limit keeps the multipliers and the penalty from feeding each other on an infeasible problem.
    """
    return jnp.clip(inf_norm(sample.multipliers * rows), least, least / objective.eps**0.5)


def _column_norms(objective: Objective, sample: Sample, found: _Response, strongest: AnyArray) -> AnyArray:
    """Those of the Jacobian, with each row weighted by its multiplier or, lacking one, over its response.

    By the multipliers, a row whose unknowns are all near zero does not hold their scales down.
    """
    weights = lax.abs(sample.multipliers) / strongest
    weights = jnp.where(weights > 0, weights, 1 / _positive(found.constraints, np.inf))

    def probe(draw: AnyArray, old: AnyArray) -> AnyArray:
        return _larger(old, objective.pullback(sample.point.u, jitter(weights, draw) * weights))

    return lax.fori_loop(np.int32(_PROBES), np.int32(2 * _PROBES), probe, jnp.zeros_like(sample.point.u))


def _effects(sample: Sample, found: _Response, scales: AnyArray) -> AnyArray:
    """The change in the objective when one unknown changes by its scale."""
    return (lax.abs(sample.point.grad) + found.objective) * scales


def _typical(effects: AnyArray, columns: AnyArray) -> AnyArray:
    """The geometric mean over the unknowns on which the constraints act, however steep `f` is in others."""
    strongest = _positive(inf_norm(effects))
    weights = jnp.where(effects > 0, columns, 0)
    logarithms = lax.log(jnp.maximum(effects / strongest, _FAINTEST))
    return strongest * _positive(lax.exp((weights * logarithms).sum() / weights.sum()))


def _relative_step(objective: Objective) -> float:
    return objective.eps ** (1 / 3)  # a difference over this is neither rounding nor far from local


def _larger(norm: AnyArray, x: AnyArray) -> AnyArray:
    return jnp.where(lax.is_finite(x), lax.max(norm, lax.abs(x)), norm)


def _positive(x: AnyArray, otherwise: AnyArray = 1) -> AnyArray:
    return jnp.where((x > 0) & lax.is_finite(x), x, otherwise)


def _power_of_two(x: AnyArray) -> AnyArray:
    """The greatest that does not exceed `x`: its bits without the fraction."""

    def truncated(x: AnyArray) -> AnyArray:
        info = np.finfo(x.dtype)
        bits = lax.bitcast_convert_type(lax.max(x, info.tiny), np.dtype(f"int{info.bits}"))
        return lax.bitcast_convert_type(bits >> info.nmant << info.nmant, x.dtype)

    return by_bits(
        truncated, x, lambda x: truncated(x.astype(np.float32)).astype(x.dtype), x.dtype.itemsize == 8
    )
