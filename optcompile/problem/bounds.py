"""Read and check bounds, masks, `fixed` and multipliers."""

from collections.abc import Collection, Mapping, Sequence

import jax
import numpy as np

from optcompile.base.arrays import (
    AnyArray,
    Leaves,
    PyTree,
    flatten_real,
    leaf_names,
    make_complex,
    namespace,
    real_dtype,
)
from optcompile.problem.conversion import numeric_shape
from optcompile.problem.inputs import any_visible
from optcompile.problem.labels import Axes, axes_in, check_labels
from optcompile.problem.model import Inputs, Model
from optcompile.problem.names import Names, element_names, element_ranges
from optcompile.problem.spreading import Stacking, spread


def spread_box(
    lb: PyTree, ub: PyTree, tree: PyTree, axes: Sequence[Axes], stacking: Stacking | None = None
) -> tuple[Leaves, Leaves]:
    """`lb` and `ub` for each leaf of the unknowns, as `spread` gives them."""
    if not any(axes):
        check_labels(axes_in((lb, ub)), "lb and ub")
    lows = spread(lb, tree, -np.inf, "lb", "u0", axes, stacking)
    return lows, spread(ub, tree, np.inf, "ub", "u0", axes, stacking)


def open_box(likes: Leaves) -> tuple[Leaves, Leaves]:
    """Bounds that hold nothing back, for arrays like these."""
    pairs = [round_inwards(np.full(x.shape, -np.inf), np.full(x.shape, np.inf), x.dtype) for x in likes]
    return [low for low, _ in pairs], [high for _, high in pairs]


def checked_limits(
    lows: Leaves, highs: Leaves, tree: PyTree, names: tuple[str, str]
) -> tuple[Leaves, Leaves]:
    """The lower and upper limits of each leaf of `tree`, in that leaf's type."""
    pairs = []
    for low, high, leaf, path in zip(lows, highs, jax.tree.leaves(tree), leaf_names(tree), strict=True):
        where = f" for {path}" if path else ""
        for name, limit, impossible in zip(names, (low, high), (np.inf, -np.inf), strict=True):
            if any_visible(np.isnan, limit):
                raise ValueError(f"{name} contains NaN{where}; use None or infinity for no limit.")
            if any_visible(np.isposinf if impossible > 0 else np.isneginf, limit.real):
                raise ValueError(f"{name} is {impossible}{where}, which nothing satisfies; flip its sign.")
            if limit.dtype.kind == "c" or (leaf.dtype.kind == "c" and any_visible(np.isfinite, limit)):
                raise ValueError(
                    f"{name} limits a complex value{where}, which has no order; leave that limit out, "
                    "or make the real and imaginary parts separate unknowns."
                )
        if namespace(low, high) is np and np.any(crossed := np.asarray(low) > np.asarray(high)):
            index = tuple(int(i) for i in np.argwhere(crossed)[0])
            raise ValueError(
                f"{names[0]} > {names[1]}{where}{f' at index {list(index)}' if index else ''}: "
                f"{np.asarray(low)[index]} > {np.asarray(high)[index]}. Swap them, or make them equal."
            )
        pairs.append(round_inwards(low, high, leaf.dtype))
    return [low for low, _ in pairs], [high for _, high in pairs]


def round_inwards(low: AnyArray, high: AnyArray, dtype: np.dtype) -> tuple[AnyArray, AnyArray]:
    """The limits in `dtype`, never wider than as given: a bound is hard to the last bit."""
    xp, real = namespace(low, high), real_dtype(dtype)
    low, high = xp.asarray(low), xp.asarray(high)
    with np.errstate(over="ignore"):
        near_low, near_high = low.astype(real, copy=False), high.astype(real, copy=False)
    if max(low.dtype.itemsize, high.dtype.itemsize) > real.itemsize:

        def nudged(value: AnyArray, outside: AnyArray, towards: float) -> AnyArray:
            fixed = value if xp is np else jax.lax.stop_gradient(value)  # nextafter has no derivative
            with np.errstate(invalid="ignore"):
                return value + xp.where(
                    outside, xp.nextafter(fixed, real.type(towards)) - fixed, real.type(0)
                )

        in_low, in_high = (
            nudged(near_low, near_low < low, np.inf),
            nudged(near_high, near_high > high, -np.inf),
        )
        fits = in_low <= in_high
        near_low, near_high = xp.where(fits, in_low, near_low), xp.where(fits, in_high, near_low)
    if dtype.kind == "c":
        return make_complex(near_low, near_low), make_complex(near_high, near_high)
    return near_low, near_high


