"""Moré, "The Levenberg-Marquardt algorithm: implementation and theory" (1978); Nocedal and Wright, 10.3.

For residuals `r` with the Jacobian `J`, and the value `f = |r|^2 / 2`:

    repeat:
        p minimises |J p + r| subject to |D p| <= radius        `_within_region`; Moré's sections 3 and 5
        ratio = actual reduction / predicted reduction          `_ratio`; section 4
        take the step if the ratio is positive enough, and resize the region by it         section 7
        D = max(D, the norms of the columns of J)               section 6

A step is held in *column units*, as `norms * p`, in which each column of `J` has length one. It departs from
the paper in these ways.

1. A good step grows the radius to twice its length, but never shrinks it; a middling one leaves it alone.
2. `D` and the radius begin afresh after a steep start, and whenever the termination test has moved the point.
3. The first step is perturbed a little, to break any symmetry of the start.
4. Bounds are met by an active set within the step: `_within_box`.
5. A robust loss weights each row by `sqrt(max(curvature, floor * slope))`, from the loss's curvature and its
   slope over the residual. The floor starts at one, which is reweighted least squares, and falls after good
   steps, towards the correction of Triggs and others (2000).
6. The undamped Gauss-Newton step decides convergence, as the Newton step of `termination/verdict.py`.
7. The equations of a square system are scaled by their rows (`scaling.py`). Its Newton step is shortened
   rather than damped, and is not perturbed (`newton.py`).

`trust_region.py` is the iteration, and a `LinearModel` solves its subproblem: in `dense.py`, in `sparse.py`,
or in `newton.py` for a square system. The loop that calls them at each evaluation is `core/descent.py`.
"""

from optcompile.core import Method, ProblemInfo, Solver
from optcompile.core.descent import Descent
from optcompile.linalg.dense import Dense
from optcompile.problem.model import RESIDUAL_MATRIX
from optcompile.solvers.levenberg_marquardt.dense import NormalEquations
from optcompile.solvers.levenberg_marquardt.linear_model import LinearModel
from optcompile.solvers.levenberg_marquardt.newton import DenseNewton, SparseNewton
from optcompile.solvers.levenberg_marquardt.sparse import SparseCholesky
from optcompile.solvers.levenberg_marquardt.trust_region import TrustRegion


class LevenbergMarquardt(Solver):
    """The solver for a `LeastSquaresProblem`. It takes bounds and robust losses, and needs no tuning.

    The units of the unknowns and of the residuals do not matter. The Jacobian may be ill-conditioned,
    rank-deficient or wider than tall. It is dense or sparse, as the problem's `sparsity` decides.

    `Success` means that the Gauss-Newton step is below `reltol` for every unknown, or leads to nothing lower
    beyond rounding or noise. The message names any unknowns that the data do not determine there.

    Example:
        >>> import jax.numpy as jnp, numpy as np, optcompile as oc
        >>> t = np.linspace(0, 4, 9)
        >>> decay = lambda u, y: u["size"] * jnp.exp(-u["rate"] * t) - y
        >>> problem = oc.LeastSquaresProblem(decay, {"size": 1.0, "rate": 1.0}, 3 * np.exp(-0.5 * t))
        >>> round(float(oc.solve(problem, oc.LevenbergMarquardt()).u["rate"]), 6)
        0.5
    """

    def _method(self, problem: ProblemInfo) -> Method:
        model = problem.model
        if model.loss is None:
            raise TypeError(
                "LevenbergMarquardt needs residuals, but problem is a plain OptimizationProblem; "
                "build a LeastSquaresProblem(residual, u0, p), or use LBFGS()."
            )
        problem.require_support(self)
        if model.given("grad") and not model.given("jac"):
            raise ValueError("LevenbergMarquardt cannot use grad; give the Jacobian as jac, or use LBFGS().")
        pattern = problem.structure(RESIDUAL_MATRIX)
        numbers = (pattern or Dense(model.residual_count, model.size)).numbers
        problem.require_room(self, f"the Jacobian of {model.residual_count:,} residuals", numbers)
        linear: LinearModel
        if model.is_square_system:
            linear = DenseNewton() if pattern is None else SparseNewton()
        else:
            linear = NormalEquations() if pattern is None else SparseCholesky()
        return Descent.of(TrustRegion(linear, scales_rows=model.is_square_system), problem)
