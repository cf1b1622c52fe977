"""The simplex method of Nelder and Mead (1965), with the coefficients of Gao and Han (2012).

The worst vertex `w` is replaced by a point `c + t (c - w)` on the line through the others' centroid `c`.
With `n` free unknowns, `t` is 1 to reflect, `1 + 2/n` to expand and `±(3/4 - 1/(2n))` to contract. If none of
these will do, the simplex shrinks to `1 - 1/n` of its size around the best vertex.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, int32
from optcompile.base.hints import when
from optcompile.core import Method, Objective, ProblemInfo, Solver, first_code
from optcompile.solvers.parts.direct_search import DirectSearch, Strategy
from optcompile.solvers.parts.restart_test import Spread

_FIRST_STEP = 0.05  # of each unknown's magnitude, as in SciPy, or of one where it is zero

_REFLECT, _EXPAND, _CONTRACT = map(int32, range(3))


class _Simplex(NamedTuple):
    """The vertices are in no order, since a sort would split the compiled loop."""

    vertices: AnyArray  # one for each unknown, then one more
    values: AnyArray  # NaN for a vertex that is yet to be evaluated
    move: AnyArray  # the next, once all vertices have values
    reflected: AnyArray  # the value of this iteration's reflection


class _Trial(NamedTuple):
    x: AnyArray
    index: AnyArray  # of the vertex that it may replace
    vertex: AnyArray
    filling: AnyArray  # whether it is that vertex, which has no value yet
    reflection: AnyArray


class NelderMead(Solver):
    """The Nelder-Mead simplex method, for up to about ten unknowns. It takes bounds.

    It only compares values, so the objective need not be smooth, nor differentiable by JAX, and may be NaN
    in places. `sol.grad` is None and `sol.optimality` is NaN.

    The first simplex spans 5% of each unknown, or less where that would leave a narrow basin.

    A run ends once the simplex is within `reltol` and its values are level, or it can make no progress.
    `Success` means that the best point was then tested: no step along an axis is lower, and a restart beside
    it ended at the same place or value. A very narrow valley can still pass, above all in `float32`.

    Example:
        >>> import optcompile as oc
        >>> problem = oc.OptimizationProblem(lambda u: abs(u[0] - 1) + abs(u[1] - 3), [0, 0], ub=[5, 2])
        >>> oc.solve(problem, oc.NelderMead()).u.round(6)
        array([1., 2.])
    """

    def _method(self, problem: ProblemInfo) -> Method:
        problem.require_support(self)
        problem.require_room(self, "its simplex", 3 * problem.model.size**2)
        return DirectSearch(SimplexMoves())


class SimplexMoves(Strategy):
    def first_steps(self, objective: Objective, u: AnyArray) -> AnyArray:
        return _FIRST_STEP * jnp.where(u == 0, 1, lax.abs(u))

    def patience(self, objective: Objective) -> int:
        return 100 + 20 * objective.size

    def spawn(self, centre: AnyArray, steps: AnyArray, restarts: AnyArray) -> _Simplex:
        axes = jnp.eye(centre.size + 1, centre.size, dtype=centre.dtype)
        values = jnp.full(centre.size + 1, np.nan, centre.dtype)
        return _Simplex(centre + axes * steps, values, _REFLECT, centre.dtype.type(np.inf))

    def is_new(self, search: _Simplex) -> AnyArray:
        return jnp.isnan(search.values).all()

    def ask(self, objective: Objective, search: _Simplex) -> tuple[AnyArray, _Trial]:
        vertices, values, move, reflected = search
        live, n = _live(objective), _dimension(objective)
        rows, high = lax.iota(np.int32, values.size), _extremes(live, values)[1]
        missing = _first(live & jnp.isnan(values))
        filling = missing < values.size
        index = lax.select(filling, missing, jnp.where(live & (values == high), rows, 0).max())
        vertex, others = _row(vertices, index), live & (rows != index)
        # Offsets from a vertex keep their precision as the simplex shrinks.
        away = jnp.where(others[:, None], vertices - vertex, 0).sum(0) / jnp.maximum(
            live.sum() - 1, 1
        ).astype(n.dtype)
        contraction = jnp.where(reflected < high, 1, -1) * (0.75 - 0.5 / n)
        t = jnp.where(move == _REFLECT, 1, jnp.where(move == _EXPAND, 1 + 2 / n, contraction))
        x = lax.select(filling, vertex, vertex + (1 + t) * away)
        return x[None], _Trial(x, index, vertex, filling, vertex + 2 * away)

    def tell(
        self, objective: Objective, search: _Simplex, asked: _Trial, values: AnyArray
    ) -> tuple[_Simplex, AnyArray]:
        value, (vertices, values, move, reflected) = values[0], search
        live, rows = _live(objective), lax.iota(np.int32, values.size)
        low, high = _extremes(live, values)
        second = _extremes(live & (rows != asked.index), values)[1]

        reflecting = ~asked.filling & (move == _REFLECT)
        following = first_code(
            (reflecting & (value < low), _EXPAND),
            (reflecting & (value >= second), _CONTRACT),
            otherwise=_REFLECT,
        )
        overshot = (move == _EXPAND) & (value >= reflected)
        shrinking = (move == _CONTRACT) & (value >= lax.min(reflected, high))
        accepted = (following == _REFLECT) & ~shrinking
        x = lax.select(accepted, lax.select(overshot, asked.reflection, asked.x), asked.vertex)
        vertices = lax.dynamic_update_index_in_dim(vertices, x, asked.index, 0)
        values = jnp.where(accepted & (rows == asked.index), lax.select(overshot, reflected, value), values)

        def shrink(old: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
            (vertices, values), best = old, _first(live & (old[1] == low))
            vertices += (_row(vertices, best) - vertices) / _dimension(objective)
            return vertices, jnp.where(rows == best, values, np.nan)

        vertices, values = when(shrinking, shrink, (vertices, values))
        over = (following == _REFLECT) & ~jnp.any(live & jnp.isnan(values))
        return _Simplex(vertices, values, following, value), over

    def spread(self, objective: Objective, search: _Simplex, values: AnyArray) -> Spread:
        live, centre = _live(objective), search.vertices[-1]
        low, high = _extremes(live, search.values)
        return Spread(
            centre, jnp.where(live[:, None], lax.abs(search.vertices - centre), 0).max(0), high - low
        )


def _live(objective: Objective) -> AnyArray:
    """Which vertices take part. That of a fixed unknown does not."""
    if not objective.bounded:
        return np.ones(objective.size + 1, bool)
    return jnp.append(objective.lower < objective.upper, True)


def _dimension(objective: Objective) -> AnyArray:
    """`n`, but at least 2, where the coefficients are the classic ones. At 1 they degenerate."""
    return jnp.maximum(_live(objective).sum() - 1, 2).astype(objective.dtype)


def _extremes(among: AnyArray, values: AnyArray) -> tuple[AnyArray, AnyArray]:
    return jnp.where(among, values, np.inf).min(), jnp.where(among, values, -np.inf).max()


def _first(flags: AnyArray) -> AnyArray:
    """The index of the first that is set, or else their number."""
    return jnp.where(flags, lax.iota(np.int32, flags.size), flags.size).min()


def _row(vertices: AnyArray, index: AnyArray) -> AnyArray:
    return lax.dynamic_index_in_dim(vertices, index, keepdims=False)
