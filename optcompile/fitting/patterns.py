"""Whether a fit has left a feature of the data in its residuals, as one that has missed a peak does."""

import numpy as np

from optcompile.base.arrays import AnyArray, is_array
from optcompile.problem.curves import Observations

_UNEXPLAINED = 0.01  # of the variance of the data, below which a fit is good whatever remains
_CORRELATED = 0.25  # less than this is common in real noise
_SIGNIFICANT = 3  # standard errors of that correlation


def leaves_pattern(residual: AnyArray, data: Observations) -> bool:
    """Whether the residuals are not small, and neighbours are alike: Durbin and Watson's test (1950)."""
    y = np.ravel(data.y)
    misfit = np.ravel(residual)
    if data.sigma is not None:
        misfit = misfit * np.broadcast_to(data.sigma, np.shape(data.y)).ravel()
    points = np.flatnonzero(np.abs(misfit) > 0)  # the others are left out of the fit
    if not points.size or _squares(misfit[points]) <= _UNEXPLAINED * _squares(y[points] - y[points].mean()):
        return False
    if is_array(data.x) and np.shape(data.x) == y.shape:
        points = points[np.argsort(np.asarray(data.x)[points], kind="stable")]
    ordered = np.ravel(residual)[points]
    correlation = np.vdot(ordered[1:], ordered[:-1]).real / _squares(ordered)
    return bool(correlation > max(_CORRELATED, _SIGNIFICANT / points.size**0.5))


def _squares(values: np.ndarray) -> float:
    return np.vdot(values, values).real
