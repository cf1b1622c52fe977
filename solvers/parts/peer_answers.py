"""Measure, on the host, a point that another library returns: its multipliers, and its violation."""

import itertools
from collections.abc import Iterator

import numpy as np

from optcompile.core.host_method import HostObjective, KKTResiduals, Vector

_FLOOR = 0.1  # an unknown's size is at least this fraction of the largest magnitude that it has had
_FEASIBLE = 1e-3  # the distance to the feasible set that is allowed, as a fraction of the tolerance


class PeerAnswer:
    """One point, which is right if a minimum lies within `tolerance` of each unknown's size."""

    def __init__(self, objective: HostObjective, x: Vector, largest: Vector, tolerance: float) -> None:
        self.objective, self.x, self.tolerance = objective, x, tolerance
        size = np.maximum(np.abs(x), _FLOOR * largest)
        self.size = np.where(size > 0, size, 1)
        self.perturbation = tolerance * self.size
        self.constrained = bool(objective.constraint_bounds[0].size)

    def is_near(self, other: Vector) -> bool:
        return bool((np.abs(other - self.x) <= self.perturbation).all())

    def _excess(self, x: Vector) -> Vector:
        if not self.constrained:
            return np.zeros(0)
        values, (low, high) = self.objective.constraints(x), self.objective.constraint_bounds
        return np.maximum(np.maximum(low - values, values - high), 0)

    # With derivatives

    def residuals(self) -> KKTResiduals:
        objective, x, excess = self.objective, self.x, self._excess(self.x)
        grad, multipliers, allowed = objective.value_and_grad(x)[1], np.zeros(0), np.zeros(0)
        if self.constrained:
            normals = objective.constraint_jacobian(x)
            multipliers = self._multipliers(grad, normals)
            grad = grad - multipliers @ normals
            allowed = np.abs(normals) @ self.size * max(_FEASIBLE * self.tolerance, 8 * objective.eps)
        blocked = np.where(grad > 0, x <= objective.lower, x >= objective.upper) & np.isfinite(grad)
        return KKTResiduals(
            optimality=np.abs(np.where(blocked, 0, grad)).max(),
            violation=excess.max(initial=0),
            multipliers=multipliers,
            feasible=bool((excess <= allowed).all()),
        )

    def _multipliers(self, grad: Vector, normals: np.ndarray) -> Vector:
        """The best fit of the gradient by the inward normals of the nearby limits and bounds."""
        from scipy.optimize import nnls  # slow to import

        values, (low, high) = self.objective.constraints(self.x), self.objective.constraint_bounds
        floored = self.x - self.objective.lower <= self.perturbation
        capped = self.objective.upper - self.x <= self.perturbation
        slack = np.abs(normals) @ self.perturbation
        near = np.concatenate([values - low <= slack, high - values <= slack, floored, capped])
        unit, weights = np.eye(self.x.size), np.zeros(near.size)
        inward = np.concatenate([normals, -normals, unit, -unit])[near] * self.size
        lengths, target = np.linalg.norm(inward, axis=1), grad * self.size
        if near.any() and np.isfinite(lengths).all() and 0 < (scale := np.abs(target).max()) < np.inf:
            lengths[lengths == 0] = 1
            weights[near] = nnls(inward.T / lengths, target / scale)[0] * scale / lengths
        return weights[: values.size] - weights[values.size : 2 * values.size]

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
