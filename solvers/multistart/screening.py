"""Pick each start of a search as the best of some candidates.

Most unknowns of a fit are amplitudes, which enter its residuals linearly. Given the others, they follow from
one linear solve, so only the others need be drawn: Golub and Pereyra's variable projection (1973).
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import TRUE, PyTree, int32, is_key
from optcompile.base.hints import when
from optcompile.base.trees import anywhere, dot, select
from optcompile.core import Objective, ProblemInfo, Traits
from optcompile.core.counting import UNBOUNDED_COST, mark, operations
from optcompile.core.fields import Fields
from optcompile.linalg import triangular
from optcompile.linalg.products import normal_equations
from optcompile.problem import Model
from optcompile.problem.curves import places_of_x
from optcompile.solvers.multistart.candidates import Stream, Variable, from_box, from_data

_CANDIDATES = 64  # for a start
_FEW_CANDIDATES = 16  # where the model is costly
_COSTLY = 10**6  # operations in one evaluation, times the unknowns
# Screening favours deep basins. So one start in so many is a single new point, which may find a shallow one.
_UNSCREENED = 2  # among the new starts
_UNSCREENED_LATER = 4
_REDRAWN = 1 / 6  # the chance of each entry to be drawn anew, beside one that always is

_MOST_PROJECTED = 64  # unknowns, beyond which the Jacobians of the candidates would cost too much
_MOST_VARIABLES = 4  # arrays of data, the largest
_FLOOR = 1e4  # roundings of the squares that a projection removes
_SWEEPS = 3  # over the unknowns, to see which are linear

# Each of these is the precision to this power
_UNCHANGED_EXPONENT = 1 / 3  # the relative change in a column that rounding or differences may explain
_RIDGE_EXPONENT = 0.75  # relative; it picks one solution where linear unknowns are redundant


class Start(NamedTuple):
    u: Array
    value: Array  # NaN if it is not known
    violation: Array  # infinite where the objective fails
    floor: Array  # added to the value as a scale for it, since a projection may leave nothing but rounding


class Picker(Fields):
    """Gives the starts of `Restarts`. This one takes any point of the box. Unknowns are a vector here."""

    varies_best: ClassVar[bool] = False

    @property
    def needs(self) -> frozenset[str]:
        return frozenset()

    @property
    def is_curve_fit(self) -> bool:
        return False

    def survey(self, objective: Objective, origin: Array, stream: Stream) -> PyTree:
        """What all starts need to know."""
        return None

    def pick(
        self, objective: Objective, known: PyTree, origin: Array, best: Array, number: Array, stream: Stream
    ) -> Start:
        """The start of this number. `best` is a result that it may vary, or NaN if it is to be a new one."""
        real = objective.dtype.type
        return Start(
            u=from_box(objective, origin, stream), value=real(np.nan), violation=real(0), floor=real(0)
        )


class Screening(Picker):
    is_fit: bool
    x: tuple[int, ...]  # the places of a curve's variables among the arrays of `p`
    projects: bool
    candidates: int

    varies_best: ClassVar[bool] = True

    @classmethod
    def of(cls, problem: ProblemInfo, inner: Traits) -> "Screening":
        model = problem.model
        has_jacobian = inner.takes_derivatives and (model.given("jac") or not model.given("grad"))
        small = model.size <= _MOST_PROJECTED and problem.has_room(4 * model.size * model.residual_count)
        is_fit = model.loss is not None
        return cls(
            is_fit=is_fit,
            x=places_of_x(model),
            projects=is_fit and has_jacobian and small,
            candidates=_FEW_CANDIDATES if is_costly(model) else _CANDIDATES,
        )

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"value", "constraints", *["misfit_jacobian"] * self.projects})

    @property
    def is_curve_fit(self) -> bool:
        return bool(self.x)

    def survey(self, objective: Objective, origin: Array, stream: Stream) -> Array | None:
        """Which unknowns are linear."""
        if not self.projects:
            return None
        draw = self._drawer(objective, origin)
        return _linear_unknowns(objective, origin, lambda number: draw(stream.branch(number)))

    def pick(
        self, objective: Objective, known: PyTree, origin: Array, best: Array, number: Array, stream: Stream
    ) -> Start:
        """A random search (Rastrigin, 1963): each candidate varies the best one before it."""
        draw = self._drawer(objective, origin)
        linear = known
        drawn = objective.free(origin, 0 * origin) & (TRUE if linear is None else ~linear)

        def with_candidate(index: Array, old: Start) -> Start:
            own = stream.branch(index)
            (chance,) = own.branch(2).fractions(1, origin)
            chance = jnp.where(drawn, chance, 1)
            kept = (chance > _REDRAWN) & (chance > chance.min()) & ~jnp.isnan(old.u)
            kept &= lax.is_finite(old.violation)  # where the objective fails, small changes would not help
            u = jnp.where(kept, old.u, draw(own))
            new = _evaluated(objective, u) if linear is None else _projected(objective, u, linear)
            return select((index == 0) | _is_better(new, old), new, old)

        screened = number % jnp.where(jnp.isnan(best[0]), _UNSCREENED, _UNSCREENED_LATER) != 0
        count = jnp.where(screened, int32(self.candidates), int32(1))
        zero = objective.dtype.type(0)
        before = Start(u=jnp.where(screened, best, np.nan), value=zero, violation=zero, floor=zero)
        return lax.fori_loop(int32(0), count, with_candidate, before)

    def _drawer(self, objective: Objective, origin: Array) -> Callable[[Stream], Array]:
        """A fit that is no curve fit has its `x` somewhere among its data."""
        arrays = objective.arrays if self.is_fit else []
        if arrays and self.x:
            arrays = [arrays[place] for place in self.x]
        arrays = [x for x in arrays if not is_key(x) and x.dtype.kind in "iuf" and x.size > 1]
        largest = sorted(arrays, key=lambda x: -x.size)[:_MOST_VARIABLES]
        variables = [Variable.of(x, objective.dtype) for x in largest]

        def draw(stream: Stream) -> Array:
            return from_data(
                objective, variables, from_box(objective, origin, stream.branch(0)), stream.branch(1)
            )

        return draw


def is_costly(model: Model) -> bool:
    """Whether an evaluation takes long, or may: a black box, an adaptive solver, or very many points."""
    roots = model.traces.roots
    root = roots.get("misfit", roots["f"])  # errors in `x` add a loop, but a short one
    return bool(root.primitives & UNBOUNDED_COST) or model.size * operations(root.closed) > _COSTLY


def _evaluated(objective: Objective, u: Array) -> Start:
    value = mark(objective.call("value", u).value, "value")
    violation = objective.violation(u) if objective.constrained else objective.dtype.type(0)
    usable = lax.is_finite(value) & lax.is_finite(violation)
    return Start(
        u=u, value=value, violation=jnp.where(usable, violation, np.inf), floor=objective.dtype.type(0)
    )


def _is_better(new: Start, old: Start) -> Array:
    return (new.violation < old.violation) | ((new.violation == old.violation) & (new.value < old.value))


# Variable projection


def _misfits(objective: Objective, u: Array) -> tuple[Array, Array]:
    """Their Jacobian, with one column in each row, and their values."""
    out, columns = objective.call("misfit_jacobian", u)
    mark(out.value, "gradient")
    return columns, objective.residuals(out)


def _projected(objective: Objective, u: Array, linear: Array) -> Start:
    """With the linear unknowns at their least-squares values, or as near as the bounds allow."""
    u = objective.project(jnp.where(linear, 0, u))  # so that no large guess swamps the data

    def solved(before: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, misfits = _misfits(objective, u)
        gram, gradient = normal_equations(jnp.where(linear[:, None], columns, 0), misfits)
        wanted = linear & (triangular.diagonal_of(gram) > 0)
        gram *= 1 + objective.machine_eps**_RIDGE_EXPONENT * np.eye(len(u), dtype=u.dtype)
        model, _ = triangular.by_normal_equations(gram, gradient, wanted)
        step = model.newton * triangular.inverse_or_zero(model.norms)
        return objective.project(u + jnp.where(wanted & lax.is_finite(step), step, 0)), dot(misfits, misfits)

    projected, squares = when(anywhere(linear), solved, (u, objective.dtype.type(0)))
    return _evaluated(objective, projected)._replace(floor=_FLOOR * objective.eps * squares)


class _Walk(NamedTuple):
    u: Array
    columns: Array  # of the Jacobian there
    acts: Array  # which unknowns have had an effect
    coupled: Array  # [j, i]: whether column i has changed with unknown j


def _linear_unknowns(objective: Objective, origin: Array, draw: Callable[[Array], Array]) -> Array:
    """Unknowns in which the residuals are jointly linear: none of their columns changes with any of them.

    A walk from `origin` redraws one unknown at a time. That shows the second derivatives over long distances,
    and needs only the first.
    """
    size = origin.size
    places = jnp.arange(size, dtype=np.int32)

    def step(number: Array, old: _Walk) -> _Walk:
        moving = (number > 0) & (places == number % size)
        lost = ~lax.is_finite(old.columns).any()
        u = jnp.where(moving | (lost & (number > 0)), draw(number), old.u)
        columns, _ = _misfits(objective, u)
        largest = lax.abs(columns).max(1)
        scale = lax.max(largest, lax.abs(old.columns).max(1))
        changed = lax.abs(columns - old.columns).max(1) > objective.eps**_UNCHANGED_EXPONENT * scale
        finite = lax.is_finite(largest)
        usable = finite.sum() >= lax.is_finite(old.columns).all(1).sum()
        return _Walk(
            u=lax.select(usable, u, old.u),
            columns=lax.select(usable, columns, old.columns),
            acts=old.acts | (finite & (largest > 0)),
            coupled=old.coupled | (moving[:, None] & changed),
        )

    like = jax.eval_shape(lambda: _misfits(objective, origin)[0])
    start = _Walk(
        u=objective.project(origin),
        columns=jnp.full(like.shape, np.nan, like.dtype),
        acts=jnp.zeros(size, bool),
        coupled=jnp.zeros((size, size), bool),
    )
    end = lax.fori_loop(int32(0), int32(1 + _SWEEPS * size), step, start)
    coupled = end.coupled | end.coupled.T
    possible = end.acts & objective.free(origin, 0 * origin)

    def joined(index: Array, linear: Array) -> Array:
        """Of two factors of a product, only the first can be linear."""
        more = linear | (places == index)
        return lax.select(possible[index] & ~anywhere(coupled[index] & more), more, linear)

    return lax.fori_loop(int32(0), int32(size), joined, jnp.zeros(size, bool))
