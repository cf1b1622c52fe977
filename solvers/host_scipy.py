"""`SciPy`: the methods of `scipy.optimize.minimize`, on the host, fed with compiled derivatives.

`SciPyLoop` runs the method, and `_Neighborhood` checks the point that it returns. `scipy.optimize` is slow to
import, so that waits until it is used.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from optcompile.base import checks
from optcompile.base.arrays import FALSE, TRUE
from optcompile.base.memory import require_bytes
from optcompile.core import Method, ProblemInfo, ReturnCode, Solver, Traits
from optcompile.core.host_method import HostMethod, HostObjective, KKTResiduals, Vector, Verdict
from optcompile.core.termination import verdict
from optcompile.solvers.interior_point import InteriorPoint
from optcompile.solvers.lbfgs import LBFGS

if TYPE_CHECKING:
    from scipy.optimize import NonlinearConstraint, OptimizeResult

_NO_LIMIT = 10**9  # SciPy's counters have 32 bits

# The check
_TOLERANCE = 5e-3  # SciPy's default tolerances leave about three digits of a well-scaled unknown right
_FINEST = 0.3  # the tolerance is at least the precision to this power
_LEAST_SIZE = 0.1  # of an unknown, as a fraction of the largest magnitude that it has had
_FEASIBLE = 1e-3  # the distance to the feasible set that is allowed, as a fraction of the tolerance

Rows = slice | np.ndarray  # of the constraints


class Features(NamedTuple):
    """What one of SciPy's methods takes, and how it reports."""

    derivative: str | None  # the highest that it uses, by the name of SciPy's argument
    options: str  # those that mean something where derivatives are exact, apart from the `limits`
    supports: tuple[str, ...] = ()
    limits: tuple[str, ...] = ("maxiter",)  # the options that limit the work
    exhausted: tuple[int, ...] = (1,)  # the statuses with which it reaches such a limit

    @property
    def known_options(self) -> list[str]:
        return [*self.limits, *self.options.split(), "disp"]


_BOUNDS = ("bounds",)
_BOTH = ("bounds", "constraints")
_TRUST_REGION = "initial_trust_radius max_trust_radius eta gtol inexact subproblem_maxiter return_all"
METHODS = {
    "Nelder-Mead": Features(
        derivative=None,
        options="xatol fatol adaptive initial_simplex return_all",
        supports=_BOUNDS,
        limits=("maxiter", "maxfev"),
        exhausted=(1, 2),
    ),
    "Powell": Features(
        None, "xtol ftol direc return_all", supports=_BOUNDS, limits=("maxiter", "maxfev"), exhausted=(1, 2)
    ),
    "COBYLA": Features(None, "rhobeg tol catol f_target", supports=_BOTH, exhausted=(3, 20)),
    "COBYQA": Features(
        derivative=None,
        options="f_target feasibility_tol initial_tr_radius final_tr_radius scale",
        supports=_BOTH,
        limits=("maxiter", "maxfev"),
        exhausted=(5, 6),
    ),
    "CG": Features("jac", "gtol norm c1 c2 return_all"),
    "BFGS": Features("jac", "gtol norm xrtol c1 c2 hess_inv0 return_all"),
    "L-BFGS-B": Features(
        "jac", "maxcor ftol gtol maxls iprint", supports=_BOUNDS, limits=("maxiter", "maxfun")
    ),
    "TNC": Features(
        derivative="jac",
        options="scale offset maxCGit eta stepmx accuracy minfev ftol xtol gtol rescale",
        supports=_BOUNDS,
        limits=("maxfun",),
        exhausted=(3,),
    ),
    "SLSQP": Features("jac", "ftol iprint", supports=_BOTH, exhausted=(9,)),
    "Newton-CG": Features("hessp", "xtol c1 c2 return_all"),
    "trust-ncg": Features("hessp", _TRUST_REGION),
    "trust-krylov": Features("hessp", _TRUST_REGION),
    "dogleg": Features("hess", _TRUST_REGION),
    "trust-exact": Features("hess", _TRUST_REGION),
    "trust-constr": Features(
        derivative="hessp",
        options="gtol xtol barrier_tol sparse_jacobian initial_tr_radius initial_constr_penalty verbose "
        "initial_barrier_parameter initial_barrier_tolerance factorization_method",
        supports=_BOTH,
        exhausted=(0,),
    ),
}
_MATRIX_FREE = ("CG", "L-BFGS-B", "TNC", "Newton-CG", "trust-ncg", "trust-krylov", "trust-constr")


