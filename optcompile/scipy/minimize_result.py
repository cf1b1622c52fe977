"""A `Solution` as the `OptimizeResult` that SciPy's `minimize` gives for each method."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import LbfgsInvHessProduct, OptimizeResult, OptimizeWarning
from scipy.sparse.linalg import LinearOperator

from optcompile.base.checks import warn
from optcompile.core import ReturnCode, Solver
from optcompile.core.host_method import HostObjective
from optcompile.core.solution import Solution
from optcompile.host.host_loop import CompiledObjective
from optcompile.problem import OptimizationProblem, instance_of
from optcompile.scipy.calls import EPS
from optcompile.solvers import LBFGS

CONTRADICTED = 98  # our own status, for a claim of success by SciPy's loop that fails our check
_NO_PROGRESS = 2  # SciPy's status for any code that is not listed below
_USUAL_STATUSES = {
    ReturnCode.Success: 0,
    ReturnCode.MaxIters: 1,
    ReturnCode.InitialFailure: 3,
    ReturnCode.Terminated: 99,
}
_STATUSES = {
    "L-BFGS-B": {ReturnCode.InitialFailure: _NO_PROGRESS},
    "Nelder-Mead": {ReturnCode.MaxIters: 2, ReturnCode.Stalled: 3, ReturnCode.Unstable: 3},
    "SLSQP": {
        ReturnCode.MaxIters: 9,
        ReturnCode.Infeasible: 4,
        ReturnCode.Stalled: 8,
        ReturnCode.Unstable: 8,
    },
    "COBYQA": {ReturnCode.Terminated: 3},
    "trust-constr": {ReturnCode.Success: 1, ReturnCode.MaxIters: 0, ReturnCode.Terminated: 3}
    | dict.fromkeys(
        (ReturnCode.Infeasible, ReturnCode.Stalled, ReturnCode.Unstable, ReturnCode.InitialFailure), 4
    ),
}
_WARNINGS = {  # that SciPy's methods give under `disp` when they fail
    **dict.fromkeys(("BFGS", "Newton-CG"), OptimizeWarning),
    **dict.fromkeys(("Nelder-Mead", "trust-ncg", "trust-krylov", "trust-exact", "dogleg"), RuntimeWarning),
}
_SIMPLEX_EDGE = 1e-8  # relative; about the size at which `NelderMead` stops
_DENSE_IDENTITY = 2_000  # unknowns, up to which the Jacobian of the bounds is a dense matrix
_STOP_MESSAGE = "`callback` raised `StopIteration`."  # as in SciPy, for scripts that look for it


def status(method: str, code: ReturnCode) -> int:
    return (_USUAL_STATUSES | _STATUSES.get(method, {})).get(code, _NO_PROGRESS)


def display(method: str, solution: Solution) -> None:
    """What `disp` asks for."""
    print(solution)
    code = solution.retcode
    if method in _WARNINGS and code not in (ReturnCode.Success, ReturnCode.Terminated):
        cause = "Maximum number of iterations has been exceeded. " if code == ReturnCode.MaxIters else ""
        warn(cause + solution.message, _WARNINGS[method])


def as_result(
    method: str, problem: OptimizationProblem, solution: Solution, solver: Solver, has_hess: bool
) -> OptimizeResult:
    x = solution.u
    stats = solution.stats
    result = OptimizeResult(
        x=x,
        fun=solution.objective,
        success=bool(solution.success),
        status=status(method, solution.retcode),
        message=_STOP_MESSAGE if solution.retcode == ReturnCode.Terminated else solution.message,
        nit=stats.iterations,
        nfev=stats.fevals,
    )
    if solution.grad is not None:
        result.update(jac=solution.grad, njev=stats.fevals)

    objective = CompiledObjective(instance_of(problem))
    if method == "BFGS":
        result.hess_inv = _positive_inverse(objective.hessian(x))
    elif method == "L-BFGS-B":
        assert isinstance(solver, LBFGS)
        result.hess_inv = InverseHessian.at(objective, x.copy(), solver.memory)
    elif method == "Nelder-Mead":
        result.final_simplex = _simplex(objective, solution)
    elif method == "SLSQP":
        result.multipliers = _slsqp_multipliers(objective, solution, constraint_rows(problem))
    elif method == "trust-constr":
        result.update(_trust_constr_fields(objective, solution, constraint_rows(problem)))
    else:
        result.nhev = stats.gevals - stats.fevals
        if method in ("dogleg", "trust-exact") or (has_hess and method != "Newton-CG"):
            result.hess = objective.hessian(x)
    result.solver = (
        "optcompile.Epigraph" if solution._kinks_rewritten else f"optcompile.{type(solver).__name__}"
    )
    return result


def _simplex(objective: HostObjective, solution: Solution) -> tuple[np.ndarray, np.ndarray]:
    """A small one at the solution, with its values in order."""
    x = solution.u
    vertices = objective.project(x + np.eye(x.size + 1, x.size, -1) * _SIMPLEX_EDGE * np.where(x, x, 1))
    values = np.array([solution.objective, *map(objective.value, vertices[1:])])
    order = np.append(0, 1 + np.argsort(values[1:]))
    return vertices[order], values[order]


# Constraints


def constraint_rows(problem: OptimizationProblem) -> list[slice]:
    """Where each of the user's constraints lies in the vector of all."""
    sizes = [part.size for part in instance_of(problem).model.constraints or ()]
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _slsqp_multipliers(objective: HostObjective, solution: Solution, groups: list[slice]) -> np.ndarray:
    """As SLSQP lists them: equalities, then for each constraint its lower and its upper limits."""
    equalities = []
    inequalities = []
    for multipliers, rows in zip(solution.multipliers or (), groups, strict=True):
        low, high = (limits[rows] for limits in objective.constraint_bounds)
        equalities.append(multipliers[low == high])
        inequalities.append(np.maximum(multipliers, 0)[(low != high) & np.isfinite(low)])
        inequalities.append(np.maximum(-multipliers, 0)[(low != high) & np.isfinite(high)])
    return _joined(equalities + inequalities)


