"""The simplex method of Nelder and Mead (1965), with the coefficients of Gao and Han (2012).

The worst vertex `w` is replaced by a point `c + t (c - w)` on the line through the others' centroid `c`.
With `n` free unknowns, `t` is 1 to reflect, `1 + 2/n` to expand and `±(3/4 - 1/(2n))` to contract. If none of
these will do, the simplex shrinks to `1 - 1/n` of its size around the best vertex.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import int32
from optcompile.base.hints import when
from optcompile.core import Method, Objective, ProblemInfo, Solver, first_code
from optcompile.solvers.direct_search import DirectSearch, Strategy
from optcompile.solvers.restart_test import Spread

_FIRST_STEP = 0.05  # of each unknown's magnitude, as in SciPy, or of one where it is zero

_REFLECT, _EXPAND, _CONTRACT = map(int32, range(3))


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


class _Simplex(NamedTuple):
    """The vertices are in no order, since a sort would split the compiled loop."""

    vertices: Array  # one for each unknown, then one more
    values: Array  # NaN for a vertex that is yet to be evaluated
    move: Array  # the next, once all vertices have values
    reflected: Array  # the value of this iteration's reflection


class _Trial(NamedTuple):
    x: Array
    row: Array  # of the vertex that it may replace
    vertex: Array
    is_vertex: Array  # whether it is that vertex itself, which has no value yet
    reflection: Array


class SimplexMoves(Strategy):
    """Each pass evaluates one point: a vertex that has no value yet, or else the next move."""

    def first_steps(self, objective: Objective, u: Array) -> Array:
        return _FIRST_STEP * jnp.where(u == 0, 1, lax.abs(u))

    def patience(self, objective: Objective) -> int:
        return 100 + 20 * objective.size

    def spawn(self, centre: Array, steps: Array, restarts: Array) -> _Simplex:
        return _Simplex(
            vertices=centre + jnp.eye(centre.size + 1, centre.size, dtype=centre.dtype) * steps,
            values=jnp.full(centre.size + 1, np.nan, centre.dtype),
            move=_REFLECT,
            reflected=centre.dtype.type(np.inf),
        )

    def ask(self, objective: Objective, search: _Simplex) -> tuple[Array, _Trial]:
        values = search.values
        live = _live(objective)
        n = _dimension(objective)
        rows = lax.iota(np.int32, values.size)
        _, worst = _extremes(live, values)
        unevaluated = _first(live & jnp.isnan(values))
        is_vertex = unevaluated < values.size
        row = lax.select(is_vertex, unevaluated, jnp.where(live & (values == worst), rows, 0).max())
        vertex = _row(search.vertices, row)

        # Offsets from a vertex keep their precision as the simplex shrinks.
        offsets = jnp.where((live & (rows != row))[:, None], search.vertices - vertex, 0)
        to_centroid = offsets.sum(0) / jnp.maximum(live.sum() - 1, 1).astype(n.dtype)
        contraction = jnp.where(search.reflected < worst, 1, -1) * (0.75 - 0.5 / n)
        t = jnp.where(search.move == _REFLECT, 1, jnp.where(search.move == _EXPAND, 1 + 2 / n, contraction))
        x = lax.select(is_vertex, vertex, vertex + (1 + t) * to_centroid)
        return x[None], _Trial(
            x=x, row=row, vertex=vertex, is_vertex=is_vertex, reflection=vertex + 2 * to_centroid
        )

    def tell(
        self, objective: Objective, search: _Simplex, asked: _Trial, values: Array
    ) -> tuple[_Simplex, Array]:
        value = values[0]
        live = _live(objective)
        rows = lax.iota(np.int32, search.values.size)
        best, worst = _extremes(live, search.values)
        _, second_worst = _extremes(live & (rows != asked.row), search.values)

        reflecting = ~asked.is_vertex & (search.move == _REFLECT)
        next_move = first_code(
            (reflecting & (value < best), _EXPAND),
            (reflecting & (value >= second_worst), _CONTRACT),
            otherwise=_REFLECT,
        )
        expansion_failed = (search.move == _EXPAND) & (value >= search.reflected)
        contraction_failed = (search.move == _CONTRACT) & (value >= lax.min(search.reflected, worst))
        accepted = (next_move == _REFLECT) & ~contraction_failed
        new_vertex = lax.select(
            accepted, lax.select(expansion_failed, asked.reflection, asked.x), asked.vertex
        )
        new_value = lax.select(expansion_failed, search.reflected, value)
        vertices = lax.dynamic_update_index_in_dim(search.vertices, new_vertex, asked.row, 0)
        values = jnp.where(accepted & (rows == asked.row), new_value, search.values)

        def shrink(old: tuple[Array, Array]) -> tuple[Array, Array]:
            vertices, values = old
            best_row = _first(live & (values == best))
            vertices += (_row(vertices, best_row) - vertices) / _dimension(objective)
            return vertices, jnp.where(rows == best_row, values, np.nan)

        vertices, values = when(contraction_failed, shrink, (vertices, values))
        over = (next_move == _REFLECT) & ~jnp.any(live & jnp.isnan(values))
        return _Simplex(vertices=vertices, values=values, move=next_move, reflected=value), over

    def spread(self, objective: Objective, search: _Simplex, values: Array) -> Spread:
        live = _live(objective)
        centre = search.vertices[-1]
        best, worst = _extremes(live, search.values)
        radius = jnp.where(live[:, None], lax.abs(search.vertices - centre), 0).max(0)
        return Spread(centre=centre, radius=radius, variation=worst - best)


def _live(objective: Objective) -> Array:
    """Which vertices take part. That of a fixed unknown does not."""
    if not objective.bounded:
        return jnp.ones(objective.size + 1, bool)
    return jnp.append(objective.lower < objective.upper, True)


def _dimension(objective: Objective) -> Array:
    """`n`, but at least 2, where the coefficients are the classic ones. At 1 they degenerate."""
    return jnp.maximum(_live(objective).sum() - 1, 2).astype(objective.dtype)


def _extremes(among: Array, values: Array) -> tuple[Array, Array]:
    return jnp.where(among, values, np.inf).min(), jnp.where(among, values, -np.inf).max()


def _first(flags: Array) -> Array:
    """The index of the first that is set, or else their number."""
    return jnp.where(flags, lax.iota(np.int32, flags.size), flags.size).min()


def _row(vertices: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(vertices, index, keepdims=False)
