"""The evolution strategy with covariance matrix adaptation of Hansen and Ostermeier (2001).

A population is drawn as `mean + sigma A z` with normal `z`, and ranked. The weights `w`, negative for the
worse half, and the rates are those of Hansen, "The CMA Evolution Strategy: A Tutorial" (2016). The factor `A`
of the covariance is updated directly, as in Beyer and Sendhoff, "Simplify Your Covariance Matrix Adaptation
Evolution Strategy" (2017), with `s` the recent path of the mean in terms of `z`:

    A = A (I + c1/2 (s s' - I) + cmu/2 sum(w (z z' - I)))

That needs no eigendecomposition, and does not square the condition number. The restarts with a doubled
population are those of Auger and Hansen (2005). A generation then takes several passes of the first size, so
that one program serves every size.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, TRUE, int32, namespace
from optcompile.base.checks import check_count, check_number
from optcompile.base.context import is_tracer
from optcompile.base.hints import when
from optcompile.base.trees import each, inf_norm, select
from optcompile.core import Method, Objective, ProblemInfo, Solver, SolverState, Tolerances, traced
from optcompile.solvers.direct_search import DirectSearch, Strategy
from optcompile.solvers.multistart.restarts import Restarts
from optcompile.solvers.multistart.screening import Picker
from optcompile.solvers.restart_test import Spread

_FIRST_STEP = 0.3  # of the box, as Hansen advises
_SAME_UNITS = 100  # an unknown within this factor of the largest is taken to be in the same units
_SORTED = 256  # members beyond which a sort beats comparing all pairs, though it splits the compiled loop
_MOST_RESTARTS = 10  # ranking compares all pairs of members, which then takes as long as a dear objective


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
            picker=Picker(),
            starts=self.restarts + 1,
            seeks_root=problem.model.seeks_root,
            seed=self.seed,
        )


class _Growth(NamedTuple):
    """Of a population that is drawn in several passes."""

    doublings: Array
    trips: Array  # the passes so far in this generation
    values: Array  # a row for each pass that the largest population takes


class _Distribution(NamedTuple):
    mean: Array
    steps: Array  # sigma, in the units of each unknown
    factor: Array  # A
    path: Array  # s
    restarts: Array
    generation: Array
    growth: _Growth | None = None


class _Members(NamedTuple):
    """One in each row."""

    z: Array
    moves: Array  # A z


class _Sums(NamedTuple):
    """Over members, by their weights."""

    z: Array  # this and the next: of the better half
    move: Array
    outer: Array  # of `move z'`


class _Rates(NamedTuple):
    """With the tutorial's symbols."""

    weights: Array  # by rank
    mu_eff: Array  # the effective number of parents
    c_sigma: Array  # the rate of the path
    d_sigma: Array  # the damping of the step size
    c_1: Array  # the rate of the rank-one update
    c_mu: Array  # and of the rank-mu update


