"""`SciPy`: the methods of `scipy.optimize.minimize`, on the host, fed with compiled derivatives."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from optcompile.base import checks
from optcompile.base.arrays import FALSE, TRUE
from optcompile.base.memory import require_bytes
from optcompile.core import Method, ProblemInfo, ReturnCode, Solver, Traits
from optcompile.core.host_method import HostMethod, HostObjective, KKTResiduals, Vector, Verdict
from optcompile.core.termination import verdict
from optcompile.solvers.interior_point import InteriorPoint
from optcompile.solvers.lbfgs import LBFGS
from optcompile.solvers.parts.peer_answers import PeerAnswer

_NO_LIMIT = 10**9  # SciPy's counters have 32 bits
_PEER_TOLERANCE = 5e-3  # SciPy's default tolerances leave about three digits of a well-scaled unknown right
_FINEST = 0.3  # the check resolves no less than the precision to this power


class Features(NamedTuple):
    """What one of SciPy's methods takes, and how it reports."""

    derivative: str | None  # the highest that it uses, by the name of SciPy's argument
    supports: tuple[str, ...]
    limits: tuple[str, ...]  # its options that limit the work
    exhausted: tuple[int, ...]  # the statuses with which it reaches one
    options: str  # the others that mean something where derivatives are exact


_BOX, _ALL = ("bounds",), ("bounds", "constraints")
_TRUST = "initial_trust_radius max_trust_radius eta gtol inexact subproblem_maxiter return_all"
METHODS = {
    "Nelder-Mead": Features(
        None, _BOX, ("maxiter", "maxfev"), (1, 2), "xatol fatol adaptive initial_simplex return_all"
    ),
    "Powell": Features(None, _BOX, ("maxiter", "maxfev"), (1, 2), "xtol ftol direc return_all"),
    "COBYLA": Features(None, _ALL, ("maxiter",), (3, 20), "rhobeg tol catol f_target"),
    "COBYQA": Features(
        None, _ALL, ("maxiter", "maxfev"), (5, 6),
        "f_target feasibility_tol initial_tr_radius final_tr_radius scale",
    ),
    "CG": Features("jac", (), ("maxiter",), (1,), "gtol norm c1 c2 return_all"),
    "BFGS": Features("jac", (), ("maxiter",), (1,), "gtol norm xrtol c1 c2 hess_inv0 return_all"),
    "L-BFGS-B": Features("jac", _BOX, ("maxiter", "maxfun"), (1,), "maxcor ftol gtol maxls iprint"),
    "TNC": Features(
        "jac", _BOX, ("maxfun",), (3,),
        "scale offset maxCGit eta stepmx accuracy minfev ftol xtol gtol rescale",
    ),
    "SLSQP": Features("jac", _ALL, ("maxiter",), (9,), "ftol iprint"),
    "Newton-CG": Features("hessp", (), ("maxiter",), (1,), "xtol c1 c2 return_all"),
    "trust-ncg": Features("hessp", (), ("maxiter",), (1,), _TRUST),
    "trust-krylov": Features("hessp", (), ("maxiter",), (1,), _TRUST),
    "dogleg": Features("hess", (), ("maxiter",), (1,), _TRUST),
    "trust-exact": Features("hess", (), ("maxiter",), (1,), _TRUST),
    "trust-constr": Features(
        "hessp", _ALL, ("maxiter",), (0,),
        "gtol xtol barrier_tol sparse_jacobian initial_tr_radius initial_constr_penalty verbose "
        "initial_barrier_parameter initial_barrier_tolerance factorization_method",
    ),
}  # fmt: skip
_MATRIX_FREE = ("CG", "L-BFGS-B", "TNC", "Newton-CG", "trust-ncg", "trust-krylov", "trust-constr")


