"""Check on the host, in any units, a point that another library calls a minimum.

Other libraries stop on absolute thresholds, and far sooner than our solvers do. So the question is only
whether a stationary point is near: the Newton step, within the active constraints, must be a small fraction
of each unknown's size. A test of the gradient alone would pass any point on the floor of a narrow valley.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from optcompile.core.host_solver import HostObjective, KKTResiduals, Vector

# SciPy's default tolerances leave about three digits of a well-scaled unknown right.
PEER_TOLERANCE = 5e-3
_FLOOR = 0.1  # an unknown's size is at least this fraction of the largest magnitude that it has had
_FEASIBLE = 1e-3  # the distance to the feasible set that is allowed, as a fraction of the tolerance
_SETTLED = 1e-3  # a Newton step below this fraction of the tolerance needs no second
_NEWTON_ITERATIONS = 20  # of conjugate gradients, at one gradient each
_DIFFERENCE = 0.4  # gradients are differenced over the precision to this power


class _Active(NamedTuple):
    """What holds a point in place."""

    multipliers: Vector
    free: np.ndarray  # the unknowns that no bound holds
    normals: np.ndarray  # of the constraints that bind
    grad: Vector  # of the Lagrangian


class Audit:
    """The tests for one point, to within `tolerance` of each unknown's size."""

    def __init__(self, objective: HostObjective, x: Vector, largest: Vector, tolerance: float) -> None:
        self.objective, self.x, self.tolerance = objective, x, tolerance
        size = np.maximum(np.abs(x), _FLOOR * largest)
        self.size = np.where(size > 0, size, 1)
        self.perturbation = tolerance * self.size
        self.constrained = bool(objective.constraint_bounds[0].size)

    def _excess(self, x: Vector) -> Vector:
        if not self.constrained:
            return np.zeros(0)
        values, (low, high) = self.objective.constraints(x), self.objective.constraint_bounds
        return np.maximum(np.maximum(low - values, values - high), 0)

    # With derivatives

    def residuals(self) -> KKTResiduals:
        objective, x, active, excess = self.objective, self.x, self._active(), self._excess(self.x)
        blocked = np.where(active.grad > 0, x <= objective.lower, x >= objective.upper)
        optimality = np.abs(np.where(blocked, active.grad * 0, active.grad)).max()
        slopes = np.abs(objective.constraint_jacobian(x)) @ self.size if self.constrained else 0.0
        feasible = excess <= slopes * max(_FEASIBLE * self.tolerance, 8 * objective.eps)
        return KKTResiduals(optimality, excess.max(initial=0), active.multipliers, bool(feasible.all()))

    def _active(self) -> _Active:
        objective, x = self.objective, self.x
        grad = objective.value_and_grad(x)[1]
        floored, capped = x - objective.lower <= self.perturbation, objective.upper - x <= self.perturbation
        multipliers, binding = np.zeros(0), np.zeros((0, x.size))
        if self.constrained:
            normals = objective.constraint_jacobian(x)
            multipliers = self._multipliers(grad, normals, floored, capped)
            grad = grad - multipliers @ normals
            binding = normals[(multipliers != 0) | np.equal(*objective.constraint_bounds)]
        return _Active(multipliers, ~np.where(grad > 0, floored, capped), binding, grad)

    def _multipliers(self, grad: Vector, normals: np.ndarray, floored: Vector, capped: Vector) -> Vector:
        """The best fit of the gradient by the inward normals of the nearby limits and bounds."""
        from scipy.optimize import nnls  # slow to import

        values, (low, high) = self.objective.constraints(self.x), self.objective.constraint_bounds
        slack = np.abs(normals) @ self.perturbation
        near = np.concatenate([values - low <= slack, high - values <= slack, floored, capped])
        unit, weights = np.eye(self.x.size), np.zeros(near.size)
        inward = np.concatenate([normals, -normals, unit, -unit])[near] * self.size
        lengths, target = np.linalg.norm(inward, axis=1), grad * self.size
        if near.any() and np.isfinite(lengths).all() and 0 < (scale := np.abs(target).max()) < np.inf:
            lengths[lengths == 0] = 1
            weights[near] = nnls(inward.T / lengths, target / scale)[0] * scale / lengths
        return weights[: values.size] - weights[values.size : 2 * values.size]

    def stationary(self) -> bool:
        """Whether Newton's method stays that near. A first step may only find the floor of a valley."""
        objective, active = self.objective, self._active()
        if not (np.isfinite(active.grad).all() and np.isfinite(active.normals).all()):
            return False
        size = self.size * active.free
        walls = _orthonormal(active.normals * size)

        def slope(move: Vector) -> Vector:
            x = self.x + move * size
            grad = objective.value_and_grad(x)[1]
            grad = size * (
                grad - active.multipliers @ objective.constraint_jacobian(x) if self.constrained else grad
            )
            return grad - (walls @ grad) @ walls

        def inside(move: Vector) -> bool:
            return bool((objective.project(x := self.x + move * size) == x).all())

        whole = np.abs(objective.value_and_grad(self.x)[1] * size).max()
        negligible = objective.eps**0.75 * whole * self.constrained  # what the multipliers leave by rounding
        move = np.zeros_like(size)
        for _ in range(2):
            step = _newton_step(slope, inside, move, self.tolerance, objective.eps, negligible)
            if step is None or np.abs(step).max() <= _SETTLED * self.tolerance:
                break
            move = (objective.project(self.x + step * size) - self.x) / self.size
        return step is not None

    # Without

    def residuals_by_values(self) -> KKTResiduals:
        excess = self._excess(self.x)
        if not excess.any():
            return KKTResiduals(np.nan, 0.0, None, True)
        values = self.objective.constraints(self.x)
        change = np.max(
            [np.abs(self.objective.constraints(x) - values) for x in (self.x, *self._neighbours())], axis=0
        )
        return KKTResiduals(
            np.nan, excess.max(), None, bool((excess <= _FEASIBLE * self.x.size * change).all())
        )

    def _neighbours(self) -> Iterator[Vector]:
        """The point with one unknown moved by twice the perturbation, unless a bound is nearer."""
        for index, sign in itertools.product(range(self.x.size), (2, -2)):
            x = self.x.copy()
            x[index] += sign * self.perturbation[index]
            if abs((x := self.objective.project(x))[index] - self.x[index]) > self.perturbation[index]:
                yield x

    def lowest_nearby(self) -> bool:
        """Whether no feasible move of one unknown, by twice the perturbation, lowers the value."""
        value, excess = self.objective.value(self.x), self._excess(self.x)
        lower = value - 4 * self.objective.eps * abs(value)
        return not any(
            self.objective.value(x) < lower and (self._excess(x) <= excess).all() for x in self._neighbours()
        )


