"""What a profile can hold: the real unknowns, and after them those that are tied or derived."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import (
    AnyArray,
    PyTree,
    flatten_real,
    is_inexact,
    real_mask,
    unflatten_real,
)
from optcompile.base.context import precision
from optcompile.fitting.errors import Uncertainty
from optcompile.problem.inputs import as_arrays
from optcompile.problem.labels import Axes
from optcompile.problem.names import Names, element_order, element_ranges

_GUESS = 0.1  # of a quantity's size, in the place of a standard error that it lacks


class Quantities:
    """Each has a column. A tied unknown has two, of which the second can be held.

    Attributes:
        values: With a row for each fit.
        stderr: Likewise.
        scales: Those errors, with a guess where there is none.
    """

    def __init__(
        self, errors: Uncertainty, derived: Mapping[str, Callable[..., Any]], axes: Sequence[Axes]
    ) -> None:
        self._errors, self._derived = (errors := jax.device_get(errors)), derived
        self._tree, self._tied, rows = errors._tree, list(errors._unknowns.tied), errors._rows()
        self._names, self._size = Names(self._tree, axes), len(errors.names)
        order = np.append(np.argsort(element_order(self._tree)), np.arange(self._size, len(rows.names)))
        order = np.insert(order, self._size, order[self._tied])
        self.values, self.stderr = (x.reshape(-1, len(rows.names))[:, order].astype(float) for x in rows[1:3])
        guess = _GUESS * np.where(self.values == 0, 1, np.abs(self.values))
        self.scales = np.where(np.isfinite(self.stderr) & (self.stderr > 0), self.stderr, guess)
        self._printed = [rows.names[index] for index in order]
        self._fixed: AnyArray = rows.flags["fixed"].reshape(-1, len(rows.names))[:, order].all(0)
        likes = errors._unknowns.likes
        self._complex = real_mask([np.full(x.shape, x.dtype.kind == "c") for x in likes], likes, np)

    def free(self, count: int) -> np.ndarray:
        """Rows for `Holder.fit` in which nothing is held."""
        return np.full((count, self.values.shape[1]), np.nan)

    def functions(self, u: PyTree, p: PyTree = None) -> AnyArray:
        """The quantities after the unknowns, as constraints."""
        unknowns = flatten_real([x for x in jax.tree.leaves(u) if is_inexact(x)], jnp.result_type(float))
        leaves = jax.tree.leaves([as_arrays(fn(u)) for fn in self._derived.values()])
        return flatten_real([unknowns[np.array(self._tied, int)], *leaves], unknowns.dtype)

    def at(self, u: np.ndarray) -> np.ndarray:
        """All of them, for rows of real unknowns."""
        if not self._derived:
            return np.concatenate([u, u[:, self._tied]], axis=1)
        unknowns = self._errors._unknowns
        with precision(self._errors._measured.value.dtype == np.float64):
            rest = jax.vmap(lambda x: self.functions(unknowns.template.fill(x)))(
                unflatten_real(u, unknowns.likes)
            )
        return np.concatenate([u, rest], axis=1)

    @functools.cached_property
    def _covariance(self) -> np.ndarray | None:
        covariance = self._errors._measured.covariance
        return None if covariance is None else covariance.reshape(-1, self._size, self._size)

    def tangents(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """How the unknowns follow a quantity, to first order; zero where that is not known."""
        if self._covariance is None:
            return np.zeros((len(rows), self._size))
        own = np.minimum(columns, self._size - 1)
        with np.errstate(all="ignore"):
            slopes = self._covariance[rows, own] / self._covariance[rows, own, own, None]
        return np.where(np.isfinite(slopes) & (columns == own)[:, None], slopes, 0)

    def reach(self, rows: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        """So many standard errors of each unknown, by fit; infinite for one that has no error."""
        reach = self.stderr[rows, : self._size] * deviations[rows, None]
        return np.where(reach > 0, reach, np.inf)

    def chosen(self, names: Any) -> dict[str, int]:
        """The columns for the argument `names`."""
        if names is None:
            free = [
                i
                for i in element_order(self._tree)
                if not (self._fixed[i] or self._complex[i] or i in self._tied)
            ]
            columns = [*free, *range(self._size + len(self._tied), len(self._printed))]
            found = {self._printed[i]: i for i in columns}
        else:
            listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
            if not all(isinstance(name, str) for name in listed):
                raise TypeError(f"names must list names as a report prints them, not {names!r:.60}.")
            found = {key: i for name in listed for key, i in self.named(name, "names").items()}
        if not found:
            raise ValueError(
                "There is nothing to profile; give the names of real unknowns that are not fixed."
            )
        return found

    def named(self, name: str, argument: str) -> dict[str, int]:
        """The columns that a name stands for. A single one keeps the user's spelling."""
        derived = range(self._size + len(self._tied), len(self._printed))
        columns = [
            i
            for i in derived
            if self._printed[i] == name or self._printed[i].startswith((f"{name}[", f"{name}."))
        ]
        if selection := self._names.find(name):
            likes, ranges = self._errors._unknowns.likes, element_ranges(self._tree)
            if any(likes[leaf].dtype.kind == "c" for leaf in selection.leaves):
                raise ValueError(
                    f"{name!r} is complex, so it has no interval; make its two parts separate unknowns."
                )
            places = [
                np.ravel(ranges[leaf].reshape(likes[leaf].shape)[selection.index])
                for leaf in selection.leaves
            ]
            order = element_order(self._tree)
            columns = [
                self._size + self._tied.index(i) if i in self._tied else i
                for i in order[np.isin(order, np.concatenate(places))]
                if not self._fixed[i]
            ]
            if not columns:
                raise ValueError(f"{name!r} is fixed, so it has no interval; free it, or leave it out.")
            if sum(map(len, places)) == 1:
                return {name: columns[0]}
        if not columns:
            raise ValueError(f"{argument} has {name!r}, which is not in u0; {self._names.hint(name)}.")
        return {self._printed[i]: i for i in columns}
