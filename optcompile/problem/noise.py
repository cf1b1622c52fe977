"""From a curve's data to its residuals, which are independent and of size one where the model is right.

| The noise | The residuals, for the misfit `e = model(u, x) - y` |
| --- | --- |
| Unknown | `e` |
| `sigma` | `e / sigma`; if that is complex, part by part |
| `cov = L L'` | `inv(L) e`: generalised least squares (Aitken, 1935) |
| `sigma` and `sigma_x` | Each point's distance from the curve: see `orthogonal.py` |
| Poisson's | The means themselves, which `losses.CountTraces` takes further |

`CurveFitProblem` and the drop-in `curve_fit` both come here.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import scipy.linalg

from optcompile.base.arrays import AnyArray, Leaves, PyTree, make_complex, namespace
from optcompile.problem import orthogonal
from optcompile.problem.conversion import as_array, numeric_shape
from optcompile.problem.data_sets import DataSets
from optcompile.problem.operands import is_operand
from optcompile.problem.tracing import call_user


class Observations(NamedTuple):
    """The `p` of a curve fit. What is missing is NaN. In a joint fit, all but `x` go by data set."""

    x: PyTree
    y: PyTree
    sigma: PyTree
    sigma_x: PyTree = None  # shaped like `x`, with None for what is exact
    whitener: PyTree = None  # the inverse of the covariance's factor

    def by_set(self) -> list["Observations"]:
        return [Observations(*row) for row in DataSets.of(self.y).rows(*self)]


def whitened(misfit: AnyArray, sigma: AnyArray | None, whitener: AnyArray | None) -> AnyArray:
    """The residuals of one data set, in NumPy or in JAX."""
    if whitener is not None:
        used = whitener.diagonal() != 0
        kept = namespace(misfit, whitener).where(used, misfit.reshape(-1), 0)
        return (whitener @ kept).reshape(misfit.shape)
    if sigma is None:
        return misfit
    if sigma.dtype.kind == "c":
        return make_complex(misfit.real / sigma.real, misfit.imag / sigma.imag)
    return misfit / sigma


def whitener_of(cov: AnyArray, used: AnyArray) -> AnyArray:
    """The inverse Cholesky factor for the points that are `used`, with zero rows and columns for the others.

    Either may have leading axes of fits. It reads the lower triangle, and raises NumPy's `LinAlgError`.
    """
    xp = namespace(cov, used)
    linalg = scipy.linalg if xp is np else jax.scipy.linalg
    pairs = used[..., None] & used[..., None, :]
    identity = np.eye(used.shape[-1], dtype=cov.dtype)
    factor = xp.linalg.cholesky(xp.where(pairs, cov, identity))
    inverse = linalg.solve_triangular(factor, xp.broadcast_to(identity, factor.shape), lower=True)
    return xp.where(pairs, inverse, 0)


@dataclasses.dataclass(frozen=True)
class Residual:
    """The residual function of a `CurveFitProblem`."""

    model: Callable[..., Any]
    noise: str

    def __call__(self, u: PyTree, p: Observations) -> PyTree:
        if p.sigma_x is None:
            return self.vertical(u, p)
        return DataSets.of(p.y).join(orthogonal.distances(*self._movable(u, p)))

    def is_coupled(self, u: PyTree, p: Observations) -> AnyArray:
        """Whether the model fails to act point by point, as `sigma_x` needs."""
        return orthogonal.is_coupled(*self._movable(u, p))

    def _movable(self, u: PyTree, p: Observations) -> tuple[orthogonal.Misfits, list[orthogonal.Variables]]:
        sets = DataSets.of(p.y)

        def misfits(x: list[PyTree]) -> Leaves:
            return sets.split(self.vertical(u, p._replace(x=sets.replaced(p.x, x))))

        return misfits, [orthogonal.Variables(*row) for row in sets.rows(p.x, p.sigma_x, p.y)]

    def vertical(self, u: PyTree, p: Observations) -> PyTree:
        """The residuals if `x` were exact."""
        sets = DataSets.of(p.y)
        curves = self._curves(sets, u, p)
        data = sets.rows(p.y, p.sigma, p.whitener)
        if self.noise == "poisson":
            return sets.join(jnp.broadcast_to(f, y.shape) for f, (y, *_) in zip(curves, data, strict=True))
        return sets.join(whitened(f - y, *noise) for f, (y, *noise) in zip(curves, data, strict=True))

    def _curves(self, sets: DataSets, u: PyTree, p: Observations) -> Leaves:
        result = call_user("model", self.model, u, p.x)
        if not sets.matches(result):
            raise TypeError(f"model must return {sets.structure}, as y is, not {result!r:.60}.")
        return list(map(_checked_curve, sets.split(result), sets.split(p.y), sets.suffixes))


def _checked_curve(curve: Any, y: AnyArray, suffix: str) -> AnyArray:
    if not (is_operand(curve) or numeric_shape(curve)):
        raise TypeError(
            f"model(u, x){suffix} must be one array, shaped like y{suffix}, not {curve!r:.60}. For a joint "
            "fit, give y as a dict of arrays, and return the same."
        )
    curve = as_array(curve)
    if curve.shape not in ((), y.shape):
        raise ValueError(
            f"model(u, x){suffix} has shape {curve.shape}, but y{suffix} has shape {y.shape}. They must be "
            "equal: flatten a column with `.ravel()`, or give many curves to solve_batch as y."
        )
    if curve.dtype.kind == "c" and y.dtype.kind != "c":
        raise TypeError(
            f"model(u, x){suffix} is complex, but y{suffix} is real. Return the `.real` or the `jnp.abs` of "
            "the model, whichever was measured; if the imaginary parts are known to be zero, pass `y + 0j`."
        )
    return curve
