"""`Jaxopt`: a JAXopt solver's `init_state` and `update` inside the compiled loop."""

import dataclasses
import inspect
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from optcompile.base import checks
from optcompile.base.arrays import PyTree
from optcompile.base.trees import conform, settle
from optcompile.core import (
    Method,
    Objective,
    Outcome,
    Point,
    ProblemInfo,
    Solver,
    SolverState,
    Tolerances,
    Traits,
    traced,
)
from optcompile.core.method import DEFAULT_MAXITERS
from optcompile.core.stepping import Stepping

_CLAIM = 1e-5  # the least `reltol` where JAXopt has a `tol` of its own

_SUPPLIED = {  # JAXopt's arguments that are not the user's to give, and what stands for each
    "fun": "the problem's objective is used",
    "residual_fun": "the problem's residual is used",
    "value_and_grad": "give the problem a `grad`",
    "has_aux": "give it to the problem",
    "projection": "give the problem `lb` and `ub`",
    "prox": "it would change the objective unseen; give the problem `lb` and `ub`",
    "implicit_diff": "`solve` has derivatives of its own",
    "implicit_diff_solve": "`solve` has derivatives of its own",
    "jit": "the whole loop is compiled",
    "unroll": "the whole loop is compiled",
}


class _State(NamedTuple):
    inner: PyTree


class Jaxopt(Solver):
    """A JAXopt solver (Blondel and others, 2022) inside the compiled loop. It needs the `jaxopt` extra.

    JAXopt's own test, an absolute threshold on the gradient, is not trusted: the solver runs until the Newton
    step is within `reltol`. `jaxopt.LBFGSB` and `jaxopt.ProjectedGradient` take bounds,
    the stochastic solvers take minibatches, and `GaussNewton` and `LevenbergMarquardt` take least squares.

    Args:
        cls: The class, such as `jaxopt.LBFGS`, `jaxopt.NonlinearCG` or `jaxopt.GradientDescent`.
        **options: Its arguments, without the function. `maxiter` is the default for `maxiters`. With `tol`,
            the test runs as soon as JAXopt's error is below it, and asks for five digits.
    """

    cls: Any
    options: tuple[tuple[str, Any], ...]
    stepsize: Any  # kept apart from the options, as are the next two, so that new values compile nothing
    tol: Any
    maxiter: Any = traced(DEFAULT_MAXITERS)

    def __init__(self, cls: type, /, **options: Any) -> None:
        _check_class(cls)
        known = {field.name: str(field.type) for field in dataclasses.fields(cls)}
        for name in options.keys() & _SUPPLIED:
            raise TypeError(f"Jaxopt takes no option {name!r}: {_SUPPLIED[name]}.")
        checks.check_names(options, [x for x in known if x not in _SUPPLIED], f"{cls.__name__} option")
        inspect.signature(cls).bind(**dict.fromkeys(known.keys() & _SUPPLIED), **options)
        maxiter = checks.check_count("maxiter", options.pop("maxiter", DEFAULT_MAXITERS))
        tol = options.pop("tol", 0.0)
        checks.check_number("tol", tol)
        stepsize = options.get("stepsize")
        fixed = isinstance(stepsize, float) and stepsize > 0 and "Callable" in known["stepsize"]
        self.__dict__.update(
            cls=cls,
            stepsize=options.pop("stepsize") if fixed else None,
            tol=float(tol),
            maxiter=maxiter,
            options=tuple(sorted(options.items())),
        )

    def __repr__(self) -> str:
        usual = {"stepsize": None, "tol": 0.0, "maxiter": DEFAULT_MAXITERS}
        given = [*self.options, *((k, getattr(self, k)) for k, v in usual.items() if getattr(self, k) != v)]
        return f"Jaxopt({', '.join([self.cls.__name__, *(f'{k}={v!r}' for k, v in given)])})"

    def _takes(self, name: str) -> bool:
        return name in self.cls.__dataclass_fields__ or name in inspect.signature(self.cls.update).parameters

    @property
    def _is_stochastic(self) -> bool:
        return hasattr(self.cls, "run_iterator")

    def _method(self, problem: ProblemInfo) -> Method:
        if problem.bounded and not (self._takes("bounds") or self._takes("projection")):
            raise ValueError(
                f"{self} cannot honour the bounds in lb, ub or fixed; use Jaxopt(jaxopt.LBFGSB) or LBFGS()."
            )
        if self._takes("residual_fun") and problem.model.loss != "linear":
            raise ValueError(
                f"{self} needs a LeastSquaresProblem with loss='linear'; use Jaxopt(jaxopt.LBFGS)."
            )
        problem.require_support(self, minibatches=self._is_stochastic)
        return _JaxoptStepping(solver=self).suited_to(problem)

    def _build(self, objective: Objective) -> tuple[Any, tuple[Any, ...]]:
        """JAXopt's solver, and what its methods take after the unknowns and the state."""

        def residual(u: PyTree) -> Array:
            return objective.residuals(objective.call("value", u))

        def value_and_grad(u: PyTree) -> tuple[Array, PyTree]:
            point = objective.evaluate(u)
            return point.value, point.grad

        options = dict(self.options)
        if self._takes("residual_fun"):
            options["residual_fun"] = residual
        else:
            options.update(fun=value_and_grad, value_and_grad=True)
        if self.stepsize is not None:  # JAXopt would test a number with a Python `if`
            options["stepsize"] = lambda _: self.stepsize
        if self._takes("projection"):
            options["projection"] = lambda u, _: objective.project(u)
        box = (objective.lower, objective.upper) if objective.bounded else None
        return self.cls(**options), (box,) * (self._takes("bounds") or self._takes("hyperparams_prox"))

    def init(self, objective: Objective, point: Point) -> _State:
        solver, extra = self._build(objective)
        return _State(settle(solver.init_state(point.u, *extra), objective.dtype))

    def step(self, objective: Objective, point: Point, state: _State) -> tuple[Point, _State]:
        solver, extra = self._build(objective)
        u, inner = solver.update(point.u, state.inner, *extra)
        return objective.evaluate(u), _State(conform(inner, state.inner, repr(self.cls)))


