"""Where the starts of a search have ended, and which of those ends are the same minimum."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from optcompile.base.arrays import AnyArray, PyTree, namespace, real_vectors
from optcompile.base.ordering import map_in_order
from optcompile.core.codes import ReturnCode

_ROUNDING = 16  # units in the last place, within which two numbers are equal
_STEPS = 64  # last steps, within which a solver may stop short of a multiple root
_NEAR = 1e-4  # of the distance that a start moves, beyond which no tolerance makes two places one


class Ends(NamedTuple):
    """The first three fields have a row for each start. One that did not finish has the code `Default`."""

    u: PyTree
    value: AnyArray  # in terms of minimising
    code: AnyArray
    sign: AnyArray  # from a value to the user's objective
    best: AnyArray  # the row of the solution
    distance: AnyArray  # that a start typically moves, for each real unknown; infinite if places do not count
    reduction: AnyArray  # of the value, likewise
    reltol: AnyArray


@dataclasses.dataclass(frozen=True, eq=False)
class Minima:
    """The distinct minima that a search has found, best first.

    Attributes:
        u: The unknowns, shaped like `u0` but with a leading axis.
        objective: The objective at each.
        count: How many starts have reached each.
    """

    u: PyTree
    objective: np.ndarray
    count: np.ndarray

    def __len__(self) -> int:
        return len(self.count)


def value_margin(value: AnyArray, reduction: AnyArray, reltol: AnyArray) -> AnyArray:
    """By how much two values at one minimum may differ, given the `reduction` that it takes to reach one."""
    eps = float(np.finfo(value.dtype).eps)
    significant = namespace(value, reduction).minimum(abs(value), reduction)  # without any large offset
    at_zero = reltol**2 * reduction
    return _ROUNDING * eps * abs(value) + (eps**0.5 + reltol**1.5) * significant + at_zero


def distinct_minima(ends: Ends, restore: Callable[[PyTree], PyTree]) -> Minima:
    """Each start that has converged joins the first minimum that it matches, or else founds another."""
    u = map_in_order(np.asarray, ends.u)
    ends = Ends(real_vectors(jax.tree.leaves(u), axes=1), *map(np.asarray, ends[1:]))
    rows = np.flatnonzero(ends.code == ReturnCode.Success)
    rows = rows[np.lexsort((ends.value[rows], rows != ends.best))]  # the solution stands for its minimum
    founders = []
    counts = []
    while len(rows):
        same = _is_same_minimum(ends, rows[0], rows)
        founders.append(rows[0])
        counts.append(same.sum())
        rows = rows[~same]
    order = np.argsort(ends.value[founders], kind="stable")
    chosen = np.array(founders, int)[order]
    return Minima(
        u=restore(map_in_order(lambda leaf: leaf[chosen], u)),
        objective=ends.sign * ends.value[chosen],
        count=np.array(counts, int)[order],
    )


def _is_same_minimum(ends: Ends, row: int, others: np.ndarray) -> np.ndarray:
    """Whether the values agree, and the places too as far as such values can tell them apart.

    At worst a minimum is quartic. Then a change that is a share `s` of a start's whole reduction hides a move
    that is a share `s^(1/4)` of its distance. Neither share depends on units or on the origin.
    """
    eps = np.finfo(ends.value.dtype).eps
    value = ends.value[row]
    gap = np.abs(ends.value[others] - value)
    hidden = gap + eps * abs(value)
    share = (hidden / ends.reduction) ** 0.25 if ends.reduction > 0 else np.zeros_like(gap)
    size = np.abs(ends.u[row])
    tolerated = np.minimum(_STEPS * ends.reltol * size, _NEAR * ends.distance) + _ROUNDING * eps * size
    radius = np.maximum(share, eps**0.6)[:, None] * ends.distance + tolerated
    same_place = ~(np.abs(ends.u[others] - ends.u[row]) > radius).any(1)
    return same_place & (gap <= value_margin(value, ends.reduction, ends.reltol))