class Evolution(Strategy):
    """Each pass evaluates one generation."""

    sigma: float | None
    members: int
    seed: int = traced(0)

    def first_steps(self, objective: Objective, u: Array) -> Array:
        if self.sigma is not None:
            return jnp.full_like(u, self.sigma)
        top = inf_norm(u * _free(objective))
        size = jnp.where(u == 0, jnp.where(top > 0, top, 1), jnp.minimum(top, _SAME_UNITS * lax.abs(u)))
        if objective.bounded:
            width = objective.upper - objective.lower
            size = jnp.where(lax.is_finite(width), width, size)
        return _FIRST_STEP * size

    def guessed(self, objective: Objective) -> Array:
        if self.sigma is not None:
            return FALSE
        return ~lax.is_finite(objective.upper - objective.lower) if objective.bounded else TRUE

    def patience(self, objective: Objective) -> int:
        return 100 + 100 * objective.size // self.members

    def spawn(self, centre: Array, steps: Array, restarts: Array) -> _Distribution:
        return _Distribution(
            mean=centre,
            steps=steps,
            factor=jnp.eye(centre.size, dtype=centre.dtype),
            path=jnp.zeros_like(centre),
            restarts=restarts,
            generation=int32(0),
        )

    def ask(self, objective: Objective, search: _Distribution) -> tuple[Array, _Members]:
        members = self._drawn(objective, search)
        return search.mean + search.steps * members.moves, members

    def tell(
        self, objective: Objective, search: _Distribution, asked: _Members, values: Array
    ) -> tuple[_Distribution, Array]:
        rates = _rates(_dimension(objective), values.size, values.size)
        sums = _sums(objective, jnp.asarray(rates.weights)[_ranks(values)], asked)
        return _adapted(objective, search, rates, sums, values), TRUE

    def spread(self, objective: Objective, search: _Distribution, values: Array) -> Spread:
        radius = lax.abs(search.steps) * lax.sqrt((search.factor**2).sum(1))
        return Spread(centre=search.mean, radius=radius, variation=values.max() - values.min())

    def _drawn(self, objective: Objective, search: _Distribution, part: Array | None = None) -> _Members:
        """The members of this generation, or of a `part` of it. The same numbers can be drawn again."""
        seed = jnp.stack([self.seed, search.restarts]).astype(np.uint32)
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), search.generation)
        key = key if part is None else jax.random.fold_in(key, part)
        z = _free(objective) * jax.random.normal(key, (self.members, objective.size), objective.dtype)
        return _Members(z=z, moves=z @ search.factor.T)


def _free(objective: Objective) -> Array:
    return objective.lower < objective.upper if objective.bounded else jnp.ones(objective.size, bool)


def _dimension(objective: Objective) -> Array:
    return jnp.maximum(_free(objective).sum(dtype=objective.dtype), 1)


def _adapted(
    objective: Objective, old: _Distribution, rates: _Rates, sums: _Sums, values: Array
) -> _Distribution:
    """The distribution of the next generation."""
    n = _dimension(objective)
    path = (1 - rates.c_sigma) * old.path + lax.sqrt(
        rates.c_sigma * (2 - rates.c_sigma) * rates.mu_eff
    ) * sums.z
    factor = (
        (1 - 0.5 * (rates.c_1 + rates.c_mu * rates.weights.sum())) * old.factor
        + 0.5 * rates.c_1 * (old.factor * path).sum(1)[:, None] * path
        + 0.5 * rates.c_mu * sums.outer
    )
    expected_length = lax.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n * n))  # of a normal vector
    growth = rates.c_sigma / rates.d_sigma * (lax.sqrt((path * path).sum()) / expected_length - 1)
    new = old._replace(
        mean=old.mean + old.steps * sums.move,
        steps=old.steps * lax.exp(lax.min(growth, objective.dtype.type(1))),
        factor=factor,
        path=path,
    )
    # A population with no finite value ranks at random, so it only draws closer.
    new = select(values.min() < np.inf, new, old._replace(steps=old.steps / 2))
    return new._replace(generation=old.generation + int32(1))


def _sums(objective: Objective, weights: Array, members: _Members) -> _Sums:
    z = members.z
    parents = lax.max(weights, objective.dtype.type(0))[:, None]
    # Long moves are the likeliest to rank last, so their negative weights are scaled down.
    scaled = jnp.where(
        weights < 0, weights * _dimension(objective) / ((z * z).sum(1) + objective.eps), weights
    )
    return _Sums(
        z=(parents * z).sum(0), move=(parents * members.moves).sum(0), outer=(members.moves.T * scaled) @ z
    )


