"""The covariance of a fit whose residuals are a NumPy function, as in the drop-in `curve_fit`."""

import contextlib
from collections.abc import Callable

import numpy as np

from optcompile.fitting.curvature import LinearModel, Position, by_jacobian

_EPS = float(np.finfo(float).eps)
_FIRST_STEP = 1e-3  # as a share of the unknown's size, or of one
_RATIO = 16  # of each step to the next
_MOST_STEPS = 20  # which span 23 decades
_AGREEMENT = 1e-4  # of two quotients; the error of their extrapolation is about its square


def covariance(jacobian: np.ndarray, cost: float, absolute_sigma: bool, all_or_none: bool) -> np.ndarray:
    """SciPy's, but infinite in the row and the column of an unknown that the data do not determine.

    With `all_or_none` one such unknown makes all of it infinite, as with MINPACK.
    """
    rows, size = jacobian.shape
    model = LinearModel(Position(np.zeros(size), None, None, None), np.float64(cost), jacobian.T, None, None)
    with np.errstate(all="ignore"):
        unscaled = np.asarray(by_jacobian(np, _EPS, model, np.True_, None).covariance)
        scaled = unscaled * (1 if absolute_sigma else np.float64(2 * cost) / (rows - size))
    known = np.isfinite(unscaled) & (absolute_sigma or rows > size)
    return np.where(known.all() if all_or_none else known, scaled, np.inf)


def differenced_jacobian(
    residuals: Callable[[np.ndarray], np.ndarray], low: np.ndarray, high: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """By one-sided differences within the bounds, with steps that are shortened until two quotients agree.

    SciPy's step is in proportion to the unknown, so it is lost in rounding near zero, and leaps over a narrow
    feature far from it. `problem/finite_differences.py` has neither fault, but tracing it for each call would
    take far longer than the fit.
    """
    here = residuals(x)
    length = _FIRST_STEP * np.maximum(np.abs(x), 1)
    ahead, behind = np.minimum(high - x, length), np.minimum(x - low, length)
    backwards = (behind > ahead) | ((behind == ahead) & (x < 0))  # away from zero, as a logarithm may need
    steps = np.where(backwards, -behind, ahead)

    def quotient(axis: int, step: float) -> np.ndarray:
        moved = x.copy()
        moved[axis] += step
        moved = np.clip(moved, low, high)
        with contextlib.suppress(ArithmeticError, ValueError):  # a long step may leave the model's domain
            return (residuals(moved) - here) / (moved[axis] - x[axis])
        return np.full_like(here, np.nan)

    def column(axis: int, step: float) -> np.ndarray:
        best, least, longer = np.zeros_like(here), np.inf, quotient(axis, step)
        for _ in range(_MOST_STEPS):
            step /= _RATIO
            if least < _AGREEMENT or not longer.any() or x[axis] + step == x[axis]:
                break
            shorter = quotient(axis, step)
            disagreement = float(np.linalg.norm(shorter - longer) / np.linalg.norm(shorter))
            if disagreement < least:
                best, least = shorter + (shorter - longer) / (_RATIO - 1), disagreement  # by Richardson
            longer = shorter
        return best

    with np.errstate(all="ignore"):
        return np.column_stack([column(axis, step) for axis, step in enumerate(steps)])
