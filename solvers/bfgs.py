"""Dense BFGS (Broyden, Fletcher, Goldfarb and Shanno, 1970), as in Nocedal and Wright, section 6.1.

After a step `s` that changes the gradient by `y`, the model `H` of the inverse Hessian becomes

    H + w r' + r w',    r = s / s'y,    w = (s + r y'H y) / 2 - H y
"""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray
from optcompile.base.hints import computed_once, when
from optcompile.base.trees import dot
from optcompile.core import Objective
from optcompile.core.coordinates import Form
from optcompile.core.size_check import check_fits
from optcompile.problem import Instance
from optcompile.solvers.parts.quasi_newton import Pair, QuasiNewton


class _Memory(NamedTuple):
    inverse: AnyArray  # H
    empty: AnyArray  # if so, H is yet to be set to a multiple of the identity


class BFGS(QuasiNewton):
    """Dense BFGS with a strong Wolfe line search, for up to a few thousand unknowns. It takes bounds.

    It forgets nothing, so on an ill-conditioned problem it needs fewer evaluations than `LBFGS`, at the
    price of an n by n matrix. `Success` means the same as for `LBFGS`.

    Example:
        >>> import optcompile as oc
        >>> problem = oc.OptimizationProblem(lambda u: (1 - u[0]) ** 2 + (u[1] - u[0] ** 2) ** 2, [0, 0])
        >>> oc.solve(problem, oc.BFGS()).u.round(6)
        array([1., 1.])
    """

    _form: ClassVar[Form] = "vector"

    def _check(self, instance: Instance) -> None:
        super()._check(instance)
        check_fits(instance, self, "its inverse Hessian", 2 * instance.model.size**2)

    def _empty(self, objective: Objective, u: AnyArray) -> _Memory:
        return _Memory(jnp.zeros((u.size, u.size), u.dtype), np.True_)

    def _propose(
        self,
        objective: Objective,
        memory: _Memory,
        forget: AnyArray,
        pair: Pair,
        scale: AnyArray,
        grad: AnyArray,
    ) -> tuple[_Memory, AnyArray]:
        empty = memory.empty | forget
        inverse = when(empty, lambda _: scale * jnp.eye(grad.size, dtype=grad.dtype), memory.inverse)
        ratio, image = pair.step / pair.curvature, inverse @ pair.change
        weight = 0.5 * (pair.step + dot(pair.change, image) * ratio) - image
        ratio, weight = jnp.where(pair.valid, ratio, 0), jnp.where(pair.valid, weight, 0)
        inverse = computed_once(inverse + (weight[:, None] * ratio + ratio[:, None] * weight))
        return _Memory(inverse, empty & ~pair.valid), inverse @ grad