def read_flags(
    flags: PyTree,
    tree: PyTree,
    default: bool,
    name: str,
    target: str,
    axes: Sequence[Axes] = (),
    stacking: Stacking | None = None,
) -> Leaves:
    """A boolean array for each leaf of `tree`."""
    arrays = spread(flags, tree, default, name, target, axes, stacking)
    if any(array.dtype != bool for array in arrays):
        raise TypeError(f"{name} must hold booleans, not {flags!r:.60}; write True or False for each entry.")
    return arrays


def read_fixed(fixed: PyTree, tree: PyTree, axes: Sequence[Axes]) -> Leaves:
    """Which unknowns are held, from names or from a boolean prefix."""
    listed = [fixed] if isinstance(fixed, str) else fixed
    is_list = isinstance(listed, Collection) and not isinstance(listed, Mapping | jax.Array)
    if is_list and getattr(listed, "ndim", 1) == 1 and all(isinstance(x, str) for x in listed):
        names = Names(tree, axes)
        selections = {names.find(name): name for name in map(str, listed)}  # one name for each
        if (name := selections.get(None)) is not None:
            raise ValueError(f"fixed names {name!r}, which is not in u0; {names.hint(name)}.")
        fixed = dict.fromkeys(selections.values(), True)
    return read_flags(fixed, tree, False, "fixed", "u0", axes)


def check_fixed(model: Model, inputs: Inputs) -> None:
    """Refuse to hold an unknown outside its bounds. The start and the bounds may have an axis of fits."""
    if inputs.box is None or inputs.fixed is None:
        return
    for leaf, arrays in enumerate(zip(inputs.u0, *inputs.box, inputs.fixed, strict=True)):
        if namespace(*arrays) is not np or arrays[0].dtype.kind == "c":
            continue
        u, low, high, held = map(np.asarray, arrays)
        held = held & ~model.ties.flags[leaf] if model.ties else held
        # A start on its bound may be one number away from it, since bounds are rounded inwards.
        if (outside := held & ((np.nextafter(u, low) < low) | (np.nextafter(u, high) > high))).any():
            at = outside.argmax()
            u, low, high = np.broadcast_arrays(u, low, high)
            name = element_names(model.unknowns.tree)[element_ranges(model.u)[leaf][at % model.u[leaf].size]]
            raise ValueError(
                f"fixed holds {name} at {u.flat[at]}, outside its bounds {low.flat[at]} and {high.flat[at]}. "
                f"Change its value in u0, or give it no bound with {{{name!r}: None}} in lb or ub."
            )


def read_constraint_bounds(
    lower: PyTree, upper: PyTree, like: PyTree, real: np.dtype
) -> tuple[AnyArray, AnyArray]:
    """`lcons` and `ucons` as vectors, for constraints shaped `like` this."""
    tree = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, real), like)
    if jax.tree.leaves(tree)[0] is tree and tree.shape == ():  # one constraint, with limits as [0.0]
        lower, upper = (
            x[0] if numeric_shape(x) == (1,) or getattr(x, "shape", ()) == (1,) else x for x in (lower, upper)
        )
    lows = spread(lower, tree, -np.inf, "lcons", "cons(u, p)")
    highs = spread(upper, tree, np.inf, "ucons", "cons(u, p)")
    lows, highs = checked_limits(lows, highs, tree, ("lcons", "ucons"))
    xp = namespace(*lows, *highs)
    return flatten_real(lows, real, xp), flatten_real(highs, real, xp)


def read_multipliers(given: PyTree, like: PyTree, real: np.dtype) -> AnyArray:
    """`multipliers` as a vector, for constraints shaped `like` this."""
    leaves = spread(given, like, 0.0, "multipliers", "cons(u, p)")
    xp = namespace(*leaves)
    vector = flatten_real(leaves, real, xp)
    if xp is np and not np.isfinite(vector).all():
        raise ValueError(f"multipliers must be finite, not {given!r:.60}; leave them out for a cold start.")
    return vector
