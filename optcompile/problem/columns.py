"""The columns of a Jacobian one at a time, with the other unknowns' tangents symbolically zero.

Forward mode on all unknowns at once computes every term of a model for every column. But most terms depend on
a few unknowns, as each peak of a spectrum does. So the linearised trace is replayed for each unknown, without
the operations that only a zero would reach. That also serves the entries of one array: indexing it is worked
out here, on the unit vector itself.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optcompile.base.arrays import AnyArray
from optcompile.base.hints import kept_in_loop
from optcompile.base.primitives import applied
from optcompile.interpreter import elementwise
from optcompile.interpreter.program import Flattened, Node, constant_results
from optcompile.problem.tracing import Function

_MOST_COLUMNS = 64  # each adds operations to compile

_INDEXING = frozenset(
    {"convert_element_type", "reshape", "slice", "split", "squeeze", "transpose", "unstack"}
)
# Any other operation, such as a loop or a matrix product, is better done once for all columns.
_CHEAP = _INDEXING.union(
    elementwise.RULES,
    ("broadcast_in_dim", "concatenate", "dynamic_slice", "gather", "iota", "stack"),
    ("reduce_or", "reduce_sum", "jit", "custom_jvp_call"),
)
_SUMS = ("add", "add_any", "sub")

Slots = Mapping[int, AnyArray]


class _Column(NamedTuple):
    known: Slots  # the tangents that are parts of the unit vector, and not zero
    nodes: list[Node]  # that give the other tangents which are not zero


def may_pay(function: Function, columns: int, is_stored: bool) -> bool:
    """It takes no tracing. All columns together do every operation at least once."""
    return 1 / _most_work(is_stored) < columns <= _MOST_COLUMNS and function.primitives <= _CHEAP


def _most_work(is_stored: bool) -> float:
    """As a share of that for all columns at once. JAX 0.10 does not vectorise the stacking of stored ones."""
    return 0.25 if is_stored else 0.6


def matrix_of(linear: Callable[[Array], Array], like: Array, is_stored: bool) -> Array | None:
    """A linear map on vectors `like` this, with a row for each entry; or None if that would save little."""
    closed = jax.make_jaxpr(linear)(like)
    flat = Flattened(closed, ())
    (argument,) = flat.arguments
    values = {slot: value for slot, (value, _) in flat.constants.items()}
    nodes = []
    for node in flat.nodes:
        if all(slot in values for slot in node.operands):
            results = applied(node.equation, [values[x] for x in node.operands])
            values.update(zip(node.results, results, strict=True))
        else:
            nodes.append(node)

    columns = [_reached(nodes, {argument: unit}) for unit in np.eye(like.size, dtype=like.dtype)]
    if sum(_work(column.nodes) for column in columns) > _most_work(is_stored) * like.size * _work(nodes):
        return None
    if not is_stored:  # XLA would compute the columns of linear unknowns before the loop, and store them
        columns = [
            x._replace(known={slot: kept_in_loop(part, like[0]) for slot, part in x.known.items()})
            for x in columns
        ]
    rows = [_replayed(column, values).get(flat.outputs[0]) for column in columns]
    return jnp.stack([_or_zeros(row, closed.out_avals[0]) for row in rows])


def _reached(nodes: list[Node], unit: Slots) -> _Column:
    known = dict(unit)
    nonzero = set(unit)
    reached = []
    for node in nodes:
        if nonzero.isdisjoint(node.operands):
            continue
        if node.equation.primitive.name in _INDEXING and node.operands[0] in known:
            parts = zip(node.results, constant_results(node, [known[node.operands[0]]]), strict=True)
            known |= {slot: part for slot, part in parts if np.any(part)}
            nonzero |= known.keys()
        else:
            nonzero.update(node.results)
            reached.append(node)
    return _Column(known=known, nodes=reached)


def _work(nodes: list[Node]) -> int:
    return sum(
        x.aval.size
        for node in nodes
        if node.equation.primitive.name not in _SUMS
        for x in node.equation.outvars
    )


def _replayed(column: _Column, values: Slots) -> Slots:
    """A slot that is missing from the result is zero."""
    found = {**values, **column.known}
    for equation, _, operands, results in column.nodes:
        terms: list[AnyArray] = list(map(found.get, operands))
        if equation.primitive.name in _SUMS and any(x is None for x in terms):
            first, second = terms
            term = second if first is None else first
            if first is None and equation.primitive.name == "sub":
                term = jnp.negative(term)
            found[results[0]] = jnp.broadcast_to(term, equation.outvars[0].aval.shape)
        else:
            arrays = [_or_zeros(x, variable.aval) for x, variable in zip(terms, equation.invars, strict=True)]
            found.update(zip(results, applied(equation, arrays), strict=True))
    return found


def _or_zeros(array: AnyArray | None, like: Any) -> AnyArray:
    return jnp.zeros(like.shape, like.dtype) if array is None else array
