"""The problem for a call to `curve_fit`."""

from collections.abc import Callable, Sequence
from typing import Any

from optcompile.base.arrays import AnyArray
from optcompile.problem import LeastSquaresProblem
from optcompile.problem.inputs import as_array
from optcompile.scipy.lifting import Restore
from optcompile.scipy.residuals import Fit


def curve_problem(
    fit: Fit,
    functions: Sequence[Callable[..., Any]],
    y: AnyArray,
    weights: AnyArray,
    x: Any,
    restore: Restore,
) -> LeastSquaresProblem:
    """For a model and perhaps its Jacobian, which are `functions` of `restore(x)` and the parameters."""
    model, *jac = functions

    def residual(u: AnyArray, p: Any) -> AnyArray:
        x, y, weights = p
        return whitened(weights, as_array(model(restore(x), *u)) - y)

    def jacobian(u: AnyArray, p: Any) -> AnyArray:
        x, _, weights = p
        rows = as_array(jac[0](restore(x), *u))
        return whitened(weights, rows if rows.ndim == 2 else rows.reshape(-1, u.size), matrix=True)

    return fit.pose(residual, jacobian if jac else None, fit.x0, (x, y, weights), **fit.box)


def whitened(weights: AnyArray, rows: AnyArray, matrix: bool = False) -> AnyArray:
    return weights @ rows if weights.ndim == 2 else (weights[:, None] if matrix else weights) * rows
