"""Read and check the data of a curve fit, and find the points that are missing."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from optcompile.base.arrays import AnyArray, PyTree, is_array, is_inexact, leaf_names, namespace
from optcompile.base.memory import require_bytes
from optcompile.base.ordering import map_in_order
from optcompile.base.units import check_units, units_in
from optcompile.problem.bounds import Stacking, spread
from optcompile.problem.conversion import (
    Axis,
    axes_in,
    axes_of,
    check_labels,
    column_names,
    is_masked,
    numeric_shape,
    read_aligned,
    read_data,
)
from optcompile.problem.data_sets import DataSets
from optcompile.problem.noise import Observations, whitener_of
from optcompile.problem.orthogonal import axis_of_variables

ARGUMENTS = ("x", "y", "sigma", "sigma_x", "cov")

Shape = tuple[int, ...]

_EXACT = -np.inf  # stands for an entry that `sigma_x` leaves out
_ROUNDINGS = 8  # within which a pivot of the correlation matrix is zero


# Reading


def filled(value: Any) -> Any:
    """With NaN for what a mask hides."""
    if type(value) is np.ndarray or not is_masked(value):
        return value
    array = np.ma.array(value)
    return np.ma.filled(array if is_inexact(array) else array.astype(float), np.nan)


def read(given: Mapping[str, Any], sets: DataSets) -> dict[str, Any]:
    """Any of `x`, `y`, `sigma` and `cov`, as arrays. The problem copies them, unless it is for a batch."""
    if not sets.joint:
        return _read_set(given, "")
    for name in given.keys() - {"x"}:
        sets.check(name, given[name])
    by_set = {name: value for name, value in given.items() if value is not None}
    data = dict.fromkeys(given)
    if "x" in given:  # what is shared of it
        shared = given["x"]
        if sets.covers(shared):
            shared = sets.replaced(shared, [None] * len(sets.keys))
        else:
            by_set.pop("x", None)
        data |= _read_set({"x": shared}, "")
    found = [
        _read_set({name: sets.split(value)[place] for name, value in by_set.items()}, suffix)
        for place, suffix in enumerate(sets.suffixes)
    ]
    for name in by_set:
        own = [one[name] for one in found]
        data[name] = sets.replaced(data["x"], own) if name == "x" else sets.join(own)
    return data


def _read_set(given: Mapping[str, Any], suffix: str) -> dict[str, Any]:
    dimensions = [getattr(x, "dims", ()) for x in jax.tree.leaves([given.get("x"), given.get("y")])]
    if len(set(map(frozenset, dimensions))) < len(set(dimensions)):
        raise ValueError("x and y have their dimensions in different orders; pass `x.transpose(*y.dims)`.")
    data = {}
    for name, value in given.items():
        if name == "x" and not _is_one_array(value):
            data[name] = read_data(map_in_order(filled, value), name + suffix)
        elif value is None and name != "y":
            if suffix:
                raise ValueError(f"{name}{suffix} is None; give it for every data set, or for none.")
            data[name] = None
        else:
            axes = axes_of(given.get("y")) if name == "sigma" else ()  # an image may have them transposed
            data[name] = read_aligned(filled(value), name + suffix, axes, target="y")
    return data


def _is_one_array(x: PyTree) -> bool:
    return numeric_shape(x) is not None or (hasattr(x, "shape") and not column_names(x))


def read_sigma_x(given: PyTree, x: PyTree, y: PyTree, stacking: Stacking | None = None) -> PyTree:
    """For each set, shaped like its `x`, with None for what is exact. `x` and `y` are those of one fit."""
    sets = DataSets.of(y)
    if given is None:
        return None
    if sets.joint:
        if sets.kind is dict and isinstance(given, Mapping):  # a set that it leaves out is exact
            given = dict.fromkeys(sets.keys) | dict(given)
        sets.check("sigma_x", given)
        if not sets.covers(x):
            raise ValueError(f"With sigma_x each data set needs its own x; give x as {sets.structure}.")

    def of_set(given: PyTree, x: PyTree, y: AnyArray, suffix: str) -> PyTree:
        likes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), float), x)
        given = map_in_order(filled, given)
        arrays = spread(given, likes, _EXACT, "sigma_x" + suffix, "x" + suffix, (), stacking)
        found = []
        for array, leaf, path in zip(arrays, jax.tree.leaves(x), leaf_names({"x" + suffix: x}), strict=True):
            exact = array == _EXACT if isinstance(array, np.ndarray) else np.False_
            if not exact.all():
                _check_movable(leaf, y, path)
            found.append(None if exact.all() else namespace(array).where(exact, 0.0, array))
        return jax.tree.unflatten(jax.tree.structure(x), found)

    found = sets.join(map(of_set, *map(sets.split, (given, x, y)), sets.suffixes))
    if not jax.tree.leaves(found):
        raise ValueError("sigma_x applies to no part of x; give x and its errors, or leave sigma_x out.")
    return found


def _check_movable(x: Any, y: AnyArray, name: str) -> None:
    if not is_array(x) or (x.shape != y.shape and axis_of_variables(x.shape, y.shape) is None):
        raise ValueError(
            f"sigma_x applies to {name}, which has shape {np.shape(x)}, but y has shape {y.shape}. An error "
            "in x needs a value for each point; give sigma_x in the structure of x, with None for the rest."
        )
    if x.dtype.kind in "bc":
        raise TypeError(f"sigma_x applies to {name}, which is {x.dtype}; give it as real numbers.")


def as_numbers(sigma: PyTree) -> PyTree:
    """With one number for each array that is the same for all points, so that it also serves other ones."""

    def collapsed(array: AnyArray) -> AnyArray:
        is_uniform = isinstance(array, np.ndarray) and np.all(array == array.flat[0])
        return np.asarray(array.flat[0]) if is_uniform else array

    return map_in_order(collapsed, sigma)


def broadcast(sigma: AnyArray, shape: Shape, y: Shape, suffix: str) -> AnyArray:
    if sigma.ndim and (
        sigma.ndim != len(shape) or any(n not in (1, m) for n, m in zip(sigma.shape, shape, strict=True))
    ):
        raise ValueError(
            f"sigma{suffix} has shape {sigma.shape}, but y{suffix} has shape {y}; give one number, or one "
            "for each point."
        )
    return namespace(sigma).broadcast_to(sigma if is_inexact(sigma) else sigma.astype(float), shape)


# Labels and units, which are remembered by argument and by set


LabelsAndUnits = Mapping[tuple[str, Any], tuple[list[Axis], list[Any]]]


def agreeing(old: LabelsAndUnits, given: Mapping[str, Any], sets: DataSets) -> LabelsAndUnits:
    """The labels and units after new data are `given`. Theirs must agree with those of the data that stay."""
    known = {key: value for key, value in old.items() if key[0] not in given}
    for name in given.keys() & {*ARGUMENTS, "mask"}:
        for key, value in zip(sets.keys, sets.split(given[name]), strict=True):
            labels = list(axes_of(value)) if name == "cov" else axes_in(value)
            units = [unit**0.5 if name == "cov" else unit for unit in units_in(value)]
            if labels or units:
                known[name, key] = [axis for axis in labels if axis.labels is not None], units

    def units_of(key: Any, *names: str) -> Iterator[Any]:
        return (unit for name in names for unit in known.get((name, key), ((), ()))[1])

    for key in sets.keys if known else ():
        labels = [axis for (_, own), (axes, _) in known.items() if own == key for axis in axes]
        check_labels(labels, "x, y, their errors and mask")
        check_units(units_of(key, "y", "sigma"), "y and sigma", alike=True)
        check_units(units_of(key, "y", "cov"), "y and the square root of cov", alike=True)
        check_units(units_of(key, "x", "sigma_x"), "x and sigma_x", alike=len([*units_of(key, "x")]) == 1)
    return known


# Checks of the values


def checked(p: Observations, cov: PyTree, noise: str) -> Observations:
    """For one fit, with a `sigma` for each point."""
    sets = DataSets.of(p.y)
    sigmas = []
    for (y, sigma), suffix in zip(sets.rows(p.y, p.sigma), sets.suffixes, strict=True):
        if not y.size:
            raise ValueError(f"y{suffix} is empty; give at least one observation.")
        fitting = sigma is None or sigma.shape == y.shape
        sigmas.append(sigma if fitting else broadcast(sigma, y.shape, y.shape, suffix))
    p = p if p.sigma is None else p._replace(sigma=sets.join(sigmas))
    check_values(p, p, cov, noise)
    return p


def check_values(p: Observations, one: Observations, cov: PyTree, noise: str) -> None:
    """`one` has the shapes of a single fit."""
    _check_combination(p, cov, noise)
    sets = DataSets.of(p.y)
    rows = sets.rows(p.y, p.sigma, p.sigma_x, cov, one.y)
    for (y, sigma, sigma_x, matrix, like), suffix in zip(rows, sets.suffixes, strict=True):
        if noise == "poisson":
            remedy = "counts cannot be negative; put any background in the model"
            _refuse("y" + suffix, y, lambda y: y < 0, remedy)
        if sigma is not None:
            _check_sigma(sigma, y, suffix)
        for array in jax.tree.leaves(sigma_x):
            if array.dtype.kind == "c":
                raise TypeError(f"sigma_x{suffix} is complex; give real numbers.")
            _refuse(
                "sigma_x" + suffix, array, lambda x: x < 0, "it cannot be negative; give 0 for an exact x"
            )
        if matrix is not None:
            _check_matrix(matrix, like.size, suffix, stacked=p is not one)


def _check_combination(p: Observations, cov: PyTree, noise: str) -> None:
    errors = {"sigma": p.sigma, "cov": cov, "sigma_x": p.sigma_x}
    given = [name for name, value in errors.items() if value is not None]
    if noise == "poisson" and given:
        raise ValueError(f"{given[0]} is for Gaussian noise; leave it out with noise='poisson'.")
    if "cov" in given and "sigma" in given:
        raise ValueError(
            "cov takes the place of sigma, whose squares are its diagonal; pass sigma=None with it."
        )
    if "cov" in given and "sigma_x" in given:
        raise ValueError("sigma_x needs points that are independent; give sigma in the place of cov.")
    if given == ["sigma_x"]:
        raise ValueError(
            "sigma_x needs sigma too, since their ratio decides the fit. For distances at right angles in "
            "the units of the data, give both as 1."
        )


def _check_sigma(sigma: AnyArray, y: AnyArray, suffix: str) -> None:
    is_complex = sigma.dtype.kind == "c"
    if is_complex and y.dtype.kind != "c":
        raise TypeError(f"sigma{suffix} is complex, but y{suffix} is real; give real numbers.")

    def is_wrong(sigma: np.ndarray) -> np.ndarray:
        wrong = (sigma.real <= 0) | (sigma.imag <= 0) if is_complex else sigma <= 0
        return wrong & ~np.isnan(np.asarray(y)) if wrong.any() else wrong

    if namespace(y) is np:
        what = "both of its parts" if is_complex else "it"
        remedy = (
            f"{what} must be positive. Make it NaN to leave that point out; for counts, use noise='poisson'"
        )
        _refuse("sigma" + suffix, sigma, is_wrong, remedy)


def _refuse(name: str, array: AnyArray, test: Callable[[np.ndarray], np.ndarray], remedy: str) -> None:
    if namespace(array) is not np:
        return
    wrong = test(np.asarray(array))
    if wrong.any():
        index = np.unravel_index(np.argmax(wrong), wrong.shape)
        value = np.broadcast_to(array, wrong.shape)[index]
        raise ValueError(f"{name}{list(map(int, index))} is {value}, but {remedy}.")


def _check_matrix(cov: AnyArray, points: int, suffix: str, stacked: bool) -> None:
    if (cov.shape[-2:] if stacked else cov.shape) != (points, points):
        raise ValueError(
            f"cov{suffix} has shape {cov.shape}, but needs {(points, points)}: a row and a column for each "
            "point. For errors that are independent, give their standard deviations as sigma."
        )
    if cov.dtype.kind == "c":
        raise TypeError(f"cov{suffix} is complex; give a real matrix, which serves both parts of y.")


# Missing points


def present(p: Observations, one: Observations, cov: PyTree) -> PyTree:
    """By set, the points that have all their data; or None if all do. `one` has one fit's shapes."""
    sets = DataSets.of(p.y)
    is_shared = sets.joint and not sets.covers(one.x)
    if is_shared and len(jax.tree.leaves(one.x)) > 1:
        _refuse_gaps(p.x, sets)
    pairs = zip(p.by_set(), one.by_set(), sets.split(cov), strict=True)
    found = [_present(*row) for row in pairs]
    if all(x is None for x in found):
        return None
    return sets.join(np.True_ if x is None else x for x in found)


