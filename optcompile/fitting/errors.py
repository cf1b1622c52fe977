"""`Uncertainty`: what `uncertainty` returns."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import (
    Array,
    Leaves,
    PyTree,
    make_complex,
    namespace,
    real_dtype,
    real_size,
    unflatten_real,
)
from optcompile.base.context import is_tracer, own_precision, precision, tracing, transforming
from optcompile.base.memory import require_bytes
from optcompile.batch.arguments import Batch
from optcompile.core import Objective
from optcompile.fitting import printing
from optcompile.fitting.chunks import each_fit
from optcompile.fitting.curvature import Measured, Spread
from optcompile.fitting.sparse_curvature import dense_correlation
from optcompile.problem import instance_of
from optcompile.problem.least_squares import DerivedQuantity
from optcompile.problem.names import element_names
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


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["_u", "_measured", "_success"], meta_fields=["_unknowns"]
)
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Uncertainty:
    """The errors of a fit: a pytree that prints as a report. For a batch, every array has a leading axis.

    A fixed unknown has an error of zero. One that the data do not determine has an infinite error, and NaN
    for its covariance with the others. One on a bound has the error that it would have without the bound.
    """

    _u: Leaves
    _measured: Measured
    _success: Array
    _unknowns: Unknowns

    @property
    def names(self) -> list[str]:
        """A name for each real unknown, such as `peak.width`, `u[2]` or `z.imag`."""
        return element_names(self._unknowns.template.only(self._unknowns.likes))

    @functools.cached_property
    def stderr(self) -> PyTree:
        """The standard errors, shaped like `u`. A complex one holds those of the two parts."""
        with own_precision():
            return self._out(
                self._unknowns.template.only(_split(self._measured.stderr, self._unknowns.likes))
            )

    @property
    def covariance(self) -> Array:
        """The covariance matrix, in the order of `names`."""
        covariance, stderr = self._measured.covariance, self._measured.stderr
        if covariance is None:
            with own_precision(), np.errstate(invalid="ignore"):
                covariance = self._correlation * stderr[..., None] * stderr[..., None, :]
        return self._out(covariance)

    @property
    def correlation(self) -> Array:
        """The correlation matrix, in the order of `names`."""
        return self._out(self._correlation)

    @property
    def _correlation(self) -> Array:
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
    def chi2(self) -> Array | None:
        """The sum of the (robustified) squared residuals; `None` for a general objective."""
        with own_precision():
            return None if self._measured.dof is None else self._out(2 * self._measured.value)

    @property
    def dof(self) -> Array | None:
        """The real, unmasked residuals less the directions they determine; `None` for a general objective."""
        return self._out(self._measured.dof)

    @property
    def redchi(self) -> Array | None:
        """`chi2 / dof`, or NaN where `dof` is zero; `None` for a general objective."""
        value, dof = self._measured.value, self._measured.dof
        if dof is None:
            return None
        with own_precision():
            return self._out(2 * value / namespace(dof).where(dof > 0, dof.astype(value.dtype), np.nan))

    def propagate(self, fn: Callable[[PyTree], PyTree]) -> Estimate:
        """The value of `fn(u)` and its standard errors, to first order and with all correlations.

        A quantity that the data determine has a finite error, even if the unknowns in it do not.

        Args:
            fn: A function of one fit's unknowns, written in `jax.numpy`. It returns arrays, in any pytree.
        """
        zeros = [np.zeros(like.shape, like.dtype) for like in self._unknowns.likes]
        derived = instance_of(DerivedQuantity(fn, self._unknowns.template.fill(zeros)))
        batch = Batch(derived, {}, np.size(self._success))
        u = derived.model.unknowns.join(self._u)
        parts = each_fit(_propagate, ["jacobian"], batch, u, self._measured.spread)
        return self._out(Estimate(*map(derived.model.trees["residual"].unflatten, parts)))

    def __getitem__(self, index: Any) -> Self:
        """One fit of a batch, or some of them."""
        if not np.ndim(self._success):
            raise TypeError(
                "These are the errors of one fit, not a batch; those of its unknowns are `stderr`."
            )
        if isinstance(index, int) and not -len(self._success) <= index < len(self._success):
            raise IndexError(f"There is no fit {index} in a batch of {len(self._success)}.")
        with own_precision():
            return jax.tree.map(lambda x: x[index], self)

    def __repr__(self) -> str:
        if any(map(is_tracer, jax.tree.leaves(self))):
            return f"Uncertainty of {len(self.names)} unknowns, with traced fields"
        u, measured, success = jax.device_get((self._u, self._measured, self._success))
        if np.ndim(success):
            return printing.summary(self.names, measured, success)
        return printing.report(self.names, u, measured, bool(success), self._unknowns.absolute_sigma)

    def _out(self, tree: PyTree) -> PyTree:
        """Arrays of the kind that the solution's are."""
        if self._unknowns.on_device and not transforming():
            with precision(True):
                return jax.device_put(tree)
        return jax.tree.map(lambda x: x[()] if isinstance(x, np.ndarray) else x, tree)


def _split(vectors: Array, likes: Sequence[Any]) -> Leaves:
    """As `unflatten_real`, with any leading axes."""
    leaves, start = [], 0
    for like in likes:
        piece = vectors[..., start : start + real_size(like)].astype(real_dtype(like.dtype))
        if like.dtype.kind == "c":
            piece = make_complex(piece[..., : like.size], piece[..., like.size :])
        leaves.append(piece.reshape(vectors.shape[:-1] + like.shape))
        start += real_size(like)
    return leaves


def _propagate(objective: Objective, u: Leaves, spread: Spread) -> tuple[Leaves, Leaves]:
    out, gradients = objective.call("jacobian", u)
    values = jax.tree.leaves(out.residual)
    return values, unflatten_real(spread.stderr(jnp, gradients), values)
