"""`Uncertainty`: what `uncertainty` returns.

Errors are propagated to first order: quantities with the Jacobian `G` have the covariance `G C G'`. That
serves the user's functions of the unknowns, and also the tied unknowns, which `C` itself has as fixed.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optcompile.base.arrays import (
    AnyArray,
    Leaves,
    PyTree,
    flatten_real,
    namespace,
    permuted,
    real_vectors,
    spec,
    unflatten_real,
)
from optcompile.base.context import is_tracer, own_precision, precision, tracing, transforming
from optcompile.base.memory import require_bytes
from optcompile.base.modes import default_mode
from optcompile.base.results import Storable, read_index, with_leading
from optcompile.batch.arguments import Batch
from optcompile.core import Objective
from optcompile.fitting import report
from optcompile.fitting.covariance import Measured, Spread, correlation_matrix
from optcompile.fitting.each_fit import each_fit
from optcompile.fitting.report import Goodness, Noise
from optcompile.fitting.sparse_covariance import SparseSpread, dense_correlation
from optcompile.problem import instance_of
from optcompile.problem.names import element_names, element_order, element_ranges
from optcompile.problem.operands import Template
from optcompile.problem.problem import DerivedQuantity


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
    likes: tuple[jax.ShapeDtypeStruct, ...]  # of one fit's leaves
    absolute_sigma: bool
    on_device: bool
    noise: Noise = Noise()
    tied: tuple[int, ...] = ()  # the places of those among the real unknowns
    derived: tuple[str, ...] = ()
    box: tuple[tuple[float, ...], ...] = ()  # kept where a black box must not leave it
    matrices_follow_u0: bool = False  # in a report that an earlier release pickled, they have JAX's order


class TiedErrors(NamedTuple):
    """With a row for each real tied unknown."""

    gradients: AnyArray  # by the real unknowns
    stderr: AnyArray


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["_u", "_measured", "_success", "_tied", "_derived", "_parts"],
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
    _parts: report.Parts | None = None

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
        failed = namespace(self._stderr).isnan(self._stderr)
        return self._flags(self._undetermined | failed, invert=True)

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
            covariance = self._covariance
            xp = namespace(covariance)
            scaling = xp.where(self._stderr == 0, 1, self._stderr)
            estimate = covariance / scaling[..., None] / scaling[..., None, :]
            return self._matrix(correlation_matrix(xp, estimate, self._stderr))

    @property
    def chi2(self) -> AnyArray | None:
        """The sum of squared residuals under any loss, or the deviance; `None` for a general objective."""
        return self._statistic("chi2")

    @property
    def dof(self) -> AnyArray | None:
        """The real, unmasked residuals less the directions they determine; `None` for a general objective."""
        return self._out(self._measured.dof)

    @property
    def redchi(self) -> AnyArray | None:
        """`chi2 / dof`, or NaN where `dof` is zero; `None` for a general objective."""
        return self._statistic("redchi")

    @property
    def pvalue(self) -> AnyArray | None:
        """The chance of a larger `chi2` if the model is right; `None` for unknown noise or a robust loss."""
        return self._statistic("pvalue")

    @property
    def aic(self) -> AnyArray:
        """Akaike's criterion. Of two models of the same data, that with the lower one is better."""
        return self._statistic("aic")

    @property
    def bic(self) -> AnyArray | None:
        """Schwarz's Bayesian criterion; `None` for a general objective, whose number of data is not known."""
        return self._statistic("bic")

    def to_dict(self) -> dict[str, Any]:
        """A table for `pandas.DataFrame` or `json.dump`, with `None` for a number that is not finite.

        For one fit it has a row for each name in the report, and the columns `value`, `stderr`, `at_bound`,
        `identifiable`, `fixed`, `tied` and `derived`. For a batch it has a row for each fit, and the columns
        `rate` and `rate stderr` for an unknown `rate`, then `success`, `chi2`, `dof`, `aic` and `bic`.
        """
        host = jax.device_get(self)
        if not np.ndim(self._success):
            return report.by_unknown(host._rows())
        statistics = {name: getattr(host, name) for name in ("chi2", "dof", "aic", "bic")}
        return report.by_fit(host._rows(), {"success": host._success} | statistics)

    def propagate(self, fn: Callable[[PyTree], PyTree]) -> Estimate:
        """The value of `fn(u)` and its standard errors, to first order and with all correlations.

        A quantity that the data determine has a finite error, even if the unknowns in it do not.

        Args:
            fn: A function of one fit's unknowns, written in `jax.numpy`. It returns arrays, in any pytree.
        """
        return self._out(self._propagated(fn, default_mode()))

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
        if np.ndim(host._success):
            return report.of_batch(host._rows(), host._success)
        order = element_order(self._tree)
        return report.of_fit(host._rows(), host._success, host._goodness, order, host._parts)

    # Vectors and matrices by real unknown, in JAX's order of the leaves, with the tied unknowns filled in

    @functools.cached_property
    def _stderr(self) -> AnyArray:
        stderr = self._measured.stderr
        return stderr if self._tied is None else _placed(stderr, self._unknowns.tied, self._tied.stderr)

    @property
    def _undetermined(self) -> AnyArray:
        """With no scatter to scale to, every error is infinite, but that is another matter."""
        spread = self._measured.spread
        xp = namespace(self._stderr)
        return xp.isinf(self._stderr) & (xp.isfinite(spread.sigma)[..., None] | spread.undetermined)

    @property
    def _covariance(self) -> AnyArray:
        covariance = self._measured.covariance
        stderr = self._measured.stderr
        with own_precision(), np.errstate(invalid="ignore"):
            if covariance is None:
                covariance = self._correlation * stderr[..., None] * stderr[..., None, :]
            if self._tied is None:
                return covariance
            return _with_ties(covariance, self._unknowns.tied, self._tied, self._stderr)

    @property
    def _correlation(self) -> AnyArray:
        """This alone leaves out the ties."""
        if self._measured.correlation is not None:
            return self._measured.correlation
        stderr = self._measured.stderr
        needed = 3 * stderr.size * stderr.shape[-1] * stderr.dtype.itemsize  # with two for its making
        advice = "Use stderr, or propagate for the ones that you need."
        require_bytes(needed, "A dense covariance or correlation", f"{stderr.shape[-1]:,} unknowns", advice)
        with own_precision(), tracing():
            correlation = dense_correlation(self._measured.spread, stderr)
        return correlation if transforming() else np.array(correlation)

    def _propagated(self, fn: Callable[[PyTree], PyTree], mode: str) -> Estimate:
        """`fn` is stated as a problem's residuals, which gives it their tracing and their Jacobian."""
        unknowns = self._unknowns
        fits = np.shape(self._success)
        rows = (math.prod(fits),) if fits else ()
        u, spread, tied = with_leading((self._u, self._measured.spread, self._tied), len(fits), rows)
        bounds = {
            name: unknowns.template.only(unflatten_real(np.array(side), unknowns.likes))
            for name, side in zip(("lb", "ub"), unknowns.box, strict=False)
        }
        start = unknowns.template.fill(map(_first_fit, u, unknowns.likes))
        instance = instance_of(DerivedQuantity(fn, start, **bounds))
        batch = Batch(instance, {}, rows or (1,), mode=mode)
        program = functools.partial(_propagate, unknowns.tied)
        found = each_fit(program, ["jacobian"], batch, instance.model.unknowns.join(u), spread, tied)
        return Estimate(
            *map(instance.model.trees["residual"].unflatten, with_leading(found, len(rows), fits))
        )

    # The same in the user's order, structure and kind of array

    @property
    def _tree(self) -> PyTree:
        return self._unknowns.template.only(self._unknowns.likes)

    @property
    def _order(self) -> np.ndarray:
        """For each of `names`, its place in JAX's order."""
        order = element_order(self._tree)
        return order if self._unknowns.matrices_follow_u0 else np.sort(order)  # as in an older pickle

    @property
    def _goodness(self) -> Goodness:
        return Goodness(self._measured, self._unknowns.absolute_sigma, self._unknowns.noise)

    def _statistic(self, name: str) -> AnyArray | None:
        with own_precision():
            return self._out(getattr(self._goodness, name))

    def _matrix(self, matrix: AnyArray) -> AnyArray:
        with own_precision():
            return self._out(permuted(matrix, self._order, axes=(-2, -1)))

    def _rows(self) -> report.Rows:
        """For arrays on the host."""
        axes = np.ndim(self._success)
        order = element_order(self._tree)
        names = [*map(element_names(self._tree).__getitem__, order)]
        values = [real_vectors(self._u, axes)[..., order]]
        errors = [self._stderr[..., order]]
        for name, estimate in zip(self._unknowns.derived, self._derived, strict=True):
            one_fit = jax.tree.map(lambda x: spec(x).update(shape=x.shape[axes:]), estimate.value)
            names += element_names({name: one_fit})
            values.append(real_vectors(jax.tree.leaves(estimate.value), axes))
            errors.append(real_vectors(jax.tree.leaves(estimate.stderr), axes))
        stderr = np.concatenate(errors, -1)

        def flag(of_unknowns: np.ndarray, of_derived: np.ndarray | bool = False) -> np.ndarray:
            whole = np.array(np.broadcast_to(of_derived, stderr.shape))
            whole[..., : len(order)] = of_unknowns[..., order]
            return whole

        tied = np.isin(np.arange(len(order)), self._unknowns.tied)
        flags = {
            "fixed": flag((self._measured.spread.scaling == 0) & ~tied),
            "tied": flag(tied),
            "derived": flag(np.zeros_like(tied), True),
            report.ON_BOUND: flag(self._measured.on_bound),
            report.UNDETERMINED: flag(self._undetermined, np.isinf(stderr)),
        }
        return report.Rows(names=names, value=np.concatenate(values, -1), stderr=stderr, flags=flags)

    def _flags(self, flags: AnyArray, invert: bool = False) -> PyTree:
        """From one for each real unknown. A complex one has the flag of either part."""
        fits = flags.shape[:-1]
        leaves = []
        for places, like in zip(element_ranges(self._unknowns.likes), self._unknowns.likes, strict=True):
            parts = flags[..., places].reshape(*fits, 2 if like.dtype.kind == "c" else 1, *like.shape)
            leaves.append(parts.any(len(fits)) ^ invert)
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