def canonical_name(method: str) -> str:
    """A method's name as `METHODS` has it, whatever its case."""
    return next((name for name in METHODS if name.lower() == str(method).lower()), method)


def methods_with(feature: str) -> str:
    return ", ".join(repr(name) for name, method in METHODS.items() if feature in method.supports)


class SciPy(Solver):
    """A method of `scipy.optimize.minimize`: SciPy's own loop on the host, fed with compiled derivatives.

    SciPy stops by its own tolerances, which are loose and depend on units, so its answer is checked.
    `Success` means that our own solver, from there, ends at a minimum within 0.5% of each unknown, or within
    `reltol` if that is given. For a method without derivatives, it means that no feasible move of one unknown
    by twice that much lowers the objective. A claim that fails the check is `Stalled`.

    It takes the options of `solve` apart from `donate` and `checkpoint`, but does not run under `jit`, in
    batches, or inside another solver.

    Args:
        method: Such as `"L-BFGS-B"`, `"SLSQP"` or `"trust-exact"`.
        **options: The method's `options` in SciPy, such as `maxcor=20`, and `tol`.

    Example:
        >>> import optcompile as oc
        >>> problem = oc.OptimizationProblem(lambda u: ((u - 3) ** 2).sum(), [0, 0], ub=[2, 9])
        >>> oc.solve(problem, oc.SciPy("L-BFGS-B")).u.round(4)
        array([2., 3.])
    """

    method: str
    options: tuple[tuple[str, Any], ...]

    def __init__(self, method: str = "L-BFGS-B", **options: Any) -> None:
        name = canonical_name(method)
        checks.check_choice("method", name, METHODS)
        options = {**(options.pop("options", None) or {}), **options}
        checks.check_names(options, [*METHODS[name].known_options, "tol"], f"{method} option")
        self.__dict__.update(method=name, options=tuple(options.items()))

    def __repr__(self) -> str:
        return f"SciPy({', '.join([repr(self.method), *(f'{k}={v!r}' for k, v in self.options)])})"

    def _method(self, problem: ProblemInfo) -> Method:
        for feature, where, given in (
            ("constraints", "cons", problem.model.constrained),
            ("bounds", "lb, ub or fixed", problem.bounded),
        ):
            if given and feature not in METHODS[self.method].supports:
                raise ValueError(
                    f"{self} cannot honour the {feature} in {where}; use one of {methods_with(feature)}."
                )
        method = SciPyLoop(self.method, self.options)
        method.check_room(problem.model.size)
        problem.require_support(self, constraints=True)
        return method


