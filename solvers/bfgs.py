"""Dense BFGS (Broyden, Fletcher, Goldfarb and Shanno, 1970), as in Nocedal and Wright, algorithm 6.1.

After a step `s` that changes the gradient by `y`, the approximation `H` of the inverse Hessian becomes

    H + w r' + r w',    r = s / s'y,    w = (s + r y'H y) / 2 - H y

which is their equation 6.17, multiplied out. The line search, the bounds and the scaling are in `lbfgs.py`.
"""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from optcompile.base.arrays import TRUE
from optcompile.base.hints import computed_once, when
from optcompile.base.trees import dot
from optcompile.core import Method, Objective, ProblemInfo, Solver
from optcompile.core.descent import Descent
from optcompile.core.objective import Form
from optcompile.solvers.lbfgs import InverseHessian, Pair, QuasiNewton


class BFGS(Solver):
    """Dense BFGS with a strong Wolfe line search, for up to a few thousand unknowns. It takes bounds.

    It forgets nothing, so on an ill-conditioned problem it needs fewer evaluations than `LBFGS`, at the
    price of an n by n matrix. `Success` means the same as for `LBFGS`.

    Example:
        >>> import optcompile as oc
        >>> problem = oc.OptimizationProblem(lambda u: (1 - u[0]) ** 2 + (u[1] - u[0] ** 2) ** 2, [0, 0])
        >>> oc.solve(problem, oc.BFGS()).u.round(6)
        array([1., 1.])
    """

    def _method(self, problem: ProblemInfo) -> Method:
        problem.require_support(self)
        problem.require_room(self, "its inverse Hessian", 2 * problem.model.size**2)
        return Descent.of(QuasiNewton(FullMatrix()), problem)


class _Memory(NamedTuple):
    inverse: Array  # H
    empty: Array  # if so, H is yet to be set to a multiple of the identity


class FullMatrix(InverseHessian):
    form: ClassVar[Form] = "vector"

    def empty(self, objective: Objective, u: Array) -> _Memory:
        return _Memory(inverse=jnp.zeros((u.size, u.size), u.dtype), empty=TRUE)

    def updated(
        self, objective: Objective, memory: _Memory, forget: Array, pair: Pair, gamma: Array, gradient: Array
    ) -> _Memory:
        empty = memory.empty | forget
        inverse = when(empty, lambda _: gamma * jnp.eye(gradient.size, dtype=gradient.dtype), memory.inverse)
        h_y = inverse @ pair.change
        r = pair.step / pair.curvature
        w = 0.5 * (pair.step + dot(pair.change, h_y) * r) - h_y
        r = jnp.where(pair.valid, r, 0)
        w = jnp.where(pair.valid, w, 0)
        inverse = computed_once(inverse + (w[:, None] * r + r[:, None] * w))
        return _Memory(inverse=inverse, empty=empty & ~pair.valid)

    def times(self, memory: _Memory, gamma: Array, gradient: Array) -> Array:
        return memory.inverse @ gradient
