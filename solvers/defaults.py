"""The solver for a problem where the user has named none."""

from optcompile.core import ProblemInfo, Solver
from optcompile.solvers.augmented_lagrangian import AugmentedLagrangian
from optcompile.solvers.first_order import Adam
from optcompile.solvers.interior_point import InteriorPoint, is_affordable
from optcompile.solvers.lbfgs import LBFGS
from optcompile.solvers.levenberg_marquardt import LevenbergMarquardt


def default_solver(problem: ProblemInfo) -> Solver:
    model = problem.model
    if model.constrained:
        return InteriorPoint() if is_affordable(problem) else AugmentedLagrangian()
    if model.changing:
        return Adam()
    return LBFGS() if model.loss is None else LevenbergMarquardt()
