"""Whether a fit has left a feature of the data in its residuals, as one that has missed a peak does."""

import numpy as np

from optcompile.base.arrays import AnyArray, PyTree, is_array
from optcompile.problem.data_sets import DataSets
from optcompile.problem.noise import Observations

_UNEXPLAINED = 0.01  # of the variance of the data, below which a fit is good whatever remains
_CORRELATED = 0.25  # less than this is common in real noise
_SIGNIFICANT = 3  # standard errors of that correlation


def leaves_pattern(residual: PyTree, data: Observations) -> bool:
    """In any data set."""
    if is_array(data.y):
        return _has_pattern(residual, data)
    return any(map(_has_pattern, DataSets.of(data.y).split(residual), data.by_set()))


def _has_pattern(residual: AnyArray, data: Observations) -> bool:
    """Whether the residuals are not small, and neighbours are alike: Durbin and Watson's test (1950)."""
    residual = np.asarray(residual)
    used = abs(residual) > 0  # the others are left out of the fit
    if residual.shape != data.y.shape or not np.count_nonzero(used):
        return False
    y = np.asarray(data.y)[used]
    if _squares((residual * _noise(data))[used]) <= _UNEXPLAINED * _squares(y - y.sum() / y.size):
        return False
    ordered = residual[used]
    if is_array(data.x) and data.x.shape == residual.shape == (residual.size,):
        ordered = ordered[np.asarray(data.x)[used].argsort(kind="stable")]
    correlation = np.vdot(ordered[1:], ordered[:-1]).real / _squares(ordered)
    return bool(correlation > max(_CORRELATED, _SIGNIFICANT / ordered.size**0.5))


def _noise(data: Observations) -> AnyArray:
    """About the size of each point's."""
    if data.whitener is not None:
        weights = np.asarray(data.whitener).diagonal().reshape(data.y.shape)
        return 1 / np.where(weights == 0, 1, weights)
    return 1 if data.sigma is None else np.asarray(data.sigma).real


def _squares(values: np.ndarray) -> float:
    return np.vdot(values, values).real