class SciPyLoop(HostMethod):
    method: str
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def features(self) -> Features:
        return METHODS[self.method]

    @property
    def traits(self) -> Traits:
        return Traits(needs=frozenset({"gradient" if self.features.derivative else "value"}))

    def check_room(self, size: int) -> None:
        if self.method not in _MATRIX_FREE:
            what = f"its matrices with {size:,} unknowns"
            require_bytes(
                2 * 8 * size**2, f"SciPy's {self.method}", what, "Use L-BFGS-B, which keeps no matrix."
            )

    def run(
        self, objective: HostObjective, reltol: float | None, iterated: Callable[[Vector], None]
    ) -> Verdict:
        options = dict.fromkeys(self.features.limits, _NO_LIMIT) | dict(self.options)
        if reltol is not None:  # most tolerances are on the value, which changes as the square of a step
            options.setdefault("tol", float(reltol) ** (2 if self.features.derivative else 1))
        tol = options.pop("tol", None)
        if tol == 0 and self.method in ("COBYLA", "COBYQA"):  # a radius must be positive
            tol = objective.eps
        is_equality = np.equal(*objective.constraint_bounds)
        groups = [np.flatnonzero(rows) for rows in (is_equality, ~is_equality) if rows.any()]
        result = self.minimize(
            objective, groups, tol=tol, options=options, callback=lambda x, *_: iterated(x)
        )
        return self.claim(result)

    def minimize(
        self, objective: HostObjective, groups: Sequence[Rows], differenced: bool = False, **arguments: Any
    ) -> "OptimizeResult":
        """SciPy's result, with one of its constraints for each group of rows."""
        from scipy import optimize

        derivative = None if differenced else self.features.derivative
        if derivative is None:
            arguments.update(fun=objective.value)
        else:
            arguments.update(fun=_continued(objective), jac=True)
        if derivative in ("hess", "hessp"):
            arguments[derivative] = objective.hessian if derivative == "hess" else objective.hvp
        return optimize.minimize(
            x0=objective.start,
            method=self.method,
            bounds=optimize.Bounds(objective.lower, objective.upper) if objective.bounded else None,
            constraints=[_constraint(objective, rows, derivative) for rows in groups],
            **arguments,
        )

    def claim(self, result: "OptimizeResult") -> Verdict:
        """SciPy's own verdict."""
        if result.success:
            code = ReturnCode.Success
        elif result.get("status") in self.features.exhausted:
            code = ReturnCode.MaxIters
        else:
            code = ReturnCode.Stalled
        return Verdict(np.asarray(result.x, float), code, f'SciPy says "{str(result.message).strip(" .:")}"')

    def kkt_residuals(
        self, objective: HostObjective, x: Vector, largest: Vector, reltol: float | None
    ) -> KKTResiduals:
        near = _Neighborhood(objective, x, largest, reltol)
        return near.kkt_residuals() if self.features.derivative else near.feasibility_by_values()

    def checked(
        self, objective: HostObjective, claim: Verdict, largest: Vector, reltol: float | None
    ) -> Verdict:
        if claim.code == ReturnCode.MaxIters:
            return claim._replace(message=f"Reached a limit in the method's options: {claim.message}.")
        near = _Neighborhood(objective, claim.x, largest, reltol)
        claims_success = claim.code == ReturnCode.Success
        has_gradient = self.features.derivative is not None
        evidence = near.evidence() if has_gradient else near.evidence_by_values(claims_success)
        code = ReturnCode(int(verdict.decide(evidence)))

        if evidence.violation > 1:
            message: str | None = f"The constraints are not met; see `violation`. {claim.message}."
        elif reltol == 0:
            code = ReturnCode.Stalled
            message = f"{claim.message}; with reltol=0 no convergence test runs."
        elif code == ReturnCode.Success:
            message = None if has_gradient else "No move of one unknown lowers the objective."
        else:
            remedy = "Tighten its tolerance, or rescale the objective and the unknowns"
            if has_gradient and not claims_success:
                remedy = "Check the gradient: it may be wrong, or the objective may be noisy or have a kink"
            message = f"{claim.message}, at a point that is no minimum. {remedy}."
        return Verdict(x=claim.x, code=code, message=message)


# Some methods overstep the bounds, where no function may be evaluated. There each is continued linearly.


def _continued(objective: HostObjective) -> Callable[[Vector], tuple[float, Vector]]:
    def value_and_grad(x: Vector) -> tuple[float, Vector]:
        value, grad = objective.value_and_grad(x)
        outside = x - objective.project(x)
        return value + grad @ outside if outside.any() else value, grad

    return value_and_grad if objective.bounded else objective.value_and_grad


def _constraint(objective: HostObjective, rows: Rows, derivative: str | None) -> "NonlinearConstraint":
    from scipy.optimize import NonlinearConstraint

    def values(x: Vector) -> Vector:
        outside = x - objective.project(x)
        beyond = objective.constraint_jacobian(x) @ outside if derivative and outside.any() else 0
        return (objective.constraints(x) + beyond)[rows]

    low, high = objective.constraint_bounds
    jac = (lambda x: objective.constraint_jacobian(x)[rows]) if derivative else "2-point"
    hess = "2-point" if derivative == "hessp" else None
    return NonlinearConstraint(values, low[rows], high[rows], jac=jac, hess=hess)