def _refuse_gaps(x: PyTree, sets: DataSets) -> None:
    for name, array in zip(leaf_names({"x": x}), jax.tree.leaves(x), strict=True):
        if is_inexact(array):
            remedy = (
                f"it is not known to which data sets that belongs. Give x as {sets.structure}, or make y NaN"
            )
            _refuse(name, array, np.isnan, remedy)


def _present(p: Observations, one: Observations, cov: AnyArray | None) -> AnyArray | None:
    def with_likes(own: PyTree, likes: PyTree) -> list[tuple[AnyArray, AnyArray]]:
        return list(zip(jax.tree.leaves(own), jax.tree.leaves(likes), strict=False))

    values = with_likes((p.x, p.y), (one.x, one.y))
    errors = with_likes((p.sigma, p.sigma_x), (one.sigma, one.sigma_x))
    if cov is not None:
        errors.append((cov.diagonal(0, -2, -1).reshape(cov.shape[:-2] + one.y.shape), one.y))
    gaps = []
    for place, (array, like) in enumerate(values + errors):
        if not is_inexact(array):
            continue
        xp = namespace(array)
        missing = xp.isnan(array) if place < len(values) else ~xp.isfinite(array)
        if xp is np and not missing.any():
            continue
        found = _by_point(missing, np.shape(like), one.y.shape)
        if found is not None:
            gaps.append(found)
    return ~functools.reduce(operator.or_, gaps) if gaps else None


