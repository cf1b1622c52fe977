"""What each panel of a fit's plot shows: one data set, or one part of a complex one."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from optcompile.base.arrays import AnyArray, PyTree
from optcompile.problem import CurveFitProblem, instance_of
from optcompile.problem.data_sets import DataSets

CurveFunction = Callable[[PyTree, AnyArray], AnyArray]

_ONE_SIGMA = 0.6827
_PARTS = {"real": "real part", "imag": "imaginary part"}


class Data(NamedTuple):
    x: Any
    y: np.ndarray
    sigma: AnyArray  # or None
    fitted: np.ndarray  # which points were
    counts: bool = False
    sigma_x: np.ndarray | None = None
    distances: np.ndarray | None = None  # of the points from the curve, where `x` has errors

    def residuals(self, curve: np.ndarray) -> tuple[np.ndarray, str]:
        """With their name."""
        if self.distances is not None:
            return self.distances, "distance / sigma"
        with np.errstate(all="ignore"):
            if self.counts:
                deviance = 2 * scipy.special.kl_div(self.y, curve)
                return np.sign(self.y - curve) * np.sqrt(deviance), "deviance residual"
            if self.sigma is None:
                return self.y - curve, "residual"
            return (self.y - curve) / self.sigma, "residual / sigma"

    def error_bars(self) -> np.ndarray | None:
        """Of the fitted points. Counts get Garwood's intervals (1936), as lengths below and above."""
        if not self.counts:
            return None if self.sigma is None else self.sigma[self.fitted]
        counts = self.y[self.fitted]
        tail = (1 - _ONE_SIGMA) / 2
        lower = np.nan_to_num(scipy.special.gammaincinv(counts, tail))
        upper = scipy.special.gammaincinv(counts + 1.0, 1 - tail)
        return np.maximum([counts - lower, upper - counts], 0)


class Panel(NamedTuple):
    title: str
    data: Data
    functions: list[CurveFunction]  # the model, and then its components


def of_problem(problem: CurveFitProblem, functions: list[CurveFunction], residual: PyTree) -> Iterator[Panel]:
    """`residual` is that of the fit."""
    sets = DataSets.of(problem.y)
    masks = jax.tree.unflatten(jax.tree.structure(problem.y), instance_of(problem).inputs.data.masks)
    errors = jax.device_get((problem.y, problem.sigma, problem.sigma_x, problem.cov, masks, residual))
    for place, (x, y, sigma, sigma_x, cov, fitted, own) in enumerate(sets.rows(problem.x, *errors)):
        data = Data(
            x=x,
            y=y,
            sigma=sigma if cov is None else np.sqrt(abs(cov.diagonal())).reshape(y.shape),
            fitted=fitted,
            counts=problem.noise == "poisson",
            sigma_x=sigma_x,
            distances=None if sigma_x is None else -own,
        )
        of_set = [functools.partial(_of_set, sets, place, problem.x, fn) for fn in functions]
        yield from by_part(
            Panel(sets.names[place], data, [*of_set]) if sets.joint else Panel("", data, functions)
        )


def _of_set(sets: DataSets, place: int, every_x: PyTree, fn: CurveFunction, u: PyTree, x: PyTree) -> AnyArray:
    """It is NaN for a set that a component leaves out."""
    if sets.covers(every_x):
        x = sets.replaced(every_x, [x if i == place else own for i, own in enumerate(sets.split(every_x))])
    curves = fn(u, x)
    if not (isinstance(curves, Mapping) or sets.matches(curves)):
        raise TypeError(f"In a joint fit each of components must return {sets.structure}, as the model does.")
    curve = curves.get(sets.keys[place]) if isinstance(curves, Mapping) else curves[place]
    return np.nan if curve is None else curve


def by_part(panel: Panel) -> Iterator[Panel]:
    data = panel.data
    if not np.iscomplexobj(data.y):
        yield panel
        return
    for part, name in _PARTS.items():
        yield Panel(
            title=f"{panel.title}, {name}" if panel.title else name,
            data=data._replace(
                y=np.where(np.isnan(data.y), np.nan, getattr(data.y, part)),
                sigma=getattr(data.sigma, part) if np.iscomplexobj(data.sigma) else data.sigma,
                distances=None if data.distances is None else getattr(data.distances, part),
            ),
            functions=[functools.partial(_of_part, part, fn) for fn in panel.functions],
        )


def _of_part(part: str, fn: CurveFunction, u: PyTree, x: PyTree) -> AnyArray:
    curve = fn(u, x)
    return curve if curve is np.nan else getattr(jnp, part)(curve)


def read_data(x: Any, y: Any, sigma: Any, mask: Any) -> Data:
    if x is None or y is None:
        raise TypeError("Call fit(problem, result) with a CurveFitProblem, or fit(model, x, y, result).")
    x, y, errors, flags = map(_masked, (x, y, sigma, mask))
    for name, array in (("sigma", errors), ("mask", flags)):
        if array.shape not in ((), y.shape):
            raise ValueError(
                f"{name} has shape {array.shape}; give one number, or one for each of y's {y.size}."
            )
    missing = np.ma.getmaskarray(y) | np.ma.getmaskarray(errors) | np.ma.getmaskarray(flags)
    if x.shape == y.shape:  # any other is refused later
        missing |= np.ma.getmaskarray(x)
    sigma = None if sigma is None else np.broadcast_to(errors.data, y.shape)
    return Data(np.asarray(x.data), np.asarray(y.data), sigma, fitted=(flags.data != 0) & ~missing)


def _masked(array: Any) -> np.ma.MaskedArray:
    """With what is not finite masked too. An argument that was left out is one."""
    return np.ma.masked_invalid(np.ma.array(1 if array is None else array))
