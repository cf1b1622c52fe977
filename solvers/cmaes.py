"""The evolution strategy with covariance matrix adaptation of Hansen and Ostermeier (2001).

A population is drawn as `mean + sigma A z` with normal `z`, and ranked. The weights `w`, negative for the
worse half, and the rates are those of Hansen, "The CMA Evolution Strategy: A Tutorial" (2016). The factor `A`
of the covariance is updated directly, as in Beyer and Sendhoff, "Simplify Your Covariance Matrix Adaptation
Evolution Strategy" (2017), with `s` the recent path of the mean in terms of `z`:

    A = A (I + c1/2 (s s' - I) + cmu/2 sum(w (z z' - I)))

That needs no eigendecomposition, and does not square the condition number.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array
from optcompile.base.checks import check_count, check_number
from optcompile.base.context import is_tracer
from optcompile.base.trees import inf_norm, select
from optcompile.core import Objective, traced
from optcompile.core.size_check import check_fits
from optcompile.problem import Instance
from optcompile.solvers.parts.direct_search import DirectSearch
from optcompile.solvers.parts.restart_test import Spread

_FIRST_STEP = 0.3  # of the box, as Hansen advises
_SAME_UNITS = 100  # an unknown within this factor of the largest is taken to be in the same units
_SORTED = 256  # members beyond which a sort beats comparing all pairs, though it splits the compiled loop


class _Distribution(NamedTuple):
    mean: Array
    steps: Array  # sigma, in the units of each unknown
    factor: Array  # A
    path: Array  # s
    restarts: Array
    generation: Array


class _Rates(NamedTuple):
    weights: Array  # by rank
    mass: float  # the effective number of parents
    path: Array
    damping: Array
    rank_one: Array
    rank_many: Array


class CMAES(DirectSearch):
    """CMA-ES, for rough or multimodal objectives of up to a few hundred unknowns. It takes bounds.

    Each iteration evaluates one population, as a batch. It only compares values, so the objective need not be
    smooth, and may be NaN in places. `sol.grad` is None and `sol.optimality` is NaN.

    A run ends once the population is within `reltol` and its values are level, or it can make no progress.
    `Success` means that the best point was then tested: no step along an axis is lower, and a restart beside
    it ended at the same place or value. That is a local minimum: no test can show that it is the global one.

    Attributes:
        sigma: The first population's standard deviation, in the units of `u`. By default it is 0.3 of the
            box for an unknown with two bounds, and otherwise follows the size of `u0`.
        population: The members of a generation; by default `4 + 3 log(n)`. More make the search more global.
        seed: Of the random numbers. The same seed gives the same result.

    Example:
        >>> import optcompile as oc
        >>> from optcompile.problems import ackley
        >>> bool(oc.solve(ackley(10).problem(), oc.CMAES()).objective < 1e-8)
        True
    """

    sigma: float | None = None
    population: int | None = None
    seed: int = traced(0)

    def __post_init__(self) -> None:
        if self.sigma is not None:
            check_number("sigma", self.sigma, strict=True)
        if self.population is not None:
            self.__dict__["population"] = check_count("population", self.population, 4)
        if not is_tracer(self.seed):
            self.__dict__["seed"] = check_count("seed", self.seed)
            check_number("seed", self.seed, below=2**32)

    def _members(self, unknowns: int) -> int:
        return self.population or 4 + int(3 * math.log(unknowns))

    def _check(self, instance: Instance) -> None:
        super()._check(instance)
        n = instance.model.size
        check_fits(instance, self, "its covariance and population", 3 * n * (n + self._members(n)))

    def _first_steps(self, objective: Objective, u: Array) -> Array:
        if self.sigma is not None:
            return jnp.full_like(u, self.sigma)
        top = inf_norm(u * _free(objective))
        size = jnp.where(u == 0, jnp.where(top > 0, top, 1), jnp.minimum(top, _SAME_UNITS * lax.abs(u)))
        if objective.bounded:
            width = objective.upper - objective.lower
            size = jnp.where(lax.is_finite(width), width, size)
        return _FIRST_STEP * size

    def _patience(self, objective: Objective) -> int:
        return 100 + 100 * objective.size // self._members(objective.size)

    def _spawn(self, centre: Array, steps: Array, restarts: Array) -> _Distribution:
        identity = jnp.eye(centre.size, dtype=centre.dtype)
        return _Distribution(centre, steps, identity, jnp.zeros_like(centre), restarts, np.int32(0))

    def _ask(self, objective: Objective, search: _Distribution) -> tuple[Array, tuple[Array, Array]]:
        seed = jnp.stack([self.seed, search.restarts]).astype(np.uint32)
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), search.generation)
        shape = self._members(objective.size), objective.size
        z = _free(objective) * jax.random.normal(key, shape, objective.dtype)
        moves = z @ search.factor.T
        return search.mean + search.steps * moves, (z, moves)

    def _tell(
        self, objective: Objective, search: _Distribution, asked: tuple[Array, Array], values: Array
    ) -> tuple[_Distribution, Array]:
        (mean, steps, factor, path, restarts, generation), (z, moves) = search, asked
        real = objective.dtype.type
        n = jnp.maximum(_free(objective).sum(dtype=real), 1)
        rates, ranks = _rates(n, values.size), _ranks(values)
        weights = jnp.asarray(rates.weights)[ranks]

        parents = lax.max(weights, real(0))[:, None]
        path = (1 - rates.path) * path + lax.sqrt(rates.path * (2 - rates.path) * rates.mass) * (
            parents * z
        ).sum(0)
        # Long moves are the likeliest to rank last, so their negative weights are scaled down.
        scaled = jnp.where(weights < 0, weights * n / ((z * z).sum(1) + objective.eps), weights)
        factor = (
            (1 - 0.5 * (rates.rank_one + rates.rank_many * weights.sum())) * factor
            + 0.5 * rates.rank_one * (factor * path).sum(1)[:, None] * path
            + 0.5 * rates.rank_many * ((moves.T * scaled) @ z)
        )
        expected = lax.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n * n))  # length of a normal vector
        growth = rates.path / rates.damping * (lax.sqrt((path * path).sum()) / expected - 1)
        mean, steps = mean + steps * (parents * moves).sum(0), steps * lax.exp(lax.min(growth, real(1)))
        new = _Distribution(mean, steps, factor, path, restarts, generation)

        # A population with no finite value ranks at random, so it only draws closer.
        new = select(values.min() < np.inf, new, search._replace(steps=search.steps / 2))
        return new._replace(generation=generation + np.int32(1)), np.True_

    def _spread(self, objective: Objective, search: _Distribution, values: Array) -> Spread:
        radius = lax.abs(search.steps) * lax.sqrt((search.factor**2).sum(1))
        return Spread(search.mean, radius, values.max() - values.min())


def _free(objective: Objective) -> Array:
    return objective.lower < objective.upper if objective.bounded else np.ones(objective.size, bool)


def _rates(n: Array, members: int) -> _Rates:
    """Table 1 of the tutorial, for `n` free unknowns."""
    raw = math.log((members + 1) / 2) - np.log(np.arange(1, members + 1))
    good, bad = np.maximum(raw, 0), np.minimum(raw, 0)
    mass, bad_mass = (float(x.sum() ** 2 / (x**2).sum()) for x in (good, bad))
    path = (mass + 2) / (n + mass + 5)
    damping = 1 + path + 2 * jnp.maximum(jnp.sqrt((mass - 1) / (n + 1)) - 1, 0)
    one = 2 / ((n + 1.3) ** 2 + mass)
    many = jnp.minimum(1 - one, 2 * (mass - 1.75 + 1 / mass) / ((n + 2) ** 2 + mass))
    against = jnp.minimum(
        jnp.minimum(1 + one / many, 1 + 2 * bad_mass / (mass + 2)), (1 - one - many) / (n * many)
    )
    weights = (good / good.sum()).astype(n.dtype) - against * (bad / bad.sum()).astype(n.dtype)
    return _Rates(weights, mass, path, damping, one, many)


def _ranks(values: Array) -> Array:
    """Zero for the lowest. Ties go by position."""
    if values.size > _SORTED:
        return jnp.argsort(jnp.argsort(values))
    earlier = jnp.tri(values.size, k=-1, dtype=bool)
    return jnp.where(earlier, values <= values[:, None], values < values[:, None]).sum(1, dtype=np.int32)