def _trust_constr_fields(objective: HostObjective, solution: Solution, groups: list[slice]) -> dict[str, Any]:
    """Here `jac` is that of the constraints, and the bounds come as one more constraint."""
    x = solution.u
    low, high = objective.constraint_bounds
    multipliers = [-part for part in solution.multipliers or ()]
    values = [objective.constraints(x)[rows] for rows in groups]
    jacobian = objective.constraint_jacobian(x) if groups else np.zeros((0, x.size))
    jacobians = [jacobian[rows] for rows in groups]
    evaluations = [solution.stats.fevals] * len(groups)
    grad = solution.grad + _joined(multipliers) @ jacobian  # of the Lagrangian
    if objective.bounded:
        active = np.where(grad > 0, x <= objective.lower, x >= objective.upper)
        multipliers.append(np.where(active, -grad, 0))
        values.append(x.copy())
        jacobians.append(
            np.eye(x.size) if x.size <= _DENSE_IDENTITY else sparse.eye_array(x.size, format="csr")
        )
        evaluations.append(0)
        grad = np.where(active, 0, grad)
        low = np.append(low, objective.lower)
        high = np.append(high, objective.upper)

    fields = {
        "grad": solution.grad,
        "lagrangian_grad": grad,
        "jac": jacobians,
        "constr": values,
        "v": multipliers,
        "optimality": solution.optimality,
        "constr_violation": solution.violation or 0.0,
        "niter": solution.stats.iterations,
        "nhev": 0,
        "execution_time": solution.stats.time,
        "constr_nfev": evaluations,
        "constr_njev": list(evaluations),
        "constr_nhev": [0] * len(evaluations),
        "tr_radius": np.inf,  # our solvers search along a line
        "cg_niter": 0,
        "cg_stop_cond": 0,
        "constr_penalty": float(np.linalg.norm(_joined(multipliers))),  # the least exact penalty
        "method": "equality_constrained_sqp",
    }
    is_inequality = (low < high) & (np.isfinite(low) | np.isfinite(high))
    if is_inequality.any():
        slacks = np.minimum(_joined(values) - low, high - _joined(values))[is_inequality]
        barrier = float(np.mean(np.abs(_joined(multipliers)[is_inequality] * slacks)))
        fields.update(method="tr_interior_point", barrier_parameter=barrier, barrier_tolerance=barrier)
    return fields


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *parts])


