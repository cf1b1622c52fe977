"""Limited-memory BFGS in the compact form of Byrd, Nocedal and Schnabel (1994).

With past steps `S`, changes of gradient `Y`, and `R` the upper triangle of `S'Y`, whose diagonal is `D`:

    H g = c g + S q - c Y p,    p = inv(R) S'g,    q = inv(R)' ((D + c Y'Y) p - c Y'g)

That is two passes over the history, where the two-loop recursion makes four.
"""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, PyTree
from optcompile.base.checks import check_count
from optcompile.base.hints import computed_once
from optcompile.base.trees import each
from optcompile.core import Objective
from optcompile.core.size_check import require_room
from optcompile.problem import Instance
from optcompile.solvers.parts.quasi_newton import Pair, QuasiNewton

_SMALL = 1 << 16  # elements in a leaf's history up to which memory traffic does not matter
_UNROLLED = 32  # rows up to which a weighted sum is written out, so that XLA makes it in one pass


class _Memory(NamedTuple):
    """The pairs lie in a ring. A slot whose row and column of `inverse` are zero is empty."""

    steps: PyTree  # for each leaf of u, its rows of S
    changes: PyTree  # and of Y
    inverse: AnyArray  # inv(R)
    gram: AnyArray  # Y'Y
    curvatures: AnyArray  # D
    products: tuple[AnyArray, AnyArray]  # S'g and Y'g for the last gradient
    slot: AnyArray


class LBFGS(QuasiNewton):
    """Limited-memory BFGS with a strong Wolfe line search, for smooth problems of any size. It takes bounds.

    `Success` means that the Newton step is below `reltol` for every unknown, or leads to nothing lower
    beyond the objective's rounding or noise.

    Attributes:
        memory: How many past steps model the curvature. Each takes two vectors of the size of `u`.

    Example:
        >>> import optcompile as oc
        >>> def f(u):
        ...     return (1 - u[0]) ** 2 + (u[1] - u[0]) ** 2
        >>> problem = oc.OptimizationProblem(f, [0, 0], ub=[0.5, None])
        >>> oc.solve(problem, oc.LBFGS()).u.round(6)
        array([0.5, 0.5])
    """

    memory: int = 10

    def __post_init__(self) -> None:
        self.__dict__["memory"] = check_count("memory", self.memory, 1)

    def _check(self, instance: Instance) -> None:
        super()._check(instance)
        numbers = 2 * self.memory * (instance.model.size + self.memory)
        require_room(instance, "LBFGS", f"memory={self.memory:,} steps", numbers, "Use a smaller memory.")

    def _empty(self, objective: Objective, u: PyTree) -> _Memory:
        rows = each(lambda x: jnp.zeros((self.memory, *x.shape), x.dtype), u)
        square, vector = (
            jnp.zeros((self.memory,) * 2, objective.dtype),
            jnp.zeros(self.memory, objective.dtype),
        )
        return _Memory(rows, rows, square, square, vector, (vector, vector), np.uint32(0))

    def _propose(
        self,
        objective: Objective,
        memory: _Memory,
        forget: AnyArray,
        pair: Pair,
        scale: AnyArray,
        grad: PyTree,
    ) -> tuple[_Memory, PyTree]:
        def stored(rows: AnyArray, row: AnyArray) -> AnyArray:
            return lax.dynamic_update_index_in_dim(rows, row, memory.slot, 0)

        steps, changes = each(stored, memory.steps, pair.step), each(stored, memory.changes, pair.change)
        steps, changes = computed_once((steps, changes))
        along, across = _products(steps, grad), _products(changes, grad)
        if objective.bounded:
            column, overlaps = _products(steps, pair.change), _products(changes, pair.change)
        else:  # the change is this gradient less the last
            column, overlaps = along - memory.products[0], across - memory.products[1]

        new = lax.iota(np.uint32, self.memory) == memory.slot
        crossing = new[:, None] | new
        # Without its oldest row and column, the inverse of a triangle is the inverse of what is left.
        inverse = jnp.where(crossing | forget, 0, memory.inverse)
        last = jnp.where(new, 1, -_products(inverse, column)) / pair.curvature
        inverse = jnp.where(new & pair.valid, last[:, None], inverse)
        overlaps = jnp.where(new, pair.curvature / scale, overlaps)
        gram = jnp.where(crossing, jnp.where(new, overlaps[:, None], overlaps), memory.gram)
        curvatures = jnp.where(new, pair.curvature, memory.curvatures)

        p = _products(inverse, along)
        q = (curvatures * p + scale * (_products(gram, p) - across)) @ inverse
        product = each(lambda g, s, y: scale * (g - _combined(p, y)) + _combined(q, s), grad, steps, changes)
        slot = lax.rem(memory.slot + pair.valid.astype(np.uint32), np.uint32(self.memory))
        return _Memory(steps, changes, inverse, gram, curvatures, (along, across), slot), product


def _products(rows: PyTree, vector: PyTree) -> AnyArray:
    def product(rows: AnyArray, x: AnyArray) -> AnyArray:
        if rows.size > _SMALL:
            return jnp.tensordot(rows, x, x.ndim)
        return (rows * x).sum(tuple(range(1, rows.ndim)))  # JAX 0.12 vectorises a small sum, but not a dot

    parts = each(product, rows, vector)
    return functools.reduce(operator.add, jax.tree.leaves(parts))


def _combined(weights: AnyArray, rows: AnyArray) -> AnyArray:
    if rows.size <= _SMALL or len(rows) > _UNROLLED:
        return jnp.tensordot(weights, rows, 1)
    return functools.reduce(operator.add, [weights[i] * rows[i] for i in range(len(rows))])
