"""The functions of a least-squares problem, derived from its residuals and its loss.

The Jacobian is held as `columns`: one row for each real unknown, one entry for each real residual, both in
the order of `flatten_real`. The entries of masked residuals are zero. The pulls of any priors follow the
other residuals.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optcompile.base.arrays import Leaves, PyTree, cast, flatten_real, real_mask, real_size, unflatten_real
from optcompile.base.reductions import is_tall
from optcompile.base.trees import anywhere
from optcompile.problem.columns import matrix_of, may_pay
from optcompile.problem.derivatives import Bound, Traces
from optcompile.problem.tracing import Data, Evaluation, Function, Priors, Roots, WithPriors

# rho(z) for z = (residual / loss_scale)^2, as in SciPy's `least_squares`.
LOSSES: dict[str, Callable[[Array], Array]] = {
    "linear": lambda z: z,
    "soft_l1": lambda z: 2 * z / (jnp.sqrt(1 + z) + 1),
    "huber": lambda z: jnp.where(z <= 1, z, 2 * jnp.sqrt(jnp.where(z <= 1, 1, z)) - 1),
    "cauchy": jnp.log1p,
    "arctan": jnp.arctan,
}

# Reverse mode can be cleared of masked NaN, but not of a masked infinity or division by zero. Forward mode
# masks its result whatever it is, and is affordable up to about this many unknowns.
_FORWARD_WITH_MASK = 100

_REVERSE_COST = 3  # of a reverse pass, in forward ones
_BLOCK = 1 << 22  # entries in the directions that are differentiated at once; more are taken in turn


class LeastSquaresTraces(Traces):
    """Half the sum of the loss over the residuals, in which those that are masked are zero."""

    loss: str

    def _data(self, p: Leaves) -> Data:
        masks = [jax.ShapeDtypeStruct(x.shape, bool) for x in jax.tree.leaves(self.output.residual)]
        vector = jax.ShapeDtypeStruct((self.priors,), self.real)
        priors = Priors(places=vector.update(dtype=np.int32), mean=vector, sd=vector)
        return Data(
            p=p,
            scale=jax.ShapeDtypeStruct((), self.real),
            masks=masks if self.masked else [],
            priors=priors if self.priors else None,
        )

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
        def value(residual: Bound, u: Leaves, data: Data, state: Leaves) -> Evaluation:
            out = self._call("f", residual, u, data, state)
            leaves, treedef = jax.tree.flatten(out.residual)
            leaves, losses = self._terms(leaves, data)
            total = sum(map(jnp.sum, losses))
            if data.masks:  # with nothing to fit, no point is better than another
                total = jnp.where(anywhere(data.masks), total, np.nan)
            return out._replace(
                value=cast(total / 2, self.real), residual=jax.tree.unflatten(treedef, leaves)
            )

        def with_priors(of_data: Bound, pulls: Bound, *args: Any) -> Evaluation:
            out = of_data(*args)
            residual = WithPriors(data=out.residual, pulls=pulls(*args))
            return out._replace(value=out.value + jnp.sum(residual.pulls**2) / 2, residual=residual)

        of_data = Function(value, self.args, [self.roots["f"]])
        return Function(with_priors, self.args, [of_data, self["pulls"]]) if self.priors else of_data

    def _pulls(self) -> Function:
        def pulls(*args: Any) -> Array:
            *tied, u, data, state = args
            values = flatten_real([*u, *(fn(u, data, state) for fn in tied)], self.real)
            return (values[data.priors.places] - data.priors.mean) / data.priors.sd

        return Function(pulls, self.args, [self["tied"]] if "tied" in self.roots else [])

    def _chi2_by_set(self) -> Function:
        def chi2(residual: Bound, u: Leaves, data: Data, state: Leaves) -> Array:
            out = self._call("f", residual, u, data, state)
            leaves, losses = self._terms(jax.tree.leaves(out.residual), data)
            squares = losses if self.likelihood else map(_square, leaves)
            return jnp.stack([cast(jnp.sum(x), self.real) for x in squares])

        return Function(chi2, self.args, [self.roots["f"]])

    def _residuals(self) -> Function:
        def residuals(value: Bound, *args: Any) -> Array:
            return flatten_real(jax.tree.leaves(value(*args).residual), self.real)

        return Function(residuals, self.args, [self["value"]])

    def _jacobian(self) -> Function:
        def given(value: Bound, jac: Bound, *args: Any) -> Any:
            *of_priors, u, data, state = args
            columns = jac(u, data.p, state)
            if data.masks:
                columns = jnp.where(real_mask(data.masks, jax.tree.leaves(self.output.residual)), columns, 0)
            if of_priors:
                more, _ = self.forward_jacobian(lambda u: (of_priors[0](u, data, state), None), u)
                columns = jnp.concatenate([columns, more], axis=1)
            return value(u, data, state), columns

        if "jac" not in self.roots:
            return _automatic_jacobian(self)
        of_priors = [self["pulls"]] if self.priors else []
        return Function(given, self.args, [self["value"], self.roots["jac"], *of_priors])

    def _misfit_jacobian(self) -> Function:
        if "misfit" not in self.roots:
            return self["jacobian"]
        return self._as(LeastSquaresTraces, self.roots | {"f": self.roots["misfit"]})["jacobian"]

    def _as(self, kind: type[Traces], roots: Roots) -> Traces:
        return kind(roots, self.real, self.sense, self.autodiff, self.loss, self.masked, self.priors)

    def _gradient(self) -> Function:
        def from_columns(
            differentiated: Bound, u: Leaves, data: Data, state: Leaves
        ) -> tuple[Evaluation, Leaves]:
            out, columns = differentiated(u, data, state)
            columns, residuals = weighted(self.loss, out.residual, data.scale, columns, 1)
            return out, unflatten_real((columns * residuals).sum(1), u)

        if "jac" in self.roots and "grad" not in self.roots:
            return Function(from_columns, self.args, [self["jacobian"]])
        return super()._gradient()


class RootTraces(LeastSquaresTraces):
    seeks_root = True


def _automatic_jacobian(traces: Traces) -> Function:
    """The function `jacobian`, in the cheaper of the modes that the residuals support."""
    rows = sum(map(real_size, jax.tree.leaves(traces.output.residual))) + traces.priors
    size = sum(map(real_size, traces.args[0]))
    tall = is_tall(size, rows)

    def jacobian(mode: str, value: Bound, u: Leaves, *rest: PyTree) -> tuple[Evaluation, Array]:
        def residuals(u: Leaves) -> tuple[Array, Evaluation]:
            out = value(u, *rest)
            return flatten_real(jax.tree.leaves(out.residual), traces.real), out

        if mode == "forward" and may_pay(traces["value"], size, is_stored=not tall):
            x = flatten_real(u, traces.real)
            _, linear, out = jax.linearize(lambda x: residuals(unflatten_real(x, u)), x, has_aux=True)
            if (columns := matrix_of(linear, x, is_stored=not tall)) is not None:
                return out, columns
        if mode == "forward":
            columns, out = traces.forward_jacobian(residuals, u, tall)
            return out, columns
        _, pull, out = traces.vjp(residuals, u)

        def gradient(index: Array) -> Array:
            return flatten_real(pull(jax.nn.one_hot(index, rows, dtype=traces.real)), traces.real)

        block = max(1, _BLOCK // rows)
        if rows <= block:
            return out, jax.vmap(gradient)(jnp.arange(rows)).T
        return out, jax.lax.map(gradient, jnp.arange(rows), batch_size=block).T

    wide = _REVERSE_COST * rows < size and not (traces.masked and traces.modes[0] == "forward")
    modes = [x for x in (("reverse", "forward") if wide else ("forward", "reverse")) if x in traces.modes]
    return traces.differentiate("value", [functools.partial(jacobian, x) for x in modes], instead="jac")


def weighted(
    loss: Any, residual: PyTree, scale: Array | None, columns: Array, floor: Array | float
) -> tuple[Array, Array]:
    """Columns `J` and residuals `r` such that `J'r` is the gradient, and `J'J` the Gauss-Newton Hessian.

    With a `floor` of one this is reweighted least squares, which is safe far from the fit. Towards zero it is
    the correction of Triggs and others (2000), which converges faster.
    """
    residuals = flatten_real(jax.tree.leaves(residual), columns.dtype)
    if loss == "linear":
        return columns, residuals
    slope, curvature = loss_weights(loss, residual, scale)
    weight = jnp.sqrt(jnp.maximum(curvature, floor * slope))
    return columns * weight, residuals * slope / jnp.where(weight > 0, weight, 1)


def _square(x: Array) -> Array:
    return x.real**2 + x.imag**2 if x.dtype.kind == "c" else x**2


def loss_weights(loss: str, residuals: PyTree, scale: Array | None) -> tuple[Array, Array]:
    """For each real residual, the loss's slope over that residual, and its curvature: 1 if linear."""
    assert scale is not None
    if isinstance(residuals, WithPriors):
        ones = jnp.ones_like(residuals.pulls)
        of_data = loss_weights(loss, residuals.data, scale)
        return jnp.concatenate([of_data[0], ones]), jnp.concatenate([of_data[1], ones])

    def slope(z: Array) -> Array:
        return jax.jvp(LOSSES[loss], (z,), (jnp.ones_like(z),))[1]

    slopes = []
    curvatures = []
    for residual in jax.tree.leaves(residuals):
        z = cast(_square(residual / scale), scale.dtype)
        first, second = jax.jvp(slope, (z,), (z,))  # rho'(z) and z rho''(z)
        # All of the second term is along a complex residual, so its two parts have half each on average.
        parts = 2 if residual.dtype.kind == "c" else 1
        slopes += [first] * parts
        curvatures += [first + 2 / parts * second] * parts
    return flatten_real(slopes, scale.dtype), flatten_real(curvatures, scale.dtype)


