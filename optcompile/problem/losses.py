"""The functions of a least-squares problem, derived from its residuals and its loss."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, cast, flatten_real, real_mask, real_size, unflatten_real
from optcompile.base.trees import anywhere
from optcompile.problem import jacobian
from optcompile.problem.derivatives import Traces
from optcompile.problem.tracing import Data, Evaluation, Function

# rho(z) for z = (residual / loss_scale)^2, as in SciPy's `least_squares`.
LOSSES: dict[str, Callable[[AnyArray], AnyArray]] = {
    "linear": lambda z: z,
    "soft_l1": lambda z: 2 * z / (jnp.sqrt(1 + z) + 1),
    "huber": lambda z: jnp.where(z <= 1, z, 2 * jnp.sqrt(jnp.where(z <= 1, 1, z)) - 1),
    "cauchy": jnp.log1p,
    "arctan": jnp.arctan,
}

# Reverse mode can be cleared of masked NaN, but not of a masked infinity or division by zero. Forward mode
# masks its result whatever it is, and is affordable up to about this many unknowns.
_FORWARD_WITH_MASK = 100


class LeastSquaresTraces(Traces):
    """Half the sum of the loss over the residuals, in which those that are masked are zero."""

    loss: str

    def __init__(
        self, roots: dict[str, Function], real: np.dtype, autodiff: str, loss: str, masked: bool
    ) -> None:
        self.loss, self.masked = loss, masked
        super().__init__(roots, real, "min", autodiff)

    def _data(self, p: Leaves) -> Data:
        masks = [jax.ShapeDtypeStruct(x.shape, bool) for x in jax.tree.leaves(self.output.residual)]
        return Data(p, jax.ShapeDtypeStruct((), self.real), masks if self.masked else [])

    def _modes(self) -> tuple[str, ...]:
        forward = self.masked and sum(map(real_size, self.args[0])) <= _FORWARD_WITH_MASK
        return ("forward", "reverse") if forward else super()._modes()

    def _terms(self, leaves: Leaves, data: Data) -> tuple[Leaves, Leaves]:
        """From what the root gives: the residuals, and the loss of each."""
        if data.masks:
            leaves = [jnp.where(mask, leaf, 0) for mask, leaf in zip(data.masks, leaves, strict=True)]
        if self.loss == "linear":
            return leaves, list(map(_square, leaves))
        assert data.scale is not None
        return leaves, [data.scale**2 * LOSSES[self.loss](_square(x / data.scale)) for x in leaves]

    def _value(self) -> Function:
        def value(residual: Callable[..., Evaluation], u: Leaves, data: Data, state: Leaves) -> Evaluation:
            out = self._call("f", residual, u, data, state)
            leaves, treedef = jax.tree.flatten(out.residual)
            leaves, losses = self._terms(leaves, data)
            total = sum(map(jnp.sum, losses))
            if data.masks:  # with nothing to fit, no point is better than another
                total = jnp.where(anywhere(data.masks), total, np.nan)
            return out._replace(
                value=cast(total / 2, self.real), residual=jax.tree.unflatten(treedef, leaves)
            )

        return Function(value, self.args, [self.roots["f"]])

    def _residuals(self) -> Function:
        def residuals(value: Callable[..., Evaluation], *args: Any) -> AnyArray:
            return flatten_real(jax.tree.leaves(value(*args).residual), self.real)

        return Function(residuals, self.args, [self["value"]])

    def _residual_pullback(self) -> Function:
        return self.pullback_of("residuals")

    def _residual_pushforward(self) -> Function:
        return self.pushforward_of("residuals", "residual_pullback")

    def _jacobian(self) -> Function:
        def given(
            value: Callable[..., Any], jac: Callable[..., AnyArray], u: Leaves, data: Data, state: Leaves
        ) -> Any:
            out, columns = value(u, data, state), jac(u, data.p, state)
            if data.masks:
                columns = jnp.where(real_mask(data.masks, jax.tree.leaves(out.residual)), columns, 0)
            return out, columns

        if "jac" in self.roots:
            return Function(given, self.args, [self["value"], self.roots["jac"]])
        return jacobian.automatic(self)

    def _gradient(self) -> Function:
        def from_columns(
            differentiated: Callable[..., Any], u: Leaves, data: Data, state: Leaves
        ) -> tuple[Evaluation, Leaves]:
            out, columns = differentiated(u, data, state)
            columns, residuals = weighted(self.loss, jax.tree.leaves(out.residual), data.scale, columns, 1)
            return out, unflatten_real((columns * residuals).sum(1), u)

        if "jac" in self.roots and "grad" not in self.roots:
            return Function(from_columns, self.args, [self["jacobian"]])
        return super()._gradient()


class RootTraces(LeastSquaresTraces):
    seeks_root = True


def weighted(
    loss: Any, leaves: Leaves, scale: AnyArray, columns: AnyArray, floor: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Columns `J` and residuals `r` such that `J'r` is the gradient, and `J'J` the Gauss-Newton Hessian.

    With a `floor` of one this is reweighted least squares, which is safe far from the fit. Towards zero it is
    the correction of Triggs and others (2000), which converges faster.
    """
    residuals = flatten_real(leaves, columns.dtype)
    if loss == "linear":
        return columns, residuals
    slope, curvature = loss_weights(loss, leaves, scale)
    weight = jnp.sqrt(jnp.maximum(curvature, floor * slope))
    return columns * weight, residuals * slope / jnp.where(weight > 0, weight, 1)


def _square(x: AnyArray) -> AnyArray:
    return x.real**2 + x.imag**2 if x.dtype.kind == "c" else x**2


def loss_weights(loss: str, residuals: Leaves, scale: AnyArray) -> tuple[AnyArray, AnyArray]:
    """For each real residual, the loss's slope over that residual, and its curvature: 1 if linear."""

    def slope(z: AnyArray) -> AnyArray:
        return jax.jvp(LOSSES[loss], (z,), (jnp.ones_like(z),))[1]

    slopes, curvatures = [], []
    for residual in residuals:
        z = cast(_square(residual / scale), scale.dtype)
        first, bend = jax.jvp(slope, (z,), (z,))
        # All of the bend is along a complex residual, so its two parts have half each on average.
        parts = 2 if residual.dtype.kind == "c" else 1
        slopes += [first] * parts
        curvatures += [first + 2 / parts * bend] * parts
    return flatten_real(slopes, scale.dtype), flatten_real(curvatures, scale.dtype)
