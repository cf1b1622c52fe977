"""`derivatives`: a problem's value and derivatives, compiled, for a loop that the user writes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from optcompile.base.arrays import AnyArray, Leaves, PyTree, cast, flatten_real, on_host, permuted
from optcompile.base.context import own_precision, precision, transforming
from optcompile.core import Objective
from optcompile.core.objective import hessian
from optcompile.core.problem_info import require_room
from optcompile.problem import Model, OptimizationProblem, instance_of
from optcompile.problem.conversion import read_array
from optcompile.problem.model import WHOLE
from optcompile.problem.names import element_order
from optcompile.xla.functions import Compiled


def _value(objective: Objective, u: Leaves, sign: Array) -> Array:
    return sign * objective.call("value", u).value


def _value_and_grad(objective: Objective, u: Leaves, sign: Array) -> tuple[Array, Leaves]:
    out, grad = objective.call("gradient", u)
    return sign * out.value, [sign * leaf for leaf in grad]


def _hvp(objective: Objective, u: Leaves, v: Leaves, sign: Array) -> Leaves:
    return [sign * leaf for leaf in objective.replace(fixed=None).uncounted_hvp(u, v)]


def _hessian(objective: Objective, u: Leaves, sign: Array) -> Array:
    return sign * hessian(objective, flatten_real(u, objective.dtype))


def _jacobian(objective: Objective, u: Leaves, sign: Array) -> Array:
    return objective.call("jacobian", u)[1].T


class Derivatives:
    """Compiled functions of `u`, which is shaped like `u0`. Each compiles at its first call.

    They are those of the objective as written: in its own sign, on all of any minibatch data, with the
    problem's first `state`, and whatever the bounds and `fixed`. NumPy in gives NumPy out. They also work
    under `jit` and `vmap`.

    Matrices have a column for each number in `u`, in the order of `u0`, which for a dict is that in which
    its keys were written. A complex array counts as its real parts, then its imaginary parts. The rows of a
    Jacobian have the order of `sol.residual`, and then there is one for each prior.
    """

    def __init__(self, problem: OptimizationProblem) -> None:
        self._problem = problem
        self._instance = instance_of(problem).unbounded()
        model = self._instance.model
        self._rows = model.on_whole_data().residual_count  # this refuses a Stream now
        self._unknowns = model.unknowns
        self._sign = np.int8(model.signed(1))
        self._programs: dict[Any, Compiled] = {}

    def value(self, u: PyTree) -> AnyArray:
        """The objective."""
        return self._call(_value, "value", u=u)

    def grad(self, u: PyTree) -> PyTree:
        """The gradient, shaped like `u`. A complex one points uphill."""
        return self.value_and_grad(u)[1]

    def value_and_grad(self, u: PyTree) -> tuple[AnyArray, PyTree]:
        """Both, for the price of the gradient."""
        value, grad = self._call(_value_and_grad, "gradient", u=u)
        return value, self._unknowns.unflatten(grad)

    def hvp(self, u: PyTree, v: PyTree) -> PyTree:
        """The Hessian times `v`, without forming it; by differences where JAX has no second derivative."""
        return self._unknowns.unflatten(self._call(_hvp, "hvp", u=u, v=v))

    def hessian(self, u: PyTree) -> AnyArray:
        """The Hessian, as one square matrix."""
        self._check_room("hessian", self._instance.model.size, "Use hvp, which forms no matrix.")
        return self._in_order(self._call(_hessian, "hvp", u=u), axes=(0, 1))

    def jacobian(self, u: PyTree) -> AnyArray:
        """For least squares, the Jacobian as one matrix: a row for each residual, zero where it is masked."""
        if self._instance.model.loss is None:
            raise TypeError("jacobian needs a LeastSquaresProblem; this objective is a scalar, so use grad.")
        self._check_room("jacobian", self._rows, "Use grad or hvp, which form no matrix.")
        return self._in_order(self._call(_jacobian, "jacobian", u=u), axes=(1,))

    def __repr__(self) -> str:
        return f"derivatives({self._problem!r})"

    @functools.cached_property
    def _order(self) -> np.ndarray:
        return element_order(self._unknowns.tree)

    def _in_order(self, matrix: AnyArray, axes: tuple[int, ...]) -> AnyArray:
        if not self._unknowns.template.orders:
            return matrix
        with own_precision():
            return permuted(matrix, self._order, axes)

    def _check_room(self, name: str, rows: int, advice: str) -> None:
        numbers = 2 * rows * self._instance.model.size  # the matrix and its transpose
        require_room(self._instance, name, f"a matrix of {rows:,} rows", numbers, advice)

    def _call(self, fn: Callable[..., PyTree], needs: str, **given: PyTree) -> PyTree:
        if transforming():  # the caller's precision then decides, so the instance may be another
            instance = instance_of(self._problem).unbounded()
            args = [_read(name, tree, instance.model) for name, tree in given.items()]
            return Compiled(instance, fn, [WHOLE + needs])(*args, self._sign)
        instance = self._instance
        with precision(instance.model.x64):
            args = [_read(name, tree, instance.model) for name, tree in given.items()]
            of_jax = [isinstance(leaf, Array) for leaves in args for leaf in leaves]
            on_device = any(of_jax[: len(args[0])])  # `u` decides the kind of the result
            key = fn, on_device, any(of_jax)
            if key not in self._programs:
                self._programs[key] = Compiled(instance, fn, [WHOLE + needs], on_device=on_device)
            program = self._programs[key]
            if program.placement.sharded or any(of_jax):
                shardings = list(map(program.placement.sharding, instance.inputs.u0))
                args = [list(map(program.placement.put, leaves, shardings)) for leaves in args]
        result = program(*args, self._sign)
        return result if on_device else jax.tree.map(lambda x: on_host(x)[()], result)


def _read(name: str, tree: PyTree, model: Model) -> Leaves:
    """An argument that must be shaped like `u0`, as a program takes it."""
    try:
        parts = model.unknowns.template.arrays(tree)
    except ValueError as error:
        raise ValueError(f"{name} must have the structure of u0: {error}") from None
    leaves = [read_array(x, name, copy=False) for x in parts]
    for leaf, like in zip(leaves, model.unknowns.likes, strict=True):
        if leaf.shape != like.shape or (leaf.dtype.kind == "c" and like.dtype.kind != "c"):
            raise ValueError(
                f"{name} must be shaped like u0, but has {leaf.dtype}{list(leaf.shape)} where u0 has "
                f"{like.dtype}{list(like.shape)}."
            )
    return model.unknowns.join(map(cast, leaves, model.unknowns.dtypes))


def derivatives(problem: OptimizationProblem) -> Derivatives:
    """Compiled `value`, `grad`, `value_and_grad`, `hvp`, `hessian` and, for least squares, `jacobian`.

    Example:
        >>> import numpy as np, optcompile as oc
        >>> cubic = oc.derivatives(oc.OptimizationProblem(lambda u: (u**3).sum(), np.zeros(2)))
        >>> cubic.grad([1.0, 2.0])
        array([ 3., 12.])
    """
    return Derivatives(problem)
