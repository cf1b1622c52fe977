"""The units of quantities, as Astropy and Pint have them. A program sees only their numbers."""

import itertools
from collections.abc import Iterable
from typing import Any

import jax

from optcompile.base.arrays import PyTree

_SAME_DIMENSION = ("is_equivalent", "is_compatible_with")  # that test, on a unit of Astropy and of Pint


def units_in(tree: PyTree) -> list[Any]:
    """Those of the arrays in a pytree, and of the columns of its tables."""
    units = []
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) or not hasattr(leaf, "dtype"):
            continue
        if columns := getattr(leaf.dtype, "names", None):
            units += units_in([leaf[name] for name in columns])
        elif not hasattr(leaf, "to_numpy"):  # in pandas and xarray, the attribute would be a label
            units.append(getattr(leaf, "unit", getattr(leaf, "units", None)))
    return [unit for unit in units if unit is not None]


def check_units(units: Iterable[Any], name: str, alike: bool = False) -> None:
    """Refuse two units of one dimension, since neither is converted; for arrays that are `alike`, any two."""
    distinct: list[Any] = []
    for unit in units:
        if unit not in distinct:
            distinct.append(unit)
    for a, b in itertools.combinations(distinct, 2):
        if alike or all(getattr(a, test)(b) for test in _SAME_DIMENSION if hasattr(a, test)):
            raise ValueError(
                f"Arrays in {name} have the units '{a}' and '{b}', but only their numbers are used. "
                f"Give them one unit, as with `.to('{a}')`; or, if that is meant, pass bare numbers."
            )
