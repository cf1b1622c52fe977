"""Run a solver from many starts, one after another, and keep the best result.

The starts are SciPy's scrambled Sobol points (Sobol, 1967; Joe and Kuo, 2008). The seed applies a random
digital shift, which keeps their even spread and needs no new program.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import UNLIMITED, PyTree, flatten_real, int32, unflatten_real
from optcompile.base.checks import check_count
from optcompile.base.context import is_tracer
from optcompile.base.hints import when
from optcompile.base.memory import require_bytes
from optcompile.base.trees import select
from optcompile.core import (
    Method,
    Objective,
    Outcome,
    Point,
    ProblemInfo,
    ReturnCode,
    Solver,
    SolverState,
    Tolerances,
    Traits,
    first_code,
    traced,
)
from optcompile.core.problem_info import UnsupportedError
from optcompile.core.solver import check_solver, inner_method

_BITS = 30  # in each coordinate of a point: SciPy's default
_MOST_UNKNOWNS = 21_201  # for which SciPy has direction numbers
_MOST_COORDINATES = 10**8  # of all starts: with their count doubled, still under the 2 GB of an XLA module
_BYTES_EACH = 40  # at most, while a coordinate is drawn and converted
_DECADES = 3  # by which a start may be larger or smaller than `u0`, where the box is open
_FLIPPED = 0.25  # the share of the starts in which an unknown without bounds has the other sign


class MultiStart(Solver):
    """Solve from `u0` and from quasi-random starts, and return the best result.

    An unknown with two bounds starts anywhere between them. Any other starts from a thousandth to a thousand
    times as far as `u0` from its one bound, or from zero on either side; mostly within a factor of ten.

    The best result is the lowest among the feasible ones, and the return code is that of its own solve. So
    `Success` means the best local minimum that was found, which need not be the global one. Iterations are
    counted over all starts; by default each start gets as many as `solver` would alone.

    Attributes:
        solver: Any compiled solver.
        starts: How many solves to run, the one from `u0` included. Times the unknowns, at most 10^8.
        seed: Decides the starts.

    Example:
        >>> import optcompile as oc
        >>> problem = oc.OptimizationProblem(lambda u: (u**2 - 1) ** 2 + (u + 1) ** 2 / 10, 1.0, lb=-2, ub=2)
        >>> float(oc.solve(problem, oc.MultiStart(oc.LBFGS(), starts=8)).u.round(6))
        -1.0
    """

    solver: Solver
    starts: int = 64
    seed: int = traced(0)

    def __post_init__(self) -> None:
        check_solver(self.solver)
        self.__dict__["starts"] = check_count("starts", self.starts, 1)
        if not is_tracer(self.seed):
            self.__dict__["seed"] = check_count("seed", self.seed) % 2**31

    def _method(self, problem: ProblemInfo) -> Method:
        try:
            inner = inner_method(self.solver, problem, "solver")
        except UnsupportedError as error:
            if error.feature != "constraints":
                raise
            name = type(self.solver).__name__
            message = f"{name} cannot honour the constraints in cons; use MultiStart(InteriorPoint())."
            raise UnsupportedError(message, error.feature) from None
        problem.require_support(self, constraints=True)  # results on different batches cannot be compared
        _check_room(self.starts, problem.model.size)
        return Restarts(inner=inner, starts=self.starts, seed=self.seed)


def _check_room(starts: int, size: int) -> None:
    if size > _MOST_UNKNOWNS:
        raise ValueError(
            f"u0 has {size:,} unknowns, but Sobol points have at most {_MOST_UNKNOWNS:,}; "
            "give starts of your own to solve_batch as u0."
        )
    if starts * size > _MOST_COORDINATES:
        raise ValueError(
            f"starts={starts:,} is too many: the program holds every start, so starts times the "
            f"{size:,} unknowns in u0 may be at most {_MOST_COORDINATES:,}. Use fewer, and repeat the "
            "solve with another seed."
        )
    require_bytes(_BYTES_EACH * starts * size, "MultiStart", f"starts={starts:,} points", "Use fewer starts.")


class _Result(NamedTuple):
    outcome: Outcome
    code: Array


class RestartState(NamedTuple):
    inner: SolverState
    start: Array  # the number of the current one; 0 is u0
    steps: Array  # taken from it
    best: _Result  # of the starts before it, or u0 itself during the first
    shift: Array  # for each unknown, the bits to flip in every point
    origin: Array  # `u0`, as a vector


class Restarts(Method):
    """Each pass is one of the inner method's. Evaluating a later start counts as an iteration."""

    inner: Method
    starts: int
    seed: int = traced(0)

    @property
    def traits(self) -> Traits:
        each_start = self._allowance(UNLIMITED // self.starts - 1) + 1
        return self.inner.traits._replace(
            maxiters=self.starts * each_start, stochastic=False, start_evaluates=True
        )

    def _allowance(self, most: int = UNLIMITED) -> Array | int:
        """The iterations for one start. A `Chain`'s may be traced."""
        own = self.inner.traits.maxiters
        return min(own, most) if isinstance(own, int) else jnp.minimum(own, most)

    def start(self, objective: Objective, tolerances: Tolerances, u: PyTree) -> SolverState:
        inner = self.inner.start(objective, tolerances, u)
        first = _Result(outcome=self.inner.result(objective, tolerances, inner), code=inner.code)
        state = RestartState(
            inner=inner,
            start=int32(0),
            steps=int32(0),
            best=first,
            shift=jax.random.bits(jax.random.key(self.seed), (objective.size,), np.uint32) >> (32 - _BITS),
            origin=_vector(objective, u),
        )
        return self._shown(state, first)

    def advance(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> SolverState:
        def restart(old: RestartState) -> RestartState:
            return old._replace(
                inner=self.next_run(objective, tolerances, old),
                start=old.start + int32(1),
                steps=int32(0),
                best=self._best(objective, tolerances, old),
            )

        def step(inner: SolverState) -> SolverState:
            return self.inner.advance(objective, tolerances, inner)

        over = self._code(current.state) != ReturnCode.Default
        state = when(over, restart, current.state)
        inner = when(~over | state.inner.starting, step, state.inner)
        iterated = ~over & ~state.inner.starting & ~inner.busy
        state = state._replace(inner=inner, steps=state.steps + iterated)
        return self._shown(state, self._best(objective, tolerances, state))

    def result(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> Outcome:
        return self._best(objective, tolerances, current.state).outcome

    def next_run(self, objective: Objective, tolerances: Tolerances, state: RestartState) -> SolverState:
        """The inner method at the start after the current one."""
        points = _sobol_points(objective.size, self.starts - 1)
        bits = lax.dynamic_index_in_dim(points, state.start, keepdims=False) ^ state.shift
        fraction = (bits.astype(objective.dtype) + 0.5) / 2**_BITS
        low, high = _box(objective)
        between = low * (1 - fraction) + high * fraction
        x = jnp.where(
            lax.is_finite(low) & lax.is_finite(high), between, _unboxed(fraction, state.origin, low, high)
        )
        u = objective.coordinates.encode(unflatten_real(x, objective.coordinates.like))
        return self.inner.start(objective, tolerances, u)

    def _code(self, state: RestartState) -> Array:
        """The verdict on the current start."""
        unfinished = state.inner.code == ReturnCode.Default
        spent = unfinished & (state.steps >= self._allowance()) & ~state.inner.busy
        return first_code((spent, ReturnCode.MaxIters), otherwise=state.inner.code)

    def _best(self, objective: Objective, tolerances: Tolerances, state: RestartState) -> _Result:
        """Of all starts so far, with the current one as it stands."""
        current = _Result(
            outcome=self.inner.result(objective, tolerances, state.inner), code=self._code(state)
        )
        return select((state.start == 0) | _beats(objective, current, state.best), current, state.best)

    def _shown(self, state: RestartState, best: _Result) -> SolverState:
        """What the loop sees: the best point so far, and its code once the last start is over."""
        over = (state.start >= self.starts - 1) & (self._code(state) != ReturnCode.Default)
        return SolverState(
            point=best.outcome.point,
            optimality=best.outcome.optimality,
            code=first_code((over, best.code)),
            state=state,
            phase=state.inner.phase,
        )


def _box(objective: Objective) -> tuple[Array, Array]:
    if not objective.bounded:
        infinity = jnp.full(objective.size, np.inf, objective.dtype)
        return -infinity, infinity
    return _vector(objective, objective.lower), _vector(objective, objective.upper)


def _unboxed(fraction: Array, origin: Array, low: Array, high: Array) -> Array:
    """A start for unknowns with an open side, from a uniform `fraction`."""
    has_low = lax.is_finite(low)
    has_high = lax.is_finite(high)
    anchor = jnp.where(has_low, low, jnp.where(has_high, high, 0))
    offset = jnp.clip(origin, low, high) - anchor
    offset = jnp.where(offset != 0, offset, jnp.where(has_high, -1, 1))
    share = jnp.where(has_low | has_high, 0, _FLIPPED).astype(fraction.dtype)
    flipped = fraction < share
    centred = 2 * jnp.where(flipped, fraction / share, (fraction - share) / (1 - share)) - 1
    return anchor + jnp.where(flipped, -offset, offset) * 10 ** (_DECADES * centred * lax.abs(centred))


def _vector(objective: Objective, u: PyTree) -> Array:
    return flatten_real(objective.coordinates.decode(u), objective.dtype)


def _sobol_points(size: int, count: int) -> np.ndarray:
    """At least this many points, with whole numbers for coordinates."""
    from scipy.stats import qmc  # slow to import

    points = qmc.Sobol(size, bits=_BITS, rng=0).random_base2(max(count - 1, 0).bit_length())
    return (points * 2**_BITS).astype(np.uint32)


def _beats(objective: Objective, new: _Result, old: _Result) -> Array:
    """Feasibility decides, then the value. Of two results at one minimum, a converged one wins."""
    converged = new.code == ReturnCode.Success
    had_converged = old.code == ReturnCode.Success
    lower = new.outcome.point.value < old.outcome.point.value
    same = _is_same_minimum(objective, new.outcome.point, old.outcome.point)
    wins = lax.select(same & (converged != had_converged), converged, lower)
    if new.outcome.violation is not None and old.outcome.violation is not None:
        violation = jnp.where(converged, 0, new.outcome.violation)
        old_violation = jnp.where(had_converged, 0, old.outcome.violation)
        wins = lax.select(violation == old_violation, wins, violation < old_violation)
    return (new.code != ReturnCode.InitialFailure) & (wins | (old.code == ReturnCode.InitialFailure))


def _is_same_minimum(objective: Objective, new: Point, old: Point) -> Array:
    low, high = _box(objective)
    width = jnp.where(lax.is_finite(high - low), high - low, lax.abs(_vector(objective, old.u)))
    distance = lax.abs(_vector(objective, new.u) - _vector(objective, old.u))
    same_value = lax.abs(new.value - old.value) <= objective.eps**0.75 * lax.abs(old.value)
    return same_value | jnp.all(distance <= objective.eps**0.5 * width)
