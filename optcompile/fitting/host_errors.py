"""The covariance of a fit whose residuals are a NumPy function, as in the drop-in `curve_fit`."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

Residuals = Callable[[np.ndarray], np.ndarray]

_EPS = float(np.finfo(float).eps)
_LEAK = 1024 * _EPS  # the squared share of an unknown in the null space that rounding can explain

# Steps of a difference.
_SHORTEST = 16 * _EPS  # as a share of the unknown's size
_LEAST_SIZE = 1e-40  # that an unknown is taken to have for this
_LONGEST = 0.1  # as a share of the unknown's size, or of one
_RATIO = 100  # of each to the one before

# Relative differences between two estimates of a derivative.
_PLAUSIBLE = 0.1  # beyond it they say nothing, and the derivative counts as zero
_SETTLED = 1e-3  # below it, a rise shows curvature and not noise


def covariance(jacobian: np.ndarray, cost: float, absolute_sigma: bool, all_or_none: bool) -> np.ndarray:
    """SciPy's, but infinite in the row and the column of an unknown that the data do not determine.

    With `all_or_none` one such unknown makes all of it infinite, as with MINPACK. `uncertainty` has a fuller
    form of this, which would add a third to the time of a small fit.
    """
    rows, size = jacobian.shape
    if not (absolute_sigma or rows > size) or not np.isfinite(jacobian).all():
        return np.full((size, size), np.inf)
    norms = np.sqrt((jacobian * jacobian).sum(0))  # so that the rank does not depend on units
    norms[norms == 0] = 1
    _, singular, axes = np.linalg.svd(jacobian / norms, full_matrices=False)
    regular = singular > _EPS * max(rows, size) * singular[0]
    root = axes[regular].T / singular[regular] / norms[:, None]
    matrix = root @ root.T * (1 if absolute_sigma else 2 * cost / (rows - size))
    undetermined = (axes[regular] ** 2).sum(0) < 1 - _LEAK
    if undetermined.any():
        matrix[undetermined | all_or_none] = np.inf
        matrix[:, undetermined] = np.inf
    return matrix


def differenced_jacobian(
    residuals: Residuals, low: np.ndarray, high: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """By one-sided differences within the bounds, with about seven calls for each unknown.

    SciPy's step is in proportion to the unknown, so it is lost in rounding near zero, and leaps over a narrow
    feature far from it. `problem/finite_differences.py` has neither fault, but it would have to be traced for
    each fit.
    """
    here = residuals(x)
    longest = _LONGEST * np.maximum(np.abs(x), 1)
    ahead, behind = np.minimum(high - x, longest), np.minimum(x - low, longest)
    backwards = (behind > ahead) | ((behind == ahead) & (x < 0))  # away from zero, as a logarithm may need
    ends = np.clip(np.where(backwards, x - behind, x + ahead), low, high)

    def quotients(axis: int) -> Iterator[tuple[float, np.ndarray]]:
        """Ever longer steps, each with its difference quotient."""
        moved, step = x.copy(), _SHORTEST * max(abs(x[axis]), _LEAST_SIZE)
        while moved[axis] != ends[axis]:
            moved[axis] = np.clip(ends[axis], x[axis] - step, x[axis] + step)
            offset = moved[axis] - x[axis]
            try:
                yield offset, (residuals(moved) - here) / offset
            except (ArithmeticError, ValueError):  # it has left the domain of a function in `math`
                return
            step *= _RATIO

    def column(axis: int) -> np.ndarray:
        """Each pair of quotients is extrapolated to a step of zero. That which agrees best counts."""
        slopes = (a + (a - b) * s / (t - s) for (s, a), (t, b) in itertools.pairwise(quotients(axis)))
        best, least = np.zeros_like(here), _PLAUSIBLE
        for last, slope in itertools.pairwise(slopes):
            disagreement = float(np.linalg.norm(slope - last) / np.linalg.norm(slope))
            if disagreement < least:
                best, least = slope, disagreement
            elif least < _SETTLED:
                break
        return best

    with np.errstate(all="ignore"):
        return np.column_stack([column(axis) for axis in range(x.size)])
