"""The Jacobian of a least-squares problem's residuals, by either mode of differentiation or from `jac`.

It is held as `columns`: one row for each real unknown, one entry for each real residual, both in the order
of `flatten_real`. The entries of masked residuals are zero.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optcompile.base.arrays import AnyArray, Leaves, PyTree, cast, flatten_real, real_size
from optcompile.base.ordering import check_order, map_in_order
from optcompile.base.reductions import is_tall
from optcompile.problem.derivatives import Traces
from optcompile.problem.inputs import as_arrays
from optcompile.problem.tracing import Evaluation, Function

_REVERSE_COST = 3  # of a reverse pass, in forward ones
_BLOCK = 1 << 22  # entries in the directions that are differentiated at once; more are taken in turn

Residuals = Callable[[Leaves], tuple[AnyArray, Evaluation]]


def automatic(traces: Traces) -> Function:
    """The function `jacobian`, in the cheaper of the modes that the residuals support."""
    rows, size = (sum(map(real_size, jax.tree.leaves(x))) for x in (traces.output.residual, traces.args[0]))

    def reverse(fn: Residuals, u: Leaves) -> tuple[AnyArray, Evaluation]:
        _, pull, out = traces.vjp(fn, u)

        def gradient(index: AnyArray) -> AnyArray:
            return flatten_real(pull(jax.nn.one_hot(index, rows, dtype=traces.real)), traces.real)

        block = max(1, _BLOCK // rows)
        indices = jnp.arange(rows)
        matrix = (
            jax.vmap(gradient)(indices) if rows <= block else jax.lax.map(gradient, indices, batch_size=block)
        )
        return matrix.T, out

    def by(way: Callable[[Residuals, Leaves], tuple[AnyArray, Evaluation]]) -> Callable[..., Any]:
        def jacobian(
            value: Callable[..., Evaluation], u: Leaves, *rest: Leaves
        ) -> tuple[Evaluation, AnyArray]:
            def residuals(u: Leaves) -> tuple[AnyArray, Evaluation]:
                out = value(u, *rest)
                return flatten_real(jax.tree.leaves(out.residual), traces.real), out

            return way(residuals, u)[::-1]

        return jacobian

    wide = _REVERSE_COST * rows < size and not (traces.masked and traces.modes[0] == "forward")
    ways: dict[str, Any] = {
        "forward": functools.partial(traces.forward_jacobian, tall=is_tall(size, rows)),
        "reverse": reverse,
    }
    modes = sorted(traces.modes, reverse=wide)
    return traces.differentiate("value", [by(ways[mode]) for mode in modes], instead="jac")


def read_columns(given: PyTree, residual: PyTree, unknowns: PyTree, real: Any) -> AnyArray:
    """The columns of what `jac` returned: one matrix, or blocks as `jax.jacobian` gives them."""
    keyed = map_in_order(lambda _: unknowns, residual)
    check_order("jac", given, keyed, "return dicts of blocks, as `jax.jacobian` does")
    blocks, residuals, u = map(jax.tree.leaves, (as_arrays(given), residual, unknowns))
    whole = sum(r.size for r in residuals), sum(x.size for x in u)
    found, wanted = [x.shape for x in blocks], [r.shape + x.shape for r in residuals for x in u]
    if found == wanted:
        supply = iter(blocks)
        matrix = jnp.block([[next(supply).reshape(r.size, x.size) for x in u] for r in residuals])
    elif len(blocks) == 1 and (found[0] == whole or (1 in whole and found[0] == (max(whole),))):
        matrix = blocks[0].reshape(whole)
    else:
        other = "" if wanted == [whole] else f", or blocks of shapes {wanted} as `jax.jacobian` gives them"
        raise ValueError(
            f"jac must return a matrix with a row for each residual and a column for each unknown, of shape "
            f"{whole}{other}, but returned {found[0] if len(found) == 1 else found}."
        )
    columns, start = [], 0
    for x in u:  # by a complex unknown, `jac` is the derivative of a holomorphic function
        block, start = matrix[:, start : start + x.size].T, start + x.size
        columns += [block, 1j * block] if x.dtype.kind == "c" else [block]
    stacked, parts, start = jnp.concatenate(columns), [], 0
    for r in residuals:
        block, start = stacked[:, start : start + r.size], start + r.size
        parts += [block.real, block.imag] if r.dtype.kind == "c" else [block.real]
    return cast(jnp.concatenate(parts, axis=1), real)
