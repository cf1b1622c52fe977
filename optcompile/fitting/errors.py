"""`Uncertainty`: what `uncertainty` returns."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import (
    AnyArray,
    Leaves,
    PyTree,
    namespace,
    permuted,
    real_vectors,
    spec,
    unflatten_real,
)
from optcompile.base.context import is_tracer, own_precision, precision, tracing, transforming
from optcompile.base.fits import read_index, with_leading
from optcompile.base.memory import require_bytes
from optcompile.base.modes import default_mode
from optcompile.base.pickling import Storable
from optcompile.batch.arguments import Batch
from optcompile.core import Objective
from optcompile.fitting import printing
from optcompile.fitting.chunks import each_fit
from optcompile.fitting.curvature import Measured, Spread
from optcompile.fitting.goodness import Goodness, Noise
from optcompile.fitting.sparse_curvature import dense_correlation
from optcompile.fitting.tied_errors import TiedErrors, covariance_with, placed
from optcompile.problem import instance_of
from optcompile.problem.least_squares import DerivedQuantity
from optcompile.problem.names import element_names, element_order, element_ranges
from optcompile.problem.template import Template


class Estimate(NamedTuple):
    """A quantity derived from the unknowns.

    Attributes:
        value: What the function returned.
        stderr: Its standard errors, in the same shape.
    """

    value: PyTree
    stderr: PyTree


class Unknowns(NamedTuple):
    """The parts of an `Uncertainty` that are not numbers."""

    template: Template
    likes: tuple[Any, ...]  # the shapes and types of one fit's leaves
    absolute_sigma: bool
    on_device: bool
    noise: Noise = Noise()
    tied: tuple[int, ...] = ()  # the places of those among the real unknowns
    derived: tuple[str, ...] = ()
    box: tuple[tuple[float, ...], ...] = ()  # kept where a black box must not leave it
    matrices_follow_u0: bool = False  # in a report that an earlier release pickled, they have JAX's order


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["_u", "_measured", "_success", "_tied", "_derived"],
    meta_fields=["_unknowns"],
)
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Uncertainty(Storable):
    """The errors of a fit: a pytree that prints as a report. For a batch, every array has its leading axes.

    A fixed unknown has an error of zero. One that the data do not determine has an infinite error, and NaN
    for its covariance with the others. One on a bound has its one-sided interval as its error, for counts or
    a general objective; in least squares it has the error that it would have without the bound.

    Where `u` is a dict, `values` and `stderr` also have an entry for each derived quantity.
    """

    _u: Leaves
    _measured: Measured
    _success: AnyArray
    _unknowns: Unknowns
    _tied: TiedErrors | None = None
    _derived: tuple[Estimate, ...] = ()

    @property
    def names(self) -> list[str]:
        """A name for each real unknown, such as `peak.width`, `u[2]` or `z.imag`, in the order of `u0`."""
        names = element_names(self._tree)
        return [names[place] for place in self._order]

    @property
    def values(self) -> PyTree:
        """The unknowns, shaped like `u`."""
        return self._with_derived(self._u, "value")

    @functools.cached_property
    def stderr(self) -> PyTree:
        """The standard errors, shaped like `u`. A complex one holds those of the two parts."""
        with own_precision():
            return self._with_derived(unflatten_real(self._stderr.copy(), self._unknowns.likes), "stderr")

    @property
    def at_bound(self) -> PyTree:
        """Which unknowns rest on a bound, shaped like `u`."""
        return self._flags(self._measured.on_bound)

    @property
    def identifiable(self) -> PyTree:
        """Which unknowns the data determine, shaped like `u`; none, if the fit failed at its start."""
        unknown = namespace(self._stderr).isnan(self._stderr)
        return self._flags(self._undetermined | unknown, invert=True)

    @property
    def derived(self) -> dict[str, Estimate]:
        """The `value` and `stderr` of each quantity in the argument `derived`."""
        return dict(zip(self._unknowns.derived, self._out(self._derived), strict=True))

    @property
    def covariance(self) -> AnyArray:
        """The covariance matrix, in the order of `names`."""
        return self._matrix(self._covariance)

    @property
    def correlation(self) -> AnyArray:
        """The correlation matrix, in the order of `names`."""
        if self._tied is None:
            return self._matrix(self._correlation)
        with own_precision(), np.errstate(invalid="ignore"):
            xp = namespace(covariance := self._covariance)
            scaling = xp.where(self._stderr == 0, 1, self._stderr)
            same = np.eye(scaling.shape[-1], dtype=bool) & ~xp.isnan(scaling)[..., None]
            return self._matrix(
                xp.where(same, 1, xp.clip(covariance / scaling[..., None] / scaling[..., None, :], -1, 1))
            )

    @property
    def _order(self) -> np.ndarray:
        """For each of `names`, its place in the private vectors and matrices, which have JAX's order."""
        order = element_order(self._tree)
        return order if self._unknowns.matrices_follow_u0 else np.sort(order)

    def _matrix(self, matrix: AnyArray) -> AnyArray:
        with own_precision():
            return self._out(permuted(matrix, self._order, axes=(-2, -1)))

    @functools.cached_property
    def _stderr(self) -> AnyArray:
        stderr = self._measured.stderr
        return stderr if self._tied is None else placed(stderr, self._unknowns.tied, self._tied.stderr)

    @property
    def _undetermined(self) -> AnyArray:
        """With no scatter to scale to, every error is infinite, but that is another matter."""
        spread, xp = self._measured.spread, namespace(self._stderr)
        return xp.isinf(self._stderr) & (xp.isfinite(spread.sigma)[..., None] | spread.undetermined)

    @property
    def _covariance(self) -> AnyArray:
        covariance, stderr = self._measured.covariance, self._measured.stderr
        with own_precision(), np.errstate(invalid="ignore"):
            if covariance is None:
                covariance = self._correlation * stderr[..., None] * stderr[..., None, :]
            if self._tied is None:
                return covariance
            return covariance_with(self._tied, self._unknowns.tied, covariance, self._stderr)

    @property
    def _correlation(self) -> AnyArray:
        spread, stderr, _, correlation, *_ = self._measured
        if correlation is not None:
            return correlation
        needed = 3 * stderr.size * stderr.shape[-1] * stderr.dtype.itemsize  # with two for its making
        what, advice = (
            f"{stderr.shape[-1]:,} unknowns",
            "Use stderr, or propagate for the ones that you need.",
        )
        require_bytes(needed, "A dense covariance or correlation", what, advice)
        with own_precision(), tracing():
            correlation = dense_correlation(spread, stderr)
        return correlation if transforming() else np.array(correlation)

    @property
    def chi2(self) -> AnyArray | None:
        """The sum of squared residuals under any loss, or the deviance; `None` for a general objective."""
        with own_precision():
            return self._out(self._goodness.chi2)

    @property
    def dof(self) -> AnyArray | None:
        """The real, unmasked residuals less the directions they determine; `None` for a general objective."""
        return self._out(self._measured.dof)

    @property
    def redchi(self) -> AnyArray | None:
        """`chi2 / dof`, or NaN where `dof` is zero; `None` for a general objective."""
        with own_precision():
            return self._out(self._goodness.redchi)

    @property
    def pvalue(self) -> AnyArray | None:
        """The chance of a larger `chi2` if the model is right; `None` for unknown noise or a robust loss."""
        with own_precision():
            return self._out(self._goodness.pvalue)

    @property
    def aic(self) -> AnyArray:
        """Akaike's criterion. Of two models of the same data, that with the lower one is better."""
        with own_precision():
            return self._out(self._goodness.aic)

    @property
    def bic(self) -> AnyArray | None:
        """Schwarz's Bayesian criterion; `None` for a general objective, whose number of data is not known."""
        with own_precision():
            return self._out(self._goodness.bic)

    @property
    def _goodness(self) -> Goodness:
        return Goodness(self._measured, self._unknowns.absolute_sigma, self._unknowns.noise)

    def to_dict(self) -> dict[str, Any]:
        """A table for `pandas.DataFrame` or `json.dump`, with `None` for a number that is not finite.

        For one fit it has a row for each name in the report, and the columns `value`, `stderr`, `at_bound`,
        `identifiable`, `fixed`, `tied` and `derived`. For a batch it has a row for each fit, and the columns
        `rate` and `rate stderr` for an unknown `rate`, then `success`, `chi2`, `dof`, `aic` and `bic`.
        """
        host = jax.device_get(self)
        if not np.ndim(self._success):
            return printing.by_unknown(host._rows())
        others = {name: getattr(host, name) for name in ("chi2", "dof", "aic", "bic")}
        return printing.by_fit(host._rows(), {"success": host._success} | others)

    def propagate(self, fn: Callable[[PyTree], PyTree]) -> Estimate:
        """The value of `fn(u)` and its standard errors, to first order and with all correlations.

        A quantity that the data determine has a finite error, even if the unknowns in it do not.

        Args:
            fn: A function of one fit's unknowns, written in `jax.numpy`. It returns arrays, in any pytree.
        """
        return self._out(self._propagated(fn, default_mode()))

    def _propagated(self, fn: Callable[[PyTree], PyTree], mode: str) -> Estimate:
        fits, unknowns = np.shape(self._success), self._unknowns
        rows = (math.prod(fits),)[: len(fits)]
        u, spread, tied = with_leading((self._u, self._measured.spread, self._tied), len(fits), rows)
        limits = [unknowns.template.only(unflatten_real(np.array(x), unknowns.likes)) for x in unknowns.box]
        start = unknowns.template.fill(map(_some_fit, u, unknowns.likes))
        derived = instance_of(DerivedQuantity(fn, start, **dict(zip(("lb", "ub"), limits, strict=False))))
        program, u = functools.partial(_propagate, unknowns.tied), derived.model.unknowns.join(u)
        parts = each_fit(program, ["jacobian"], Batch(derived, {}, rows or (1,), mode=mode), u, spread, tied)
        return Estimate(*map(derived.model.trees["residual"].unflatten, with_leading(parts, len(rows), fits)))

    def __getitem__(self, index: Any) -> Self:
        """One fit of a batch, or some of them."""
        if not np.ndim(self._success):
            raise TypeError(
                "These are the errors of one fit, not a batch; those of its unknowns are `stderr`."
            )
        index = read_index(index, np.shape(self._success))
        with own_precision():
            return jax.tree.map(lambda x: x[index], self)

    def __repr__(self) -> str:
        if any(map(is_tracer, jax.tree.leaves(self))):
            return f"Uncertainty of {len(self.names)} unknowns, with traced fields"
        host = jax.device_get(self)
        measured, rows = host._measured, host._rows()
        if np.ndim(host._success):
            return printing.summary(rows, host._success)
        lines = [] if host._success else ["The solve did not converge, so these errors may mean nothing."]
        lines += host._goodness.heading()
        if active := measured.active:
            lines.append(f"Errors along {active:,} active constraint{'s' * int(active > 1)}")
        if measured.correlation is None and measured.spread.missed:
            lines.append("The Jacobian has entries outside the sparsity pattern; give one that covers them")
        lines += printing.unknowns(rows)
        if measured.correlation is not None:
            order = element_order(self._tree)
            lines += printing.correlations(
                rows.names[: len(order)], measured.correlation[np.ix_(order, order)]
            )
        return "\n".join(lines)

    @property
    def _tree(self) -> PyTree:
        return self._unknowns.template.only(self._unknowns.likes)

    def _rows(self) -> printing.Rows:
        """For arrays on the host."""
        axes, order, names = np.ndim(self._success), element_order(self._tree), element_names(self._tree)
        tied, rows = np.isin(np.arange(len(names)), self._unknowns.tied), [names[i] for i in order]
        values, errors = [real_vectors(self._u, axes)[..., order]], [self._stderr[..., order]]
        for name, (value, stderr) in zip(self._unknowns.derived, self._derived, strict=True):
            rows += element_names({name: jax.tree.map(lambda x: spec(x).update(shape=x.shape[axes:]), value)})
            values.append(real_vectors(jax.tree.leaves(value), axes))
            errors.append(real_vectors(jax.tree.leaves(stderr), axes))
        value, stderr = np.concatenate(values, -1), np.concatenate(errors, -1)

        def extended(flags: AnyArray, others: AnyArray = False) -> np.ndarray:
            whole = np.array(np.broadcast_to(others, value.shape))
            whole[..., : len(order)] = flags[..., order]
            return whole

        flags = {
            "fixed": extended((self._measured.spread.scaling == 0) & ~tied),
            "tied": extended(tied),
            "derived": extended(np.zeros_like(tied), True),
            printing.ON_BOUND: extended(self._measured.on_bound),
            printing.UNDETERMINED: extended(self._undetermined, np.isinf(stderr)),
        }
        return printing.Rows(rows, value, stderr, flags)

    def _flags(self, flags: AnyArray, invert: bool = False) -> PyTree:
        """From one for each real unknown. A complex one has the flag of either part."""
        fits, likes = flags.shape[:-1], self._unknowns.likes
        leaves = [
            flags[..., places].reshape(*fits, 1 + (like.dtype.kind == "c"), *like.shape).any(len(fits))
            ^ invert
            for places, like in zip(element_ranges(likes), likes, strict=True)
        ]
        return self._unknowns.template.only(self._out(leaves))

    def _with_derived(self, leaves: Leaves, field: str) -> PyTree:
        tree = self._unknowns.template.only(self._out(leaves))
        if type(tree) is not dict:
            return tree
        return tree | {name: getattr(x, field) for name, x in self.derived.items()}

    def _out(self, tree: PyTree) -> PyTree:
        """Arrays of the kind that the solution's are."""
        if self._unknowns.on_device and not transforming():
            with precision(True):
                return jax.device_put(tree)
        return jax.tree.map(lambda x: x[()] if isinstance(x, np.ndarray) else x, tree)


def _some_fit(leaf: AnyArray, like: Any) -> np.ndarray:
    """A start for a function of the unknowns. Only a black box is called there."""
    if not isinstance(leaf, np.ndarray | np.generic) or not leaf.size:
        return np.zeros(like.shape, like.dtype)
    return np.nan_to_num(np.asarray(leaf)[(0,) * (leaf.ndim - like.ndim)])


def _propagate(
    places: tuple[int, ...], objective: Objective, u: Leaves, spread: Spread, tied: TiedErrors | None
) -> tuple[Leaves, Leaves]:
    out, gradients = objective.call("jacobian", u)
    if tied is not None:
        gradients += tied.gradients.T @ gradients[np.array(places)]
    values = jax.tree.leaves(out.residual)
    return values, unflatten_real(spread.stderr(jnp, gradients), values)
