"""`MultiStart`: run a solver from many starts, and keep the best result and every minimum.

`candidates.py` draws points, `screening.py` picks a start among them, and `restarts.py` runs the solver from
each start in turn, filling the table of `runs.py`.
"""

from optcompile.base.checks import check_count
from optcompile.base.context import is_tracer
from optcompile.core import Method, ProblemInfo, Solver, traced
from optcompile.core.problem_info import UnsupportedError
from optcompile.core.solver import check_solver, inner_method
from optcompile.solvers.defaults import default_solver
from optcompile.solvers.multistart.restarts import Restarts
from optcompile.solvers.multistart.screening import Screening

_MOST_COORDINATES = 10**8  # of all starts
_COPIES = 6  # of each: a start and its end are in the state, in a copy of that, and in the report


class MultiStart(Solver):
    """Search for the best minimum from many starts, and list all that are found in `sol.minima`.

    One start is `u0`. Each other is the best of some random candidates. An unknown with two bounds is drawn
    between them, in the logarithm if they span decades. Any other is drawn from a thousandth to a thousand
    times as far as `u0` from its one bound, or from zero on either side. A fit also draws from the scales of
    its `x`, and solves for the unknowns that enter linearly. Later starts vary the best result so far.

    A start that takes far more iterations than `solver` usually does is given up, unless it is the best. The
    best is the lowest among the feasible results, and the return code is that of its own solve. So `Success`
    means the best local minimum that was found, which need not be the global one. Iterations are counted
    over all starts.

    Attributes:
        solver: Any compiled solver; by default the one that `solve` would choose.
        starts: How many solves to run, the one from `u0` included. Times the unknowns, at most 10^8.
        seed: Decides the starts.

    Example:
        >>> import optcompile as oc
        >>> problem = oc.OptimizationProblem(lambda u: (u**2 - 1) ** 2 + (u + 1) ** 2 / 10, 1.0, lb=-2, ub=2)
        >>> oc.solve(problem, oc.MultiStart(starts=8)).minima.u.round(3)
        array([-1.   ,  0.947])
    """

    solver: Solver | None = None
    starts: int = 64
    seed: int = traced(0)

    def __post_init__(self) -> None:
        if self.solver is not None:
            check_solver(self.solver)
        self.__dict__["starts"] = check_count("starts", self.starts, 1)
        if not is_tracer(self.seed):
            self.__dict__["seed"] = check_count("seed", self.seed) % 2**31

    def _method(self, problem: ProblemInfo) -> Method:
        solver = default_solver(problem) if self.solver is None else self.solver
        try:
            inner = inner_method(solver, problem, "solver")
        except UnsupportedError as error:
            if error.feature != "constraints":
                raise
            name = type(solver).__name__
            message = f"{name} cannot honour the constraints in cons; use MultiStart(InteriorPoint())."
            raise UnsupportedError(message, error.feature) from None
        problem.require_support(self, constraints=True)  # results on different batches cannot be compared
        self._require_room(problem)
        return Restarts(
            inner=inner,
            picker=Screening.of(problem, inner.traits),
            starts=self.starts,
            seeks_root=problem.model.seeks_root,
            seed=self.seed,
        )

    def _require_room(self, problem: ProblemInfo) -> None:
        size = problem.model.size
        if self.starts * size > _MOST_COORDINATES:
            raise ValueError(
                f"starts={self.starts:,} is too many: the program holds every start, so starts times the "
                f"{size:,} unknowns in u0 may be at most {_MOST_COORDINATES:,}. Use fewer, and repeat the "
                "solve with another seed."
            )
        numbers = _COPIES * self.starts * (size + 1)
        problem.require_room(self, f"starts={self.starts:,} points", numbers, "Use fewer starts.")
