"""Find a column that meets a vector, which broadcasting turns into a matrix of all pairs."""

from typing import Any

import jax

from optcompile.interpreter.flattening import Flattened
from optcompile.problem.tracing import Function


def crossed_column(function: Function) -> int | None:
    """`n`, if a column of that length meets a vector, and all of the n by n pairs count in the result.

    A column that the function made itself, as by `x[:, None]`, is taken to be meant.
    """
    flat = Flattened(function.closed, ())
    meant, rows = set[int](), set[int]()  # such columns, and vectors that broadcasting has made into rows
    pairs: dict[int, int] = {}
    for equation, _, operands, results in flat.nodes:
        if not (results and hasattr(equation.outvars[0].aval, "shape")):
            continue
        result, like = results[0], equation.outvars[0].aval
        shapes: list[Any] = [x.aval.shape for x in equation.invars if getattr(x.aval, "shape", ())]
        n = max(like.shape) if like.ndim == 2 else 0
        from_row = not rows.isdisjoint(operands)
        from_meant = not meant.isdisjoint(operands) and equation.primitive.name != "dot_general"
        if n > 1 and like.shape == (n, 1) and (from_meant or shapes in ([(n,)], [(1, n)])):
            meant.add(result)
        elif n > 1 and like.shape == (1, n) and (from_row or shapes == [(n,)]):
            rows.add(result)
        elif like.shape == (n, n) and sorted(shapes) == [(1, n), (n, 1)] and from_row and not from_meant:
            pairs[result] = n
        for n in {pairs[x] for x in operands if x in pairs}:
            if like.size == 1:
                return n
            if like.size == n * n and equation.primitive.name != "dot_general":
                pairs[result] = n
    residuals = len(jax.tree.leaves(function.output.residual))  # they are its last results
    return next((pairs[x] for x in flat.outputs[::-1][:residuals] if x in pairs), None)
