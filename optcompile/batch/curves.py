"""The data of a batch of curve fits."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from optcompile.base.arrays import AnyArray, PyTree
from optcompile.problem import CurveFitProblem, LeastSquaresProblem, observations
from optcompile.problem.bounds import Stacking
from optcompile.problem.data_sets import DataSets
from optcompile.problem.noise import Observations


class _InBatch(CurveFitProblem):
    """Its data may be placeholders, so they are not checked. The batch says which points are present."""

    remake = LeastSquaresProblem.remake  # type: ignore[assignment]


class Curves(NamedTuple):
    problem: CurveFitProblem  # for one fit
    p: Observations  # of all fits, but for the whitener
    cov: PyTree
    present: PyTree


def _fits_in(y: PyTree, one: PyTree) -> tuple[int, ...]:
    """The leading axes of the data, if any set has them."""
    sets = DataSets.of(one)
    found = []
    for (array, like), suffix in zip(sets.rows(y, one), sets.suffixes, strict=True):
        extra = array.ndim - like.ndim
        if array.shape[extra:] != like.shape:
            raise ValueError(
                f"y{suffix} has shape {array.shape}, but one fit's has shape {like.shape}. Put the axes that "
                "run over the fits first, as with `np.moveaxis(cube, 0, -1)`."
            )
        found.append(array.shape[:extra])
    return max(found, key=len)


def read_curves(
    problem: CurveFitProblem, given: Mapping[str, Any], stacking_for: Callable[[tuple[int, ...]], Stacking]
) -> Curves:
    """From the arguments `given` to a batch. `stacking_for(fits)` takes errors that may vary by fit."""
    sets = DataSets.of(problem.y)
    observations.agreeing(problem._labels_and_units, given, sets)
    data = observations.read({x: given[x] for x in ("x", "y", "sigma", "cov") if x in given}, sets)
    fits = _fits_in(data.get("y", problem.y), problem.y)
    stacking = stacking_for(fits)
    if "sigma" in data:
        rows = zip(sets.rows(data["sigma"], problem.y), sets.suffixes, strict=True)
        data["sigma"] = sets.join(
            _sigma(sigma, y.shape, fits, suffix, stacking) for (sigma, y), suffix in rows
        )
    if "sigma_x" in given:
        data["sigma_x"] = observations.read_sigma_x(given["sigma_x"], problem.x, problem.y, stacking)

    problem = _with_errors_like(problem, data)
    cov = data.pop("cov", problem.cov)
    p = problem.p._replace(**data)
    observations.check_values(p, problem.p, cov, problem.noise)
    placeholder = object.__new__(_InBatch)
    placeholder.__dict__.update(problem.__dict__, _present=None)
    return Curves(problem=placeholder, p=p, cov=cov, present=observations.present(p, problem.p, cov))


def _sigma(
    sigma: AnyArray, shape: tuple[int, ...], fits: tuple[int, ...], suffix: str, stacking: Stacking
) -> AnyArray:
    if sigma.shape == shape:
        return stacking(sigma, shape, "sigma" + suffix)  # which may find it ambiguous
    if fits and sigma.shape == fits:
        sigma = sigma.reshape(fits + (1,) * len(shape))
    wanted = shape if not sigma.ndim else sigma.shape[: sigma.ndim - len(shape)] + shape
    return sigma if sigma.shape == wanted else observations.broadcast(sigma, wanted, fits + shape, suffix)


def _with_errors_like(problem: CurveFitProblem, data: Mapping[str, PyTree]) -> CurveFitProblem:
    """The problem with the kinds of errors that the batch has."""
    structure: Any = jax.tree.structure(problem.sigma_x)
    changes: dict[str, Any] = {}
    if "sigma" in data and problem.sigma is None:
        changes["sigma"] = 1.0
    if "cov" in data and problem.cov is None:
        changes["cov"] = jax.tree.map(lambda y: np.eye(y.size), problem.y)
    if "sigma_x" in data and structure != jax.tree.structure(data["sigma_x"]):
        changes["sigma_x"] = jax.tree.map(lambda _: 0.0, data["sigma_x"])
    return problem.remake(**changes) if changes else problem