def spelt(method: Any) -> Any:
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
        checks.check_choice("method", spelt(method), METHODS)
        known = METHODS[spelt(method)]
        options = {**(options.pop("options", None) or {}), **options}
        checks.check_names(
            options, [*known.limits, *known.options.split(), "tol", "disp"], f"{method} option"
        )
        self.__dict__.update(method=spelt(method), options=tuple(options.items()))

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
    def traits(self) -> Traits:
        return Traits(needs=frozenset({"gradient" if METHODS[self.method].derivative else "value"}))

    def check_room(self, size: int) -> None:
        if self.method not in _MATRIX_FREE:
            advice = "Use L-BFGS-B, which keeps no matrix."
            require_bytes(
                2 * 8 * size**2, f"SciPy's {self.method}", f"its matrices with {size:,} unknowns", advice
            )

    def run(
        self, objective: HostObjective, reltol: float | None, iterated: Callable[[Vector], None]
    ) -> Verdict:
        method, options = METHODS[self.method], dict(self.options)
        if reltol is not None:  # most tolerances are on the value, which changes as the square of a step
            options.setdefault("tol", float(reltol) ** (2 if method.derivative else 1))
        if options.get("tol") == 0 and self.method in ("COBYLA", "COBYQA"):  # a radius must be positive
            options["tol"] = objective.eps
        tol, options = options.pop("tol", None), dict.fromkeys(method.limits, _NO_LIMIT) | options
        equal = np.equal(*objective.constraint_bounds)
        groups = [np.flatnonzero(rows) for rows in (equal, ~equal) if rows.any()]
        result = self.minimize(
            objective, groups, tol=tol, options=options, callback=lambda x, *_: iterated(x)
        )
        return self.claim(result)

    def minimize(
        self, objective: HostObjective, groups: Sequence[Any], differenced: bool = False, **arguments: Any
    ) -> Any:
        """SciPy's result, with one of its constraints for each group of rows."""
        from scipy import optimize  # slow to import

        derivative, (low, high) = (
            None if differenced else METHODS[self.method].derivative,
            objective.constraint_bounds,
        )
        given: dict[str, Any] = {"fun": objective.value}
        if derivative is not None:
            given = {"fun": _continued(objective), "jac": True}
        if derivative in ("hess", "hessp"):
            given[derivative] = objective.hessian if derivative == "hess" else objective.hvp
        if objective.bounded:
            given["bounds"] = optimize.Bounds(objective.lower, objective.upper)

        def constraint(rows: Any) -> Any:
            def values(x: Vector) -> Vector:
                outside = x - objective.project(x)
                beyond = objective.constraint_jacobian(x) @ outside if derivative and outside.any() else 0
                return (objective.constraints(x) + beyond)[rows]

            slopes: dict[str, Any] = (
                {"jac": lambda x: objective.constraint_jacobian(x)[rows]} if derivative else {}
            )
            slopes |= {"hess": "2-point"} if derivative == "hessp" else {}
            return optimize.NonlinearConstraint(values, low[rows], high[rows], **slopes)

        given["constraints"] = [constraint(rows) for rows in groups]
        return optimize.minimize(x0=objective.start, method=self.method, **given | arguments)

    def claim(self, result: Any) -> Verdict:
        exhausted = not result.success and result.get("status") in METHODS[self.method].exhausted
        code = (
            ReturnCode.Success if result.success else ReturnCode.MaxIters if exhausted else ReturnCode.Stalled
        )
        return Verdict(np.asarray(result.x, float), code, f'SciPy says "{str(result.message).strip(" .:")}"')

    def _answer(
        self, objective: HostObjective, x: Vector, largest: Vector, reltol: float | None
    ) -> PeerAnswer:
        tolerance = _PEER_TOLERANCE if reltol is None else float(reltol)
        return PeerAnswer(objective, x, largest, max(tolerance, objective.eps**_FINEST))

    def kkt_residuals(
        self, objective: HostObjective, x: Vector, largest: Vector, reltol: float | None
    ) -> KKTResiduals:
        answer = self._answer(objective, x, largest, reltol)
        return answer.residuals() if METHODS[self.method].derivative else answer.residuals_by_values()

    def checked(
        self, objective: HostObjective, claim: Verdict, largest: Vector, reltol: float | None
    ) -> Verdict:
        x, claimed, said = claim
        if claimed == ReturnCode.MaxIters:
            return Verdict(x, claimed, f"Reached a limit in the method's options: {said}.")
        smooth = METHODS[self.method].derivative is not None
        evidence = self._evidence(objective, claim, largest, reltol)
        code = ReturnCode(int(verdict.decide(evidence)))
        if evidence.violation > 1 or code == ReturnCode.Infeasible:
            return Verdict(x, code, f"The constraints are not met; see `violation`. {said}.")
        if reltol == 0:
            return Verdict(x, ReturnCode.Stalled, f"{said}; with reltol=0 no convergence test runs.")
        if code == ReturnCode.Success:
            return Verdict(x, code, None if smooth else "No move of one unknown lowers the objective.")
        remedy = "Tighten its tolerance, or rescale the objective and the unknowns"
        if claimed != ReturnCode.Success and smooth:
            remedy = "Check the gradient: it may be wrong, or the objective may be noisy or have a kink"
        return Verdict(x, code, f"{said}, at a point that is no minimum. {remedy}.")

    def _evidence(
        self, objective: HostObjective, claim: Verdict, largest: Vector, reltol: float | None
    ) -> verdict.Evidence:
        answer = self._answer(objective, claim.x, largest, reltol)
        residuals = self.kkt_residuals(objective, claim.x, largest, reltol)
        if METHODS[self.method].derivative is None:
            converged = claim.code == ReturnCode.Success and answer.lowest_nearby()
            infeasible = not residuals.feasible
        else:
            ours = InteriorPoint() if answer.constrained else LBFGS()
            refined, code = objective.refine(ours, claim.x, residuals.multipliers)
            converged = code == ReturnCode.Success and answer.is_near(refined)
            infeasible = code == ReturnCode.Infeasible
        return verdict.Evidence(
            converged=TRUE if converged else FALSE,
            exhausted=TRUE,
            violation=0.0 if residuals.feasible and not infeasible else np.inf,
            least_violation=TRUE if infeasible else FALSE,
        )


def _continued(objective: HostObjective) -> Callable[[Vector], tuple[float, Vector]]:
    """Value and gradient, continued linearly beyond the bounds, which some methods overstep."""

    def continued(x: Vector) -> tuple[float, Vector]:
        value, grad = objective.value_and_grad(x)
        outside = x - objective.project(x)
        return value + grad @ outside if outside.any() else value, grad

    return continued if objective.bounded else objective.value_and_grad