class _Neighborhood:
    """The box `x +- radius`. SciPy's answer `x` is right if a minimum lies within it."""

    def __init__(self, objective: HostObjective, x: Vector, largest: Vector, reltol: float | None) -> None:
        self.objective = objective
        self.x = x
        self.tolerance = max(_TOLERANCE if reltol is None else float(reltol), objective.eps**_FINEST)
        size = np.maximum(np.abs(x), _LEAST_SIZE * largest)
        self.size = np.where(size > 0, size, 1)
        self.radius = self.tolerance * self.size
        self.constrained = bool(objective.constraint_bounds[0].size)

    def _violations(self, x: Vector) -> Vector:
        if not self.constrained:
            return np.zeros(0)
        values = self.objective.constraints(x)
        low, high = self.objective.constraint_bounds
        return np.maximum(np.maximum(low - values, values - high), 0)

    # With derivatives

    def evidence(self) -> verdict.Evidence:
        """From a solve of our own, which starts at `x` and must end within the box."""
        residuals = self.kkt_residuals()
        solver = InteriorPoint() if self.constrained else LBFGS()
        minimum, code = self.objective.refine(solver, self.x, residuals.multipliers)
        converged = code == ReturnCode.Success and bool((np.abs(minimum - self.x) <= self.radius).all())
        return _evidence(converged, residuals.feasible, infeasible_problem=code == ReturnCode.Infeasible)

    def kkt_residuals(self) -> KKTResiduals:
        objective = self.objective
        violations = self._violations(self.x)
        _, grad = objective.value_and_grad(self.x)
        multipliers = allowed = np.zeros(0)
        if self.constrained:
            jacobian = objective.constraint_jacobian(self.x)
            multipliers = self._multipliers(grad, jacobian)
            grad = grad - multipliers @ jacobian
            allowed = np.abs(jacobian) @ self.size * max(_FEASIBLE * self.tolerance, 8 * objective.eps)
        active = np.where(grad > 0, self.x <= objective.lower, self.x >= objective.upper) & np.isfinite(grad)
        return KKTResiduals(
            optimality=np.abs(np.where(active, 0, grad)).max(),
            violation=violations.max(initial=0),
            multipliers=multipliers,
            feasible=bool((violations <= allowed).all()),
        )

    def _multipliers(self, grad: Vector, jacobian: np.ndarray) -> Vector:
        """Least-squares estimates: minimise `|g - N'w|` over `w >= 0`.

        The rows of `N` are the inward normals of the constraints and bounds that are active within the box.
        """
        from scipy.optimize import nnls

        values = self.objective.constraints(self.x)
        low, high = self.objective.constraint_bounds
        reach = np.abs(jacobian) @ self.radius
        at_lower = self.x - self.objective.lower <= self.radius
        at_upper = self.objective.upper - self.x <= self.radius
        active = np.concatenate([values - low <= reach, high - values <= reach, at_lower, at_upper])
        identity = np.eye(self.x.size)
        normals = np.concatenate([jacobian, -jacobian, identity, -identity])[active] * self.size

        # Both sides are scaled to about one, so that the units of the functions do not matter.
        lengths = np.linalg.norm(normals, axis=1)
        target = grad * self.size
        scale = np.abs(target).max()
        weights = np.zeros(active.size)
        if active.any() and np.isfinite(lengths).all() and 0 < scale < np.inf:
            lengths[lengths == 0] = 1
            weights[active] = nnls(normals.T / lengths, target / scale)[0] * scale / lengths
        return weights[: values.size] - weights[values.size : 2 * values.size]

    # Without derivatives

    def evidence_by_values(self, claims_success: bool) -> verdict.Evidence:
        feasible = self.feasibility_by_values().feasible
        return _evidence(claims_success and self._is_lowest(), feasible, infeasible_problem=not feasible)

    def feasibility_by_values(self) -> KKTResiduals:
        violations = self._violations(self.x)
        allowed = np.zeros_like(violations)
        if violations.any():
            values = self.objective.constraints(self.x)
            changes = [np.abs(self.objective.constraints(x) - values) for x in self._probes()]
            allowed = _FEASIBLE * self.x.size * np.max([allowed, *changes], axis=0)
        return KKTResiduals(
            optimality=np.nan,
            violation=violations.max(initial=0),
            multipliers=None,
            feasible=bool((violations <= allowed).all()),
        )

    def _is_lowest(self) -> bool:
        """Whether no probe is lower beyond rounding, and as feasible."""
        value = self.objective.value(self.x)
        violations = self._violations(self.x)
        lower = value - 4 * self.objective.eps * abs(value)
        return not any(
            self.objective.value(x) < lower and (self._violations(x) <= violations).all()
            for x in self._probes()
        )

    def _probes(self) -> Iterator[Vector]:
        """The point with one unknown moved by twice the radius, unless a bound keeps it within the box."""
        for index, step in itertools.product(range(self.x.size), (2, -2)):
            x = self.x.copy()
            x[index] += step * self.radius[index]
            x = self.objective.project(x)
            if abs(x[index] - self.x[index]) > self.radius[index]:
                yield x


def _evidence(converged: bool, feasible: bool, infeasible_problem: bool) -> verdict.Evidence:
    return verdict.Evidence(
        converged=TRUE if converged else FALSE,
        exhausted=TRUE,
        violation=0.0 if feasible and not infeasible_problem else np.inf,
        least_violation=TRUE if infeasible_problem else FALSE,
    )
