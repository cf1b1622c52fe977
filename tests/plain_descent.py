"""A solver for tests of what surrounds the loop. The termination test is most of any other's program.

The caches key it by its trace, as they do any solver of a user's. So tests of the caches must not use it.
"""

import optcompile as oc
from optcompile import ReturnCode
from optcompile.base.trees import each, select
from optcompile.core import Outcome
from optcompile.core.codes import first_code
from optcompile.core.objective import is_finite
from optcompile.core.stepping import Stepping
from optcompile.core.tolerances import relative


class _Untested(Stepping):
    def advance(self, objective, tolerances, current):
        point, state = self.step(objective, current.point, current.state)
        optimality = objective.optimality(point)
        finite = is_finite(point, optimality)
        step = each(lambda new, old: new - old, point.u, current.point.u)
        length = relative(step, each(abs, point.u))
        converged = (length < tolerances.reltol / 1000) | (optimality == 0)
        code = first_code((~finite, ReturnCode.Unstable), (converged, ReturnCode.Success))
        point, optimality = select(finite, (point, optimality), (current.point, current.optimality))
        code = tolerances.overruled(code, optimality)
        return current._replace(point=point, optimality=optimality, code=code, state=state)

    def result(self, objective, tolerances, current):
        return Outcome(point=current.point, optimality=current.optimality)


class PlainDescent(oc.GradientDescent):
    """It succeeds as soon as a step is tiny, or the gradient zero."""

    def _method(self, problem):
        return _Untested(solver=self, form="arrays", has_fallback=False).suited_to(problem)
