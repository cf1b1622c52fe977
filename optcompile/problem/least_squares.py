"""Problems in residuals: to minimise half the sum of their (robustified) squares, or to make them zero."""

from collections.abc import Callable
from typing import Any

import numpy as np

from optcompile.base import checks
from optcompile.base.arrays import AnyArray, Leaves, PyTree, cast
from optcompile.problem import bounds
from optcompile.problem.derivatives import Traces
from optcompile.problem.losses import LOSSES, LeastSquaresTraces, RootTraces
from optcompile.problem.model import Model
from optcompile.problem.operands import as_operand
from optcompile.problem.problem import OptimizationProblem
from optcompile.problem.tracing import Function


class LeastSquaresProblem(OptimizationProblem):
    """Minimise half the sum of the (robustified) squares of `residual(u, p)`.

    Args:
        residual: Returns an array or a pytree of arrays, real or complex.
        u0: The start, as for `OptimizationProblem`.
        p: Data for `residual`.
        loss: `"linear"`, `"soft_l1"`, `"huber"`, `"cauchy"` or `"arctan"`, as in SciPy's `least_squares`.
        loss_scale: The size of residual at which a robust loss starts to discount it.
        mask: Booleans shaped like the residuals. Those where it is false count for nothing.
        jac: `jac(u, p)`, the Jacobian of `residual`, in place of automatic differentiation for every solver.
            It returns a matrix with a row for each residual and a column for each unknown, or the pytree
            that `jax.jacobian` would. A dict with unsorted keys, as `u0` or the residuals, needs the latter.
        **options: The other arguments of `OptimizationProblem`.

    Example:
        >>> import numpy as np, optcompile as oc
        >>> data = np.array([0.0, 1.0, 2.0]), np.array([1.0, 3.0, 5.0])
        >>> problem = oc.LeastSquaresProblem(lambda u, p: u[0] * p[0] + u[1] - p[1], [0, 0], data)
        >>> oc.solve(problem).u.round(6)
        array([2., 1.])
    """

    _FUNCTION = "residual"

    def __init__(
        self,
        residual: Callable[..., Any],
        u0: PyTree,
        p: PyTree = None,
        *,
        loss: str = "linear",
        loss_scale: float = 1.0,
        mask: PyTree = None,
        jac: Callable[..., Any] | None = None,
        **options: Any,
    ) -> None:
        self._given = {"loss": loss, "loss_scale": loss_scale, "mask": mask, "jac": jac}
        super().__init__(residual, u0, p, **options)

    def _check_options(self) -> None:
        super()._check_options()
        if self.jac is not None:
            checks.check_callable("jac", self.jac)
            if self.sparsity is not None and self.cons is None:
                raise ValueError(
                    "sparsity cannot be honoured with jac, which gives a dense matrix. Leave out jac, and "
                    "the sparse Jacobian comes from automatic differentiation; or leave out sparsity."
                )
        checks.check_choice("loss", self.loss, LOSSES)
        checks.check_number("loss_scale", self.loss_scale, strict=True)
        if self.sense != "min":
            raise ValueError("sense must be 'min' for least squares; use OptimizationProblem to maximise.")

    def _read_loss(self, model: Model) -> tuple[AnyArray, Leaves]:
        scale = cast(as_operand(self.loss_scale, model.real), model.real)
        if self.mask is None:
            return scale, []
        return scale, bounds.read_flags(self.mask, model.traces.output.residual, True, "mask", "the residual")

    def _traces(self, roots: dict[str, Function], real: np.dtype) -> Traces:
        return LeastSquaresTraces(roots, real, self.autodiff, self.loss, self._masked)


class NonlinearProblem(LeastSquaresProblem):
    """Solve `f(u, p) = 0`. Any solver that takes least squares will do, and `Success` means a root.

    That is, a relative change of about `reltol` in the unknowns accounts for what is left of each equation,
    whatever the units. A minimum of the squares that is no root is `Stalled`. With `abstol`, a solve also
    ends once the equations' norm is below that.

    Args:
        f: Returns an array or a pytree of arrays, real or complex, with any number of equations.
        u0: The start, as for `OptimizationProblem`.
        p: Data for `f`.
        **options: The other arguments of `LeastSquaresProblem`.

    Example:
        >>> import optcompile as oc
        >>> problem = oc.NonlinearProblem(lambda u, p: u**2 - p, 1.0, 2.0)
        >>> float(oc.solve(problem).u.round(6))
        1.414214
        >>> oc.solve(problem.remake(p=-1.0)).success
        False
    """

    _FUNCTION = "f"

    def __init__(self, f: Callable[..., Any], u0: PyTree, p: PyTree = None, **options: Any) -> None:
        super().__init__(f, u0, p, **options)

    def _traces(self, roots: dict[str, Function], real: np.dtype) -> Traces:
        return RootTraces(roots, real, self.autodiff, self.loss, self._masked)


class DerivedQuantity(LeastSquaresProblem):
    """A function `fn` of the unknowns, as residuals: that gives it their tracing and their choice of mode."""

    _FUNCTION = "fn"