def _orthonormal(rows: np.ndarray) -> np.ndarray:
    """Orthonormal rows with the same span."""
    rows = rows[np.abs(rows).max(axis=1) > 0]
    if not rows.size:
        return rows
    _, singular, basis = np.linalg.svd(rows / np.abs(rows).max(axis=1, keepdims=True), full_matrices=False)
    return basis[singular > singular[0] * max(rows.shape) * np.finfo(float).eps]


def _newton_step(
    slope: Callable[[Vector], Vector],
    inside: Callable[[Vector], bool],
    start: Vector,
    radius: float,
    eps: float,
    negligible: float,
) -> Vector | None:
    """The step by conjugate gradients, or None once it leaves the radius, as in Steihaug (1983)."""
    here, spacing = slope(start), eps**_DIFFERENCE
    step, scale = np.zeros_like(here), np.abs(here).max()
    if scale <= negligible:
        return step
    direction = residual = -here / scale
    square, noise = residual @ residual, max(10 * spacing, negligible / scale)
    for _ in range(min(here.size + 2, _NEWTON_ITERATIONS)):
        length = spacing / np.abs(direction).max()
        length = length if inside(start + length * direction) else -length
        image = (slope(start + length * direction) - here) / (length * scale)
        if not (curvature := direction @ image) > 0:
            return None
        step, residual = step + square / curvature * direction, residual - square / curvature * image
        if np.abs(step).max() > radius:
            return None
        noise = max(noise, 16 * eps * np.abs(image).max() / np.abs(direction).max())  # from rounding `x`
        if np.abs(residual).max() <= noise:
            break
        before, square = square, residual @ residual
        direction = residual + square / before * direction
    return step
