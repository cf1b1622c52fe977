"""Fit again with some quantities held, as one batch. The host has each fit's unknowns as one real vector."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from optcompile.base.arrays import Leaves, real_vectors, unflatten_real
from optcompile.batch.arguments import Batch
from optcompile.core.solution import Solution
from optcompile.problem.bounds import open_box


class Fits(NamedTuple):
    u: np.ndarray
    value: np.ndarray  # to minimise; NaN where there is no feasible point with a value
    success: np.ndarray


class Holder:
    """The quantities are the real unknowns, and then functions of them. Bounds hold the first kind.

    Args:
        batch: The fits as they were solved.
        constrained: Gives the same with those functions as constraints.
        solve: Solves a batch.
        best: The solution of each fit.

    Attributes:
        eps: The precision of the fits.
        low: For each fit, the bounds of the unknowns.
        lowest: For each fit, the lowest point that any call has met.
    """

    def __init__(
        self, batch: Batch, constrained: Callable[[], Batch], solve: Callable[[Batch], Solution], best: Fits
    ) -> None:
        self._plain, self._constrained, self._solve = _boxed(batch), functools.cache(constrained), solve
        self.eps = batch.instance.model.eps
        self.lowest = Fits(*map(np.array, best))
        self.low, self.high = (self._vectors(side) for side in self._plain.instance.inputs.places().box or ())

    def _vectors(self, places: list[int]) -> np.ndarray:
        batch, arrays = self._plain, self._plain.instance.arrays
        rows = [
            np.broadcast_to(np.asarray(batch.stacks.get(at, arrays[at])), (batch.size, *arrays[at].shape))
            for at in places
        ]
        return real_vectors(rows, 1).astype(float)

    def fit(self, rows: np.ndarray, starts: np.ndarray, held: np.ndarray) -> Fits:
        """For each of these fits, from a start, with a row of the quantities' values: NaN for the free."""
        size, count = starts.shape[1], len(rows)
        fits = Fits(np.empty_like(starts), np.empty(count), np.empty(count, bool))
        by_constraints = ~np.isnan(held[:, size:]).all(1)
        for part, unknowns_only in ((~by_constraints, True), (by_constraints, False)):
            if part.any():
                batch = self._plain if unknowns_only else _boxed(self._constrained())
                found = self._solved(
                    batch, rows[part], starts[part], held[part, : size if unknowns_only else None]
                )
                for whole, new in zip(fits, found, strict=True):
                    whole[part] = new
        lower = np.flatnonzero(fits.value < self.lowest.value[rows])
        lower = lower[np.argsort(-fits.value[lower])]  # the last for a fit is the one that stays
        for whole, new in zip(self.lowest, fits, strict=True):
            whole[rows[lower]] = new[lower]
        return fits

    def _solved(self, batch: Batch, rows: np.ndarray, starts: np.ndarray, held: np.ndarray) -> Fits:
        model, places, size = batch.instance.model, batch.instance.inputs.places(), starts.shape[1]
        low, high = (
            np.where(np.isnan(held[:, :size]), x[rows], held[:, :size]) for x in (self.low, self.high)
        )
        stacks = {at: np.asarray(x)[rows] for at, x in batch.stacks.items()}
        vectors = np.clip(starts, low, high), low, high
        leaves: Leaves = [leaf for x in vectors for leaf in unflatten_real(x, model.u)]
        stacks.update(zip(jax.tree.leaves((places.u0, places.box)), leaves, strict=True))
        if held.shape[1] > size:
            limits = (
                np.where(np.isnan(held), x, held)[:, size:].astype(model.real) for x in (-np.inf, np.inf)
            )
            stacks.update(zip(places.constraint_bounds or (), limits, strict=True))
        sol = self._solve(dataclasses.replace(batch, stacks=stacks, shape=rows.shape))
        value = model.signed(sol.objective)
        usable = np.isfinite(value) & (sol.success | (not model.constrained))
        u = real_vectors(model.unknowns.template.arrays(sol.u), 1)
        return Fits(u, np.where(usable, value, np.nan), sol.success)


def _boxed(batch: Batch) -> Batch:
    """With bounds among its inputs, and with results on the host."""
    instance = batch.instance.replace(on_device=False)
    if instance.inputs.box is not None:
        return dataclasses.replace(batch, instance=instance)
    count = len(instance.inputs.u0)  # each side of the box has as many arrays, and they come next
    stacks = {at + 2 * count * (at >= count): x for at, x in batch.stacks.items()}
    return dataclasses.replace(
        batch, instance=instance.with_inputs(box=open_box(instance.model.u)), stacks=stacks
    )