def _first_fit(leaf: AnyArray, like: jax.ShapeDtypeStruct) -> np.ndarray:
    """A start for a function of the unknowns. Only a black box is called there."""
    if not isinstance(leaf, np.ndarray | np.generic) or not leaf.size:
        return np.zeros(like.shape, like.dtype)
    return np.nan_to_num(np.asarray(leaf)[(0,) * (leaf.ndim - like.ndim)])


# Propagation. `places` are those of the tied unknowns.


def _propagate(
    places: tuple[int, ...],
    objective: Objective,
    u: Leaves,
    spread: Spread | SparseSpread,
    tied: TiedErrors | None,
) -> tuple[Leaves, Leaves]:
    out, gradients = objective.call("jacobian", u)
    if tied is not None:  # the chain rule
        gradients += tied.gradients.T @ gradients[np.array(places)]
    values = jax.tree.leaves(out.residual)
    return values, unflatten_real(spread.stderr(gradients), values)


def tied_errors(count: int, objective: Objective, u: Leaves, spread: Spread | SparseSpread) -> TiedErrors:
    def gradient(weights: Array) -> Array:
        return flatten_real(objective.call("tie_pullback", u, weights), objective.dtype)

    gradients = jax.vmap(gradient)(jnp.eye(count, dtype=objective.dtype))
    return TiedErrors(gradients=gradients, stderr=spread.stderr(gradients.T))