class _JaxoptStepping(Stepping):
    solver: Jaxopt

    @property
    def traits(self) -> Traits:
        return Traits(form="real", maxiters=self.solver.maxiter, stochastic=self.solver._is_stochastic)

    def claims_convergence(self, state: _State) -> Array:
        return state.inner.error < self.solver.tol

    def advance(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> SolverState:
        return super().advance(
            objective, dataclasses.replace(tolerances, reltol=self._reltol(tolerances)), current
        )

    def result(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> Outcome:
        return super().result(objective, tolerances, current)._replace(reltol=self._reltol(tolerances))

    def _reltol(self, tolerances: Tolerances) -> Array:
        loosened = (self.solver.tol > 0) & (tolerances.reltol > 0)
        return jnp.where(loosened, jnp.maximum(tolerances.reltol, _CLAIM), tolerances.reltol)


def _check_class(cls: Any) -> None:
    stepping = all(hasattr(cls, name) for name in ("init_state", "update", "__dataclass_fields__"))
    if stepping and not isinstance(cls, type):
        name = type(cls).__name__
        raise TypeError(f"cls must be the class, not an instance; write Jaxopt(jaxopt.{name}, **options).")
    fields = cls.__dataclass_fields__.keys() if stepping else set()
    if not ("residual_fun" in fields or {"fun", "value_and_grad", "tol"} <= fields):
        raise TypeError(
            f"cls must be a JAXopt minimiser with init_state and update, such as jaxopt.LBFGS, not "
            f"{cls!r:.70}. To install JAXopt, run `pip install optcompile[jaxopt]`."
        )