def _by_point(flags: AnyArray, own: Shape, shape: Shape) -> AnyArray | None:
    """Flags of an array that has the shape `own` in one fit, for each point; None if it is not by point."""
    fits = flags.shape[: flags.ndim - len(own)]
    extra = len(own) - len(shape)
    if extra > 0 and own[extra:] == shape:  # a row for each variable
        return flags.any(tuple(range(len(fits), len(fits) + extra)))
    if extra > 0:  # a column for each
        return flags.any(tuple(range(-extra, 0))) if own[: len(shape)] == shape else None
    if any(n not in (1, m) for n, m in zip(own[::-1], shape[::-1], strict=False)):
        return None
    return namespace(flags).broadcast_to(flags.reshape(fits + (1,) * -extra + own), fits + shape)


# Covariance matrices


def whiteners(cov: PyTree, used: PyTree, y: PyTree) -> PyTree:
    """By set, for the points that are `used`. Fits share one unless their matrices or their gaps differ."""
    sets = DataSets.of(y)
    return sets.join(map(_whitener, *map(sets.split, (cov, used, y)), sets.suffixes))


def _whitener(cov: AnyArray, used: AnyArray, y: AnyArray, suffix: str) -> AnyArray:
    xp = namespace(cov, used)
    used = used.reshape(*used.shape[: used.ndim - y.ndim], y.size)
    cov = xp.asarray(cov if is_inexact(cov) else cov.astype(float))
    eps = np.finfo(cov.dtype).eps
    if xp is np:
        rows = np.asarray(used).reshape(-1, y.size)
        used = rows[0] if len(rows) and (rows == rows[0]).all() else np.asarray(used)
        count = max(used.size // y.size, cov.size // y.size**2)
        what = f"{count:,} fits of {y.size:,} points" if count > 1 else f"{y.size:,} points"
        require_bytes(4 * count * y.size**2 * 8, "Factorising cov", what, "Fit fewer of them at a time.")
        cov = cov.astype(float, copy=False)

    with np.errstate(all="ignore"):
        variances = xp.where(used, cov.diagonal(0, -2, -1), 1)
        tolerance = eps**0.5 * xp.sqrt(abs(variances[..., None] * variances[..., None, :]))
        asymmetric = ~(abs(cov - cov.mT) <= tolerance) & used[..., None] & used[..., None, :]
    if xp is not np:
        return whitener_of(xp.where(asymmetric.any((-2, -1), keepdims=True), np.nan, cov), used)
    remedy = "a covariance matrix is symmetric and finite. To leave a point out, make its variance NaN"
    _refuse("cov" + suffix, cov, lambda _: asymmetric, remedy)
    of_factorisation = y.size * np.finfo(float).eps
    of_entries = y.size**0.5 * eps
    least_pivot = _ROUNDINGS * (of_factorisation + of_entries)
    try:
        whitener = whitener_of(cov, used)
        # These are the inverse pivots of the correlation matrix.
        is_definite = np.all(whitener.diagonal(0, -2, -1) ** 2 * variances < 1 / least_pivot)
    except np.linalg.LinAlgError:
        is_definite = np.False_
    if not is_definite:
        raise ValueError(
            f"cov{suffix} is not positive definite, to within its rounding. One that is estimated from fewer "
            "samples than points never is. Add each point's independent variance to its diagonal, and "
            "compute it in float64."
        )
    return whitener
