"""`Epigraph`: choose the method for a problem with kinks, or say why there is none."""

from optcompile.core import Method, ProblemInfo, Solver
from optcompile.core.solver import inner_method, method_of
from optcompile.problem import Model
from optcompile.solvers.chain import Stages
from optcompile.solvers.defaults import default_solver
from optcompile.solvers.epigraph.rescue import Rescued
from optcompile.solvers.epigraph.rounds import Rounds
from optcompile.solvers.interior_point import BarrierMethod, InteriorPoint
from optcompile.solvers.lbfgs import LBFGS

_NUMBERS_EACH = 100  # in memory, at the least, for each new constraint
_APPROACH = 20  # iterations of L-BFGS on a nonlinear problem as written
_MOST_RESCUED = 500  # unknowns of the user's; under `vmap`, each fit reserves room for a dense Hessian


class Epigraph(Solver):
    """For kinks: `abs`, `maximum`, `minimum`, `max`, `min`, `relu`, `clip`, and the 1- and infinity-norms.

    It replaces each by a new unknown and smooth constraints, and gives that problem to `InteriorPoint`; or to
    `LBFGS` if all kinks lie where an unknown is zero, as in lasso, and there is no `cons`. Such zeros are
    exact. The solution is in your own unknowns and constraints. `Success` means that it solves the smooth
    problem, and that this agrees there with the problem as written.

    Example:
        >>> import numpy as np, optcompile as oc
        >>> def lasso(u, y):
        ...     return ((u - y) ** 2).sum() / 2 + abs(u).sum()
        >>> problem = oc.OptimizationProblem(lasso, np.zeros(3), np.array([3.0, 0.5, -2.0]))
        >>> oc.solve(problem, oc.Epigraph()).u.round(6)
        array([ 2.,  0., -1.])
    """

    def _method(self, problem: ProblemInfo) -> Method:
        problem.require_support(self, constraints=True)
        model = problem.model
        if reason := obstacle(problem):
            raise ValueError(reason)
        layout = model.rewriting.layout
        if not layout.terms:
            return method_of(default_solver(problem), problem)
        smooth = problem.smoothed()
        if not smooth.model.constrained:
            quick = Rounds(inner=inner_method(LBFGS(), smooth, "solver"), layout=layout)
            if model.size > _MOST_RESCUED:
                return quick
            return Rescued(quick=quick, sure=Rounds(inner=BarrierMethod(), layout=layout), has_fallback=True)
        try:
            rounds = Rounds(inner=inner_method(InteriorPoint(), smooth, "solver"), layout=layout)
        except ValueError as error:  # its one refusal
            raise ValueError(_too_large(model)) from error
        if model.constrained or model.rewriting.kinks.linear:
            return rounds
        # Far from the solution, the smooth problem has too little curvature to keep Newton's steps short.
        return Stages(methods=(inner_method(LBFGS(), problem, "solver"), rounds), caps=(_APPROACH, None))


def obstacle(problem: ProblemInfo) -> str | None:
    """Why the kinks cannot be rewritten, if so."""
    model = problem.model
    if model.blackboxes:
        return "Epigraph cannot rewrite a function that holds a blackbox; use NelderMead() or CMAES()."
    if line := model.rewriting.kinks.hidden():
        return (
            f"Epigraph cannot rewrite a kink inside scan, cond or another loop of JAX's, as at {line}. "
            "Return the values from the loop and take abs or maximum outside it, or write the loop in Python."
        )
    return None if problem.has_room(_NUMBERS_EACH * model.rewriting.layout.pieces) else _too_large(model)


def _too_large(model: Model) -> str:
    return (
        f"Epigraph needs {model.rewriting.layout.terms:,} more unknowns for the kinks, most of them at "
        f"{model.rewriting.kinks.largest()}. Its Newton system would not fit in memory. Use fewer data, or "
        "round off the kink, as sqrt(r**2 + small) does for abs(r), and use LBFGS()."
    )