def counted_residuals(residual: PyTree, data: Data) -> Array | None:
    """Which real residuals are not masked; None if there is no mask."""
    if not data.masks:
        return None
    of_priors = [jnp.ones(data.priors.places.shape, bool)] if data.priors else []
    return real_mask(data.masks + of_priors, jax.tree.leaves(residual))


# Counts


# The root for an empty bin, `sqrt(2 m)`, has no finite slope at zero, where Gauss-Newton steps would come to
# rest. So its residual, though not the objective, is that of a mean which is higher by this.
_OFFSET = 1e-4
_SERIES_BELOW = 0.05  # relative excess of the mean, below which the logarithm would cancel
_TERMS = 12  # which then reach the precision of float64


class CountTraces(LeastSquaresTraces):
    """The Poisson likelihood of counts, as least squares in the residuals of the deviance.

    For a mean `m` and a count `y`, the deviance is `2 (m - y + y log(y / m))`: twice the negative
    log-likelihood, less that of a perfect model (Baker and Cousins, 1984). A residual is its signed square
    root. The user's function gives the means, and the counts are the last arrays of `p`.
    """

    likelihood = True

    def _terms(self, leaves: Leaves, data: Data) -> tuple[Leaves, Leaves]:
        residuals, squares = zip(*map(_deviance, leaves, _counts(leaves, data), data.masks), strict=True)
        return list(residuals), list(squares)

    def _misfit_jacobian(self) -> Function:
        return self._as(_NeymanTraces, self.roots)["jacobian"]


