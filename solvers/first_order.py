"""Solvers that follow an Optax transformation of the gradient: `Optax`, `GradientDescent` and `Adam`."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from optcompile.base.arrays import PyTree, cast
from optcompile.base.checks import check_flag, check_number
from optcompile.base.trees import dot, each
from optcompile.core import Method, Objective, Point, ProblemInfo, Solver
from optcompile.core.stepping import Stepping

Schedule = Callable[[Array], Array]

_MISSING_ARGUMENT = ("required keyword-only", "must be provided", "required positional")  # in an error


def _optax() -> Any:
    import optax  # slow to import, and most solves do without it

    return optax


class _Transformed(Solver):
    """`u += transformation(gradient)`, projected onto the bounds."""

    def _method(self, problem: ProblemInfo) -> Method:
        problem.require_support(self, minibatches=True)
        return Stepping(solver=self, form="arrays").suited_to(problem)

    def _transformation(self) -> Any:
        raise NotImplementedError

    def _extra_arguments(self, objective: Objective, point: Point) -> dict[str, Any]:
        return {}

    def init(self, objective: Objective, point: Point) -> PyTree:
        return self._transformation().init(point.u)

    def step(self, objective: Objective, point: Point, state: PyTree) -> tuple[Point, PyTree]:
        extra = self._extra_arguments(objective, point)
        updates, state = self._transformation().update(point.grad, state, point.u, **extra)
        return objective.evaluate(each(lambda x, dx: x + cast(dx, x.dtype), point.u, updates)), state


def _check_rate(rate: Any) -> None:
    if not callable(rate):
        check_number("learning_rate", rate)


class GradientDescent(_Transformed):
    """Gradient descent with momentum, with the numbers of `optax.sgd`. Bounds are met by projection.

    `m = g + momentum * m`, then `u -= learning_rate * m`.

    Attributes:
        learning_rate: A number, or an Optax schedule.
        momentum: The decay of past gradients, from 0 to below 1.
        nesterov: Whether to step by `g + momentum * m` instead (Sutskever and others, 2013).
    """

    learning_rate: float | Schedule
    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        _check_rate(self.learning_rate)
        check_number("momentum", self.momentum, below=1)
        check_flag("nesterov", self.nesterov)

    def _transformation(self) -> Any:
        return _optax().sgd(self.learning_rate, self.momentum, self.nesterov)


class Adam(_Transformed):
    """Adam (Kingma and Ba, 2015), with the numbers of `optax.adamw`. Bounds are met by projection.

    With `m` and `v` the debiased running means of `g` and `g**2`,
    `u -= learning_rate * (m / (sqrt(v) + eps) + weight_decay * u)`.

    Attributes:
        learning_rate: A number, or an Optax schedule.
        b1: The decay of `m`.
        b2: The decay of `v`.
        eps: Added to the denominator.
        weight_decay: Decoupled weight decay (Loshchilov and Hutter, 2019).
    """

    learning_rate: float | Schedule = 1e-3
    b1: float = 0.9
    b2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        _check_rate(self.learning_rate)
        check_number("b1", self.b1, below=1)
        check_number("b2", self.b2, below=1)
        check_number("eps", self.eps)
        check_number("weight_decay", self.weight_decay)

    def _transformation(self) -> Any:
        return _optax().adamw(self.learning_rate, self.b1, self.b2, self.eps, weight_decay=self.weight_decay)


class Optax(_Transformed):
    """Any Optax transformation. Bounds are met by projection.

    One that asks for `value`, `grad` or `value_fn`, as line searches and `reduce_on_plateau` do, gets them.

    Attributes:
        transformation: Such as `optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))`.
    """

    transformation: Any

    def __post_init__(self) -> None:
        if not all(callable(getattr(self.transformation, name, None)) for name in ("init", "update")):
            remedy = (
                "call it, as in optax.adam(1e-3)"
                if inspect.isfunction(self.transformation)
                else "it needs init and update"
            )
            raise TypeError(
                f"transformation must be an Optax transformation, not {self.transformation!r:.60}; {remedy}."
            )

    def _method(self, problem: ProblemInfo) -> Method:
        """A transformation may treat the leaves of `u0` by name, so it gets them in that structure."""
        return Solver._method(self, problem)

    def _transformation(self) -> Any:
        return _optax().with_extra_args_support(self.transformation)

    def _extra_arguments(self, objective: Objective, point: Point) -> dict[str, Any]:
        @jax.custom_jvp
        def value_fn(u: PyTree) -> Array:
            return objective.evaluate(u).value

        @value_fn.defjvp
        def _(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[Array, Array]:
            there = objective.evaluate(*primals)
            slope = each(lambda g, x, inside: jnp.where(x == inside, g, 0), there.grad, *primals, there.u)
            return there.value, cast(dot(slope, *tangents), there.value.dtype)

        # Optax's line searches conjugate this themselves, since they expect what `jax.grad` gives.
        return {"value": point.value, "grad": each(jnp.conj, point.grad), "value_fn": value_fn}

    def step(self, objective: Objective, point: Point, state: PyTree) -> tuple[Point, PyTree]:
        try:
            return super().step(objective, point, state)
        except (TypeError, ValueError) as error:
            if not any(hint in str(error) for hint in _MISSING_ARGUMENT):
                raise
            raise TypeError(
                "This transformation needs more than Optax(...) can give, which is the gradient, the "
                f"parameters, value, grad and value_fn: {error}. Write a Solver that passes it."
            ) from error
