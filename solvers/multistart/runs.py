"""The table of a search's runs, with a row for each start. Unknowns are a vector here."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import AnyArray
from optcompile.core import Objective, ReturnCode
from optcompile.linalg.triangular import inverse_or_zero


class Runs(NamedTuple):
    """The table, or one row of it. Until its run has ended, a row is NaN, and has the code `Default`."""

    first: Array  # the unknowns at the start
    first_value: Array
    last: Array
    last_value: Array
    code: Array

    @classmethod
    def blank(cls, objective: Objective, starts: int) -> "Runs":
        points = jnp.full((starts, objective.size), np.nan, objective.dtype)
        values = jnp.full(starts, np.nan, objective.dtype)
        codes = jnp.zeros(starts, np.int32)
        return cls(first=points, first_value=values, last=points, last_value=values, code=codes)

    def rows(self, index: Array | slice) -> "Runs":
        return jax.tree.map(lambda column: column[index], self)

    def with_row(self, number: Array, row: "Runs") -> "Runs":
        return jax.tree.map(
            lambda column, x: lax.dynamic_update_index_in_dim(column, x, number, 0), self, row
        )

    @property
    def distance(self) -> Array:
        """How far each unknown typically moves in a run."""
        return _typical(lax.abs(self.last - self.first))

    @property
    def reduction(self) -> Array:
        """How far the value typically falls. Most starts may be wild, so the least of theirs caps it."""
        first = lax.abs(self.first_value)
        least = first.min(where=first > 0, initial=np.inf)
        return lax.min(_typical(lax.abs(self.last_value - self.first_value)), least)


def merged(tables: Sequence[Runs]) -> Runs:
    """On the host: each row from whichever table has filled it."""
    source = np.argmax([table.code != ReturnCode.Default for table in tables], axis=0)

    def column(*columns: AnyArray) -> AnyArray:
        return np.stack(columns)[source, np.arange(len(source))]

    return jax.tree.map(column, *tables)


def remoteness(x: Array, origin: Array) -> Array:
    """A distance without units. Each unknown adds up to one, which it reaches with the other sign."""
    return (lax.abs(x - origin) * inverse_or_zero(lax.abs(x) + lax.abs(origin))).sum(-1)


def _typical(rows: Array) -> Array:
    """The geometric mean of those that are positive, or zero."""
    counted = (rows > 0) & lax.is_finite(rows)
    count = counted.sum(0, dtype=rows.dtype)
    return jnp.where(count > 0, lax.exp(jnp.where(counted, lax.log(rows), 0).sum(0) / count), 0)