# `hess_inv`, from the exact Hessian


def _positive_inverse(hessian: np.ndarray) -> np.ndarray:
    """The inverse, made positive definite as a quasi-Newton one is: flat directions get a huge value."""
    if not np.isfinite(hessian).all():
        return np.full_like(hessian, np.nan)
    diagonal = np.abs(np.diag(hessian))
    units = np.sqrt(np.where(diagonal > 0, diagonal, 1))
    scale = np.outer(units, units)
    values, vectors = np.linalg.eigh(hessian / scale)
    return vectors / np.maximum(np.abs(values), EPS) @ vectors.T / scale


def _ritz_pairs(hvp: Callable[[np.ndarray], np.ndarray], size: int, count: int) -> np.ndarray:
    """Steps, and their products with the Hessian: the Ritz vectors after up to `count` steps of Lanczos.

    They are conjugate, so BFGS updates by as many as there are unknowns give the exact inverse (Nocedal and
    Wright, theorem 6.4). Those without positive curvature are left out, as L-BFGS leaves them. SciPy's
    `eigsh` cannot give that many, and would iterate until they were eigenvectors, which they need not be.
    """
    basis = products = np.zeros((size, 0))
    vector = np.random.default_rng(0).standard_normal(size)
    for _ in range(min(size, count)):
        orthogonal = np.linalg.qr(np.column_stack([basis, vector]))[0][:, -1]
        vector = hvp(orthogonal)
        if not np.isfinite(vector).all():
            return np.zeros((2, 0, size))
        basis = np.column_stack([basis, orthogonal])
        products = np.column_stack([products, vector])
    values, vectors = np.linalg.eigh(basis.T @ products)
    return np.stack([(x @ vectors[:, values > 0]).T for x in (basis, products)])


class InverseHessian(LbfgsInvHessProduct):
    """That of L-BFGS-B. Each part is formed when first used, since the problem may be large."""

    def __init__(self, size: int, matrix: Any, pairs: Any = None) -> None:
        """`pairs` are `sk` and `yk`. They and the `matrix` may each be a function that gives them."""
        LinearOperator.__init__(self, np.dtype(float), (size, size))
        self._matrix = matrix
        self._pairs = pairs

    @classmethod
    def at(cls, objective: HostObjective, x: np.ndarray, memory: int) -> "InverseHessian":
        return cls(
            x.size,
            matrix=lambda: _positive_inverse(objective.hessian(x)),
            pairs=lambda: _ritz_pairs(functools.partial(objective.hvp, x), x.size, memory),
        )

    def todense(self) -> np.ndarray:
        """The matrix."""
        if callable(self._matrix):
            self._matrix = self._matrix()
        return self._matrix.copy()

    @property
    def sk(self) -> np.ndarray:
        """Up to `maxcor` conjugate steps, one in each row."""
        return self._formed_pairs()[0]

    @property
    def yk(self) -> np.ndarray:
        """The Hessian times each of them."""
        return self._formed_pairs()[1]

    @property
    def n_corrs(self) -> int:
        return len(self.sk)

    @property
    def rho(self) -> np.ndarray:
        return 1 / np.einsum("ij,ij->i", self.sk, self.yk)

    def _formed_pairs(self) -> np.ndarray:
        if self._pairs is None:  # a pickle from an earlier release holds the matrix alone
            self._pairs = _ritz_pairs(functools.partial(np.linalg.solve, self._matrix), *self.shape)
        elif callable(self._pairs):
            self._pairs = self._pairs()
        return self._pairs

    def _matvec(self, vector: np.ndarray) -> np.ndarray:
        return self.todense() @ vector

    _matmat = _matvec

    def _adjoint(self) -> "InverseHessian":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return InverseHessian, (self.shape[0], self.todense(), self._formed_pairs())
