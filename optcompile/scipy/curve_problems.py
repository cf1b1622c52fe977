"""The problem for a call to `curve_fit`. If its model computes what an earlier one did, it is a remake."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import Array, Leaves, nbytes, zeros_like
from optcompile.base.context import exact_products, precision
from optcompile.base.primitives import CUSTOM_RULES
from optcompile.problem import LeastSquaresProblem
from optcompile.problem.fingerprint import Key, equations, fingerprint
from optcompile.problem.inputs import as_array
from optcompile.problem.jaxprs import bare, closed_jaxpr, detached, rewritten
from optcompile.problem.tracing import call_user
from optcompile.scipy.lifting import Restore
from optcompile.scipy.residuals import Fit
from optcompile.xla.cache import Cache

_blanks: Cache[LeastSquaresProblem] = Cache(32)  # problems with zeros for data
_LARGEST_BLANK = 1 << 20  # bytes; a fit to more takes far longer than building its problem


def curve_problem(
    fit: Fit, functions: Sequence[Callable[..., Any]], y: Array, weights: Array, x: Any, restore: Restore
) -> LeastSquaresProblem:
    """For a model and perhaps its Jacobian, which are `functions` of `restore(x)` and the parameters."""

    def traced(fn: Callable[..., Any]) -> Any:
        def flat(*leaves: Array) -> Leaves:
            return [as_array(call_user("f", fn, restore(leaves[: len(x)]), *leaves[len(x) :]))]

        return closed_jaxpr(flat, [*x, *fit.x0])

    with precision(True), exact_products(True):
        x = [_widened(_operand(leaf)) for leaf in x]
        traces = list(map(traced, functions))
    p = y, weights, *([*map(_operand, trace.consts), *x] for trace in traces)

    def posed(u0: Array, p: Any, **box: Array) -> LeastSquaresProblem:
        jaxprs = (rewritten(bare(trace), detached) for trace in traces)
        model, *jac = (functools.partial(jax.core.eval_jaxpr, jaxpr, []) for jaxpr in jaxprs)

        def residual(u: Array, p: Any) -> Array:
            return whitened(p[1], model(*p[2], *jnp.unstack(u))[0] - p[0])

        def jacobian(u: Array, p: Any) -> Array:
            (rows,) = jac[0](*p[3], *jnp.unstack(u))
            return whitened(p[1], rows if rows.ndim == 2 else rows.reshape(-1, u.size), matrix=True)

        return fit.pose(residual, jacobian if jac else None, u0, p, **box)

    # A key does not cover the rules by which a function is differentiated.
    ruled = any(equation.primitive.name in CUSTOM_RULES for trace in traces for equation in equations(trace))
    if ruled or sum(map(nbytes, jax.tree.leaves(p))) > _LARGEST_BLANK:
        return posed(fit.x0, p, **fit.box)
    key = Key((*map(fingerprint, traces), fit.x0.size, y.shape, weights.shape, fit.settings))
    blank = _blanks.fetch(key, lambda: posed(zeros_like(fit.x0), jax.tree.map(zeros_like, p)))
    return blank.remake(u0=fit.x0, p=p, **fit.box)


def _operand(leaf: Any) -> Array:
    return leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)


def _widened(array: Array) -> Array:
    """SciPy makes `xdata` float64 only if it is an array or a list. A narrow column would wrap or round."""
    narrow = array.dtype.kind == "u" or (array.dtype.kind in "if" and array.dtype.itemsize < 8)
    return array.astype(float if array.dtype.kind == "f" else int) if narrow else array


def whitened(weights: Array, rows: Array, matrix: bool = False) -> Array:
    return weights @ rows if weights.ndim == 2 else (weights[:, None] if matrix else weights) * rows