def _with_ties(covariance: AnyArray, places: tuple[int, ...], tied: TiedErrors, stderr: AnyArray) -> AnyArray:
    """From a covariance that has zeros for the tied unknowns. `stderr` has their errors in it already."""
    xp = namespace(covariance, tied.gradients)
    covariance, gradients, stderr = map(xp.asarray, (covariance, tied.gradients, stderr))
    known = xp.isfinite(stderr)
    undetermined = ((gradients != 0) & ~known[..., None, :]).any(-1)
    known &= _placed(known, places, ~undetermined)
    covariance = xp.where(xp.isfinite(covariance), covariance, 0)
    for _ in range(2):  # the columns, then the rows
        with tracing():
            covariance = _placed(covariance, places, covariance @ gradients.mT).mT
    covariance = xp.where(known[..., None] & known[..., None, :], covariance, np.nan)
    return xp.where(np.eye(stderr.shape[-1], dtype=bool), stderr[..., None] ** 2, covariance)


def _placed(vectors: AnyArray, places: tuple[int, ...], parts: AnyArray) -> AnyArray:
    """A copy with these parts in their places along the last axis."""
    order = np.arange(vectors.shape[-1])
    order[list(places)] = len(order) + np.arange(len(places))
    return namespace(vectors, parts).concatenate([vectors, parts], -1)[..., order]