class _NeymanTraces(LeastSquaresTraces):
    """Counts with their square roots for errors. That is biased, but linear wherever the means are."""

    def _terms(self, leaves: Leaves, data: Data) -> tuple[Leaves, Leaves]:
        pairs = zip(leaves, _counts(leaves, data), strict=True)
        return super()._terms([(mean - y) / jnp.sqrt(jnp.maximum(y, 1)) for mean, y in pairs], data)


def _counts(means: Leaves, data: Data) -> Leaves:
    """They are last, since counts are refused with any of the errors that follow `y` in `Observations`."""
    return [cast(y, mean.dtype) for y, mean in zip(data.p[-len(means) :], means, strict=True)]


def _deviance(mean: Array, counts: Array, counted: Array) -> tuple[Array, Array]:
    """The residuals, and each bin's share of it."""
    counts = jnp.where(counted, counts, 1)
    mean = jnp.where(counted, mean, 1)
    mean = jnp.where(mean < 0, np.nan, mean)
    empty = counts == 0
    residual = _signed_root(jnp.where(empty, 1, mean), jnp.where(empty, 1, counts))
    square = jnp.where(empty, 2 * mean, residual**2)
    return jnp.where(empty, jnp.sqrt(2 * (mean + _OFFSET)), residual), square


def _signed_root(mean: Array, counts: Array) -> Array:
    """It is smooth where the two are equal."""
    excess = (mean - counts) / counts
    near = jnp.abs(excess) < _SERIES_BELOW
    small = jnp.where(near, excess, 0)
    large = jnp.where(near, 1, excess)
    ratio = jnp.where(near, 2, mean / counts)
    series: Array | float = 0.0
    for power in reversed(range(_TERMS)):
        series = 2 / (power + 2) - small * series
    root = jnp.sqrt(counts * jnp.where(near, series, 2 * (large - jnp.log(ratio))))
    return root * jnp.where(near, small, jnp.sign(large))
