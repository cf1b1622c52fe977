"""The protocol between solvers and the loop, and the one loop that runs any of them."""

from optcompile.core.codes import ReturnCode, first_code
from optcompile.core.fields import traced
from optcompile.core.method import Method, Outcome, SolverState, Traits
from optcompile.core.objective import Objective, Point
from optcompile.core.problem_info import ProblemInfo
from optcompile.core.solver import Solver
from optcompile.core.tolerances import Tolerances

__all__ = [
    "Method",
    "Objective",
    "Outcome",
    "Point",
    "ProblemInfo",
    "ReturnCode",
    "Solver",
    "SolverState",
    "Tolerances",
    "Traits",
    "first_code",
    "traced",
]
