"""The evolution strategy with covariance matrix adaptation of Hansen and Ostermeier (2001).

A population is drawn as `mean + sigma A z` with normal `z`, and ranked. The weights `w`, negative for the
worse half, and the rates are those of Hansen, "The CMA Evolution Strategy: A Tutorial" (2016). The factor `A`
of the covariance is updated directly, as in Beyer and Sendhoff, "Simplify Your Covariance Matrix Adaptation
Evolution Strategy" (2017), with `s` the recent path of the mean in terms of `z`:

    A = A (I + c1/2 (s s' - I) + cmu/2 sum(w (z z' - I)))

That needs no eigendecomposition, and does not square the condition number. The restarts with a doubled
population are those of Auger and Hansen (2005). A generation then takes several trips of the first size, so
that one program serves every size.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, namespace
from optcompile.base.checks import check_count, check_number
from optcompile.base.context import is_tracer
from optcompile.base.hints import when
from optcompile.base.trees import each, inf_norm, select
from optcompile.core import Method, Objective, ProblemInfo, Solver, SolverState, Tolerances, traced
from optcompile.solvers.multistart import Restarts
from optcompile.solvers.parts.direct_search import DirectSearch, Strategy
from optcompile.solvers.parts.restart_test import Spread

_FIRST_STEP = 0.3  # of the box, as Hansen advises
_SAME_UNITS = 100  # an unknown within this factor of the largest is taken to be in the same units
_SORTED = 256  # members beyond which a sort beats comparing all pairs, though it splits the compiled loop
_MOST_RESTARTS = 10  # ranking compares all pairs of members, which then takes as long as a dear objective


class _Growth(NamedTuple):
    """Of a population that is drawn in several trips."""

    doublings: AnyArray
    trips: AnyArray  # so far in this generation
    values: AnyArray  # a row for each trip that the largest population takes


class _Distribution(NamedTuple):
    mean: AnyArray
    steps: AnyArray  # sigma, in the units of each unknown
    factor: AnyArray  # A
    path: AnyArray  # s
    restarts: AnyArray
    generation: AnyArray
    growth: _Growth | None = None


class _Sums(NamedTuple):
    """Over members, by their weights."""

    z: AnyArray  # this and the next: of the better half
    move: AnyArray
    outer: AnyArray  # of `move z'`


class _Rates(NamedTuple):
    weights: AnyArray  # by rank
    mass: AnyArray  # the effective number of parents
    path: AnyArray
    damping: AnyArray
    rank_one: AnyArray
    rank_many: AnyArray


class CMAES(Solver):
    """CMA-ES, for rough or multimodal objectives of up to a few hundred unknowns. It takes bounds.

    Each iteration evaluates one population, as a batch. It only compares values, so the objective need not be
    smooth, and may be NaN in places. `sol.grad` is None and `sol.optimality` is NaN.

    A run ends once the population is within `reltol` and its values are level, or it can make no progress.
    `Success` means that the best point was then tested: no step along an axis is lower, and a restart beside
    it ended at the same place or value. That is a local minimum: no test can show that it is the global one.

    Attributes:
        sigma: The first population's standard deviation, in the units of `u`. By default it is 0.3 of the
            box for an unknown with two bounds, and otherwise follows the size of `u0`, or the width of a
            narrow basin around it.
        population: The members of a generation; by default `4 + 3 log(n)`. More make the search more global.
        seed: Of the random numbers. The same seed gives the same result.
        restarts: Further runs, up to 10, each with twice the population of the one before and from a start as
            `MultiStart` draws them. The best result counts. Eight suffice for the functions of Rastrigin and
            of Schwefel in ten dimensions.

    Example:
        >>> import optcompile as oc
        >>> from optcompile.problems import ackley
        >>> bool(oc.solve(ackley(10).problem(), oc.CMAES()).objective < 1e-8)
        True
    """

    sigma: float | None = None
    population: int | None = None
    seed: int = traced(0)
    restarts: int = dataclasses.field(default=0, metadata={"added": True})

    def __post_init__(self) -> None:
        if self.sigma is not None:
            check_number("sigma", self.sigma, strict=True)
        if self.population is not None:
            self.__dict__["population"] = check_count("population", self.population, 4)
        if not is_tracer(self.seed):
            self.__dict__["seed"] = check_count("seed", self.seed)
            check_number("seed", self.seed, below=2**32)
        self.__dict__["restarts"] = check_count("restarts", self.restarts)
        check_number("restarts", self.restarts, below=_MOST_RESTARTS + 1)

    def _method(self, problem: ProblemInfo) -> Method:
        problem.require_support(self)
        n = problem.model.size
        members = self.population or 4 + int(3 * math.log(n))
        problem.require_room(self, "its covariance and population", 3 * n * (n + members * 2**self.restarts))
        if not self.restarts:
            return DirectSearch(Evolution(sigma=self.sigma, members=members, seed=self.seed))
        strategy = _GrowingEvolution(
            sigma=self.sigma, members=members, seed=self.seed, restarts=self.restarts
        )
        inner = DirectSearch(strategy, has_fallback=False)
        return _GrowingRestarts(
            inner=inner,
            starts=self.restarts + 1,
            seed=self.seed if is_tracer(self.seed) else self.seed % 2**31,
        )


class Evolution(Strategy):
    sigma: float | None
    members: int
    seed: int = traced(0)

    def first_steps(self, objective: Objective, u: AnyArray) -> AnyArray:
        if self.sigma is not None:
            return jnp.full_like(u, self.sigma)
        top = inf_norm(u * _free(objective))
        size = jnp.where(u == 0, jnp.where(top > 0, top, 1), jnp.minimum(top, _SAME_UNITS * lax.abs(u)))
        if objective.bounded:
            width = objective.upper - objective.lower
            size = jnp.where(lax.is_finite(width), width, size)
        return _FIRST_STEP * size

    def guessed(self, objective: Objective) -> AnyArray:
        if self.sigma is not None:
            return np.False_
        return ~lax.is_finite(objective.upper - objective.lower) if objective.bounded else np.True_

    def patience(self, objective: Objective) -> int:
        return 100 + 100 * objective.size // self.members

    def spawn(self, centre: AnyArray, steps: AnyArray, restarts: AnyArray) -> _Distribution:
        identity = jnp.eye(centre.size, dtype=centre.dtype)
        return _Distribution(centre, steps, identity, jnp.zeros_like(centre), restarts, np.int32(0))

    def is_new(self, search: _Distribution) -> AnyArray:
        return search.generation == 0

    def _normals(
        self, objective: Objective, search: _Distribution, trip: AnyArray | None = None
    ) -> tuple[AnyArray, AnyArray]:
        """The `z` of some members, and their moves."""
        seed = jnp.stack([self.seed, search.restarts]).astype(np.uint32)
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), search.generation)
        key = key if trip is None else jax.random.fold_in(key, trip)
        shape = self.members, objective.size
        z = _free(objective) * jax.random.normal(key, shape, objective.dtype)
        return z, z @ search.factor.T

    def ask(self, objective: Objective, search: _Distribution) -> tuple[AnyArray, tuple[AnyArray, AnyArray]]:
        z, moves = self._normals(objective, search)
        return search.mean + search.steps * moves, (z, moves)

    def tell(
        self, objective: Objective, search: _Distribution, asked: tuple[AnyArray, AnyArray], values: AnyArray
    ) -> tuple[_Distribution, AnyArray]:
        rates = _rates(_dimension(objective), values.size, values.size)
        sums = _sums(objective, jnp.asarray(rates.weights)[_ranks(values)], *asked)
        return self._adapted(objective, search, rates, sums, values), np.True_

    def _adapted(
        self, objective: Objective, search: _Distribution, rates: _Rates, sums: _Sums, values: AnyArray
    ) -> _Distribution:
        (mean, steps, factor, path, _, generation, _), real = search, objective.dtype.type
        n = _dimension(objective)
        path = (1 - rates.path) * path + lax.sqrt(rates.path * (2 - rates.path) * rates.mass) * sums.z
        factor = (
            (1 - 0.5 * (rates.rank_one + rates.rank_many * rates.weights.sum())) * factor
            + 0.5 * rates.rank_one * (factor * path).sum(1)[:, None] * path
            + 0.5 * rates.rank_many * sums.outer
        )
        expected = lax.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n * n))  # length of a normal vector
        growth = rates.path / rates.damping * (lax.sqrt((path * path).sum()) / expected - 1)
        mean, steps = mean + steps * sums.move, steps * lax.exp(lax.min(growth, real(1)))
        new = search._replace(mean=mean, steps=steps, factor=factor, path=path)

        # A population with no finite value ranks at random, so it only draws closer.
        new = select(values.min() < np.inf, new, search._replace(steps=search.steps / 2))
        return new._replace(generation=generation + np.int32(1))

    def spread(self, objective: Objective, search: _Distribution, values: AnyArray) -> Spread:
        radius = lax.abs(search.steps) * lax.sqrt((search.factor**2).sum(1))
        return Spread(search.mean, radius, values.max() - values.min())


class _GrowingEvolution(Evolution):
    """One of several. The restarts that test its end have the first population."""

    restarts: int = 0

    def spawn(self, centre: AnyArray, steps: AnyArray, restarts: AnyArray) -> _Distribution:
        values = jnp.full((2**self.restarts, self.members), np.inf, centre.dtype)
        return (
            super().spawn(centre, steps, restarts)._replace(growth=_Growth(np.int32(0), np.int32(0), values))
        )

    def respawn(self, old: Any, new: Any) -> _Distribution:
        return new._replace(growth=old.growth)

    def ask(self, objective: Objective, search: Any) -> tuple[AnyArray, Any]:
        doublings, trips, _ = search.growth
        return search.mean + search.steps * self._normals(objective, search, 2**doublings + trips)[1], None

    def tell(self, objective: Objective, search: Any, asked: Any, values: AnyArray) -> tuple[Any, AnyArray]:
        doublings, trips, rows = search.growth
        rows, count = lax.dynamic_update_index_in_dim(rows, values, trips, 0), 2**doublings
        over = trips + np.int32(1) >= count

        def adapt(search: _Distribution) -> _Distribution:
            rates = _rates(_dimension(objective), count * values.size, rows.size)

            def add(trip: AnyArray, sums: _Sums) -> _Sums:
                ranks = _ranks_among(rows.ravel(), rows[trip], trip * np.int32(values.size))
                new = _sums(objective, rates.weights[ranks], *self._normals(objective, search, count + trip))
                return each(jnp.add, sums, new)

            zeros = each(jnp.zeros_like, _Sums(search.mean, search.mean, search.factor))
            return self._adapted(
                objective, search, rates, lax.fori_loop(np.int32(0), count, add, zeros), rows
            )

        growth = _Growth(doublings, jnp.where(over, 0, trips + np.int32(1)), rows)
        return when(over, adapt, search._replace(growth=None))._replace(growth=growth), over


class _GrowingRestarts(Restarts):
    def next_run(self, objective: Objective, tolerances: Tolerances, search: Any) -> SolverState:
        inner = super().next_run(objective, tolerances, search)
        distribution = inner.state.search
        growth = distribution.growth._replace(doublings=search.start + np.int32(1))
        return inner._replace(state=inner.state._replace(search=distribution._replace(growth=growth)))


def _free(objective: Objective) -> AnyArray:
    return objective.lower < objective.upper if objective.bounded else np.ones(objective.size, bool)


def _dimension(objective: Objective) -> AnyArray:
    return jnp.maximum(_free(objective).sum(dtype=objective.dtype), 1)


def _sums(objective: Objective, weights: AnyArray, z: AnyArray, moves: AnyArray) -> _Sums:
    parents = lax.max(weights, objective.dtype.type(0))[:, None]
    # Long moves are the likeliest to rank last, so their negative weights are scaled down.
    scaled = jnp.where(
        weights < 0, weights * _dimension(objective) / ((z * z).sum(1) + objective.eps), weights
    )
    return _Sums((parents * z).sum(0), (parents * moves).sum(0), (moves.T * scaled) @ z)


def _rates(n: AnyArray, members: AnyArray, size: int) -> _Rates:
    """Table 1 of the tutorial, for `n` free unknowns. There are `size` weights, padded with zeros."""
    xp, ranks = namespace(members), np.arange(1, size + 1)
    raw = xp.where(ranks <= members, xp.log((members + 1) / 2) - np.log(ranks), 0)
    good, bad = xp.maximum(raw, 0), xp.minimum(raw, 0)
    mass, bad_mass = ((x.sum() ** 2 / (x**2).sum()).astype(n.dtype) for x in (good, bad))
    path = (mass + 2) / (n + mass + 5)
    damping = 1 + path + 2 * jnp.maximum(jnp.sqrt((mass - 1) / (n + 1)) - 1, 0)
    one = 2 / ((n + 1.3) ** 2 + mass)
    many = jnp.minimum(1 - one, 2 * (mass - 1.75 + 1 / mass) / ((n + 2) ** 2 + mass))
    against = jnp.minimum(
        jnp.minimum(1 + one / many, 1 + 2 * bad_mass / (mass + 2)), (1 - one - many) / (n * many)
    )
    weights = (good / good.sum()).astype(n.dtype) - against * (bad / bad.sum()).astype(n.dtype)
    return _Rates(weights, mass, path, damping, one, many)


def _ranks(values: AnyArray) -> AnyArray:
    """Zero for the lowest. Ties go by position."""
    if values.size > _SORTED:
        return jnp.argsort(jnp.argsort(values))
    return _ranks_among(values, values, np.int32(0))


def _ranks_among(values: AnyArray, some: AnyArray, first: AnyArray) -> AnyArray:
    """Of the values that lie from the place `first` on."""
    earlier = lax.iota(np.int32, values.size) < first + lax.iota(np.int32, some.size)[:, None]
    return jnp.where(earlier, values <= some[:, None], values < some[:, None]).sum(1, dtype=np.int32)