def _rates(n: Array, members: Array | int, size: int) -> _Rates:
    """Table 1 of the tutorial, for `n` free unknowns. There are `size` weights, padded with zeros."""
    xp = namespace(members)
    ranks = np.arange(1, size + 1)
    raw = xp.where(ranks <= members, xp.log((members + 1) / 2) - np.log(ranks), 0)
    positive = xp.maximum(raw, 0)
    negative = xp.minimum(raw, 0)
    mu_eff = (positive.sum() ** 2 / (positive**2).sum()).astype(n.dtype)
    mu_eff_negative = (negative.sum() ** 2 / (negative**2).sum()).astype(n.dtype)

    c_sigma = (mu_eff + 2) / (n + mu_eff + 5)
    c_1 = 2 / ((n + 1.3) ** 2 + mu_eff)
    c_mu = jnp.minimum(1 - c_1, 2 * (mu_eff - 1.75 + 1 / mu_eff) / ((n + 2) ** 2 + mu_eff))
    negative_sum = jnp.minimum(1 + c_1 / c_mu, 1 + 2 * mu_eff_negative / (mu_eff + 2))
    negative_sum = jnp.minimum(
        negative_sum, (1 - c_1 - c_mu) / (n * c_mu)
    )  # which keeps the covariance positive
    weights = (positive / positive.sum()).astype(n.dtype) - negative_sum * (negative / negative.sum()).astype(
        n.dtype
    )
    d_sigma = 1 + c_sigma + 2 * jnp.maximum(jnp.sqrt((mu_eff - 1) / (n + 1)) - 1, 0)
    return _Rates(weights=weights, mu_eff=mu_eff, c_sigma=c_sigma, d_sigma=d_sigma, c_1=c_1, c_mu=c_mu)


def _ranks(values: Array) -> Array:
    """Zero for the lowest. Ties go by position."""
    if values.size > _SORTED:
        return jnp.argsort(jnp.argsort(values))
    return _ranks_among(values, values, int32(0))


def _ranks_among(values: Array, some: Array, first: Array) -> Array:
    """Of the values that lie from the place `first` on."""
    earlier = lax.iota(np.int32, values.size) < first + lax.iota(np.int32, some.size)[:, None]
    return jnp.where(earlier, values <= some[:, None], values < some[:, None]).sum(1, dtype=np.int32)


# Restarts with a doubled population


class _GrowingEvolution(Evolution):
    """One of several runs. The short restarts that test its end have the first population."""

    restarts: int = 0

    def spawn(self, centre: Array, steps: Array, restarts: Array) -> _Distribution:
        values = jnp.full((2**self.restarts, self.members), np.inf, centre.dtype)
        growth = _Growth(doublings=int32(0), trips=int32(0), values=values)
        return super().spawn(centre, steps, restarts)._replace(growth=growth)

    def respawn(self, old: _Distribution, new: _Distribution) -> _Distribution:
        return new._replace(growth=old.growth)

    def ask(self, objective: Objective, search: _Distribution) -> tuple[Array, _Members]:
        assert search.growth is not None
        members = self._drawn(objective, search, 2**search.growth.doublings + search.growth.trips)
        return search.mean + search.steps * members.moves, members

    def tell(
        self, objective: Objective, search: _Distribution, asked: _Members, values: Array
    ) -> tuple[_Distribution, Array]:
        """Only the values are kept. Once all are known, the members are drawn again to be summed."""
        growth = search.growth
        assert growth is not None
        rows = lax.dynamic_update_index_in_dim(growth.values, values, growth.trips, 0)
        parts = 2**growth.doublings
        over = growth.trips + int32(1) >= parts

        def adapt(search: _Distribution) -> _Distribution:
            rates = _rates(_dimension(objective), parts * values.size, rows.size)

            def add(part: Array, sums: _Sums) -> _Sums:
                ranks = _ranks_among(rows.ravel(), rows[part], part * int32(values.size))
                members = self._drawn(objective, search, parts + part)
                return each(jnp.add, sums, _sums(objective, rates.weights[ranks], members))

            zeros = each(jnp.zeros_like, _Sums(z=search.mean, move=search.mean, outer=search.factor))
            return _adapted(objective, search, rates, lax.fori_loop(int32(0), parts, add, zeros), rows)

        adapted = when(over, adapt, search._replace(growth=None))
        growth = growth._replace(trips=jnp.where(over, 0, growth.trips + int32(1)), values=rows)
        return adapted._replace(growth=growth), over


class _GrowingRestarts(Restarts):
    def begin(self, objective: Objective, tolerances: Tolerances, u: Array, number: Array) -> SolverState:
        """A closing run is near its end already, so it has the first population."""
        run = super().begin(objective, tolerances, u, number)
        search = run.state.search
        growth = search.growth._replace(doublings=number % int32(self.starts))
        return run._replace(state=run.state._replace(search=search._replace(growth=growth)))
